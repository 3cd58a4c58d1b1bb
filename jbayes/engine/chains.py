"""All chains of a run: their state on the host, and the calls that move it."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jbayes.engine import chunk
from jbayes.engine.chunk import Carry, Order, Records, Watch
from jbayes.engine.layout import Tile
from jbayes.engine.workers import Workers
from jbayes.model.data import cast
from jbayes.numerics import bits
from jbayes.numerics.records import Tree

# Takes a tile, the iteration numbers of some records, and buffers that begin with those records.
Sink = Callable[[Tile, np.ndarray, Records, Watch], None]


class Chains:
    """Compiles the two programs. `tuning` and `carry` have data sets on their first axis."""

    def __init__(self, workers: Workers, keys: np.ndarray, tuning: Tree) -> None:
        self.workers, self.layout = workers, workers.layout
        self.tuning = cast(tuning, workers.dtype)
        # Each tile of a data set has its own keys: one to start with and one to go on with.
        across = -(-self.layout.chains // self.layout.width)
        self._keys = bits.derive(keys[:, None, None], np.arange(2 * across).reshape(across, 2))
        first = workers.tiles[0]
        theta = np.zeros((self.layout.batch, workers.kernel.target.size, 1), workers.dtype)
        self._start = workers.bind(
            chunk.start, None, self._key(first, 0), self.layout.cut(theta, first)
        )
        self._advance = workers.bind(
            chunk.advance,
            self._order(Order(0, 0, 0, 0, 0, 0.0, 0)),
            self._key(first, 1),
            self.layout.cut(self.tuning, first, by_chain=False),
            self._start.results,
        )
        _, self._counts, self.record_buffers, self.watch_buffers = self._advance.results
        self.carry = self.blank_carry()

    def start(self, theta: np.ndarray) -> None:
        def job(tile: Tile) -> None:
            part = self.layout.cut(theta.astype(self.workers.dtype), tile)
            self._paste(self.carry, tile, self._start(tile, None, self._key(tile, 0), part))

        self.workers.each(job)

    def blank_carry(self) -> Carry:
        return self._blank(self._start.results)

    def blank_counts(self) -> dict[str, np.ndarray]:
        return cast(self._blank(self._counts), np.float64)

    def advance(self, order: Order, sink: Sink, watching: bool) -> dict[str, np.ndarray]:
        """Carry out an order of any length, and return the sampler's counts for it."""
        buffers = (self.record_buffers, self.watch_buffers if watching else None)
        lengths = [b.shape[self.layout.batch > 1] for b in jax.tree.leaves(buffers)]
        capacity = min(lengths, default=order.records)
        carry, totals = self.blank_carry(), self.blank_counts()

        def job(tile: Tile) -> None:
            key, part = self._key(tile, 1), self.layout.cut(self.carry, tile)
            tuning = self.layout.cut(self.tuning, tile, by_chain=False)
            total: Any = dict.fromkeys(totals, np.float64(0))
            for done in range(0, order.records, capacity):
                count = min(capacity, order.records - done)
                base = order.iteration + order.lead + done * order.stride
                piece = order._replace(records=count, accumulated=order.accumulated + done)
                if done:
                    piece = piece._replace(iteration=base, lead=0)
                part, counts, records, watch = self._advance(
                    tile, self._order(piece), key, tuning, part
                )
                sink(tile, base + order.stride * np.arange(1, count + 1), records, watch)
                total = {name: total[name] + np.asarray(counts[name]) for name in total}
            self._paste((carry, totals), tile, (part, total))

        self.workers.each(job)
        self.carry = carry
        return totals

    def _key(self, tile: Tile, purpose: int) -> np.ndarray:
        keys = self._keys[:, tile.chains.start // self.layout.width, purpose]
        return self.layout.cut(keys, tile, by_chain=False)

    def _order(self, order: Order) -> Order:
        whole = Order(*(np.asarray(number, np.int32) for number in order))
        return whole._replace(gain=np.asarray(order.gain, self.workers.dtype))

    def _blank(self, like: Tree) -> Tree:
        return jax.tree.map(lambda x: np.zeros(self.layout.whole_shape(x.shape), x.dtype), like)

    def _paste(self, whole: Tree, tile: Tile, part: Tree) -> None:
        jax.tree.map(lambda w, p: self.layout.paste(w, tile, p), whole, part)
