"""Updates of sd_marker, pi and sigma given the effects, and of sd_marker jointly with them.

Given thousands of effects, each has a narrow full conditional. So they are over-relaxed: reflected
in its mode. That about halves their autocorrelation time.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jbayes import random
from jbayes.model.space import Space
from jbayes.models.equations import interweaved
from jbayes.numerics import bits
from jbayes.numerics.products import column_sums
from jbayes.numerics.records import Array, Tree, Values
from jbayes.samplers.metropolis import choose, metropolis_test

# The other iterations draw afresh, which works whatever the shape of the conditional law.
_REFLECTED_SHARE = 0.85
_RELAXATION = -0.9
_NEWTON_STEPS = 2


def sums_of(effects: Array, weights: Array) -> tuple[Array, Array]:
    """The number of non-zero effects and their sum of squares, which are sufficient for their prior."""
    return column_sums((effects != 0).astype(effects.dtype)), column_sums(effects**2 / weights)


def draw_scales(
    key: Array,
    p: Values,
    sums: tuple[Array, Array],
    space: Space,
    data: Tree,
    errors: Tree = None,
) -> dict[str, Any]:
    """One chain's sd_marker and pi, given the `sums_of` its effects.

    With those of the `errors` too, any unknown sigma moves with them.
    """
    (count, squares), markers = sums, data["panel"].size
    information, guess = {"sd_marker": 2 * count + 1}, {"sd_marker": jnp.sqrt(squares / count)}
    if errors is not None and "sigma" in space.names:
        information = {"sigma": 2 * errors[0]} | information
        guess["sigma"] = jnp.sqrt(errors[1] / errors[0])
    if "pi" in p:
        information["pi"] = 1 / (1 / (count + 1) + 1 / (markers - count + 1))
        guess["pi"] = (count + 1) / (markers + 2)

    def log_density(q: Values) -> Array:
        total = data["marker_prior"].log_kernel({**data["known"], **q})
        total -= count * jnp.log(q["sd_marker"]) + squares / (2 * q["sd_marker"] ** 2)
        if "sigma" in q:
            total += data["sigma_prior"].log_kernel(q["sigma"])
            total -= errors[0] * jnp.log(q["sigma"]) + errors[1] / (2 * q["sigma"] ** 2)
        if "pi" in q:
            total += count * jnp.log(q["pi"]) + (markers - count) * jnp.log1p(-q["pi"])
        return total

    space, (first, second) = space.subset(information), bits.split(key)
    precisions = jnp.stack([information[name] for name in space.names])
    walked = interweaved.walk(first, space, p, precisions**-0.5, log_density)
    reflected = reflect(second, space, p, guess, precisions, log_density)
    return choose(random.uniform(second, stream=1) < _REFLECTED_SHARE, reflected, walked)


def reflect(
    key: Array,
    space: Space,
    p: Values,
    guess: Values,
    precisions: Array,
    log_density: Callable[[Values], Array],
) -> dict[str, Array]:
    """A Metropolis step that proposes the mirror image in the mode.

    The `guess` at the mode must not depend on the parameters that move.
    """

    def at(theta: Array) -> Array:
        values, log_jacobian = space.constrain(theta, None)
        return log_density(values) + log_jacobian

    def newton(_: Array, theta: Array) -> Array:
        # The parameters are nearly independent, so a row of the Hessian sums to its diagonal.
        gradient, second_derivative = jax.jvp(jax.grad(at), (theta,), (jnp.ones_like(theta),))
        return theta + jnp.clip(gradient / jnp.maximum(-second_derivative, precisions), -1, 1)

    mode = jax.lax.fori_loop(0, _NEWTON_STEPS, newton, space.unconstrain(guess, None))
    here = space.unconstrain(p, None)
    moves, _ = metropolis_test(random.uniform(key), at(2 * mode - here) - at(here))
    return space.constrain(jnp.where(moves, 2 * mode - here, here), None)[0]


def stretch(key: Array, p: Values, fitted: Array, residuals: Array, data: Tree) -> Array:
    """A factor for one chain's sd_marker and all its effects. The records have equal weights."""

    def log_prior(factor: Array) -> Array:
        return data["marker_prior"].log_kernel({**p, "sd_marker": p["sd_marker"] * factor})

    sigma = p["sigma"] * math.sqrt(1 - _RELAXATION**2)
    return interweaved.stretch(key, fitted, (1 - _RELAXATION) * residuals, sigma, log_prior)
