"""Finding effects that are correlated within groups, and their standardised distribution on the host."""

from typing import Any

import jax
import numpy as np

from jbayes.engine.adapting.probing import PROBES, Probe
from jbayes.engine.adapting.scales import EffectGroup, ProbedPart
from jbayes.engine.executing.chains import Chains
from jbayes.engine.executing.chunk import Kernel
from jbayes.engine.executing.layout import padded
from jbayes.numerics.entries import Entries
from jbayes.numerics.records import Array
from jbayes.samplers.protocol import Sampler
from jbayes.samplers.straightening.correlated import Correlated, Decorrelated


def correlated_sets(
    probe: Probe, parts: list[ProbedPart], groups: list[EffectGroup]
) -> dict[tuple[Entries, ...], list[ProbedPart]]:
    """Each set of correlated effects (as `Correlated.kinds`), the smallest first, with its scales.

    The likelihood also makes a group's effects dependent, but through one scale only, the residual
    sd. A correlated prior shows as a cross-curvature that changes with more than one scale.
    """
    scales = {part: _scales_of(part, groups) for part in parts}
    left = [
        part
        for part in parts
        if scales[part]
        and part.is_local_to(part.entries)
        and not any(part in group.scales for group in groups)
    ]
    found = {}
    while left:
        first, kinds, shared = left.pop(0), [], list[ProbedPart]()
        for other in list(left):
            if not (first.is_local_to(other.entries) and other.is_local_to(first.entries)):
                continue
            own = list(dict.fromkeys(scales[first] + scales[other]))
            if sum(probe.couples(s.entries, first.entries, other.entries) for s in own) > 1:
                kinds.append(np.asarray(other.parents)[first.entries])
                shared += own
                left.remove(other)
        if kinds:
            found[tuple(tuple(x.tolist()) for x in (first.entries, *kinds))] = shared
    return found


def _scales_of(part: ProbedPart, groups: list[EffectGroup]) -> list[ProbedPart]:
    own = (group for group in groups if group.effects[0] in part.entries)
    return [scale for group in own for scale in group.scales if scale.parents is None]


class DecorrelatedDensity:
    """The density of the standardised effects, called like a `Density`: (data set, point, size)."""

    def __init__(self, chains: Chains, sets: tuple[Correlated, ...]) -> None:
        kernel = Kernel(Sampler(), chains.programs.kernel.target, None, (), ())
        like = sets, np.zeros((chains.layout.batch, chains.size, PROBES))
        self._sets = sets
        self._evaluate, self._standardise = (
            chains.over_batch(function, kernel, None, *like)
            for function in (_evaluate, _standardise)
        )

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, gradients = self._in_turns(self._evaluate, points)
        return values, gradients.mT

    def standardised(self, points: np.ndarray) -> np.ndarray:
        return self._in_turns(self._standardise, points).mT

    def _in_turns(self, program: Any, points: np.ndarray) -> Any:
        count = points.shape[1]
        turns = (points[:, first : first + PROBES].mT for first in range(0, count, PROBES))
        found = [program(self._sets, padded(own, -1, PROBES)) for own in turns]
        return jax.tree.map(lambda *x: np.concatenate(x, -1, dtype=float)[..., :count], *found)


def _evaluate(kernel: Kernel, _: None, sets: tuple[Correlated, ...], z: Array) -> Any:
    return Decorrelated.of(kernel.target, sets).value_and_grad(z)


def _standardise(kernel: Kernel, _: None, sets: tuple[Correlated, ...], theta: Array) -> Array:
    return Decorrelated.of(kernel.target, sets).standardised(theta)
