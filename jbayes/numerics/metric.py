"""Linear maps W that make a posterior look like a standard normal: W W' is its covariance.

Points are columns. The methods run in JAX, and in NumPy with a leading axis of data sets.
"""

import numpy as np

from jbayes.numerics.products import product, transposed_product
from jbayes.numerics.records import Array, Record


class Dense(Record):
    factor: Array
    inverse: Array

    @staticmethod
    def diagonal(scale: np.ndarray) -> "Dense":
        identity = np.eye(scale.shape[-1])
        return Dense(identity * scale[..., None], identity / scale[..., None])

    @staticmethod
    def from_covariance(covariance: np.ndarray) -> "Dense":
        """Scaling first keeps small eigenvalues accurate when units differ by many orders."""
        scale = np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1))
        values, vectors = eigen(covariance / scale[..., None] / scale[..., None, :])
        return Dense.diagonal(scale).stretched(vectors, np.sqrt(values))

    def color(self, white: Array) -> Array:
        """W z: from whitened coordinates to the model's."""
        return product(self.factor, white)

    def whiten(self, offset: Array) -> Array:
        return product(self.inverse, offset)

    def whiten_gradient(self, gradient: Array) -> Array:
        return transposed_product(self.factor, gradient)

    def color_gradient(self, white: Array) -> Array:
        return transposed_product(self.inverse, white)

    def frame(self) -> "Dense":
        """The metric without its stretch, of which a dense one has none."""
        return self

    def stretch_by(self, power: int, points: Array) -> Array:
        return points

    def inverted(self) -> "Dense":
        """The metric whose covariance is this one's precision."""
        return Dense(self.inverse.mT, self.factor.mT)

    def scaled(self, scale: np.ndarray) -> "Dense":
        """Widen each whitened coordinate."""
        return Dense(self.factor * scale[..., None, :], self.inverse / scale[..., None])

    def stretched(self, directions: np.ndarray, stretch: np.ndarray) -> "Dense":
        """Widen along orthonormal directions (columns) of the whitened space."""
        return Dense(self.factor @ directions, directions.mT @ self.inverse).scaled(stretch)

    def variances(self) -> np.ndarray:
        return (self.factor**2).sum(-1)

    def describe(self) -> dict[str, np.ndarray]:
        return {"covariance": self.factor @ self.factor.mT}


class LowRank(Record):
    """A diagonal scale, then a stretch along a few orthonormal directions, which may be none."""

    scale: Array
    directions: Array
    stretch: Array

    @staticmethod
    def diagonal(scale: np.ndarray, rank: int = 0) -> "LowRank":
        return LowRank(scale, np.zeros((*scale.shape, rank)), np.ones((*scale.shape[:-1], rank)))

    def color(self, white: Array) -> Array:
        return self.scale[..., None] * self.stretch_by(1, white)

    def whiten(self, offset: Array) -> Array:
        return self.stretch_by(-1, offset / self.scale[..., None])

    def whiten_gradient(self, gradient: Array) -> Array:
        return self.stretch_by(1, self.scale[..., None] * gradient)

    def color_gradient(self, white: Array) -> Array:
        return self.stretch_by(-1, white) / self.scale[..., None]

    def variances(self) -> np.ndarray:
        extra = (self.directions**2 * (self.stretch**2 - 1)[..., None, :]).sum(-1)
        return self.scale**2 * (1 + extra)

    def describe(self) -> dict[str, np.ndarray]:
        return {"variances": self.variances()}

    def frame(self) -> "LowRank":
        """The metric without its stretch."""
        return LowRank(self.scale, self.directions[..., :0], self.stretch[..., :0])

    def stretch_by(self, power: int, points: Array) -> Array:
        if self.stretch.shape[-1] == 0:
            return points
        along = transposed_product(self.directions, points)
        return points + product(self.directions, (self.stretch**power - 1)[..., None] * along)


Metric = Dense | LowRank


def eigen(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvalues, made positive, and eigenvectors. A broken matrix counts as the identity."""
    broken = ~np.isfinite(matrix).all(axis=(-2, -1), keepdims=True)
    values, vectors = np.linalg.eigh(np.where(broken, np.eye(matrix.shape[-1]), matrix))
    return np.maximum(values, 1e-15 * np.abs(values[..., -1:]) + 1e-300), vectors


def outer_mean(points: np.ndarray) -> np.ndarray:
    """The covariance of centred columns."""
    return points @ points.mT / points.shape[-1]


def root_mean_square(points: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("...n,...n->...", points, points) / points.shape[-1])
