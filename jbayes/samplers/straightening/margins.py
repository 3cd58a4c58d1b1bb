"""An increasing function of each log scale that makes its marginal distribution near normal.

A scale that the data allow to be 0 has a long lower tail and a steep upper one, which no single
step size suits. The function is piecewise linear with rounded corners.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import ndtr

from jbayes.numerics.arrays import namespace
from jbayes.numerics.entries import Entries, entries_of, with_entries
from jbayes.numerics.records import Array, Record, static

_KNOTS, _ROUNDING = np.linspace(-3, 3, 7), 0.6
# The mean gradient is taken in this many bins of the points.
_BINS = 7
# A log scale with a smaller sd is near normal as it is.
_NARROW = 0.15
# With a larger standard error, for one sd of the scale, a bin's mean gradient tells nothing.
_NOISY = 1.5


class Margins(Record):
    """Its methods are those of `Funnel`."""

    entries: Entries = static()
    # (entry,), and (entry, piece) for the pieces before, between and after the knots.
    centre: Array
    slopes: Array

    @staticmethod
    def plain(entries: Entries, datasets: int) -> "Margins":
        shape = datasets, len(entries)
        return Margins(entries, np.zeros(shape), np.ones((*shape, len(_KNOTS) + 1)))

    def forward(self, z: Array) -> tuple[Array, Array, Callable[[Array], Array]]:
        x, slope, bend = self._curve(entries_of(z, self.entries))

        def pulled_back(gradient: Array) -> Array:
            changed = slope * entries_of(gradient, self.entries) + bend / slope
            return with_entries(gradient, self.entries, changed)

        return with_entries(z, self.entries, x), namespace(z).log(slope.prod(-2)), pulled_back

    def inverse(self, x: Array, gradient: Array) -> tuple[Array, Array, Array]:
        wanted, grid = entries_of(x, self.entries), np.sinh(np.linspace(-20, 20, 400)) / 2
        table = self._curve(grid + 0 * wanted[..., :1])[0].reshape(-1, len(grid))
        pairs = zip(wanted.reshape(len(table), -1), table, strict=True)
        own = np.array([np.interp(*pair, grid) for pair in pairs]).reshape(wanted.shape)
        for _ in range(3):
            reached, slope, _ = self._curve(own)
            own += (wanted - reached) / slope
        z = with_entries(x, self.entries, own)
        _, log_jacobian, pulled_back = self.forward(z)
        return z, log_jacobian, pulled_back(gradient)

    def pushed_forward(self, z: Array, gradient: Array) -> tuple[Array, Array, Array]:
        x, slope, bend = self._curve(entries_of(z, self.entries))
        own = (entries_of(gradient, self.entries) - bend / slope) / slope
        x, gradient = with_entries(z, self.entries, x), with_entries(gradient, self.entries, own)
        return x, np.log(slope.prod(-2)), gradient

    def refit(self, x: np.ndarray, gradient: np.ndarray, anchors: int) -> "Margins":
        """The mean gradient at a value is the slope of its marginal log density there."""
        x, gradient = (entries_of(a, self.entries) for a in (x, gradient))
        levels = np.concatenate([_KNOTS[:1] - 0.7, _KNOTS, _KNOTS[-1:] + 0.7])
        pairs = zip(*(a.reshape(-1, a.shape[-1]) for a in (x, gradient)), strict=True)
        wanted = np.array([_quantiles(own, slope, anchors, levels) for own, slope in pairs])
        wanted = wanted.reshape(*self.centre.shape, -1)
        new = self.replace(slopes=np.diff(wanted) / np.diff(levels))
        for _ in range(3):
            reached = new._curve(levels + 0 * wanted)[0]
            new = new.replace(slopes=new.slopes * np.diff(wanted) / np.diff(reached))
        new = new.replace(slopes=_without_compressed_tails(new.slopes))
        shift = (wanted - new._curve(levels + 0 * wanted)[0])[..., len(levels) // 2]
        sound = np.isfinite(shift) & (new.slopes > 0).all(-1)
        slopes = np.where(sound[..., None], new.slopes, self.slopes)
        return self.replace(centre=self.centre + np.where(sound, shift, 0), slopes=slopes)

    def _curve(self, z: Array) -> tuple[Array, Array, Array]:
        """The function and its first two derivatives, for (..., entry, point)."""
        xp, first = namespace(z), self.slopes[..., :1]
        offset = z[..., None, :] - _KNOTS[:, None].astype(z.dtype)
        root, turn = xp.sqrt(offset**2 + _ROUNDING**2), xp.diff(self.slopes)[..., None] / 2
        value = self.centre[..., None] + first * z + (turn * (offset + root)).sum(-2)
        slope = first + (turn * (1 + offset / root)).sum(-2)
        return value, slope, _ROUNDING**2 * (turn / (root * root * root)).sum(-2)


def _without_compressed_tails(slopes: np.ndarray) -> np.ndarray:
    """A slope that is too small in a tail would make that tail long in z, and slow to explore.

    So slopes never decrease along the longer tail, and none is below half their median.
    """
    low, high = np.split(slopes, 2, axis=-1)
    rising_low = np.maximum.accumulate(low[..., ::-1], axis=-1)[..., ::-1]
    low_is_long = low[..., -2:].sum(-1, keepdims=True) > high[..., :2].sum(-1, keepdims=True)
    low = np.where(low_is_long, rising_low, low)
    high = np.where(low_is_long, high, np.maximum.accumulate(high, axis=-1))
    return np.maximum(np.concatenate([low, high], -1), np.median(slopes, -1, keepdims=True) / 2)


def _quantiles(x: np.ndarray, gradient: np.ndarray, anchors: int, levels: np.ndarray) -> np.ndarray:
    """Marginal quantiles at the normal scores `levels`. The last `anchors` points lie far in the tails."""
    order = np.argsort(x[:-anchors])[: (len(x) - anchors) // _BINS * _BINS].reshape(_BINS, -1)
    # Each bin's extreme gradients are trimmed, since a chain outside the typical set gives
    # outliers.
    trimmed = np.sort(gradient[order])[:, 1:-1]
    places, scores = x[order].mean(1), trimmed.mean(1)
    middle, spread = places[_BINS // 2], np.ptp(places) / 3
    far = (
        np.flatnonzero((x[-anchors:] < places[0] - spread) | (x[-anchors:] > places[-1] + spread))
        - anchors
    )
    error = np.sqrt(trimmed.var(1).mean() / trimmed.shape[1]) * spread
    if not (spread > _NARROW and error < _NOISY):
        return middle + spread * levels
    # On a side with no anchors, the gradient is taken to steepen half as fast as in the last bins.
    beyond: list[Any] = [(x[far], gradient[far])]
    for side, last, inner in ((-1, 0, 2), (1, -1, -3)):
        if not (side * (x[far] - middle) > 0).any():
            bend = min((scores[last] - scores[inner]) / (places[last] - places[inner]), 0) / 2
            beyond.append(
                ([places[last] + 8 * side * spread], [scores[last] + 8 * side * spread * bend])
            )
    places, scores = (
        np.concatenate(pieces) for pieces in zip((places, scores), *beyond, strict=True)
    )
    order = np.argsort(places)
    grid = middle + spread * np.sinh(np.linspace(-4, 4, 401))
    # The gradient grows exponentially in a steep tail, and is about constant in a long one.
    score = np.sinh(np.interp(grid, places[order], np.arcsinh(scores[order] * spread))) / spread
    from scipy.integrate import cumulative_trapezoid  # It takes a tenth of a second.

    log_density = cumulative_trapezoid(score, grid, initial=0)
    mass = cumulative_trapezoid(np.exp(log_density - log_density.max()), grid, initial=0)
    if max(log_density[[0, -1]]) > log_density.max() - 5:
        return middle + spread * levels
    return np.interp(ndtr(levels), mass / mass[-1], grid)
