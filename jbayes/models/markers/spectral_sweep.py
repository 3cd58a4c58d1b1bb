"""The marker sweep with a pedigree or matrix term, which is sampled in its own eigenbasis."""

from jbayes.model.target import Target
from jbayes.models.markers.sweep import MarkerState, MarkerSweep
from jbayes.models.spectral import sampler as spectral
from jbayes.numerics import bits
from jbayes.numerics.records import Array, Tree, Values


class SpectralSweep(MarkerSweep):
    """Its state has the terms' coordinates in place of their effects."""

    def init(self, key: Array, theta: Array, target: Target) -> MarkerState:
        state = super().init(key, theta, target)
        return state._replace(values=spectral.in_coordinates(state.values, target.data))

    def emit(self, key: Array, state: MarkerState, target: Target) -> Values:
        first, second = bits.split(key)
        values = spectral.with_effects(first, state.values, target.data)
        return super().emit(second, state._replace(values=values), target)

    def predictor(self, p: Values, data: Tree) -> Array:
        return spectral.predictor(p, data)

    def draw_terms(self, key: Array, p: Values, y: Array, target: Target) -> dict[str, Array]:
        return spectral.updated(key, p, y, target.data)
