"""The sampler of a marker model with normal errors.

Given thousands of effects, sd_marker and pi can hardly move. So sd_marker also moves with the
standardised effects held (Yu and Meng 2011), and pi moves together with a whole sweep. Its steps are
short, so it keeps its direction until one is rejected (Gustafson 1998).
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jbayes import random
from jbayes.model.space import Space
from jbayes.model.target import Target, each_chain
from jbayes.models.core import density, derived
from jbayes.models.equations import interweaved
from jbayes.models.equations.henderson import standardised
from jbayes.models.markers import scales
from jbayes.models.markers.effects import draw_effects, draw_effects_and_pi
from jbayes.models.predictor.terms import offset_of, predictor
from jbayes.numerics import bits, elementary
from jbayes.numerics.records import Array, Tree, Values
from jbayes.samplers.protocol import Clock, Cost, Info, Sampler

# Rejecting a new pi discards the whole sweep, so most should be accepted.
_ACCEPTANCE = 0.8
# Iterations between fresh sums of the genomic values, whose rounding errors `stretch` compounds.
_REFRESH_EVERY = {"float64": 128, "float32": 4}


class MarkerState(NamedTuple):
    values: dict[str, Array]
    # The genomic value of each record.
    fitted: Array
    # The log of the step size for log(pi). That is negative, so its sign also stores the direction:
    # it is flipped while pi is moving up.
    log_step: Array


class MarkerSweep(Sampler):
    def cost(self, target: Target) -> Cost:
        # Each chain has running summaries of every marker.
        size = target.size
        chains = 8 if size <= 20_000 else 4 if size <= 100_000 else 2
        return Cost("nothing", max(size, target.data["panel"].codes.shape[2]), chains)

    def init(self, key: Array, theta: Array, target: Target) -> MarkerState:
        values = {
            name: value for name, value in target.constrain(theta).items() if name != density.UNSEEN
        }
        fitted = target.data["panel"].times(values["effect"]).T
        return MarkerState(values, fitted, jnp.full(theta.shape[-1], -2.0))

    def step(
        self, key: Array, state: MarkerState, target: Target, tuning: Tree, clock: Clock
    ) -> tuple[MarkerState, Info]:
        data, keys, log_step = target.data, bits.split(key, 5), state.log_step
        known = {name: x for name, x in data["known"].items() if name == "sigma"}
        p = state.values | jax.tree.map(lambda x: jnp.broadcast_to(x, log_step.shape), known)
        weights = data["marker_prior"].slab.weights_given(keys[0], p["effect"] / p["sd_marker"])
        rest = data["y"][:, None] - self.predictor(p, data)
        residuals, info = rest - state.fitted, {}
        if "pi" in p:
            upward, size = log_step > 0, -jnp.abs(log_step)
            step = jnp.exp(size) * (0.5 + random.uniform(keys[1], size.shape))
            p, residuals, moves, reflected = draw_effects_and_pi(
                keys[2], p, weights, residuals, data, jnp.where(upward, step, -step)
            )
            upward, size = upward == (moves & ~reflected), adjusted(size, moves, clock)
            log_step, info = jnp.where(upward, -size, size), {"acceptance": moves}
        else:
            p, residuals, _ = draw_effects(keys[2], p, weights, residuals, data)
        effects = p["effect"]
        p = {name: x for name, x in p.items() if name not in (*known, "effect")}
        fitted = refreshed(rest - residuals, effects, data, clock)
        y = data["y"][:, None] - fitted
        p = self.draw_terms(keys[3], p, y, target)
        p, factor = each_chain(
            functools.partial(draw_scales, space=target.space, data=data),
            bits.split(keys[4], len(log_step)),
            p,
            fitted,
            y - self.predictor(p, data),
            scales.sums_of(effects, weights),
        )
        # Or XLA would draw the factor anew for every marker and record.
        factor = elementary.computed_once(factor)
        return MarkerState(p | {"effect": effects * factor}, fitted * factor, log_step), info

    def emit(self, key: Array, state: MarkerState, target: Target) -> Values:
        return with_derived(key, state.values, state.fitted, target.data)

    def predictor(self, p: Values, data: Tree) -> Array:
        """The linear predictor without the markers, as (record, chain)."""
        return each_chain(lambda one: offset_of(data) + predictor(one, data), p)

    def draw_terms(self, key: Array, p: Values, y: Array, target: Target) -> dict[str, Array]:
        """β, the terms and their variances, given the response less the genomic values."""
        data = target.data
        own = [name for term in data["terms"] for name in term.supports()]
        blocks = interweaved.blocks(target.space, own, data["terms"])

        def one(key: Array, p: dict[str, Array], y: Array) -> Values:
            left = standardised(data | {"y": y})
            for index, (_, update) in enumerate(blocks):
                p = p | update(bits.fold_in(key, index), p, left)
            return p

        return each_chain(one, bits.split(key, y.shape[-1]), p, y)


def with_derived(key: Array, p: Values, fitted: Array, data: Tree) -> Values:
    """`p` with the derived quantities and missing responses, from the genomic values at hand."""

    def one(key: Array, p: Values, fitted: Array, genomic: Array) -> Values:
        return derived.given_markers(p, data, fitted, genomic) | density.draw_unseen(
            key, p, data, genomic
        )

    genomic = density.of_individuals(fitted.T, p["effect"], data).T
    return {**p, **each_chain(one, bits.split(key, fitted.shape[-1]), p, fitted, genomic)}


def adjusted(log_step: Array, moves: Array, clock: Clock) -> Array:
    return jnp.clip(log_step + clock.gain * (moves - _ACCEPTANCE), -8, -1e-3)


def refreshed(fitted: Array, effects: Array, data: Tree, clock: Clock) -> Array:
    every = _REFRESH_EVERY[fitted.dtype.name]
    is_due = clock.iteration % every == every - 1
    return jax.lax.cond(is_due, lambda: data["panel"].times(effects).T, lambda: fitted)


def draw_scales(
    key: Array,
    p: dict[str, Array],
    fitted: Array,
    residuals: Array,
    sums: tuple[Array, Array],
    space: Space,
    data: Tree,
) -> tuple[dict[str, Array], Array]:
    """One chain's sigma, sd_marker and pi, and a factor for all its marker effects."""
    (first, second), scale = bits.split(key), data.get("weights", 1.0) ** 0.5
    fitted, residuals = fitted * scale, residuals * scale
    errors = standardised(data)["count"], residuals @ residuals
    p = p | scales.draw_scales(first, p, sums, space, data, errors)
    factor = scales.stretch(second, data["known"] | p, fitted, residuals, data)
    return p | {"sd_marker": p["sd_marker"] * factor}, factor
