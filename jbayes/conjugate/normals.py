"""Normal observations, with a known variance or not."""

import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jbayes import random
from jbayes.conjugate import laws
from jbayes.conjugate.base import Conjugate, log_gamma_integral
from jbayes.conjugate.checks import checked, require, scalar
from jbayes.errors import InputError
from jbayes.numerics.arrays import namespace
from jbayes.numerics.records import Array

_LOG_2PI = math.log(2 * math.pi)


def normal_mean(
    y: Any = (), *, sigma: Any, mean: Any = None, sd: Any = None, low: Any = None, high: Any = None
) -> "NormalMean":
    """y ~ N(mu, sigma²) with sigma known.

    The prior of mu is N(mean, sd²), or uniform on (low, high); with neither it is flat.

    Example:
        >>> import jbayes as jb
        >>> float(jb.conjugate.normal_mean([1, 2, 5], sigma=1, mean=0, sd=1).posterior.mean)
        2.0
    """
    given = [value is not None for value in (mean, sd, low, high)]
    if given not in ([False] * 4, [True, True, False, False], [False, False, True, True]):
        raise InputError("Give the prior either mean and sd, or low and high, or none of them.")
    sigma, zero, bounds = scalar("sigma", sigma, "above 0"), np.zeros(()), None
    if low is not None:
        bounds = scalar("low", low), scalar("high", high)
        require(bounds[0] < bounds[1], "low must be below high.")
    centre = zero if mean is None else scalar("mean", mean)
    count = zero if sd is None else (sigma / scalar("sd", sd, "above 0")) ** 2
    return NormalMean(zero, any(given), centre, count, sigma, bounds).update(y)


def normal(
    y: Any = (), *, mean: Any = None, count: Any = None, shape: Any = None, rate: Any = None
) -> "NormalBoth":
    """y ~ N(mu, sigma²) with both unknown.

    The prior is mu | sigma ~ N(mean, sigma² / count) and 1/sigma² ~ Gamma(shape, rate). With none
    of the four it is the reference prior, 1/sigma².

    Example:
        >>> import jbayes as jb
        >>> print(jb.conjugate.normal([1, 2, 3]).interval().round(2))
        [-0.48  4.48]
    """
    given, zero = [value is not None for value in (mean, count, shape, rate)], np.zeros(())
    if not any(given):
        return NormalBoth(zero, False, zero, zero, zero - 0.5, zero).update(y)
    if not all(given):
        raise InputError("Give the prior all of mean, count, shape and rate, or none of them.")
    positive = {"count": count, "shape": shape, "rate": rate}
    rest = (scalar(name, value, "above 0") for name, value in positive.items())
    return NormalBoth(zero, True, scalar("mean", mean), *rest).update(y)


class _Location(Conjugate):
    parameter = "mu"
    centre: Array
    # How many observations the belief is worth.
    count: Array

    def _absorbed(self, y: Array) -> tuple[dict[str, Array], Array]:
        """The new centre and count, and what y adds to the sum of squares."""
        y = y.ravel()
        offsets = y - y[0]  # Equal values then have no spread at all.
        offsets -= (shift := offsets.mean())
        offsets *= offsets
        count, gap = self.count + y.size, y[0] + shift - self.centre
        squares = offsets.sum() + self.count * y.size / count * gap**2
        return {"centre": self.centre + gap * y.size / count, "count": count}, squares


class NormalMean(_Location):
    sigma: Array
    bounds: tuple[Array, Array] | None

    @property
    def posterior(self) -> Any:
        require(self.count > 0, "Under a flat or uniform prior the posterior needs an observation.")
        return self._law(self.count)

    def update(self, y: Any) -> Self:
        if (y := checked("y", y)).size == 0:
            return self
        changes, squares = self._absorbed(y)
        constant = -y.size * (jnp.log(self.sigma) + _LOG_2PI / 2) - squares / (2 * self.sigma**2)
        return self._moved(constant, **changes)

    def predictive(self) -> laws.Law:
        if self.bounds is None:
            return laws.Normal(self.centre, jnp.hypot(self.posterior.scale, self.sigma))
        points, log_weights = self.posterior.nodes()
        return laws.Mixture(log_weights, laws.Normal(points, jnp.full_like(points, self.sigma)))

    def _law(self, count: Array) -> Any:
        centre, scale = jnp.asarray(self.centre), self.sigma / jnp.sqrt(count)
        if self.bounds is None:
            return laws.Normal(centre, scale)
        return laws.TruncatedNormal(centre, scale, *self.bounds)

    def _log_normaliser(self) -> Array:
        law = self._law(jnp.where(self.count > 0, self.count, 1.0))
        whole = jnp.log(law.scale) + _LOG_2PI / 2
        if self.bounds is None:
            return whole
        return jnp.where(self.count > 0, whole + law.log_mass(), jnp.log(law.high - law.low))


class NormalBoth(_Location):
    shape: Array
    rate: Array

    @property
    def posterior(self) -> laws.StudentT:
        """The marginal law of mu; `marginals` has that of sigma² too."""
        require(self.rate > 0, "Under the reference prior the posterior needs two different y.")
        scale = jnp.sqrt(self.rate / (self.shape * self.count))
        return laws.StudentT(2 * self.shape, self.centre, scale)

    def marginals(self) -> dict[str, laws.Law]:
        return {"mu": self.posterior, "variance": laws.InverseGamma(self.shape, self.rate)}

    def update(self, y: Any) -> Self:
        if (y := checked("y", y)).size == 0:
            return self
        changes, squares = self._absorbed(y)
        changes |= {"shape": self.shape + y.size / 2, "rate": self.rate + squares / 2}
        return self._moved(-y.size * _LOG_2PI / 2, **changes)

    def predictive(self) -> laws.StudentT:
        return self.posterior.replace(scale=self.posterior.scale * jnp.sqrt(1 + self.count))

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> dict[str, Array]:
        """Joint draws of mu and the variance, by composition."""
        first, second = random.split(key, 2)
        variance = self.marginals()["variance"].sample(first, shape)
        mu = laws.Normal(self.centre, jnp.sqrt(variance / self.count)).sample(second, shape)
        return {"mu": mu, "variance": variance}

    def _log_normaliser(self) -> Array:
        log_count = namespace(self.count).log(self.count)
        return log_gamma_integral(self.shape, self.rate) - log_count / 2
