"""The covariance K between the levels of a random effect. Effects are (level, coefficient)."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.inputs.pedigrees import Pedigree
from jbayes.inputs.single_step import Genotyped, inverse_of_root
from jbayes.numerics import eigen
from jbayes.numerics.records import Array, Record, static

# The smallest eigenvalue that is used, as a share of the largest.
_FLOOR = 1e-10


class Unrelated(Record):
    """K = I. The equations have one unknown for each level."""

    size: int = static()

    def whiten(self, u: Array) -> Array:
        """L⁻¹u, where K = LL'."""
        return u

    def color(self, z: Array) -> Array:
        return z

    def log_determinant(self) -> Array:
        return 0.0

    def effects(self, unknowns: Array) -> Array:
        """The effects that the equations' unknowns stand for."""
        return unknowns

    def unknowns(self, u: Array) -> Array:
        return u

    def project(self, totals: Array) -> Array:
        """The transpose of `effects`."""
        return totals


class Descent(Unrelated):
    """K = A: each effect is a share of its parents', plus a Mendelian deviation."""

    # (level, 2). An unknown parent has the share 0.
    parents: Array
    shares: Array
    deviation: Array
    generations: Array

    @classmethod
    def of(cls, pedigree: Pedigree) -> Self:
        shares = pedigree.shares * (pedigree.parents >= 0)
        deviation = np.sqrt(pedigree.mendelian_variances())[:, None]
        parents = pedigree.parents.clip(0).astype(np.int32)
        return cls(len(pedigree), parents, shares, deviation, pedigree.generation[-1])

    def whiten(self, u: Array) -> Array:
        return (u - self._inherited(u)) / self.deviation

    def color(self, z: Array) -> Array:
        own = z * self.deviation
        return jax.lax.fori_loop(0, self.generations, lambda _, u: own + self._inherited(u), own)

    def log_determinant(self) -> Array:
        return 2 * jnp.log(self.deviation).sum()

    def _inherited(self, u: Array) -> Array:
        return sum(self.shares[:, side, None] * u[self.parents[:, side]] for side in (0, 1))


class SingleStep(Unrelated):
    """K = H: as the `pedigree` says, but for the `genotyped`, whose covariance is G.

    With A = LL′ and B the genotyped rows of L, its root is L (I + B′ `to_genomic` B). The density
    of the effects is the pedigree's, times exp(−u′ `excess` u / 2) over the genotyped.
    """

    pedigree: Descent
    genotyped: Array
    excess: Array
    to_genomic: Array
    # I + B′ `from_genomic` B is the inverse of that second factor.
    from_genomic: Array
    # Of G, less that of A₂₂.
    log_det: Array
    # A loop of a fixed length has a gradient and a transpose.
    depth: int = static()

    @classmethod
    def of(cls, pedigree: Pedigree, known: Genotyped) -> Self:
        whitener = inverse_of_root(known.pedigree_root)
        turn = whitener @ known.root
        return cls(
            len(pedigree),
            Descent.of(pedigree),
            known.places(pedigree).astype(np.int32),
            known.excess,
            whitener.T @ (turn @ whitener - whitener),
            whitener.T @ (inverse_of_root(known.root) - whitener),
            2 * np.log(turn.diagonal()).sum(),
            int(pedigree.generation[-1]),
        )

    def whiten(self, u: Array) -> Array:
        return self.pedigree.whiten(u) + self._passed_up(self.from_genomic @ u[self.genotyped])

    def color(self, z: Array) -> Array:
        genotyped = self.pedigree.color(z)[self.genotyped]
        return self.pedigree.color(z + self._passed_up(self.to_genomic @ genotyped))

    def log_determinant(self) -> Array:
        return self.pedigree.log_determinant() + self.log_det

    def _passed_up(self, x: Array) -> Array:
        """B′x."""
        pedigree = self.pedigree
        own = jnp.zeros((self.size, x.shape[1]), x.dtype).at[self.genotyped].set(x)

        def to_parents(_: Array, total: Array) -> Array:
            return own.at[pedigree.parents].add(pedigree.shares[..., None] * total[:, None])

        return pedigree.deviation * jax.lax.fori_loop(0, self.depth, to_parents, own)


class Rotated(Unrelated):
    """A dense K = RR', where R'Z'ZR is diagonal too. The equations are sparse in R⁻¹u."""

    root: Array
    inverse: Array
    log_det: Array

    @classmethod
    def of(cls, name: str, matrix: np.ndarray, records: np.ndarray) -> Self:
        """`records` is each level's total weight among the observed responses."""
        values, vectors = eigen.by_blocks(matrix)
        eigen.semidefinite(name, values)
        sds = np.sqrt(np.maximum(values, _FLOOR * values.max()))
        root, inverse = vectors * sds, (vectors / sds).T
        if np.ptp(records):
            turn = eigen.by_blocks((root.T * records) @ root)[1]
            root, inverse = root @ turn, turn.T @ inverse
        return cls(len(matrix), root, inverse, 2 * np.log(sds).sum())

    def whiten(self, u: Array) -> Array:
        return self.inverse @ u

    def color(self, z: Array) -> Array:
        return self.root @ z

    def log_determinant(self) -> Array:
        return self.log_det

    def project(self, totals: Array) -> Array:
        return self.root.T @ totals

    def effects(self, unknowns: Array) -> Array:
        return self.color(unknowns)

    def unknowns(self, u: Array) -> Array:
        return self.whiten(u)
