"""Starting points: finite, dispersed, and shared within each group of chains."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logit, ndtri

from jbayes.engine.executing.chains import Chains
from jbayes.engine.job import Job
from jbayes.engine.starting import given, modes
from jbayes.engine.starting.approach import approach
from jbayes.engine.starting.density import LARGEST_CLIMB, SEARCHES, Density
from jbayes.engine.starting.given import Init
from jbayes.engine.starting.peaks import MOST_PEAKS, take
from jbayes.engine.starting.searching import SearchBudget, search
from jbayes.errors import InputError, listing
from jbayes.model.space import Space
from jbayes.model.supports import Integer
from jbayes.model.target import Target
from jbayes.numerics import bits
from jbayes.numerics.arrays import where_rows
from jbayes.numerics.work import has_jumps
from jbayes.samplers.protocol import Guess

# Half-widths of the boxes in which a finite density is sought, in turn.
_RADII = (2.0, 2.0, 0.5, 8.0, 0.1, 30.0, 2.0, 1e3, 1e-2, 1e6)
_ATTEMPTS = 100
# Up to this many parameters, one that makes the density jump rules out HMC as the default.
_MOST_FOR_METROPOLIS = 24
# Budgets for screening and for rounds of searches. Each is divided by the density's cost.
_SCREENING, _MOST_SEARCHING = 2**15, 2**20
# However costly the density, so many points are scanned around a mode.
_FEWEST_SCANNED = 128


@dataclass
class Starts:
    # (data set, size, chain), unconstrained.
    theta: np.ndarray
    groups: np.ndarray
    guess: Guess
    # The rest is by data set. How many of the first searches ended where the mass is negligible.
    recalled: np.ndarray
    # How many modes hold mass, which is 0 if none was found; and whether they differ only by labels.
    modes: np.ndarray
    relabelled: np.ndarray
    # Whether the search for modes ended before its budget did.
    searched_out: np.ndarray
    # Why a data set could not start.
    failed: dict[int, str]
    # Whether searches ended at more than one local mode, with or without mass.
    several_peaks: np.ndarray
    # (data set, size): the highest peak that was found, which may hold no mass.
    summit: np.ndarray | None = None


def find_starts(chains: Chains, target: Target, init: Init | None) -> Starts:
    """For every row of the batch. `target` is the programs' own, or one with the same parameters."""
    job, space, keys = chains.programs.job, target.space, bits.derive(chains.keys, 0)
    count = chains.layout.chains if init is not None and init.one_a_chain else SEARCHES
    density, needs_gradient = None, job.cost.uses == "gradient" and not space.discrete
    if job.cost.uses != "nothing":
        density = Density(chains, target, needs_gradient or init is None)
        if needs_gradient and not density.has_gradient:
            raise InputError(
                f"{job.kernel.sampler} needs the gradient of the log density, which JAX cannot take "
                f"({density.why_no_gradient}). Use jb.AdaptiveMetropolis()."
            )

    def propose(attempt: int) -> np.ndarray:
        attempt_keys = bits.derive(keys, attempt)
        points = _dispersed(space, attempt_keys, count, _RADII[attempt % len(_RADII)])
        if init is None:
            return points
        kernel = chains.programs.kernel.replace(target=target)
        place = chains.over_batch(given.place, kernel, init, attempt_keys, points.mT)
        return place(attempt_keys, points.mT).mT.astype(float)

    points, failed = _finite_points(propose, density, space, needs_gradient, init)
    groups = np.arange(chains.layout.chains) % count
    gradient = density(points[:, :SEARCHES])[1] if density and density.has_gradient else None
    guess, none = modes.rough_guess(points[:, :SEARCHES], gradient), np.zeros(len(keys), int)
    starts = Starts(points.mT, groups, guess, none, none + 1, none > 0, none == 0, failed, none > 0)
    if init is None and density and density.has_gradient:
        starts = _near_the_posterior(starts, density, chains, target)
    elif init is not None and init.one_a_chain:
        # Chains that the user started at the same point form a group.
        _, first, which = np.unique(points[0], axis=0, return_index=True, return_inverse=True)
        return replace(starts, groups=which.ravel() if len(first) >= 8 else groups)
    return replace(starts, theta=starts.theta[..., groups])


def _near_the_posterior(starts: Starts, density: Density, chains: Chains, target: Target) -> Starts:
    """From the dispersed points of `starts`, one for each search."""
    job, space, keys = chains.programs.job, target.space, bits.derive(chains.keys, 0)
    points, guess, placed = starts.theta.mT, starts.guess, np.zeros(len(keys), bool)
    if space.size <= LARGEST_CLIMB:
        delta = 1e-3 if job.dtype == np.float64 else 0.05
        further = functools.partial(_further_points, space, bits.derive(keys, _ATTEMPTS + 1))
        found = search(density, points, guess.scale, further, _search_budget(job), delta)
        noise = ndtri(_uniforms(bits.derive(keys, _ATTEMPTS), points.shape[1:]))
        points, guess, placed, recalled = modes.starts_around(density, found, points, guess, noise)
        peaks, count = found.peaks, found.peaks.has_mass.sum(axis=1)
        complete = found.complete & (count < MOST_PEAKS)
        starts = replace(starts, recalled=recalled, modes=count, several_peaks=found.several_peaks)
        starts = replace(starts, searched_out=complete | ((count == 1) & (peaks.found[:, 0] > 2)))
        if count.min() > 0:
            starts = replace(
                starts, summit=take(peaks.centre, peaks.log_density.argmax(1)[:, None])[:, 0]
            )
        if count.max() > 1:
            starts = replace(starts, relabelled=peaks.differ_by_labels())
    if not placed.all():
        near = approach(density, points, list(space.slices().values()), ~placed)
        rough = modes.rough_guess(near, density(near)[1])
        rough = rough.replace(metric=guess.metric and rough.dense())
        points, guess = where_rows(placed, (points, guess), (near, rough))
    if starts.modes.max() > 1:
        guess = guess.replace(modes=modes.as_modes(peaks, guess, complete))
    return replace(starts, theta=points.mT, guess=guess)


def _search_budget(job: Job) -> SearchBudget:
    work = job.kernel.target.work * max(job.kernel.target.size / 16, 1)
    screened = 0 if job.many else min(int(_SCREENING // work) // SEARCHES, 24) * SEARCHES
    rounds = int(np.clip(_MOST_SEARCHING // work, 8, 256))
    return SearchBudget(rounds, screened, max(screened, _FEWEST_SCANNED))


def _further_points(
    space: Space, keys: np.ndarray, number: int, best: np.ndarray, count: int
) -> np.ndarray:
    """Starts for a later round of searches. They are logistic, so uniform for a bounded parameter.

    From the fifth round on, a quarter of them take half of their coordinates from the best mode.
    """
    uniforms, choices = _uniforms(bits.derive(keys, number), (2, count, space.size)).swapaxes(0, 1)
    # A Latin hypercube: each round covers the range of each coordinate evenly.
    points = logit((np.argsort(choices, axis=1) + uniforms) / count)
    # In many dimensions, a narrow mode's basin lies nearer the origin than most such points.
    points[:, 16 * SEARCHES :] /= 2
    keeps = (np.arange(count)[:, None] < count // 4 * (number >= 4)) & (uniforms * 64 % 1 < 0.5)
    keeps &= ~keeps.all(axis=2, keepdims=True)
    # One search could not get back to a coordinate that is far from 0, so it is kept.
    return np.where(keeps | (abs(best) > 100), best, points)


def gradient_misleads(density: Density, target: Target, keys: np.ndarray) -> bool:
    """Whether the density jumps. Steep smooth terms can hide that, so each of a few axes is tried."""
    points = _dispersed(target.space, bits.derive(keys, 0), 4, _RADII[0])
    few = target.size <= _MOST_FOR_METROPOLIS and has_jumps(target.density)
    return any(
        density.gradient_misleads(points, axis) for axis in (None, *range(target.size * few))
    )


def _finite_points(
    propose: Callable[[int], np.ndarray],
    density: Density | None,
    space: Space,
    needs_gradient: bool,
    init: Init | None,
) -> tuple[np.ndarray, dict[int, str]]:
    def usable(points: np.ndarray) -> np.ndarray:
        inside = np.isfinite(points).all(axis=2)
        return inside if density is None else inside & density.usable(points, needs_gradient)

    points = propose(0)
    good = usable(points)
    fixed = init is not None and set(init.values) == set(space.names)
    for attempt in range(1, 1 if fixed else _ATTEMPTS):
        if good.all():
            break
        fresh = propose(attempt)
        if init is None and attempt > len(_RADII) and not space.discrete:
            # A small region is easier to hit from a point inside it.
            inside = points[np.arange(len(points)), good.argmax(axis=1)][:, None]
            nearby = inside + fresh * 0.7 ** (attempt - len(_RADII))
            fresh = np.where(good.any(axis=1).reshape(-1, 1, 1), nearby, fresh)
        found = usable(fresh) & ~good
        points, good = np.where(found[..., None], fresh, points), good | found
    failed = {}
    for index in np.flatnonzero(~good.all(axis=1)):
        row = int(good[index].argmin())
        outside = [
            n for n, s in space.slices().items() if not np.isfinite(points[index, row, s]).all()
        ]
        if outside:
            supports = listing(f"{name} ({space[name]})" for name in outside)
            failed[int(index)] = f"init must lie strictly inside the support of {supports}."
        elif density is not None:
            failed[int(index)] = density.explain(points, int(index), row, given=init is not None)
    return np.nan_to_num(points, posinf=0, neginf=0), failed


def _uniforms(keys: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """(data set, *shape), on the host: each data set's numbers depend on its key alone."""
    words = bits.derive(keys[:, None], np.arange(np.prod(shape)))[..., 0]
    return ((words + 0.5) / 2**32).reshape(-1, *shape)


def _dispersed(space: Space, keys: np.ndarray, count: int, radius: float) -> np.ndarray:
    uniforms = _uniforms(keys, (count, space.size))
    points = radius * (2 * uniforms - 1)
    for name, entries in space.slices().items():
        support = space[name]
        if isinstance(support, Integer):
            reach = max(2 * radius, 2) // 1
            low = support.low if np.isfinite(support.low) else min(support.high, reach) - 2 * reach
            high = support.high if np.isfinite(support.high) else low + 2 * reach
            points[..., entries] = low + np.floor(uniforms[..., entries] * (high - low + 1))
    return points
