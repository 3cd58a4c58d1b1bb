"""Priors on marker effects. An effect is 0, or normal with variance sd_marker² × its own weight.

Weights have mean 1, so sd_marker is the sd of an effect that is not 0, under every prior.
"""

import math

import jax.numpy as jnp
from jax.scipy import special, stats

from jbayes import random
from jbayes.model.scale_priors import ScalePrior
from jbayes.numerics import bits, elementary
from jbayes.numerics.records import Array, Record, Values, static


class NormalSlab(Record):
    def weights(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jnp.ones(shape)

    def weights_given(self, key: Array, z: Array) -> Array:
        """The full conditional, given each effect in units of sd_marker."""
        return jnp.ones_like(z)

    def log_density(self, z: Array) -> Array:
        return stats.norm.logpdf(z)

    def __str__(self) -> str:
        return "normal"


class StudentSlab(NormalSlab):
    df: int = static()

    def weights(self, key: Array, shape: tuple[int, ...]) -> Array:
        return random.scaled_inverse_chi2(key, self.df, self.df - 2, shape)

    def weights_given(self, key: Array, z: Array) -> Array:
        """An effect that is in the model adds one degree of freedom.

        A chi-square is −2 log of a uniform for every two, which needs no rejection loop. One more
        is a share sin² of such a pair. Random bits are most of the cost, so a uniform has 32.
        """
        pairs, odd = divmod(self.df, 2)
        words = [word for i in range((pairs + 3) // 2) for word in bits.words(key, z.shape, i)]
        angle, last, *uniforms = ((word.astype(z.dtype) + 0.5) * 2.0**-32 for word in words)
        share = elementary.sine(angle * (math.pi / 2)) ** 2
        share = jnp.where(z != 0, 1, share) if odd else jnp.where(z != 0, share, 0)
        half = elementary.log(math.prod(uniforms[:pairs])) + share * elementary.log(last)
        return (self.df - 2 + z * z) / (-2 * jnp.minimum(half, -(2.0**-32)))

    def log_density(self, z: Array) -> Array:
        return stats.t.logpdf(z, self.df, scale=jnp.sqrt(1 - 2 / self.df))

    def __str__(self) -> str:
        return f"Student t with {self.df:g} df"


class LaplaceSlab(NormalSlab):
    def weights(self, key: Array, shape: tuple[int, ...]) -> Array:
        return -jnp.log(random.uniform(key, shape))

    def weights_given(self, key: Array, z: Array) -> Array:
        """1 / weight is inverse Gaussian with mean √2 / |z| and shape 2.

        This is the method of Michael, Schucany and Haas (1976), turned over so that it neither
        divides by z nor subtracts.
        """
        size, chi = jnp.abs(z) / math.sqrt(2), random.normal(key, z.shape) ** 2 / 4
        larger = size + chi + jnp.sqrt(chi * (chi + 2 * size))
        chosen = random.uniform(key, z.shape, stream=1) * (larger + size) < larger
        return jnp.where(chosen, larger, size * (size / larger))

    def log_density(self, z: Array) -> Array:
        return stats.laplace.logpdf(z, scale=math.sqrt(0.5))

    def __str__(self) -> str:
        return "Laplace"


class MarkerPrior(Record):
    slab: NormalSlab
    # The beta prior of pi, the share of markers that have an effect; None if all have.
    pi: Array
    # The prior of sd_marker × `unit`, which `on` names.
    scale: ScalePrior
    on: str = static()
    # The sum of the markers' variances.
    spread: Array

    def unit(self, p: Values) -> Array:
        if self.on == "genomic":
            return jnp.sqrt(self.spread * p.get("pi", 1.0))
        return 1 / p["sigma"] if self.on == "marker/residual" else 1.0

    def log_density(self, p: Values) -> Array:
        """The log prior of sd_marker and pi, given sigma."""
        unit = self.unit(p)
        total = self.scale.log_density(p["sd_marker"] * unit) + jnp.log(unit)
        return total if self.pi is None else total + stats.beta.logpdf(p["pi"], *self.pi)

    def log_kernel(self, p: Values) -> Array:
        """`log_density` without its constant."""
        unit = self.unit(p)
        total = self.scale.log_kernel(p["sd_marker"] * unit) + jnp.log(unit)
        if self.pi is None:
            return total
        return (
            total
            + special.xlogy(self.pi[0] - 1, p["pi"])
            + special.xlog1py(self.pi[1] - 1, -p["pi"])
        )

    def log_density_of_all(self, p: Values) -> Array:
        """`log_density` plus the log prior of the effects, for priors without a point mass at 0."""
        sd = p["sd_marker"]
        return self.log_density(p) + (self.slab.log_density(p["effect"] / sd) - jnp.log(sd)).sum()

    def start(self, key: Array, misfit: Array) -> dict[str, Array]:
        """Starting values at which the markers explain part of the residual sd, `misfit`."""
        spread = random.uniform(key, 2, stream=1)
        p = {} if self.pi is None else {"pi": (self.pi[0] + 6 * spread[0]) / (self.pi.sum() + 6)}
        sd = misfit * (0.3 + 0.5 * spread[1]) / jnp.sqrt(self.spread * p.get("pi", 1))
        return p | {"sd_marker": sd}

    def sample(self, key: Array, p: Values) -> Values:
        first, second = random.split(key)
        drawn = {} if self.pi is None else {"pi": random.beta(first, *self.pi)}
        return drawn | {"sd_marker": self.scale.sample(second) / self.unit({**p, **drawn})}

    def sample_effects(self, key: Array, p: Values, size: int) -> Array:
        first, second = random.split(key)
        z = random.normal(first, size) * jnp.sqrt(self.slab.weights(second, (size,)))
        return p["sd_marker"] * z * (random.uniform(first, size, stream=1) < p.get("pi", 2.0))
