"""The posterior with known variances: normal, with the BLUP as mean and the PEV as variance."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from jbayes.errors import InputError
from jbayes.inputs.annotations import Table
from jbayes.models.core import density
from jbayes.models.core.records import traits_of, with_records
from jbayes.models.equations.henderson import (
    Equations,
    design_parts,
    precisions,
    residual_precisions,
    standardised,
)
from jbayes.models.equations.substitution import Substitution
from jbayes.models.exact import Exact
from jbayes.models.predictor.structures import Rotated
from jbayes.models.predictor.terms import (
    Rows,
    by_coefficient,
    fixed_term,
    offset_of,
    random_terms,
    rows_of,
)
from jbayes.numerics.records import Array, Tree

if TYPE_CHECKING:
    from scipy import sparse

    from jbayes.models.core.model import CoreModel

_SOLVES_AT_ONCE = 128
# Up to this many quantities get exact variances, by one solve each, however large the equations are.
FEW_ROWS = 32


class NormalEffects(NamedTuple):
    mean: Array
    sd: Array

    def quantile(self, probability: float) -> Array:
        return self.mean + self.sd * ndtri(probability)


class Blup(Exact):
    """The exact normal posterior of a mixed model with known variances.

    Every quantity is a linear map of the unknowns of Henderson's equations, held as a sparse matrix.
    """

    model: Any

    def __init__(self, model: "CoreModel", equations: Equations) -> None:
        from scipy import sparse
        from scipy.sparse.linalg import splu

        data = self._lay_out(model)
        of_residuals, self._log_scale = residual_precisions(self._known, data)
        matrix = equations.matrix(precisions(self._known, self._terms), of_residuals)
        rest = data["y"] - data["rows"].X @ self._centre
        weighted = (residual_blocks(data) @ rest.reshape(-1, traits_of(data), 1)).ravel()
        information = self._transposed(self._design(data["rows"]), weighted[None])[:, 0]
        self._squares = rest @ weighted
        if data["beta_prior"] is not None:
            mean, sd = data["beta_prior"]
            extra, gap = self._select(-1, self._basis / sd[:, None]), (mean - self._centre) / sd
            matrix, information = matrix + extra.T @ extra, information + gap @ extra
            self._squares += gap @ gap
        # Without pivoting, SuperLU's factors are L and D L'.
        options = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
        self._factor = splu(sparse.csc_array(matrix), "MMD_AT_PLUS_A", **options)
        self._solution = self._factor.solve(information)
        self._squares -= self._solution @ information

    def _lay_out(self, model: "CoreModel") -> Tree:
        """Sets the order of the unknowns, and returns the standardised data."""
        Exact.__init__(self, model)
        data = standardised(model.data)
        self._terms, self._known, self._basis = (
            data["terms"],
            data["known"],
            data["coordinates"].basis,
        )
        self._centre = self._known.get("beta", data["coordinates"].centre)
        widths = [*(term.structure.size * term.width for term in self._terms), len(self._basis)]
        self._size = sum(widths)
        self._parts = np.split(np.arange(self._size), np.cumsum(widths)[:-1])
        return data

    def approximates(self, rows: int) -> bool:
        """Whether the sds are approximate when `rows` quantities are asked for at once."""
        return False

    def marginals(self) -> dict[str, NormalEffects]:
        return self._marginals

    def combination(self, weights: "Mapping[str, sparse.sparray]") -> NormalEffects:
        """The posterior of a linear combination. `weights` has a sparse (row, entry) matrix by
        parameter.
        """
        return self._law(*self._combined(weights), 0.0)

    def joint(self, weights: "Mapping[str, sparse.sparray]") -> tuple[np.ndarray, np.ndarray]:
        """The mean and the covariance matrix of a `combination`."""
        matrix, offset = self._combined(weights)
        if self._is_sparse(matrix):
            return self._mean(matrix, offset), self._substitution.covariance(matrix.tocsr())
        solved = (self._rotated(found) for _, found in self._solved(matrix))
        return self._mean(matrix, offset), np.hstack([matrix @ found for found in solved])

    def predictive(self, new: Table | None) -> NormalEffects:
        return self.response(self.model.data if new is None else self.model.data_for(new))

    def response(self, data: Tree) -> NormalEffects:
        """The predictive distribution of each row of `data`."""
        return self._law(*self._response(data))

    @property
    def log_evidence(self) -> float:
        data = self.model.data
        if self.model.normalized is not True:
            raise InputError("A flat beta_prior gives no evidence. Pass beta_prior=(mean, sd).")
        total = np.log(self._factor.U.diagonal()).sum() + self._squares
        weights = data.get("weights", np.ones(len(data["y"])))
        total += np.log(2 * math.pi / weights[weights > 0]).sum() - 2 * self._log_scale
        for term in self._terms:
            total -= term.structure.size * term.precision(self._known)[1]
            if not isinstance(term.structure, Rotated):
                total += term.width * float(term.structure.log_determinant())
        if len(self._basis):
            total -= 2 * np.linalg.slogdet(self._basis / data["beta_prior"][1][:, None])[1]
        return float(-total / 2)

    def draw(self, generator: np.random.Generator, count: int) -> dict[str, np.ndarray]:
        factor = self._factor
        noise = generator.standard_normal((len(self._solution), count))
        noise = (factor.L @ (np.sqrt(factor.U.diagonal())[:, None] * noise))[factor.perm_r]
        unknowns = self._rotated(self._solution[:, None] + factor.solve(noise))
        return {
            name: (
                offset
                + (matrix @ unknowns).T
                + np.sqrt(own) * generator.standard_normal((count, matrix.shape[0]))
            ).reshape(count, *self.model.params[name].shape)
            for name, (matrix, offset, own) in self._maps.items()
        }

    @functools.cached_property
    def _marginals(self) -> dict[str, NormalEffects]:
        return {
            name: NormalEffects(
                *(x.reshape(self.model.params[name].shape) for x in self._law(*parts))
            )
            for name, parts in self._maps.items()
        }

    @functools.cached_property
    def _maps(self) -> dict[str, tuple[Any, Any, Any]]:
        """For each quantity: a matrix on the effects and γ, an offset, and its own variance."""
        from scipy import sparse

        maps: dict[str, tuple[Any, Any, Any]] = {}
        if len(self._basis):
            maps["beta"] = self._select(-1, self._basis), self._centre, 0.0
        data = self.model.data
        if fixed_term(data) is not None:
            maps["beta"] = self._with_large_factor(data)
        for index, term in enumerate(random_terms(data)):
            maps[term.u] = self._select(index, sparse.eye_array(len(self._parts[index]))), 0.0, 0.0
        if density.count_unseen(data):
            maps[density.UNSEEN] = self._response(with_records(data, data["unseen"]))
        return maps

    def _with_large_factor(self, data: Tree) -> tuple[Any, Any, Any]:
        from scipy import sparse

        term = data["terms"][-1]
        size = term.structure.size
        both = sparse.vstack(
            [self._select(-2, sparse.eye_array(size)), self._select(-1, self._basis)]
        )
        return term.joining() @ both, np.asarray(term.joined(self._centre, np.zeros(size))), 0.0

    def _response(self, data: Tree) -> tuple[Any, Any, Any]:
        rows, weights, levels, Z = rows_of(data), data.get("weights", 1.0), [], []
        own = np.resize(self._known["sigma"] ** 2, len(rows.X)) / np.where(weights > 0, weights, 1)
        for term, level, covariates in zip(self._terms, rows.levels, rows.Z, strict=True):
            new = by_coefficient(level >= term.structure.size)
            own += term.prior_variance(self._known, covariates * new) if new.any() else 0
            levels.append(level * (level < term.structure.size))
            Z.append(covariates * ~new)
        design = self._design(Rows(rows.X, tuple(levels), tuple(Z)))
        return design, rows.X @ self._centre + offset_of(data), own

    def _design(self, rows: Rows) -> "sparse.csr_array":
        from scipy import sparse

        return sparse.hstack(design_parts(self.model.data, rows), "csr")

    def _select(self, part: int, matrix: "np.ndarray | sparse.sparray") -> "sparse.csr_array":
        from scipy import sparse

        identity = sparse.eye_array(self._size, format="csr")
        return sparse.csr_array(matrix) @ identity[self._parts[part]]

    def _combined(self, weights: "Mapping[str, sparse.sparray]") -> tuple[Any, Any]:
        matrix, offset = 0, 0.0
        for name, own in weights.items():
            matrix += own @ self._maps[name][0]
            offset += own @ np.broadcast_to(self._maps[name][1], own.shape[1])
        return matrix, offset

    def _law(self, matrix: "sparse.sparray", offset: Array, own: Array) -> NormalEffects:
        if self._is_sparse(matrix):
            variances = self._substitution.variances(matrix.tocsr())
        else:
            variances = np.concatenate([(x * found).sum(0) for x, found in self._solved(matrix)])
        return NormalEffects(self._mean(matrix, offset), np.sqrt(own + variances))

    def _is_sparse(self, matrix: "sparse.sparray") -> bool:
        """Whether it has too many rows for a solution each, and no dense relationships to pass."""
        dense = any(isinstance(term.structure, Rotated) for term in self._terms)
        return matrix.shape[0] > _SOLVES_AT_ONCE and not dense

    @functools.cached_property
    def _substitution(self) -> Substitution:
        return Substitution(self._factor)

    def _mean(self, matrix: "sparse.sparray", offset: Array) -> np.ndarray:
        return offset + matrix @ self._rotated(self._solution.copy())

    def _solved(self, matrix: "sparse.sparray") -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some rows at a time, as columns on the unknowns, and the equations' solutions for them."""
        for start in range(0, matrix.shape[0], _SOLVES_AT_ONCE):
            columns = self._rotated(matrix[start : start + _SOLVES_AT_ONCE].toarray().T, back=True)
            yield columns, self._factor.solve(columns)

    def _transposed(self, matrix: "sparse.sparray", weights: np.ndarray) -> np.ndarray:
        return self._rotated(matrix.T @ weights.T, back=True)

    def _rotated(self, x: np.ndarray, back: bool = False) -> np.ndarray:
        """In place: from unknowns to effects, or the transpose of that."""
        for term, part in zip(self._terms, self._parts, strict=False):
            if isinstance(term.structure, Rotated):
                turn = term.structure.project if back else term.structure.effects
                x[part] = turn(x[part].reshape(term.structure.size, -1)).reshape(x[part].shape)
        return x


def residual_blocks(data: Tree) -> np.ndarray:
    """R⁻¹ for `standardised` data, as (record, trait, trait)."""
    traits = traits_of(data)
    each = np.reshape(residual_precisions(data["known"], data)[0], (-1, traits, traits))
    return each[data["pattern"][::traits] if traits > 1 else np.zeros(len(data["y"]), int)]
