"""Poisson variates that stay exact at any mean."""

import jax
import jax.numpy as jnp

from jbayes.numerics import bits, variates
from jbayes.numerics.records import Array, Key

# JAX's sampler works in float32, whose rounding is harmless up to this mean.
_SMALL = 200.0
# Arrivals are skipped until this many sds short of the mean, which overshoots once in 10¹⁸ draws.
_MARGIN = 9.0


def poisson(key: Key, mean: Array) -> Array:
    """Counts as floats. The time of a Poisson process's kth arrival is gamma, so k are skipped."""

    def large(left: Array) -> Array:
        return (left > _SMALL) & jnp.isfinite(left)

    def skip(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        passes, count, left = carry
        arrivals = jnp.where(large(left), jnp.floor(left - _MARGIN * jnp.sqrt(left)), 1.0)
        time = variates.gamma(bits.fold_in(key, passes), arrivals)
        return passes + 1, count + large(left) * arrivals, left - large(left) * time

    start = jnp.uint32(2**31), jnp.zeros_like(mean), mean
    _, count, left = jax.lax.while_loop(lambda carry: large(carry[2]).any(), skip, start)
    finite = jnp.isfinite(left)
    return jnp.where(
        finite, count + jax.random.poisson(key, jnp.where(finite, left.clip(0), 0)), left
    )
