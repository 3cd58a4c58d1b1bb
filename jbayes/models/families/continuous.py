"""Location-scale families: the response, or its log, is the predictor plus sigma × an error.

In `data`, "censored" and "truncated" hold limits as (2, rows). A record lies between its response
and that plus its "width", which is 0 if it is exact and ±∞ if it is only bounded.
"""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jbayes import densities, random
from jbayes.errors import InputError
from jbayes.model.supports import Support, interval
from jbayes.models.families.base import Family, Places
from jbayes.numerics import student, tails
from jbayes.numerics.records import Array, Tree, Values, static

# A learnt nu stays above this, where ties in the data cannot so easily make sigma collapse.
LOWEST_NU = 1.0
INCOMPLETE = frozenset({"censored", "truncated", "width"})
_LOG_2PI = math.log(2 * math.pi)
# This replaces an infinite limit, so that gradients stay finite.
_HUGE = 1e30


def censored_side(y: Array, data: Tree) -> Array:
    """−1 where the true response lies below y, 1 where above, and 0 where it does neither."""
    side = 1.0 - data["event"] if "event" in data else 0.0
    if "censored" in data:
        side += 1.0 * (y >= data["censored"][1]) - 1.0 * (y <= data["censored"][0])
    if "width" in data:
        side += 1.0 * (data["width"] == math.inf) - 1.0 * (data["width"] == -math.inf)
    return 1.0 * (side > 0) - 1.0 * (side < 0)


def is_exact(y: Array, data: Tree) -> Array:
    """Which records are not censored; one value for all if none can be."""
    return (censored_side(y, data) == 0) & (data.get("width", 0) == 0)


class Normal(Family):
    # Whether the weights are one over residual variances that are known, so that sigma is 1.
    known_variances: bool = static(default=False)

    title: ClassVar[str] = "Normal"
    links: ClassVar[tuple[str, ...]] = ("identity",)
    takes: ClassVar[tuple[str, ...]] = (
        *("residual_variance", "residual_by", "censored", "truncated", "upper"),
    )
    missing: ClassVar[str] = "y_missing"
    has_sigma: ClassVar[bool] = True
    precision_weights: ClassVar[bool] = True
    scales_errors: ClassVar[bool] = True

    @property
    def scale(self) -> str:
        return "the response"

    def errors(self, values: Array, p: Values, eta: Array, data: Tree) -> Array:
        """Responses or limits in units of each record's sd."""
        values = self._linear(values)
        finite = jnp.isfinite(values)
        standard = (jnp.where(finite, values, 0) - eta) * self._inverse_sd(p, data)
        return jnp.where(finite, standard, jnp.sign(values) * _HUGE)

    def log_kernel(self, p: Values, eta: Array, data: Tree) -> Array:
        y, sigma = data[self.response], p.get("sigma", 1.0)
        z = (self._linear(y) - eta) * self._inverse_sd(p, data)
        log_sigma = jnp.log(sigma)[data["stratum"]] if "stratum" in data else jnp.log(sigma)
        terms = self._log_point(z, log_sigma, p, data)
        if "width" in data:
            within = jnp.isfinite(data["width"]) & (data["width"] > 0)
            upper = self.errors(jnp.where(within, y + data["width"], jnp.inf), p, eta, data)
            terms = jnp.where(within, self._log_mass(z, upper, p), terms)
        if "truncated" in data:
            low, high = self.errors(data["truncated"], p, eta, data)
            terms -= self._log_mass(low, high, p)
        return terms

    def log_constant(self, data: Tree) -> Array:
        """The log Jacobian from a standardised error to the response, for uncensored records."""
        y = data[self.response]
        return jnp.where(is_exact(y, data), self._log_jacobian(y, data), 0)

    def log_likelihood_over(self, p: Values, eta: Array, variance: Array, data: Tree) -> Array:
        if type(self) is not Normal or INCOMPLETE & set(data):
            return super().log_likelihood_over(p, eta, variance, data)
        total = variance + self._inverse_sd(p, data) ** -2
        return -((data["y"] - eta) ** 2 / total + jnp.log(total) + _LOG_2PI) / 2

    def simulate(self, key: Array, p: Values, eta: Array, data: Tree) -> dict[str, Array]:
        """Fixed limits of censoring and truncation apply. Intervals and event indicators do not."""
        if "truncated" in data:
            low, high = self.errors(data["truncated"], p, eta, data)
            z = self._draw_within(key, low, high, p)
        else:
            z = self._draw(key, eta.shape, p)
        y = self._natural(eta + z / self._inverse_sd(p, data))
        for limits in {"truncated", "censored"} & set(data):
            y = jnp.clip(y, *data[limits])
        exact = {"event": jnp.ones_like(y), "width": jnp.zeros_like(y)}
        return {self.response: y} | {name: x for name, x in exact.items() if name in data}

    def mean(self, p: Values, eta: Array, data: Tree) -> Array:
        return eta

    def reported(self, p: Values, data: Tree) -> dict[str, Array]:
        return {} if self.known_variances else {"var_residual": p["sigma"] ** 2}

    def residual_variance(self, p: Values, data: Tree) -> Array:
        if not self.known_variances and "stratum" not in data:
            return p["sigma"] ** 2
        each = self._inverse_sd(p, data) ** -2 if self.known_variances else p["sigma"] ** 2
        each = each[data["stratum"]] if "stratum" in data else each
        return self.counted(each, data).sum() / self.counted(jnp.ones_like(each), data).sum()

    def residual_words(self, data: Tree) -> tuple[str, str]:
        if self.known_variances:
            return "mean residual variance", ""
        formula = "mean " * ("stratum" in data) + self._variance_words()
        return formula, "the scale of a record with weight 1" * ("weights" in data)

    def check(self, data: Tree, places: Places) -> None:
        y = data[self.response]
        for name in {"censored", "truncated"} & set(data):
            if np.isnan(data[name]).any():
                raise InputError(f"{name} has NaN. For no limit, write -np.inf or np.inf.")
            places.require(name, data[name][0] < data[name][1], "has low ≥ high")
        width = data.get("width", np.zeros(len(y)))
        places.require("width", (width >= 0) | (width == -math.inf), "is below the response")
        if "truncated" in data:
            (low, high), end = data["truncated"], y + np.where(np.isfinite(width), width, 0)
            fault = places.names.get("early", "lies outside the limits of truncation")
            places.require(self.response, (y >= low) & (end <= high), fault)
            side = censored_side(y, data)
            fault = "is censored on a side that is truncated too; give both ends with upper=,"
            bounded = np.where(side < 0, low > self._natural(-math.inf), high < math.inf)
            places.require(self.response, (side == 0) | ~bounded, fault)

    def typical(self, data: Tree, level: np.ndarray) -> np.ndarray:
        repeats = self.repeats(data)
        return np.bincount(level, repeats * data["y"]) / np.bincount(level, repeats).clip(1)

    def unit(self, data: Tree) -> float:
        return float(np.std((data["y"] - data.get("offset", 0))[self.repeats(data) > 0]))

    def start(self, data: Tree) -> dict[str, Any]:
        values = {"sigma": 0.7 * data["misfit"], "nu": 8.0}
        return {name: np.full(s.shape, values[name]) for name, s in self.supports(data).items()}

    def remarks(self, data: Tree) -> list[str]:
        y, repeats, found = data[self.response], self.repeats(data), []
        if {"censored", "width"} & set(data):
            side, width = censored_side(y, data), data.get("width", 0.0)
            below, above = repeats @ (side < 0), repeats @ (side > 0)
            within = (repeats * (np.isfinite(width) & (width > 0))).sum()
            between = f", {within:,.0f} within intervals" * ("width" in data)
            found.append(f"Censored: {below:,.0f} below{between} and {above:,.0f} above.")
        return found + ["The response is truncated."] * ("truncated" in data)

    def _inverse_sd(self, p: Values, data: Tree) -> Array:
        inverse = 1 / p.get("sigma", 1.0)
        inverse = inverse[data["stratum"]] if "stratum" in data else inverse
        if self.precision_weights and "weights" in data:
            return inverse * jnp.sqrt(jnp.where(data["weights"] > 0, data["weights"], 1))
        return inverse

    def _log_point(self, z: Array, log_sigma: Array, p: Values, data: Tree) -> Array:
        """The log likelihood of records that are exact, or censored on one side."""
        terms = self._log_pdf(z, p) - log_sigma
        if not {"censored", "width", "event"} & set(data):
            return terms
        side = censored_side(data[self.response], data)
        return jnp.where(side != 0, self._log_beyond(side, z, p), terms)

    def _linear(self, y: Array) -> Array:
        return y

    def _natural(self, linear: Array) -> Array:
        return linear

    def _log_jacobian(self, y: Array, data: Tree) -> Array:
        weights = data.get("weights", 1.0)
        return jnp.log(jnp.where(weights > 0, weights, 1)) / 2

    def _log_pdf(self, z: Array, p: Values) -> Array:
        return -(z**2 + _LOG_2PI) / 2

    def _log_cdf(self, z: Array, p: Values) -> Array:
        return tails.log_normal_cdf(z)

    def _log_beyond(self, side: Array, z: Array, p: Values) -> Array:
        return self._log_cdf(-side * z, p)

    def _log_mass(self, low: Array, high: Array, p: Values) -> Array:
        return student.log_symmetric_mass(lambda z: self._log_cdf(z, p), low, high)

    def _draw(self, key: Array, shape: tuple[int, ...], p: Values) -> Array:
        return random.normal(key, shape)

    def _draw_within(self, key: Array, low: Array, high: Array, p: Values) -> Array:
        low, high = (jnp.where(abs(x) < _HUGE, x, x * jnp.inf) for x in (low, high))
        return random.truncated_normal(key, low=low, high=high)

    def _variance_words(self) -> str:
        return "var_residual"


class Student(Normal):
    title: ClassVar[str] = "Student t"
    takes: ClassVar[tuple[str, ...]] = (*Normal.takes, "nu")

    def supports(self, data: Tree) -> dict[str, Support]:
        learnt = {"nu": interval(LOWEST_NU, math.inf)} if "nu_prior" in data else {}
        return super().supports(data) | learnt

    def log_prior(self, p: Values, data: Tree) -> Array:
        total = super().log_prior(p, data)
        if "nu_prior" in data:
            total += densities.gamma(p["nu"] - LOWEST_NU, *data["nu_prior"])
        return total

    def sample_prior(self, key: Array, p: Values, data: Tree) -> dict[str, Array]:
        first, second = random.split(key)
        found = super().sample_prior(first, p, data)
        if "nu_prior" in data:
            found["nu"] = LOWEST_NU + random.gamma(second, *data["nu_prior"])
        return found

    def reported(self, p: Values, data: Tree) -> dict[str, Array]:
        return {}

    def residual_variance(self, p: Values, data: Tree) -> Array:
        return super().residual_variance(p, data) * p["nu"] / jnp.maximum(p["nu"] - 2, 0)

    def _log_pdf(self, z: Array, p: Values) -> Array:
        return student.log_pdf(z, p["nu"])

    def _log_cdf(self, z: Array, p: Values) -> Array:
        return student.log_cdf(z, p["nu"])

    def _draw(self, key: Array, shape: tuple[int, ...], p: Values) -> Array:
        first, second = random.split(key)
        weight = random.gamma(second, p["nu"] / 2, p["nu"] / 2, shape)
        return random.normal(first, shape) * jax.lax.rsqrt(weight)

    def _draw_within(self, key: Array, low: Array, high: Array, p: Values) -> Array:
        return student.truncated_quantile(random.uniform(key, low.shape), p["nu"], low, high)

    def _variance_words(self) -> str:
        return "sigma² nu / (nu − 2)"
