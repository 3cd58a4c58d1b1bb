"""Data sets that the tests of linear models share."""

import json

import numpy as np
import pandas as pd
import pytest
from benchmarks.reference import FOLDER


def simulated(rows=25, seed=0):
    generator = np.random.default_rng(seed)
    a, b, noise = generator.normal(size=(3, rows))
    b, group = 3 + 0.6 * a + b, np.resize(list("uvw"), rows)
    y = 1 + 0.8 * a - 0.5 * b + (group == "w") + 0.7 * noise
    return pd.DataFrame({"y": y, "a": a, "b": b, "group": group})


def reference(name, answers="published.json", file=None):
    if not (FOLDER / name).is_dir():
        pytest.skip(f"the reference data set {name} is absent")
    table = pd.read_csv(FOLDER / name / f"{file or name}.csv")
    return table, json.loads((FOLDER / name / answers).read_text())


def assert_agrees(fit, expected):
    """Means within 4.5 Monte Carlo errors, and quantiles within what the tail ESS allows."""
    found = fit.summary().loc[expected.index]
    assert fit.converged
    error = np.hypot(found["mcse"], expected.get("mcse", 0))
    assert ((found["mean"] - expected["mean"]).abs() < 4.5 * error)[error.notna()].all()
    for name, low, high in expected[["q2.5", "q97.5"]].itertuples():
        stem, row = name.partition("[")[0], found.loc[name]
        position = list(fit.summary(stem).index).index(name)
        draws = fit.draws[stem].reshape(*fit.draws[stem].shape[:2], -1)[..., position]
        inverse_ess = 1 / row["ess_tail"] + 1 / expected.loc[name].get("ess_tail", np.inf)
        for share in ((draws < low).mean(), (draws > high).mean()):
            assert abs(share - 0.025) < 4.5 * np.sqrt(0.025 * inverse_ess), name
