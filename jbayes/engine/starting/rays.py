"""Modes beyond the reach of the first starts, sought along rays from those that are known.

Distances are in the known mode's sds, so neither the origin nor the units matter. Points are NumPy
arrays (data set, point, size).
"""

import numpy as np

from jbayes.engine.starting.density import SEARCHES, Density
from jbayes.engine.starting.peaks import MOST_PEAKS, Peaks, take

# A ray's points are evenly spaced in log distance. With this few, each is twice as far as the last,
# so one falls between a mode of the same width and the valley before it.
_NEAREST, _FURTHEST, _FEWEST_DISTANCES = 3.0, 1e5, 16
# If there are too many axes, those along which the density is highest at this distance are taken.
_TRIAL_DISTANCE = 30.0
# A smaller rise in log density may be rounding, on a plateau.
_RISE = 0.1


def with_distant_modes(
    density: Density, peaks: Peaks, points: int, iterations: np.ndarray, delta: float
) -> Peaks:
    """Scans `points` points around each mode with mass, and climbs wherever the density rises again."""
    scanned = peaks.log_mass[:, :0]
    while scanned.shape[1] < MOST_PEAKS:
        own, waiting = peaks.next_besides(scanned)
        waiting &= peaks.has_mass.sum(1) < MOST_PEAKS
        if not waiting.any():
            break
        scanned = np.hstack([scanned, own.log_mass])
        starts, spacing, rising = _rises(density, own, points)
        if not (rising := rising & waiting[:, None]).any():
            continue
        # The first step is short, or it might cross the new mode's basin.
        slope = np.linalg.norm(own.metric.whiten_gradient(density(starts)[1][..., None]), axis=2)
        covariance, limit = own.metric.describe()["covariance"], iterations * rising.any(1)
        first = np.nan_to_num(spacing[..., None] / 4 / slope, posinf=1)[..., None] * covariance
        ends = density.climb(starts, first, limit)
        ends = density.climb(ends.point, np.broadcast_to(covariance, first.shape), limit)
        peaks = peaks.with_searches(density, ends._replace(arrived=ends.arrived & rising), delta)
    return peaks


def _rises(density: Density, mode: Peaks, points: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Starts for a round of searches, the ray's spacing at each in sds, and which of them count.

    They are where a stretch of rising density ends, the highest first.
    """
    rays = np.hstack([mode.axes(), -mode.axes()])
    if rays.shape[1] > (most := points // _FEWEST_DISTANCES):
        heights = np.fmax(density(mode.centre + _TRIAL_DISTANCE * rays)[0], -np.inf)
        rays = take(rays, np.argsort(-heights, axis=1, kind="stable")[:, :most])
    distances = np.geomspace(_NEAREST, _FURTHEST, points // rays.shape[1])
    spacing, shape = distances * (1 - distances[0] / distances[1]), (len(rays), -1, len(distances))
    places = mode.centre[:, None] + rays[:, :, None] * distances[:, None]
    places = places.reshape(len(rays), -1, rays.shape[2])
    values, gradients = density(places)
    slopes = np.vecdot(gradients.reshape(*shape, rays.shape[2]), rays[:, :, None])
    values = values.reshape(shape)
    rising = (slopes * distances > _RISE) | (np.diff(values, prepend=np.inf) > _RISE)
    rising &= np.isfinite(values + slopes)
    rising[..., :-1] &= ~(rising[..., 1:] & (slopes[..., :-1] > 0) & (np.diff(values) > 0))
    rank = np.where(rising, -values, np.inf).reshape(len(rays), -1)
    chosen = np.argsort(rank, axis=1, kind="stable")[:, :SEARCHES]
    counts = np.isfinite(take(rank, chosen))
    starts = np.where(counts[..., None], take(places, chosen), mode.centre)
    return starts, spacing[chosen % len(distances)], counts
