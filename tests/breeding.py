"""Small herds, and dense textbook formulas to check the sparse ones against."""

import numpy as np
import pandas as pd
import pytest
from benchmarks.reference import FOLDER, read_json


def reference(name):
    path = FOLDER / name
    if not path.exists():
        pytest.skip(f"{path} is absent")
    return read_json(path) if path.suffix == ".json" else pd.read_csv(path)


def herd(size, seed=0, founders=6):
    """Ids 1 to size, parents first. Odd ids are male, and a parent is sometimes unknown."""
    rng, rows = np.random.default_rng(seed), []
    for animal in range(1, size + 1):
        parents = [0, 0]
        if animal > founders:
            parents = [
                rng.choice(range(first, animal, 2)) * (rng.random() < 0.9) for first in (1, 2)
            ]
        rows.append([animal, *parents])
    return pd.DataFrame(rows, columns=["id", "sire", "dam"])


def tabular(pedigree):
    """A, by the tabular method, for a table like `herd`'s."""
    A = np.zeros((len(pedigree) + 1,) * 2)
    for animal, sire, dam in pedigree.to_numpy():
        A[animal, :animal] = A[:animal, animal] = (A[sire, :animal] + A[dam, :animal]) / 2
        A[animal, animal] = 1 + A[sire, dam] / 2
    return A[1:, 1:]


def within_error(row, mean, errors=4):
    return abs(row["mean"] - mean) < errors * row["mcse"]


def conditioned(X, Z, K, R, y):
    """The mean and covariance of (β, u), where y ~ N(Xβ + Zu, R), u ~ N(0, K) and β is flat."""
    inverse = np.linalg.inv(Z @ K @ Z.T + R)
    of_beta, gain = np.linalg.inv(X.T @ inverse @ X), K @ Z.T @ inverse
    beta, lever = of_beta @ X.T @ inverse @ y, np.vstack([np.eye(X.shape[1]), -gain @ X])
    covariance = lever @ of_beta @ lever.T
    covariance[len(beta) :, len(beta) :] += K - gain @ Z @ K
    return np.r_[beta, gain @ (y - X @ beta)], covariance


def with_groups(pedigree, names=("g1", "g2", "g3"), seed=0):
    """A table like `herd`'s with every unknown parent in a group, and Q by recursion."""
    rng, count = np.random.default_rng(seed), len(names)
    table, Q = pedigree.astype(object), np.zeros((len(pedigree) + 1, count))
    for row, (animal, *parents) in enumerate(pedigree.to_numpy()):
        for side, parent in enumerate(parents, 1):
            group = rng.integers(count)
            Q[animal] += (Q[parent] if parent else np.eye(count)[group]) / 2
            table.iloc[row, side] = parent or names[group]
    return table, Q[1:]


def single_step(A, counts, blending=0.05, tuning=True):
    """H as Legarra, Aguilar and Misztal (2009) write it. `counts` is labelled by ids from 1."""
    own, p = counts.index - 1, counts.to_numpy().mean(0) / 2
    W, A22 = counts.to_numpy() - 2 * p, A[np.ix_(own, own)]
    G = (1 - blending) * W @ W.T / (2 * p @ (1 - p)) + blending * A22
    if tuning:
        means = [[1, G.diagonal().mean()], [1, G.mean()]], [A22.diagonal().mean(), A22.mean()]
        shift, scale = np.linalg.solve(*means)
        G = shift + scale * G
    gain = np.linalg.solve(A22, A[own]).T
    return A + gain @ (G - A22) @ gain.T
