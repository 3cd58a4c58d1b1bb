"""Performance measures with their Monte Carlo errors, after Morris, White and Crowther (2019).

Each measure is a smooth function of the means of some terms over replicates. Its error follows from
each replicate's influence on it (the delta method), and that of a difference between two methods
from the difference of their influences on the same data set. One pass over the table finds the
means and another the influences, so only a batch is in memory at a time.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jbayes.results.diagnostics import Columns
from jbayes.studies.truths import quantity_of

Batches = Callable[[], Iterator[Columns]]
Null = float | Mapping[str, float] | None

VIEWS = ("all", "converged")
DEFAULT_MEASURES = ("bias", "rmse", "coverage", "width")
_COUNTS = ("replicates", "unconverged", "failed", "no_estimate")


class Measure(NamedTuple):
    terms: tuple[str, ...]
    # Of the terms' means, and then of the number of replicates that have the first.
    formula: Callable[..., np.ndarray] = lambda mean, n: mean
    # The term of which some fit that did not fail must have a value.
    needs: str = ""


def _empirical_se(mean: np.ndarray, square: np.ndarray, n: np.ndarray) -> np.ndarray:
    return np.sqrt((square - mean**2) * n / (n - 1))


MEASURES = {
    "bias": Measure(("error",)),
    "empirical_se": Measure(("error", "squared error"), _empirical_se),
    "mse": Measure(("squared error",)),
    "rmse": Measure(("squared error",), lambda square, n: np.sqrt(square)),
    "model_se": Measure(("variance",), lambda variance, n: np.sqrt(variance)),
    "se_ratio": Measure(
        ("error", "squared error", "variance"),
        lambda mean, square, variance, n: np.sqrt(variance) / _empirical_se(mean, square, n),
    ),
    "coverage": Measure(("covers",), needs="width"),
    "debiased_coverage": Measure(("covers the mean",), needs="width"),
    "width": Measure(("width",)),
    "rejection": Measure(("rejects",), needs="tested"),
}


class Reading(NamedTuple):
    """What is asked of a study's table."""

    measures: Sequence[str]
    statistics: Sequence[str]
    # The columns of the point estimate and of the interval's ends.
    estimate: str
    lower: str
    upper: str
    level: float
    null: Null
    # Whether a column p_value is a method's, and not one of the user's.
    has_tests: bool


class Performance:
    """Of one method in one condition. Arrays are (view, parameter), with the views of `VIEWS`."""

    def __init__(self, batches: Batches, reading: Reading) -> None:
        self._batches, self._reading = batches, reading
        self._measures = {name: MEASURES[name] for name in reading.measures}
        self._measures |= {name: Measure((f"statistic {name}",)) for name in reading.statistics}
        # The number of each parameter, by its label and whether it has a true value.
        self._numbers: dict[tuple[str, bool], int] = {}
        self._bias: np.ndarray | None = None
        sums, counts = self._totals()
        if "debiased_coverage" in self._measures:
            self._bias = _ratio(sums["error"], counts["error"])
            sums, counts = self._totals()
        self.counts = {name: sums[name].astype(int) for name in _COUNTS}
        # By measure: its value, and the mean and the weight in it of each of its terms.
        self.values, self._slopes = dict[str, np.ndarray](), dict[str, list[tuple]]()
        self._sizes = {name: counts[m.terms[0]] for name, m in self._measures.items()}
        for name, measure in self._measures.items():
            means = [_ratio(sums[term], counts[term]) for term in measure.terms]
            value, slopes = _linearised(measure.formula, means, self._sizes[name])
            if measure.needs:
                some = self.counts["replicates"][0] > self.counts["failed"][0]
                value = np.where(some & (counts[measure.needs][0] == 0), np.nan, value)
            self.values[name] = value
            weights = [_ratio(s, counts[t]) for s, t in zip(slopes, measure.terms, strict=True)]
            self._slopes[name] = list(zip(measure.terms, means, weights, strict=True))

    @property
    def parameters(self) -> dict[str, int]:
        """The number of each that has a true value; of all, if none has."""
        known = {label: n for (label, has_truth), n in self._numbers.items() if has_truth}
        return known or {label: n for (label, _), n in self._numbers.items()}

    def errors(self) -> dict[str, np.ndarray]:
        size = len(self._numbers)
        squares = {name: np.zeros((len(VIEWS), size)) for name in self._measures}
        for _, numbers, influences in self.influences():
            for name, influence in influences.items():
                squares[name] += _sums(numbers, influence**2, size)
        return {n: _error(x, self._sizes[n], self.values[n]) for n, x in squares.items()}

    def influences(self) -> Iterator[tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]]:
        """For each batch: the rows' replicates and parameters, and by measure (view, row)."""
        for batch in self._batches():
            numbers, terms = self._terms(batch)
            found = dict.fromkeys(self._measures, np.zeros((len(VIEWS), len(numbers))))
            for name, slopes in self._slopes.items():
                for term, mean, weight in slopes:
                    with np.errstate(all="ignore"):
                        change = (terms[term] - mean[:, numbers]) * weight[:, numbers]
                    found[name] = found[name] + np.where(np.isnan(terms[term]), 0, change)
            yield batch["replicate"], numbers, found

    def _totals(self) -> tuple[Columns, Columns]:
        sums: Columns = defaultdict(lambda: np.zeros((len(VIEWS), 0)))
        counts = copy.copy(sums)
        for batch in self._batches():
            numbers, terms = self._terms(batch)
            size = len(self._numbers)
            for name, values in terms.items():
                missing = np.isnan(values)
                for total, part in (sums, np.where(missing, 0, values)), (counts, ~missing):
                    earlier, total[name] = total[name], _sums(numbers, part, size)
                    with np.errstate(invalid="ignore"):
                        total[name][:, : earlier.shape[1]] += earlier
        return sums, counts

    def _terms(self, batch: Columns) -> tuple[np.ndarray, Columns]:
        """Each row's parameter, and the terms as (view, row): NaN where a row does not count."""
        import pandas as pd

        reading, truth, status = self._reading, batch["truth"], batch["status"]
        codes, labels = pd.factorize(batch["parameter"])
        kinds, pairs = pd.factorize(2 * codes + ~np.isnan(truth))
        keys = [(labels[pair // 2], bool(pair % 2)) for pair in pairs.tolist()]
        numbers = np.array([self._numbers.setdefault(k, len(self._numbers)) for k in keys], int)[
            kinds
        ]
        failed, converged = status == "failed", status == "converged"
        used = np.where([np.ones_like(converged), converged], 1.0, np.nan)
        lower, upper, if_known = batch[reading.lower], batch[reading.upper], 1 + 0 * truth

        def covers(value: np.ndarray) -> np.ndarray:
            return ((lower <= value) & (value <= upper)) * if_known

        with np.errstate(all="ignore"):
            error = batch[reading.estimate] - truth
            terms = {"error": error, "squared error": error**2, "width": upper - lower}
            terms |= {"variance": batch["sd"] ** 2, "covers": covers(truth), "replicates": 1.0}
            terms["no_estimate"] = np.isnan(error) * if_known
        if self._bias is not None:
            terms["covers the mean"] = covers(truth + self._bias[:, numbers])
        elif "debiased_coverage" in self._measures:
            terms["covers the mean"] = terms["covers"]
        if "rejection" in self._measures:
            null = np.array([_null(reading.null, label) for label in labels], float)[codes]
            terms |= _tests(batch, reading, null)
        terms |= {f"statistic {name}": batch[name] for name in reading.statistics}
        wanted = {t for m in self._measures.values() for t in (*m.terms, m.needs)}
        found = {n: x * used for n, x in terms.items() if n in (*wanted, *_COUNTS, "error")}
        every = np.ones_like(used)
        return numbers, found | {
            "failed": failed * every,
            "unconverged": ~(failed | converged) * every,
        }


def paired_errors(
    one: Performance, other: Performance, labels: Sequence[str]
) -> dict[str, np.ndarray]:
    """Of the differences in each measure, as (view, label), for results on the same replicates."""
    squares = {name: np.zeros((len(VIEWS), len(labels))) for name in one.values}
    sides = one, other
    shared = [np.full(len(side._numbers), -1) for side in sides]
    for side, places in zip(sides, shared, strict=True):
        places[[side.parameters[label] for label in labels]] = range(len(labels))
    for both in zip(one.influences(), other.influences(), strict=True):
        owners = [places[numbers] for places, (_, numbers, _) in zip(shared, both, strict=True)]
        cells = np.concatenate([part[0] for part in both]) * len(labels) + np.concatenate(owners)
        kept = np.concatenate(owners) >= 0
        cells, which = np.unique(cells[kept], return_inverse=True)
        for name in squares:
            signed = np.hstack([both[0][2][name], -both[1][2][name]])[:, kept]
            gaps = _sums(which, signed, len(cells))
            squares[name] += _sums(cells % len(labels), gaps**2, len(labels))
    at = [[side.parameters[label] for label in labels] for side in sides]
    sizes = {n: np.minimum(one._sizes[n][:, at[0]], other._sizes[n][:, at[1]]) for n in squares}
    both_known = {n: one.values[n][:, at[0]] + other.values[n][:, at[1]] for n in squares}
    return {name: _error(squares[name], sizes[name], both_known[name]) for name in squares}


def _tests(batch: Columns, reading: Reading, null: np.ndarray) -> Columns:
    lower, upper = batch[reading.lower], batch[reading.upper]
    rejects, tested = (null < lower) | (upper < null), ~np.isnan(lower + 0 * null)
    if reading.null is None and reading.has_tests and "p_value" in batch:
        # The rounding makes 1 − 0.9 equal to 0.1.
        given, size = ~np.isnan(batch["p_value"]), round(1 - reading.level, 12)
        rejects, tested = np.where(given, batch["p_value"] <= size, rejects), tested | given
    return {"rejects": rejects + 0 * null, "tested": np.where(tested, 1.0, np.nan)}


def _null(null: Null, label: str) -> float:
    if isinstance(null, Mapping):
        return null.get(label, null.get(quantity_of(label), np.nan))
    return null or 0.0


def _linearised(
    formula: Callable[..., np.ndarray], means: list[np.ndarray], n: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Its value, and its slope in each mean by a complex step, which loses no digits."""
    with np.errstate(all="ignore"):
        slopes = []
        for place, mean in enumerate(means):
            step = 1e-30 * np.where(mean == 0, 1, abs(mean))
            moved = [*means[:place], mean + 1j * step, *means[place + 1 :]]
            slopes.append(formula(*moved, n).imag / step)
        return formula(*means, n), slopes


def _error(squares: np.ndarray, n: np.ndarray, value: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(value), np.sqrt(_ratio(squares * n, n - 1)), np.nan)


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, np.nan)


def _sums(numbers: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    return np.array([np.bincount(numbers, row, size) for row in values], float)
