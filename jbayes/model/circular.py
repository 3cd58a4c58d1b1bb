"""The support of angles."""

import math

import jax.numpy as jnp

from jbayes.errors import InputError, number_between
from jbayes.model.supports import Support, checked_shape
from jbayes.numerics.arrays import namespace
from jbayes.numerics.records import Array, static

# Narrow enough to keep a circular parameter's point away from 0, and wide enough for long steps.
_RADIAL_SD = 0.2


class Circular(Support):
    """Angles, each the direction of a point in the plane, so that the density has no break at ±π.

    The point's distance from 0 is an auxiliary variable, with its own log-normal distribution.
    """

    low: float = static()
    high: float = static()
    bounds = None

    @property
    def size(self) -> int:
        return 2 * math.prod(self.shape)

    def constrain(self, free: Array) -> tuple[Array, Array]:
        turns, period = jnp.arctan2(*free.reshape(2, -1)) / (2 * math.pi), self.high - self.low
        value = (self.low + self.high) / 2 + period * turns
        return value.reshape(self.shape), self.radial_log_density(free)

    def unconstrain(self, value: Array) -> Array:
        angle = 2 * math.pi * (value - (self.low + self.high) / 2) / (self.high - self.low)
        return jnp.stack([jnp.sin(angle), jnp.cos(angle)]).ravel()

    def radial_log_density(self, free: Array) -> Array:
        log_radius = jnp.log((free.reshape(2, -1) ** 2).sum(0)) / 2
        constant = math.log((self.high - self.low) / _RADIAL_SD / (2 * math.pi) ** 1.5)
        return (constant - 2 * log_radius - (log_radius / _RADIAL_SD) ** 2 / 2).sum()

    def with_radii(self, free: Array, noise: Array) -> Array:
        """From the result of `unconstrain`, (size, point), and standard normal noise like it."""
        xp, half = namespace(free, noise), noise[: len(noise) // 2]
        return free * xp.exp(_RADIAL_SD * xp.concatenate([half, half]))

    def __str__(self) -> str:
        return self._describe("circular", f"{self.low:g}..{self.high:g}")


def circular(*shape: int, low: float = -math.pi, high: float = math.pi) -> Support:
    """Angles, or times of day, for which `low` and `high` are the same point.

    Draws lie between the two. Summaries are taken around the circular mean, so an interval may
    reach past either end.

    Example:
        >>> import jbayes as jb
        >>> print(jb.circular(low=0, high=24))
        circular(0..24)
    """
    lowest, highest = (number_between(n, x, -math.inf) for n, x in (("low", low), ("high", high)))
    if not lowest < highest:
        raise InputError(f"circular needs low < high, not low={low!r} and high={high!r}.")
    return Circular(checked_shape(shape), lowest, highest)
