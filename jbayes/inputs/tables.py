"""Reading a table as people save it, and writing one that a spreadsheet will not run."""

import csv
import itertools
import os
import re
import zipfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jbayes.errors import InputError, known_names, listing
from jbayes.inputs import columns, numerals
from jbayes.numerics.files import replacing

if TYPE_CHECKING:
    import pandas as pd

_MISSING = ["", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>", "."]
_SEPARATORS = ("\t", ";", "|", ",")
_UNREAD = (
    ".xls",
    ".ods",
    ".dta",
    ".sav",
    ".sas7bdat",
    ".rds",
    ".rdata",
    ".gz",
    ".zip",
    ".bz2",
    ".xz",
)
_HEAD = 200
_TOTALS = r"(?i)(grand )?(totals?|sum|summe|gesamt|mean|average)\W*"


def read_table(
    path: str | os.PathLike[str],
    *,
    sheet: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    labels: Sequence[str] | bool = (),
) -> "pd.DataFrame":
    """Read a CSV, TSV, Parquet or xlsx file.

    Titles above the header and blank rows are left out. Rows are labelled by their line in the
    file (by position, for Parquet), which is how messages and results name them.

    Args:
        path: The ending .parquet or .xlsx says what the file is; any other means text.
        sheet: The name of a workbook's sheet. It is needed if several hold data.
        decimal: "." or ",". It is needed only if a number such as 1,234 could be read either way.
        encoding: That of a text file.
        labels: Columns of ids or levels. Each stays text if numbers would lose something, as with
            1.1 beside 1.10, or 12E4. True keeps every column as text, as a pedigree needs.
    """
    import pandas as pd

    known_names("decimal", [decimal], (None, ".", ","))  # type: ignore[arg-type]
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            table = pd.read_parquet(path)
            return columns.as_frame(
                table.reset_index() if any(table.index.names) else table, path.name
            )
        if path.suffix.lower() in _UNREAD:
            raise InputError("unpack it, or save it as .csv, .xlsx or .parquet.")
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            return _finished(*_read_sheet(path, sheet), decimal, "", labels)
        return _finished(*_read_text(path, encoding, decimal, labels), labels)
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding.removesuffix('-sig')} text. Save it as UTF-8, or give its "
            "encoding, such as cp1252 or utf-16."
        ) from error
    except (ValueError, LookupError, ImportError, csv.Error, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path}: {str(error).strip()}") from error


def write_csv(table: "pd.DataFrame", path: str | os.PathLike[str]) -> None:
    """Write a table with its index. Text that a spreadsheet would run gets an apostrophe first."""

    def as_text(cell: Any) -> Any:
        risky = isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell)
        return f"'{cell}" if risky else cell

    safe = table.map(as_text).rename(index=as_text, columns=as_text)
    with replacing(path) as scratch:
        safe.to_csv(scratch, index_label=as_text(table.index.name), encoding="utf-8-sig")


def _read_text(
    path: Path, encoding: str, decimal: str | None, labels: Any
) -> tuple[Any, Any, Any, str]:
    import pandas as pd

    with path.open(encoding=encoding, newline="") as file:
        lines = list(itertools.islice(file, _HEAD))
    if any("\0" in line for line in lines):
        raise UnicodeError
    separator = max(_SEPARATORS, key=lambda choice: _regularity(lines, choice))
    options: dict[str, Any] = {"skipinitialspace": True}
    if (
        _regularity(lines, separator)
        < sum(map(bool, map(str.strip, lines))) / 2
        < _regularity(lines, " ")
    ):
        separator = " "
    elif not _regularity(lines, separator):
        separator = ";"  # One column, whose commas can only be decimal ones.
    head = list(csv.reader(lines, delimiter=separator, **options))
    header = _header_row(head)
    options |= {"sep": separator, "header": None, "skiprows": header + 1, "encoding": encoding}
    options |= {"na_values": _MISSING, "keep_default_na": False, "skip_blank_lines": False}
    options |= {"names": range(max(map(len, head[header:]))), "low_memory": False}
    mark = decimal or ("," if separator == ";" else ".")
    texts = {i: str for i, name in enumerate(head[header]) if _is_label(name, labels)}
    body = pd.read_csv(path, decimal=mark, dtype=texts, **options)
    rounded = (body.select_dtypes(float).abs() >= 2**53).any(axis=None)
    if rounded or numerals.uses({".": ",", ",": "."}[mark], body):
        # Which mark is which, and what is a long id, then depends on how every number is written.
        body = pd.read_csv(path, dtype=str, **options)
    body.index = pd.RangeIndex(header + 2, header + 2 + len(body), name="line")
    return head[header], body, decimal, separator


def _is_label(name: str, labels: Any) -> bool:
    return labels is True or columns.clean_name(name) in map(columns.clean_name, labels or ())


def _regularity(lines: list[str], separator: str) -> int:
    """How many lines a separator splits into the same number of cells."""
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)


def _read_sheet(path: Path, sheet: str | None) -> tuple[list[str], Any]:
    import pandas as pd

    options = {"header": None, "dtype": object, "na_values": _MISSING, "keep_default_na": False}
    sheets = pd.read_excel(path, sheet_name=sheet and [sheet], engine="openpyxl", **options)
    filled = {name: cells for name, cells in sheets.items() if cells.notna().any(axis=None)}
    # A sheet of notes has one column.
    filled = {name: cells for name, cells in filled.items() if cells.shape[1] > 1} or filled
    if len(filled) > 1:
        raise InputError(f"it has the sheets {listing(filled)}. Choose one with the option sheet.")
    cells = next(iter(filled.values()), pd.DataFrame())
    cells.index = pd.RangeIndex(1, len(cells) + 1, name="line")
    head = [["" if pd.isna(c) else str(c) for c in row] for row in cells[:_HEAD].to_numpy()]
    header = _header_row(head)
    return head[header], cells[header + 1 :].infer_objects()


def _header_row(head: list[list[str]]) -> int:
    """The last of the rows of words that come before the data, and are about as full."""
    filled = [[cell.strip() for cell in row if cell.strip()] for row in head]
    counts = Counter(len(cells) for cells in filled if cells)
    if not counts:
        raise InputError("it is empty.")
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
        header = joined[0] if narrow or _heads_numbers(head[joined[0] :]) else header
    if all(map(numerals.is_number, filled[header])):
        raise InputError(
            f"line {header + 1} holds numbers where the names of the columns should be."
        )
    return header


def _heads_numbers(rows: list[list[str]]) -> bool:
    """Whether the first row has a word above a column of numbers."""
    cells = ([cell.strip() for cell in row] for row in rows)
    for name, *below in itertools.zip_longest(*cells, fillvalue=""):
        values = [cell for cell in below if cell not in _MISSING]
        if name not in _MISSING and 2 * sum(map(numerals.is_number, values)) > len(values):
            return True
    return False


def _finished(
    header: list[str], body: Any, decimal: str | None, separator: str, labels: Any
) -> Any:
    names = [columns.clean_name(name) for name in header]
    body = body.apply(_cleaned).dropna(how="all")
    if body.empty:
        raise InputError("it has no rows of data.")
    if (surplus := body.iloc[:, len(names) :].notna().any(axis=1)).any():
        raise InputError(
            f"there are more cells than the {len(names)} names of the header in "
            f"{columns.places(body.index, surplus)}. Quote any value that holds a separator."
        )
    kept = [i for i, name in enumerate(names) if name or body.iloc[:, i].notna().any()]
    table = body.iloc[:, kept]
    first = table.iloc[:, 0]
    if re.fullmatch(_TOTALS, str(first.iloc[-1])) and (first == first.iloc[-1]).sum() == 1:
        raise InputError(f"line {table.index[-1]}, {first.iloc[-1]!r}, is not a record. Remove it.")
    table = table.set_axis([names[i] or f"column {i + 1}" for i in kept], axis=1)
    if labels is True:
        return table
    return numerals.parsed(table, decimal, separator, [n for n in names if _is_label(n, labels)])


def _cleaned(column: Any) -> Any:
    column = columns.tidy(column)
    return column.mask(column.isin(_MISSING)) if column.dtype.kind == "O" else column
