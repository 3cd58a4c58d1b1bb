"""Step sizes. Within a warm-up window each chain adapts its own; at the window's end they are pooled.

A chain far out in a tail needs another step size than the rest, and could not move at a pooled one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jbayes.numerics.arrays import namespace
from jbayes.numerics.devices import on_cpu
from jbayes.numerics.programs import compiling_for
from jbayes.numerics.records import Array, Numeric, Tree
from jbayes.samplers.protocol import Window


class OwnStep(NamedTuple):
    # Multiplies the pooled step size. It is exactly 1 after warm-up.
    factor: Array
    # How many consecutive acceptance probabilities were near 1 (positive) or near 0 (negative).
    streak: Array


def neutral(like: Array) -> OwnStep:
    xp = namespace(like)
    return OwnStep(xp.ones_like(like), xp.zeros_like(like))


def adjust(
    own: OwnStep, acceptance: Array, wanted: Numeric, gain: Numeric, moved: Array | bool = True
) -> OwnStep:
    """Robbins–Monro on the log step size. It speeds up in a streak, to cross orders of magnitude."""

    def adjusted(where: Array) -> OwnStep:
        up, down = jnp.maximum(own.streak, 0) + 1, jnp.minimum(own.streak, 0) - 1
        streak = jnp.where(acceptance > 0.995, up, jnp.where(acceptance < 0.005, down, 0))
        # A streak counts only once it is longer than the target rate would produce by chance.
        usual = 2 + 1 / jnp.where(streak > 0, 1.1 - wanted, wanted)
        urgency = gain + 0.5 * jnp.maximum(jnp.abs(streak) - usual, 0)
        change = jnp.clip(urgency * (acceptance - wanted), -2.0, 1.5)
        factor = jnp.clip(own.factor * jnp.exp(change), 1e-30, 1e30)
        return OwnStep(jnp.where(where, factor, own.factor), jnp.where(where, streak, own.streak))

    # A branch saves a CPU the arithmetic, and would make an accelerator wait for the host.
    if (device := compiling_for.get()) and on_cpu(device):
        return jax.lax.cond(gain > 0, lambda: adjusted(moved), lambda: own)
    return adjusted(moved & (gain > 0))


def pool(own: OwnStep, window: Window) -> tuple[OwnStep, Array]:
    """Factors relative to the chains' median, and that median. Only outliers keep one other than 1."""
    xp = namespace(own.factor)
    usable = xp.expand_dims(window.usable, tuple(range(1, own.factor.ndim - 1)))
    ranked = xp.sort(xp.where(usable, own.factor, xp.inf), axis=-1).astype(float)
    last = xp.maximum(usable.sum(-1, keepdims=True), 1) - 1
    below, above = (xp.take_along_axis(ranked, (last + up) // 2, -1) for up in (0, 1))
    median = xp.sqrt(below) * xp.sqrt(above)
    median = xp.where(xp.isfinite(median), median, 1.0)
    relative = own.factor / median
    outlier = ((relative < 0.1) | ~usable) & (window.stage == "learn")
    return OwnStep(xp.where(outlier, relative, 1.0), xp.zeros_like(own.streak)), median[..., 0]


def without_own_steps(state: Tree) -> Tree:
    """The state with every chain at the pooled step size, for a warm-up that ends in mid-window."""

    def is_own(node: Tree) -> bool:
        return isinstance(node, OwnStep)

    return jax.tree.map(lambda x: neutral(x.factor) if is_own(x) else x, state, is_leaf=is_own)
