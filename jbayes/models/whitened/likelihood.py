"""The log likelihood of all chains and its gradient, in runs of records that stay in a CPU's cache.

`sums` has a (level, chain) array for each coefficient of each term that acts on the records. The
parameters `p` have chains last too, and may hold a `shift` of each trait's predictor.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jbayes.model.target import each_chain
from jbayes.models.core.records import COVARIATES, LIMITS, OUTCOMES, traits_of
from jbayes.models.predictor.terms import offset_of, rows_of
from jbayes.numerics.elimination import add_to_rows
from jbayes.numerics.elimination import rows_of as looked_up
from jbayes.numerics.lanes import map_lanes
from jbayes.numerics.records import Array, Tree, Values

# The fewest records × chains in one run. `map_lanes` adds up fewer in a slower way.
_RUN = 2**14


def over_chains(in_lanes: bool, function: Any, *args: Tree) -> Tree:
    several = jax.tree.leaves(args)[0].shape[-1] > 1
    return (map_lanes if in_lanes and several else each_chain)(function, *args)


def predictor(sums: list[Array], p: Values, data: Tree) -> Array:
    """The linear predictor without the markers, as (row, chain)."""
    return each_chain(functools.partial(_with_fixed, data), _effects(sums, p, data), p)


def value_and_grad(
    sums: list[Array], p: Values, data: Tree, genomic: Array, in_lanes: bool
) -> tuple[Array, list[Array], Values]:
    """`genomic` is None, or each record's genomic value for an sd_marker of 1."""
    family, count, chains = data["family"], len(rows_of(data).X), _chains(p)
    traits = traits_of(data)

    def add(found: Any, data: Tree, genomic: Array, counts: Array) -> Any:
        def log_likelihood(eta: Array, p: Values, genomic: Array) -> Array:
            eta = _with_fixed(data, eta if genomic is None else eta + p["sd_marker"] * genomic, p)
            return (
                counts * family.counted(family.log_kernel(data["known"] | p, eta, data), data)
            ).sum()

        both = jax.value_and_grad(log_likelihood, (0, 1))
        value, (slope, of_p) = over_chains(in_lanes, both, _effects(sums, p, data), p, genomic)
        totals, slope = list(found[1]), jnp.unstack(slope.reshape(-1, traits, chains), axis=1)
        for index, trait, level, z in _columns(data):
            totals[index] = add_to_rows(totals[index], level, z * slope[trait])
        return found[0] + value, totals, jax.tree.map(jnp.add, found[2], of_p)

    nothing = jnp.zeros(chains), *jax.tree.map(jnp.zeros_like, (sums, p))
    runs = count * chains // _RUN
    if not in_lanes or runs < 3:
        return add(nothing, data, genomic, 1.0)
    length = traits * -(-count // (runs * traits))

    def add_run(index: Array, found: Any) -> Any:
        # The last run ends with the records, so it may overlap the one before.
        start = jnp.minimum(index * length, count - length)

        def cut(tree: Tree, axis: int = 0) -> Tree:
            options: Any = {"axis": axis, "allow_negative_indices": False}
            return jax.tree.map(
                lambda x: jax.lax.dynamic_slice_in_dim(x, start, length, **options), tree
            )

        own = {n: cut(data[n], int(n in LIMITS)) for n in (*COVARIATES, *OUTCOMES) if n in data}
        counts = 1.0 * (start + jnp.arange(length) >= index * length)
        return add(found, data | own, cut(genomic), counts)

    return jax.lax.fori_loop(0, runs, add_run, nothing)


def _chains(p: Values) -> int:
    return jax.tree.leaves(p)[0].shape[-1]


def _columns(data: Tree) -> list[tuple[int, int, Array, Array]]:
    """An index of `sums`, a trait that it acts on, and each record's level and covariate there."""
    rows, traits, found = rows_of(data), traits_of(data), []
    links = [link for link in data["whitening"].links if link.finer < 0]
    first = 0
    for link in links:
        own = [(term, k) for term in link.terms for k in range(rows.Z[term].shape[1])]
        for index, trait in link.columns:
            term, k = own[index]
            level, z = rows.levels[term][trait::traits], rows.Z[term][trait::traits, k, None]
            level = level if level.ndim == 1 else level[:, k]
            found.append((first + index, trait, level, 1.0 if link.intercepts_only else z))
        first += len(own)
    return found


def _effects(sums: list[Array], p: Values, data: Tree) -> Array:
    count, traits = len(rows_of(data).X), traits_of(data)
    each = [jnp.zeros((count // traits, _chains(p)))] * traits
    for index, trait, level, z in _columns(data):
        each[trait] += z * looked_up(sums[index], level)
    return jnp.stack(each, axis=1).reshape(count, -1)


def _with_fixed(data: Tree, eta: Array, p: Values) -> Array:
    eta += rows_of(data).X @ (data["known"] | p)["beta"] + offset_of(data)
    return (eta.reshape(-1, len(p["shift"])) + p["shift"]).ravel() if "shift" in p else eta
