"""A rejection-free sampler over models: a Markov jump process, observed at fixed times.

The swept Gram matrix gives the posterior of every neighbour of a model at once. A term enters or
leaves at the rate min(1, posterior ratio). Each term that is in is also swapped, at a fixed rate,
for one drawn by Gibbs from those outside and itself, which lets close substitutes trade places.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes import random
from jbayes.model.target import Target
from jbayes.models.averaging.space import LEAST_PIVOT, ModelSpace
from jbayes.numerics.records import Array, Tree, Values
from jbayes.samplers.protocol import Clock, Combinator, Cost, Info, chains_a_core

_SWAP_RATE = 0.25
# The time between draws. In one unit each term has about one chance to enter or leave.
_DURATION = 16.0
# Chains take long to shed many useless columns, and hold up the others meanwhile.
_WIDEST_START = 40


class ModelState(NamedTuple):
    included: Array
    # Each term's probability given the others, averaged over time since the last draw.
    inclusion: Array


class Position(NamedTuple):
    """One chain's model, and the Gram matrix with that model's columns swept."""

    included: Array
    swept: Array


class ModelWalk(Combinator):
    """For a model whose data are a `ModelSpace`."""

    def cost(self, target: Target) -> Cost:
        return Cost("nothing", target.data.gram.size, chains_a_core(target.size))

    def init(self, key: Array, theta: Array, target: Target) -> ModelState:
        keys = random.split(key, theta.shape[-1])
        included = jax.vmap(_random_model, (0, None))(keys, target.data).T
        return ModelState(included, included.astype(float))

    def step(
        self, key: Array, state: ModelState, target: Target, tuning: Tree, clock: Clock
    ) -> tuple[ModelState, Info]:
        included, inclusion = _run(key, state.included.T, target.data)
        return ModelState(included.T, inclusion.T), {}

    def emit(self, key: Array, state: ModelState, target: Target) -> Values:
        return {"included": state.included.astype(int), "inclusion": state.inclusion}

    def auxiliary(self, target: Target) -> dict[str, Any]:
        return {"inclusion": jax.ShapeDtypeStruct((target.size,), jnp.result_type(float))}


def _run(key: Array, included: Array, space: ModelSpace) -> tuple[Array, Array]:
    """Chains are on the first axis. The matrices are swept afresh, so rounding cannot build up."""
    chains, terms = included.shape
    flip, neighbours = jax.vmap(_flip, (0, 0, 0, None)), jax.vmap(_log_ratios, (0, None))
    order, sizes = jnp.argsort(~included, axis=1), included.sum(1)
    empty = Position(
        jnp.zeros_like(included), jnp.broadcast_to(space.gram, (chains, *space.gram.shape))
    )
    start = jax.lax.fori_loop(
        0, sizes.max(), lambda i, at: flip(at, order[:, i], i < sizes, space), empty
    )

    def jump(carry: Any) -> Any:
        count, at, left, swapping, total = carry
        logs, uniforms = neighbours(at, space), random.uniform(key, (3, chains), stream=count)
        outside = jnp.where(at.included, -jnp.inf, logs)
        # In the middle of a swap the weights are those of Gibbs, and no time passes.
        odds = jnp.exp(
            jnp.where(swapping[:, None], outside - outside.max(1, keepdims=True), -jnp.abs(logs))
        )
        flips = jnp.where(swapping[:, None] | (logs < 0), odds, 1.0)
        rates = flips + _SWAP_RATE * (at.included & ~swapping[:, None])
        cumulative = rates @ jnp.triu(jnp.ones((terms, terms)))
        wait = jnp.where(swapping, 0.0, -jnp.log(uniforms[0]) / cumulative[:, -1])
        held = jnp.where(at.included == (logs < 0), 1.0, odds) / (1 + odds)
        total += jnp.where(swapping[:, None], 0.0, jnp.minimum(wait, left)[:, None] * held)
        moves = swapping | (wait < left)
        term = (cumulative[:, :-1] < uniforms[1][:, None] * cumulative[:, -1:]).sum(1)
        own = jnp.arange(chains), term
        swapping = moves & (uniforms[2] * rates[own] > flips[own])
        return count + 1, flip(at, term, moves, space), jnp.maximum(left - wait, 0), swapping, total

    carry = (
        jnp.uint32(0),
        start,
        jnp.full(chains, _DURATION),
        jnp.zeros(chains, bool),
        jnp.zeros(included.shape),
    )
    _, end, _, _, total = jax.lax.while_loop(lambda c: (c[2] > 0).any(), jump, carry)
    return end.included, total / _DURATION


def _random_model(key: Array, space: ModelSpace) -> Array:
    """Anything from the empty model to a large one, so that chains start far apart."""
    terms, widths = len(space.widths), jnp.array(space.widths)
    order, share = jax.random.permutation(key, terms), random.uniform(key)
    room = share * jnp.minimum(min(sum(space.widths), _WIDEST_START), space.score.df / 2)

    def add(index: Array, at: Position) -> Position:
        term = order[index]
        fits = widths @ at.included + widths[term] <= room
        return _flip(at, term, fits & (_log_ratios(at, space)[term] > -jnp.inf), space)

    return jax.lax.fori_loop(0, terms, add, Position(jnp.zeros(terms, bool), space.gram)).included


def _log_ratios(at: Position, space: ModelSpace) -> Array:
    """The log posterior of each model that differs by one term, over that of this one."""
    widths, swept = np.array(space.widths), at.swept
    starts, changes = widths.cumsum() - widths, []
    for width in dict.fromkeys(space.widths):
        alike = np.flatnonzero(widths == width)
        sign, columns = 1 - 2 * at.included[alike], starts[alike, None] + np.arange(width)
        if width == 1:
            own = slice(columns[0, 0], columns[-1, 0] + 1)
            pivots = sign * jnp.diagonal(swept)[own]
            explained = swept[-1, own] ** 2 / pivots
        else:
            root = jnp.linalg.cholesky(
                sign[:, None, None] * swept[columns[..., None], columns[:, None]]
            )
            effects = jax.scipy.linalg.solve_triangular(
                root, swept[-1, columns][..., None], lower=True
            )
            pivots, explained = jnp.diagonal(root, 0, 1, 2).min(1) ** 2, (effects**2).sum((1, 2))
        changes.append(jnp.where(pivots > LEAST_PIVOT, -sign * explained, jnp.inf))
    signs = jnp.append(1 - 2 * at.included, 0)
    logs = space.log_posterior(
        at.included.sum() + signs,
        (widths * at.included).sum() + signs * np.append(widths, 0),
        swept[-1, -1] + jnp.concatenate([*changes, jnp.zeros(1)]),
        jnp,
    )
    return logs[:-1] - logs[-1]


def _flip(at: Position, term: Array, wanted: Array, space: ModelSpace) -> Position:
    """Take a term in or out, if `wanted`."""
    widths = jnp.array(space.widths)
    if max(space.widths) == 1:
        swept = _sweep(at.swept, term, wanted)
    else:
        first, count = (widths.cumsum() - widths)[term], widths[term] * wanted
        swept = jax.lax.fori_loop(0, count, lambda i, m: _sweep(m, first + i, True), at.swept)
    return Position(at.included ^ (wanted & (jnp.arange(len(widths)) == term)), swept)


def _sweep(matrix: Array, column: Array, wanted: Array) -> Array:
    """The symmetric sweep operator, which is its own inverse. It is one update of rank 1."""
    row, own = matrix[column], (jnp.arange(len(matrix)) == column) & wanted
    pivot = row[column]
    row = jnp.where(own, -jnp.sign(pivot), row)
    scaled = jnp.where(wanted, row / pivot, 0.0)
    return jnp.where(own | own[:, None], 0.0, matrix) - row[:, None] * scaled
