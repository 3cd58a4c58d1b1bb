"""The interface of a response family, and what all families share.

Its methods take the parameters `p`, the linear predictor `eta`, and the model's `data`. That holds
the response, any `weights`, and the priors of the family's own parameters.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.inputs import columns
from jbayes.model.supports import Support, positive
from jbayes.models.predictor.scoring import Likelihood
from jbayes.numerics import student
from jbayes.numerics.records import Array, Record, Tree, Values, static

# A quadrature rule for a standard normal, fine enough for a link that rises within a tenth of an sd.
NODES = np.linspace(-8, 8, 129)
MASSES = np.exp(-(NODES**2) / 2) / np.exp(-(NODES**2) / 2).sum()


class Places(NamedTuple):
    """For error messages: the user's name for each entry of the data, and the rows' labels."""

    names: Mapping[str, str]
    index: Any

    def require(self, entry: str, fine: np.ndarray, fault: str) -> None:
        columns.require(self.names.get(entry, entry), self.index, fine, fault)


class Family(Record):
    link: str = static()

    title: ClassVar[str]
    # The first is the default.
    links: ClassVar[tuple[str, ...]]
    # The arguments that it takes, besides those that every family does.
    takes: ClassVar[tuple[str, ...]] = ()
    response: ClassVar[str] = "y"
    # What is reported for a missing response. "y_missing" is a parameter; others are `forecast`s.
    missing: ClassVar[str] = "expected_missing"
    # Whether it has the parameter `sigma`, and whether a weight divides its square.
    has_sigma: ClassVar[bool] = False
    precision_weights: ClassVar[bool] = False
    # Whether sigma multiplies an error that is added to the predictor.
    scales_errors: ClassVar[bool] = False
    # Whether its own parameters take the place of an intercept.
    has_location: ClassVar[bool] = False

    @property
    def scale(self) -> str:
        """The scale of the linear predictor, in words."""
        return f"the {self.link} link"

    # --- Its own parameters

    def supports(self, data: Tree) -> dict[str, Support]:
        if not self.has_sigma or "sigma" in data["known"]:
            return {}
        return {"sigma": positive(*np.shape(data.get("strata", 0)))}

    def log_prior(self, p: Values, data: Tree) -> Array:
        prior = data.get("sigma_prior")
        return 0.0 if prior is None else prior.log_density(p["sigma"]).sum()

    def sample_prior(self, key: Array, p: Values, data: Tree) -> dict[str, Array]:
        own = Family.supports(self, data)
        return {name: data["sigma_prior"].sample(key, s.shape) for name, s in own.items()}

    def reported(self, p: Values, data: Tree) -> dict[str, Array]:
        """The family's derived quantities."""
        return {}

    def free_supports(self, data: Tree) -> dict[str, Support]:
        """The family's parameters without their common location, such as the gaps between cut-points."""
        return self.supports(data)

    def located(self, free: Values, location: Array, data: Tree) -> dict[str, Array]:
        """The family's parameters, from `free` ones and a `location` that is added to the predictor."""
        return dict(free)

    def freed(self, p: Values, data: Tree) -> tuple[dict[str, Array], Array]:
        """The inverse of `located`."""
        return dict(p), 0.0

    def precision(self, p: Values) -> Array:
        """The factor by which the family's parameters scale a record's Fisher information."""
        if not self.scales_errors:
            return 1.0
        return jnp.exp(-2 * jnp.log(p.get("sigma", 1.0)).mean())

    # --- The distribution of a record

    def log_kernel(self, p: Values, eta: Array, data: Tree) -> Array:
        """The log likelihood of one record in each row, less `log_constant`."""
        raise NotImplementedError

    def log_constant(self, data: Tree) -> Array:
        raise NotImplementedError

    def simulate(self, key: Array, p: Values, eta: Array, data: Tree) -> dict[str, Array]:
        raise NotImplementedError

    def mean(self, p: Values, eta: Array, data: Tree) -> Array:
        raise NotImplementedError

    def forecast(self, p: Values, eta: Array, data: Tree) -> Array:
        """A point prediction for each row."""
        return self.mean(p, eta, data)

    def residual_variance(self, p: Values, data: Tree) -> Array:
        """What h² counts as the residual, on the scale of the predictor."""
        raise NotImplementedError

    def counted(self, terms: Array, data: Tree) -> Array:
        """Each row's term, times the number of records that the row stands for."""
        if (weights := data.get("weights")) is None:
            return terms
        return jnp.where(weights > 0, terms if self.precision_weights else weights * terms, 0)

    def log_likelihood(self, p: Values, eta: Array, data: Tree) -> Array:
        return self.counted(self.log_kernel(p, eta, data) + self.log_constant(data), data)

    def mean_over(self, p: Values, eta: Array, variance: Array, data: Tree) -> Array:
        """The mean when a normal effect of this variance is added to the predictor."""
        if self.link in ("identity", "log"):
            return self.mean(p, eta + (self.link == "log") * variance / 2, data)
        means = jax.vmap(lambda node: self.mean(p, eta + node * jnp.sqrt(variance), data))(NODES)
        return jnp.tensordot(MASSES, means, 1)

    def log_likelihood_over(self, p: Values, eta: Array, variance: Array, data: Tree) -> Array:
        """The log likelihood with a normal effect of this variance integrated out.

        The quadrature is adaptive: its nodes concentrate around the mode, however sharp that is.
        """

        def log_integrand(z: Array) -> Array:
            return self.log_likelihood(p, eta + z * jnp.sqrt(variance), data) - z**2 / 2

        def slope(z: Array) -> Array:
            return jax.jvp(log_integrand, (z,), (jnp.ones_like(z),))[1]

        def is_past(z: Array) -> Array:
            return jnp.where(jnp.isnan(found := slope(z)), z > 0, found < 0)

        mode = student.bisect(is_past, eta.shape, 40.0)
        width = jnp.fmax(-jax.jvp(slope, (mode,), (jnp.ones_like(mode),))[1], 1) ** -0.5
        reach = jnp.arcsinh((jnp.abs(mode) + 9) / width)
        steps = np.linspace(-1, 1, len(NODES))[:, None] * reach
        logs = jax.vmap(log_integrand)(mode + width * jnp.sinh(steps)) + jnp.log(jnp.cosh(steps))
        spacing = 2 * reach / (len(NODES) - 1) * width / math.sqrt(2 * math.pi)
        return jax.nn.logsumexp(jnp.fmax(logs, -jnp.inf), 0) + jnp.log(spacing)

    # --- On the host

    def check(self, data: Tree, places: Places) -> None:
        """Refuse a response outside the support."""

    def typical(self, data: Tree, level: np.ndarray) -> np.ndarray:
        """A crude value of the predictor, offset included, for each of some groups of records."""
        raise NotImplementedError

    def unit(self, data: Tree) -> float:
        """A natural size for an effect on the predictor."""
        return 1.0

    def working(self, data: Tree) -> Likelihood | None:
        """A likelihood for Fisher scoring, by which the default prior judges the size of the effects."""
        return None

    def start(self, data: Tree) -> dict[str, Any]:
        """Rough values of `free_supports`."""
        return {name: np.ones(s.shape) / 2 for name, s in self.free_supports(data).items()}

    def residual_words(self, data: Tree) -> tuple[str, str]:
        """`residual_variance` as a formula, and the scale that h² is then on."""
        raise NotImplementedError

    def remarks(self, data: Tree) -> list[str]:
        return []

    def repeats(self, data: Tree) -> np.ndarray:
        """The number of records that each row stands for."""
        weights = data.get("weights", np.ones(len(data[self.response])))
        return 1.0 * (weights > 0) if self.precision_weights else weights
