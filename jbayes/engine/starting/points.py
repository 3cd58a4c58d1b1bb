"""Starting points: finite, dispersed, and shared within each group of chains."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from jbayes.engine.executing.chains import Chains
from jbayes.engine.starting import given, modes
from jbayes.engine.starting.density import LARGEST_CLIMB, SEARCHES, Density
from jbayes.engine.starting.given import Init
from jbayes.errors import InputError, listing
from jbayes.model.space import Space
from jbayes.model.supports import Integer
from jbayes.model.target import Target
from jbayes.numerics import bits
from jbayes.samplers.protocol import Guess

# Half-widths of the boxes in which a finite density is sought, in turn.
_RADII = (2.0, 2.0, 0.5, 8.0, 0.1, 30.0, 2.0, 1e3, 1e-2, 1e6)
_ATTEMPTS = 100


@dataclass
class Starts:
    # (data set, size, chain), unconstrained.
    theta: np.ndarray
    groups: np.ndarray
    guess: Guess
    # By data set: the searches that ended where the posterior has negligible mass, whether any
    # ended in another mode, and why it could not start.
    recalled: np.ndarray
    multimodal: np.ndarray
    failed: dict[int, str]


def find_starts(chains: Chains, target: Target, init: Init | None) -> Starts:
    """For every row of the batch. `target` is the programs' own, or differs in its Jacobian."""
    job, space, keys = chains.programs.job, target.space, bits.derive(chains.keys, 0)
    count = chains.layout.chains if init is not None and init.one_a_chain else SEARCHES
    density, needs_gradient = None, job.cost.uses == "gradient" and not space.discrete
    if job.cost.uses != "nothing":
        density = Density(chains, target, needs_gradient or init is None)
        if needs_gradient and not density.has_gradient:
            raise InputError(
                f"{job.kernel.sampler} needs the gradient of log_density, which JAX cannot take "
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
    recalled, multimodal = np.zeros(len(keys), int), np.zeros(len(keys), bool)
    gradient = density(points[:, :SEARCHES])[1] if density and density.has_gradient else None
    guess = modes.rough_guess(points[:, :SEARCHES], gradient)
    if init is None and density and density.has_gradient and space.size <= LARGEST_CLIMB:
        noise = ndtri(_uniforms(bits.derive(keys, _ATTEMPTS), points.shape[1:]))
        nudge = 1e-3 if job.dtype == np.float64 else 0.05
        found = modes.find_modes(density, points, guess, noise, nudge)
        points, guess = _modes_first(found), found.guess
        recalled, multimodal = found.recalled.sum(axis=1), found.elsewhere.sum(axis=1) > 0
    elif init is not None and init.one_a_chain:
        # Chains that the user started at the same point form a group.
        _, first, which = np.unique(points[0], axis=0, return_index=True, return_inverse=True)
        shared = which.ravel() if len(first) >= 8 else groups
        return Starts(points.mT, shared, guess, recalled, multimodal, failed)
    return Starts(points[:, groups].mT, groups, guess, recalled, multimodal, failed)


def gradient_misleads(density: Density, space: Space, keys: np.ndarray) -> bool:
    return density.gradient_misleads(_dispersed(space, bits.derive(keys, 0), 4, _RADII[0]))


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


def _modes_first(found: modes.Modes) -> np.ndarray:
    """Put a search of the best mode first and one of another second, so two chains cover both."""
    rank = np.full(found.elsewhere.shape, 2)
    rows = np.arange(len(rank))
    rank[rows, found.elsewhere.argmax(axis=1)] = 1
    rank[rows, found.elsewhere.argmin(axis=1)] = 0
    return found.starts[rows[:, None], np.argsort(rank, axis=1, kind="stable")]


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
