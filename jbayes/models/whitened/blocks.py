"""A term's effects as a function of standard normals, for any value of its covariance.

Each block follows the conditional law that its effects would have if the log likelihood were
quadratic: exp(score′t − t′ information t / 2), where t is their sum with the effects `above` them.
So the effects are non-centred where the data say little and centred where they say much.

Effects are a (level, chain) array for each coefficient, in a list or stacked. `root` is the factor
of the covariance, as (coefficient, coefficient, 1, chain), and `weight` multiplies the information.
Each block returns its effects, and the log of their prior times the Jacobian.

With several traits the information follows the residual covariance instead. The block then deals
with the effects times a triangle `turn`, which have the information of the pilot fit.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.numerics.elementary import log
from jbayes.numerics.listed import Vector, dot, lower
from jbayes.numerics.products import product
from jbayes.numerics.records import Array, Record, static

_MANY = 64


class Block(Record):
    """The block of a term with unrelated levels.

    Some directions of the effects, such as their mean, are confounded with the fixed effects. So the
    information is a diagonal matrix minus the low-rank `confounded`′`confounded`. An auxiliary
    variable for each such direction gives that matrix a square root. Its density given the effects
    integrates to 1, so it leaves their posterior unchanged.
    """

    information: Array
    score: Array
    # (direction, coefficient, level)
    confounded: Array
    has_prior: bool = static(default=True)
    # With several traits: the t at which that quadratic is highest.
    aim: Array = None

    @property
    def size(self) -> int:
        return self.score.size + len(self.confounded)

    def effects(
        self, z: Array, root: Array, weight: Array, above: Vector | None, turn: Array = None
    ) -> tuple[Vector, Array]:
        above = None if above is None else jnp.stack(above)
        taken = None if above is None else _apply(self.information[..., None], above)
        effects, total = self._given(z, root, weight, self._pull(taken, turn), above)
        return list(jnp.unstack(effects)), total

    def _pull(self, taken: Array, turn: Array) -> Array:
        pull = self.score[..., None] - (0.0 if taken is None else taken)
        if turn is None:
            return pull
        aim = self.aim[..., None]
        return pull + _apply(self.information[..., None], _apply(turn, aim) - aim)

    def _given(
        self, z: Array, root: Array, weight: Array, pull: Array, above: Array
    ) -> tuple[Array, Array]:
        root = for_each(root, self.score.shape[1])
        information, pull = self.information[..., None] * weight, pull * weight
        z, extra = z[: self.score.size].reshape(*self.score.shape, -1), z[self.score.size :]
        width = len(root)
        precision = np.eye(width)[..., None, None] + times(
            times(_transposed(root), information), root
        )
        whitener, total = inverse_root(precision)
        spread = times(root, whitener)
        if len(extra):
            covariance, scale = times(spread, _transposed(spread)), jnp.sqrt(weight)
            pairs = self.confounded[:, :, None] * self.confounded[:, None]
            left = jnp.maximum(1 - weight * _sums(pairs, covariance), jnp.finfo(z.dtype).eps)
            expected = _apply(covariance, pull) + (0.0 if above is None else above)
            extra = extra * jax.lax.rsqrt(left) - scale * _sums(self.confounded, expected) / left
            flat = self.confounded.reshape(len(extra), -1)
            pull -= product(flat.T, scale * extra).reshape(z.shape)
        standard = _apply(whitener, _apply(_transposed(spread), pull) + z)
        effects = _apply(root, standard)
        total = over_levels(total - self.has_prior * (standard**2).sum(0) / 2)
        if len(extra):
            extra += scale * _sums(self.confounded, effects if above is None else effects + above)
            total -= (extra**2 + log(left)).sum(0) / 2
        return effects, total


class Spectral(Block):
    """Related levels, in the directions `vectors` that make the prior diagonal, and the information
    too if all levels have the same but for a factor.
    """

    vectors: Array = None
    # The score that effects above take away is `shape` × (`response` × them).
    response: Array = None
    shape: Array = None

    def effects(
        self, z: Array, root: Array, weight: Array, above: Vector | None, turn: Array = None
    ) -> tuple[Vector, Array]:
        taken = None if above is None else between_levels(self.response, jnp.stack(above))
        if taken is not None and self.shape is not None:
            taken = _apply(self.shape[..., None], taken)
        effects, total = self._given(z, root, weight, self._pull(taken, turn), None)
        return list(jnp.unstack(between_levels(self.vectors, effects))), total


def between_levels(matrix: Array, effects: Array) -> Array:
    """One product serves all coefficients, so the matrix is read once."""
    flat = effects.swapaxes(0, 1).reshape(effects.shape[1], -1)
    return product(matrix, flat).reshape(len(matrix), len(effects), -1).swapaxes(0, 1)


def over_levels(x: Array) -> Array:
    """The sum over levels, as a product: XLA would fuse a plain sum into a loop several times as slow."""
    levels = x.shape[-2]
    return x.sum(-2) if levels < _MANY else product(jnp.ones((1, levels), x.dtype), x)[..., 0, :]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def for_each(x: Array, levels: int) -> Array:
    """Broadcasts (..., 1, chain) over levels. Its gradient is a sum, which is taken by `over_levels`."""
    return jnp.broadcast_to(x, (*x.shape[:-2], levels, x.shape[-1]))


for_each.defvjp(
    lambda x, levels: (for_each(x, levels), None),
    lambda _, __, slopes: (over_levels(slopes)[..., None, :],),
)


def turned_by(turn: Array, effects: Vector, back: bool = False) -> Vector:
    """The product with a lower triangle, or with its inverse."""
    rows = [[for_each(x, len(effects[0])) for x in row[: k + 1]] for k, row in enumerate(turn)]
    if not back:
        return lower(rows, effects)
    found: Vector = []
    for row, own in zip(rows, effects, strict=True):
        found.append((own - dot(found, row)) / row[-1])
    return found


def inverse_root(matrix: Array) -> tuple[Array, Array]:
    """For each level, a triangle T with T T′ = matrix⁻¹, and its log determinant."""
    width = len(matrix)
    found, total = np.eye(width)[..., None, None], 0.0
    for k in range(width):
        pivot, later = matrix[k, k], (np.arange(width) > k)[:, None, None]
        if k < width - 1:
            column = later * matrix[k] / pivot
            matrix, found = matrix - column[:, None] * matrix[k], found - found[:, k, None] * column
        found = found * jnp.where((np.arange(width) == k)[:, None, None], jax.lax.rsqrt(pivot), 1)
        total -= log(pivot) / 2
    return found, total


def _transposed(matrix: Array) -> Array:
    return matrix.swapaxes(0, 1)


def times(left: Array, right: Array) -> Array:
    return sum(left[:, k, None] * right[k] for k in range(len(right)))


def _apply(matrix: Array, vector: Array) -> Array:
    return sum(matrix[:, k] * vector[k] for k in range(len(vector)))


def _sums(weights: Array, values: Array) -> Array:
    """Over all but the first axis of `weights` and the last of `values`."""
    return product(weights.reshape(len(weights), -1), values.reshape(-1, values.shape[-1]))
