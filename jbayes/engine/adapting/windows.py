"""Learning from a warm-up window: which chains to tune from, which to restart, and the new tuning.

All of it runs in a `Workspace`: in NumPy on a CPU, and compiled on an accelerator.
"""

from typing import NamedTuple

import jax
import numpy as np

from jbayes.engine import thresholds as limits
from jbayes.engine.executing.chunk import Watch
from jbayes.engine.executing.layout import Layout
from jbayes.engine.starting.peaks import negligible_gap
from jbayes.numerics.arrays import namespace, with_rows
from jbayes.numerics.records import Array, Tree
from jbayes.samplers.protocol import Adaptation, Window

RESTART_REASONS = (
    "were not finite or could not move",
    "sat where the posterior has negligible mass",
)


class Health(NamedTuple):
    """Boolean arrays (data set, chain)."""

    # Fit to tune from: not broken, and not far below the median log density.
    usable: Array
    # Not finite, or unable to move.
    broken: Array
    # Settled where the posterior has negligible mass.
    negligible: Array


def learn(
    adaptation: Adaptation,
    states: list[Tree],
    tuning: Tree,
    rows: Array,
    watch: Watch,
    groups: Array,
    window: Window,
    *,
    layout: Layout,
    size: int,
) -> tuple[list[Tree], Tree, Array, Array]:
    """Adapt the data sets in `rows`, and restart their lost chains.

    Returns each tile's state, the tuning, the restarts as (row, reason), and the chains that still
    lag as (row, chain).
    """
    found = health(watch, size, window)
    state = jax.tree.map(lambda *tiles: layout.join(*tiles)[rows], *states)
    window = window.replace(observed=watch.observed, usable=found.usable)
    state, own = adaptation.update(state, jax.tree.map(lambda x: x[rows], tuning), window)
    xp = namespace(found.usable)
    restarts = xp.zeros((len(rows), len(RESTART_REASONS)), int)
    if window.stage == "learn" and (xp is not np or (found.broken | found.negligible).any()):
        source = donors(found, groups)
        state = jax.tree.map(lambda x: _of_chains(x, source), state)
        moved = source != xp.arange(len(groups))
        restarts = xp.stack([(moved & lost).sum(1) for lost in found[1:]], axis=1)
    states = [
        jax.tree.map(lambda old, new, t=tile: with_rows(old, rows, layout.cut(new, t)), old, state)
        for tile, old in enumerate(states)
    ]
    tuning = jax.tree.map(lambda old, new: with_rows(old, rows, new), tuning, own)
    return states, tuning, restarts, ~(found.usable | found.broken | found.negligible)


def shorten_steps(adaptation: Adaptation, tuning: Tree, chosen: Array) -> Tree:
    factor = namespace(chosen).where(chosen, limits.STEP_SIZE_CUT, 1.0)
    return adaptation.scale_step_size(tuning, factor)


def health(watch: Watch, size: int, window: Window) -> Health:
    xp, values = namespace(watch.parameters), watch.parameters
    broken = ~xp.isfinite(values[:, -1]).all(axis=1)
    moves = (values[:, 1:] != values[:, :-1]).any(axis=2).sum(axis=1)
    # A chain is immobile only if the others moved between nearly all of many records.
    usual = xp.sort(moves, axis=1)[:, (moves.shape[1] - 1) // 2, None] / max(
        values.shape[1] - 1, 12
    )
    broken |= (moves == 0) & (usual > 0.9) & (window.iterations >= limits.IMMOBILE_AFTER)
    if watch.height is None:
        return Health(~broken, broken, xp.zeros_like(broken))
    broken |= ~xp.isfinite(watch.height[:, -1])
    half = watch.height.shape[1] // 2
    late = xp.where(broken, -xp.inf, watch.height[:, half:].mean(axis=1))
    ranked, last = xp.sort(late, axis=1), late.shape[1] - 1
    median, upper = (ranked[:, -(-last * quarters // 4), None] for quarters in (2, 3))
    usable = ~broken & ~(late < median - 8 * (upper - median) - 5 - size**0.5)
    # A chain whose log density is still rising may be on its way to another mode, so it stays.
    rise, gap = late - watch.height[:, : max(half, 1)].mean(axis=1), median - late
    most = negligible_gap(size)
    if xp is not np or window.index >= limits.WINDOWS_BEFORE_WIDTHS_COUNT:
        measured = _gap_given_widths(values, size)
        most = xp.where(window.index >= limits.WINDOWS_BEFORE_WIDTHS_COUNT, measured, most)
    negligible = ~broken & (gap > most) & (rise < 0.02 * gap)
    return Health(usable, broken, negligible & (window.index >= limits.WINDOWS_BEFORE_RESTART))


def _gap_given_widths(values: Array, size: int) -> Array:
    """(data set, chain): how far below the median log density a chain's region has no mass.

    The region is taken to be four times as wide in every coordinate as the chain has found it.
    `values` is (data set, record, monitored coordinate, chain).
    """
    xp, width = namespace(values), values.std(axis=1)
    usual = xp.sort(width, axis=-1)[..., width.shape[-1] // 2, None]
    wider = xp.log(4 * xp.fmax(width / usual, 1)).sum(axis=1)
    unwatched = negligible_gap(max(size - width.shape[1], 0)) - negligible_gap(0)
    return xp.fmin(limits.NEGLIGIBLE_GAP + wider + unwatched, negligible_gap(size))


def donors(health: Health, groups: Array) -> Array:
    """The chain whose state each one takes: itself, or if it is lost a sound one, of its group if any."""
    xp, (datasets, chains) = namespace(health.usable), health.usable.shape
    lost, own = health.broken | health.negligible, xp.arange(chains)
    sound = health.usable & ~lost
    labels = xp.where(sound, groups, chains)
    order = xp.argsort(labels, axis=1, stable=True)
    # Offsets make one sorted list of all data sets, which one search serves.
    row = xp.arange(datasets)[:, None]
    ranked = (xp.take_along_axis(labels, order, 1) + row * (chains + 1)).ravel()
    first, stop = (
        xp.searchsorted(ranked, groups + row * (chains + 1), side=side) - row * chains
        for side in ("left", "right")
    )
    anyone = sound.sum(1, keepdims=True)
    place = xp.where(stop > first, first + own % (stop - first).clip(1), own % anyone.clip(1))
    return xp.where(lost & (anyone > 0), xp.take_along_axis(order, place, 1), own)


def _of_chains(array: Array, source: Array) -> Array:
    index = source.reshape(len(source), *[1] * (array.ndim - 2), -1)
    return namespace(array).take_along_axis(array, index, -1)
