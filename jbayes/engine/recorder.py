"""Where a run's records go: stored draws, running summaries, and the watch on a warm-up window."""

from typing import Any

import jax
import numpy as np

from jbayes.engine import store
from jbayes.engine.chains import Chains
from jbayes.engine.chunk import Records, Watch
from jbayes.engine.course import Course
from jbayes.engine.layout import Tile
from jbayes.numerics.records import Tree
from jbayes.results.running import Running

_WATCH_BYTES = 2**28


class Recorder:
    records: Records
    running: dict[str, Running]

    def __init__(self, chains: Chains, course: Course, keep_warmup: bool) -> None:
        self._chains, self._course, self._keep_warmup = chains, course, keep_warmup
        self._layout = chains.layout
        self._forget()
        self.warmup = self.records.values if keep_warmup else {}
        self.watch = self._blank_watch(0)

    def begin_leg(self) -> None:
        course = self._course
        if course.draws == 0:
            self._forget()
            self._clear_moments()
        if course.stage == "draw":
            self.watch = self._blank_watch(0)
        else:
            self.watch = self._blank_watch((course.stop - course.origin) // self._watch_stride())
        self.make_room()

    def make_room(self) -> None:
        course = self._course
        if course.stage == "draw":
            self.records = store.lengthened(
                self.records, (course.stop - course.warmup) // course.thin
            )
        else:
            self.warmup = store.lengthened(self.warmup, course.stop)

    def next_records(self) -> tuple[int, int, int]:
        """Iterations between records, iterations that may run now, and draws in the open batch."""
        course = self._course
        left = course.stop - course.iteration
        if course.stage != "draw":
            return 1 if self._keep_warmup else self._watch_stride(), left, 0
        if self.running:
            left = min(left, course.thin * (self._batch_length() - self._in_batch()))
        return course.thin, left, self._in_batch()

    def take(self, tile: Tile, iterations: np.ndarray, records: Records, watch: Watch) -> None:
        """The sink for `Chains.advance`. Tiles write to separate places, so it needs no lock."""
        course, count = self._course, len(iterations)
        if course.stage == "draw":
            first = (iterations[0] - course.warmup) // course.thin - 1
            self._store(self.records, records, tile, first, count)
            return
        if self._keep_warmup:
            self._store(self.warmup, records.values, tile, iterations[0] - 1, count)
        # Watched records are counted back from the window's end.
        back, between = np.divmod(course.stop - iterations, self._watch_stride())
        slots = self.watch.parameters.shape[1] - 1 - back
        chosen = np.flatnonzero((between == 0) & (slots >= 0))
        if len(chosen):
            places = slice(slots[chosen[0]], slots[chosen[-1]] + 1)
            for whole, part in zip(*map(jax.tree.leaves, (self.watch, watch)), strict=True):
                self._layout.paste(whole[:, places], tile, part, chosen)

    def after_chunk(self) -> None:
        course = self._course
        if self.running and course.stage == "draw" and self._in_batch() == self._batch_length():
            self.running = self._with_batch(self._in_batch())
            self._clear_moments()

    def contents(self) -> dict[str, Any]:
        """The fields of `Draws` that have been recorded, as views in the declared order."""
        course, stored = self._course, self._chains.workers.kernel.stored
        values, stats = jax.tree.map(lambda x: x[..., : course.draws, :], self.records)
        warmed = course.warmup if course.draws else course.iteration
        return {
            "values": {name: values[name] for name in stored},
            "stats": stats,
            "running": self._with_batch(self._in_batch()),
            "warmup": {n: self.warmup[n][..., :warmed, :] for n in stored if self._keep_warmup},
        }

    def _store(self, wholes: Tree, parts: Tree, tile: Tile, first: int, count: int) -> None:
        for whole, part in zip(*map(jax.tree.leaves, (wholes, parts)), strict=True):
            place = np.moveaxis(whole[..., first : first + count, :], -2, 1)
            self._layout.paste(place, tile, part, slice(count))

    def _watch_stride(self) -> int:
        """Enough records to learn a covariance from, within a bounded memory."""
        size = self._chains.workers.kernel.target.size
        points = max(2048, 30 * size) if size <= 128 else 768
        each = sum(x.itemsize * len(x) * np.prod(x.shape[2:]) for x in jax.tree.leaves(self.watch))
        records = min(max(points // self._layout.chains, 24), max(_WATCH_BYTES // each, 12))
        return -(-(self._course.stop - self._course.origin) // int(records))

    def _batches(self) -> np.ndarray:
        """The draws a chain in each closed batch of the running summaries."""
        return next((running.counts for running in self.running.values()), np.zeros(0, int))

    def _batch_length(self) -> int:
        return int(next(iter(self._batches()), self._course.batch))

    def _in_batch(self) -> int:
        return self._course.draws - int(self._batches().sum())

    def _with_batch(self, count: int) -> dict[str, Running]:
        """The running summaries with the `count` draws that the chains' own moments hold."""
        moments = self._chains.carry.moments
        with np.errstate(all="ignore"):
            return {
                name: self.running[name].with_batch(moments[name], count)
                if count
                else self.running[name]
                for name in self._chains.workers.kernel.unstored
            }

    def _clear_moments(self) -> None:
        carry = self._chains.carry
        self._chains.carry = carry._replace(moments=jax.tree.map(np.zeros_like, carry.moments))

    def _blank_watch(self, records: int) -> Watch:
        return store.allocate(self._chains.watch_buffers, self._layout, records, records_first=True)

    def _forget(self) -> None:
        chains = self._chains
        self.records = store.allocate(chains.record_buffers, self._layout, 0, False)
        self.running = {
            name: Running.empty(moments.mean.shape[:-1], self._layout.chains)
            for name, moments in chains.carry.moments.items()
        }
