"""Moves the variances with every effect integrated out, then draws the effects exactly."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.model.space import Space
from jbayes.model.target import Target, each_chain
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
from jbayes.models.predictor.terms import Softened, as_declared, complete, sd_units
from jbayes.numerics import bits, variates
from jbayes.numerics.elimination import Elimination, Factor, Plan
from jbayes.numerics.records import Array, Record, Tree, Values, static
from jbayes.samplers.independence import Independence
from jbayes.samplers.protocol import (
    Adaptation,
    Clock,
    Combinator,
    Cost,
    Guess,
    Info,
    Sampler,
    Window,
)

# The entries of the factors that one core works on at once.
_MOST_ENTRIES = 2**24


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
            return precisions(p, data["terms"]), of_residuals, total

        of_terms, of_residuals, total = each_chain(small, theta)
        return self.entries.of_chains(of_terms, of_residuals) + self.constant[:, None], total


class Known(NamedTuple):
    position: Array


class OfVariances(Adaptation):
    """The inner sampler's adaptation, on the marginal posterior, at `size` steps an iteration."""

    inner: Adaptation
    size: int = static()

    def initial(self, guess: Guess) -> Tree:
        # A softened sd is about 4 when it has an even share of the variance.
        ones = np.ones((len(guess.mean), self.size))
        return self.inner.initial(Guess(4 * ones, ones, None, ones[:, 0] > 0))

    def observe(self, state: Tree) -> Tree:
        return self.inner.observe(state)

    def update(self, state: Tree, tuning: Tree, window: Window) -> tuple[Tree, Tree]:
        longer = window.replace(iterations=window.iterations * self.size)
        return self.inner.update(state, tuning, longer)


class Collapsed(Combinator):
    """An iteration is one independence step for each variance parameter, all moving together."""

    names: tuple[str, ...] = static()
    # The length of the flat vector of those.
    size: int = static(default=0)

    def prepare(self, target: Target) -> Sampler:
        return self.replace(size=target.space.subset(self.names).size)

    def init(self, key: Array, theta: Array, target: Target) -> Tree:
        if not self.names:
            return Known(theta[:1])
        marginal = self.inner_target(target)
        own = each_chain(lambda p: marginal.space.unconstrain(p, None), target.constrain(theta))
        return Independence().init(key, own, marginal)

    def step(
        self, key: Array, state: Tree, target: Target, tuning: Tree, clock: Clock
    ) -> tuple[Tree, Info]:
        if not self.names:
            return state, {}
        marginal = self.inner_target(target)

        def move(before: Tree, index: Array) -> tuple[Tree, Array]:
            inner, own = (
                Clock(clock.iteration * self.size + index, clock.gain),
                bits.fold_in(key, index),
            )
            after, info = Independence().step(own, before, marginal, tuning, inner)
            return after, info["acceptance"]

        state, acceptance = jax.lax.scan(move, state, jnp.arange(self.size, dtype=np.int32))
        return state, {"acceptance": acceptance.mean(0)}

    def emit(self, key: Array, state: Tree, target: Target) -> Values:
        marginal, data, theta = self.inner_target(target), target.data, state.position
        elimination, coordinates = data["system"].elimination, data["coordinates"]
        first, second = bits.split(key)
        noise = variates.normal(first, (len(elimination.places) - 1, theta.shape[-1]))

        def named(key: Array, one: Array, unknowns: Array) -> Values:
            p = marginal.space.constrain(one, data)[0] | effects_of(unknowns, data["terms"])
            if fixed := len(coordinates.centre):
                p["beta"] = coordinates.centre + coordinates.basis @ unknowns[-fixed:]
            return as_declared(p, data) | draw_unseen(key, p, data)

        unknowns = elimination.draw(marginal.factor(theta), noise)
        return each_chain(named, bits.split(second, theta.shape[-1]), theta, unknowns)

    def adaptation(self) -> Adaptation:
        return OfVariances(Independence().adaptation(), self.size) if self.names else Adaptation()

    def cost(self, target: Target) -> Cost:
        slots = len(target.data["system"].entries.gram)
        return Cost("nothing", slots, int(np.clip(_MOST_ENTRIES // slots, 2, 8)), first_window=12)

    def inner_target(self, target: Target) -> Any:
        units, space = sd_units(target.data), target.space.subset(self.names)
        supports = [Softened(s.shape, units[n]) if n in units else s for n, s in space.items()]
        return Marginal.of(space.replace(supports=tuple(supports)), target.data)
