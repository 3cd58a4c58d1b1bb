"""Logarithms and a sine in plain arithmetic, accurate to the last two bits or so.

XLA's CPU backend calls the C library for these in float64, one element at a time, and a single such
call keeps a whole fused loop from being vectorised. Other devices use their own logarithms.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jbayes.numerics.records import Array

_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_MANTISSA = (1 << 52) - 1


@jax.custom_jvp
@jax.jit
def log(x: Array) -> Array:
    if x.dtype != jnp.float64:
        return lax.log(x)
    return lax.platform_dependent(x, cpu=lambda x: _log(x, None), default=lax.log)


@jax.custom_jvp
@jax.jit
def log1p(x: Array) -> Array:
    if x.dtype != jnp.float64:
        return lax.log1p(x)
    return lax.platform_dependent(x, cpu=lambda x: _log(1 + x, x), default=lax.log1p)


log.defjvps(lambda tangent, _, x: tangent / x)
log1p.defjvps(lambda tangent, _, x: tangent / (1 + x))


@jax.jit
def computed_once(x: Array) -> Array:
    """`x`, unchanged. XLA repeats cheap arithmetic in each of its consumers, but never a division.

    On an accelerator, repeating it costs less than another kernel would.
    """
    return lax.platform_dependent(
        x, cpu=lambda x: x / jnp.where(jnp.isnan(x), 2, 1).astype(x.dtype), default=lambda x: x
    )


def sine(angle: Array) -> Array:
    """For angles within a quarter turn of 0."""
    terms = [(-1) ** k / math.factorial(2 * k + 1) for k in range(11)]
    return angle * polynomial(terms, angle * angle)


def _log(x: Array, above_one: Array | None) -> Array:
    """With x = 2^e m and m near 1, log m = 2 artanh((m − 1) / (m + 1))."""
    bits = lax.bitcast_convert_type(x, jnp.int64) - _SQRT_HALF_BITS
    exponent = (bits >> 52).astype(jnp.int32).astype(x.dtype)
    excess = lax.bitcast_convert_type((bits & _MANTISSA) + _SQRT_HALF_BITS, x.dtype) - 1
    if above_one is not None:
        excess = jnp.where(exponent == 0, above_one, excess)
    ratio = excess / (2 + excess)
    series = ratio * polynomial([2 / (2 * k + 1) for k in range(10)], ratio * ratio)
    edge = jnp.where(x == 0, -jnp.inf, jnp.where(x < 0, jnp.nan, x))
    return jnp.where((x > 0) & (x < jnp.inf), exponent * math.log(2) + series, edge)


def polynomial(coefficients: list[float], x: Array) -> Array:
    total: Array = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total
