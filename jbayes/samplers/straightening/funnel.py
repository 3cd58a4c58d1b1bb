"""A change of variables that removes one funnel, by standardising its effects.

Given the hyperparameters h, each effect's density is taken to be the product of two normal factors,
or sources, such as its prior and its likelihood. Source k has the precision λₖ = aₖ exp(cₖ·h) and
the location mₖ = bₖ·h. Then

    x = exp(e·h) (λ₁m₁ + λ₂m₂) / (λ₁ + λ₂) + z / √(λ₁ + λ₂)

makes z standard normal. That is exact for normal groups with much data or little, centred (e = 0)
or not. Each effect has its own a and b, and all share c and e.

Points are (..., size, point), in NumPy or JAX, and the coefficients have the same leading axes.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from jbayes.numerics import elementary
from jbayes.numerics.arrays import namespace
from jbayes.numerics.cosines import Cosines
from jbayes.numerics.entries import Entries, added_at, entries_of, with_entries
from jbayes.numerics.metric import Dense
from jbayes.numerics.products import column_sums, product, transposed_product
from jbayes.numerics.records import Array, Record, static


@dataclass(frozen=True)
class Wiring:
    """Which coordinates a funnel transforms (its effects), and which it conditions on."""

    effects: Entries
    # Hyperparameters of all the effects. A bounded one also enters on its natural scale;
    # `half_lines` and `intervals` are the positions in `shared` of those bounded on one side and on
    # both.
    shared: Entries
    half_lines: Entries = ()
    intervals: Entries = ()
    # Hyperparameters of which each effect has its own: a local scale, or its group's mean.
    local: tuple[Entries, ...] = ()
    # How many of those, from the first, are scales.
    local_scales: int = 0
    # The basis in which the effects are independent, if they are not as they stand: "dense" for a
    # learnt one, or "cosines" for a long series.
    basis: str = ""

    @property
    def width(self) -> int:
        """The shared features: 1, the hyperparameters, and functions of the bounded ones."""
        return 1 + len(self.shared) + len(self.half_lines) + 2 * len(self.intervals)

    @property
    def kinds(self) -> list[str]:
        """What each feature is, with the local ones last."""
        natural = ["natural"] * (len(self.half_lines) + len(self.intervals))
        bounded = natural + ["softplus"] * len(self.intervals)
        return ["constant", *["plain"] * len(self.shared), *bounded, *["plain"] * len(self.local)]


class Features(NamedTuple):
    # (..., feature, point), and (..., effect, point) for each local one.
    shared: Array
    local: list[Array]


class Law(NamedTuple):
    """The effects' conditional distribution at some points. Arrays are (..., effect, point)."""

    mean: Array
    sd: Array
    # For each source, its share of the precision and its location.
    shares: tuple[Array, Array]
    locations: tuple[Array, Array]
    # exp(e·h).
    stretch: Array


class Funnel(Record):
    wiring: Wiring = static()
    # Subtracted from the shared features.
    origin: Array
    # c₁, c₂ and e, as (3, feature), with the local features last.
    exponents: Array
    # a as (source, effect), and b as (source, effect, feature).
    precisions: Array
    slopes: Array
    # Which of c₁, c₂, e, b₁ and b₂ may be other than 0, as (5, feature).
    free: Array
    basis: Dense | Cosines | None

    @staticmethod
    def plain(wiring: Wiring, datasets: int) -> "Funnel":
        """The identity map."""
        size, features = len(wiring.effects), wiring.width + len(wiring.local)
        basis: Dense | Cosines | None = Cosines() if wiring.basis == "cosines" else None
        if wiring.basis == "dense":
            basis = Dense.diagonal(np.ones((datasets, size)))
        return Funnel(
            wiring,
            np.zeros((datasets, wiring.width)),
            np.zeros((datasets, 3, features)),
            np.full((datasets, 2, size), 0.5),
            np.zeros((datasets, 2, size, features)),
            np.zeros((datasets, 5, features)),
            basis,
        )

    def forward(self, z: Array) -> tuple[Array, Array, Callable[[Array], Array]]:
        """The model's point, the log Jacobian, and a function from its gradient to that of z."""
        features, own = self.features(z), entries_of(z, self.wiring.effects)
        law = self.law(features)
        offset = law.sd * own
        effects = law.mean + offset if self.basis is None else self.basis.color(law.mean + offset)
        pulled_back = functools.partial(
            self._pulled_back, features=features, law=law, offset=offset
        )
        return with_entries(z, self.wiring.effects, effects), _log_product(law.sd), pulled_back

    def inverse(self, x: Array, gradient: Array) -> tuple[Array, Array, Array]:
        """z, the log Jacobian and the gradient of z, from the model's point and gradient."""
        features, entries = self.features(x), self.wiring.effects
        law = self.law(features)
        offset = self.effects(x) - law.mean
        z, gradient = (
            with_entries(x, entries, offset / law.sd),
            self._pulled_back(gradient, features, law, offset),
        )
        return z, _log_product(law.sd), gradient

    def pushed_forward(self, z: Array, gradient: Array) -> tuple[Array, Array, Array]:
        """The model's point, the log Jacobian and the model's gradient, from z and its gradient."""
        features, entries = self.features(z), self.wiring.effects
        law = self.law(features)
        offset, slope = law.sd * entries_of(z, entries), entries_of(gradient, entries) / law.sd
        gradient = self._with_influence(gradient, features, law, offset, slope, -1)
        effects = law.mean + offset
        if self.basis is not None:
            effects, slope = self.basis.color(effects), self.basis.color_gradient(slope)
        x, gradient = with_entries(z, entries, effects), with_entries(gradient, entries, slope)
        return x, _log_product(law.sd), gradient

    def effects(self, x: Array) -> Array:
        own = entries_of(x, self.wiring.effects)
        return own if self.basis is None else self.basis.whiten(own)

    def effect_gradient(self, gradient: Array) -> Array:
        own = entries_of(gradient, self.wiring.effects)
        return own if self.basis is None else self.basis.whiten_gradient(own)

    def features(self, points: Array) -> Features:
        xp, wiring = namespace(points), self.wiring
        shared = entries_of(points, wiring.shared)
        parts = [xp.ones_like(points[..., :1, :]), shared]
        if wiring.half_lines:
            parts.append(xp.exp(entries_of(shared, wiring.half_lines)))
        if wiring.intervals:
            logits = entries_of(shared, wiring.intervals)
            softplus = xp.maximum(logits, 0) + _log(1 + xp.exp(-abs(logits)))
            parts += [xp.exp(logits - softplus), softplus]
        local = [entries_of(points, entries) for entries in wiring.local]
        return Features(xp.concatenate(parts, axis=-2) - self.origin[..., None], local)

    def law(self, features: Features) -> Law:
        xp, width, (shared, local) = namespace(features.shared), self.wiring.width, features
        powers = product(self.exponents[..., :width], shared)
        logs = [powers[..., row, None, :] for row in range(3)]
        locations = [product(self.slopes[..., row, :, :width], shared) for row in range(2)]
        for place, own in enumerate(local, width):
            locations = [
                m + self.slopes[..., k, :, place, None] * own for k, m in enumerate(locations)
            ]
            if place - width < self.wiring.local_scales:
                logs = [
                    x + self.exponents[..., k, place, None, None] * own for k, x in enumerate(logs)
                ]
        first, second = (self.precisions[..., k, :, None] * xp.exp(logs[k]) for k in range(2))
        variance, stretch = 1 / (first + second), xp.exp(logs[2])
        shares = first * variance, second * variance
        mean = stretch * (shares[0] * locations[0] + shares[1] * locations[1])
        return Law(mean, xp.sqrt(variance), shares, (locations[0], locations[1]), stretch)

    def _pulled_back(self, gradient: Array, features: Features, law: Law, offset: Array) -> Array:
        slope = self.effect_gradient(gradient)
        gradient = with_entries(gradient, self.wiring.effects, law.sd * slope)
        return self._with_influence(gradient, features, law, offset, slope, 1)

    def _with_influence(
        self, gradient: Array, features: Features, law: Law, offset: Array, slope: Array, sign: int
    ) -> Array:
        """Add to the hyperparameters' gradient the chain-rule terms that pass through the effects."""
        xp, wiring, width = namespace(gradient), self.wiring, self.wiring.width
        widening = (slope * offset + 1) / 2
        by_location = [slope * law.stretch * share for share in law.shares]
        by_log = [
            share * (slope * (law.stretch * location - law.mean) - widening)
            for share, location in zip(law.shares, law.locations, strict=True)
        ] + [slope * law.mean]
        totals = xp.stack([column_sums(x) for x in by_log], axis=-2)
        by_feature = product(self.exponents[..., :width].mT, totals)
        for row, weight in enumerate(by_location):
            by_feature += transposed_product(self.slopes[..., row, :, :width], weight)
        gradient = added_at(gradient, wiring.shared, sign * self._by_shared(features, by_feature))
        for place, entries in enumerate(wiring.local, width):
            own = sum(self.slopes[..., k, :, place, None] * x for k, x in enumerate(by_location))
            if place - width < wiring.local_scales:
                own += sum(
                    self.exponents[..., k, place, None, None] * x for k, x in enumerate(by_log)
                )
            gradient = added_at(gradient, entries, sign * own)
        return gradient

    def _by_shared(self, features: Features, by_feature: Array) -> Array:
        wiring, values = self.wiring, features.shared + self.origin[..., None]
        counts = len(wiring.shared), len(wiring.half_lines), *[len(wiring.intervals)] * 2
        places = list(
            itertools.starmap(slice, itertools.pairwise(itertools.accumulate(counts, initial=1)))
        )
        plain, by_exp, by_sigmoid, by_softplus = (by_feature[..., at, :] for at in places)
        exp, sigmoid = (values[..., at, :] for at in places[1:3])
        plain = added_at(plain, wiring.half_lines, exp * by_exp)
        return added_at(
            plain, wiring.intervals, sigmoid * (by_softplus + (1 - sigmoid) * by_sigmoid)
        )


def _log(x: Array) -> Array:
    return elementary.log(x) if isinstance(x, jax.Array) else np.log(x)


def _log_product(sd: Array) -> Array:
    return column_sums(_log(sd))
