"""The sum over the discrete sites of a trace that NumPyro has enumerated.

NumPyro's own `log_density` is not used for it: its order of work changes from one process to the
next, and it gives 0 where two factors peak at states that are far apart.
"""

from collections.abc import Collection

import jax.numpy as jnp

from jbayes.errors import InputError
from jbayes.numerics.factors import Factor, eliminated, forward
from jbayes.numerics.records import Array

# NumPyro gives this prefix to a scan's sites at its first step, and to the states of the step before.
EARLIER = "_PREV_"
_TIME = "_time"
# Stands for log 0, whose derivatives would be NaN. It is finite in float32.
IMPOSSIBLE = -1e30


def factor_of(terms: Array, names: dict[int, str]) -> Factor:
    """`names` are NumPyro's, by negative axis."""
    named = {dim: name for dim, name in sorted(names.items()) if dim >= -terms.ndim}
    named = {d: name for d, name in named.items() if terms.shape[d] > 1 or name.startswith(_TIME)}
    values = jnp.maximum(terms, IMPOSSIBLE).reshape([terms.shape[dim] for dim in named])
    return Factor(values, tuple(named.values()))


def log_sum(factors: dict[str, Factor], summed: Collection[str]) -> Array:
    """`factors` has each site's terms, and `summed` names the discrete ones."""
    factors = dict(factors)
    plates = {name: frozenset(factors[name].axes).difference(summed) for name in summed}
    times = [axis for factor in factors.values() for axis in factor.axes if axis.startswith(_TIME)]
    for time in dict.fromkeys(times):
        names = [name for name, factor in factors.items() if time in factor.axes]
        seen = {axis for name in names for axis in factors[name].axes}
        # Without a state that is carried on, the steps are just a plate.
        if not (earlier := {name: EARLIER + name for name in names if EARLIER + name in seen}):
            continue
        shared = plates[next(iter(earlier.values()))]
        outside = (seen & plates.keys()).difference(names)
        if any(plates[n] != shared for n in earlier.values()) or any(
            plates[n] - shared for n in outside
        ):
            raise InputError(f"The states of the scan of {names[0]} lie in different plates.")
        local = [name for name in names if name in plates and name not in earlier]
        first = [factors.pop(EARLIER + name) for name in names]
        start = eliminated(first, [EARLIER + name for name in local], plates, shared)
        steps = eliminated([factors.pop(name) for name in names], local, plates, {time, *shared})
        factors[time] = forward(start, steps, time, earlier)
        plates |= dict.fromkeys(earlier, shared)
    left = [name for name in plates if any(name in factor.axes for factor in factors.values())]
    total = eliminated(list(factors.values()), left, plates).values
    return jnp.where(total < IMPOSSIBLE / 2, -jnp.inf, total)
