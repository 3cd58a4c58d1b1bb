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
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jbayes.engine.run import Run, Snapshot
from jbayes.errors import InputError
from jbayes.numerics.files import replacing
from jbayes.results.draws import Draws

FORMAT_VERSION = 1
# Saves are at least this many seconds apart, and further if they would take over 2% of the time.
INTERVAL = 5.0
_IDLE_FOR_EACH_SECOND = 50
# In a long run the interval grows, up to ten minutes, so that files stay few.
_RUN_FOR_EACH_INTERVAL = 500.0
_FIELDS = ("values", "stats", "warmup")
_LOCK = "lock"


class Saved(NamedTuple):
    header: dict[str, Any]
    snapshot: Snapshot
    draws: Draws


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.header: dict[str, Any] = {}
        self._number = 0
        # For each field, its files in order, as (file name, records up to that file's end).
        self._segments: dict[str, list[tuple[str, int]]] = {field: [] for field in _FIELDS}
        # The iteration at which the saved draws begin; it moves if the run returns to warm-up.
        self._first_draw = 0
        self._needed_before: set[str] = set()
        self._due = self._opened = time.monotonic()

    @staticmethod
    @contextlib.contextmanager
    def opened(path: str | os.PathLike[str]) -> Iterator["Checkpoint"]:
        """The operating system lifts the lock when its process dies, however it dies."""
        import filelock

        folder = Path(path).expanduser()
        if folder.exists() and (folder.is_file() or not all(map(_is_ours, folder.iterdir()))):
            raise InputError(
                f"checkpoint={str(folder)!r} exists and is no checkpoint. Name a new folder."
            )
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / _LOCK)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout as error:
            raise InputError(
                f"The checkpoint {folder} is in use by a process that is still running."
            ) from error
        try:
            yield Checkpoint(folder)
        finally:
            lock.release()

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
            self.header = saved.header
            return saved
        if states:
            raise InputError(
                f"The checkpoint {self.folder} is damaged past repair. Delete it to start again."
            )
        return None

    def save_if_due(self, run: Run) -> None:
        if time.monotonic() >= self._due:
            self.save(run)

    def save(self, run: Run) -> None:
        began, draws, snapshot = time.monotonic(), run.draws(), run.snapshot()
        self._number += 1
        if run.course.warmup != self._first_draw or run.course.draws == 0:
            self._segments |= {"values": [], "stats": []}
            self._first_draw = run.course.warmup
        name, fresh = f"draws-{self._number:09d}.npz", dict[str, np.ndarray]()
        for field in _FIELDS:
            arrays, segments = list(getattr(draws, field).values()), self._segments[field]
            done = segments[-1][1] if segments else 0
            if arrays and arrays[0].shape[-2] > done:
                fresh |= {f"{field}_{i}": array[..., done:, :] for i, array in enumerate(arrays)}
                segments.append((name, arrays[0].shape[-2]))
        index = {
            "format_version": FORMAT_VERSION,
            "header": self.header,
            "facts": snapshot.facts,
            "segments": self._segments,
            "names": {field: list(getattr(draws, field)) for field in _FIELDS},
        }
        state = f"state-{self._number:09d}.npz"
        if fresh:
            self._write(name, fresh)
        arrays_by_name = {f"array_{i}": array for i, array in enumerate(snapshot.arrays)}
        self._write(state, {"index": np.array(json.dumps(index)), **arrays_by_name})
        needed = {state, *self._segment_files()}
        spared = {_LOCK, *needed, *self._needed_before}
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
        self._segments, self._first_draw = index["segments"], index["facts"]["course"]["warmup"]
        files = {name: _arrays_in(self.folder / name) for name in self._segment_files()}
        fields: dict[str, Any] = {
            field: {
                name: np.concatenate([files[file].pop(f"{field}_{i}") for file, _ in segments], -2)
                for i, name in enumerate(index["names"][field])
            }
            for field, segments in self._segments.items()
            if segments
        }
        snapshot = Snapshot(index["facts"], [state[f"array_{i}"] for i in range(len(state))])
        return Saved(
            index["header"], snapshot, Draws(fields.pop("values", {}), np.zeros(0), **fields)
        )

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
    patterns = (_LOCK, "state-*.npz", "draws-*.npz", ".*.partial", ".nfs*", ".DS_Store")
    return any(map(path.match, patterns))
