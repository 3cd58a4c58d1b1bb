"""x = centre + scale × sinh(z), which turns tails that fall as a power into exponential ones."""

from collections.abc import Callable

import numpy as np

from jbayes.numerics.arrays import namespace
from jbayes.numerics.entries import Entries, entries_of, with_entries
from jbayes.numerics.records import Array, Record, static


class HeavyTails(Record):
    """Its methods are those of `Funnel`."""

    entries: Entries = static()
    centre: Array
    scale: Array

    @staticmethod
    def plain(entries: Entries, datasets: int) -> "HeavyTails":
        return HeavyTails(entries, *np.ones((2, datasets, len(entries))))

    def forward(self, z: Array) -> tuple[Array, Array, Callable[[Array], Array]]:
        xp, own = namespace(z), entries_of(z, self.entries)
        slope = self.scale[..., None] * xp.cosh(own)

        def pulled_back(gradient: Array) -> Array:
            changed = slope * entries_of(gradient, self.entries) + xp.tanh(own)
            return with_entries(gradient, self.entries, changed)

        x = self.centre[..., None] + self.scale[..., None] * xp.sinh(own)
        return with_entries(z, self.entries, x), xp.log(slope).sum(-2), pulled_back

    def inverse(self, x: Array, gradient: Array) -> tuple[Array, Array, Array]:
        standard = (entries_of(x, self.entries) - self.centre[..., None]) / self.scale[..., None]
        z = with_entries(x, self.entries, np.arcsinh(standard))
        _, log_jacobian, pulled_back = self.forward(z)
        return z, log_jacobian, pulled_back(gradient)

    def pushed_forward(self, z: Array, gradient: Array) -> tuple[Array, Array, Array]:
        own, slope = entries_of(z, self.entries), entries_of(gradient, self.entries)
        slope = (slope - np.tanh(own)) / (self.scale[..., None] * np.cosh(own))
        return *self.forward(z)[:2], with_entries(gradient, self.entries, slope)

    def refit(self, x: np.ndarray, gradient: np.ndarray, anchors: int) -> "HeavyTails":
        low, centre, high = np.quantile(
            entries_of(x[..., : x.shape[-1] - anchors], self.entries), [0.3, 0.5, 0.7], axis=-1
        )
        sound = np.isfinite(high - low) & (high > low)
        return self.replace(
            centre=np.where(sound, centre, self.centre),
            scale=np.where(sound, high - low, self.scale),
        )
