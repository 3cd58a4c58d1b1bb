"""Finding funnels and heavy tails, and fitting the changes of variables (layers) that remove them."""

from collections.abc import Collection

import numpy as np

from jbayes.engine.adapting.probing import Probe
from jbayes.engine.adapting.scales import EffectGroup, ProbedPart, effect_groups, probed
from jbayes.engine.adapting.wiring import first_guesses
from jbayes.model.space import Space
from jbayes.numerics.entries import entries_of
from jbayes.samplers.straightening import funnel_fit
from jbayes.samplers.straightening.heavy_tails import HeavyTails
from jbayes.samplers.straightening.margins import Margins
from jbayes.samplers.straightening.sampler import Layer

# A funnel is worth removing if the log curvature of its effects has this sd, or if it adds this
# share to the variance of the log density. Then a trajectory can cross only part of the scale's
# range.
_STRONG_SD, _STRONG_VARIANCE = 0.5, 0.5
# A long block of dependent effects is modelled as a stationary series, unless the mean squared
# residual of that fit exceeds this.
_NO_SERIES = 0.5
_FEW = 16
# A tail is heavy if, this many interquartile ranges out, the density falls as a power below this
# one.
_FAR, _HEAVY_POWER = 30, 4.0


def find_effects(
    probe: Probe, space: Space, necks_only: bool = False
) -> tuple[list[ProbedPart], list[EffectGroup]]:
    """The parts of the flat vector, and the groups of effects if any has a strong funnel.

    With `necks_only`, one that only slows the chains is not strong.
    """
    # With few effects, moving their mean too would mask their own curvature, so each parameter is
    # moved separately.
    apart = (
        list(space.slices().values())
        if len(found := probe.parts(space)) == space.size <= _FEW
        else [slice(None)]
    )
    parts = [probed(probe, entries, space.bounded_sides(), apart) for entries in found]
    groups = effect_groups(probe, parts, space)
    strong = any(_is_strong(group, space.size, necks_only) for group in groups)
    return parts, groups if strong else []


def find_layers(
    probe: Probe,
    space: Space,
    parts: list[ProbedPart],
    groups: list[EffectGroup],
    x: np.ndarray,
    gradient: np.ndarray,
    known_scales: Collection[int] = (),
) -> list[Layer]:
    """Layers fitted to one data set's points, (1, size, point), or none if they would not help.

    `known_scales` are the scales of effects that have been standardised already.
    """
    sides = space.bounded_sides()
    layers: list[Layer] = []
    moved, passed_on = np.zeros(space.size, bool), list[tuple[np.ndarray, list[ProbedPart]]]()
    for group in groups:
        moved[group.effects] = True
        # A layer cannot condition on effects that it, or a layer applied after it, transforms.
        known = [p for p in parts if p.reach[group.effects].any() and not moved[p.entries].any()]
        # Standardising effects in effect integrates them out, so their neighbours now depend on
        # whatever they depended on.
        for later, inherited in passed_on:
            if any(p.reach[later].any() for p in parts if p.entries[0] in group.effects):
                known += [p for p in inherited if p not in known and not moved[p.entries].any()]
        passed_on.append((group.effects, known))
        candidates = first_guesses(probe, group, known, sides, x)
        funnel = funnel_fit.first_fit(candidates, x, gradient)
        z, _, pulled = funnel.inverse(x, gradient)
        residual = np.median((entries_of(z + pulled, funnel.wiring.effects) ** 2).mean(1))
        if np.isfinite(z + pulled).all() and (
            funnel.wiring.basis != "cosines" or residual < _NO_SERIES
        ):
            layers, x, gradient = [funnel, *layers], z, pulled
    singles = [part for part in parts if part.parents is None and not moved[part.entries[0]]]
    scales = [
        part
        for part in singles
        if part.entries[0] in known_scales or any(part in group.scales for group in groups)
    ]
    if scales and (layers or known_scales):
        layers.insert(0, Margins.plain(tuple(sorted(int(p.entries[0]) for p in scales)), 1))
    others = [
        part.entries for part in parts if part not in scales and not moved[part.entries].any()
    ]
    if heavy := _heavy_tailed(probe, others, x[0]):
        layers.insert(0, HeavyTails.plain(heavy, 1).refit(x, gradient, 0))
    return layers


def _is_strong(group: EffectGroup, size: int, necks_only: bool) -> bool:
    sd = np.linalg.norm([change * scale.share / 2 for scale, change in group.scales.items()])
    variance = (len(group.effects) * sd / 2) ** 2
    return bool(sd > _STRONG_SD or (not necks_only and variance > _STRONG_VARIANCE * size / 2))


def _heavy_tailed(probe: Probe, parts: list[np.ndarray], x: np.ndarray) -> tuple[int, ...]:
    found: list[int] = []
    for entries in parts:
        low, high = np.quantile(x[entries], [0.25, 0.75], axis=1)
        heavy = probe.tail_powers(entries, _FAR * (high - low)) < _HEAVY_POWER
        # A block is moved as a whole, so among many entries a few look heavy by chance.
        found += entries[heavy].tolist() if heavy.mean() > 0.05 else []
    return tuple(sorted(found))
