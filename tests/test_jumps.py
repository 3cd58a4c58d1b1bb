"""`sensitivity` refuses an entry that moves a jump in the density, and no other."""

import jax.numpy as jnp
import numpy as np
import pytest
from conftest import ignoring_convergence

import jbayes as jb

X = np.random.default_rng(1).normal(size=(8, 200))


def sensitivity(term, a):
    model = jb.Model(
        lambda p, d: term(p["x"], d["a"]) - p["x"] ** 2 / 2, {"x": jb.real()}, {"a": a}
    )
    with ignoring_convergence():
        return jb.sensitivity(jb.Fit.from_draws({"x": X}, model=model), "a")


@pytest.mark.parametrize(
    ("term", "a"),
    [
        (lambda x, a: 0.5 * (x > a) + a * x / 100, 0.0),
        (lambda x, a: jnp.where(x + 2000 > a, 0.1, 0).sum() + jnp.sin(a[0]), [1999.0, 2001.5]),
        (lambda x, a: jnp.floor(x * a) / 10 + a * x, 3.0),
    ],
)
def test_a_jump_is_refused(term, a):
    with pytest.raises(jb.InputError, match="moves a jump"):
        sensitivity(term, a)


@pytest.mark.parametrize(
    "term",
    [
        lambda x, a: -30 * jnp.abs(x - a),
        lambda x, a: jnp.sin(20 * a * x) + (9 * a) ** 4,
        lambda x, a: a * x + 5.0 * (a > 0.6) + 2.0 * (x > 0),
    ],
)
def test_a_kink_a_ripple_and_a_jump_that_stays_are_not(term):
    assert np.isfinite(sensitivity(term, 0.5).value).all(axis=None)
