"""Hamiltonian Monte Carlo in lock step: every chain takes the same number of steps."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.errors import whole_number
from jbayes.model.target import Target
from jbayes.numerics import variates
from jbayes.numerics.fisher import leading_directions
from jbayes.numerics.metric import root_mean_square
from jbayes.numerics.records import Array, static
from jbayes.samplers import pace
from jbayes.samplers.gradient import (
    DIVERGENCE,
    Evidence,
    Geometry,
    GradientSampler,
    check_settings,
)
from jbayes.samplers.metropolis import accept
from jbayes.samplers.protocol import Clock, Guess, Info, Window

_QUARTER_TURN = math.pi / 2
_GOLDEN_RATIO_BITS = np.uint32(0x9E3779B9)
# An energy error that a stable trajectory all but never makes.
_UNSTABLE = 10.0
# A trajectory is lengthened while the squared jump grows at least as this power of its length.
_WORTHWHILE_GROWTH = 0.4
# This share of trajectories takes smaller steps, which frees a chain from a spot of high curvature.
_GENTLE_SHARE = 0.1


class Phase(NamedTuple):
    position: Array
    log_density: Array
    gradient: Array


class Flight(NamedTuple):
    """The last trajectory, in the coordinates of the metric's frame, from which its length is learnt."""

    # Zero if it was rejected.
    jump: Array
    # The derivative of the jump with respect to the log of the trajectory's length.
    growth: Array
    # 1 if it ended where the density is zero or undefined.
    walled: Array


class HMCState(NamedTuple):
    position: Array
    log_density: Array
    gradient: Array
    pace: pace.Pace
    flight: Flight


class HMCTuning(NamedTuple):
    geometry: Geometry
    # The normal part of the posterior, which is integrated exactly: its centre and frequency.
    mean: Array
    frequency: Array
    length: Array
    # The length over a quarter period of the widest direction.
    surplus: Array


class HMC(GradientSampler):
    """HMC whose metric, step size and trajectory length are learnt from all chains together.

    The integrator splits the energy (Shahbaba et al. 2014): it follows a fitted normal law exactly
    and kicks with the rest of the gradient. A near-normal posterior takes one or two gradients a
    draw in any dimension; far from normal it is the leapfrog.

    Args:
        target_accept: The mean acceptance probability that the step size aims at.
        max_steps: The most gradients in one trajectory.
        dense: True for a dense metric and False for a diagonal one. By default it is dense up to
            128 parameters, and low-rank plus diagonal beyond.
    """

    target_accept: float = static(default=0.87)
    max_steps: int = static(default=1024)
    dense: bool | None = static(default=None)

    def __post_init__(self) -> None:
        check_settings(self.target_accept, self.dense)
        vars(self)["max_steps"] = whole_number("max_steps", self.max_steps)

    def init(self, key: Array, theta: Array, target: Target) -> HMCState:
        log_density, gradient = target.value_and_grad(theta)
        flight = Flight(jnp.zeros_like(theta), jnp.zeros_like(theta), jnp.zeros_like(theta[:1]))
        return HMCState(theta, log_density, gradient, pace.even_pace(log_density), flight)

    def refresh(self, key: Array, state: HMCState, theta: Array, target: Target) -> HMCState:
        return self.init(key, theta, target)._replace(pace=state.pace)

    def step(
        self, key: Array, state: HMCState, target: Target, tuning: HMCTuning, clock: Clock
    ) -> tuple[HMCState, Info]:
        geometry, metric, frequency = tuning.geometry, tuning.geometry.metric, tuning.frequency
        steps, step = _schedule(key, state.pace.factor, tuning, clock)
        # Moving by velocities in the metric's frame takes one low-rank product a step, not two.
        frame = metric.frame()
        origin = frame.whiten(state.position - tuning.mean[:, None])
        cos, sin = jnp.cos(frequency * step), jnp.sin(frequency * step)
        # Written so that nothing is lost as the frequency falls to 0.
        reach, sag = step * jnp.sinc(frequency * step / jnp.pi), -sin * sin / (1 + cos)

        def kicked(velocity: Array, gradient: Array, jump: Array, time: Array) -> Array:
            force = metric.stretch_by(2, frame.whiten_gradient(gradient))
            return velocity + time * (force + frequency**2 * (origin + jump))

        def advance(index: Array, carry: Any) -> Any:
            jump, velocity, last, lowest, stumbled = carry
            velocity = kicked(velocity, last.gradient, jump, jnp.where(index == 0, step / 2, step))
            offset = origin + jump
            jump = jump + sag * offset + reach * velocity
            velocity = cos * velocity - frequency * sin * offset
            position = state.position + frame.color(jump)
            end = Phase(position, *target.value_and_grad(position))
            finite = jnp.isfinite(end.log_density)
            lowest = jnp.where(finite, jnp.minimum(lowest, end.log_density), lowest)
            return jump, velocity, end, lowest, stumbled | (~finite & (index == 0))

        start, rest = Phase(*state[:3]), jnp.zeros_like(origin)
        momentum = variates.normal(key, origin.shape)
        kinetic = (momentum**2).sum(0) / 2
        carry = (rest, metric.stretch_by(1, momentum), start, start.log_density, kinetic < 0)
        jump, velocity, end, lowest, stumbled = jax.lax.fori_loop(0, steps, advance, carry)
        velocity = kicked(velocity, end.gradient, jump, step / 2)
        correction = kinetic - (metric.stretch_by(-1, velocity) ** 2).sum(0) / 2
        chosen, info = accept(key, start, end, correction)

        error = start.log_density - end.log_density - correction
        diverged = jnp.isfinite(error) & (error > DIVERGENCE)
        diverged |= start.log_density - lowest - kinetic > DIVERGENCE
        walled = ~jnp.isfinite(error) & ~diverged
        # Smaller steps do not avoid a wall that lies further along the trajectory.
        signal = jnp.where(walled & ~stumbled, self.target_accept, info["acceptance"])
        paces = pace.adjust(state.pace, signal, self.target_accept, clock.gain)
        ceiling = jnp.maximum(1.5 * tuning.length / geometry.step, 1)
        paces = paces._replace(factor=jnp.minimum(paces.factor, ceiling))
        moved = chosen.position[:1] != start.position[:1]
        growth = jnp.where(moved, velocity * step * steps, 0)
        flight = Flight(jnp.where(moved, jump, 0), growth, walled[None].astype(float))
        info |= {"invalid": info["invalid"] & ~diverged, "divergences": diverged}
        info["unstable"] = diverged | (~walled & (error > _UNSTABLE))
        return HMCState(
            chosen.position, chosen.log_density, chosen.gradient, paces, flight
        ), info | {"evaluations": steps}

    def tune(self, guess: Guess) -> HMCTuning:
        ones = np.ones(len(guess.mean))
        geometry = self._geometry(guess, self.dense)
        geometry = geometry._replace(step=np.where(guess.trusted, 1.0, geometry.step))
        return HMCTuning(geometry, guess.mean, guess.trusted * ones, _QUARTER_TURN * ones, ones)

    def observe(self, state: HMCState) -> Any:
        return state._replace(log_density=None, pace=None)  # type: ignore[arg-type]

    def adapt(self, state: HMCState, tuning: HMCTuning, window: Window) -> tuple[Any, HMCTuning]:
        state, geometry, evidence = self._adapt_geometry(
            state, tuning.geometry, window, self.max_steps
        )
        if evidence is None:
            return state, tuning._replace(geometry=geometry)
        metric = geometry.metric
        white, slopes = metric.whiten(evidence.offsets), metric.whiten_gradient(evidence.gradients)
        frequency = _frequency(white, slopes)
        pull = metric.whiten_gradient(evidence.mean_gradient[..., None])
        shift = metric.color(pull)[..., 0] * (frequency > 0)[:, None]
        widest = np.nan_to_num(root_mean_square(white).max(-1), nan=1.0).clip(1, 1e3)
        surplus = (tuning.surplus * _length_change(tuning, evidence, window)).clip(1e-3, 100)
        length = _QUARTER_TURN * widest * surplus
        # A length that the cap on steps cuts short has not been tried, so it earns no surplus.
        surplus = np.minimum(
            surplus, np.maximum(1, surplus * geometry.step * geometry.max_steps / length)
        )
        geometry = geometry._replace(step=np.minimum(geometry.step, 1.5 * length))
        mean = np.nan_to_num(evidence.mean + shift)
        return state, HMCTuning(geometry, mean, frequency, length, surplus)

    def calm(self, tuning: HMCTuning, troubled: np.ndarray) -> HMCTuning:
        return tuning._replace(geometry=tuning.geometry.calmed(troubled))

    def describe(self, tuning: HMCTuning) -> dict[str, Any]:
        sizes = {"step_size": tuning.geometry.step, "trajectory_length": tuning.length}
        return {**tuning.geometry.metric.describe(), **sizes}

    def width(self, work: int) -> int:
        return 64 if work <= 64 else 32 if work <= 1024 else 16


def _schedule(key: Array, factor: Array, tuning: HMCTuning, clock: Clock) -> tuple[Array, Array]:
    """The number of steps, shared by all chains, and each chain's step size."""
    # An evenly spread jitter of the length prevents resonance.
    jitter = jnp.asarray(clock.iteration, np.uint32) * _GOLDEN_RATIO_BITS / 2.0**32
    length = tuning.length * (0.6 + 0.8 * jitter.astype(float))
    typical = jnp.exp(jnp.log(factor).mean())
    largest = tuning.geometry.step * typical
    steps = jnp.clip(jnp.nan_to_num(jnp.ceil(length / largest)), 1, tuning.geometry.max_steps)
    gentle = jnp.minimum(variates.uniform(key, factor.shape, stream=1) / _GENTLE_SHARE, 1)
    step = jnp.minimum(jnp.minimum(length / steps, largest) * factor / typical, length)
    return steps.astype(np.int32), step * gentle


def _frequency(white: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """The frequency of the normal law that best explains the gradients; 0 if none explains much."""
    spread, slope = (white**2).mean((1, 2)), (slopes**2).mean((1, 2))
    restoring = -(white * slopes).mean((1, 2))
    explains = (restoring > 0) & (restoring**2 > 0.5 * spread * slope)
    return np.where(explains, np.sqrt(np.abs(restoring / spread)).clip(0, 1.0), 0.0)


def _length_change(tuning: HMCTuning, evidence: Evidence, window: Window) -> np.ndarray:
    """Lengthen until the slowest quantities forget their start, but only while that pays.

    It pays while their mean squared jump still grows, much as in SNAPER (Sountsov and Hoffman 2021).
    A slow hyperparameter's jump pauses after its first swing, so the bar is set low.
    The quantities are the model's coordinates and the widest whitened direction.
    """
    metric, flight = tuning.geometry.metric, window.observed.flight
    frame, white = metric.frame(), np.nan_to_num(metric.whiten(evidence.offsets))
    axis = metric.stretch_by(-1, leading_directions(white, 1)).mT

    def projected(framed: np.ndarray) -> np.ndarray:
        return np.concatenate([frame.color(framed), axis @ framed], axis=1)

    jump, growth = (projected(window.points(x)[1]) for x in (flight.jump, flight.growth))
    variance = root_mean_square(projected(frame.whiten(evidence.offsets))) ** 2
    moved = (flight.jump[:, :, 0] != 0).mean((1, 2))[:, None]
    squared = root_mean_square(jump) ** 2
    forgetting = np.nan_to_num(squared / (2 * variance * moved), nan=1.0).clip(1e-6, 2)
    weight = (forgetting.min(-1, keepdims=True) / forgetting) ** 4
    # However small each weight, thousands of quick quantities would outvote one slow one.
    weight *= forgetting <= np.sort(forgetting, axis=-1)[:, :3][:, -1:]
    weight /= weight.sum(-1, keepdims=True)
    elasticity = (weight * np.nan_to_num(2 * (jump * growth).mean(-1) / squared)).sum(-1)
    wanted = _QUARTER_TURN / np.arccos(1 - (weight * forgetting).sum(-1))
    # A jump that has stopped growing says that the length suffices, not that it is far too much.
    paying = np.exp(elasticity - _WORTHWHILE_GROWTH).clip(0.8)
    change = np.minimum(wanted, paying).clip(0.5, 2)
    return np.where(flight.walled.mean((1, 2, 3)) > 0.4, 0.6, change)
