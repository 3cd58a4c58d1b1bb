"""Special functions that PyTensor's JAX backend lacks, or has in a slow or unstable form."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jbayes.numerics import elementary
from jbayes.numerics.records import Array

# Of 1/x, 1/x³, ... in Stirling's series, which is exact to rounding from x = 8 on.
_STIRLING = [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156]
_SHIFT = 8


def erfcx(x: Array) -> Array:
    """exp(x²) erfc(x), by its asymptotic series where erfc underflows."""
    far = x > (25 if x.dtype == jnp.float64 else 8)
    near, beyond = jnp.where(far, 0, x), jnp.where(far, x, 1)
    series, step = 1.0, 0.5 / beyond**2
    for odd in 11, 9, 7, 5, 3, 1:
        series = 1 - odd * step * series
    direct = jnp.exp(near**2) * jax.lax.erfc(near)
    return jnp.where(far, series / (beyond * math.sqrt(math.pi)), direct)


@jax.custom_jvp
@jax.jit
def log_gamma(x: Array) -> Array:
    """log |Γ(x)| by Stirling's series at x + 8, and for a negative x by reflection."""
    z = jnp.where(x < 0, 1 - x, x)
    shifted = z + _SHIFT
    inverse = 1 / shifted
    series = inverse * elementary.polynomial(_STIRLING, inverse**2)
    leading = (z - 0.5) * jnp.log(shifted) - shifted + math.log(2 * math.pi) / 2 + series
    product = math.prod((z + step) * inverse for step in range(_SHIFT))
    sine = abs(elementary.sine(math.pi * (x - jnp.round(x))))
    difference = leading - jnp.log(product * jnp.where(x < 0, math.pi / sine, 1))
    return jnp.where(jnp.isinf(x), jnp.inf, jnp.where(x < 0, -difference, difference))


@jax.jit
def _digamma(x: Array) -> Array:
    z = jnp.where(x < 0, 1 - x, x)
    inverse = 1 / (z + _SHIFT)
    slopes = [(2 * k + 1) * term for k, term in enumerate(_STIRLING)]
    # The sum of 1 / (z + step), with one division.
    above, below = 0.0, 1.0
    for step in range(_SHIFT):
        factor = (z + step) * inverse
        above, below = above * factor + below, below * factor
    series = inverse * (0.5 + above / below + inverse * elementary.polynomial(slopes, inverse**2))
    angle = math.pi * jnp.where(x < 0, x - jnp.round(x), 0.5)
    cotangent = elementary.sine(math.pi / 2 - abs(angle)) / elementary.sine(angle)
    return jnp.log(z + _SHIFT) - series - math.pi * cotangent


log_gamma.defjvps(lambda tangent, _, x: tangent * _digamma(x))


def _gammaln(x: Array) -> Array:
    """XLA's calls the C library for each entry, but takes less time to compile."""
    x = jnp.asarray(x, float)
    return log_gamma(x) if x.size >= 32 else jax.lax.lgamma(x)


# By the names of PyTensor's scalar operations.
FUNCTIONS: dict[str, Callable[..., Array]] = {
    # The backend's has a gradient of NaN above 709.
    "Softplus": jax.nn.softplus,
    # Before JAX 0.11 the backend needs TensorFlow Probability for the normal law's tails.
    "Erfcx": getattr(jax.scipy.special, "erfcx", erfcx),
    "GammaLn": _gammaln,
}
