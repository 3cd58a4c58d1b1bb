"""Random-walk Metropolis: with a given covariance, with tuned scales, or fully adaptive."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jbayes.errors import InputError
from jbayes.model.target import Target
from jbayes.numerics import variates
from jbayes.numerics.metric import Dense, LowRank, Metric, eigen, outer_mean, root_mean_square
from jbayes.numerics.records import Array
from jbayes.samplers import pace
from jbayes.samplers.metropolis import Point, accept
from jbayes.samplers.protocol import Clock, Guess, Info, Sampler, Window

MAX_DENSE_SIZE = 2000
# The visits that a coordinate needs to find its scale from many orders of magnitude away.
_SCAN_VISITS = 40


class WalkState(NamedTuple):
    position: Array
    log_density: Array
    # One for each coordinate of each chain.
    pace: pace.Pace


class WalkTuning(NamedTuple):
    mean: Array
    metric: Metric
    step: Array
    # Until the scales are known, early warm-up moves one coordinate at a time.
    scanning: Array


class Walk(Sampler):
    """Normal steps whose size aims at the acceptance rate that is best for a normal target."""

    def init(self, key: Array, theta: Array, target: Target) -> WalkState:
        return WalkState(theta, target.log_density(theta), pace.even_pace(theta))

    def refresh(self, key: Array, state: WalkState, theta: Array, target: Target) -> WalkState:
        return state._replace(position=theta, log_density=target.log_density(theta))

    def step(
        self, key: Array, state: WalkState, target: Target, tuning: Any, clock: Clock
    ) -> tuple[WalkState, Info]:
        noise = variates.normal(key, state.position.shape)
        jump, moved = self._jump(noise, state, tuning, clock)
        return self._decide(key, state, target, state.position + jump, 0.0, clock.gain, moved)

    def observe(self, state: WalkState) -> Array:
        return state.position

    def adapt(self, state: WalkState, tuning: Any, window: Window) -> tuple[WalkState, Any]:
        size = state.position.shape[1]
        unfinished = window.stage == "learn" and window.elapsed < _SCAN_VISITS * size
        if unfinished and tuning.scanning.all():
            return state, tuning
        paces, factor = pace.pool(state.pace, window)
        # The posterior's width in whitened coordinates, as the accepted step size implies it.
        implied = factor * tuning.step[:, None] / _best_step(size)
        implied = np.where(tuning.scanning[:, None], implied / math.sqrt(size), implied)
        mean, metric, stretch = tuning.mean, tuning.metric, np.ones_like(implied)
        if window.stage != "settle":
            mean, offsets = window.points(window.observed)
            moves = 0.25 * window.iterations * window.usable.sum(1) / size
            weight = np.minimum(moves, offsets.shape[-1])
            metric, stretch = self._refit(metric, metric.whiten(offsets), implied, weight)
        # Keep the proposal's volume; the chains will then correct its size.
        step = _best_step(size) * np.exp(np.log(implied / stretch).mean(-1))
        if window.stage != "settle":
            step = np.minimum(step, 1.5 * _best_step(size))
        tuning = tuning._replace(
            mean=mean, metric=metric, step=step, scanning=np.zeros_like(tuning.scanning)
        )
        return state._replace(pace=paces), tuning

    def describe(self, tuning: Any) -> dict[str, Any]:
        return {**tuning.metric.describe(), "step_size": tuning.step}

    def first_window(self, size: int) -> int:
        return 20 + 4 * size

    def _tuning(self, guess: Guess, metric: Metric) -> WalkTuning:
        step = np.full(len(guess.mean), _best_step(guess.mean.shape[1]))
        return WalkTuning(guess.mean, metric, step, ~guess.trusted)

    def _jump(
        self, noise: Array, state: WalkState, tuning: Any, clock: Clock
    ) -> tuple[Array, Array]:
        size = noise.shape[0]
        scanned = jnp.arange(size)[:, None] == clock.iteration % size
        moved = scanned | ~(tuning.scanning & (clock.gain > 0))
        return tuning.metric.color(noise * state.pace.factor * (moved * tuning.step)), moved

    def _decide(
        self,
        key: Array,
        state: WalkState,
        target: Target,
        proposal: Array,
        correction: Array,
        gain: Array,
        moved: Array,
    ) -> tuple[WalkState, Info]:
        current = Point(state.position, state.log_density)
        point, info = accept(
            key, current, Point(proposal, target.log_density(proposal)), correction
        )
        wanted = 0.234 + 0.206 / jnp.sum(moved, dtype=float)
        return WalkState(
            point.position,
            point.log_density,
            pace.adjust(state.pace, info["acceptance"], wanted, gain, moved),
        ), info

    def _refit(
        self, metric: Any, white: np.ndarray, implied: np.ndarray, weight: np.ndarray
    ) -> tuple[Metric, np.ndarray]:
        """The new metric and how far it stretches the old. `weight` counts effective points."""
        raise NotImplementedError


class RandomWalk(Walk):
    """Random-walk Metropolis on the unconstrained scale.

    Args:
        cov: The proposal's covariance, used as it is: a matrix, a vector of variances or one
            variance, in the order in which the parameters were declared. Without it, a scale for
            each coordinate is tuned in warm-up.
    """

    cov: Any = None

    def prepare(self, target: Target) -> Sampler:
        super().prepare(target)
        return self if self.cov is None else self.replace(cov=_covariance(self.cov, target.size))

    def step(
        self, key: Array, state: WalkState, target: Target, tuning: Any, clock: Clock
    ) -> tuple[WalkState, Info]:
        if self.cov is None:
            return super().step(key, state, target, tuning, clock)
        proposal = state.position + tuning.metric.color(variates.normal(key, state.position.shape))
        current = Point(state.position, state.log_density)
        point, info = accept(key, current, Point(proposal, target.log_density(proposal)))
        return WalkState(point.position, point.log_density, state.pace), info

    def tune(self, guess: Guess) -> WalkTuning:
        if self.cov is None:
            return self._tuning(guess, LowRank.diagonal(guess.scale))
        datasets, size = guess.mean.shape
        cov = np.repeat(_covariance(self.cov, size)[None], datasets, axis=0)
        metric = LowRank.diagonal(np.sqrt(cov)) if cov.ndim == 2 else Dense.from_covariance(cov)
        return WalkTuning(guess.mean, metric, np.ones(datasets), np.zeros(datasets, bool))

    def adapt(self, state: WalkState, tuning: Any, window: Window) -> tuple[WalkState, Any]:
        return super().adapt(state, tuning, window) if self.cov is None else (state, tuning)

    def _refit(
        self, metric: LowRank, white: np.ndarray, implied: np.ndarray, weight: np.ndarray
    ) -> tuple[Metric, np.ndarray]:
        share = (weight / (weight + 3))[:, None]
        stretch = np.sqrt(share * root_mean_square(white) ** 2 + (1 - share) * implied**2)
        stretch = np.where(np.isfinite(stretch * metric.scale), stretch, 1.0)
        return LowRank.diagonal(metric.scale * stretch), stretch


class AdaptiveMetropolis(Walk):
    """Random-walk Metropolis whose full covariance and scale are learnt from all chains together.

    Both are frozen when warm-up ends, so the kept draws come from an ordinary Metropolis chain.
    """

    def prepare(self, target: Target) -> Sampler:
        if target.size > MAX_DENSE_SIZE:
            raise InputError(
                f"{self} learns a dense covariance, so it takes at most {MAX_DENSE_SIZE:,} "
                f"parameters, not {target.size:,}. Use jb.HMC(), or split them into Gibbs blocks."
            )
        return super().prepare(target)

    def tune(self, guess: Guess) -> Any:
        return self._tuning(guess, guess.dense())

    def _refit(
        self, metric: Dense, white: np.ndarray, implied: np.ndarray, weight: np.ndarray
    ) -> tuple[Metric, np.ndarray]:
        size = white.shape[1]
        share = (weight / (weight + size + 2))[:, None, None]
        seen = outer_mean(white / implied[..., None])
        variances, axes = eigen(share * seen + (1 - share) * np.eye(size))
        stretch = np.sqrt(variances)
        return metric.scaled(implied).stretched(axes, stretch), implied * stretch


def _best_step(size: int) -> float:
    """Roberts, Gelman and Gilks (1997)."""
    return 2.38 / math.sqrt(size)


def _covariance(given: Any, size: int) -> np.ndarray:
    """A vector of variances or a matrix, checked."""
    try:
        cov = np.asarray(given, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"cov must be a number, a vector or a matrix, not {given!r}.") from error
    if cov.shape not in ((), (size,), (size, size)):
        raise InputError(
            f"cov has the shape {cov.shape}, but there are {size} unconstrained parameters. "
            f"Give a {size} × {size} matrix, {size} variances or one variance."
        )
    variances = np.diagonal(cov) if cov.ndim == 2 else np.broadcast_to(cov, size)
    if not (np.isfinite(cov).all() and (variances > 0).all()):
        raise InputError("cov must be finite, with every variance above 0.")
    if cov.ndim < 2:
        return variances
    correlation = cov / np.sqrt(variances) / np.sqrt(variances)[:, None]
    if np.abs(correlation - correlation.T).max() > 1e-6:
        raise InputError("cov must be symmetric. Pass the covariance, not its Cholesky factor.")
    if np.linalg.eigvalsh(correlation)[0] <= 1e-14:
        raise InputError("cov must be positive definite, or some directions are never explored.")
    return cov
