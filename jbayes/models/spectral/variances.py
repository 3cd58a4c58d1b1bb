"""Updates two sds given independent normal values, whose variances are linear in the two variances."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jbayes import random
from jbayes.numerics import elementary
from jbayes.numerics.products import product
from jbayes.numerics.records import Array, Tree, Values
from jbayes.samplers.metropolis import choose, metropolis_test

_STEPS = 16
# The longest step in the log of their ratio, whose tail is long where an sd may be 0.
_LONGEST_STEP = 3.0


class Squares(NamedTuple):
    """Each row of `sums` adds `counts` squares, of the variance first × sd₁² + second × sd₂²."""

    sums: Array
    counts: Array
    first: Array
    second: Array

    def with_rest(self, total: Array, count: Array, first: float, second: float) -> "Squares":
        """With a row for `count` more values, if there are any."""
        row = jnp.maximum(total, 0) * (count > 0), count, first, second
        pairs = zip(self, row, strict=True)
        return Squares(*(jnp.concatenate([x, jnp.asarray(y, x.dtype)[None]]) for x, y in pairs))


def draw_sds(
    key: Array, p: Values, names: tuple[str, str], squares: Squares, data: Tree
) -> dict[str, Array]:
    """Random-walk Metropolis on the log ratio of the sds, with random step sizes in place of tuning.

    Their common scale moves with the ratio, so as to keep the standardised sum of squares.
    """
    free = [name not in data["known"] for name in names]
    if not any(free):
        return dict(p)
    sums, counts, first, second = squares
    count, ones = counts.sum(), jnp.ones_like(counts)

    def at_ratio(log_ratio: Array) -> tuple[Array, Array]:
        variances = first[:, None] * jnp.exp(2 * log_ratio) + second[:, None]
        log_determinant = product(counts[None], elementary.log(variances))[0]
        return log_determinant, product(ones[None], sums / variances)[0]

    def point(logs: Array, log_determinant: Array, form: Array) -> Tree:
        total = -(log_determinant + form * jnp.exp(-2 * logs[1])) / 2 - count * logs[1]
        sds = dict(zip(names, jnp.exp(logs), strict=True))
        return logs, form, total + log_prior({**p, **sds}, data) + logs.sum(0)

    def step(here: Tree, noise: Tree) -> tuple[Tree, None]:
        (logs, form, log_density), (jump, scale_jump, uniform) = here, noise
        found = at_ratio(logs[0] - logs[1] + jump)
        shift = jnp.log(found[1] / form) / 2 + scale_jump if all(free) else -jump * free[1]
        there = point(logs + jnp.stack([jump + shift, shift]), *found)
        return choose(metropolis_test(uniform, there[2] - log_density)[0], there, here), None

    logs, shortest = jnp.log(jnp.stack([p[name] for name in names])), (2 * count) ** -0.5
    shape = _STEPS, logs.shape[1]
    lengths = shortest * (_LONGEST_STEP / shortest) ** random.uniform(key, shape)
    jumps, scale_jumps = random.normal(key, (2, *shape), stream=1)
    # A prior may hold the scale more tightly than the data do.
    scale_lengths = 1.5 * shortest * random.uniform(key, shape, stream=2)
    noise = lengths * jumps, scale_lengths * scale_jumps, random.uniform(key, shape, stream=3)
    logs = jax.lax.scan(step, point(logs, *at_ratio(logs[0] - logs[1])), noise)[0][0]
    return {**p, **{name: jnp.exp(logs[i]) for i, name in enumerate(names) if free[i]}}


def log_prior(p: Values, data: Tree) -> Array:
    """The log prior of all the sds, up to a constant."""
    total = sum(prior.log_kernel(p[term.sd]) for term in data["terms"] for prior in term.priors)
    if data["sigma_prior"] is not None:
        total += data["sigma_prior"].log_kernel(p["sigma"])
    return total + (data["marker_prior"].log_kernel(p) if "marker_prior" in data else 0)
