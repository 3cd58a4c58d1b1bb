"""Links, each given by the distribution of a liability's residual, whose CDF is the inverse link."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logit, ndtri

from jbayes.numerics import tails
from jbayes.numerics.records import Array


class LinkFunction(NamedTuple):
    log_cdf: Callable[[Array], Array]
    quantile: Callable[[Any], Any]
    variance: float
    # That variance as text.
    words: str


LINKS = {
    "logit": LinkFunction(jax.nn.log_sigmoid, logit, math.pi**2 / 3, "π²/3"),
    "probit": LinkFunction(tails.log_normal_cdf, ndtri, 1.0, "1"),
    "cloglog": LinkFunction(
        tails.log_extreme_cdf, lambda mean: np.log(-np.log1p(-mean)), math.pi**2 / 6, "π²/6"
    ),
}


def log_probabilities(link: str, eta: Array) -> tuple[Array, Array]:
    """log p and log(1 − p), each accurate far into both tails."""
    log_p = LINKS[link].log_cdf(eta)
    if link == "cloglog":
        return log_p, -jnp.exp(jnp.minimum(eta, 300))
    return log_p, log_p - eta if link == "logit" else LINKS[link].log_cdf(-eta)
