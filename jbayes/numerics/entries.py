"""Reading and writing fixed rows of arrays (..., row, point), in NumPy or JAX.

Rows that are consecutive are sliced, which XLA fuses with its neighbours; it does not fuse a scatter.
"""

import functools
from typing import Any

import numpy as np

from jbayes.numerics.arrays import namespace
from jbayes.numerics.records import Array

Entries = tuple[int, ...]
_MOST_RUNS = 8


def entries_of(array: Array, entries: Entries) -> Array:
    runs = _runs(entries)
    if len(runs) > _MOST_RUNS:
        return array[..., np.array(entries), :]
    pieces = [array[..., run, :] for run in runs] or [array[..., :0, :]]
    return pieces[0] if len(pieces) == 1 else namespace(array).concatenate(pieces, axis=-2)


def with_entries(array: Array, entries: Entries, values: Array) -> Array:
    """A copy with some rows, all different, replaced."""
    xp, size = namespace(array, values), array.shape[-2]
    if xp is np:
        array = array.copy()
        array[..., _index(entries), :] = values
        return array
    sources = _sources(entries, size)
    if len(runs := _runs(sources)) > _MOST_RUNS or any(r.start < size < r.stop for r in runs):
        return entries_of(xp.concatenate([array, values], axis=-2), sources)
    pieces = [
        array[..., r, :] if r.start < size else values[..., r.start - size : r.stop - size, :]
        for r in runs
    ]
    return xp.concatenate(pieces, axis=-2)


def added_at(array: Array, entries: Entries, values: Array) -> Array:
    """A copy with `values` added to some rows, which may repeat."""
    if not entries:
        return array
    if len(set(entries)) == len(entries):
        return with_entries(array, entries, entries_of(array, entries) + values)
    place: Any = ..., np.array(entries), slice(None)
    if not isinstance(array, np.ndarray):
        return array.at[place].add(values)
    array = array.copy()
    np.add.at(array, place, values)
    return array


@functools.lru_cache(256)
def _runs(entries: Entries) -> list[slice]:
    pieces = np.split(np.array(entries, int), np.flatnonzero(np.diff(entries) != 1) + 1)
    return [slice(int(piece[0]), int(piece[-1]) + 1) for piece in pieces if len(piece)]


def _index(entries: Entries) -> slice | np.ndarray:
    return _runs(entries)[0] if len(_runs(entries)) == 1 else np.array(entries, int)


@functools.lru_cache(256)
def _sources(entries: Entries, size: int) -> Entries:
    sources = np.arange(size)
    sources[list(entries)] = size + np.arange(len(entries))
    return tuple(sources.tolist())
