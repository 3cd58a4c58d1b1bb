"""Latent sites that stand for missing values. Their draws belong to the fitted rows alone."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions

from jbayes.errors import InputError
from jbayes.model.numpyro_bridge import sites
from jbayes.model.numpyro_bridge.arguments import Call, Path, nested
from jbayes.model.numpyro_bridge.dependence import Input, evaluated, names
from jbayes.model.numpyro_bridge.outline import Outline, outline
from jbayes.numerics.records import Array, Tree, Values


class Gaps(NamedTuple):
    """Where the entries of a latent site without a prior go in an observed site."""

    site: str
    shape: tuple[int, ...]
    entries: np.ndarray
    places: np.ndarray


def hosts(fitted: Outline) -> dict[str, str]:
    """For each latent site without a prior that fills gaps in an observed site, that site."""
    return {
        latent: name
        for name, node in fitted.items()
        if node.kind == "observed"
        for latent in sorted(names(node.value, "latent"))
        if fitted[latent].has_no_prior
    }


def with_priors(
    call: Call, data: Tree, values: Values, fitted: Outline, changed: Mapping[Path, np.ndarray]
) -> set[str]:
    """Latent sites with an entry for each NaN, or each entry, of an argument that has NaNs."""
    found = set()
    for path, array in changed.items():
        gaps = np.isnan(array)
        if not gaps.any() or gaps.all():
            continue
        itself = Input("argument", path)
        alongside = [names(node.law, "latent") for node in fitted.values() if itself in node.law]
        found |= {n for n in set().union(*alongside) if fitted[n].shape == array.shape}
        # A site may have the size of the gaps by chance, so see whether it grows with them.
        alike = [n for n in values if math.prod(fitted[n].shape) == gaps.sum()]
        if alike and (wider := _with_another_gap(call, data, values, path, array)):
            found |= {n for n in alike if n in wider and wider[n].shape != fitted[n].shape}
    return found


def located(
    call: Call,
    data: Tree,
    values: Values,
    redraw: Collection[str],
    nodes: Outline,
    filling: dict[str, str],
) -> dict[str, Gaps]:
    """Finds the places by putting marked numbers in. `filling` is a part of `hosts`."""
    found = {}
    for latent, name in filling.items():
        shape = nodes[latent].shape
        count, others = math.prod(shape), filling.keys() - {latent}

        def observations(marks: Array, values: Values, data: Tree) -> Array:
            given = {**values, latent: marks.reshape(shape)}  # noqa: B023
            site = sites.run(call, data, given, jax.random.key(0), redraw, others)[name]  # noqa: B023
            return (
                jnp.ravel(site["value"]) if _entries_are_independent(site) else jnp.nan * marks[:1]
            )

        first, second = (
            evaluated(observations, start + np.arange(float(count)), values, data)
            for start in (1, 1 + count)
        )
        places = np.flatnonzero(first != second)
        marked = np.isin(first[places], 1 + np.arange(count)) & (second - first == count)[places]
        if not marked.all() or Input("latent", latent) in nodes[name].law:
            raise InputError(
                f"{latent} stands for missing values of {name}, which cannot be drawn entry by entry "
                f"for new rows. Pass complete rows, or give {latent} the distribution of those "
                f"values and draw it with redraw=[{latent!r}]."
            )
        found[latent] = Gaps(name, shape, first[places].astype(int) - 1, places)
    return found


def filled(
    call: Call,
    data: Tree,
    values: Values,
    key: Array,
    redraw: Collection[str],
    gaps: dict[str, Gaps],
) -> dict[str, Array]:
    """`values`, with each gap drawn from its observed site. A run with `key` draws all else alike."""
    values = {**values, **{latent: jnp.ones(each.shape) for latent, each in gaps.items()}}
    for number, (latent, each) in enumerate(gaps.items()):
        site = sites.run(call, data, values, key, redraw)[each.site]
        drawn = sites.law_of_each(site).sample(jax.random.fold_in(key, 2**30 + number)).ravel()
        entries = jnp.ravel(values[latent]).at[each.entries].set(drawn[each.places])
        values[latent] = entries.reshape(each.shape)
    return values


def _entries_are_independent(site: sites.Site) -> bool:
    law = sites.bare(site["fn"])
    while isinstance(law, distributions.Independent):
        law = sites.bare(law.base_dist)
    return not law.event_shape


def _with_another_gap(
    call: Call, data: Tree, values: Values, path: Path, array: np.ndarray
) -> Outline | None:
    wider = array.copy()
    wider.flat[np.argmin(np.isnan(array))] = np.nan
    try:
        return outline(call.replacing(nested({path: wider})), data, {}, blank=values)
    except InputError:
        return None
