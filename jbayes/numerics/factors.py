"""Sums over discrete variables of a product of factors, in logs, by variable elimination.

A factor is an array with named axes. An axis is a variable, which is summed over, or a plate, whose
entries multiply (Obermeyer et al. 2019). The order of work follows that of the arguments, never a
hash, so that one model always gives one program.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jbayes.errors import InputError
from jbayes.numerics.records import Array

# For each variable, the plates in which it has an entry of its own.
Plates = Mapping[str, frozenset[str]]


class Factor(NamedTuple):
    values: Array
    axes: tuple[str, ...]

    def along(self, axes: Sequence[str]) -> Array:
        """With these axes, of length 1 where it lacks them."""
        ordered = jnp.transpose(self.values, [self.axes.index(a) for a in axes if a in self.axes])
        return jnp.expand_dims(ordered, [i for i, axis in enumerate(axes) if axis not in self.axes])

    def summed(self, variables: Collection[str]) -> "Factor":
        places = tuple(i for i, axis in enumerate(self.axes) if axis in variables)
        return Factor(jax.nn.logsumexp(self.values, places), self._without(variables))

    def multiplied(self, plates: Collection[str]) -> "Factor":
        places = [i for i, axis in enumerate(self.axes) if axis in plates]
        return Factor(jnp.sum(self.values, places), self._without(plates))

    def _without(self, axes: Collection[str]) -> tuple[str, ...]:
        return tuple(axis for axis in self.axes if axis not in axes)


def joined(factors: Sequence[Factor]) -> Factor:
    axes = tuple(_lengths(factors))
    return Factor(sum((factor.along(axes) for factor in factors), jnp.zeros(())), axes)


def eliminated(
    factors: Sequence[Factor], variables: Sequence[str], plates: Plates, kept: Collection[str] = ()
) -> Factor:
    """The sum over `variables`, smallest table first. Other variables and the `kept` plates remain."""
    left = list(variables)
    while True:
        factors = [_over_free_plates(factor, plates, kept) for factor in factors]
        if not left:
            return joined(factors)
        touching = {name: [f for f in factors if name in f.axes] for name in left}
        ready = [
            name
            for name in left
            if all(set(f.axes) - plates.keys() == plates[name] for f in touching[name])
        ]
        if not ready:
            raise InputError(f"The entries of {left[0]} are not independent across its plates.")
        name = min(ready, key=lambda name: math.prod(_lengths(touching[name]).values()))
        left.remove(name)
        factors = [f for f in factors if name not in f.axes] + [
            joined(touching[name]).summed([name])
        ]


def forward(start: Factor, steps: Factor, time: str, earlier: Mapping[str, str]) -> Factor:
    """The forward algorithm, which leaves a factor on the last step's variables.

    `earlier` gives each chained variable's name at the step before, as which it appears in `start`.
    """
    lengths = _lengths([start, steps])
    axes = [axis for axis in lengths if axis != time]
    carried = [axis for axis in axes if axis not in earlier]
    each = steps.along([time, *axes])

    def step(last: Array, own: Array) -> tuple[Array, None]:
        now = Factor(Factor(last, tuple(carried)).along(axes) + own, tuple(axes))
        now = now.summed(earlier.values())
        return Factor(now.values, tuple(earlier.get(a, a) for a in now.axes)).along(carried), None

    first = jnp.broadcast_to(start.along(carried), [lengths[axis] for axis in carried])
    later = {before: name for name, before in earlier.items()}
    return Factor(jax.lax.scan(step, first, each)[0], tuple(later.get(a, a) for a in carried))


def _over_free_plates(factor: Factor, plates: Plates, kept: Collection[str]) -> Factor:
    """The product over each plate in which none of the factor's variables lies."""
    held = set(kept).union(*(plates[axis] for axis in factor.axes if axis in plates))
    return factor.multiplied([a for a in factor.axes if a not in plates and a not in held])


def _lengths(factors: Sequence[Factor]) -> dict[str, int]:
    return {axis: n for f in factors for axis, n in zip(f.axes, jnp.shape(f.values), strict=True)}
