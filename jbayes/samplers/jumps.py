"""HMC with jumps between known modes, after Pompe, Holmes and Łatuszyński (2020).

Each chain carries a mode k and a point z, and stands at μₖ + Lₖz. The posterior is shared out among
the modes by their responsibilities, so z is near standard normal in each, however their widths
differ, and one step size serves all. A jump changes k and keeps z. The Metropolis test makes the
weights exact even where the normal approximations are not.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.model.target import Target
from jbayes.numerics import bits, variates
from jbayes.numerics.elementary import log1p
from jbayes.numerics.metric import Dense
from jbayes.numerics.records import Array, Key, Record, Tree, static
from jbayes.numerics.shapes import PerChain, PerDataset, Positions
from jbayes.samplers.hmc import HMCState
from jbayes.samplers.metropolis import choose, metropolis_test
from jbayes.samplers.protocol import (
    Adaptation,
    Clock,
    Combinator,
    Cost,
    Guess,
    Info,
    Modes,
    Sampler,
    Window,
)

# Responsibilities come from t distributions, so that a mode keeps its own tail when that is heavy.
_DEGREES_OF_FREEDOM = 20
# The other moves redraw k where the chain stands, which joins modes that overlap.
_JUMPING_SHARE = 0.8


class JumpState(NamedTuple):
    position: Positions
    log_density: PerChain
    # −1 before the first step.
    mode: Array
    # The state of HMC in z.
    inner: tuple[HMCState]


class JumpTuning(NamedTuple):
    modes: Modes
    inner: Tree


class _WithinMode(Record):
    """The distribution of z, jointly with each chain's mode."""

    target: Target
    modes: Modes
    mode: Array

    def of_own(self, values: Array) -> Array:
        """From (mode, ..., chain), each chain's entry."""
        own = jnp.arange(len(values))[:, None] == self.mode
        return jnp.where(jnp.expand_dims(own, range(1, values.ndim - 1)), values, 0).sum(0)

    def placed(self, z: Array) -> tuple[Array, Array]:
        """The model's point, and what the log density of z has beyond the model's."""
        theta = self.of_own(self.modes.centre[..., None] + self.modes.metric.color(z))
        return theta, self.of_own(
            _responsibilities(self.modes, theta) + self.modes.log_volume[:, None]
        )

    def value_and_grad(self, z: Array) -> tuple[Array, Array]:
        (theta, extra), pull_back = jax.vjp(self.placed, z)
        log_density, gradient = self.target.value_and_grad(theta)
        return log_density + extra, pull_back((gradient, jnp.ones_like(extra)))[0]


class Jumps(Combinator):
    inner: Sampler
    count: int = static()

    def init(self, key: Key, theta: Positions, target: Target) -> JumpState:
        inner = self.inner.init(key, theta, target)
        return JumpState(
            theta, inner.log_density, jnp.full(theta.shape[-1], -1, np.int32), (inner,)
        )

    def step(
        self, key: Key, state: JumpState, target: Target, tuning: JumpTuning, clock: Clock
    ) -> tuple[JumpState, Info]:
        jump_key, key = bits.split(key)
        mode, inner = _change_mode(jump_key, state, target, tuning.modes)
        within: Any = _WithinMode(target, tuning.modes, mode)
        inner, info = self.inner.step(key, inner, within, tuning.inner, clock)
        theta, extra = within.placed(inner.position)
        info = info | {"evaluations": info["evaluations"] + 1, "jumps": mode != state.mode}
        if "stalled" in info:
            # A large energy error is attributed to the previous draw, which is wrong after a jump.
            info["stalled"] &= ~info["jumps"]
        return JumpState(theta, inner.log_density - extra, mode, (inner,)), info

    def adaptation(self) -> "JumpAdaptation":
        return JumpAdaptation(self.inner.adaptation(), self.count)

    def cost(self, target: Target) -> Cost:
        return self.inner.cost(target)


class JumpAdaptation(Adaptation):
    """The modes stay as they were found, and the inner sampler is tuned in z."""

    inner: Adaptation
    count: int = static()

    def initial(self, guess: Guess) -> JumpTuning:
        datasets, size = guess.mean.shape
        centres, zeros = np.zeros((datasets, self.count, size)), np.zeros((datasets, self.count))
        blank = Modes(centres, Dense.diagonal(centres + 1), zeros, zeros, guess.trusted)
        standard = Guess.blank(size, datasets).replace(trusted=guess.trusted)
        return JumpTuning(guess.modes or blank, self.inner.initial(standard))

    def observe(self, state: JumpState) -> Tree:
        return self.inner.observe(state.inner[0])

    def update(
        self, state: JumpState, tuning: JumpTuning, window: Window
    ) -> tuple[JumpState, JumpTuning]:
        inner, own = self.inner.update(state.inner[0], tuning.inner, window)
        return state._replace(inner=(inner,)), tuning._replace(inner=own)

    def scale_step_size(self, tuning: JumpTuning, factor: PerDataset) -> JumpTuning:
        return tuning._replace(inner=self.inner.scale_step_size(tuning.inner, factor))

    def describe(self, tuning: JumpTuning) -> dict[str, Any]:
        return self.inner.describe(tuning.inner) | {"modes": tuning.modes.centre}


def _change_mode(
    key: Key, state: JumpState, target: Target, modes: Modes
) -> tuple[Array, HMCState]:
    inner, uniforms = state.inner[0], variates.uniform(key, (3, len(state.mode)))
    jumping = (uniforms[0] < _JUMPING_SHARE) & (state.mode >= 0) & modes.complete
    # Modes of little mass are proposed more often than their weights imply, since those are rough.
    proposal = jax.nn.log_softmax(modes.log_weight / 3)[:, None]
    chances = jnp.exp(jnp.where(jumping, proposal, _responsibilities(modes, state.position)))
    mode = (jnp.cumsum(chances, axis=0) < uniforms[1] * chances.sum(0)).sum(0, dtype=np.int32)
    new, old = (_WithinMode(target, modes, each) for each in (mode, state.mode))
    z = jnp.where(jumping, inner.position, new.of_own(_standardised(modes, state.position)))
    log_density, gradient = new.value_and_grad(z)
    log_ratio = log_density - inner.log_density + old.of_own(proposal) - new.of_own(proposal)
    moves = ~jumping | metropolis_test(uniforms[2], log_ratio)[0]
    moves &= (mode != state.mode) & (jnp.isfinite(log_density) | (state.mode < 0))
    moved = inner._replace(position=z, log_density=log_density, gradient=gradient)
    return choose(moves, (mode, moved), (state.mode, inner))


def _standardised(modes: Modes, theta: Positions) -> Array:
    return modes.metric.whiten(theta - modes.centre[..., None])


def _responsibilities(modes: Modes, theta: Positions) -> Array:
    """Their logarithms, as (mode, chain)."""
    squares, power = (_standardised(modes, theta) ** 2).sum(1), _DEGREES_OF_FREEDOM + len(theta)
    kernels = -power / 2 * log1p(squares / _DEGREES_OF_FREEDOM)
    return jax.nn.log_softmax((modes.log_weight - modes.log_volume)[:, None] + kernels, axis=0)
