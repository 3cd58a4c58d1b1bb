import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import jbayes as jb
from jbayes.numerics import bits, elementary

KEY, N = jax.random.key(11), 200_000
gamma = jax.jit(lambda a, rate: jb.random.gamma(KEY, a, rate, N))
truncated = jax.jit(lambda low, high: jb.random.truncated_normal(KEY, 0.0, 1.0, low, high, N))


def follows(draws, law):
    return stats.kstest(np.asarray(draws), law.cdf).pvalue > 1e-3


def test_keys_are_those_of_jax():
    data = jax.random.key_data
    assert np.array_equal(data(jb.random.split(KEY, 5)), data(jax.random.split(KEY, 5)))
    assert np.array_equal(bits.derive(np.asarray(data(KEY)), 9), data(jax.random.fold_in(KEY, 9)))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_normal_and_uniform(dtype):
    draws = np.asarray(jb.random.normal(KEY, 10 * N, dtype))
    assert follows(draws, stats.norm) and follows(jb.random.uniform(KEY, N, dtype), stats.uniform)
    assert (
        stats.binomtest(int((abs(draws) > 4).sum()), len(draws), 2 * stats.norm.sf(4)).pvalue > 1e-3
    )
    other = jb.random.normal(KEY, 10 * N, dtype, stream=1)
    assert abs(np.corrcoef(draws, other)[0, 1]) < 4 / len(draws) ** 0.5


@pytest.mark.parametrize("a", [0.05, 0.5, 1.0, 2.5, 40.0, 1e12])
def test_gamma_has_a_rate(a):
    assert follows(gamma(a, 3.0), stats.gamma(a, scale=1 / 3))
    assert a > 1e6 or not follows(gamma(a * 1.03, 3.0), stats.gamma(a, scale=1 / 3))


def test_gamma_with_one_key_a_chain():
    draws = jax.jit(jax.vmap(lambda key: jb.random.gamma(key, 1.2)))(jax.random.split(KEY, N))
    assert follows(draws, stats.gamma(1.2))


def test_vague_gamma_keeps_its_logarithm():
    logs = np.asarray(jb.random.log_gamma(KEY, 0.001, shape=N))
    assert abs(logs.mean() - special.digamma(0.001)) < 4 * 1000 / N**0.5
    assert (np.asarray(gamma(0.001, 1.0)) > 0).all()


def test_invalid_parameters_give_nan_and_end():
    for a, rate in [(0.0, 1.0), (-1.0, 1.0), (np.nan, 1.0), (1.0, -1.0)]:
        assert np.isnan(gamma(a, rate)).all()
    assert np.isnan(truncated(2.0, 1.0)).all()


def test_inverse_chi_square_and_beta():
    assert follows(jb.random.scaled_inverse_chi2(KEY, 7, 3.0, N), stats.invgamma(3.5, scale=1.5))
    assert follows(jb.random.beta(KEY, 30.0, 0.7, N), stats.beta(30, 0.7))


@pytest.mark.parametrize(
    "bounds",
    [
        (9, 1e6),
        (-np.inf, -40),
        (-1, 2),
        (0, np.inf),
        (3.9, 4.2),
        (4.01, 4.02),
        (-np.inf, np.inf),
        (300, 301),
    ],
)
def test_truncated_normal(bounds):
    assert follows(truncated(*map(float, bounds)), stats.truncnorm(*bounds))


def test_far_tail_has_the_published_mean():
    assert np.mean(truncated(9.0, 1e6)) == pytest.approx(9.1085, abs=4 * 0.11 / N**0.5 + 5e-5)


def test_normal_from_precision():
    precision, information = np.array([[4.0, 3.0], [3.0, 9.0]]), np.array([1.0, -2.0])
    draw = jax.vmap(lambda key: jb.random.normal_from_precision(key, precision, information))
    offsets = np.asarray(jax.jit(draw)(jax.random.split(KEY, N))) - np.linalg.solve(
        precision, information
    )
    assert follows(np.einsum("ni,ij,nj->n", offsets, precision, offsets), stats.chi2(2))


@given(st.floats(1e-300, 1e300), st.floats(-0.999999, 10))
def test_own_logarithms(x, y):
    assert float(elementary.log(jnp.float64(x))) == pytest.approx(np.log(x), rel=1e-15)
    assert float(elementary.log1p(jnp.float64(y))) == pytest.approx(
        np.log1p(y), rel=2e-15, abs=1e-300
    )


def test_own_logarithms_at_the_edges():
    edges = jnp.array([0.0, -1.0, np.inf, np.nan])
    np.testing.assert_array_equal(elementary.log(edges), [-np.inf, np.nan, np.inf, np.nan])


def test_binomial_with_five_million_trials():
    value = jb.densities.binomial_logit(1_500_100, 5_000_000, special.logit(0.3))
    assert float(value) == pytest.approx(stats.binom.logpmf(1_500_100, 5_000_000, 0.3), rel=1e-8)
    np.testing.assert_allclose(
        jb.densities.log1mexp(jnp.array([-1e-20, -50.0])), [np.log(1e-20), -np.exp(-50)]
    )
