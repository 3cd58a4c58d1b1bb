import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from benchmarks.posteriors import beetles
from cases import normal_model
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jbayes as jb

# Each support, with the entries of its value that its density is with respect to.
SUPPORTS = [
    (jb.real(2, 2), jnp.ravel),
    (jb.positive(3), jnp.ravel),
    (jb.interval(-1, [2, 5]), jnp.ravel),
    (jb.interval(3, math.inf), jnp.ravel),
    (jb.interval(-math.inf, 3, 2), jnp.ravel),
    (jb.simplex(4), lambda x: x[:-1]),
    (jb.ordered(3), jnp.ravel),
    (jb.covariance(3), lambda x: x[np.tril_indices(3)]),
]


@pytest.mark.parametrize(("support", "coordinates"), SUPPORTS, ids=[str(s) for s, _ in SUPPORTS])
def test_supports_invert_and_have_the_right_jacobian(support, coordinates):
    @jax.jit
    def both_ways(free):
        value, log_jacobian = support.constrain(free)
        matrix = jax.jacobian(lambda x: coordinates(support.constrain(x)[0]))(free)
        return support.unconstrain(value), log_jacobian - jnp.linalg.slogdet(matrix)[1]

    @given(arrays(float, support.size, elements=st.floats(-3, 3)))
    def holds(free):
        back, error = both_ways(free)
        np.testing.assert_allclose(back, free, atol=1e-6)
        assert abs(error) < 1e-7

    holds()


def test_the_flat_vector_follows_the_declared_order():
    params = {"z": jb.real(), "b": jb.positive(2), "a": jb.real()}
    model = jb.Model(lambda p, data: p["z"] + 10 * p["a"], params)
    values = model.constrain([1.0, 0.0, 0.0, 3.0])
    assert list(values) == ["z", "b", "a"] and values["z"] == 1 and values["a"] == 3
    np.testing.assert_allclose(model.unconstrain(values), [1, 0, 0, 3])
    np.testing.assert_allclose(jax.jit(jax.grad(model.log_posterior))(np.zeros(4)), [1, 1, 1, 10])


def test_log_posterior_is_differentiable_in_the_data():
    model = normal_model([1.0], [2.0])
    slopes = jax.grad(model.log_posterior, argnums=1)(np.array([3.0]), model.data)
    np.testing.assert_allclose(slopes["mean"], [0.5])


def test_dose_response_is_the_published_density():
    theta = np.array([1.81, -4, -1]) + np.random.default_rng(0).normal(0, 0.02, (5, 3))
    models = jb.models.dose_response(jb.datasets.beetles()), beetles()
    ours, published = (jax.jit(jax.vmap(model.log_posterior))(theta) for model in models)
    assert np.ptp(ours - published) < 1e-9


def test_data_may_be_lists_and_frames_and_is_not_shared():
    y = np.zeros(2)
    model = jb.Model(
        None, {"x": jb.real()}, {"y": y, "n": [1, 2], "frame": pd.DataFrame({"a": [1.5]})}
    )
    y += 1
    assert model.data["y"].sum() == 0 and model.data["n"].shape == (2,)
    assert model.data["frame"]["a"] == [1.5]


@pytest.mark.parametrize(
    ("log_density", "message"),
    [
        (lambda p, d: jnp.nan * p["x"].sum(), "NaN"),
        (lambda p, d: jnp.inf + p["x"].sum(), r"\+inf"),
        (lambda p, d: -(p["x"] ** 2), "scalar"),
        (lambda p, d: None, "returned None"),
        (lambda p, d: np.sum(np.exp(p["x"])), "NumPy"),
        (lambda p, d: math.exp(p["x"][0]), "plain number"),
        (lambda p, d: 0.0 if p["x"][0] > 0 else -1.0, "jnp.where"),
        (lambda p, d: p["beta"], "'beta'"),
        (
            lambda p, d: -((p["x"] - d["y"]) ** 2).sum(),
            r"missing or infinite values in data\['y'\]",
        ),
    ],
)
def test_bad_densities_are_named(log_density, message):
    with pytest.raises(jb.InputError, match=message):
        jb.sample(jb.Model(log_density, {"x": jb.real(2)}, {"y": [1.0, np.nan]}), seed=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jb.Model(None, {"x": jb.real}), "parentheses"),
        (lambda: jb.Model(None, {"chain": jb.real()}), "chain"),
        (lambda: jb.Model(None, {"x": jb.real()}, {"g": ["a", "b"]}), "numbers only"),
        (lambda: jb.interval(2, 1), "low < high"),
        (lambda: jb.real(0), "at least 1"),
        (
            lambda: jb.models.dose_response([1, 2], [3, 9], [5, 5]),
            "larger than exposed at position 1",
        ),
        (lambda: jb.models.dose_response([1, np.nan], [3, 3], 5), "dose is missing"),
        (lambda: jb.NUTS(target_accept=1.5), "target_accept"),
    ],
)
def test_bad_declarations_are_named(call, message):
    with pytest.raises(jb.InputError, match=message):
        call()
