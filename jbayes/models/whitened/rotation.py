"""Split HMC, for a posterior in very many dimensions that is nearly standard normal.

The dynamics of the standard normal are solved exactly, as a rotation. The rest of the gradient
enters as kicks to the momentum. The kicks sample an oscillation, so their sum misses its integral by
a known factor. Correcting for that leaves no first-order energy error for a quadratic remainder, and
about doubles the step size. Any multiple of a kick preserves volume and is reversible, so the
Metropolis test is the usual one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.model.target import Target, each_chain
from jbayes.models.whitened.preconditioner import PreconditionedLaw
from jbayes.models.whitened.sampler import Whitened
from jbayes.numerics import variates
from jbayes.numerics.arrays import namespace
from jbayes.numerics.elementary import computed_once
from jbayes.numerics.metric import Dense
from jbayes.numerics.products import column_sums
from jbayes.numerics.records import Array, Tree, static
from jbayes.samplers import step_size
from jbayes.samplers.gradient import (
    DIVERGENCE,
    FIRST_WINDOW,
    Geometry,
    GeometryAdaptation,
    WindowPoints,
)
from jbayes.samplers.metropolis import accept
from jbayes.samplers.protocol import Adaptation, Clock, Cost, Guess, Info, Sampler, Window

_ACCEPTANCE, _UNSTABLE = 0.87, 10.0
# This share of trajectories takes smaller steps, which frees a chain from a spot of high curvature.
_SMALL_STEP_SHARE = 0.02
# The factor of the kicks is infinite at a step of π/2.
_FIRST_STEP, _LONGEST_STEP = 0.5, 0.8


class RotationState(NamedTuple):
    position: Array
    log_density: Array
    gradient: Array
    # The parameters and effects there, which come with the gradient.
    found: Tree
    own_step: Any


class RotationTuning(NamedTuple):
    # Its metric, and the mean, are those of the variances alone.
    geometry: Geometry
    mean: Array


class RotationAdaptation(Adaptation):
    """The step size, and the normal law of the first `head` coordinates."""

    head: int = static()

    def initial(self, guess: Guess) -> RotationTuning:
        ones = np.ones((len(guess.mean), self.head))
        geometry = Geometry(Dense.diagonal(ones), _FIRST_STEP * ones[:, 0], 8 * ones[:, 0])
        return RotationTuning(geometry, 0 * ones)

    def observe(self, state: RotationState) -> Tree:
        return RotationState(
            state.position[: self.head], None, state.gradient[: self.head], None, None
        )

    def update(self, state: Tree, tuning: RotationTuning, window: Window) -> tuple[Tree, Tree]:
        xp, points, old = namespace(tuning.mean), WindowPoints.of(window), tuning.geometry
        step = xp.minimum(old.step_size * step_size.pool(state.own_step, window)[1], _LONGEST_STEP)
        state, geometry = GeometryAdaptation(True, 1024).update_from(state, old, window, points)
        mean, metric = tuning.mean, geometry.metric
        if points is not None:
            shift = metric.color(metric.whiten_gradient(points.mean_gradient[..., None]))
            mean = xp.nan_to_num(points.mean + shift[..., 0])
        return state, RotationTuning(geometry._replace(step_size=step), mean)

    def scale_step_size(self, tuning: RotationTuning, factor: Array) -> RotationTuning:
        step = factor * tuning.geometry.step_size
        return tuning._replace(geometry=tuning.geometry._replace(step_size=step))

    def describe(self, tuning: RotationTuning) -> dict[str, Any]:
        return {"step_size": tuning.geometry.step_size}


class Preconditioned(Whitened):
    """`size` is the number of variances and of the family's parameters."""

    def prepare(self, target: Target) -> Sampler:
        return self.replace(size=target.data["whitening"].space.size)

    def init(self, key: Array, theta: Array, target: Target) -> RotationState:
        """The first step finds the density, which saves compiling it a second time."""
        law, unknown = self.inner_target(target), jnp.full(theta.shape[-1], -jnp.inf)
        position = each_chain(law.position, target.constrain(theta))
        found = jax.tree.map(jnp.zeros_like, jax.eval_shape(law.constrain, position)[1:3])
        return RotationState(position, unknown, 0 * position, found, step_size.neutral(unknown))

    def step(
        self, key: Array, state: RotationState, target: Target, tuning: RotationTuning, clock: Clock
    ) -> tuple[RotationState, Info]:
        law, metric, mean = self.inner_target(target), tuning.geometry.metric, tuning.mean[:, None]
        length, started = law.data["preconditioner"].length, state.log_density > -jnp.inf
        steps, step = _steps(key, length, state.own_step.factor, tuning.geometry)
        step *= started
        cosine, sine, kick = jnp.cos(step), jnp.sin(step), jnp.tan(step)

        # Each array is a pair, of the variances and the rest, in standard units.
        def natural(x: Tree) -> Array:
            return jnp.concatenate([mean + metric.color(x[0]), x[1]])

        def slopes(gradient: Array) -> Tree:
            return metric.whiten_gradient(gradient[: self.size]), gradient[self.size :]

        def kicked(velocity: Tree, x: Tree, slope: Tree, time: Array) -> Tree:
            return jax.tree.map(lambda v, x, g: v + time * (g + x), velocity, x, slope)

        def advance(index: Array, carry: Any) -> Any:
            x, velocity, slope, *_ = carry
            velocity = kicked(velocity, x, slope, jnp.where(index == 0, kick / 2, kick))
            # From the new x, so that both can be updated in place.
            x = jax.tree.map(lambda x, v: computed_once(cosine * x + sine * v), x, velocity)
            velocity = jax.tree.map(lambda x, v: (v - sine * x) / cosine, x, velocity)
            log_density, gradient, found = law.evaluated(natural(x))
            return x, velocity, slopes(gradient), log_density, found

        x = metric.whiten(state.position[: self.size] - mean), state.position[self.size :]
        momentum = tuple(variates.normal(key, own.shape, stream=2 + k) for k, own in enumerate(x))
        carry = x, momentum, slopes(state.gradient), state.log_density, state.found
        x, velocity, slope, log_density, found = jax.lax.fori_loop(0, steps, advance, carry)
        pairs = zip(momentum, kicked(velocity, x, slope, kick / 2), strict=True)
        correction = sum(column_sums(computed_once(a**2 - b**2)) for a, b in pairs) / 2
        gradient = jnp.concatenate([metric.color_gradient(slope[0]), slope[1]])
        end = RotationState(natural(x), log_density, gradient, found, None)
        chosen, info = accept(key, state._replace(own_step=None), end, correction)

        error = state.log_density - log_density - correction
        diverged = started & ~(error < DIVERGENCE)
        info |= {"invalid": info["invalid"] & ~diverged, "divergences": diverged}
        info["unstable"] = info["stalled"] = diverged | (error > _UNSTABLE)
        kinetic = sum(column_sums(own**2) for own in momentum) / 2
        moved = chosen.log_density != state.log_density
        info["energy"] = kinetic - state.log_density + jnp.where(moved, error, 0)
        own_step = step_size.adjust(state.own_step, info["acceptance"], _ACCEPTANCE, clock.gain)
        ceiling = jnp.maximum(_LONGEST_STEP / tuning.geometry.step_size, 1)
        own_step = own_step._replace(factor=jnp.minimum(own_step.factor, ceiling))
        return chosen._replace(own_step=own_step), info | {"evaluations": steps}

    def values(self, state: RotationState, target: Target) -> dict[str, Array]:
        return self.inner_target(target).named(*state.found)

    def adaptation(self) -> Adaptation:
        return RotationAdaptation(self.size)

    def cost(self, target: Target) -> Cost:
        return Cost("nothing", self.inner_target(target).work, 4, FIRST_WINDOW, self.size)

    def inner_target(self, target: Target) -> Any:
        return PreconditionedLaw(target.data, target.in_lanes)

    def __str__(self) -> str:
        return "Preconditioned HMC"


def _steps(key: Array, length: Array, factor: Array, geometry: Geometry) -> tuple[Array, Array]:
    """The number of steps, which all chains share, and each chain's step size."""
    typical = jnp.exp(jnp.log(factor).mean())
    largest = jnp.minimum(geometry.step_size * typical, _LONGEST_STEP)
    # Rounding at random leaves the step as it was tuned, and jitters the length.
    wanted = jnp.floor(length / largest + variates.uniform(key))
    steps = jnp.clip(jnp.nan_to_num(wanted), 1, geometry.max_steps).astype(np.int32)
    shrinkage = jnp.minimum(variates.uniform(key, factor.shape, stream=1) / _SMALL_STEP_SHARE, 1)
    return steps, jnp.minimum(largest * factor / typical, _LONGEST_STEP) * shrinkage
