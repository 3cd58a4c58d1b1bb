"""Genotypes packed in blocks of markers, and the one sweep that every marker prior uses.

The sweep is single-site Gibbs. A block's products with the residuals are formed once for all
chains, its markers are updated in turn through its Gram matrix, and the residuals once at the end.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.inputs.genotypes import MISSING, centred, pieces
from jbayes.numerics.products import product
from jbayes.numerics.records import Array, Record, Tree, static

BLOCK = 32


class Conditional(NamedTuple):
    """Each effect as a function of r = x'(the residuals without that marker), its noise drawn."""

    gain: Array
    noise: Array
    # The effect is 0 unless r² is above this. None if every marker is in.
    bar: Array

    def draw(self, r: Array) -> Array:
        effect = self.gain * r + self.noise
        return effect if self.bar is None else jnp.where(r * r > self.bar, effect, 0)


class Panel(Record):
    """Effects are (marker, chain), and values of individuals are (chain, individual)."""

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

    def grams(self) -> np.ndarray:
        """X'X within each block."""
        blocks = (centred(*pair) for pair in zip(self.codes, self.mean, strict=True))
        return np.stack([X @ X.T for X in blocks])

    def times(self, effects: Array) -> Array:
        def add(total: Array, block: Tree) -> tuple[Array, None]:
            return total + product(block[2].T, _centred(*block[:2])), None

        total = jnp.zeros((effects.shape[1], self.codes.shape[2]))
        return jax.lax.scan(add, total, (self.codes, self.mean, self._blocked(effects)))[0]

    def sweep(
        self, grams: Array, residuals: Array, effects: Array, law: Conditional, backwards: Array
    ) -> tuple[Array, Array]:
        """The new residuals, and each marker's r at its turn, which gives its new effect."""
        blocks, (old, law) = len(grams), jax.tree.map(self._blocked, (effects, law))
        later = np.triu(np.ones((BLOCK, BLOCK), bool), 1)
        ahead = jnp.where(backwards, later.T, later)

        def update(residuals: Array, index: Array) -> tuple[Array, Array]:
            codes, mean, gram, before, own = _row((self.codes, self.mean, grams, old, law), index)
            X, waiting = _centred(codes, mean), gram * ahead

            def one(turn: Array, r: Array) -> Array:
                j = jnp.where(backwards, BLOCK - 1 - turn, turn)
                change = _row(own, j).draw(_row(r, j)) - _row(before, j)
                return r - _row(waiting, j)[:, None] * change

            r = product(X, residuals.T) + jnp.diagonal(gram)[:, None] * before
            r = jax.lax.fori_loop(0, BLOCK - 1, one, r)
            return residuals - product((own.draw(r) - before).T, X), r

        order = jnp.where(backwards, np.arange(blocks)[::-1], np.arange(blocks))
        residuals, r = jax.lax.scan(update, residuals, order)
        return residuals, r[order].reshape(-1, r.shape[-1])[: self.size]

    def _blocked(self, array: Array) -> Array:
        return jnp.pad(array, ((0, -self.size % BLOCK), (0, 0))).reshape(-1, BLOCK, array.shape[1])


def _centred(codes: Array, mean: Array) -> Array:
    return jnp.where(codes == MISSING, 0, codes - mean[:, None])


def _row(tree: Tree, index: Array) -> Tree:
    options = {"keepdims": False, "allow_negative_indices": False}
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, 0, **options), tree)
