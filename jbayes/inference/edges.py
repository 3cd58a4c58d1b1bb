"""Entries of the data that move a bound or a jump of the density, which no derivative can see."""

import math
from collections.abc import Callable

import numpy as np

from jbayes.errors import InputError

_REMEDY = (
    "where the derivative of a mean is not a covariance. Refit with model.with_data at two values "
    "instead."
)
# Shifts of an entry, relative to its size, between which jumps are looked for.
_SHIFTS = np.concatenate([-(4.0 ** -np.arange(11)), 4.0 ** -np.arange(11)[::-1]]) * 0.9
_HALVINGS = 30
_SMALLEST_JUMP = 1e-4


def refuse_a_bound(
    name: str, log_density: Callable[[np.ndarray], np.ndarray], value: np.ndarray
) -> None:
    """Moving a bound makes the density 0 at some draws, and hardly changes it at the others."""
    before = log_density(value)
    for direction in (1, -1):
        inside, outside, shift = 0.0, math.inf, 1e-6 * (np.abs(value).max() or 1)
        for _ in range(60):
            after = log_density(np.asarray(value + direction * shift))
            alive = np.isfinite(after)
            if alive.any() and not alive.all():
                if np.median(before[alive] - after[alive]) < 20:
                    raise InputError(f"{name} moves a bound of the support, {_REMEDY}")
                break
            inside, outside = (shift, outside) if alive.all() else (inside, shift)
            if alive.all() and np.median(before - after) > 1e4:
                break
            shift = 4 * shift if outside == math.inf else (inside + outside) / 2


def refuse_a_jump(name: str, along: Callable[..., np.ndarray], draws: int) -> None:
    """`along(draw, shift)` gives the log density and its slope, as (2, count), for relative shifts.

    Between two shifts a continuous density changes by no more than its slopes allow, or does so
    once they are close enough. A jump matters if the shift that crosses it differs from draw to draw.
    """

    def excess(cells: np.ndarray) -> np.ndarray:
        """`cells` is (end, [shift, log density, slope], cell)."""
        width, rise = cells[1, :2] - cells[0, :2]
        low, high = np.sort(cells[:, 2] * width, axis=0)
        beyond = np.maximum(rise - high, low - rise) - 1e-12 * np.abs(cells[:, 1]).sum(0)
        return np.nan_to_num(beyond, posinf=0)

    draw, shift = np.arange(draws).repeat(len(_SHIFTS)), np.tile(_SHIFTS, draws)
    ends, same = np.vstack([shift, along(draw, shift)]), draw[:-1] == draw[1:]
    cells, draw = np.stack([ends[:, :-1], ends[:, 1:]])[..., same], draw[1:][same]
    with np.errstate(all="ignore"):
        for _ in range(_HALVINGS):
            if not (suspect := excess(cells) > _SMALLEST_JUMP).any():
                return
            cells, draw = cells[..., suspect], draw[suspect]
            middle = np.vstack([shift := cells[:, 0].mean(0), along(draw, shift)])
            left, right = np.stack([cells[0], middle]), np.stack([middle, cells[1]])
            cells = np.where(excess(left) > excess(right), left, right)
    places = cells[0, 0]
    nearest = np.array([min(places[draw == one], key=abs) for one in np.unique(draw)])
    if nearest.std() > max(np.abs(nearest).min() / 2, 1e-8):
        raise InputError(f"{name} moves a jump in the density, {_REMEDY}")
