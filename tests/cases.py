"""Small posteriors with known answers."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm, poisson

import jbayes as jb


def normal_model(mean=0.0, sd=1.0):
    def log_density(p, data):
        return norm.logpdf(p["x"], data["mean"], data["sd"]).sum()

    mean, sd = np.broadcast_arrays(np.atleast_1d(mean) * 1.0, np.atleast_1d(sd) * 1.0)
    return jb.Model(log_density, {"x": jb.real(len(mean))}, {"mean": mean, "sd": sd})


def poisson_model(y=(2, 4, 3, 5, 1), a=1.0, b=1.0):
    """Poisson counts with a Gamma(a, b) prior: the posterior is Gamma(a + Σy, b + n)."""

    def log_likelihood(p, data):
        return poisson.logpmf(data["y"], p["rate"])

    def log_density(p, data):
        return log_likelihood(p, data).sum() + jb.densities.gamma(p["rate"], data["a"], data["b"])

    return jb.Model(
        log_density,
        {"rate": jb.positive()},
        {"y": np.array(y, float), "a": a, "b": b},
        log_likelihood=log_likelihood,
        sample_prior=lambda key, data: {"rate": jb.random.gamma(key, data["a"], data["b"])},
        simulate=lambda key, p, data: {"y": jax.random.poisson(key, p["rate"], data["y"].shape)},
        normalized=True,
    )


def poisson_gibbs(extra_shape=0.0):
    def draw(key, p, data):
        shape = data["a"] + data["y"].sum() + extra_shape
        return jb.random.gamma(key, shape, data["b"] + len(data["y"]))

    return jb.Gibbs({"rate": draw})


def two_modes(share=0.3, distance=1.5, sds=(0.05, 0.05), size=2):
    def log_density(p, data):
        left = jnp.log(data["share"]) + norm.logpdf(p["x"], -distance, data["sds"][0]).sum()
        right = jnp.log1p(-data["share"]) + norm.logpdf(p["x"], distance, data["sds"][1]).sum()
        return jnp.logaddexp(left, right)

    return jb.Model(log_density, {"x": jb.real(size)}, {"share": share, "sds": np.array(sds)})


def funnel():
    def log_density(p, data):
        return norm.logpdf(p["v"], 0, 3) + norm.logpdf(p["x"], 0, jnp.exp(p["v"] / 2)).sum()

    return jb.Model(log_density, {"v": jb.real(), "x": jb.real(9)})


def centred_schools():
    """Rubin (1981). By quadrature, tau has mean 3.598 and sd 3.220."""

    def log_density(p, data):
        prior = norm.logpdf(p["mu"], 0, 5) - jnp.log1p((p["tau"] / 5) ** 2)
        prior += norm.logpdf(p["theta"], p["mu"], p["tau"]).sum()
        return prior + norm.logpdf(data["y"], p["theta"], data["sd"]).sum()

    data = {"y": [28.0, 8, -3, 7, -1, 1, 18, 12], "sd": [15.0, 10, 16, 11, 9, 11, 10, 18]}
    return jb.Model(log_density, {"mu": jb.real(), "tau": jb.positive(), "theta": jb.real(8)}, data)
