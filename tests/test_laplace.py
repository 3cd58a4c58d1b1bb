"""Modes of posteriors with many rows, where a subsample is searched, and with several peaks."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from jax.scipy.stats import norm

import jbayes as jb
from jbayes.inference.climbing import Climber
from jbayes.numerics.subsampling import subsampled
from jbayes.numerics.tracing import trace

ROWS = 9000


@pytest.fixture
def kept(monkeypatch):
    """For each search, whether the subsample's peak was kept."""
    found, original = [], Climber._from_a_subsample

    def watched(*args):
        found.append((summit := original(*args)) is not None)
        return summit

    monkeypatch.setattr(Climber, "_from_a_subsample", watched)
    return found


@pytest.mark.parametrize("init", [None, pytest.param({"b": np.zeros(3)}, marks=pytest.mark.slow)])
def test_many_rows_give_the_maximum_likelihood_of_them_all(kept, init):
    rng = np.random.default_rng(0)
    X = sm.add_constant(rng.normal(size=(ROWS, 2)))
    y = rng.poisson(np.exp(X @ [0.3, 0.5, -0.2]))

    def density(p, data):
        return dist.Poisson(jnp.exp(data["X"] @ p["b"])).log_prob(data["y"]).sum()

    found = jb.laplace(jb.Model(density, {"b": jb.real(3)}, {"X": X, "y": y}), init=init)
    peer = sm.Poisson(y, X).fit(disp=0, tol=1e-12)
    assert kept == [True] and found.converged
    assert found.mean == pytest.approx(peer.params, abs=1e-9)
    assert found.covariance == pytest.approx(peer.cov_params(), rel=1e-7)
    assert found.mode.log_density == pytest.approx(peer.llf, abs=1e-6)


def test_rows_that_a_subsample_misses_still_choose_the_mode(kept):
    def density(p, data):
        near = jnp.logaddexp(norm.logpdf(p["x"], 1.5, 0.2), -3.0)
        bulk = norm.logpdf(data["y"], p["m"] ** data["power"]).sum()
        pull = (data["rare"] * near + data["tilt"] * p["m"]).sum()
        return bulk + pull + norm.logpdf(p["x"]) + norm.logpdf(p["m"], data["centre"])

    y = np.random.default_rng(0).normal(1, 1, ROWS)
    one = np.zeros(ROWS)
    one[np.setdiff1d(np.arange(ROWS), subsampled(trace(jnp.sum, y), 1024).rows[ROWS])[0]] = 1

    def mode(**changes):
        data = {"y": y, "power": 1, "rare": 0 * one, "tilt": 0 * one, "centre": 0.0} | changes
        return jb.optimize(jb.Model(density, {"m": jb.real(), "x": jb.real()}, data)).values

    # On the other rows, x has its prior and a single peak at 0.
    assert mode(rare=5 * one)["x"] == pytest.approx(1.5, abs=0.05)
    # On the other rows, m has peaks at ±1, and the prior makes the positive one higher.
    assert mode(power=2, tilt=-20 * one, centre=1.0)["m"] == pytest.approx(-1, abs=0.05)
    assert kept == [False, False]


X = np.random.default_rng(1).normal(size=(ROWS, 3))
GROUP = np.arange(ROWS) % 3


@pytest.mark.parametrize(
    "function",
    [
        lambda b, X, group: jnp.logaddexp(0, X @ b).sum(),
        lambda b, X, group: (X[:, 0] * b[group]) @ X[:, 1],
        lambda b, X, group: jnp.take_along_axis(X * b, group[:, None], 1).sum(),
        lambda b, X, group: (jnp.stack([X[:, 0], X[:, 2]]).T.cumsum(1) * b[:2]).sum(),
    ],
)
def test_a_subsample_is_the_function_of_its_rows_weighted_up(function):
    b = np.array([0.5, -1.0, 2.0])
    few = subsampled(trace(function, b, X, GROUP), 100)
    rows = few.rows[ROWS]
    assert few(b, X, GROUP) == pytest.approx(90 * function(b, X[rows], GROUP[rows]))
    assert few.without_rows()(b, X, GROUP) == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda y: (y[1:] * y[:-1]).sum(),
        lambda y: y.cumsum().sum(),
        lambda y: (y * y[::-1]).sum(),
        lambda y: (y * y[GROUP]).sum(),
        lambda y: (y * jnp.arange(ROWS)).sum(),
        lambda y: y.reshape(-1, 2).prod(1).sum(),
        lambda y: jnp.sort(y) @ y,
    ],
)
def test_rows_that_depend_on_each_other_have_no_subsample(function):
    assert subsampled(trace(function, X[:, 0]), 100) is None


def test_a_mode_that_is_left_out_is_reported():
    def density(p, data):
        return jnp.logaddexp(norm.logpdf(p["x"], -1.5, 0.01), data + norm.logpdf(p["x"], 1.5, 0.01))

    model = jb.Model(density, {"x": jb.real()}, -1.0)
    with pytest.warns(jb.ConvergenceWarning, match="at least 2 modes"):
        normal = jb.laplace(model)
    assert normal.mean == pytest.approx(-1.5) and not normal.sample(seed=1).converged
    with pytest.warns(jb.ConvergenceWarning, match="another mode"):
        assert not jb.importance_sample(model, seed=1).converged
    with pytest.warns(jb.ConvergenceWarning, match="another mode"):
        jb.rejection_sample(model, draws=100, seed=1)
    assert jb.laplace(model.with_data(-8.0)).converged


def test_many_separated_rows_have_no_mode():
    def density(p, x):
        return -jnp.logaddexp(0, -p["slope"] * x).sum()

    model = jb.Model(density, {"slope": jb.real()}, 1 + np.abs(X[:, 0]))
    with pytest.raises(jb.InputError, match="No maximum"):
        jb.laplace(model)
