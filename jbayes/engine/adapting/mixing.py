"""What a window of warm-up shows of how the chains move, as evidence for the schedule."""

import math

import numpy as np

from jbayes.engine import thresholds as limits
from jbayes.engine.executing.chunk import Watch, watch_step
from jbayes.model.space import Space
from jbayes.numerics.arrays import Workspace
from jbayes.numerics.records import Array
from jbayes.results import verdict
from jbayes.results.draws import Draws
from jbayes.results.ranks import normal_scores


def mixing(
    watch: Watch, datasets: int, size: int, space: Workspace
) -> tuple[np.ndarray, np.ndarray]:
    """For the first `datasets`, whether the window shows the chains mixed, and its ESS a chain."""
    chains = watch.parameters.shape[-1]
    values, heights = space.run(_arranged, watch.parameters, watch.height)
    dtype = np.dtype(space.dtype).name
    draws = Draws(
        {"watched": values}, np.arange(values.shape[-1]), device=space.device, dtype=dtype
    )
    table = {name: column[:datasets] for name, column in draws.rough_diagnostics().items()}
    draws.refine(table, np.isnan(table["r_hat"]))
    # The smallest of many noisy estimates is too pessimistic, so the bulk alone is used.
    ess = np.where(table["constant"], np.inf, np.nan_to_num(table["ess_bulk"])).min(axis=1)
    each = ess / draws.chains
    steady = ~(table["drift"] > 2 * verdict.drift_limit(draws, table)).any(axis=1)
    # A covariance needs more effective draws the larger it is.
    enough = (each >= limits.ESS_A_CHAIN) & (each * chains >= min(50 + 2 * size, 200))
    if heights is not None:
        steady &= verdict.stragglers(np.asarray(heights)[:datasets]) == 0
    agree = (table["r_hat"] <= limits.WINDOW_R_HAT).all(axis=1, where=~table["constant"])
    return enough & steady & agree, each


def steps_too_long(rates: dict[str, np.ndarray], datasets: int) -> np.ndarray:
    """By data set, from the sampler's counts for one chain and iteration."""
    found = np.zeros(datasets, bool)
    most = {"divergences": verdict.DIVERGENCE_TOLERANCE / 3, "unstable": limits.UNSTABLE_SHARE}
    for name in most.keys() & rates.keys():
        found |= rates[name] > most[name]
    return found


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
    counts = np.array([len(range(0, size, watch_step(size))) for size in sizes])
    totals = np.pad(found.cumsum(axis=1), ((0, 0), (1, 0)))
    return totals[:, counts.cumsum()] > totals[:, counts.cumsum() - counts]


def _arranged(parameters: Array, heights: Array | None) -> tuple[Array, Array | None]:
    # A few hundred chains tell enough, and a stride coprime to 16 samples every group.
    step = parameters.shape[-1] // 256 | 1
    return parameters[..., ::step].swapaxes(1, 2), None if heights is None else heights.mean(axis=1)
