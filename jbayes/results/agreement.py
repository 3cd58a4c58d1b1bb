"""Whether chains agree with each other and with themselves. Arrays are (quantity, ..., chain)."""

from typing import NamedTuple

import numpy as np

from jbayes.numerics.arrays import namespace
from jbayes.numerics.shapes import PerScalar, ScalarDraws
from jbayes.results.ess import chain_means


class Halves(NamedTuple):
    """Means and variances of half-chains: all first halves, then all second halves."""

    means: np.ndarray
    variances: np.ndarray
    length: int

    @staticmethod
    def of(split: ScalarDraws) -> "Halves":
        """From standardised draws, in which a one-pass variance loses nothing."""
        length, means = split.shape[1], chain_means(split)
        squares = length * (chain_means(split * split) - means**2)
        return Halves(means, squares.clip(0) / max(length - 1, 1), length)


def split_in_halves(draws: ScalarDraws) -> np.ndarray:
    """(quantity, draw, chain) to (quantity, draw / 2, 2 × chain). An odd middle draw is dropped."""
    half = max(draws.shape[1] // 2, 1)
    return namespace(draws).concatenate([draws[:, :half], draws[:, -half:]], axis=2, dtype=float)


def split_r_hat(halves: Halves) -> PerScalar:
    if halves.length < 2:
        return halves.means[:, 0] * np.nan
    ratio = halves.means.var(axis=1, ddof=1) / halves.variances.mean(axis=1)
    return (ratio + (halves.length - 1) / halves.length) ** 0.5


def half_chain_groups(groups: np.ndarray) -> np.ndarray:
    """The group of each half-chain. Where no chains share a start, each half stands alone."""
    if groups.max() + 1 == len(groups) or groups.max() == 0:
        return np.arange(2 * len(groups))
    return np.tile(groups, 2)


def nested_r_hat(halves: Halves, groups: np.ndarray) -> PerScalar:
    """Margossian et al. (2024), for groups of any sizes. `groups` labels the half-chains."""
    order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups)

    def by_group(values: np.ndarray) -> np.ndarray:
        totals = values[:, order].cumsum(axis=1)[:, sizes.cumsum() - 1]
        return namespace(values).diff(totals, axis=1, prepend=0)

    means = halves.means - halves.means[:, :1]
    centres = by_group(means) / sizes
    between_chains = by_group((means - centres[:, groups]) ** 2) / np.maximum(sizes - 1, 1)
    within = (between_chains + by_group(halves.variances) / sizes).mean(axis=1)
    return (1 + centres.var(axis=1, ddof=1) / within) ** 0.5


def drift(halves: Halves) -> PerScalar:
    """The chains' mean change from first half to second, over the sd of those changes."""
    first, second = namespace(halves.means).split(halves.means, 2, axis=1)
    if first.shape[1] < 2:
        return 0 * first[:, 0]
    change = second - first
    return abs(change.mean(axis=1)) / change.std(axis=1, ddof=1)


def separation(split: ScalarDraws, halves: Halves) -> PerScalar:
    """The share of variance that lies between chains which each look well mixed, beyond chance.

    It reveals chains in different modes even where nested R-hat does not, because every group of
    chains is split between the modes alike.
    """
    rows, length, chains = split.shape[0], split.shape[1], split.shape[2] // 2
    if length < 32 or chains < 8:
        return namespace(split).zeros(rows)
    eighths = split[:, : length // 4 * 4].reshape(rows * 4, length // 4, -1)
    eighths = chain_means(eighths).reshape(rows, 8, chains)
    between_eighths, within = (
        eighths.var(axis=1, ddof=1).mean(axis=1),
        halves.variances.mean(axis=1),
    )
    between = eighths.mean(axis=1).var(axis=1, ddof=1)
    # Chains that mix would give between = between_eighths / 8.
    share = (between - between_eighths).clip(0) / (between + within)
    return namespace(split).where(between_eighths < 0.25 * within, share, 0)
