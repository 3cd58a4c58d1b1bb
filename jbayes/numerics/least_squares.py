"""The triangular factor that stands for a whole data set in least squares."""

from typing import Any

import numpy as np

from jbayes.numerics.threads import in_parallel, single_threaded_blas

_BLOCK_ENTRIES = 2**17


def triangle(*parts: np.ndarray, shift: Any = 0.0) -> np.ndarray:
    """Upper triangular R, with a diagonal ≥ 0 and R'R = A'A, for A = [parts side by side] − shift.

    It is Householder's QR, a block of rows at a time so that each block stays in the cache. Normal
    equations would lose twice as many digits.
    """
    from scipy.linalg import lapack

    parts = tuple(part.reshape(len(part), -1) for part in parts if part.size)
    width = sum(part.shape[1] for part in parts)
    if width == 0:
        return np.zeros((0, 0))
    rows, step = len(parts[0]), max(_BLOCK_ENTRIES // width, 8 * width)

    def factor(start: int) -> np.ndarray:
        pieces = [part[start : start + step] for part in parts]
        block = np.zeros((max(len(pieces[0]), width), width), order="F")
        filled = np.concatenate(pieces, axis=1, out=block[: len(pieces[0])])
        filled -= shift
        return np.triu(lapack.dgeqrt(min(width, 16), block, overwrite_a=True)[0][:width])

    if rows > step:
        with single_threaded_blas():
            return triangle(np.concatenate(in_parallel(factor, range(0, rows, step))))
    root = factor(0)
    return root * np.where(np.diag(root) < 0, -1, 1)[:, None]


def triangles(blocks: np.ndarray) -> np.ndarray:
    """`triangle` for each of a stack of small matrices, with no fewer rows than columns."""
    root = np.asarray(np.linalg.qr(blocks, mode="r"))
    return root * np.where(root.diagonal(0, -2, -1) < 0, -1, 1)[..., None]
