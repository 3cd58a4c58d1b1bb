"""The columns of a table: their names, and whether each holds numbers or categories."""

import unicodedata
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jbayes.errors import InputError, listing

if TYPE_CHECKING:
    import pandas as pd

# What a person would call a number, though Python does not: 1,5 or 12% or $3 or <0.1 or 1 200.
_NUMBER_LIKE = r"\W*\d[\d.,'’\s]*(?:[eE][-+]?\d+)?\W*"
# Text that `clean_name` leaves as it is.
_CLEAN = "[!-~]+(?: [!-~]+)*"
_DITTO_MARKS = frozenset(['"', '""', "''", "”", "“", "„", "〃", "ditto", "do."])


class LineNumber(str):
    """The name of an index of a file's lines. Its type tells it from a user's column "line"."""


def by_line(lines: Iterable[int]) -> "pd.Index":
    import pandas as pd

    return pd.Index(lines, name=LineNumber("line"))


def is_by_line(index: object) -> bool:
    return isinstance(getattr(index, "name", None), LineNumber)


def clean_name(name: object) -> str:
    """A name without extra spaces, and with one Unicode spelling for each accented letter."""
    return " ".join(unicodedata.normalize("NFC", str(name)).split())


def folded(label: str) -> str:
    """A label without what a reader would overlook: case, odd-width or invisible characters, a final
    stop.
    """
    if not label.isascii():
        seen = (c for c in label if unicodedata.category(c) != "Cf")
        label = unicodedata.normalize("NFKC", "".join(seen))
    return label.casefold().rstrip(".,;")


def require_one_spelling(name: str, levels: Iterable[str]) -> None:
    """Refuse levels of a column that differ only in what `folded` leaves out, and ditto marks."""
    first: dict[str, str] = {}
    for level in levels:
        if level.casefold() in _DITTO_MARKS:
            raise InputError(
                f"The column {name} has the ditto mark {level!r}. Write out the value that it "
                f"stands for or, if it is a level itself, write C({name})."
            )
        if (other := first.setdefault(folded(level), level)) != level:
            raise InputError(
                f"The column {name} has the levels {other!r}, {level!r}. "
                f"Spell them alike or, if they do differ, write C({name})."
            )


def as_frame(table: Any, argument: str = "data") -> "pd.DataFrame":
    """A pandas table with clean column names, from a data frame or a dict of columns."""
    import pandas as pd

    if hasattr(table, "to_pandas"):
        table = table.to_pandas()
    if is_copy := not isinstance(table, pd.DataFrame):
        usage = f"{argument} must be a data frame or a dict of columns"
        if table is None or isinstance(table, str) or hasattr(table, "__fspath__"):
            raise InputError(f"{usage}, not {table!r}. jb.read_table reads a file.")
        if isinstance(table, dict) and all(map(np.isscalar, table.values())):
            table = [table] * bool(table)
        try:
            table = pd.DataFrame(table)
        except (TypeError, ValueError) as error:
            raise InputError(f"{usage}: {error}") from error
    if len(table) == 0:
        raise InputError(f"{argument} has no rows.")
    names = [clean_name(name) for name in table.columns.tolist()]
    return table if is_copy and names == table.columns.tolist() else table.set_axis(names, axis=1)


def places(index: "pd.Index | np.ndarray", chosen: ArrayLike) -> str:
    """Rows for a message. A table read from a file is indexed by line."""
    labels = index[np.asarray(chosen)]
    noun = "line" if is_by_line(index) else "row"
    return f"{noun}{'s' * (len(labels) > 1)} {listing(labels[:8])}" + (
        f" and {len(labels) - 8:,} more" if len(labels) > 8 else ""
    )


def require(name: str, index: "pd.Index | np.ndarray", fine: ArrayLike, fault: str) -> None:
    """Refuse the rows of a column that are not `fine`."""
    if not np.all(fine):
        raise InputError(f"{name} {fault} in {places(index, ~np.asarray(fine))}.")


def tidy(column: "pd.Series") -> "pd.Series":
    """A column whose text has no extra spaces, and is missing if blank. Numbers stay as they are."""
    import pandas as pd

    if isinstance(column.dtype, pd.CategoricalDtype):
        given = column.cat.categories
        if not _is_text(given):
            return column
        merged, levels = pd.factorize(tidy(given.to_series()))
        codes = np.append(merged, -1)[column.cat.codes]
        cleaned = pd.Categorical.from_codes(codes, levels, column.cat.ordered)
        return pd.Series(cleaned, column.index, name=column.name)
    if not _is_text(column):
        return column
    # pandas' own overhead is most of the time on a study's many short columns.
    short = column.dtype.name == "str" and len(column) <= 4096
    if short and all(isinstance(v, str) and v == clean_name(v) != "" for v in set(column.tolist())):
        return column
    distinct = column.dropna().unique()
    if column.dtype.name == "str" and pd.Series(distinct).str.fullmatch(_CLEAN).all():
        return column
    texts = {v: clean_name(v) or np.nan for v in distinct if isinstance(v, str)}
    # As keys of a dict, True and 1 would become one value.
    cleaned = column.map(texts if len(texts) == len(distinct) else lambda v: texts.get(v, v))
    return cleaned.infer_objects()


def logical(column: "pd.Series") -> "pd.Series":
    """Which cells are True or False."""
    return column.astype(object).map(type).isin([bool, np.bool_])


def numeric(column: "pd.Series") -> "pd.Series":
    """A tidy column as floats, with NaN for what is missing."""
    import pandas as pd

    if column.dtype.kind in "mMc":
        raise InputError(
            f"The column {column.name} holds {column.dtype}, not plain numbers. "
            "Convert it, for example to days since the start."
        )
    if column.dtype.kind in "biuf":
        return column.astype(float)
    values = pd.to_numeric(column.astype(object), errors="coerce").astype(float)
    stray = values.isna() & column.notna()
    if not values.dropna().isin([0, 1]).all():
        stray |= logical(column)
    if stray.any():
        words = listing(map(repr, map(str, column[stray].unique())), 3)
        raise InputError(
            f"The column {column.name} should hold numbers, but has {words} in "
            f"{places(column.index, stray)}. Correct it, or leave the cell empty if it is missing."
        )
    return values


def categories(column: "pd.Series") -> "pd.Series":
    """A tidy column as a factor with no unused level. The codes 7 and 7.0 are one level."""
    import pandas as pd

    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.remove_unused_categories()
    known = column.dropna()
    if column.dtype.kind == "f" and (known.abs() < 2**53).all() and (known % 1 == 0).all():
        column = column.astype("Int64")
    elif _is_text(column):
        column = column.astype(str).where(column.notna())
    return column.astype("category")


def by_content(column: "pd.Series") -> "pd.Series":
    """A tidy column as numbers or as a factor. A mixture of numbers and words is refused."""
    import pandas as pd

    if isinstance(column.dtype, pd.CategoricalDtype):
        return categories(column)
    if not _is_text(column):
        return numeric(column)
    distinct = pd.Series(column.dropna().unique(), dtype=object)
    if logical(distinct).all():
        return numeric(column)
    if not distinct.astype(str).str.fullmatch(_NUMBER_LIKE).any():
        require_one_spelling(column.name, distinct.astype(str))
        return categories(column)
    remedy = f"If its values are categories, write C({column.name})."
    try:
        values = numeric(column)
    except InputError as error:
        raise InputError(f"{error} {remedy}") from None
    if (values.dropna() % 1 == 0).all():
        raise InputError(
            f"The column {column.name} holds whole numbers as text. {remedy} "
            "Otherwise convert it with pandas.to_numeric."
        )
    return values


def _is_text(column: "pd.Series") -> bool:
    return column.dtype.kind in "OUS" and column.dtype.name != "category"
