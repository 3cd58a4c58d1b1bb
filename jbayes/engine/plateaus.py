"""Whether the density of a log scale levels off beyond the chains, as under a prior of 1/x.

No draw shows such a plateau if it lies far enough below the mode, yet it may hold any mass. So the
density is evaluated there. Points are (data set, size, chain).
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from jbayes.engine.executing.chains import Chains
from jbayes.engine.executing.density_checks import holds_density
from jbayes.engine.starting.density import SEARCHES, Density
from jbayes.model.data import cast
from jbayes.model.space import Space
from jbayes.results.advice import SENTENCES
from jbayes.results.draws import Draws
from jbayes.samplers.protocol import Combinator
from jbayes.samplers.straightening.funnel import Funnel
from jbayes.samplers.straightening.sampler import Straightened, forward, straightened
from jbayes.samplers.tempering import Tempering

# The stretch that is probed, in log units beyond the chains. Any further, and the effects
# in a funnel would round to their mean.
_NEAR, _FAR = 5.0, 14.0
# It is level if the log density changes by less than this along it, and matters if it holds this
# share of the mass.
_LEVEL, _MATERIAL = 0.5, 1e-3
# It has an end if the log density falls by this much at one of these distances.
_FALL, _DEPTHS = 3.0, (*range(16, 42, 2), 60, 100, 160)
# The scales that are probed, those of the smallest parameters first.
_MOST_SCALES = 16
# Towards 0 and towards infinity.
_SIDES = -1, 1


def no_plateaus(space: Space, rows: int) -> np.ndarray:
    return np.full((rows, len(_scales(space)), len(_SIDES)), np.nan)


def find_plateaus(chains: Chains, started_freely: bool) -> np.ndarray:
    """(row, scale, side): the log scale that draws must reach, or NaN if there is no plateau.

    It is infinite if the plateau goes on for as far as floating point can follow it.
    """
    job, target = chains.programs.job, chains.programs.kernel.target
    ends, space = no_plateaus(target.space, chains.layout.batch), target.space
    if not ends.size or space.discrete or not _moves_on_the_density(chains):
        return ends
    # These arguments give the program that the search for starts has compiled.
    density = Density(chains, target, started_freely or job.cost.uses == "gradient")
    x = chains.first_states(SEARCHES).position.astype(float)
    # True effects must follow their scale. But a funnel that only roughly fits would hide a plateau.
    views = [funnels, ()] if (funnels := _funnels(chains)) else [()]
    for funnels in views:
        z = straightened(funnels, x, 0 * x)[0]
        along = functools.partial(_with_entry_at, density, funnels, z)
        here = along(0, z[:, 0])[0]
        for scale, (_, _, place) in enumerate(_scales(space)):
            for way, side in enumerate(_SIDES):
                end = _end_of_plateau(functools.partial(along, place), x[:, place], here, side)
                ends[:, scale, way] = side * np.fmax(side * end, side * ends[:, scale, way])
    return ends


def _moves_on_the_density(chains: Chains) -> bool:
    """The built-in models' own samplers have other coordinates, and an exact draw needs no probe."""
    sampler, uses = chains.programs.job.kernel.sampler, chains.programs.job.cost.uses
    plain = isinstance(sampler, Tempering) or not isinstance(sampler, Combinator)
    return plain and uses != "nothing" and holds_density(chains.programs.carry.state)


def _with_entry_at(
    density: Density, funnels: tuple[Funnel, ...], z: np.ndarray, place: int, value: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Log densities, and the sum of squares by which the effects miss a standard normal."""
    z = np.where(np.arange(z.shape[1])[:, None] == place, value[:, None], z)
    x, log_jacobian, pulled_back = forward(funnels, z)
    values, gradients = density(x.mT)
    effects = [entry for funnel in funnels for entry in funnel.wiring.effects]
    return values + log_jacobian, ((z + pulled_back(gradients.mT))[:, effects] ** 2).sum(1)


def _end_of_plateau(
    along: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    logs: np.ndarray,
    here: np.ndarray,
    side: int,
) -> np.ndarray:
    """`logs` has the chains' log scales and `here` their log densities, as (row, chain)."""
    # A few chains may be on the plateau already, so distances are from the quartiles.
    low, middle, high = np.quantile(logs, [0.25, 0.5, 0.75], axis=1, keepdims=True)
    edge, sd = low if side < 0 else high, (high - low) / 1.35 + 1e-3
    far = np.fmax(along(edge + side * _FAR)[0], -np.inf)
    # The marginal density there, by Chen's (1994) importance-weighted estimate.
    normal = -(((logs - middle) / sd) ** 2 + np.log(2 * np.pi * sd**2)) / 2
    found = np.exp(far - here + normal).mean(1) * (_FAR - _NEAR) > _MATERIAL
    if found.any():
        found &= np.median(along(edge + side * _NEAR)[0] - far, axis=1) < _LEVEL
    endless = found.copy()
    for depth in _DEPTHS if found.any() else ():
        values, misfit = along(edge + side * depth)
        # Effects that rounding has put off their mean lower the density too, but that is no end.
        endless &= ~(np.median(far - values - 2 * misfit, axis=1) > _FALL)
    return np.where(found, edge[:, 0] + side * np.where(endless, np.inf, _FAR), np.nan)


def missed_plateaus(space: Space, ends: np.ndarray, draws: Draws) -> dict[int, str]:
    """By data set, what to say of one. Under a vague but proper prior the draws may have crossed it."""
    scales, missed = _scales(space), {}
    for dataset, scale, way in np.argwhere(~np.isnan(ends)).tolist():
        (name, entry, _), side = scales[scale], _SIDES[way]
        reached = np.isfinite(end := ends[dataset, scale, way])
        if reached and name in draws.values:
            values = draws.values[name][dataset].reshape(-1, draws.length * draws.chains)[entry]
            reached = (side * np.log(values)).max() >= side * end
        if not reached:
            missed[dataset] = SENTENCES["plateau"].format(names=name, place=("0", "infinity")[way])
    return missed


def _scales(space: Space) -> list[tuple[str, int, int]]:
    """Entries of positive parameters: the name, and the place in it and in the flat vector."""
    places, found = space.slices(), list[tuple[str, int, int]]()
    for name, (low, high) in space.fixed_bounds().items():
        size = space[name].size
        if size == math.prod(space[name].shape) and np.all(low == 0) and np.all(high == np.inf):
            found += [(name, i, places[name].start + i) for i in range(min(size, _MOST_SCALES))]
    return sorted(found, key=lambda scale: space[scale[0]].size)[:_MOST_SCALES]


def _funnels(chains: Chains) -> tuple[Funnel, ...]:
    """The layers by which effects follow their scale. They leave the scale as it is."""
    aid = chains.programs.aid
    if not isinstance(aid, Straightened) or aid.plan.correlated:
        return ()
    return tuple(x for x in cast(chains.tuning.layers, np.float64) if isinstance(x, Funnel))
