"""Chains that start in the posterior must stay in it. Broken copies of the samplers must not."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from conftest import errors_of_moments, ignoring_convergence
from scipy import stats

import jbayes as jb
from jbayes.model.supports import Positive
from jbayes.numerics import programs, variates
from jbayes.numerics.metric import Dense, LowRank
from jbayes.samplers import entrywise, hmc, metropolis
from jbayes.samplers.gradient import Geometry

CHAINS, RNG = 20_000, np.random.default_rng(3)
SCALE = RNG.gamma(3, 1 / 2, CHAINS)
EXACT = {"scale": SCALE, "x": RNG.normal(1, np.sqrt(SCALE))}


def log_density(p, data):
    """scale ~ Gamma(3, 2) and x ~ N(1, scale)."""
    return 1.5 * jnp.log(p["scale"]) - 2 * p["scale"] - (p["x"] - 1) ** 2 / (2 * p["scale"])


class NoJacobian(Positive):
    def constrain(self, free):
        return super().constrain(free)[0], 0.0


def stretch(key, p, data):
    noise = jb.random.normal(key, 2)
    return {"scale": p["scale"] * jnp.exp(noise[0]), "x": p["x"] + noise[1]}


def draw_x(key, p, data):
    return 1 + jnp.sqrt(p["scale"]) * jb.random.normal(key)


def stays(sampler, scale=None):
    model = jb.Model(log_density, {"scale": scale or jb.positive(), "x": jb.real()})
    with ignoring_convergence():
        fit = jb.sample(model, sampler, init=EXACT, warmup=30, draws=1, thin=15, seed=5)
    scale, x = fit.draws["scale"][:, 0], fit.draws["x"][:, 0]
    assert (scale != SCALE).mean() > 0.95
    laws = (scale, stats.gamma(3, scale=1 / 2)), ((x - 1) / np.sqrt(scale), stats.norm)
    return min(stats.kstest(draws, law.cdf).pvalue for draws, law in laws) > 1e-3


SAMPLERS = {
    "random walk": jb.RandomWalk(),
    "adaptive": jb.AdaptiveMetropolis(),
    "fitted independence": jb.Independence(),
    "given independence": jb.Independence(dist.StudentT(3, 0.5, 1)),
    "gibbs": jb.Gibbs({"x": draw_x, "scale": jb.RandomWalk(1.0)}),
    "hmc in gibbs": jb.Gibbs([("scale", jb.HMC()), ("x", draw_x), ("scale", jb.RandomWalk())]),
    "nuts": jb.NUTS(max_depth=4),
    "hmc": jb.HMC(),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_invariant_only_with_the_jacobian(name):
    assert stays(SAMPLERS[name])
    assert not stays(SAMPLERS[name], NoJacobian(()))


def test_hastings_needs_its_proposal_density():
    assert stays(jb.MetropolisHastings(stretch, lambda new, old, data: -jnp.log(new["scale"])))
    assert not stays(jb.MetropolisHastings(stretch, None))


@pytest.mark.parametrize("name", ["fitted independence", "given independence", "hmc"])
def test_not_invariant_with_the_proposal_density_dropped(name, monkeypatch):
    def forgetful(key, current, proposed, correction=0.0):
        return metropolis.accept(key, current, proposed)

    monkeypatch.setattr(programs, "_cache", type(programs._cache)())
    monkeypatch.setattr(hmc, "accept", forgetful)
    monkeypatch.setattr("jbayes.samplers.random_walk.accept", forgetful)
    assert not stays(SAMPLERS[name])


def test_entrywise_steps_keep_a_law_of_integers(monkeypatch):
    """n ~ Poisson(3) and k ~ Binomial(4, 0.2 or 0.7), as n is even or odd."""
    rng = np.random.default_rng(4)
    n = rng.poisson(3, CHAINS)
    exact = {"n": n, "k": rng.binomial(4, 0.2 + 0.5 * (n % 2))}

    def log_mass(p, data=None):
        laws = jax.scipy.stats
        return laws.poisson.logpmf(p["n"], 3) + laws.binom.logpmf(p["k"], 4, 0.2 + p["n"] % 2 / 2)

    def keeps_it():
        model = jb.Model(log_mass, {"n": jb.integer(low=0), "k": jb.integer(low=0, high=4)})
        with ignoring_convergence():
            fit = jb.sample(
                model, entrywise.Entrywise(), init=exact, warmup=0, draws=1, thin=30, seed=5
            )
        cells = (5 * fit.draws["n"] + fit.draws["k"])[:, 0]
        assert (cells != 5 * n + exact["k"]).mean() > 0.8
        every = np.arange(35)
        chances = np.exp(np.asarray(log_mass({"n": every // 5, "k": every % 5}), float))
        counts = np.bincount(np.minimum(cells, 35))
        return stats.chisquare(counts, CHAINS * np.append(chances, 1 - chances.sum())).pvalue > 1e-3

    assert keeps_it()
    # Steps up are then more likely than steps down.
    lopsided = SimpleNamespace(uniform=lambda *args: variates.uniform(*args) ** 0.9)
    monkeypatch.setattr(programs, "_cache", type(programs._cache)())
    monkeypatch.setattr(entrywise, "variates", lopsided)
    assert not keeps_it()


def test_bivariate_normal_by_gibbs():
    blocks = {
        "a": lambda key, p, data: 3 - 1.5 * p["b"] + 0.4375**0.5 * jb.random.normal(key),
        "b": lambda key, p, data: 2 - 0.375 * p["a"] + 0.109375**0.5 * jax.random.normal(key),
    }
    model = jb.Model(None, {"a": jb.real(), "b": jb.real()})
    fit = jb.sample(model, jb.Gibbs(blocks), chains=100, draws=2000, seed=1)
    assert (
        errors_of_moments(fit, "a", 0, 1).max() < 4
        and errors_of_moments(fit, "b", 2, 0.5).max() < 4
    )
    a, b = fit.draws["a"], (fit.draws["b"] - 2) / 0.5
    for products, wanted in (
        (a * b, -0.75),
        (a[:, 1:] * a[:, :-1], 0.5625),
        (b[:, 1:] * b[:, :-1], 0.5625),
    ):
        assert abs(products.mean() - wanted) < 4 * stats.sem(products.mean(axis=1))
    assert fit.summary()["ess_bulk"].to_numpy() / a.size == pytest.approx(0.28, rel=0.05)
    assert fit.acceptance_rate == 1


def test_discrete_parameters_and_latent_variables():
    """Beta(30, 10) with 5 future trials, and a t(5) variable through a latent weight."""

    def log_density(p, data):
        theta = p["theta"]
        return (
            29 * jnp.log(theta)
            + 9 * jnp.log1p(-theta)
            + jax.scipy.stats.binom.logpmf(p["y"], 5, theta)
        )

    blocks = {
        "y": jb.MetropolisHastings(lambda k, p, d: p["y"] + jnp.sign(jb.random.normal(k)), None),
        "theta": lambda key, p, data: jb.random.beta(key, 30 + p["y"], 15 - p["y"]),
        "w": lambda key, p, data: jb.random.gamma(key, 3, (5 + p["t"] ** 2) / 2),
        "t": lambda key, p, data: jb.random.normal(key) / jnp.sqrt(p["w"]),
    }
    params = {"theta": jb.interval(0, 1), "y": jb.integer(low=0, high=5), "t": jb.real()}
    sampler = jb.Gibbs(blocks, latent={"w": jb.positive()})
    fit = jb.sample(jb.Model(log_density, params), sampler, chains=256, draws=500, seed=1)
    assert list(fit.draws) == ["theta", "y", "t"] and fit.draws["y"].dtype.kind == "i"
    assert errors_of_moments(fit, "y", 3.75, 1.028963**0.5).max() < 4
    assert stats.kstest(fit.draws["t"][:, ::20].ravel(), stats.t(5).cdf).pvalue > 1e-3
    reordered = jb.Gibbs(
        {name: blocks[name] for name in ("w", "y", "theta", "t")}, latent={"w": jb.positive()}
    )
    with pytest.raises(jb.InputError, match="latent w after a sampler"):
        jb.sample(jb.Model(log_density, params), reordered)


def test_init_and_step_are_pure():
    target = jb.Model(log_density, {"scale": jb.positive(), "x": jb.real()}).target()
    sampler, key = jb.HMC(), jax.random.key(0)
    tuning = sampler.initial_tuning(target)

    def moved(theta):
        state = sampler.init(key, theta, target)
        return sampler.step(key, state, target, tuning, jb.Clock())[0].position.sum()

    value, slope = jax.jit(lambda x: jax.jvp(moved, (x,), (x,)))(jnp.full((2, 8), 0.5))
    assert value != 8 and np.isfinite(slope)


def test_hmc_takes_the_same_step_with_a_low_rank_metric_as_with_its_dense_form():
    rng, size = np.random.default_rng(0), 300
    target = jb.Model(lambda p, _: -jnp.cosh(p["x"] - 1).sum(), {"x": jb.real(size)}).target()
    directions = np.linalg.qr(rng.normal(size=(size, 16)))[0]
    low_rank = LowRank(rng.uniform(0.5, 1, size), directions, rng.uniform(0.3, 2, 16))
    factor, sampler, key = low_rank.color(np.eye(size)), jb.HMC(), jax.random.key(0)

    @jax.jit
    def step(metric, theta):
        tuning = sampler.initial_tuning(target)
        tuning = tuning._replace(geometry=Geometry(metric, 0.2, 20), frequency=0.7)
        return sampler.step(key, sampler.init(key, theta, target), target, tuning, jb.Clock())

    theta = rng.normal(1, 0.8, (size, 8))
    (one, info), (other, expected) = (
        step(metric, theta) for metric in (low_rank, Dense(factor, np.linalg.inv(factor)))
    )
    np.testing.assert_allclose(one.position, other.position, atol=1e-9)
    np.testing.assert_allclose(info["acceptance"], expected["acceptance"])
    assert 0.3 < info["acceptance"].mean() < 1 and info["evaluations"] > 3
