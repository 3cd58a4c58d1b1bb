"""A large text file read by Arrow, on all cores, if every line is a plain record.

Anything else is left to `delimited`, which has the checks and the messages.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes.inputs import headers
from jbayes.numerics.threads import in_parallel

if TYPE_CHECKING:
    import pandas as pd

SMALLEST_BYTES = 2**21
_TRUE, _FALSE = ["True", "TRUE", "true"], ["False", "FALSE", "false"]


def read(
    path: Path, first: int, head: list[list[str]], labels: list[bool], separator: str, mark: str
) -> "pd.DataFrame | None":
    """The cells of a UTF-8 file from line `first` on, as pandas would read them; or None.

    `head` holds the first of those rows, which say what each column is, and `labels` says which
    columns stay text. `mark` is the decimal mark.
    """
    if path.stat().st_size < SMALLEST_BYTES or {len(row) for row in head} != {len(labels)}:
        return None
    import pyarrow as pa
    from pyarrow import csv

    known = [
        [cell for cell in map(str.strip, column) if cell not in headers.MISSING]
        for column in zip(*head, strict=True)
    ]
    kinds = {str(i): "string" if label else _kind(known[i], mark) for i, label in enumerate(labels)}
    converting = csv.ConvertOptions(
        column_types=kinds,
        null_values=headers.MISSING,
        strings_can_be_null=True,
        true_values=_TRUE,
        false_values=_FALSE,
        decimal_point=mark,
    )
    try:
        table = csv.read_csv(
            path,
            csv.ReadOptions(skip_rows=first - 1, column_names=list(kinds)),
            csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            converting,
        )
    except pa.ArrowInvalid:
        return None
    if _may_end_in_a_quotation(path) or not all(in_parallel(_is_plain, table.columns)):
        return None
    body = table.to_pandas(split_blocks=True).set_axis(range(len(labels)), axis=1)
    for i, kind in enumerate(kinds.values()):
        written_whole = kind == "float64" and all(
            cell.lstrip("+-").isdecimal() for cell in known[i]
        )
        if written_whole and (np.rint(values := body[i].to_numpy()) == values).all():
            body[i] = values.astype(np.int64)
    return body


def _kind(cells: list[str], mark: str) -> str:
    """Whole numbers are read as floats, because Arrow's integers include such as 0x1F."""
    if cells and all(cell.lower() in ("true", "false") for cell in cells):
        return "bool"
    try:
        for cell in cells:
            float(cell.replace(mark, "."))
    except ValueError:
        return "string"
    return "float64"


def _is_plain(column: Any) -> bool:
    """Whether Arrow and pandas must agree on it, and each of its cells is on one line."""
    from pyarrow import compute

    if column.type == "bool":
        return not column.null_count
    if column.type == "string":
        odd = compute.match_substring_regex(column.unique(), r'["\r\n\x00]')
        return not compute.any(odd).as_py()
    return compute.all(compute.less(compute.abs(column), 2.0**53)).as_py() is not False


def _may_end_in_a_quotation(path: Path) -> bool:
    """Arrow would close it without a word."""
    with path.open("rb") as file:
        file.seek(-min(path.stat().st_size, 2**20), os.SEEK_END)
        return file.read().rpartition(b"\n")[2].count(b'"') % 2 == 1
