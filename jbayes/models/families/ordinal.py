"""Ordered categories: P(y ≤ k) = F(cutpoint k − eta). With the probit link it is the threshold model.

`data` holds the value of each category as `categories`, and their `cumulative` shares of the records.
"""

import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from jbayes import random
from jbayes.errors import listing
from jbayes.model.supports import Support, positive
from jbayes.models.families.base import Family, Places
from jbayes.models.families.links import LINKS, log_probabilities
from jbayes.models.predictor import scoring
from jbayes.numerics import student
from jbayes.numerics.records import Array, Record, Tree, Values


class Increasing(Support):
    """As `jb.ordered`, but without importing NumPyro, which takes a second."""

    def constrain(self, free: Array) -> tuple[Array, Array]:
        return jnp.cumsum(jnp.concatenate([free[:1], jnp.exp(free[1:])])), free[1:].sum()

    def unconstrain(self, value: Array) -> Array:
        return jnp.concatenate([value[:1], jnp.log(jnp.diff(value))])

    def __str__(self) -> str:
        return self._describe("ordered")


class CutpointPrior(Record):
    """The cut-points minus `at` @ β are the order statistics of independent draws from `law`."""

    law: Any
    at: Array


class Ordinal(Family):
    title: ClassVar[str] = "Ordinal"
    links: ClassVar[tuple[str, ...]] = ("probit", "logit")
    takes: ClassVar[tuple[str, ...]] = ("categories",)
    has_location: ClassVar[bool] = True

    def supports(self, data: Tree) -> dict[str, Support]:
        return {"cutpoints": Increasing((len(data["categories"]) - 1,))}

    def log_prior(self, p: Values, data: Tree) -> Array:
        if (prior := data["cutpoint_prior"]) is None:
            return 0.0
        orders = math.lgamma(len(data["categories"]))
        return orders + prior.law.log_density(p["cutpoints"] - prior.at @ p["beta"])

    def sample_prior(self, key: Array, p: Values, data: Tree) -> dict[str, Array]:
        prior = data["cutpoint_prior"]
        return {"cutpoints": jnp.sort(prior.law.sample(key)) + prior.at @ p["beta"]}

    def free_supports(self, data: Tree) -> dict[str, Support]:
        return {"gaps": positive(count)} if (count := len(data["categories"]) - 2) else {}

    def located(self, free: Values, location: Array, data: Tree) -> dict[str, Array]:
        points = jnp.cumsum(jnp.concatenate([jnp.zeros(1), free.get("gaps", jnp.zeros(0))]))
        # The location is a mean weighted to the best-determined cut-points, so that it is nearly
        # independent of the gaps.
        weights = data["cumulative"] * (1 - data["cumulative"])
        others = {name: value for name, value in free.items() if name != "gaps"}
        return others | {"cutpoints": points - weights @ points / weights.sum() - location}

    def freed(self, p: Values, data: Tree) -> tuple[dict[str, Array], Array]:
        free = {**p, "gaps": jnp.diff(p["cutpoints"])}
        return free, self.located(free, 0.0, data)["cutpoints"][0] - p["cutpoints"][0]

    def log_kernel(self, p: Values, eta: Array, data: Tree) -> Array:
        points, log_cdf = p["cutpoints"], LINKS[self.link].log_cdf
        code = self.codes(data)
        if len(points) == 1:
            return log_cdf((2 * code - 1) * (eta - points[0]))
        ends = jnp.concatenate([jnp.full(1, -1e30), points, jnp.full(1, 1e30)])
        # A product with indicators is quicker than a lookup, whose gradient would be a scatter.
        chosen = 1.0 * (code[:, None] == np.arange(len(points) + 1))
        return student.log_symmetric_mass(
            log_cdf, chosen @ ends[:-1] - eta, chosen @ ends[1:] - eta
        )

    def log_constant(self, data: Tree) -> Array:
        return 0.0

    def simulate(self, key: Array, p: Values, eta: Array, data: Tree) -> dict[str, Array]:
        passed = random.uniform(key, (len(eta), 1)) < self._beyond(p, eta)
        return {"y": jnp.asarray(data["categories"])[passed.sum(1)]}

    def mean(self, p: Values, eta: Array, data: Tree) -> Array:
        """The probability of each category, as (row, category)."""
        beyond = self._beyond(p, eta)
        return -jnp.diff(beyond, axis=1, prepend=1.0, append=0.0)

    def forecast(self, p: Values, eta: Array, data: Tree) -> Array:
        return self.mean(p, eta, data) @ data["categories"]

    def residual_variance(self, p: Values, data: Tree) -> Array:
        return LINKS[self.link].variance

    def residual_words(self, data: Tree) -> tuple[str, str]:
        return LINKS[self.link].words, "the liability scale"

    def codes(self, data: Tree) -> Array:
        return (data["y"][:, None] > data["categories"][:-1]).sum(1)

    def totals(self, data: Tree) -> np.ndarray:
        return np.bincount(self.codes(data), self.repeats(data), len(data["categories"]))

    def check(self, data: Tree, places: Places) -> None:
        known = data["categories"]
        fault = f"is none of the categories {listing(f'{value:g}' for value in known)}"
        places.require("y", np.isin(data["y"], known), fault)

    def typical(self, data: Tree, level: np.ndarray) -> np.ndarray:
        edges = np.r_[0, data["cumulative"], 1]
        ridits, repeats = (edges[1:] + edges[:-1])[self.codes(data)] / 2, self.repeats(data)
        share = (np.bincount(level, repeats * ridits) + 0.5) / (np.bincount(level, repeats) + 1)
        return LINKS[self.link].quantile(share)

    def unit(self, data: Tree) -> float:
        return LINKS[self.link].variance ** 0.5

    def working(self, data: Tree) -> scoring.Likelihood:
        """The binomial likelihood of lying above the median category."""
        above = self.codes(data) > np.abs(data["cumulative"] - 0.5).argmin()
        return scoring.binomial(self.link, self.repeats(data) * above, self.repeats(data))

    def start(self, data: Tree) -> dict[str, Any]:
        gaps = np.diff(LINKS[self.link].quantile(data["cumulative"]))
        return dict.fromkeys(self.free_supports(data), gaps)

    def _beyond(self, p: Values, eta: Array) -> Array:
        return jnp.exp(log_probabilities(self.link, eta[:, None] - p["cutpoints"])[0])
