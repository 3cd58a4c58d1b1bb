"""Rank normalisation (Vehtari et al. 2021) for many quantities and millions of draws."""

import functools
import threading

import numpy as np
from scipy.special import ndtri

_lock = threading.Lock()


def normal_scores(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The normal score of each entry within its row, ties averaged, and the order of each row."""
    rows, count = draws.shape
    order, distinct = _sort(draws)
    table, scores = _scores_by_doubled_rank(count), np.empty(draws.shape, np.float32)
    if distinct.all():
        ranked = table[::2]
    else:
        starts = np.flatnonzero(distinct)
        lengths = np.diff(starts, append=distinct.size)
        doubled = 2 * (starts % count if rows > 1 else starts) + lengths - 1
        ranked = np.repeat(table[doubled], lengths).reshape(rows, count)
    scores.reshape(-1)[order + np.arange(rows)[:, None] * count if rows > 1 else order] = ranked
    return scores, order


def middle(draws: np.ndarray) -> np.ndarray:
    """A value near the median of each row, as a column."""
    sample = np.sort(draws[:, :: max(1, draws.shape[1] // 15) | 1], axis=1)
    return sample[:, sample.shape[1] // 2, None]


def _sort(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order of each row, and where a new value begins in it.

    Sorting values that carry their index in their lowest bits is three to six times as fast as
    `argsort`. Values that agree to about nine digits, measured from the middle, count as ties.
    """
    count = draws.shape[1]
    mask = (1 << count.bit_length()) - 1
    keys = draws - middle(draws)
    keys += 0.0  # −0.0 and 0.0 must have the same bits.
    packed = keys.view(np.int64)
    packed &= ~mask
    packed |= np.arange(count)
    keys.sort(axis=1)
    order = packed & mask
    packed &= ~mask
    distinct = np.ones(draws.shape, bool)
    np.not_equal(packed[:, 1:], packed[:, :-1], out=distinct[:, 1:])
    return order, distinct


def _scores_by_doubled_rank(count: int) -> np.ndarray:
    with _lock:
        return (_remembered_scores if count <= 1 << 22 else _scores)(count)


def _scores(count: int) -> np.ndarray:
    """Scores for the ranks 1, 1.5, 2, ..., count."""
    lower = ndtri((np.arange(count) / 2 + 1 - 3 / 8) / (count + 1 / 4)).astype(np.float32)
    return np.concatenate([lower, -lower[-2::-1]])


_remembered_scores = functools.lru_cache(maxsize=1)(_scores)
