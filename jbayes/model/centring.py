"""A model centred and scaled so that float32 resolves it, and the float64 maps back to its own scale."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from jbayes.model.model import Model


class Affine(NamedTuple):
    """A quantity is shift + scale × its value in the centred model. For a vector, `scale` may be a matrix."""

    scale: Any
    shift: Any = 0.0

    def forward(self, restated: np.ndarray) -> np.ndarray:
        """Arrays are (*shape, draw, chain)."""
        shift, values = np.asarray(self.shift)[..., None, None], restated.astype(float)
        if np.ndim(self.scale) == 2:
            return np.tensordot(self.scale, values, 1) + shift
        return self.scale * values + shift

    def inverse(self) -> "Affine":
        if np.ndim(self.scale) < 2:
            return Affine(1 / self.scale, -self.shift / self.scale)
        inverse = np.linalg.inv(self.scale)
        return Affine(inverse, -inverse @ np.broadcast_to(self.shift, len(inverse)))


class Centred(NamedTuple):
    model: "Model"
    # The quantities that differ between the two models.
    back: Mapping[str, Affine]
