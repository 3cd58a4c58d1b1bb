"""The Metropolis–Hastings decision, which every sampler with a proposal shares."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jbayes.numerics import variates
from jbayes.numerics.elementary import computed_once
from jbayes.numerics.records import Array, Key, Numeric, Tree
from jbayes.numerics.shapes import PerChain, Positions
from jbayes.samplers.protocol import Info

# Proposals use the streams below this one, so one key serves a whole step.
_DECISION_STREAM = 1 << 30


class Point(NamedTuple):
    position: Positions
    log_density: PerChain


def accept(key: Key, current: Tree, proposed: Tree, correction: Numeric = 0.0) -> tuple[Tree, Info]:
    """Move each chain with probability min(1, density ratio × exp(correction)).

    A proposal where the density is NaN or +∞ is rejected, and counted as invalid.
    """
    proposed = proposed._replace(log_density=computed_once(proposed.log_density))
    invalid = ~(proposed.log_density < jnp.inf)
    log_ratio = proposed.log_density - current.log_density + correction
    uniform = computed_once(variates.uniform(key, log_ratio.shape, stream=_DECISION_STREAM))
    moves, probability = metropolis_test(uniform, jnp.where(invalid, -jnp.inf, log_ratio))
    return choose(moves, proposed, current), {"acceptance": probability, "invalid": invalid}


def metropolis_test(uniform: Array, log_ratio: Array) -> tuple[Array, Array]:
    """Whether a proposal is accepted, and the probability of that, which is 0 for a NaN ratio."""
    probability = jnp.where(jnp.isnan(log_ratio), 0, jnp.exp(jnp.minimum(log_ratio, 0)))
    return uniform < probability, probability


def choose(moves: Array, proposed: Tree, current: Tree) -> Tree:
    return jax.tree.map(lambda new, old: jnp.where(moves, new, old), proposed, current)
