"""Student's t and the incomplete beta function, with derivatives in every argument."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy import special, stats

from jbayes.numerics.records import Array

# Beyond this, a symmetric distribution is taken to have no mass.
_REMOTE = 1e29


@jax.custom_jvp
def incomplete_beta(a: Array, b: Array, x: Array) -> Array:
    """The beta distribution's distribution function. JAX's own has no derivative in a or b."""
    return _incomplete_beta(a, b, x)


def _incomplete_beta(a: Array, b: Array, x: Array) -> Array:
    """Near the centre of a narrow distribution JAX's continued fraction stops short; a series steps in."""
    total = a + b
    z = (x * total - a) * jnp.sqrt((total + 1) / (a * b))
    skew = 2 * (b - a) / (total + 2) * jnp.sqrt((total + 1) / (a * b))
    excess = (1.5 * skew**2 * (total + 2) - 6) / (total + 3)
    series = skew / 6 * (z**2 - 1) + excess / 24 * z * (z**2 - 3)
    series += skew**2 / 72 * z * (z**4 - 10 * z**2 + 15)
    narrow = (jnp.minimum(a, b) > 1e5) & (jnp.abs(z) < 3)
    return jnp.where(narrow, special.ndtr(z) - stats.norm.pdf(z) * series, special.betainc(a, b, x))


def _by_difference(function: Callable[[Array], Array], at: Array) -> Array:
    step = 1e-4 * at / jnp.sqrt(1 + at)
    return (function(at + step) - function(at - step)) / (2 * step)


incomplete_beta.defjvps(
    lambda t, _, a, b, x: t * _by_difference(lambda a: _incomplete_beta(a, b, x), a),
    lambda t, _, a, b, x: t * _by_difference(lambda b: _incomplete_beta(a, b, x), b),
    lambda t, _, a, b, x: t * jnp.where((x > 0) & (x < 1), stats.beta.pdf(x, a, b), 0),
)


def log_pdf(x: Array, df: Array) -> Array:
    constant = special.gammaln((df + 1) / 2) - special.gammaln(df / 2) - jnp.log(df * math.pi) / 2
    return constant - (df + 1) / 2 * jnp.log1p(x**2 / df)


def log_cdf(x: Array, df: Array) -> Array:
    near = jnp.abs(x) < 1e-3  # There x² loses its digits, and a series takes over.
    safe = jnp.where(near, 1.0, x)
    tail = jnp.maximum(incomplete_beta(df / 2, 0.5, df / (df + safe**2)) / 2, 1e-300)
    small = jnp.where(near, x, 0.0)
    central = 0.5 + jnp.exp(log_pdf(0.0, df)) * small * (1 - (df + 1) / (6 * df) * small**2)
    return jnp.where(near, jnp.log(central), jnp.where(x < 0, jnp.log(tail), jnp.log1p(-tail)))


def log_symmetric_mass(log_cdf: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """log P(low < x < high) for a distribution that is symmetric about 0, however far out that lies."""
    mirror = low > -high
    low, high = jnp.where(mirror, -high, low), jnp.where(mirror, -low, high)
    open_below, open_above = low < -_REMOTE, high > _REMOTE
    upper = jnp.where(open_above, 0.0, log_cdf(jnp.where(open_above, 0.0, high)))
    gap = jnp.where(open_below, -1.0, log_cdf(jnp.where(open_below, 0.0, low)) - upper)
    return upper + jnp.where(open_below, 0.0, jnp.log(-jnp.expm1(gap)))


def truncated_quantile(probability: Array, df: Array, low: Array, high: Array) -> Array:
    """Of the t distribution restricted to (low, high)."""
    mirror = low > -high
    low, high = jnp.where(mirror, -high, low), jnp.where(mirror, -low, high)
    share = jnp.where(mirror, 1 - probability, probability)
    wanted = jnp.logaddexp(jnp.log1p(-share) + log_cdf(low, df), jnp.log(share) + log_cdf(high, df))
    x = jnp.sinh(bisect(lambda u: log_cdf(jnp.sinh(u), df) >= wanted, jnp.shape(wanted), 200.0))
    return jnp.where(mirror, -x, x)


def bisect(reached: Callable[[Array], Array], shape: tuple[int, ...], reach: float) -> Array:
    """The least u within ±`reach` at which `reached` turns true."""

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bounds[0] + bounds[1]) / 2
        above = reached(middle)
        return jnp.where(above, bounds[0], middle), jnp.where(above, middle, bounds[1])

    return jax.lax.fori_loop(0, 64, halve, (jnp.full(shape, -reach), jnp.full(shape, reach)))[1]
