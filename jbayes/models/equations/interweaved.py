"""A Gibbs sampler on the sparse equations, for models that are too large to factorise.

Each variance moves twice: given its effects, and with its standardised effects held (Yu and Meng
2011). The first is slow where the data say little of each effect, the second where they say much.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jbayes import random
from jbayes.model.space import Space
from jbayes.model.target import Target
from jbayes.models.core.density import UNSEEN, draw_unseen, log_prior_of_scales
from jbayes.models.equations.henderson import (
    Entries,
    Equations,
    effects_of,
    random_totals,
    standardised,
)
from jbayes.models.predictor.terms import Rows, Term, complete, contribution, predictor
from jbayes.numerics.elimination import add_to_rows, in_chunks, independent_set, rows_of
from jbayes.numerics.records import Array, Record, Tree, Values
from jbayes.samplers.gibbs import Gibbs
from jbayes.samplers.metropolis import choose, metropolis_test
from jbayes.samplers.protocol import Cost

_WALK_STEPS = 8


class Sweep(Record):
    """Single-site Gibbs over the random effects. Unknowns of one colour share no entry."""

    # (chunk, 2, edge): an unknown, and a neighbour's place among the new values and then the old.
    edges: Array
    couplings: Entries
    diagonal: Entries
    # For each term and coefficient, the b for which X b is that covariate; 0 if there is none.
    shifts: tuple[Array, ...]

    @classmethod
    def of(cls, equations: Equations, rows: Rows, fixed: int) -> Self:
        size, pattern = equations.size - fixed, equations.pattern()
        pattern.sort_indices()
        row, column = (index.astype(int) for index in pattern.tocoo().coords)
        keys = row * equations.size + column
        entries = equations.entries(
            lambda i, j: np.searchsorted(keys, i * equations.size + j), len(keys) + 1
        )
        colour, graph = np.full(size, -1), pattern[:size, :size]
        while (colour < 0).any():
            colour[independent_set(graph, colour < 0)] = colour.max() + 1
        (edge,) = np.nonzero((row != column) & (row < size) & (column < size))
        own, other = colour[row[edge]], colour[column[edge]]
        table = np.array([row[edge], column[edge] + size * (other > own), edge])
        chunks = in_chunks(
            [table[:, own == c] for c in range(colour.max() + 1)], [0, size, len(keys)]
        )
        couplings = jax.tree.map(lambda x: x[chunks[:, 2]], entries)
        diagonal = jax.tree.map(lambda x: x[:-1][row == column][:size], entries)
        return cls(
            chunks[:, :2], couplings, diagonal, tuple(_within(rows.X[:, :fixed], Z) for Z in rows.Z)
        )


class Interweaved(Gibbs):
    __init__ = Gibbs.__init__

    def cost(self, target: Target) -> Cost:
        cost = super().cost(target)
        return cost._replace(chains_a_core=2 if cost.work > 50_000 else 8)


def interweaved(space: Space, variances: Sequence[str], terms: Sequence[Term]) -> Interweaved:
    # No other block reads the missing responses, so they are integrated out of all of those.
    unseen = [((UNSEEN,), draw_unseen)] * (UNSEEN in space.names)
    return Interweaved([*blocks(space, variances, terms), *unseen])


def blocks(space: Space, variances: Sequence[str], terms: Sequence[Term]) -> list[tuple[Any, Any]]:
    """The updates of a sweep, each with the names that it moves."""
    effects, fixed = tuple(term.u for term in terms), "beta" in space.names
    scaled = tuple(name for term in terms if term.priors for name in (term.sd, term.u))
    every = [
        (effects, draw_effects),
        (("beta",) * fixed, draw_beta),
        (("beta", *effects) if fixed and effects else (), shift),
        (tuple(variances), functools.partial(draw_variances, space.subset(variances))),
        (scaled, rescale),
    ]
    return [(names, update) for names, update in every if names]


def draw_effects(key: Array, p: Values, data: Tree) -> Values:
    data = standardised(data)
    p, sweep, terms, rows = complete(p, data), data["system"], data["terms"], data["rows"]
    diagonal = sweep.diagonal.at(p, terms)
    information = random_totals(data["y"] - rows.X @ p["beta"], terms, rows) / p["sigma"] ** 2
    alone = information / diagonal + random.normal(key, diagonal.shape) / jnp.sqrt(diagonal)
    old = [term.structure.unknowns(term.effects(p)).ravel() for term in terms]

    def subtract(x: Array, chunk: Tree) -> tuple[Array, None]:
        (unknown, neighbour), coupling = chunk
        weight = coupling / rows_of(diagonal, unknown)
        return add_to_rows(x, unknown, -weight * rows_of(x, neighbour)), None

    chunks = sweep.edges, sweep.couplings.at(p, terms)
    return effects_of(jax.lax.scan(subtract, jnp.concatenate([alone, *old]), chunks)[0], terms)


def draw_beta(key: Array, p: Values, data: Tree) -> Values:
    data = standardised(data)
    rows, coordinates, weight = data["rows"], data["coordinates"], complete(p, data)["sigma"] ** -2
    rest = data["y"] - predictor({**p, "beta": coordinates.centre}, data)
    precision, information = coordinates.gram * weight, rest @ rows.X @ coordinates.basis * weight
    if data["beta_prior"] is not None:
        extra = coordinates.prior_rows(data["beta_prior"])
        precision += extra[:, :-1].T @ extra[:, :-1]
        information += extra[:, -1] @ extra[:, :-1]
    drawn = random.normal_from_precision(key, precision, information)
    return {"beta": coordinates.centre + coordinates.basis @ drawn}


def shift(key: Array, p: Values, data: Tree) -> Values:
    """A Gibbs step that moves the mean of each term's effects into β, and leaves the fit unchanged."""
    p = complete(p, data)
    beta, moved = p["beta"], {}
    for index, (term, directions) in enumerate(
        zip(data["terms"], data["system"].shifts, strict=True)
    ):
        u, inverse = term.effects(p), term.precision(p)[0]
        ones = term.structure.whiten(jnp.ones((len(u), 1)))
        for c, b in enumerate(directions):
            precision = (ones**2).sum() * inverse[c, c]
            information = (ones * term.structure.whiten(u)).sum(0) @ inverse[c]
            if data["beta_prior"] is not None:
                mean, sd = data["beta_prior"]
                precision += ((b / sd) ** 2).sum()
                information += (b * (mean - beta) / sd**2).sum()
            noise = random.normal(key, stream=index * 1024 + c)
            step = jnp.where(b.any(), information / precision + noise / jnp.sqrt(precision), 0)
            beta, u = beta + step * b, u - step * (np.arange(term.width) == c)
        moved[term.u] = term.as_parameter(u)
    return {"beta": beta, **moved}


def draw_variances(space: Space, key: Array, p: Values, data: Tree) -> Values:
    """Random-walk steps on sums of squares, which cost nothing beside a sweep."""
    data = standardised(data)
    terms, count = data["terms"], data["count"]
    squares = [term.squares(p) for term in terms]
    residual = ((data["y"] - predictor(p, data)) ** 2).sum()
    # The sd of each unconstrained entry, given so many values.
    spread = {"sigma": (2 * count) ** -0.5}
    for term in terms:
        spread[term.sd] = (2 * term.structure.size) ** -0.5
        spread[term.partial] = 2 * term.structure.size**-0.5
    steps = jnp.concatenate([jnp.full(s.size, spread[name]) for name, s in space.items()])

    def log_density(moved: Values) -> Array:
        q = complete({**p, **moved}, data)
        total = sum(t.log_density(q, s) for t, s in zip(terms, squares, strict=True))
        total -= count * jnp.log(q["sigma"]) + residual / q["sigma"] ** 2 / 2
        return total + log_prior_of_scales(q, data)

    return walk(key, space, p, steps, log_density)


def rescale(key: Array, p: Values, data: Tree) -> Values:
    data = standardised(data)
    rows, sigma, moved = data["rows"], complete(p, data)["sigma"], {}
    rest = data["y"] - predictor(p, data)
    for term, level, Z in zip(data["terms"], rows.levels, rows.Z, strict=True):
        u, factors = term.effects(p), []
        for c, prior in enumerate(term.priors):
            key, own = random.split(key)
            part, sd = contribution(u[:, [c]], level, Z[:, [c]]), jnp.ravel(p[term.sd])[c]
            factors.append(stretch(own, part, rest, sigma, lambda f: prior.log_kernel(f * sd)))  # noqa: B023
            rest -= (factors[-1] - 1) * part
        if factors:
            moved[term.sd] = p[term.sd] * jnp.stack(factors).reshape(term.shape)
            moved[term.u] = term.as_parameter(u * jnp.stack(factors))
    return moved


def stretch(
    key: Array, part: Array, residuals: Array, sigma: Array, log_prior: Callable[[Array], Array]
) -> Array:
    """The non-centred update: a factor that multiplies an sd, its effects and their `part` of the fit.

    The sd is the slope of the response on the standardised effects, so that regression proposes it.
    """
    length = part @ part
    factor = 1 + (part @ residuals + sigma * jnp.sqrt(length) * random.normal(key)) / length
    log_ratio = log_prior(jnp.abs(factor)) - log_prior(1.0)
    moves, _ = metropolis_test(random.uniform(key, stream=1), log_ratio)
    return jnp.where(moves & (factor > 0), factor, 1.0)


def walk(
    key: Array, space: Space, p: Values, spreads: Array, log_density: Callable[[Values], Array]
) -> dict[str, Array]:
    """Enough random-walk Metropolis steps for a nearly independent draw.

    `spreads` are rough sds on the unconstrained scale.
    """

    def at(theta: Array) -> tuple[Array, Array]:
        values, log_jacobian = space.constrain(theta, None)
        return theta, log_density(values) + log_jacobian

    def step(here: Tree, noise: Tree) -> tuple[Tree, None]:
        there = at(here[0] + noise[0])
        return choose(metropolis_test(noise[1], there[1] - here[1])[0], there, here), None

    length = _WALK_STEPS * space.size
    jumps = random.normal(key, (length, space.size)) * spreads * 2.4 / space.size**0.5
    noise = jumps, random.uniform(key, length, stream=1)
    return space.constrain(jax.lax.scan(step, at(space.unconstrain(p, None)), noise)[0][0], None)[0]


def _within(X: np.ndarray, Z: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(X, axis=0)
    found = np.linalg.lstsq(X / lengths, Z)[0] / lengths[:, None]
    exact = np.abs(X @ found - Z).max(0) <= 1e-10 * np.abs(Z).max(0)
    return (found * exact).T
