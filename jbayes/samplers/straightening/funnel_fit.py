"""Fitting a `Funnel` to points and their gradients, on the host.

If z is standard normal, its gradient is −z. So the fit minimises Σ log mean (gradient + z)² over
the effects, by Gauss–Newton steps. Normal effects leave no residual wherever the points lie, so a
few chains that have not mixed are enough. Arrays are (data set, effect, point).

Anchors are extra points in the neck and the mouth of the funnel, beyond where chains have been.
"""

from typing import NamedTuple

import jax
import numpy as np

from jbayes.numerics.arrays import where_rows
from jbayes.numerics.threads import in_parallel
from jbayes.samplers.straightening.funnel import Features, Funnel, Law

# A mean squared residual below this is as good as none.
_EXACT = 1e-4
# A step that lowers the loss by less than this is the last.
_PROGRESS = 0.05
_HALVINGS = 4
# The effects whose equations are formed at once, in a core's cache.
_BLOCK = 100
# Points with a larger squared residual than this many medians may not have reached the posterior.
_OUTLYING = 9.0
# The anchors' share of the loss, and a squared residual there that is negligible. Their term is a
# mean of logarithms, so an anchor that cannot be fitted hardly affects the rest.
_ANCHORS_SHARE, _HARMLESS = 0.3, 0.02
# Prior sds of one step: of a log precision, an exponent, and a slope in standardised units.
_PRECISION_STEP, _EXPONENT_STEP, _SLOPE_STEP = 3.0, 1.0, 10.0


class _Points(NamedTuple):
    features: Features
    effects: np.ndarray
    gradient: np.ndarray
    # How many of the points come from chains. The rest are anchors.
    drawn: int

    def of(self, effects: slice) -> "_Points":
        local = [own[:, effects] for own in self.features.local]
        own = self.effects[:, effects], self.gradient[:, effects]
        return _Points(self.features._replace(local=local), *own, self.drawn)


class _Trial(NamedTuple):
    funnel: Funnel
    law: Law
    residual: np.ndarray

    @staticmethod
    def of(funnel: Funnel, points: _Points) -> "_Trial":
        law = funnel.law(points.features)
        return _Trial(funnel, law, points.gradient * law.sd + (points.effects - law.mean) / law.sd)

    def noise(self, weights: np.ndarray, drawn: int) -> np.ndarray:
        return (weights * self.residual**2)[..., :drawn].mean(-1) + _EXACT

    def loss(self, weights: np.ndarray, drawn: int) -> np.ndarray:
        """The anchors' own weights play no part."""
        loss = np.log(self.noise(weights, drawn) / _EXACT).mean(-1)
        if (anchors := self.residual[..., drawn:]).size:
            squares = np.nan_to_num((anchors**2).mean(-2), nan=1e100, posinf=1e100)
            loss += _ANCHORS_SHARE * np.log1p(squares / _HARMLESS).mean(-1)
        return np.nan_to_num(loss, nan=np.inf)

    def weights(self, drawn: int) -> np.ndarray:
        own, anchors = np.split((self.residual**2).mean(-2, keepdims=True), [drawn], axis=-1)
        usual = np.median(own, -1, keepdims=True)
        share = _ANCHORS_SHARE * drawn / max(anchors.shape[-1], 1) * (usual + _EXACT)
        both = np.minimum(_OUTLYING * (usual + 0.1) / own, 1), share / (anchors + _HARMLESS)
        return np.nan_to_num(np.concatenate(both, axis=-1), nan=0)


def first_fit(candidates: list[Funnel], x: np.ndarray, gradient: np.ndarray) -> Funnel:
    """For one data set, from the best of some funnels of which only the exponents are set."""
    points = _points(candidates[0], x, gradient)
    # A hundred effects settle the exponents as well as thousands.
    some = slice(None, None, -(-points.effects.shape[1] // _BLOCK))
    few = points.of(some)
    trials = [_descend(_started(_of_effects(funnel, some), few), few, 2) for funnel in candidates]
    losses = [trial.loss(trial.weights(few.drawn), few.drawn)[0] for trial in trials]
    best = _descend(trials[choice := int(np.argmin(losses))], few, 12).funnel
    if some.step == 1:
        return best
    return _descend(
        _started(candidates[choice].replace(exponents=best.exponents), points), points, 4
    ).funnel


def _started(funnel: Funnel, points: _Points) -> _Trial:
    law = funnel.law(points.features)
    # The squared gradient estimates the precision, of which each source gets half.
    precisions = [np.median(points.gradient**2 * law.sd**2 / s, -1) for s in law.shares]
    slopes = np.zeros_like(funnel.slopes)
    slopes[..., 0] = np.median(points.effects / law.stretch, -1)[:, None]
    funnel = funnel.replace(precisions=np.stack(precisions, 1) + 1e-200, slopes=slopes)
    trial = _Trial.of(funnel, points)
    step = _newton_step(trial, points, trial.weights(points.drawn), locations_only=True)
    return _Trial.of(_moved(funnel, step, 1), points)


def _of_effects(funnel: Funnel, chosen: slice) -> Funnel:
    """Only for a fit, which does not read the wiring's entries."""
    return funnel.replace(
        precisions=funnel.precisions[..., chosen], slopes=funnel.slopes[:, :, chosen]
    )


def refit(funnel: Funnel, x: np.ndarray, gradient: np.ndarray, anchors: int) -> Funnel:
    """The last `anchors` points lie beyond the posterior. It is `funnel` itself if none is better."""
    points = _points(funnel, x, gradient, anchors)
    # The old coefficients are judged out of sample and the new ones in sample, so a gain must
    # exceed that optimism.
    by_chance = 2 * (2 + funnel.free[0, 3:].sum()) / points.drawn
    return _descend(_Trial.of(funnel, points), points, 8, by_chance).funnel


def _points(funnel: Funnel, x: np.ndarray, gradient: np.ndarray, anchors: int = 0) -> _Points:
    own = funnel.effects(x), funnel.effect_gradient(gradient)
    return _Points(funnel.features(x), *own, x.shape[-1] - anchors)


def _descend(trial: _Trial, points: _Points, steps: int, least_gain: float = 0.0) -> _Trial:
    """The first step is taken only if it lowers the loss by `least_gain`."""
    going = np.ones(len(points.effects), bool)
    for _ in range(steps):
        weights = trial.weights(points.drawn)
        before = trial.loss(weights, points.drawn)
        going &= np.isfinite(before) & (before > 0.3)
        if not going.any():
            break
        step, waiting, start = _newton_step(trial, points, weights), going.copy(), trial.funnel
        for halving in range(_HALVINGS):
            new = _Trial.of(_moved(start, step, 0.5**halving), points)
            gain = before - new.loss(weights, points.drawn)
            better = waiting & (gain > 0)
            trial, waiting = where_rows(better & (gain > least_gain), new, trial), waiting & ~better
            going &= ~better | (gain > max(_PROGRESS, least_gain))
            if not waiting.any():
                break
        going, least_gain = going & ~waiting, 0.0
    return trial


class _Step(NamedTuple):
    """Changes to a funnel's coefficients, for features less `centres`."""

    precisions: np.ndarray
    slopes: np.ndarray
    exponents: np.ndarray
    # (data set, effect, feature), with 0 for the constant.
    centres: np.ndarray


def _newton_step(
    trial: _Trial, points: _Points, weights: np.ndarray, locations_only: bool = False
) -> _Step:
    """Each effect's own coefficients are eliminated, which leaves a small system in the exponents."""
    funnel, free = trial.funnel, trial.funnel.free[0] > 0
    slopes, exponents = np.argwhere(free[3:]), np.argwhere(free[:3] & (not locations_only))

    def eliminated(first: int) -> tuple[np.ndarray, ...]:
        block = slice(first, first + _BLOCK)
        law, residual = jax.tree.map(lambda x: x if x.shape[1] == 1 else x[:, block], trial[1:])
        with np.errstate(all="ignore"):
            return _eliminated(
                _Trial(funnel, law, residual),
                points.of(block),
                weights,
                slopes,
                exponents,
                locations_only,
            )

    blocks = in_parallel(eliminated, range(0, points.effects.shape[1], _BLOCK))
    solved, reduced, centres = (np.concatenate(x, axis=1) for x in zip(*blocks, strict=True))
    reduced = reduced.sum(1)
    shared = _solve(reduced[..., :-1], _EXPONENT_STEP**-2, reduced[..., -1:])
    shared /= np.maximum(abs(shared).max(1, keepdims=True, initial=0), 1)
    change = (solved[..., -1:] - solved[..., :-1] @ shared[:, None])[..., 0]
    step = _Step(change[..., :2].mT, 0 * funnel.slopes, 0 * funnel.exponents, centres)
    step.slopes[:, slopes[:, 0], :, slopes[:, 1]] = np.moveaxis(change[..., 2:], -1, 0)
    step.exponents[:, exponents[:, 0], exponents[:, 1]] = shared[..., 0]
    return step


def _eliminated(
    trial: _Trial,
    points: _Points,
    weights: np.ndarray,
    slopes: np.ndarray,
    exponents: np.ndarray,
    locations_only: bool,
) -> tuple[np.ndarray, ...]:
    """By effect: its own step given the exponents', what is left of their equations, and the
    features' centres. `slopes` and `exponents` list the free ones as (source, feature).
    """
    law, shape, drawn, root = trial.law, points.effects.shape, slice(points.drawn), np.sqrt(weights)
    features = [*np.moveaxis(points.features.shared[:, None], 2, 0), *points.features.local]
    centres = [
        np.zeros((*shape[:2], 1)),
        *(f[..., drawn].mean(-1, keepdims=True) for f in features[1:]),
    ]
    features[1:] = [f - centre for f, centre in zip(features[1:], centres[1:], strict=True)]

    # The residual's derivatives by each source's log precision and location, and by log stretch.
    widening = ((points.effects - law.mean) / law.sd - trial.residual / 2) * root
    pull = -root / law.sd
    by_log = [
        share * (widening + pull * (law.stretch * location - law.mean))
        for share, location in zip(law.shares, law.locations, strict=True)
    ] + [pull * law.mean]
    by_location = [pull * law.stretch * share for share in law.shares]

    own = 2 + len(slopes)
    columns = np.empty((*shape[:2], own + len(exponents) + 1, shape[2]))
    columns[:, :, 0], columns[:, :, 1] = (0, 0) if locations_only else by_log[:2]
    factors = [(by_location[k], f) for k, f in slopes] + [(by_log[k], f) for k, f in exponents]
    for column, (derivative, feature) in enumerate(factors, 2):
        np.multiply(derivative, features[feature], out=columns[:, :, column])
    columns[:, :, -1] = -trial.residual * root
    # Each effect is weighted by the inverse of its residual variance.
    products = columns @ columns.mT / trial.noise(weights, points.drawn)[..., None, None]
    products[~np.isfinite(products)] = 0

    spread = (points.effects / law.stretch)[..., drawn].var(-1)
    prior = [np.full(shape[:2], _PRECISION_STEP**-2)] * 2
    prior += [(features[f][..., drawn] ** 2).mean(-1) / spread / _SLOPE_STEP**2 for _, f in slopes]
    ridge = np.nan_to_num(np.stack(prior, -1), posinf=0)
    solved = _solve(products[..., :own, :own], ridge, products[..., :own, own:])
    reduced = products[..., own:-1, own:] - products[..., own:-1, :own] @ solved
    return solved, reduced, np.concatenate(np.broadcast_arrays(*centres), -1)


def _solve(matrix: np.ndarray, ridge: np.ndarray | float, right: np.ndarray) -> np.ndarray:
    diagonal = np.maximum(matrix.diagonal(axis1=-2, axis2=-1), 0) + ridge + 1e-300
    scale = diagonal[..., None] ** -0.5
    balanced, index = matrix * scale * scale.mT, np.arange(matrix.shape[-1])
    balanced[..., index, index] = 1 + 1e-12
    return scale * np.linalg.solve(balanced, scale * right)


def _moved(funnel: Funnel, step: _Step, size: float) -> Funnel:
    """The step is taken in precisions and their products with locations, which enter linearly."""
    ratio = (1 + size * step.precisions).clip(0.05, 20)
    slopes, exponents = size * step.slopes / ratio[..., None], size * step.exponents
    slopes[..., 0] -= (slopes * step.centres[:, None]).sum(-1)
    undone = np.exp(-exponents @ step.centres.mT)
    return funnel.replace(
        precisions=funnel.precisions * ratio * undone[:, :2],
        slopes=(funnel.slopes + slopes) * undone[:, 2:, :, None],
        exponents=funnel.exponents + exponents,
    )
