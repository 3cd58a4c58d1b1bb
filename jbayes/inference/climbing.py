"""The highest peak of a density: found from dispersed starts, polished, and checked."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.engine.job import Job
from jbayes.engine.starting.choices import starts_alone
from jbayes.engine.starting.points import Starts
from jbayes.errors import InputError
from jbayes.inference import flat
from jbayes.model.target import Target, each_chain
from jbayes.numerics.metric import Dense, LowRank, Metric
from jbayes.numerics.programs import compiled, to_host
from jbayes.numerics.records import Array, Tree
from jbayes.numerics.subsampling import Subsampled, subsampled
from jbayes.numerics.threads import in_background
from jbayes.samplers.protocol import Modes

LARGEST_HESSIAN = 5000
# The rise in log density that a Newton step may still promise at a mode.
_TOLERANCE = 1e-6
# A climb ends where the gradient is this small, in units of the posterior's spread.
_LEVEL = 1e-9
_POLISHING_STEPS = 50
_SAME_HEIGHT = 0.02
# The density must fall on both sides of a peak along its widest axes.
_AXES = 8
# The rows of a subsample: the fewest, and how many for each parameter.
_FEWEST_ROWS, _ROWS_A_PARAMETER = 1024, 64
# A subsample stands for all rows if their curvatures agree within this factor in every direction,
# their modes are within so many of its standard errors, and the prior has at most this share.
_CURVATURE_RATIO, _STANDARD_ERRORS, _PRIOR_SHARE = 4.0, 6.0, 0.5

# A point near a mode, and the normal approximation there.
Peak = tuple[np.ndarray, Dense]


class Summit(NamedTuple):
    theta: np.ndarray
    height: float
    converged: bool
    # The normal approximation, if the density curves down and is small enough for its Hessian.
    metric: Dense | None = None
    # The modes that hold mass, if the search found several.
    modes: Modes | None = None


class Climber(NamedTuple):
    job: Job
    # The job's own, or without its Jacobian.
    target: Target
    keys: np.ndarray
    steps: int

    def highest(self, init: Any, optimizer: Any) -> Summit:
        # The programs that check the result compile beside the search. An error is raised later.
        compiling = in_background(self._compile_checks)
        try:
            return self._highest(init, optimizer)
        finally:
            compiling.cancel() or compiling.exception()

    def _compile_checks(self) -> None:
        if (size := self.target.size) <= LARGEST_HESSIAN:
            for function in _derivatives, _gradient:
                compiled(function, (self.target, np.zeros(size)), device=self.job.devices[0])

    def _highest(self, init: Any, optimizer: Any) -> Summit:
        if optimizer is None and (summit := self._from_a_subsample(init)):
            return summit
        starts, summit = starts_alone(self.job, self.target, init, self.keys), None
        if optimizer is None and (peak := _clear_peak(starts)):
            summit = self._polished(*peak)
        if summit is None or not self._falls(self.target, summit.theta, summit.metric):
            summit = self._optimised(self.target, starts, optimizer)[0]
        return summit._replace(modes=_first(starts.guess.modes))

    def _from_a_subsample(self, init: Any) -> Summit | None:
        """With many rows, the search runs on a few, and only its end is polished on them all.

        That is kept only if the subsample has a single peak, which its rows and not the prior
        shape in every direction, and all rows then give the same peak but for sampling error.
        A plateau of all rows would be one of the subsample too, or else differ from it in curvature.
        """
        size = self.target.size
        if size > LARGEST_HESSIAN or self.target.density is None:
            return None
        density = subsampled(self.target.density, max(_FEWEST_ROWS, _ROWS_A_PARAMETER * size))
        if density is None or not (peak := self._only_peak(density, init)):
            return None
        if (summit := self._polished(*peak)) is None or (metric := summit.metric) is None:
            return None
        ratios = np.linalg.svd(metric.whiten(peak[1].factor), compute_uv=False) ** 2
        moved = metric.whiten((summit.theta - peak[0])[:, None])
        prior = self.target.replace(density=density.without_rows())
        shares = metric.factor.T @ self._run(_derivatives, prior, summit.theta)[2] @ metric.factor
        representative = (
            np.abs(np.log(ratios)).max() < np.log(_CURVATURE_RATIO)
            and np.mean(moved**2) < _STANDARD_ERRORS**2 * max(density.weights.values())
            and np.isfinite(shares).all()
            and np.linalg.norm(shares, 2) < _PRIOR_SHARE
        )
        return summit if representative else None

    def _only_peak(self, density: Subsampled, init: Any) -> Peak | None:
        target = self.target.replace(density=density)
        try:
            starts = starts_alone(self.job, target, init, self.keys)
        except InputError:
            return None
        if starts.several_peaks[0]:
            return None
        if starts.summit is not None:
            peak = _clear_peak(starts)
            return peak if peak and self._falls(target, *peak) else None
        summit, heights = self._optimised(target, starts, None)
        alike = summit.converged and np.ptp(heights) < _SAME_HEIGHT
        return (summit.theta, summit.metric) if alike and summit.metric else None

    def _polished(self, theta: np.ndarray, metric: Dense) -> Summit | None:
        """BFGS from close by, where the density is nearly quadratic and needs no line search."""
        target = jax.device_put(self.target, self.job.devices[0])

        def slope_at(theta: np.ndarray) -> np.ndarray:
            return metric.whiten_gradient(self._run(_gradient, target, theta)[:, None])[:, 0]

        slope, covariance = slope_at(theta), np.eye(len(theta))
        for _ in range(min(self.steps, _POLISHING_STEPS)):
            if not np.linalg.norm(slope) > _LEVEL:
                break
            move = covariance @ slope
            further = theta + metric.color(move[:, None])[:, 0]
            change = slope - (new := slope_at(further))
            rounding = slope @ slope < 2 * _TOLERANCE and not new @ new < slope @ slope
            if rounding or not (curvature := move @ change) > 0:
                break
            covariance -= np.outer(move, change @ covariance) / curvature
            covariance += np.outer(move - covariance @ change, move) / curvature
            theta, slope = further, new
        summit = self._inspected(target, theta)
        return summit if summit.converged else None

    def _optimised(
        self, target: Target, starts: Starts, optimizer: Any
    ) -> tuple[Summit, np.ndarray]:
        """The highest end of Optax's climbs, and the heights of them all."""
        rough = _first(starts.guess.metric or LowRank.diagonal(starts.guess.scale))
        # Where the starts have already climbed to a clear peak, the others are not needed.
        points = np.unique(starts.theta[0], axis=1)
        if starts.summit is not None:
            points = np.hstack(
                [starts.summit.T, points[:, : 0 if starts.guess.trusted[0] else None]]
            )
        args = target, rough, np.ascontiguousarray(points), np.int64(self.steps)
        ends, heights, slopes = self._run(_ascend, *args, optimizer=optimizer)
        best = np.fmax(heights, -np.inf).argmax()
        summit = Summit(ends[:, best], np.nan, bool(slopes[best] ** 2 < 2 * _TOLERANCE))
        if target.size <= LARGEST_HESSIAN:
            summit = self._inspected(target, summit.theta)
            if summit.converged and not self._falls(target, summit.theta, summit.metric):
                summit = summit._replace(converged=False)
        return summit._replace(height=float(heights[best])), heights

    def _inspected(self, target: Target, theta: np.ndarray) -> Summit:
        """The curvature at a point, and whether the point is level and curves down."""
        height, gradient, hessian = self._run(_derivatives, target, theta)
        scale = np.sqrt(-np.diagonal(hessian))
        correlation = -hessian / scale / scale[:, None]
        if not np.isfinite(correlation).all() or np.linalg.eigvalsh(correlation)[0] < 1e-14:
            return Summit(theta, np.nan, False)
        metric = Dense.from_covariance(-hessian).inverted()
        level = np.sum(metric.whiten_gradient(gradient[:, None]) ** 2) < 2 * _TOLERANCE
        return Summit(theta, float(height), bool(level and np.isfinite(height)), metric)

    def _falls(self, target: Target, theta: np.ndarray, metric: Dense | None) -> bool:
        """On a plateau the gradient vanishes too, but the density does not fall on both sides."""
        assert metric is not None
        axes = metric.factor[:, np.argsort(-np.linalg.norm(metric.factor, axis=0))[:_AXES]]
        around = theta[:, None] + np.hstack([0 * axes[:, :1], axes, -axes])
        height, *nearby = flat.log_densities(target, around, self.job.devices[0])
        return not any(other > height - 0.01 for other in nearby)

    def _run(self, function: Any, *args: Tree, **constants: Any) -> Tree:
        return to_host(compiled(function, args, device=self.job.devices[0], **constants)(*args))


def _clear_peak(starts: Starts) -> Peak | None:
    """The highest peak of the search, if a normal distribution describes the heaviest well."""
    if starts.summit is None or not starts.guess.trusted[0]:
        return None
    return starts.summit[0], _first(starts.guess.dense())


def _first(tree: Tree) -> Tree:
    return jax.tree.map(lambda array: array[0], tree)


def _gradient(target: Target, theta: Array) -> Array:
    return jax.grad(target.one_log_density)(theta, {})


def _derivatives(target: Target, theta: Array) -> tuple[Array, Array, Array]:
    first, along = jax.linearize(lambda x: jax.value_and_grad(target.one_log_density)(x, {}), theta)
    hessian = jax.lax.map(
        lambda x: along(x)[1], jnp.eye(len(theta)), batch_size=min(len(theta), 64)
    )
    return *first, hessian


def _ascend(target: Target, metric: Metric, starts: Array, steps: Array, *, optimizer: Any) -> Any:
    import optax

    optimizer = optax.with_extra_args_support(optimizer or optax.lbfgs())

    def ascend(start: Array) -> tuple[Array, Array, Array]:
        def place(white: Array) -> Array:
            return start + metric.color(white[:, None])[:, 0]

        def loss(white: Array) -> Array:
            return jnp.fmin(-target.one_log_density(place(white), {}), jnp.inf)

        def step(loop: Any) -> Any:
            count, white, state, value, gradient, stalled = loop
            updates, state = optimizer.update(
                gradient, state, white, value=value, grad=gradient, value_fn=loss
            )
            moved = optax.apply_updates(white, updates)
            new_value, new_gradient = jax.value_and_grad(loss)(moved)
            stalled = jnp.where(jnp.abs(value - new_value) > 1e-15 * jnp.abs(value), 0, stalled + 1)
            return count + 1, moved, state, new_value, new_gradient, stalled

        def unfinished(loop: Any) -> Array:
            return (loop[0] < steps) & (jnp.linalg.norm(loop[4]) > _LEVEL) & (loop[5] < 3)

        origin = jnp.zeros_like(start)
        loop = (0, origin, optimizer.init(origin), *jax.value_and_grad(loss)(origin), 0)
        _, white, _, value, gradient, _ = jax.lax.while_loop(unfinished, step, loop)
        return place(white), -value, jnp.linalg.norm(gradient)

    return each_chain(ascend, starts)
