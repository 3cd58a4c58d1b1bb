"""Conjugate models in closed form. They are JAX pytrees, so `jit`, `vmap` and `grad` apply."""

from jbayes.conjugate.base import Conjugate, mixture
from jbayes.conjugate.counts import binomial, exponential, poisson
from jbayes.conjugate.hypotheses import discrete
from jbayes.conjugate.laws import Law
from jbayes.conjugate.multivariate import multivariate_t
from jbayes.conjugate.normals import normal, normal_mean

__all__ = [
    "Conjugate",
    "Law",
    "binomial",
    "discrete",
    "exponential",
    "mixture",
    "multivariate_t",
    "normal",
    "normal_mean",
    "poisson",
]
