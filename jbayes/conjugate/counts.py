"""Counts, proportions and waiting times."""

import contextlib
from typing import Any, Self

import numpy as np

from jbayes.conjugate import laws
from jbayes.conjugate.base import Conjugate, log_gamma_integral
from jbayes.conjugate.checks import COUNT, holds, observed, require, scalar, special, traced
from jbayes.errors import whole_number
from jbayes.numerics.arrays import namespace
from jbayes.numerics.records import Array

_IMPROPER = "The posterior is improper so far. Add data, or use a proper prior."
_TALLIED = 2**16


def poisson(counts: Any = (), exposure: Any = 1, *, shape: Any, rate: Any) -> "Poisson":
    """Counts with mean lambda × exposure, and lambda ~ Gamma(shape, rate), of mean shape / rate.

    Example:
        >>> import jbayes as jb
        >>> print(jb.conjugate.poisson([2, 4], shape=1, rate=1).interval().round(2))
        [0.94 4.35]
    """
    return Poisson(*_gamma_prior(shape, rate)).update(counts, exposure)


def exponential(times: Any = (), event: Any = True, *, shape: Any, rate: Any) -> "Exponential":
    """Waiting times with hazard lambda ~ Gamma(shape, rate). `event` is False where censored.

    Example:
        >>> import jbayes as jb
        >>> belief = jb.conjugate.exponential([3, 5], [True, False], shape=1, rate=2)
        >>> float(belief.posterior.mean)
        0.2
    """
    return Exponential(*_gamma_prior(shape, rate)).update(times, event)


def binomial(successes: Any = (), trials: Any = 1, *, a: Any = 1, b: Any = 1) -> "Binomial":
    """Successes in trials, one each by default, with probability theta ~ Beta(a, b).

    Example:
        >>> import jbayes as jb
        >>> float(jb.conjugate.binomial(7, 18).posterior.mean)
        0.4
    """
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
        return log_gamma_integral(self.shape, self.rate)


class Poisson(_GammaRate):
    def update(self, counts: Any, exposure: Any = 1) -> Self:
        counts = observed("counts", counts, COUNT)
        exposure = observed("exposure", exposure, "above 0", counts)
        total, log_factorials = _totals(counts)
        logs = namespace(exposure).log(exposure.astype(float))
        constant = ((counts if exposure.ndim else total) * logs).sum() - log_factorials
        rate = self.rate + _sum(exposure, counts)
        return self._moved(constant, shape=self.shape + total, rate=rate)

    def predictive(self, exposure: Any = 1) -> laws.NegativeBinomial:
        """The count over a further exposure."""
        return laws.NegativeBinomial(
            self.shape, self.posterior.rate / scalar("exposure", exposure, "above 0")
        )


class Exponential(_GammaRate):
    def update(self, times: Any, event: Any = True) -> Self:
        times = observed("times", times, "at least 0")
        events = _sum(observed("event", event, "True or False", times), times)
        return self._moved(0.0, shape=self.shape + events, rate=self.rate + _sum(times, times))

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
        successes = observed("successes", successes, COUNT)
        trials = observed("trials", trials, COUNT, successes)
        if not traced(trials) and not trials.ndim and trials < 2**53:
            trials = trials.astype(np.int64)  # Whole failures are tallied with no conversion.
        require(
            successes <= trials, "successes is larger than trials. Give successes, then trials."
        )
        failures = trials - (successes.astype(np.uint8) if successes.dtype == bool else successes)
        (won, orders_won), (lost, orders_lost) = _totals(successes), _totals(failures)
        ways = (
            _totals(trials)[1] * (1 if trials.ndim else successes.size) - orders_won - orders_lost
        )
        return self._moved(ways, a=self.a + won, b=self.b + lost)

    def predictive(self, trials: int = 1) -> laws.BetaBinomial:
        """The successes in further trials, whose number cannot be traced."""
        return laws.BetaBinomial(self.a, self.posterior.b, whole_number("trials", trials))

    def _log_normaliser(self) -> Array:
        log_gamma = special(self).gammaln
        return log_gamma(self.a) + log_gamma(self.b) - log_gamma(self.a + self.b)


def _sum(values: Array, like: Array) -> Array:
    """One number stands for each entry of `like`."""
    return values.sum(dtype=float) * (1 if values.ndim else like.size)


def _totals(counts: Array) -> tuple[Array, Array]:
    """The sum of the counts, and that of their log factorials."""
    repeats: Array = 1
    if counts.dtype == bool:
        return np.float64(np.count_nonzero(counts)), np.float64(0)
    # Log gamma is dear, so it is taken once for each distinct count, unless some are very large.
    if not traced(counts) and (counts.dtype.kind == "i" or counts.max(initial=0) < _TALLIED):
        with contextlib.suppress(IndexError):
            tally = np.zeros(min(counts.size, _TALLIED), int)
            np.add.at(tally, counts.ravel().astype(np.intp, copy=False), 1)
            repeats = tally[counts := np.flatnonzero(tally > 0)]
    counts = counts.astype(float)
    return (repeats * counts).sum(), (repeats * special(counts).gammaln(counts + 1)).sum()


def _gamma_prior(shape: Any, rate: Any) -> tuple[Array, bool, Array, Array]:
    shape, rate = scalar("shape", shape, "at least 0"), scalar("rate", rate, "at least 0")
    return np.zeros(()), holds(shape > 0) and holds(rate > 0), shape, rate
