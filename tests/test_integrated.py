"""Evidence, LOO, DIC, reliability and heritability of mixed models, against dense formulas."""

import numpy as np
import pandas as pd
import pytest
from breeding import herd, reference, tabular
from conftest import ignoring_convergence
from scipy import special, stats

import jbayes as jb
from jbayes.models import mixed

RNG, PEDIGREE = np.random.default_rng(1), herd(50)
A = tabular(PEDIGREE)
TABLE = pd.DataFrame(
    {"id": np.arange(10, 50) + 1, "pen": np.arange(40) % 5, "x": np.arange(40) // 5}
)
TABLE["y"] = (np.linalg.cholesky(A) @ RNG.normal(size=50))[10:] + 0.6 * RNG.normal(size=40)
X, Y = np.column_stack([np.ones(40), TABLE.x]), TABLE.y.to_numpy()
SAME_PEN = TABLE.pen.to_numpy()[:, None] == TABLE.pen.to_numpy()
RELATIVES = {"pedigree": jb.Animal(PEDIGREE), "matrix": jb.Animal(matrix=A, ids=PEDIGREE.id)}


def projection(V):
    """V⁻¹ with a flat β integrated out."""
    inverse = np.linalg.inv(V)
    return inverse - inverse @ X @ np.linalg.solve(X.T @ inverse @ X, X.T @ inverse)


def made_up_fit(model):
    """The formulas hold at any draws, so these need no sampler."""
    rng = np.random.default_rng(2)
    draws = {name: rng.uniform(0.3, 0.9, (4, 25, *s.shape)) for name, s in model.params.items()}
    with ignoring_convergence():
        return jb.Fit.from_draws(draws, model=model)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("pedigree", {}), ("matrix", {"beta_prior": (0, 2)}), ("pedigree", {"method": "gibbs"})],
)
def test_loo_terms_and_reliabilities_are_those_given_the_variances(kind, options):
    model = mixed("y ~ x + (1 | id) + (x | pen)", TABLE, genetic={"id": RELATIVES[kind]}, **options)
    fit, Z = made_up_fit(model), X - [0, TABLE.x.mean()]
    terms, reliability = np.zeros((4, 25, 40)), np.zeros(50)
    for at in np.ndindex(4, 25):
        p = {name: draws[at] for name, draws in fit.draws.items()}
        sd, corr, G = p["centred_sd_pen"], p["centred_corr_pen"], p["sd_id"] ** 2 * A
        V = G[10:, 10:] + SAME_PEN * (Z * sd @ [[1, corr], [corr, 1]] @ (Z * sd).T)
        V += p["sigma"] ** 2 * np.eye(40)
        P = np.linalg.inv(V + 4 * X @ X.T) if "beta_prior" in options else projection(V)
        terms[at] = stats.norm.logpdf(P @ Y / P.diagonal(), 0, P.diagonal() ** -0.5)
        reliability += (G[:, 10:] @ P @ G[10:]).diagonal() / G.diagonal() / 100
    found = fit.to_arviz(log_likelihood=True)["log_likelihood"]["y"]
    np.testing.assert_allclose(found, terms, rtol=1e-8)
    table = model.breeding_values(fit).loc[PEDIGREE.id.astype(str)]
    np.testing.assert_allclose(table.reliability, reliability, atol=1e-9)


def animal_model(**options):
    return mixed("y ~ x + (1 | id)", TABLE, genetic={"id": jb.Animal(PEDIGREE)}, **options)


def log_evidence(rows=40):
    """Of the first rows, under the default priors of the sds and β ~ N(0, 2²), by quadrature."""
    sds = (np.arange(80) + 0.5) * 0.04
    sd, sigma = (x.reshape(-1, 1, 1) for x in np.meshgrid(sds, sds))
    V = (sd**2 * A[10:, 10:] + sigma**2 * np.eye(40) + 4 * X @ X.T)[:, :rows, :rows]
    log = np.linalg.slogdet(2 * np.pi * V)[1] + np.linalg.solve(V, Y[:rows]) @ Y[:rows]
    prior = sum(stats.t.logpdf(x.ravel(), 3, scale=Y.std()) + np.log(2) for x in (sd, sigma))
    return special.logsumexp(prior - log / 2) + 2 * np.log(0.04)


@pytest.mark.slow
def test_the_evidence_and_loo_match_quadrature():
    fit = jb.sample(animal_model(beta_prior=(0, 2)), seed=1, target_ess=4000)
    found, whole = jb.evidence(fit), log_evidence()
    assert abs(found.value - whole) < 4 * found.se < 0.1
    loo = fit.loo(pointwise=True)
    last = np.asarray(loo.elpd_i if hasattr(loo, "elpd_i") else loo.loo_i)[-1]
    assert last == pytest.approx(whole - log_evidence(39), abs=0.02)
    assert np.max(np.asarray(loo.pareto_k)) < 0.7


@pytest.mark.parametrize("kind", RELATIVES)
def test_with_known_variances_the_evidence_is_exact_and_dic_counts_the_leverages(kind):
    known = {"variances": {"id": 1, "residual": 0.5}, "beta_prior": (0, 2)}
    model = mixed("y ~ x + (1 | id)", TABLE, genetic={"id": RELATIVES[kind]}, **known)
    fit, signal = jb.exact(model).sample(20_000, seed=1), A[10:, 10:] + 4 * X @ X.T
    V = signal + 0.5 * np.eye(40)
    assert jb.evidence(fit).value == pytest.approx(stats.multivariate_normal.logpdf(Y, cov=V))
    assert fit.dic().p_d == pytest.approx(np.trace(np.linalg.solve(V, signal)), abs=0.25)


def test_a_record_that_alone_fixes_a_coefficient_has_finite_terms():
    model = mixed("y ~ I(id == 11) + (1 | pen)", TABLE)
    terms = made_up_fit(model).to_arviz(log_likelihood=True)["log_likelihood"]["y"].to_numpy()
    assert np.isfinite(terms).all() and terms[..., 0].min() > -10


def test_bridge_sampling_refuses_draws_that_no_normal_resembles():
    """Exact draws from a funnel, whose evidence is 0."""

    def log_density(p, data):
        from jax.numpy import exp
        from jax.scipy.stats import norm

        return norm.logpdf(p["v"], 0, 2) + norm.logpdf(p["x"], 0, exp(p["v"])).sum()

    model = jb.Model(log_density, {"v": jb.real(), "x": jb.real(400)}, normalized=True)
    rng = np.random.default_rng(1)
    v = rng.normal(0, 2, (8, 250))
    with ignoring_convergence():
        draws = {"v": v, "x": np.exp(v)[..., None] * rng.normal(size=(8, 250, 400))}
        with pytest.raises(jb.InputError, match="cannot be trusted"):
            jb.evidence(jb.Fit.from_draws(draws, model=model))


def test_unreliable_weights_give_no_evidence():
    from jax.scipy.stats import norm
    from numpyro.distributions import Normal

    model = jb.Model(lambda p, data: norm.logpdf(p["x"], 0, 30), {"x": jb.real()}, normalized=True)
    with ignoring_convergence(), pytest.raises(jb.InputError, match="cannot give the evidence"):
        _ = jb.importance_sample(model, Normal(0, 1), seed=1).log_evidence


def test_a_prior_that_is_centred_on_the_estimates_gives_no_evidence():
    fit = made_up_fit(jb.models.linear("y ~ x", TABLE, truncated=(-9, None)))
    for call in lambda: jb.evidence(fit), lambda: jb.bayes_factor(fit, fit):
        with pytest.raises(jb.InputError, match="centred on the estimates"):
            call()


@pytest.mark.slow
@pytest.mark.parametrize(("trait", "log_factor"), [("back", 1.2), ("tarsus", 43.5)])
def test_the_blue_tits(trait, log_factor):
    table, formula = reference("bluetit/BTdata.csv"), f"{trait} ~ sex + (1 | fosternest)"
    genetic = {"animal": jb.Animal(reference("bluetit/BTped.csv"))}
    animal = jb.sample(mixed(f"{formula} + (1 | animal)", table, genetic=genetic), seed=1)
    plain = jb.sample(mixed(formula, table), seed=1)
    assert jb.bayes_factor(animal, plain).value == pytest.approx(log_factor, abs=0.15)
    if trait == "tarsus":
        # MCMCglmm's, under its own priors.
        assert (animal.dic().dic, plain.dic().dic) == pytest.approx((1827, 2122), rel=0.025)
        assert np.max(np.asarray(animal.loo(pointwise=True).pareto_k)) < 0.7


@pytest.mark.slow
def test_the_reliability_of_the_best_cow():
    milk = reference("milk/milk.csv").assign(y=lambda d: d.milk / 1000)
    genetic = {"id": jb.Animal(reference("milk/pedCows.csv"))}
    model = mixed("y ~ lact + log(dim) + (1 | id) + (1 | id) + (1 | herd)", milk, genetic=genetic)
    table = model.breeding_values(jb.sample(model, seed=1))
    assert table.reliability["6201"] == pytest.approx(0.25, abs=0.07)


@pytest.mark.slow
def test_wheat_has_one_heritability():
    table = reference("wheat/Y.csv").rename(columns={"1": "y"})
    counts = reference("wheat/X.csv.gz").to_numpy(float)
    found = [jb.models.markers("y ~ 1", table, counts, prior="ridge")]
    for matrix in (
        (centred := counts - counts.mean(0)) @ centred.T / 300,
        counts @ counts.T / counts.shape[1],
    ):
        genetic = {"id": jb.Animal(matrix=matrix, ids=table.id)}
        found.append(mixed("y ~ (1 | id)", table, genetic=genetic))
    for model in found:
        h2 = jb.sample(model, seed=1, target_ess=400).summary("h2").iloc[0]
        assert h2["mean"] == pytest.approx(0.456, abs=4 * h2.mcse + 0.002)
