"""Whether a model's discrete sites have the conditional independence that enumeration assumes.

It is read from the traced code, so it holds at every state and every value of the parameters.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jbayes.model import checks
from jbayes.model.numpyro_bridge import sites
from jbayes.model.numpyro_bridge.sites import Body, Site
from jbayes.numerics import alignment, compat
from jbayes.numerics.alignment import MIXED
from jbayes.numerics.records import Tree, Values


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a site lies: its plates, with their axes counted from the end, and whether in a scan."""

    plates: dict[str, int]
    stepwise: bool

    @staticmethod
    def of(site: Site) -> "Place":
        plates = {frame.name: frame.dim for frame in site["cond_indep_stack"]}
        return Place(plates, bool(site.get("_control_flow_done")))


def first_coupling(
    model: Body, data: Tree, shapes: Values, discrete: Collection[str], ignored: Collection[str]
) -> str:
    """In words, the first way in which the entries of a `discrete` site are tied; "" if none."""
    places: dict[str, Place] = {}

    def terms(values: Values, data: Tree) -> Values:
        run = sites.run(model, data, values)
        counted = {n: s for n, s in run.items() if s["type"] == "sample" and n not in ignored}
        places.update({name: Place.of(site) for name, site in counted.items()})
        return {
            name: jnp.where(*sites.log_density_terms(s)[::-1], 0) for name, s in counted.items()
        }

    program = checks.trace_checked("The NumPyro model", terms, shapes, data).program
    jaxpr, names = program.jaxpr, sorted(places)

    def follow(name: str, stride: int, length: int) -> dict[Any, int]:
        given = {n: stride * (n == name) for n in shapes}, jax.tree.map(lambda _: 0, data)
        return alignment.strides(jaxpr, jax.tree.leaves(given), length)

    for name in discrete:
        shape, own = shapes[name].shape, places[name]
        for plate, axis in own.plates.items():
            if shape[axis] == 1:
                continue
            found = follow(name, alignment.stride_of(shape, axis), shape[axis])
            for other, stride in zip(names, alignment.read(found, jaxpr.outvars), strict=True):
                aligned = stride == alignment.stride_of(program.results[other].shape, axis)
                if stride and not (aligned and places[other].plates.get(plate) == axis):
                    return f"{other} is not seen to take {name} entry by entry in the plate {plate}"
        if own.stepwise:
            found = follow(name, MIXED, 1)
            for other, stride in zip(names, alignment.read(found, jaxpr.outvars), strict=True):
                if stride and not places[other].stepwise:
                    return f"{other} depends on {name}, and lies outside its scan"
            if _has_long_memory(jaxpr, found):
                return f"its scan keeps {name} for more than one step"
    return ""


def _has_long_memory(jaxpr: Any, reached: dict[Any, int]) -> bool:
    """Whether a scan passes on what it was passed of the site, or the site reaches a second scan."""
    scans = [e for e in jaxpr.eqns if e.primitive.name == "scan"]
    scans = [e for e in scans if any(alignment.read(reached, e.invars))]
    for scan in scans[:1]:
        (body,) = compat.inner_jaxprs(scan)
        carried = compat.carried(scan, body)
        held = dict(zip(carried, alignment.read(reached, scan.outvars), strict=False))
        inputs = [held.get(place, 0) for place in range(len(body.invars))]
        if any(alignment.results(body, inputs, 1)[: len(carried)]):
            return True
    return len(scans) > 1
