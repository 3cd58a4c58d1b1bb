"""The canonical form of a linear model, whatever its prior. Its size does not depend on n.

In the coordinates z = to_z @ beta, the likelihood and the prior are both diagonal:

    ‖y − X beta‖² = residual + Σ (target − gain z)²,    z ~ N(centre, sigma² / strength).

The methods take NumPy or JAX arrays, with any leading axes on sigma and g.
"""

import math
from types import ModuleType

import numpy as np

from jbayes import priors
from jbayes.numerics.records import Array, Record, static

LOG_2PI = math.log(2 * math.pi)


class Mixing(Record):
    """scale/g ~ Gamma(shape, rate), where the rate is 1/2 or, if `hyper`, Exponential(1)."""

    shape: Array
    scale: Array
    hyper: bool = static()

    @staticmethod
    def of(prior: priors.Prior, rows: int) -> "Mixing | None":
        if isinstance(prior, priors.HyperG):
            scale = rows if isinstance(prior, priors.HyperGOverN) else 1
            return Mixing(prior.a / 2 - 1, float(scale), True)
        return Mixing(0.5, float(rows), False) if isinstance(prior, priors.ZellnerSiow) else None

    def log_density(self, g: Array, xp: ModuleType = np) -> Array:
        if self.hyper:
            return xp.log(self.shape / self.scale) - (self.shape + 1) * xp.log1p(g / self.scale)
        return (xp.log(self.scale) - LOG_2PI - 3 * xp.log(g) - self.scale / g) / 2

    def __str__(self) -> str:
        if self.hyper:
            ratio = "g" if self.scale == 1 else f"g/{self.scale:g}"
            return f"density ∝ (1 + {ratio})^−{self.shape + 1:g}"
        return f"InverseGamma(shape 0.5, scale {self.scale / 2:g})"


class Canonical(Record):
    rows: Array
    residual: Array
    to_z: Array
    from_z: Array
    log_det_to_z: Array
    gain: Array
    target: Array
    centre: Array
    # The prior precision of z, before sigma and g enter; 0 where the prior is flat.
    weight: Array
    # Where g divides that weight.
    mixed: Array
    # The same prior as it was given: root @ (beta − mean) is standard normal, on `proper` rows.
    prior_root: Array
    prior_mean: Array
    proper: Array
    # The gamma kernel of 1/sigma², and the log of all constant factors of the prior.
    shape: Array
    rate: Array
    log_constant: Array
    mixing: Mixing | None
    # Whether the prior variance of beta is proportional to sigma².
    scaled: bool = static()

    @property
    def df(self) -> Array:
        """The posterior degrees of freedom. Sigma has moments below this order; if `scaled`, beta is t."""
        return self.rows - self.gain.shape[-1] + self.proper + 2 * self.shape

    def factor(self, sigma: Array, g: Array) -> Array:
        """What multiplies `weight` to give each prior precision in units of 1/sigma²."""
        factor = 1.0 if self.scaled else sigma[..., None] ** 2
        if self.mixing is None:
            return factor
        return ~self.mixed + self.mixed / g[..., None]

    def strength(self, sigma: Array, g: Array) -> Array:
        return self.weight * self.factor(sigma, g)

    def given(self, strength: Array) -> tuple[Array, Array, Array]:
        """The mean of z, its precision times sigma², and the squares left once z is integrated."""
        precision = self.gain**2 + strength
        conflict = self.target - self.gain * self.centre
        mean = (self.gain * self.target + strength * self.centre) / precision
        return mean, precision, self.residual + (strength * conflict**2 / precision).sum(-1)

    def squares(self, z: Array) -> Array:
        """‖y − X beta‖²."""
        return self.residual + ((self.target - self.gain * z) ** 2).sum(-1)

    def rough_g(self) -> Array:
        """A rough posterior value of g: the scale of its prior, plus about the F ratio."""
        assert self.mixing is not None
        signal = (self.mixed * (self.target - self.centre) ** 2).sum(-1) / self.mixed.sum(-1)
        return self.mixing.scale + signal * self.rows / (self.residual + 2 * self.rate)

    def log_sigma_prior(self, sigma: Array, xp: ModuleType = np) -> Array:
        return -(2 * self.shape + 1) * xp.log(sigma) - self.rate / sigma**2

    def log_marginal(self, sigma: Array, g: Array, xp: ModuleType = np) -> Array:
        """log p(y, log sigma, log g), with beta integrated out; log sigma too, if `scaled`."""
        _, precision, squares = self.given(self.strength(sigma, g))
        surplus = self.rows - self.gain.shape[-1]
        total = self.log_constant - self.log_det_to_z - surplus * LOG_2PI / 2
        total = total - xp.log(precision).sum(-1) / 2
        if not self.scaled:
            total = total + self.log_sigma_prior(sigma, xp) - (surplus - 1) * xp.log(sigma)
            return total - squares / (2 * sigma**2)
        if self.mixing is not None:
            total = total + self.mixing.log_density(g) + (1 - self.mixed.sum() / 2) * np.log(g)
        shape = self.df / 2
        return total + math.lgamma(shape) - math.log(2) - shape * np.log(self.rate + squares / 2)

    def sigma_range(self, xp: ModuleType = np) -> tuple[Array, Array]:
        """Bounds on the modes of log sigma: one may follow the data, and another the prior."""
        least = self.residual + 2 * self.rate
        most = 2 * self.rate + self.squares(self.centre)
        return xp.log(least / (self.df + self.proper)) / 2, xp.log(
            most / xp.minimum(self.df, 1)
        ) / 2
