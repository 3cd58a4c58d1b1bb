"""Survival times, whose log is the predictor plus sigma × an error."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from scipy.special import logsumexp

from jbayes import random
from jbayes.errors import InputError
from jbayes.models.families.base import Places
from jbayes.models.families.continuous import Normal, censored_side, is_exact
from jbayes.models.predictor import scoring
from jbayes.numerics import tails
from jbayes.numerics.records import Array, Tree, Values


class Weibull(Normal):
    """log(time) has minimum extreme-value errors. "event" is 0 for a right-censored time."""

    title: ClassVar[str] = "Weibull"
    links: ClassVar[tuple[str, ...]] = ("log",)
    takes: ClassVar[tuple[str, ...]] = ("event", "censored", "truncated", "upper", "entry")
    response: ClassVar[str] = "time"
    missing: ClassVar[str] = "median_missing"
    precision_weights: ClassVar[bool] = False

    @property
    def scale(self) -> str:
        return "log time"

    def mean(self, p: Values, eta: Array, data: Tree) -> Array:
        return jnp.exp(eta + gammaln(1 + p.get("sigma", 1.0)))

    def forecast(self, p: Values, eta: Array, data: Tree) -> Array:
        """The median."""
        return jnp.exp(eta + p.get("sigma", 1.0) * math.log(math.log(2)))

    def reported(self, p: Values, data: Tree) -> dict[str, Array]:
        return {"shape": 1 / p["sigma"]} if self.has_sigma else {}

    def residual_variance(self, p: Values, data: Tree) -> Array:
        """The variance of log time, as in Ducrocq, Besbes and Protais (2000)."""
        return p.get("sigma", 1.0) ** 2 * math.pi**2 / 6

    def residual_words(self, data: Tree) -> tuple[str, str]:
        return "sigma² " * self.has_sigma + "π²/6", "the scale of log time"

    def check(self, data: Tree, places: Places) -> None:
        event = data["event"]
        places.require("time", data["time"] > 0, "is not above 0")
        fault = "is neither 1, an event, nor 0, censored,"
        places.require("event", (event == 0) | (event == 1), fault)
        if not self._events(data).any():
            raise InputError("There is no event: every time is censored.")
        super().check(data, places)
        if "truncated" in data:
            exact = is_exact(data["time"], data)
            at_risk = data["time"] > data["truncated"][0]
            places.require("time", at_risk | ~exact, "is an event with no time at risk before it,")

    def typical(self, data: Tree, level: np.ndarray) -> np.ndarray:
        repeats, log_time = self.repeats(data), np.log(data["time"])
        events = np.bincount(level, self._events(data)).clip(0.5)
        if len(events) == 1:
            return logsumexp(log_time, b=data.get("weights")) - np.log(events)
        total = np.bincount(level, repeats * np.exp(log_time - log_time.max()))
        return np.log(total.clip(1e-300) / events) + log_time.max()

    def unit(self, data: Tree) -> float:
        return math.pi / math.sqrt(6)

    def working(self, data: Tree) -> scoring.Likelihood:
        """Under the exponential model, an event is a Poisson count with the mean time / exp(eta)."""
        repeats, log_time = self.repeats(data), np.log(data["time"])
        counts = scoring.poisson(self._events(data) / repeats.clip(1e-300), repeats)

        def at(eta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
            value, score, weight = counts(log_time - eta)
            return value, -score, weight

        return at

    def start(self, data: Tree) -> dict[str, Any]:
        return dict.fromkeys(self.supports(data), max(float(np.log(data["time"]).std()), 0.5))

    def remarks(self, data: Tree) -> list[str]:
        late = self.repeats(data) @ (data["truncated"][0] > 0) if "truncated" in data else 0
        plain = {name: x for name, x in data.items() if name != "truncated"}
        return super().remarks(plain) + [f"{late:,.0f} records entered late."] * bool(late)

    def _events(self, data: Tree) -> np.ndarray:
        return self.repeats(data) * (censored_side(data["time"], data) <= 0)

    def _log_point(self, z: Array, log_sigma: Array, p: Values, data: Tree) -> Array:
        if {"censored", "width"} & set(data):
            return super()._log_point(z, log_sigma, p, data)
        return data["event"] * (z - log_sigma) - jnp.exp(z)

    def _linear(self, y: Array) -> Array:
        return jnp.log(jnp.maximum(y, 0))

    def _natural(self, linear: Array) -> Array:
        return math.exp(linear) if isinstance(linear, float) else jnp.exp(linear)

    def _log_jacobian(self, y: Array, data: Tree) -> Array:
        return -jnp.log(y)

    def _log_pdf(self, z: Array, p: Values) -> Array:
        return z - jnp.exp(jnp.minimum(z, 80))

    def _log_beyond(self, side: Array, z: Array, p: Values) -> Array:
        return jnp.where(side > 0, -jnp.exp(jnp.minimum(z, 80)), tails.log_extreme_cdf(z))

    def _log_mass(self, low: Array, high: Array, p: Values) -> Array:
        log_hazard = high + jnp.log(-jnp.expm1(low - high))
        return tails.log_extreme_cdf(log_hazard) - jnp.exp(jnp.minimum(low, 80))

    def _draw(self, key: Array, shape: tuple[int, ...], p: Values) -> Array:
        return jnp.log(-jnp.log(random.uniform(key, shape)))

    def _draw_within(self, key: Array, low: Array, high: Array, p: Values) -> Array:
        reach = jnp.expm1(jnp.exp(low) - jnp.exp(high))
        return jnp.logaddexp(low, jnp.log(-jnp.log1p(random.uniform(key, low.shape) * reach)))


class Exponential(Weibull):
    title: ClassVar[str] = "Exponential"
    has_sigma: ClassVar[bool] = False
