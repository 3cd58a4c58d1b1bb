"""Comparing the density that a sampler has used with a plainer or more precise one."""

from typing import Any

import jax.numpy as jnp

from jbayes.engine.executing.chunk import Kernel
from jbayes.numerics import bits
from jbayes.numerics.records import Array, Tree
from jbayes.samplers.metropolis import Point
from jbayes.samplers.protocol import Combinator, log_density_of

# A difference in log density that no run could detect, and what rounding adds to a large one.
_HARMLESS, _ROUNDINGS = 1e-3, 1e3


def lanes_disagree(kernel: Kernel, _: None, state: Tree) -> Array:
    theta, used = density_in_use(kernel, state)
    return differs(used, kernel.target.replace(in_lanes=False).log_density(theta))


def differs(used: Array, plain: Array) -> Array:
    allowed = _HARMLESS + _ROUNDINGS * jnp.finfo(plain.dtype).eps * jnp.abs(plain)
    return (jnp.isfinite(used) != jnp.isfinite(plain)) | (jnp.abs(used - plain) > allowed)


def density_in_use(kernel: Kernel, state: Tree) -> tuple[Array, Array]:
    """Where the chains are, and the log density of `target_in_use` there."""
    if holds_density(state):
        return state.position, state.log_density
    target = kernel.target
    values = kernel.sampler.emit(bits.any_key(), state, target)
    theta = target.unconstrain(target.space.in_order(values))
    return theta, target.log_density(theta)


def target_in_use(kernel: Kernel) -> Any:
    sampler = kernel.sampler
    return sampler.inner_target(kernel.target) if isinstance(sampler, Combinator) else kernel.target


def holds_density(state: Tree) -> bool:
    return log_density_of(state) is not None and hasattr(state, "position")


def as_point(state: Tree) -> Tree:
    """All that `density_in_use` needs of a state."""
    return Point(state.position, state.log_density) if holds_density(state) else state
