"""Signs that part of a posterior could not be reached, which no comparison of chains can show.

Arrays of draws are (data set, ..., draw, chain).
"""

from collections.abc import Mapping

import numpy as np

from jbayes.results.draws import Draws

# The share of draws, those of highest density, that stand for the narrowest part of a posterior.
_NARROWEST = 0.02
# If this share of the trajectories from there stall (diverge or have a large energy error), the
# region beyond is visited too seldom to get its right weight. A hard boundary does not count, and a
# steep one lies where the density is low.
STALLED_SHARE = 0.04
# A share of draws beyond which floating point has cut off enough to matter.
_AT_LIMIT = 0.001


def stalled_share(draws: Draws, cautious: bool) -> np.ndarray:
    """By data set: the share of the trajectories from the draws of highest density that stalled.

    Under `keep` it is not stored where they began. If `cautious`, half of all stalls are then
    assumed to be there.
    """
    found = np.zeros(draws.datasets)
    if cautious and draws.running and "stalled" in draws.counts:
        return (draws.counts["stalled"].mean(axis=1) / draws.iterations / 2 / _NARROWEST).clip(0, 1)
    if "stalled" not in draws.stats or draws.length < 2:
        return found
    stalled = np.nan_to_num(draws.stats["stalled"][:, 1:]).reshape(len(found), -1)
    count = max(int(_NARROWEST * stalled.shape[1]), 100)
    for row in np.flatnonzero(stalled.sum(1) >= STALLED_SHARE * count):
        heights = draws.stats["lp"][row, :-1].ravel()
        found[row] = stalled[row, np.argsort(heights)[-count:]].mean()
    return found


def where_trouble_lies(draws: Draws, dataset: int, stat: str) -> str:
    """Words such as " where tau is small", if one scalar is extreme in the draws just before a `stat`."""
    if stat not in draws.stats or not draws.values:
        return ""
    marks = np.nan_to_num(draws.stats[stat][dataset, 1:]).ravel()
    if len(marked := np.flatnonzero(marks)) < 4:
        return ""
    marked, others = (
        marked[:: -(-len(marked) // 32)],
        np.arange(0, len(marks), -(-len(marks) // 128)),
    )
    leaning = []
    for array in draws.values.values():
        rows = array[dataset].reshape(-1, draws.length * draws.chains)
        there, usual = 1.0 * rows[:, marked, None], rows[:, None, others]
        leaning += np.sign(there - usual).mean((1, 2)).tolist()
    worst = int(np.nan_to_num(np.abs(leaning)).argmax())
    if not abs(leaning[worst]) > 0.4 + len(marked) ** -0.5:
        return ""
    return f" where {draws.labels[worst]} is {'large' if leaning[worst] > 0 else 'small'}"


def at_limits(draws: Draws, bounds: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """(data set, parameter): whether its draws lie against a limit of floating point."""
    found, numbers = np.zeros((draws.datasets, len(bounds)), bool), np.finfo(draws.dtype)
    # Squares overflow or vanish beyond these.
    huge, tiny = float(numbers.max) ** 0.45, float(numbers.tiny) ** 0.45
    for index, (name, ends) in enumerate(bounds.items()):
        if name not in draws.values:
            continue
        values = draws.values[name].reshape(*draws.values[name].shape[:-2], -1)
        extremes = values.min(-1), values.max(-1)
        for bound, nearest, furthest in zip(ends, extremes, extremes[::-1], strict=True):
            if not np.isfinite(bound).all():
                found[:, index] |= (abs(nearest) > huge).reshape(len(found), -1).any(1)
                continue
            limit = np.broadcast_to(np.maximum(1e3 * numbers.eps * abs(bound), tiny), nearest.shape)
            close = abs(nearest - bound) < np.maximum(
                limit, numbers.eps**0.7 * abs(furthest - bound)
            )
            for place in map(tuple, np.argwhere(close)):
                distance = abs(values[place] - np.broadcast_to(bound, nearest.shape)[place])
                found[place[0], index] |= (distance < limit[place]).mean() > _AT_LIMIT or _cut_off(
                    distance
                )
    return found


def _cut_off(distance: np.ndarray) -> bool:
    """Whether the distribution of the log distance from a bound is truncated, and does not tail off."""
    logs = np.log(np.maximum(distance, 1e-300))
    lowest, middle = logs.min(), np.median(logs)
    return bool(middle - lowest > 15 and (logs < lowest + (middle - lowest) / 10).mean() > 0.015)
