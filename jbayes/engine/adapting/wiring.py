"""Setting up a `Funnel` for a group of effects: its hyperparameters, free coefficients and first values."""

import jax
import numpy as np

from jbayes.engine.adapting.probing import Probe
from jbayes.engine.adapting.scales import EffectGroup, ProbedPart
from jbayes.samplers.straightening.funnel import Funnel, Wiring

# The most shared and group-level hyperparameters that a funnel conditions on; more would cost more
# than they gain. Scales come first, then the smallest parts.
_MOST_SHARED, _MOST_LOCAL = 24, 2
# A dense basis costs the square of this in each gradient. Larger blocks are taken to be series.
LARGEST_ROTATION = 512


def first_guesses(
    probe: Probe, group: EffectGroup, known: list[ProbedPart], sides: np.ndarray, x: np.ndarray
) -> list[Funnel]:
    """A funnel for centred effects, and one for each scale by which they might be non-centred.

    The first source is the factor of the density that holds the strongest scale, and the second is
    all the rest. `known` are the parts that the effects depend on, and `sides` is
    `Space.bounded_sides`.
    """
    wiring, sources = _wired(group, known, sides)
    main, kinds = next(iter(group.scales)), np.array(wiring.kinds[1:])
    change = np.array([group.scales.get(part, 0.0) for part in sources])
    is_main = np.array([part is main for part in sources], bool)
    beside_main = is_main | [main.reach[part.entries].any() for part in sources]
    bounded = np.array([p.parents is None and sides[p.entries[0]] > 0 for p in sources], bool)
    in_exponent = (kinds != "natural") & ((change != 0) | bounded)
    in_location = (kinds == "plain") | ((kinds == "natural") & (change == 0))

    funnel = Funnel.plain(wiring, 1)
    funnel.precisions[:], funnel.free[0, 3:, 0] = 1, 1
    # A scale hardly shows while its source is the weaker one, so any bounded parameter may be one.
    in_the_rest = np.where(beside_main, (change != 0) & ~is_main, True)
    funnel.free[0, :2, 1:] = in_exponent & beside_main, in_exponent & in_the_rest
    funnel.free[0, 3:, 1:] = in_location & beside_main, (kinds == "plain") & ~is_main
    start = 2 * np.sign(change) * _log_scale(wiring, x)
    funnel.exponents[0, :2, 1:] = start * beside_main, start * ~beside_main
    funnel.origin[:, 1:] = np.median(funnel.features(x).shared[:, 1:], axis=-1)
    if wiring.basis == "dense":
        basis = probe.common_axes(group.effects, main.entries)
        funnel = funnel.replace(basis=jax.tree.map(lambda matrix: matrix[None], basis))
    found = [funnel]
    for scale in group.scales:
        own = np.array([part is scale for part in sources], bool)
        if (own & beside_main & (change > 0)).any():
            found.append(jax.tree.map(np.copy, funnel))
            found[-1].exponents[0, 2, 1:] = -start * own / 2
            found[-1].free[0, 2, 1:] = own & in_exponent
    return found


def _wired(
    group: EffectGroup, known: list[ProbedPart], sides: np.ndarray
) -> tuple[Wiring, list[ProbedPart]]:
    """Also returns the part that each feature but the constant is made from."""
    effects, known = group.effects, sorted(known, key=lambda part: part not in group.scales)
    local = [part for part in known if part.is_local_to(effects)]
    others = [part for part in known if part not in local]
    others = others[: (np.cumsum([len(part.entries) for part in others]) <= _MOST_SHARED).sum()]
    others, local = sorted(others, key=lambda part: part.entries[0]), local[:_MOST_LOCAL]
    shared = [entry for part in others for entry in part.entries.tolist()]
    half_lines, intervals = (np.flatnonzero(sides[shared] == count).tolist() for count in (1, 2))
    basis = "dense" if len(effects) <= LARGEST_ROTATION else "cosines"
    wiring = Wiring(
        tuple(effects.tolist()),
        tuple(shared),
        tuple(half_lines),
        tuple(intervals),
        tuple(tuple(np.asarray(part.parents)[effects].tolist()) for part in local),
        sum(part in group.scales for part in local),
        basis * (group.coupled and not local),
    )
    owners = [part for part in others for _ in part.entries]
    return wiring, [*owners, *(owners[i] for i in half_lines + 2 * intervals), *local]


def _log_scale(wiring: Wiring, x: np.ndarray) -> np.ndarray:
    """The weight of each feature but the constant in its parameter's log scale.

    On an interval that is the log distance from the nearer end: logit − softplus from the lower
    end, and softplus with its sign changed from the upper.
    """
    kinds, intervals = np.array(wiring.kinds[1:]), np.array(wiring.intervals, int)
    upper = np.median(x[0, np.array(wiring.shared, int)[intervals]], axis=-1) > 0
    weight = 1.0 * (kinds == "plain")
    weight[kinds == "softplus"], weight[intervals[upper]] = 2.0 * upper - 1, 0
    return weight
