"""The inverse Wishart prior of a covariance matrix."""

import math
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import multigammaln

from jbayes import random
from jbayes.errors import InputError, as_floats, listing, number_between
from jbayes.model.labels import has_default_labels
from jbayes.model.scale_priors import InverseGamma
from jbayes.numerics.records import Array, Key, Record


def covariance_matrix(name: str, given: Any, labels: Sequence[str]) -> np.ndarray:
    """A symmetric positive definite matrix with a row for each label. A data frame's are matched."""
    if hasattr(given, "columns") and not has_default_labels(given.columns):
        given = given.set_axis(given.columns) if has_default_labels(given.index) else given
        if not set(given.index) == set(given.columns) == set(labels):
            found = given.index if set(given.columns) == set(labels) else given.columns
            raise InputError(f"{name} is labelled {listing(found)}, not {listing(labels)}.")
        given = given.loc[list(labels), list(labels)]
    matrix, width = as_floats(name, given), len(labels)
    if matrix.size == 1 == width:
        return np.reshape(number_between(name, matrix.item()), (1, 1))
    if matrix.shape != (width, width):
        raise InputError(f"{name} must be a {width} × {width} matrix, not of shape {matrix.shape}.")
    if not (np.isfinite(matrix).all() and (matrix.diagonal() > 0).all()):
        raise InputError(f"{name} must be finite, with variances above 0 on its diagonal.")
    correlations = matrix / np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))
    if np.abs(correlations - correlations.T).max() > 1e-6:
        raise InputError(f"{name} must be symmetric. Give both of its triangles.")
    if (lowest := np.linalg.eigvalsh(correlations)[0]) < 1e-10:
        raise InputError(
            f"{name} is not positive definite: its correlations have the eigenvalue {lowest:.3g}."
        )
    return (matrix + matrix.T) / 2


class InverseWishart(Record):
    """The inverse Wishart prior for a k × k covariance matrix Σ.

    Its density is ∝ det(Σ)^(−(df + k + 1) / 2) exp(−tr(scale Σ⁻¹) / 2).
    MCMCglmm's `V` and `nu` are `InverseWishart(nu, nu * V)`.

    Args:
        df: The degrees of freedom, above k − 1.
        scale: A k × k matrix, or a number that multiplies the identity.

    Example:
        >>> import jbayes as jb
        >>> print(jb.priors.InverseWishart(4, [[2, 0], [0, 1]]))
        InverseWishart(4 df, scale [[2, 0], [0, 1]])
    """

    df: float
    scale: Array

    def __post_init__(self) -> None:
        scale = self.scale if hasattr(self.scale, "columns") else as_floats("scale", self.scale)
        vars(self).update(df=number_between("df", self.df), scale=scale)

    def of_order(self, name: str, labels: Sequence[str]) -> Self:
        """The checked prior with a k × k scale, for k `labels`. Errors call it `name`."""
        if not self.df > (width := len(labels)) - 1:
            raise InputError(
                f"{name} is improper: a {width} × {width} covariance needs df above {width - 1}, "
                f"not {self.df:g}."
            )
        scale = self.scale * np.eye(width) if np.ndim(self.scale) == 0 else self.scale
        return self.replace(scale=covariance_matrix(f"The scale of {name}", scale, labels))

    def block(self, chosen: slice) -> Self:
        """The distribution of a block on the diagonal."""
        scale = self.scale[chosen, chosen]
        return self.replace(df=self.df - len(self.scale) + len(scale), scale=scale)

    def margins(self) -> tuple[InverseGamma, ...]:
        """The distribution of each variance."""
        shape = (self.df - len(self.scale) + 1) / 2
        return tuple(InverseGamma(shape, scale / 2) for scale in self.scale.diagonal())

    def log_density(self, precision: Array, log_determinant: Array) -> Array:
        """The log density of Σ's distinct entries, from Σ⁻¹, (k, k), and the log determinant of that."""
        width = len(self.scale)
        constant = self.df * (jnp.linalg.slogdet(self.scale)[1] - width * math.log(2)) / 2
        kernel = (self.df + width + 1) * log_determinant - (precision * self.scale).sum()
        return constant - multigammaln(self.df / 2, width) + kernel / 2

    def sample(self, key: Key) -> Array:
        """One draw (k, k), by Bartlett's decomposition."""
        width, (first, second) = len(self.scale), random.split(key)
        diagonal = jnp.sqrt(random.gamma(first, (self.df - np.arange(width)) / 2, 0.5))
        factor = jnp.tril(random.normal(second, (width, width)), -1) + jnp.diag(diagonal)
        root = jnp.linalg.solve(factor, jnp.linalg.cholesky(self.scale).T)
        return root.T @ root

    def __str__(self) -> str:
        return f"InverseWishart({self.df:g} df, scale {matrix_words(self.scale)})"


def matrix_words(matrix: np.ndarray) -> str:
    rows = (", ".join(f"{entry:.6g}" for entry in row) for row in matrix)
    return "[[" + "], [".join(rows) + "]]"
