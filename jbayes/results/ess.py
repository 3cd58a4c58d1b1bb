"""Effective sample size as Stan and ArviZ define it, for arrays (quantity, draw, chain)."""

import math
from typing import Any

import jax
import numpy as np

from jbayes.numerics.arrays import namespace
from jbayes.numerics.shapes import PerScalar, ScalarDraws

# Below this length Geyer's sum has no terms, and ArviZ returns more than the number of draws.
_SHORTEST = 5
# In a small sample the first lags are summed directly, and most often they suffice.
_DIRECT_LAGS, _DIRECT_SIZE = (8, 32), 2**17
_LONGEST_GRAM = 1024
_SINGLE_PRECISION_SUM = 2048


def effective_size(series: ScalarDraws) -> PerScalar:
    """ESS of the mean of each quantity, from standardised draws split in halves.

    Single precision keeps five digits of it, at twice the speed.
    """
    xp, (rows, length, chains) = namespace(series), series.shape
    total, series = length * chains, series.astype(np.float32, copy=False)
    means = chain_means(series)
    centred = _less(series, means[:, None].astype(np.float32))
    small = total <= _DIRECT_SIZE and xp is np
    covariances = _lagged(centred, 0, 1) if small else autocovariances(centred)
    within = covariances[:, 0]
    variance = within + (means.var(axis=1, ddof=1) if chains > 1 else 0)
    if length < _SHORTEST:
        # Whole chains are independent, so their means tell the error directly.
        half = chains // 2
        whole = (means[:, :half] + means[:, half : 2 * half]) / 2
        spread = whole.var(axis=1, ddof=1) if half > 1 else np.nan
        return xp.where(variance > 0, xp.minimum(half * variance / spread, total), total)

    def geyer(covariances: np.ndarray, chosen: Any) -> tuple[np.ndarray, np.ndarray]:
        unbiased = within[chosen, None] * length / (length - 1)
        return _geyer(1 - (unbiased - covariances) / variance[chosen, None], length)

    if not small:
        time = xp.where(variance > 0, geyer(covariances, slice(None))[0], 1)
        return total / time.clip(1 / math.log10(total))
    time, active = np.ones(rows), np.flatnonzero(variance > 0)
    covariances = covariances[active]
    for lags in (*(n for n in _DIRECT_LAGS if n < length), length):
        if not len(active):
            break
        rest = centred if len(active) == rows else centred[active]
        if lags > _DIRECT_LAGS[-1]:
            covariances = autocovariances(rest)
        else:
            covariances = np.hstack([covariances, _lagged(rest, covariances.shape[1], lags)])
        time[active], ended = geyer(covariances, active)
        active, covariances = active[~ended], covariances[~ended]
    return total / time.clip(1 / math.log10(total))


def chain_means(series: ScalarDraws) -> np.ndarray:
    """Means over axis 1, in double precision."""
    length = series.shape[1]
    if length > _SINGLE_PRECISION_SUM:
        return series.sum(axis=1, dtype=float) / length
    return (np.ones(length, series.dtype) @ series).astype(float) / length


def _less(series: ScalarDraws, means: np.ndarray) -> np.ndarray:
    """NumPy is slow to broadcast along a very short last axis."""
    if namespace(series) is not np or series.shape[2] > 4:
        return series - means
    centred = np.empty(series.shape, series.dtype)
    for chain in range(series.shape[2]):
        np.subtract(series[..., chain], means[..., chain], out=centred[..., chain])
    return centred


def _lagged(centred: ScalarDraws, first: int, stop: int) -> np.ndarray:
    rows, length, chains = centred.shape
    flat, products = centred.reshape(rows, -1), np.empty((rows, stop - first))
    for lag in range(first, stop):
        products[:, lag - first] = np.vecdot(
            flat[:, lag * chains :], flat[:, : (length - lag) * chains]
        )
    return products / (length * chains)


def autocovariances(centred: ScalarDraws) -> np.ndarray:
    """Autocovariances averaged over chains."""
    xp, (rows, length, chains) = namespace(centred), centred.shape
    if xp is np and length <= min(_LONGEST_GRAM, 8 * chains):
        # Skewing the Gram matrix turns its diagonals into columns.
        padded = np.zeros((rows, length + 1, 2 * length), np.float32)
        padded[:, :length, :length] = centred @ centred.mT
        skewed = padded.reshape(rows, -1)[:, : length * (2 * length + 1)].reshape(rows, length, -1)
        return skewed[..., :length].sum(axis=1, dtype=float) / (length * chains)
    import scipy.fft

    fft, size = scipy.fft if xp is np else xp.fft, scipy.fft.next_fast_len(2 * length, real=True)
    power = xp.zeros((rows, size // 2 + 1))
    # On a CPU, blocks of chains that stay in the cache.
    step = max(16, 2**17 // (rows * size)) if xp is np else chains
    for first in range(0, chains, step):
        spectrum = fft.rfft(centred[..., first : first + step], size, axis=1).view(np.float32)
        power += xp.einsum("qfc,qfc->qf", spectrum, spectrum)
    return fft.irfft(power, size)[:, :length] / (length * chains)


def _geyer(correlations: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The autocorrelation time by the initial monotone sequence, and whether the lags sufficed."""
    xp, limit = namespace(correlations), (length - 3) // 2
    count = min(correlations.shape[1] // 2, limit + 1)
    even = xp.where(np.arange(count) == 0, 1, correlations[:, : 2 * count : 2])
    pairs = even + correlations[:, 1 : 2 * count : 2]
    negative = pairs <= 0
    found = negative.any(axis=1)
    end = xp.where(found, negative.argmax(axis=1), count - 1)
    monotone = np.minimum.accumulate(pairs, axis=1) if xp is np else jax.lax.cummin(pairs, axis=1)
    kept = monotone * (np.arange(count) < end[:, None])
    rows = np.arange(len(end))
    last = xp.where(pairs[rows, end] < 0, even[rows, end].clip(0), even[rows, end])
    return 2 * kept.sum(axis=1) - 1 + last, found | (count == limit + 1)
