import jax.numpy as jnp
import numpy as np
import pytest
from cases import normal_model, poisson_gibbs, poisson_model
from matplotlib import pyplot

import jbayes as jb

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


def test_one_that_cannot_converge_does_not_hold_up_the_rest():
    model = jb.Model(lambda p, data: -data * p["x"] ** 2 / 2, {"x": jb.real()}, 1.0)
    with pytest.warns(jb.ConvergenceWarning, match="1 of 12"):
        fits = jb.sample_many(model, [0, *np.linspace(1, 2, 11)], jb.RandomWalk(), seed=1)
    assert fits.converged[1:].all() and fits[0].info["draws"] * fits[0].info["thin"] < 20_000


def test_other_shapes_are_refused():
    with pytest.raises(jb.InputError, match=r"shape \(2,\) in data set 1"):
        jb.sample_many(normal_model(), [DATASETS[0], {"mean": [0, 0], "sd": [1]}])


SLOW = [jb.NUTS(), jb.RandomWalk(), jb.AdaptiveMetropolis(), jb.Independence()]


@pytest.mark.parametrize(
    "sampler",
    [poisson_gibbs(), None, *(pytest.param(s, marks=pytest.mark.slow) for s in SLOW)],
    ids=str,
)
def test_calibration_passes_right_samplers(sampler):
    result = jb.calibrate(poisson_model(a=3.0), sampler, seed=1, target_ess=400)
    assert result.passed and result.unconverged < 20 and "passed" in repr(result)


def test_calibration_fails_wrong_conditionals():
    result = jb.calibrate(poisson_model(a=3.0), poisson_gibbs(extra_shape=1), seed=1)
    assert not result.passed and "rate" in result.problems[0] and len(result.plot().axes) == 2
    pyplot.close("all")
    prior = jb.Gibbs({"rate": lambda key, p, data: jb.random.gamma(key, data["a"], jnp.float64(1))})
    assert "of log likelihood are" in jb.calibrate(poisson_model(a=3.0), prior, seed=1).problems[0]
