"""NumPyro models with discrete latent sites, against sums and quadrature done by hand."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from scipy import stats
from scipy.special import logsumexp

import jbayes as jb

rng = np.random.default_rng(5)
UNIT = (np.arange(400) + 0.5) / 400


def normalised(log_weights):
    return np.exp(log_weights - logsumexp(log_weights))


def assert_mean(draws, expected):
    """Within 4 standard errors, taken from the spread of the chains."""
    means = np.asarray(draws, float).mean(1)
    floor = np.sqrt(np.abs(expected * (1 - expected)).clip(1e-4, 0.25) / np.prod(draws.shape[:2]))
    error = np.maximum(means.std(0, ddof=1) / np.sqrt(len(means)), floor)
    assert np.all(np.abs(means.mean(0) - expected) < 4 * error), (means.mean(0), expected)


def assert_law(draws, grid, weights):
    """The mean, and the mass in each tail."""
    assert_mean(draws, weights @ grid)
    below = np.cumsum(weights)
    for share in (0.05, 0.95):
        cut = np.searchsorted(below, share)
        assert_mean(draws <= (grid[cut] + grid[cut + 1]) / 2, below[cut])


def mixture(y):
    share = sample("share", dist.Beta(2, 2))
    mu = sample("mu", dist.Normal(3, 1))
    with plate("row", len(y)):
        z = sample("z", dist.Bernoulli(share))
        sample("obs", dist.Normal(mu * z, 1), obs=y)
    numpyro.deterministic("members", z.sum())
    sample("next", dist.Normal(mu * sample("next_z", dist.Bernoulli(share)), 1))


Y = np.r_[rng.normal(0, 1, 8), rng.normal(3, 1, 5)]


@pytest.fixture(scope="module")
def mixture_fit():
    return jb.sample(jb.from_numpyro(mixture, (Y,)), seed=1)


def mixture_grid():
    share, mu = UNIT[:, None, None], (8 * UNIT - 1)[None, :, None]
    second = share * stats.norm.pdf(Y, mu)
    each = (1 - share) * stats.norm.pdf(Y) + second
    prior = stats.beta.logpdf(share, 2, 2) + stats.norm.logpdf(mu, 3)
    return normalised(prior[..., 0] + np.log(each).sum(-1)), second / each, each


def test_a_mixture(mixture_fit):
    weights, membership, _ = mixture_grid()
    draws = mixture_fit.draws
    assert set(mixture_fit.model.params) == {"share", "mu"} and draws["z"].dtype.kind == "i"
    assert_law(draws["share"], UNIT, weights.sum(1))
    assert_law(draws["mu"], 8 * UNIT - 1, weights.sum(0))
    assert_mean(draws["z"], np.tensordot(weights, membership))
    assert np.array_equal(draws["members"], draws["z"].sum(-1))


def test_a_site_that_nothing_depends_on_is_predicted(mixture_fit):
    weights, draws = mixture_grid()[0], mixture_fit.draws
    assert_mean(draws["next_z"], weights.sum(1) @ UNIT)
    assert_mean(draws["next"], UNIT @ weights @ (8 * UNIT - 1))


def test_loo_sums_out_the_state_of_the_row_that_is_left_out(mixture_fit):
    weights, _, each = mixture_grid()
    exact = -np.log(np.tensordot(weights, 1 / each)).sum()
    loo = mixture_fit.loo()
    assert abs(getattr(loo, "elpd_loo", getattr(loo, "elpd", None)) - exact) < 0.15
    deviance = np.sum(weights * -2 * np.log(each).sum(-1))
    assert abs(mixture_fit.dic().mean_deviance - deviance) < 0.15


@pytest.mark.slow
def test_predictions_keep_the_states_unless_they_are_redrawn(mixture_fit):
    weights, membership, _ = mixture_grid()
    mu = 8 * UNIT - 1
    assert_mean(mixture_fit.predict().draws["y"], np.tensordot(weights * mu, membership))
    exported = mixture_fit.to_arviz(predictive=True)["posterior_predictive"]["y"].to_numpy()
    assert_mean(exported, np.full(len(Y), UNIT @ weights @ mu))
    afresh = mixture_fit.predict({"y": np.zeros(3)}, redraw=["z"]).draws["y"]
    assert_mean(afresh, np.full(3, UNIT @ weights @ mu))


def test_prior_draws_do_not_look_at_the_observations():
    draws = jb.prior_predictive(jb.from_numpyro(mixture, (Y,)), 4000, seed=1).draws
    assert np.all(abs(draws["z"].mean((0, 1)) - 0.5) < 4 * 0.5 / 4000**0.5)
    assert abs((draws["y"] - draws["mu"][..., None] * draws["z"]).std() - 1) < 0.02


def occupancy(seen):
    psi, p = sample("psi", dist.Beta(1, 1)), sample("p", dist.Beta(1, 1))
    with plate("site", seen.shape[1]):
        z = sample("z", dist.Bernoulli(psi))
        # The visits are in no plate.
        sample("obs", dist.Bernoulli(z * p), obs=seen)


@pytest.mark.slow
def test_occupancy():
    seen = (rng.random((3, 30)) < 0.4 * (np.arange(30) < 20)).astype(int)
    psi, p, count = UNIT[:, None, None], UNIT[None, :, None], seen.sum(0)
    present = psi * p**count * (1 - p) ** (3 - count)
    each = present + (1 - psi) * (count == 0)
    weights = normalised(np.log(each).sum(-1))
    draws = jb.sample(jb.from_numpyro(occupancy, (seen,)), seed=2).draws
    assert_law(draws["psi"], UNIT, weights.sum(1))
    assert_law(draws["p"], UNIT, weights.sum(0))
    assert_mean(draws["z"], np.tensordot(weights, present / each))


def change_point(years, counts):
    early, late = sample("early", dist.Exponential(1)), sample("late", dist.Exponential(1))
    switch = sample("switch", dist.DiscreteUniform(years.min(), years.max()))
    with plate("year", len(years)):
        sample("obs", dist.Poisson(jnp.where(years < switch, early, late)), obs=counts)


@pytest.mark.slow
def test_a_change_point_whose_range_does_not_begin_at_0():
    years = np.arange(1851, 1891)
    counts = rng.poisson(np.where(years < 1866, 3, 1.5))
    before = years < years[:, None]
    sums, sizes = np.c_[before @ counts, ~before @ counts], np.c_[before.sum(1), (~before).sum(1)]
    weights = normalised(
        (jax.scipy.special.gammaln(sums + 1) - (sums + 1) * np.log(sizes + 1)).sum(1)
    )
    model = jb.from_numpyro(change_point, (years, counts))
    assert "switch" not in model.params
    draws = jb.sample(model, seed=3).draws
    assert_law(draws["switch"], years, weights)
    assert_mean(draws["early"], weights @ ((sums[:, 0] + 1) / (sizes[:, 0] + 1)))


def hidden_states(y):
    stay = sample("stay", dist.Beta(4, 1))

    def step(last, observed):
        z = sample("z", dist.Bernoulli(jnp.where(last == 1, stay, 1 - stay)))
        sample("obs", dist.Normal(1.5 * z, 1), obs=observed)
        return z, None

    scan(step, 0, y)


SERIES = np.array([0.1, 1.3, 0.7, 2.0, 1.1, 0.4, -0.5, 0.9, 0.8])
PATHS = np.array(list(itertools.product([0, 1], repeat=len(SERIES))))


def log_joint_of_paths(stay):
    stays = (np.diff(PATHS, prepend=0) == 0).sum(1)
    prior = stays * np.log(stay) + (len(SERIES) - stays) * np.log1p(-stay)
    return prior, stats.norm.logpdf(SERIES, 1.5 * PATHS)


@pytest.mark.slow
def test_hidden_states_are_drawn_jointly():
    prior, terms = log_joint_of_paths(UNIT[:, None])
    weights = normalised(prior + terms.sum(1) + stats.beta.logpdf(UNIT, 4, 1)[:, None])
    model = jb.from_numpyro(hidden_states, (SERIES,))
    assert "z" not in model.params
    draws = jb.sample(model, seed=4).draws
    assert_law(draws["stay"], UNIT, weights.sum(1))
    assert_mean(draws["z"], weights.sum(0) @ PATHS)
    # Right margins with a wrong joint law would switch too often.
    assert_mean(np.diff(draws["z"]) != 0, weights.sum(0) @ (np.diff(PATHS) != 0))

    prior, terms = log_joint_of_paths(0.7)
    joint = prior + terms.sum(1)
    held_out = logsumexp(joint) - logsumexp(joint[:, None] - terms, axis=0)
    found = jax.jit(model.log_likelihood)({"stay": 0.7}, model.data)
    np.testing.assert_allclose(found, held_out, atol=1e-9)
    keys = jax.random.split(jax.random.key(0), 4000).reshape(40, 100)
    replicates = jax.jit(
        jax.vmap(jax.vmap(lambda key: model.held_out_replicates()(key, {"stay": 0.7}, model.data)))
    )
    others = np.exp(joint[:, None] - terms)
    assert_mean(*replicates(keys).values(), 1.5 * (others * PATHS).sum(0) / others.sum(0))


def seasons(y):
    stay, p = sample("stay", dist.Beta(2, 2)), sample("p", dist.Beta(2, 2))
    hard = sample("hard", dist.Bernoulli(0.4))

    def step(last, visits):
        with plate("site", 2):
            z = sample("z", dist.Bernoulli(jnp.where(last == 1, stay, 0.3)))
            awake = sample("awake", dist.Bernoulli(0.8 - 0.3 * hard))
            with numpyro.handlers.mask(mask=~jnp.isnan(visits)):
                sample(
                    "seen", dist.Bernoulli(0.05 + 0.9 * p * z * awake), obs=jnp.nan_to_num(visits)
                )
        return z, None

    scan(step, jnp.zeros(2, int), y)


VISITS = np.array([[1, 0], [np.nan, 1], [0, 1]])


@pytest.mark.slow
def test_chains_in_a_plate_with_masks_and_other_states_are_summed_and_drawn():
    every = np.array(list(itertools.product([0, 1], repeat=13)))
    hard, z, awake = (
        every[:, :1, None],
        every[:, 1:7].reshape(-1, 3, 2),
        every[:, 7:].reshape(-1, 3, 2),
    )
    last, mass = np.concatenate([0 * z[:, :1], z[:, :-1]], 1), stats.bernoulli.logpmf
    terms = mass(z, np.where(last, 0.7, 0.3)) + mass(awake, 0.8 - 0.3 * hard)
    terms += np.nan_to_num(mass(VISITS, 0.05 + 0.9 * 0.6 * z * awake))
    joint = terms.sum((1, 2)) + mass(hard.ravel(), 0.4)
    model, p = jb.from_numpyro(seasons, (VISITS,)), {"stay": 0.7, "p": 0.6}
    exact = logsumexp(joint) + stats.beta.logpdf([0.7, 0.6], 2, 2).sum()
    assert set(model.params) == set(p)
    assert jax.jit(model.log_density)(p, model.data) == pytest.approx(exact)
    nearby = {name: x + 1e-5 * rng.normal(size=(40, 200)) for name, x in p.items()}
    drawn = jax.jit(jax.vmap(jax.vmap(lambda p: model.derived(p, model.data))))(nearby)
    together = drawn["z"][..., 1, :] * drawn["z"][..., 2, :] * drawn["hard"][..., None]
    assert_mean(together, normalised(joint) @ (z[:, 1] * z[:, 2] * hard[:, 0]))
    assert_mean(drawn["awake"], np.tensordot(normalised(joint), awake, 1))


@pytest.mark.slow
def test_a_saved_fit_knows_its_model_in_a_process_with_other_hashes(tmp_path):
    start = (
        "import jbayes as jb, test_discrete_sites as t; m = jb.from_numpyro(t.seasons, (t.VISITS,))"
    )
    draws = "{name: t.rng.random((4, 400)) for name in m.params}"
    path = str(tmp_path / "fit.nc")
    save = f"jb.Fit.from_draws({draws}, model=m).save({path!r}, log_likelihood=False)"
    for seed, code in ("1", save), ("3", f"jb.load({path!r}, m)"):
        environment = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run(
            [sys.executable, "-c", f"{start}; {code}"],
            cwd=Path(__file__).parent,
            env=environment,
            check=True,
        )

    def edited(y):
        seasons(y)
        numpyro.factor("tilt", 1e-6)

    with pytest.raises(jb.InputError, match="difference in the model's code"):
        jb.load(path, jb.from_numpyro(edited, (VISITS,)))


def abundance(counts):
    p = sample("p", dist.Beta(6, 4))
    with plate("site", len(counts)):
        animals = sample("animals", dist.Poisson(6.0))
        sample("obs", dist.Binomial(animals, p), obs=counts)


@pytest.mark.slow
def test_unbounded_counts_are_sampled():
    counts, animals = np.array([3, 0, 14]), np.arange(60)
    joint = stats.poisson.pmf(animals, 6) * stats.binom.pmf(
        counts[:, None], animals, UNIT[:, None, None]
    )
    weights = normalised(stats.beta.logpdf(UNIT, 6, 4) + np.log(joint.sum(-1)).sum(-1))
    fit = jb.sample(jb.from_numpyro(abundance, (counts,)), seed=5)
    assert_law(fit.draws["p"], UNIT, weights)
    given_p = joint / joint.sum(-1, keepdims=True)
    assert_law(fit.draws["animals"][..., 0], animals, weights @ given_p[:, 0])
    assert_mean(fit.draws["animals"], weights @ (given_p @ animals))


def total_of_states(y):
    share = sample("share", dist.Beta(1, 1))
    with plate("unit", 6):
        z = sample("z", dist.Bernoulli(share))
    sample("obs", dist.Normal(z.sum(), 1), obs=y)


@pytest.mark.slow
def test_a_model_that_enumeration_would_get_wrong_is_sampled():
    model = jb.from_numpyro(total_of_states, (4.5,))
    assert "obs is not seen to take z entry by entry" in model.remarks[0]
    totals = np.arange(7)
    draws = jb.sample(model, seed=6).draws
    assert_mean(draws["z"].sum(-1), normalised(stats.norm.logpdf(4.5, totals)) @ totals)


@pytest.mark.slow
def test_a_network_with_no_continuous_parameter():
    def network():
        rain, hose = sample("rain", dist.Bernoulli(0.2)), sample("hose", dist.Bernoulli(0.3))
        wet = sample("wet", dist.Bernoulli(jnp.maximum(rain, hose) * 1.0))
        sample("slipped", dist.Bernoulli(0.1 + 0.5 * wet), obs=1)

    draws = jb.sample(jb.from_numpyro(network), seed=7).draws
    assert_mean(draws["rain"], 0.2 * 0.6 / (0.44 * 0.6 + 0.56 * 0.1))
    assert np.array_equal(draws["wet"], draws["rain"] | draws["hose"])


def test_factors_that_peak_at_different_states_do_not_underflow():
    def disputed():
        mu, k = sample("mu", dist.Normal()), sample("k", dist.Bernoulli(0.5))
        sample("first", dist.Normal(mu + 60 * k, 1), obs=0.0)
        sample("second", dist.Normal(mu + 60 * k, 1), obs=60.0)

    exact = stats.norm.logpdf(0) * 2 + stats.norm.logpdf(60)
    assert jax.jit(jb.from_numpyro(disputed).log_posterior)(np.zeros(1)) == pytest.approx(exact)


def test_a_state_with_a_rate_of_0_leaves_the_gradient_right():
    def inflated(y):
        log_rate = sample("log_rate", dist.Normal())
        with plate("row", len(y)):
            sample("obs", dist.Poisson(sample("z", dist.Bernoulli(0.6)) * jnp.exp(log_rate)), obs=y)

    def by_hand(x):
        each = 0.4 * (y == 0) + 0.6 * jax.scipy.stats.poisson.pmf(y, jnp.exp(x[0]))
        return jnp.log(each).sum() - x[0] ** 2 / 2

    y, x = np.array([0, 3, 0, 1]), np.array([0.3])
    density = jb.from_numpyro(inflated, (y,)).log_posterior
    for derivative in jax.grad, jax.hessian:
        np.testing.assert_allclose(jax.jit(derivative(density))(x), jax.jit(derivative(by_hand))(x))


def test_latent_counts_with_a_fixed_total_are_refused():
    def split():
        sample("obs", dist.Normal(sample("k", dist.Multinomial(5, jnp.ones(3) / 3))[0], 1), obs=1.0)

    with pytest.raises(jb.InputError, match="site k is a latent vector of counts"):
        jb.from_numpyro(split)
