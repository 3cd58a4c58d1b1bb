"""Reading a table as people save it, and writing one that a spreadsheet will not run."""

import csv
import os
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jbayes.errors import InputError, known_names, whole_number
from jbayes.inputs import columns, delimited, headers, numerals, totals, workbooks
from jbayes.numerics.files import replacing

if TYPE_CHECKING:
    import pandas as pd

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


def read_table(
    path: str | os.PathLike[str],
    *,
    sheet: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    labels: Sequence[str] | bool = (),
    header: int | Sequence[str] | None = None,
    last_line: int | None = None,
    quotes: bool | None = None,
) -> "pd.DataFrame":
    """Read a CSV, TSV, Parquet or xlsx file.

    Titles above the header and blank rows are left out. Rows are labelled by their line in the
    file (by position, for Parquet), which is how messages and results name them.

    Args:
        path: The ending .parquet or .xlsx says what the file is; any other means text.
        sheet: The name of a workbook's sheet. It is needed if several hold data.
        decimal: "." or ",". It is needed only if a number such as 1,234 could be read either way.
        encoding: The encoding of a text file.
        labels: Columns of ids or levels. Each stays text if numbers would lose something, as with
            1.1 beside 1.10, or 12E4. True keeps every column as text, as a pedigree needs.
        header: The line that names the columns, or a list of names for a file that has no such
            line. It is needed only if the header looks like a record.
        last_line: The line of the last record. What follows is left out, and nothing before it is
            taken for a total.
        quotes: Whether " encloses cells. It is needed only if a quotation runs over lines that
            look like records, as between two ditto marks.

    Example:
        >>> import jbayes as jb
        >>> with open("plots.csv", "w") as file:
        ...     for line in "plot;yield", "a;4,5", "b;5,25":
        ...         print(line, file=file)
        >>> jb.read_table("plots.csv")["yield"].to_dict()
        {2: 4.5, 3: 5.25}
    """
    import pandas as pd

    known_names("decimal", [decimal], (None, ".", ","))  # type: ignore[arg-type]
    last_line = None if last_line is None else whole_number("last_line", last_line)
    wanted = [] if isinstance(labels, bool) else [labels] if isinstance(labels, str) else labels

    def is_label(name: str) -> bool:
        return labels is True or columns.clean_name(name) in map(columns.clean_name, wanted or ())

    layout: dict[str, Any] = {"header": header, "last_line": last_line, "is_label": is_label}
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
            (names, body), separator = workbooks.read(path, sheet, **layout), ""
        else:
            names, body, separator = delimited.read(
                path, encoding, quotes=quotes, decimal=decimal, **layout
            )
        table = _named(names, body)
        if labels is not True:
            table = numerals.parsed(table, decimal, separator, list(filter(is_label, table)))
        if last_line is None:
            totals.refuse_summaries(table)
        return table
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
        headings = [as_text(name) or "" for name in table.index.names]
        safe.to_csv(scratch, index_label=headings, encoding="utf-8-sig")


def _named(header: list[str], body: "pd.DataFrame") -> "pd.DataFrame":
    names = [columns.clean_name(name) for name in header]
    body = body.copy(deep=False)
    for position, kind in enumerate(body.dtypes):
        if kind.kind == "O":
            body.isetitem(position, _cleaned(body.iloc[:, position]))
    if body.iloc[:, :1].isna().to_numpy().any():
        body = body.dropna(how="all")
    if body.empty:
        raise InputError("it has no rows of data.")
    if (surplus := body.iloc[:, len(names) :].notna().any(axis=1)).any():
        raise delimited.too_many_cells(len(names), columns.places(body.index, surplus))
    kept = [i for i, name in enumerate(names) if name or body.iloc[:, i].notna().any()]
    return body.iloc[:, kept].set_axis([names[i] or f"column {i + 1}" for i in kept], axis=1)


def _cleaned(column: "pd.Series") -> "pd.Series":
    column = columns.tidy(column)
    return column.mask(column.isin(headers.MISSING)) if column.dtype.kind == "O" else column
