"""Whether two tables of one batch agree: to rounding, or to within Monte Carlo error."""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import ndtri, stdtr

from jbayes.studies.design import estimate_columns

if TYPE_CHECKING:
    import pandas as pd

# Relative to a value, or to the width of its interval.
_TOLERANCE = 1e-8
# How many times that an optimiser may stop from where it did on another machine.
_ITERATIVE = 100
# In standard errors, which are themselves estimates.
_FURTHEST = 7.0
_FALSE_ALARM = 1e-7
# Samplers differ by less than this in their bias at a given ESS, in posterior sds.
_NEGLIGIBLE = 0.02
# A statistic may move this many times as far as it does between two new fits.
_TIMES_CHANCE = 5.0


def are_close(old: Any, new: Any, scale: Any = None) -> bool:
    """To within rounding, on a scale that is by default the typical size."""
    old, new = np.asarray(old, float), np.asarray(new, float)
    if scale is None:
        scale = np.median(np.abs(old[np.isfinite(old)])) if np.isfinite(old).any() else 0
    slack = _TOLERANCE * np.nan_to_num(np.asarray(scale, float), posinf=0) + 1e-14
    return bool(np.isclose(new, old, rtol=_TOLERANCE, atol=slack, equal_nan=True).all())


class Agreement:
    """Of two tables with the same rows. An `iterative` estimator's last digits count for less."""

    def __init__(
        self, old: "pd.DataFrame", new: "pd.DataFrame", level: float, iterative: bool
    ) -> None:
        self._old, self._new, self._level, self._iterative = old, new, level, iterative
        self._columns = estimate_columns(level)

    def is_repeated(self, rows: Any = slice(None)) -> bool:
        old, new = self._old[rows], self._new[rows]
        if not self._iterative:
            return all(are_close(old[n], new[n], 4 * self._width(old)) for n in self._columns)
        scale = _ITERATIVE * np.fmax(old["sd"], old["mean"].abs()).fillna(1)
        stored, found = (table.get("p_value", np.full(len(table), np.nan)) for table in (old, new))
        return (
            list(old["status"]) == list(new["status"])
            and all(are_close(old[name], new[name], scale) for name in self._columns)
            and are_close(stored, found, _ITERATIVE)
        )

    def is_within_error(self) -> bool:
        """No replicate's centre is far out, and no parameter's centres or spreads moved together."""
        old, new = self._old, self._new
        failed = [(table["status"] == "failed").to_numpy() for table in (old, new)]
        sampled = [table["r_hat"].notna().any() for table in (old, new)]
        if not all(sampled) or np.mean(failed[0] != failed[1]) > 0.2:
            return False
        with np.errstate(all="ignore"):
            both = (old["mean"].notna() & new["mean"].notna()).to_numpy()
            (one, spread, error), (other, spread_2, error_2) = (
                _centres(t, both, self._width(t)) for t in (old, new)
            )
            shift, ratio = (other - one) / spread, np.log(spread_2 / spread)
            if np.any(
                np.abs(other - one) > _FURTHEST * np.hypot(error, error_2) + _TOLERANCE * abs(one)
            ):
                return False
        trusted = ((old["status"] == "converged") & (new["status"] == "converged")).to_numpy()
        rows = old.reset_index().groupby("parameter").indices.values()
        return not any(_is_off(x[own][trusted[own]]) for own in rows for x in (shift, ratio))

    def _width(self, table: "pd.DataFrame") -> np.ndarray:
        """The sd that a normal law with each interval would have."""
        lower, _, upper = self._columns[2:]
        return (table[upper] - table[lower]).to_numpy() / (2 * ndtri(0.5 + self._level / 2))


def is_chance(
    old: "pd.DataFrame", new: "pd.DataFrame", again: "pd.DataFrame", name: str, repeated: bool
) -> bool:
    """Whether a statistic is no further from its stored values than it is between two new fits.

    Unless the draws were `repeated`, one that is discrete may flip in a few replicates.
    """
    first = ~old["replicate"].duplicated()
    stored, one, other = (table[name][first].to_numpy() for table in (old, new, again))
    with np.errstate(invalid="ignore"):
        gaps, chance = (np.nan_to_num(np.abs(x - one), nan=0) for x in (stored, other))
    far = gaps > _TIMES_CHANCE * np.sqrt(np.mean(chance**2)) + _TOLERANCE * np.abs(one)
    far |= np.isnan(stored) != np.isnan(one)
    return bool(far.sum() <= (0 if repeated and not chance.any() else 2 + len(far) // 20))


def _centres(
    table: "pd.DataFrame", by_mean: np.ndarray, width: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Means, or else medians; the posterior's spread; and the standard error."""
    spread = np.where(by_mean & table["sd"].notna(), table["sd"], width)
    error = np.where(by_mean, table["mcse"], 1.25 * width / np.sqrt(table["ess_bulk"]))
    # The standard error of a fit that has not converged means little.
    error = np.where(table["status"] == "converged", error, np.fmax(error, spread))
    return np.where(by_mean, table["mean"], table["q50"]), spread, error


def _is_off(changes: np.ndarray) -> bool:
    """Student's test that the changes of the replicates have a mean beyond the negligible."""
    changes = changes[np.isfinite(changes)]
    if len(changes) < 3 or (excess := abs(changes.mean()) - _NEGLIGIBLE) <= 0:
        return False
    error = changes.std(ddof=1) / np.sqrt(len(changes))
    return bool(error == 0 or 2 * stdtr(len(changes) - 1, -excess / error) < _FALSE_ALARM)
