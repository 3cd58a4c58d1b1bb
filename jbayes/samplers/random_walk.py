"""Random-walk Metropolis: with a given covariance, with tuned scales, or fully adaptive."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jbayes.errors import InputError
from jbayes.model.target import Target
from jbayes.numerics import variates
from jbayes.numerics.records import Array, Key, Numeric
from jbayes.numerics.shapes import PerChain, Positions
from jbayes.samplers import step_size
from jbayes.samplers.metropolis import Point, accept
from jbayes.samplers.protocol import Adaptation, Clock, Cost, Info, Sampler
from jbayes.samplers.walk_adaptation import GivenCovariance, WalkAdaptation, WalkTuning

MAX_DENSE_SIZE = 2000


class WalkState(NamedTuple):
    position: Positions
    log_density: PerChain
    # One for each coordinate of each chain.
    own_step: step_size.OwnStep


class Walk(Sampler):
    """Normal steps whose size aims at the acceptance rate that is best for a normal target."""

    def init(self, key: Key, theta: Positions, target: Target) -> WalkState:
        return WalkState(theta, target.log_density(theta), step_size.neutral(theta))

    def refresh(self, key: Key, state: WalkState, theta: Positions, target: Target) -> WalkState:
        return state._replace(position=theta, log_density=target.log_density(theta))

    def step(
        self, key: Key, state: WalkState, target: Target, tuning: WalkTuning, clock: Clock
    ) -> tuple[WalkState, Info]:
        noise = variates.normal(key, state.position.shape)
        jump, moved = self._jump(noise, state, tuning, clock)
        return self._decide(key, state, target, state.position + jump, 0.0, clock.gain, moved)

    def cost(self, target: Target) -> Cost:
        return super().cost(target)._replace(first_window=first_window(target.size))

    def _jump(
        self, noise: Positions, state: WalkState, tuning: WalkTuning, clock: Clock
    ) -> tuple[Array, Array]:
        size = noise.shape[0]
        scanned = jnp.arange(size)[:, None] == clock.iteration % size
        moved = scanned | ~(tuning.scanning & (clock.gain > 0))
        return tuning.metric.color(
            noise * state.own_step.factor * (moved * tuning.step_size)
        ), moved

    def _decide(
        self,
        key: Key,
        state: WalkState,
        target: Target,
        proposal: Positions,
        correction: Numeric,
        gain: Numeric,
        moved: Array,
    ) -> tuple[WalkState, Info]:
        current = Point(state.position, state.log_density)
        point, info = accept(
            key, current, Point(proposal, target.log_density(proposal)), correction
        )
        wanted = 0.234 + 0.206 / jnp.sum(moved, dtype=float)
        return WalkState(
            point.position,
            point.log_density,
            step_size.adjust(state.own_step, info["acceptance"], wanted, gain, moved),
        ), info


class RandomWalk(Walk):
    """Random-walk Metropolis with normal proposals on the unconstrained scale.

    Args:
        cov: The proposal's covariance, used as it is: a matrix (size, size), variances (size,) or
            one variance, in the order in which the parameters were declared. Without it, a scale
            for each coordinate is tuned in warm-up.

    Example:
        >>> import jbayes as jb
        >>> tuned, fixed = jb.RandomWalk(), jb.RandomWalk([1e-4, 0.1, 0.1])
    """

    cov: ArrayLike | None = None

    def prepare(self, target: Target) -> Sampler:
        super().prepare(target)
        return self if self.cov is None else self.replace(cov=_covariance(self.cov, target.size))

    def step(
        self, key: Key, state: WalkState, target: Target, tuning: WalkTuning, clock: Clock
    ) -> tuple[WalkState, Info]:
        if self.cov is None:
            return super().step(key, state, target, tuning, clock)
        proposal = state.position + tuning.metric.color(variates.normal(key, state.position.shape))
        current = Point(state.position, state.log_density)
        point, info = accept(key, current, Point(proposal, target.log_density(proposal)))
        return WalkState(point.position, point.log_density, state.own_step), info

    def adaptation(self) -> Adaptation:
        if self.cov is None:
            return WalkAdaptation(dense=False)
        return GivenCovariance(np.ndim(self.cov) == 2, self.cov)


class AdaptiveMetropolis(Walk):
    """Random-walk Metropolis whose proposal covariance is learnt in warm-up (after Haario et al. 2001).

    The covariance and its scale are estimated from all chains together. Both are frozen when
    warm-up ends, so the kept draws come from an ordinary Metropolis chain.

    Example:
        >>> import jbayes as jb
        >>> sampler = jb.Gibbs({("mu", "m1"): jb.AdaptiveMetropolis(), "sigma": jb.RandomWalk()})
    """

    def prepare(self, target: Target) -> Sampler:
        if target.size > MAX_DENSE_SIZE:
            raise InputError(
                f"{self} learns a dense covariance, so it takes at most {MAX_DENSE_SIZE:,} "
                f"parameters, not {target.size:,}. Use jb.HMC(), or split them into Gibbs blocks."
            )
        return super().prepare(target)

    def adaptation(self) -> Adaptation:
        return WalkAdaptation(dense=True)


def first_window(size: int) -> int:
    return 20 + 4 * size


def _covariance(given: ArrayLike, size: int) -> np.ndarray:
    """A vector of variances or a matrix, checked."""
    try:
        cov = np.asarray(given, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"cov must be a number, a vector or a matrix, not {given!r}.") from error
    if cov.shape not in ((), (size,), (size, size)):
        raise InputError(
            f"cov has the shape {cov.shape}, but there are {size} unconstrained parameters. "
            f"Give a {size} × {size} matrix, {size} variances or one variance."
        )
    variances = np.diagonal(cov) if cov.ndim == 2 else np.broadcast_to(cov, size)
    if not (np.isfinite(cov).all() and (variances > 0).all()):
        raise InputError("cov must be finite, with every variance above 0.")
    if cov.ndim < 2:
        return variances
    correlation = cov / np.sqrt(variances) / np.sqrt(variances)[:, None]
    if np.abs(correlation - correlation.T).max() > 1e-6:
        raise InputError("cov must be symmetric. Pass the covariance, not its Cholesky factor.")
    if np.linalg.eigvalsh(correlation)[0] <= 1e-14:
        raise InputError("cov must be positive definite, or some directions are never explored.")
    return cov
