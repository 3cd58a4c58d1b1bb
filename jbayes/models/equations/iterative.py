"""BLUPs from equations that are too large to factorise, by preconditioned conjugate gradients.

Means are exact. So are the variances of a few quantities at a time, which take a solution each.
Those of many are exact in what the fixed effects add, and by approximate peeling in the rest.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes.errors import InputError
from jbayes.models.equations.blup import FEW_ROWS, Blup, NormalEffects, residual_blocks
from jbayes.models.equations.henderson import standardised
from jbayes.models.predictor.structures import Rotated, SingleStep
from jbayes.models.predictor.term_priors import Built
from jbayes.models.predictor.terms import Rows, fixed_term
from jbayes.models.whitened import nesting, peeling
from jbayes.models.whitened.nesting import weighted
from jbayes.models.whitened.newton import Newton, Problem
from jbayes.numerics.records import Array, Tree
from jbayes.numerics.threads import in_parallel, single_threaded_blas

if TYPE_CHECKING:
    from scipy import sparse

    from jbayes.models.core.model import CoreModel

# The relative tolerance of conjugate gradients: for means, and for variances.
_OF_MEANS, _OF_VARIANCES = 1e-8, 1e-4
_MOST_STEPS = 5000
_TOO_LARGE = "These equations are too large to {}. Use jb.sample(model){}."


class IterativeBlup(Blup):
    def __init__(self, model: "CoreModel", built: Sequence[Built]) -> None:
        data = self._lay_out(model)
        if any(isinstance(term.structure, Rotated) for term in self._terms):
            raise InputError(_TOO_LARGE.format("invert", ""))
        self._system = system = _System(data, built)
        right = system.equations.totals(
            weighted(system.weights, data["y"] - data["rows"].X @ self._centre)
        )
        if data["beta_prior"] is not None:
            mean, sd = data["beta_prior"]
            right[self._parts[-1]] += (mean - self._centre) / sd**2 @ self._basis
        self._solution = system.solve(right, _OF_MEANS)

    def approximates(self, rows: int) -> bool:
        return rows > FEW_ROWS

    def joint(self, weights: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        matrix, offset = self._combined(weights)
        if self.approximates(matrix.shape[0]):
            remedy = f", or name at most {FEW_ROWS} candidates"
            raise InputError(_TOO_LARGE.format("draw from", remedy))
        covariance = np.array(self._each_solution(matrix, lambda x: matrix @ x))
        return self._mean(matrix, offset), (covariance + covariance.T) / 2

    def draw(self, generator: np.random.Generator, count: int) -> dict[str, np.ndarray]:
        raise InputError(_TOO_LARGE.format("draw from", ""))

    @property
    def log_evidence(self) -> float:
        raise InputError("The evidence needs a factor of the equations, and these are too large.")

    def __repr__(self) -> str:
        return (
            f"{super().__repr__()}\nThe equations were solved by iteration. Means are exact; the sds, "
            f"PEVs and reliabilities of more than {FEW_ROWS} effects at once are approximate."
        )

    def _law(self, matrix: "sparse.sparray", offset: Array, own: Array) -> NormalEffects:
        if self.approximates(matrix.shape[0]):
            of_fixed, given_fixed = self._approximation
            variances = ((matrix @ of_fixed) ** 2).sum(1) + ((matrix @ given_fixed) * matrix).sum(1)
        elif not matrix[:, : self._size - len(self._basis)].nnz and len(self._basis) <= FEW_ROWS:
            variances = ((matrix @ self._approximation[0]) ** 2).sum(1)
        else:
            variances = np.diagonal(self._each_solution(matrix, lambda x: matrix @ x))
        return NormalEffects(self._mean(matrix, offset), np.sqrt(own + variances))

    def _each_solution(
        self, matrix: "sparse.sparray", summary: Callable[[np.ndarray], Any]
    ) -> list[Any]:
        """`summary` of the posterior covariance times each row of `matrix`."""

        def solved(row: int) -> Any:
            return summary(self._system.solve(matrix[[row]].toarray()[0], _OF_VARIANCES))

        return in_parallel(solved, range(matrix.shape[0]))

    @functools.cached_property
    def _approximation(self) -> tuple[np.ndarray, Any]:
        """A root of the covariance that the fixed effects account for, and the sparse rest.

        That is NaN where peeling would be far off.
        """
        from scipy import sparse

        count, system = len(self._basis), self._system
        few, cells = count <= FEW_ROWS, fixed_term(self.model.data) is not None
        # With many, what matters is each trait's mean, which the animals' mean can stand in for.
        traits, rows = system.weights.shape[1], len(system.equations.problem.rows.X)
        means = np.array(
            [system.equations.totals(1.0 * (np.arange(rows) % traits == t)) for t in range(traits)]
        )
        means[:, : self._size - count - cells * self._terms[-1].structure.size] = 0
        means[:, self._parts[-1]] *= not few
        held = sparse.vstack(
            [self._select(-1, np.eye(count)[: count * few]), sparse.csr_array(means[means.any(1)])],
            "csr",
        )
        solved = np.array(self._each_solution(held, np.asarray)).reshape(-1, self._size)
        root = np.linalg.solve(np.linalg.cholesky(held @ solved.T), solved).T
        blocks = [
            sparse.bsr_array((x, np.arange(len(x)), np.arange(len(x) + 1))).tocsr()
            for x in system.peeled()
        ]
        rest = sparse.diags_array(np.full(count, 0.0 if few else np.nan), shape=(count, count))
        return np.ascontiguousarray(root), sparse.block_diag([*blocks, rest], "csr")


class _System:
    """Henderson's equations, never formed."""

    def __init__(self, data: Tree, built: Sequence[Built]) -> None:
        data, basis = standardised(data), data["coordinates"].basis
        terms, rows, self.weights = data["terms"], data["rows"], residual_blocks(data)
        X, prior = rows.X[:, : len(basis)] @ basis, np.zeros((len(basis),) * 2)
        if data["beta_prior"] is not None:
            prior = basis.T / data["beta_prior"][1] ** 2 @ basis
        problem = Problem(terms, built, rows.replace(X=X), 0.0, prior, prior[:0], np.zeros(0))
        self.equations = Newton(problem)
        self.precisions = [np.asarray(term.precision(data["known"])[0]) for term in terms]
        fixed, self._preconditioners, diagonals = weighted(self.weights, X).T @ X + prior, [], []
        for index, precision in enumerate(self.precisions):
            one = slice(index, index + 1)
            alone = Rows(X, rows.levels[one], rows.Z[one])
            nodes = nesting.nodes_of(terms[one], built[one], alone, self.weights.shape[1])
            own = nesting.information(nodes, [], self.weights, X[:, :0], None)[0].own
            self._preconditioners.append(_preconditioner(nodes[0], own, precision))
            diagonals.append((own + precision).diagonal(0, 1, 2).ravel())
        self._fixed = np.linalg.inv(fixed)
        # So that the residual's norm does not depend on the traits' units.
        self._scale = np.concatenate([*diagonals, fixed.diagonal()]) ** -0.5

    @single_threaded_blas()
    def solve(self, right: np.ndarray, tolerance: float) -> np.ndarray:
        from scipy.sparse.linalg import LinearOperator, cg

        equations, scale = self.equations, self._scale

        def times(x: np.ndarray) -> np.ndarray:
            return scale * equations.times(scale * x, self.weights, self.precisions)

        def preconditioned(x: np.ndarray) -> np.ndarray:
            parts = zip(self._preconditioners, equations.split(x := x / scale), strict=True)
            effects = (inverse(own).ravel() for inverse, own in parts)
            return np.concatenate([*effects, self._fixed @ x[equations.ends[-1] :]]) / scale

        matrix, inverse = (
            LinearOperator((len(right),) * 2, f, dtype=float) for f in (times, preconditioned)
        )
        found, failed = cg(matrix, scale * right, rtol=tolerance, maxiter=_MOST_STEPS, M=inverse)
        if failed:
            raise InputError(
                f"The equations were not solved in {_MOST_STEPS:,} steps. Check that no variance is "
                "nearly 0 or correlation nearly ±1, and that the fixed effects are not nearly aliased."
            )
        return scale * found

    def peeled(self) -> list[np.ndarray]:
        """For each term, the covariance at each level given the fixed effects."""
        from scipy.linalg import block_diag

        problem, weights = self.equations.problem, self.weights
        nodes = nesting.nodes_of(problem.terms, problem.built, problem.rows, weights.shape[1])
        faint = 1e-8 * weights.diagonal(0, 1, 2).max(0).min()
        proper = [x if x.any() else x + faint for x in self.precisions]
        priors = [block_diag(*(proper[index] for index in node.terms)) for node in nodes]
        known = nesting.information(nodes, priors, weights, problem.rows.X[:, :0], np.zeros((0, 0)))
        found = {}
        for node, each in zip(
            nodes, nesting.uncertainty(nodes, priors, known, weights.shape)[2], strict=True
        ):
            first, poor = 0, isinstance(node.structure, SingleStep) or not node.has_one_level
            for index in node.terms:
                own = slice(first, first := first + problem.terms[index].width)
                found[index] = each[:, own, own] * (np.nan if poor else 1)
        return [found[index] for index in sorted(found)]


def _preconditioner(
    node: nesting.Node, own: np.ndarray, precision: np.ndarray
) -> Callable[..., Any]:
    """An approximate inverse of a term's block of the equations.

    On a pedigree it passes information up to ancestors and effects down, as whitening does.
    """
    from scipy import sparse

    if node.generations is None:
        return functools.partial(peeling.applied, peeling.inverse(own + precision))
    pedigree, young = peeling.pedigree_of(node.structure), peeling.generations_of(node.generations)
    prior = precision / pedigree.deviation[..., None] ** 2
    covariance = peeling.inverse(peeling.in_all(node, own, precision) + prior)
    kept, size = covariance @ prior, len(own)
    entries = (
        pedigree.shares.ravel(),
        pedigree.parents.ravel(),
        2 * np.arange(size + 1, dtype=np.int32),
    )
    descent = sparse.csr_array(entries, (size, size), copy=True)
    descent.eliminate_zeros()
    ascent = descent.T.tocsr()
    passes = [(part, descent[part], ascent[part]) for part in young]

    def inverse(x: np.ndarray) -> np.ndarray:
        found, passed = np.empty_like(x), np.zeros_like(x)
        for part, _, offspring in reversed(passes):
            total = x[part] + offspring @ passed
            found[part] = peeling.applied(covariance[part], total)
            passed[part] = peeling.applied(prior[part], found[part])
        for part, parents, _ in passes:
            found[part] += peeling.applied(kept[part], parents @ found)
        return found

    return inverse
