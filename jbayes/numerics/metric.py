"""Metrics: linear maps W from a standard normal to an approximation of the posterior.

W W' is the posterior covariance, and HMC's inverse mass matrix. `color` applies W, and `whiten` its
inverse. Points are columns. The methods run in JAX or NumPy, with or without a leading axis of data
sets.
"""

from jbayes.numerics.arrays import namespace
from jbayes.numerics.products import product, transposed_product
from jbayes.numerics.records import Array, Record


class Dense(Record):
    factor: Array
    inverse: Array

    @staticmethod
    def diagonal(scale: Array) -> "Dense":
        identity = namespace(scale).eye(scale.shape[-1])
        return Dense(identity * scale[..., None], identity / scale[..., None])

    @staticmethod
    def from_covariance(covariance: Array) -> "Dense":
        """Scaling first keeps small eigenvalues accurate when units differ by many orders."""
        scale = covariance.diagonal(axis1=-2, axis2=-1) ** 0.5
        values, vectors = eigen(covariance / scale[..., None] / scale[..., None, :])
        return Dense.diagonal(scale).stretched(vectors, values**0.5)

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
        """The metric without its low-rank part, of which a dense one has none."""
        return self

    def stretch_by(self, power: int, points: Array) -> Array:
        return points

    def inverted(self) -> "Dense":
        """The metric whose covariance is this one's precision."""
        return Dense(self.inverse.mT, self.factor.mT)

    def scaled(self, scale: Array) -> "Dense":
        """Widen each whitened coordinate."""
        return Dense(self.factor * scale[..., None, :], self.inverse / scale[..., None])

    def stretched(self, directions: Array, stretch: Array) -> "Dense":
        """Widen along orthonormal directions (columns) of the whitened space."""
        return Dense(self.factor @ directions, directions.mT @ self.inverse).scaled(stretch)

    def variances(self) -> Array:
        return (self.factor**2).sum(-1)

    def describe(self) -> dict[str, Array]:
        return {"covariance": self.factor @ self.factor.mT}


class LowRank(Record):
    """A diagonal scale, then a stretch along a few orthonormal directions, which may be none."""

    scale: Array
    directions: Array
    stretch: Array

    @staticmethod
    def diagonal(scale: Array, rank: int = 0) -> "LowRank":
        xp = namespace(scale)
        return LowRank(scale, xp.zeros((*scale.shape, rank)), xp.ones((*scale.shape[:-1], rank)))

    def color(self, white: Array) -> Array:
        return self.scale[..., None] * self.stretch_by(1, white)

    def whiten(self, offset: Array) -> Array:
        return self.stretch_by(-1, offset / self.scale[..., None])

    def whiten_gradient(self, gradient: Array) -> Array:
        return self.stretch_by(1, self.scale[..., None] * gradient)

    def color_gradient(self, white: Array) -> Array:
        return self.stretch_by(-1, white) / self.scale[..., None]

    def variances(self) -> Array:
        extra = (self.directions**2 * (self.stretch**2 - 1)[..., None, :]).sum(-1)
        return self.scale**2 * (1 + extra)

    def describe(self) -> dict[str, Array]:
        return {"variances": self.variances()}

    def frame(self) -> "LowRank":
        """The metric without its low-rank part."""
        return LowRank(self.scale, self.directions[..., :0], self.stretch[..., :0])

    def stretch_by(self, power: int, points: Array) -> Array:
        if self.stretch.shape[-1] == 0:
            return points
        along = transposed_product(self.directions, points)
        return points + product(self.directions, (self.stretch**power - 1)[..., None] * along)


Metric = Dense | LowRank


def eigen(matrix: Array) -> tuple[Array, Array]:
    """Eigenvalues, made positive, and eigenvectors. A broken matrix counts as the identity."""
    xp = namespace(matrix)
    broken, limits = ~xp.isfinite(matrix).all(axis=(-2, -1), keepdims=True), xp.finfo(matrix.dtype)
    values, vectors = xp.linalg.eigh(xp.where(broken, xp.eye(matrix.shape[-1]), matrix))
    return xp.maximum(values, 4 * limits.eps * abs(values[..., -1:]) + 1e8 * limits.tiny), vectors


def outer_mean(points: Array) -> Array:
    """The covariance of centred columns."""
    return points @ points.mT / points.shape[-1]


def root_mean_square(points: Array) -> Array:
    return (namespace(points).einsum("...n,...n->...", points, points) / points.shape[-1]) ** 0.5
