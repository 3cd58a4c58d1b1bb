"""Columns that say more of a response than its value: events, intervals, limits and categories."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes.errors import InputError, listing
from jbayes.inputs import columns, ids
from jbayes.inputs.annotations import Event, Id, Labels
from jbayes.inputs.formulas import Design

if TYPE_CHECKING:
    import pandas as pd

_OPEN = (-math.inf, math.inf)


def event_pair(event: Event) -> tuple[str, Any]:
    if not (isinstance(event, tuple | list) and len(event) == 2):
        raise InputError(
            'Name the column and the value that marks an event, as in event=("status", 1), since '
            "codings differ. If no time is censored, pass event=None."
        )
    return event[0], event[1]


def events(
    column: "pd.Series", value: Id | Sequence[Id], fitted: bool, seen: np.ndarray
) -> np.ndarray:
    """1 where the column has a value that marks an event, and NaN where it is blank."""

    def codes(values: Any) -> np.ndarray:
        found = ids.labels(column.name, values)
        return np.array([{"True": "1", "False": "0"}.get(code, code) for code in found], str)

    marks = codes(column)[:, None] == codes(value if isinstance(value, list | tuple) else [value])
    if fitted and not (marks.size and marks.any(0).all()):
        present = np.unique(ids.labels(column.name, column))
        raise InputError(f"{column.name} is never {value!r}; it is {listing(present)}.")
    text = np.char.lower(column.to_numpy().astype(str))
    if (alike := np.isin(text, text[marks.any(1)]) & ~marks.any(1) & seen).any():
        raise InputError(
            f"{column.name} has {listing(column[alike].unique())} beside {value!r}. Spell them "
            "alike, or list each spelling in event."
        )
    return np.where(column.isna(), np.nan, marks.any(1))


def intervals(
    y: np.ndarray, column: "pd.Series", event: np.ndarray | None, entry: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """For responses censored between `y` and `column`: one end of each, and the signed width.

    A blank end is open, unless `event` says that the event was seen. `entry` is given for times,
    which can lie no lower than that.
    """
    upper = columns.numeric(column).to_numpy()
    closed = np.isfinite(upper)
    if event is not None:
        fault = "ends an interval for a record that had no event"
        columns.require(column.name, column.index, ~(closed & (event == 0) & (upper != y)), fault)
    columns.require(column.name, column.index, ~(upper < y), "is below the response")
    if entry is not None:
        y = np.where(closed & (np.isnan(y) | (y == 0)), np.where(entry > 0, entry, np.nan), y)
    width = np.where(
        closed, upper - y, math.inf if event is None else np.nan_to_num(upper, posinf=math.inf)
    )
    below = closed & np.isnan(y)
    return np.where(below, upper, y), np.where(below, -math.inf, width)


def limit_columns(given: Mapping[str, Any]) -> list[str]:
    """The columns that pairs of limits name."""
    for name, pair in given.items():
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"{name} must be a pair (low, high), with None for no limit.")
    return [end for pair in given.values() for end in pair if isinstance(end, str)]


def limits(name: str, pair: Any, design: Design) -> np.ndarray:
    """The limits of each row of the design, as (2, rows). A blank is no limit."""
    found = np.empty((2, len(design.y)))
    for side, (end, none) in enumerate(zip(pair, _OPEN, strict=True)):
        given = columns.numeric(design.extra[end]) if isinstance(end, str) else end
        try:
            values = np.asarray(given, float)
            dropped = values.ndim == 1 and len(values) > len(design.y) and design.remarks
            values = values[design.rows] if dropped else values
            found[side] = np.where(np.isnan(values), none, values)
        except (IndexError, TypeError, ValueError):
            raise InputError(
                f"Each limit in {name} must be None, a number, a column's name or one number a row."
            ) from None
    return found


def refuse_two_words(frame: "pd.DataFrame", name: str) -> None:
    """Refuse a binary response of two words, since it is never guessed which is the event."""
    if name in frame.columns and frame[name].ndim == 1 and frame[name].dtype.kind == "O":
        words = sorted(map(str, frame[name].dropna().unique()))
        if len(words) == 2 and all(
            x.isalpha() and x.lower() not in ("true", "false") for x in words
        ):
            raise InputError(
                f"{name} holds the words {listing(words)}. Say which is the event, by writing the "
                f"left side as I({name} == {words[1]!r})."
            )


def scored(frame: "pd.DataFrame", name: str, categories: Any) -> tuple[Any, Any]:
    """The table with an ordinal response as numbers, and its categories if they are known.

    Categories that are words, or numbers out of order, become 1, 2, 3 and so on.
    """
    import pandas as pd

    if name not in frame.columns or frame[name].ndim > 1:
        return frame, categories
    column = columns.tidy(frame[name])
    if categories is None and column.dtype.name == "category" and column.cat.ordered:
        categories = list(column.cat.categories)
    if categories is None:
        if pd.to_numeric(column.astype(object), errors="coerce").isna().all():
            raise InputError(
                f"{name} holds words, whose order is not known. List them from lowest to highest in "
                f"categories=; they are {listing(column.dropna().unique())}."
            )
        return frame, None
    labels = pd.Index(ids.labels("categories", categories) if np.ndim(categories) == 1 else [])
    if len(labels) < 2 or labels.has_duplicates:
        raise InputError(f"categories must list two or more, each once, not {categories!r}.")
    codes = labels.get_indexer(pd.Index(ids.labels(name, column)))
    fault = f"is none of the categories {listing(labels)}"
    columns.require(name, frame.index, (codes >= 0) | column.isna().to_numpy(), fault)
    frame = frame.copy(deep=False)
    frame[name] = np.append(scores(categories), np.nan)[codes]
    return frame, categories


def scores(categories: Labels) -> np.ndarray:
    """The number that stands for each category."""
    import pandas as pd

    values = pd.to_numeric(pd.Series(list(categories), dtype=object), errors="coerce")
    values = values.to_numpy(float)
    return values if (np.diff(values) > 0).all() else np.arange(1.0, len(values) + 1)


def categories_in(y: np.ndarray) -> np.ndarray:
    """The distinct values. For whole numbers, also those that an evenly spaced scale would have."""
    seen = np.unique(y[~np.isnan(y)])
    if len(seen) < 2 or (seen % 1).any():
        return seen
    step = np.gcd.reduce(np.diff(seen).astype(int))
    return np.arange(seen[0], seen[-1] + 1, step) if np.ptp(seen) / step < 2 * len(seen) else seen
