"""The log density of a linear model, and simulation from it.

The errors are those of `data["family"]`. The priors are in the canonical form.
"""

import jax.numpy as jnp

from jbayes import random
from jbayes.models.core.derived import held_out
from jbayes.models.families.continuous import INCOMPLETE, LOWEST_NU, Normal, censored_side
from jbayes.models.linear.canonical import LOG_2PI
from jbayes.numerics import student
from jbayes.numerics.records import Array, Data, Values


def is_plain(data: Data) -> bool:
    """Whether the canonical form holds all that the likelihood needs."""
    return type(data["family"]) is Normal and not INCOMPLETE & set(data)


def nu_of(p: Values, data: Data) -> Array | None:
    return p["nu"] if "nu_prior" in data else data.get("nu")


def log_density(p: Values, data: Data) -> Array:
    form, sigma = data["canonical"], p["sigma"]
    if is_plain(data):
        total = -form.rows * (jnp.log(sigma) + LOG_2PI / 2)
        total -= form.squares(form.to_z @ p["beta"]) / (2 * sigma**2)
    else:
        total = log_likelihood(p, data).sum()
    if "X_missing" in data:
        unseen, family = _unseen(data) | {"y": p["y_missing"]}, data["family"]
        total += family.log_likelihood(*_law(p, data["X_missing"], data), unseen).sum()
    return total + log_prior(p, data)


def log_prior(p: Values, data: Data) -> Array:
    form, sigma = data["canonical"], p["sigma"]
    squares = (form.prior_root @ (p["beta"] - form.prior_mean)) ** 2
    total = form.log_constant + form.log_sigma_prior(sigma, jnp)
    total -= (squares * form.factor(sigma, p.get("g"))).sum() / (2 * sigma**2)
    if form.scaled:
        total -= form.proper * jnp.log(sigma)
    if form.mixing is not None:
        total += form.mixing.log_density(p["g"], jnp) - form.mixed.sum() * jnp.log(p["g"]) / 2
    return total + data["family"].log_prior(p, data)


def log_likelihood(p: Values, data: Data) -> Array:
    return data["family"].log_likelihood(*_law(p, data["X"], data), data)


def weights(p: Values, data: Data) -> Values:
    """Each record's expected weight in the scale mixture that gives t errors."""
    nu: Array = nu_of(p, data)
    errors = data["family"].errors(data["y"], *_law(p, data["X"], data), data)
    weight = (nu + 1) / (nu + errors**2)
    if "censored" in data:
        side = censored_side(data["y"], data)
        tilted = student.log_cdf(-side * errors * jnp.sqrt(1 + 2 / nu), nu + 2)
        weight = jnp.where(side != 0, jnp.exp(tilted - student.log_cdf(-side * errors, nu)), weight)
    return {"weight": weight}


def of_fold(p: Values, data: Data) -> Values:
    return held_out(data["family"], *_law(p, data["X"], data), data)


def sample_prior(key: Array, data: Data) -> Values:
    form, keys = data["canonical"], random.split(key, 6)
    p = {"sigma": jnp.exp(-random.log_gamma(keys[0], form.shape, form.rate) / 2)}
    if form.mixing is not None:
        rate = random.gamma(keys[1], 1.0) if form.mixing.hyper else 0.5
        p["g"] = form.mixing.scale / random.gamma(keys[2], form.mixing.shape, rate)
    if "nu_prior" in data:
        p["nu"] = LOWEST_NU + random.gamma(keys[3], *data["nu_prior"])
    noise = random.normal(keys[4], form.gain.shape) / jnp.sqrt(form.factor(p["sigma"], p.get("g")))
    p["beta"] = form.prior_mean + p["sigma"] * jnp.linalg.solve(form.prior_root, noise)
    return p | ({"y_missing": draw_missing(keys[5], p, data)} if "X_missing" in data else {})


def draw_missing(key: Array, p: Values, data: Data) -> Array:
    return data["family"].simulate(key, *_law(p, data["X_missing"], data), _unseen(data))["y"]


def simulate(key: Array, p: Values, data: Data) -> Values:
    return data["family"].simulate(key, *_law(p, data["X"], data), data)


def _law(p: Values, X: Array, data: Data) -> tuple[Values, Array]:
    """The parameters with any known nu, and the mean."""
    return {**p, "nu": nu_of(p, data)}, X @ p["beta"]


def _unseen(data: Data) -> dict[str, Array]:
    return {"weights": data["weights_missing"]} if "weights_missing" in data else {}
