"""Where a cohort's records go: stored draws, running summaries, and what warm-up monitors."""

import copy
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jbayes.engine.executing.chains import Chains, Piece
from jbayes.engine.executing.chunk import Output, Records, Watch
from jbayes.engine.run_state import RunState
from jbayes.engine.storing import memory
from jbayes.engine.thresholds import FEWEST_DRAWS
from jbayes.numerics.records import Array, Tree
from jbayes.results.running import BATCHES, Moments, Running

if TYPE_CHECKING:
    from jbayes.engine.executing.layout import Layout


class Recorder:
    """Draws are on the host, as (data set, ..., draw, chain).

    `counts`, `watch` and `midway` are in the chains' workspace, and have a row for each of `slots`.
    """

    records: Records
    _running: dict[str, Running]
    # Finished batches of draws that are not yet in `_running`, since each merge copies all of it.
    _closed: tuple[tuple[dict[str, Moments], int], ...]
    # Draws that are in the chains' own moments, and not yet in `running`.
    accumulated: int
    counts: Array
    watch: Watch | None = None
    # The watched parameters halfway through the last window that was learnt from.
    midway: Array = None

    def __init__(self, chains: Chains, rows: np.ndarray, keep_warmup: bool) -> None:
        self._chains, self.rows, self._lock = chains, rows, threading.Lock()
        self._forget_draws()
        self.warmup = self.records.values if keep_warmup else {}
        self._keep_warmup = keep_warmup

    @property
    def running(self) -> dict[str, Running]:
        if self._closed:
            self.running = self._with(self._closed)
        return self._running

    @running.setter
    def running(self, running: dict[str, Running]) -> None:
        self._running, self._closed = running, ()

    @property
    def slots(self) -> np.ndarray:
        """The cohort's rows. On an accelerator they are padded, so that no shape depends on them."""
        size = (
            len(self.rows) if self._chains.workspace.device is None else self._chains.layout.batch
        )
        spare = np.full(size - len(self.rows), self._chains.layout.batch)
        return np.concatenate([self.rows, spare]).astype(np.int32)

    def part(self, chosen: np.ndarray) -> "Recorder":
        """For some of the data sets, between two phases."""
        if chosen.all():
            return self
        part = copy.copy(self)
        part.rows, part.watch = self.rows[chosen], None
        part.records, part.warmup = jax.tree.map(lambda x: x[chosen], (self.records, self.warmup))
        part.running = {name: own.of_datasets(chosen) for name, own in self.running.items()}
        index = np.resize(np.flatnonzero(chosen), len(part.slots))
        part.counts, part.midway = jax.tree.map(
            lambda x: self._chains.workspace.part(x, index), (self.counts, self.midway)
        )
        return part

    def change_phase(self, old: RunState, new: RunState) -> None:
        if old.draws and new.in_warmup:
            self.warmup = memory.lengthened(self.warmup, old.iteration)
            for name, array in self.warmup.items():
                held = self.records.values[name][..., : old.draws, :].repeat(old.thin, axis=-2)
                array[..., old.warmup : old.iteration, :] = held
        if old.draws and not new.draws:
            self._forget_draws()
        elif old.draws and (factor := new.thin // old.thin) > 1:
            self.records = _thinned(self.records, factor)
        if new.stage != "done" and not new.draws:
            output, space = self._chains.programs.output, self._chains.workspace
            self.counts = space.zeros(self._shape(output.counts.totals.shape[1:]), float)
        self.watch = None
        if new.in_warmup:
            self.watch = self.blank_watch(new)
        self.make_room(new)

    def blank_watch(self, state: RunState) -> Watch:
        records, space = self._watch_plan(state)[0], self._chains.workspace
        return jax.tree.map(
            lambda x: space.zeros(self._shape((records, *x.shape[2:])), x.dtype),
            self._chains.programs.output.watch,
        )

    def make_room(self, state: RunState) -> None:
        if state.stage == "draw":
            self.records = memory.lengthened(self.records, state.planned_draws)
        elif state.in_warmup:
            self.warmup = memory.lengthened(self.warmup, state.stop)

    def next_records(self, state: RunState) -> tuple[int, int]:
        """The iterations between records, and the iterations that may run now."""
        left = state.stop - state.iteration
        if state.in_warmup:
            return 1 if self._keep_warmup else self._watch_plan(state)[1], left
        if self._running:
            left = min(left, state.thin * (self._batch_length(state) - self.accumulated))
        return state.thin, left

    def take(self, state: RunState, piece: Piece, output: Output) -> Callable[[], None]:
        """The sink for `Chains.advance`. Tiles write to separate places."""
        space, count = self._chains.workspace, len(piece.iterations)
        rows, chains = (slice(x.stop - x.start) for x in (piece.datasets, piece.chains))
        totals = space.part(output.counts.totals, (rows, ..., chains))
        with self._lock:
            self.counts = space.assigned(
                self.counts, (piece.datasets, ..., piece.chains), totals, True
            )
        wholes: Tree = self.records
        parts: Tree = output.records
        first = (piece.iterations[0] - state.warmup) // state.thin - 1
        if state.in_warmup:
            self._watch(state, piece, output.watch)
            wholes, first = self.warmup, piece.iterations[0] - 1
            parts = {name: output.records.values[name] for name in self.warmup}
        kept: list[jax.Array] = [
            space.part(x, (rows, slice(count), ..., chains)) for x in jax.tree.leaves(parts)
        ]
        for array in kept if space.device else ():
            array.copy_to_host_async()

        def store() -> None:
            jax.block_until_ready(totals)
            for whole, part in zip(jax.tree.leaves(wholes), kept, strict=True):
                place = whole[piece.datasets, ..., first : first + count, piece.chains]
                place[...] = np.moveaxis(np.asarray(part), 1, -2)

        return store

    def after_chunk(self, state: RunState, records: int) -> None:
        if self._running and state.stage == "draw":
            length = self._batch_length(state)
            self.accumulated += records
            if self.accumulated == length:
                self._closed, self.accumulated = (*self._closed, self._open_batch()), 0
                if len(self._counts) + len(self._closed) in (1, BATCHES):
                    self.running = self._with(self._closed)

    def rates(self, iterations: int) -> dict[str, np.ndarray]:
        """By data set, the sampler's counts for one chain and iteration."""
        means = np.asarray(self.counts.mean(axis=-1))[: len(self.rows)] / iterations
        return dict(zip(self._chains.programs.output.counts.names, means.T, strict=True))

    def host_counts(self) -> dict[str, np.ndarray]:
        totals = np.array(self.counts, float)[: len(self.rows)]
        return dict(
            zip(self._chains.programs.output.counts.names, totals.swapaxes(0, 1), strict=True)
        )

    def recorded(self, state: RunState) -> dict[str, dict[str, np.ndarray]]:
        """The fields of `Draws` that hold draws, as views in the declared order."""
        stored = self._chains.programs.kernel.stored
        values, stats = jax.tree.map(lambda x: x[..., : state.draws, :], self.records)
        warmed = state.warmup if state.draws else state.iteration
        return {
            "values": {name: values[name] for name in stored},
            "stats": stats,
            "warmup": {n: self.warmup[n][..., :warmed, :] for n in stored if self._keep_warmup},
        }

    def summaries(self) -> dict[str, Running]:
        return self._with((*self._closed, self._open_batch())) if self.accumulated else self.running

    def _watch(self, state: RunState, piece: Piece, watch: Watch) -> None:
        """Watched records are counted back from the window's end."""
        space, (records, stride) = self._chains.workspace, self._watch_plan(state)
        back, between = np.divmod(state.stop - piece.iterations, stride)
        chosen = np.flatnonzero((between == 0) & (back < records))
        if not len(chosen):
            return
        rows, chains = (slice(x.stop - x.start) for x in (piece.datasets, piece.chains))
        every = slice(int(chosen[0]), int(chosen[-1]) + 1, stride if self._keep_warmup else 1)
        first = int(records - 1 - back[chosen[0]])
        place = piece.datasets, slice(first, first + len(chosen)), ..., piece.chains

        def put(whole: Array, part: Array) -> Array:
            return space.assigned(whole, place, space.part(part, (rows, every, ..., chains)))

        if space.device is None:
            jax.tree.map(put, self.watch, watch)
        else:
            with self._lock:
                self.watch = jax.tree.map(put, self.watch, watch)

    def _watch_plan(self, state: RunState) -> tuple[int, int]:
        """The watched records of this window, and the iterations between them."""
        length, most = state.stop - state.origin, self._chains.programs.watched_records
        if self._chains.workspace.device is None:
            stride = -(-length // most)
            return length // stride, stride
        # Each number of records is another compilation, so there are few.
        records = min(most, length if length < 3 else 3 << (length // 3).bit_length() - 1)
        return records, length // records

    def _batch_length(self, state: RunState) -> int:
        """Draws per batch of the running summaries. Ending one is costly, so only a short run has 1."""
        if len(self._counts):
            return int(self._counts[0])
        return max(4 if state.planned_draws >= FEWEST_DRAWS else 1, self.accumulated + 1)

    @property
    def _counts(self) -> np.ndarray:
        return next(iter(self._running.values())).counts

    def _with(self, batches: Any) -> dict[str, Running]:
        return {
            name: own.with_batches([(by_group[name], count) for by_group, count in batches])
            for name, own in self._running.items()
        }

    def _open_batch(self) -> tuple[dict[str, Moments], int]:
        chains, count = self._chains, self.accumulated
        tiles = [carry.moments for carry in chains.carries]
        by_group = chains.workspace.run(_by_group, tiles, np.int32(count), layout=chains.layout)
        return jax.tree.map(lambda x: np.asarray(x)[self.rows], by_group), count

    def _shape(self, own: tuple[int, ...]) -> tuple[int, ...]:
        return (len(self.slots), *own[:-1], self._chains.layout.chains)

    def _forget_draws(self) -> None:
        programs, count, chains = self._chains.programs, len(self.rows), self._chains.layout.chains
        self.records = jax.tree.map(
            lambda x: np.zeros((count, *x.shape[2:-1], 0, chains), x.dtype), programs.output.records
        )
        self.running = {
            name: Running.empty((count, *programs.carry.moments[name].mean.shape[1:-1]), chains)
            for name in programs.kernel.unstored
        }
        self.accumulated = 0


def _by_group(tiles: list[dict[str, Moments]], count: Array, *, layout: "Layout") -> Tree:
    return {name: own.by_group(count) for name, own in jax.tree.map(layout.join, *tiles).items()}


def _thinned(records: Records, factor: int) -> Records:
    def thin(name: Any, array: Array) -> Array:
        spans = array.reshape(*array.shape[:-2], -1, factor, array.shape[-1])
        if name in ("diverging", "stalled"):
            return spans.any(axis=-2) if name == "diverging" else spans.mean(axis=-2)
        return spans[..., -1, :]

    values = {name: thin(None, array) for name, array in records.values.items()}
    return Records(values, {name: thin(name, array) for name, array in records.stats.items()})
