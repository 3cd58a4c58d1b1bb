"""Ridge regression in the markers' eigenbasis, where its draws are nearly independent."""

from typing import Self

import jax.numpy as jnp
import numpy as np

from jbayes import random
from jbayes.model.target import Target
from jbayes.models.markers.panel import Panel
from jbayes.models.markers.sweep import MarkerSweep, with_derived
from jbayes.models.spectral import bases
from jbayes.models.spectral.bases import Eigenbasis, over, weights_of
from jbayes.models.spectral.sampler import Spectral, SpectralState, with_effects
from jbayes.numerics import bits
from jbayes.numerics.records import Array, Tree, Values
from jbayes.samplers.protocol import Cost


class MarkerBasis(Eigenbasis):
    """Its levels are the records. The effects follow as in Bhattacharya et al. (2016)."""

    @classmethod
    def of_panel(cls, panel: Panel, weights: np.ndarray) -> Self:
        scale = np.sqrt(weights)
        if len(weights) <= panel.size:
            gram = sum((part := X * scale).T @ part for X in panel.pieces())
            values, vectors = np.linalg.eigh(gram)
            root = over(vectors * bases.sizes_of(values), scale[:, None])
        else:
            X = np.concatenate(list(panel.pieces()))
            values, vectors = np.linalg.eigh((part := X * scale) @ part.T)
            root = X.T @ vectors
        return cls("effect", "sd_marker", None, np.arange(len(root)), root, bases.sizes_of(values))

    @staticmethod
    def affordable(panel: Panel, weights: np.ndarray) -> bool:
        rank = min(panel.size, len(weights))
        small = rank <= bases.LARGEST and rank * len(weights) <= bases.MOST_ENTRIES
        return small and bases.is_even(weights)

    def coordinates(self, effects: Array, data: Tree) -> Array:
        return super().coordinates(data["panel"].times(effects).T, data)

    def effects(self, key: Array, x: Array, sd: Array, data: Tree) -> Array:
        free = sd * random.normal(key, (data["panel"].size, x.shape[1]))
        gap = self.in_records(over(x - self.coordinates(free, data), self.sizes[:, None] ** 2))
        return free + data["panel"].against(jnp.asarray(weights_of(data))[:, None] * gap)


class SpectralRidge(Spectral):
    def emit(self, key: Array, state: SpectralState, target: Target) -> Values:
        data, (first, second) = target.data, bits.split(key)
        p = with_effects(first, state.values, data)
        return with_derived(second, p, data["panel"].times(p["effect"]).T, data)

    def cost(self, target: Target) -> Cost:
        return MarkerSweep().cost(target)._replace(first_window=super().cost(target).first_window)
