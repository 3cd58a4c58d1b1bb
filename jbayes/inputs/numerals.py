"""Numbers written as text, with either decimal mark and with or without thousands separators."""

import re
from typing import TYPE_CHECKING

from jbayes.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

_GAPS = "'’ "
_EITHER_WAY = r"[-+−]?[1-9]\d{0,2}[.,]\d{3}"


def _pattern(mark: str) -> str:
    grouping = "[" + {".": ",", ",": "."}[mark] + _GAPS + "]"
    whole, point = rf"(?:\d+|[1-9]\d{{0,2}}(?:{grouping}\d{{3}})+)", re.escape(mark)
    return rf"[-+−]?(?:{whole}(?:{point}\d*)?|{point}\d+)(?:[eE][-+]?\d+)?"


_PATTERNS = {mark: _pattern(mark) for mark in ".,"}


def is_number(text: str) -> bool:
    return any(re.fullmatch(pattern, text) for pattern in _PATTERNS.values())


def uses(mark: str, table: "pd.DataFrame") -> bool:
    """Whether any cell of text is a number with this mark in it."""
    number = rf"\s*[-+−]?[\d.,'’ ]*{re.escape(mark)}[\d.,]+(?:[eE][-+]?\d+)?\s*"
    texts = (column.dropna().astype(str) for _, column in table.items() if column.dtype.kind == "O")
    marked = (text[text.str.contains(mark, regex=False)].drop_duplicates() for text in texts)
    return any(text.str.fullmatch(number).any() for text in marked)


def parsed(
    table: "pd.DataFrame", decimal: str | None, separator: str, labels: list[str]
) -> "pd.DataFrame":
    """The table with each column of text that holds only numbers converted, unless it holds ids."""
    import pandas as pd

    found = [table.iloc[:, position] for position in range(table.shape[1])]
    # Each distinct text is looked at once, on its first line. Plain words need no search at all.
    codes = {
        i: pd.factorize(column, use_na_sentinel=False)[0]
        for i, column in enumerate(found)
        if column.dtype.kind == "O"
        and (separator != "," or is_number(str(column.iloc[0])) or pd.isna(column.iloc[0]))
        and pd.api.types.infer_dtype(column) == "string"
    }
    for position, own in codes.items():
        found[position] = found[position][~pd.Index(own).duplicated()]
    texts = {i: _strings(column) for i, column in enumerate(found) if column.dtype.kind == "O"}
    fits = {
        i: [m for m in decimal or ".," if _all_numbers(text[:20], m) and _all_numbers(text, m)]
        for i, text in texts.items()
    }
    # A column that reads either way follows those that do not.
    shown = {marks[0] for marks in fits.values() if len(marks) == 1}
    for position, marks in fits.items():
        text, column = texts[position], found[position]
        if not marks:
            # A later message about a stray word should not blame the numbers around it.
            if (decimal or "".join(shown) or separator) in (",", ";") and separator != ",":
                numbers = text[text.str.fullmatch(r"[-+]?\d+,\d+")]
                found[position] = column.mask(
                    column.index.isin(numbers.index), numbers.str.replace(",", ".")
                )
            continue
        mark = marks[0] if len(marks) == 1 else _chosen(text, shown, separator)
        plain = text.str.replace(rf"[^-+−\deE{mark}]", "", regex=True)
        plain = plain.str.replace(",", ".").str.replace("−", "-")
        values = column.astype(object).mask(column.index.isin(plain.index), plain.astype(object))
        if values.dropna().map(type).isin([str, int, float]).all():
            numbers = pd.to_numeric(values)
            if not _are_ids(text, numbers, column.name in labels):
                found[position] = numbers
    for position, own in codes.items():
        found[position] = found[position].iloc[own].set_axis(table.index)
    return pd.concat(found, axis=1)


def _all_numbers(text: "pd.Series", mark: str) -> bool:
    return bool(text.str.fullmatch(_PATTERNS[mark]).all())


def _are_ids(text: "pd.Series", numbers: "pd.Series", declared: bool) -> bool:
    """Whether the numbers have lost digits or, in a column of labels, what tells them apart."""
    if numbers.dtype.kind == "f" and text.str.fullmatch(r"\d{16,}").any():
        return True
    if not declared:
        return False
    spellings = text.str.replace(r"^0+|[.,]0*$", "", regex=True).nunique()
    return bool(
        spellings > numbers[text.index].nunique() or text.str.fullmatch(r"\d+[eE]\d+").any()
    )


def _strings(column: "pd.Series") -> "pd.Series":
    """The cells that are text. A workbook's column may hold true numbers beside them."""
    known = column.dropna()
    return (known[known.map(type) == str] if known.dtype == object else known).astype(str)  # noqa: E721


def _chosen(text: "pd.Series", shown: set[str], separator: str) -> str:
    doubtful = text[text.str.fullmatch(_EITHER_WAY)]
    if len(shown) == 1 or doubtful.empty:
        return min(shown, default=".")
    if separator == ";" and doubtful.str.contains(",").all():
        return ","
    raise InputError(
        f"{doubtful.iloc[0]} in the column {text.name}, line {doubtful.index[0]}, may have a "
        'decimal mark or a thousands separator. Set the option decimal to "." or ",".'
    )
