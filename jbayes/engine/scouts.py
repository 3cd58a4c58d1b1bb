"""Scouts climb from dispersed points, so that chains can start around the modes that they find.

Every mode that may hold mass keeps its scouts. Where a normal law describes the best mode badly,
as in a funnel or a hierarchy, the climb is set aside and warm-up starts from the dispersed points.
Points are NumPy arrays (data set, scout, size).
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from jbayes.engine.survey import Survey
from jbayes.numerics.ascent import Climb, curvature_at
from jbayes.numerics.metric import Dense
from jbayes.numerics.records import Tree
from jbayes.samplers.protocol import Guess

_ROUNDS = 4
_OVERDISPERSION = 1.5
# By its normal approximation, a mode with less than e^-20 of the best one's mass is left.
_NEGLIGIBLE_LOG_MASS = 20.0


class Report(NamedTuple):
    starts: np.ndarray
    guess: Guess
    # (data set, scout): moved to the best mode from a negligible place; left in another mode.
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


def explore(
    survey: Survey, points: np.ndarray, rough: Guess, noise: np.ndarray, nudge: float
) -> Report:
    """`noise` is standard normal, shaped like `points`. `nudge` suits the arithmetic's precision."""
    size = points.shape[2]
    scouts, best, metric, volume, peaked = _ascend(survey, points, rough.scale, nudge)

    # A normal law loses size / 2 in log density, on average, from its mode to a draw.
    drop = best.value - survey(best.point + _colored(metric, noise))[0]
    trusted = peaked[:, 0] & best.arrived[:, 0] & ((drop < 2 * size + 4).mean(axis=1) >= 0.7)
    distance = np.linalg.norm(metric.whiten((scouts.point - best.point)[..., None]), axis=(2, 3))
    gap = best.value - scouts.value
    recalled = ~(gap < hopeless_gap(size))
    away = ~(distance < 1) & ~recalled & trusted[:, None]
    centre = np.broadcast_to(best.point, points.shape)
    offset, elsewhere = _colored(metric, noise), np.zeros_like(away)
    if away.any():
        own, own_volume, own_peak = _curvatures(survey, scouts, away, nudge)
        settled = away & scouts.arrived & own_peak
        recalled |= settled & (gap + volume - own_volume > _NEGLIGIBLE_LOG_MASS)
        away &= ~recalled
        elsewhere = away & settled
        # One still climbing above the best mode is on its way down a funnel: it starts afresh.
        unsettled = np.where((gap < 0)[..., None], points, scouts.point)
        centre = np.where(
            away[..., None], np.where(settled[..., None], scouts.point, unsettled), centre
        )
        offset = np.where(away[..., None], _colored(own, noise) * settled[..., None], offset)

    starts = _scatter(survey, centre, _OVERDISPERSION * offset, size)
    chosen = trusted[:, None, None]
    dense = jax.tree.map(lambda a, b: np.where(chosen, a[:, 0], b), metric, rough.dense())
    mean = np.where(trusted[:, None], best.point[:, 0], rough.mean)
    guess = Guess(mean, np.sqrt(dense.variances()), dense, trusted)
    return Report(np.where(chosen, starts, points), guess, recalled & trusted[:, None], elsewhere)


def _ascend(
    survey: Survey, points: np.ndarray, scale: np.ndarray, nudge: float
) -> tuple[Climb, Climb, Dense, np.ndarray, np.ndarray]:
    """BFGS may stall, so all climb again, with the best point's curvature, until none gains."""
    iterations = 100 + 2 * points.shape[2]
    scouts = survey.climb(points, _bold(scale, survey(points)[1]), iterations)
    result: Tree = None
    done = np.zeros(len(points), bool)

    def keep_done(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return np.where(done.reshape(-1, *[1] * (new.ndim - 1)), old, new)

    for _ in range(_ROUNDS):
        height = np.fmax(scouts.value, -np.inf)
        rank = np.where(scouts.arrived | ~scouts.arrived.any(1, keepdims=True), height, -np.inf)
        best = _take(scouts, rank.argmax(axis=1)[:, None])
        metric, volume, peaked = curvature_at(survey, best, nudge)
        known = metric.describe()["covariance"]
        covariance = np.where(
            peaked[..., None, None], known, _bold(np.ones_like(scale), scouts.gradient)
        )
        scouts = survey.climb(scouts.point, covariance, iterations)
        highest = np.where(scouts.arrived, scouts.value, -np.inf).max(axis=1, keepdims=True)
        best = best._replace(arrived=np.abs(highest - best.value) < 0.1)
        lagging = (scouts.value - height > 1) & (scouts.value < best.value - 1)
        # A data set that is done keeps its result, whatever the others still need.
        latest = scouts, best, metric, volume, peaked
        result = latest if result is None else jax.tree.map(keep_done, result, latest)
        done |= (best.arrived & peaked)[:, 0] & ~lagging.any(axis=1)
        if (done | ~np.isfinite(best.value[:, 0])).all():
            break
    return result


def _bold(scale: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """A diagonal covariance for each scout, wide enough that its first step is a real one."""
    variances = np.broadcast_to(scale[:, None] ** 2, gradient.shape)
    boost = np.clip(np.nan_to_num(1 / np.abs(variances * gradient).max(axis=2)), 1, 1e100)
    return (variances * boost[..., None])[..., None] * np.eye(scale.shape[1])


def _curvatures(
    survey: Survey, scouts: Climb, wanted: np.ndarray, nudge: float
) -> tuple[Dense, np.ndarray, np.ndarray]:
    """`curvature_at` for the wanted scouts. The entries of the others mean nothing."""
    order = np.argsort(~wanted, axis=1, kind="stable")
    count = wanted.sum(axis=1).max()
    found = curvature_at(survey, _take(scouts, order[:, :count]), nudge)
    return _take(found, np.minimum(np.argsort(order, axis=1), count - 1))


def _scatter(survey: Survey, centre: np.ndarray, offset: np.ndarray, size: int) -> np.ndarray:
    """Points around the centres, drawn in where they would fall off a cliff."""
    floor = survey(centre)[0] - 5 * size - 15
    for _ in range(8):
        value, gradient = survey(centre + offset)
        good = ((value > floor) & np.isfinite(value + gradient.sum(-1)))[..., None]
        if (good | ~np.isfinite(floor)[..., None]).all():
            break
        offset = np.where(good, offset, offset / 2)
    return np.where(good, centre + offset, centre)


def _colored(metric: Dense, noise: np.ndarray) -> np.ndarray:
    return metric.color(noise[..., None])[..., 0]


def _take(tree: Tree, index: np.ndarray) -> Tree:
    return jax.tree.map(lambda x: x[np.arange(len(index))[:, None], index], tree)
