"""The sampler of a marker model of any family, which runs the normal sweep on a working response.

Write the log likelihood as the pilot fit's quadratic plus a remainder r. Auxiliary data, drawn
around eta + δ r′(eta) / weight, make the remainder normal too, up to a Metropolis ratio (Titsias and
Papaspiliopoulos 2018). Where r is small, δ can be large, and the sweep is nearly a Gibbs sweep.
The other parameters move by HMC, sd_marker among them, with the standardised effects held.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jbayes import random
from jbayes.model.target import Target, each_chain
from jbayes.models.markers import scales, sweep
from jbayes.models.markers.effects import draw_effects, draw_effects_and_pi
from jbayes.models.whitened import likelihood
from jbayes.models.whitened.sampler import FromStandardNormal, Whitened, WhitenedLaw
from jbayes.numerics import bits
from jbayes.numerics.records import Array, Tree, Values
from jbayes.samplers.hmc import HMC
from jbayes.samplers.metropolis import choose, metropolis_test
from jbayes.samplers.protocol import Adaptation, Clock, Cost, Info, Sampler, Window

_ACCEPTANCE = 0.6


class WorkingState(NamedTuple):
    # HMC's state.
    others: Tree
    # The effects, and any pi.
    values: dict[str, Array]
    fitted: Array
    # The logs of the step for log(pi), and of δ.
    log_step: Array
    log_reach: Array


class OfOthers(FromStandardNormal):
    """HMC's adaptation, for the parameters other than the markers' effects and pi."""

    def observe(self, state: WorkingState) -> Tree:
        return self.inner.observe(state.others)

    def update(self, state: WorkingState, tuning: Tree, window: Window) -> tuple[Tree, Tree]:
        others, tuning = self.inner.update(state.others, tuning, window)
        return state._replace(others=others), tuning


class WorkingSweep(Whitened):
    def init(self, key: Array, theta: Array, target: Target) -> WorkingState:
        p, start = target.constrain(theta), jnp.full(theta.shape[-1], -2.0)
        values: dict[str, Array] = {name: p[name] for name in ("effect", "pi") if name in p}
        fitted = target.data["panel"].times(p["effect"]).T
        posterior = _given_markers(target, values, fitted / p["sd_marker"])
        others = HMC().init(key, each_chain(posterior.position, p), posterior)
        return WorkingState(others, values, fitted, start, start)

    def step(
        self, key: Array, state: WorkingState, target: Target, tuning: Tree, clock: Clock
    ) -> tuple[WorkingState, Info]:
        data, keys, position = target.data, bits.split(key, 5), state.others.position
        plain = WhitenedLaw(data, target.in_lanes)
        of_terms, p, *_ = plain.constrain(position)
        rest = likelihood.predictor(of_terms, p, data)
        own = state.values | {"sd_marker": p["sd_marker"]}
        weights = data["marker_prior"].slab.weights_given(keys[0], own["effect"] / own["sd_marker"])
        own, fitted, moves, acceptance = draw_markers(keys[1], p, own, weights, rest, state, plain)
        effects = own.pop("effect")
        fitted = sweep.refreshed(fitted, effects, data, clock)

        def draw_scales(key: Array, own: Values, sums: Tree) -> Values:
            return scales.draw_scales(key, own, sums, target.space, data)

        sums = scales.sums_of(effects, weights)
        own = each_chain(draw_scales, bits.split(keys[2], len(acceptance)), own, sums)
        sd, whitening = own.pop("sd_marker"), data["whitening"]
        row, support = whitening.space.slices()["sd_marker"].start, whitening.space["sd_marker"]
        position = position.at[row].set(
            (support.unconstrain(sd) - whitening.origin[row]) / whitening.scale[row]
        )
        posterior = _given_markers(target, own, fitted / sd)
        others = HMC().refresh(keys[3], state.others, position, posterior)
        others, info = HMC().step(keys[4], others, posterior, tuning, clock)
        factor = plain.constrain(others.position)[1]["sd_marker"] / sd
        reach = jnp.clip(state.log_reach + clock.gain * (acceptance - _ACCEPTANCE), -12, 4)
        log_step = state.log_step if moves is None else sweep.adjusted(state.log_step, moves, clock)
        state = WorkingState(
            others, own | {"effect": effects * factor}, fitted * factor, log_step, reach
        )
        return state, {name: x for name, x in info.items() if name != "evaluations"} | {
            "acceptance": acceptance
        }

    def emit(self, key: Array, state: WorkingState, target: Target) -> Values:
        p = WhitenedLaw(target.data, target.in_lanes).values(state.others.position)
        return sweep.with_derived(key, p | state.values, state.fitted, target.data)

    def adaptation(self) -> Adaptation:
        return OfOthers(HMC().adaptation(), self.size)

    def cost(self, target: Target) -> Cost:
        return sweep.MarkerSweep().cost(target)

    def inner_target(self, target: Target) -> Any:
        return target

    __str__ = Sampler.__str__


def draw_markers(
    key: Array,
    p: Values,
    own: Values,
    weights: Array,
    rest: Array,
    state: WorkingState,
    plain: WhitenedLaw,
) -> tuple[dict[str, Array], Array, Array, Array]:
    """The markers' parameters and genomic values; whether pi moved; and the acceptance probability."""
    data, family, (first, second) = plain.data, plain.data["family"], bits.split(key)
    working, reach = data["whitening"].working, jnp.exp(state.log_reach)
    weight = (
        each_chain(lambda one: family.precision(data["known"] | one), p)
        / data["whitening"].precision
    )
    precision, response = working[0][:, None] * weight, working[1][:, None]

    def remainder(eta: Array) -> tuple[Array, Array]:
        def log_likelihood(eta: Array, p: Values) -> Array:
            return family.counted(family.log_kernel(data["known"] | p, eta, data), data).sum()

        value, slope = likelihood.over_chains(
            plain.in_lanes, jax.value_and_grad(log_likelihood), eta, p
        )
        gap = eta - response
        return value + (precision * gap**2).sum(0) / 2, slope + precision * gap

    def correction(eta: Array, value: Array, slope: Array) -> Array:
        return value + (slope * (auxiliary - eta - reach * slope / precision / 2)).sum(0)

    eta = rest + state.fitted
    here = remainder(eta)
    auxiliary = (
        eta
        + reach * here[1] / precision
        + random.normal(first, eta.shape) * jnp.sqrt(reach / precision)
    )
    combined = (reach * response + auxiliary) / (1 + reach)
    sigma = jax.lax.rsqrt(weight * (1 + 1 / reach))
    given = {**own, "sigma": sigma}, weights, combined - eta, data | {"weights": working[0]}
    if "pi" in own:
        step = jnp.exp(state.log_step) * random.normal(first, reach.shape, stream=3)
        new, residuals, moves, _ = draw_effects_and_pi(second, *given, step)
    else:
        (new, residuals, _), moves = draw_effects(second, *given), None
    moved = combined - residuals
    log_ratio = correction(moved, *remainder(moved)) - correction(eta, *here)
    accepted, acceptance = metropolis_test(random.uniform(first, reach.shape, stream=2), log_ratio)
    del new["sigma"]
    new, fitted = choose(accepted, (new, moved - rest), (dict(own), state.fitted))
    return new, fitted, moves, acceptance


def _given_markers(target: Target, values: Values, genomic: Array) -> Any:
    given = {name: x for name, x in values.items() if name == "pi"}
    return WhitenedLaw(target.data, target.in_lanes, genomic, given)
