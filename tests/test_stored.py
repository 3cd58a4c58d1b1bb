"""Files of each released format open whole. Never rewrite one; add a folder for a new version."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

import jbayes as jb

STORED = Path(__file__).parent / "stored" / "1"
SETTINGS = {"chains": 16, "warmup": 60, "draws": 100, "seed": 1, "keep": ["x"]}


def model(centre=3.0):
    def log_density(p, data):
        return -((p["x"] - data) ** 2 + p["y"] ** 2) / 2

    return jb.Model(log_density, {"x": jb.real(), "y": jb.real()}, centre)


def study(path, replicates):
    def simulate(rng):
        return rng.normal(3), {"x": 3}

    methods = {"hmc": lambda data: model(data)}
    return jb.study(simulate, methods, None, replicates, path=path, batch=10, **SETTINGS)


def write(folder):
    jb.sample(model(), checkpoint=folder / "checkpoint", **SETTINGS).save(folder / "fit.nc")
    study(folder / "study", 10)


@pytest.fixture
def folder(tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*could not be checked")
        yield shutil.copytree(STORED, tmp_path / "copy")


def test_a_fit_and_its_checkpoint(folder):
    fit = jb.load(folder / "fit.nc", model())
    resumed = jb.sample(model(), checkpoint=folder / "checkpoint", **SETTINGS)
    assert np.array_equal(fit.draws["x"], resumed.draws["x"]) and fit.draws["x"].shape == (16, 100)
    for longer in fit.extend(400), resumed.extend(400):
        table = longer.summary()
        assert (abs(table["mean"] - [3, 0]) < 4 * table["mcse"]).all()


def test_a_study(folder):
    stored = jb.load_study(folder / "study").table
    assert len(stored) == 20 and study(folder / "study", 20).table[:20].equals(stored)
    assert len(study(folder / "study", 20).table) == 40


def test_an_edited_study_is_refused(folder):
    methods = {"hmc": lambda data: model(-data)}
    with pytest.raises(jb.InputError, match="difference in the"):
        jb.study(
            lambda rng: (rng.normal(3), {"x": 3}),
            methods,
            None,
            20,
            path=folder / "study",
            **SETTINGS,
        )
