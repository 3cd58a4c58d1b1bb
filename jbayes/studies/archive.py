"""A study on disk: `study.json`, and for each condition and method a folder of Parquet files."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jbayes.errors import InputError
from jbayes.inference import identity
from jbayes.numerics.files import replacing
from jbayes.studies.design import Task

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1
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
        return manifest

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

    def agree_on_cell(self, task: Task, fingerprints: dict[str, str]) -> None:
        path = self.folder / task.cell / _CELL
        if not any(path.parent.glob("*.parquet")):
            about = {
                "condition": task.condition,
                "method": task.method,
                "versions": identity.versions(),
            }
            _write_json(path, about | {"fingerprints": fingerprints})
            return
        what = f"The method {task.method!r} at {task.condition} in {self.folder}"
        identity.compare(_read_json(path), fingerprints, what)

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

    def write(self, task: Task, table: "pd.DataFrame") -> None:
        name = f"{task.replicates.start:09d}-{task.replicates.stop:09d}.parquet"
        with replacing(self.folder / task.cell / name) as scratch:
            table.to_parquet(scratch, index=False)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(content, indent=1))
