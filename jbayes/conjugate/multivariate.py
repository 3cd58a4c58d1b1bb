"""The multivariate t law, its marginals and its conditionals."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy import linalg, special

from jbayes import random
from jbayes.conjugate.checks import checked, require, scalar, traced
from jbayes.conjugate.laws import StudentT
from jbayes.errors import InputError
from jbayes.numerics.records import Array, Record


def multivariate_t(df: Any, loc: Any, scale: Any) -> "MultivariateT":
    """N(loc, scale / w) with w ~ Gamma(df/2, df/2). Its covariance is scale × df / (df − 2).

    Example:
        >>> import jbayes as jb
        >>> float(jb.conjugate.multivariate_t(4, [0, 0], [[1, 0.5], [0.5, 2]]).marginal(1).sd)
        2.0
    """
    loc, scale = checked("loc", loc), checked("scale", scale)
    require(loc.ndim == 1 and scale.shape == loc.shape * 2, "loc must be (k,), and scale (k, k).")
    if not traced(scale):
        sound = np.allclose(scale, scale.T, atol=0) and np.linalg.eigvalsh(scale)[0] > 0
        require(sound, "scale must be symmetric and positive definite.")
    return MultivariateT(scalar("df", df, "above 0"), loc, scale)


class MultivariateT(Record):
    df: Array
    loc: Array
    scale: Array

    @property
    def mean(self) -> Array:
        return jnp.where(self.df > 1, self.loc, jnp.nan)

    @property
    def covariance(self) -> Array:
        return self.scale * self.df / jnp.where(self.df > 2, self.df - 2, jnp.nan)

    def log_pdf(self, x: Array) -> Array:
        """The last axis of x runs over the entries."""
        size, root = len(self.loc), jnp.linalg.cholesky(self.scale)
        whitening = linalg.solve_triangular(root, jnp.eye(size), lower=True)
        distance, half = (
            (((jnp.asarray(x) - self.loc) @ whitening.T) ** 2).sum(-1),
            (self.df + size) / 2,
        )
        constant = special.gammaln(half) - special.gammaln(self.df / 2)
        constant -= size / 2 * jnp.log(self.df * math.pi) + jnp.log(jnp.diag(root)).sum()
        return constant - half * jnp.log1p(distance / self.df)

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        first, second = random.split(key, 2)
        weight = random.gamma(first, self.df / 2, self.df / 2, (*shape, 1))
        noise = random.normal(second, (*shape, len(self.loc))) @ jnp.linalg.cholesky(self.scale).T
        return self.loc + noise / jnp.sqrt(weight)

    def marginal(self, entries: int | Sequence[int]) -> Any:
        """The law of some entries; for one given as an int, a law on the line."""
        chosen = self._positions(entries)
        if np.ndim(entries) == 0:
            return self.combination(np.eye(len(self.loc))[chosen[0]])
        return MultivariateT(self.df, self.loc[chosen], self.scale[np.ix_(chosen, chosen)])

    def combination(self, weights: Any) -> StudentT:
        """The law of weights′y."""
        weights = checked("weights", weights, like=self.loc)
        return StudentT(self.df, weights @ self.loc, jnp.sqrt(weights @ self.scale @ weights))

    def conditional(self, entries: int | Sequence[int], values: Any) -> "MultivariateT":
        """The law of the other entries, given the values of these.

        It has more degrees of freedom, and is wider the more surprising the values are.
        """
        given = self._positions(entries)
        rest = np.setdiff1d(np.arange(len(self.loc)), given)
        gap, cross = (
            checked("values", values, like=given) - self.loc[given],
            self.scale[np.ix_(given, rest)],
        )
        solved = jnp.linalg.solve(self.scale[np.ix_(given, given)], jnp.c_[gap, cross])
        df, left = self.df + len(given), self.scale[np.ix_(rest, rest)] - cross.T @ solved[:, 1:]
        inflation = (self.df + gap @ solved[:, 0]) / df
        return MultivariateT(df, self.loc[rest] + solved[:, 0] @ cross, inflation * left)

    def _positions(self, entries: int | Sequence[int]) -> np.ndarray:
        chosen, size = np.atleast_1d(entries), len(self.loc)
        if chosen.dtype.kind not in "iu" or len(set(chosen) & set(range(size))) < len(chosen):
            raise InputError(f"entries must be different positions from 0 to {size - 1}.")
        return chosen
