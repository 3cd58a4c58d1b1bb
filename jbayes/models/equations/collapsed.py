"""The collapsed sampler: Metropolis for the variances with all effects integrated out, then an exact
draw of the effects.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.model.target import Target, each_chain
from jbayes.models.equations import proposals
from jbayes.models.equations.marginal import Marginal
from jbayes.models.equations.strata import Strata, outlines_of
from jbayes.models.equations.tuning import FittedLaws, Seen
from jbayes.models.predictor.terms import Softened, sd_units
from jbayes.numerics import bits, variates
from jbayes.numerics.elimination import UPDATE_COST
from jbayes.numerics.records import Array, Tree, Values, static
from jbayes.samplers import step_size
from jbayes.samplers.metropolis import accept, choose
from jbayes.samplers.protocol import (
    Adaptation,
    Addition,
    Clock,
    Combinator,
    Cost,
    Info,
    Sampler,
)

# The entries of the factors that one core works on at once.
_MOST_ENTRIES = 2**24
# From this many sparse updates in a factorisation, it pays to screen proposals before one.
_WORTH_SCREENING = 10_000


class Known(NamedTuple):
    position: Array


class Extra(Addition):
    seen: Seen
    # A draw of the equations' unknowns given the position, and 1 once there is one.
    unknowns: Array
    is_drawn: Array


class CollapsedState(NamedTuple):
    position: Array
    log_density: Array
    own_step: step_size.OwnStep
    extra: Extra


class Candidate(NamedTuple):
    position: Array
    entries: Array
    # What `Strata` takes, and the log prior. None without strata.
    covariances: Array
    log_prior: Array
    # The approximate log density that screens it, and its log importance weight under that density.
    screened: Array
    log_weight: Array


class _Point(NamedTuple):
    log_density: Array
    unknowns: Array
    candidate: Candidate


class Collapsed(Combinator):
    """Independence steps for all variance parameters together.

    Where a factorisation is costly, a step draws many candidates and picks one by an approximate
    likelihood (multiple-try Metropolis; Liu, Liang and Wong 2000). The exact one then accepts or
    rejects it, so the approximation affects only the speed. The same factor gives the effects.
    """

    names: tuple[str, ...] = static()
    scales: proposals.Scales = proposals.Scales(())
    strata: Strata | None = None

    @property
    def size(self) -> int:
        return sum(block.size for block in self.scales.blocks)

    @property
    def steps(self) -> int:
        """Metropolis steps in an iteration: about enough to make successive draws independent."""
        return -(-self.size // (2 if self.strata is None else 10))

    @property
    def candidates(self) -> int:
        return 1 if self.strata is None else min(8 * -(-self.size // 2), 64)

    def prepare(self, target: Target) -> Sampler:
        blocks, data = list[proposals.Block](), target.data
        sds = {"sigma", *(term.sd for term in data["terms"])}
        for name, support in target.space.subset(self.names).items():
            if name in sds:
                blocks.append(proposals.Block(support.size, False))
            else:
                blocks[-1] = blocks[-1]._replace(is_correlated=True)
        plan = data["system"].elimination
        costly = plan.updates[:, 0].size + plan.core**3 / 3 / UPDATE_COST > _WORTH_SCREENING
        strata = Strata.drawn(*outlines_of(data)) if costly and blocks else None
        return self.replace(scales=proposals.Scales(tuple(blocks)), strata=strata)

    def init(self, key: Array, theta: Array, target: Target) -> Tree:
        if not self.names:
            return Known(theta[:1])
        marginal, chains = self.inner_target(target), theta.shape[-1]
        own = each_chain(lambda p: marginal.space.unconstrain(p, None), target.constrain(theta))
        # The first step stays here, and so draws the effects.
        unknowns = jnp.zeros((len(target.data["system"].elimination.places) - 1, chains))
        tried = self.strata and jnp.zeros((self.steps, self.strata.maps.shape[-1] + 2, chains))
        extra = Extra(Seen(own, tried), unknowns, jnp.zeros(chains))
        return CollapsedState(own, marginal.log_density(own), step_size.neutral(own), extra)

    def step(
        self, key: Array, state: Tree, target: Target, tuning: Tree, clock: Clock
    ) -> tuple[Tree, Info]:
        if not self.names:
            return state, {}
        marginal, chains = self.inner_target(target), state.position.shape[-1]
        noise = marginal.noise(bits.fold_in(key, self.steps), chains)
        # A poor fit would freeze the chains, so in warm-up some steps are a random walk.
        period = 2 + 2 * tuning.learnt.of_entries.is_fitted

        def move(before: Tree, index: Array) -> tuple[Tree, Tree]:
            (position, log_density, unknowns, own_step), own = before, bits.fold_in(key, index)
            walking = (clock.gain > 0) & ((clock.iteration * self.steps + index) % period == 0)
            normals = variates.normal(own, position.shape, stream=3)
            walked = position + tuning.metric.color(normals * own_step.factor * tuning.step_size)
            here, there, correction = self._proposed(
                own, marginal, tuning, position, walked, walking
            )
            moves = jnp.isfinite(there.position).all(0) & (state.extra.is_drawn > 0)
            there, correction = choose(moves, (there, correction), (here, 0.0))
            exact, drawn = marginal.log_density_and_draw(there.position, noise)
            proposed = _Point(exact, drawn, there)
            point, info = accept(own, _Point(log_density, unknowns, here), proposed, correction)
            acceptance, wanted = info["acceptance"] * moves, 0.234 + 0.206 / self.size
            own_step = step_size.adjust(own_step, acceptance, wanted, walking * clock.gain, moves)
            after = point.candidate
            tried = self.strata and jnp.vstack([there.covariances, exact - there.log_prior, exact])
            return (after.position, *point[:2], own_step), (acceptance, after.entries, tried)

        first = *state[:2], state.extra.unknowns, state.own_step
        last, (acceptance, entries, tried) = jax.lax.scan(
            move, first, np.arange(self.steps, dtype=np.int32)
        )
        extra = Extra(Seen(entries[-1], tried), last[2], jnp.ones(chains))
        return CollapsedState(last[0], last[1], last[3], extra), {"acceptance": acceptance.mean(0)}

    def _proposed(
        self,
        key: Array,
        marginal: Marginal,
        tuning: Tree,
        position: Array,
        walked: Array,
        walking: Array,
    ) -> tuple[Candidate, Candidate, Array]:
        """The current point, the proposal, and the multiple-try correction to the log acceptance ratio."""
        chains = position.shape[-1]
        drawn: jax.Array = proposals.draw(key, self.scales, tuning, self.candidates * chains)
        drawn = drawn.at[:, :chains].set(jnp.where(walking, walked, drawn[:, :chains]))
        points = jnp.hstack([position, drawn])
        screened, entries = proposals.log_density(points, self.scales, tuning)
        of_proposal, covariances, log_prior = screened, None, None
        if self.strata is not None:
            covariances, log_prior = marginal.covariances_and_prior(points)
            approximate = log_prior + tuning.learnt.strata.log_likelihood(covariances)
            usable = (tuning.learnt.screens > 0) & jnp.isfinite(approximate)
            screened = jnp.where(
                tuning.learnt.screens > 0,
                jnp.where(usable, approximate, of_proposal - 1e4),
                of_proposal,
            )
        log_weight = jnp.where(jnp.isfinite(points).all(0), screened - of_proposal, -jnp.inf)
        every = Candidate(points, entries, covariances, log_prior, screened, log_weight)
        every = jax.tree.map(lambda x: x.reshape(*x.shape[:-1], -1, chains), every)
        weights = every.log_weight[1:]
        gumbel = -jnp.log(-jnp.log(variates.uniform(key, weights.shape, stream=2)))
        picked = (
            jnp.where(walking, 0, (weights + gumbel).argmax(0)) == np.arange(len(weights))[:, None]
        )
        here = jax.tree.map(lambda x: x[..., 0, :], every)
        there = jax.tree.map(lambda x: jnp.where(picked, x[..., 1:, :], 0).sum(-2), every)
        back = jax.nn.logsumexp(jnp.where(picked, here.log_weight, weights), 0)
        correction = jax.nn.logsumexp(weights, 0) - back + here.screened - there.screened
        return here, there, jnp.where(walking, 0, correction)

    def emit(self, key: Array, state: Tree, target: Target) -> Values:
        marginal, (first, second) = self.inner_target(target), bits.split(key)
        if self.names:
            return marginal.values(second, state.position, state.extra.unknowns)
        noise = marginal.noise(first, state.position.shape[-1])
        return marginal.values(
            second, state.position, marginal.log_density_and_draw(state.position, noise)[1]
        )

    def adaptation(self) -> Adaptation:
        return FittedLaws(self.size, self.steps, self.strata) if self.names else Adaptation()

    def cost(self, target: Target) -> Cost:
        slots = len(target.data["system"].entries.gram)
        return Cost(
            "nothing",
            slots,
            int(np.clip(_MOST_ENTRIES // slots, 2, 8)),
            first_window=12,
            learnt=self.size,
        )

    def inner_target(self, target: Target) -> Any:
        units, space = sd_units(target.data), target.space.subset(self.names)
        supports = [Softened(s.shape, units[n]) if n in units else s for n, s in space.items()]
        return Marginal.of(space.replace(supports=tuple(supports)), target.data)
