"""The Gibbs samplers and log densities of linear models, against each other and the closed form."""

import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from benchmarks.regression import worked_example
from regression_cases import assert_agrees, reference, simulated
from scipy import integrate, stats

import jbayes as jb
from jbayes import priors
from jbayes.models.linear import gibbs

TABLE = simulated()
PROPER = {"intercept": (0, 1), "precision": (3, 2)}
CONJUGATE = priors.ConjugateNormal(mean=[0.5, 0, 0], scale=[1, 0.5, 0.3], precision=(3, 2))
INDEPENDENT = priors.IndependentNormal(mean=[0.5, 0, 0], sd=[1, 0.5, 0.3], precision=(3, 2))
REPLICATES = 1500


def linear(table=TABLE, **options):
    return jb.models.linear("y ~ a + b", table, **options)


def more_rows(data):
    form = data["canonical"]
    return data | {"canonical": form.replace(rows=form.rows + 3)}


def stronger_prior(data):
    form = data["canonical"]
    return data | {"canonical": form.replace(weight=3 * form.weight)}


def wider_g(data):
    form = data["canonical"]
    return data | {
        "canonical": form.replace(mixing=form.mixing.replace(scale=3 * form.mixing.scale))
    }


def lighter_tails(data):
    return data | {"nu": 10 * data["nu"]}


def no_censoring(data):
    return data | {"censored": 1e3 * data["censored"]}


@pytest.mark.parametrize(
    ("options", "blocks", "spoil"),
    [
        ({"prior": priors.ZellnerSiow(mean=1, **PROPER)}, "joint", wider_g),
        ({"prior": priors.HyperGOverN(4, **PROPER)}, "single", wider_g),
        ({"prior": CONJUGATE}, [["Intercept", "b"]], more_rows),
        ({"prior": priors.G(2, **PROPER)}, "joint", stronger_prior),
        ({"prior": INDEPENDENT}, "joint", stronger_prior),
        ({"prior": CONJUGATE, "errors": "t", "nu": 2}, "joint", lighter_tails),
        ({"prior": INDEPENDENT, "censored": (-0.5, 1.5)}, "joint", no_censoring),
        (
            {"prior": CONJUGATE, "censored": (0.1, None), "errors": "t", "nu": 3},
            "joint",
            no_censoring,
        ),
    ],
)
@pytest.mark.slow
def test_sweeps_keep_the_joint_distribution(options, blocks, spoil):
    """From (parameters, data) drawn jointly, right conditionals change no expectation."""
    model = linear(TABLE[:6], **options)
    keys = jax.random.split(jax.random.key(1), (3, REPLICATES))

    @jax.jit
    @jax.vmap
    def draw_jointly(first, second):
        p = model.sample_prior(first, model.data)
        return p, model.simulate(second, p, model.data)["y"]

    start, ys = draw_jointly(keys[0], keys[1])
    datasets = [model.with_data({"y": y}).data for y in np.asarray(ys)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *datasets)
    sampler, start = model.gibbs(blocks), jax.tree.map(np.asarray, start)
    if "w" in getattr(sampler, "latent", model.space).names:
        start["w"] = weights_given(start, stacked)

    @jax.jit
    @jax.vmap
    def run(key, p, data):
        def sweep(p, key):
            if isinstance(sampler, gibbs.JointGibbs):
                one_chain, target = (
                    jax.tree.map(lambda x: x[..., None], p),
                    SimpleNamespace(data=data),
                )
                moved = sampler.step(key, one_chain, target, (), jb.Clock())[0]
                return jax.tree.map(lambda x: x[..., 0], moved), None
            for index, block in enumerate(sampler.blocks):
                new = block.update(jax.random.fold_in(key, index), p, data)
                p = p | (new if isinstance(new, dict) else {block.names[0]: new})
            return p, None

        return jax.lax.scan(sweep, p, jax.random.split(key, 5))[0]

    def statistics(p):
        p = jax.tree.map(np.asarray, p)
        errors = (ys - p["beta"] @ model.data["X"].T) / p["sigma"][:, None]
        scales = [np.log(p[name]) for name in ("sigma", "g") if name in p]
        each = np.c_[np.arcsinh(p["beta"]), np.transpose(scales), np.arcsinh(errors)]
        return np.c_[each, each**2]

    def worst(data):
        change = statistics(run(keys[2], start, data)) - statistics(start)
        return np.abs(change.mean(0) / stats.sem(change)).max()

    assert worst(stacked) < 4 < 6 < worst(spoil(stacked))


def weights_given(p, data):
    """Weights of t(3) errors given responses that are censored below, by rejection."""
    generator = np.random.default_rng(0)
    errors = (data["y"] - p["beta"] @ data["X"][0].T) / p["sigma"][:, None]
    hidden = stats.t.ppf(generator.random(errors.shape) * stats.t.cdf(errors, 3), 3)
    errors = np.where(data["y"] <= data["censored"][:, 0], hidden, errors)
    return generator.gamma(2, 2 / (3 + errors**2))


@pytest.mark.parametrize("sampler", [None, jb.NUTS()])
@pytest.mark.slow
def test_zellner_siow_table_by_mcmc(sampler):
    for options in ({}, {"intercept": (0, 1e6), "precision": (0.001, 0.001)}):
        model = jb.models.linear("y ~ x", worked_example(), prior=priors.ZellnerSiow(**options))
        fit = jb.sample(model, sampler, seed=1, target_ess=10_000)
        assert_agrees(fit, jb.exact(model).summary())
        assert np.isnan(fit.summary()["mean"]["g"])


def test_flat_prior_conditional_of_the_variance():
    model, beta = linear(prior=priors.Flat()), np.array([1.0, 1, -0.5])
    squares = ((model.data["y"] - model.data["X"] @ beta) ** 2).sum()
    keys = jax.random.split(jax.random.key(0), 400_000)
    draws = jax.jit(jax.vmap(lambda key: gibbs.draw_sigma(key, {"beta": beta}, model.data) ** 2))(
        keys
    )
    assert np.var(draws) == pytest.approx(2 * squares**2 / (21**2 * 19), rel=0.025)  # 5 errors


def test_log_density_has_every_constant():
    p = {"beta": np.array([0.3, 0.5, -0.2]), "sigma": 0.9, "g": 11.0}
    model = linear(prior=priors.HyperG(4, mean=[1, -1], intercept=(2, 5), precision=(3, 2)))
    X, y = model.data["X"], model.data["y"]
    centred = X[:, 1:] - X[:, 1:].mean(0)
    cov = 11 * 0.81 * np.linalg.inv(centred.T @ centred)
    expected = (
        stats.norm.logpdf(y, X @ p["beta"], 0.9).sum()
        + stats.norm.logpdf(X.mean(0) @ p["beta"], 2, 0.9 * 5**0.5)
        + stats.multivariate_normal.logpdf(p["beta"][1:], [1, -1], cov)
        + stats.gamma.logpdf(1 / 0.81, 3, scale=0.5)
        + np.log(2 / 0.9**3)
        + stats.lomax.logpdf(11, 1)
    )
    assert jax.jit(model.log_density)(p, model.data) == pytest.approx(expected)
    assert (
        model.normalized is True
        and linear(prior=priors.G()).normalized == "flat intercept, 1/sigma"
    )


@pytest.mark.slow
@pytest.mark.parametrize("errors", ["normal", "t"])
def test_likelihood_with_limits(errors):
    p, y = {"beta": np.array([0.3, 0.5, -0.2]), "sigma": 0.9, "nu": 3.5}, TABLE["y"].to_numpy()
    mean = linear().data["X"] @ p["beta"]
    law = stats.t(3.5, mean, 0.9) if errors == "t" else stats.norm(mean, 0.9)
    high = np.where(np.arange(25) % 2, 9, np.nan)
    truncated = linear(TABLE.assign(high=high), errors=errors, truncated=(-5, "high"))
    mass = law.cdf(np.nan_to_num(high, nan=np.inf)) - law.cdf(-5)
    censored = linear(errors=errors, censored=(-1, 0.5))
    inside = np.select([y <= -1, y >= 0.5], [law.logcdf(-1), law.logsf(0.5)], law.logpdf(y))
    for model, expected in ((truncated, law.logpdf(y) - np.log(mass)), (censored, inside)):
        np.testing.assert_allclose(jax.jit(model.log_likelihood)(p, model.data), expected)
        theta, function = np.full(model.size, 0.2), jax.jit(jax.value_and_grad(model.log_posterior))
        steps = 1e-5 * np.eye(model.size)
        slopes = [(function(theta + h)[0] - function(theta - h)[0]) / 2e-5 for h in steps]
        np.testing.assert_allclose(function(theta)[1], slopes, rtol=1e-5, atol=1e-6)
    drawn = jax.jit(truncated.simulate)(jax.random.key(0), p, far_limits(truncated))["y"]
    law = stats.t(3.5, 0.3, 0.9) if errors == "t" else stats.norm(0.3, 0.9)
    assert stats.kstest(drawn, lambda x: 1 - law.sf(x) / law.sf(10)).pvalue > 0.001


def far_limits(model):
    return model.data | {"X": np.eye(3)[[0] * 2000], "truncated": np.tile([[10], [np.inf]], 2000)}


def test_weight_of_a_censored_record():
    model = linear(errors="t", nu=4, censored=(None, 0.5))
    p = {"beta": np.array([-1.0, 0, 0]), "sigma": 0.5}
    found = jax.jit(model.derived)(p, model.data)["weight"][TABLE["y"].argmax()]
    total = integrate.quad(lambda e: stats.t.pdf(e, 4) * 5 / (4 + e**2), 3, np.inf)[0]
    assert found == pytest.approx(total / stats.t.sf(3, 4))


@pytest.mark.parametrize("blocks", ["joint", "single"])
@pytest.mark.slow
def test_missing_responses_match_the_closed_form(blocks):
    gappy = TABLE.assign(y=TABLE["y"].mask(TABLE.index.isin([3, 8])))
    model = linear(gappy, prior=priors.HyperG(mean=[1, 0]))
    fit = jb.sample(model, model.gibbs(blocks), seed=2, target_ess=4000)
    assert_agrees(fit, jb.exact(model).summary())
    assert "missing in 2 of 25" in repr(fit)


def test_other_data_in_other_units_compile_nothing(compilations):
    prior = priors.ZellnerSiow()
    jb.sample(linear(prior=prior), seed=1, draws=100)
    compilations.clear()
    other = simulated(seed=3).eval("a = a + 1e9").eval("y = 1e-6 * y")
    model = linear(other, prior=prior)
    fit = jb.sample(model, seed=1, draws=100)
    assert not compilations
    assert_agrees(fit, jb.exact(model).summary())


def test_gibbs_finds_the_far_mode_when_an_independent_prior_conflicts_with_the_data():
    model = linear(TABLE.assign(y=TABLE["y"] + 1000), prior=priors.IndependentNormal(sd=10))
    expected = jb.exact(model).summary()
    assert expected["q2.5"]["sigma"] > 500
    assert_agrees(jb.sample(model, seed=3), expected)


@pytest.mark.slow
def test_t_errors_with_learnt_nu_agree_by_gibbs_and_hmc_and_mark_the_outlier():
    table = TABLE.assign(y=TABLE["y"].mask(TABLE.index == 3) + 8 * (TABLE.index == 7))
    model = linear(table, errors="t")
    fit = jb.sample(model, model.gibbs(), seed=4, target_ess=3000)
    other = jb.sample(model, seed=4, target_ess=3000)
    assert_agrees(fit, other.summary(["beta", "sigma", "nu", "y_missing"]))
    weights = fit.summary("weight")["mean"]
    assert weights.idxmin() == "weight[7]" and weights.min() < 0.1


@pytest.mark.slow
def test_batched_factorisations_on_every_core_do_not_deadlock():
    script = (
        "import numpy as np, jbayes as jb; X = np.random.default_rng(0).normal(size=(200, 61));"
        "model = jb.models.linear(X[:, 1:], X[:, 0], errors='t', nu=4);"
        "assert jb.sample(model, seed=1).converged"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=300).returncode == 0


@pytest.mark.slow
def test_truncated_regression_undoes_the_bias():
    table = simulated(1500).query("y > -0.2")
    model = jb.models.linear("y ~ a + b + group", table, truncated=(-0.2, None))
    slope = jb.sample(model, seed=5).summary().loc["beta[a]"]
    naive = jb.exact(jb.models.linear("y ~ a + b + group", table)).summary().loc["beta[a]"]
    assert naive["q97.5"] < 0.6 and abs(slope["mean"] - 0.8) < 3 * slope["sd"] < 0.2


def test_stackloss_with_t_errors_matches_bugs():
    table, published = reference("stackloss")
    prior = priors.IndependentNormal(sd=1e5**0.5, precision=(0.001, 0.001))
    formula = "stack.loss ~ scale(Air.Flow) + scale(Water.Temp) + scale(Acid.Conc.)"
    fit = jb.sample(jb.models.linear(formula, table, prior=prior, errors="t", nu=4), seed=6)
    found = fit.summary("beta")[["mean", "mcse"]].to_numpy()[1:]
    for (mean, error), name in zip(found, ["beta[1]", "beta[2]", "beta[3]"], strict=True):
        theirs = published["bugs"]["t4"][name]
        assert abs(mean - theirs["mean"]) < 4 * np.hypot(error, theirs["mc_error"])


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [None, jb.NUTS()])
@pytest.mark.parametrize(
    "prior",
    [
        priors.Jeffreys(),
        priors.Flat(),
        CONJUGATE,
        INDEPENDENT,
        priors.IndependentNormal(sd={"a": 0.1}),
        priors.G(5, mean=1),
        priors.PartitionedG({"b": np.inf, "a": 2}, mean=[2, 0]),
        priors.EmpiricalBayesG(),
        priors.HyperG(),
        priors.HyperGOverN(),
    ],
)
def test_every_prior_by_every_route(prior, sampler):
    model = linear(prior=prior)
    assert_agrees(jb.sample(model, sampler, seed=7, target_ess=10_000), jb.exact(model).summary())


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"errors": "t", "nu": 4}, {"errors": "t"}])
def test_censoring_by_two_routes(options):
    model = linear(censored=(-1.2, 0.8), **options)
    other = jb.sample(model, jb.AdaptiveMetropolis(), seed=8, target_ess=5000)
    assert_agrees(jb.sample(model, seed=8, target_ess=5000), other.summary(list(model.params)))
