"""The full conditional of each marker's effect, and a joint move of pi with a whole sweep."""

import jax
import jax.numpy as jnp

from jbayes import random
from jbayes.models.markers.block import Conditional
from jbayes.numerics import bits, elementary
from jbayes.numerics.products import column_sums
from jbayes.numerics.records import Array, Tree, Values
from jbayes.samplers.metropolis import choose, metropolis_test


def draw_effects(
    key: Array, p: Values, weights: Array, residuals: Array, data: Tree
) -> tuple[dict[str, Array], Array, Array]:
    """One Gibbs sweep. Returns the parameters, the residuals and each marker's r.

    Each marker's inclusion is drawn with its effect integrated out.
    """
    sd, shrinkage = _conditional(p, weights, data)
    noise, threshold = p["sigma"] * sd * random.normal(key, sd.shape), None
    if "pi" in p:
        uniform = random.uniform(key, sd.shape, stream=1)
        odds = uniform * (1 / p["pi"] - 1) / ((1 - uniform) * shrinkage)
        threshold = 2 * _log(odds) * p["sigma"] ** 2 / sd**2
    each = Conditional(sd**2, noise, threshold)
    residuals, r = data["panel"].sweep(
        bits.fold_in(key, 0), data["grams"], data.get("weights"), residuals, p["effect"], each
    )
    return {**p, "effect": each.draw(r)}, residuals, r


def draw_effects_and_pi(
    key: Array, p: Values, weights: Array, residuals: Array, data: Tree, step: Array
) -> tuple[dict[str, Array], Array, Array, Array]:
    """Add `step` to log(pi), at the same genomic variance, sweep, and accept or reject the two.

    Markers pass from the old prior to the new one by one, each while it is integrated out. The
    product of their ratios of marginal likelihoods is the ratio of an annealed move.
    The reverse move visits them in the opposite order, which is as likely.

    Also returns whether pi moved, and whether its step was reflected at 1.
    """
    (first, second), prior = bits.split(key), data["marker_prior"]
    proposed_log_pi = jnp.log(p["pi"]) + step
    pi = jnp.exp(-jnp.abs(proposed_log_pi))
    new = {**p, "pi": pi, "sd_marker": p["sd_marker"] * jnp.sqrt(p["pi"] / pi)}
    new, after, r = draw_effects(second, new, weights, residuals, data)
    log_ratio = log_marginal_ratio(new, p, weights, r, data)
    log_ratio += prior.log_kernel(new) - prior.log_kernel(p)
    log_ratio += jnp.log(pi / p["pi"]) / 2  # The Jacobians of log(pi) and log(sd_marker).
    moves, _ = metropolis_test(random.uniform(first, step.shape, stream=1), log_ratio)
    moves = elementary.computed_once(moves.astype(r.dtype)) > 0
    return *choose(moves, (new, after), (dict(p), residuals)), moves, proposed_log_pi > 0


def log_marginal_ratio(new: Values, old: Values, weights: Array, r: Array, data: Tree) -> Array:
    """The log ratio, new to old, of the product over markers of 1 − pi + pi × its Bayes factor."""

    def parts(p: Values) -> tuple[Array, Array]:
        sd, shrinkage = _conditional(p, weights, data)
        fit = (r * sd) ** 2 * (0.5 / p["sigma"] ** 2)
        return fit, p["pi"] * shrinkage + (1 - p["pi"]) * jnp.exp(-fit)

    (fit, rest), (old_fit, old_rest) = parts(new), parts(old)
    return column_sums(fit - old_fit + _log(rest / old_rest))


def _log(x: Array) -> Array:
    """In a loop of its own, since with AVX2 a longer one is not vectorised."""
    return elementary.log(jax.lax.optimization_barrier(x))


def _conditional(p: Values, weights: Array, data: Tree) -> tuple[Array, Array]:
    """An effect's conditional sd in units of sigma, and as a share of its prior sd."""
    lengths = jnp.diagonal(data["grams"], axis1=1, axis2=2).reshape(-1, 1)[: len(weights)]
    ratio = p["sd_marker"] / p["sigma"]
    shrinkage = jax.lax.rsqrt(1 + lengths * weights * ratio**2)
    return jnp.sqrt(weights) * ratio * shrinkage, shrinkage
