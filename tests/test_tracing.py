"""A user's function is read afresh at each call, whatever JAX has cached."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint
from jax.scipy.stats import gamma, norm, t

import jbayes as jb
from jbayes.numerics.tracing import fingerprint, trace

SHIFT = 0.0


def shifted(x):
    return x + SHIFT


def carried(x, _):
    return x + SHIFT, None


def looped(i, x):
    return x + SHIFT


def counted(state):
    return state[0] + 1, state[1] + SHIFT


def first(state):
    return state[0] < 1


def slope(y, time):
    return SHIFT + 0 * y


@functools.partial(jax.jit, static_argnums=0)
def applied(function, x):
    return function(x)


JITTED, INLINED = jax.jit(shifted), jax.jit(shifted, inline=True)
REMATTED, BY_NAME = jax.checkpoint(shifted), {"f": jax.jit(shifted)}
UFUNC, VMAPPED = jnp.frompyfunc(shifted, 1, 1), jax.jit(jax.vmap(shifted))
CACHED = {
    "jit": lambda x: JITTED(x),
    "jit made inside": lambda x: jax.jit(shifted)(x),
    "inline": lambda x: INLINED(x),
    "in a dict": lambda x: BY_NAME["f"](x),
    "static argument": lambda x: applied(shifted, x),
    "jit of vmap": lambda x: VMAPPED(x[None])[0],
    "vmap of jit": lambda x: jax.vmap(BY_NAME["f"])(x[None])[0],
    "scan": lambda x: lax.scan(carried, x, length=1)[0],
    "fori_loop": lambda x: lax.fori_loop(0, 1, looped, x),
    "while_loop": lambda x: lax.while_loop(first, counted, (0, x))[1],
    "cond": lambda x: lax.cond(x > -9, shifted, jnp.negative, x),
    "switch": lambda x: lax.switch(0, [shifted, jnp.negative], x),
    "checkpoint": lambda x: REMATTED(x),
    "odeint": lambda x: odeint(slope, x, jnp.array([0.0, 1.0]))[1],
    "piecewise": lambda x: jnp.piecewise(x, [x > -9], [shifted]),
    "frompyfunc": lambda x: UFUNC(x),
    "apply": lambda x: x[None].at[0].apply(shifted)[0],
    "closure_convert": lambda x: jax.closure_convert(shifted, x)[0](x),
}


@pytest.mark.parametrize("name", CACHED)
def test_a_global_under_a_cached_trace_is_read_again(name, monkeypatch):
    model = jb.Model(lambda p, data: CACHED[name](p["x"]), {"x": jb.real()})
    # The density reaches the function through a dict, or names it.
    direct = jb.Model(lambda p, data, f=CACHED[name]: f(p["x"]), {"x": jb.real()})
    for shift in 0.0, 3.0:
        monkeypatch.setitem(globals(), "SHIFT", shift)
        for each in model, direct:
            density = each.target().density
            assert density({"x": np.float64(1)}, None) == pytest.approx(1 + shift)


def test_the_posterior_follows_a_global_under_jit(monkeypatch):
    model = jb.Model(lambda p, data: -(JITTED(p["x"]) ** 2) / 2, {"x": jb.real()})
    for shift in 0.0, 3.0:
        monkeypatch.setitem(globals(), "SHIFT", shift)
        row = jb.sample(model, jb.RandomWalk(), seed=1).summary().loc["x"]
        assert abs(row["mean"] + shift) < 4 * row["mcse"]


def test_the_functions_of_jax_are_traced_once():
    runs = []

    def density(x):
        runs.append(x)
        terms = norm.logpdf(x) + gamma.logpdf(x, 2.0) + t.logpdf(x, 4) + jax.nn.softplus(x)
        return jnp.where(x > 0, terms, 0).at[0].add(1).sum() + jax.nn.logsumexp(x)

    def calls():
        equations = trace(density, np.ones(3)).program.jaxpr.eqns
        return [e.params["jaxpr"] for e in equations if e.params.get("name") == "_where"]

    assert calls()[0] is calls()[0] and len(runs) == 2


def with_rule(kind, factor):
    """x²/2, whose rule gives `factor` times its slope."""

    def half_square(x):
        return x**2 / 2

    if kind == "vjp":
        function = jax.custom_vjp(half_square)
        function.defvjp(lambda x: (half_square(x), x), lambda x, g: (factor * x * g,))
        return function
    function = jax.custom_jvp(half_square)
    if kind == "jvps":
        function.defjvps(lambda dx, _, x: factor * x * dx)
    elif kind == "second order":
        inner = jax.custom_jvp(lambda x: x)
        inner.defjvp(lambda x, dx: (x[0], factor * dx[0]))
        function.defjvp(lambda x, dx: (half_square(x[0]), inner(x[0]) * dx[0]))
    else:
        function.defjvp(lambda x, dx: (half_square(x[0]), factor * x[0] * dx[0]))
    if kind == "in a loop":
        return lambda x: lax.scan(lambda c, _: (function(c), None), x, length=1)[0]
    return function


@pytest.mark.parametrize("kind", ["jvp", "jvps", "vjp", "second order", "in a loop"])
def test_a_derivative_rule_is_part_of_the_program(kind):
    wrong, right, again = (fingerprint(trace(with_rule(kind, f), 1.0)) for f in (4.0, 1.0, 1.0))
    assert wrong != right == again


def test_laplace_follows_a_corrected_rule():
    for factor in 4.0, 1.0:
        function = with_rule("jvp", factor)
        model = jb.Model(lambda p, data, f=function: -f(p["x"]), {"x": jb.real()})
        assert jb.laplace(model).covariance[0, 0] == pytest.approx(1 / factor, rel=1e-4)
