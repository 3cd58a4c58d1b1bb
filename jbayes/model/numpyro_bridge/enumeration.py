"""Summing discrete sites out of a NumPyro model, by NumPyro's own enumeration.

Everything here is one function, the log of the sum, with the sites' terms adjusted. Its derivative by
a weight on a state is that state's probability, which gives draws and leave-one-out densities.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions, handlers
from numpyro.contrib import funsor as enumerating

from jbayes.errors import InputError
from jbayes.model.numpyro_bridge import sites
from jbayes.model.numpyro_bridge.sites import Body, Site
from jbayes.model.numpyro_bridge.summing import EARLIER, IMPOSSIBLE, factor_of, log_sum
from jbayes.model.sited import numpyro_turn
from jbayes.numerics.records import Array, Tree, Values


class Piece(NamedTuple):
    """A site as enumeration sees it. In a scan, that is its "first" step or the "rest"."""

    name: str
    part: str
    law: Any
    # With leading axes for the states of summed sites, after that of any steps.
    terms: Array
    # Its own values, counted from 0, if it is summed.
    states: Array

    def aligned(self, array: Array) -> Array:
        """An array of the site's own shape, with the axes of the terms."""
        array = {"first": lambda x: x[0], "rest": lambda x: x[1:]}.get(self.part, jnp.asarray)(
            array
        )
        steps = self.part == "rest"
        return jnp.expand_dims(array, range(steps, steps + self.terms.ndim - array.ndim))


# It returns the terms to use.
Adjust = Callable[[Piece], Array]


@dataclasses.dataclass(frozen=True)
class Summed:
    """A site with `states` values an entry. If `stepwise`, its first axis is the steps of a scan."""

    shape: tuple[int, ...]
    states: int
    stepwise: bool
    plates: int


@dataclasses.dataclass(frozen=True)
class Enumeration:
    """`values` are always those of the sampled sites. Sites in `ignored` add nothing."""

    model: Body
    summed: Mapping[str, Summed]
    ignored: Collection[str]

    def log_density(self, values: Values, data: Tree, adjust: Adjust | None = None) -> Array:
        plain = sites.run(self.model, data, values)
        given = {plain[name]["name"]: plain[name]["value"] for name in (*values, *self.ignored)}
        terms = [site for site in plain.values() if site["type"] == "sample"]
        depth = max(len(sites.shape_of_terms(site)) for site in terms)
        model = enumerating.config_enumerate(handlers.condition(self.model, given))
        model = _Terms(enumerating.enum(model, -depth - 1), self, plain, depth, adjust)
        with numpyro_turn, enumerating.plate_to_enum_plate():
            run = enumerating.trace(model).get_trace(data)
        factors = {
            name: factor_of(site["fn"].log_factor, site["names"] or site["infer"]["dim_to_name"])
            for name, site in run.items()
            if site["type"] == "sample"
        }
        # A site with one state has no axis to sum over.
        return log_sum(factors, [name for name, factor in factors.items() if name in factor.axes])

    def draw(self, key: Array, values: Values, data: Tree) -> dict[str, Array]:
        """The summed sites, from their joint law given `values` and the observations.

        Each turn draws entries that are independent given those drawn before.
        """
        turns, lowest = self._turns(), self.lowest(values, data)
        uniform = {
            name: jax.random.uniform(jax.random.fold_in(key, index), site.shape)
            for index, (name, site) in enumerate(self.summed.items())
        }

        def take_turn(turn: Array, states: Values) -> Values:
            weights = {
                n: self._fixing(n, x) * (turns[n] < turn)[..., None] for n, x in states.items()
            }
            chances = jax.grad(self._weighted)(weights, values, data)
            return {
                name: jnp.where(turns[name] == turn, _chosen(chances[name], uniform[name]), old)
                for name, old in states.items()
            }

        states = {name: jnp.zeros(site.shape, np.int32) for name, site in self.summed.items()}
        count = 1 + max(int(turn.max(initial=0)) for turn in turns.values())
        states = jax.lax.fori_loop(0, count, take_turn, states)
        return {name: states[name] + lowest[name] for name in self.summed}

    def held_out(self, values: Values, data: Tree, given_states: Values) -> dict[str, Array]:
        """log p(an observation | the other observations, `values`), for the sites in `given_states`.

        Each term p becomes p + w. The posterior share of w is then w / (w + the density wanted).
        `given_states` has the terms at one draw of the states, which only sets a tiny w.
        """
        log_w = {name: terms - _margin() for name, terms in given_states.items()}

        def total(log_w: Values) -> Array:
            return self._with_floors(values, data, log_w, lambda own: own.aligned(log_w[own.name]))

        found = {n: log_w[n] + jnp.log((1 - x) / x) for n, x in jax.grad(total)(log_w).items()}
        # A masked observation is known by a term of exactly 0.
        rounding = 8 * _margin() * jnp.finfo(jnp.result_type(float)).eps
        return {name: jnp.where(abs(x) < rounding, 0, x) for name, x in found.items()}

    def replicates(self, key: Array, values: Values, data: Tree, given_states: Values) -> Values:
        """A draw of each observation from the law whose density `held_out` gives."""
        pieces: dict[tuple[str, str], Piece] = {}
        self.log_density(values, data, lambda own: pieces.setdefault(own[:2], own).terms)
        log_w = {
            place: jnp.broadcast_to(
                own.aligned(given_states[own.name]) - _margin(), own.terms.shape
            )
            for place, own in pieces.items()
            if own.name in given_states
        }
        chances = jax.grad(
            lambda log_w: self._with_floors(values, data, given_states, lambda own: log_w[own[:2]])
        )(log_w)
        found: dict[str, list[Array]] = {name: [] for name in given_states}
        for (name, part), own_key in zip(log_w, jax.random.split(key, len(log_w)), strict=True):
            own, (first, second) = pieces[name, part], jax.random.split(own_key)
            entries = given_states[name].size // (len(given_states[name]) if part else 1)
            shape = len(own.terms) if part == "rest" else 1, -1, entries
            by_state = chances[name, part].reshape(shape).swapaxes(1, 2)
            chosen = _chosen(by_state, jax.random.uniform(first, by_state.shape[:2]))
            event = own.law.event_shape
            drawn = own.law.expand(own.terms.shape).sample(second).reshape(*shape, *event)
            index = chosen.reshape(len(chosen), 1, entries, *[1] * len(event))
            found[name].append(jnp.take_along_axis(drawn, index, 1).reshape(-1, *event))
        joined = {name: jnp.concatenate(parts) for name, parts in found.items()}
        return {n: x.reshape(given_states[n].shape + x.shape[1:]) for n, x in joined.items()}

    def log_likelihood(self, values: Values, data: Tree, names: Collection[str]) -> Array:
        """The joint log density of the named sites, given the others."""

        def without(own: Piece) -> Array:
            return jnp.zeros_like(own.terms) if own.name in names else own.terms

        return self.log_density(values, data) - self.log_density(values, data, without)

    def _with_floors(
        self, values: Values, data: Tree, names: Collection[str], log_w: Adjust
    ) -> Array:
        def adjust(own: Piece) -> Array:
            return jnp.logaddexp(own.terms, log_w(own)) if own.name in names else own.terms

        return self.log_density(values, data, adjust)

    def error_at(self, values: Values, data: Tree, states: Values) -> Array:
        """How far the enumerated model, held at `states`, is from the model run on those states.

        It is 0 if the model keeps NumPyro's rules for enumeration. Terms are bounded on both sides, so
        that impossible states are compared too.
        """
        weights = {name: self._fixing(name, states[name]) for name in self.summed}
        enumerated = self._weighted(weights, values, data, _bounded)
        lowest = self.lowest(values, data)
        plain = sites.run(
            self.model, data, {**values, **{n: states[n] + lowest[n] for n in states}}
        )
        counted = [s for n, s in plain.items() if s["type"] == "sample" and n not in self.ignored]
        return enumerated - sum(_bounded(_terms_of(site, site)).sum() for site in counted)

    def lowest(self, values: Values, data: Tree) -> dict[str, Array]:
        plain = sites.run(self.model, data, values)
        return {name: plain[name]["value"] for name in self.summed}

    def _weighted(
        self,
        weights: Values,
        values: Values,
        data: Tree,
        change: Callable[..., Array] = jnp.asarray,
    ) -> Array:
        """With a log weight, (*shape, states), added to each state of each summed entry."""

        def adjust(own: Piece) -> Array:
            if own.name not in weights:
                return change(own.terms)
            table = jax.vmap(own.aligned, -1, -1)(weights[own.name])
            index = jnp.expand_dims(own.states, range(own.terms.ndim - own.states.ndim))[..., None]
            return change(own.terms) + jnp.take_along_axis(table, index, -1)[..., 0]

        return self.log_density(values, data, adjust)

    def _fixing(self, name: str, states: Array) -> Array:
        return jnp.where(states[..., None] == np.arange(self.summed[name].states), 0.0, IMPOSSIBLE)

    def _turns(self) -> dict[str, np.ndarray]:
        """Sites in fewer plates go first. A chain is halved again and again, from its middle."""
        turns: dict[str, np.ndarray] = {}
        for plates in sorted({site.plates for site in self.summed.values()}):
            first = max((int(turn.max()) + 1 for turn in turns.values()), default=0)
            own = {name: site for name, site in self.summed.items() if site.plates == plates}
            chained = [name for name, site in own.items() if site.stepwise]
            for name in [name for name in own if name not in chained]:
                turns[name], first = np.full(own[name].shape, first), first + 1
            for index, name in enumerate(chained):
                steps, *rest = own[name].shape
                place = np.arange(1, steps + 1).reshape(-1, *[1] * len(rest))
                level = int(np.log2(steps)) - np.log2(place & -place).astype(int)
                turns[name] = np.broadcast_to(first + level * len(chained) + index, own[name].shape)
        return turns


class _Terms(numpyro.primitives.Messenger):
    """Shows NumPyro's enumeration each site as a factor with our terms. The model sees no change."""

    def __init__(
        self,
        model: Body,
        plan: Enumeration,
        plain: dict[str, Site],
        depth: int,
        adjust: Adjust | None,
    ) -> None:
        super().__init__(model)
        self.plan, self.plain, self.depth, self.adjust = plan, plain, depth, adjust

    def process_message(self, msg: Site) -> None:
        if msg["type"] != "sample":
            return
        name = sites.our_name(msg["name"].removeprefix(EARLIER))
        first, rest = msg["name"].startswith(EARLIER), bool(msg.get("_control_flow_done"))
        if name not in self.plain or msg["value"] is None:
            raise InputError(f"The scan of {name} has a history other than 1.")
        states = msg["value"]
        if name in self.plan.summed and not rest:
            # NumPyro enumerates from 0, wherever the support begins.
            msg["value"] = states + self.plain[name]["value"].ravel()[0]
        terms = jnp.broadcast_to(_smooth_terms_of(msg, self.plain[name]), sites.shape_of_terms(msg))
        if name in self.plan.ignored:
            terms = jnp.zeros_like(terms)
        elif self.adjust is not None:
            terms = self.adjust(
                Piece(name, "first" * first + "rest" * rest, msg["fn"], terms, states)
            )
        if not (first or rest or name in self.plan.summed):
            in_plates = {frame.dim for frame in msg["cond_indep_stack"]}
            others = [dim for dim in range(-min(self.depth, terms.ndim), 0) if dim not in in_plates]
            terms = terms.sum(others, keepdims=True)
        # Only the scan knows which axis is its steps.
        msg["names"] = rest and dict(msg["infer"]["dim_to_name"])
        msg["hidden"] = msg["fn"], msg["value"]
        msg.update(fn=distributions.Unit(terms), value=jnp.empty((*terms.shape, 0)), scale=None)

    def postprocess_message(self, msg: Site) -> None:
        if "hidden" in msg:
            msg["fn"], msg["value"] = msg.pop("hidden")


def _terms_of(site: Site, plain: Site) -> Array:
    terms, possible = sites.log_density_terms(
        site | {n: plain[n] for n in ("infer", "is_observed")}
    )
    return terms if possible is True else jnp.where(possible, terms, -jnp.inf)


def _smooth_terms_of(site: Site, plain: Site) -> Array:
    """A state that makes a count's rate exactly 0 would make all derivatives NaN, by 0 × ∞."""
    law, exact = site["fn"], _terms_of(site, plain)
    if sites.is_factor(site) or not law.support.is_discrete or law.has_enumerate_support:
        return exact

    def nudged(x: Array) -> Array:
        return x + math.exp(-_margin()) if jnp.result_type(x).kind == "f" else x

    terms = _terms_of(site | {"fn": jax.tree.map(nudged, law)}, plain)
    return jnp.where(jax.lax.stop_gradient(exact) > -jnp.inf, terms, -jnp.inf)


def _margin() -> float:
    """How far w lies below a term, in logs: negligible beside it, and still far from underflow."""
    return -0.45 * float(np.log(jnp.finfo(jnp.result_type(float)).tiny))


def _bounded(terms: Array) -> Array:
    return jnp.arcsinh(jnp.nan_to_num(terms, nan=-1e6).clip(-1e6, 1e6))


def _chosen(chances: Array, uniform: Array) -> Array:
    below = jnp.cumsum(chances, -1)
    return (below[..., :-1] <= uniform[..., None] * below[..., -1:]).sum(-1, dtype=np.int32)
