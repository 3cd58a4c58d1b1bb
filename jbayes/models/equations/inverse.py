"""The diagonal of M C⁻¹ M′, for the matrix C of the mixed-model equations at many variances.

M is given in `parts`, one for each term and one for the fixed effects. Its rows are records, which
gives their leverages, or single effects, which gives their prediction error variances.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.models.equations.henderson import Equations
from jbayes.models.predictor.structures import Rotated
from jbayes.numerics.elimination import Elimination, Factor, Plan, add_to_rows, rows_of
from jbayes.numerics.records import Array, Tree

Forms = Callable[[Any], np.ndarray]


def selected_inverse(elimination: Elimination, factor: Factor) -> Array:
    """C⁻¹ in the factor's slots, doubled off the diagonal (Takahashi, Fagan and Chin 1973).

    That is the gradient of log det C, so it comes from running the elimination backwards.
    """
    v, size = factor.entries, elimination.core
    root = factor.core[:, :-1, :-1]
    core = jax.scipy.linalg.cho_solve((root, True), jnp.broadcast_to(jnp.eye(size - 1), root.shape))
    core = jnp.pad(jnp.triu(core) + jnp.triu(core, 1), ((0, 0), (0, 1), (0, 1)))
    adjoints = jnp.zeros_like(v).at[: elimination.pivots].set(1 / v[: elimination.pivots])
    adjoints = adjoints.at[-1 - size**2 : -1].set(core.reshape(len(core), -1).T)

    def undo(adjoints: Array, chunk: Array) -> tuple[Array, None]:
        left, right, pivot = (rows_of(v, index) for index in chunk[1:])
        pull = rows_of(adjoints, chunk[0]) / pivot
        steps = jnp.concatenate([-pull * right, -pull * left, pull * left * right / pivot])
        return add_to_rows(adjoints, chunk[1:].ravel(), steps), None

    if not elimination.pivots:
        return adjoints
    return jax.lax.scan(undo, adjoints, elimination.updates, reverse=True)[0]


def sparse_forms(plan: Plan, parts: Sequence[Any]) -> Forms:
    """A function of `selected_inverse`, which holds every pair of unknowns that a row has."""
    from scipy import sparse

    M, fixed = sparse.hstack(parts, "csr"), parts[-1]
    M.eliminate_zeros()
    M.sort_indices()
    # Each entry of a random effect meets itself and those after it in its row.
    row, start = np.arange(M.shape[0]).repeat(np.diff(M.indptr)), M.shape[1] - fixed.shape[1]
    (entries,) = np.nonzero(M.indices < start)
    count = M.indptr[row[entries] + 1] - entries
    left = entries.repeat(count)
    right = (entries - np.cumsum(count) + count).repeat(count) + np.arange(len(left))
    slots = plan.slot_of(M.indices[left], M.indices[right])
    pairs = sparse.csr_array(
        (M.data[left] * M.data[right], (row[left], slots)), (M.shape[0], plan.slots)
    )
    coefficients = np.arange(start, M.shape[1])
    corner = plan.slot_of(*np.meshgrid(coefficients, coefficients))

    def forms(inverse: np.ndarray) -> np.ndarray:
        found = pairs @ inverse
        for point in range(inverse.shape[1] if fixed.nnz else 0):
            found[:, point] += (fixed * (fixed @ np.triu(inverse[corner, point]))).sum(1)
        return found

    return forms


def dense_forms(equations: Equations, data: Tree, parts: Sequence[Any]) -> Forms:
    """A function of the terms' precisions and the residuals', for a model with a dense matrix.

    A row of M then has all the unknowns of that term. If their block of C is diagonal, as it is for
    one trait and one coefficient, they are eliminated at once.
    """
    from scipy import linalg

    turned, sizes = [part.toarray() for part in parts], [0] * len(parts)
    for index, term in enumerate(data["terms"]):
        if isinstance(term.structure, Rotated):
            turned[index] = parts[index] @ np.kron(term.structure.root, np.eye(term.width))
            sizes[index] = parts[index].shape[1]
    own = np.arange(len(parts)).repeat([part.shape[1] for part in parts]) == np.argmax(sizes)
    own &= equations.pattern()[own][:, own].nnz == own.sum()
    first, others = (np.hstack(turned)[:, chosen] for chosen in (own, ~own))
    squares, from_beta = first**2, np.zeros((others.shape[1],) * 2)
    if data["beta_prior"] is not None:
        extra = data["coordinates"].basis / data["beta_prior"][1][:, None]
        from_beta[-len(extra) :, -len(extra) :] = extra.T @ extra

    def at(of_terms: np.ndarray, of_residuals: np.ndarray) -> np.ndarray:
        matrix = equations.matrix(of_terms, of_residuals)
        pivots, edge = matrix.diagonal()[own], matrix[own][:, ~own].toarray()
        gain = edge / pivots[:, None]
        schur = matrix[~own][:, ~own].toarray() - edge.T @ gain + from_beta
        rest = linalg.solve_triangular(
            np.linalg.cholesky(schur), (others - first @ gain).T, lower=True
        )
        return squares @ (1 / pivots) + (rest**2).sum(0)

    return lambda weights: np.column_stack(list(map(at, weights[0].T, weights[1].T)))
