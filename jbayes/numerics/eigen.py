"""Eigendecompositions of covariance matrices, on the host."""

import itertools

import numpy as np

from jbayes.errors import InputError

# Relative to the largest eigenvalue: what rounding of the entries can explain.
_ROUNDING = 1e-4


def by_blocks(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`eigh`, for each block along the diagonal by itself. Values are in order only within one."""
    size = len(matrix)
    if not size or matrix[0, -1]:
        return np.linalg.eigh(matrix)
    own = np.arange(size)
    last = np.where(matrix.any(1), size - 1 - (matrix[:, ::-1] != 0).argmax(1), own)
    values, vectors = np.empty(size), np.zeros((size, size))
    for start, stop in itertools.pairwise([0, *own[np.maximum.accumulate(last) <= own] + 1]):
        block = slice(start, stop)
        values[block], vectors[block, block] = np.linalg.eigh(matrix[block, block])
    return values, vectors


def semidefinite(name: str, eigenvalues: np.ndarray) -> None:
    """Refuse the matrix of a term or column, if it is not."""
    if eigenvalues.min() < -_ROUNDING * eigenvalues.max():
        raise InputError(
            f"The matrix of {name} is not positive semi-definite: it has the eigenvalue "
            f"{eigenvalues.min():.3g}, so it is no covariance matrix. Compute it for all pairs from "
            "the same markers, pedigree or covariates."
        )
