"""Modes, weights, evidence, sensitivity and prediction, against conjugate closed forms."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from cases import funnel, normal_model, poisson_model
from conftest import errors_of_moments, ignoring_convergence
from jax.scipy.stats import norm
from matplotlib import pyplot
from scipy import special, stats

import jbayes as jb

Y = np.array([2, 4, 3, 5, 1])
POSTERIOR = stats.gamma(16, scale=1 / 6)


def log_evidence(a, b, y=Y):
    posterior = special.gammaln(a + y.sum()) - (a + y.sum()) * np.log(b + len(y))
    return posterior - special.gammaln(a) + a * np.log(b) - special.gammaln(y + 1).sum()


def close(estimate, truth):
    return np.all(np.abs(estimate.value - truth) <= 4 * estimate.se + 1e-12)


@pytest.fixture(scope="module")
def fit():
    return jb.sample(poisson_model(), seed=1, target_ess=20_000)


def test_modes_on_both_scales():
    assert jb.optimize(poisson_model()).values["rate"] == pytest.approx(15 / 6, rel=1e-7)
    by_adam = jb.optimize(poisson_model(), optimizer=optax.adam(0.05), steps=3000)
    assert by_adam.values["rate"] == pytest.approx(15 / 6, rel=1e-4)
    normal = jb.laplace(poisson_model())
    assert normal.mean == pytest.approx(np.log(16 / 6)) and normal.covariance == pytest.approx(
        1 / 16
    )
    # Laplace's error here is Stirling's.
    assert log_evidence(1, 1) - normal.log_evidence == pytest.approx(1 / (12 * 16), rel=0.01)
    assert np.log(normal.sample(10_000, seed=1).draws["rate"]).std() == pytest.approx(
        0.25, abs=0.008
    )


def test_no_mode_is_not_passed_off_as_one():
    separated = jb.Model(lambda p, data: jax.nn.log_sigmoid(p["slope"]), {"slope": jb.real()})
    with pytest.warns(jb.ConvergenceWarning, match="No maximum"):
        assert not jb.optimize(separated).converged


def test_importance_sampling():
    weighted = jb.importance_sample(poisson_model(), seed=1)
    row = weighted.summary().loc["rate"]
    assert abs(row["mean"] - 16 / 6) < 4 * row["mcse"] and row["q97.5"] == pytest.approx(
        POSTERIOR.ppf(0.975), rel=0.02
    )
    assert close(weighted.log_evidence, log_evidence(1, 1)) and "Reliable" in repr(weighted)
    assert errors_of_moments(weighted.resample(seed=1), "rate", 16 / 6, 4 / 6).max() < 4
    with pytest.warns(jb.ConvergenceWarning, match="Pareto k"):
        jb.importance_sample(normal_model(np.zeros(3)), dist.Normal(0, 0.25), seed=1)
    with pytest.raises(jb.InputError, match="whole real line"):
        jb.importance_sample(poisson_model(), dist.Gamma(2, 1))


def test_rejection_sampling():
    assert (
        stats.kstest(
            jb.rejection_sample(poisson_model(), seed=1).draws["rate"][0], POSTERIOR.cdf
        ).pvalue
        > 1e-3
    )
    fit = jb.rejection_sample(normal_model(), dist.Normal(0, 2), log_bound=math.log(2), seed=1)
    assert fit.acceptance_rate == pytest.approx(0.5, abs=0.01)
    with pytest.raises(jb.InputError, match="too low"):
        jb.rejection_sample(normal_model(), dist.Normal(0, 2), log_bound=0.1, seed=1)
    with pytest.warns(jb.ConvergenceWarning, match="unbounded"):
        jb.rejection_sample(normal_model(), dist.Normal(0, 0.6), draws=100, seed=1)


@pytest.mark.slow
def test_evidence_and_its_error_are_calibrated():
    model = poisson_model(Y[:2] - 2)
    found = [
        jb.evidence(jb.sample(model, jb.RandomWalk(), chains=32, seed=s), seed=s) for s in range(30)
    ]
    errors = np.array([(e.value - log_evidence(1, 1, Y[:2] - 2)) / e.se for e in found])
    assert abs(errors.mean()) < 4 / 30**0.5 and 0.6 < errors.std() < 1.5


@pytest.mark.slow
def test_bayes_factors_need_proper_or_shared_priors(fit):
    other = jb.sample(poisson_model(a=10.0, b=1.0), seed=2)
    assert close(jb.bayes_factor(fit, other), log_evidence(1, 1) - log_evidence(10, 1))
    with pytest.raises(jb.InputError, match="different observations"):
        jb.bayes_factor(fit, jb.sample(poisson_model(Y + 1), seed=2))
    other.model.normalized = "a flat intercept"
    for call in (lambda: jb.evidence(other), lambda: jb.bayes_factor(fit, other)):
        with pytest.raises(jb.InputError, match="improper"):
            call()
    assert close(jb.bayes_factor(other, other), 0)
    with pytest.raises(jb.InputError, match="normalized=True"):
        jb.evidence(jb.sample(normal_model(), seed=1))


def test_sensitivity(fit):
    slopes = jb.sensitivity(fit, ["a", "b", "y"])
    assert list(slopes.value.columns[:3]) == ["a", "b", "y[0]"] and (slopes.se < 0.02).all(
        axis=None
    )
    assert close(slopes, np.array([1 / 6, -16 / 36, *[1 / 6] * 5]))
    explicit = jb.sensitivity(fit, "b", of=lambda p, data: data["b"] * p["rate"])
    assert close(explicit, 16 / 6 - 16 / 36)


@pytest.mark.parametrize("upper", [0.5, 50.0])
def test_sensitivity_to_a_bound_is_refused(upper):
    def log_density(p, data):
        return jnp.where(p["x"] < data["upper"], norm.logpdf(p["x"], 0, data["sd"]), -jnp.inf)

    fit = jb.sample(jb.Model(log_density, {"x": jb.real()}, {"upper": upper, "sd": 1.0}), seed=1)
    with pytest.raises(jb.InputError, match="bound of the support"):
        jb.sensitivity(fit, "upper")
    means = [stats.truncnorm.mean(-np.inf, upper / sd, scale=sd) for sd in (0.9999, 1.0001)]
    assert close(jb.sensitivity(fit, "sd"), np.diff(means) / 0.0002)


def test_functions_events_and_averages(fit):
    row = fit.derive(lambda p: {"wait": 1 / p["rate"]}).summary().loc["wait"]
    assert abs(row["mean"] - 6 / 15) < 4 * row["mcse"]
    assert close(fit.probability(lambda p: p["rate"] > 3), POSTERIOR.sf(3))
    zero = fit.average(lambda p, data: jnp.exp(-p["rate"]))
    assert (
        close(zero, (6 / 7) ** 16)
        and zero.se < fit.predict().probability(lambda p: p["y"][0] == 0).se / 2
    )
    with ignoring_convergence():
        assert (
            not jb.sample(funnel(), jb.RandomWalk(), draws=5, warmup=5)
            .derive(lambda p: p["v"] > -99)
            .converged
        )


def test_predictions(fit):
    predictive = stats.nbinom(16, 6 / 7)
    future = fit.predict({"y": np.zeros(())})
    assert errors_of_moments(future, "y", predictive.mean(), predictive.std()).max() < 4
    assert close(fit.predictive_density({"y": [0.0, 3.0, 9.0]}), predictive.pmf([0, 3, 9]))
    prior = jb.prior_predictive(poisson_model(a=4.0, b=2.0), 20_000, seed=1)
    assert close(prior.probability(lambda p: p["y"][0] == 0), (2 / 3) ** 4)


def test_dic_and_loo(fit):
    def deviance(rate):
        return -2 * stats.poisson.logpmf(Y, rate).sum()

    mean = POSTERIOR.expect(deviance)
    assert fit.dic().mean_deviance == pytest.approx(mean, abs=0.05)
    assert fit.dic().p_d == pytest.approx(
        POSTERIOR.expect(lambda r: (deviance(r) - mean) ** 2) / 2, rel=0.15
    )
    loo = fit.loo()
    exact = stats.nbinom.logpmf(Y, 16 - Y, 5 / 6).sum()
    assert (loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo) == pytest.approx(exact, abs=0.05)


def test_plots_draw_a_bounded_number_of_lines():
    fit = jb.sample(poisson_model(), chains=2000, draws=20, keep_warmup=True, seed=1)
    trace = fit.plot_trace().axes[0]
    assert len(trace.lines) == 5 and trace.lines[0].get_xdata()[0] == -fit.info["warmup"]
    lags = fit.plot_autocorrelation().axes[0].collections[0].get_segments()
    assert lags[0][1, 1] == pytest.approx(1, abs=1e-4) and abs(lags[10][1, 1]) < 0.05
    heights, edges, _ = fit.plot_density().axes[0].patches[0].get_data()
    assert np.abs(heights - np.diff(POSTERIOR.cdf(edges)) / np.diff(edges)).max() < 0.08
    assert len(fit.derive(lambda p: p["rate"] ** jnp.array([1, 2, -1])).plot_pairs().axes) == 6
    assert np.array_equal(fit.plot_predictive().axes[1].lines[1].get_ydata(), np.sort(Y))
    pyplot.close("all")


def test_sensitivity_to_a_response_that_the_density_holds_as_statistics():
    X, y = np.random.default_rng(0).normal(size=(30, 2)), np.random.default_rng(1).normal(size=30)
    model = jb.models.linear(X, y, intercept=False)
    found = jb.sensitivity(jb.exact(model).sample(20_000, seed=1), "y", "beta")
    assert (np.abs(found.value - np.linalg.pinv(X)) < 4.5 * found.se).all(axis=None)
    idle = jb.Model(lambda p, data: -(p["x"] ** 2), {"x": jb.real()}, {"unused": 1.0})
    with pytest.raises(jb.InputError, match="never reads unused"):
        jb.sensitivity(jb.Fit.of_independent({"x": y}, idle, "draws"), "unused")
