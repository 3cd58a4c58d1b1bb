"""Adapting `Tempering`: its reference distribution, its inverse temperatures β (rungs), and the evidence."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from scipy.special import erfinv

from jbayes.numerics.records import Array, Tree, static
from jbayes.numerics.shapes import PerChain, PerDataset, Positions
from jbayes.samplers.protocol import Adaptation, Guess, Window

# The reference is at least this wide, which covers the starts. It is never refitted to the draws,
# since it would then lose the modes that they have missed.
_LEAST_SD, _SDS_OF_A_MODE = 3.0, 3.0
# How far the lowest rung may fall in a window, in log β.
_REACH_DOWN = 8.0


class TemperingState(NamedTuple):
    # Of the top rung, which is the posterior.
    position: Positions
    log_density: PerChain
    # The positions and untempered log densities of all rungs, with a leading axis of rungs.
    positions: Array
    heights: Array
    # log(posterior / reference) before the last swaps, with the reference's own draw first.
    energies: Array
    # The inner sampler's state on each rung.
    ladder: Tree


class Ladder(NamedTuple):
    mean: Array
    sd: Array
    betas: Array
    # A typical energy between each rung and the one below, which keeps sums from overflowing.
    offsets: Array
    inner: Tree


class LadderAdaptation(Adaptation):
    """The inner adaptation sees each rung as a data set."""

    on_host: ClassVar[bool] = True

    inner: Adaptation
    rungs: int = static()

    def initial(self, guess: Guess) -> Ladder:
        low, high = (
            guess.mean + side * _SDS_OF_A_MODE * guess.scale * guess.trusted[:, None]
            for side in (-1, 1)
        )
        if guess.modes is not None:
            low, high = (
                np.minimum(low, guess.modes.centre.min(1)),
                np.maximum(high, guess.modes.centre.max(1)),
            )
        # Where the posterior lies near the starts, other modes may lie anywhere among them.
        mean = np.where(abs(low + high) < 2 * _LEAST_SD, 0, (low + high) / 2)
        sd = np.maximum((high - low) / 2, _LEAST_SD)
        betas = np.geomspace(
            np.clip(guess.scale / sd, 1e-6, 0.1).min(1) ** 2, 1, self.rungs, axis=1
        )
        precision = (
            betas[..., None] / guess.scale[:, None] ** 2 + (1 - betas[..., None]) / sd[:, None] ** 2
        )
        scale, means = _merged((precision**-0.5, guess.mean[:, None].repeat(self.rungs, 1)))
        inner = self.inner.initial(Guess(means, scale, None, np.zeros(len(scale), bool)))
        return Ladder(mean, sd, betas, np.zeros_like(betas), self._split(inner))

    def observe(self, state: TemperingState) -> Tree:
        return state.energies, jax.vmap(self.inner.observe)(state.ladder)

    def update(
        self, state: TemperingState, tuning: Ladder, window: Window
    ) -> tuple[TemperingState, Ladder]:
        energies, seen = window.observed
        seen = _merged(jax.tree.map(lambda x: x.swapaxes(1, 2), seen))
        usable = np.isfinite(_merged(energies[:, -1, 1:]))
        rungs = window.replace(observed=seen, usable=usable)
        ladder, inner = self.inner.update(_merged(state.ladder), _merged(tuning.inner), rungs)
        energies = (
            energies[:, energies.shape[1] // 2 :]
            .swapaxes(1, 2)
            .reshape(len(energies), self.rungs + 1, -1)
        )
        betas = tuning.betas if window.stage == "settle" else _respaced(tuning.betas, energies)
        typical = np.nan_to_num(np.median(energies[:, 1:], axis=-1), neginf=0)
        pairs = zip(np.log(betas), np.log(tuning.betas), typical, strict=True)
        typical = np.array([np.interp(new, old, own) for new, old, own in pairs])
        tuning = tuning._replace(betas=betas, offsets=typical, inner=self._split(inner))
        return state._replace(ladder=self._split(ladder)), tuning

    def scale_step_size(self, tuning: Ladder, factor: PerDataset) -> Ladder:
        inner = self.inner.scale_step_size(_merged(tuning.inner), factor.repeat(self.rungs))
        return tuning._replace(inner=self._split(inner))

    def describe(self, tuning: Ladder) -> dict[str, Any]:
        top = self.inner.describe(jax.tree.map(lambda x: x[:, -1], tuning.inner))
        return top | {"betas": tuning.betas, "energies": tuning.offsets}

    def _split(self, tree: Tree) -> Tree:
        return jax.tree.map(
            lambda x: x.reshape(len(x) // self.rungs, self.rungs, *x.shape[1:]), tree
        )


def log_evidence(
    counts: Mapping[str, np.ndarray], tuning: Mapping[str, np.ndarray]
) -> tuple[float, float]:
    """For one data set, with its standard error, from geometric bridges between neighbouring rungs."""
    up, down = (
        np.array([counts[n] for n in sorted(counts) if n.startswith(f"bridge {way}")])
        for way in ("up", "down")
    )
    ratios = (
        np.log(up.mean(1) / down.mean(1)) + np.diff(tuning["betas"], prepend=0) * tuning["energies"]
    )
    influence = (up / up.mean(1, keepdims=True) - down / down.mean(1, keepdims=True)).sum(0)
    return float(ratios.sum()), float(influence.std(ddof=1) / np.sqrt(len(influence)))


def _respaced(betas: np.ndarray, energies: np.ndarray) -> np.ndarray:
    """New β at equal steps of the communication barrier: the cumulative sum of swap rejection rates."""
    gaps = np.diff(betas, prepend=0, axis=1)[..., None]
    # Where the posterior is 0 no spacing helps, so those draws of the reference do not count.
    possible = np.isfinite(energies[:, :-1])
    chance = np.exp(np.minimum(gaps * np.nan_to_num(energies[:, :-1] - energies[:, 1:]), 0))
    rejection = 1 - (chance * possible).sum(-1) / np.maximum(possible.sum(-1), 1)
    # A rate near 1 stands for a barrier much larger than that.
    barrier = np.pad(erfinv(rejection.clip(1e-3, 0.995)).cumsum(1), ((0, 0), (1, 0)))
    logs = np.log(np.hstack([betas[:, :1], betas]))
    logs[:, 0] -= _REACH_DOWN * rejection[:, 0] ** 2 + 1
    steps = np.linspace(0, 1, betas.shape[1] + 1)[1:]
    return np.exp([np.interp(steps * b[-1], b, own) for b, own in zip(barrier, logs, strict=True)])


def _merged(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)
