"""Metropolis–Hastings with the user's own proposal."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jbayes.errors import InputError
from jbayes.model import checks
from jbayes.model.target import Target, each_chain
from jbayes.numerics import bits
from jbayes.numerics.records import Array, Key, Numeric, Tree, Values
from jbayes.numerics.shapes import FlatVector, PerChain, Positions
from jbayes.numerics.tracing import Traced, key_shape
from jbayes.samplers.metropolis import accept
from jbayes.samplers.protocol import Clock, Info, Sampler


class HastingsState(NamedTuple):
    position: Positions
    # On the unconstrained scale, as for every sampler; the proposal's ratio undoes the Jacobian.
    log_density: PerChain


class MetropolisHastings(Sampler):
    """Metropolis–Hastings with a proposal on the natural scale. It can move integers too.

    A proposal outside a parameter's support is rejected.

    Args:
        propose: `propose(key, p, data)` returns one chain's new values: a dict, or for a single
            parameter its array.
        log_proposal: `log_proposal(new, old, data)` is log q(new | old), where both are dicts of
            all parameters. Pass None for a symmetric proposal.

    Example:
        >>> import jax.numpy as jnp, jbayes as jb
        >>> def propose(key, p, data):
        ...     return p["rate"] * jnp.exp(jb.random.normal(key))
        >>> def log_proposal(new, old, data):
        ...     return -jnp.log(new["rate"] / old["rate"]) ** 2 / 2 - jnp.log(new["rate"])
        >>> sampler = jb.MetropolisHastings(propose, log_proposal)
    """

    handles_integers: ClassVar[bool] = True

    propose: Callable[[Key, Values, Tree], Values | Array]
    log_proposal: Callable[[Values, Values, Tree], Numeric] | None

    def __post_init__(self) -> None:
        if not callable(self.propose):
            raise InputError("propose must be a function of (key, p, data).")
        if self.log_proposal is not None and not callable(self.log_proposal):
            raise InputError("log_proposal must be a function of (new, old, data), or None.")

    def prepare(self, target: Target) -> Sampler:
        super().prepare(target)
        return self._traced(target)

    def init(self, key: Key, theta: Positions, target: Target) -> HastingsState:
        return HastingsState(theta, target.log_density(theta))

    def step(
        self, key: Key, state: HastingsState, target: Target, tuning: Tree, clock: Clock
    ) -> tuple[HastingsState, Info]:
        traced, space, data = self._traced(target), target.space, target.data

        def propose(key: Key, theta: FlatVector, given: Values) -> tuple[HastingsState, Array]:
            old, old_jacobian = space.constrain(theta, data, given)
            old = {**given, **old}
            proposal = space.unconstrain({**given, **traced.propose(key, old, data)}, data)
            inside = jnp.isfinite(proposal).all()
            proposal = jnp.where(inside, proposal, theta)
            new, new_jacobian = space.constrain(proposal, data, given)
            new = {**given, **new}
            correction = old_jacobian - new_jacobian
            if traced.log_proposal is not None:
                correction += traced.log_proposal(old, new, data) - traced.log_proposal(
                    new, old, data
                )
            log_density = target.natural_log_density(new) + new_jacobian
            return HastingsState(proposal, log_density), jnp.where(inside, correction, -jnp.inf)

        keys = bits.split(key, state.position.shape[-1])
        return accept(key, state, *each_chain(propose, keys, state.position, target.given))

    def _traced(self, target: Target) -> Any:
        if isinstance(self.propose, Traced):
            return self
        given = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[:-1], x.dtype), target.given)
        values, density = {**given, **target.space.shapes()}, self.log_proposal

        def propose(key: Key, p: Values, data: Tree) -> Values:
            return checks.new_values("propose", self.propose(key, p, data), target.space)

        def log_proposal(new: Values, old: Values, data: Tree) -> Array:
            assert density is not None
            return checks.scalar("log_proposal", density(new, old, data))

        return self.replace(
            propose=checks.trace_checked("propose", propose, key_shape(), values, target.data),
            log_proposal=density
            and checks.trace_checked("log_proposal", log_proposal, values, values, target.data),
        )
