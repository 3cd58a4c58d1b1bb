"""The CPU evaluator must give what `jax.vmap` gives, values and gradients alike."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy import linalg, special, stats

import jbayes as jb
from jbayes.model import target
from jbayes.numerics import programs
from jbayes.numerics.lanes import map_lanes
from jbayes.numerics.tracing import trace

RNG = np.random.default_rng(0)
X, Y, GROUP = RNG.normal(size=(40, 6)), RNG.normal(size=40), RNG.integers(6, size=40)


def matrices(x):
    factor = jnp.linalg.cholesky(jnp.outer(x, x) + jnp.exp(x[0]) * jnp.eye(6))
    solves = [
        jax.lax.linalg.triangular_solve(
            factor if lower else factor.T,
            X[:6],
            left_side=left,
            lower=lower,
            transpose_a=flip,
            unit_diagonal=left and flip,
        )
        for left, lower, flip in [
            (True, True, True),
            (False, True, False),
            (True, False, False),
            (False, False, True),
        ]
    ]
    return jnp.sin(sum(solves) @ x).sum() + linalg.cho_solve((factor, True), x) @ (factor @ x)


def regressions(x):
    mean, sd = x[0] + X @ x + x[1] * x[GROUP], jnp.exp(x[2])
    shifted = (mean / sd + x[3]).reshape(8, 5)
    logistic = (Y > 0) * mean - jax.nn.softplus(mean)
    return (
        stats.norm.logpdf(Y, mean, sd).sum()
        + stats.t.logpdf(Y, 1 + sd, mean).mean()
        + jnp.cos(shifted.sum(0)).sum() * jnp.tanh(shifted.T.sum(0)).prod()
        + logistic.sum()
        + jnp.broadcast_to(x[4], (30, 2)).sum()
        + ((2 - mean * sd) ** 2 * -mean).sum()
    )


def long_products(x):
    tall = np.random.default_rng(2).normal(size=(2100, 20)) / 10
    spread = jnp.sin(x.sum() + np.arange(20))
    return jnp.tanh(tall @ spread).sum() + (jnp.cos(spread @ tall.T) @ tall) @ spread


def control_flow(x):
    last, path = jax.lax.scan(lambda e, y: (y - jnp.tanh(x[0]) * e,) * 2, x[1], jnp.asarray(Y))
    branch = jax.lax.cond(x[2] > 0, jnp.sin, jnp.cos, x[3])
    picked = (
        jnp.asarray(Y)[jnp.argmax(x)] + x[jnp.argmin(x)] + x.at[2].set(1.0).at[GROUP].add(path) @ x
    )
    return last + branch + picked + special.logsumexp(jnp.sort(x) * jnp.cumsum(x)) + x[:0].sum()


@pytest.mark.parametrize(
    "function", [matrices, regressions, long_products, control_flow, lambda x: jnp.float64(1)]
)
def test_agrees_with_vmap(function):
    points, both = RNG.normal(size=(6, 9)), jax.value_and_grad(function)
    ours = jax.jit(lambda x: map_lanes(both, x))(points)
    for got, wanted in zip(ours, jax.jit(jax.vmap(both, -1, -1))(points), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-10)


def test_a_matrix_that_is_not_positive_definite_gives_nan():
    def determinant(x):
        return jnp.diag(jnp.linalg.cholesky(jnp.array([[1, x], [x, 1]]))).prod()

    values = map_lanes(determinant, np.array([0.6, 2.0] * 4))
    np.testing.assert_allclose(values, [0.8, np.nan] * 4)


def both_ways(function, points):
    """Operation by operation, since a compiler may itself regroup either program."""
    both = jax.value_and_grad(function)
    return map_lanes(both, points), jax.vmap(both, -1, -1)(points)


TIMES = np.arange(1.0, 200.0)


@pytest.mark.parametrize(
    ("function", "points"),
    [
        (lambda xp, k: xp.floor(TIMES / xp.round(k)).sum(), np.arange(40.0, 104.0)),
        (
            # The logarithm is JAX's on both sides, since NumPy's may differ in the last bit.
            lambda xp, x: xp.floor(xp.asarray(jnp.log(TIMES * x)) / xp.asarray(jnp.log(x))).sum(),
            np.arange(2.0, 14.0),
        ),
        (
            lambda xp, x: xp.sqrt(1 - (TIMES * x / (TIMES * x).max()) ** 2).sum(),
            np.linspace(1, 9, 64),
        ),
        (lambda xp, s: ((TIMES * 1e170 / s) ** 2).sum(), np.array([1e170, 3e171])),
        (lambda xp, s: ((TIMES * 1e-170 / s) ** 2).sum(), np.array([1e-170, 3e-171])),
    ],
)
def test_no_rewrite_changes_more_than_rounding(function, points):
    """One point at a time in NumPy is the reference, since XLA has a rewrite of its own."""
    traced, plain = (
        trace(functools.partial(function, jnp), points[0]),
        [function(np, x) for x in points],
    )
    assert np.isfinite(plain).all()
    for many in functools.partial(map_lanes, traced), jax.vmap(traced):
        np.testing.assert_allclose(jax.jit(many)(points), plain, rtol=1e-9)


def test_a_rounded_period_inside_a_loop_has_its_whole_mass():
    def log_density(p, data):
        def add(total, time):
            return total + (jnp.floor(time / jnp.round(p["k"])) != jnp.floor(time / 49)).sum(), None

        return -3.0 * jax.lax.scan(add, 0, data.reshape(2, -1))[0]

    model = jb.Model(log_density, {"k": jb.interval(47.5, 50.5)}, np.arange(1.0, 51))
    fit = jb.sample(model, jb.RandomWalk(), seed=1)
    found = fit.probability(lambda p: jnp.round(p["k"]) == 49)
    assert abs(found.value - 1 / (1 + 2 * np.exp(-3))) < 4 * found.se


# Each takes a vector and a number that both vary by chain.
STEPS = [
    lambda v, a: v * a,
    lambda v, a: v / a,
    lambda v, a: v + a,
    lambda v, a: -v,
    lambda v, a: v**2,
    lambda v, a: v * v[::-1],
    lambda v, a: jnp.floor(v),
    lambda v, a: v / jnp.round(a),
    lambda v, a: v % (a * np.pi),
    lambda v, a: v / v.max(),
    lambda v, a: jnp.sqrt(1 - (v / v.max()) ** 2),
    lambda v, a: jnp.log(v),
    lambda v, a: jnp.log1p(v),
    lambda v, a: jnp.where(v / a >= 1, v, 2 * v),
    lambda v, a: v * (v == jnp.ceil(v)),
    lambda v, a: v.astype(int) * a,
    lambda v, a: jnp.tanh(v),
]


@settings(max_examples=15)
@given(
    st.lists(st.sampled_from(STEPS), min_size=1, max_size=5), st.sampled_from([-170, -9, 0, 9, 170])
)
@pytest.mark.slow
def test_generated_programs_agree_with_vmap(steps, exponent):
    def function(x):
        vector = TIMES * 10.0**exponent * jnp.round(x[0])
        for step in steps:
            vector = step(vector, x[1])
        return vector.sum()

    points = np.array([[1.0, 2, 3, 7], np.array([49.0, 7, 3, 10]) * 10.0**exponent])
    # A gradient times its point has the value's units, and may cancel to a rounding of the value.
    with np.errstate(all="ignore"):
        ours, plain = (
            np.vstack([value, np.asarray(gradient) * points])
            for value, gradient in both_ways(trace(function, points[:, 0]), points)
        )
    # Where the plain program overflows, one that adds up first need not.
    fine = np.isfinite(plain)
    scale = np.where(fine, abs(plain), 0).max(0) + 1e-290
    np.testing.assert_allclose((ours / scale)[fine], (plain / scale)[fine], rtol=0, atol=1e-9)


@pytest.mark.parametrize("fault", ["everywhere", "only in the posterior", "raises"])
def test_a_run_leaves_lanes_that_are_wrong(fault, monkeypatch):
    """The starts lie within 2 of 0, and the posterior is N(20, 1)."""

    def wrong(function, theta, given):
        assert fault != "raises"
        return map_lanes(function, theta, given) + theta[0] * (
            (theta[0] > 10) | (fault == "everywhere")
        )

    monkeypatch.setattr(programs, "_cache", type(programs._cache)())
    monkeypatch.setattr(target, "map_lanes", wrong)
    constant = len(fault)  # Another program for each fault, so that no trace is used again.
    model = jb.Model(lambda p, data: constant - (p["x"] - 20) ** 2 / 2, {"x": jb.real()})
    fit = jb.sample(
        model, jb.RandomWalk(), init=lambda key, data: {"x": jb.random.uniform(key)}, seed=1
    )
    assert abs(fit.summary()["mean"] - 20).item() < 4 * fit.summary()["mcse"].item()
