"""The linear predictor of a GLM or a survival model: its coefficients and their prior."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jax.scipy.stats import norm

from jbayes import random
from jbayes.errors import InputError
from jbayes.inputs.collinearity import require_full_rank
from jbayes.model.data import as_arrays
from jbayes.model.supports import Support
from jbayes.models import coefficients, pilot
from jbayes.models.builtin import same_values
from jbayes.numerics.records import Array, Record
from jbayes.samplers.hmc import HMC
from jbayes.samplers.independence import Independence
from jbayes.samplers.protocol import Sampler

# The default prior's least scale for each orthogonal part of the predictor, on the link's scale.
_SPREAD = 5.0
# Heavy tails that still leave separated data a mean and a variance (Ghosh, Li and Mitra 2018).
_DEGREES = 7.0
# The scale is at least this many times the size of the effects that the data establish.
_ROOM = 3.0
# An effect counts by half towards that size when it is this many standard errors from 0.
_ESTABLISHED = 3.0
_FEW = 6


class NormalPrior(Record):
    """beta = mean + root × standard normals, with a triangular root."""

    mean: Array
    root: Array
    inverse: Array

    def log_density(self, beta: Array) -> Array:
        white = self.inverse @ (beta - self.mean)
        return (norm.logpdf(white) + jnp.log(jnp.abs(jnp.diagonal(self.inverse)))).sum()

    def sample(self, key: Array) -> Array:
        return self.mean + self.root @ random.normal(key, self.mean.shape)


class Student(NormalPrior):
    """The same with one multivariate Student t in place of the normals."""

    df: Array = _DEGREES

    def log_density(self, beta: Array) -> Array:
        white, power = self.inverse @ (beta - self.mean), (self.df + len(beta)) / 2
        constant = gammaln(power) - gammaln(self.df / 2) - len(beta) * jnp.log(self.df * np.pi) / 2
        log_jacobian = jnp.log(jnp.abs(jnp.diagonal(self.inverse))).sum()
        return constant + log_jacobian - power * jnp.log1p(white @ white / self.df)

    def sample(self, key: Array) -> Array:
        first, second = random.split(key)
        weight = random.gamma(first, self.df / 2, self.df / 2)
        return self.mean + self.root @ random.normal(second, self.mean.shape) / jnp.sqrt(weight)


class Orthogonalised(Support):
    """Real numbers that samplers move along orthogonal columns, whatever the user's units."""

    axes: NormalPrior

    def constrain(self, free: Array) -> tuple[Array, Array]:
        log_jacobian = jnp.log(jnp.abs(jnp.diagonal(self.axes.root))).sum()
        return self.axes.mean + self.axes.root @ free, log_jacobian

    def unconstrain(self, value: Array) -> Array:
        return self.axes.inverse @ (value - self.axes.mean)


class Response(NamedTuple):
    """What a default prior reads of the response."""

    # A typical value of X beta, on which the prior is centred.
    level: float
    offset: np.ndarray
    likelihood: pilot.Likelihood


class Predictor(NamedTuple):
    labels: Sequence[str]
    # The argument as it was given.
    beta_prior: Any
    X: np.ndarray
    axes: NormalPrior
    # None if it is flat.
    prior: NormalPrior | None
    description: dict[str, str]

    @classmethod
    def of(cls, X: np.ndarray, labels: Sequence[str], response: Response, beta_prior: Any) -> Self:
        if not labels:
            raise InputError('The formula has no term; write "y ~ 1" for an intercept alone.')
        require_full_rank(X, labels)
        return cls._of_full_rank(X, labels, response, beta_prior)

    @classmethod
    def _of_full_rank(
        cls, X: np.ndarray, labels: Sequence[str], response: Response, beta_prior: Any
    ) -> Self:
        orthonormal, triangle = np.linalg.qr(X / np.sqrt(len(X)))
        root = np.linalg.inv(triangle)
        mean = root @ orthonormal.sum(0) * response.level / np.sqrt(len(X))
        prior: NormalPrior | None
        if _is_automatic(beta_prior):
            law, name, scale = NormalPrior, "Normal", _SPREAD
            if beta_prior is None:
                law, name = Student, f"Student t with {_DEGREES:g} df"
                white, offset = orthonormal * np.sqrt(len(X)), X @ mean + response.offset
                scale = _scale(*pilot.climb(white, offset, response.likelihood))
            prior = law(mean, root * scale, triangle / scale)
            centre = f"X beta centred on {response.level:.4g}"
            text = {"beta": f"{name}, with {centre} and scale matrix {scale:g}² n (X'X)⁻¹"}
        else:
            given = coefficients.normal_prior(beta_prior, labels)
            prior = given and NormalPrior(given[0], np.diag(given[1]), np.diag(1 / given[1]))
            text = coefficients.describe(given, labels)
        return cls(labels, beta_prior, X, NormalPrior(mean, root, triangle), as_arrays(prior), text)

    def again(self, X: np.ndarray, response: Response, given: Mapping[str, Any]) -> Self:
        """For other rows or responses. `given` are the entries of data that the user passed."""
        if X is not self.X and not np.array_equal(X, self.X):
            require_full_rank(X, self.labels)
        if "prior" not in given and _is_automatic(self.beta_prior):
            return self._of_full_rank(X, self.labels, response, self.beta_prior)
        prior = given.get("prior", self.prior)
        if type(prior) is not type(self.prior):
            raise InputError("For another prior, build the model again with beta_prior=.")
        text = self.description if same_values(prior, self.prior) else {"beta": "as given in data"}
        return self._replace(X=X, prior=prior, description=text)

    def orthogonalised(self) -> tuple[np.ndarray, NormalPrior | None, Support]:
        """A basis with orthonormal X @ basis, and the prior and support of coefficients on it."""
        basis, inverse, identity = self.axes.root, self.axes.inverse, np.eye(len(self.labels))
        prior = self.prior and self.prior.replace(
            mean=inverse @ self.prior.mean,
            root=inverse @ self.prior.root,
            inverse=self.prior.inverse @ basis,
        )
        axes = NormalPrior(inverse @ self.axes.mean, identity, identity)
        return basis, prior, Orthogonalised((len(basis),), axes)

    @property
    def support(self) -> Support:
        return Orthogonalised((len(self.labels),), self.axes)

    @property
    def earlier_defaults(self) -> str:
        restore = 'If it was made by jbayes 0.1.0, build the model with beta_prior="normal".'
        return restore if self.beta_prior is None else ""

    def sampler(self, others: int = 0) -> Sampler:
        small = self.prior is not None and len(self.labels) + others <= _FEW
        return Independence() if small else HMC()


def _is_automatic(beta_prior: Any) -> bool:
    return beta_prior is None or (isinstance(beta_prior, str) and beta_prior == "normal")


def _scale(effects: np.ndarray, information: np.ndarray) -> float:
    """`_SPREAD`, doubled until it leaves room for the orthogonal effects that the data establish.

    Heavy tails are not enough: with a skewed predictor, even Cauchy tails pull an estimate by half
    its sd. Separated data establish nothing along the direction that separates them.
    """
    size = effects @ effects
    if size * _ROOM**2 <= _SPREAD**2:
        return _SPREAD
    values, vectors = np.linalg.eigh(information)
    z_squared = values.clip(0) * size
    established = np.linalg.norm(effects @ vectors * z_squared / (z_squared + _ESTABLISHED**2))
    return _SPREAD * 2.0 ** math.ceil(math.log2(max(_ROOM * established / _SPREAD, 1)))


def log_prior(beta: Array, prior: NormalPrior | None) -> Array:
    return 0.0 if prior is None else prior.log_density(beta)
