"""Factors and solves for many small matrices, (row, column, chain), vectorised across chains."""

import jax.numpy as jnp
from jax import lax

from jbayes.numerics.records import Array

# Beyond this order, a call to LAPACK for each chain is as fast.
LARGEST = 16


def cholesky(matrix: Array) -> Array:
    """The lower factor, from the lower triangle. It is NaN if the matrix is not positive definite."""
    order = len(matrix)
    rows = columns = jnp.arange(order)[:, None]

    def eliminate(k: Array, work: Array) -> Array:
        column = lax.dynamic_index_in_dim(work, k, 1, keepdims=False)
        column = jnp.where(rows >= k, column, 0) * lax.rsqrt(lax.dynamic_index_in_dim(column, k))
        return jnp.where(columns == k, column[:, None], work - column[:, None] * column)

    factor = lax.fori_loop(0, order, eliminate, matrix)
    return jnp.where(factor[-1, -1] > 0, factor, jnp.nan)


def solve_triangular(matrix: Array, right: Array, lower: bool, unit_diagonal: bool) -> Array:
    order = len(matrix)
    rows = jnp.arange(order)[:, None, None]

    def substitute(step: Array, work: Array) -> Array:
        k = step if lower else order - 1 - step
        column, solved = lax.dynamic_index_in_dim(matrix, k, 1), lax.dynamic_index_in_dim(work, k)
        if not unit_diagonal:
            solved = solved / lax.dynamic_index_in_dim(column, k)
        pending = rows > k if lower else rows < k
        return jnp.where(pending, work - column * solved, jnp.where(rows == k, solved, work))

    return lax.fori_loop(
        0, order, substitute, jnp.broadcast_to(right, (*right.shape[:2], matrix.shape[-1]))
    )
