"""Rows that summarise a table, such as totals and means. Read as records, they ruin a fit."""

import re
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

# Words that seldom label a record, and words that may: SD is also South Dakota.
_PLAIN = (
    r"(grand |sub-?|overall |column )?(totals?|sums?|summe|gesamt|means?|averages?|avg|mittelwert)"
)
_DOUBTFUL = (
    r"s\.?d|s\.?e\.?m?|st(an)?d?(ard)?\.? ?(dev(iation)?|err(or)?)|std|var(iance)?|cv|n|count|all|overall"
    r"|median|min(imum)?|max(imum)?|range|lsd"
)
_ENDING = r"\W*(\(.*\)\W*)?"
# How many rows at the end, and how many columns, are looked at.
_TAIL, _COLUMNS = 15, 60
# A row that equals the mean or sd of those above it is refused if the chance of that is below these.
_IF_HINTED, _IF_LAST, _OTHERWISE = 1e-2, 1e-4, 1e-6


def refuse_summaries(table: "pd.DataFrame") -> None:
    """`table` is indexed by line."""
    if (found := _first_summary(_Cells(table.iloc[:, :_COLUMNS]))) is None:
        return
    line, end = table.index[found], table.index[-1]
    stop = f"set the option last_line to {table.index[found - 1]} if no record follows it, or "
    rest = stop * (found > 0)
    raise InputError(
        f"line {line} looks like a total or another summary, not a record. Remove it, or {rest}"
        f"set {'it' if rest else 'the option last_line'} to {end} if every line is a record."
    )


class _Cells:
    """A table as numbers, and the columns of it that hold words."""

    def __init__(self, table: "pd.DataFrame") -> None:
        import pandas as pd

        self.texts, numbers = [], []
        for _, column in table.items():
            if column.dtype.kind in "iuf":
                numbers.append(column.to_numpy(float))
            elif column.dtype.kind == "O":
                self.texts.append(column)
                # A word below a column of numbers has kept it text.
                if pd.to_numeric(column[:3], errors="coerce").notna().all():
                    numbers.append(pd.to_numeric(column, errors="coerce").to_numpy(float))
        self.table, self.numbers = table, np.array(numbers).reshape(-1, len(table))

    def label(self, row: int) -> tuple[str, Any]:
        """The first word in a row, and its column."""
        for column in self.texts:
            if isinstance(cell := column.iloc[row], str) and re.search(r"[^\W\deE]", cell):
                return cell, column
        return "", None


def _first_summary(cells: _Cells) -> int | None:
    rows = len(cells.table)
    tail = range(max(rows - _TAIL, 1), rows)
    moments = _Moments(cells.numbers, tail.start)
    if rows > 1 and _adds_up(cells, 0, moments.after_first()):
        return 0
    for row in tail:
        if _is_labelled(cells, row) or _adds_up(cells, row, moments.before(row)):
            return row
    # A table with subtotals is recognised by the first of them.
    for column in cells.texts[:2]:
        words = [
            v for v in column[:10_000].dropna().unique() if re.search(rf"(?i)\b{_PLAIN}\b", str(v))
        ]
        row = int(column.isin(words).to_numpy().argmax()) if words else 0
        if row and _adds_up(cells, row, _Moments(cells.numbers, row).before(row), worded=True):
            return row
    return None


def _says(words: str, label: str) -> bool:
    return bool(re.fullmatch(rf"(?i)\W*({words}){_ENDING}", label))


def _is_labelled(cells: _Cells, row: int) -> bool:
    """Whether a label such as Mean, which no other row has, begins the last rows of the table."""
    label, column = cells.label(row)
    any_word = f"{_PLAIN}|{_DOUBTFUL}"
    if not _says(any_word, label) or (column == label).sum() > 1:
        return False
    later = [
        after
        for after in range(row + 1, len(column))
        if cells.table.iloc[after].notna().sum() > 1 or cells.table.shape[1] == 1
    ]
    if not all(_says(any_word, cells.label(after)[0]) for after in later):
        return False
    leads = cells.table.iloc[row].dropna().iloc[0] == label
    among_numbers = column[:row].dropna()[:50].astype(str).str.fullmatch(r"[-+\d.,]+").all()
    return bool(later or (leads and (among_numbers or _says(_PLAIN, label))))


class _Moments:
    """Of the rows before any one, at the cost of one pass over those before `start`."""

    def __init__(self, numbers: np.ndarray, start: int) -> None:
        self.numbers, self.start = numbers, start
        self.middle = self._of(numbers[:, 1:start])

    def _of(self, part: np.ndarray) -> np.ndarray:
        found = np.zeros((5, len(part)))
        with np.errstate(all="ignore"):
            for index, x in enumerate(part):
                if not np.isfinite(total := x.sum()):
                    total = (x := x[np.isfinite(x)]).sum()
                largest, squares = max(x.max(initial=0), -x.min(initial=0)), np.einsum("i,i", x, x)
                found[:, index] = len(x), np.count_nonzero(x != 0), total, squares, largest
        return found

    def before(self, row: int) -> np.ndarray:
        """By column: how many are known and not 0, the sum, that of squares, the largest size."""
        return self._with([0, *range(self.start, row)])

    def after_first(self) -> np.ndarray:
        return self._with(list(range(self.start, self.numbers.shape[1])))

    def _with(self, rows: list[int]) -> np.ndarray:
        more = self._of(self.numbers[:, rows])
        return np.vstack([self.middle[:-1] + more[:-1], np.maximum(self.middle[-1], more[-1])])


def _adds_up(cells: _Cells, row: int, moments: np.ndarray, worded: bool = False) -> bool:
    """Whether a row's numbers are the sums, means or sds of others, and not by chance."""
    values = cells.numbers[:, row]
    known = np.isfinite(values)
    values, (count, nonzero, total, squares, largest) = values[known], moments[:, known]
    if not len(values) or count.max() < 2:
        return False
    rounding = np.array([_half_unit(value) for value in values])
    with np.errstate(all="ignore"):
        mean = total / count
        sd = np.sqrt((squares - total * mean) / (count - 1))
        # A spreadsheet sums its numbers before it rounds them.
        slack = rounding * np.where(rounding < 0.5, np.sqrt(count), 1)
        sums = (abs(values - total) < slack) & (abs(values) > largest) & (nonzero > 2 - worded)
        means, sds = ((abs(values - each) <= rounding * 1.001) & (sd > 0) for each in (mean, sd))
        chances = np.minimum(rounding / sd, 1)
    summed = sums.any() and 2 * (sums | means).sum() >= len(values)
    if not summed and 2 * max(means.sum(), sds.sum()) <= len(values):
        return False
    label, column = cells.label(row)
    unlabelled = any(text.isna().sum() == 1 and text.isna().iloc[row] for text in cells.texts)
    worded = worded or _says(f"{_PLAIN}|{_DOUBTFUL}", label)
    # In a column of groups, it and the rows after it belong to none.
    grouped = bool(label and row) and 2 * column[:row].nunique() <= row
    hinted = worded or unlabelled or (grouped and not column[row:].isin(column[:row]).any())
    if summed:
        alone = (sums | means).all() and nonzero[sums].max() > 5
        return bool(hinted or alone or sums.sum() > 1)
    if worded and _says(_PLAIN, label) and means.all() and chances.prod() < 0.1:
        return True
    # A mean is seldom alone.
    for after in cells.numbers[known, row + 1 : row + 3].T if means.all() else ():
        hinted |= bool((abs(after - sd) <= [_half_unit(value) for value in after]).all())
    limit = _IF_HINTED if hinted else _IF_LAST if row == len(cells.table) - 1 else _OTHERWISE
    return any(
        2 * same.sum() > len(values) and chances[same].prod() < limit for same in (means, sds)
    )


def _half_unit(value: float) -> float:
    """Half a unit in the last decimal that is written, up to 12 digits."""
    decimals = np.format_float_positional(value, 12, fractional=False).partition(".")[2]
    return 0.5 * 10.0 ** -len(decimals.rstrip("0"))
