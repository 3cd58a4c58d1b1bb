"""The cells of an xlsx workbook. pandas' reader would turn a TRUE among numbers into 1."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jbayes.errors import InputError, known_names, listing
from jbayes.inputs import columns, headers


def read(
    path: Path,
    sheet: str | None,
    *,
    header: headers.Header,
    last_line: int | None,
    is_label: Callable[[str], bool],
) -> tuple[list[str], Any]:
    """The names, and the cells below them by row."""
    import pandas as pd

    rows = _only_table(_sheets(path, sheet))[:last_line]
    head = [["" if cell is None else str(cell) for cell in row] for row in rows[: headers.HEAD]]
    names, start = headers.find(head, range(1, len(head) + 1), header)
    body = pd.DataFrame(
        rows[start:], columns.by_line(range(start + 1, len(rows) + 1)), dtype=object
    )
    body = body.reindex(columns=range(max(len(names), body.shape[1])))
    for place, name in enumerate(names):
        kinds = body[place].map(type)
        if (logical := kinds.isin([bool])).any() and kinds.isin([int, float]).any():
            if not is_label(name):
                raise InputError(
                    f"the column {name} has TRUE or FALSE among numbers, in "
                    f"{columns.places(body.index, logical)}. Correct it or, to keep it as a word, "
                    "name the column in the option labels."
                )
            body[place] = body[place].map(lambda v: str(v).upper() if isinstance(v, bool) else v)
    return names, body.mask(body.isna()).infer_objects()


def _sheets(path: Path, sheet: str | None) -> dict[str, list[list[Any]]]:
    from openpyxl import load_workbook

    found = {}
    with contextlib.closing(load_workbook(path, read_only=True, data_only=True)) as book:
        sheets = {each.title: each for each in book.worksheets}
        known_names("sheet", chosen := [sheet] if sheet else sheets, sheets)
        for name in chosen:
            sheets[name].reset_dimensions()  # Some programs state them wrongly.
            found[name] = [[_value(cell) for cell in row] for row in sheets[name].iter_rows()]
    return found


def _value(cell: Any) -> Any:
    if cell.data_type == "e" or cell.value == "":
        return None
    return (
        int(cell.value) if isinstance(cell.value, float) and cell.value.is_integer() else cell.value
    )


def _only_table(sheets: dict[str, list[list[Any]]]) -> list[list[Any]]:
    widths = {
        name: max(
            (i + 1 for row in rows for i, cell in enumerate(row) if cell is not None), default=0
        )
        for name, rows in sheets.items()
    }
    # A sheet of notes has one column.
    tables = [name for name in sheets if widths[name] > 1] or [
        name for name in sheets if widths[name]
    ]
    if len(tables) > 1:
        raise InputError(f"it has the sheets {listing(tables)}. Choose one with the option sheet.")
    return [
        (row + [None] * widths[name])[: widths[name]] for name in tables for row in sheets[name]
    ]
