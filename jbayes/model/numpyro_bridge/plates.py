"""The names of a site's axes, from the plates that it is in."""

import collections

import jax.numpy as jnp

from jbayes.model.numpyro_bridge import sites
from jbayes.model.numpyro_bridge.sites import Site
from jbayes.model.space import RESERVED


def axes_of(run: dict[str, Site]) -> dict[str, tuple[str, ...]]:
    """A plate names no axis if its name is taken, or if it has several sizes."""
    frames = [frame for site in run.values() for frame in site.get("cond_indep_stack", ())]
    sizes = collections.Counter(name for name, _ in {(f.name, f.size) for f in frames})
    usable = {
        n for n, count in sizes.items() if count == 1 and sites.our_name(n) not in (*run, *RESERVED)
    }
    return {name: axes for name, site in run.items() if (axes := _axis_names(name, site, usable))}


def _axis_names(name: str, site: Site, usable: set[str]) -> tuple[str, ...] | None:
    """None if no plate names any."""
    frames = {
        frame.dim: frame
        for frame in site.get("cond_indep_stack", ())
        if frame.dim and frame.name in usable
    }
    if not frames or not hasattr(site["value"], "shape"):
        return None
    own = jnp.shape(site["value"])
    # A deterministic site does not say which axes are its own, so the sizes must.
    places = [len(own) - site["fn"].event_dim] if site["type"] == "sample" else range(len(own) + 1)
    fitting = [
        n for n in places if all(n + d >= 0 and own[n + d] == f.size for d, f in frames.items())
    ]
    if len(fitting) != 1:
        return None
    named = {fitting[0] + dim: sites.our_name(frame.name) for dim, frame in frames.items()}
    return tuple(named.get(axis, f"{name}_dim_{axis}") for axis in range(len(own)))
