"""The linear predictor of a GLM or a survival model: its coefficients and their prior."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

from jbayes import random
from jbayes.errors import InputError
from jbayes.inputs.collinearity import require_full_rank
from jbayes.model.supports import Support
from jbayes.models import coefficients
from jbayes.numerics.records import Array, Record
from jbayes.samplers.hmc import HMC
from jbayes.samplers.independence import Independence
from jbayes.samplers.protocol import Sampler

# The default prior's sd of each orthogonal part of the predictor, on the scale of the link.
_SPREAD = 5.0
_FEW = 6


class Normal(Record):
    """beta = mean + root × standard normals, with a triangular root."""

    mean: Array
    root: Array
    inverse: Array

    def log_density(self, beta: Array) -> Array:
        white = self.inverse @ (beta - self.mean)
        return (norm.logpdf(white) + jnp.log(jnp.abs(jnp.diagonal(self.inverse)))).sum()

    def sample(self, key: Array) -> Array:
        return self.mean + self.root @ random.normal(key, self.mean.shape)


class Orthogonalised(Support):
    """Real numbers that samplers move along orthogonal columns, whatever the user's units."""

    axes: Normal

    def constrain(self, free: Array) -> tuple[Array, Array]:
        log_jacobian = jnp.log(jnp.abs(jnp.diagonal(self.axes.root))).sum()
        return self.axes.mean + self.axes.root @ free, log_jacobian

    def unconstrain(self, value: Array) -> Array:
        return self.axes.inverse @ (value - self.axes.mean)


class Predictor(NamedTuple):
    support: Support
    # None if it is flat.
    prior: Normal | None
    description: dict[str, str]

    def sampler(self, others: int = 0) -> Sampler:
        small = self.prior is not None and self.support.size + others <= _FEW
        return Independence() if small else HMC()


def predictor(X: np.ndarray, labels: Sequence[str], level: float, beta_prior: Any) -> Predictor:
    """`level` is a typical value of the predictor, on which the default prior is centred."""
    if not labels:
        raise InputError('The formula has no term; write "y ~ 1" for an intercept alone.')
    require_full_rank(X, labels)
    orthonormal, triangle = np.linalg.qr(X / np.sqrt(len(X)))
    root = np.linalg.inv(triangle)
    mean = root @ orthonormal.sum(0) * level / np.sqrt(len(X))
    support = Orthogonalised((len(labels),), Normal(mean, root, triangle))
    if beta_prior is None:
        text = f"Normal, with X beta centred on {level:.4g} and covariance {_SPREAD:g}² n (X'X)⁻¹"
        return Predictor(support, Normal(mean, root * _SPREAD, triangle / _SPREAD), {"beta": text})
    given = coefficients.normal_prior(beta_prior, labels)
    prior = None if given is None else Normal(given[0], np.diag(given[1]), np.diag(1 / given[1]))
    return Predictor(support, prior, coefficients.describe(given, labels))


def log_prior(beta: Array, prior: Normal | None) -> Array:
    return 0.0 if prior is None else prior.log_density(beta)
