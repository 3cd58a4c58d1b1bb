"""What a window of warm-up shows of how the chains move, as evidence for the schedule."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jbayes.engine import thresholds as limits
from jbayes.engine.executing.chunk import Watch, watch_step
from jbayes.model.space import Space
from jbayes.numerics.arrays import Workspace
from jbayes.numerics.records import Array
from jbayes.results import verdict
from jbayes.results.draws import Draws
from jbayes.results.ranks import normal_scores
from jbayes.samplers.gradient import DENSE_UP_TO


def mixing(
    watch: Watch,
    datasets: int,
    size: int,
    space: Workspace,
    columns: np.ndarray | None,
    apart: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """For the first `datasets`: whether the chains mixed in this window, and the ESS per chain.

    Only the monitored `columns` count. With `apart`, each chain need only mix within its own
    region.
    """
    chains, watched = watch.parameters.shape[-1], watch.parameters
    if columns is not None:
        watched = space.part(watched, (slice(None), slice(None), columns))
    values, log_densities = space.run(_arranged, watched, watch.height, apart=apart)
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
    # A dense covariance needs more effective draws the larger it is.
    least = limits.ESS_A_CHAIN_APART if apart else limits.ESS_A_CHAIN
    enough = (each >= least) & (
        each * chains >= min(50 + 2 * size, 200 if size <= DENSE_UP_TO else 100)
    )
    if log_densities is not None:
        steady &= verdict.stragglers(np.asarray(log_densities)[:datasets]) == 0
    agree = (table["r_hat"] <= limits.WINDOW_R_HAT).all(axis=1, where=~table["constant"])
    return enough & steady & agree, each


def steps_too_long(rates: dict[str, np.ndarray], datasets: int) -> np.ndarray:
    """By data set: whether divergences or large energy errors, per transition, are too frequent."""
    found = np.zeros(datasets, bool)
    most = {"divergences": verdict.DIVERGENCE_TOLERANCE / 3, "unstable": limits.UNSTABLE_SHARE}
    for name in most.keys() & rates.keys():
        found |= rates[name] > most[name]
    return found


def stranded(counts: dict[str, np.ndarray], iterations: int) -> np.ndarray:
    """By data set: whether a few chains have large energy errors most of the time, and most do not."""
    rates = counts["unstable"] / iterations
    return (rates.max(axis=1) > 0.6) & (np.median(rates, axis=1) < 0.2)


def suggests_funnels(log_densities: np.ndarray, size: int) -> np.ndarray:
    """By data set: whether the log density varies more than it would under a normal posterior.

    `log_densities` is (data set, record, chain). While they are still rising, the answer is False.
    """
    if log_densities.shape[1] < 2:
        return np.zeros(len(log_densities), bool)
    early, late = (x.reshape(len(x), -1) for x in np.array_split(log_densities, 2, axis=1))
    low, middle, high = np.quantile(late, [0.16, 0.5, 0.84], axis=1)
    sd, ratio = (high - low) / 2, limits.FUNNEL_SIGN if size < 32 else limits.FUNNEL_SIGN_IF_LARGE
    settled = (middle - np.median(early, axis=1) < 0.5 * sd) & (sd < 5 * size + 10)
    return settled & (sd**2 > ratio * size / 2)


def unsettled(midway: np.ndarray, end: np.ndarray, space: Space) -> np.ndarray:
    """(data set, parameter): whether the chains spread out, or stood still, in late warm-up.

    Short chains pass nested R-hat once they have forgotten their starts. In an improper posterior
    they forget them too, by drifting apart, and a few draws cannot show that this goes on. The
    arguments are monitored values, (data set, scalar, chain).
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
    counts = np.array([_watched_count(support) for support in space.supports])
    totals = np.pad(found.cumsum(axis=1), ((0, 0), (1, 0)))
    return totals[:, counts.cumsum()] > totals[:, counts.cumsum() - counts]


def watched_columns(shapes: Mapping[str, Any], names: Sequence[str]) -> np.ndarray:
    """The columns of `names` among the monitored values, given the shapes of all in order."""
    counts = [_watched_count(shape) for shape in shapes.values()]
    return np.flatnonzero(np.repeat([name in names for name in shapes], counts))


def _watched_count(like: Any) -> int:
    size = math.prod(like.shape)
    return len(range(0, size, watch_step(size)))


def _arranged(
    parameters: Array, log_densities: Array | None, *, apart: bool
) -> tuple[Array, Array | None]:
    # A few hundred chains tell enough, and a stride coprime to 16 samples every group.
    values = parameters[..., :: parameters.shape[-1] // 256 | 1].swapaxes(1, 2)
    if apart:
        centred = values - values.mean(axis=2, keepdims=True)
        return centred / (centred.std(axis=2, keepdims=True) + 1e-30), None
    return values, None if log_densities is None else log_densities.mean(axis=1)
