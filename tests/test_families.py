"""Each family: its law, its sampler, its published examples and what it refuses."""

import os

import jax
import numpy as np
import pandas as pd
import pytest
from breeding import herd, reference, tabular
from conftest import by_default, ignoring_convergence
from scipy import special, stats

import jbayes as jb
from jbayes.models import glm, linear, mixed, survival
from jbayes.models.whitened import conditionals
from jbayes.priors import Flat, Gamma, HalfT, InverseGamma, Normal

RNG, ROWS = np.random.default_rng(1), 48
TABLE = pd.DataFrame({"x": RNG.normal(size=ROWS), "w": RNG.uniform(0.5, 2, ROWS)})
TABLE = TABLE.assign(g=np.arange(ROWS) % 6, id=RNG.integers(1, 31, ROWS), f=list("ab") * 24, n=4)
TABLE["y"] = 0.5 * TABLE.x + RNG.normal(0, 0.7, 6)[TABLE.g] + RNG.normal(size=ROWS)
TABLE = TABLE.assign(k=np.digitize(TABLE.y, [-0.7, 0.2, 1]), t=np.exp(TABLE.y), e=TABLE.x < 0.8)
TABLE = TABLE.assign(early=TABLE.t / 3, late=(2 * TABLE.t).where(TABLE.g > 0), end=TABLE.y + 1)
TABLE["zero"] = 0
PEDIGREE, SIGMA, CUTS = herd(30), 0.8, np.array([-np.inf, -0.5, 0.1, 0.9, np.inf])
ETA = 0.2 + 0.4 * TABLE.x.to_numpy()
WEIBULL = stats.weibull_min(1 / SIGMA, scale=np.exp(ETA))


def ordinal(law):
    return np.log(law.cdf(CUTS[TABLE.k + 1] - ETA + 0.2) - law.cdf(CUTS[TABLE.k] - ETA + 0.2))


def counts(mean):
    return stats.nbinom.logpmf(TABLE.k, SIGMA**-2, 1 / (1 + mean * SIGMA**2))


# The response, the options, and each record's log likelihood.
LAWS = {
    "weights": ("y", {"weights": "w"}, stats.norm.logpdf(TABLE.y, ETA, SIGMA / TABLE.w**0.5)),
    "known": ("y", {"residual_variance": "w"}, stats.norm.logpdf(TABLE.y, ETA, TABLE.w**0.5)),
    "by level": (
        *("y", {"residual_by": "f", "offset": "w"}),
        stats.norm.logpdf(TABLE.y, ETA + TABLE.w, [SIGMA, 2] * 24),
    ),
    "t interval": (
        *("y", {"family": "t", "nu": 3, "upper": "end"}),
        np.log(np.diff(stats.t.cdf([TABLE.y, TABLE.end], 3, ETA, SIGMA), axis=0)[0]),
    ),
    "cloglog": (
        *("k", {"family": "binomial", "link": "cloglog", "trials": "n", "weights": "w"}),
        TABLE.w * stats.binom.logpmf(TABLE.k, 4, stats.gumbel_l.cdf(ETA)),
    ),
    "negative binomial": (
        *("k", {"family": "negative_binomial", "exposure": "w"}),
        counts(np.exp(ETA) * TABLE.w),
    ),
    "ordinal probit": ("k", {"family": "ordinal"}, ordinal(stats.norm)),
    "ordinal logit": ("k", {"family": "ordinal", "link": "logit"}, ordinal(stats.logistic)),
    "entry": (
        *("t", {"family": "weibull", "event": ("e", True), "entry": "early"}),
        np.where(TABLE.e, WEIBULL.logpdf(TABLE.t), WEIBULL.logsf(TABLE.t))
        - WEIBULL.logsf(TABLE.early),
    ),
    "interval": (
        *("t", {"family": "weibull", "upper": "late"}),
        np.log(WEIBULL.sf(TABLE.t) - WEIBULL.sf(TABLE.late.fillna(np.inf))),
    ),
    "left": ("zero", {"family": "weibull", "upper": "t"}, WEIBULL.logcdf(TABLE.t)),
}


@pytest.mark.parametrize("name", LAWS)
def test_the_likelihood_is_scipys(name):
    response, options, expected = LAWS[name]
    model = mixed(f"{response} ~ x + (1 | g)", TABLE, **options)
    p = {"beta": np.array([0.2, 0.4])[-model.params["beta"].size :], "cutpoints": CUTS[1:-1]}
    p |= {"sigma": np.array([SIGMA, 2]) if name == "by level" else SIGMA, "u_g": np.zeros(6)}
    p = {key: p.get(key, 1.0) for key in model.params}
    np.testing.assert_allclose(jax.jit(model.log_likelihood)(p, model.data), expected, 1e-9, 1e-15)


def test_a_weighted_regression_is_weighted_least_squares():
    X, root = np.column_stack([np.ones(ROWS), TABLE.x]), TABLE.w.to_numpy() ** 0.5
    beta, (squares,) = np.linalg.lstsq(X * root[:, None], TABLE.y * root)[:2]
    errors = np.sqrt(np.linalg.inv(X.T * root**2 @ X).diagonal() * squares / 46)
    table = jb.exact(linear("y ~ x", TABLE, weights="w")).summary()
    limits = np.sqrt(squares / stats.chi2.ppf([0.975, 0.025], 46))
    np.testing.assert_allclose(table["q97.5"][:2], beta + stats.t.ppf(0.975, 46) * errors)
    np.testing.assert_allclose(table["mean"][:2], beta)
    np.testing.assert_allclose(table.loc["sigma", ["q2.5", "q97.5"]], limits)


def test_weighted_blup_is_generalised_least_squares():
    known, genetic = {"id": 0.6, "residual": 1.3}, {"id": jb.Animal(PEDIGREE)}
    model = mixed("y ~ x + (1 | id)", TABLE, weights="w", genetic=genetic, variances=known)
    X, GZ = np.column_stack([np.ones(ROWS), TABLE.x]), 0.6 * tabular(PEDIGREE)[:, TABLE.id - 1]
    inverse = np.linalg.inv(GZ[TABLE.id - 1] + np.diag(1.3 / TABLE.w))
    beta = np.linalg.solve(X.T @ inverse @ X, X.T @ inverse @ TABLE.y)
    found = model.breeding_values(jb.exact(model)).ebv.loc[PEDIGREE.id.astype(str)]
    np.testing.assert_allclose(found, GZ @ inverse @ (TABLE.y - X @ beta), atol=1e-9)


def agree(one, other, names):
    """In their means and their sds."""
    first, second = one.summary(names), other.summary(names)
    z = (first["mean"] - second["mean"]) / np.hypot(first.mcse, second.mcse)
    assert one.converged and other.converged and z.abs().max() < 4.5
    np.testing.assert_allclose(first.sd, second.sd, rtol=0.1)


@pytest.mark.slow
def test_the_three_samplers_agree_on_a_weighted_model():
    priors = dict.fromkeys(["g", "residual"], InverseGamma(5, 4))
    first, *others = (
        jb.sample(
            mixed("y ~ x + (1 | g)", TABLE, weights="w", priors=priors, method=method),
            seed=1,
            target_ess=4000,
        )
        for method in ("collapsed", "gibbs", "hmc")
    )
    for fit in others:
        agree(first, fit, list(first.model.params))


FAMILIES = {
    "normal": ("y", {"residual_by": "f"}),
    "t": ("y", {"weights": "w"}),
    "binomial": ("k", {"trials": "n", "link": "probit"}),
    "poisson": ("k", {"exposure": "w"}),
    "negative_binomial": ("k", {}),
    "ordinal": ("k", {"link": "logit"}),
    "weibull": ("t", {"event": None}),
    "exponential": ("t", {"event": None, "entry": "early"}),
}


# Each takes most of a minute. JBAYES_ALL_FAMILIES=1 runs them all.
CALIBRATED = FAMILIES if os.environ.get("JBAYES_ALL_FAMILIES") else ["ordinal", "weibull"]


@pytest.mark.slow
@pytest.mark.parametrize("family", CALIBRATED)
def test_with_a_grouped_and_a_pedigree_term_it_is_calibrated_and_agrees_with_nuts(
    family, monkeypatch
):
    monkeypatch.setattr(conditionals, "_SMALL_PEDIGREE", 0)
    response, options = FAMILIES[family]
    priors = {"beta": Normal(0, 0.7), "g": InverseGamma(5, 1.5), "id": Gamma(6, 15)}
    if family in ("normal", "t", "negative_binomial", "weibull"):
        priors["residual"] = InverseGamma(6, 3)
    priors |= {"cutpoints": Normal(0, 1.5)} if family == "ordinal" else {}
    formula, genetic = f"{response} ~ x + (1 | g) + (1 | id)", {"id": jb.Animal(PEDIGREE)}
    model = mixed(formula, TABLE, family=family, genetic=genetic, priors=priors, **options)
    with ignoring_convergence():
        assert jb.calibrate(model, replicates=200, seed=1, target_ess=200).passed
    own, nuts = (jb.sample(model, each, seed=1, target_ess=4000) for each in (None, jb.NUTS()))
    agree(own, nuts, list(model.params))


def near(fit, names, estimates, share):
    """Posterior medians are within a share of their sd of the maximum-likelihood estimates."""
    table = fit.summary(names)
    assert fit.converged and (abs(table.q50 - estimates) < share * table.sd).all()
    return table


@pytest.mark.slow
def test_cbpp_is_as_by_quadrature_and_near_lme4():
    cbpp, found = reference("lme4/cbpp.csv"), reference("lme4/cbpp.published.json")["quadrature"]
    model = glm("incidence ~ C(period) + (1 | herd)", cbpp, trials="size", beta_prior="flat")
    fit = jb.sample(model, seed=1, target_ess=4000)
    table = near(fit, ["beta", "sd_herd"], [*found["fixed"].values(), found["sd"]["herd"]], 0.5)
    # Importance sampling of beta and log(sd), with each herd's effect integrated out.
    spread = np.r_[table.sd[:4], 0.35] ** 2 * 1.5
    proposal = stats.multivariate_t([*table["mean"][:4], -0.35], np.diag(spread), 6, seed=1)
    points, (nodes, masses) = proposal.rvs(12_000), special.roots_hermitenorm(31)
    sd = np.exp(points[:, 4])
    eta = (points[:, :4] @ model.design.X.T)[:, None] + np.outer(sd, nodes)[..., None]
    terms = cbpp.incidence.to_numpy() * eta - cbpp["size"].to_numpy() * np.logaddexp(0, eta)
    herds = special.logsumexp(terms @ np.eye(15)[cbpp.herd - 1], 1, masses[:, None]).sum(1)
    prior = stats.t.logpdf(sd, 3, scale=np.pi / 3**0.5) + points[:, 4]
    weights, values = special.softmax(herds + prior - proposal.logpdf(points)), points.copy()
    values[:, 4] = sd
    error = np.sqrt(weights**2 @ (values - weights @ values) ** 2)
    assert (abs(table["mean"] - weights @ values) < 4 * np.hypot(error, table.mcse)).all()


@pytest.mark.slow
def test_grouseticks():
    found, groups = reference("lme4/grouseticks.published.json"), ("INDEX", "BROOD", "LOCATION")
    formula = "TICKS ~ C(YEAR) + HEIGHT + (1 | INDEX) + (1 | BROOD) + (1 | LOCATION)"
    fit = jb.sample(glm(formula, reference("lme4/grouseticks.csv"), "poisson"), seed=1)
    estimates = [*found["fixed"].values(), *map(found["sd"].get, groups)]
    near(fit, ["beta", *(f"sd_{group}" for group in groups)], estimates, 0.5)


@pytest.mark.parametrize("link", by_default([], ["logit", "probit"]))
def test_wine(link):
    found = reference("wine/published.json")[f"{link}_quadrature"]["computed"]
    formula = "rating ~ temp + contact + (1 | judge)"
    fit = jb.sample(glm(formula, reference("wine/wine.csv"), "ordinal", link), seed=1)
    estimates = [*found["fixed"].values(), *found["threshold"], found["sd_judge"]]
    table = near(fit, ["beta", "cutpoints", "sd_judge"], estimates, 0.5)
    np.testing.assert_allclose(table.sd[:2], [*found["fixed_se"].values()], rtol=0.12)


@pytest.mark.slow
def test_kidney_reweighted_to_the_priors_of_bugs():
    found = pd.DataFrame(reference("survival/kidney.published.json")["computed"]["parameters"])
    table = reference("survival/kidney.csv")
    table["disease"] = pd.Categorical(table.disease, ["Other", "GN", "AN", "PKD"])
    priors = {"beta": Flat(), "residual": Flat(), "id": HalfT(1)}
    formula = "time ~ age + C(sex) + disease + (1 | id)"
    model = survival(formula, table, event=("status", 1), priors=priors)
    draws = jb.sample(model, seed=1, target_ess=20_000).draws
    shape, frailty = draws["shape"], draws["frailty_sd_id"]
    values = np.dstack([-draws["beta"] * shape[..., None], shape, frailty])
    # Their density, times the Jacobian, over ours.
    log = stats.gamma.logpdf(frailty**-2, 1e-3, scale=1e3) - 3 * np.log(frailty) - shape / 1e3
    log += 9 * np.log(shape) - (values[..., :6] ** 2).sum(-1) / 2e4
    weights = special.softmax(log - stats.t.logpdf(draws["sd_id"], 3))[..., None]
    mean = (weights * values).sum((0, 1))
    error = np.sqrt(((weights * (values - mean)).sum(1) ** 2).sum(0))
    assert (abs(mean - found.loc["mean"]) < 4 * np.hypot(error, found.loc["mc_error"])).all()


@pytest.mark.slow
def test_the_mode_of_mrodes_threshold_model():
    found, table = reference("mrode/ed4.published.json")["ed4_ex15_1"], "mrode/ed4_ex15_1_{}.csv"
    model = mixed(
        "score ~ C(herd) + I(1 * (sex == 'F')) + (1 | sire)",
        reference(table.format("records")),
        family="ordinal",
        genetic={"sire": jb.Sire(reference(table.format("sire_pedigree")))},
        variances={"sire": 1 / 19},
        beta_prior="flat",
    )
    mode = jb.optimize(model).values
    assert [*mode["cutpoints"], *mode["beta"], *mode["u_sire"]] == pytest.approx(
        [*found["threshold"], found["herd"][1], found["sex"]["F"], *found["sire_1_to_4"]], abs=3e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "groups", "sd"), [(0.01, 40, 1), (0.4, 3, 1), (0.4, 40, 0)])
def test_rare_events_few_groups_and_a_variance_of_0_mix(rate, groups, sd):
    rng, g = np.random.default_rng(1), np.arange(600) % groups
    y = rng.random(600) < special.expit(special.logit(rate) + rng.normal(0, sd, groups)[g])
    fit = jb.sample(glm("y ~ (1 | g)", {"y": y, "g": g}), seed=1)
    assert fit.converged and fit.evaluations < 150 * fit.raw_verdict.ess


@pytest.mark.slow
def test_float32_gives_the_same_posterior():
    table = TABLE.assign(x=TABLE.x + 2000)
    model = glm("k ~ x + (1 | g)", table, "negative_binomial", priors={"g": InverseGamma(5, 2)})
    fits = (jb.sample(model, seed=1, target_ess=4000, dtype=each) for each in ("float32", None))
    agree(*fits, list(model.params))


@pytest.mark.parametrize(
    ("response", "options", "residual", "words"),
    [
        ("e", {"family": "binomial"}, np.pi**2 / 3, "π²/3), on the liability scale"),
        ("k", {"family": "ordinal"}, 1, "1), on the liability scale"),
        ("k", {"family": "negative_binomial"}, np.log(1.64 + 1 / TABLE.k.mean()), "log(1 + 1/"),
        ("t", {"family": "weibull", "event": None}, 0.64 * np.pi**2 / 6, "sigma² π²/6), on the"),
    ],
)
def test_heritability_is_as_printed(response, options, residual, words):
    model = mixed(f"{response} ~ (1 | g)", TABLE, genetic={"g": jb.Sire()}, **options)
    p = {name: np.ones(support.shape) * 0.8 for name, support in model.params.items()}
    assert model.derived(p, model.data)["h2"] == pytest.approx(4 * 0.64 / (0.64 + residual))
    assert f"h2 = 4 × var_g / (var_g + {words}" in str(model)


def test_a_factor_kept_as_codes_gives_the_dense_answer():
    rng, level = np.random.default_rng(1), np.arange(1800) % 600
    table = pd.DataFrame({"f": level, "g": rng.integers(0, 9, 1800), "x": rng.normal(size=1800)})
    table["y"] = rng.normal(size=600)[level] + table.x + rng.normal(size=1800)
    codes, dense = (
        mixed("y ~ C(f) + x + (1 | g)", table, variances={"g": 1, "residual": 1}, beta_prior=prior)
        for prior in (None, (0, 1e5))
    )
    assert codes.design.X.shape[1] == 2 and dense.design.X.shape[1] == 601
    pd.testing.assert_frame_equal(jb.exact(codes).summary(), jb.exact(dense).summary(), atol=1e-5)


def test_a_record_without_a_group_can_be_one_by_itself():
    table = TABLE.assign(g=TABLE.g.where(TABLE.index > 1))
    with pytest.raises(jb.InputError, match='unknown_groups="own"'):
        mixed("y ~ (1 | g)", table)
    model = mixed("y ~ (1 | g)", table, unknown_groups="own")
    assert len(model.data["y"]) == ROWS and model.params["u_g"].size == 8


def test_aliased_effects_are_named_with_a_way_out():
    formula = "k ~ f + C(g) + (1 | id)"
    with pytest.raises(jb.InputError, match=r'drop=\["C\(g\)\[T.5\]"\]'):
        glm(formula, TABLE, "poisson")
    assert glm(formula, TABLE, "poisson", drop=["C(g)[T.5]"]).params["beta"].size == 6


@pytest.mark.parametrize(
    ("response", "change", "options", "message"),
    [
        ("y", {"w": -1}, {"weights": "w"}, "w is negative, missing or infinite in row 3"),
        ("y", {"w": np.nan}, {"weights": "w"}, "w is negative, missing or infinite in row 3"),
        ("y", {"w": 0}, {"residual_variance": "w"}, "w is missing, or not above 0, in row 3"),
        ("y", {"end": -9}, {"upper": "end"}, "end is below the response in row 3"),
        ("k", {"k": -1}, {"family": "negative_binomial"}, "k is .* in row 3"),
        ("k", {"k": 5}, {"family": "ordinal"}, "k has no record in the category 4"),
        ("k", {}, {"family": "ordinal", "categories": [0, 1, 2]}, "k is none of the categories"),
        ("f", {}, {"family": "ordinal"}, "f holds words, whose order is not known"),
        ("t", {"early": 99}, {"family": "weibull", "event": None, "entry": "early"}, "in row 3"),
        ("log(t)", {}, {"upper": "late"}, "upper= must be on the scale of log"),
        ("t", {}, {"family": "weibull", "event": None, "entry": "t"}, "no time at risk"),
        ("k", {"w": 900}, {"family": "poisson", "offset": "w"}, "give it as exposure="),
        ("y", {}, {"residual_by": "w"}, "residual_by needs a factor"),
        ("f", {}, {"family": "binomial"}, "as I.f == 'b'"),
        ("k", {}, {"family": "poisson", "upper": "end"}, "upper= does not go with the poisson"),
        ("k", {}, {"family": "poisson", "method": "gibbs"}, "needs normal errors"),
        ("k", {}, {"family": "poisson", "priors": {"residual": HalfT(1)}}, "has no sigma"),
    ],
)
def test_refusals(response, change, options, message):
    table = TABLE.copy()
    for name, value in change.items():
        table.loc[3, name] = value
    with pytest.raises(jb.InputError, match=message):
        mixed(f"{response} ~ x + (1 | g)", table, **options)
