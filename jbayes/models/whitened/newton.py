"""Henderson's equations as a matrix-vector product, and the pilot fit's Newton steps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jbayes.models.equations.henderson import incidence
from jbayes.models.predictor.structures import Rotated
from jbayes.models.predictor.term_priors import Built
from jbayes.models.predictor.terms import Rows, Term
from jbayes.models.whitened.nesting import weighted
from jbayes.numerics.records import Array

_MOST_GRADIENT_STEPS = 100


class Problem(NamedTuple):
    terms: Sequence[Term]
    built: Sequence[Built]
    # Its X has the orthonormal columns whose coefficients are unknown.
    rows: Rows
    offset: Array
    # The normal approximation of those coefficients' prior: its precision, and that times its mean.
    precision: np.ndarray
    pull: np.ndarray
    # For each trait, a natural size for an effect.
    units: np.ndarray


class Newton:
    """Newton steps for all effects, by conjugate gradients. The fixed ones come last."""

    def __init__(self, problem: Problem) -> None:
        from scipy import sparse

        terms, rows, self.problem = problem.terms, problem.rows, problem
        self.widths = [term.width for term in terms]
        self.ends = np.cumsum([0, *(term.structure.size * term.width for term in terms)])
        nothing = sparse.csr_array((len(rows.X), 0))
        self.design = sparse.hstack([nothing, *map(incidence, terms, rows.levels, rows.Z)], "csr")
        self.design.eliminate_zeros()
        self.transposed, self.squares = self.design.T.tocsr(), self.design.power(2).T.tocsr()
        self.inverses = [sparse.csr_array(each.inverse) for each in problem.built]
        self.roots = [
            (slice(self.ends[index] + k, self.ends[index + 1], term.width), term.structure.root)
            for index, term in enumerate(terms)
            if isinstance(term.structure, Rotated)
            for k in range(term.width)
        ]

    def split(self, x: np.ndarray) -> list[np.ndarray]:
        parts = zip(self.ends, self.ends[1:], self.widths, strict=False)
        return [x[start:stop].reshape(-1, width) for start, stop, width in parts]

    def effects(self, x: np.ndarray) -> np.ndarray:
        found = x[: self.ends[-1]].copy()
        for part, root in self.roots:
            found[part] = root @ x[part]
        return found

    def predictor(self, x: np.ndarray) -> np.ndarray:
        return self.design @ self.effects(x) + self.problem.rows.X @ x[self.ends[-1] :]

    def totals(self, values: np.ndarray) -> np.ndarray:
        found = self.transposed @ values
        for part, root in self.roots:
            found[part] = found[part] @ root
        return np.concatenate([found, values @ self.problem.rows.X])

    def prior(self, x: np.ndarray, precisions: Sequence[Array]) -> np.ndarray:
        """The prior's precision times x, given each term's Σ⁻¹."""
        parts = zip(self.inverses, self.split(x), precisions, strict=True)
        effects = ((inverse @ own).dot(precision).ravel() for inverse, own, precision in parts)
        return np.concatenate([*effects, self.problem.precision @ x[self.ends[-1] :]])

    def times(self, x: np.ndarray, weights: Array, precisions: Sequence[Array]) -> np.ndarray:
        return self.totals(weighted(weights, self.predictor(x))) + self.prior(x, precisions)

    def solve(
        self, weights: Array, precisions: Sequence[Array], whitener: Array, right: Array
    ) -> np.ndarray:
        """`whitener` takes standard normals to the fixed effects."""
        from scipy.sparse.linalg import LinearOperator, cg

        diagonal, size = self.squares @ weights.diagonal(0, 1, 2).ravel(), self.ends[-1]
        for part, root in self.roots:
            diagonal[part] = np.einsum("i,ij,ij->j", diagonal[part], root, root)
        pairs = zip(self.inverses, precisions, strict=True)
        prior = np.concatenate([[], *(np.kron(a.diagonal(), b.diagonal()) for a, b in pairs)])
        scale = (diagonal + prior) ** -0.5

        def coloured(z: np.ndarray, fixed: np.ndarray = whitener) -> np.ndarray:
            return np.concatenate([scale * z[:size], fixed @ z[size:]])

        def times(z: np.ndarray) -> np.ndarray:
            return coloured(self.times(coloured(z), weights, precisions), whitener.T)

        operator = LinearOperator((len(right),) * 2, times, dtype=float)
        limits = {"rtol": 1e-3, "atol": 0.05, "maxiter": _MOST_GRADIENT_STEPS}
        return coloured(cg(operator, coloured(right, whitener.T), **limits)[0])
