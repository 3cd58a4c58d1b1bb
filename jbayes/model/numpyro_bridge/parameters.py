"""The supports of a NumPyro model's latent sites, which the data and other sites may move."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from jbayes.errors import InputError, listing
from jbayes.model import supports
from jbayes.model.numpyro_bridge import dependence, sites
from jbayes.model.numpyro_bridge.discrete import Discrete
from jbayes.model.numpyro_bridge.sites import Body, Site
from jbayes.model.space import Dependent
from jbayes.model.supports import Support
from jbayes.numerics import compat
from jbayes.numerics.records import Array, Tree, Values
from jbayes.numerics.tracing import Traced, trace


class Stepwise(Support):
    """The support of a site in a scan, which the site's own earlier steps move.

    Each step is transformed before the next one's bounds are found, so the Jacobian is triangular.
    """

    # Each gives the bounds of all steps, for (the site's entries, earlier parameters, data).
    for_free: Traced
    for_value: Traced
    given: tuple[Values, Tree]

    def constrain(self, free: Array) -> tuple[Array, Array]:
        return self.for_free(free, *self.given).constrain(free)

    def unconstrain(self, value: Array) -> Array:
        return self.for_value(value, *self.given).unconstrain(value)


def declared(model: Body, name: str, site: Site) -> Support:
    """The site's support, from a run on traced data."""
    if site["infer"].get(sites.REVERSED):
        raise InputError(
            f"The site {name} is latent in a scan with reverse=True, where NumPyro takes its "
            "values in one order and returns them in the other. Reverse the inputs instead."
        )
    if site["fn"].support.is_discrete:
        return Discrete.of(site).support
    support = _of(site)
    if not any(compat.is_tracer(leaf) for leaf in jax.tree.leaves(support)):
        return support
    like = jax.tree.map(lambda leaf: np.zeros(np.shape(leaf)), support)
    return Dependent(support.shape, like, functools.partial(_resolved, model, name))


def in_order(model: Body, found: dict[str, Support], data: Tree) -> dict[str, Support]:
    """Each support after the sites that move it. In a scan those may be declared later."""
    moving = {name: each for name, each in found.items() if isinstance(each, Dependent)}
    if not moving:
        return found

    def bounds(_: Array, values: Values, data: Tree) -> Tree:
        run = sites.run(model, data, values)
        return {name: jax.tree.leaves(_of(run[name])) for name in moving}

    shapes = {name: jax.ShapeDtypeStruct(each.shape, each.dtype) for name, each in found.items()}
    needs: dict[str, set[str]] = {name: set() for name in found}
    for name, inputs in dependence.inputs_of(bounds, shapes, data).items():
        needs[name] = dependence.names(frozenset().union(*inputs), "latent")
    ordered: dict[str, Support] = {}
    while waiting := [name for name in found if name not in ordered]:
        name = next((n for n in waiting if needs[n] - {n} <= ordered.keys()), "")
        if not name:
            raise InputError(
                f"The sites {listing(waiting)} move each other's bounds from step to step of a "
                "scan. Sample one of them on a fixed range, and rescale it in the model."
            )
        ordered[name] = found[name]
        if name in needs[name]:
            resolve = functools.partial(_stepwise, model, name, moving[name].like)
            ordered[name] = moving[name].replace(resolve=resolve)
    return ordered


def _of(site: Site) -> Support:
    constraint, shape = site["fn"].support, jnp.shape(site["value"])
    plain = supports.innermost(constraint)
    if plain is constraints.real:
        return supports.real(*shape)
    if plain is constraints.positive:
        return supports.positive(*shape)
    return supports.from_constraint(constraint, shape, f"{type(plain).__name__.strip('_')}{shape}")


def _resolved(model: Body, name: str, values: Values, data: Tree) -> Support:
    return _of(sites.run(model, data, values)[name])


def _stepwise(model: Body, name: str, like: Any, values: Values, data: Tree) -> Stepwise:
    def for_free(free: Array, values: Values, data: Tree) -> Support:
        return _of(sites.run(model, data, values, free={name: free.reshape(like.free_shape)})[name])

    def for_value(value: Array, values: Values, data: Tree) -> Support:
        return _resolved(model, name, {**values, name: value}, data)

    given = {other: value for other, value in values.items() if other != name}, data
    free, value = (jax.ShapeDtypeStruct(shape, like.dtype) for shape in ((like.size,), like.shape))
    return Stepwise(
        like.shape, trace(for_free, free, *given), trace(for_value, value, *given), given
    )
