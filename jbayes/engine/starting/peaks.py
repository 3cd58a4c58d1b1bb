"""The local modes (peaks) that searches have found, each with its normal approximation.

Arrays are (data set, peak, ...) or (data set, search, ...), in NumPy.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from jbayes.engine.starting.density import Density
from jbayes.numerics.ascent import Climb, curvature_at
from jbayes.numerics.metric import Dense
from jbayes.numerics.records import Tree

# A mode is dropped if its normal approximation has less than e^-20 of the best one's mass.
NEGLIGIBLE_LOG_MASS = 20.0
MOST_PEAKS = 32
# A wide component under a mode counts if its sd is this many times the mode's, and the log of its
# mass relative to the best mode's is above this.
_WIDE_SD_RATIO, _WIDE_LOG_MASS = 6.0, -9.0


def negligible_gap(size: float) -> float:
    """A region this far below the best log density has no mass, even at 10⁶ times each sd."""
    return 30 + size * math.log(1e6)


class Peaks(NamedTuple):
    """In order of mass. A data set with fewer modes than another is padded with log density −∞."""

    centre: np.ndarray
    log_density: np.ndarray
    metric: Dense
    log_volume: np.ndarray
    # How many searches ended there; 0 for a wide component.
    found: np.ndarray

    @staticmethod
    def at(ends: Climb, metric: Dense, log_volume: np.ndarray, peaked: np.ndarray) -> "Peaks":
        # BFGS stops too early if its inverse Hessian is too small, so the gradient is checked.
        level = (metric.whiten_gradient(ends.gradient[..., None]) ** 2).sum((2, 3)) < 0.1
        log_density = np.where(peaked & level & ends.arrived, ends.value, -np.inf)
        return Peaks(ends.point, log_density, metric, log_volume, np.zeros(log_density.shape, int))

    @property
    def log_mass(self) -> np.ndarray:
        return np.fmax(self.log_density + self.log_volume, -np.inf)

    @property
    def has_mass(self) -> np.ndarray:
        return self.log_mass > self.log_mass[:, :1] - NEGLIGIBLE_LOG_MASS

    def next_besides(self, log_masses: np.ndarray) -> tuple["Peaks", np.ndarray]:
        """The heaviest mode with mass that is not among those given, and which data sets have one."""
        waiting = self.has_mass & ~(self.log_mass[..., None] == log_masses[:, None]).any(2)
        return take(self, waiting.argmax(1)[:, None]), waiting.any(1)

    def axes(self) -> np.ndarray:
        """(data set, axis, size): one sd of the first mode in each coordinate, as the others follow."""
        covariance = self.metric.describe()["covariance"][:, 0]
        return covariance / np.sqrt(self.metric.variances()[:, 0, :, None])

    def joined(self, other: "Peaks") -> "Peaks":
        both = jax.tree.map(lambda *x: np.concatenate(x, axis=1), self, other)
        count = np.clip(np.isfinite(both.log_density).sum(1).max(), 1, MOST_PEAKS)
        return take(both, np.argsort(-both.log_mass, axis=1, kind="stable")[:, :count])

    def nearest(self, ends: Climb) -> np.ndarray:
        """The peak that each search has reached, or −1."""
        offsets = ends.point.mT[:, None] - self.centre[..., None]
        distance = np.linalg.norm(self.metric.whiten(offsets), axis=2)
        at_top = (distance < 1) & (abs(ends.value[:, None] - self.log_density[..., None]) < 1)
        return np.where(at_top.any(1), at_top.argmax(1), -1)

    def with_searches(self, density: Density, ends: Climb, delta: float) -> "Peaks":
        """With the new peaks that some searches have reached, and all their ends counted."""
        peaks, tried = self, ~ends.arrived | ~np.isfinite(self.log_density[:, :1])
        while True:
            floor = peaks.log_density.max(1, keepdims=True) - negligible_gap(ends.point.shape[2])
            if peaks.log_density.shape[1] == MOST_PEAKS:
                # The list is full, so a mode below all of those in it is not added.
                floor = np.maximum(floor, peaks.log_density.min(1, keepdims=True) + 0.02)
            new = ~tried & (peaks.nearest(ends) < 0) & (ends.value > floor)
            if not new.any():
                break
            chosen = np.where(new, ends.value, -np.inf).argmax(1)[:, None]
            end = take(ends._replace(arrived=new), chosen)
            peaks = peaks.joined(Peaks.at(end, *curvature_at(density, end, delta)))
            tried = tried | (np.arange(new.shape[1]) == chosen)
        counts = (peaks.nearest(ends)[:, None] == np.arange(peaks.found.shape[1])[:, None]).sum(2)
        return peaks._replace(found=peaks.found + counts)

    def with_wide_components(self, density: Density, delta: float) -> "Peaks":
        """With the wide normal components that lie under the modes, as a slab lies under a spike.

        No optimiser ends at one. It shows far out along an axis, where the gradient is much smaller
        than the mode's normal approximation implies.
        """
        peaks, size = self, self.centre.shape[2]
        radius, looked = 12 + math.sqrt(14 * size), np.full_like(self.log_density[:, :0], np.nan)
        while looked.shape[1] < MOST_PEAKS:
            own, waiting = peaks.next_besides(looked)
            if not waiting.any():
                break
            looked = np.hstack([looked, own.log_mass])
            covariance, offsets = own.metric.describe()["covariance"], radius * own.axes()
            values, gradients = density(own.centre + offsets)
            flat = abs(np.vecdot(gradients, offsets)) < (radius / _WIDE_SD_RATIO) ** 2
            flat &= np.isfinite(values) & waiting[:, None]
            probes = Climb(own.centre + offsets, values, gradients, covariance[:, [0] * size], flat)
            for axis in np.flatnonzero(flat.any(0)):
                probe = take(probes, np.full((len(flat), 1), axis))
                peaks = peaks._with_wide_component(density, probe, delta)
        return peaks

    def differ_by_labels(self) -> np.ndarray:
        """By data set: whether another mode is the first with some coordinates swapped."""
        sd = np.sqrt(self.metric.variances()[:, :1])
        first, level = self.centre[:, :1], abs(self.log_density - self.log_density[:, :1]) < 0.01
        moved = abs(self.centre - first) > sd
        matches = abs(self.centre[..., None] - first[:, :, None]) < 0.1 * sd[:, :, None]
        exchanged = (matches & moved[:, :, None]).any(-1) & moved
        return (level & (exchanged.sum(-1) >= 2)).any(1)

    def _with_wide_component(self, density: Density, probe: Climb, delta: float) -> "Peaks":
        spread = np.linalg.norm(
            self.metric.whiten(probe.point.mT[:, None] - self.centre[..., None]), axis=(2, 3)
        )
        known = (
            np.fmax(self.log_density - spread**2 / 2, -np.inf).max(1, keepdims=True)
            > probe.value - 1
        )
        if not (wanted := probe.arrived & ~known).any():
            return self
        metric, log_volume, peaked = curvature_at(density, probe, delta)
        slope = metric.whiten_gradient(probe.gradient[..., None])
        centre = probe.point + metric.color(slope)[..., 0]
        log_density = probe.value + (slope**2).sum((2, 3)) / 2
        peaked &= density(np.nan_to_num(centre))[0] > log_density - 1
        peaked &= log_density + log_volume > self.log_mass[:, :1] + _WIDE_LOG_MASS
        top = probe._replace(point=centre, value=log_density, gradient=0 * centre, arrived=wanted)
        return self.joined(Peaks.at(top, metric, log_volume, peaked))


def take(tree: Tree, index: np.ndarray) -> Tree:
    """For each data set, its entries at `index`, (data set, count)."""
    return jax.tree.map(lambda x: x[np.arange(len(index))[:, None], index], tree)
