"""HMC on a reparameterised ("straightened") posterior, whose map is refitted in each warm-up window.

The map from HMC's coordinates z to the model's is a composition of layers.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.model.data import cast
from jbayes.model.target import Target
from jbayes.numerics import fisher
from jbayes.numerics.arrays import where_rows
from jbayes.numerics.entries import Entries, entries_of
from jbayes.numerics.records import Array, Key, Numeric, Record, Tree, static
from jbayes.numerics.shapes import PerChain, PerDataset, Positions
from jbayes.numerics.threads import in_parallel
from jbayes.samplers import step_size
from jbayes.samplers.gradient import Geometry
from jbayes.samplers.hmc import HMCState
from jbayes.samplers.protocol import (
    Adaptation,
    Clock,
    Combinator,
    Cost,
    Guess,
    Info,
    Sampler,
    Window,
)
from jbayes.samplers.straightening import funnel_fit
from jbayes.samplers.straightening.correlated import Correlated, Decorrelated
from jbayes.samplers.straightening.funnel import Funnel, Wiring
from jbayes.samplers.straightening.heavy_tails import HeavyTails
from jbayes.samplers.straightening.margins import Margins

Layer = Funnel | HeavyTails | Margins
# Layers are in the order in which they take z to the model's point.
Layers = tuple[Layer, ...]

FITTED_POINTS, ANCHORS = 128, 16
# A refit that moves no point by this many conditional sds is discarded, since adopting one means
# transforming the window's records again.
_WORTHWHILE_CHANGE = 0.25
# Points are mapped in blocks whose arrays stay in a core's cache.
_CACHED_ENTRIES = 2**16


@dataclass(frozen=True)
class Plan:
    """The entries that each layer moves."""

    heavy_tailed: Entries
    scales: Entries
    funnels: tuple[Wiring, ...]
    # The `kinds` of each set of correlated effects. They come last, after all layers.
    correlated: tuple[tuple[Entries, ...], ...] = ()

    @staticmethod
    def of(layers: Layers, correlated: Sequence[Correlated] = ()) -> "Plan":
        entries = {type(x): x.entries for x in layers if not isinstance(x, Funnel)}
        funnels = tuple(layer.wiring for layer in layers if isinstance(layer, Funnel))
        kinds = tuple(own.kinds for own in correlated)
        return Plan(entries.get(HeavyTails, ()), entries.get(Margins, ()), funnels, kinds)

    @property
    def effects(self) -> Entries:
        blocks = [*(wiring.effects for wiring in self.funnels), *sum(self.correlated, ())]
        return sum(blocks, ())

    @property
    def moved(self) -> int:
        return len(self.heavy_tailed) + len(self.effects)

    def blank(self, datasets: int) -> Layers:
        tails = [HeavyTails.plain(self.heavy_tailed, datasets)] * bool(self.heavy_tailed)
        margins = [Margins.plain(self.scales, datasets)] * bool(self.scales)
        return (*tails, *margins, *(Funnel.plain(wiring, datasets) for wiring in self.funnels))


class StraightenedState(NamedTuple):
    position: Positions
    log_density: PerChain
    # The state of HMC in z, whose log density shows whether a chain lags.
    inner: tuple[HMCState]


class StraightenedTuning(NamedTuple):
    layers: Layers
    # Points in the neck and mouth of each funnel and their gradients, as (2, size, point). Every
    # refit includes them.
    anchors: Array
    inner: Tree
    correlated: tuple[Correlated, ...] = ()


class _Straight(Record):
    """The distribution of z."""

    target: Target
    layers: Layers

    def value_and_grad(self, z: Array) -> tuple[Array, Array]:
        theta, log_jacobian, pull_back = forward(self.layers, z)
        log_density, gradient = self.target.value_and_grad(theta)
        return log_density + log_jacobian, pull_back(gradient)


class Straightened(Combinator):
    inner: Sampler
    plan: Plan = static()

    @staticmethod
    def state_around(inner: HMCState) -> StraightenedState:
        """There is no `init`: chains come from plain HMC, by `Straightening.taken_over`."""
        return StraightenedState(inner.position, inner.log_density, (inner,))

    def step(
        self,
        key: Key,
        state: StraightenedState,
        target: Target,
        tuning: StraightenedTuning,
        clock: Clock,
    ) -> tuple[StraightenedState, Info]:
        base: Any = Decorrelated.of(target, tuning.correlated) if tuning.correlated else target
        straight: Any = _Straight(base, tuning.layers)
        inner, info = self.inner.step(key, state.inner[0], straight, tuning.inner, clock)
        theta, log_jacobian, _ = forward(tuning.layers, inner.position)
        if tuning.correlated:
            theta, more = base.placed(theta)
            log_jacobian += more
        # A rejected chain keeps its exact position, or rounding would hide that it is stuck.
        stayed = inner.log_density == state.inner[0].log_density
        theta = jnp.where(stayed, state.position, theta)
        return StraightenedState(theta, inner.log_density - log_jacobian, (inner,)), info

    def adaptation(self) -> "Straightening":
        return Straightening(self.inner.adaptation(), self.plan)

    def cost(self, target: Target) -> Cost:
        return self.inner.cost(target)


class Straightening(Adaptation):
    on_host: ClassVar[bool] = True

    inner: Adaptation
    plan: Plan = static()

    def initial(self, guess: Guess) -> StraightenedTuning:
        datasets, size = guess.mean.shape
        anchors = np.zeros((datasets, 2, size, ANCHORS))
        layers, own = self.plan.blank(datasets), self.inner.initial(guess)
        sets = (Correlated.around(kinds, anchors[:, 0]) for kinds in self.plan.correlated)
        return StraightenedTuning(layers, anchors, own, tuple(sets))

    def taken_over(
        self,
        state: HMCState,
        layers: Layers,
        anchors: np.ndarray,
        x: np.ndarray,
        gradient: np.ndarray,
    ) -> tuple[HMCState, StraightenedTuning]:
        """The state of z from plain HMC's, with layers that were fitted to the points `x`."""
        z, _, gradient = straightened(layers, x, gradient)
        mean = z.mean(-1)
        centred = z - mean[..., None], gradient - gradient.mean(-1, keepdims=True)
        own = self.inner.initial(Guess(mean, np.ones_like(mean), None, np.ones(len(z), bool)))
        metric = fisher.refit(own.geometry.metric, *centred, 3.0)
        own = own._replace(geometry=Geometry(metric, np.full(len(z), 0.6), own.geometry.max_steps))
        tuning = StraightenedTuning(layers, anchors, own)
        z, log_jacobian, gradient = straightened(layers, state.position, state.gradient)
        log_density, own_step = (
            state.log_density + log_jacobian,
            step_size.neutral(state.log_density),
        )
        return HMCState(z, log_density, gradient, own_step, state.trajectory), tuning

    def observe(self, state: StraightenedState) -> Tree:
        return self.inner.observe(state.inner[0])

    def update(
        self, state: StraightenedState, tuning: StraightenedTuning, window: Window
    ) -> tuple[StraightenedState, StraightenedTuning]:
        old, inner = cast(tuning.layers, np.float64), state.inner[0]
        refits = old and window.stage != "settle"
        layers = _after_window(old, tuning.anchors, window) if refits else old
        if layers is not old:
            seen = _fewer_records(window.observed)
            # The chains' present state goes along as one more record.
            z, gradient = (
                np.concatenate([records, now[:, None]], axis=1).transpose(0, 2, 1, 3)
                for records, now in (
                    (seen.position, inner.position),
                    (seen.gradient, inner.gradient),
                )
            )
            flat = (x.reshape(*x.shape[:2], -1) for x in (z, gradient))
            z, gain, gradient = (
                x.reshape(*x.shape[:2], -1, z.shape[-1]).transpose(0, 2, 1, 3)
                for x in _under_new_layers(old, layers, *flat)
            )
            seen = seen._replace(position=z[:, :-1], gradient=gradient[:, :-1])
            window = window.replace(observed=seen)
            log_density = inner.log_density + gain[:, -1, 0]
            inner = inner._replace(
                position=z[:, -1], log_density=log_density, gradient=gradient[:, -1]
            )
        inner, own = self.inner.update(inner, tuning.inner, window)
        return state._replace(inner=(inner,)), tuning._replace(layers=layers, inner=own)

    def scale_step_size(self, tuning: StraightenedTuning, factor: PerDataset) -> StraightenedTuning:
        return tuning._replace(inner=self.inner.scale_step_size(tuning.inner, factor))

    def describe(self, tuning: StraightenedTuning) -> dict[str, Any]:
        return self.inner.describe(tuning.inner)


def straightened(layers: Sequence[Layer], x: Array, gradient: Array) -> tuple[Array, Array, Array]:
    """z, the log Jacobian and the gradient of z, from the model's points and gradients."""
    total: Numeric = 0.0
    for layer in reversed(layers):
        x, log_jacobian, gradient = layer.inverse(x, gradient)
        total += log_jacobian
    return x, total, gradient


def pushed_forward(layers: Layers, z: Array, gradient: Array) -> tuple[Array, Array, Array]:
    """The inverse of `straightened`, with the same log Jacobian."""
    total: Numeric = 0.0
    for layer in layers:
        z, log_jacobian, gradient = layer.pushed_forward(z, gradient)
        total += log_jacobian
    return z, total, gradient


def forward(layers: Layers, z: Array) -> tuple[Array, Array, Callable[[Array], Array]]:
    """The model's point, the log Jacobian, and a function from its gradient to that of z."""
    total: Numeric = 0.0
    steps: list[Callable[[Array], Array]] = []
    for layer in layers:
        z, log_jacobian, pulled_back = layer.forward(z)
        total, steps = total + log_jacobian, [pulled_back, *steps]
    return z, total, lambda gradient: functools.reduce(lambda g, step: step(g), steps, gradient)


def _under_new_layers(
    old: Layers, new: Layers, z: np.ndarray, gradient: np.ndarray
) -> list[np.ndarray]:
    """The same points under new layers: z, the gain in log density as one row, and the gradient."""
    while old and old[-1] is new[-1]:
        old, new = old[:-1], new[:-1]

    def moved(first: int) -> tuple[np.ndarray, ...]:
        with np.errstate(all="ignore"):
            own = (x[..., first : first + step] for x in (z, gradient))
            x, before, slope = pushed_forward(old, *own)
            x, after, slope = straightened(new, x, slope)
            return x, (after - before + np.zeros_like(x[:, 0]))[:, None], slope

    step = max(_CACHED_ENTRIES // math.prod(z.shape[:2]), 16)
    blocks = in_parallel(moved, range(0, z.shape[-1], step))
    return [np.concatenate(x, axis=-1) for x in zip(*blocks, strict=True)]


def refitted(old: Layers, x: Array, gradient: Array, anchors: Array) -> Layers:
    count, layers = anchors.shape[-1], list[Layer]()
    x, gradient = (np.concatenate([a, anchors[:, i]], -1) for i, a in enumerate((x, gradient)))
    misfit = np.zeros_like(x[:, :1])
    for layer in reversed(old):
        refit: Any = funnel_fit.refit if isinstance(layer, Funnel) else type(layer).refit
        if isinstance(layer, Margins):
            # Where the effects are not well standardised, the gradient says little of the marginal.
            x[..., -count:] = np.where(misfit[..., -count:] < 0.3, x[..., -count:], np.nan)
        layers.insert(0, refit(layer, x, gradient, count))
        if len(layers) < len(old):
            x, _, gradient = layers[0].inverse(x, gradient)
            if isinstance(layer, Funnel):
                z, slope = (entries_of(each, layer.wiring.effects) for each in (x, gradient))
                misfit += abs(z * (z + slope)).mean(1, keepdims=True)
    return tuple(layers)


def _after_window(old: Layers, anchors: Array, window: Window) -> Layers:
    """`old` itself if no data set gains."""
    z, gradient = _spread_points(window, old)
    layers = refitted(old, *pushed_forward(old, z, gradient)[::2], anchors)
    new, _, gradient = _under_new_layers(old, layers, z, gradient)
    changes = [(entries_of(new - z, _moved_by(layer)) ** 2).mean(1).max(-1) for layer in old]
    change = np.sqrt(np.max(changes, axis=0))
    gains = (change > _WORTHWHILE_CHANGE) & np.isfinite(change + gradient.sum((1, 2)))
    return where_rows(gains, layers, old)


def _moved_by(layer: Layer) -> Entries:
    return layer.wiring.effects if isinstance(layer, Funnel) else layer.entries


def _spread_points(window: Window, layers: Layers) -> tuple[np.ndarray, np.ndarray]:
    """Some of a window's points and gradients, with those furthest out in each scale among them."""
    seen = window.observed
    # A chain that lags is slow to catch up until the layers are right where it is.
    window = window.replace(usable=np.isfinite(seen.gradient).all((1, 2)))
    z, gradient = (window.uncentred(x) for x in (seen.position, seen.gradient))
    count = z.shape[-1]
    if count <= FITTED_POINTS:
        return z, gradient
    chosen = [np.linspace(0, count - 1, FITTED_POINTS).astype(int)[None].repeat(len(z), 0)]
    for layer in layers:
        for entry in layer.entries if isinstance(layer, Margins) else ():
            chosen.append(np.argsort(z[:, entry])[:, [0, 1, 2, 3, -4, -3, -2, -1]])
    index = np.concatenate(chosen, axis=1)[:, None]
    return np.take_along_axis(z, index, -1), np.take_along_axis(gradient, index, -1)


def _fewer_records(seen: HMCState) -> HMCState:
    """A thinned window, since transforming a record costs as much as sampling it."""
    _, records, size, chains = seen.position.shape
    wanted = max(-(-max(512, 12 * min(size, 64)) // chains), 4)
    return jax.tree.map(lambda x: x[:, :: max(records // wanted, 1)], seen)
