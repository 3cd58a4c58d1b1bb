"""How a random walk learns the scales or the covariance of its proposal."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jbayes.numerics.arrays import namespace
from jbayes.numerics.metric import Dense, LowRank, Metric, eigen, outer_mean, root_mean_square
from jbayes.numerics.records import Array, static
from jbayes.numerics.shapes import Points
from jbayes.samplers import step_size
from jbayes.samplers.protocol import Adaptation, Guess, Window

# The updates that one coordinate needs to find its scale from many orders of magnitude away.
_SCAN_VISITS = 40


class WalkTuning(NamedTuple):
    mean: Array
    metric: Metric
    step_size: Array
    # Until the scales are known, early warm-up moves one coordinate at a time.
    scanning: Array


class WalkAdaptation(Adaptation):
    dense: bool = static()

    def initial(self, guess: Guess) -> WalkTuning:
        metric = guess.dense() if self.dense else LowRank.diagonal(guess.scale)
        step = np.full(len(guess.mean), _best_step_size(guess.mean.shape[1]))
        return WalkTuning(guess.mean, metric, step, ~guess.trusted)

    def observe(self, state: Any) -> Array:
        return state.position

    def update(self, state: Any, tuning: WalkTuning, window: Window) -> tuple[Any, WalkTuning]:
        xp, size = namespace(tuning.mean), state.position.shape[1]
        own_step, factor = step_size.pool(state.own_step, window)
        # The posterior's width in whitened coordinates, as the accepted step size implies it.
        implied = factor * tuning.step_size[:, None] / _best_step_size(size)
        implied = xp.where(tuning.scanning[:, None], implied / math.sqrt(size), implied)
        mean, metric, stretch = tuning.mean, tuning.metric, xp.ones_like(implied)
        if window.stage != "settle":
            mean, offsets = window.points(window.observed)
            moves = 0.25 * window.iterations * window.usable.sum(1) / size
            refit: Any = _refit_dense if self.dense else _refit_diagonal
            weight = xp.minimum(moves, offsets.shape[-1])
            metric, stretch = refit(metric, metric.whiten(offsets), implied, weight)
        # Keep the proposal's volume; the chains will then correct its size.
        step = _best_step_size(size) * xp.exp(xp.log(implied / stretch).mean(-1))
        if window.stage != "settle":
            step = xp.minimum(step, 1.5 * _best_step_size(size))
        early = (window.stage == "learn") & (window.elapsed < _SCAN_VISITS * size)

        def unless_scanning(old: Array, new: Array) -> Array:
            return xp.where((tuning.scanning & early).reshape(-1, *[1] * (old.ndim - 1)), old, new)

        learnt = own_step, WalkTuning(mean, metric, step, xp.zeros_like(tuning.scanning))
        own_step, tuning = jax.tree.map(unless_scanning, (state.own_step, tuning), learnt)
        return state._replace(own_step=own_step), tuning

    def describe(self, tuning: WalkTuning) -> dict[str, Any]:
        return {**tuning.metric.describe(), "step_size": tuning.step_size}


class GivenCovariance(WalkAdaptation):
    """Learns nothing. `cov` is a matrix, or unless `dense` a vector of variances."""

    cov: Array

    def initial(self, guess: Guess) -> WalkTuning:
        count = len(guess.mean)
        cov = np.repeat(np.asarray(self.cov, float)[None], count, axis=0)
        metric = Dense.from_covariance(cov) if self.dense else LowRank.diagonal(np.sqrt(cov))
        return WalkTuning(guess.mean, metric, np.ones(count), np.zeros(count, bool))

    def update(self, state: Any, tuning: WalkTuning, window: Window) -> tuple[Any, WalkTuning]:
        return state, tuning


def _refit_diagonal(
    metric: LowRank, white: Points, implied: Array, weight: Array
) -> tuple[Metric, Array]:
    """The new metric and how far it stretches the old. `weight` counts effective points."""
    xp, share = namespace(white), (weight / (weight + 3))[:, None]
    stretch = xp.sqrt(share * root_mean_square(white) ** 2 + (1 - share) * implied**2)
    stretch = xp.where(xp.isfinite(stretch * metric.scale), stretch, 1.0)
    return LowRank.diagonal(metric.scale * stretch), stretch


def _refit_dense(
    metric: Dense, white: Points, implied: Array, weight: Array
) -> tuple[Metric, Array]:
    xp, size = namespace(white), white.shape[1]
    share = (weight / (weight + size + 2))[:, None, None]
    seen = outer_mean(white / implied[..., None])
    variances, axes = eigen(share * seen + (1 - share) * xp.eye(size))
    stretch = xp.sqrt(variances)
    return metric.scaled(implied).stretched(axes, stretch), implied * stretch


def _best_step_size(size: int) -> float:
    """Roberts, Gelman and Gilks (1997)."""
    return 2.38 / math.sqrt(size)
