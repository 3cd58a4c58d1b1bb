"""`Study`: the table of a simulation study, and its operating characteristics."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes.errors import InputError, known_names, listing, number_between
from jbayes.results.diagnostics import Columns
from jbayes.studies.archive import as_frame
from jbayes.studies.design import Task, digest, estimate_columns
from jbayes.studies.performance import (
    DEFAULT_MEASURES,
    MEASURES,
    VIEWS,
    Batches,
    Null,
    Performance,
    Reading,
    paired_errors,
)
from jbayes.studies.truths import quantity_of

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

Measures = str | Sequence[str]

# Batches are joined up to this many rows, over which NumPy's overhead is spread.
_ROWS_AT_ONCE = 2**14


class Study:
    """What `jb.study` and `jb.load_study` return. A study on disk is read a few files at a time.

    Attributes:
        level: The probability of its intervals.
        missing: Fits that are not there yet, because other shards have them or time ran out.
        seed: That of its data sets.

    Example:
        >>> import jbayes as jb
        >>> import numpy as np
        >>> def simulate(rng):
        ...     return rng.normal(size=9), {"mu": 0}
        >>> methods = {"mean": lambda y: {"mu": y.mean()}, "median": lambda y: {"mu": np.median(y)}}
        >>> study = jb.study(simulate, methods, replicates=300, seed=1)
        >>> gap = study.differences("mean", "rmse").iloc[0]
        >>> bool(gap["rmse"] > 3 * gap["rmse_se"])
        True
    """

    def __init__(
        self,
        cells: Sequence[tuple[Task, Batches]],
        factors: list[str],
        statistics: list[str],
        seed: int | list[int],
        missing: int,
        level: float,
    ) -> None:
        self._cells, self._factors, self._statistics = cells, factors, statistics
        self.seed, self.missing, self.level = seed, missing, level

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each condition, method, replicate and parameter."""
        import pandas as pd

        frames = [as_frame(cell, part) for cell, read in self._cells for part in _joined(read())]
        return pd.concat(frames or [pd.DataFrame()], ignore_index=True)

    def summary(
        self, estimate: str = "mean", measures: Measures = DEFAULT_MEASURES, null: Null = None
    ) -> "pd.DataFrame":
        """Performance measures and the means of your statistics, each with its Monte Carlo error.

        Each parameter with a true value has two rows. Where `fits` is "converged" the other fits
        are left out. Where it is "all" they are in, and a failed fit neither covers nor rejects.

        Args:
            estimate: "mean", or "q50" for the posterior median, which always exists.
            measures: "all", or some of "bias", "empirical_se", "mse", "rmse", "model_se",
                "se_ratio", "coverage", "debiased_coverage", "width" and "rejection".
            null: The value that an interval must exclude to reject: a number, or a dict by name or
                label. By default a method's p-value decides, and without one the value is 0.
        """
        reading, rows = self._reading(estimate, measures, null), []
        for cell, read in self._cells:
            found = Performance(lambda read=read: _joined(read()), reading)  # type: ignore[misc]
            counts, errors = dict(found.counts), found.errors()
            last = {"no_estimate": counts.pop("no_estimate")}
            columns = counts | _with_errors(found.values, errors) | last
            at = list(found.parameters.values())
            rows += _rows(
                cell, {}, list(found.parameters), {n: x[:, at] for n, x in columns.items()}
            )
        return self._frame(rows, null)

    def differences(
        self,
        reference: str,
        measures: Measures = DEFAULT_MEASURES,
        estimate: str = "mean",
        null: Null = None,
    ) -> "pd.DataFrame":
        """Each other method's measures less those of `reference`, with paired Monte Carlo errors.

        Methods see the same data sets, so these errors are mostly far smaller than those of
        `summary`. Only replicates that both methods have done count. Where `fits` is "converged",
        both must have converged. The other arguments are those of `summary`.
        """
        reading, rows = self._reading(estimate, measures, null), []
        known_names("reference", [reference], dict.fromkeys(cell.method for cell, _ in self._cells))
        bases = {digest([c.condition]): read for c, read in self._cells if c.method == reference}
        for cell, read in self._cells:
            if cell.method == reference or not (base := bases.get(digest([cell.condition]))):
                continue
            one, other = (
                Performance(lambda i=i, a=read, b=base: (x[i] for x in _paired(a, b)), reading)  # type: ignore[misc]
                for i in (0, 1)
            )
            if not (labels := [label for label in one.parameters if label in other.parameters]):
                if not one.parameters:
                    continue
                raise InputError(
                    f"The method {cell.method!r} has {listing(one.parameters)}, and {reference!r} "
                    f"has {listing(other.parameters)}. Give them the same names and labels."
                )
            mine, theirs = ([side.parameters[label] for label in labels] for side in (one, other))
            with np.errstate(invalid="ignore"):
                gaps = {n: x[:, mine] - other.values[n][:, theirs] for n, x in one.values.items()}
            columns = {"replicates": one.counts["replicates"][:, mine]}
            columns |= _with_errors(gaps, paired_errors(one, other, labels))
            rows += _rows(cell, {"reference": reference}, labels, columns)
        if not rows:
            raise InputError(f"No other method has results on the replicates of {reference!r}.")
        return self._frame(rows, null)

    def plot(
        self,
        parameter: str,
        measures: Measures = DEFAULT_MEASURES,
        fits: str = "all",
        reference: str | None = None,
        null: Null = None,
    ) -> "Figure":
        """Each measure across conditions, for each method, with two standard errors either side.

        With a `reference`, it shows the paired `differences` from that method.
        """
        from jbayes.studies.figure import draw

        names = list(MEASURES) if measures == "all" else _listed(measures)
        known_names("measures", names, [*MEASURES, *self._statistics])
        known_names("fits", [fits], VIEWS)
        own = [name for name in names if name not in self._statistics]
        if reference is None:
            table = self.summary(measures=own, null=null)
            lines = {"bias": 0, "se_ratio": 1} | dict.fromkeys(
                ("coverage", "debiased_coverage"), self.level
            )
        else:
            table, lines = self.differences(reference, own, null=null), dict.fromkeys(names, 0)
        known_names("parameter", [parameter], table["parameter"].unique())
        table = table[(table["parameter"] == parameter) & (table["fits"] == fits)]
        title = parameter if reference is None else f"{parameter}: difference from {reference}"
        return draw(table, self._factors, names, lines, title)

    def __repr__(self) -> str:
        notes = [f"INCOMPLETE: {self.missing:,} fits are missing."] * bool(self.missing)
        if all(next(read(), None) is None for _, read in self._cells):
            return "\n".join([*notes, "The study has no results yet."])
        table = self.summary()
        if not table[["unconverged", "failed"]].any(axis=None):
            table = table[table["fits"] == "all"].drop(columns=["fits"])
        notes.append(table.to_string(index=False, float_format="{:.4g}".format, max_rows=100))
        for method in table["method"][table["failed"] > 0].unique():
            batches = (
                part for cell, read in self._cells if cell.method == method for part in read()
            )
            first = next(x for part in batches for x in part["problem"][part["status"] == "failed"])
            notes.append(f"The first failure of {method!r}: {first}")
        return "\n".join(notes)

    def _reading(self, estimate: str, measures: Measures, null: Null) -> Reading:
        known_names("estimate", [estimate], ("mean", "q50"))
        names, own = (
            list(MEASURES) if measures == "all" else _listed(measures),
            {*self._factors, *self._statistics},
        )
        known_names("measures", names, MEASURES)
        if clashes := own & {name + ending for name in names for ending in ("", "_se")}:
            raise InputError(f"The study has its own {listing(clashes)}; leave that measure out.")
        for value in null.values() if isinstance(null, Mapping) else [null or 0]:
            number_between("null", value, -np.inf)
        lower, _, upper = estimate_columns(self.level)[2:]
        return Reading(
            names, self._statistics, estimate, lower, upper, self.level, null, "p_value" not in own
        )

    def _frame(self, rows: list[dict[str, Any]], null: Null) -> "pd.DataFrame":
        import pandas as pd

        if not rows:
            raise InputError("The study has no results yet.")
        labels = dict.fromkeys(row["parameter"] for row in rows)
        known_names(
            "null", null if isinstance(null, Mapping) else (), [*labels, *map(quantity_of, labels)]
        )
        keys = dict.fromkeys([*self._factors, *rows[0]])
        return pd.DataFrame({name: [row[name] for row in rows] for name in keys})


def _listed(measures: Measures) -> list[str]:
    return [measures] if isinstance(measures, str) else list(dict.fromkeys(measures))


def _with_errors(values: Columns, errors: Columns) -> Columns:
    return {n + end: x[n] for n in values for end, x in (("", values), ("_se", errors))}


def _rows(cell: Task, more: dict[str, str], labels: list[str], columns: Columns) -> list[dict]:
    listed = {name: column.tolist() for name, column in columns.items()}
    return [
        {"method": cell.method, **more, "parameter": label, "fits": fits, **cell.condition}
        | {name: column[view][place] for name, column in listed.items()}
        for view, fits in enumerate(VIEWS)
        for place, label in enumerate(labels)
    ]


def _joined(batches: Iterator[Columns]) -> Iterator[Columns]:
    held, rows = [], 0
    for batch in batches:
        held.append(batch)
        if (rows := rows + len(batch["truth"])) >= _ROWS_AT_ONCE:
            yield _stacked(held)
            held, rows = [], 0
    if held:
        yield _stacked(held)


def _stacked(batches: list[Columns]) -> Columns:
    """A batch whose fits all failed has no p-values."""
    return {
        name: np.concatenate([b[name] if name in b else b["truth"] * np.nan for b in batches])
        for name in max(batches, key=len)
    }


def _paired(first: Batches, second: Batches) -> Iterator[tuple[Columns, Columns]]:
    """Two methods' rows for the same replicates. A fit is converged only if the other's is too."""
    streams = _joined(first()), _joined(second())
    held = [next(stream, None) for stream in streams]
    while held[0] and held[1]:
        one, other = held[0], held[1]
        if np.isin(one["replicate"], other["replicate"]).any():
            yield _shared(one, other), _shared(other, one)
        ends = one["replicate"][-1], other["replicate"][-1]
        held = [
            next(s, None) if end == min(ends) else x
            for s, x, end in zip(streams, held, ends, strict=True)
        ]


def _shared(rows: Columns, other: Columns) -> Columns:
    kept = np.isin(rows["replicate"], other["replicate"])
    rows = {name: column[kept] for name, column in rows.items()}
    spoilt = np.isin(rows["replicate"], other["replicate"][other["status"] != "converged"])
    rows["status"][spoilt & (rows["status"] == "converged")] = "unconverged"
    return rows
