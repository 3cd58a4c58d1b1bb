"""A folder that holds a run as it goes, so that the same call can resume it.

Draws are appended as `draws-N.npz`, and `state-N.npz` lists those that it rests on. Each file is
written whole or not at all, and carries checksums. The last two states are kept, so that a damaged
one can be fallen back from.
"""

import contextlib
import json
import os
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jbayes.engine.storing import claim
from jbayes.engine.storing.snapshot import Arrays, Snapshot
from jbayes.errors import InputError
from jbayes.numerics.files import replacing

FORMAT_VERSION = 4
# Saves are at least this many seconds apart, and further if they would take over 2% of the time.
INTERVAL = 5.0
_IDLE_FOR_EACH_SECOND = 50
# In a long run the interval grows, up to ten minutes, so that files stay few.
_RUN_FOR_EACH_INTERVAL = 500.0


class Saved(NamedTuple):
    version: int
    header: dict[str, Any]
    # In format 1, the arrays are named by their positions, and the series by their fields.
    snapshot: Snapshot


class Checkpoint:
    def __init__(self, folder: Path, held: claim.Claim | None = None) -> None:
        self.folder, self._claim = folder, held
        # Gives the header, which says what run this is.
        self.describe: Callable[[], dict[str, Any]] = dict
        self._number = 0
        # For each series, its files in order, as (file name, draws up to that file's end).
        self._segments: dict[str, list[tuple[str, int]]] = {}
        self._needed_before: set[str] = set()
        self._due = self._opened = time.monotonic()

    @staticmethod
    @contextlib.contextmanager
    def opened(path: str | os.PathLike[str]) -> Iterator["Checkpoint"]:
        folder = Path(path).expanduser()
        if folder.exists() and (folder.is_file() or not all(map(_is_ours, folder.iterdir()))):
            raise InputError(
                f"checkpoint={str(folder)!r} exists and is no checkpoint. Name a new folder."
            )
        folder.mkdir(parents=True, exist_ok=True)
        held = claim.Claim(folder)
        try:
            yield Checkpoint(folder, held)
        finally:
            held.release()

    def load(self) -> Saved | None:
        """The newest state that is whole, or None if there never was one."""
        states = sorted(self.folder.glob("state-*.npz"), reverse=True)
        for path in states:
            try:
                saved = self._read(path)
            except InputError:
                raise
            except (OSError, zipfile.BadZipFile, KeyError, ValueError, EOFError):
                continue
            self._number = int(states[0].stem.partition("-")[2])
            self._needed_before = {path.name, *self._segment_files()}
            if saved.version < FORMAT_VERSION:
                self._segments = {}
            return saved
        if states:
            raise InputError(
                f"The checkpoint {self.folder} is damaged past repair. Delete it to start again."
            )
        return None

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def save(self, take_snapshot: Callable[[], Snapshot]) -> None:
        began, snapshot = time.monotonic(), take_snapshot()
        self._number += 1
        name, fresh = f"draws-{self._number:09d}.npz", Arrays()
        known, self._segments = self._segments, {}
        for key, arrays in snapshot.series.items():
            length = next((array.shape[-2] for array in arrays.values()), 0)
            segments = [segment for segment in known.get(key, []) if segment[1] <= length]
            if length > (done := segments[-1][1] if segments else 0):
                fresh |= {f"{key}: {n}": array[..., done:, :] for n, array in arrays.items()}
                segments.append((name, length))
            self._segments[key] = segments
        index = {
            "format_version": FORMAT_VERSION,
            "header": self.describe(),
            "facts": snapshot.facts,
            "segments": self._segments,
            "names": {key: list(arrays) for key, arrays in snapshot.series.items()},
        }
        state = f"state-{self._number:09d}.npz"
        if self._claim:
            self._claim.require_held()
        if fresh:
            self._write(name, fresh)
        self._write(state, {"index": np.array(json.dumps(index)), **snapshot.arrays})
        needed = {state, *self._segment_files()}
        spared = {claim.FILE, *needed, *self._needed_before}
        for path in self.folder.iterdir():
            if path.name not in spared and _is_ours(path):
                path.unlink()
        self._needed_before, now = needed, time.monotonic()
        patience = INTERVAL * min(max((now - self._opened) / _RUN_FOR_EACH_INTERVAL, 1), 120)
        self._due = now + max(patience, _IDLE_FOR_EACH_SECOND * (now - began))

    def _read(self, path: Path) -> Saved:
        state = _arrays_in(path)
        index = json.loads(state.pop("index").item())
        if index["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"The checkpoint {self.folder} has a newer format than this jbayes. Upgrade it."
            )
        version, self._segments = index["format_version"], index["segments"]
        files = {name: _arrays_in(self.folder / name) for name in self._segment_files()}

        def whole(key: str, position: int, name: str) -> np.ndarray:
            entry = f"{key}_{position}" if version == 1 else f"{key}: {name}"
            return np.concatenate([files[file].pop(entry) for file, _ in self._segments[key]], -2)

        series = {
            key: {name: whole(key, position, name) for position, name in enumerate(names)}
            for key, names in index["names"].items()
            if self._segments[key]
        }
        return Saved(version, index["header"], Snapshot(index["facts"], state, series))

    def _write(self, name: str, arrays: dict[str, Any]) -> None:
        try:
            with replacing(self.folder / name) as scratch, scratch.open("wb") as file:
                np.savez(file, **arrays)
        except OSError as error:
            raise OSError(
                error.errno,
                f"Could not write the checkpoint in {self.folder} ({error.strerror}). What it "
                "held before is intact: make room, and the same call resumes from there",
            ) from error

    def _segment_files(self) -> set[str]:
        return {name for segments in self._segments.values() for name, _ in segments}


def _arrays_in(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        return dict(archive)


def _is_ours(path: Path) -> bool:
    patterns = (claim.FILE, "state-*.npz", "draws-*.npz", ".*.partial", ".nfs*", ".DS_Store")
    return any(map(path.match, patterns))
