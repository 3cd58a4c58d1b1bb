"""Means, sds and convergence checks for quantities whose draws are not stored.

These are batch means. A run is cut into at most 32 batches, which merge in pairs when they are full.
Each keeps the mean and the sum of squares of each group of chains, so memory does not grow with
draws or chains.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jbayes.numerics.arrays import namespace
from jbayes.numerics.records import Array, Record, static
from jbayes.numerics.threads import in_parallel
from jbayes.results import agreement
from jbayes.results.agreement import Halves
from jbayes.results.diagnostics import Columns
from jbayes.results.ess import effective_size

BATCHES = 32
GROUPS = 16
# Scalars whose cells stay in a core's cache.
_BLOCK = 512


class Moments(NamedTuple):
    mean: Array
    # The sum of squared deviations from `mean`.
    squares: Array

    def add(self, value: Array, count: Array) -> "Moments":
        """Welford's update with the `count`-th value. The first starts afresh."""
        deviation = value - self.mean
        xp, mean = namespace(deviation), self.mean + deviation / count
        squares = self.squares + deviation * (value - mean)
        return Moments(xp.where(count == 1, value, mean), xp.where(count == 1, 0, squares))

    def pooled(self, counts: np.ndarray, axis: int | tuple[int, ...]) -> "Moments":
        """The moments of the union of cells that hold `counts` values each."""
        weights = namespace(self.mean).broadcast_to(counts, self.mean.shape)
        mean = (self.mean * weights).sum(axis, keepdims=True) / weights.sum(axis, keepdims=True)
        squares = (self.squares + weights * (self.mean - mean) ** 2).sum(axis)
        return Moments(mean.squeeze(axis), squares)

    def by_group(self, count: Array) -> "Moments":
        """From (..., chain), with `count` draws each, to (..., group)."""
        xp, chains = namespace(self.mean), self.mean.shape[-1]
        if chains <= GROUPS:
            return self
        padding = [(0, 0)] * (self.mean.ndim - 1) + [(0, -chains % GROUPS)]
        members = Moments(*(xp.pad(x, padding).reshape(*x.shape[:-1], -1, GROUPS) for x in self))
        real = np.arange(math.prod(members.mean.shape[-2:])).reshape(-1, GROUPS) < chains
        return members.pooled(count * real, -2)


class Running(Record):
    """`cells` is (data set, *shape, batch, group); `counts` is the draws per chain in each batch."""

    cells: Moments
    counts: np.ndarray
    chains: int = static()

    @staticmethod
    def empty(shape: tuple[int, ...], chains: int) -> "Running":
        nothing = np.zeros((*shape, 0, min(chains, GROUPS)))
        return Running(Moments(nothing, nothing), np.zeros(0, int), chains)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.cells.mean.shape[1:-2]

    def of_datasets(self, chosen: Any) -> "Running":
        return self.replace(cells=Moments(*(x[chosen] for x in self.cells)))

    def with_batches(self, batches: Sequence[tuple[Moments, int]]) -> "Running":
        """Append batches, each given as (data set, *shape, group), with its draws per chain."""
        shape, groups = self.cells.mean.shape[:-2], self.cells.mean.shape[-1]
        counts = np.append(self.counts, [count for _, count in batches]).astype(int)
        merges = len(counts) == BATCHES and counts[-1] == counts[0]
        size, each = math.prod(shape), counts[0] * self._group_sizes()
        parts = [Moments(*(x.reshape(size, -1, groups) for x in own)) for own, _ in batches]
        parts = [self._flat, *parts]
        cells = Moments(*(np.empty((size, len(counts) // (1 + merges), groups)) for _ in range(2)))

        def fill(rows: slice) -> None:
            joined = jax.tree.map(lambda *x: np.concatenate([y[rows] for y in x], 1), *parts)
            if merges:
                paired = Moments(*(x.reshape(len(x), -1, 2, groups) for x in joined))
                joined = paired.pooled(each, -2)
            cells.mean[rows], cells.squares[rows] = joined

        _by_blocks(fill, size)
        cells = Moments(*(x.reshape(*shape, *x.shape[1:]) for x in cells))
        return Running(cells, 2 * counts[::2] if merges else counts, self.chains)

    def columns(self) -> Columns:
        """What `diagnose` and `estimate` give for stored draws, as far as moments can tell."""
        cells = self._flat
        found = _by_blocks(
            lambda rows: self._columns(Moments(*(x[rows] for x in cells))), len(cells.mean)
        )
        return jax.tree.map(lambda *parts: np.concatenate(parts), *found)

    @property
    def _flat(self) -> Moments:
        return Moments(*(x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]) for x in self.cells))

    def _columns(self, cells: Moments) -> Columns:
        counts = self.counts[:, None] * self._group_sizes()
        mean, squares = cells.pooled(counts, (1, 2))
        variance = squares / max(counts.sum() - 1, 1)
        full = int((self.counts == self.counts[0]).sum())
        means, spread = (agreement.split_in_halves(x[:, :full]) for x in cells)
        sizes = np.tile(counts[0], 2)
        centre, within = Moments(means, spread).pooled(sizes, 1)
        halves = Halves(centre, within / np.maximum(sizes * means.shape[1] - 1, 1), means.shape[1])
        standard = (means - mean[:, None, None]) / np.sqrt(variance)[:, None, None]
        error = means.var(axis=(1, 2), ddof=1) / effective_size(standard)
        constant = variance == 0
        return {
            "mean": mean,
            "sd": np.sqrt(variance),
            "mcse": np.sqrt(error),
            "ess_bulk": np.where(constant, counts.sum(), variance / error),
            "r_hat_nested": agreement.nested_r_hat(halves, np.arange(centre.shape[1])),
            "drift": agreement.drift(halves),
            "finite": np.isfinite(mean),
            "constant": constant,
            "frozen": constant & (self.counts.sum() > 1),
        }

    def _group_sizes(self) -> np.ndarray:
        return np.bincount(np.arange(self.chains) % GROUPS)


def _by_blocks(function: Callable[[slice], Any], size: int) -> list[Any]:
    def apply(first: int) -> Any:
        with np.errstate(all="ignore"):
            return function(slice(first, first + _BLOCK))

    return in_parallel(apply, range(0, max(size, 1), _BLOCK))
