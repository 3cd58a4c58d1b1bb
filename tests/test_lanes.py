"""The CPU evaluator must give what `jax.vmap` gives, values and gradients alike."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import linalg, special, stats

from jbayes.numerics.lanes import map_lanes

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
