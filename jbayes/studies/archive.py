"""A study on disk: `study.json`, and for each condition and method a folder of Parquet files.

Beside each is a JSON record of how it was made. Format 1 had none, and hashes in `cell.json` instead.
Format 3 adds the settings in `_ADDED`, p-values, and replicates with different numbers of rows.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jbayes.errors import InputError
from jbayes.numerics.files import replacing
from jbayes.results.diagnostics import Columns
from jbayes.studies.design import DEFAULT_LEVEL, Task

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 3
# Settings that earlier formats lack, with the values that they had then.
_ADDED = {"level": DEFAULT_LEVEL, "judge": None, "max_fit_time": None}
_MANIFEST, _CELL = "study.json", "cell.json"


class Archive:
    """Each file is written whole, by one task, so shards can share the folder without locks."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = Path(path).expanduser()

    def manifest(self) -> dict[str, Any] | None:
        if not (self.folder / _MANIFEST).is_file():
            if self.folder.is_file() or any(self.folder.glob("[!.]*")):
                # Another shard may have begun between the two looks.
                if (self.folder / _MANIFEST).is_file():
                    return self.manifest()
                raise InputError(f"{self.folder} exists and holds no study. Name a new folder.")
            return None
        manifest = _read_json(self.folder / _MANIFEST)
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"The study {self.folder} has a newer format than this jbayes. Upgrade it."
            )
        return _ADDED | manifest

    def agree(self, fixed: dict[str, Any]) -> None:
        """Record what must not change, or refuse if it has."""
        stored = self.manifest()
        if stored is None:
            _write_json(self.folder / _MANIFEST, {"format_version": FORMAT_VERSION, **fixed})
            return
        for name, value in json.loads(json.dumps(fixed)).items():
            if stored[name] != value:
                raise InputError(
                    f"The study {self.folder} was made with {name}={stored[name]!r}, not {value!r}. "
                    "Pass the same, or name another folder."
                )

    def migrate(self) -> None:
        """Mark the study as of today's format, once its batches have their records."""
        stored = self.manifest()
        if stored and stored["format_version"] < FORMAT_VERSION:
            _write_json(self.folder / _MANIFEST, stored | {"format_version": FORMAT_VERSION})

    def add_cell(self, cell: Task) -> None:
        path = self.folder / cell.cell / _CELL
        if not (path.is_file() and any(path.parent.glob("*.parquet"))):
            _write_json(path, {"condition": cell.condition, "method": cell.method})

    def about(self, cell: Task) -> dict[str, Any]:
        path = self.folder / cell.cell / _CELL
        return _read_json(path) if path.is_file() else {}

    def cells(self) -> list[Task]:
        found = (_read_json(path) for path in sorted(self.folder.glob(f"*/{_CELL}")))
        return [Task(cell["condition"], cell["method"], range(0)) for cell in found]

    def parts(self, cell: Task) -> dict[range, Path]:
        """The stored ranges of replicates, in order, without any that is damaged or repeated."""
        from pyarrow import ArrowInvalid, parquet

        parts, reached = {}, 0
        for path in sorted((self.folder / cell.cell).glob("[0-9]*-[0-9]*.parquet")):
            replicates = range(*map(int, path.stem.split("-")))
            try:
                parquet.read_metadata(path)
            except ArrowInvalid:
                continue
            if replicates.start >= reached:
                parts[replicates], reached = path, replicates.stop
        return parts

    def batches(self, cell: Task, count: int) -> Iterator[Columns]:
        """The stored rows of the replicates below `count`, a file at a time."""
        for replicates, path in self.parts(cell).items():
            if replicates.start < count:
                table = read_table(path, cell)
                yield {name: x[table["replicate"] < count] for name, x in table.items()}

    def record(self, task: Task) -> dict[str, Any] | None:
        """None for a batch of format 1, or one whose record is lost."""
        try:
            return _read_json(self._path(task, "json"))
        except (FileNotFoundError, InputError):
            return None

    def write_record(self, task: Task, record: dict[str, Any]) -> None:
        _write_json(self._path(task, "json"), record, indent=None)

    def write(self, task: Task, table: Columns, record: dict[str, Any]) -> None:
        # The table comes last, so that none is without its record.
        self.write_record(task, record)
        with replacing(self._path(task, "parquet")) as scratch:
            as_frame(task, table).to_parquet(scratch, index=False)

    def _path(self, task: Task, ending: str) -> Path:
        name = f"{task.replicates.start:09d}-{task.replicates.stop:09d}.{ending}"
        return self.folder / task.cell / name


def as_frame(cell: Task, table: Columns) -> "pd.DataFrame":
    """With the columns of the condition and the method."""
    import pandas as pd

    return pd.DataFrame({**cell.condition, "method": cell.method, **table})


def read_table(path: Path, cell: Task) -> Columns:
    """The inverse of `as_frame`."""
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        names = [n for n in file.schema_arrow.names if n not in (*cell.condition, "method")]
        table = file.read(names, use_threads=False)
    return {name: table[name].to_numpy() for name in names}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _write_json(path: Path, content: dict[str, Any], indent: int | None = 1) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(content, indent=indent))
