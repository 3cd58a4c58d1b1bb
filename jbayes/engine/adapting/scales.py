"""Which parameters are the scales of which effects.

A hyperparameter is a scale of some effects if moving it changes their curvature, in the same
direction at every point that is probed, and changes their gradient in opposite ways on the two
sides of their mean.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jbayes.engine.adapting.probing import Probe
from jbayes.model.space import Space

# The least change in log curvature, over two sds of a scale, and the share of probes that agree.
_LEAST_CHANGE, _AGREEING = 0.05, 0.85
# A scale is moved at least this far, since chains may not yet have reached its small values.
_LEAST_SHIFT = 0.5


@dataclass(eq=False)
class ProbedPart:
    """One coordinate, or a block of exchangeable ones, and what finite differences showed of it."""

    entries: np.ndarray
    # The entries whose gradient it changes, and at each probe the change in their log curvature.
    reach: np.ndarray
    change: np.ndarray
    # Its posterior sd, divided by the shift that was made.
    share: float
    # For a block, as `Probe.sole_parents`.
    parents: np.ndarray | None

    def scaling(self, entries: np.ndarray) -> float:
        """The usual change in the log curvature of `entries`; 0 unless it is their scale."""
        entries = entries[self.reach[entries]]
        if not len(entries) or not (self.parents is None or self.is_local_to(entries)):
            return 0.0
        changes = np.median(self.change[:, entries], axis=1)
        usual = float(np.median(changes))
        return usual * (abs(usual) > _LEAST_CHANGE and (changes * usual > 0).mean() > _AGREEING)

    def is_local_to(self, entries: np.ndarray) -> bool:
        """Whether each of `entries` depends on one entry of this block."""
        return self.parents is not None and bool((self.parents[entries] >= 0).all())


class EffectGroup(NamedTuple):
    effects: np.ndarray
    # Each scale's `scaling`, the strongest first.
    scales: dict[ProbedPart, float]
    # Whether the effects depend on each other, given the rest.
    coupled: bool


def probed(probe: Probe, entries: np.ndarray, sides: np.ndarray, apart: list[slice]) -> ProbedPart:
    spread = probe.spread[entries]
    shift = np.maximum(spread, _LEAST_SHIFT * (sides[entries] == 1))
    parents = probe.sole_parents(entries) if len(entries) > 1 else None
    return ProbedPart(
        entries, *probe.response(entries, shift, apart), np.mean(spread / shift), parents
    )


def effect_groups(probe: Probe, parts: list[ProbedPart], space: Space) -> list[EffectGroup]:
    """Effects that have the same scales, from the largest group to the smallest."""
    owners, bounded = space.owners(), space.bounded_sides() > 0
    found: list[EffectGroup] = []
    singles: dict[frozenset[ProbedPart], list[ProbedPart]] = {}
    in_blocks = [entry for part in parts if part.parents is not None for entry in part.entries[:1]]
    for part in reversed(parts):
        taken = np.concatenate([np.zeros(0, int), *(group.effects for group in found)])
        # A single entry that acts on a block is one of its hyperparameters.
        if part.parents is None and (part.reach[in_blocks].any() or part.reach[taken].any()):
            continue
        smaller = [p for p in parts if p is not part and len(p.entries) <= len(part.entries)]
        scales = [p for p in smaller if p.entries[0] not in taken and p.scaling(part.entries)]
        if part.parents is None and bounded[part.entries[0]]:
            # In a product of two entries each scales the other, and the bounded one is the scale.
            scales = [p for p in scales if bounded[p.entries[0]]]
        scales = [
            p for p in scales if probe.acts_as_scale(p.entries, part.entries[p.reach[part.entries]])
        ]
        if scales and part.parents is None:
            # Entries of one parameter go together, though a scale may show in only some of them.
            owner, joined = owners[part.entries[0]], frozenset(scales)
            kin = [
                k for k, own in singles.items() if k & joined and owners[own[0].entries[0]] == owner
            ]
            members = [part, *(member for key in kin for member in singles.pop(key))]
            singles.setdefault(joined.union(*kin), []).extend(members)
        elif scales:
            reached = np.array([scale.reach[part.entries] for scale in scales])
            for kind in np.unique(reached[:, reached.any(0)], axis=1).T:
                effects = part.entries[(kind == reached.T).all(1)]
                coupled = (np.asarray(part.parents)[effects] != effects).any()
                found.append(_group(effects, scales, bool(coupled)))
    for shared, members in sorted(singles.items(), key=lambda item: -len(item[1])):
        members = [part for part in members if not any(part in other for other in singles)]
        if members:
            found.append(_group_of_singles(members, [part for part in parts if part in shared]))
    return [group for group in found if group.scales]


def _group_of_singles(members: list[ProbedPart], scales: list[ProbedPart]) -> EffectGroup:
    """Scalar effects as a group. One that interacts with all the others is their mean, and is left out."""
    entries = np.array([part.entries[0] for part in members])
    acts = np.array([part.reach[entries] for part in members]) & ~np.eye(len(entries), dtype=bool)
    is_mean = acts.sum(1) == len(entries) - 1
    kept = ~is_mean | is_mean.all()
    return _group(np.sort(entries[kept]), scales, bool(acts[kept][:, kept].any()))


def _group(effects: np.ndarray, scales: list[ProbedPart], coupled: bool) -> EffectGroup:
    changes = {scale: change for scale in scales if (change := scale.scaling(effects))}
    return EffectGroup(effects, dict(sorted(changes.items(), key=lambda x: -abs(x[1]))), coupled)
