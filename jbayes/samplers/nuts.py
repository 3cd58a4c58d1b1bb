"""The No-U-Turn sampler: NumPyro builds the trees, and the tuning pools all chains."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jbayes.errors import InputError, whole_number
from jbayes.model.target import Target, each_chain
from jbayes.numerics import bits, variates
from jbayes.numerics.records import Array, Key, Values, static
from jbayes.numerics.shapes import FlatVector, PerChain, Positions
from jbayes.samplers import step_size
from jbayes.samplers.gradient import (
    DIVERGENCE,
    FIRST_WINDOW,
    Geometry,
    GeometryAdaptation,
    check_settings,
)
from jbayes.samplers.protocol import Clock, Cost, Info, Sampler


class NUTSState(NamedTuple):
    position: Positions
    log_density: PerChain
    gradient: Positions
    own_step: step_size.OwnStep


class NUTS(Sampler):
    """The No-U-Turn sampler (Hoffman and Gelman 2014): NumPyro's kernel, adapted from all chains.

    Vectorised chains all wait for the deepest tree, so `HMC` is usually faster.

    Args:
        target_accept: The mean acceptance probability that the step size aims at. Stan and NumPyro
            reach about 0.9 when they are asked for 0.8.
        max_depth: A trajectory has at most 2^max_depth steps.
        dense: The form of the mass matrix, as for `HMC`.

    Example:
        >>> import jbayes as jb
        >>> jb.NUTS(max_depth=12)
        NUTS(target_accept=0.9, max_depth=12, dense=None)
    """

    target_accept: float = static(default=0.9)
    max_depth: int = static(default=10)
    dense: bool | None = static(default=None)

    def __post_init__(self) -> None:
        check_settings(self.target_accept, self.dense)
        vars(self)["max_depth"] = whole_number("max_depth", self.max_depth)
        if self.max_depth > 20:
            raise InputError("max_depth is at most 20, which is a million steps a draw.")

    def init(self, key: Key, theta: Positions, target: Target) -> NUTSState:
        log_density, gradient = target.value_and_grad(theta)
        return NUTSState(theta, log_density, gradient, step_size.neutral(log_density))

    def refresh(self, key: Key, state: NUTSState, theta: Positions, target: Target) -> NUTSState:
        return self.init(key, theta, target)._replace(own_step=state.own_step)

    def step(
        self, key: Key, state: NUTSState, target: Target, tuning: Geometry, clock: Clock
    ) -> tuple[NUTSState, Info]:
        from numpyro.infer import hmc_util

        metric, unit_mass = tuning.metric, jnp.ones(target.size)
        depth = jnp.where(clock.gain > 0, jnp.ceil(jnp.log2(tuning.max_steps)), self.max_depth)
        kinetic = hmc_util.euclidean_kinetic_energy

        def grow(key: Key, start: Any, theta: FlatVector, step: Array, given: Values) -> Any:
            def potential(white: Array) -> Array:
                return -target.one_log_density(theta + metric.color(white[:, None])[:, 0], given)

            leapfrog = hmc_util.velocity_verlet(potential, kinetic)[1]
            depths = (depth.astype(int), self.max_depth)
            return hmc_util.build_tree(
                leapfrog, kinetic, start, unit_mass, step, key, DIVERGENCE, depths
            )

        # The tree grows in whitened coordinates, centred on the current point.
        start = hmc_util.IntegratorState(
            jnp.zeros_like(state.position),
            variates.normal(key, state.position.shape),
            -state.log_density,
            -metric.whiten_gradient(state.gradient),
        )
        keys, step = (
            bits.split(key, len(state.log_density)),
            tuning.step_size * state.own_step.factor,
        )
        tree = each_chain(grow, keys, start, state.position, step, target.given)
        acceptance = tree.sum_accept_probs / tree.num_proposals
        state = NUTSState(
            state.position + metric.color(tree.z_proposal),
            -tree.z_proposal_pe,
            -metric.color_gradient(tree.z_proposal_grad),
            step_size.adjust(state.own_step, acceptance, self.target_accept, clock.gain),
        )
        counts = {"divergences": tree.diverging, "evaluations": tree.num_proposals}
        counts["energy"] = tree.z_proposal_energy
        counts["stalled"] = tree.diverging | (acceptance < 0.1)
        return state, {"acceptance": acceptance, **counts}

    def adaptation(self) -> GeometryAdaptation:
        return GeometryAdaptation(self.dense, 2**self.max_depth)

    def cost(self, target: Target) -> Cost:
        return Cost("gradient", target.work, 16 if target.work <= 64 else 4, FIRST_WINDOW)
