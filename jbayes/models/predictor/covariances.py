"""A covariance matrix Σ as sds and partial correlations on a C-vine, with its prior."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import beta as beta_law

from jbayes import random
from jbayes.errors import InputError, listing
from jbayes.model.scale_priors import ScalePrior, scale_prior
from jbayes.model.supports import Support, interval, positive
from jbayes.model.wishart import InverseWishart
from jbayes.numerics.arrays import namespace
from jbayes.numerics.records import Array, Values


class Covariance:
    """A mixin for a term or a residual that has a covariance matrix Σ of order `width`."""

    name: str
    width: int
    # One for each sd that is unknown. Under an inverse Wishart they are its margins.
    priors: tuple[ScalePrior, ...]
    lkj: Array
    wishart: InverseWishart | None
    # The partial correlations, if they are known.
    held: Array

    @property
    def sd(self) -> str:
        raise NotImplementedError

    @property
    def partial(self) -> str:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the parameter `sd`."""
        return () if self.width == 1 else (self.width,)

    @property
    def has_free_correlations(self) -> bool:
        return self.width > 1 and self.held is None

    def supports(self) -> dict[str, Support]:
        """The unknown parameters of Σ."""
        pairs, found = math.comb(self.width, 2), dict[str, Support]()
        if self.priors:
            found[self.sd] = positive(*self.shape)
        if self.has_free_correlations:
            found[self.partial] = interval(-1, 1, *[pairs] * (pairs > 1))
        return found

    def sds(self, p: Values) -> Array:
        return p[self.sd]

    def root(self, p: Values) -> Array:
        """The Cholesky factor of Σ, in NumPy if the values are."""
        sds = self.sds(p)
        if self.width == 1:
            return namespace(sds).reshape(sds, (1, 1))
        return root_of(sds, p[self.partial] if self.held is None else self.held)

    def covariance(self, p: Values) -> Array:
        return outer_square(self.root(p))

    def precision(self, p: Values) -> tuple[Array, Array]:
        """Σ⁻¹ and its log determinant."""
        root = self.root(p)
        xp = namespace(root)
        inverse = root**-2 if self.width == 1 else outer_square(_inverse_triangle(root).T)
        return inverse, -2 * xp.log(xp.diagonal(root)).sum()

    def parameters(self, covariance: Array) -> dict[str, Array]:
        """The values of `supports` that give this Σ."""
        values = dict(zip((self.sd, self.partial), sds_and_partials(covariance), strict=True))
        return {name: values[name].reshape(s.shape) for name, s in self.supports().items()}

    def log_prior(self, p: Values) -> Array:
        if self.wishart is not None:
            log_jacobian = log_jacobian_of_entries(p[self.sd], p[self.partial])
            return self.wishart.log_density(*self.precision(p)) + log_jacobian
        total = sum(
            prior.log_density(jnp.ravel(p[self.sd])[i]) for i, prior in enumerate(self.priors)
        )
        if not self.has_free_correlations:
            return total
        shape = self.lkj + _vine_powers(self.width)
        return (
            total + (beta_law.logpdf((p[self.partial] + 1) / 2, shape, shape) - math.log(2)).sum()
        )

    def sample_covariance(self, key: Array) -> Values:
        if self.wishart is not None:
            return self.parameters(self.wishart.sample(key))
        keys, supports = random.split(key, self.width + 1), self.supports()
        drawn = {}
        if self.priors:
            drawn[self.sd] = jnp.stack([p.sample(keys[i]) for i, p in enumerate(self.priors)])
        if self.has_free_correlations:
            shape = self.lkj + _vine_powers(self.width)
            drawn[self.partial] = 2 * random.beta(keys[-1], shape, shape) - 1
        return {name: value.reshape(supports[name].shape) for name, value in drawn.items()}


class GivenPrior(NamedTuple):
    priors: tuple[ScalePrior, ...]
    wishart: InverseWishart | None


def given_prior(name: str, given: Any, labels: list[str]) -> GivenPrior:
    """From an inverse Wishart, one law for every sd, or a list. `name` is the term's."""
    argument = f"priors[{name!r}]"
    if isinstance(given, InverseWishart):
        wishart = given.of_order(argument, labels)
        return GivenPrior(wishart.margins(), wishart if len(labels) > 1 else None)
    each = given if isinstance(given, list | tuple) else [given] * len(labels)
    priors = tuple(scale_prior(argument, one) for one in each)
    if len(priors) != len(labels):
        raise InputError(f"{argument} needs one for {listing(labels)}.")
    return GivenPrior(priors, None)


def root_of(sds: Array, partials: Array) -> Array:
    xp, width = namespace(sds, partials), len(sds)
    place = np.zeros((width, width), int)
    place[np.tril_indices(width, -1)] = range(math.comb(width, 2))
    partial = xp.ravel(partials)[place] * np.tri(width, k=-1, dtype=np.int8)
    left = xp.cumprod(xp.sqrt(1 - partial**2), axis=1)
    left = xp.concatenate([xp.ones((width, 1)), left[:, :-1]], axis=1)
    return sds[:, None] * (partial + xp.eye(width)) * left


def log_jacobian_of_entries(sds: Array, partials: Array) -> Array:
    """The log Jacobian of Σ's distinct entries, with respect to its sds and partial correlations."""
    of_sds = len(sds) * (jnp.log(sds).sum() + math.log(2))
    return of_sds + (_vine_powers(len(sds)) * jnp.log1p(-(partials**2))).sum()


def _vine_powers(width: int) -> np.ndarray:
    """The correlations' Jacobian has each 1 − partial² to these powers.

    So beta laws whose shapes are larger by as much make them LKJ (Lewandowski et al. 2009).
    """
    return (width - 2 - np.tril_indices(width, -1)[1]) / 2


def sds_and_partials(covariance: Array) -> tuple[Array, Array]:
    xp, width = namespace(covariance), len(covariance)
    sds, partials = xp.sqrt(xp.diagonal(covariance)), []
    for k in range(width):
        variances = xp.where(np.arange(width) >= k, xp.diagonal(covariance), 1)
        partials.append(covariance[k] / xp.sqrt(variances * variances[k]))
        covariance = covariance - xp.outer(covariance[k], covariance[k]) / variances[k]
    return sds, xp.stack(partials, axis=1)[np.tril_indices(width, -1)]


def correlations_of(covariance: Array) -> Array:
    """The correlation matrix, with a diagonal of exactly 1."""
    variances = jnp.diagonal(covariance)
    found = covariance / jnp.sqrt(jnp.outer(variances, variances))
    return jnp.where(np.eye(len(variances), dtype=bool), 1, found)


def outer_square(root: Array) -> Array:
    """root root′, written so that it fuses across chains."""
    return (root[:, None] * root).sum(-1)


def _inverse_triangle(root: Array) -> Array:
    """Row by row: for so small a matrix, a call to LAPACK for each chain would take longer."""
    xp, rows = namespace(root), list[Array]()
    for k, unit in enumerate(np.eye(len(root), dtype=np.int8)):
        rows.append((unit - sum(root[k, j] * row for j, row in enumerate(rows))) / root[k, k])
    return xp.stack(rows)
