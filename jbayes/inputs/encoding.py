"""One side of a formula as a matrix: for the fitted rows, and in the same way for new ones."""

import contextlib
import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes.errors import InputError, known_names, listing
from jbayes.inputs import columns, expressions, ids, spelling

if TYPE_CHECKING:
    import formulaic
    import pandas as pd

MOST_COLUMNS = 10_000
# 16 GB of doubles. A factor with a level for almost every row gets there by accident.
MOST_ENTRIES = 2 * 10**9

_AS_IN_R = {
    "offset": "Pass offset= or exposure= to jb.models.glm.",
    "Surv": 'Write the time alone, and pass event=("column", value) to jb.models.survival.',
    "cbind": "Write the successes alone, and pass trials= to jb.models.glm; for several "
    "traits, give jb.models.mixed a list of formulas.",
}


@dataclass(frozen=True)
class Encoding:
    """What the fitted rows have settled: levels, knots, centres and other summaries."""

    spec: "formulaic.ModelSpec"
    names: list[str]
    # By alias: the levels of each column that new rows need, or None for one of numbers.
    levels: dict[str, Any]
    # By alias: the fitted columns that summaries read.
    fitted: dict[str, Any]
    unpredictable: list[str]

    @property
    def labels(self) -> list[str]:
        return [spelling.with_names(label, self.names) for label in self.spec.column_names]

    @property
    def factors(self) -> dict[str, Any]:
        """The levels of each column that is used as a factor."""
        return {
            spelling.with_names(use, self.names): levels
            for use, levels in self.levels.items()
            if levels is not None
        }

    @property
    def term_variables(self) -> list[tuple[list[str], list[int]]]:
        """For each term: the table's columns that it reads, and the matrix's that it gives."""
        return [
            ([self.names[p] for p in spelling.positions(str(term))], list(entries))
            for term, entries in self.spec.term_indices.items()
        ]

    @property
    def needed(self) -> list[str]:
        return [self.names[p] for p in spelling.positions(" ".join(self.levels))]

    def matrix(self, given: "dict[Any, pd.Series]", rows: int) -> np.ndarray:
        """For new rows, from their tidy columns by name."""
        if self.unpredictable:
            raise InputError(
                f"{spelling.with_names(self.unpredictable[0], self.names)} depends on the other "
                "rows of the table, or may do, so it would mean something else in new rows. "
                "Compute it as a column."
            )
        typed = {}
        for use, levels in self.levels.items():
            column = given[spelling.with_names(use, self.names)]
            typed[use] = columns.numeric(column) if levels is None else with_levels(column, levels)
        return _evaluate(self.spec, typed, self.fitted, rows, self.names)[0]


def encoded(
    terms: "formulaic.Formula", given: "dict[Any, pd.Series]", rows: int, names: list[str]
) -> tuple[np.ndarray, Encoding]:
    """The matrix of the fitted rows, from their tidy columns by position."""
    terms = expressions.rewritten(terms, spelling.with_declared_factors)
    typed = typed_columns(terms, given)
    _check_levels(terms, typed, names, rows)
    anchor = expressions.Anchor(typed, rows)
    with explained(names):
        terms = expressions.rewritten(terms, anchor)
    typed = {use: typed[spelling.unmarked(use)] for use in _uses(terms)}
    fitted = {use: typed.pop(use).copy() for use in list(typed) if spelling.FITTED in use}
    X, spec = _evaluate(terms, typed, fitted, rows, names)
    levels = {use: _levels(column) for use, column in typed.items()}
    return X, Encoding(spec, names, levels, fitted, anchor.unpredictable)


def typed_columns(terms: "formulaic.Formula", given: "dict[Any, pd.Series]") -> dict[str, Any]:
    """By alias, each column that the terms use, as numbers or as a factor."""
    import pandas as pd

    typed = {}
    for use in _uses(terms):
        kind = columns.categories if spelling.LEVELS in use else columns.by_content
        column = kind(given[spelling.positions(use)[0]])
        typed[use] = pd.Series(column.array, name=column.name, copy=False)
    return typed


@contextlib.contextmanager
def explained(names: list[str]) -> Iterator[None]:
    """Turns formulaic's errors into `InputError`s, with the columns' names in place of their aliases."""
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


def _uses(terms: "formulaic.Formula") -> list[str]:
    return spelling.uses(" ".join(map(str, terms)))


def _levels(column: "pd.Series") -> "pd.Index | None":
    return column.cat.categories if column.dtype.name == "category" else None


def _check_levels(
    terms: "formulaic.Formula", typed: dict[str, Any], names: list[str], rows: int
) -> None:
    """Refuse a design that is too large before any of it is built."""
    for column in typed.values():
        if (found := _levels(column)) is not None and len(found) == 1:
            raise InputError(f"The factor {column.name} has one level only, {found[0]!r}.")
    counts = {term: [_count(f.expr, typed) for f in term.factors] for term in terms}
    least = sum(math.prod(max(count - 1, 1) for count in each) for each in counts.values())
    widest = max(counts, key=lambda term: math.prod(counts[term]), default=None)
    width = math.prod(counts.get(widest, ()))
    if width > 1 and (least > MOST_COLUMNS or width * max(rows, width) > MOST_ENTRIES):
        limit = (
            f"a design of at most {MOST_COLUMNS:,} columns"
            if least > MOST_COLUMNS
            else f"{rows:,} rows"
        )
        raise InputError(
            f"{spelling.with_names(str(widest), names)} has {width:,} levels, too many for "
            f"{limit}. Make it a random effect. jb.models.mixed and glm also take one such fixed "
            "factor, if it is in no interaction, beta has its default prior and the response is "
            "not ordinal."
        )


def _count(factor: str, typed: dict[str, Any]) -> int:
    """A factor's levels; 1 for anything else."""
    import pandas as pd

    if factor in typed:
        return 1 if (levels := _levels(typed[factor])) is None else len(levels)
    found = expressions.value(factor, typed) if re.match(r"(C|factor)\(", factor) else None
    values: Any = getattr(found, "__wrapped__", None)
    return pd.Series(values).nunique() if np.ndim(values) == 1 else 1


def with_levels(column: "pd.Series", levels: "pd.Index") -> "pd.Series":
    """A tidy column of new rows as a factor with the fitted `levels`. A new level is an error."""
    import pandas as pd

    codes = levels.astype(str).get_indexer(columns.categories(column).astype(str))
    codes = np.where(codes < 0, levels.get_indexer(column), codes)
    if (codes < 0).any():
        known, asked = (
            pd.Index(map(ids.key, ids.labels(column.name, each))) for each in (levels, column)
        )
        codes = np.where(codes < 0, known.get_indexer(asked), codes) if known.is_unique else codes
    if (codes < 0).any():
        raise InputError(
            f"{column.name} has the level {listing(column[codes < 0].unique())}, which the "
            f"fitted data lack. They have {listing(levels)}."
        )
    return pd.Series(pd.Categorical.from_codes(codes, levels), column.index)


def _evaluate(
    spec: Any, typed: dict[str, Any], fitted: dict[str, Any], rows: int, names: list[str]
) -> tuple[np.ndarray, Any]:
    import pandas as pd

    values = {use: column.array for use, column in typed.items()}
    frame, context = pd.DataFrame(values, pd.RangeIndex(rows), copy=False), expressions.functions()
    with explained(names):
        matrix = spec.get_model_matrix(
            frame, context=context | fitted, output="numpy", na_action="ignore"
        )
    return np.asarray(matrix, float), matrix.model_spec
