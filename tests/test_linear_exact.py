"""The closed forms of linear models, against other libraries, dense formulas and tables."""

import math

import jax
import numpy as np
import pandas as pd
import pytest
from benchmarks.regression import worked_example
from regression_cases import reference, simulated
from scipy import integrate, stats

import jbayes as jb
from jbayes import priors

TABLE = simulated()
X, Y = np.c_[np.ones(25), TABLE[["a", "b"]]], TABLE["y"].to_numpy()
CENTRED = X[:, 1:] - X[:, 1:].mean(0)
BETA, (RESIDUAL,) = np.linalg.lstsq(X, Y)[:2]
TOTAL = 25 * Y.var()


def exact(prior=None, table=TABLE, formula="y ~ a + b"):
    return jb.exact(jb.models.linear(formula, table, prior=prior))


def test_jeffreys_intervals_are_confidence_intervals():
    from statsmodels.formula.api import ols

    formula, new = "y ~ group + a * b", simulated(4, seed=1)
    ours, theirs = exact(formula=formula), ols(formula, TABLE).fit()
    ends, frame = ["q2.5", "q97.5"], theirs.get_prediction(new).summary_frame()
    np.testing.assert_allclose(ours.summary("beta")[ends], theirs.conf_int(), rtol=1e-10)
    np.testing.assert_allclose(ours.predict(new)[ends], frame[["obs_ci_lower", "obs_ci_upper"]])
    np.testing.assert_allclose(ours.fitted(new)[ends], frame[["mean_ci_lower", "mean_ci_upper"]])
    difference, test = ours.combination({"a": 1, "b": -1}, prob=0.9), theirs.t_test("a - b")
    np.testing.assert_allclose(difference[["q5", "q95"]], test.conf_int(0.1))
    assert difference["p_positive"][0] == pytest.approx(stats.t.cdf(test.tvalue.item(), 19))
    np.testing.assert_allclose(ours.residuals()["mean"], theirs.resid)
    leverage = theirs.get_influence().hat_matrix_diag
    np.testing.assert_allclose(ours.residuals()["sd"] ** 2, leverage * theirs.ssr / 17)


@pytest.mark.parametrize(("k", "df"), [(0, 20), (0.5, 21), (1, 22)])
def test_reference_family(k, df):
    posterior = exact(priors.Reference(k))
    table = posterior.summary()
    scale = np.sqrt(RESIDUAL / df * np.diag(np.linalg.inv(X.T @ X)))
    np.testing.assert_allclose(table["q97.5"][:3], stats.t.ppf(0.975, df, BETA, scale))
    mean, sd, median = table.loc["sigma", ["mean", "sd", "q50"]]
    assert mean**2 + sd**2 == pytest.approx(RESIDUAL / (df - 2))
    assert median**2 == pytest.approx(RESIDUAL / stats.chi2.median(df))
    variances = posterior.draw(np.random.default_rng(0), 400_000)["sigma"] ** 2
    expected = 2 * RESIDUAL**2 / ((df - 2) ** 2 * (df - 4))
    assert variances.var() == pytest.approx(expected, rel=0.025)  # 5 standard errors


def test_moments_that_do_not_exist_are_nan():
    assert exact(table=TABLE[:4]).summary()[["mean", "sd"]].isna().all(axis=None)
    assert exact(table=TABLE[:5]).summary().isna().sum().tolist() == [0, 4, 0, 0, 0]


@pytest.mark.parametrize(
    ("name", "degree", "digits"),
    [("Longley", 0, 9), ("Norris", 1, 9), ("Pontius", 2, 9), ("Filip", 10, 6), ("Wampler4", 5, 7)],
)
def test_nist(name, degree, digits):
    table, certified = reference("nist", f"{name}.certified.json", name)
    formula = "y ~ " + (" + ".join(f"I(x^{k + 1})" for k in range(degree)) or ".")
    summary, df = exact(None, table, formula).summary(), len(table) - len(certified["coef"])
    sds = np.array(certified["coef_sd"]) * math.sqrt(df / (df - 2))
    np.testing.assert_allclose(summary["mean"][:-1], certified["coef"], rtol=10.0**-digits)
    np.testing.assert_allclose(summary["sd"][:-1], sds, rtol=10.0**-digits)


@pytest.mark.parametrize("name", ["Wampler1", "Wampler2"])
def test_nist_perfect_fits_are_refused(name):
    table, _ = reference("nist", f"{name}.certified.json", name)
    with pytest.raises(jb.InputError, match="perfectly"):
        exact(None, table, "y ~ x + I(x^2) + I(x^3) + I(x^4) + I(x^5)")


def test_worked_example():
    table = worked_example()
    intervals = exact(None, table, "y ~ x").summary("beta")[["q2.5", "q97.5"]]
    expected = [[-0.3985359, 0.2048303], [2.7945824, 3.4555162]]
    np.testing.assert_allclose(intervals, expected, atol=2e-7)


@pytest.mark.parametrize(
    ("options", "moments", "g", "deviance"),
    [
        ({}, [3.10802, 0.17065, 0.84258, 0.11896], [46.24, 275.1, 7718], [73.45, 3.56, 77.01]),
        (
            {"intercept": (0, 1e6), "precision": (0.001, 0.001)},
            [3.10861, 0.16736, 0.82673, 0.11449],
            [48.01, 284.7, 7980],
            [73.32, 3.30, 76.62],
        ),
    ],
)
def test_zellner_siow_table(options, moments, g, deviance):
    table = worked_example()
    posterior = exact(priors.ZellnerSiow(**options), table, "y ~ x")
    summary = posterior.summary()
    found = summary.loc[["beta[x]", "sigma"], ["mean", "sd"]].to_numpy().ravel()
    np.testing.assert_allclose(found, moments, atol=6e-6)
    np.testing.assert_allclose(summary.loc["g"], [np.nan, np.nan, *g], rtol=2e-4)
    draws = posterior.draw(np.random.default_rng(1), 300_000)
    means = draws["beta"] @ posterior.model.data["X"].T
    each = -2 * stats.norm.logpdf(table["y"].to_numpy(), means, draws["sigma"][:, None]).sum(1)
    found = [each.mean(), each.var() / 2, each.mean() + each.var() / 2]
    np.testing.assert_allclose(found, deviance, atol=0.08)  # 4 standard errors


def test_published_highest_density_intervals():
    prior = priors.ZellnerSiow(intercept=(0, 1e6), precision=(0.001, 0.001))
    found = exact(prior, worked_example(), "y ~ x").sample(40_000, seed=1).hpd()
    np.testing.assert_allclose(found.iloc[1:3], [[2.78, 3.45], [0.617, 1.050]], atol=0.02)


def log_bayes_factor(g, unexplained=RESIDUAL / TOTAL, rows=25, slopes=2):
    return (rows - 1 - slopes) / 2 * np.log1p(g) - (rows - 1) / 2 * np.log1p(g * unexplained)


def test_g_prior_is_extra_records():
    posterior = exact(priors.G(7))
    extra = np.c_[np.zeros(2), np.linalg.cholesky(CENTRED.T @ CENTRED).T / math.sqrt(7)]
    records = jb.models.linear(np.r_[X, extra], np.r_[Y, 0, 0], intercept=False)
    np.testing.assert_allclose(posterior.summary(), jb.exact(records).summary())
    assert posterior.log_bayes_factor == pytest.approx(log_bayes_factor(7))
    assert posterior.shrinkage == pytest.approx(7 / 8)


def test_g_prior_with_a_mean():
    mean = np.array([1.0, -1.0])
    posterior, gap = exact(priors.G(4, mean={"b": -1, "a": 1})), BETA[1:] - mean
    table, squares = posterior.summary(), RESIDUAL + gap @ CENTRED.T @ CENTRED @ gap / 5
    np.testing.assert_allclose(table["mean"][1:3], 0.8 * BETA[1:] + 0.2 * mean)
    assert table["q50"]["sigma"] ** 2 == pytest.approx(squares / stats.chi2.median(24))
    assert posterior.log_bayes_factor == pytest.approx(-np.log(5) - 12 * np.log(squares / TOTAL))


def test_a_flat_block_takes_its_dimension_away_and_a_huge_g_does_not():
    left = CENTRED[:, 0] - CENTRED[:, 1] * np.polyfit(X[:, 2], X[:, 1], 1)[0]
    squares = RESIDUAL + BETA[1] ** 2 * (left @ left) / 4
    for g, df in ((math.inf, 23), (1e14, 24)):
        table = exact(priors.PartitionedG({"b": g, "a": 3})).summary()
        assert table["mean"]["beta[a]"] == pytest.approx(0.75 * BETA[1])
        assert table["q50"]["sigma"] ** 2 == pytest.approx(squares / stats.chi2.median(df))


@pytest.mark.parametrize(
    ("prior", "density"),
    [
        (priors.ZellnerSiow(), stats.invgamma(0.5, scale=12.5).pdf),
        (priors.HyperG(2.2), stats.lomax(0.1).pdf),
        (priors.HyperGOverN(), stats.lomax(0.5, scale=25).pdf),
    ],
)
def test_mixtures_of_g_against_adaptive_quadrature(prior, density):
    def moment(function, high=330):
        def integrand(t):
            g = math.exp(t)
            return function(g) * g * density(g) * math.exp(log_bayes_factor(g))

        return integrate.quad(integrand, -30, high, points=[0, 3, 6], limit=200)[0]

    posterior, total = exact(prior), moment(lambda g: 1)
    table = posterior.summary()
    assert posterior.log_bayes_factor == pytest.approx(math.log(total), abs=1e-8)
    assert posterior.shrinkage == pytest.approx(moment(lambda g: g / (1 + g)) / total)
    assert table["mean"]["g"] == pytest.approx(moment(lambda g: g) / total)
    assert math.isnan(table["sd"]["g"])
    below = moment(lambda g: 1, math.log(table["q97.5"]["g"])) / total
    assert below == pytest.approx(0.975, abs=1e-6)


def test_empirical_bayes_maximises_the_bayes_factor():
    g = exact(priors.EmpiricalBayesG()).model.g
    assert log_bayes_factor(g) > log_bayes_factor(g * np.array([0.999, 1.001])).max()
    useless = TABLE.assign(y=Y - CENTRED @ BETA[1:])
    assert "estimated as 0" in repr(exact(priors.EmpiricalBayesG(), useless))


def test_zellner_siow_gives_way_when_the_data_contradict_its_mean():
    slopes = [
        exact(prior).summary()["mean"]["beta[a]"]
        for prior in (priors.ZellnerSiow(mean=100), priors.G(mean=100))
    ]
    assert abs(slopes[0] - BETA[1]) < 0.01 and slopes[1] > 4


def test_a_huge_bayes_factor_is_finite():
    x, noise = np.random.default_rng(0).normal(size=(2, 10_000))
    posterior = jb.exact(jb.models.linear(x, x + 0.1 * noise, prior=priors.ZellnerSiow()))
    unexplained = 1 - np.corrcoef(x, x + 0.1 * noise)[0, 1] ** 2
    best = log_bayes_factor(1e6, unexplained, 10_000, 1)
    assert best - 5 < posterior.log_bayes_factor < best


@pytest.mark.parametrize("rows", [25, 2])
def test_conjugate_evidence_is_a_multivariate_t_density(rows):
    mean, cov = np.array([1, 0, -1.0]), np.array([[4, 1, 0], [1, 2, 0.5], [0, 0.5, 1]])
    posterior = exact(priors.ConjugateNormal(mean=mean, cov=cov, precision=(3, 2)), TABLE[:rows])
    x, y = X[:rows], Y[:rows]
    law = stats.multivariate_t(x @ mean, (np.eye(rows) + x @ cov @ x.T) * 2 / 3, df=6)
    assert posterior.log_evidence == pytest.approx(law.logpdf(y))
    centre = np.linalg.solve(x.T @ x + np.linalg.inv(cov), x.T @ y + np.linalg.solve(cov, mean))
    np.testing.assert_allclose(posterior.summary("beta")["mean"], centre)


def test_independent_evidence_against_adaptive_quadrature():
    def integrand(precision):
        law = stats.multivariate_normal(X.sum(1), np.eye(25) / precision + 4 * X @ X.T)
        return law.pdf(Y) * stats.gamma.pdf(precision, 2)

    evidence = integrate.quad(integrand, 0.01, 30, epsabs=0)[0]
    posterior = exact(priors.IndependentNormal(mean=1, sd=2, precision=(2, 1)))
    assert posterior.log_evidence == pytest.approx(math.log(evidence))


@pytest.mark.parametrize("prior", [None, priors.ZellnerSiow(), priors.HyperG()])
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_other_units_give_the_same_answer(prior, unit):
    scaled = exact(prior, TABLE.assign(y=Y * unit, a=TABLE["a"] / unit, b=TABLE["b"] + 1e9))
    expected = exact(prior).summary().iloc[1:4].mul([unit**2, unit, unit], axis=0)
    np.testing.assert_allclose(scaled.summary().iloc[1:4], expected, rtol=1e-5)


def test_missing_responses_are_predicted_and_counted():
    gappy = TABLE.assign(y=TABLE["y"].mask(TABLE.index.isin([3, 8])))
    posterior, without = (exact(priors.ZellnerSiow(), t) for t in (gappy, gappy.dropna()))
    found = posterior.summary().loc[["y_missing[3]", "y_missing[8]"]]
    np.testing.assert_allclose(found, without.predict(TABLE.loc[[3, 8]]))
    assert "missing in 2 of 25" in repr(posterior)
    assert posterior.residuals().index.equals(gappy.dropna().index)


def test_arrays_and_new_data_match_the_formula():
    expected, other = exact().summary(), simulated(seed=5)
    pd.testing.assert_frame_equal(
        jb.exact(jb.models.linear(TABLE[["a", "b"]], Y)).summary(), expected
    )
    np.testing.assert_allclose(
        jb.exact(jb.models.linear(X, Y)).predict(X[:2]), exact().predict()[:2]
    )
    model = jb.models.linear("y ~ a + b", other).with_data({"X": X, "y": Y})
    pd.testing.assert_frame_equal(jb.exact(model).summary(), expected)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TABLE[:3], {}, "at least 4 observed"),
        (TABLE[:5], {"prior": priors.Flat()}, "at least 6 observed"),
        (TABLE.assign(b=TABLE["a"]), {}, "a, b are collinear"),
        (TABLE.assign(b=5.0), {"prior": priors.G()}, "Intercept, b are collinear"),
        (TABLE.assign(y=X @ BETA), {}, "perfectly"),
        (TABLE.assign(y=X @ BETA), {"prior": priors.ZellnerSiow()}, "perfectly"),
        (TABLE.assign(y=0.1), {"prior": priors.G()}, "perfectly"),
        (TABLE, {"prior": priors.G}, "parentheses"),
        (TABLE, {"prior": priors.G(mean=[1, 2, 3])}, "one for each of a, b"),
        (TABLE, {"prior": priors.PartitionedG({"a": 1})}, "fails for b"),
        (TABLE, {"prior": priors.ConjugateNormal(cov=-np.eye(3))}, "positive-definite"),
        (TABLE, {"prior": priors.IndependentNormal(sd={"c": 1})}, "does not exist"),
        (TABLE, {"truncated": (-9, None), "prior": priors.Jeffreys()}, "improper posterior"),
        (TABLE, {"truncated": (0, None)}, "outside the limits"),
        (TABLE, {"censored": (9, None)}, "Every response is censored"),
        (TABLE.assign(b=Y < -1), {"censored": (-1, None)}, "not censored: The column b"),
        (TABLE.assign(y=np.minimum(Y, -1.5)), {"errors": "t"}, "responses are equal"),
        (TABLE, {"nu": 4}, "t errors"),
    ],
)
def test_improper_posteriors_and_bad_arguments(table, options, message):
    with pytest.raises(jb.InputError, match=message):
        jb.models.linear("y ~ a + b", table, **options)


def test_draws_predict_new_rows_as_the_closed_form_does():
    posterior, new = exact(formula="exp(y / 9) ~ a + group"), simulated(3, seed=1)
    fit, expected = posterior.sample(20_000, seed=jax.random.key(1)), posterior.predict(new)
    drawn = fit.predict(new.drop(columns="y")).summary()
    assert (
        np.abs(drawn["mean"].to_numpy() - expected["mean"]) < 4 * drawn["mcse"].to_numpy()
    ).all()
    found, scale = fit.predictive_density(new), expected["sd"] * math.sqrt(19 / 21)
    density = stats.t.pdf(np.exp(new["y"] / 9), 21, expected["mean"], scale)
    assert (np.abs(found.value - density) < 4 * found.se).all()


def test_bridge_sampling_agrees_with_the_exact_bayes_factor():
    full, null = exact(priors.ZellnerSiow()), exact(formula="y ~ 1")
    found = jb.bayes_factor(full.sample(seed=1), null.sample(seed=2))
    assert abs(found.value - full.log_bayes_factor) < 4 * found.se < 0.1
    assert np.isnan(full.sample(seed=1).summary()["sd"]["g"])


def test_what_has_no_closed_form_says_so():
    with pytest.raises(jb.InputError, match="no closed form"):
        jb.exact(jb.models.linear(X, Y, errors="t"))
    with pytest.raises(jb.InputError, match="improper"):
        _ = exact(priors.G()).log_evidence
