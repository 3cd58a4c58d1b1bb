"""Rank normalisation (Vehtari et al. 2021) for many quantities and millions of draws."""

import functools
import threading

import numpy as np
from scipy.special import ndtri

from jbayes.numerics.arrays import namespace

# In longer rows some values nearly always count as ties.
_SHORT = 2**13

_lock = threading.Lock()


def normal_scores(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Scores within each row of the draws and of their distances from the median, and the order.

    Ties share their mean rank. The work is done once for each distinct value.
    """
    rows, count = draws.shape
    order, ordered = _sort(draws)
    distinct = np.ones(draws.shape, bool)
    np.not_equal(ordered[:, 1:], ordered[:, :-1], out=distinct[:, 1:])
    medians = (ordered[:, (count - 1) // 2] + ordered[:, count // 2]) / 2
    if count <= _SHORT and distinct.all():
        return *_without_ties(order, np.abs(ordered - medians[:, None])), order
    starts = np.flatnonzero(distinct)
    lengths, row = np.diff(starts, append=distinct.size), starts // count
    table, before = _scores_by_doubled_rank(count), 2 * count * row + 1
    # One complex number carries both scores back to the draws' places.
    both = np.empty(len(starts), np.complex64)
    both.real = table[2 * starts + lengths - before]

    # Distances fall and then rise along a row, so a stable sort only has to merge two runs.
    distances = np.abs(ordered.reshape(-1)[starts] - medians[row])
    # Positive floats sort as their bits do. The row takes the place of the lowest few.
    spare = (rows - 1).bit_length()
    keys = distances.view(np.int64) >> spare | row << (63 - spare) if spare else distances
    merged = np.argsort(keys, kind="stable")
    keys, sizes = keys[merged], lengths[merged]
    doubled = 2 * np.cumsum(sizes) - sizes - before
    mirrored = np.flatnonzero(keys[1:] == keys[:-1])
    doubled[mirrored] += sizes[mirrored + 1]
    doubled[mirrored + 1] -= sizes[mirrored]
    both.imag[merged] = table[doubled]

    scores = np.empty(draws.shape, np.complex64)
    places = order + np.arange(rows)[:, None] * count if rows > 1 else order
    scores.reshape(-1)[places.reshape(-1)] = np.repeat(both, lengths)
    return scores.real, scores.imag, order


def _without_ties(order: np.ndarray, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`normal_scores` at half the cost. Two distances may still tie, from either side."""
    (rows, count), table = order.shape, _scores_by_doubled_rank(order.shape[1])
    firsts, scores = np.arange(rows)[:, None] * count, np.empty((2, order.size), np.float32)
    nearest = _sort_in_place(distances, order) + firsts
    scores[0][order + firsts], scores[1][nearest] = table[::2], table[::2]
    row, rank = np.divmod(np.flatnonzero(distances[:, 1:] == distances[:, :-1]), max(count - 1, 1))
    scores[1][nearest[row, rank]] = scores[1][nearest[row, rank + 1]] = table[2 * rank + 1]
    return scores[0].reshape(rows, count), scores[1].reshape(rows, count)


def middle(draws: np.ndarray) -> np.ndarray:
    """A value near the median of each row, as a column."""
    sample = namespace(draws).sort(draws[:, :: max(1, draws.shape[1] // 15) | 1], axis=1)
    return sample[:, sample.shape[1] // 2, None]


def _sort(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order of each row, and its sorted values less a constant.

    Sorting values that carry their index in their lowest bits is three to six times as fast as
    `argsort`. Values that agree to about nine digits, measured from the middle, count as ties.
    """
    keys = draws - middle(draws)
    keys += 0.0  # −0.0 and 0.0 must have the same bits.
    return _sort_in_place(keys, np.arange(draws.shape[1])), keys


def _sort_in_place(keys: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Returns `indices` in the keys' new order. The keys lose the bits that carried them."""
    mask, packed = (1 << keys.shape[1].bit_length()) - 1, keys.view(np.int64)
    packed &= ~mask
    packed |= indices
    keys.sort(axis=1)
    order = packed & mask
    packed &= ~mask
    return order


def _scores_by_doubled_rank(count: int) -> np.ndarray:
    with _lock:
        return (_remembered_scores if count <= 1 << 22 else _scores)(count)


def _scores(count: int) -> np.ndarray:
    """Scores for the ranks 1, 1.5, 2, ..., count."""
    lower = ndtri((np.arange(count) / 2 + 1 - 3 / 8) / (count + 1 / 4)).astype(np.float32)
    return np.concatenate([lower, -lower[-2::-1]])


_remembered_scores = functools.lru_cache(maxsize=1)(_scores)
