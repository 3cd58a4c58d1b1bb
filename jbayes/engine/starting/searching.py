"""BFGS from dispersed points, in rounds, until each mode with mass has been found repeatedly.

Points are NumPy arrays (data set, search, size).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jbayes.engine.starting.density import SEARCHES, Density
from jbayes.engine.starting.peaks import MOST_PEAKS, Peaks, take
from jbayes.engine.starting.rays import with_distant_modes
from jbayes.numerics.arrays import where_rows
from jbayes.numerics.ascent import Climb, curvature_at
from jbayes.numerics.records import Tree

_ASCENTS, _SMALL = 8, 16
# After n searches have found w peaks, the share of starts that lead to other peaks is expected to
# be w (w + 1) / (n (n − 1)) (Boender and Rinnooy Kan 1987). One peak in 16 searches gives this.
_UNSEEN_SHARE = 1 / 120
_SEVERAL = 3
# Where several peaks hold mass, a further one is likely.
_ROUNDS_IF_SEVERAL = 8


class SearchBudget(NamedTuple):
    # The most rounds of searches, how many points are screened to start the second, and how many
    # are scanned along the rays from a mode.
    rounds: int
    screened: int
    scanned: int


class Search(NamedTuple):
    # Where the first round ended.
    ends: Climb
    peaks: Peaks
    # By data set: whether the search stopped by its rule and not at its budget, and whether it
    # ended at more than one peak, however low.
    complete: np.ndarray
    several_peaks: np.ndarray


def search(
    density: Density,
    points: np.ndarray,
    scale: np.ndarray,
    further: Callable[[int, np.ndarray, int], np.ndarray],
    budget: SearchBudget,
    delta: float,
) -> Search:
    """`further(round, best point, count)` gives more starts."""
    ends, peaks = _ascend(density, points, scale, delta)
    latest, maxima, going = ends, np.zeros((len(points), 0)), np.ones(len(points), bool)
    for number in range(1, budget.rounds + 1):
        peaks = peaks.with_searches(density, latest, delta)
        maxima = np.hstack([maxima, np.where(latest.arrived, latest.value, np.nan)])
        distinct = np.maximum(np.isfinite(peaks.log_density).sum(1), _distinct(maxima))
        going &= ~_enough(peaks, distinct, number)
        fresh, best = None, peaks.centre[:, :1]
        if number == 1 and budget.screened and peaks.has_mass.any():
            fresh, doubtful = _leading_away(density, further(0, best, budget.screened), peaks)
            going |= doubtful & peaks.has_mass[:, 0]
        if number == budget.rounds or not (going & (peaks.has_mass.sum(1) < MOST_PEAKS)).any():
            break
        fresh = further(number, best, SEARCHES) if fresh is None else fresh
        limit = _iterations(points) * going
        latest = density.climb(fresh, _first_inverse_hessian(scale, density(fresh)[1]), limit)
        # An unfinished search goes on with the best mode's curvature; one at a mode stays there.
        own = take(peaks.metric, np.zeros((len(fresh), 1), int)).describe()["covariance"]
        latest = density.climb(latest.point, np.broadcast_to(own, latest.covariance.shape), limit)
        latest = latest._replace(arrived=latest.arrived & going[:, None])
    known = np.isfinite(peaks.log_density).sum(1)
    peaks = with_distant_modes(density, peaks, budget.scanned, _iterations(points), delta)
    several = (distinct > 1) | (np.isfinite(peaks.log_density).sum(1) > known)
    return Search(ends, peaks.with_wide_components(density, delta), ~going, several)


def _leading_away(
    density: Density, points: np.ndarray, peaks: Peaks
) -> tuple[np.ndarray, np.ndarray]:
    """Starts for a round, and whether the gradient at any of `points` leads away from the best mode.

    Those points come first, by log density. Screening one costs a fiftieth of a search. Under a
    log-concave density, the linear extrapolation to the mode rises at least as much as the log
    density does, and under a normal one twice as much.
    """
    values, gradients = density(points)
    promised, rise = (
        np.vecdot(gradients, peaks.centre[:, :1] - points),
        peaks.log_density[:, :1] - values,
    )
    away = (promised < np.maximum(rise / 2, 0)) & np.isfinite(values)
    chosen = np.argsort(np.where(away, -values, np.inf), axis=1, kind="stable")[:, :SEARCHES]
    return take(points, chosen), away.any(axis=1)


def _enough(peaks: Peaks, distinct: np.ndarray, rounds: int) -> np.ndarray:
    searches, several = rounds * SEARCHES, peaks.has_mass.sum(1) > 1
    covered = distinct * (distinct + 1) <= _UNSEEN_SHARE * searches * (searches - 1) + 1e-9
    repeated = (peaks.found >= _SEVERAL).all(1, where=peaks.has_mass) | (distinct <= 1)
    # A peak that only screening led to may never be found again.
    repeated |= distinct * (distinct + 1) * 2**12 < searches**2
    dominant = ~several & (2 * peaks.found[:, 0] >= searches)
    due = ~several | (rounds >= _ROUNDS_IF_SEVERAL)
    return (due & (dominant | (covered & repeated))) | ~peaks.has_mass[:, 0]


def _distinct(maxima: np.ndarray) -> np.ndarray:
    """How many different log densities each row has, NaN aside."""
    ordered = np.sort(maxima, axis=1)
    apart = np.diff(ordered, axis=1) > 0.02 + 1e-6 * abs(ordered[:, 1:])
    return np.isfinite(ordered[:, 0]) + apart.sum(1)


def _ascend(
    density: Density, points: np.ndarray, scale: np.ndarray, delta: float
) -> tuple[Climb, Peaks]:
    """BFGS may stall, so all searches restart with the best point's curvature until none gains."""
    iterations = _iterations(points)
    searches = density.climb(points, _first_inverse_hessian(scale, density(points)[1]), iterations)
    result: Tree = None
    done, patience = np.zeros(len(points), bool), 3 if points.shape[2] <= _SMALL else 1
    for ascent in range(_ASCENTS):
        before = np.fmax(searches.value, -np.inf)
        rank = np.where(searches.arrived | ~searches.arrived.any(1, keepdims=True), before, -np.inf)
        best = take(searches, rank.argmax(axis=1)[:, None])
        metric, volume, peaked = curvature_at(density, best, delta)
        if result is not None and (done | (~peaked[:, 0] & (ascent >= patience))).all():
            break
        covariance = np.broadcast_to(metric.describe()["covariance"], searches.covariance.shape)
        searches = density.climb(searches.point, covariance, iterations * ~done)
        highest = np.where(searches.arrived, searches.value, -np.inf).max(axis=1, keepdims=True)
        best = best._replace(arrived=np.abs(highest - best.value) < 0.1)
        lagging = (searches.value - before > 1) & (searches.value < best.value - 1)
        # A data set that is done keeps its result, whatever the others still need.
        latest = searches, Peaks.at(best, metric, volume, peaked)
        result = latest if result is None else where_rows(done, result, latest)
        done |= np.isfinite(latest[1].log_density[:, 0]) & ~lagging.any(axis=1)
        # A funnel has no mode, and following its neck is expensive in many dimensions.
        done |= ~np.isfinite(best.value[:, 0]) | (~peaked[:, 0] & (ascent >= patience))
        if done.all():
            break
    return result


def _iterations(points: np.ndarray) -> np.ndarray:
    return np.full(len(points), 100 if points.shape[2] <= _SMALL else 40)


def _first_inverse_hessian(scale: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """A diagonal covariance for each search, wide enough that its first step is a real one."""
    variances = np.broadcast_to(scale[:, None] ** 2, gradient.shape)
    boost = np.clip(np.nan_to_num(1 / np.abs(variances * gradient).max(axis=2)), 1, 1e100)
    return (variances * boost[..., None])[..., None] * np.eye(scale.shape[1])
