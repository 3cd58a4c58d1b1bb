"""Genotypes packed in blocks of markers, and the one sweep that every marker prior uses.

The sweep is single-site Gibbs. A block's products with the residuals are formed once for all
chains, its markers are updated in turn through its Gram matrix, and the residuals once at the end.
"""

from collections.abc import Iterator
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jbayes import random
from jbayes.inputs.genotypes import MISSING, centred, pieces
from jbayes.models.markers.block import BLOCK, Conditional, block_solver, row
from jbayes.numerics.products import product
from jbayes.numerics.records import Array, Record, Tree, static


class Panel(Record):
    """Effects are (marker, chain), residuals (individual, chain), and `times` (chain, individual)."""

    # (block, marker, individual) and (block, marker). Markers past `size` are 0.
    codes: Array
    mean: Array
    size: int = static()

    @classmethod
    def of(
        cls, codes: np.ndarray, markers: np.ndarray, individuals: np.ndarray, mean: np.ndarray
    ) -> Self:
        """Chosen rows and columns of `codes`; `mean` is that of the chosen markers."""
        blocks = -(-len(markers) // BLOCK)
        packed = np.zeros((blocks * BLOCK, len(individuals)), codes.dtype)
        for piece in pieces(len(markers), codes.shape[1]):
            packed[: len(markers)][piece] = codes[markers[piece]].take(individuals, axis=1)
        packed = packed.reshape(blocks, BLOCK, len(individuals))
        packed.flags.writeable = False  # So that the model holds it without a copy.
        return cls(packed, np.pad(mean, (0, -len(mean) % BLOCK)).reshape(-1, BLOCK), len(markers))

    def grams(self, weights: np.ndarray | None = None) -> np.ndarray:
        """X'WX within each block."""
        blocks = (centred(*pair) for pair in zip(self.codes, self.mean, strict=True))
        if weights is not None:
            blocks = (X * np.sqrt(weights) for X in blocks)
        return np.stack([X @ X.T for X in blocks])

    def pieces(self) -> Iterator[np.ndarray]:
        """The centred genotypes on the host, some markers at a time."""
        codes = self.codes.reshape(-1, self.codes.shape[2])[: self.size]
        mean = self.mean.ravel()[: self.size]
        return (centred(codes[own], mean[own]) for own in pieces(*codes.shape))

    def against(self, values: Array) -> Array:
        """X' values, for values that are (individual, chain)."""
        found = jax.lax.map(
            lambda block: product(_centred(*block), values), (self.codes, self.mean)
        )
        return found.reshape(-1, values.shape[1])[: self.size]

    def times(self, effects: Array) -> Array:
        def add(total: Array, block: Tree) -> tuple[Array, None]:
            return total + product(block[2].T, _centred(*block[:2])), None

        total = jnp.zeros((effects.shape[1], self.codes.shape[2]))
        return jax.lax.scan(add, total, (self.codes, self.mean, self._blocked(effects)))[0]

    def sweep(
        self,
        key: Array,
        grams: Array,
        weights: Array,
        residuals: Array,
        effects: Array,
        law: Conditional,
    ) -> tuple[Array, Array]:
        """The new residuals, and each marker's r at its turn, which gives its new effect.

        `weights` are the records' in `grams`, or None. Any order is as likely as its reverse, so the
        sweep is reversible. In a fixed order, many linked markers would mix several times as slowly.
        """
        blocks, (old, law) = len(grams), jax.tree.map(self._blocked, (effects, law))
        solve, backwards = block_solver(), (random.uniform(key, stream=1) < 0.5).astype(np.int32)

        def update(state: Tree, index: Array) -> tuple[Tree, None]:
            (residuals, found), X = state, _centred(*row((self.codes, self.mean), index))
            weighted = residuals if weights is None else residuals * weights[:, None]
            r, change = solve(product(X, weighted), grams, old, law, index, backwards)
            found = jax.lax.dynamic_update_index_in_dim(
                found, r, index, 0, allow_negative_indices=False
            )
            return (residuals - _spread(X, change), found), None

        order = jnp.argsort(random.uniform(key, blocks)).astype(np.int32)
        residuals, r = jax.lax.scan(update, (residuals, jnp.zeros_like(old)), order)[0]
        return residuals, r.reshape(-1, r.shape[-1])[: self.size]

    def _blocked(self, array: Array) -> Array:
        return jnp.pad(array, ((0, -self.size % BLOCK), (0, 0))).reshape(-1, BLOCK, array.shape[1])


def _centred(codes: Array, mean: Array) -> Array:
    return jnp.where(codes == MISSING, 0, codes - mean[:, None])


def _spread(X: Array, effects: Array) -> Array:
    """X' effects. On a CPU XLA would transpose X, which takes longer than the product."""
    keep = jax.lax.optimization_barrier
    return jax.lax.platform_dependent(
        cpu=lambda: keep(product(keep(effects.T), X)).T, default=lambda: product(X.T, effects)
    )
