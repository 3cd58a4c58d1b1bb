"""Which row of a file names the columns."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence

from jbayes.errors import InputError, whole_number
from jbayes.inputs import numerals
from jbayes.inputs.pedigrees import ID_COLUMNS
from jbayes.inputs.placeholders import plain_name

MISSING = ["", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>", "."]
# How many lines are looked at.
HEAD = 200

# The header's line; the names of the columns, for a file that has no header; or None, to find it.
Header = int | Sequence[str] | None


def find(head: list[list[str]], lines: Sequence[int], header: Header) -> tuple[list[str], int]:
    """The names, and how many of the rows in `head`, which begin on `lines`, precede the data."""
    if not any(cell.strip() for row in head for cell in row):
        raise InputError("it is empty.")
    if isinstance(header, list | tuple):
        return [str(name) for name in header], 0
    if header is not None:
        if whole_number("header", header) not in lines:
            raise InputError(
                f"header is {header}, but none of its first {HEAD} rows begins on that line."
            )
        row = lines.index(header)
    elif _is_record(head[(row := _first_full_row(head)) :]):
        raise InputError(
            f"line {lines[row]} looks like a record, where the names of the columns should be. "
            "Add a line of names, or list them in the option header. If it does hold the names, "
            f"set header to {lines[row]}."
        )
    return head[row], row + 1


def _first_full_row(head: list[list[str]]) -> int:
    """The last of the rows of words that come before the data, and are about as full."""
    filled = [[cell.strip() for cell in row if cell.strip()] for row in head]
    counts = Counter(len(cells) for cells in filled if cells)
    usual = max(counts, key=lambda count: (counts[count], count))
    full = [
        index
        for index, cells in enumerate(filled)
        if len(cells) >= max(usual - 1, min(usual, 2)) and not re.match(r"#\s|#$", cells[0])
    ]
    # A title may have as many cells as a narrow table, but a blank row then follows it.
    joined = [index for index in full[:20] if index + 1 in full]
    header = (full or [0])[0]
    titled = joined and not all(filled[header : joined[0]])
    if titled and not any(map(numerals.is_number, filled[joined[0]])):
        # Among words alone, a row as wide as the table is its header, whatever follows it.
        narrow = len(filled[header]) < len(filled[joined[0]])
        header = joined[0] if narrow or _heads_numbers(_columns(head[joined[0] :])) else header
    return header


def _columns(rows: list[list[str]]) -> list[tuple[str, list[str]]]:
    """Each cell of the first row, with the values below it."""
    cells = ([cell.strip() for cell in row] for row in rows)
    return [
        (name, [cell for cell in below if cell not in MISSING])
        for name, *below in itertools.zip_longest(*cells, fillvalue="")
    ]


def _heads_numbers(columns: list[tuple[str, list[str]]]) -> bool:
    """Whether a word stands above a column of numbers."""
    return any(
        name not in MISSING and not numerals.is_number(name) and _are_numbers(values)
        for name, values in columns
    )


def _are_numbers(values: list[str]) -> bool:
    return 2 * sum(map(numerals.is_number, values)) > len(values)


def _is_record(rows: list[list[str]]) -> bool:
    """Whether the first row is like those below it."""
    named = [(name, values) for name, values in _columns(rows) if name]
    numbers = [(name, values) for name, values in named if numerals.is_number(name)]
    if len(numbers) == len(named):
        return True
    if any(plain_name(name) in (*ID_COLUMNS, "fid") for name, _ in named) or _are_serial(numbers):
        return False
    # A column of numbers may begin with a stray word, though not most of them.
    words = sum(_heads_numbers([column]) for column in named)
    repeats = sum(name in values for name, values in numbers)
    if words:
        return repeats > words
    below = {value for _, values in named for value in values}
    alike = sum(name in below or name in MISSING or _shaped_alike(name, v) for name, v in named)
    return bool(numbers) or 2 * alike > len(named)


def _are_serial(numbers: list[tuple[str, list[str]]]) -> bool:
    """Whether they number the columns of a wide table: 1, 2, 3, or years above other values."""
    if not numbers or not all(name.isdecimal() for name, _ in numbers):
        return False
    names = [int(name) for name, _ in numbers]
    if len(names) > 3 and names == list(range(names[0], names[0] + len(names))):
        return not all(name in values for name, values in numbers)
    year = re.compile(r"(19|20)\d\d").fullmatch
    return all(
        year(name) and not any(len(v) == 4 and v.isdecimal() for v in values)
        for name, values in numbers
    )


def _shaped_alike(name: str, values: list[str]) -> bool:
    """Whether it is a code such as R1875 above codes such as R1902."""
    shape = re.sub(r"\d+", "0", name)
    return "0" in shape and 2 * sum(re.sub(r"\d+", "0", v) == shape for v in values) > len(values)
