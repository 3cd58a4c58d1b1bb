"""Exact, fast random variates for Gibbs blocks. They take ordinary JAX keys."""

from jbayes.numerics.bits import split
from jbayes.numerics.variates import (
    beta,
    gamma,
    log_gamma,
    normal,
    normal_from_precision,
    scaled_inverse_chi2,
    truncated_normal,
    uniform,
)

__all__ = [
    "beta",
    "gamma",
    "log_gamma",
    "normal",
    "normal_from_precision",
    "scaled_inverse_chi2",
    "split",
    "truncated_normal",
    "uniform",
]
