"""Whether a mean or a standard deviation exists, judged from the tails of the draws."""

import numpy as np


def tail_index(ordered: np.ndarray, ess: np.ndarray) -> np.ndarray:
    """For each sorted row: 1 if it looks to have no mean, 2 if no variance, and otherwise ∞.

    A tail P(X > x) ~ x^(−1/k) has moments below the order 1/k. The usual cases lie on the edge (a
    ratio of normals has k = 1), so k is tested against somewhat less, by three estimates that
    err in different ways: Hill's, Hill's far out, and a generalised Pareto fit.
    """
    rows, count = ordered.shape
    index = np.full(rows, np.inf)
    effective = np.nan_to_num(ess, nan=count).clip(1, count)
    sizes = np.minimum(count * 3 / np.sqrt(effective), count / 10).astype(int)
    middle = ordered[:, count // 2]
    for row in np.flatnonzero(sizes >= 30):
        size = sizes[row]
        for tail in (
            ordered[row, -size:] - middle[row],
            middle[row] - ordered[row, size - 1 :: -1],
        ):
            near = _hill(tail)
            if near > 0.41:
                far, pareto = _hill(tail[-max(size // 16, 20) :]), pareto_shape(tail[1:] - tail[0])
                if far < 0.4 * near:
                    continue  # A spike beside a slab, not a power law.
                if near > 0.78 and far > 0.5 and pareto > 0.6:
                    index[row] = 1
                elif far > 0.3 and pareto > 0.37:
                    index[row] = min(index[row], 2)
    return index


def _hill(tail: np.ndarray) -> float:
    return float(np.log(tail[1:] / tail[0]).mean()) if tail[0] > 0 else 0.0


def pareto_shape(excess: np.ndarray) -> float:
    """The shape of a generalised Pareto distribution for sorted excesses (Zhang and Stephens 2009)."""
    count, quartile = len(excess), excess[len(excess) // 4]
    if not quartile > 0:
        return 0.0
    grid = 1 / excess[-1] + (1 - np.sqrt(40 / (np.arange(40) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-grid[:, None] * excess).mean(axis=1)
    log_likelihood = count * (np.log(-grid / shapes) - shapes - 1)
    weights = np.exp(log_likelihood - log_likelihood.max())
    return float(np.log1p(-excess * (weights @ grid) / weights.sum()).mean())
