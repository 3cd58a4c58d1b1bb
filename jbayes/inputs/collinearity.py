"""Naming the columns of a design matrix that depend on one another."""

import json
from collections.abc import Sequence

import numpy as np

from jbayes.errors import InputError, listing
from jbayes.numerics.least_squares import triangle

# The smallest ratio of singular values, for columns of length 1. NIST's Filip data, ill-conditioned
# but of full rank, reach 2e-10.
_SINGULAR = 1e-13


def collinear(X: np.ndarray) -> list[int]:
    """The first set of columns that is linearly dependent to rounding error, or an empty list."""
    is_triangle = X.shape[0] == X.shape[1] and not X[np.tri(len(X), k=-1, dtype=bool)].any()
    root = X if is_triangle else triangle(X)
    lengths = np.hypot.reduce(root, axis=0, initial=0.0)
    root = root / np.where(lengths > 0, lengths, 1)

    def singular(count: int) -> bool:
        values = np.linalg.svd(root[:count, :count], compute_uv=False)
        return bool(values[-1] <= _SINGULAR * values[0])

    sound, count = 0, len(root)
    # With columns of length 1, the least singular value is over half the determinant.
    if abs(np.diag(root).prod()) > 1e-10 or not singular(count):
        return []
    while count - sound > 1:
        middle = (sound + count) // 2
        sound, count = (sound, middle) if singular(middle) else (middle, count)
    weights = np.abs(np.linalg.svd(root[:count, :count])[2][-1])
    return sorted({*np.flatnonzero(weights > 1e-7 * weights.max()).tolist(), count - 1})


def require_full_rank(
    X: np.ndarray, labels: Sequence[str], beside: str = "", may_drop: bool = True
) -> None:
    """Refuse collinear columns by name. X may be any matrix with the same X'X, such as QR's R.

    `beside` names a factor that has been taken out of the columns already.
    """
    if not (found := collinear(X)):
        return
    names = [labels[column] for column in found]
    if beside:
        fault = f"The columns {listing([*names, beside])} are collinear"
    elif len(names) == 1:
        fault = f"The column {names[0]} is 0 in every row that has a response"
    else:
        fault = f"The columns {listing(names)} are collinear"
    drop = json.dumps([labels[column] for column in _redundant(X, found[-1])], ensure_ascii=False)
    remedy = f", or hold the aliased coefficients at 0 with drop={drop}" * may_drop
    raise InputError(
        f"{fault}, so the data cannot tell every coefficient from the others. Leave out a term{remedy}."
    )


def _redundant(X: np.ndarray, first: int) -> list[int]:
    """`first`, and each later column that adds nothing to those before it."""
    root = triangle(X)
    root = root / np.linalg.norm(root, axis=0).clip(np.finfo(float).tiny)
    basis, count, found = np.eye(len(root)), first, [first]
    for column in range(first + 1, len(root)):
        left = root[:, column]
        for _ in range(2):
            left = left - left @ basis[:count].T @ basis[:count]
        if (length := np.linalg.norm(left)) < 100 * _SINGULAR:
            found.append(column)
        else:
            basis[count], count = left / length, count + 1
    return found
