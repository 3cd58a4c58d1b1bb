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
