"""Exact random variates that are fast under `vmap`. Users get them from `jbayes.random`."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy import linalg, special
from numpy.typing import DTypeLike

from jbayes.numerics import bits
from jbayes.numerics.elementary import computed_once, log, log1p, sine
from jbayes.numerics.records import Array, Key, Numeric

Shape = int | tuple[int, ...] | None

# Beyond this many standard deviations a Rayleigh proposal is accepted 95 times in 100.
_NORMAL_TAIL = 4.0


def uniform(key: Key, shape: Shape = (), dtype: DTypeLike = float, *, stream: Numeric = 0) -> Array:
    """Uniform draws of the given `shape` on (0, 1), never 0 or 1. Each `stream` of a key is independent.

    Example:
        >>> import jax, jbayes as jb
        >>> jb.random.uniform(jax.random.key(0), 3).shape
        (3,)
    """
    high, low = bits.words(key, _shape(shape), stream)
    dtype = jnp.result_type(dtype)
    if dtype == jnp.float64:
        return (high.astype(dtype) * 2.0**20 + (low >> 12).astype(dtype) + 0.5) * 2.0**-52
    return ((high >> 9).astype(dtype) + 0.5) * 2.0**-23


def normal(key: Key, shape: Shape = (), dtype: DTypeLike = float, *, stream: Numeric = 0) -> Array:
    """Standard normal draws of the given `shape`. Each `stream` of a key is independent.

    The method is Box–Muller in float64, and inversion in float32.

    Example:
        >>> import jax, jbayes as jb
        >>> jb.random.normal(jax.random.key(0), 3).shape
        (3,)
    """
    if jnp.result_type(dtype) != jnp.float64:
        return math.sqrt(2) * jax.lax.erf_inv(2 * uniform(key, shape, dtype, stream=stream) - 1)
    return _box_muller(*bits.words(key, _shape(shape), stream))


@jax.jit
def _box_muller(high: Array, low: Array) -> Array:
    # The angle's least significant bits also refine the radius, out to 8 sd.
    level = (high.astype(float) * 2.0**16 + (low & 0xFFFF).astype(float) + 0.5) * 2.0**-48
    angle = (low.astype(float) - (2.0**31 - 0.5)) * (math.pi * 2.0**-32)
    return computed_once(jnp.sqrt(-2 * log(level)) * sine(angle))


def log_gamma(key: Key, concentration: Numeric, rate: Numeric = 1.0, shape: Shape = None) -> Array:
    """The log of a draw from `gamma`. It stays exact where the draw itself would underflow to 0.

    Example:
        >>> import jax, jbayes as jb
        >>> bool(jb.random.log_gamma(jax.random.key(0), 1e-9) < -1000)
        True
    """
    boosted, log_boost = _gamma_parts(key, concentration, _shape(shape, concentration, rate))
    return log(boosted) + log_boost - jnp.log(rate)


def gamma(key: Key, concentration: Numeric, rate: Numeric = 1.0, shape: Shape = None) -> Array:
    """Gamma draws with mean concentration / rate, by Marsaglia and Tsang (2000).

    The parameters broadcast with `shape`, and invalid ones give NaN. A draw too small for floating
    point, as half of them are at concentration 0.001, is returned as the smallest positive number;
    `log_gamma` gives its true size.

    Example:
        >>> import jax, jbayes as jb
        >>> print(f"{jb.random.gamma(jax.random.key(0), 6.0, rate=2.0, shape=10_000).mean():.1f}")
        3.0
    """
    boosted, log_boost = _gamma_parts(key, concentration, _shape(shape, concentration, rate))
    draw = jnp.maximum(boosted * jnp.exp(log_boost) / rate, jnp.finfo(boosted.dtype).tiny)
    return jnp.where(rate > 0, draw, jnp.nan)


def scaled_inverse_chi2(
    key: Key, df: Numeric, sum_of_squares: Numeric, shape: Shape = None
) -> Array:
    """Draws of sum_of_squares / χ²(df), such as a variance given its residuals.

    For a scale s², pass df × s². The parameters broadcast with `shape`.

    Example:
        >>> import jax, jbayes as jb
        >>> variances = jb.random.scaled_inverse_chi2(jax.random.key(0), 12.0, 20.0, 10_000)
        >>> print(f"{variances.mean():.1f}")
        2.0
    """
    return 1 / gamma(key, df / 2, sum_of_squares / 2, shape)


def beta(key: Key, a: Numeric, b: Numeric, shape: Shape = None) -> Array:
    """Beta draws with mean a / (a + b), strictly inside (0, 1), from two gamma draws.

    The parameters broadcast with `shape`.

    Example:
        >>> import jax, jbayes as jb
        >>> print(f"{jb.random.beta(jax.random.key(0), 2.0, 8.0, 10_000).mean():.1f}")
        0.2
    """
    size = _shape(shape, a, b)
    both = jnp.stack([jnp.broadcast_to(a, size), jnp.broadcast_to(b, size)])
    first, second = log_gamma(key, both)
    limits = jnp.finfo(first.dtype)
    return jnp.clip(jax.nn.sigmoid(first - second), limits.tiny, 1 - limits.epsneg)


def truncated_normal(
    key: Key,
    mean: Numeric = 0.0,
    sd: Numeric = 1.0,
    low: Numeric = -math.inf,
    high: Numeric = math.inf,
    shape: Shape = None,
) -> Array:
    """Draws from N(mean, sd²) restricted to (low, high), however far into a tail that lies.

    The centre is drawn by inversion and the tails by rejection from a Rayleigh distribution (Botev
    2017). The parameters broadcast with `shape`.

    Example:
        >>> import jax, jbayes as jb
        >>> bool(40 < jb.random.truncated_normal(jax.random.key(0), low=40.0) < 41)
        True
    """
    size = _shape(shape, mean, sd, low, high)
    lower, upper = (jnp.broadcast_to((bound - mean) / sd, size) for bound in (low, high))
    # Mirror so that the interval leans right: `near` is then its end of higher density.
    mirror = -lower > upper
    near, far = jnp.where(mirror, -upper, lower), jnp.where(mirror, -lower, upper)
    beyond_near, beyond_far = special.ndtr(-near), special.ndtr(-far)
    central = -special.ndtri(beyond_far + uniform(key, size) * (beyond_near - beyond_far))

    def propose(attempt: Array) -> tuple[Array, Array]:
        reach = jnp.expm1((near - far) * (near + far) / 2)
        excess = -2 * jnp.log1p(uniform(key, size, stream=2 * attempt + 1) * reach)
        draw = jnp.hypot(near, jnp.sqrt(excess))
        return draw, uniform(key, size, stream=2 * attempt + 2) * draw > near

    standard = _until_accepted(propose, central, (near > _NORMAL_TAIL) & (far > near))
    draw = jnp.clip(mean + sd * jnp.where(mirror, -standard, standard), low, high)
    return jnp.where((sd > 0) & (low < high), draw, jnp.nan)


def normal_from_precision(key: Key, precision: Array, information: Array) -> Array:
    """One draw (k,) from N(P⁻¹b, P⁻¹), through the Cholesky factor of P.

    Args:
        key: A JAX key.
        precision: P, as (k, k). In a regression it is X'X/σ².
        information: b, as (k,). In a regression it is X'y/σ².

    Example:
        >>> import jax, jbayes as jb, numpy as np
        >>> P = 1e6 * np.eye(2)
        >>> print(jb.random.normal_from_precision(jax.random.key(0), P, P @ [1, 2]).round(1))
        [1. 2.]
    """
    factor = jnp.linalg.cholesky(precision)
    whitened = linalg.solve_triangular(factor, information, lower=True)
    noise = normal(key, whitened.shape, whitened.dtype)
    return linalg.solve_triangular(factor, whitened + noise, lower=True, trans="T")


def _gamma_parts(key: Key, concentration: Numeric, size: tuple[int, ...]) -> tuple[Array, Numeric]:
    """Marsaglia and Tsang (2000). Below 1, Gamma(a) is Gamma(a + 1) × U^(1/a)."""
    never_small = isinstance(concentration, int | float) and concentration >= 1
    return _marsaglia_tsang(key, jnp.asarray(concentration, float), size, never_small)


# Users' functions are traced at every call; under `jit` this long one is traced once a shape.
@functools.partial(jax.jit, static_argnums=(2, 3))
def _marsaglia_tsang(
    key: Key, a: Array, size: tuple[int, ...], never_small: bool
) -> tuple[Array, Numeric]:
    d = jnp.where(a < 1, a + 1, a) - 1 / 3
    spread = jax.lax.rsqrt(9 * d)

    def propose(attempt: Array) -> tuple[Array, Array]:
        x = normal(key, size, stream=2 * attempt + 1)
        y = spread * x
        # With v = (1 + y)³ this is x²/2 + d(1 − v + log v), without its cancellation at large d.
        log_ratio = x * x / 2 + d * (3 * (log1p(y) - y) - y * y * (3 + y))
        rejected = (y <= -1) | (log(uniform(key, size, stream=2 * attempt + 2)) > log_ratio)
        return d * (1 + y) ** 3, rejected

    valid = jnp.broadcast_to((a > 0) & (a < jnp.inf), size)
    boosted = _until_accepted(propose, jnp.full(size, jnp.nan, a.dtype), valid)
    return boosted, 0.0 if never_small else jnp.where(a < 1, log(uniform(key, size)) / a, 0.0)


def _until_accepted(
    propose: Callable[[Array], tuple[Array, Array]], draw: Array, pending: Array
) -> Array:
    """Redraw the whole batch until no element is pending: one vectorised pass for each attempt."""

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, draw, pending = carry
        proposal, rejected = propose(count)
        return count + 1, jnp.where(pending, proposal, draw), pending & rejected

    return jax.lax.while_loop(lambda c: c[2].any(), attempt, (jnp.uint32(0), draw, pending))[1]


def _shape(shape: Shape, *parameters: Numeric) -> tuple[int, ...]:
    asked = () if shape is None else (shape,) if isinstance(shape, int) else tuple(shape)
    return jnp.broadcast_shapes(asked, *(jnp.shape(p) for p in parameters))
