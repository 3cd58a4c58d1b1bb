"""Running a NumPyro model and reading its sites."""

import math
from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp

from jbayes.errors import InputError
from jbayes.model import supports
from jbayes.model.supports import Support
from jbayes.numerics.records import Array, Tree, Values

Site = dict[str, Any]


def run(
    model: Callable[[Tree], Any],
    data: Tree,
    values: Values,
    key: Array = None,
    redraw: Collection[str] = (),
) -> dict[str, Site]:
    """The sites, with `values` put in. Other latent sites are drawn with `key`, or merely valid."""
    from numpyro import distributions, handlers

    def fill(site: Site) -> Array | None:
        _refuse_unsupported(site)
        if site["type"] != "sample":
            return None
        if (name := _our_name(site["name"])) in redraw:
            if site["value"] is not None:
                batch = _batch_shape(site)
                site["fn"] = site["fn"].expand(jnp.broadcast_shapes(batch, site["fn"].batch_shape))
            site["value"], site["is_observed"] = None, False
        if site["value"] is not None or (key is not None and name not in values):
            return None
        if name in values:
            return values[name]
        if site["fn"].support.is_discrete:
            raise InputError(
                f"The site {name} is a discrete latent variable, which from_numpyro cannot handle. "
                "Sum it out (dist.MixtureSameFamily does), or write a jb.Model with jb.integer."
            )
        bijection = distributions.biject_to(site["fn"].support)
        shape = site["fn"].shape(site["kwargs"].get("sample_shape") or ())
        return bijection(jnp.zeros(bijection.inverse_shape(shape)))

    # NumPyro's `scan` hands a dict of values to its steps, slice by slice.
    stacked = {name.replace(".", "/"): v for name, v in values.items()} | dict(values)
    filled = handlers.substitute(handlers.substitute(model, data=stacked), substitute_fn=fill)
    seeded = filled if key is None else handlers.seed(filled, key)
    return {_our_name(name): site for name, site in handlers.trace(seeded).get_trace(data).items()}


def latent(sites: dict[str, Site]) -> dict[str, Site]:
    return {n: s for n, s in sites.items() if s["type"] == "sample" and not s["is_observed"]}


def observed(sites: dict[str, Site]) -> dict[str, Site]:
    """Observations, without the sites that `numpyro.factor` makes."""
    return {
        name: site
        for name, site in sites.items()
        if site["type"] == "sample"
        and site["is_observed"]
        and not site["infer"].get("is_auxiliary")
    }


def require_matching_shape(name: str, site: Site) -> None:
    """A column of observations against a vector of means would pair each with every other."""
    given, batch = _batch_shape(site), tuple(site["fn"].batch_shape)
    if math.prod(jnp.broadcast_shapes(given, batch)) > max(math.prod(given), math.prod(batch)):
        raise InputError(
            f"The site {name} has observations of shape {given} and a distribution of shape "
            f"{batch}, so each observation would count many times. Give them one shape."
        )


def _batch_shape(site: Site) -> tuple[int, ...]:
    return jnp.shape(site["value"])[: jnp.ndim(site["value"]) - site["fn"].event_dim]


def log_prob(site: Site) -> Array:
    terms = site["fn"].log_prob(site["value"])
    return terms if site["scale"] is None else site["scale"] * terms


def log_prob_of_spare_entries(site: Site) -> Array:
    """`obs_mask` makes a latent for each observed entry too, which is unused and has no prior.

    Giving those the site's own law changes no other marginal, and makes the posterior proper.
    """
    from numpyro.distributions import ExpandedDistribution, MaskedDistribution

    law = site["fn"]
    while isinstance(law, ExpandedDistribution | MaskedDistribution):
        law = law.base_dist
    return law.log_prob(site["value"]) - site["fn"].log_prob(site["value"])


def support_of(site: Site) -> Support:
    from numpyro.distributions import constraints

    constraint, shape = site["fn"].support, jnp.shape(site["value"])
    plain = supports.innermost(constraint)
    if plain is constraints.real:
        return supports.real(*shape)
    if plain is constraints.positive:
        return supports.positive(*shape)
    return supports.from_constraint(constraint, shape, f"{type(plain).__name__.strip('_')}{shape}")


def _our_name(name: str) -> str:
    return name.replace("/", ".")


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
