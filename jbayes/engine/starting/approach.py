"""Moving dispersed points towards the typical set, where there is no mode to start from.

A box around 0 ignores the data's units, so the density at its points may be thousands of orders of
magnitude too low. Such points are first shrunk towards 0. All then follow L-BFGS for as long as the
approximate mass around them grows: the density times the volume that its curvature implies, much as
in Pathfinder (Zhang et al. 2022). Maximising the density alone would lead them into the neck of a
funnel. Points are NumPy arrays (data set, search, size).
"""

import collections

import numpy as np

from jbayes.engine.starting.density import LARGEST_CLIMB, Density
from jbayes.numerics.ascent import Evaluate

# An optimisation ends when so many steps have not added this much to the log mass.
_PATIENCE, _GAIN = 5, 2.0
_LAST_FEW = 0.25
_MOST_STEPS, _MEMORY = 120, 8
# A point is shrunk if its log density is this many times as far below 0 as the origin's.
_EXTREME = 20.0
_SMALL_PARAMETER = 16


def approach(
    density: Density, points: np.ndarray, slices: list[slice], wanted: np.ndarray
) -> np.ndarray:
    """For the `wanted` data sets. `slices` are the parameters' places in the flat vector."""
    searches, size = _LBFGS(density, _shrunk_if_extreme(density, points, slices)), points.shape[2]
    first = kept = searches.points
    kept_value = searches.value
    best, waited = np.full(kept_value.shape, -np.inf), np.zeros(kept_value.shape)
    for _ in range(_MOST_STEPS):
        going = wanted[:, None] & ~searches.ended & (waited < _PATIENCE)
        # The last few searches go on only while their log density is in the lowest quarter.
        few = going.mean(1, keepdims=True) <= _LAST_FEW
        going &= ~(
            few & (kept_value >= np.sort(kept_value, axis=1)[:, kept_value.shape[1] // 4, None])
        )
        if not going.any():
            break
        gain = searches.step(going)
        mass = searches.value + np.log(searches.diagonal).sum(-1) / 2
        better = (gain > size) | ((gain > 0) & (mass > best + _GAIN))
        kept = np.where(better[..., None], searches.points, kept)
        kept_value, best = (
            np.where(better, searches.value, kept_value),
            np.where(better, mass, best),
        )
        waited = np.where(better, 0, waited + (gain > 0))
    # In many dimensions, a point far above the others is down a funnel, which a chain may never leave.
    usual = np.median(kept_value, axis=1, keepdims=True)
    if size > LARGEST_CLIMB and (deep := kept_value > usual + size / 2).any():
        lower = climbed_to(density, first, np.where(deep, usual, -np.inf))
        kept = np.where(deep[..., None], lower, kept)
    return kept


def climbed_to(evaluate: Evaluate, points: np.ndarray, level: np.ndarray) -> np.ndarray:
    """Each point climbs until its log density reaches `level`, or it can climb no more."""
    searches = _LBFGS(evaluate, points)
    for _ in range(_MOST_STEPS):
        if not (going := ~searches.ended & (searches.value < level)).any():
            break
        searches.step(going)
    return searches.points


def _shrunk_if_extreme(density: Density, points: np.ndarray, slices: list[slice]) -> np.ndarray:
    """Only the coordinates at fault are shrunk, such as the slope of an unscaled predictor."""
    origin = density(np.zeros_like(points[:, :1]))[0]
    floor = np.nan_to_num(origin - _EXTREME * (abs(origin) + points.shape[2]), nan=-np.inf)
    if (density(points)[0] >= floor).all():
        return points
    parts: list[slice] = []
    for own in slices:
        small = own.stop - own.start <= _SMALL_PARAMETER
        parts += [slice(i, i + 1) for i in range(own.start, own.stop)] if small else [own]
    given, points = points, points.copy()
    for part in (*parts, slice(None)):
        for _ in range(40):
            alone = np.zeros_like(points)
            alone[..., part] = points[..., part]
            if not (low := ~(density(alone)[0] >= floor)).any():
                break
            points[..., part] /= np.where(low, 4, 1)[..., None]
    return np.where(density.usable(points, needs_gradient=True)[..., None], points, given)


class _LBFGS:
    """L-BFGS from many points at once, one evaluation a step."""

    def __init__(self, evaluate: Evaluate, points: np.ndarray) -> None:
        self._evaluate, self.points = evaluate, points
        self.value, self._gradient = evaluate(points)
        self.ended, self.length = ~np.isfinite(self.value), np.ones_like(self.value)
        self._pairs: collections.deque[np.ndarray] = collections.deque(maxlen=_MEMORY)
        # The diagonal of the inverse Hessian is taken as √(Σ move² / Σ change²), which is right in
        # any units. `change` is that of the gradient.
        self._squares, slope = np.zeros((2, *points.shape)), abs(self._gradient)
        self.diagonal = 0.1 / np.maximum(slope, 1e-3 * slope.mean(-1, keepdims=True) + 1e-300)

    def step(self, going: np.ndarray) -> np.ndarray:
        """The gain in log density; 0 where the step was too long."""
        points, gradient, length = self.points, self._gradient, self.length
        move = self._direction() * (length * going)[..., None]
        # A step far beyond the point's own magnitude mostly lands on a plateau or overflows.
        move = move.clip(-1 - abs(points), 1 + abs(points))
        value, new_gradient = self._evaluate(points + move)
        gain, change = value - self.value, gradient - new_gradient
        better = going & (gain > 0) & np.isfinite(gain + new_gradient.sum(-1))
        curvature = np.vecdot(move, change)
        still_steep = curvature < 0.75 * np.vecdot(move, gradient)
        length = np.where(better, np.where(still_steep, 2 * length, length**0.5), length / 4)
        self.length = np.where(going, length, self.length)
        self.ended |= (self.length < 1e-12) | (better & (gain < 1e-4) & (length < 2))
        self.points = np.where(better[..., None], points + move, points)
        self._gradient = np.where(better[..., None], new_gradient, gradient)
        self.value = np.where(better, value, self.value)

        learns = (better & (curvature > 0))[..., None]
        self._pairs.append(
            np.where(learns, np.stack([move, change]) / curvature[..., None] ** 0.5, 0)
        )
        self._squares = np.where(learns, self._squares / 2 + self._pairs[-1] ** 2, self._squares)
        known = (self._squares > 0).all(0)
        self.diagonal = np.where(known, np.sqrt(np.divide(*self._squares)), self.diagonal)
        return np.where(better, gain, 0)

    def _direction(self) -> np.ndarray:
        """L-BFGS's two-loop recursion. Each pair is scaled so that move · change is 1, or is 0."""
        direction, weights = self._gradient, []
        for move, change in reversed(self._pairs):
            weights.append(np.vecdot(move, direction)[..., None])
            direction = direction - weights[-1] * change
        direction = self.diagonal * direction
        for (move, change), weight in zip(self._pairs, reversed(weights), strict=True):
            direction += (weight - np.vecdot(change, direction)[..., None]) * move
        return direction
