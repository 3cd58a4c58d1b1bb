"""The log density of a linear model, and simulation from it. The keys of `data` say which it is.

"nu" or "nu_prior" means t errors; "censored" and "truncated" hold limits, as (2, rows).
"""

import jax
import jax.numpy as jnp
from jax.scipy import special

from jbayes import densities, random
from jbayes.models.regression.canonical import LOG_2PI
from jbayes.numerics import student
from jbayes.numerics.records import Array, Values

# A learnt nu stays above this, where ties in the data cannot so easily make sigma collapse.
LOWEST_NU = 1.0


def is_plain(data: Values) -> bool:
    """Whether the canonical form holds all that the likelihood needs."""
    return not {"nu", "nu_prior", "censored", "truncated"} & set(data)


def nu_of(p: Values, data: Values) -> Array | None:
    return p["nu"] if "nu_prior" in data else data.get("nu")


def log_density(p: Values, data: Values) -> Array:
    form, sigma = data["canonical"], p["sigma"]
    if is_plain(data):
        total = -form.rows * (jnp.log(sigma) + LOG_2PI / 2)
        total -= form.squares(form.to_z @ p["beta"]) / (2 * sigma**2)
    else:
        total = log_likelihood(p, data).sum()
    if "X_missing" in data:
        errors = (p["y_missing"] - data["X_missing"] @ p["beta"]) / sigma
        total += (_log_pdf(errors, nu_of(p, data)) - jnp.log(sigma)).sum()
    return total + log_prior(p, data)


def log_prior(p: Values, data: Values) -> Array:
    form, sigma = data["canonical"], p["sigma"]
    squares = (form.prior_root @ (p["beta"] - form.prior_mean)) ** 2
    total = form.log_constant + form.log_sigma_prior(sigma, jnp)
    total -= (squares * form.factor(sigma, p.get("g"))).sum() / (2 * sigma**2)
    if form.scaled:
        total -= form.proper * jnp.log(sigma)
    if form.mixing is not None:
        total += form.mixing.log_density(p["g"], jnp) - form.mixed.sum() * jnp.log(p["g"]) / 2
    if "nu_prior" in data:
        total += densities.gamma(p["nu"] - LOWEST_NU, *data["nu_prior"])
    return total


def log_likelihood(p: Values, data: Values) -> Array:
    mean, sigma, nu = data["X"] @ p["beta"], p["sigma"], nu_of(p, data)
    errors = (data["y"] - mean) / sigma
    terms = _log_pdf(errors, nu) - jnp.log(sigma)
    if "censored" in data:
        side = censored_side(data)
        terms = jnp.where(side != 0, _log_cdf(-side * errors, nu), terms)
    if "truncated" in data:
        terms -= _log_mass(data["truncated"], mean, sigma, nu)
    return terms


def censored_side(data: Values) -> Array:
    """−1 where the true response lies below y, 1 where above, and 0 where it is y."""
    low, high = data["censored"]
    return 1.0 * (data["y"] >= high) - 1.0 * (data["y"] <= low)


def weights(p: Values, data: Values) -> Values:
    """Each record's expected weight in the scale mixture that gives t errors."""
    nu: Array = nu_of(p, data)
    errors = (data["y"] - data["X"] @ p["beta"]) / p["sigma"]
    weight = (nu + 1) / (nu + errors**2)
    if "censored" in data:
        side = censored_side(data)
        tilted = student.log_cdf(-side * errors * jnp.sqrt(1 + 2 / nu), nu + 2)
        weight = jnp.where(side != 0, jnp.exp(tilted - student.log_cdf(-side * errors, nu)), weight)
    return {"weight": weight}


def sample_prior(key: Array, data: Values) -> Values:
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


def draw_missing(key: Array, p: Values, data: Values) -> Array:
    return _respond(key, data["X_missing"] @ p["beta"], p["sigma"], nu_of(p, data))


def simulate(key: Array, p: Values, data: Values) -> Values:
    mean, sigma, nu = data["X"] @ p["beta"], p["sigma"], nu_of(p, data)
    if "truncated" not in data:
        y = _respond(key, mean, sigma, nu)
    elif nu is None:
        y = random.truncated_normal(key, mean, sigma, *data["truncated"])
    else:
        low, high = (data["truncated"] - mean) / sigma
        errors = student.truncated_quantile(random.uniform(key, mean.shape), nu, low, high)
        y = jnp.clip(mean + sigma * errors, *data["truncated"])
    return {"y": jnp.clip(y, *data["censored"]) if "censored" in data else y}


def _respond(key: Array, mean: Array, sigma: Array, nu: Array | None) -> Array:
    first, second = random.split(key, 2)
    weight = 1.0 if nu is None else random.gamma(second, nu / 2, nu / 2, mean.shape)
    return mean + sigma * random.normal(first, mean.shape) * jax.lax.rsqrt(weight)


def _log_pdf(x: Array, nu: Array | None) -> Array:
    return -(x**2 + LOG_2PI) / 2 if nu is None else student.log_pdf(x, nu)


def _log_cdf(x: Array, nu: Array | None) -> Array:
    return special.log_ndtr(x) if nu is None else student.log_cdf(x, nu)


def _log_mass(limits: Array, mean: Array, sigma: Array, nu: Array | None) -> Array:
    # An infinite limit is made merely remote, so that gradients stay finite.
    finite = jnp.isfinite(limits)
    standard = (jnp.where(finite, limits, 0) - mean) / sigma
    low, high = jnp.where(finite, standard, jnp.sign(limits) * 1e30)
    return student.log_symmetric_mass(lambda x: _log_cdf(x, nu), low, high)
