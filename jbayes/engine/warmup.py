"""Reading a window of warm-up: which chains to learn from, which to restart, and whether to go on."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jbayes.engine.chunk import Watch, watch_step
from jbayes.engine.scouts import hopeless_gap
from jbayes.model.space import Space
from jbayes.numerics.records import Tree
from jbayes.results import verdict
from jbayes.results.draws import Draws
from jbayes.results.ranks import normal_scores

# Warm-up may end once a window holds this many effective draws a chain.
_ESS_A_CHAIN = 3.5
_UNSTABLE = 0.01
_IMMOBILE_AFTER = 30


class Health(NamedTuple):
    """Boolean arrays (data set, chain)."""

    usable: np.ndarray
    broken: np.ndarray
    hopeless: np.ndarray


def fixed_windows(iterations: int, first: int) -> list[tuple[str, int]]:
    """Growing windows to learn from, one to settle the step size, and rests with all frozen."""
    rests = [iterations // 25] * 3 if iterations >= 100 else [iterations // 10]
    settle = iterations // 8 if iterations >= 3 * first else 0
    left, windows = iterations - sum(rests) - settle, list[tuple[str, int]]()
    while left > 2.5 * (size := window_length(first, len(windows))):
        windows.append(("learn", size))
        left -= size
    windows += [("last", left), ("settle", settle), *(("rest", rest) for rest in rests)]
    return [window for window in windows if window[1]]


def window_length(first: int, index: int) -> int:
    return round(first * 1.5**index)


def health(watch: Watch, size: int, iterations: int, index: int) -> Health:
    broken = ~np.isfinite(watch.parameters[:, -1]).all(axis=1)
    moves = (watch.parameters[:, 1:] != watch.parameters[:, :-1]).any(axis=2).sum(axis=1)
    # A chain is immobile only if the others moved between nearly all of many records.
    usual = np.median(moves, axis=1, keepdims=True) / max(watch.parameters.shape[1] - 1, 12)
    broken |= (moves == 0) & (usual > 0.9) & (iterations >= _IMMOBILE_AFTER)
    if watch.height is None:
        return Health(~broken, broken, np.zeros_like(broken))
    broken |= ~np.isfinite(watch.height[:, -1])
    half = watch.height.shape[1] // 2
    late = np.where(broken, -np.inf, watch.height[:, half:].mean(axis=1))
    ranked, last = np.sort(late, axis=1), late.shape[1] - 1
    median, upper = (ranked[:, -(-last * quarters // 4), None] for quarters in (2, 3))
    usable = ~broken & ~(late < median - 8 * (upper - median) - 5 - np.sqrt(size))
    # A chain that is still climbing may be on its way to another mode, so it is left alone.
    rise = late - watch.height[:, : max(half, 1)].mean(axis=1)
    gap = median - late
    hopeless = ~broken & (gap > hopeless_gap(size)) & (rise < 0.02 * gap) & (index >= 4)
    return Health(usable, broken, hopeless)


def restart(state: Tree, health: Health, groups: np.ndarray) -> np.ndarray:
    """Give each lost chain a group-mate's state, in place. Counts the broken and the hopeless."""
    lost, counts = health.broken | health.hopeless, np.zeros((len(health.broken), 2), int)
    for index in np.flatnonzero(lost.any(axis=1)):
        anyone = np.flatnonzero(health.usable[index] & ~lost[index])
        if not len(anyone):
            continue
        source = np.arange(len(groups))
        for group in np.unique(groups[lost[index]]):
            mates, needy = anyone[groups[anyone] == group], lost[index] & (groups == group)
            donors = mates if len(mates) else anyone
            source[needy] = donors[source[needy] % len(donors)]
        for array in jax.tree.leaves(state):
            array[index] = array[index][..., source]
        counts[index] = health.broken[index].sum(), health.hopeless[index].sum()
    return counts


def unsettled(midway: np.ndarray, end: np.ndarray, space: Space) -> np.ndarray:
    """(data set, parameter): whether the chains spread out, or stood still, in late warm-up.

    Short chains are judged by having forgotten their starts. In an improper posterior they forget
    them too, by flying apart, and a few draws cannot show that they are still doing so.
    The arguments are watched values, (data set, scalar, chain).
    """
    chains = end.shape[-1]
    both = np.nan_to_num(np.concatenate([midway, end], axis=-1, dtype=float))
    scores = normal_scores(both.reshape(-1, 2 * chains))[0].reshape(*end.shape[:2], 2, chains)
    scores = scores - scores.mean(axis=-1, keepdims=True)
    before, after = np.moveaxis(scores.std(axis=-1), -1, 0)
    correlation = np.minimum(scores.prod(axis=2).mean(axis=-1) / before / after, 1)
    found = (correlation > 0.85) | (
        after / before > 1.1 + 5 * np.sqrt((1 - correlation**2) / chains)
    )
    sizes = (math.prod(support.shape) for support in space.supports)
    counts = [len(range(0, size, watch_step(size))) for size in sizes]
    return np.logical_or.reduceat(found, np.cumsum(counts) - counts, axis=1)


def troubled(counts: dict[str, np.ndarray], iterations: int, datasets: int) -> np.ndarray:
    """The data sets whose steps are too long for some part of the posterior."""
    found = np.zeros(datasets, bool)
    for name, limit in (("divergences", verdict.DIVERGENCE_TOLERANCE / 3), ("unstable", _UNSTABLE)):
        if name in counts:
            found |= counts[name].mean(axis=1) > limit * iterations
    return found


def mixing(watch: Watch, chains: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """For each data set, whether the window shows the chains mixed, and its ESS a chain."""
    # A few hundred chains tell enough, and a stride coprime to 16 samples every group.
    step = chains // 256 | 1
    values = np.moveaxis(watch.parameters[..., ::step], 1, 2)
    draws = Draws({"watched": values}, np.arange(values.shape[-1]))
    table = draws.rough_diagnostics()
    draws.refine(table, np.isnan(table["r_hat"]))
    # The smallest of many noisy estimates is too pessimistic, so the bulk alone is used.
    ess = np.where(table["constant"], np.inf, np.nan_to_num(table["ess_bulk"])).min(axis=1)
    each = ess / draws.chains
    steady = ~(table["drift"] > 2 * verdict.drift_limit(draws, table)).any(axis=1)
    enough = (each >= _ESS_A_CHAIN) & (each * chains >= min(50 + 2 * size, 200))
    if watch.height is not None:
        steady &= verdict.stragglers(watch.height.mean(axis=1)) == 0
    return enough & steady & (table["r_hat"] <= 1.5).all(axis=1, where=~table["constant"]), each
