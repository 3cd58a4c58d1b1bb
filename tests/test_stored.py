"""Files of each released format open whole. Never rewrite one; add a folder for a new version."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import stored_cases
from conftest import by_default, ignoring_convergence

import jbayes as jb
from jbayes.engine.storing.checkpoint import Checkpoint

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


def test_format_2(tmp_path):
    folder = shutil.copytree(STORED.parent / "2", tmp_path / "copy")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*could not be checked")
        test_a_fit_and_its_checkpoint(folder)


@pytest.mark.parametrize("name", by_default(["funnel"], stored_cases.aided()))
def test_format_3(name):
    model, event, probability = stored_cases.aided()[name]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*could not be checked")
        fit = jb.load(STORED.parent / "3" / f"{name}.nc", model)
    longer, first = fit.extend(400), next(iter(fit.draws))
    assert np.array_equal(longer.draws[first][:, : fit.info["draws"]], fit.draws[first])
    found = longer.probability(event)
    assert abs(found.value - probability) < 4 * found.se and longer.notes[0] == fit.notes[0]


@pytest.mark.slow
def test_format_4():
    with ignoring_convergence(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*could not be checked")
        fit = jb.load(STORED.parent / "4" / "two_traits.nc", stored_cases.two_traits())
        longer = fit.extend(20)
    assert np.array_equal(longer.draws["corr_pen"][:, :20], fit.draws["corr_pen"])


def near(fit, means):
    table = fit.summary()
    return (abs(table["mean"] - means) < 4.5 * table["mcse"]).all()


@pytest.mark.parametrize(
    "name", by_default(["hmc_in_gibbs", "own"], [*stored_cases.samplers(), "low_rank"])
)
def test_each_samplers_fit_extends_and_is_saved_anew(folder, name):
    model, sampler = stored_cases.normal(), stored_cases.samplers().get(name)
    model = model if sampler else stored_cases.wide()
    with ignoring_convergence():
        # Without its code it is saved again with its state as it was.
        jb.load(folder / "samplers" / f"{name}.nc").save(folder / "copy.nc")
        fit = jb.load(folder / "copy.nc", model, sampler)
        fit.save(folder / "new.nc")
        anew = jb.load(folder / "new.nc", model, sampler).extend(1500)
    longer, old = fit.extend(1500), fit.draws["x"]
    assert np.array_equal(longer.draws["x"][:, : old.shape[1]], old)
    assert near(longer, [3, 0] if sampler else 3) and np.array_equal(
        anew.draws["x"], longer.draws["x"]
    )
    assert all(np.array_equal(longer.tuning[key], value) for key, value in fit.tuning.items())


@pytest.mark.parametrize("name", by_default(["mixed", "zellner_siow"], stored_cases.built_in()))
def test_each_built_in_models_fit_extends(folder, name):
    model = stored_cases.built_in(**stored_cases.RESTORING.get(name, {}))[name]()
    with ignoring_convergence():
        fit = jb.load(folder / "models" / f"{name}.nc", model)
        longer, fresh = fit.extend(1000), jb.sample(model, chains=4, draws=1000, seed=2)
    first = next(iter(fit.draws))
    assert np.array_equal(longer.draws[first][:, :20], fit.draws[first])
    one, other = longer.summary(first), fresh.summary(first)
    assert (abs(one["mean"] - other["mean"]) < 4.5 * np.hypot(one["mcse"], other["mcse"])).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["weibull", "binomial", "slopes"])
def test_so_does_one_of_the_next_release(name):
    path, builds = STORED.parent / "2" / "models" / f"{name}.nc", stored_cases.built_in
    with ignoring_convergence(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*could not be checked")
        assert jb.load(path, builds()[name]()).extend(20).draws["beta"].shape == (4, 40, 2)
        with pytest.raises(jb.InputError, match="difference in the data"):
            jb.load(path, builds(offset="x")[name]())


@pytest.mark.parametrize("name", stored_cases.unfinished())
def test_a_killed_run_goes_on(folder, name):
    before = Checkpoint(folder / "unfinished" / name).load().snapshot.series.get("values")
    result = stored_cases.unfinished()[name](folder / "unfinished" / name)
    fits = list(result) if name.startswith("many") else [result]
    for index, (fit, mean) in enumerate(
        zip(fits, stored_cases.MEANS if fits[1:] else [3], strict=True)
    ):
        assert fit.converged and near(fit, [mean, 0])
        if name.endswith("draws"):
            old = before["x"][index, fit.info["thin"] - 1 :: fit.info["thin"]].T
            assert np.array_equal(fit.draws["x"][:, : old.shape[1]], old)
    if name.startswith("fixed"):
        assert result.draws["x"].shape == (8, 400) and result.warmup_draws["x"].shape == (8, 120)
    again = stored_cases.unfinished()[name](folder / "unfinished" / name)
    assert np.array_equal(again.draws["x"], result.draws["x"])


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
