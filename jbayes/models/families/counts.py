"""Binomial, Poisson and negative binomial responses."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from jbayes import random
from jbayes.errors import InputError, is_count
from jbayes.models.families.base import Family, Places
from jbayes.models.families.links import LINKS, log_probabilities
from jbayes.models.predictor import scoring
from jbayes.numerics import tails
from jbayes.numerics.counts import poisson
from jbayes.numerics.records import Array, Tree, Values, static

NOT_A_COUNT = "is not a count (0, 1, 2, ...)"
NO_TRIALS = "A model of counts has no trials. For time at risk, use exposure=."


class Binomial(Family):
    # Whether every record is one trial, which halves the work.
    binary: bool = static(default=False)

    title: ClassVar[str] = "Binomial"
    links: ClassVar[tuple[str, ...]] = ("logit", "probit", "cloglog")
    takes: ClassVar[tuple[str, ...]] = ("trials", "exposure")

    def log_kernel(self, p: Values, eta: Array, data: Tree) -> Array:
        y, failures = data["y"], data["trials"] - data["y"]
        if self.binary and self.link == "probit":
            return tails.log_normal_cdf((2 * y - 1) * eta)
        log_p, log_q = log_probabilities(self.link, eta)
        if self.link == "logit":
            return data["trials"] * log_p - failures * eta
        return y * log_p + jnp.where(failures > 0, failures * log_q, 0)

    def log_constant(self, data: Tree) -> Array:
        y, trials = data["y"], data["trials"]
        if self.binary:
            return 0.0
        return gammaln(trials + 1.0) - gammaln(y + 1.0) - gammaln(trials - y + 1.0)

    def simulate(self, key: Array, p: Values, eta: Array, data: Tree) -> dict[str, Array]:
        chance = jnp.exp(LINKS[self.link].log_cdf(eta))
        if self.binary:
            return {"y": 1.0 * (random.uniform(key, eta.shape) < chance)}
        return {"y": jax.random.binomial(key, data["trials"], chance)}

    def mean(self, p: Values, eta: Array, data: Tree) -> Array:
        return data.get("trials", 1) * jnp.exp(LINKS[self.link].log_cdf(eta))

    def residual_variance(self, p: Values, data: Tree) -> Array:
        return LINKS[self.link].variance

    def residual_words(self, data: Tree) -> tuple[str, str]:
        return LINKS[self.link].words, "the liability scale"

    def check(self, data: Tree, places: Places) -> None:
        hint = "; give the number of successes, not their share," * bool((data["y"] <= 1).all())
        places.require("y", is_count(data["y"]), NOT_A_COUNT + hint)
        fault = 'is neither 0 nor 1, so it needs trials= or family="poisson",'
        fault = f"is above {places.names['trials']}" if "trials" in places.names else fault
        places.require("y", data["y"] <= data["trials"], fault)

    def typical(self, data: Tree, level: np.ndarray) -> np.ndarray:
        y, trials = (np.bincount(level, self.repeats(data) * data[n]) for n in ("y", "trials"))
        return LINKS[self.link].quantile((y + 0.5) / (trials + 1))

    def unit(self, data: Tree) -> float:
        return LINKS[self.link].variance ** 0.5

    def working(self, data: Tree) -> scoring.Likelihood:
        repeats = self.repeats(data)
        return scoring.binomial(self.link, repeats * data["y"], repeats * data["trials"])


class Poisson(Family):
    title: ClassVar[str] = "Poisson"
    links: ClassVar[tuple[str, ...]] = ("log",)
    takes: ClassVar[tuple[str, ...]] = ("exposure",)

    def log_kernel(self, p: Values, eta: Array, data: Tree) -> Array:
        return data["y"] * eta - jnp.exp(eta)

    def log_constant(self, data: Tree) -> Array:
        return -gammaln(data["y"] + 1.0)

    def simulate(self, key: Array, p: Values, eta: Array, data: Tree) -> dict[str, Array]:
        return {"y": poisson(key, jnp.exp(eta))}

    def mean(self, p: Values, eta: Array, data: Tree) -> Array:
        return jnp.exp(eta)

    def residual_variance(self, p: Values, data: Tree) -> Array:
        """The log-normal approximation of Nakagawa, Johnson and Schielzeth (2017)."""
        return jnp.log1p(1 / self._mean_count(data) + p.get("sigma", 0.0) ** 2)

    def residual_words(self, data: Tree) -> tuple[str, str]:
        count = f"{self._mean_count(data):.4g}"
        formula = f"log(1 + 1/{count}{' + 1/shape' * self.has_sigma})"
        return formula, f"the log scale, where {count} is the mean count"

    def check(self, data: Tree, places: Places) -> None:
        places.require("y", is_count(data["y"]), NOT_A_COUNT)
        if (data["trials"] != 1).any():
            raise InputError(NO_TRIALS)

    def typical(self, data: Tree, level: np.ndarray) -> np.ndarray:
        repeats = self.repeats(data)
        total, records = np.bincount(level, repeats * data["y"]), np.bincount(level, repeats)
        return np.log((total + 0.5) / np.where(records > 0, records, 1))

    def working(self, data: Tree) -> scoring.Likelihood:
        return scoring.poisson(data["y"], self.repeats(data))

    def _mean_count(self, data: Tree) -> Array:
        weights = data.get("weights", data["trials"])
        total = (weights * data["y"]).sum()
        return (total + (total == 0) / 2) / weights.sum()


class NegativeBinomial(Poisson):
    """A Poisson mean times a gamma factor with mean 1 and sd `sigma`. Its `shape` is 1 / sigma²."""

    title: ClassVar[str] = "Negative binomial"
    has_sigma: ClassVar[bool] = True

    def log_kernel(self, p: Values, eta: Array, data: Tree) -> Array:
        y, shape = data["y"], p["sigma"] ** -2
        excess = jax.nn.softplus(eta + 2 * jnp.log(p["sigma"]))
        return y * eta - (y + shape) * excess + tails.log_rising(shape, y)

    def simulate(self, key: Array, p: Values, eta: Array, data: Tree) -> dict[str, Array]:
        (first, second), shape = random.split(key), p["sigma"] ** -2
        factor = random.log_gamma(first, shape, shape, eta.shape)
        return super().simulate(second, p, eta + factor, data)

    def reported(self, p: Values, data: Tree) -> dict[str, Array]:
        return {"shape": p["sigma"] ** -2}
