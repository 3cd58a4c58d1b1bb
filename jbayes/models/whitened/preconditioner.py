"""A low-rank linear preconditioner for a large whitened posterior, from exact gradients on the host.

A few thousand draws could not estimate a mass matrix in so many dimensions. As with the pilot fit,
an error here costs speed and never correctness.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.models.whitened.sampler import WhitenedLaw
from jbayes.numerics.devices import host_device
from jbayes.numerics.products import combination, components, product
from jbayes.numerics.programs import compiled
from jbayes.numerics.records import Array, Record, Tree, Values
from jbayes.numerics.threads import in_parallel, single_threaded_blas

# The points of one call for gradients.
_POINTS_A_CALL = 4
_NEWTON_STEPS, _SOLVER_STEPS, _LANCZOS_STEPS = 4, 20, 12
# Directions whose curvature is outside these bounds are stretched, up to so many of them.
_LOWEST_CURVATURE, _HIGHEST_CURVATURE, _MOST_DIRECTIONS = 0.36, 1.8, 24
# Past a quarter period (π/2), successive draws fall on opposite sides of the mean. That helps
# means, which
# are all that running summaries judge, until at about a third of a period it starts to cost the tails.
_TRAJECTORY_LENGTH = 2.1
# No variance is taken to be more than this many times as uncertain as the pilot fit says.
_WIDEST = 5.0


class Preconditioner(Record):
    """From standard normals (h, z) to the whitened variances, root × h, and the other coordinates,
    mean + slopes′ h + z, with z's components along the `directions` multiplied by 1 + stretch.
    """

    root: Array
    inverse: Array
    mean: Array
    slopes: Array
    directions: Array
    stretch: Array
    # The trajectory length, long enough for the flattest direction that was not stretched.
    length: Array


class PreconditionedLaw(WhitenedLaw):
    def constrain(self, theta: Array) -> tuple[list[Array], dict[str, Array], dict, Array]:
        own = self.data["preconditioner"]
        head, body = jnp.split(theta, [len(own.root)])
        along = own.stretch[:, None] * components(own.directions, body)
        body += (
            own.mean[:, None] + combination(own.slopes, head) + combination(own.directions, along)
        )
        return super().constrain(jnp.concatenate([product(own.root, head), body]))

    def position(self, p: Values) -> Array:
        own = self.data["preconditioner"]
        head, body = jnp.split(super().position(p), [len(own.root)])
        return jnp.concatenate([own.inverse @ head, body])


@single_threaded_blas()
def preconditioned(data: Tree) -> dict[str, Any]:
    """The `whitening` with its origin at the posterior's centre, and its `preconditioner`."""
    w, probe = data["whitening"], _Probe(data)
    count, point = w.space.size, np.zeros(w.size)
    slopes, values, axes = np.zeros((w.size - count, count)), np.ones(count), np.eye(count)
    with np.errstate(all="ignore"):
        for _ in range(_NEWTON_STEPS):
            if (found := _newton(probe, point)) is None:
                break
            step, slopes, values, axes = found
            point += step
            if (step[:count] @ axes) ** 2 @ values < 9 * count:
                break
        widest = max(link.block.score.shape[0] for link in w.links)
        curvatures, directions, flattest = _extreme_curvatures(
            probe, point, _POINTS_A_CALL * -(-widest // 2)
        )
    root = axes * values**-0.5
    own = Preconditioner(
        root,
        np.linalg.inv(root),
        point[count:],
        np.ascontiguousarray((slopes @ root).T),
        directions,
        curvatures**-0.5 - 1,
        np.array(_TRAJECTORY_LENGTH * min(flattest / _LOWEST_CURVATURE, 1) ** -0.5),
    )
    return {
        "whitening": w.replace(origin=w.origin + w.scale * point[:count]),
        "preconditioner": own,
    }


class _Probe:
    def __init__(self, data: Tree) -> None:
        w, self.generator = data["whitening"], np.random.default_rng(0)
        device, self.count, self.scale = host_device(), w.space.size, w.scale
        program = compiled(
            _gradient, (dict(data), np.zeros((w.size, _POINTS_A_CALL))), device=device
        )
        self._program = functools.partial(program, jax.device_put(dict(data), device))
        half = self.generator.standard_normal((w.size, _POINTS_A_CALL // 2))
        half[: self.count] = 0
        self._noise = np.hstack([half, -half])

    def typical(self, point: np.ndarray) -> np.ndarray:
        """The gradient, averaged over effects that scatter about the point as the posterior's do."""
        return np.asarray(self._program(point[:, None] + self._noise)).mean(1)

    def curvature(self, point: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """The product with the Hessian of the effects' coordinates."""
        slope = np.asarray(self._program(np.tile(point[:, None], _POINTS_A_CALL)))[
            self.count :, :1
        ].copy()

        def times(vectors: np.ndarray) -> np.ndarray:
            found, sizes = np.empty_like(vectors), 10 * np.linalg.norm(vectors, axis=0).clip(1e-100)

            def fill(first: int) -> None:
                own, points = (
                    slice(first, first + _POINTS_A_CALL),
                    np.tile(point[:, None], _POINTS_A_CALL),
                )
                points[self.count :, : len(sizes[own])] += vectors[:, own] / sizes[own]
                moved = np.asarray(self._program(points))[self.count :, : len(sizes[own])]
                found[:, own] = (slope - moved) * sizes[own]

            in_parallel(fill, range(0, vectors.shape[1], _POINTS_A_CALL))
            return np.nan_to_num(found, posinf=0, neginf=0)

        return times


def _gradient(data: Tree, theta: Array) -> Array:
    return WhitenedLaw(data, True).value_and_grad(theta)[1]


def _newton(probe: _Probe, point: np.ndarray) -> tuple[np.ndarray, ...] | None:
    """A step towards the centre; the slopes of the effects' mean on the variances; and the
    eigenvalues and axes of those variances' marginal precision. None if they are not finite.
    """
    count, slope = probe.count, probe.typical(point)
    every = np.arange(len(point))
    shifted = in_parallel(lambda k: probe.typical(point + (every == k) / 2), range(count))
    both = np.column_stack([*(2 * (x - slope) for x in shifted), slope])
    solved = _solved(probe.curvature(point), both[count:])
    marginal = both[:count] + both[count:, :count].T @ solved
    if not np.isfinite(marginal).all():
        return None
    values, axes = np.linalg.eigh(-(marginal[:, :count] + marginal[:, :count].T) / 2)
    values = np.maximum(np.abs(values), _WIDEST**-2)
    # Where the data say little of a variance, its law is too far from normal for a long step.
    most = 0.5 / probe.scale
    head = (axes @ (marginal[:, count] @ axes / values)).clip(-most, most)
    step = np.concatenate([head, solved @ np.append(head, 1)])
    return step, solved[:, :count], values, axes


def _solved(times: Callable[[np.ndarray], np.ndarray], right: np.ndarray) -> np.ndarray:
    """Roughly, by conjugate gradients on all columns as one system."""
    from scipy.sparse.linalg import LinearOperator, cg

    sizes = np.fmax(np.linalg.norm(right, axis=0), 1)
    operator = LinearOperator(
        (right.size,) * 2, lambda x: times(x.reshape(right.shape)).ravel(), dtype=float
    )
    found = cg(operator, (right / sizes).ravel(), atol=0.05, maxiter=_SOLVER_STEPS)[0]
    return found.reshape(right.shape) * sizes


def _extreme_curvatures(probe: _Probe, point: np.ndarray, width: int) -> tuple[Array, Array, float]:
    """By block Lanczos: curvatures far from 1, their directions as rows, and the least of the rest."""
    times, size = probe.curvature(point), len(point) - probe.count
    count = width * min(_LANCZOS_STEPS, max(size // width - 1, 1))
    basis, projected = np.zeros((count, size)), np.zeros((count, count))
    left = probe.generator.standard_normal((size, width))
    for stop in range(width, count + 1, width):
        own = np.linalg.qr(left)[0]
        basis[stop - width : stop], left = own.T, times(own)
        for _ in range(2):
            parts = basis[:stop] @ left
            projected[:stop, stop - width : stop] += parts
            left -= basis[:stop].T @ parts
    values, vectors = np.linalg.eigh(projected, "U")
    values, errors = values.clip(1e-4), np.linalg.norm(left @ vectors[-width:], axis=0)
    # Stretching a direction magnifies its error.
    far = ((values < _LOWEST_CURVATURE) | (values > _HIGHEST_CURVATURE)) & (
        errors < 0.3 * np.sqrt(values)
    )
    order = np.argsort(-np.abs(np.log(values)))
    chosen = order[far[order]][:_MOST_DIRECTIONS]
    flattest = np.delete(values, chosen).min(initial=1.0)
    return values[chosen], vectors[:, chosen].T @ basis, max(flattest, 0.01)
