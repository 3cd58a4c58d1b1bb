"""What HMC and NUTS share: the adaptation of the step size and the metric (inverse mass matrix)."""

from typing import Any, NamedTuple

import numpy as np

from jbayes.errors import InputError, number_between
from jbayes.numerics import fisher
from jbayes.numerics.arrays import namespace
from jbayes.numerics.metric import LowRank, Metric, root_mean_square
from jbayes.numerics.records import Array, static
from jbayes.numerics.shapes import PerDataset, Points
from jbayes.samplers import step_size
from jbayes.samplers.protocol import Adaptation, Guess, Window

DENSE_UP_TO = 128
RANK = 16
FIRST_WINDOW = 7
# An energy error above this is a divergence, as in Stan and NumPyro.
DIVERGENCE = 1000.0


class Geometry(NamedTuple):
    metric: Metric
    step_size: Array
    # A cap that grows with each window, since long trajectories under a poor mass matrix are
    # wasted.
    max_steps: Array


class WindowPoints(NamedTuple):
    """A window's centred positions and gradients, (data set, size, point), and their means."""

    mean: Array
    offsets: Array
    mean_gradient: Array
    gradients: Array

    @staticmethod
    def of(window: Window) -> "WindowPoints | None":
        """None in a window that tunes the step size alone."""
        if window.stage == "settle":
            return None
        seen = window.observed
        return WindowPoints(*window.points(seen.position), *window.points(seen.gradient))


class GeometryAdaptation(Adaptation):
    """For a state with `position`, `log_density`, `gradient` and `own_step`."""

    dense: bool | None = static()
    max_steps: int = static()

    def initial(self, guess: Guess) -> Geometry:
        datasets, size = guess.mean.shape
        metric: Metric = LowRank.diagonal(guess.scale, RANK if self.dense is None else 0)
        if self.dense or (self.dense is None and size <= DENSE_UP_TO):
            metric = guess.dense()
        step = np.where(guess.trusted, 1.0, 0.25) / size**0.25
        return Geometry(metric, step, np.full(datasets, 4.0))

    def observe(self, state: Any) -> Any:
        return state._replace(log_density=None, own_step=None)

    def update(self, state: Any, tuning: Geometry, window: Window) -> tuple[Any, Geometry]:
        return self.update_from(state, tuning, window, WindowPoints.of(window))

    def update_from(
        self, state: Any, old: Geometry, window: Window, points: WindowPoints | None
    ) -> tuple[Any, Geometry]:
        xp, learning = namespace(old.step_size), window.stage == "learn"
        own_step, factor = step_size.pool(state.own_step, window)
        allowed = xp.round(4 * 1.6 ** (window.index + 1.0)) if learning else self.max_steps
        most = xp.full_like(old.max_steps, xp.minimum(allowed, self.max_steps))
        new = Geometry(old.metric, old.step_size * factor, most)
        if points is not None:
            # At first the chains have not spread out, so the sds that their gradients imply may far
            # exceed their own spread.
            reach = xp.where(learning & (window.index < 6), 100.0, 1.5)
            metric = fisher.refit(old.metric, points.offsets, points.gradients, reach)
            before, after = (_stiffness(m, points.gradients) for m in (old.metric, metric))
            step = new.step_size * xp.nan_to_num(before / after, nan=1.0, posinf=1.0).clip(1e-12)
            new = Geometry(metric, xp.minimum(step, 3.0), most)
        return state._replace(own_step=own_step), new

    def scale_step_size(self, tuning: Geometry, factor: PerDataset) -> Geometry:
        return tuning._replace(step_size=factor * tuning.step_size)

    def describe(self, tuning: Geometry) -> dict[str, Any]:
        return {**tuning.metric.describe(), "step_size": tuning.step_size}


def check_settings(target_accept: Any, dense: Any) -> None:
    number_between("target_accept", target_accept, 0, 1)
    if dense not in (None, True, False):
        raise InputError(f"dense must be True, False or None (choose by size), not {dense!r}.")


def _stiffness(metric: Metric, gradients: Points) -> Array:
    """The largest stable step size is inversely proportional to this."""
    return (root_mean_square(metric.whiten_gradient(gradients)) ** 4).mean(-1) ** 0.25
