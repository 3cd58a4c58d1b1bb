"""Centred models whose effects are correlated within groups, with references for their scales."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import multivariate_normal, norm
from scipy import linalg

import jbayes as jb
from benchmarks.funnel_tails import Tails, by_importance, indicators
from benchmarks.funnels import hard_data


def radon_slopes() -> jb.Model:
    def log_density(p: Any, d: Any) -> Any:
        sd, rho, own = p["tau"], p["rho"], p["effect"][d["county_idx"]]
        covariance = jnp.outer(sd, sd) * jnp.array([[1, rho], [rho, 1]])
        prior = multivariate_normal.logpdf(p["effect"], p["mu"], covariance).sum()
        prior += norm.logpdf(p["mu"], 0, 10).sum() + norm.logpdf(sd).sum() + jnp.log1p(-(rho**2))
        mean = own[:, 0] + own[:, 1] * d["floor_measure"]
        return prior + norm.logpdf(p["sigma"]) + norm.logpdf(d["log_radon"], mean, p["sigma"]).sum()

    params = {"mu": jb.real(2), "tau": jb.positive(2), "rho": jb.interval(-1, 1)}
    params |= {"sigma": jb.positive(), "effect": jb.real(85, 2)}
    return jb.Model(log_density, params, hard_data("radon"))


def _pair(first: Any, second: Any, mean: Any, sd: Any, rho: Any) -> Any:
    """A bivariate normal law as a margin and a conditional, with the priors of its parameters."""
    given = mean[1] + rho * sd[1] / sd[0] * (first - mean[0])
    density = norm.logpdf(first, mean[0], sd[0]) + norm.logpdf(
        second, given, sd[1] * (1 - rho**2) ** 0.5
    )
    return density.sum() + norm.logpdf(sd).sum() + jnp.log1p(-(rho**2))


def _crossed_data() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(7)
    subject, item = np.divmod(np.arange(20 * 12), 12)
    x, own = rng.choice([-1.0, 1.0], len(item)), rng.normal(size=(2, 20))
    y = 2 + own[0, subject] + (0.5 + 0.2 * own[0] + 0.1 * own[1])[subject] * x
    y += rng.normal(0, 0.3, 12)[item] + rng.normal(size=len(x))
    return {"subject": subject, "item": item, "x": x, "y": y}


def crossed_slopes() -> jb.Model:
    """Subjects and items each have an intercept and a slope, in separate arrays."""

    def log_density(p: Any, d: Any) -> Any:
        prior = _pair(p["a"], p["b"], p["mu"], p["tau"][:2], p["rho"][0])
        prior += _pair(p["c"], p["d"], (0, 0), p["tau"][2:], p["rho"][1])
        prior += norm.logpdf(p["mu"], 0, 10).sum() + norm.logpdf(p["sigma"])
        slope = p["b"][d["subject"]] + p["d"][d["item"]]
        mean = p["a"][d["subject"]] + p["c"][d["item"]] + slope * d["x"]
        return prior + norm.logpdf(d["y"], mean, p["sigma"]).sum()

    params = {"mu": jb.real(2), "tau": jb.positive(4), "rho": jb.interval(-1, 1, 2)}
    params |= {"sigma": jb.positive(), "a": jb.real(20), "b": jb.real(20)}
    return jb.Model(log_density, params | {"c": jb.real(12), "d": jb.real(12)}, _crossed_data())


def binary_slopes() -> jb.Model:
    """Three logistic coefficients a group, with a Wishart prior on their covariance."""

    def log_density(p: Any, d: Any) -> Any:
        prior = multivariate_normal.logpdf(p["effect"], p["mu"], p["covariance"]).sum()
        prior += norm.logpdf(p["mu"], 0, 3).sum() - jnp.trace(p["covariance"])
        logit = (p["effect"][d["group"]] * d["X"]).sum(1)
        return prior + (d["y"] * logit - jax.nn.softplus(logit)).sum()

    rng = np.random.default_rng(8)
    group, X = rng.integers(30, size=600), np.c_[np.ones(600), rng.normal(size=(600, 2))]
    effects = [0.3, 1, -0.5] + rng.normal(size=(30, 2)) @ [[1, 0.4, 0], [0, 0.3, 0.1]]
    y = 1.0 * (rng.logistic(size=600) < (effects[group] * X).sum(1))
    params = {"mu": jb.real(3), "covariance": jb.covariance(3)}
    return jb.Model(
        log_density, params | {"effect": jb.real(30, 3)}, {"group": group, "X": X, "y": y}
    )


def _tails(y: np.ndarray, x: np.ndarray, groupings: list[np.ndarray]) -> dict[str, Tails]:
    """With all effects integrated out. A point is atanh of each ρ, then log σ, then each log τ."""
    count, columns = len(groupings), np.c_[np.ones_like(x), x]
    blocks = [(indicators(g)[..., None] * columns[:, None]).reshape(len(y), -1) for g in groupings]
    Z = np.hstack([columns, *blocks])
    cross, right = (Z.T @ Z).reshape(-1, 2, Z.shape[1]), (Z.T @ y).reshape(-1, 2, 1)

    def one(point: np.ndarray) -> float:
        if point[count:].max() > 3 or point[count] < -3:
            return -1e9
        rho, (sigma, *tau) = np.tanh(point[:count]), np.exp(point[count:])
        roots = [
            [[a, 0], [b * r, b * (1 - r * r) ** 0.5]]
            for a, b, r in zip(tau[::2], tau[1::2], rho, strict=True)
        ]
        sizes = [1, *(g.max() + 1 for g in groupings)]
        roots = np.repeat([10 * np.eye(2), *roots], sizes, axis=0).mT / sigma
        half = (roots @ cross).reshape(Z.shape[1], -1).T.reshape(cross.shape)
        root = np.linalg.cholesky(np.eye(Z.shape[1]) + (roots @ half).reshape(Z.shape[1], -1))
        explained = linalg.solve_triangular(root, (roots @ right).ravel(), lower=True)
        squares = (y @ y - explained @ explained) / sigma**2 + sigma**2 + np.dot(tau, tau)
        prior = 2 * np.log1p(-(rho**2)).sum() + point[count:].sum()
        return prior - len(y) * point[count] - np.log(root.diagonal()).sum() - squares / 2

    start = np.repeat([0, -0.2, -1], [count, 1, 2 * count])
    found = by_importance(lambda points: np.array([*map(one, points)]), start)
    names = ["rho"] if count == 1 else [f"rho[{index}]" for index in range(count)]
    rho = {n: Tails(*np.tanh(np.log(t[:2])), t.ess) for n, t in zip(names, found, strict=False)}
    names = ["sigma", *(f"tau[{index}]" for index in range(2 * count))]
    return rho | dict(zip(names, found[count:], strict=True))


def _radon_tails() -> dict[str, Tails]:
    d = hard_data("radon")
    return _tails(d["log_radon"], d["floor_measure"], [d["county_idx"]])


def _crossed_tails() -> dict[str, Tails]:
    d = _crossed_data()
    return _tails(d["y"], d["x"], [d["subject"], d["item"]])


CORRELATED = {radon_slopes: _radon_tails, crossed_slopes: _crossed_tails}
