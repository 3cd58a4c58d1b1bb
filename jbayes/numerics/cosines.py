"""The discrete cosine basis, in which a stationary series or a random walk has independent entries."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import fft

from jbayes.numerics.records import Array, Record


class Cosines(Record):
    """An orthonormal map with the methods of a metric. Points are (..., size, point)."""

    def whiten(self, series: Array) -> Array:
        if isinstance(series, np.ndarray):
            return fft.dct(series, axis=-2, norm="ortho")
        # Makhoul (1980). JAX's own transform goes through a complex one, at twice the cost.
        rows, size = series.mT, series.shape[-2]
        waves = jnp.fft.rfft(jnp.concatenate([rows[..., ::2], rows[..., 1::2][..., ::-1]], -1))
        waves = waves * _twiddles(size).astype(waves.dtype)
        return jnp.concatenate([waves.real, -waves.imag[..., (size - 1) // 2 : 0 : -1]], -1).mT

    def color(self, weights: Array) -> Array:
        if isinstance(weights, np.ndarray):
            return fft.idct(weights, axis=-2, norm="ortho")
        # Fused with the transpose, whatever made the weights would not be vectorised.
        rows, size = jax.lax.optimization_barrier(weights).mT, weights.shape[-2]
        later = jnp.concatenate([0 * rows[..., :1], rows[..., : (size - 1) // 2 : -1]], -1)
        waves = jax.lax.complex(rows[..., : size // 2 + 1], -later)
        rows = jnp.fft.irfft(waves * (1 / _twiddles(size)).astype(waves.dtype), size)
        place = np.arange(size)
        return rows.mT[..., np.where(place % 2, size - 1 - place // 2, place // 2), :]

    whiten_gradient, color_gradient = whiten, color


def _twiddles(size: int) -> np.ndarray:
    index = np.arange(size // 2 + 1)
    return np.sqrt(np.where(index, 2, 1) / size) * np.exp(-0.5j * np.pi * index / size)
