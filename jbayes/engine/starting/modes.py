"""Starting points around the modes that a search has found. Every mode with mass gets some.

If there is one mode and its normal approximation is poor, as in a funnel or a hierarchy, the search
is ignored. Points are NumPy arrays (data set, search, size).
"""

from typing import NamedTuple

import jax
import numpy as np

from jbayes.engine.starting.density import Density
from jbayes.engine.starting.peaks import (
    MOST_PEAKS,
    NEGLIGIBLE_LOG_MASS,
    Peaks,
    negligible_gap,
    take,
)
from jbayes.engine.starting.searching import Search
from jbayes.numerics.arrays import where_rows
from jbayes.numerics.metric import Dense
from jbayes.samplers.protocol import Guess, Modes

_OVERDISPERSION = 1.5


class StartsAtModes(NamedTuple):
    starts: np.ndarray
    guess: Guess
    # By data set: whether the starts are around modes, and how many of the first searches ended
    # where the mass is negligible, so that their chains start at a mode instead.
    used: np.ndarray
    recalled: np.ndarray


def rough_guess(points: np.ndarray, gradients: np.ndarray | None) -> Guess:
    """Rough posterior sds from how the gradient varies among dispersed points, by medians."""
    guess = Guess.blank(points.shape[2], len(points)).replace(mean=points.mean(axis=1))
    if gradients is None:
        return guess
    spread, slope = (np.median(np.abs(x - np.roll(x, 1, axis=1)), 1) for x in (points, gradients))
    scale = np.sqrt(spread / slope)
    return guess.replace(scale=np.where((scale > 1e-100) & (scale < 1e100), scale, 1.0))


def starts_around(
    density: Density, found: Search, points: np.ndarray, rough: Guess, noise: np.ndarray
) -> StartsAtModes:
    """`points` are where the search began, and `noise` is standard normal and shaped like them."""
    (ends, peaks), size, turns = found[:2], points.shape[2], np.arange(points.shape[1])
    best, count = take(peaks, np.zeros((len(points), 1), int)), peaks.has_mass.sum(1)
    # The log density of a normal distribution is size / 2 lower at a draw than at its mode, on
    # average. The approximation is trusted if the posterior's falls by not much more.
    drop = best.log_density - density(best.centre + _colored(best.metric, noise))[0]
    trusted = (count > 0) & ((drop < 2 * size + 4).mean(axis=1) >= 0.7)
    used = trusted | ((count > 0) & found.several_peaks)

    gap, nearest = best.log_density - ends.value, peaks.nearest(ends)
    # After a search for several modes, an end far below them is taken for a slope or a saddle.
    negligible = ~(
        gap
        < np.where(
            found.several_peaks[:, None], NEGLIGIBLE_LOG_MASS + 2 * size, negligible_gap(size)
        )
    )
    negligible &= nearest < 0
    recalled = negligible | (nearest >= count[:, None])
    own = take(peaks, turns % np.maximum(count, 1)[:, None]) if count.max() > 1 else best
    centre, offset = np.broadcast_to(own.centre, points.shape), _colored(own.metric, noise)
    # A search that reached no mode may still have found mass, so its chains start where it ended.
    # If that is above the best mode it was entering a funnel, and they start where it began.
    off_peak = ((nearest < 0) & ~negligible & (turns >= count[:, None]))[..., None]
    centre = np.where(off_peak, np.where((gap < 0)[..., None], points, ends.point), centre)
    starts = _scatter(density, centre, _OVERDISPERSION * offset * ~off_peak, size)

    dense = jax.tree.map(lambda x: x[:, 0], best.metric)
    at_mode = Guess(best.centre[:, 0], np.sqrt(dense.variances()), dense, trusted)
    starts, guess = where_rows(
        used, (starts, at_mode), (points, rough.replace(metric=rough.dense()))
    )
    return StartsAtModes(starts, guess, used, recalled.sum(axis=1) * used)


def as_modes(peaks: Peaks, guess: Guess, complete: np.ndarray) -> Modes:
    """Padded to a power of 2. A data set with fewer than two modes has its guess as its only one."""
    has_mass = peaks.has_mass
    count = min(1 << int(has_mass.sum(1).max() - 1).bit_length(), MOST_PEAKS)
    place = np.broadcast_to(np.arange(count), (len(has_mass), count))
    real = place < np.maximum(has_mass.sum(1), 1)[:, None]
    chosen = take(peaks, place * real)
    single = jax.tree.map(lambda x: x[:, None].repeat(count, 1), (guess.mean, guess.dense()))
    centre, metric = where_rows(has_mass.sum(1) > 1, (chosen.centre, chosen.metric), single)
    log_weight = np.where(real, np.nan_to_num(chosen.log_mass - chosen.log_mass[:, :1]), -np.inf)
    return Modes(centre, metric, np.linalg.slogdet(metric.factor)[1], log_weight, complete)


def _scatter(density: Density, centre: np.ndarray, offset: np.ndarray, size: int) -> np.ndarray:
    """Points around the centres. An offset is halved until the log density is not far too low."""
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
