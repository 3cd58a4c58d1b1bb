"""Rank normalisation (Vehtari et al. 2021) for many quantities and millions of draws."""

import functools

import numpy as np
from scipy.special import ndtri


def normal_scores(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The normal score of each entry within its row, ties averaged, and the order of each row."""
    rows, count = draws.shape
    order, distinct = _sort(draws)
    table = _scores_by_doubled_rank(count)
    scores = np.empty(draws.shape)
    if distinct.all():
        ranked = table[::2]
    else:
        starts = np.flatnonzero(distinct)
        lengths = np.diff(starts, append=distinct.size)
        ranked = np.repeat(table[2 * (starts % count) + lengths - 1], lengths).reshape(rows, count)
    scores.reshape(-1)[order + np.arange(rows)[:, None] * count if rows > 1 else order] = ranked
    return scores, order


def _sort(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order of each row, and where a new value begins in it.

    Sorting values that carry their index in their lowest bits is three to six times as fast as
    `argsort`. Values that agree to about nine digits, measured from the middle, count as ties.
    """
    count = draws.shape[1]
    mask = (1 << count.bit_length()) - 1
    sample = np.sort(draws[:, :: max(1, count // 15)], axis=1)
    keys = draws - sample[:, sample.shape[1] // 2, None]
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
    return (_remembered_scores if count <= 1 << 22 else _scores)(count)


def _scores(count: int) -> np.ndarray:
    """Scores for the ranks 1, 1.5, 2, ..., count."""
    lower = ndtri((np.arange(count) / 2 + 1 - 3 / 8) / (count + 1 / 4))
    return np.concatenate([lower, -lower[-2::-1]])


_remembered_scores = functools.lru_cache(maxsize=1)(_scores)
