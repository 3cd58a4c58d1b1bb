"""The answer is right, or the fit says that it has not converged."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from benchmarks import posteriors
from cases import normal_model, two_modes
from conftest import errors_of_moments, ignoring_convergence
from jax.scipy.stats import norm

import jbayes as jb
from jbayes.engine.batch import Batch

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))]


def quietly(*args, **settings):
    with ignoring_convergence():
        return jb.sample(*args, **settings)


def without_gradient(model):
    def log_density(p, data):
        # Reverse-mode differentiation cannot pass through a while loop.
        value = model.log_density(p, data)
        return jax.lax.while_loop(
            lambda x: x[0] < 1, lambda x: (x[0] + 1, 1 * x[1] + 0 * value), (0, value)
        )[1]

    return jb.Model(log_density, model.params, model.data)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("sampler", [None, jb.AdaptiveMetropolis()])
@pytest.mark.parametrize("sds", [(0.05, 0.05), (0.05, 0.1)])
@pytest.mark.slow
def test_a_second_mode_is_never_dropped(sampler, sds, seed):
    fit = quietly(two_modes(sds=sds), sampler, seed=seed)
    left = (fit.draws["x"][..., 0] < 0).mean()
    assert 0 < left < 1
    assert abs(left - 0.3) < 0.05 if fit.converged else sampler and "budget" in fit.problems[-1]


def test_a_mode_of_no_mass_is_left_and_reported():
    fit = jb.sample(two_modes(share=1e-12), seed=0)
    assert fit.draws["x"].min() > 0 and "negligible mass" in fit.notes[0]


@pytest.mark.parametrize("settings", [{}, {"chains": 4096, "draws": 4, "warmup": 200}])
@pytest.mark.slow
def test_an_ignored_parameter_is_named(settings):
    model = jb.Model(lambda p, data: norm.logpdf(p["x"]), {"x": jb.real(), "spare": jb.real()})
    fit = quietly(model, seed=0, **settings)
    assert not fit.converged and "spare" in " ".join(fit.problems)


@pytest.mark.slow
def test_separated_data_under_a_flat_prior():
    def log_density(p, data):
        return jax.nn.log_sigmoid(data * p["slope"]).sum()

    fit = quietly(jb.Model(log_density, {"slope": jb.real()}, [0.5, 1.0, 2.0]), seed=0)
    assert not fit.converged and "slope" in " ".join(fit.problems)


@pytest.mark.parametrize("sampler", [jb.HMC(), jb.RandomWalk()])
def test_a_density_that_is_nan_outside_a_region(sampler):
    model = jb.Model(lambda p, data: norm.logpdf(p["x"]) + 0 * jnp.log(p["x"]), {"x": jb.real()})
    fit = jb.sample(model, sampler, seed=0, target_ess=5000)
    assert errors_of_moments(fit, "x", (2 / np.pi) ** 0.5, (1 - 2 / np.pi) ** 0.5).max() < 4
    assert "NaN" in " ".join(fit.notes)


def test_a_chain_that_meets_nan_in_warm_up_is_restarted():
    def draw(key, p, data):
        return jnp.where(p["x"] > 50, jnp.nan, p["x"] / 2 + 0.75**0.5 * jb.random.normal(key))

    starts = np.where(np.arange(100) == 7, 99.0, np.linspace(-2, 2, 100))
    fit = jb.sample(
        jb.Model(None, {"x": jb.real()}), jb.Gibbs({"x": draw}), init={"x": starts}, seed=0
    )
    assert (
        "restarted 1 of the chains" in fit.notes[0] and errors_of_moments(fit, "x", 0, 1).max() < 4
    )


def test_a_draw_outside_its_support_is_a_problem():
    sampler = jb.Gibbs({"s": lambda key, p, data: 2 + jb.random.normal(key)})
    assert (
        "outside its support" in quietly(jb.Model(None, {"s": jb.positive()}), sampler).problems[0]
    )


@pytest.mark.parametrize("smooth", [True, False])
@pytest.mark.parametrize("sampler", [None, jb.RandomWalk()])
def test_scales_that_differ_by_a_million_million(smooth, sampler):
    mean, sd = np.array([3e6, 1.0, 2e-6]), np.array([1e6, 1.0, 1e-6])
    model = normal_model(mean, sd)
    fit = jb.sample(model if smooth else without_gradient(model), sampler, seed=0)
    table = fit.summary()
    assert (abs(table["mean"] - mean) < 4 * table["mcse"]).all() and np.allclose(
        table["sd"], sd, rtol=0.1
    )
    assert sampler or fit.info["sampler"] == ("HMC" if smooth else "AdaptiveMetropolis")


def test_a_predictor_in_unix_time():
    def log_density(p, data):
        return norm.logpdf(data["y"], p["a"] + p["b"] * data["t"], 1.0).sum()

    rng = np.random.default_rng(0)
    t = 1.7e9 + rng.uniform(0, 1e6, 50)
    y = 3 + 2e-6 * (t - t.mean()) + rng.normal(size=50)
    fit = jb.sample(
        jb.Model(log_density, {"a": jb.real(), "b": jb.real()}, {"t": t, "y": y}), seed=0
    )
    centred = t - t.mean()
    assert (
        errors_of_moments(
            fit, "b", centred @ y / (centred @ centred), (centred @ centred) ** -0.5
        ).max()
        < 4
    )


def test_a_staircase_gets_metropolis():
    model = jb.Model(lambda p, data: -jnp.floor(8 * p["x"] ** 2) / 16, {"x": jb.real()})
    assert "no usable gradient" in repr(jb.sample(model, seed=0))
    with pytest.raises(jb.InputError, match="needs the gradient"):
        jb.sample(without_gradient(normal_model()), jb.NUTS())


def test_warm_up_recovers_from_a_bad_start():
    fit = jb.sample(normal_model([0.0, 0.0], [0.01, 1.0]), init={"x": [1e4, -1e4]}, seed=0)
    assert np.allclose(fit.summary()["sd"], [0.01, 1], rtol=0.1)


def test_intervals_cover_under_the_stopping_rule():
    tables = [
        jb.sample(normal_model([0.0, 0.0]), jb.AdaptiveMetropolis(), chains=64, seed=s).summary()
        for s in range(60)
    ]
    errors = np.concatenate([table["mean"] / table["mcse"] for table in tables])
    assert abs(np.mean(abs(errors) < 1.96) - 0.95) < 3 * np.sqrt(0.95 * 0.05 / len(errors))


def test_among_many_scalars_a_run_ends_only_when_all_have_been_looked_at(monkeypatch):
    looked, assess = [], Batch._assess

    def spy(batch, draws, **options):
        looked.append(len(draws.labels))
        return assess(batch, draws, **options)

    monkeypatch.setattr(Batch, "_assess", spy)
    model = jb.Model(lambda p, _: -(p["x"] ** 2).sum() / 2, {"x": jb.real(500)})
    table = jb.sample(model, seed=1, target_ess=2000).summary()
    assert looked[:2] == [63, 63] and looked[-1] == 500
    assert table[["ess_bulk", "ess_tail"]].min(axis=None) >= 2000


@pytest.mark.slow
def test_no_chain_starts_far_down_a_funnel_of_2000_dimensions():
    assert jb.sample(posteriors.volatility_centred(), seed=1).converged
