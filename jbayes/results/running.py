"""Means, sds and convergence checks for quantities whose draws are not stored.

A run is cut into at most 32 batches, which merge in pairs when they are full. Each keeps the mean
and the sum of squares of each group of chains, so memory does not grow with draws or chains.
"""

import math
from typing import NamedTuple

import numpy as np

from jbayes.numerics.records import Array, Record, static
from jbayes.results import agreement
from jbayes.results.agreement import Halves
from jbayes.results.diagnostics import Columns
from jbayes.results.ess import effective_size

BATCHES = 32
GROUPS = 16


class Moments(NamedTuple):
    mean: Array
    # The sum of squared deviations from `mean`.
    squares: Array

    def add(self, value: Array, count: Array) -> "Moments":
        """Welford's update with the `count`-th value."""
        deviation = value - self.mean
        mean = self.mean + deviation / count
        return Moments(mean, self.squares + deviation * (value - mean))

    def pooled(self, counts: np.ndarray, axis: int | tuple[int, ...]) -> "Moments":
        """The moments of the union of cells that hold `counts` values each."""
        weights = np.broadcast_to(counts, self.mean.shape)
        mean = (self.mean * weights).sum(axis, keepdims=True) / weights.sum(axis, keepdims=True)
        squares = (self.squares + weights * (self.mean - mean) ** 2).sum(axis)
        return Moments(mean.squeeze(axis), squares)


class Running(Record):
    """`cells` is (data set, *shape, batch, group); `counts` is the draws a chain in each batch."""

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

    def with_batch(self, by_chain: Moments, count: int) -> "Running":
        """Append a batch, given as (data set, *shape, chain), of `count` draws a chain."""
        groups = self.cells.mean.shape[-1]
        padding = [(0, 0)] * (by_chain.mean.ndim - 1) + [(0, -self.chains % groups)]
        members = Moments(
            *(np.pad(x, padding).reshape(*x.shape[:-1], -1, groups) for x in by_chain)
        )
        real = np.arange(math.prod(members.mean.shape[-2:])).reshape(-1, groups) < self.chains
        if self.chains > groups:
            members = Moments(*(x[..., None, :] for x in members.pooled(count * real, -2)))
        cells = Moments(
            *(np.concatenate(pair, -2) for pair in zip(self.cells, members, strict=True))
        )
        counts = np.append(self.counts, count)
        if len(counts) == BATCHES and count == counts[0]:
            pairs = Moments(*(x.reshape(*x.shape[:-2], -1, 2, groups) for x in cells))
            cells, counts = pairs.pooled(count * self._group_sizes(), -2), 2 * counts[::2]
        return Running(cells, counts, self.chains)

    def columns(self) -> Columns:
        """What `diagnose` and `estimate` give for stored draws, as far as moments can tell."""
        cells = Moments(*(x.reshape(-1, *x.shape[-2:]) for x in self.cells))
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
