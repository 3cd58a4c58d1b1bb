"""Step sizes. In warm-up each chain adjusts its own; between windows they are pooled.

A chain far out in a tail needs another step than the rest, and a pooled step would freeze it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.numerics.records import Array
from jbayes.samplers.protocol import Window


class Pace(NamedTuple):
    # Multiplies the pooled step size. It is exactly 1 after warm-up.
    factor: Array
    # How many sure acceptances (positive) or sure rejections (negative) came in a row.
    streak: Array


def even_pace(like: Array) -> Pace:
    return Pace(jnp.ones_like(like), jnp.zeros_like(like))


def adjust(pace: Pace, acceptance: Array, wanted: Array, gain: Array, moved: Array = True) -> Pace:
    """Robbins–Monro on the log step. It speeds up in a streak, to cross orders of magnitude."""

    def adjusted() -> Pace:
        up, down = jnp.maximum(pace.streak, 0) + 1, jnp.minimum(pace.streak, 0) - 1
        streak = jnp.where(acceptance > 0.995, up, jnp.where(acceptance < 0.005, down, 0))
        # A streak is surprising only once it outlasts what the wanted rate would produce.
        usual = 2 + 1 / jnp.where(streak > 0, 1.1 - wanted, wanted)
        urgency = gain + 0.5 * jnp.maximum(jnp.abs(streak) - usual, 0)
        change = jnp.clip(urgency * (acceptance - wanted), -2.0, 1.5)
        factor = jnp.clip(pace.factor * jnp.exp(change), 1e-30, 1e30)
        return Pace(jnp.where(moved, factor, pace.factor), jnp.where(moved, streak, pace.streak))

    return jax.lax.cond(gain > 0, adjusted, lambda: pace)


def pool(pace: Pace, window: Window) -> tuple[Pace, np.ndarray]:
    """The chains' median factor, and paces relative to it: 1, but for outliers while learning."""
    usable = np.expand_dims(window.usable, tuple(range(1, pace.factor.ndim - 1)))
    ranked = np.sort(np.where(usable, pace.factor, np.inf), axis=-1)
    middle = (np.maximum(usable.sum(-1, keepdims=True), 1) - 1) / 2
    sides = [np.take_along_axis(ranked, f(middle).astype(int), -1) for f in (np.floor, np.ceil)]
    median = np.sqrt(sides[0] * sides[1].astype(float))
    median = np.where(np.isfinite(median), median, 1.0)
    relative = pace.factor / median
    outlier = ((relative < 0.1) | ~usable) & (window.stage == "learn")
    return Pace(np.where(outlier, relative, 1.0), np.zeros_like(pace.streak)), median[..., 0]
