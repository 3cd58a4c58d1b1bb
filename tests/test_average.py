"""Model averaging, against published values and against fitting each model in turn."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
from regression_cases import reference, simulated
from scipy import special, stats

import jbayes as jb
from jbayes import priors
from jbayes.models.averaging import enumeration
from jbayes.models.averaging.scores import score_of

TABLE = simulated().assign(c=np.cos(np.arange(25)))
NEW = TABLE[:3].assign(a=[-3, 0, 3])
TERMS = ["a", "b", "group", "c"]


def one_by_one(prior_of, terms=TERMS, always="1"):
    """Each model's terms, its exact posterior and its probability under a uniform prior."""
    models = [m for k in range(len(terms) + 1) for m in itertools.combinations(terms, k)]
    fits = [
        jb.exact(jb.models.linear("y ~ " + "+".join([always, *m]), TABLE, prior=prior_of(m)))
        for m in models
    ]
    return models, fits, special.softmax([fit.log_marginal for fit in fits])


def mixed(weights, tables, index):
    means, sds = (
        np.array([t[c].reindex(index, fill_value=0) for t in tables]) for c in ("mean", "sd")
    )
    mean = weights @ means
    return np.c_[mean, np.sqrt(weights @ (sds**2 + (means - mean) ** 2))]


@pytest.mark.parametrize(
    "prior",
    [
        priors.G(9),
        priors.ZellnerSiow(),
        priors.HyperG(),
        priors.HyperGOverN(4),
        priors.EmpiricalBayesG(),
    ],
)
def test_enumeration_equals_fitting_each_model(prior, monkeypatch):
    monkeypatch.setattr(enumeration, "trunk_depth", lambda _: 2)
    result = jb.average("y ~ .", TABLE, prior=prior, model_prior="uniform")
    models, fits, weights = one_by_one(lambda _: prior)
    table, best = result.summary(), result.best(16).set_index("terms")["probability"]
    np.testing.assert_allclose([best[m] for m in models], weights, rtol=1e-6)
    np.testing.assert_allclose(
        result.inclusion, weights @ [[t in m for t in TERMS] for m in models], 1e-6
    )
    np.testing.assert_allclose(result.sizes, np.bincount([len(m) for m in models], weights), 1e-6)
    expected = mixed(weights, [fit.summary() for fit in fits], table.index)
    np.testing.assert_allclose(table[["mean", "sd"]], expected, rtol=1e-6)
    predicted = result.predict(NEW)
    expected = mixed(weights, [fit.predict(NEW) for fit in fits], NEW.index)
    np.testing.assert_allclose(predicted[["mean", "sd"]], expected, rtol=1e-6)
    laws = [fit.predictive(NEW) for fit in fits]
    below = weights @ [law.cdf(predicted["q97.5"].to_numpy()) for law in laws]
    np.testing.assert_allclose(below, 0.975, atol=4 * math.sqrt(0.025 / 20_000))
    drawn = result.sample(20_000, seed=1).summary("beta")
    assert ((drawn["mean"] - table["mean"]).abs() < 4.5 * drawn["mcse"]).all()


def test_terms_that_are_always_in_have_a_flat_prior():
    result = jb.average("y ~ .", TABLE, prior=priors.G(9), model_prior=0.5, always="group")
    blocks = {"group": math.inf}
    _, fits, weights = one_by_one(
        lambda m: priors.PartitionedG(blocks | ({m: 9} if m else {})), ["a", "b", "c"], "group"
    )
    expected = mixed(weights, [fit.summary() for fit in fits], result.summary().index)
    np.testing.assert_allclose(result.summary()[["mean", "sd"]], expected)
    assert list(result.inclusion.index) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("given", "law"), [(0.2, stats.binom(4, 0.2)), ((2, 3), stats.betabinom(4, 2, 3))]
)
def test_data_that_say_nothing_leave_the_model_prior(given, law):
    result = jb.average("y ~ .", TABLE, prior=priors.G(1e-12), model_prior=given)
    np.testing.assert_allclose(result.sizes, law.pmf(range(5)))


def test_hald():
    table, published = reference("hald")
    result, bas = jb.average("y ~ .", table, prior=priors.G(13)), published["bas"]
    np.testing.assert_allclose(result.inclusion, bas["pip"], atol=1e-6, rtol=0)
    assert result.best()["terms"].map(list).tolist() == bas["top5_models"]
    np.testing.assert_allclose(result.best()["log_bayes_factor"], bas["top5_logmarg"], atol=1e-5)
    means = bas["posterior_mean_intercept_first"][1:]
    np.testing.assert_allclose(result.summary()["mean"][1:], means, atol=1e-4)
    for terms in jb.average("y ~ .", table).best(15)["terms"]:
        model = jb.models.linear(
            "y ~ " + "+".join(terms or ["x3"]), table, prior=priors.ZellnerSiow()
        )
        assert 0 < jb.exact(model).shrinkage < 1


def test_attitude():
    table, published = reference("attitude")
    result = jb.average("rating ~ .", table, prior=priors.G(), model_prior="uniform")
    np.testing.assert_allclose(result.inclusion, published["pip"], atol=1e-6, rtol=0)
    np.testing.assert_allclose(result.summary()["mean"][1:], published["posterior_mean"], atol=1e-8)


@pytest.mark.parametrize(
    ("prior", "key"),
    [(priors.ZellnerSiow(), "zellner_siow_gauss_laguerre"), (priors.HyperG(3), "liang_g1")],
)
def test_uscrime(prior, key):
    table, published = reference("uscrime")
    table = np.log(table.drop(columns=["So", "y"])).join(table[["So", "y"]])
    found = jb.average("y ~ .", table, prior=prior, model_prior="uniform").inclusion
    assert (found - pd.Series(published["blma_tests"]["pip"][key])).abs().max(skipna=False) < 1e-6


@pytest.mark.parametrize("prior", [priors.ZellnerSiow(), priors.HyperG(2.1), priors.HyperGOverN()])
@pytest.mark.parametrize(("rows", "width", "noise"), [(6, 1, 1), (400, 150, 30), (20_000, 2, 1e-4)])
def test_tables_of_mixed_g_hold_at_the_extremes(prior, rows, width, noise):
    generator = np.random.default_rng(0)
    X = generator.normal(size=(rows, width))
    y = X.sum(1) + noise * generator.normal(size=rows)
    posterior = jb.exact(jb.models.linear(X, y, prior=prior))
    unexplained = np.array(posterior.model.data["canonical"].residual / (rows * y.var()))
    score = score_of(prior, rows, rows - 1, width, unexplained)
    assert score.log_factor(width, unexplained) == pytest.approx(
        posterior.log_bayes_factor, abs=1e-5
    )
    assert 1 - score.slack(width, unexplained)[0] == pytest.approx(posterior.shrinkage, abs=1e-5)


def test_models_with_identical_predictors_get_no_weight():
    result = jb.average("y ~ a + twin + b + one", TABLE.assign(twin=TABLE["a"] * 1e6, one=7.0))
    assert result.inclusion["a"] == pytest.approx(result.inclusion["twin"])
    assert result.inclusion["one"] == 0 and len(result.best(16)) == 6
    assert "10 have collinear columns" in repr(result)


def test_chains_agree_with_enumeration_over_twins_factors_and_more_columns_than_rows():
    generator = np.random.default_rng(1)
    table = simulated(14).join(
        pd.DataFrame(generator.normal(size=(14, 9)), columns=list("klmnopqrs"))
    )
    table = table.assign(y=table["y"] + 3 * table["a"], twin=table["a"])
    exact = jb.average("y ~ .", table, model_prior=0.3)
    found = jb.average("y ~ .", table, model_prior=0.3, method="mcmc", seed=1, tolerance=0.004)
    assert found.converged and found.mcse.max() < 0.004
    assert ((found.inclusion - exact.inclusion).abs() < 4.5 * found.mcse).all()
    gaps = (found.summary() - exact.summary()).div(exact.summary()["sd"], axis=0)
    assert gaps[["mean", "sd"]].abs().max(axis=None) < 0.08
    np.testing.assert_allclose(found.best()["probability"], exact.best()["probability"], 0.03)
    with pytest.warns(jb.ConvergenceWarning, match="above the tolerance"):
        options = {"tolerance": 1e-6, "max_time": 0.01}
        assert "NOT CONVERGED" in repr(jb.average("y ~ .", table, method="mcmc", seed=1, **options))


@pytest.mark.slow
def test_fls():
    table, published = reference("fls")
    options = {"prior": priors.G(1681), "model_prior": "uniform"}
    first, second = (jb.average("y ~ . - country", table, seed=s, **options) for s in (1, 2))
    assert (first.inclusion - second.inclusion).abs().max() < 0.01
    rough = pd.Series(published["pip"])
    np.testing.assert_allclose(first.inclusion[rough.index], rough, atol=0.04)
    best, names = first.best(50).set_index("terms")["probability"], first.inclusion.index
    bits = (
        [bit == "1" for bit in f"{int(code, 16):041b}"] for code in published["top5_models_hex"]
    )
    ratios = np.array([best[tuple(names[b])] for b in bits])
    ratios /= published["top5_pmp_exact_only_ratios_are_exact"]
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-5)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TABLE, {"prior": priors.Jeffreys()}, "prior must be"),
        (TABLE, {"prior": priors.G(mean=1)}, "no mean"),
        (TABLE, {"model_prior": 1.5}, "between 0 and 1"),
        (TABLE, {"always": TERMS}, "not always in"),
        (TABLE.assign(y=TABLE["a"] - TABLE["b"]), {}, "perfectly by a, b,"),
        (TABLE.assign(y=2.0), {}, "perfectly"),
        (
            TABLE.assign(**{f"x{i}": TABLE["a"] for i in range(40)}),
            {"method": "enumerate"},
            "too many",
        ),
    ],
)
def test_bad_input(table, options, message):
    with pytest.raises(jb.InputError, match=message):
        jb.average("y ~ .", table, **options)
