"""Indices that JAX would clamp, drop or wrap are refused, and valid ones are not."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax

import jbayes as jb
from jbayes.model.indices import out_of_bounds

FROM_ZERO, FROM_ONE, MISSING = [0, 1, 2, 1], [1, 2, 3, 2], [0, -1, 2, 1]


def model_of(term, codes):
    return jb.Model(
        lambda p, data: jnp.sum(term(p["u"], data["g"])) - p["u"] @ p["u"],
        {"u": jb.real(3)},
        {"g": np.array(codes)},
    )


def faults(term, *codes):
    density = model_of(term, codes[0]).target().density
    return out_of_bounds("it", density, {"g": np.array(codes)})


LOOKUPS = {
    "array": lambda u, g: u[g],
    "scalar": lambda u, g: u[g[2]] + u[g[1]],
    "python loop": lambda u, g: sum(u[code] for code in g),
    "vmap": lambda u, g: jax.vmap(lambda code: u[code])(g),
    "scan": lambda u, g: lax.scan(lambda total, code: (total + u[code], None), 0.0, g)[0],
    "map": lambda u, g: lax.map(lambda code: u[code], g),
    "fori_loop": lambda u, g: lax.fori_loop(0, 4, lambda i, total: total + u[g[i]], 0.0),
    "while": lambda u, g: lax.fori_loop(0, g[0] + 3, lambda i, total: total + u[g[i]], 0.0),
    "carried": lambda u, g: lax.scan(lambda last, code: (code, u[last]), 0, g)[1],
    "cond": lambda u, g: lax.cond(g[0] >= 0, lambda: u[g], lambda: jnp.zeros(4)),
    "checkpoint": lambda u, g: jax.checkpoint(lambda u, g: u[g])(u, g),
    "matrix": lambda u, g: jnp.outer(u, jnp.arange(1, 6))[g, 4],
    "from floats": lambda u, g: u[(g * 1.0).astype(int)],
    "add": lambda u, g: jnp.zeros(3).at[g].add(1.0) * u,
}


def some_slow(names, quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]


@pytest.mark.parametrize("name", some_slow(LOOKUPS, ["scalar", "python loop", "vmap", "scan"]))
def test_codes_from_one_and_missing_codes_are_found(name):
    found = faults(LOOKUPS[name], FROM_ZERO, FROM_ONE, MISSING)
    assert list(found) == [1, 2]
    assert "entry 3 of an axis of length 3" in found[1] and "entry -1 of an axis" in found[2]


@pytest.mark.parametrize(
    ("term", "codes", "message"),
    [
        (lambda u, g: u[3], FROM_ZERO, "entry 3 of an axis of length 3"),
        (lambda u, g: u[:1][1], FROM_ZERO, "entry 1 of an axis of length 1"),
        (lambda u, g: u[np.array(FROM_ONE)], FROM_ZERO, "entry 3"),
        (lambda u, g: u[g - 1], FROM_ZERO, "entry -1"),
        (lambda u, g: jnp.take(u, g), MISSING, "entry -1"),
        (lambda u, g: jnp.take_along_axis(u, g, 0), MISSING, "entry -1"),
        (lambda u, g: jax.ops.segment_sum(jnp.ones(4), g, 3) * u, FROM_ONE, "entry 3"),
        (lambda u, g: u[g], pd.Categorical(["a", None, "b", "c"]).codes, "missing category"),
    ],
)
def test_a_run_is_refused(term, codes, message):
    with pytest.raises(jb.InputError, match=message):
        jb.sample(model_of(term, codes))


def cyclic(u, g):
    return lax.fori_loop(0, 3, lambda i, total: total + u[i] * u[i - 1], 0.0)


def draws_by_rejection(u, g):
    return jax.random.gamma(jax.random.key(0), jnp.exp(u))[g]


VALID = {
    "from the end": (lambda u, g: u[-1] + u[np.array([0, -2])] + cyclic(u, g), MISSING),
    "fill": (lambda u, g: u.at[g].get(mode="fill", fill_value=0), FROM_ONE),
    "clip": (lambda u, g: jnp.take(u, g, mode="clip") + u.at[g].get(mode="clip"), FROM_ONE),
    "modulo": (lambda u, g: u[g % 3] + u[jnp.maximum(g, 0)] + jnp.append(u, 0)[g + 1], MISSING),
    "no index": (lambda u, g: u[abs(g)] * jnp.where(g < 0, g + 12, g), MISSING),
    "masked code": (lambda u, g: jnp.where(g >= 0, u[g], 0), MISSING),
    "masked end": (lambda u, g: lax.map(lambda i: (i < 2) * u[i + 1], g), FROM_ZERO),
    "padded segments": (lambda u, g: jax.ops.segment_sum(jnp.ones(4), g, 3) * u, MISSING),
    "follows a parameter": (lambda u, g: u[(u[0] - 1900).astype(int) + g], FROM_ZERO),
    "library": (lambda u, g: jnp.interp(9.0 * g, jnp.arange(3.0), jnp.sort(u)), MISSING),
    "batched loop": (draws_by_rejection, FROM_ZERO),
}


@pytest.mark.parametrize("name", some_slow(VALID, ["from the end", "fill", "masked code"]))
def test_valid_lookups_pass(name):
    assert not faults(*VALID[name])


def test_it_compiles_once_and_not_at_all_without_a_lookup(compilations):
    assert not faults(lambda u, g: u[0] * g + u[-1], FROM_ONE) and not compilations
    assert not faults(LOOKUPS["array"], FROM_ZERO, FROM_ZERO)
    compilations.clear()
    assert not faults(LOOKUPS["array"], *[FROM_ZERO] * 10_000) and not compilations
    assert list(faults(LOOKUPS["array"], *[FROM_ZERO] * 9_999, FROM_ONE)) == [9_999]
