"""Hamiltonian Monte Carlo in lock step: every chain takes the same number of steps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.errors import whole_number
from jbayes.model.target import Target
from jbayes.numerics import variates
from jbayes.numerics.elementary import computed_once, log
from jbayes.numerics.products import column_sums
from jbayes.numerics.records import Array, Key, static
from jbayes.numerics.shapes import PerChain, Positions
from jbayes.samplers import step_size
from jbayes.samplers.gradient import DIVERGENCE, FIRST_WINDOW, GeometryAdaptation, check_settings
from jbayes.samplers.hmc_adaptation import HMCAdaptation, HMCTuning
from jbayes.samplers.metropolis import accept
from jbayes.samplers.protocol import Clock, Cost, Info, Sampler

_GOLDEN_RATIO_BITS = np.uint32(0x9E3779B9)
# A stable trajectory almost never has an energy error this large.
_UNSTABLE = 10.0
# This share of trajectories takes smaller steps, which frees a chain from a spot of high curvature.
_SMALL_STEP_SHARE = 0.1
# Where a trajectory is a step or two, rejections hold chains in the tails. A higher acceptance rate
# then saves a quarter of the draws for up to a fifth more gradients, which pays if the density is
# cheap.
_USUAL_ACCEPTANCE, _ACCEPTANCE_IF_SHORT, _CHEAP = 0.87, 0.95, 1024


class Visited(NamedTuple):
    position: Positions
    log_density: PerChain
    gradient: Positions


class Trajectory(NamedTuple):
    """The last trajectory, from which its length is adapted. It is in `metric.frame()`'s coordinates."""

    # From its start to its end; zero if it was rejected.
    jump: Positions
    # The derivative of the jump with respect to the log of the trajectory's length.
    growth: Positions
    # 1 if it ended where the density is zero or undefined.
    hit_wall: Array


class HMCState(NamedTuple):
    position: Positions
    log_density: PerChain
    gradient: Positions
    own_step: step_size.OwnStep
    trajectory: Trajectory


class HMC(Sampler):
    """Hamiltonian Monte Carlo, with its mass matrix, step size and path length learnt from all chains.

    The integrator splits the Hamiltonian (Shahbaba et al. 2014): it solves the dynamics of a fitted
    normal distribution exactly, and applies the rest of the gradient as momentum updates. A
    near-normal posterior takes one or two gradients per draw in any dimension; far from normal it
    is the leapfrog.

    Args:
        target_accept: The mean acceptance probability that the step size aims at. The default rises
            to 0.95 where the density is cheap and a trajectory takes under two steps.
        max_steps: The most gradient evaluations in one trajectory.
        dense: True for a dense mass matrix and False for a diagonal one. By default it is dense up
            to 128 parameters, and diagonal plus low rank beyond.

    Example:
        >>> import jbayes as jb
        >>> jb.HMC(target_accept=0.95)
        HMC(target_accept=0.95, max_steps=1024, dense=None)
    """

    target_accept: float = static(default=_USUAL_ACCEPTANCE)
    max_steps: int = static(default=1024)
    dense: bool | None = static(default=None)

    def __post_init__(self) -> None:
        check_settings(self.target_accept, self.dense)
        vars(self)["max_steps"] = whole_number("max_steps", self.max_steps)

    def init(self, key: Key, theta: Positions, target: Target) -> HMCState:
        log_density, gradient = target.value_and_grad(theta)
        trajectory = Trajectory(
            jnp.zeros_like(theta), jnp.zeros_like(theta), jnp.zeros_like(theta[:1])
        )
        return HMCState(theta, log_density, gradient, step_size.neutral(log_density), trajectory)

    def refresh(self, key: Key, state: HMCState, theta: Positions, target: Target) -> HMCState:
        return self.init(key, theta, target)._replace(own_step=state.own_step)

    def step(
        self, key: Key, state: HMCState, target: Target, tuning: HMCTuning, clock: Clock
    ) -> tuple[HMCState, Info]:
        geometry, metric, frequency = tuning.geometry, tuning.geometry.metric, tuning.frequency
        steps, step = _steps_and_sizes(key, state.own_step.factor, tuning, clock)
        # With velocities in the frame's coordinates, a step takes one low-rank product and not two.
        frame = metric.frame()
        origin = frame.whiten(state.position - tuning.mean[:, None])
        sine, cosine_less_one = _rotation(frequency, step)

        def kicked(velocity: Array, gradient: Array, jump: Array, time: Array) -> Array:
            force = metric.stretch_by(2, frame.whiten_gradient(gradient))
            return velocity + time * (force + frequency**2 * (origin + jump))

        def advance(index: Array, carry: Any) -> Any:
            jump, velocity, last, lowest, failed_at_once = carry
            velocity = kicked(velocity, last.gradient, jump, jnp.where(index == 0, step / 2, step))
            offset = origin + jump
            jump = jump + cosine_less_one * offset + sine * velocity
            velocity += cosine_less_one * velocity - frequency**2 * sine * offset
            # Fused with the next line, these two could not be updated in place on a GPU.
            jump, velocity = jax.lax.optimization_barrier((jump, velocity))
            position = state.position + frame.color(jump)
            log_density, gradient = target.value_and_grad(position)
            end = Visited(position, computed_once(log_density), gradient)
            finite = jnp.isfinite(end.log_density)
            lowest = jnp.where(finite, jnp.minimum(lowest, end.log_density), lowest)
            return jump, velocity, end, lowest, failed_at_once | (~finite & (index == 0))

        start, rest = Visited(*state[:3]), jnp.zeros_like(origin)
        momentum = variates.normal(key, origin.shape)
        kinetic = column_sums(momentum**2) / 2
        carry = (rest, metric.stretch_by(1, momentum), start, start.log_density, kinetic < 0)
        jump, velocity, end, lowest, failed_at_once = jax.lax.fori_loop(0, steps, advance, carry)
        velocity = kicked(velocity, end.gradient, jump, step / 2)
        correction = kinetic - column_sums(metric.stretch_by(-1, velocity) ** 2) / 2
        chosen, info = accept(key, start, end, correction)

        error = start.log_density - end.log_density - correction
        diverged = jnp.isfinite(error) & (error > DIVERGENCE)
        diverged |= start.log_density - lowest - kinetic > DIVERGENCE
        hit_wall = ~jnp.isfinite(error) & ~diverged
        wanted: Array = self.target_accept
        if wanted == _USUAL_ACCEPTANCE and isinstance(target, Target) and target.work <= _CHEAP:
            short = 2 * geometry.step_size * state.own_step.factor > tuning.length
            wanted = jnp.where(short, _ACCEPTANCE_IF_SHORT, wanted).astype(float)
        # A boundary of the support further along the trajectory is no reason for a smaller step
        # size.
        signal = jnp.where(hit_wall & ~failed_at_once, wanted, info["acceptance"])
        own_step = step_size.adjust(state.own_step, signal, wanted, clock.gain)
        ceiling = jnp.maximum(1.5 * tuning.length / geometry.step_size, 1)
        own_step = own_step._replace(factor=jnp.minimum(own_step.factor, ceiling))
        moved = chosen.position[:1] != start.position[:1]
        info["energy"] = kinetic - start.log_density + jnp.where(moved[0], error, 0)
        growth = jnp.where(moved, velocity * step * steps, 0)
        trajectory = Trajectory(jnp.where(moved, jump, 0), growth, hit_wall[None].astype(float))
        info |= {"invalid": info["invalid"] & ~diverged, "divergences": diverged}
        info["unstable"] = info["stalled"] = diverged | (~hit_wall & (error > _UNSTABLE))
        return HMCState(
            chosen.position, chosen.log_density, chosen.gradient, own_step, trajectory
        ), info | {"evaluations": steps}

    def adaptation(self) -> HMCAdaptation:
        return HMCAdaptation(GeometryAdaptation(self.dense, self.max_steps))

    def cost(self, target: Target) -> Cost:
        work = target.work
        return Cost(
            "gradient", work, 64 if work <= 64 else 32 if work <= 1024 else 16, FIRST_WINDOW
        )


def _rotation(frequency: Array, time: Array) -> tuple[Array, Array]:
    """sin(ωt) / ω and cos(ωt) − 1, from a Padé approximant of tan(ωt / 2).

    Whatever its error in the angle, the result is an exact rotation, and nothing is lost as ω falls
    to 0. A CPU's own sines do not vectorise.
    """
    square = (frequency * time / 2) ** 2
    above, below = 1 - square * (1 / 9 - square / 945), 1 - square * (4 / 9 - square / 63)
    norm = below**2 + square * above**2
    return time * above * below / norm, -2 * square * above**2 / norm


def _steps_and_sizes(
    key: Key, factor: Array, tuning: HMCTuning, clock: Clock
) -> tuple[Array, Array]:
    """The number of steps, shared by all chains, and each chain's step size."""
    # A low-discrepancy jitter of the length keeps trajectories from being periodic.
    jitter = jnp.asarray(clock.iteration, np.uint32) * _GOLDEN_RATIO_BITS / 2.0**32
    length = tuning.length * (0.6 + 0.8 * jitter.astype(float))
    typical = jnp.exp(log(factor).mean())
    largest = tuning.geometry.step_size * typical
    steps = jnp.clip(jnp.nan_to_num(jnp.ceil(length / largest)), 1, tuning.geometry.max_steps)
    shrinkage = jnp.minimum(variates.uniform(key, factor.shape, stream=1) / _SMALL_STEP_SHARE, 1)
    step = jnp.minimum(jnp.minimum(length / steps, largest) * factor / typical, length)
    return steps.astype(np.int32), step * shrinkage
