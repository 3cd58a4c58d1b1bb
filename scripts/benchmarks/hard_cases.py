"""Posteriors with several modes, awkward scales, jumps, or tails that floating point cuts off."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import cauchy, norm
from scipy import stats

import jbayes as jb
from benchmarks.funnel_slopes import binary_slopes
from benchmarks.funnels import SCHOOLS


def mixture(weights: Any, means: Any, sds: Any, size: int) -> jb.Model:
    """Normal parts, each with one sd, whose means are one number or a vector each."""

    def log_density(p: Any, data: Any) -> Any:
        parts = norm.logpdf(p["x"], data["means"], data["sds"][:, None]).sum(1)
        return jax.nn.logsumexp(parts + jnp.log(data["weights"]))

    means = np.broadcast_to(np.reshape(means, (len(weights), -1)), (len(weights), size))
    data = {"weights": np.array(weights), "means": means * 1.0, "sds": np.array(sds)}
    return jb.Model(log_density, {"x": jb.real(size)}, data, normalized=True)


def spike_and_slab(size: int = 1) -> jb.Model:
    return mixture([0.5, 0.5], [0, 0], [1, 0.01], size)


def sinusoid() -> jb.Model:
    """One cycle is fitted to a year that holds two."""

    def log_density(p: Any, data: Any) -> Any:
        angle = 2 * np.pi * data["day"] / p["period"]
        mean = p["a"][0] * jnp.sin(angle) + p["a"][1] * jnp.cos(angle)
        prior = norm.logpdf(p["a"], 0, 5).sum() + norm.logpdf(p["sigma"], 0, 5)
        return prior + norm.logpdf(data["y"], mean, p["sigma"]).sum()

    day, noise = np.arange(365.0), np.random.default_rng(0).normal(0, 0.5, 365)
    y = 2 * np.sin(2 * np.pi * day / 7) + 1.1 * np.sin(2 * np.pi * day / 30 + 1) + noise
    params = {"period": jb.interval(2, 50), "a": jb.real(2), "sigma": jb.positive()}
    return jb.Model(log_density, params, {"day": day, "y": y})


def unlabelled(parts: int = 3) -> jb.Model:
    """A normal mixture whose parts are exchangeable."""

    def log_density(p: Any, y: Any) -> Any:
        terms = jnp.log(p["weight"]) + norm.logpdf(y[:, None], p["mean"], p["sd"])
        prior = norm.logpdf(p["mean"], 0, 10).sum() + norm.logpdf(jnp.log(p["sd"]))
        return prior + jax.nn.logsumexp(terms, axis=1).sum()

    y = np.random.default_rng(1).normal(4.0 * (np.arange(40 * parts) % parts - parts / 2), 0.7)
    params = {"weight": jb.simplex(parts), "mean": jb.real(parts), "sd": jb.positive()}
    return jb.Model(log_density, params, y, derived=lambda p, _: {"sorted": jnp.sort(p["mean"])})


def improper_schools() -> jb.Model:
    def log_density(p: Any, data: Any) -> Any:
        sd = jnp.sqrt(data["sd"] ** 2 + p["tau"] ** 2)
        return norm.logpdf(data["y"], p["mu"], sd).sum() - jnp.log(p["tau"] ** 2) / 2

    return jb.Model(log_density, {"mu": jb.real(), "tau": jb.positive()}, SCHOOLS)


def u_shaped() -> jb.Model:
    """Beta(0.02, 0.02), of which a quarter rounds to 1."""
    return jb.Model(
        lambda p, _: -0.98 * (jnp.log(p["x"]) + jnp.log1p(-p["x"])), {"x": jb.interval(0, 1)}
    )


def student(df: float = 0.5) -> jb.Model:
    return jb.Model(lambda p, df: -(df + 1) / 2 * jnp.log1p(p["x"] ** 2 / df), {"x": jb.real()}, df)


def horseshoe(rows: int = 100, columns: int = 30) -> jb.Model:
    def log_density(p: Any, data: Any) -> Any:
        prior = norm.logpdf(p["beta"], 0, p["tau"] * p["local"]).sum() + norm.logpdf(
            p["sigma"], 0, 2
        )
        prior += cauchy.logpdf(p["local"]).sum() + cauchy.logpdf(p["tau"])
        return prior + norm.logpdf(data["y"], data["X"] @ p["beta"], p["sigma"]).sum()

    rng = np.random.default_rng(2)
    X = rng.normal(size=(rows, columns))
    y = X[:, :4] @ [3, -2, 1, 0.3] + rng.normal(size=rows)
    params = {"beta": jb.real(columns), "local": jb.positive(columns)}
    return jb.Model(
        log_density, params | {"tau": jb.positive(), "sigma": jb.positive()}, {"X": X, "y": y}
    )


def distant(mean: float = 5e6, sd: float = 1.0) -> jb.Model:
    """A normal mean and sd under Jeffreys's prior."""

    def log_density(p: Any, y: Any) -> Any:
        return norm.logpdf(y, p["mean"], p["sd"]).sum() - jnp.log(p["sd"])

    y = np.random.default_rng(3).normal(mean, sd, 30)
    return jb.Model(log_density, {"mean": jb.real(), "sd": jb.positive()}, y)


def change_point() -> jb.Model:
    """A Poisson process on (0, 100) whose rate jumps once."""

    def log_density(p: Any, times: Any) -> Any:
        rate, when = p["rate"], p["when"]
        events = jnp.log(jnp.where(times < when, rate[0], rate[1])).sum()
        return events - rate[0] * when - rate[1] * (100 - when) - rate.sum()

    rng = np.random.default_rng(4)
    times = np.concatenate([rng.uniform(0, 40, 120), rng.uniform(40, 100, 60)])
    return jb.Model(log_density, {"when": jb.interval(0, 100), "rate": jb.positive(2)}, times)


def direction(support: Any = None) -> jb.Model:
    """A von Mises mean near π."""

    def log_density(p: Any, y: Any) -> Any:
        log_bessel = jnp.log(jax.scipy.special.i0e(p["kappa"])) + p["kappa"]
        return (p["kappa"] * jnp.cos(y - p["mean"]) - log_bessel).sum() - p["kappa"] / 10

    y = np.random.default_rng(5).vonmises(3.1, 4, 50)
    return jb.Model(log_density, {"mean": support or jb.circular(), "kappa": jb.positive()}, y)


def predator_and_prey() -> jb.Model:
    """Lotka and Volterra's equations over 20 years, by Runge–Kutta steps. Wrong periods are modes."""

    def path(rate: Any, start: Any) -> Any:
        def slope(x: Any) -> Any:
            return jnp.stack([rate[0] - rate[1] * jnp.exp(x[1]), rate[3] * jnp.exp(x[0]) - rate[2]])

        def step(x: Any, _: Any) -> Any:
            a = slope(x)
            b = slope(x + a / 4)
            c = slope(x + b / 4)
            return (x + (a + 2 * b + 2 * c + slope(x + c / 2)) / 12, x)

        return jax.lax.scan(step, jnp.log(start), length=41)[1][::2]

    def log_density(p: Any, y: Any) -> Any:
        prior = norm.logpdf(
            p["rate"], np.array([1, 0.05, 1, 0.05]), np.array([0.5, 0.05] * 2)
        ).sum()
        prior += norm.logpdf(jnp.log(p["start"]), np.log(10)).sum() - jnp.log(p["start"]).sum()
        prior += norm.logpdf(jnp.log(p["sd"]), -1).sum() - jnp.log(p["sd"]).sum()
        return prior + norm.logpdf(y, path(p["rate"], p["start"]), p["sd"]).sum()

    true = path(np.array([0.55, 0.028, 0.8, 0.024]), np.array([34.0, 6.0]))
    y = np.random.default_rng(6).normal(np.asarray(true), 0.25)
    return jb.Model(
        log_density, {"rate": jb.positive(4), "start": jb.positive(2), "sd": jb.positive(2)}, y
    )


def _weighed(weights: Any, means: Any, sds: Any, size: int) -> tuple[Any, Any, float]:
    """A mixture, the event that x is nearer its first part than 0, and the chance of that."""
    cut = means[0] / 2
    truth = np.dot(weights, stats.norm.cdf(cut, means, np.divide(sds, size**0.5)))
    return lambda: mixture(weights, means, sds, size), lambda p: p["x"].mean() < cut, truth


def _above_its_median(mean: float) -> tuple[Any, Any, float]:
    return lambda: distant(mean), lambda p, y: p["mean"] > y.mean(), 0.5


# Each model, an event, and its probability.
CASES = {
    "mixture_1": _weighed([0.3, 0.7], [-1.5, 1.5], [0.02, 0.4], 1),
    "mixture_2": _weighed([0.1, 0.9], [-1.5, 1.5], [0.05, 0.3], 2),
    "mixture_5": _weighed([0.3, 0.5, 0.2], [-1.5, 1.5, 0], [0.3, 0.5, 0.2], 5),
    "mixture_10": _weighed([0.8, 0.2], [-1, 1], [0.2, 0.3], 10),
    "mixture_20": _weighed([0.3, 0.7], [-1, 1], [0.4, 0.5], 20),
    "spike_and_slab": (spike_and_slab, lambda p: abs(p["x"][0]) > 0.1, stats.norm.sf(0.1)),
    "sinusoid": (sinusoid, lambda p: abs(p["period"] - 7) < 0.1, 1.0),
    "student": (student, lambda p: abs(p["x"]) > stats.t(0.5).ppf(0.99), 0.02),
    "improper_schools": (improper_schools, None, None),
    "u_shaped": (u_shaped, lambda p: p["x"] > 0.5, 0.5),
    "distant_5e6": _above_its_median(5e6),
    "distant_5e9": _above_its_median(5e9),
    "direction": (direction, None, None),
    "direction_interval": (lambda: direction(jb.interval(-np.pi, np.pi)), None, None),
    "change_point": (change_point, None, None),
    "predator_and_prey": (predator_and_prey, None, None),
    "horseshoe": (horseshoe, None, None),
    "binary_slopes": (binary_slopes, None, None),
}
