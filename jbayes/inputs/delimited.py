"""The cells of a text file: CSV and its relatives."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jbayes.errors import InputError
from jbayes.inputs import columns, headers, numerals, regular_text

if TYPE_CHECKING:
    import pandas as pd

_SEPARATORS = ("\t", ";", "|", ",")
_QUOTES = 'If " is a ditto mark or the like, set the option quotes to False.'


class Dialect(NamedTuple):
    separator: str
    # Whether quotation marks enclose cells; None if that is assumed, and has to be checked.
    quotes: bool | None

    @property
    def options(self) -> dict[str, Any]:
        """For the csv module and pandas alike."""
        quoting = csv.QUOTE_NONE if self.quotes is False else csv.QUOTE_MINIMAL
        return {"delimiter": self.separator, "skipinitialspace": True, "quoting": quoting}


class Row(NamedTuple):
    line: int
    cells: list[str]
    # As written. A quoted cell may run over several lines.
    text: list[str]


def read(
    path: Path,
    encoding: str,
    *,
    header: headers.Header,
    last_line: int | None,
    quotes: bool | None,
    decimal: str | None,
    is_label: Callable[[str], bool],
) -> tuple[list[str], Any, str]:
    """The names, the cells below them by line, and the separator."""
    import pandas as pd

    with path.open(encoding=encoding, newline="") as file:
        lines = list(itertools.islice(file, min(headers.HEAD, last_line or headers.HEAD)))
    if any("\0" in line for line in lines):
        raise UnicodeError
    dialect = Dialect(_separator(lines, quotes), quotes)
    head = list(_rows(lines, dialect))
    numbered = (row.text[0].startswith(f'"{i}"') for i, row in enumerate(head[1:], 1))
    if header is None and len(head) > 1 and len(head[0].cells) == 1 and all(numbered):
        header = 1  # R's row numbers follow, so one name alone is no title.
    names, start = headers.find([row.cells for row in head], [row.line for row in head], header)
    _check_quotes(head[max(start - 1, 0) :], dialect)
    if start and _has_row_names(head[start - 1], head[start:], dialect.separator):
        names = ["", *names]
    first = head[start].line if start < len(head) else len(lines) + 1
    width = max([len(names), *(len(row.cells) for row in head[start:])])
    width += dialect.separator == " "  # To pandas, spaces that end a line begin a cell.
    options = dialect.options | {"header": None, "names": range(width), "low_memory": False}
    options |= {"na_values": headers.MISSING, "keep_default_na": False, "skip_blank_lines": False}

    def cells(**settings: Any) -> "pd.DataFrame":
        # pandas would not count the lines of a quoted title as the csv module does.
        with path.open(encoding=encoding, newline="") as file:
            for _ in range(first - 1):
                next(file)
            return pd.read_csv(file, nrows=records, index_col=False, **options, **settings)

    def scanned() -> Any:
        with path.open(encoding=encoding, newline="") as file:
            rows = _rows(itertools.islice(file, first - 1, last_line), dialect, first)
            return [_checked(row, len(names), dialect).line for row in rows]

    starts = scanned() if last_line or dialect.separator == " " else None
    records = None if starts is None else len(starts)
    mark, labels = decimal or ("," if dialect.separator == ";" else "."), list(map(is_label, names))
    body, rounded = None, False
    if starts is None and quotes is not False and encoding in ("utf-8-sig", "utf-8"):
        rows = [row.cells for row in head[start:]]
        body = regular_text.read(path, first, rows, labels, dialect.separator, mark)
    if body is not None:
        starts = range(first, first + len(body))
    else:
        try:
            body = cells(decimal=mark, dtype={i: str for i, label in enumerate(labels) if label})
        except pd.errors.ParserError:
            scanned()  # Its message has the right line.
            raise
        rounded = (body.select_dtypes(float).abs() >= 2**53).any(axis=None)
    if rounded or numerals.uses({".": ",", ",": "."}[mark], body):
        # Which mark is which, and what is a long id, then depends on how every number is written.
        body = cells(dtype=str)
    if starts is None:
        with path.open(encoding=encoding, newline="") as file:
            count = sum(1 for _ in file)
        starts = range(first, count + 1) if len(body) == count + 1 - first else scanned()
    return names, body.set_axis(columns.by_line(starts)), dialect.separator


def _rows(lines: Iterable[str], dialect: Dialect, first: int = 1) -> Iterator[Row]:
    text: list[str] = []

    def noted() -> Iterator[str]:
        for line in lines:
            text.append(line)
            yield line.rstrip() + "\n" if dialect.separator == " " else line

    try:
        for cells in csv.reader(noted(), **dialect.options):
            yield Row(first, cells, text.copy())
            first += len(text)
            text.clear()
    except csv.Error as error:
        raise InputError(f"line {first} opens a quotation that does not end. {_QUOTES}") from error


def _separator(lines: list[str], quotes: bool | None) -> str:
    def regularity(separator: str) -> int:
        """How many lines it splits into the same number of cells."""
        # Line by line, so that a stray quotation mark cannot hide the lines after it.
        options = Dialect(separator, quotes).options
        whole = csv.reader(lines, **options)
        apart = (next(csv.reader([line], **options)) for line in lines)
        counts = (Counter(len(row) for row in rows if len(row) > 1) for rows in (whole, apart))
        return max(max(each.values(), default=0) for each in counts)

    scores = {separator: regularity(separator) for separator in _SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    spaces = regularity(" ")
    if scores[best] < sum(map(bool, map(str.strip, lines))) / 2 < spaces:
        return " "
    # One column, whose commas can only be decimal ones.
    return best if scores[best] else ";"


def _checked(row: Row, width: int, dialect: Dialect) -> Row:
    _check_quotes([row], dialect)
    if any(cell.strip() for cell in row.cells[width:]):
        raise too_many_cells(width, f"line {row.line}")
    if dialect.separator == " " and 0 < len(row.cells) < width:
        raise InputError(
            f"line {row.line} has {len(row.cells)} cells for {width} columns, and spaces do not show "
            "which are blank. Write NA in a blank cell, and put a name that has spaces in quotes."
        )
    return row


def too_many_cells(width: int, where: str) -> InputError:
    return InputError(
        f"there are more cells than the {width} names of the header in {where}. Quote any value "
        "that holds a separator; if the first column holds row names, give it a name."
    )


def _check_quotes(rows: list[Row], dialect: Dialect) -> None:
    """Refuse a quoted cell that runs over lines which are records themselves."""
    plain = Dialect(dialect.separator, False)
    for row in rows if dialect.quotes is None else ():
        if len(row.text) == 1:
            continue
        first, *others = (line.cells for line in _rows(row.text, plain) if line.cells)
        if any(_alike(first, other, len(row.cells)) for other in others) or (
            others
            and '"' in map(str.strip, first)
            and '"' in map(str.strip, others[-1])
            and len(others[-1]) == len(first) > 1
        ):
            raise InputError(
                f"a quotation runs from line {row.line} to line {row.line + len(row.text) - 1}, which "
                f"would make them one row. {_QUOTES} If they are one row, set it to True."
            )


def _alike(first: list[str], other: list[str], width: int) -> bool:
    """Whether two lines are both full rows, with a number or a code in the same place."""
    shapes = (
        [re.sub(r"[-+]?[\d.,]*\d", "0", cell.strip()) for cell in row] for row in (first, other)
    )
    pairs = zip(*shapes, strict=False)
    return min(len(first), len(other)) >= width and any(a == b and "0" in a for a, b in pairs)


def _has_row_names(header: Row, rows: list[Row], separator: str) -> bool:
    """Whether the header is one name short because it has none for the first column, as R's is."""
    rows = [row for row in rows if any(row.cells)]
    if not rows or any(len(row.cells) != len(header.cells) + 1 for row in rows):
        return False
    names = [row.cells[0].strip() for row in rows]
    if len(set(names)) < len(names) or "" in names:
        return False
    quoted = all(row.text[0].lstrip().startswith('"') for row in (header, *rows))
    if not any(row.cells[-1].strip() for row in rows):
        if quoted and not all(row.text[0].rstrip().endswith(f'"{separator}') for row in rows):
            raise InputError(
                f"line {rows[0].line} and those after it have one cell more than the header, and "
                "the last is empty. If the first holds row names, give it a name; if not, end "
                "the header with a separator too."
            )
        return False
    if quoted:
        return True
    # The extra cell may be the decimals of a number, or the second word of a name.
    if separator == "," and all(re.search(r"\d,\d+(,|\s*$)", row.text[0]) for row in rows):
        return False
    if all(name.isdecimal() for name in names):
        return sorted(names, key=int) == names
    return not any(map(numerals.is_number, names))
