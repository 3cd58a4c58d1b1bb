"""A mixed model with β and its effects integrated out: given the variances, they are normal."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.errors import InputError, listing
from jbayes.inference.mapping import flattened
from jbayes.model.space import Space
from jbayes.model.target import each_chain
from jbayes.models.equations.henderson import (
    Equations,
    design_parts,
    effects_of,
    precisions,
    residual_precisions,
    standardised,
)
from jbayes.models.equations.inverse import dense_forms, selected_inverse, sparse_forms
from jbayes.models.equations.marginal import Bordered, Marginal
from jbayes.models.predictor.structures import Rotated
from jbayes.models.predictor.terms import FixedTerm, complete, predictor
from jbayes.numerics.programs import precision
from jbayes.numerics.records import Array, Tree
from jbayes.numerics.threads import single_threaded_blas
from jbayes.results.draws import Draws

# The most work for one call such as `loo`, in floating-point operations: some seconds' worth.
_BUDGET = 4e10
_BATCH_ENTRIES = 2**20
_WIDEST = 256


class Integrated:
    """Points `theta` are the variance parameters in `space`, unconstrained, as (size, count)."""

    def __init__(self, data: Tree, equations: Equations, names: Space) -> None:
        from scipy import sparse

        data = standardised(data)
        self._weights = data.get("weights", np.ones(len(data["y"])))
        terms, basis = data["terms"], data["coordinates"].basis
        self._parts = design_parts(data, data["rows"])
        self._traits = data["family"].width if "pattern" in data else 1
        self._dense = any(isinstance(term.structure, Rotated) for term in terms)
        pattern = equations
        if not self._dense:
            # Products that cancel over the records leave no entry, but each record needs its own.
            design: Any = abs(sparse.hstack(self._parts, "csr"))
            design = sum(design[t :: self._traits] for t in range(self._traits))
            pattern = dataclasses.replace(equations, gram=design.T @ design)
        self._plan = Bordered.plan(pattern, len(basis))
        self.data = data | {"system": Bordered.of(equations, self._plan, len(basis))}
        self.space, self._equations = names, equations

    def affordable(self, least: int) -> int:
        """The number of points that fit in the budget, and at least `least`."""
        work = self._plan.cost + 100 * len(self.data["y"])
        work += self._dense * len(self.data["y"]) * self._plan.size
        return max(int(_BUDGET / work), least)

    def points(self, draws: Draws) -> np.ndarray:
        if absent := [name for name in self.space.names if name not in draws.values]:
            raise InputError(f"The draws of {listing(absent)} were not stored; name them in keep.")
        if not self.space.names:
            return np.zeros((0, draws.chains * draws.length))
        values = flattened(draws.only(self.space.names))
        with precision(np.float64):
            return np.asarray(_unconstrained(self.space, jax.tree.map(np.float64, values)))

    @single_threaded_blas()
    def log_density(self, theta: np.ndarray) -> np.ndarray:
        """The normalised log joint density of variances and response. A flat prior counts as 1."""
        data, basis = self.data, self.data["coordinates"].basis
        constant = np.linalg.slogdet(basis)[1] - data["count"] * math.log(2 * math.pi) / 2
        constant += np.log(self._weights[self._weights > 0]).sum() / 2
        if data["beta_prior"] is None:
            constant += len(basis) * math.log(2 * math.pi) / 2
        else:
            constant -= np.log(data["beta_prior"][1]).sum()
        for term in data["terms"]:
            if isinstance(term, FixedTerm):
                constant += term.structure.size * math.log(2 * math.pi) / 2
            elif not isinstance(term.structure, Rotated):
                with precision(np.float64):
                    constant -= term.width * float(term.structure.log_determinant()) / 2
        return constant + np.concatenate(list(self._batches(_log_density, theta)))

    @single_threaded_blas()
    def held_out(self, theta: np.ndarray) -> np.ndarray:
        """log p(yᵢ | the other responses, theta), as (record, count)."""
        if self._traits > 1:
            return self._held_out_together(theta)
        found, noise = [], np.random.default_rng(0)
        for p, residuals, variances in self._conditionals(theta, self._parts):
            # With leverage h, a record's residual from the others is e / (1 − h).
            left = 1 - variances / p["sigma"] ** 2
            # A record that alone fixes a flat coefficient has no such law. It gets the term given
            # a draw of its fitted value, as in a linear model, and Pareto k then points it out.
            alone = left < 1e-9
            left[alone], z = 1, residuals / p["sigma"]
            z[alone] = noise.standard_normal(alone.sum())
            found.append((np.log(left / (2 * math.pi * p["sigma"] ** 2)) - z**2 / left) / 2)
        counts = self._weights[:, None] > 0
        return (np.hstack(found) + np.log(np.where(counts, self._weights[:, None], 1)) / 2) * counts

    def variances(self, theta: np.ndarray, weights: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
        """By batch: a slice of the points, and the variances given them of some combinations.

        `weights` has a sparse matrix on the entries of some terms' effects. Unless a term is dense,
        each row may take in only one level of one term.
        """
        from scipy import sparse

        count, start = next(iter(weights.values())).shape[0], 0
        parts = [sparse.csr_array((count, part.shape[1])) for part in self._parts]
        for index, term in enumerate(self.data["terms"]):
            if term.u in weights:
                basis = np.eye(term.width) if term.bases is None else term.bases[0]
                turn = sparse.kron(sparse.eye_array(term.structure.size), basis, "csr")
                parts[index] = weights[term.u] @ turn
        with single_threaded_blas():
            for _, _, found in self._conditionals(theta, parts):
                yield slice(start, start := start + found.shape[1]), found

    def _held_out_together(self, theta: np.ndarray) -> np.ndarray:
        """All traits of a record are left out at once."""
        from scipy import sparse

        width, weights = self._traits, self._weights.reshape(-1, self._traits)
        a, b = np.triu_indices(width)
        # The variances of the traits' sums give their covariances.
        sums = sparse.kron(
            sparse.eye_array(len(weights)), np.eye(width)[a] + np.eye(width)[b], "csr"
        )
        absent, found = np.eye(width) * (weights == 0)[:, None, None], []
        for p, residuals, variances in self._conditionals(theta, [sums @ x for x in self._parts]):
            count = residuals.shape[1]
            fitted = np.zeros((len(weights), count, width, width))
            fitted[..., a, b] = fitted[..., b, a] = variances.reshape(len(weights), -1, count).mT
            own = fitted.diagonal(0, 2, 3) / 4
            fitted = (fitted - own[..., None] - own[..., None, :]) / 2
            inverse = p["of_residuals"].reshape(-1, width, width, count).transpose(0, 3, 1, 2)
            inverse = inverse[self.data["pattern"][::width]]
            left = inverse - inverse @ fitted @ inverse + absent
            logs = np.linalg.slogdet(left)[1]
            alone = ~(logs > np.linalg.slogdet(inverse + absent)[1] - 20)
            if alone.any():
                raise InputError(
                    "A record alone fixes a fixed effect, so it has no density given the others. "
                    "Give beta a proper prior, or merge levels that have one record."
                )
            pull = inverse @ residuals.reshape(-1, width, count).mT[..., None]
            found.append((logs - (pull * np.linalg.solve(left, pull)).sum((2, 3))) / 2)
        constant = np.log(np.where(weights > 0, weights / (2 * math.pi), 1)).sum(1, keepdims=True)
        return np.hstack(found) + constant / 2

    def _conditionals(self, theta: np.ndarray, parts: list[Any]) -> Iterator[tuple[Any, Any, Any]]:
        """By batch: the parameters, the residuals, and the variances of rows of combinations."""
        if self._dense:
            forms = dense_forms(self._equations, self.data, parts)
        else:
            forms = sparse_forms(self._plan, parts)
        for p, residuals, known in self._batches(functools.partial(_given, self._dense), theta):
            yield p, residuals, forms(known)

    def _batches(self, function: Callable[..., Tree], theta: np.ndarray) -> Iterator[Tree]:
        largest, count = max(self._plan.slots, len(self.data["y"])), theta.shape[1]
        width = int(np.clip(_BATCH_ENTRIES // largest, 2, _WIDEST))
        with precision(np.float64):
            marginal = _marginal(self.space, self.data)
        for first in range(0, count, width):
            with precision(np.float64):
                found = function(marginal, theta.take(range(first, first + width), 1, mode="clip"))
            yield jax.tree.map(lambda x: np.asarray(x)[..., : count - first], found)  # noqa: B023


_marginal = jax.jit(Marginal.of)
_log_density = jax.jit(Marginal.log_density)


@jax.jit
def _unconstrained(space: Space, values: Tree) -> Array:
    return each_chain(lambda p: space.unconstrain(p, None), values)


@functools.partial(jax.jit, static_argnums=0)
def _given(dense: bool, marginal: Marginal, theta: Array) -> Tree:
    """The parameters, the residuals from the BLUPs, and what `inverse` needs."""
    data, factor = marginal.data, marginal.factor(theta)
    elimination, coordinates = data["system"].elimination, data["coordinates"]

    def one(point: Array, unknowns: Array) -> Tree:
        p = complete(marginal.space.constrain(point, data)[0], data)
        fitted = p | effects_of(unknowns, data["terms"])
        if fixed := len(coordinates.centre):
            fitted["beta"] = coordinates.centre + coordinates.basis @ unknowns[-fixed:]
        residuals = data["y"] - predictor(fitted, data)
        weights = precisions(p, data["terms"]), residual_precisions(p, data)[0]
        return p | {"of_residuals": weights[1]}, residuals, weights

    no_noise = jnp.zeros((len(elimination.places) - 1, theta.shape[1]))
    p, residuals, weights = each_chain(one, theta, elimination.draw(factor, no_noise))
    return p, residuals, weights if dense else selected_inverse(elimination, factor)
