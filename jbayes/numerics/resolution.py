"""Whether float32's seven digits can tell apart numbers that have to be told apart."""

import jax
import numpy as np

from jbayes.numerics.records import Tree

_EPSILON = float(np.finfo(np.float32).eps)
# Rounding may be this share of a quantity's spread. It then adds 0.1% to the variance.
_OF_THE_SPREAD = 0.03
# The limit is stricter for data, whose residuals may be far smaller than their spread.
_OF_THE_DATA = 1e-3
# A spread below this share of the mean is float64's own rounding of a constant.
_CONSTANT = 1e-13


def too_narrow(values: np.ndarray) -> np.ndarray:
    """For each entry of (..., draw): whether it varies, but over too few float32 numbers."""
    size, spread = np.abs(values).mean(-1, float), values.std(-1, float)
    return (spread > _CONSTANT * size) & (_EPSILON * size > _OF_THE_SPREAD * spread)


def differs(narrow: np.ndarray, wide: np.ndarray) -> np.ndarray:
    """For each entry of (..., draw): whether its float32 values are too far from float64's."""
    size, spread = np.abs(wide).mean(-1, float), wide.std(-1, float)
    error = np.sqrt(((narrow.astype(float) - wide) ** 2).mean(-1))
    allowed = np.where(
        spread > _CONSTANT * size, _OF_THE_SPREAD * spread, 32 * _EPSILON * (size + 1)
    )
    return (error > allowed) | (np.isfinite(narrow) != np.isfinite(wide)).any(-1)


def rounded_entries(data: Tree) -> list[str]:
    """The arrays of the data, or their columns, that would lose the differences among their values."""
    found = []
    for path, leaf in jax.tree.leaves_with_path(data):
        if leaf.dtype == np.float64 and leaf.ndim and len(leaf) > 1:
            exact = np.where(np.isfinite(leaf), leaf, 0)
            error, spread = np.abs(exact.astype(np.float32) - exact).max(0), exact.std(0)
            if np.any((spread > _CONSTANT * np.abs(exact[0])) & (error > _OF_THE_DATA * spread)):
                found.append(f"data{jax.tree_util.keystr(path)}")
    return found
