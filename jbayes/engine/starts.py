"""Starting points: finite, dispersed, and shared within each group of chains."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy.special import ndtri

from jbayes.engine import scouts
from jbayes.engine.chunk import Kernel
from jbayes.engine.survey import LARGEST_CLIMB, SCOUTS, Survey
from jbayes.engine.workers import Workers
from jbayes.errors import InputError, known_names, listing
from jbayes.model import checks
from jbayes.model.data import cast
from jbayes.model.space import Space
from jbayes.model.supports import Integer
from jbayes.model.target import Target, each_chain
from jbayes.numerics import bits
from jbayes.numerics.records import Array, Record, Tree, Values, static
from jbayes.numerics.tracing import Traced, key_shape
from jbayes.samplers.protocol import Guess

# Half-widths of the boxes in which a finite density is sought, in turn.
_RADII = (2.0, 2.0, 0.5, 8.0, 0.1, 30.0, 2.0, 1e3, 1e-2, 1e6)
_ATTEMPTS = 100


class Init(Record):
    """The starting values that the user or the model gives, for some or all parameters."""

    # Natural values with chains last; that axis has length 1 where they are shared.
    values: dict[str, Array]
    function: Traced | None
    one_a_chain: bool = static()

    @staticmethod
    def parse(init: Any, default: Any, target: Target, chains: int) -> "Init | None":
        if init is None:
            return default and Init({}, _traced(default, target), False)
        if callable(init):
            return Init({}, _traced(init, target), True)
        if not isinstance(init, Mapping):
            raise InputError("init must be a dict of starting values or a function of (key, data).")
        known_names("init", init, target.space.names)
        values = {n: _by_chain(n, v, target.space[n].shape, chains) for n, v in init.items()}
        each = any(value.shape[-1] > 1 for value in values.values())
        function = default and _traced(default, target)
        return Init(cast(values, jnp.result_type(float)), function, each)


@dataclass
class Starts:
    # (data set, size, chain), unconstrained.
    theta: np.ndarray
    groups: np.ndarray
    guess: Guess
    # By data set: things to report, reasons not to trust the run, and why it could not start.
    notes: dict[int, list[str]]
    doubts: dict[int, str]
    failed: dict[int, str]


def find_starts(
    workers: Workers, survey: Survey | None, init: Init | None, keys: np.ndarray
) -> Starts:
    """`survey` is None when the sampler does not use the log density."""
    space, chains = workers.kernel.target.space, workers.layout.chains
    count = chains if init is not None and init.one_a_chain else SCOUTS

    def propose(attempt: int) -> np.ndarray:
        attempt_keys = bits.derive(keys, attempt)
        points = _dispersed(space, attempt_keys, count, _RADII[attempt % len(_RADII)])
        if init is None:
            return points
        place = workers.by_dataset(_place, init, attempt_keys, points.mT)
        return place(attempt_keys, points.mT).mT.astype(float)

    points, failed = _finite_points(propose, survey, workers.kernel, init)
    groups, notes, doubts = np.arange(chains) % count, {}, {}
    gradient = survey(points[:, :SCOUTS])[1] if survey and survey.has_gradient else None
    guess = scouts.rough_guess(points[:, :SCOUTS], gradient)
    if init is None and survey and survey.has_gradient and space.size <= LARGEST_CLIMB:
        noise = ndtri(_uniforms(bits.derive(keys, _ATTEMPTS), points.shape[1:]))
        report = scouts.explore(
            survey, points, guess, noise, 1e-3 if workers.dtype == np.float64 else 0.05
        )
        points, guess = _modes_first(report), report.guess
        for index in np.flatnonzero(report.recalled.any(axis=1)):
            notes[int(index)] = [
                f"{report.recalled[index].sum()} of {SCOUTS} searches for a start ended where the "
                "posterior has negligible mass; their chains began at the main mode."
            ]
        for index in np.flatnonzero(report.elsewhere.any(axis=1) & (chains == 1)):
            doubts[int(index)] = (
                "The posterior has several modes, which one chain cannot weigh. Run more."
            )
    elif init is not None and init.one_a_chain:
        # Chains that the user started at the same point form a group.
        _, first, which = np.unique(points[0], axis=0, return_index=True, return_inverse=True)
        shared = which.ravel() if len(first) >= 8 else groups
        return Starts(points.mT, shared, guess, notes, doubts, failed)
    return Starts(points[:, groups].mT, groups, guess, notes, doubts, failed)


def has_usable_gradient(survey: Survey, space: Space, keys: np.ndarray) -> bool:
    if not survey.has_gradient:
        return False
    return not survey.gradient_misleads(_dispersed(space, bits.derive(keys, 0), 4, _RADII[0]))


def _finite_points(
    propose: Callable[[int], np.ndarray], survey: Survey | None, kernel: Kernel, init: Init | None
) -> tuple[np.ndarray, dict[int, str]]:
    space, needs_gradient = kernel.target.space, kernel.sampler.needs_gradient

    def usable(points: np.ndarray) -> np.ndarray:
        inside = np.isfinite(points).all(axis=2)
        return inside if survey is None else inside & survey.usable(points, needs_gradient)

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
        elif survey is not None:
            failed[int(index)] = survey.explain(points, int(index), row, given=init is not None)
    return np.nan_to_num(points, posinf=0, neginf=0), failed


def _modes_first(report: scouts.Report) -> np.ndarray:
    """Put a scout of the best mode first and one of another second, so two chains cover both."""
    rank = np.full(report.elsewhere.shape, 2)
    rows = np.arange(len(rank))
    rank[rows, report.elsewhere.argmax(axis=1)] = 1
    rank[rows, report.elsewhere.argmin(axis=1)] = 0
    return report.starts[rows[:, None], np.argsort(rank, axis=1, kind="stable")]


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


def _place(kernel: Kernel, init: Init, key_data: Array, theta: Array) -> Array:
    """Dispersed points with the given values put in."""
    target, count = kernel.target, theta.shape[-1]
    values = target.constrain(theta)
    if init.function is not None:
        function, keys = (
            init.function,
            bits.split(bits.fold_in(bits.as_key(key_data), 2**31), count),
        )
        values |= each_chain(lambda key: function(key, target.data), keys)
    values |= {n: jnp.broadcast_to(v, (*v.shape[:-1], count)) for n, v in init.values.items()}
    return target.unconstrain(values)


def _traced(function: Callable[[Array, Tree], Values], target: Target) -> Traced:
    def checked(key: Array, data: Tree) -> Values:
        values = function(key, data)
        if not isinstance(values, Mapping):
            raise InputError("init must return a dict of starting values.")
        known_names("init", values, target.space.names)
        return checks.new_values("init", values, target.space.subset(values))

    return checks.trace_checked("init", checked, key_shape(), target.data)


def _by_chain(name: str, value: Any, shape: tuple[int, ...], chains: int) -> np.ndarray:
    try:
        array = np.asarray(value, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"init[{name!r}] must be numbers, not {value!r}.") from error
    if array.shape in ((), shape):
        return np.broadcast_to(array, shape)[..., None]
    if array.shape != (chains, *shape):
        raise InputError(
            f"init[{name!r}] has the shape {array.shape}. Give {shape} for all chains, or "
            f"{(chains, *shape)} for one value a chain."
        )
    return np.moveaxis(array, 0, -1)
