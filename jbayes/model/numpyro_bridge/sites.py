"""Running a NumPyro model and reading its sites."""

import contextlib
import functools
import math
import traceback
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from numpyro import distributions, handlers
from numpyro.distributions import constraints

from jbayes.errors import InputError, listing
from jbayes.model import supports
from jbayes.model.sited import numpyro_turn
from jbayes.numerics import compat
from jbayes.numerics.records import Array, Tree, Values

Site = dict[str, Any]
Body = Callable[[Tree], Any]

# What `_Watch` notes among a site's `infer` options.
MASKED_AS, REVERSED = "jbayes: obs_mask of", "jbayes: reversed"
_AGAIN = ", drawn again"
_WRAPPERS = (distributions.ExpandedDistribution, distributions.MaskedDistribution)


def run(
    model: Body,
    data: Tree,
    values: Values,
    key: Array = None,
    redraw: Collection[str] = (),
    blank: Collection[str] = (),
    free: Values | None = None,
) -> dict[str, Site]:
    """The sites, with `values` put in. Other latent sites are drawn with `key`, or merely valid.

    The observed sites in `redraw` are drawn too. Those in `blank` are merely valid even with a key.
    `free` gives sites of a scan on the unconstrained scale, a row for each step.
    """
    watch = _Watch(model, values, redraw, blank if key is not None else None, free or {})
    filled = with_values(watch, values)
    with numpyro_turn:
        found = handlers.trace(filled if key is None else handlers.seed(filled, key)).get_trace(
            data
        )
    sites = {our_name(name): site for name, site in found.items()}
    if lost := watch.filled - latent(sites).keys():
        raise InputError(
            f"A handler outside a scan or cond renames or replaces the site {listing(lost)} in it, "
            "so NumPyro cannot give that site a value. Move the handler inside."
        )
    return sites


def draw(
    model: Body,
    data: Tree,
    values: Values,
    key: Array,
    redraw: Collection[str],
    names: Mapping[str, str],
    again: Collection[str],
) -> dict[str, Array]:
    """NumPyro's predictive draw of each site. `names` has NumPyro's names for them.

    A site in `again` keeps its observation for the sites after it, and is then drawn.
    """

    def extended() -> None:
        with handlers.trace() as sites:
            _Watch(model, values, redraw, (), {})(data)
        for name in again:
            numpyro.sample(names[name] + _AGAIN, law_of_each(sites[names[name]]))

    wanted = {name: theirs + _AGAIN * (name in again) for name, theirs in names.items()}
    posterior = {names[name]: value[None] for name, value in values.items()}
    predictive = numpyro.infer.Predictive(
        extended, posterior, num_samples=1, return_sites=list(wanted.values())
    )
    with numpyro_turn:
        drawn = predictive(key)
    return {name: drawn[theirs][0] for name, theirs in wanted.items()}


def log_likelihoods(model: Body, data: Tree, values: Values) -> dict[str, Array]:
    """NumPyro's pointwise terms for each observed site and factor. They ignore `scale`."""
    with numpyro_turn:
        terms = numpyro.infer.log_likelihood(with_values(model, values), {}, data, batch_ndims=0)
    return {our_name(name): value for name, value in terms.items()}


def with_values(model: Body, values: Values) -> Body:
    return handlers.substitute(model, substitute_fn=functools.partial(_value_in, values))


class _Watch(numpyro.primitives.Messenger):
    """Sees each site after the model's own handlers have, at each step of a scan too."""

    def __init__(
        self,
        model: Body,
        values: Values,
        redraw: Collection[str],
        blank: Collection[str] | None,
        free: Values,
    ) -> None:
        super().__init__(model)
        self.values, self.redraw, self.blank, self.free = values, redraw, blank, free
        self.filled: set[str] = set()
        self._wholes: dict[str, Array] = {}

    def process_message(self, msg: Site) -> None:
        _refuse_unsupported(msg)
        if msg["type"] == "control_flow":
            visit = self._visit
            if msg["fn"].__name__ == "scan_wrapper":
                *_, xs, length, reverse = msg["args"]
                steps = len(jax.tree.leaves(xs)[0]) if length is None else length
                visit = functools.partial(visit, steps=steps, reverse=reverse)
                if self.blank is None:
                    msg["kwargs"]["substitute_stack"].insert(0, _refusal_to_forecast(msg, steps))
            msg["kwargs"]["substitute_stack"].append(("substitute", visit))
        elif msg["type"] == "deterministic":
            msg["value"] = self._wholes.get(our_name(msg["name"]), msg["value"])
        elif not msg.get("_control_flow_done") and (value := self._visit(msg)) is not None:
            msg["value"] = value

    def postprocess_message(self, msg: Site) -> None:
        # Once both parts under `obs_mask` are drawn, the mask has nothing to choose between.
        stem = msg.get("infer", {}).get(MASKED_AS)
        if (
            stem
            and stem not in self._wholes
            and {f"{stem}_observed", f"{stem}_unobserved"} <= {*self.redraw}
        ):
            self._wholes[stem] = msg["value"]

    def _visit(self, site: Site, steps: int | None = None, reverse: bool = False) -> Array | None:
        if site["type"] != "sample":
            return None
        name = our_name(site["name"])
        site["infer"] = site["infer"] | {MASKED_AS: _masked_as(name), REVERSED: reverse}
        if name in self.redraw:
            site["fn"], site["value"], site["is_observed"] = law_of_each(site), None, False
            if site["kwargs"]["rng_key"] is None:
                site["kwargs"]["rng_key"] = numpyro.prng_key()
        if site["value"] is not None:
            return None
        shape = site["fn"].shape(site["kwargs"].get("sample_shape") or ())
        if name in self.values:
            _require_room(name, jnp.shape(self.values[name]), shape, steps)
        if name in self.values or (self.blank is not None and name not in self.blank):
            return None
        self.filled.add(name)
        if site["fn"].support.is_discrete:
            return jnp.asarray(site["fn"].support.feasible_like(jnp.zeros(shape, int)), int)
        bijection = distributions.biject_to(site["fn"].support)
        if name in self.free:
            return bijection(self.free[name][site["infer"]["_scan_current_index"]])
        return bijection(jnp.zeros(bijection.inverse_shape(shape)))


def latent(sites: dict[str, Site]) -> dict[str, Site]:
    return {n: s for n, s in sites.items() if s["type"] == "sample" and not s["is_observed"]}


def is_factor(site: Site) -> bool:
    return site["type"] == "sample" and site["is_observed"] and "is_auxiliary" in site["infer"]


def observed(sites: dict[str, Site]) -> dict[str, Site]:
    """Observations, without the sites that `numpyro.factor` makes."""
    return {n: s for n, s in sites.items() if s.get("is_observed") and not is_factor(s)}


def law_of_each(site: Site) -> Any:
    """The site's distribution, with an entry for each of its observations."""
    if site["value"] is not None:
        # Observations that the model holds itself may be for other rows than the present ones.
        with contextlib.suppress(ValueError):
            return site["fn"].expand(shape_of_terms(site))
    return site["fn"]


def shape_of_terms(site: Site) -> tuple[int, ...]:
    return jnp.broadcast_shapes(_batch_shape(site), site["fn"].batch_shape)


def require_matching_shape(name: str, site: Site) -> None:
    """A column of observations against a vector of means would pair each with every other."""
    given, batch = _batch_shape(site), tuple(site["fn"].batch_shape)
    if math.prod(jnp.broadcast_shapes(given, batch)) > max(math.prod(given), math.prod(batch)):
        raise InputError(
            f"The site {name} has observations of shape {given} and a distribution of shape "
            f"{batch}, so each observation would count many times. Give them one shape."
        )


def log_prob(site: Site, scaled: bool = True) -> Array:
    terms = site["fn"].log_prob(site["value"])
    return site["scale"] * terms if scaled and site["scale"] is not None else terms


def log_density_terms(site: Site) -> tuple[Array, Array]:
    """The site's terms in the posterior, and whether each value is possible, or simply True."""
    law, value, terms = site["fn"], site["value"], log_prob(site)
    if site["is_observed"]:
        return terms, True if is_factor(site) else is_possible(law, value)
    if site["infer"].get(MASKED_AS):
        # `obs_mask` makes a latent for each observed entry too, which is unused and has no prior.
        # Giving those the site's own law changes no other marginal, and makes the posterior proper.
        terms += bare(law).log_prob(value) - law.log_prob(value)
    # In a Gibbs sweep another block may move this site's bounds past its value.
    moves = any(compat.is_tracer(bound) for bound in jax.tree.leaves(law.support))
    return terms, law.support(value) if moves else True


def is_possible(law: Any, value: Array) -> Array:
    """Whether each unmasked observation is in the support, which NumPyro checks only if told to."""
    if isinstance(law, distributions.MaskedDistribution):
        return is_possible(law.base_dist, value) | jnp.logical_not(law._mask)
    if isinstance(law, distributions.ExpandedDistribution):
        return is_possible(law.base_dist, value)
    if isinstance(law, distributions.Independent):
        each = is_possible(law.base_dist, value)
        return jnp.all(each, tuple(range(-min(law.reinterpreted_batch_ndims, jnp.ndim(each)), 0)))
    support = law.support
    if support is None or constraints.is_dependent(support):
        return True
    if supports.innermost(support) is constraints.real:
        return True
    # validate_args=False is how one asks for fractional counts, or a value on a fixed bound.
    waived = distributions.Distribution._validate_args and not law._validate_args
    moves = any(compat.is_tracer(bound) for bound in jax.tree.leaves(support))
    return True if waived and (support.is_discrete or not moves) else support(jnp.asarray(value))


def mask_of(site: Site) -> Array:
    """Which of the site's terms count."""
    law, mask = site["fn"], jnp.ones(shape_of_terms(site), bool)
    while isinstance(law, _WRAPPERS):
        law, mask = law.base_dist, mask & getattr(law, "_mask", True)
    return mask


def has_no_prior(site: Site) -> bool:
    """As a missing value has, which gets its density from the observed site that it is put in."""
    law = site["fn"]
    while hasattr(law, "base_dist"):
        if getattr(law, "_mask", None) is False:
            return True
        law = law.base_dist
    return isinstance(law, distributions.ImproperUniform)


def bare(law: Any) -> Any:
    while isinstance(law, _WRAPPERS):
        law = law.base_dist
    return law


def our_name(name: str) -> str:
    return name.replace("/", ".")


def _value_in(values: Values, site: Site) -> Array | None:
    return values.get(our_name(site["name"])) if site["type"] == "sample" else None


def _batch_shape(site: Site) -> tuple[int, ...]:
    return jnp.shape(site["value"])[: jnp.ndim(site["value"]) - site["fn"].event_dim]


def _masked_as(name: str) -> str | None:
    """For the two sites that `obs_mask` makes of one, its name. A user's own can look the same."""
    stem, _, ending = name.rpartition("_")
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return stem if ending in ("observed", "unobserved") and "_masked_observe" in callers else None


def _require_room(
    name: str, fitted: tuple[int, ...], shape: tuple[int, ...], steps: int | None
) -> None:
    """A scan may go on past the fitted steps. Nothing else can take draws of another shape."""
    if fitted != shape if steps is None else fitted[1:] != shape or fitted[0] > steps:
        raise InputError(
            f"The draws of {name} have the shape {fitted}, and these arguments give it the shape "
            f"{shape if steps is None else (steps, *shape)}. For new groups or rows, draw it "
            f"afresh with redraw=[{name!r}]; for the fitted ones, keep its size."
        )


def _refusal_to_forecast(scan: Site, steps: int) -> tuple[str, Callable[[Site], None]]:
    """A handler for the steps of a scan that has no key to draw any with."""
    handed = [given for _, given in scan["kwargs"]["substitute_stack"] if isinstance(given, dict)]

    def refuse(site: Site) -> None:
        for shape in (jnp.shape(given[site["name"]]) for given in handed if site["name"] in given):
            if len(shape) > len(site["fn"].shape()) and shape[0] < steps:
                raise InputError(
                    f"The scan has {steps} steps, but {shape[0]} observations of {site['name']}. "
                    "Fit the observed steps alone, and forecast with fit.predict."
                )

    return "substitute", refuse


def _refuse_unsupported(site: Site) -> None:
    if site["type"] in ("param", "mutable"):
        raise InputError(
            f"The site {site['name']} is a numpyro.{site['type']}, which has no posterior. "
            "Give it a prior with numpyro.sample, or make it a constant."
        )
    if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
        raise InputError(
            f"The plate {site['name']} subsamples, which MCMC cannot do. Use all the data."
        )
