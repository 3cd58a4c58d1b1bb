"""Henderson's mixed-model equations, as sparse entries whose weights follow the variances."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.models.predictor.structures import Rotated
from jbayes.models.predictor.terms import Rows, Term, by_coefficient, offset_of, rows_of, totals
from jbayes.numerics.arrays import namespace
from jbayes.numerics.elimination import add_to_rows
from jbayes.numerics.elimination import rows_of as looked_up
from jbayes.numerics.least_squares import triangle
from jbayes.numerics.records import Array, Record, Tree, Values

if TYPE_CHECKING:
    from scipy import sparse

_FEW_COLUMNS = 8


def standardised(data: Tree) -> Tree:
    """The data with no offset, and with each record scaled so that its variance is sigma².

    "count" is the number of records whose weight is not 0.
    """
    if "count" in data:
        return data
    y, rows, count = data["y"] - offset_of(data), rows_of(data), len(data["y"])
    if "weights" in data:
        root, count = data["weights"] ** 0.5, (data["weights"] > 0).sum(dtype=y.dtype)
        Z = tuple(own * root[:, None] for own in rows.Z)
        y, rows = y * root, Rows(rows.X * root[:, None], rows.levels, Z)
    return data | {"y": y, "rows": rows, "count": count}


class Coordinates(Record):
    """β = centre + basis γ, where the equations are well conditioned in γ."""

    centre: Array
    basis: Array
    # (X basis)'(X basis).
    gram: Array

    @classmethod
    def of(cls, X: np.ndarray, y: np.ndarray) -> Self:
        if not X.shape[1]:
            return cls(np.zeros(0), np.zeros((0, 0)), np.zeros((0, 0)))
        lengths = np.linalg.norm(X, axis=0)
        both = triangle(np.column_stack([X / lengths, y]))
        root, rotated = both[: X.shape[1], :-1], both[: X.shape[1], -1]
        centre = np.linalg.solve(root, rotated) / lengths
        if X.shape[1] > _FEW_COLUMNS and np.linalg.cond(root) < 1e3:
            # Rotating would fill in the zeros of a factor's indicators.
            return cls(centre, np.diag(1 / lengths), root.T @ root)
        return cls(centre, np.linalg.inv(root) / lengths[:, None], np.eye(X.shape[1]))

    def prior_rows(self, prior: tuple[Array, Array]) -> Array:
        """A normal prior on β as extra records [design | response] of unit variance."""
        mean, sd = prior
        return jnp.column_stack([self.basis, mean - self.centre]) / sd[:, None]


class Coupled(Record):
    """With several traits: entries of [W y]′R⁻¹[W y], each a value times one of R⁻¹'s `kind`s.

    `places` are (row, column) in the lower triangle, or slots. Several entries may share one.
    """

    places: Array
    kind: Array
    value: Array


@dataclass(frozen=True)
class Equations:
    """The unknowns are each term's, level by level, and then γ. Both matrices are SciPy's."""

    # W′W. With several traits it only says where `coupled` has entries.
    gram: "sparse.coo_array"
    # K⁻¹ ⊗ a matrix of ones, and which entry of `precisions` multiplies each of its entries.
    prior: "sparse.coo_array"
    which: np.ndarray
    # A matrix with an entry wherever `gram` would have one under other weights.
    outline: "sparse.coo_array | None" = None
    coupled: Coupled | None = None

    @classmethod
    def of(cls, data: Tree, inverses: "Sequence[sparse.sparray]") -> Self:
        from scipy import sparse

        # Data sets that differ in their weights alone then share a plan, and so a program.
        outline = _outline(data) if "weights" in data and "pattern" not in data else None
        data = standardised(data)
        terms, coupled = data["terms"], None
        design = sparse.hstack(design_parts(data, data["rows"]), "csr")
        if "pattern" in data:
            coupled, size = _coupled(data, design), design.shape[1]
            row, column = coupled.places[:, coupled.places[0] < size]
            both = np.r_[row, column], np.r_[column, row]
            gram = sparse.coo_array((np.ones(2 * len(row)), both), (size, size)).tocsr().tocoo()
        else:
            gram = _rotated(design.T @ design, terms)
        entries, start, first = [[np.zeros(0, int)] * 4], 0, 0
        for term, inverse in zip(terms, inverses, strict=True):
            inverse, width = inverse.tocoo(), term.width
            for a, b in np.ndindex(width, width):
                row, column = start + inverse.row * width + a, start + inverse.col * width + b
                entries.append(
                    [row, column, inverse.data, np.full(len(row), first + a * width + b)]
                )
            start, first = start + term.structure.size * width, first + width**2
        row, column, value, which = map(np.concatenate, zip(*entries, strict=True))
        prior = sparse.coo_array((value, (row, column)), gram.shape)
        return cls(gram, prior, which, outline, coupled)

    @property
    def size(self) -> int:
        return self.gram.shape[0]

    def pattern(self) -> "sparse.csr_array":
        found = self.gram.astype(bool) + self.prior.astype(bool)
        return (found if self.outline is None else found + self.outline.astype(bool)).tocsr()

    def matrix(self, of_terms: np.ndarray, of_residuals: np.ndarray) -> "sparse.csr_array":
        """W′R⁻¹W + K⁻¹ ⊗ Σ⁻¹ on the host, from `precisions` and `residual_precisions`."""
        from scipy import sparse

        prior = self.prior.copy()
        prior.data = prior.data * of_terms[self.which]
        if (coupled := self.coupled) is None:
            return (self.gram * of_residuals[0] + prior).tocsr()
        entries = coupled.value * of_residuals[coupled.kind], tuple(coupled.places)
        lower = sparse.csr_array(entries, (self.size + 1,) * 2)[:-1, :-1]
        return (lower + sparse.tril(lower, -1).T + prior).tocsr()

    def entries(
        self, slot_of: Callable[[np.ndarray, np.ndarray], np.ndarray], slots: int
    ) -> "Entries":
        """The entries in the slots of a factorisation, which `slot_of(rows, columns)` gives."""
        gram, prior, which = np.zeros(slots), np.zeros(slots), np.zeros(slots, np.int32)
        row, column = (index.astype(int) for index in self.prior.coords)
        nonzero = self.prior.data != 0
        places = slot_of(row[nonzero], column[nonzero])
        prior[places], which[places] = self.prior.data[nonzero], self.which[nonzero]
        if self.coupled is not None:
            places = slot_of(*self.coupled.places.astype(int)).astype(np.int32)
            # Each slot's first entry needs no scatter.
            first, kind = np.unique(places, return_index=True)[1], np.zeros(slots, np.int32)
            gram[places[first]] = self.coupled.value[first]
            kind[places[first]] = self.coupled.kind[first]
            others = jax.tree.map(
                lambda x: np.delete(x, first), self.coupled.replace(places=places)
            )
            return Entries(gram, prior, which, kind, others)
        row, column = (index.astype(int) for index in self.gram.coords)
        nonzero = self.gram.data != 0
        gram[slot_of(row[nonzero], column[nonzero])] = self.gram.data[nonzero]
        return Entries(gram, prior, which)


class Entries(Record):
    gram: Array
    prior: Array
    which: Array
    # With several traits: which entry of R⁻¹ multiplies `gram`, and the entries that share a slot.
    kind: Array = None
    others: Coupled | None = None

    def at(self, p: Values, terms: Sequence[Term]) -> Array:
        """The entries of W'W / σ² + K⁻¹ ⊗ Σ⁻¹, for one trait and one chain."""
        return self.gram * p["sigma"] ** -2 + self.prior * precisions(p, terms)[self.which]

    def of_chains(self, of_terms: Array, of_residuals: Array) -> Array:
        """As `Equations.matrix`, with chains last."""
        found = self.prior[:, None] * looked_up(of_terms, self.which)
        if (others := self.others) is None:
            return found + self.gram[:, None] * of_residuals
        found += self.gram[:, None] * looked_up(of_residuals, self.kind)
        added = others.value[:, None] * looked_up(of_residuals, others.kind)
        return add_to_rows(found, others.places, added)


def precisions(p: Values, terms: Sequence[Term]) -> Array:
    """The entries of each term's Σ⁻¹, in turn."""
    each = [term.precision(p)[0].ravel() for term in terms] or [np.zeros(1)]
    return namespace(*each).concatenate(each)


def residual_precisions(p: Values, data: Tree) -> tuple[Array, Array]:
    """The distinct entries of R⁻¹, and half its log determinant, for `standardised` data.

    With several traits they are a matrix for each pattern of missing records, flattened.
    """
    if "pattern" not in data:
        sigma, xp = p["sigma"], namespace(p["sigma"])
        return xp.reshape(sigma**-2.0, (1,)), -data["count"] * xp.log(sigma)
    matrices, log_determinants = data["family"].precisions(p)
    return matrices.ravel(), data["pattern_counts"] @ log_determinants / 2


def design_parts(data: Tree, rows: Rows) -> list[Any]:
    """The sparse design of each term's effects, and then that of γ."""
    from scipy import sparse

    basis = data["coordinates"].basis
    fixed = sparse.csr_array(rows.X[:, : len(basis)] @ basis)
    return [*map(incidence, data["terms"], rows.levels, rows.Z), fixed]


def incidence(term: Term, level: np.ndarray, Z: np.ndarray) -> "sparse.csr_array":
    from scipy import sparse

    columns = (by_coefficient(level) * term.width + np.arange(term.width)).ravel()
    shape = len(level), term.structure.size * term.width
    return sparse.csr_array((Z.ravel(), (np.arange(len(level)).repeat(term.width), columns)), shape)


def _coupled(data: Tree, design: "sparse.csr_array") -> Coupled:
    from scipy import sparse

    rest = data["y"] - data["rows"].X @ data["known"].get("beta", data["coordinates"].centre)
    design = sparse.hstack([design, sparse.csr_array(rest[:, None])], "csr")
    design.eliminate_zeros()
    patterns, found = data["family"].patterns, []
    width = patterns.shape[1]
    for index, observed in enumerate(patterns):
        (records,) = np.nonzero(data["pattern"][::width] == index)
        of_traits = {t: design[records * width + t] for t in np.flatnonzero(observed)}
        for a, b in itertools.combinations_with_replacement(of_traits, 2):
            block = of_traits[a].T @ of_traits[b]
            block = sparse.tril(_rotated(block if a == b else block + block.T, data["terms"]))
            kind = np.full(block.nnz, (index * width + a) * width + b, np.int32)
            found.append(Coupled(np.array(block.coords), kind, block.data))
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis=-1), *found)


def _outline(data: Tree) -> "sparse.coo_array":
    """W′W under arbitrary weights. An intercept's `Rotated` block is diagonal under any."""
    from scipy import sparse

    intercepts = [
        term.u for term, Z in zip(data["terms"], rows_of(data).Z, strict=True) if (Z == 1).all()
    ]
    weights = np.random.default_rng(0).uniform(1, 2, len(data["y"]))
    data = standardised(data | {"weights": weights})
    design = sparse.hstack(design_parts(data, data["rows"]), "csr")
    return _rotated(design.T @ design, data["terms"], intercepts)


def _rotated(
    gram: "sparse.sparray", terms: Sequence[Term], as_identity: Sequence[str] = ()
) -> "sparse.coo_array":
    """A symmetric matrix on the effects, transformed to the unknowns R⁻¹u of any `Rotated` term.

    For such a term that is named in `as_identity`, its own block is replaced by I.
    """
    from scipy import sparse

    start, parts, plain = 0, list[tuple[np.ndarray, Any, bool]](), np.ones(gram.shape[0], bool)
    for term in terms:
        own = np.arange(start, start := start + term.structure.size * term.width)
        if isinstance(term.structure, Rotated):
            root, replaced = term.structure.root, term.u in as_identity
            parts += [(own[c :: term.width], root, replaced) for c in range(term.width)]
            plain[own] = False
    if not parts:
        return gram.tocoo()
    gram, parts, found = gram.tocsr(), [*parts, (np.flatnonzero(plain), None, False)], []
    pairs = itertools.combinations_with_replacement(parts, 2)
    for (rows, left, replaced), (columns, right, _) in pairs:
        if not (block := gram[rows][:, columns]).nnz:
            continue
        if replaced and rows is columns:
            block = sparse.eye_array(len(rows))
        elif (
            left is not None and left is right and (diagonal := _diagonal(block, left)) is not None
        ):
            block = sparse.diags_array(diagonal)
        else:
            block = block if right is None else block @ right
            block = block if left is None else left.T @ block
        block = sparse.coo_array(block)
        found.append((block.data, rows[block.row], columns[block.col]))
        found += [(block.data, columns[block.col], rows[block.row])] * (rows is not columns)
    value, row, column = map(np.concatenate, zip(*found, strict=True))
    return sparse.coo_array((value, (row, column)), gram.shape)


def _diagonal(block: "sparse.sparray", root: np.ndarray) -> np.ndarray | None:
    """The diagonal of root′ block root, if it has no other entry."""
    diagonal = np.einsum("ij,ij->j", root, block @ root)
    probe = np.random.default_rng(0).standard_normal(len(root))
    error = (block @ (root @ probe)) @ root - diagonal * probe
    return diagonal if np.abs(error).max() <= 1e-10 * np.abs(diagonal).max() else None


def random_totals(values: Array, terms: Sequence[Term], rows: Rows) -> Array:
    """W'values for the random effects' unknowns."""
    parts = zip(terms, rows.levels, rows.Z, strict=True)
    summed = [t.structure.project(totals(values, i, Z, t.structure.size)) for t, i, Z in parts]
    return jnp.concatenate([values[:0], *(part.ravel() for part in summed)])


def effects_of(unknowns: Array, terms: Sequence[Term]) -> dict[str, Array]:
    """Each term's effects, from the first entries of `unknowns`."""
    found, start = {}, 0
    for term in terms:
        own = unknowns[start : (start := start + term.structure.size * term.width)]
        found[term.u] = term.as_parameter(term.structure.effects(own.reshape(-1, term.width)))
    return found
