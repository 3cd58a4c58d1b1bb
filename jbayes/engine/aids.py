"""Aids: samplers that wrap HMC in a reparameterisation ("straightening") or in jumps between modes.

An aid is compiled only once it is known to be needed, so an easy posterior pays nothing for it.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from jbayes.engine.adapting.correlations import DecorrelatedDensity, correlated_sets
from jbayes.engine.adapting.funnels import find_effects, find_layers
from jbayes.engine.adapting.necks import fitted_in_necks
from jbayes.engine.adapting.probing import Probe
from jbayes.engine.adapting.scales import EffectGroup, ProbedPart
from jbayes.engine.executing.chains import Chains
from jbayes.engine.starting.density import Density
from jbayes.model.data import cast
from jbayes.numerics.records import Tree
from jbayes.samplers.hmc import HMC, HMCState
from jbayes.samplers.jumps import Jumps
from jbayes.samplers.protocol import Modes, Sampler
from jbayes.samplers.straightening.correlated import Correlated
from jbayes.samplers.straightening.funnel import Wiring
from jbayes.samplers.straightening.sampler import (
    FITTED_POINTS,
    Plan,
    Straightened,
    StraightenedState,
)

# The fewest states of each chain that the search for funnels uses, and the iterations between them.
_STATES, _SPACING = 2, 2
# A mode lies apart if the main one is this many of its sds away.
_SDS_APART = 5


def can_aid(chains: Chains) -> bool:
    return type(chains.programs.job.kernel.sampler) is HMC


def can_climb(chains: Chains) -> bool:
    """Whether L-BFGS in NumPy can move the chains, which needs the gradient in their own coordinates."""
    aid = chains.programs.aid
    return can_aid(chains) and (
        aid is None or (isinstance(aid, Straightened) and not aid.plan.correlated)
    )


def with_jumps(chains: Chains, modes: Modes) -> Chains:
    aid = Jumps(chains.programs.job.kernel.sampler, modes.centre.shape[1])
    return chains.with_programs(chains.programs.with_aid(aid))


def straighten(chains: Chains, row: int, iteration: int, necks_only: bool) -> Chains | None:
    """The same chains, reparameterised, if the data set in `row` has funnels or heavy tails."""
    programs, count = chains.programs, min(chains.layout.chains, FITTED_POINTS // _STATES)
    target, turns = programs.kernel.target, FITTED_POINTS // count
    states = chains.states_ahead(np.arange(chains.layout.batch), count, turns, iteration, _SPACING)
    density: Any = Density(chains, target, wants_gradient=True)

    def every_row(tree: Tree) -> Tree:
        return jax.tree.map(lambda one: one.repeat(chains.layout.batch, axis=0), tree)

    def evaluate(points: np.ndarray) -> Any:
        values, gradients = density(every_row(points[None]))
        return values[row], gradients[row]

    def examined() -> tuple[Probe, list[ProbedPart], list[EffectGroup]]:
        probe = Probe.around(evaluate, x[row], gradient[row], count, programs.job.dtype)
        return probe, *find_effects(probe, target.space, necks_only)

    x = states.position.astype(float)
    gradient = density(x.mT)[1].mT if programs.aid else states.gradient.astype(float)
    if not np.isfinite(x[row] + gradient[row]).all():
        return None
    probe, parts, groups = examined()
    found = correlated_sets(probe, parts, groups)
    sets, scales = tuple(Correlated.around(kinds, x) for kinds in found), set[int]()
    if sets and (standard := _decorrelated(chains, sets, x)):
        density, x, gradient = standard
        scales = {int(part.entries[0]) for own in found.values() for part in own}
        probe, parts, groups = examined()
    else:
        sets = ()
    layers = tuple(
        find_layers(probe, target.space, parts, groups, x[[row]], gradient[[row]], scales)
    )
    plan = Plan.of(layers, sets)
    if not plan.moved or (
        isinstance(programs.aid, Straightened) and 2 * plan.moved < programs.aid.plan.moved
    ):
        return None
    # One aid replaces another, and heavy tails cost less than modes that cannot be weighed.
    if isinstance(programs.aid, Jumps) and not plan.effects and _modes_lie_apart(chains, row):
        return None
    # The other data sets have the same funnels, with coefficients of their own.
    layers, anchors = fitted_in_necks(
        every_row(layers), x, gradient, lambda at: density(at.mT)[1].mT, probe.rounding
    )
    aid = Straightened(programs.job.kernel.sampler, Plan.of(layers, sets))
    start = plain = _plain_state(chains)
    if sets:
        z = density.standardised(plain.position.mT)
        log_density, slope = density(z)
        start = plain._replace(position=z.mT, log_density=log_density, gradient=slope.mT)
    inner, tuning = aid.adaptation().taken_over(start, layers, anchors, x, gradient)
    state = StraightenedState(plain.position, plain.log_density, (inner,))
    aided = chains.with_programs(programs.with_aid(aid))
    aided.start_from(cast(state, programs.job.dtype), tuning._replace(correlated=sets))
    return aided


def _modes_lie_apart(chains: Chains, row: int) -> bool:
    """A heavy tail looks like a wide component under the mode, and that one does not lie apart."""
    modes = jax.tree.map(lambda x: np.asarray(x)[row], chains.tuning.modes)
    sds = np.linalg.norm(modes.metric.whiten((modes.centre - modes.centre[0])[..., None]), axis=1)
    return bool((sds > _SDS_APART).any())


def _decorrelated(
    chains: Chains, sets: tuple[Correlated, ...], x: np.ndarray
) -> tuple[DecorrelatedDensity, np.ndarray, np.ndarray] | None:
    """The density of the standardised effects, and the points and gradients under it; or None."""
    try:
        density = DecorrelatedDensity(chains, sets)
    except (ValueError, TypeError, NotImplementedError):
        # The density has no second derivative that JAX can take.
        return None
    z = density.standardised(x.mT)
    gradient = density(z)[1]
    return (density, z.mT, gradient.mT) if np.isfinite(z + gradient).all() else None


def to_facts(aid: Sampler | None) -> dict[str, Any] | None:
    """The aid as plain JSON, to be stored."""
    if isinstance(aid, Straightened):
        return dataclasses.asdict(aid.plan)
    return {"modes": aid.count} if isinstance(aid, Jumps) else None


def from_facts(facts: dict[str, Any] | None, inner: Any) -> Sampler | None:
    def frozen(item: Any) -> Any:
        return tuple(map(frozen, item)) if isinstance(item, list | tuple) else item

    if facts is None:
        return None
    if "modes" in facts:
        return Jumps(inner, facts["modes"])
    wirings = (Wiring(**{k: frozen(v) for k, v in own.items()}) for own in facts["funnels"])
    entries = {name: frozen(own) for name, own in facts.items() if name != "funnels"}
    return Straightened(inner, Plan(funnels=tuple(wirings), **entries))


def _plain_state(chains: Chains) -> HMCState:
    state = chains.first_states(chains.layout.chains)
    if chains.programs.aid is None:
        return state
    plain = chains.with_programs(chains.programs.with_aid(None))
    plain.start(state.position, ())
    return plain.first_states(chains.layout.chains)
