"""Estimating the metric (the inverse mass matrix) from positions and gradients together.

The covariance Σ with Σ Cov(gradient) Σ = Cov(position) minimises the Fisher divergence from a
normal distribution (Seyboldt et al., nutpie). For a normal posterior it is exact from size + 1
points, wherever they lie, so it is useful long before the chains have mixed. All arrays are (data
set, size, point), and centred.
"""

from jbayes.numerics.arrays import namespace
from jbayes.numerics.metric import Dense, LowRank, Metric, eigen, outer_mean, root_mean_square
from jbayes.numerics.records import Array
from jbayes.numerics.shapes import Points


def refit(metric: Metric, offsets: Points, gradients: Points, reach: Array) -> Metric:
    """A better metric of the same kind. No scale exceeds `reach` times the points' own spread."""
    if isinstance(metric, Dense):
        return _refit_dense(metric, offsets, gradients, reach)
    scale = diagonal(offsets, gradients, reach, metric.scale)
    rank = metric.stretch.shape[-1]
    if rank == 0 or offsets.shape[-1] < 8 * rank:
        return LowRank.diagonal(scale, rank)
    return LowRank(
        scale, *_low_rank(offsets / scale[..., None], gradients * scale[..., None], rank)
    )


def leading_directions(points: Array, count: int) -> Array:
    """Roughly the first principal axes, by subspace iteration, at a cost linear in the size."""
    basis = points[..., :: max(1, points.shape[-1] // count)][..., :count]
    for _ in range(3):
        basis = namespace(points).linalg.qr(points @ (points.mT @ basis))[0]
    return basis


def _refit_dense(metric: Dense, offsets: Points, gradients: Points, reach: Array) -> Dense:
    # Working in the old whitened space lets each window refine the last, past what one could resolve.
    xp, x, g = namespace(offsets), metric.whiten(offsets), metric.whiten_gradient(gradients)
    scale = diagonal(x, g, reach, 1.0)
    x, g = x / scale[..., None], g * scale[..., None]
    # A coordinate with no curvature, as between hard walls, is scaled by its spread alone.
    flat = root_mean_square(g) < 0.999 * root_mean_square(x)
    floor = xp.eye(x.shape[-2]) * xp.where(flat, root_mean_square(x) ** 2, 0)[..., None]
    ridge = 1e-8 + 0.3 * (x.shape[-2] / x.shape[-1]) ** 2
    directions, stretch = _geometric_mean(outer_mean(x), outer_mean(g) + floor, ridge)
    return metric.scaled(scale).stretched(directions, stretch)


def diagonal(x: Array, g: Array, reach: Array, old: Array) -> Array:
    xp, spread, slope = namespace(x), root_mean_square(x), root_mean_square(g)
    largest = xp.finfo(x.dtype).max ** 0.48
    scale = xp.where(slope > 0, xp.minimum(xp.sqrt(spread / slope), reach * spread), spread)
    return xp.where((scale > 1 / largest) & (scale < largest), scale, old)


def _low_rank(x: Array, g: Array, rank: int) -> tuple[Array, Array]:
    """Directions come from half of the chains and their scales from the rest, to avoid overfitting."""
    xp, half = namespace(x), x.shape[-1] // 2
    x, g = xp.nan_to_num(x), xp.nan_to_num(g)
    # Position and gradient cancel along every direction that is already standard normal. Their sum
    # shows both the wide and the narrow directions, with far less noise than the positions alone.
    basis = leading_directions((x + g)[..., :half], rank)
    held_out = [outer_mean(basis.mT @ points[..., half:]) for points in (x, g)]
    directions, stretch = _geometric_mean(held_out[0], held_out[1], 1e-5)
    return basis @ directions, stretch


def _geometric_mean(spread: Array, slope: Array, ridge: float) -> tuple[Array, Array]:
    """The axes of the Σ that solves Σ slope Σ = spread, and its standard deviations along them."""
    shrinkage = ridge * namespace(spread).eye(spread.shape[-1])
    values, vectors = eigen(slope + shrinkage)
    root = vectors * (values**0.5)[..., None, :]
    inner_values, inner_vectors = eigen(root.mT @ (spread + shrinkage) @ root)
    factor = (vectors / (values**0.5)[..., None, :]) @ inner_vectors
    factor = factor * inner_values[..., None, :] ** 0.25
    variances, axes = eigen(factor @ factor.mT)
    return axes, variances**0.5
