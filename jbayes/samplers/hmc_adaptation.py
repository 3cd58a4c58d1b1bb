"""Adapting HMC's trajectory length, and the normal distribution whose dynamics it solves exactly."""

import math
from typing import Any, NamedTuple

import numpy as np

from jbayes.numerics.arrays import namespace
from jbayes.numerics.fisher import leading_directions
from jbayes.numerics.metric import root_mean_square
from jbayes.numerics.records import Array
from jbayes.numerics.shapes import PerDataset, Points
from jbayes.samplers.gradient import Geometry, GeometryAdaptation, WindowPoints
from jbayes.samplers.protocol import Adaptation, Guess, Window

_QUARTER_PERIOD = math.pi / 2
# A trajectory is lengthened while the squared jump grows at least as this power of its length.
_WORTHWHILE_GROWTH = 0.4
# The most by which the length may exceed what `max_steps` steps cover.
_BEYOND_THE_CAP = 1.25


class HMCTuning(NamedTuple):
    geometry: Geometry
    # The normal part of the posterior, which is integrated exactly: its centre and frequency.
    mean: Array
    frequency: Array
    length: Array
    # The length, in quarter periods of the widest direction.
    relative_length: Array


class HMCAdaptation(Adaptation):
    geometry: GeometryAdaptation

    def initial(self, guess: Guess) -> HMCTuning:
        ones, geometry = np.ones(len(guess.mean)), self.geometry.initial(guess)
        geometry = geometry._replace(step_size=np.where(guess.trusted, 1.0, geometry.step_size))
        return HMCTuning(geometry, guess.mean, guess.trusted * ones, _QUARTER_PERIOD * ones, ones)

    def observe(self, state: Any) -> Any:
        return self.geometry.observe(state)

    def update(self, state: Any, tuning: HMCTuning, window: Window) -> tuple[Any, HMCTuning]:
        xp, points = namespace(tuning.length), WindowPoints.of(window)
        state, geometry = self.geometry.update_from(state, tuning.geometry, window, points)
        if points is None:
            return state, tuning._replace(geometry=geometry)
        metric = geometry.metric
        white, slopes = metric.whiten(points.offsets), metric.whiten_gradient(points.gradients)
        frequency = _frequency(white, slopes)
        pull = metric.whiten_gradient(points.mean_gradient[..., None])
        shift = metric.color(pull)[..., 0] * (frequency > 0)[:, None]
        widest = xp.nan_to_num(root_mean_square(white).max(-1), nan=1.0).clip(1, 1e3)
        relative = (tuning.relative_length * _length_change(tuning, points, window)).clip(1e-3, 100)
        length = _QUARTER_PERIOD * widest * relative
        # The next update starts from the length that `max_steps` allows, not the one that was
        # wanted.
        reachable = relative * geometry.step_size * geometry.max_steps / length
        relative = xp.minimum(relative, xp.maximum(1, reachable))
        # If this window proves to be the last, the draws keep near a length that has been tried.
        length = xp.minimum(length, _BEYOND_THE_CAP * geometry.step_size * geometry.max_steps)
        geometry = geometry._replace(step_size=xp.minimum(geometry.step_size, 1.5 * length))
        mean = xp.nan_to_num(points.mean + shift)
        return state, HMCTuning(geometry, mean, frequency, length, relative)

    def scale_step_size(self, tuning: HMCTuning, factor: PerDataset) -> HMCTuning:
        return tuning._replace(geometry=self.geometry.scale_step_size(tuning.geometry, factor))

    def describe(self, tuning: HMCTuning) -> dict[str, Any]:
        return self.geometry.describe(tuning.geometry) | {"trajectory_length": tuning.length}


def _frequency(white: Points, slopes: Points) -> Array:
    """The frequency of the normal distribution that best explains the gradients; 0 if none explains much."""
    xp = namespace(white)
    spread, slope, restoring = (
        xp.einsum("dsn,dsn->d", a, b)
        for a, b in ((white, white), (slopes, slopes), (white, slopes))
    )
    explains = (restoring < 0) & (restoring**2 > 0.5 * spread * slope)
    return xp.where(explains, xp.sqrt(abs(restoring / spread)).clip(0, 1.0), 0.0)


def _length_change(tuning: HMCTuning, points: WindowPoints, window: Window) -> Array:
    """The factor by which to change the trajectory length.

    It aims at zero lag-one autocorrelation in the slowest of the model's coordinates and the widest
    whitened direction. But it lengthens only while their expected squared jump distance still
    grows, much as in SNAPER (Sountsov and Hoffman 2021). The growth that is required is low, since
    a slow hyperparameter's jump distance levels off for a while after its first oscillation.
    """
    xp, metric, path = namespace(points.mean), tuning.geometry.metric, window.observed.trajectory
    frame, white = metric.frame(), xp.nan_to_num(metric.whiten(points.offsets))
    axis = metric.stretch_by(-1, leading_directions(white, 1)).mT

    def projected(framed: Array) -> Array:
        return xp.concatenate([frame.color(framed), axis @ framed], axis=1)

    jump, growth = (projected(window.points(x)[1]) for x in (path.jump, path.growth))
    variance = root_mean_square(projected(frame.whiten(points.offsets))) ** 2
    moved = (path.jump[:, :, 0] != 0).mean((1, 2))[:, None]
    squared = root_mean_square(jump) ** 2
    # 1 − the lag-one autocorrelation, among trajectories that were accepted.
    decorrelation = xp.nan_to_num(squared / (2 * variance * moved), nan=1.0).clip(1e-6, 2)
    weight = (decorrelation.min(-1, keepdims=True) / decorrelation) ** 4
    # Only the three slowest count: thousands of small weights would outweigh one large one.
    weight *= decorrelation <= xp.sort(decorrelation, axis=-1)[:, :3][:, -1:]
    weight /= weight.sum(-1, keepdims=True)
    elasticity = (weight * xp.nan_to_num(2 * (jump * growth).mean(-1) / squared)).sum(-1)
    wanted = _QUARTER_PERIOD / xp.arccos(1 - (weight * decorrelation).sum(-1))
    # A jump distance that has stopped growing shows that the length is enough, not far too long.
    paying = xp.exp(elasticity - _WORTHWHILE_GROWTH).clip(0.8)
    change = xp.minimum(wanted, paying).clip(0.5, 2)
    return xp.where(path.hit_wall.mean((1, 2, 3)) > 0.4, 0.6, change)
