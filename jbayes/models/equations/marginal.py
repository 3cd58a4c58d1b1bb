"""The marginal posterior of the variances, with all effects integrated out by a sparse Cholesky factor."""

from typing import Self

import jax.numpy as jnp
import numpy as np

from jbayes.model.space import Space
from jbayes.model.target import each_chain
from jbayes.models.core.density import draw_unseen, log_prior_of_scales
from jbayes.models.equations.henderson import (
    Entries,
    Equations,
    effects_of,
    precisions,
    random_totals,
    residual_precisions,
    standardised,
)
from jbayes.models.predictor.covariances import outer_square
from jbayes.models.predictor.terms import as_declared, complete, random_terms, sd_units
from jbayes.numerics import bits, variates
from jbayes.numerics.elimination import Elimination, Factor, Plan
from jbayes.numerics.records import Array, Record, Tree, Values

# With less of a coefficient's variance left unexplained by the others, rounding spoils the factor.
_SINGULAR = 1e-10


class Bordered(Record):
    """The equations with the response as a last row, whose pivot is the residual quadratic form."""

    elimination: Elimination
    entries: Entries
    # The slots of the last row, and of the corner that β's prior adds to.
    response: Array
    corner: Array

    @staticmethod
    def plan(equations: Equations, fixed: int) -> Plan:
        from scipy import sparse

        edge = np.ones((equations.size, 1), bool)
        blocks = [[equations.pattern(), edge], [edge.T, edge[:1]]]
        return Plan(
            sparse.block_array([list(map(sparse.coo_array, row)) for row in blocks]), fixed + 1
        )

    @classmethod
    def of(cls, equations: Equations, plan: Plan, fixed: int) -> Self:
        everything = np.arange(plan.size)
        row, column = (plan.size - fixed - 1 + index for index in np.tril_indices(fixed + 1))
        return cls(
            plan.elimination(),
            equations.entries(plan.slot_of, plan.slots),
            plan.slot_of(everything, everything[-1:]),
            plan.slot_of(row, column),
        )


class Marginal(Record):
    """The posterior of the variance parameters alone. It offers what a Metropolis step needs."""

    space: Space
    data: Tree
    entries: Entries
    # What β's prior adds to each slot.
    constant: Array

    @classmethod
    def of(cls, space: Space, data: Tree) -> Self:
        data = standardised(data)
        system, rows, coordinates = data["system"], data["rows"], data["coordinates"]
        constant = jnp.zeros(len(system.entries.gram))
        if data["beta_prior"] is not None:
            extra = coordinates.prior_rows(data["beta_prior"])
            lower = (extra.T @ extra)[np.tril_indices(extra.shape[1])]
            constant = constant.at[system.corner].set(lower)
        if system.entries.others is not None:
            return cls(space, data, system.entries, constant)
        rest = data["y"] - rows.X @ data["known"].get("beta", coordinates.centre)
        fixed = rest @ rows.X[:, : len(coordinates.basis)] @ coordinates.basis
        last = [random_totals(rest, data["terms"], rows), fixed, (rest @ rest)[None]]
        gram = jnp.asarray(system.entries.gram).at[system.response].set(jnp.concatenate(last))
        return cls(space, data, system.entries.replace(gram=gram), constant)

    def constrain(self, theta: Array) -> tuple[Values, Array]:
        values, log_jacobian = self.space.constrain(theta, self.data)
        return complete(values, self.data), log_jacobian

    def factor(self, theta: Array) -> Factor:
        return self.data["system"].elimination.factor(self._slots_and_rest(theta)[0])

    def log_density(self, theta: Array) -> Array:
        slots, rest = self._slots_and_rest(theta)
        return self._total(self.data["system"].elimination.factor(slots), rest)

    def noise(self, key: Array, chains: int) -> Array:
        return variates.normal(key, (len(self.data["system"].elimination.places) - 1, chains))

    def log_density_and_draw(self, theta: Array, noise: Array) -> tuple[Array, Array]:
        """The log density, and from the same factor a draw of the unknowns given the variances."""
        elimination, (slots, rest) = self.data["system"].elimination, self._slots_and_rest(theta)
        factor = elimination.factor(slots)
        return self._total(factor, rest), elimination.draw(factor, noise)

    def values(self, key: Array, theta: Array, unknowns: Array) -> Values:
        """The model's parameters. Missing responses are drawn."""
        data, coordinates = self.data, self.data["coordinates"]

        def named(key: Array, one: Array, unknowns: Array) -> Values:
            p = self.space.constrain(one, data)[0] | effects_of(unknowns, data["terms"])
            if fixed := len(coordinates.centre):
                p["beta"] = coordinates.centre + coordinates.basis @ unknowns[-fixed:]
            return as_declared(p, data) | draw_unseen(key, p, data)

        return each_chain(named, bits.split(key, theta.shape[-1]), theta, unknowns)

    def covariances_and_prior(self, theta: Array) -> tuple[Array, Array]:
        """The covariances as `Strata` takes them, and the log prior with its Jacobian."""
        data, units = self.data, sd_units(self.data)

        def of_chain(one: Array) -> tuple[Array, Array]:
            p, log_jacobian = self.constrain(one)
            roots = [(term.root(p), units[term.sd]) for term in random_terms(data)]
            residual = data["family"].residual.root(p) if "pattern" in data else p["sigma"]
            each = [
                outer_square(jnp.atleast_2d(root) / jnp.reshape(unit, (-1, 1))).ravel()
                for root, unit in (*roots, (residual, units["sigma"]))
            ]
            log_prior = log_jacobian + log_prior_of_scales(p, data)
            return jnp.concatenate([*each, jnp.ones(1)]), log_prior

        return each_chain(of_chain, theta)

    def _total(self, factor: Factor, rest: Array) -> Array:
        elimination = self.data["system"].elimination
        inside = elimination.log_determinant(factor) + factor.core[:, -1, -1] ** 2
        # Rounding spoils the factor only at ratios of variances beyond 10¹², far out in a tail.
        return jnp.where(jnp.isfinite(inside), rest - inside / 2, -jnp.inf)

    def _slots_and_rest(self, theta: Array) -> tuple[Array, Array]:
        """The bordered matrix, and the part of the log density that does not come from it."""
        data = self.data

        def small(one: Array) -> tuple[Array, Array, Array]:
            p, total = self.constrain(one)
            of_residuals, log_scale = residual_precisions(p, data)
            total += sum(term.log_density(p, 0.0) for term in data["terms"])
            total += log_prior_of_scales(p, data) + log_scale
            residual = [data["family"].residual] if "pattern" in data else []
            for each in (x for x in (*data["terms"], *residual) if x.has_free_correlations):
                unexplained = (jnp.diagonal(each.root(p)) / each.sds(p)) ** 2
                total = jnp.where(unexplained.min() > _SINGULAR, total, -jnp.inf)
            return precisions(p, data["terms"]), of_residuals, total

        of_terms, of_residuals, total = each_chain(small, theta)
        return self.entries.of_chains(of_terms, of_residuals) + self.constant[:, None], total
