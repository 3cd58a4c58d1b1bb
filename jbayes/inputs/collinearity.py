"""Naming the columns of a design matrix that depend on one another."""

from collections.abc import Sequence

import numpy as np

from jbayes.errors import InputError, listing
from jbayes.numerics.least_squares import triangle

# Of columns scaled to length 1. NIST's Filip, which is hard but sound, reaches 2e-10.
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


def require_full_rank(X: np.ndarray, labels: Sequence[str]) -> None:
    """Refuse collinear columns by name. X may be any matrix with the same X'X, such as QR's R."""
    names = [labels[column] for column in collinear(X)]
    if len(names) == 1:
        raise InputError(f"The column {names[0]} is 0 in every row that has a response.")
    if names:
        raise InputError(
            f"The columns {listing(names)} are collinear, so the data cannot tell their "
            f"coefficients apart. Leave one out, such as {names[-1]}."
        )
