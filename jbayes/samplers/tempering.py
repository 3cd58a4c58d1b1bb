"""Non-reversible parallel tempering (Syed et al. 2022), from a normal reference to the posterior."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jbayes.errors import InputError, listing, whole_number
from jbayes.model.space import Space
from jbayes.model.target import Target
from jbayes.numerics import bits, variates
from jbayes.numerics.records import Array, Key, Tree, Values, static
from jbayes.numerics.shapes import FlatVector, Positions
from jbayes.samplers.gibbs import Gibbs
from jbayes.samplers.hastings import MetropolisHastings
from jbayes.samplers.hmc import HMC
from jbayes.samplers.ladder import Ladder, LadderAdaptation, TemperingState
from jbayes.samplers.metropolis import metropolis_test
from jbayes.samplers.protocol import Clock, Combinator, Cost, Info, Sampler
from jbayes.samplers.random_walk import AdaptiveMetropolis

_MOST_RUNGS = 256
# Swaps carry a chain between modes, so a trajectory need only cross one.
_STEPS = 8
# With so few parameters a random walk is as quick, and does not diverge in the narrowest mode.
_FEW = 4


class _Reference(NamedTuple):
    mean: Array
    sd: Array

    def log_density(self, theta: FlatVector) -> Array:
        standard = (theta - self.mean) / self.sd
        return -(standard**2 / 2 + jnp.log(self.sd * math.sqrt(2 * math.pi))).sum()


class _Tempered(Target):
    """posterior^β × reference^(1 − β), or one of its full conditionals."""

    beta: Any = 1.0
    reference: Any = None
    whole: Any = None

    def one_log_density(self, theta: FlatVector, given: Values) -> Array:
        if given:
            return super().one_log_density(theta, given)
        values, log_jacobian = self.space.constrain(theta, self.data)
        posterior = super().natural_log_density(values) + log_jacobian
        return self.beta * posterior + (1 - self.beta) * self.reference.log_density(theta)

    def natural_log_density(self, values: Values) -> Array:
        whole: Space = self.whole
        theta = whole.unconstrain(values, self.data)
        reference = self.reference.log_density(theta) - whole.constrain(theta, self.data)[1]
        return self.beta * super().natural_log_density(values) + (1 - self.beta) * reference


class Tempering(Combinator):
    """Non-reversible parallel tempering (Syed et al. 2022), for modes that are many or far from normal.

    Each chain is a ladder of tempered distributions, or rungs: posterior^β × reference^(1 − β),
    where the reference is a wide normal. Every rung takes a step of the inner sampler, with its own
    tuning, and neighbours then try to swap. Warm-up spaces the β so that all swaps succeed equally
    often. `jb.evidence` estimates the marginal likelihood from the ladder.

    Args:
        inner: Any sampler that uses the log density. By default it is HMC with short trajectories,
            or `AdaptiveMetropolis()` for up to 4 parameters.
        rungs: The number of temperatures. By default 12 to 64, by the number of parameters.

    Example:
        >>> import jbayes as jb
        >>> print(jb.Tempering(jb.NUTS(), rungs=16))
        Tempering(NUTS)
    """

    inner: Sampler | None = None
    rungs: int | None = static(default=None)

    def __post_init__(self) -> None:
        if not isinstance(self.inner, Sampler | None) or isinstance(self.inner, Tempering):
            raise InputError(
                f"inner must be another sampler, such as jb.NUTS(), not {self.inner!r}."
            )
        if self.rungs is not None:
            vars(self)["rungs"] = whole_number("rungs", self.rungs, 2)
            if self.rungs > _MOST_RUNGS:
                raise InputError(f"rungs is at most {_MOST_RUNGS}, not {self.rungs:,}.")

    def prepare(self, target: Target) -> Sampler:
        inner = self.inner or (
            HMC(max_steps=_STEPS) if target.size > _FEW else AdaptiveMetropolis()
        )
        if target.given:
            raise InputError("Tempering cannot be a Gibbs block. Use jb.Tempering(jb.Gibbs(...)).")
        if target.space.discrete:
            raise InputError(
                "Tempering's reference is a normal distribution, so it cannot move the integer "
                f"parameter {listing(target.space.discrete)}. Sum it out, or leave the sampler out."
            )
        blocks = inner.blocks if isinstance(inner, Gibbs) else ()
        if exact := [block.label for block in blocks if not isinstance(block.update, Sampler)]:
            raise InputError(
                f"The exact draw of {listing(exact)} cannot be tempered. Give that block a sampler."
            )
        if target.space.circular and isinstance(inner, Gibbs | MetropolisHastings):
            raise InputError(
                f"Tempering with {inner} cannot move a circular parameter; use jb.HMC()."
            )
        if target.density is None or (isinstance(inner, Combinator) and not blocks):
            raise InputError("Tempering needs a log_density, and an inner sampler that uses it.")
        rungs = self.rungs or min(max(round(8 + 4 * math.sqrt(target.size)), 12), 64)
        return self.replace(inner=inner.prepare(target), rungs=rungs)

    @property
    def _prepared_inner(self) -> Sampler:
        assert self.inner is not None
        return self.inner

    def init(self, key: Key, theta: Positions, target: Target) -> TemperingState:
        def on_each_rung(x: Array) -> Array:
            return jnp.broadcast_to(x, (self.rungs, *x.shape))

        log_density = target.log_density(theta)
        inner = jax.tree.map(on_each_rung, self._prepared_inner.init(key, theta, target))
        positions, heights = on_each_rung(theta), on_each_rung(log_density)
        energies = jnp.zeros((len(heights) + 1, len(log_density)))
        return TemperingState(theta, log_density, positions, heights, energies, inner)

    def step(
        self, key: Key, state: TemperingState, target: Target, tuning: Ladder, clock: Clock
    ) -> tuple[TemperingState, Info]:
        reference, rungs = _Reference(tuning.mean, tuning.sd), len(tuning.betas)
        draw_key, swap_key, *keys = bits.split(key, 4)
        # The lowest rung is the reference itself, which is drawn exactly.
        fresh = tuning.mean[:, None] + tuning.sd[:, None] * variates.normal(
            draw_key, state.position.shape
        )
        positions = jnp.concatenate([fresh[None], state.positions])
        heights = jnp.concatenate([target.log_density(fresh)[None], state.heights])
        energies = heights - jax.vmap(jax.vmap(reference.log_density, -1))(positions)
        energies = jnp.where(energies < jnp.inf, energies, -jnp.inf)
        gaps = jnp.diff(tuning.betas, prepend=0)[:, None]
        positions, swaps = _swapped(swap_key, positions, energies, gaps, clock)

        def on_rung(keys: Array, beta: Array, own: Tree, theta: Positions, settings: Tree) -> Any:
            tempered = _Tempered(**vars(target), beta=beta, reference=reference, whole=target.space)
            own = self._prepared_inner.refresh(keys[0], own, theta, tempered)
            own, info = self._prepared_inner.step(keys[1], own, tempered, settings, clock)
            theta = getattr(own, "position", None)
            if theta is None:
                theta = target.unconstrain(self._prepared_inner.emit(keys[0], own, target))
            return own, theta, target.log_density(theta), info

        each = jnp.stack([bits.split(own, rungs) for own in keys], axis=1)
        inner, positions, heights, info = jax.vmap(on_rung)(
            each, tuning.betas, state.ladder, positions[1:], tuning.inner
        )
        counts = {name: x[-1] for name, x in info.items()}
        # A ladder has the budget of one chain, so it counts its most expensive rung.
        counts["evaluations"] = jnp.max(info.get("evaluations", jnp.ones(rungs)), axis=0) + 2
        offsets = tuning.offsets[:, None]
        counts |= _by_rung("swaps", swaps)
        counts |= _by_rung("bridge up", jnp.exp(gaps * (energies[:-1] - offsets) / 2))
        counts |= _by_rung("bridge down", jnp.exp(gaps * (offsets - energies[1:]) / 2))
        return TemperingState(
            positions[-1], heights[-1], positions, heights, energies, inner
        ), counts

    def adaptation(self) -> LadderAdaptation:
        assert self.rungs is not None
        return LadderAdaptation(self._prepared_inner.adaptation(), self.rungs)

    def cost(self, target: Target) -> Cost:
        inner, rungs = self._prepared_inner.cost(target), self.rungs or 1
        # A draw of the reference takes at least two iterations per rung to reach β = 1, and many
        # must have done so before a mode is known to be absent.
        window = max(inner.first_window, 16 * rungs)
        return Cost(inner.uses, inner.work * rungs, min(inner.chains_a_core, 16), window)

    def __str__(self) -> str:
        return f"Tempering({self.inner or ''})"


def _swapped(
    key: Key, positions: Array, energies: Array, gaps: Array, clock: Clock
) -> tuple[Array, Array]:
    """Even and odd pairs take turns. Also returns each pair's chance of a swap."""
    uniforms = variates.uniform(key, energies[1:].shape)
    accepted, chance = metropolis_test(uniforms, gaps * (energies[:-1] - energies[1:]))
    accepted &= jnp.arange(len(gaps))[:, None] % 2 == clock.iteration % 2
    up, down = (jnp.pad(accepted, (ends, (0, 0)))[:, None] for ends in ((0, 1), (1, 0)))
    above, below = (jnp.roll(positions, shift, axis=0) for shift in (-1, 1))
    return jnp.where(up, above, jnp.where(down, below, positions)), chance


def _by_rung(name: str, rows: Iterable[Array]) -> Info:
    return {f"{name} {rung:03}": row for rung, row in enumerate(rows)}
