"""Many independent BFGS maximisations (climbs) at once, and the curvature where they end."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.numerics.metric import Dense
from jbayes.numerics.records import Array

# Takes points and returns their log densities and gradients.
Evaluate = Callable[[Array], tuple[Array, Array]]

_TOLERANCE = 1e-3


class Climb(NamedTuple):
    """In `climb`, climbers are on the last axis. On the host they are (data set, climber, ...)."""

    point: Array
    value: Array
    gradient: Array
    # The approximate inverse of the negative Hessian.
    covariance: Array
    # True where the rise that the quadratic model still expects is below the tolerance.
    arrived: Array


def climb(evaluate: Evaluate, point: Array, covariance: Array, iterations: Array) -> Climb:
    """BFGS with one evaluation per iteration: each point's line search is spread over iterations.

    The first pass only evaluates `point`, so the density is compiled once, and with no iterations
    the same program serves to evaluate it.
    """

    def advance(loop: Any) -> Any:
        (
            count,
            (point, value, gradient, covariance, _),
            direction,
            length,
            updated_before,
            stopped,
        ) = loop
        move = jnp.where(stopped | (count == 0), 0, length * direction)
        new_value, new_gradient = evaluate(point + move)
        rise, change = new_value - value, gradient - new_gradient
        curvature, expected = (move * change).sum(0), (move * gradient).sum(0)
        better = (rise > 1e-4 * expected) & jnp.isfinite(rise + curvature)
        learns = better & (curvature > 1e-8 * expected)
        taken = better | (count == 0)
        point = jnp.where(taken, point + move, point)
        value, gradient = (
            jnp.where(taken, new_value, value),
            jnp.where(taken, new_gradient, gradient),
        )

        parabola = expected / (2 * (expected - rise))
        shorter = length * jnp.where(parabola > 0.05, jnp.minimum(parabola, 0.5), 0.05)
        longer = jnp.where(learns, jnp.where(curvature < 0.1 * expected, 2.0, 1.0), 4 * length)
        length = jnp.where(stopped | (count == 0), length, jnp.where(better, longer, shorter))

        def turned(covariance: Array) -> tuple[Array, Array]:
            updated = _updated(covariance, move, change, 1 / curvature, updated_before)
            covariance = jnp.where(learns, updated, covariance)
            return covariance, (covariance * gradient[:, None]).sum(0)

        covariance, direction = jax.lax.cond(
            iterations > 0, turned, lambda c: (c, move), covariance
        )
        slope = (gradient * direction).sum(0)
        arrived = (
            (slope >= 0) & (slope * jnp.maximum(length, 1) < 2 * _TOLERANCE) & jnp.isfinite(value)
        )
        # A step far beyond the point's own magnitude mostly lands on a plateau or overflows.
        reach = 1 / (jnp.abs(direction) / (2 + 2 * jnp.abs(point))).max(0)
        stopped |= arrived | ~(slope > 0) | (length < 1e-14 * jnp.minimum(reach, 1))
        climbers = Climb(point, value, gradient, covariance, arrived)
        return (
            count + 1,
            climbers,
            direction,
            jnp.minimum(length, reach),
            updated_before | learns,
            stopped,
        )

    nothing, no = jnp.zeros_like(point), jnp.zeros(point.shape[-1], bool)
    start = Climb(point, nothing[0], nothing, covariance, no)
    loop = (jnp.zeros_like(iterations), start, nothing, nothing[0] + 1, no, no)
    return jax.lax.while_loop(lambda x: (x[0] <= iterations) & ~x[-1].all(), advance, loop)[1]


def curvature_at(
    evaluate: Evaluate, peak: Climb, delta: float
) -> tuple[Dense, np.ndarray, np.ndarray]:
    """The normal approximation at each point, its log volume, and whether the point is a peak.

    Gradients are differenced along the axes of the climb's own covariance, so units do not matter.
    """
    rough = Dense.from_covariance(peak.covariance)
    probes = peak.point[..., None, :] + delta * rough.factor.mT
    gradients = evaluate(probes.reshape(len(probes), -1, probes.shape[-1]))[1].reshape(probes.shape)
    hessian = rough.whiten_gradient((peak.gradient[..., None, :] - gradients).mT) / delta
    hessian = (hessian + hessian.mT) / 2
    finite = np.asarray(np.isfinite(hessian).all((-2, -1)))
    # The climb's covariance may be wrong by many orders of magnitude along one axis.
    balance = abs(hessian.diagonal(axis1=-2, axis2=-1)) ** -0.5
    balance = np.where((balance > 0) & (balance < 1e100), balance, 1.0)
    balanced = hessian * balance[..., None] * balance[..., None, :]
    values, axes = np.linalg.eigh(
        np.where(finite[..., None, None], balanced, np.eye(hessian.shape[-1]))
    )
    peaked = finite & (values[..., 0] > 1e-13 * abs(values[..., -1])) & (values[..., 0] > 1e-200)
    # Away from a mode, the absolute curvature still gives the next search its scales.
    metric = rough.scaled(balance).stretched(
        axes, np.where(peaked[..., None], values, np.maximum(abs(values), 1e-6)) ** -0.5
    )
    return metric, np.linalg.slogdet(metric.factor)[1], peaked


def _updated(
    covariance: Array, move: Array, change: Array, rho: Array, updated_before: Array
) -> Array:
    image = (covariance * change[:, None]).sum(0)
    # BFGS soon corrects an inverse Hessian that is too large, but one too small looks like
    # convergence.
    scale = 1 / (rho * (change * image).sum(0))
    scale = jnp.where(updated_before, jnp.maximum(scale, 1), scale)
    covariance, image = scale * covariance, scale * image
    partner = rho * ((1 + rho * (change * image).sum(0)) / 2 * move - image)
    return covariance + move[:, None] * partner + partner[:, None] * move
