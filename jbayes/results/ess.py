"""Effective sample size as Stan and ArviZ define it, for arrays (quantity, draw, chain)."""

import numpy as np

# Below this length Geyer's sum has no terms, and ArviZ returns more than the number of draws.
_SHORTEST = 5
_DIRECT_LAGS = (6, 24)


def effective_size(series: np.ndarray) -> np.ndarray:
    """ESS of the mean of each quantity. Chains should already be split in halves."""
    _, length, chains = series.shape
    total = length * chains
    means = series.mean(axis=1)
    centred = series - means[:, None]
    within = _lagged(centred, 0, 1)[:, 0]
    between = means.var(axis=1, ddof=1) if chains > 1 else np.zeros(len(series))
    variance = within + between
    if length < _SHORTEST:
        # Whole chains are independent, so their means tell the error directly.
        half = chains // 2
        spread = (means[:, :half] + means[:, half:]).var(axis=1, ddof=1) / 4 if half > 1 else np.nan
        return np.where(variance > 0, np.minimum(half * variance / spread, total), total)

    time = np.ones(len(series))
    active = np.flatnonzero(variance > 0)
    covariances = within[active, None]
    for lags in (*(n for n in _DIRECT_LAGS if n < length), length):
        rest = centred if len(active) == len(centred) else centred[active]
        if lags > _DIRECT_LAGS[-1]:
            covariances = _all_lags(rest)
        else:
            covariances = np.hstack([covariances, _lagged(rest, covariances.shape[1], lags)])
        unbiased = within[active, None] * length / (length - 1)
        time[active], ended = _geyer(1 - (unbiased - covariances) / variance[active, None], length)
        active, covariances = active[~ended], covariances[~ended]
        if not len(active):
            break
    return total / np.maximum(time, 1 / np.log10(total))


def _lagged(centred: np.ndarray, first: int, stop: int) -> np.ndarray:
    rows, length, chains = centred.shape
    flat = centred.reshape(rows, -1)
    products = [
        np.vecdot(flat[:, lag * chains :], flat[:, : (length - lag) * chains])
        for lag in range(first, stop)
    ]
    return np.stack(products, axis=1) / (length * chains)


def _all_lags(centred: np.ndarray) -> np.ndarray:
    """Autocovariances averaged over chains: the spectra are averaged before the way back."""
    from scipy import fft

    rows, length, chains = centred.shape
    size = fft.next_fast_len(2 * length, real=True)
    power = np.zeros((rows, size // 2 + 1))
    step = max(4, 2**17 // (rows * size))  # Blocks of chains that stay in the cache.
    for first in range(0, chains, step):
        spectrum = fft.rfft(centred[..., first : first + step], size, axis=1).view(float)
        power += np.vecdot(spectrum, spectrum)
    return fft.irfft(power, size)[:, :length] / (length * chains)


def _geyer(correlations: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The autocorrelation time by the initial monotone sequence, and whether the lags sufficed."""
    correlations[:, 0] = 1
    limit = (length - 3) // 2
    count = min(correlations.shape[1] // 2, limit + 1)
    even = correlations[:, : 2 * count : 2]
    pairs = even + correlations[:, 1 : 2 * count : 2]
    negative = pairs <= 0
    found = negative.any(axis=1)
    end = np.where(found, negative.argmax(axis=1), count - 1)
    kept = np.minimum.accumulate(pairs, axis=1) * (np.arange(count) < end[:, None])
    rows = np.arange(len(end))
    last = np.where(pairs[rows, end] < 0, np.maximum(even[rows, end], 0), even[rows, end])
    return 2 * kept.sum(axis=1) - 1 + last, found | (count == limit + 1)
