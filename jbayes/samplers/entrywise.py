"""Metropolis steps for integer parameters, one entry after another."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.model.target import Target
from jbayes.numerics import bits, variates
from jbayes.numerics.records import Array, Key, Tree
from jbayes.numerics.shapes import Positions
from jbayes.samplers.metropolis import Point, accept
from jbayes.samplers.protocol import Clock, Info, Sampler


class Entrywise(Sampler):
    """A step has size k or more with probability 1/k, so it needs no tuning. A finite range wraps around."""

    handles_integers: ClassVar[bool] = True

    def init(self, key: Key, theta: Positions, target: Target) -> Point:
        return Point(theta, target.log_density(theta))

    def step(
        self, key: Key, state: Point, target: Target, tuning: Tree, clock: Clock
    ) -> tuple[Point, Info]:
        ranges = [[(s.low, s.high)] * s.size for s in target.space.supports]  # type: ignore[attr-defined]
        low, high = jnp.asarray(np.concatenate(ranges).T)

        def move(entry: Array, carry: tuple[Point, Info]) -> tuple[Point, Info]:
            (point, totals), own = carry, bits.fold_in(key, entry.astype(np.uint32))
            signed = 2 * variates.uniform(own, point.log_density.shape) - 1
            value = point.position[entry] + jnp.trunc(1 / signed).clip(-(2**20), 2**20)
            states = high[entry] - low[entry] + 1
            value = jnp.where(states < jnp.inf, low[entry] + (value - low[entry]) % states, value)
            proposed = self.init(own, point.position.at[entry].set(value), target)
            inside = (value >= low[entry]) & (value <= high[entry])
            point, info = accept(own, point, proposed, jnp.where(inside, 0, -jnp.inf))
            return point, {name: totals[name] + info[name] / target.size for name in totals}

        totals = dict.fromkeys(("acceptance", "invalid"), jnp.zeros_like(state.log_density))
        return jax.lax.fori_loop(0, target.size, move, (state, totals))
