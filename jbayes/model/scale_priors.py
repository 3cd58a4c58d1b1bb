"""Priors for a standard deviation."""

from typing import Any

import jax.numpy as jnp

from jbayes import densities, random
from jbayes.errors import InputError, number_between
from jbayes.numerics import student
from jbayes.numerics.records import Array, Key, Record


class ScalePrior(Record):
    def log_density(self, sd: Array) -> Array:
        raise NotImplementedError

    def log_kernel(self, sd: Array) -> Array:
        """Without the constant, whose gamma functions would cost more than a Metropolis step."""
        raise NotImplementedError

    def in_units_of(self, unit: float) -> "ScalePrior":
        """The prior of sd / unit."""
        raise NotImplementedError

    def sample(self, key: Key, shape: tuple[int, ...] = ()) -> Array:
        raise NotImplementedError


class HalfT(ScalePrior):
    """A half-t prior: the sd is `scale` × |t| with `df` degrees of freedom (Gelman 2006).

    `df=1` is the half-Cauchy.

    Example:
        >>> import jbayes as jb
        >>> print(jb.priors.HalfT(2.5))
        half-t(3 df, scale 2.5)
    """

    scale: float
    df: float = 3.0

    def __post_init__(self) -> None:
        df, scale = number_between("df", self.df), number_between("scale", self.scale)
        vars(self).update(df=df, scale=scale)

    def log_density(self, sd: Array) -> Array:
        return student.log_pdf(sd / self.scale, self.df) + jnp.log(2 / self.scale)

    def log_kernel(self, sd: Array) -> Array:
        return -(self.df + 1) / 2 * jnp.log1p((sd / self.scale) ** 2 / self.df)

    def in_units_of(self, unit: float) -> ScalePrior:
        return self.replace(scale=self.scale / unit)

    def sample(self, key: Key, shape: tuple[int, ...] = ()) -> Array:
        first, second = random.split(key)
        weight = random.gamma(first, self.df / 2, self.df / 2, shape)
        return self.scale * jnp.abs(random.normal(second, shape)) / jnp.sqrt(weight)

    def __str__(self) -> str:
        return f"half-t({self.df:g} df, scale {self.scale:.4g})"


class InverseGamma(ScalePrior):
    """A prior for an sd whose variance is inverse-gamma. The precision is Gamma(`shape`, rate `scale`).

    That is BUGS's `dgamma(shape, scale)`.

    Example:
        >>> import jbayes as jb
        >>> print(jb.priors.InverseGamma(2, 0.5))
        √InverseGamma(shape 2, scale 0.5)
    """

    shape: float
    scale: float

    def __post_init__(self) -> None:
        shape, scale = number_between("shape", self.shape), number_between("scale", self.scale)
        vars(self).update(shape=shape, scale=scale)

    def log_density(self, sd: Array) -> Array:
        return densities.inverse_gamma(sd**2, self.shape, self.scale) + jnp.log(2 * sd)

    def log_kernel(self, sd: Array) -> Array:
        return -(2 * self.shape + 1) * jnp.log(sd) - self.scale / sd**2

    def in_units_of(self, unit: float) -> ScalePrior:
        return self.replace(scale=self.scale / unit**2)

    def sample(self, key: Key, shape: tuple[int, ...] = ()) -> Array:
        return random.gamma(key, self.shape, self.scale, shape) ** -0.5

    def __str__(self) -> str:
        return f"√InverseGamma(shape {self.shape:.4g}, scale {self.scale:.4g})"


class Gamma(ScalePrior):
    """A prior for an sd whose variance is Gamma(`shape`, `rate`).

    Example:
        >>> import jbayes as jb
        >>> print(jb.priors.Gamma(2, 0.5))
        √Gamma(shape 2, rate 0.5)
    """

    shape: float
    rate: float

    def __post_init__(self) -> None:
        shape, rate = number_between("shape", self.shape), number_between("rate", self.rate)
        vars(self).update(shape=shape, rate=rate)

    def log_density(self, sd: Array) -> Array:
        return densities.gamma(sd**2, self.shape, self.rate) + jnp.log(2 * sd)

    def log_kernel(self, sd: Array) -> Array:
        return (2 * self.shape - 1) * jnp.log(sd) - self.rate * sd**2

    def in_units_of(self, unit: float) -> ScalePrior:
        return self.replace(rate=self.rate * unit**2)

    def sample(self, key: Key, shape: tuple[int, ...] = ()) -> Array:
        return random.gamma(key, self.shape, self.rate, shape) ** 0.5

    def __str__(self) -> str:
        return f"√Gamma(shape {self.shape:.4g}, rate {self.rate:.4g})"


def scale_prior(name: str, given: Any) -> ScalePrior:
    if not isinstance(given, ScalePrior):
        raise InputError(
            f"{name} must be jb.priors.HalfT(scale) or jb.priors.InverseGamma(shape, scale), "
            f"not {given!r}."
        )
    return given
