"""Searches climb from dispersed points, so that chains can start around the modes that they find.

Every mode that may hold mass keeps its searches. Where a normal law describes the best mode badly,
as in a funnel or a hierarchy, the climb is set aside and warm-up starts from the dispersed points.
Points are NumPy arrays (data set, search, size).
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from jbayes.engine.starting.density import Density
from jbayes.numerics.ascent import Climb, curvature_at
from jbayes.numerics.metric import Dense
from jbayes.numerics.records import Tree
from jbayes.samplers.protocol import Guess

_ROUNDS = 4
_OVERDISPERSION = 1.5
# By its normal approximation, a mode with less than e^-20 of the best one's mass is left.
_NEGLIGIBLE_LOG_MASS = 20.0


class Modes(NamedTuple):
    starts: np.ndarray
    guess: Guess
    # (data set, search): moved to the best mode from a negligible place; left in another mode.
    recalled: np.ndarray
    elsewhere: np.ndarray


def hopeless_gap(size: int) -> float:
    """A region this far below the best holds no mass, were it a million times as wide every way."""
    return 30 + size * math.log(1e6)


def rough_guess(points: np.ndarray, gradients: np.ndarray | None) -> Guess:
    """Scales from how the gradient varies among dispersed points; medians ignore the wild ones."""
    guess = Guess.blank(points.shape[2], len(points)).replace(mean=points.mean(axis=1))
    if gradients is None:
        return guess
    spread, slope = (np.median(np.abs(x - np.roll(x, 1, axis=1)), 1) for x in (points, gradients))
    scale = np.sqrt(spread / slope)
    return guess.replace(scale=np.where((scale > 1e-100) & (scale < 1e100), scale, 1.0))


def find_modes(
    density: Density, points: np.ndarray, rough: Guess, noise: np.ndarray, nudge: float
) -> Modes:
    """`noise` is standard normal, shaped like `points`. `nudge` suits the arithmetic's precision."""
    size = points.shape[2]
    searches, best, metric, volume, peaked = _ascend(density, points, rough.scale, nudge)

    # A normal law loses size / 2 in log density, on average, from its mode to a draw.
    drop = best.value - density(best.point + _colored(metric, noise))[0]
    trusted = peaked[:, 0] & best.arrived[:, 0] & ((drop < 2 * size + 4).mean(axis=1) >= 0.7)
    distance = np.linalg.norm(metric.whiten((searches.point - best.point)[..., None]), axis=(2, 3))
    gap = best.value - searches.value
    recalled = ~(gap < hopeless_gap(size))
    away = ~(distance < 1) & ~recalled & trusted[:, None]
    centre = np.broadcast_to(best.point, points.shape)
    offset, elsewhere = _colored(metric, noise), np.zeros_like(away)
    if away.any():
        own, own_volume, own_peak = _curvatures(density, searches, away, nudge)
        settled = away & searches.arrived & own_peak
        recalled |= settled & (gap + volume - own_volume > _NEGLIGIBLE_LOG_MASS)
        away &= ~recalled
        elsewhere = away & settled
        # One still climbing above the best mode is on its way down a funnel: it starts afresh.
        unsettled = np.where((gap < 0)[..., None], points, searches.point)
        centre = np.where(
            away[..., None], np.where(settled[..., None], searches.point, unsettled), centre
        )
        offset = np.where(away[..., None], _colored(own, noise) * settled[..., None], offset)

    starts = _scatter(density, centre, _OVERDISPERSION * offset, size)
    chosen = trusted[:, None, None]
    dense = jax.tree.map(lambda a, b: np.where(chosen, a[:, 0], b), metric, rough.dense())
    mean = np.where(trusted[:, None], best.point[:, 0], rough.mean)
    guess = Guess(mean, np.sqrt(dense.variances()), dense, trusted)
    return Modes(np.where(chosen, starts, points), guess, recalled & trusted[:, None], elsewhere)


def _ascend(
    density: Density, points: np.ndarray, scale: np.ndarray, nudge: float
) -> tuple[Climb, Climb, Dense, np.ndarray, np.ndarray]:
    """BFGS may stall, so all climb again, with the best point's curvature, until none gains."""
    iterations = 100 + 2 * points.shape[2]
    searches = density.climb(points, _bold(scale, density(points)[1]), iterations)
    result: Tree = None
    done = np.zeros(len(points), bool)

    def keep_done(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return np.where(done.reshape(-1, *[1] * (new.ndim - 1)), old, new)

    for _ in range(_ROUNDS):
        height = np.fmax(searches.value, -np.inf)
        rank = np.where(searches.arrived | ~searches.arrived.any(1, keepdims=True), height, -np.inf)
        best = _take(searches, rank.argmax(axis=1)[:, None])
        metric, volume, peaked = curvature_at(density, best, nudge)
        known = metric.describe()["covariance"]
        covariance = np.where(
            peaked[..., None, None], known, _bold(np.ones_like(scale), searches.gradient)
        )
        searches = density.climb(searches.point, covariance, iterations)
        highest = np.where(searches.arrived, searches.value, -np.inf).max(axis=1, keepdims=True)
        best = best._replace(arrived=np.abs(highest - best.value) < 0.1)
        lagging = (searches.value - height > 1) & (searches.value < best.value - 1)
        # A data set that is done keeps its result, whatever the others still need.
        latest = searches, best, metric, volume, peaked
        result = latest if result is None else jax.tree.map(keep_done, result, latest)
        done |= (best.arrived & peaked)[:, 0] & ~lagging.any(axis=1)
        if (done | ~np.isfinite(best.value[:, 0])).all():
            break
    return result


def _bold(scale: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """A diagonal covariance for each search, wide enough that its first step is a real one."""
    variances = np.broadcast_to(scale[:, None] ** 2, gradient.shape)
    boost = np.clip(np.nan_to_num(1 / np.abs(variances * gradient).max(axis=2)), 1, 1e100)
    return (variances * boost[..., None])[..., None] * np.eye(scale.shape[1])


def _curvatures(
    density: Density, searches: Climb, wanted: np.ndarray, nudge: float
) -> tuple[Dense, np.ndarray, np.ndarray]:
    """`curvature_at` for the wanted searches. The entries of the others mean nothing."""
    order = np.argsort(~wanted, axis=1, kind="stable")
    count = wanted.sum(axis=1).max()
    found = curvature_at(density, _take(searches, order[:, :count]), nudge)
    return _take(found, np.minimum(np.argsort(order, axis=1), count - 1))


def _scatter(density: Density, centre: np.ndarray, offset: np.ndarray, size: int) -> np.ndarray:
    """Points around the centres, drawn in where they would fall off a cliff."""
    floor = density(centre)[0] - 5 * size - 15
    for _ in range(8):
        value, gradient = density(centre + offset)
        good = ((value > floor) & np.isfinite(value + gradient.sum(-1)))[..., None]
        if (good | ~np.isfinite(floor)[..., None]).all():
            break
        offset = np.where(good, offset, offset / 2)
    return np.where(good, centre + offset, centre)


def _colored(metric: Dense, noise: np.ndarray) -> np.ndarray:
    return metric.color(noise[..., None])[..., 0]


def _take(tree: Tree, index: np.ndarray) -> Tree:
    return jax.tree.map(lambda x: x[np.arange(len(index))[:, None], index], tree)
