"""Random bits from JAX keys, by Threefry-2x32 (Salmon et al. 2011).

This is JAX's default generator, bit for bit. On a CPU JAX lowers its rounds to a loop, which costs
six times as much (JAX 0.10) and twice the compilation time of the straight line below.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.numerics.records import Array, Key

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def threefry(key: tuple[Array, Array], high: Array, low: Array) -> tuple[Array, Array]:
    """Encrypt the counter (high, low). All are uint32, in NumPy or in JAX."""
    schedule = (*key, key[0] ^ key[1] ^ _PARITY)
    high, low = high + schedule[0], low + schedule[1]
    for block in range(1, 6):
        for rotation in _ROTATIONS[(block - 1) % 2]:
            high = high + low
            low = ((low << np.uint32(rotation)) | (low >> np.uint32(32 - rotation))) ^ high
        high = high + schedule[block % 3]
        low = low + schedule[(block + 1) % 3] + np.uint32(block)
    return high, low


# Under `jit` the hundred operations are traced once a shape, not once a call.
_threefry = jax.jit(threefry)


def words(key: Key, shape: tuple[int, ...], stream: Array | int = 0) -> tuple[Array, Array]:
    """Two uint32 arrays. Streams of one key are independent of each other and of its splits."""
    counter = jax.lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    return _threefry(_halves(key), jnp.asarray(stream + 1, np.uint32), counter)


def fold_in(key: Key, number: Array | int) -> Array:
    """`jax.random.fold_in`, for an array of numbers too."""
    halves = _threefry(_halves(key), np.uint32(0), jnp.asarray(number, np.uint32))
    # Without the barrier XLA derives a key again in each use, which slows a Gibbs draw tenfold.
    return as_key(jax.lax.optimization_barrier(jnp.stack(halves, axis=-1)))


def split(key: Key, count: int = 2) -> Array:
    """`count` independent keys, as (count,). They equal those of `jax.random.split`.

    Example:
        >>> import jax, jbayes as jb
        >>> jb.random.split(jax.random.key(0), 3).shape
        (3,)
    """
    return fold_in(key, jax.lax.iota(np.uint32, count))


def as_key(data: Array) -> Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def any_key() -> Array:
    """For a function whose result does not depend on its key."""
    return as_key(np.zeros(2, np.uint32))


def derive(key_data: np.ndarray, number: Array | int) -> np.ndarray:
    """`fold_in` on the host, for key data of shape (..., 2)."""
    halves = (key_data[..., :1], key_data[..., 1:])
    low = np.asarray(number, np.uint32)[..., None]
    return np.concatenate(threefry(halves, np.zeros(1, np.uint32), low), axis=-1)


def _halves(key: Key) -> tuple[Array, Array]:
    data = jax.random.key_data(key)
    if data.ndim != 1:
        raise TypeError(f"Expected one random key, not an array of {data.shape[:-1]}; use vmap.")
    return data[-2], data[-1]
