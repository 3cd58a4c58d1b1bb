"""Fitting a `Funnel` in its neck, where no chain has been, by evaluating the density there.

A small error in the effects' conditional mean shows only where their sd is smaller than the error,
and no chain can get there until it is corrected. But deep in the neck one of the two normal factors
(sources) dominates, so two gradients give its precision and location outright. Such points are kept
as anchors for later fits. Points are (data set, size, point).
"""

from collections.abc import Callable

import numpy as np

from jbayes.numerics.arrays import where_rows
from jbayes.numerics.entries import entries_of, with_entries
from jbayes.samplers.straightening.funnel import Funnel
from jbayes.samplers.straightening.sampler import ANCHORS, Layers, forward, refitted, straightened

Gradient = Callable[[np.ndarray], np.ndarray]

# A source's log precision is raised this far above the effects' usual one, in turn. Heavy-tailed
# effects show their location only from close by, so the neck is entered in steps.
_DEPTHS = 0.5, 1.5, 3.0, 5.0, 7.5, 10.0, 13.0
_POINTS = 32
# A source is exact if its location is within this many sds, and its log precision within this much.
_EXACT = 0.2
# A source with this share of the precision may be the only one. It is, if the mean squared residual
# without the other is below the second number. The other's precision then shrinks by the third.
_DOMINANT, _EXACT_ALONE, _ABSENT = 0.9, 1e-6, 1e-20
# Anchors run from a log precision this much lower than the chains' to one this much higher.
_WIDEST, _NARROWEST = -8.0, 10.0


def fitted_in_necks(
    layers: Layers, x: np.ndarray, gradient: np.ndarray, gradient_at: Gradient, rounding: float
) -> tuple[Layers, np.ndarray]:
    """The layers, fitted again around `x`, and their anchors as (data set, 2, size, point)."""
    funnels = [layer for layer in layers if isinstance(layer, Funnel)]
    z, _, slope = straightened(funnels, x, gradient)
    effects = tuple(entry for funnel in funnels for entry in funnel.wiring.effects)
    # Points where the fit is better are likelier to be in the typical set.
    ranked = np.argsort((entries_of(z + slope, effects) ** 2).sum(1))
    better = np.resize(np.random.default_rng(0).permutation(ranked.shape[1] // 2), _POINTS)
    z = np.take_along_axis(z, ranked[:, None, better], axis=-1)
    for index in reversed(range(len(funnels))):

        def pulled_back(
            points: np.ndarray, later: Layers = tuple(funnels[index + 1 :])
        ) -> np.ndarray:
            theta, _, pull_back = forward(later, points)
            return pull_back(gradient_at(theta))

        points = forward(tuple(funnels[:index]), z)[0]
        for source, entry in _scales(funnels[index]).items():
            funnels[index] = _fixed_if_exact(
                funnels[index], source, entry, points, pulled_back, rounding
            )

    moved = z[..., :ANCHORS].copy()
    ways = {
        e: f.exponents[0, s, 1 + f.wiring.shared.index(e)]
        for f in funnels
        for s, e in _scales(f).items()
    }
    for turn, (entry, exponent) in enumerate(ways.items()):
        own = moved[:, entry, turn :: len(ways)]
        own += np.linspace(_WIDEST, _NARROWEST, own.shape[-1]) / exponent
    points = forward(tuple(funnels), moved)[0]
    anchors = np.stack([points, gradient_at(points)], axis=1)
    sound = np.isfinite(anchors).all((1, 2), keepdims=True)
    anchors = np.where(sound, anchors, np.stack([x, gradient], axis=1)[..., :ANCHORS])
    return refitted(
        (*layers[: len(layers) - len(funnels)], *funnels), x, gradient, anchors
    ), anchors


def _scales(funnel: Funnel) -> dict[int, int]:
    """For each source of a centred funnel that has a shared scale, the entry of its strongest."""
    shared = funnel.wiring.shared
    powers = abs(funnel.exponents[0, :2, 1 : 1 + len(shared)])
    strong = np.flatnonzero((powers.max(1, initial=0) > 0.5) & ~funnel.exponents[0, 2].any())
    return {int(source): shared[powers[source].argmax()] for source in strong}


def _fixed_if_exact(
    funnel: Funnel, source: int, entry: int, z: np.ndarray, gradient_at: Gradient, rounding: float
) -> Funnel:
    """With a source's exponents and slopes fixed for good, if they prove to be exact."""
    usual, new = funnel.law(funnel.features(z)).sd, funnel
    feature = 1 + funnel.wiring.shared.index(entry)
    # An sd must stay well above the rounding of the effects themselves.
    size = np.nanmedian(abs(funnel.effects(funnel.forward(z)[0])) / usual)
    depths = np.minimum(_DEPTHS, max(-2 * np.log(1e3 * rounding * size), 1)).tolist()
    again = False
    while True:
        law, deep = new.law(new.features(z)), z.copy()
        present = np.median(np.log(law.shares[source] * (usual / law.sd) ** 2), axis=1)
        rise = depths[0] * np.linspace(0.8, 1.2, _POINTS) - present
        deep[:, entry] += rise / new.exponents[:, source, feature, None]
        new, error = _measured(new, source, deep, gradient_at)
        # An inexact fit is repeated once at this depth, since the next would magnify its error.
        usual_error = np.median(error)
        if not (again := not again and usual_error > _EXACT / 2):
            depths = depths[1:][-1 if usual_error < 1e-3 else 0 :]
        if not depths or usual_error == np.inf:
            break
    if not np.median(exact := (error < _EXACT) & (len(depths) <= 1)):
        return funnel
    new = _alone_if_exact(where_rows(exact, new, funnel), source, entry, z, gradient_at)
    return new.replace(free=new.free * ~np.isin(np.arange(5), [source, 3 + source])[:, None])


def _alone_if_exact(
    funnel: Funnel, source: int, entry: int, z: np.ndarray, gradient_at: Gradient
) -> Funnel:
    """Without the other source, if this one alone is exact far out in the mouth.

    A fit leaves a trace of a source that is not there. Over many effects, that walls off the mouth.
    """
    if np.median(funnel.law(funnel.features(z)).shares[source]) < _DOMINANT:
        return funnel
    factors = np.where(np.arange(2) == source, 1, _ABSENT)[:, None]
    alone, wide = funnel.replace(precisions=funnel.precisions * factors), z.copy()
    feature = 1 + funnel.wiring.shared.index(entry)
    wide[:, entry] += _WIDEST / funnel.exponents[:, source, feature, None]
    x, _, pulled_back = alone.forward(wide)
    residual = entries_of(wide + pulled_back(gradient_at(x)), funnel.wiring.effects)
    return where_rows((residual**2).mean((1, 2)) < _EXACT_ALONE, alone, funnel)


def _measured(
    funnel: Funnel, source: int, z: np.ndarray, gradient_at: Gradient
) -> tuple[Funnel, np.ndarray]:
    """A source refitted to finite differences about the effects' mean, and its error by data set."""
    entries, features = funnel.wiring.effects, funnel.features(z)
    law, step = funnel.law(features), np.sign(entries_of(z, entries)) / 4
    both = np.concatenate([with_entries(z, entries, side * step) for side in (1, -1)], axis=-1)
    above, below = np.split(funnel.effect_gradient(gradient_at(funnel.forward(both)[0])), 2, -1)
    expected, other = (law.shares[k] / law.sd**2 for k in (source, 1 - source))
    seen = (below - above) / (2 * step * law.sd) - other
    # An effect may not depend on the source, like a random walk's level, or the source's precision
    # may level off.
    depends = np.median(seen / expected, axis=-1, keepdims=True) > 0.1
    # A point out in a heavy tail has a low curvature, and says little.
    informative = seen / expected > 0.6 * np.quantile(seen / expected, 0.75, axis=-1, keepdims=True)
    informative &= depends
    precision = np.where(informative, seen, expected)
    pull = (above + below) / 2 + other * (law.mean - law.locations[1 - source])
    missed = informative * (law.mean + pull / precision - law.locations[source])
    shared = np.moveaxis(features.shared[:, None], 2, 0)
    columns = np.stack(np.broadcast_arrays(*shared, *features.local, missed)[:-1], axis=-1)
    slopes, exponents = funnel.slopes.copy(), funnel.exponents.copy()

    free = funnel.free[0, 3 + source] > 0
    change, missed = _least_squares(
        columns[..., free], missed, np.where(informative, law.sd, np.inf)
    )
    slopes[:, source][..., free] += change

    free = funnel.free[0, source] > 0
    logs, own = np.log(precision / expected), columns[..., free]
    weights = informative / np.maximum(informative.sum(-1, keepdims=True), 1)
    middle, level = weights[:, :, None] @ own, (weights * logs).sum(-1, keepdims=True)
    centred = informative[..., None] * (own - middle), informative * (logs - level)
    pooled = [x.reshape(len(x), -1, *x.shape[3:]) for x in centred]
    change, missed_log = _least_squares(pooled[0], pooled[1], np.ones_like(pooled[1]))
    exponents[:, source, free] += change
    factor = np.exp(level[..., 0] - (middle @ change[:, None, :, None])[..., 0, 0])
    precisions = funnel.precisions.copy()
    precisions[:, source] *= np.where(depends[..., 0], factor, 0.01)

    error = np.sqrt(np.maximum((missed**2).mean((1, 2)), (missed_log**2).mean(1)))
    error = np.maximum(error, 1 - informative.mean((1, 2)) / depends.mean((1, 2)))
    error = np.where(depends.mean((1, 2)) > 0.5, error, np.inf)
    new = funnel.replace(slopes=slopes, exponents=exponents, precisions=precisions)
    sound = np.isfinite(error + precisions.sum((1, 2)))
    return where_rows(sound, new, funnel), np.where(sound, error, np.inf)


def _least_squares(
    columns: np.ndarray, values: np.ndarray, sd: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Coefficients and standardised residuals, for stacks (..., point, column) and (..., point)."""
    design, wanted = (
        np.nan_to_num(columns / sd[..., None], posinf=0, neginf=0),
        (values / sd)[..., None],
    )
    norms = np.linalg.norm(design, axis=-2, keepdims=True) + 1e-300
    unit = design / norms
    normal = unit.mT @ unit + 1e-13 * np.eye(unit.shape[-1])
    solved = np.linalg.solve(normal, unit.mT @ wanted) / norms.mT
    return solved[..., 0], (wanted - design @ solved)[..., 0]
