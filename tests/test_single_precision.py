"""float32 gives what float64 gives, or is refused."""

import jax.numpy as jnp
import numpy as np
import pytest
import stored_cases
from cases import normal_model, poisson_model
from conftest import by_default, errors_of_moments
from jax.scipy.stats import norm

import jbayes as jb
from jbayes.model.scale_priors import Gamma, HalfT, InverseGamma

TABLE = stored_cases.records()
# A response near 1e13 that varies by 1e9, and a covariate that is a time in seconds.
FAR = TABLE.assign(y=1e13 + 1e9 * TABLE.y, x=1.7e9 + 1e4 * TABLE.x)
GAPS = FAR.assign(y=FAR.y.mask(FAR.id % 20 == 0))
GENOTYPES = np.random.default_rng(0).integers(0, 3, (60, 40))
linear, mixed, markers = jb.models.linear, jb.models.mixed, jb.models.markers
WITH_PRIORS = {"priors": {"group": InverseGamma(2, 1e18), "residual": Gamma(2, 1e-18)}}
BEETLES = jb.datasets.beetles()

MODELS = {
    "linear": lambda: linear("y ~ x", GAPS),
    "zellner_siow": lambda: linear("y ~ x", FAR, prior=jb.priors.ZellnerSiow()),
    "independent": lambda: linear(
        "y ~ x", FAR, prior=jb.priors.IndependentNormal(mean=[0, 5e4], sd=[1e15, 1e4])
    ),
    "t_errors": lambda: linear("y ~ x", GAPS, errors="t", nu=4),
    "learnt_nu": lambda: linear("y ~ x", FAR, errors="t"),
    "censored": lambda: linear("y ~ x", FAR, censored=(1e13 + 1e9, None)),
    "truncated": lambda: linear("y ~ x", FAR, truncated=(1e13 - 2e9, None)),
    "binomial": lambda: jb.models.glm("won ~ x", FAR),
    "poisson": lambda: jb.models.glm("count ~ x", FAR, "poisson", beta_prior=([0, 0], [1e6, 1e-5])),
    "weibull": lambda: jb.models.survival("time ~ x + group", FAR, event=("status", 1)),
    "dose_response": lambda: jb.models.dose_response(BEETLES | {"dose": 1e7 + BEETLES["dose"]}),
    "mixed": lambda: mixed("y ~ x + (1 | group)", GAPS),
    "slopes": lambda: mixed("y ~ x + (x | group)", FAR.assign(x=2000 + TABLE.x)),
    "known": lambda: mixed("y ~ 1 + (1 | group)", FAR, mean=1e13, variances={"residual": 1e18}),
    "interweaved": lambda: mixed("y ~ x + (1 | group)", GAPS, method="gibbs", **WITH_PRIORS),
    "normal_prior": lambda: mixed(
        "y ~ 1 + (1 | group)", FAR, beta_prior=(1e13, 1e9), method="gibbs"
    ),
    **{
        prior: lambda prior=prior: markers("y ~ x", GAPS, GENOTYPES, prior=prior)
        for prior in ("ridge", "bayes_a", "bayes_b", "bayes_c", "lasso")
    },
}


@pytest.mark.parametrize("name", by_default(["linear", "mixed"], MODELS))
@pytest.mark.slow
def test_a_built_in_model_far_from_0_gives_the_posterior_of_float64(name):
    model = MODELS[name]()
    narrow, wide = (
        jb.sample(model, dtype=dtype, seed=1).summary() for dtype in ("float32", "float64")
    )
    error = np.hypot(narrow["mcse"], wide["mcse"])
    rounding = 1e-6 * abs(wide["mean"]) * (wide["sd"] <= 1e-9 * abs(wide["mean"]))
    assert not (abs(narrow["mean"] - wide["mean"]) > 4.5 * error + rounding).any()
    widths = [table["q97.5"] - table["q2.5"] for table in (narrow, wide)]
    assert not (abs(widths[0] / widths[1] - 1) > 0.35).any() and error.notna().sum() >= 2


def test_a_centred_fit_is_saved_extended_and_predicted_on_the_users_scale(tmp_path):
    model, settings = MODELS["linear"](), {"dtype": "float32", "seed": 1, "keep": ["sigma"]}
    fit, whole = (jb.sample(model, draws=draws, **settings) for draws in (100, 150))
    fit.save(tmp_path / "fit.nc")
    longer = jb.load(tmp_path / "fit.nc", model).extend(50)
    np.testing.assert_allclose(longer.draws["beta"], whole.draws["beta"], rtol=1e-12)
    exact, found = jb.exact(model).summary(), whole.summary()
    assert (abs(found["mean"] - exact["mean"]) < 4.5 * found["mcse"]).dropna().all()
    assert whole.predict().draws["y"].std((0, 1)).mean() == pytest.approx(
        fit.draws["sigma"].mean(), rel=0.1
    )


@pytest.mark.parametrize("name", by_default(["gibbs"], stored_cases.samplers()))
def test_every_sampler(name):
    fit = jb.sample(stored_cases.normal(), stored_cases.samplers()[name], dtype="float32", seed=1)
    assert fit.draws["x"].dtype == np.float32 and errors_of_moments(fit, "x", 3, 1).max() < 4


def mean_of(y, **options):
    """Its parameter is the mean's distance from 1e7, which float32 holds well."""
    return jb.Model(lambda p, y: norm.logpdf(y, 1e7 + p["x"]).sum(), {"x": jb.real()}, y, **options)


def draw_mean(key, p, y):
    return (y - 1e7).mean() + jb.random.normal(key) / len(y) ** 0.5


NEAR_1E7 = 1e7 + np.random.default_rng(0).normal(size=50)
UNRESOLVED = {
    "data": (lambda: mean_of(NEAR_1E7), jb.RandomWalk(), {}, "log density wrong"),
    "one chain": (lambda: mean_of(NEAR_1E7), jb.RandomWalk(), {"chains": 1}, "log density wrong"),
    "parameter": (
        lambda: normal_model(1e6, 0.5),
        jb.RandomWalk(),
        {"init": {"x": 1e6}},
        "spread of x",
    ),
    "no density": (
        lambda: jb.Model(None, {"x": jb.real()}, NEAR_1E7),
        jb.Gibbs({"x": draw_mean}),
        {},
        "rounds away",
    ),
    "derived": (
        lambda: jb.Model(
            lambda p, _: -(p["x"] ** 2), {"x": jb.real()}, derived=lambda p, _: {"d": p["x"] + 1e9}
        ),
        jb.RandomWalk(),
        {},
        "spread of d",
    ),
    "long sum": (
        lambda: jb.Model(
            lambda p, y: norm.logpdf(y, p["x"]).sum() - 1e7, {"x": jb.real()}, np.zeros(9)
        ),
        jb.RandomWalk(),
        {},
        "log density wrong",
    ),
    "known variances": (
        lambda: mixed("y ~ 1 + (1 | group)", TABLE, variances={"group": 1e6, "residual": 1}),
        None,
        {},
        "too large",
    ),
}


@pytest.mark.parametrize("name", by_default(["data", "no density", "known variances"], UNRESOLVED))
def test_what_float32_cannot_resolve_is_refused(name):
    build, sampler, settings, cause = UNRESOLVED[name]
    with pytest.raises(jb.InputError, match=f"{cause}.*float64"):
        jb.sample(build(), sampler, dtype="float32", seed=1, warmup=200, draws=200, **settings)


@pytest.mark.slow
def test_among_many_data_sets_only_those_are_refused():
    model = jb.Model(
        lambda p, y: norm.logpdf(y - y[0], p["x"] + y[0] - y[0]).sum(), {"x": jb.real()}
    )
    with pytest.warns(jb.ConvergenceWarning, match="1 of 3"):
        datasets = [NEAR_1E7 - 1e7, NEAR_1E7, NEAR_1E7 - 1e7]
        fits = jb.sample_many(model, datasets, jb.RandomWalk(), dtype="float32", seed=1)
    assert "float32" in fits.problems[1][0] and np.isnan(fits.draws["x"][1]).all()


@pytest.mark.slow
def test_what_is_computed_from_a_fit_follows_its_precision_while_that_is_right():
    model = poisson_model()
    fit = jb.sample(
        model.with_data(model.data | {"y": np.array([2, 4, 3, 5, 1])}), dtype="float32", seed=1
    )
    assert fit.derive(lambda p: jnp.log(p["rate"])).draws["value"].dtype == np.float32
    shifted = fit.derive(lambda p: (p["rate"] + jnp.array(1e7)) - 1e7).draws["value"]
    np.testing.assert_allclose(shifted, fit.draws["rate"], atol=1e-6)
    assert fit.predict().draws["y"].mean() == pytest.approx(16 / 6, abs=0.1)


@pytest.mark.parametrize("prior", [HalfT(2.0, 4), InverseGamma(2.5, 3), Gamma(1.5, 2)], ids=str)
def test_a_scale_priors_kernel_and_its_change_of_unit(prior):
    sd = np.array([0.3, 1.0, 7.0])
    assert np.ptp(prior.log_density(sd) - prior.log_kernel(sd)) < 1e-12
    np.testing.assert_allclose(
        prior.in_units_of(5).log_density(sd / 5), prior.log_density(sd) + np.log(5)
    )
