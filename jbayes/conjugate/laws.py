"""The distributions that conjugate models give, with quantiles that can be differentiated."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.scipy import special, stats

from jbayes import random
from jbayes.conjugate.checks import checked, traced
from jbayes.numerics import student
from jbayes.numerics.records import Array, Record, static

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(64)
# For each kind of support: a rising map from the real line onto it, and how far to search.
_SEARCH: dict[str, tuple[Any, float]] = {
    "real": (jnp.sinh, 300.0),
    "positive": (jnp.exp, 700.0),
    "unit": (jax.nn.sigmoid, 700.0),
    "count": (lambda u: jnp.floor(jnp.exp(u)), 40.0),
}


class Law(Record):
    """A distribution on the line. A moment that does not exist is NaN.

    Example:
        >>> import jbayes as jb
        >>> posterior = jb.conjugate.poisson([2, 5], shape=2, rate=1).posterior
        >>> round(float(posterior.mean), 2), round(float(posterior.sd), 2)
        (3.0, 1.0)
    """

    support: ClassVar[str] = "real"

    def moments(self) -> tuple[Array, Array]:
        """The mean and the variance."""
        raise NotImplementedError

    def log_pdf(self, x: Array) -> Array:
        """The log density, or for counts the log probability."""
        raise NotImplementedError

    def cdf(self, x: Array) -> Array:
        raise NotImplementedError

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        return self.quantile(random.uniform(key, shape))

    @property
    def mean(self) -> Array:
        return self.moments()[0]

    @property
    def variance(self) -> Array:
        return self.moments()[1]

    @property
    def sd(self) -> Array:
        return jnp.sqrt(self.variance)

    def pdf(self, x: Array) -> Array:
        return jnp.exp(self.log_pdf(x))

    def quantile(self, probability: Array) -> Array:
        """The least x whose `cdf` reaches `probability`."""
        probability = checked("probability", probability, "between 0 and 1")
        known = None if traced(self, probability) else self._inverse_cdf(probability)
        return _quantile(self, probability) if known is None else known

    def interval(self, prob: float = 0.95) -> Array:
        """The ends of the central interval that holds `prob`."""
        return self.quantile(0.5 + checked("prob", prob, "between 0 and 1") * np.array([-0.5, 0.5]))

    def _inverse_cdf(self, probability: np.ndarray) -> np.ndarray | None:
        """SciPy's, if it has one. It needs no compiling and no search, but cannot be traced."""
        return None

    def _kind(self) -> str:
        return self.support


@jax.jit
def _quantile(law: Law, probability: Array) -> Array:
    (onto, reach), (fixed, level) = _SEARCH[law._kind()], jax.lax.stop_gradient((law, probability))
    shape = jax.eval_shape(fixed.cdf, level).shape
    x = onto(student.bisect(lambda u: fixed.cdf(onto(u)) >= level, shape, reach))
    if law._kind() == "count":
        return x
    # This adds 0, with the derivative that the implicit function theorem gives.
    gap, density = law.cdf(x) - probability, fixed.pdf(x)
    return x - (gap - jax.lax.stop_gradient(gap)) / jnp.where(density > 0, density, jnp.inf)


class Normal(Law):
    loc: Array
    scale: Array

    def moments(self) -> tuple[Array, Array]:
        return self.loc, self.scale**2

    def log_pdf(self, x: Array) -> Array:
        return stats.norm.logpdf(x, self.loc, self.scale)

    def cdf(self, x: Array) -> Array:
        return special.ndtr((x - self.loc) / self.scale)

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        return self.loc + self.scale * random.normal(key, shape)

    def _inverse_cdf(self, probability: np.ndarray) -> np.ndarray:
        return self.loc + self.scale * scipy.special.ndtri(probability)


class TruncatedNormal(Law):
    loc: Array
    scale: Array
    low: Array
    high: Array

    def log_mass(self, upto: Array = math.inf) -> Array:
        """What the untruncated law gives to the part of the interval below `upto`."""
        ends = self.low, jnp.clip(upto, self.low, self.high)
        low, high = ((end - self.loc) / self.scale for end in ends)
        return student.log_symmetric_mass(special.log_ndtr, low, high)

    def nodes(self) -> tuple[Array, Array]:
        """Gauss–Legendre points and log weights. Closed forms for the moments cancel in a tail."""
        mode = jnp.clip(self.loc, self.low, self.high)
        near = jnp.abs(mode - self.loc) / self.scale
        reach = self.scale * 80 / (jnp.sqrt(near**2 + 80) + near)
        low, high = jnp.maximum(self.low, mode - reach), jnp.minimum(self.high, mode + reach)
        points = low[..., None] + (high - low)[..., None] * (_NODES + 1) / 2
        logs = -(((points - self.loc[..., None]) / self.scale[..., None]) ** 2) / 2
        return points, jax.nn.log_softmax(logs + np.log(_WEIGHTS))

    def moments(self) -> tuple[Array, Array]:
        points, logs = self.nodes()
        mean = (jnp.exp(logs) * points).sum(-1)
        return mean, (jnp.exp(logs) * (points - mean[..., None]) ** 2).sum(-1)

    def log_pdf(self, x: Array) -> Array:
        inside = stats.norm.logpdf(x, self.loc, self.scale) - self.log_mass()
        return jnp.where((x >= self.low) & (x <= self.high), inside, -jnp.inf)

    def cdf(self, x: Array) -> Array:
        return jnp.exp(self.log_mass(x) - self.log_mass())

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        return random.truncated_normal(key, self.loc, self.scale, self.low, self.high, shape)


class StudentT(Law):
    df: Array
    loc: Array
    scale: Array

    def moments(self) -> tuple[Array, Array]:
        return jnp.where(self.df > 1, self.loc, jnp.nan), self.scale**2 * self.df / _above(
            self.df, 2
        )

    def log_pdf(self, x: Array) -> Array:
        return student.log_pdf((x - self.loc) / self.scale, self.df) - jnp.log(self.scale)

    def cdf(self, x: Array) -> Array:
        return jnp.exp(student.log_cdf((x - self.loc) / self.scale, self.df))

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        first, second = random.split(key, 2)
        weight = random.gamma(first, self.df / 2, self.df / 2, shape)
        return self.loc + self.scale * random.normal(second, shape) / jnp.sqrt(weight)

    def _inverse_cdf(self, probability: np.ndarray) -> np.ndarray:
        return self.loc + self.scale * scipy.special.stdtrit(self.df, probability)


class Gamma(Law):
    support = "positive"
    shape: Array
    rate: Array

    def moments(self) -> tuple[Array, Array]:
        return self.shape / self.rate, self.shape / self.rate**2

    def log_pdf(self, x: Array) -> Array:
        return stats.gamma.logpdf(x, self.shape, scale=1 / self.rate)

    def cdf(self, x: Array) -> Array:
        return special.gammainc(self.shape, self.rate * jnp.maximum(x, 0))

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        return random.gamma(key, self.shape, self.rate, shape)

    def _inverse_cdf(self, probability: np.ndarray) -> np.ndarray:
        return scipy.special.gammaincinv(self.shape, probability) / self.rate


class InverseGamma(Law):
    support = "positive"
    shape: Array
    scale: Array

    def moments(self) -> tuple[Array, Array]:
        mean = self.scale / _above(self.shape, 1)
        return mean, mean**2 / _above(self.shape, 2)

    def log_pdf(self, x: Array) -> Array:
        logs = Gamma(self.shape, self.scale).log_pdf(jnp.divide(1, x)) - 2 * jnp.log(x)
        return jnp.where(x > 0, logs, -jnp.inf)

    def cdf(self, x: Array) -> Array:
        return special.gammaincc(self.shape, self.scale / jnp.maximum(x, 0))

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        return 1 / random.gamma(key, self.shape, self.scale, shape)

    def _inverse_cdf(self, probability: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore", over="ignore"):
            return self.scale / scipy.special.gammainccinv(self.shape, probability)


class Beta(Law):
    support = "unit"
    a: Array
    b: Array

    def moments(self) -> tuple[Array, Array]:
        total = self.a + self.b
        return self.a / total, self.a * self.b / (total**2 * (total + 1))

    def log_pdf(self, x: Array) -> Array:
        logs = special.xlogy(self.a - 1, x) + special.xlog1py(self.b - 1, -x)
        return jnp.where((x >= 0) & (x <= 1), logs - log_beta(self.a, self.b), -jnp.inf)

    def cdf(self, x: Array) -> Array:
        return student.incomplete_beta(self.a, self.b, jnp.clip(x, 0.0, 1.0))

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        return random.beta(key, self.a, self.b, shape)

    def _inverse_cdf(self, probability: np.ndarray) -> np.ndarray:
        return scipy.special.betaincinv(self.a, self.b, probability)


class Lomax(Law):
    """An exponential time whose rate is Gamma(shape, rate=scale)."""

    support = "positive"
    shape: Array
    scale: Array

    def moments(self) -> tuple[Array, Array]:
        mean = self.scale / _above(self.shape, 1)
        return mean, mean**2 * self.shape / _above(self.shape, 2)

    def hazard(self, x: Array) -> Array:
        return self.shape / (self.scale + x)

    def survival(self, x: Array) -> Array:
        return jnp.exp(self._log_survival(x))

    def log_pdf(self, x: Array) -> Array:
        return jnp.where(x >= 0, jnp.log(self.hazard(x)) + self._log_survival(x), -jnp.inf)

    def cdf(self, x: Array) -> Array:
        return -jnp.expm1(self._log_survival(x))

    def _log_survival(self, x: Array) -> Array:
        return -self.shape * jnp.log1p(jnp.maximum(x, 0) / self.scale)


class NegativeBinomial(Law):
    """A Poisson count whose mean is Gamma(shape, rate)."""

    support = "count"
    shape: Array
    rate: Array

    def moments(self) -> tuple[Array, Array]:
        return self.shape / self.rate, self.shape / self.rate * (1 + 1 / self.rate)

    def log_pdf(self, x: Array) -> Array:
        ways = -log_beta(self.shape, x + 1.0) - jnp.log(self.shape + x)
        logs = ways - self.shape * jnp.log1p(1 / self.rate) - x * jnp.log1p(self.rate)
        return jnp.where((x >= 0) & (x % 1 == 0), logs, -jnp.inf)

    def cdf(self, x: Array) -> Array:
        below = student.incomplete_beta(self.shape, jnp.floor(x) + 1.0, self.rate / (1 + self.rate))
        return jnp.where(x >= 0, below, 0.0)

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        first, second = random.split(key, 2)
        return jax.random.poisson(first, random.gamma(second, self.shape, self.rate, shape))


class BetaBinomial(Law):
    support = "count"
    a: Array
    b: Array
    trials: int = static()

    def moments(self) -> tuple[Array, Array]:
        mean, variance = Beta(self.a, self.b).moments()
        return self.trials * mean, self.trials * variance * (self.a + self.b + self.trials)

    def log_pdf(self, x: Array) -> Array:
        ways = -log_beta(x + 1.0, self.trials - x + 1.0) - math.log(self.trials + 1)
        logs = ways + log_beta(self.a + x, self.b + self.trials - x) - log_beta(self.a, self.b)
        return jnp.where((x >= 0) & (x <= self.trials) & (x % 1 == 0), logs, -jnp.inf)

    def cdf(self, x: Array) -> Array:
        axes = len(jnp.broadcast_shapes(jnp.shape(x), jnp.shape(self.a)))
        counts = jnp.arange(self.trials + 1.0).reshape(-1, *[1] * axes)
        return jnp.where(x >= self.trials, 1.0, (self.pdf(counts) * (counts <= x)).sum(0))

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        first, second = random.split(key, 2)
        return jax.random.binomial(first, self.trials, random.beta(second, self.a, self.b, shape))


class Mixture(Law):
    """The arrays of `components` have a last axis that runs over them."""

    log_weights: Array
    components: Law

    def moments(self) -> tuple[Array, Array]:
        weights, (means, variances) = jnp.exp(self.log_weights), self.components.moments()
        mean = (weights * means).sum(-1)
        return mean, (weights * (variances + (means - mean[..., None]) ** 2)).sum(-1)

    def log_pdf(self, x: Array) -> Array:
        logs = self.components.log_pdf(jnp.asarray(x)[..., None])
        return special.logsumexp(self.log_weights + logs, axis=-1)

    def cdf(self, x: Array) -> Array:
        return (jnp.exp(self.log_weights) * self.components.cdf(jnp.asarray(x)[..., None])).sum(-1)

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        first, second = random.split(key, 2)
        which = jax.random.categorical(first, self.log_weights, shape=shape)
        return jax.tree.map(lambda a: jnp.asarray(a)[which], self.components).sample(second, shape)

    def _kind(self) -> str:
        return self.components._kind()


def log_beta(a: Array, b: Array) -> Array:
    """JAX's `betaln` is right to only six digits when its arguments differ in size."""
    return special.gammaln(a) + special.gammaln(b) - special.gammaln(a + b)


def _above(value: Array, order: int) -> Array:
    return jnp.where(value > order, value - order, jnp.nan)
