"""Each term's eigenbasis in the records, and the directions that two terms share.

A term's values in the records are R x. Its coordinates x are independent with the term's sd, and
R'WR is diagonal. All is found once, on the host; arrays that samplers pass have chains last.
"""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import jax.numpy as jnp
import numpy as np

from jbayes import random
from jbayes.errors import InputError
from jbayes.models.predictor.structures import Rotated, Unrelated
from jbayes.models.predictor.terms import Term, fixed_term, rows_of
from jbayes.numerics import eigen
from jbayes.numerics.products import product, transposed_product
from jbayes.numerics.records import Array, Record, Tree, static

if TYPE_CHECKING:
    from jbayes.models.predictor.grouping import Grouping

# Eigenvalues below this share of the largest are 0. That drops only directions in which the matrix
# itself is nearly singular, provided that no level has over `_UNEVEN` times the weight of another.
_NEGLIGIBLE, _UNEVEN = 1e-9, 1e3
# The largest matrix that is decomposed for the sampler's sake alone, and the most entries of one.
LARGEST, MOST_ENTRIES = 4000, 4e7
# Two directions are one if their squared cosine is this near to 1.
_SAME = 1e-8
_SMALL_CORE = 150


class Eigenbasis(Record):
    # The parameters that hold the effects and their sd.
    name: str = static()
    sd: str = static()
    structure: Unrelated | None
    # Each record's level, and R as (level, coordinate); None for the identity.
    level: Array
    root: Array
    # The roots of the eigenvalues. Where one is 0, the records say nothing, and x is held at 0.
    sizes: Array
    # The fixed effects' columns in the orthonormal basis, and the part of them that is outside it.
    fixed: Array = None
    outside: Array = None

    @classmethod
    def of(cls, term: Term, relatives: Any, level: np.ndarray, weights: np.ndarray) -> Self:
        structure = term.structure
        totals = np.bincount(level, weights, structure.size)
        if type(structure) is Unrelated:
            return cls(term.u, term.sd, structure, level, None, np.sqrt(totals))
        if isinstance(structure, Rotated):
            sizes = sizes_of(totals @ structure.root**2)
            return cls(term.u, term.sd, None, level, structure.root, sizes)
        recorded = np.unique(level)
        columns = relatives.between(np.arange(structure.size), recorded) * np.sqrt(totals[recorded])
        values, vectors = np.linalg.eigh(np.sqrt(totals[recorded, None]) * columns[recorded])
        sizes = sizes_of(values)
        return cls(term.u, term.sd, structure, level, columns @ over(vectors, sizes), sizes)

    @property
    def rank(self) -> Array:
        return (self.sizes > 0).sum()

    def in_records(self, x: Array) -> Array:
        return (x if self.root is None else product(self.root, x))[self.level]

    def rotated(self, values: Array, weights: Array) -> Array:
        """Values of the records, in the orthonormal basis."""
        size = len(self.sizes if self.root is None else self.root)
        totals = (
            jnp.zeros((size, values.shape[1]), values.dtype)
            .at[self.level]
            .add(values * weights[:, None])
        )
        found = totals if self.root is None else transposed_product(self.root, totals)
        return over(found, self.sizes[:, None])

    def coordinates(self, effects: Array, data: Tree) -> Array:
        return over(self.rotated(effects[self.level], weights_of(data)), self.sizes[:, None])

    def effects(self, key: Array, x: Array, sd: Array, data: Tree) -> Array:
        """The effects for coordinates `x`. Directions that no record informs are drawn from the prior."""
        if self.root is None or self.structure is None:
            x = jnp.where(self.sizes[:, None] > 0, x, sd * random.normal(key, x.shape))
            return x if self.root is None else product(self.root, x)
        free = sd * self.structure.color(random.normal(key, (len(self.root), x.shape[1])))
        return free + product(self.root, x - self.coordinates(free, data))

    def on_host(self, weights: np.ndarray) -> tuple[Any, np.ndarray | None]:
        """The orthonormal basis as two factors: a sparse one, and a dense one if there is any."""
        from scipy import sparse

        size, records = len(self.sizes if self.root is None else self.root), len(weights)
        Z = sparse.csr_array((np.sqrt(weights), (np.arange(records), self.level)), (records, size))
        if self.root is None:
            return Z @ sparse.diags_array(over(np.ones(size), self.sizes)), None
        return Z, over(self.root, self.sizes)


class Overlap(Record):
    """Orthonormal coordinates of two terms that move the records alike, so that only a sum counts.

    In each direction, the records see √share × the first + √(1 − share) × the second. Spare columns
    are 0, so that data sets of one shape share a program.
    """

    terms: tuple[int, int] = static()
    first: Array
    second: Array
    share: Array

    @classmethod
    def of(cls, terms: tuple[int, int], bases: Sequence[Eigenbasis], weights: np.ndarray) -> Self:
        """The first has the fewer coordinates."""
        one, other = (bases[index] for index in terms)
        (left, left_root), (right, right_root) = one.on_host(weights), other.on_host(weights)
        cosines = right.T @ left
        cosines = cosines.toarray() if left_root is None else cosines @ left_root
        cosines = cosines if right_root is None else right_root.T @ cosines
        squares, vectors = eigen.by_blocks(cosines.T @ cosines)
        shared = vectors[:, squares > 1 - _SAME]
        # A generalised SVD of the coordinates that give each shared direction.
        units = [each.sizes.max() for each in (one, other)]
        both = [
            over(shared.T, one.sizes / units[0]),
            over((cosines @ shared).T, other.sizes / units[1]),
        ]
        first, second = np.split(np.linalg.qr(np.hstack(both).T)[0], [len(one.sizes)])
        turn = np.linalg.eigh(first.T @ first)[1]
        first, second = first @ turn, second @ turn
        c, s = (np.linalg.norm(each, axis=0) for each in (first, second))
        share = 1 / (1 + (units[1] * c / (units[0] * s)) ** 2)
        spare = 0, len(one.sizes) - len(share)
        first, second = (np.pad(each, ((0, 0), spare)) for each in (first / c, second / s))
        return cls(terms, first, second, np.pad(share, spare))


class Spectra(Record):
    bases: tuple[Eigenbasis, ...]
    overlaps: tuple[Overlap, ...]

    @classmethod
    def of(cls, data: Tree, groupings: "Sequence[Grouping]", *others: Eigenbasis) -> Self:
        """For the terms of a model that is `decomposable`, and any further bases."""
        rows, weights = rows_of(data), weights_of(data)
        terms = zip(data["terms"], groupings, rows.levels, strict=True)
        bases = [*(Eigenbasis.of(t, g.relatives, i, weights) for t, g, i in terms), *others]
        if not all(b.root is None or is_even(np.bincount(b.level, weights), 100) for b in bases):
            raise InputError("These weights are too uneven for this sampler; build the model anew.")
        basis = data["coordinates"].basis
        X = np.sqrt(weights)[:, None] * rows.X[:, : len(basis)] @ basis
        for index, each in enumerate(bases):
            Z, root = each.on_host(weights)
            fixed = Z.T @ X if root is None else root.T @ (Z.T @ X)
            outside = X - Z @ (fixed if root is None else root @ fixed)
            bases[index] = each.replace(fixed=fixed, outside=outside)
        by_size = sorted(range(len(bases)), key=lambda index: len(bases[index].sizes))
        overlaps = (
            Overlap.of((i, j), bases, weights)
            for i, j in itertools.combinations(by_size, 2)
            if _may_overlap(bases[i], bases[j])
        )
        return cls(tuple(bases), tuple(overlaps))


def suits(data: Tree) -> bool:
    """Whether Henderson's equations would have a large dense core, for a matrix and another term."""
    sizes = sorted(term.structure.size for term in data["terms"])
    dense = any(isinstance(term.structure, Rotated) for term in data["terms"])
    return dense and len(sizes) > 1 and sizes[-2] > _SMALL_CORE and decomposable(data)


def decomposable(data: Tree, most_entries: float = MOST_ENTRIES) -> bool:
    """Whether each term of a normal model has one variance, and an eigenbasis that is affordable."""
    if "pattern" in data or fixed_term(data) is not None:
        return False
    rows, weights = rows_of(data), weights_of(data)
    for term, level, Z in zip(data["terms"], rows.levels, rows.Z, strict=True):
        if term.width > 1 or term.wishart is not None or (Z != 1).any():
            return False
        if type(term.structure) is Unrelated:
            continue
        count = len(np.unique(level))
        large = count > LARGEST or count * term.structure.size > most_entries
        if not is_even(np.bincount(level, weights)) or (
            large and type(term.structure) is not Rotated
        ):
            return False
    return True


def is_even(weights: np.ndarray, leeway: float = 1) -> bool:
    return weights.max() <= leeway * _UNEVEN * weights[weights > 0].min()


def sizes_of(eigenvalues: np.ndarray) -> np.ndarray:
    return np.sqrt(eigenvalues * (eigenvalues > _NEGLIGIBLE * eigenvalues.max()))


def weights_of(data: Tree) -> Array:
    return data["weights"] if "weights" in data else np.ones(len(data["y"]), data["y"].dtype)


def over(top: Array, bottom: Array) -> Array:
    """`top` / `bottom`, and 0 where `bottom` is 0."""
    return top * ((bottom > 0) / (bottom + (bottom == 0)))


def _may_overlap(smaller: Eigenbasis, larger: Eigenbasis) -> bool:
    """Two dense terms cost no more together than apart. Unrelated levels may be very many."""
    dense = smaller.root is not None and larger.root is not None
    return dense or len(smaller.sizes) ** 2 * len(larger.sizes) <= LARGEST**3
