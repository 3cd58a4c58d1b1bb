"""Sparse Cholesky factorisation in JAX, for many matrices of one pattern at once.

The host plans it once. Each round eliminates unknowns of low degree that share no entry, which is
a list of independent updates. The unknowns that are left form a dense core, which goes to LAPACK.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.numerics.records import Array, Record, static

# The work of one sparse update, in dense floating-point operations.
UPDATE_COST = 60
_MOST_UPDATES = 2 * 10**7
_MOST_ROUNDS = 200
_SMALLEST_CORE = 12


class Factor(NamedTuple):
    # The sparse columns of L D, as (entry, chain), and the core's factor, as (chain, row, column).
    entries: Array
    core: Array


class Elimination(Record):
    """The plan. A matrix is a vector of slots: pivots, sparse columns, the core, and a spare."""

    # Slots (target, left, right, pivot), and (unknown, later unknown, slot), in chunks.
    updates: Array
    substitutions: Array
    # Each unknown's place in the order of elimination.
    places: Array
    pivots: int = static()
    core: int = static()

    def factor(self, slots: Array) -> Factor:
        """`slots` is (slot, chain)."""

        def update(v: Array, chunk: Array) -> tuple[Array, None]:
            left, right, pivot = (rows_of(v, index) for index in chunk[1:])
            return add_to_rows(v, chunk[0], -left * right / pivot), None

        if self.pivots:
            slots = jax.lax.scan(update, slots, self.updates)[0]
        core = slots[-1 - self.core**2 : -1].T.reshape(-1, self.core, self.core)
        return Factor(slots, jax.lax.linalg.cholesky(core.mT, symmetrize_input=False))

    def log_determinant(self, factor: Factor) -> Array:
        """Of the matrix without its last row and column."""
        diagonal = jnp.diagonal(factor.core, axis1=1, axis2=2)[:, :-1]
        return jnp.log(factor.entries[: self.pivots]).sum(0) + 2 * jnp.log(diagonal).sum(1)

    def draw(self, factor: Factor, noise: Array) -> Array:
        """N(C⁻¹b, C⁻¹) from the factor of [[C, b], [b', c]] and noise (unknown, chain)."""
        entries, pivots = factor.entries, self.pivots
        known = jnp.concatenate([noise[pivots:].T, -factor.core[:, -1, -1:]], axis=1)
        core = jax.lax.linalg.triangular_solve(
            factor.core, known[..., None], left_side=True, lower=True, transpose_a=True
        )
        spare = jnp.zeros_like(noise[:1])
        x = jnp.concatenate([noise[:pivots] / jnp.sqrt(entries[:pivots]), core[..., 0].T, spare])

        def substitute(x: Array, chunk: Array) -> tuple[Array, None]:
            weight = rows_of(entries, chunk[2]) / rows_of(entries, chunk[0])
            return add_to_rows(x, chunk[0], -weight * rows_of(x, chunk[1])), None

        if pivots:
            x = jax.lax.scan(substitute, x, self.substitutions)[0]
        return rows_of(x, self.places[:-1])


class Plan:
    """An order of elimination for a symmetric sparse pattern whose last `border` rows come last."""

    def __init__(self, pattern: Any, border: int) -> None:
        from scipy import sparse

        size = pattern.shape[0]
        graph = _without_diagonal(sparse.csr_array(pattern).astype(bool))
        left, self.updates = np.arange(size), 0
        self._rounds: list[tuple[np.ndarray, Any, np.ndarray]] = []
        while len(left) > max(border, _SMALLEST_CORE) and len(self._rounds) < _MOST_ROUNDS:
            degree, free = np.diff(graph.indptr), left < size - border
            # Beyond this degree an unknown is cheaper in the core, as a row of len(left)² flops.
            worthwhile = np.sqrt(2 * len(left) * (len(left) + UPDATE_COST) / UPDATE_COST)
            limit = min(1.5 * degree[free].min() + 3, worthwhile)
            chosen = independent_set(graph, free & (degree <= limit))
            added = int((degree[chosen] * (degree[chosen] + 1.0)).sum() / 2)
            if not chosen.any() or self.updates + added > _MOST_UPDATES:
                break
            columns = graph[chosen][:, ~chosen]
            self._rounds.append((left[chosen], columns, left[~chosen]))
            graph = _without_diagonal(graph[~chosen][:, ~chosen] + columns.T @ columns)
            left, self.updates = left[~chosen], self.updates + added
        self.order = np.concatenate([*(pivots for pivots, _, _ in self._rounds), left])
        self.size, self.core, self.pivots = size, len(left), size - len(left)
        self._places = np.argsort(self.order)
        keys = [
            self._places[pivots].repeat(np.diff(columns.indptr)) * size
            + self._places[rest[columns.indices]]
            for pivots, columns, rest in self._rounds
        ]
        self._keys = np.sort(np.concatenate([np.zeros(0, int), *keys]))
        self.slots = self.pivots + len(self._keys) + self.core**2 + 1

    @property
    def cost(self) -> float:
        """The work of one factorisation, in dense floating-point operations."""
        return UPDATE_COST * (self.updates + self.slots) + self.core**3 / 3

    def slot_of(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self._slot(self._places[rows], self._places[columns])

    def elimination(self) -> Elimination:
        pivot, later = np.divmod(self._keys, self.size)
        slot = self.pivots + np.arange(len(pivot))
        ends = np.searchsorted(pivot, np.cumsum([0, *(len(r[0]) for r in self._rounds)]))
        updates, substitutions = [], []
        for entries in map(np.arange, ends[:-1], ends[1:]):
            # Each entry meets itself and those before it in its column.
            first = np.searchsorted(pivot, pivot[entries])
            count = entries - first + 1
            left = entries.repeat(count)
            right = (first - np.cumsum(count) + count).repeat(count) + np.arange(len(left))
            target = self._slot(later[left], later[right])
            updates.append(np.array([target, slot[left], slot[right], pivot[left]], np.int32))
            substitutions.append(np.array([pivot[entries], later[entries], slot[entries]]))
        return Elimination(
            in_chunks(updates, [self.slots - 1, 0, 0, 0]),
            in_chunks(substitutions[::-1], [0, self.size, 0]),
            self._places.astype(np.int32),
            self.pivots,
            self.core,
        )

    def _slot(self, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        first, second = np.minimum(one, other), np.maximum(one, other)
        in_core = (first - self.pivots) * self.core + second - self.pivots + len(self._keys)
        in_column = np.searchsorted(self._keys, first * self.size + second)
        off_diagonal = self.pivots + np.where(first < self.pivots, in_column, in_core)
        return np.where((first == second) & (first < self.pivots), first, off_diagonal)


def independent_set(graph: Any, candidates: np.ndarray) -> np.ndarray:
    """A maximal set of candidates with no edge between them; low degrees win (Luby 1986)."""
    size, degree = len(candidates), np.diff(graph.indptr)
    rank = np.argsort(np.lexsort([np.random.default_rng(0).random(size), degree]))
    rows, columns = np.arange(size).repeat(degree), graph.indices
    chosen, undecided = np.zeros(size, bool), candidates.copy()
    while undecided.any():
        live = undecided[rows] & undecided[columns]
        rows, columns = rows[live], columns[live]
        winners = undecided.copy()
        winners[rows[rank[columns] < rank[rows]]] = False
        chosen |= winners
        undecided &= ~winners
        undecided[columns[winners[rows]]] = False
    return chosen


def in_chunks(rounds: Sequence[np.ndarray], padding: Sequence[Any]) -> Array:
    """Tables (field, item) cut into (chunk, field, item), so that no chunk mixes two rounds."""
    total = sum(table.shape[1] for table in rounds)
    width = 1 << int(np.clip(np.log2(1 + total / (2 * len(rounds) + 1)), 4, 10))
    spare = np.array(padding, np.int32)[:, None]
    pieces = [spare[:, :0]]
    for table in rounds:
        pieces += [
            table.astype(np.int32, copy=False),
            spare.repeat(-table.shape[1] % width, axis=1),
        ]
    return np.concatenate(pieces, axis=1).reshape(len(spare), -1, width).swapaxes(0, 1).copy()


def rows_of(array: jax.Array, index: Array) -> Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_to_rows(array: jax.Array, index: Array, values: Array) -> Array:
    return array.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def _without_diagonal(graph: Any) -> Any:
    from scipy import sparse

    return (graph > sparse.eye_array(graph.shape[0], dtype=bool, format="csr")).tocsr()
