import contextlib
import itertools
import tracemalloc

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from cases import normal_model, poisson_gibbs, poisson_model
from conftest import errors_of_moments
from matplotlib import pyplot

import jbayes as jb
from jbayes.engine import batch
from jbayes.engine.storing.checkpoint import Checkpoint

SCALES = 10.0 ** np.linspace(-4, 4, 21)
DATASETS = [{"mean": [5 * scale], "sd": [scale]} for scale in SCALES]


def test_each_data_set_is_tuned_and_judged_alone(compilations):
    fits = jb.sample_many(normal_model(), DATASETS, seed=1)
    table = fits.summary()
    assert fits.draws["x"].shape[0] == 21 and fits.converged.all()
    assert (abs(table["mean"] - 5 * SCALES) < 4.5 * table["mcse"]).all()
    assert np.allclose([fit.tuning["covariance"][0, 0] for fit in fits], SCALES**2, rtol=0.3)
    assert np.array_equal(fits[3].draws["x"], fits.draws["x"][3])
    compilations.clear()
    stacked = {"mean": 5 * SCALES[:, None], "sd": SCALES[:, None]}
    again = jb.sample_many(normal_model(), stacked=stacked, seed=1)
    assert np.array_equal(again.draws["x"], fits.draws["x"]) and not compilations
    assert fits.extend(10).draws["x"].shape[2] == fits.draws["x"].shape[2] + 10


def test_bad_data_sets_spoil_no_other():
    bad = [{"mean": [np.nan], "sd": [1.0]}, {"mean": ["text"], "sd": [1.0]}]
    settings = {"seed": 1, "warmup": 100, "draws": 200}
    with pytest.warns(jb.ConvergenceWarning, match="2 of 21"):
        fits = jb.sample_many(normal_model(), bad + DATASETS[2:], **settings)
    assert "NaN" in fits.problems[0][0] and "numbers only" in fits.problems[1][0]
    assert np.isnan(fits.draws["x"][:2]).all()
    clean = jb.sample_many(normal_model(), DATASETS, **settings)
    assert np.array_equal(fits.draws["x"][2:], clean.draws["x"][2:])


def test_each_data_set_stops_when_it_has_converged():
    """A flat density never does, and one with a sharp peak and long tails is slow to."""
    model = jb.Model(lambda p, data: -(jnp.abs(p["x"]) ** data), {"x": jb.real()}, 2.0)
    with pytest.warns(jb.ConvergenceWarning, match="1 of 24"):
        fits = jb.sample_many(
            model, [0.0, 0.3, *[2.0] * 22], jb.RandomWalk(), seed=1, keep_warmup=True
        )
    lengths = np.array([fit.info["draws"] * fit.info["thin"] for fit in fits])
    assert (
        fits.converged[1:].all()
        and lengths[1] >= 4 * np.median(lengths)
        and lengths[2:].max() < 3000
    )
    assert (
        fits[0].info["warmup"]
        > 10 * fits[2].info["warmup"]
        == 10 * len(fits[2].warmup_draws["x"][0])
    )
    assert all(
        np.array_equal(fit.draws["x"], x) for fit, x in zip(fits, fits.draws["x"], strict=True)
    )
    assert (fits.summary()[["ess_bulk", "ess_tail"]][1:] > 1000).all(axis=None)
    # |x|^0.3 is Gamma(1 / 0.3), whose mean and variance are both 1 / 0.3.
    assert (
        errors_of_moments(
            fits[1].derive(lambda p: abs(p["x"]) ** 0.3), "value", 1 / 0.3, 0.3**-0.5
        ).max()
        < 4
    )


def test_data_sets_may_differ_in_shape(tmp_path):
    counts = [[2, 4], [3, 5, 1], [0, 1], [7, 7, 9]]
    datasets = [{"y": np.array(y, float), "a": 1.0, "b": 1.0} for y in counts]
    fits = jb.sample_many(poisson_model(), datasets, poisson_gibbs(), seed=1, checkpoint=tmp_path)
    table, means = fits.summary(), [(1 + sum(y)) / (1 + len(y)) for y in counts]
    assert (abs(table["mean"] - means) < 4 * table["mcse"]).all()
    assert np.allclose(fits.draws["rate"].mean((1, 2)), table["mean"])
    assert [fit.predict().draws["y"].shape[-1] for fit in fits] == [2, 3, 2, 3]
    again = jb.sample_many(poisson_model(), datasets, poisson_gibbs(), checkpoint=tmp_path)
    assert np.array_equal(again.extend(8).draws["rate"], fits.extend(8).draws["rate"])


def test_parameters_may_differ_in_shape():
    def means(y):
        with numpyro.plate("group", len(y)):
            numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=y)

    ys = [np.array([2.0]), np.array([4.0, -6.0]), np.array([8.0])]
    model = jb.from_numpyro(means, ys[:1])
    fits = jb.sample_many(model, [{"y": y} for y in ys], jb.RandomWalk(), seed=1)
    table = fits.summary()
    assert table.index.tolist() == [(0, "mu[0]"), (1, "mu[0]"), (1, "mu[1]"), (2, "mu[0]")]
    assert (abs(table["mean"] - [1, 2, -3, 4]) < 4 * table["mcse"]).all()
    assert fits[1].draws["mu"].shape[2:] == (2,)
    with pytest.raises(
        jb.InputError, match=r"mu has the shape \(1,\) in data set 0 and \(2,\) in data set 1"
    ):
        _ = fits.draws


def test_an_array_that_data_sets_share_is_held_once():
    rng = np.random.default_rng(0)
    X, ys = rng.normal(size=(2000, 300)), rng.normal(size=(20, 2000))
    model = jb.Model(
        lambda p, d: -((d["y"] - p["b"] * d["X"][:, 0]) ** 2).sum() / 2, {"b": jb.real()}
    )
    tracemalloc.start()
    fits = jb.sample_many(model, [{"X": X, "y": y} for y in ys], jb.RandomWalk(), seed=1)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    table = fits.summary()
    assert (abs(table["mean"] - ys @ X[:, 0] / (X[:, 0] @ X[:, 0])) < 4 * table["mcse"]).all()
    assert held < 5 * X.nbytes and fits[0].model.data["X"] is fits[19].model.data["X"]


def test_a_run_that_is_interrupted_again_and_again_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    def run(folder):
        model = jb.Model(lambda p, data: -(jnp.abs(p["x"]) ** data), {"x": jb.real()}, 2.0)
        return jb.sample_many(
            model, [0.4, 1.0, *[2.0] * 22], jb.RandomWalk(), seed=1, checkpoint=folder
        )

    def save_and_stop(self, snapshot):
        save(self, snapshot)
        if next(saves) % 3 == 0:
            raise KeyboardInterrupt

    unbroken, save, saves = run(None), Checkpoint.save, itertools.count(1)
    monkeypatch.setattr(batch, "CHUNK_SECONDS", 0)
    monkeypatch.setattr(batch.Batch, "_records_in_time", lambda *_: 50)
    monkeypatch.setattr(Checkpoint, "is_due", True)
    monkeypatch.setattr(Checkpoint, "save", save_and_stop)
    fits = None
    while fits is None:
        with contextlib.suppress(KeyboardInterrupt):
            fits = run(tmp_path)
    assert next(saves) > 9 and np.array_equal(fits.draws["x"], unbroken.draws["x"])


SLOW = [jb.NUTS(), jb.RandomWalk(), jb.AdaptiveMetropolis(), jb.Independence()]


@pytest.mark.parametrize(
    "sampler",
    [poisson_gibbs(), None, *(pytest.param(s, marks=pytest.mark.slow) for s in SLOW)],
    ids=str,
)
@pytest.mark.slow
def test_calibration_passes_right_samplers(sampler):
    result = jb.calibrate(poisson_model(a=3.0), sampler, seed=1, target_ess=400)
    assert result.passed and result.unconverged < 20 and "passed" in repr(result)


@pytest.mark.slow
def test_calibration_fails_wrong_conditionals():
    result = jb.calibrate(poisson_model(a=3.0), poisson_gibbs(extra_shape=1), seed=1)
    assert not result.passed and "rate" in result.problems[0] and len(result.plot().axes) == 2
    pyplot.close("all")
    prior = jb.Gibbs({"rate": lambda key, p, data: jb.random.gamma(key, data["a"], jnp.float64(1))})
    assert "of log likelihood are" in jb.calibrate(poisson_model(a=3.0), prior, seed=1).problems[0]
