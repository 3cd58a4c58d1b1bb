"""The independence sampler: proposals that ignore where the chain is."""

import math
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

from jbayes.errors import InputError
from jbayes.model.checks import trace_checked
from jbayes.model.target import Target, each_chain
from jbayes.numerics import bits, variates
from jbayes.numerics.elementary import log
from jbayes.numerics.records import Array, Key, Record
from jbayes.numerics.tracing import Traced, key_shape
from jbayes.samplers.protocol import Adaptation, Clock, Info, Sampler
from jbayes.samplers.random_walk import AdaptiveMetropolis, WalkState
from jbayes.samplers.walk_adaptation import WalkAdaptation, WalkTuning

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

# Even, so that a chi-square is the log of a product of uniforms.
_DEGREES_OF_FREEDOM = 4
# The t distribution's scale, in posterior standard deviations.
_WIDTH = 0.9


class Independence(AdaptiveMetropolis):
    """Metropolis–Hastings with an independent proposal on the unconstrained scale.

    It gives nearly independent draws when the posterior is close to normal in a few dimensions.

    Args:
        proposal: A NumPyro distribution over the unconstrained vector, (size,). Without it, a Student t
            with 4 degrees of freedom is fitted during warm-up, with the help of random-walk steps.

    Example:
        >>> import jbayes as jb, numpyro.distributions as dist
        >>> fitted, given = jb.Independence(), jb.Independence(dist.StudentT(4, 0, 2))
    """

    proposal: "Distribution | None" = None

    def prepare(self, target: Target) -> Sampler:
        if self.proposal is None:
            return super().prepare(target)
        Sampler.prepare(self, target)
        return self.replace(proposal=traced_proposal(self.proposal, target.size))

    def adaptation(self) -> Adaptation:
        return FittedProposal(dense=True) if self.proposal is None else Adaptation()

    def step(
        self, key: Key, state: WalkState, target: Target, tuning: WalkTuning, clock: Clock
    ) -> tuple[WalkState, Info]:
        size, chains = state.position.shape
        if self.proposal is not None:
            given = traced_proposal(self.proposal, size)
            proposal = each_chain(given.draw, bits.split(key, chains))
            correction = each_chain(given.log_density, state.position)
            correction -= each_chain(given.log_density, proposal)
            return self._decide(key, state, target, proposal, correction, 0.0, True)

        noise = variates.normal(key, (size, chains))
        uniforms = [
            variates.uniform(key, chains, stream=1 + i) for i in range(_DEGREES_OF_FREEDOM // 2)
        ]
        chi_square = -2 * log(math.prod(uniforms))
        mean = tuning.mean[:, None]
        white = noise * (_WIDTH * jnp.sqrt(_DEGREES_OF_FREEDOM / chi_square))
        here = tuning.metric.whiten(state.position - mean)
        correction = _log_t(here / _WIDTH) - _log_t(white / _WIDTH)
        # A poor fit would freeze the chains, so in warm-up every other step is a random walk.
        walking = (clock.gain > 0) & (tuning.scanning | (clock.iteration // size % 2 == 0))
        jump, moved = self._jump(noise, state, tuning, clock)
        proposal = jnp.where(walking, state.position + jump, mean + tuning.metric.color(white))
        correction, gain = jnp.where(walking, 0, correction), jnp.where(walking, clock.gain, 0)
        return self._decide(key, state, target, proposal, correction, gain, moved)


class FittedProposal(WalkAdaptation):
    def describe(self, tuning: WalkTuning) -> dict[str, Any]:
        return {"mean": tuning.mean, **tuning.metric.describe()}


class _TracedProposal(Record):
    draw: Traced
    log_density: Traced


def _log_t(white: Array) -> Array:
    power = (_DEGREES_OF_FREEDOM + white.shape[0]) / 2
    return -power * log(_DEGREES_OF_FREEDOM + (white * white).sum(0))


def traced_proposal(proposal: Any, size: int) -> _TracedProposal:
    if isinstance(proposal, _TracedProposal):
        return proposal
    from numpyro.distributions import Distribution, constraints

    if not isinstance(proposal, Distribution):
        raise InputError(
            "proposal must be a NumPyro distribution, such as dist.MultivariateStudentT(4, m, L). "
            "For a proposal written as functions, use jb.MetropolisHastings."
        )
    if proposal.shape() not in ((), (size,)):
        raise InputError(
            f"proposal draws the shape {proposal.shape()}, but there are {size} unconstrained "
            "parameters."
        )
    support = proposal.support
    if not isinstance(getattr(support, "base_constraint", support), type(constraints.real)):
        raise InputError(
            f"proposal covers only {support}, so part of the posterior would never be visited. "
            "It acts on the unconstrained scale (the log of a positive parameter): give one "
            "over the whole real line."
        )
    copies = () if proposal.shape() else (size,)
    draw = trace_checked(
        "proposal", lambda k: proposal.sample(k, copies).astype(float), key_shape()
    )
    log_density = trace_checked(
        "proposal", lambda x: proposal.log_prob(x).sum(), draw.program.results
    )
    return _TracedProposal(draw, log_density)
