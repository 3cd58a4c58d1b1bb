"""A formula and a table, turned into a response and a design matrix."""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jbayes.errors import InputError, known_names, listing
from jbayes.inputs import columns, spelling
from jbayes.inputs.annotations import Table
from jbayes.inputs.encoding import Encoding, explained
from jbayes.inputs.large_factor import LargeFactor, taken_from
from jbayes.inputs.replay import encoded

if TYPE_CHECKING:
    import formulaic
    import pandas as pd

INTERCEPT = "Intercept"


@dataclass(frozen=True)
class Design:
    """The response and the design matrix that a formula gives for a table."""

    # NaN where the response is missing; None if the formula has no left side.
    y: Any
    X: np.ndarray
    labels: list[str]
    # The columns of X that belong to each term, the intercept included.
    terms: dict[str, list[int]]
    response: str = "y"
    # The labels of the rows that were kept, and their positions in the table as given.
    index: Any = None
    rows: Any = None
    # The tidied `extra` columns of those rows, by the names asked for.
    extra: dict[str, Any] = field(default_factory=dict)
    # Sentences for the printed model, on rows dropped and responses missing.
    remarks: list[str] = field(default_factory=list)
    encoder: Any = None
    # The tidied columns that the predictors are made of.
    variables: dict[str, Any] = field(default_factory=dict)
    # A factor that has no columns in X.
    large_factor: LargeFactor | None = None
    # The whole table, whose rows `rows` counts.
    table: Any = None
    # Which of the formula's columns X has, if some were dropped.
    kept: Any = None

    @property
    def has_intercept(self) -> bool:
        """If so, it is the first column."""
        return self.labels[:1] == [INTERCEPT]

    def encode(self, new: Table | ArrayLike) -> np.ndarray:
        """The design matrix of new rows, with the levels, knots and centres of the original."""
        return self.encoder(new) if self.kept is None else self.encoder(new)[:, self.kept]

    def without(self, drop: str | Sequence[str]) -> "Design":
        """With some columns of X left out, whose coefficients are then 0."""
        if not (drop := [drop] if isinstance(drop, str) else list(drop)):
            return self
        known_names("drop", drop, self.labels[self.large_factor is not None :])
        kept = ~np.isin(self.labels, drop)
        place = (np.cumsum(kept) - 1).tolist()
        return replace(
            self,
            X=self.X[:, kept],
            labels=[label for label in self.labels if label not in drop],
            terms={term: [place[c] for c in own if kept[c]] for term, own in self.terms.items()},
            remarks=[*self.remarks, f"Left out, and so held at 0: {listing(drop)}."],
            kept=kept,
        )

    def responses(self, new: Table | ArrayLike, rows: int) -> np.ndarray:
        """The response in new rows; NaN if they lack its columns."""
        found = self.encoder.responses(new) if hasattr(self.encoder, "responses") else np.nan
        return np.full(rows, found)


def design(
    formula: str,
    data: Table,
    *,
    missing: str = "error",
    extra: Sequence[str] = (),
    needed: Sequence[str] = (),
    optional: Sequence[str] = (),
    most_levels: float = math.inf,
) -> Design:
    """Evaluate a fixed-effects formula such as "log(y) ~ x + C(group)", or one with no left side.

    Args:
        formula: In the notation of R and formulaic. A dot stands for all other columns.
        data: A data frame or a dict of columns.
        missing: "error" or "drop", for rows that lack a predictor. A missing response is NaN.
        extra: Further columns that no row may lack, such as groups. A dot leaves them out.
        needed: Likewise, but a dot takes them in.
        optional: Like `extra`, but they may have gaps.
        most_levels: One factor with more levels than this becomes the design's `large_factor`.
    """
    known_names("missing", [missing], ("error", "drop"))
    frame = columns.as_frame(data)
    names, wanted = frame.columns.tolist(), [columns.clean_name(name) for name in extra]
    optional_names = {given: columns.clean_name(given) for given in optional}
    known_names("The model", [*wanted, *optional_names.values()], names)
    if not isinstance(formula, str) or not formula.strip():
        raise InputError(f'The formula must be text such as "y ~ x + C(group)", not {formula!r}.')
    left, right = _parse(formula, tuple(names), (*wanted, *optional_names.values()))
    used = spelling.positions(str(list(right)))
    read = {p: _column(frame, names[p]) for p in (*used, *map(names.index, (*wanted, *needed)))}
    complete, remarks = _complete_rows(read.values(), len(frame), missing)
    index = frame.index[complete]
    if remarks:
        read = {p: column[complete] for p, column in read.items()}
    right, large = taken_from(right, read, names, most_levels)
    X, predictors = encoded(right, read, len(index), names)
    labels = predictors.labels
    terms = {
        INTERCEPT if str(term) == "1" else spelling.with_names(str(term), names): list(entries)
        for term, entries in predictors.spec.term_indices.items()
    }
    if INTERCEPT in [names[p] for p in used]:
        raise InputError(f"A column is named {INTERCEPT}, which the model uses. Rename it.")
    require_finite(X, labels, index)
    y, response = None, ""
    if left is not None:
        y, response, left = _response(left, frame, names, complete, index)
    others = {given: read[names.index(name)] for given, name in zip(extra, wanted, strict=True)}
    others |= {
        given: _rows(_column(frame, name), complete) for given, name in optional_names.items()
    }
    encoder, variables = _Encoder(predictors, left), {names[p]: read[p] for p in used}
    remarks += [] if y is None else missing_responses(y)
    rows = np.flatnonzero(complete)
    return Design(
        y,
        X,
        labels,
        terms,
        response,
        index,
        rows,
        others,
        remarks,
        encoder,
        variables,
        large,
        frame,
    )


def require_finite(X: np.ndarray, labels: Sequence[str], index: "pd.Index | np.ndarray") -> None:
    with np.errstate(all="ignore"):
        suspects = np.flatnonzero(~np.isfinite(X.sum(0))).tolist()
    for column in suspects:
        if (bad := ~np.isfinite(X[:, column])).any():
            where = columns.places(index, bad)
            raise InputError(f"{labels[column]} is missing, infinite or undefined in {where}.")


def missing_responses(y: np.ndarray) -> list[str]:
    """A remark on the missing responses, if there are any."""
    count = int(np.isnan(y).sum())
    if count == len(y):
        raise InputError("The response is missing in every row.")
    return [f"The response is missing in {count:,} of {len(y):,} rows."] if count else []


@dataclass(frozen=True)
class _Encoder:
    predictors: Encoding
    response: Encoding | None

    def __call__(self, new: Table | ArrayLike) -> np.ndarray:
        frame = columns.as_frame(new, "new")
        given = new_columns(frame, self.predictors.needed)
        _complete_rows(given.values(), len(frame), None)
        X = self.predictors.matrix(given, len(frame))
        require_finite(X, self.predictors.labels, frame.index)
        return X

    def responses(self, new: Table | ArrayLike) -> Any:
        frame, left = columns.as_frame(new, "new"), self.response
        if left is None or left.unpredictable or not set(left.needed) <= set(frame.columns):
            return np.nan
        given = new_columns(frame, left.needed)
        return np.where(_gaps(given), np.nan, left.matrix(given, len(frame))[:, 0])


def new_columns(frame: "pd.DataFrame", names: Sequence[str]) -> dict[str, Any]:
    """The tidy columns of new rows."""
    if absent := [name for name in names if name not in frame.columns]:
        raise InputError(f"The new rows lack the column {listing(absent)}.")
    return {name: _column(frame, name) for name in names}


@functools.lru_cache(maxsize=64)
def _parse(formula: str, names: tuple[str, ...], extra: tuple[str, ...]) -> tuple[Any, Any]:
    from formulaic import Formula

    aliased = spelling.with_aliases(formula, names)
    spelling.check_top_level(aliased, names)
    left, _, right = aliased.rpartition("~")
    if "~" in left:
        raise InputError("The formula has more than one ~.")
    taken = {*spelling.positions(left), *map(names.index, extra)}
    # The row labels that pandas and R write without a heading are no predictor.
    taken |= {0} if names[0] in ("column 1", "Unnamed: 0") else set()
    rest = " + ".join(spelling.alias(p) for p in range(len(names)) if p not in taken)
    right = re.sub(r"(?<![\w.'\"])\.(?![\w.'\"])", f"({rest or 1})", right)
    with explained(list(names)):
        sides = Formula(f"0 + {left}") if left.strip() else None, Formula(right)
    if both := set(map(str, sides[0] or ())) & set(map(str, sides[1])):
        raise InputError(f"{spelling.with_names(both.pop(), names)} is on both sides of the ~.")
    return sides


def _column(frame: "pd.DataFrame", name: str) -> "pd.Series":
    if (column := frame[name]).ndim > 1:
        raise InputError(f"Several columns are named {name}. Rename all but one.")
    return columns.tidy(column)


def _rows(column: "pd.Series", chosen: np.ndarray) -> "pd.Series":
    return column if chosen.all() else column[chosen]


def _complete_rows(
    needed: "Iterable[pd.Series]", count: int, missing: str | None
) -> tuple[np.ndarray, list[str]]:
    gaps = [(column, gap) for column in needed if (gap := column.array.isna()).any()]
    if not gaps:
        return np.ones(count, bool), []
    if missing != "drop":
        found = "; ".join(f"{c.name} in {columns.places(c.index, gap)}" for c, gap in gaps[:4])
        remedy = ' Fill them in, or drop such rows with missing="drop".' if missing else ""
        raise InputError(f"Values are missing: {found}.{remedy}")
    complete, where = ~np.any([gap for _, gap in gaps], 0), listing(c.name for c, _ in gaps)
    if not complete.any():
        raise InputError(f"Every row lacks a value, in {where}.")
    return complete, [f"Dropped {count - complete.sum():,} of {count:,} rows that lack {where}."]


def _response(
    left: "formulaic.Formula",
    frame: "pd.DataFrame",
    names: list[str],
    complete: np.ndarray,
    index: "pd.Index",
) -> tuple[np.ndarray, str, Any]:
    label = spelling.with_names(" + ".join(map(str, left)), names)
    given = {
        p: _rows(_column(frame, names[p]), complete) for p in spelling.positions(str(list(left)))
    }
    if len(left) != 1 or not given:
        raise InputError(f"The left side must be one column or I(an expression), not {label}.")
    if re.fullmatch(spelling.ALIAS, str(left[0])):
        given = {p: columns.numeric(column) for p, column in given.items()}
    y, encoding = encoded(left, given, len(index), names)
    if y.shape[1] != 1:
        raise InputError(f"The response {label} must be one column of numbers.")
    absent = _gaps(given)
    require_finite(np.where(absent[:, None], 0, y), [label], index)
    return np.where(absent, np.nan, y[:, 0]), label, encoding


def _gaps(given: dict[Any, Any]) -> Any:
    return np.any([column.array.isna() for column in given.values()], 0)
