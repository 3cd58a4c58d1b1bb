"""A fixed factor with so many levels that it is kept as codes, not as columns of indicators."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes.inputs import columns, spelling
from jbayes.inputs.encoding import with_levels

if TYPE_CHECKING:
    import formulaic
    import pandas as pd


@dataclass(frozen=True)
class LargeFactor:
    """The factor's levels and codes. The rest of the design has an intercept, even if the formula
    has none.
    """

    column: str
    # As the formula writes it, such as C(herd).
    term: str
    levels: "pd.Index"
    codes: np.ndarray
    # The terms before it, the intercept included, and whether the formula has that intercept.
    after: int
    has_intercept: bool

    @property
    def labels(self) -> list[str]:
        if self.has_intercept:
            return [f"{self.term}[T.{level}]" for level in self.levels[1:]]
        return [f"{self.term}[{level}]" for level in self.levels]

    def encode(self, column: "pd.Series") -> np.ndarray:
        """The codes of a tidy column of new rows."""
        return with_levels(column, self.levels).cat.codes.to_numpy(np.int32)


def taken_from(
    terms: "formulaic.Formula", given: "dict[int, pd.Series]", names: list[str], most_levels: float
) -> tuple[Any, LargeFactor | None]:
    """The other terms, and the largest factor beyond `most_levels` that is in no other term."""
    from formulaic import Formula

    written = list(map(str, terms))
    has_intercept, found = written[:1] == ["1"], []
    if not any(len(column) > most_levels for column in given.values()):
        return terms, None
    for place, term in enumerate(written if has_intercept else written[:1]):
        match = re.fullmatch(rf"{spelling.ALIAS}|(?:C|factor)\({spelling.ALIAS}\)", term)
        if not match or sum(spelling.uses(term)[0] in other for other in written) > 1:
            continue
        column = given[int(match[1] or match[2])]
        column = columns.by_content(column) if match[1] else columns.categories(column)
        if column.dtype.name == "category" and len(column.cat.categories) > most_levels:
            found.append((len(column.cat.categories), place, column))
    if not found:
        return terms, None
    _, place, column = max(found, key=lambda each: each[0])
    others = [*Formula("1"), *(term for i, term in enumerate(terms) if i not in (0, place))]
    return Formula(others, _ordering="none"), LargeFactor(
        column.name,
        spelling.with_names(written[place], names),
        column.cat.categories,
        column.cat.codes.to_numpy(np.int32),
        max(place, 1),
        has_intercept,
    )
