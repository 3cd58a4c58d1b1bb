"""What HMC and NUTS share: a state with gradients, and the tuning of metric and step size."""

from typing import Any, ClassVar, NamedTuple

import numpy as np

from jbayes.errors import InputError, number_between
from jbayes.numerics import fisher
from jbayes.numerics.metric import LowRank, Metric, root_mean_square
from jbayes.numerics.records import Array
from jbayes.samplers import pace
from jbayes.samplers.protocol import Guess, Sampler, Window

DENSE_UP_TO = 128
RANK = 16
# An energy error above this is a divergence, as in Stan and NumPyro.
DIVERGENCE = 1000.0


class Geometry(NamedTuple):
    metric: Metric
    step: Array
    # Early windows are kept cheap: long trajectories under a poor metric teach little.
    max_steps: Array

    def calmed(self, troubled: np.ndarray) -> "Geometry":
        return self._replace(step=np.where(troubled, 0.75, 1.0) * self.step)


class Evidence(NamedTuple):
    """A window's centred positions and gradients, (data set, size, point), and their means."""

    mean: np.ndarray
    offsets: np.ndarray
    mean_gradient: np.ndarray
    gradients: np.ndarray


class GradientSampler(Sampler):
    needs_gradient: ClassVar[bool] = True

    def first_window(self, size: int) -> int:
        return 7

    def _geometry(self, guess: Guess, dense: bool | None) -> Geometry:
        datasets, size = guess.mean.shape
        metric: Metric = LowRank.diagonal(guess.scale, RANK if dense is None else 0)
        if dense or (dense is None and size <= DENSE_UP_TO):
            metric = guess.dense()
        step = np.where(guess.trusted, 1.0, 0.25) / size**0.25
        return Geometry(metric, step, np.full(datasets, 4.0))

    def _adapt_geometry(
        self, state: Any, old: Geometry, window: Window, max_steps: int
    ) -> tuple[Any, Geometry, Evidence | None]:
        paces, factor = pace.pool(state.pace, window)
        allowed = 4 * 1.6 ** (window.index + 1) if window.stage == "learn" else max_steps
        new = Geometry(
            old.metric,
            old.step * factor,
            np.full_like(old.max_steps, min(round(allowed), max_steps)),
        )
        evidence = None
        if window.stage != "settle":
            seen = window.observed
            evidence = Evidence(*window.points(seen.position), *window.points(seen.gradient))
            # At first the chains have not spread out, and the gradients know better than they do.
            reach = 100.0 if window.index < 6 and window.stage == "learn" else 1.5
            metric = fisher.refit(old.metric, evidence.offsets, evidence.gradients, reach)
            before, after = (_stiffness(m, evidence.gradients) for m in (old.metric, metric))
            step = new.step * np.nan_to_num(before / after, nan=1.0, posinf=1.0).clip(1e-12)
            new = new._replace(metric=metric, step=np.minimum(step, 3.0))
        return state._replace(pace=paces), new, evidence


def check_settings(target_accept: Any, dense: Any) -> None:
    number_between("target_accept", target_accept, 0, 1)
    if dense not in (None, True, False):
        raise InputError(f"dense must be True, False or None (choose by size), not {dense!r}.")


def _stiffness(metric: Metric, gradients: np.ndarray) -> np.ndarray:
    """The largest stable step is inversely proportional to this."""
    return (root_mean_square(metric.whiten_gradient(gradients)) ** 4).mean(-1) ** 0.25
