"""Blocked Gibbs sampling in each term's eigenbasis, with no factorisation during the run.

Each term is redrawn given its sum with the residuals, and then each pair of terms given their sum.
In the pair's basis that sum has independent entries, so the two sds are first updated with the
effects integrated out.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jbayes import random
from jbayes.model.target import Target, each_chain
from jbayes.models.core.density import UNSEEN, draw_unseen
from jbayes.models.predictor.terms import offset_of, rows_of
from jbayes.models.spectral.bases import Eigenbasis, Overlap, weights_of
from jbayes.models.spectral.variances import Squares, draw_sds
from jbayes.numerics import bits
from jbayes.numerics.products import column_sums, product, transposed_product
from jbayes.numerics.records import Array, Tree, Values
from jbayes.samplers.protocol import Clock, Cost, Info, Sampler


class SpectralState(NamedTuple):
    # The parameters, with each term's coordinates in place of its effects.
    values: dict[str, Array]


class Spectral(Sampler):
    def init(self, key: Array, theta: Array, target: Target) -> SpectralState:
        return SpectralState(in_coordinates(target.constrain(theta), target.data))

    def step(
        self, key: Array, state: SpectralState, target: Target, tuning: Tree, clock: Clock
    ) -> tuple[SpectralState, Info]:
        data = target.data
        return SpectralState(updated(key, state.values, data["y"][:, None], data)), {}

    def emit(self, key: Array, state: SpectralState, target: Target) -> Values:
        data, (first, second) = target.data, bits.split(key)
        p = with_effects(first, state.values, data)
        keys = bits.split(second, _chains(p))
        return p | each_chain(lambda key, one: draw_unseen(key, one, data), keys, p)

    def cost(self, target: Target) -> Cost:
        return Cost("nothing", len(target.data["y"]), 8, first_window=16)


def in_coordinates(p: Values, data: Tree) -> dict[str, Array]:
    found = {each.name: each.coordinates(p[each.name], data) for each in data["system"].bases}
    return {name: value for name, value in p.items() if name != UNSEEN} | found


def with_effects(key: Array, p: Values, data: Tree) -> dict[str, Array]:
    """The inverse of `in_coordinates`."""
    bases, known = data["system"].bases, _with_known(p, data)
    pairs = zip(bits.split(key, len(bases)), bases, strict=True)
    return {**p, **{b.name: b.effects(own, p[b.name], known[b.sd], data) for own, b in pairs}}


def predictor(p: Values, data: Tree) -> Array:
    """As (record, chain), with any offset."""
    p = _with_known(p, data)
    terms = sum(each.in_records(p[each.name]) for each in data["system"].bases)
    return _fixed_part(p, data) + terms


def updated(key: Array, values: Values, y: Array, data: Tree) -> dict[str, Array]:
    """One iteration. `y` is (record, chain or 1)."""
    p, bases, overlaps = _with_known(values, data), data["system"].bases, data["system"].overlaps
    keys = iter(bits.split(key, len(bases) + len(overlaps)))
    fits = {each.name: each.in_records(p[each.name]) for each in bases}
    for basis in bases:
        others = sum(fit for name, fit in fits.items() if name != basis.name)
        p = against_residuals(next(keys), p, basis, y - _fixed_part(p, data) - others, data)
        fits[basis.name] = basis.in_records(p[basis.name])
    for overlap in overlaps:
        p = between_terms(next(keys), p, overlap, data)
    return {name: p[name] for name in values}


def against_residuals(
    key: Array, p: Values, basis: Eigenbasis, rest: Array, data: Tree
) -> dict[str, Array]:
    """Updates a term's sd and sigma, then β and the term, given the term plus the residuals (`rest`)."""
    keys, weights, sizes = bits.split(key, 3), weights_of(data), basis.sizes[:, None]
    seen, outside = basis.rotated(rest, weights), (weights > 0).sum() - basis.rank
    counts = (basis.sizes > 0).astype(seen.dtype)
    squares = Squares(seen**2, counts, basis.sizes**2, jnp.ones_like(counts))
    left = product(weights[None], rest**2)[0] - column_sums(seen**2)
    p = draw_sds(keys[0], p, (basis.sd, "sigma"), squares.with_rest(left, outside, 0, 1), data)
    sd, sigma = p[basis.sd], p["sigma"]
    variances = (sizes * sd) ** 2 + sigma**2
    if basis.fixed.shape[1]:
        information = (
            transposed_product(basis.outside, jnp.sqrt(weights)[:, None] * rest) / sigma**2
        )
        information += transposed_product(basis.fixed, seen / variances)
        given = bits.split(keys[1], len(sd)), p["beta"], information, 1 / variances, sigma
        change = each_chain(lambda *own: _change_of_beta(own, basis, data), *given)
        p["beta"] += product(data["coordinates"].basis, change)
        seen -= product(basis.fixed, change)
    noise = sd * sigma * jax.lax.rsqrt(variances) * random.normal(keys[2], seen.shape)
    return p | {basis.name: jnp.where(sizes > 0, sizes * sd**2 / variances * seen + noise, 0)}


def between_terms(key: Array, p: Values, overlap: Overlap, data: Tree) -> dict[str, Array]:
    """Updates two terms' sds, and then the terms, given their sum in the records."""
    keys, bases = bits.split(key), [data["system"].bases[index] for index in overlap.terms]
    turns, shares = (overlap.first, overlap.second), (overlap.share, 1 - overlap.share)
    own = [transposed_product(turn, p[b.name]) for turn, b in zip(turns, bases, strict=True)]
    a, b = (jnp.sqrt(share)[:, None] for share in shares)
    total, counts = a * own[0] + b * own[1], (overlap.share > 0).astype(a.dtype)
    squares = Squares(total**2, counts, *shares)
    for index, basis in enumerate(bases):
        left = column_sums(p[basis.name] ** 2) - column_sums(own[index] ** 2)
        squares = squares.with_rest(left, basis.rank - counts.sum(), 1 - index, index)
    p = draw_sds(keys[0], p, (bases[0].sd, bases[1].sd), squares, data)
    first, second = (p[basis.sd] for basis in bases)
    variances = (a * first) ** 2 + (b * second) ** 2
    contrast = a * b * (first**2 - second**2) / variances * total
    contrast += first * second * jax.lax.rsqrt(variances) * random.normal(keys[1], total.shape)
    change = contrast - (b * own[0] - a * own[1])
    for basis, turn, part in zip(bases, turns, (b, -a), strict=True):
        p[basis.name] += product(turn, part * change)
    return p


def _change_of_beta(given: Tree, basis: Eigenbasis, data: Tree) -> Array:
    """One chain's draw of the change in β, with a term integrated out."""
    (key, beta, information, within, sigma), coordinates = given, data["coordinates"]
    precision = basis.outside.T @ basis.outside / sigma**2
    precision += basis.fixed.T @ (within[:, None] * basis.fixed)
    if data["beta_prior"] is not None:
        extra = coordinates.replace(centre=beta).prior_rows(data["beta_prior"])
        precision += extra[:, :-1].T @ extra[:, :-1]
        information += extra[:, -1] @ extra[:, :-1]
    return random.normal_from_precision(key, precision, information)


def _fixed_part(p: Values, data: Tree) -> Array:
    return jnp.asarray(offset_of(data))[..., None] + rows_of(data).X @ p["beta"]


def _with_known(p: Values, data: Tree) -> dict[str, Array]:
    ones = jnp.ones(_chains(p))
    return {**{name: jnp.asarray(x)[..., None] * ones for name, x in data["known"].items()}, **p}


def _chains(p: Values) -> int:
    return next(iter(p.values())).shape[-1]
