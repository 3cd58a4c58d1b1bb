"""The pilot fit: a rough estimate of the posterior's centre and of each record's working weight.

It is Fisher scoring of a normal approximation, with each record's log likelihood averaged over the
uncertainty of its predictor (Opper and Archambeau 2009). Its errors cost speed, never correctness.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.model.space import Space
from jbayes.models.core.records import COVARIATES, OUTCOMES, traits_of
from jbayes.models.predictor.structures import Unrelated
from jbayes.models.predictor.terms import FixedTerm, Term
from jbayes.models.whitened import nesting
from jbayes.models.whitened.nesting import Node, weighted
from jbayes.models.whitened.newton import Newton, Problem
from jbayes.numerics.devices import host_device
from jbayes.numerics.programs import compiled
from jbayes.numerics.records import Array, Tree

_MOST_STEPS = 40
# The step of a finite difference, in sds or on a log scale.
_STEP = 1e-3


class Pilot(NamedTuple):
    nodes: list[Node]
    coefficients: np.ndarray
    effects: list[np.ndarray]
    # The prior precision of each term's coefficients.
    precisions: list[np.ndarray]
    # The variances and the family's parameters, unconstrained, and their posterior sds.
    space: Space
    free: np.ndarray
    sds: np.ndarray
    # For each row, the predictor and the slope of the log likelihood there; and its curvature, as
    # (record, trait, trait).
    eta: np.ndarray
    scores: np.ndarray
    weights: np.ndarray


def pilot(data: Tree, problem: Problem) -> Pilot:
    from scipy.linalg import block_diag

    family, terms, X, units = data["family"], problem.terms, problem.rows.X, problem.units
    nodes = nesting.nodes_of(terms, problem.built, problem.rows, len(units))
    supports = {n: s for term in terms for n, s in term.supports().items()}
    supports |= family.free_supports(data)
    space, equations = Space(tuple(supports), tuple(supports.values())), Newton(problem)
    # The unit of each row, and of each term's coefficients.
    of_rows = np.resize(units, len(X))
    sizes = [of_rows[np.abs(Z).argmax(0)] for Z in problem.rows.Z]
    starts, pairs = family.start(data), zip(terms, sizes, strict=True)
    starts |= {t.sd: size / 2 / np.sqrt(t.leverage.diagonal()) for t, size in pairs}
    free = np.concatenate(
        [[], *(np.log(starts.get(n, np.ones(s.size))).ravel() for n, s in space.items())]
    )
    # Maternal effects are taken as crossed with direct ones, which would send one variance or other
    # to 0. So they stay at a twelfth of the whole, the direct ones at a quarter, and uncorrelated.
    moves = np.ones(len(free))
    for term, maternal in zip(terms, nesting.maternal(nodes, terms), strict=True):
        for name in term.supports() if maternal.any() else ():
            moves[space.slices()[name]] = 0
            free[space.slices()[name]] -= maternal * math.log(3) / 2 if name == term.sd else 0
    at, covariances = _expected_log_density(data, terms, space), _Covariances(space, data["known"])

    x = np.zeros(equations.ends[-1] + X.shape[1])
    spread = np.tile(np.diag(units / 10), (len(X) // len(units), 1, 1))
    x[equations.ends[-1] :] = (np.resize(_levels(data), len(X)) - problem.offset) @ X / len(X)
    pull = np.concatenate([np.zeros(equations.ends[-1]), problem.pull])
    eta, last, damping = equations.predictor(x) + problem.offset, 0 * free, np.ones_like(free)
    for _ in range(_MOST_STEPS):
        precisions = [
            np.atleast_2d(term.spread or 1e3 * units.max()) ** -2.0
            if isinstance(term, FixedTerm)
            else term.precision(covariances.values(term, free))[0]
            for term in terms
        ]
        value, scores, _ = at(eta, spread, free)
        weights = _weights(lambda shift: scores - at(eta + shift, spread, free)[1], spread, units)  # noqa: B023
        whitener = np.linalg.inv(
            np.linalg.cholesky(weighted(weights, X).T @ X + problem.precision)
        ).T
        held = equations.prior(x, precisions) - pull
        right = equations.totals(scores) - held
        step = equations.solve(weights, precisions, whitener, np.nan_to_num(right))
        gain, change = step @ right, equations.predictor(step)
        stiffness = step @ equations.prior(step, precisions)
        for size in 0.5 ** np.arange(30):
            penalty = size * (step @ held + size * stiffness / 2)
            if at(eta + size * change, spread, free)[0] - penalty > value - 0.01:
                x, eta = x + size * step, eta + size * change
                break
        scores = scores - size * weighted(weights, change)

        by_node = [block_diag(*(precisions[t] for t in node.terms)) for node in nodes]
        found = nesting.information(nodes, by_node, weights, X[:, :0], np.zeros((0, 0)))
        variance, explained, _ = nesting.uncertainty(nodes, by_node, found, weights.shape)
        fixed = (X @ whitener).reshape(*weights.shape[:2], X.shape[1])
        spread = _root(variance + np.einsum("rsj,rtj->rst", fixed, fixed), units)

        slope = at(eta, spread, free)[2]
        curvature = np.full(space.size, 0.5)
        for chosen in _moved_together(space, family.free_supports(data), len(units)):
            difference = (slope - at(eta, spread, free + _STEP * chosen)[2]) / _STEP
            curvature[chosen] = np.fmax(difference, 0.5)[chosen]
        stiffness, unknowns = curvature.copy(), equations.split(x)
        for node, shares in zip(nodes, explained, strict=True):
            first = 0
            for index in node.terms:
                term, own = terms[index], slice(first, first := first + terms[index].width)
                squares = unknowns[index].T @ (equations.inverses[index] @ unknowns[index])
                given = squares, shares[:, own, own], len(units)
                place, *added = covariances.scoring(term, free, *given)
                for total, part in zip((slope, curvature, stiffness), added, strict=True):
                    total[place] += part
        damping = np.where(slope * last < 0, damping / 2, np.minimum(damping * 1.5, 2))
        last = np.nan_to_num(moves * damping * slope / stiffness).clip(-0.7, 0.7)
        # With several traits each step costs much, and many would be needed.
        close = 0.003 if len(units) == 1 else 0.01
        if (
            gain < 1 + len(x) / 100
            and (np.abs(last) < np.maximum(0.1 * curvature**-0.5, close)).all()
        ):
            break
        free = free + last
    effects, fixed = equations.split(equations.effects(x)), x[equations.ends[-1] :]
    return Pilot(
        nodes, fixed, effects, precisions, space, free, curvature**-0.5, eta, scores, weights
    )


class _Covariances(NamedTuple):
    """Each term's Σ as a function of `free`, on the host."""

    space: Space
    known: Tree

    def values(self, term: Term, free: np.ndarray) -> dict[str, np.ndarray]:
        found = {name: np.asarray(x) for name, x in self.known.items()}
        for name, support in term.supports().items():
            own = free[self.space.slices()[name]].reshape(support.shape)
            found[name] = np.asarray(np.exp(own) if name == term.sd else np.tanh(own / 2))
        return found

    def scoring(
        self, term: Term, free: np.ndarray, squares: np.ndarray, explained: np.ndarray, traits: int
    ) -> tuple[np.ndarray, ...]:
        """A term's places in `free`; and for each the slope of the log marginal likelihood, its
        curvature, and a larger one that makes a safe step. `squares` is U′K⁻¹U.
        """
        places, every = self.space.slices(), np.arange(len(free))
        own = np.concatenate([every[:0], *(every[places[name]] for name in term.supports())])
        if not len(own):
            return own, *np.zeros((3, 0))

        def root(shift: Array) -> np.ndarray:
            return np.asarray(term.root(self.values(term, free + shift)))

        whitener, steps = np.linalg.inv(root(0)), 1e-5 * (own[:, None] == every)
        turns = np.array([whitener @ (root(step) - root(-step)) for step in steps]) / 2e-5
        turns, total = turns + turns.mT, explained.sum(0)
        slope = (turns * (whitener @ squares @ whitener.T - total)).sum((1, 2)) / 2
        pairs = np.tensordot(explained, explained, (0, 0))
        curvature = np.einsum("abcd,kbc,kda->k", pairs, turns, turns).clip(0) / 2
        complete = np.einsum("ab,kbc,kca->k", total, turns, turns).clip(0) / 2
        if traits == 1 and type(term.structure) is Unrelated:
            # Groups are mostly too few to say much of the correlations of their slopes.
            slope[term.width :] = 0
            curvature[term.width :] = np.einsum("aaaa->a", pairs).min() / 4
        return own, slope, curvature, np.sqrt(complete * curvature)


def _moved_together(space: Space, of_family: Collection[str], traits: int) -> list[np.ndarray]:
    """Masks of `free`. A finite difference gives a curvature only where they are nearly independent."""
    alone = np.repeat(
        [traits > 1 and n in of_family for n in space.names], [s.size for s in space.supports]
    ).astype(bool)
    return [~alone, *np.eye(space.size, dtype=bool)[alone]]


def _weights(
    fall: Callable[[np.ndarray], np.ndarray], spread: np.ndarray, units: np.ndarray
) -> np.ndarray:
    """Positive definite working weights, from the `fall` of the scores under a shift of the predictor."""
    steps, floor = _STEP * np.linalg.norm(spread, axis=2), 1e-9 / spread[:, 0].size
    columns = [
        fall((steps * only).ravel()).reshape(steps.shape) / steps[:, only]
        for only in np.eye(len(units), dtype=bool)
    ]
    found = np.nan_to_num(np.stack(columns, axis=2), posinf=0)
    sizes = np.sqrt(found.diagonal(0, 1, 2).clip(floor / units**2))
    return _scaled(((found + found.mT) / 2), sizes, sizes)


def _root(variance: np.ndarray, units: np.ndarray) -> np.ndarray:
    """A Cholesky factor of each record's covariance, with its sds bounded."""
    sds = np.sqrt(variance.diagonal(0, 1, 2)).clip(1e-9 * units)
    bounded = _scaled(variance, sds, np.minimum(sds, 2 * units))
    return np.sqrt(bounded) if len(units) == 1 else np.linalg.cholesky(bounded)


def _scaled(matrices: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """With the diagonal `new`², and the correlations that `old` implies, made positive definite."""
    width = old.shape[1]
    correlations = np.where(np.eye(width), 0, matrices / old[:, :, None] / old[:, None])
    # Most are diagonally dominant, and need no eigenvalues.
    doubtful = np.abs(correlations).sum(2).max(1) > 0.999
    correlations[doubtful] /= np.fmax(
        -np.linalg.eigvalsh(correlations[doubtful])[:, :1, None] / 0.999, 1
    )
    return (correlations + np.eye(width)) * new[:, :, None] * new[:, None]


def _levels(data: Tree) -> np.ndarray:
    """A typical predictor for each trait."""
    family = data["family"]
    if "pattern" in data:
        return family.levels
    return family.typical(data, np.zeros(len(data[family.response]), int))


def _expected_log_density(
    data: Tree, terms: Sequence[Term], space: Space
) -> Callable[..., list[np.ndarray]]:
    """A function of each row's mean, each record's root of their covariance, and `free`: the density
    and its gradients in the first and the last.
    """
    own = (*OUTCOMES, *COVARIATES[2:], "family", "known", "categories", "cumulative", "strata")
    small = {name: x for name, x in data.items() if name in own or name.endswith("_prior")}
    small |= {"beta_prior": None, "marker_prior": None}
    light = [term.replace(structure=None, shares=None) for term in terms if term.supports()]
    count, traits = len(data[data["family"].response]), traits_of(data)
    spread = np.zeros((count // traits, traits, traits))
    args = space, small, light, np.zeros(count), spread, np.zeros(space.size)
    program = functools.partial(
        compiled(_evaluate, args, device=host_device()), *jax.device_put(args[:3], host_device())
    )
    return lambda *point: [np.array(x) for x in program(*point)]


def _evaluate(space: Space, data: Tree, terms: Any, eta: Array, spread: Array, free: Array) -> Tree:
    family, traits = data["family"], spread.shape[-1]
    # Gauss–Hermite with three points, along each axis in turn.
    reach, axes = max(traits, 3), np.eye(traits)
    nodes = math.sqrt(reach) * np.vstack([-axes, np.zeros((int(traits < 3), traits)), axes])
    masses = np.where(nodes.any(1), 1 / (2 * reach), 1 - traits / reach)

    def expected(eta: Array, free: Array) -> Array:
        values, total = space.constrain(free, None)
        p = data["known"] | family.located(values, 0.0, data)
        if (prior := data.get("cutpoint_prior")) is not None:
            p["beta"] = jnp.zeros_like(prior.at)
        total += family.log_prior(p, data) + sum(term.log_prior(p) for term in terms)

        def at(node: Array) -> Array:
            return family.log_kernel(p, eta + (spread * node).sum(-1).ravel(), data)

        return total + family.counted(masses @ jax.vmap(at)(nodes), data).sum()

    value, gradients = jax.value_and_grad(expected, (0, 1))(eta, free)
    return value, *gradients
