"""Many independent BFGS climbs at once, driven from the host so that they compile nothing new.

Arrays are NumPy: points are (data set, climber, size).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jbayes.numerics.metric import Dense, eigen

# Takes points and returns their log densities and gradients.
Evaluate = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Climb(NamedTuple):
    point: np.ndarray
    value: np.ndarray
    gradient: np.ndarray
    # The approximate inverse of the negative Hessian.
    covariance: np.ndarray
    # True where the rise that the quadratic model still expects is below the tolerance.
    arrived: np.ndarray


def climb(evaluate: Evaluate, start: Climb, iterations: int, tolerance: float = 1e-3) -> Climb:
    """One evaluation an iteration: each climber shrinks or grows its own step between them."""
    point, value, gradient, covariance, _ = start
    length, resting = np.ones_like(value), ~np.isfinite(value)
    for iteration in range(iterations + 1):
        direction = (covariance @ gradient[..., None])[..., 0]
        slope = np.vecdot(gradient, direction)
        arrived = (slope >= 0) & (slope * np.maximum(length, 1) < 2 * tolerance)
        resting |= arrived | ~(slope > 0) | (length < 1e-14)
        if resting.all() or iteration == iterations:
            break
        # A step far beyond the point's own magnitude mostly lands on a plateau or overflows.
        length = np.minimum(length, 1 / (np.abs(direction) / (2 + 2 * np.abs(point))).max(-1))
        move = np.where(resting[..., None], 0, length[..., None] * direction)
        new_value, new_gradient = evaluate(point + move)
        rise, change = new_value - value, gradient - new_gradient
        curvature, expected = np.vecdot(move, change), length * slope
        better = ~resting & (rise > 1e-4 * expected) & np.isfinite(rise + curvature)

        learns = better & (curvature > 1e-8 * expected)
        covariance = _update(covariance, move, change, np.where(learns, 1 / curvature, 0), learns)
        point = np.where(better[..., None], point + move, point)
        gradient = np.where(better[..., None], new_gradient, gradient)
        value = np.where(better, new_value, value)
        parabola = np.nan_to_num(expected / (2 * (expected - rise))).clip(0.05, 0.5)
        still_steep = np.where(learns, np.where(curvature < 0.1 * expected, 2.0, 1.0), 4 * length)
        length = np.where(resting, length, np.where(better, still_steep, length * parabola))
    return Climb(point, value, gradient, covariance, arrived & np.isfinite(value))


def curvature_at(
    evaluate: Evaluate, peak: Climb, nudge: float
) -> tuple[Dense, np.ndarray, np.ndarray]:
    """The normal approximation at each point, its log volume, and whether the point is a peak.

    Gradients are differenced along the axes of the climb's own covariance, so units do not matter.
    """
    rough = Dense.from_covariance(peak.covariance)
    probes = peak.point[..., None, :] + nudge * rough.factor.mT
    gradients = evaluate(probes.reshape(len(probes), -1, probes.shape[-1]))[1].reshape(probes.shape)
    hessian = rough.whiten_gradient((peak.gradient[..., None, :] - gradients).mT) / nudge
    values, axes = eigen((hessian + hessian.mT) / 2)
    peaked = np.isfinite(hessian).all((-2, -1)) & (values[..., 0] > 1e-13 * values[..., -1])
    peaked &= values[..., 0] > 1e-200
    metric = rough.stretched(axes, np.where(peaked[..., None], values**-0.5, 1.0))
    return metric, np.linalg.slogdet(metric.factor)[1], peaked


def _update(
    covariance: np.ndarray,
    move: np.ndarray,
    change: np.ndarray,
    rho: np.ndarray,
    learns: np.ndarray,
) -> np.ndarray:
    move, change = (np.where(learns[..., None], v, 0) for v in (move, change))
    image = (covariance @ change[..., None])[..., 0]
    overshoot = rho * np.vecdot(change, image)
    partner = rho[..., None] * ((1 + overshoot)[..., None] / 2 * move - image)
    return covariance + np.stack([move, partner], -1) @ np.stack([partner, move], -2)
