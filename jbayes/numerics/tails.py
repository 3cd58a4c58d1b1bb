"""Logs of distribution functions and of rising factorials, accurate far into the tails."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.numerics.records import Array

_LOG_2PI = math.log(2 * math.pi)
_CORRELATION_NODES = 24
# No normal variate goes beyond this.
_BEYOND = 1e3


@jax.custom_jvp
def log_normal_cdf(x: Array) -> Array:
    """With one erfc and one logarithm, where JAX's own takes several of each."""
    # Below this, erfc underflows, and the asymptotic series is exact to rounding.
    far = x < (-36 if jnp.result_type(x) == jnp.float64 else -12)
    tail, inverse = jax.lax.erfc(jnp.abs(x) / math.sqrt(2)) / 2, 1 / jnp.maximum(x * x, 1)
    series = 1 - inverse * (1 - 3 * inverse * (1 - 5 * inverse * (1 - 7 * inverse)))
    logged = jnp.log(jnp.where(far, series / jnp.abs(x), jnp.where(x < 0, tail, 1 - tail)))
    logged = jnp.where(x > 5, -tail * (1 + tail / 2), logged)
    return logged - jnp.where(far, (x * x + _LOG_2PI) / 2, 0)


log_normal_cdf.defjvps(lambda t, value, x: t * jnp.exp(-(x * x + _LOG_2PI) / 2 - value))


def log_extreme_cdf(x: Array) -> Array:
    """log(1 − exp(−eˣ)), for the smallest extreme-value distribution."""
    return jnp.log(-jnp.expm1(-jnp.exp(jnp.clip(x, -30, 30)))) + jnp.minimum(x + 30, 0)


def log_rising(x: Array, count: Array) -> Array:
    """log Γ(x + count) − log Γ(x) − count log x. The gammas themselves would cancel at a large x.

    It is Stirling's series at x + 8, and the recurrence back to x.
    """
    shifted = x + 8

    def remainder(at: Array) -> Array:
        square = at**-2
        return (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square / 1680))) / at

    total = (count + shifted - 0.5) * jnp.log1p(count / shifted) - count
    total += count * jnp.log1p(8 / x) + remainder(count + shifted) - remainder(shifted)
    for steps in range(4), range(4, 8):
        total -= jnp.log(math.prod(1 + count * (1 / (x + step)) for step in steps))
    return total


def log_normal_rectangle(
    first: tuple[Array, Array], second: tuple[Array, Array], correlation: Array, independent: Array
) -> Array:
    """The log probability that two standard normals lie within their (low, high).

    `independent` is its value without correlation. The rest is an integral of the density at the
    corners over the correlation's arcsine (Drezner and Wesolowsky 1990).
    """
    nodes, weights = np.polynomial.legendre.leggauss(_CORRELATION_NODES)
    # The nodes crowd towards the far end, where the integrand is steep if |correlation| is near 1.
    shares, weights = 1 - (1 - nodes) ** 2 / 4, weights * (1 - nodes) / 2
    angle = jnp.arcsin(correlation)[..., None]
    sines = jnp.sin(angle * shares)
    scale, ratio = 0.5 / (1 - sines**2), 1.0
    for (a, h), (b, k) in itertools.product(enumerate(first), enumerate(second)):
        h, k = (jnp.clip(x, -_BEYOND, _BEYOND)[..., None] for x in (h, k))
        powers = (2 * h * k * sines - h**2 - k**2) * scale - independent[..., None]
        ratio += (
            (-1) ** (a + b) * (jnp.exp(jnp.minimum(powers, 80)) * angle) @ weights / (2 * math.pi)
        )
    # Below this the sum has cancelled. Such a record is 10⁹ times less likely than if independent.
    return independent + jnp.log(jnp.maximum(ratio, 1e-9))
