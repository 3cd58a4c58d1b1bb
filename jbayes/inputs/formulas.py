"""A formula and a table, turned into a response and a design matrix."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jbayes.errors import InputError, known_names, listing
from jbayes.inputs import columns, spelling

INTERCEPT = "Intercept"
# 16 GB of doubles. A factor with a level for almost every row gets there by accident.
MOST_ENTRIES = 2 * 10**9

_AS_IN_R = {
    "offset": "Pass offset= or exposure= to jb.models.glm.",
    "Surv": 'Write the time alone, and pass event=("column", value) to jb.models.survival.',
    "cbind": "Write the successes alone, and pass trials= to jb.models.glm.",
}


@dataclass(frozen=True)
class Design:
    """What a formula says of a table."""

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

    @property
    def has_intercept(self) -> bool:
        """If so, it is the first column."""
        return self.labels[:1] == [INTERCEPT]

    def encode(self, new: Any) -> np.ndarray:
        """The design matrix of new rows, with the levels, knots and centres of the original."""
        return self.encoder(new)

    def responses(self, new: Any, rows: int) -> np.ndarray:
        """The response in new rows; NaN if they lack its columns."""
        found = self.encoder.responses(new) if hasattr(self.encoder, "responses") else np.nan
        return np.full(rows, found)


def design(
    formula: str,
    data: Any,
    *,
    missing: str = "error",
    extra: Sequence[str] = (),
    needed: Sequence[str] = (),
) -> Design:
    """Evaluate a fixed-effects formula such as "log(y) ~ x + C(group)", or one with no left side.

    Args:
        formula: In the notation of R and formulaic. A dot stands for all other columns.
        data: A data frame or a dict of columns.
        missing: "error" or "drop", for rows that lack a predictor. A missing response is NaN.
        extra: Further columns that no row may lack, such as groups. A dot leaves them out.
        needed: Likewise, but a dot takes them in.
    """
    known_names("missing", [missing], ("error", "drop"))
    frame = columns.as_frame(data)
    names, wanted = list(frame.columns), [columns.clean_name(name) for name in extra]
    known_names("The model", wanted, names)
    left, right = _parse(formula, names, wanted)
    if both := set(map(str, left or ())) & set(map(str, right)):
        raise InputError(f"{spelling.with_names(both.pop(), names)} is on both sides of the ~.")
    used = spelling.positions(str(list(right)))
    read = {p: _column(frame, names[p]) for p in (*used, *map(names.index, (*wanted, *needed)))}
    complete, remarks = _complete_rows(read.values(), len(frame), missing)
    index = frame.index[complete]
    if remarks:
        read = {p: column[complete] for p, column in read.items()}
    declared = re.findall(rf"\b(?:C|factor)\({spelling.ALIAS}[,)]", str(list(right)))
    typed = {
        p: (columns.categories if str(p) in declared else columns.by_content)(read[p]) for p in used
    }
    levels = {p: c.cat.categories for p, c in typed.items() if c.dtype.name == "category"}
    _check_levels(right, levels, names, len(index))
    X, spec = _evaluate(right, typed, index, names)
    labels = [spelling.with_names(label, names) for label in spec.column_names]
    terms = {
        INTERCEPT if str(term) == "1" else spelling.with_names(str(term), names): list(entries)
        for term, entries in spec.term_indices.items()
    }
    if INTERCEPT in [names[p] for p in used]:
        raise InputError(f"A column is named {INTERCEPT}, which the model uses. Rename it.")
    require_finite(X, labels, index)
    y, response, left = (None, "", None) if left is None else _response(left, frame, complete)
    others = {given: read[names.index(name)] for given, name in zip(extra, wanted, strict=True)}
    few = [len(X) // 3, len(X) // 2]
    probe = {p: column.iloc[few] for p, column in typed.items()}, X[few]
    encoder = _Encoder(spec, left, names, used, levels, labels, probe)
    remarks += [] if y is None else missing_responses(y)
    rows = np.flatnonzero(complete)
    return Design(y, X, labels, terms, response, index, rows, others, remarks, encoder)


def require_finite(X: np.ndarray, labels: Sequence[str], index: Any) -> None:
    with np.errstate(all="ignore"):
        suspects = np.flatnonzero(~np.isfinite(X.sum(0))).tolist()
    for column in suspects:
        if (bad := ~np.isfinite(X[:, column])).any():
            where = columns.places(index, bad)
            raise InputError(f"{labels[column]} is missing, infinite or undefined in {where}.")


def missing_responses(y: np.ndarray) -> list[str]:
    """A remark on them, if there are any."""
    count = int(np.isnan(y).sum())
    if count == len(y):
        raise InputError("The response is missing in every row.")
    return [f"The response is missing in {count:,} of {len(y):,} rows."] if count else []


@dataclass(frozen=True)
class _Encoder:
    spec: Any
    response_spec: Any
    names: list[str]
    used: list[int]
    levels: dict[int, Any]
    labels: list[str]
    # Two fitted rows: their columns, and their rows of X.
    probe: tuple[dict[int, Any], np.ndarray]

    def __call__(self, new: Any) -> np.ndarray:
        self._require_rowwise()
        frame = columns.as_frame(new, "new")
        if absent := [self.names[p] for p in self.used if self.names[p] not in frame.columns]:
            raise InputError(f"The new rows lack the column {listing(absent)}.")
        given = {p: _column(frame, self.names[p]) for p in self.used}
        _complete_rows(given.values(), len(frame), None)
        typed = {
            p: _with_levels(column, self.levels[p]) if p in self.levels else columns.numeric(column)
            for p, column in given.items()
        }
        X, _ = _evaluate(self.spec, typed, frame.index, self.names)
        require_finite(X, self.labels, frame.index)
        return X

    def responses(self, new: Any) -> Any:
        frame, spec = columns.as_frame(new, "new"), self.response_spec
        used = spelling.positions(str(spec.column_names)) if spec else []
        if not used or any(self.names[p] not in frame.columns for p in used):
            return np.nan
        typed = {p: columns.by_content(_column(frame, self.names[p])) for p in used}
        return _evaluate(spec, typed, frame.index, self.names)[0][:, 0]

    def _require_rowwise(self) -> None:
        typed, fitted = self.probe
        alone = _evaluate(self.spec, typed, range(len(fitted)), self.names)[0]
        if not (same := np.isclose(alone, fitted, rtol=1e-7, atol=1e-13).all(0)).all():
            raise InputError(
                f"{listing(np.array(self.labels)[~same])} depends on the other rows of the table, so "
                "it would mean something else in new rows. Use center() or scale(), or compute "
                "it as a column."
            )


def _parse(formula: str, names: list[str], extra: list[str]) -> tuple[Any, Any]:
    from formulaic import Formula

    if not isinstance(formula, str) or not formula.strip():
        raise InputError(f'The formula must be text such as "y ~ x + C(group)", not {formula!r}.')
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
    with _explained(names):
        return Formula(f"0 + {left}") if left.strip() else None, Formula(right)


def _column(frame: Any, name: str) -> Any:
    if frame[name].ndim > 1:
        raise InputError(f"Several columns are named {name}. Rename all but one.")
    return columns.tidy(frame[name])


def _complete_rows(needed: Any, count: int, missing: str | None) -> tuple[np.ndarray, list[str]]:
    gaps = [(column, gap) for column in needed if (gap := column.isna().to_numpy()).any()]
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


def _check_levels(terms: Any, levels: dict[int, Any], names: list[str], rows: int) -> None:
    for position, found in levels.items():
        if len(found) == 1:
            raise InputError(f"The factor {names[position]} has one level only, {found[0]!r}.")
    for term in terms:
        counts = [len(levels[p]) for p in spelling.positions(str(term)) if p in levels]
        if (width := np.prod(counts, dtype=float)) * max(rows, width) > MOST_ENTRIES:
            raise InputError(
                f"{spelling.with_names(str(term), names)} has {width:,.0f} levels, too many for "
                f"{rows:,} rows. Leave it out, or make it a random effect in jb.models.mixed."
            )


def _with_levels(column: Any, levels: Any) -> Any:
    import pandas as pd

    codes = levels.astype(str).get_indexer(columns.categories(column).astype(str))
    codes = np.where(codes < 0, levels.get_indexer(column), codes)
    if (codes < 0).any():
        raise InputError(
            f"{column.name} has the level {listing(column[codes < 0].unique())}, which the "
            f"fitted data lack. They have {listing(levels)}."
        )
    return pd.Series(pd.Categorical.from_codes(codes, levels), column.index)


def _response(left: Any, frame: Any, complete: np.ndarray) -> tuple[np.ndarray, str, Any]:
    names, index = list(frame.columns), frame.index[complete]
    label = spelling.with_names(" + ".join(map(str, left)), names)
    given = {p: _column(frame, names[p])[complete] for p in spelling.positions(str(list(left)))}
    if len(left) != 1 or not given:
        raise InputError(f"The left side must be one column or I(an expression), not {label}.")
    if re.fullmatch(spelling.ALIAS, str(left[0])):
        given = {p: columns.numeric(column) for p, column in given.items()}
    typed = {p: columns.by_content(column) for p, column in given.items()}
    y, spec = _evaluate(left, typed, index, names)
    if y.shape[1] != 1:
        raise InputError(f"The response {label} must be one column of numbers.")
    absent = np.any([column.isna() for column in typed.values()], 0)
    require_finite(y[~absent], [label], index[~absent])
    return np.where(absent, np.nan, y[:, 0]), label, spec


def _evaluate(
    spec: Any, typed: dict[int, Any], index: Any, names: list[str]
) -> tuple[np.ndarray, Any]:
    import pandas as pd
    from formulaic.transforms import C

    values = {spelling.alias(p): column.array for p, column in typed.items()}
    frame = pd.DataFrame(values, pd.RangeIndex(len(index)), copy=False)
    context = {"factor": C, "sqrt": np.sqrt, "sin": np.sin, "cos": np.cos, "log1p": np.log1p}
    with _explained(names):
        matrix = spec.get_model_matrix(frame, context=context, output="numpy", na_action="ignore")
    return np.asarray(matrix, float), matrix.model_spec


@contextlib.contextmanager
def _explained(names: list[str]) -> Iterator[None]:
    from formulaic.errors import DataMismatchWarning, FormulaicError

    try:
        with (
            np.errstate(all="ignore"),
            warnings.catch_warnings(action="error", category=DataMismatchWarning),
        ):
            yield
    except (FormulaicError, DataMismatchWarning, SyntaxError, TypeError, ValueError) as error:
        if unknown := re.search(r"name '(\w+)' is not defined", str(error)):
            if unknown[1] in _AS_IN_R:
                raise InputError(
                    f"{unknown[1]}() has no place in a formula here. {_AS_IN_R[unknown[1]]}"
                ) from error
            known_names("The formula", [name := unknown[1]], names)
            raise InputError(
                f"A column has no methods in a formula. Use a function, such as np.abs({name}) "
                f"or center({name})."
            ) from error
        cause = spelling.with_names(str(error).partition("\n")[0], names)
        raise InputError(f"The formula cannot be used: {cause}") from error
