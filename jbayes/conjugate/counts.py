"""Counts, proportions and waiting times."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, xlogy

from jbayes.conjugate import laws
from jbayes.conjugate.base import Conjugate
from jbayes.conjugate.checks import COUNT, checked, holds, require, scalar
from jbayes.errors import whole_number
from jbayes.numerics.records import Array

_IMPROPER = "The posterior is improper so far. Add data, or use a proper prior."


def poisson(counts: Any = (), exposure: Any = 1, *, shape: Any, rate: Any) -> "Poisson":
    """Counts with mean lambda × exposure, and lambda ~ Gamma(shape, rate), of mean shape / rate."""
    return Poisson(*_gamma_prior(shape, rate)).update(counts, exposure)


def exponential(times: Any = (), event: Any = True, *, shape: Any, rate: Any) -> "Exponential":
    """Waiting times with hazard lambda ~ Gamma(shape, rate). `event` is False where censored."""
    return Exponential(*_gamma_prior(shape, rate)).update(times, event)


def binomial(successes: Any = (), trials: Any = 1, *, a: Any = 1, b: Any = 1) -> "Binomial":
    """Successes in trials, one each by default, with probability theta ~ Beta(a, b)."""
    a, b = scalar("a", a, "at least 0"), scalar("b", b, "at least 0")
    return Binomial(np.zeros(()), holds(a > 0) and holds(b > 0), a, b).update(successes, trials)


class _GammaRate(Conjugate):
    parameter = "lambda"
    shape: Array
    rate: Array

    @property
    def posterior(self) -> laws.Gamma:
        require((self.shape > 0) & (self.rate > 0), _IMPROPER)
        return laws.Gamma(self.shape, self.rate)

    def _log_normaliser(self) -> Array:
        return gammaln(self.shape) - self.shape * jnp.log(self.rate)


class Poisson(_GammaRate):
    def update(self, counts: Any, exposure: Any = 1) -> Self:
        counts = checked("counts", counts, COUNT)
        exposure = checked("exposure", exposure, "above 0", counts)
        constant = (xlogy(counts, exposure) - gammaln(counts + 1)).sum()
        return self._moved(
            constant, shape=self.shape + counts.sum(), rate=self.rate + exposure.sum()
        )

    def predictive(self, exposure: Any = 1) -> laws.NegativeBinomial:
        """The count over a further exposure."""
        return laws.NegativeBinomial(
            self.shape, self.posterior.rate / scalar("exposure", exposure, "above 0")
        )


class Exponential(_GammaRate):
    def update(self, times: Any, event: Any = True) -> Self:
        times = checked("times", times, "at least 0")
        events = checked("event", event, "True or False", times).sum()
        return self._moved(0.0, shape=self.shape + events, rate=self.rate + times.sum())

    def predictive(self) -> laws.Lomax:
        """A further waiting time. It also has `survival` and `hazard`."""
        return laws.Lomax(self.shape, self.posterior.rate)


class Binomial(Conjugate):
    parameter = "theta"
    a: Array
    b: Array

    @property
    def posterior(self) -> laws.Beta:
        require((self.a > 0) & (self.b > 0), _IMPROPER)
        return laws.Beta(self.a, self.b)

    def update(self, successes: Any, trials: Any = 1) -> Self:
        successes = checked("successes", successes, COUNT)
        failures = checked("trials", trials, COUNT, successes) - successes
        require(failures >= 0, "successes is larger than trials. Give successes, then trials.")
        ways = -laws.log_beta(successes + 1, failures + 1) - jnp.log1p(successes + failures)
        return self._moved(ways.sum(), a=self.a + successes.sum(), b=self.b + failures.sum())

    def predictive(self, trials: int = 1) -> laws.BetaBinomial:
        """The successes in further trials, whose number cannot be traced."""
        return laws.BetaBinomial(self.a, self.posterior.b, whole_number("trials", trials))

    def _log_normaliser(self) -> Array:
        return laws.log_beta(self.a, self.b)


def _gamma_prior(shape: Any, rate: Any) -> tuple[Array, bool, Array, Array]:
    shape, rate = scalar("shape", shape, "at least 0"), scalar("rate", rate, "at least 0")
    return np.zeros(()), holds(shape > 0) and holds(rate > 0), shape, rate
