"""The benchmark posteriors, written as a user would write them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import beta, cauchy, gamma, multivariate_normal, norm, t

import jbayes as jb
from benchmarks.reference import posteriordb_data


def beetles() -> jb.Model:
    """The beetle posterior on (mu, log sigma, log m1), as a user's own log density."""

    def log_density(p: Any, data: Any) -> Any:
        m1 = jnp.exp(p["log_m1"])
        log_p = m1 * jax.nn.log_sigmoid((data["dose"] - p["mu"]) * jnp.exp(-p["log_sigma"]))
        survived = data["exposed"] - data["killed"]
        log_likelihood = data["killed"] * log_p + survived * jnp.log(-jnp.expm1(log_p - 1e-300))
        return (
            log_likelihood.sum()
            + 0.25 * p["log_m1"]
            - 4.000008 * p["log_sigma"]
            - (p["mu"] - 2) ** 2 / 200
            - m1 / 4
            - jnp.exp(-2 * p["log_sigma"]) / 1000
        )

    params = {"mu": jb.real(), "log_sigma": jb.real(), "log_m1": jb.real()}
    return jb.Model(log_density, params, jb.datasets.beetles())


# Twice the covariance that Carlin and Louis estimated from a first run.
BEETLE_PROPOSAL = np.array(
    [
        [0.000292, -0.003546, -0.007856],
        [-0.003546, 0.074733, 0.117809],
        [-0.007856, 0.117809, 0.241551],
    ]
)
BEETLE_MOMENTS = {
    "mu": (1.81024, 0.011734),
    "log_sigma": (-3.98299, 0.18813),
    "log_m1": (-1.00588, 0.33551),
}


def eight_schools() -> jb.Model:
    def log_density(p: Any, data: Any) -> Any:
        theta = p["mu"] + p["tau"] * p["z"]
        prior = (
            norm.logpdf(p["z"]).sum() + norm.logpdf(p["mu"], 0, 5) + cauchy.logpdf(p["tau"], 0, 5)
        )
        return prior + norm.logpdf(data["y"], theta, data["sigma"]).sum()

    return jb.Model(
        log_density,
        {"mu": jb.real(), "tau": jb.positive(), "z": jb.real(8)},
        posteriordb_data("eight_schools"),
        derived=lambda p, data: {"theta": p["mu"] + p["tau"] * p["z"]},
    )


def _regression(columns: list[Any], y: np.ndarray, log_prior: Callable[[Any], Any]) -> jb.Model:
    def log_density(p: Any, data: Any) -> Any:
        return log_prior(p) + norm.logpdf(data["y"], data["X"] @ p["beta"], p["sigma"]).sum()

    X = np.column_stack(np.broadcast_arrays(*columns))
    return jb.Model(
        log_density, {"beta": jb.real(X.shape[1]), "sigma": jb.positive()}, {"X": X, "y": y}
    )


def kidiq() -> jb.Model:
    d = posteriordb_data("kidiq")
    columns = [1.0, d["mom_hs"], d["mom_iq"], d["mom_hs"] * d["mom_iq"]]
    return _regression(columns, d["kid_score"], lambda p: cauchy.logpdf(p["sigma"], 0, 2.5))


def earnings() -> jb.Model:
    d = posteriordb_data("earnings")
    columns = [1.0, d["height"], d["male"], d["height"] * d["male"]]
    return _regression(columns, np.log(d["earn"]), lambda p: 0.0)


def mesquite() -> jb.Model:
    d = posteriordb_data("mesquite")
    logged = [np.log(d[n]) for n in ("diam1", "diam2", "canopy_height", "total_height", "density")]
    return _regression([1.0, *logged, d["group"]], np.log(d["weight"]), lambda p: 0.0)


def sblrc() -> jb.Model:
    def log_prior(p: Any) -> Any:
        return norm.logpdf(p["beta"], 0, 10).sum() + norm.logpdf(p["sigma"], 0, 10)

    d = posteriordb_data("sblrc")
    return _regression(list(d["X"].T), d["y"], log_prior)


def arK() -> jb.Model:
    def log_density(p: Any, data: Any) -> Any:
        prior = norm.logpdf(p["alpha"], 0, 10) + norm.logpdf(p["beta"], 0, 10).sum()
        prior += cauchy.logpdf(p["sigma"], 0, 2.5)
        return prior + norm.logpdf(data["y"], p["alpha"] + data["X"] @ p["beta"], p["sigma"]).sum()

    y = posteriordb_data("arK")["y"]
    data = {"X": np.column_stack([y[5 - lag : -lag] for lag in range(1, 6)]), "y": y[5:]}
    return jb.Model(
        log_density, {"alpha": jb.real(), "beta": jb.real(5), "sigma": jb.positive()}, data
    )


def arma() -> jb.Model:
    def log_density(p: Any, data: Any) -> Any:
        def next_error(error: Any, surprise: Any) -> Any:
            error = surprise - p["theta"] * error
            return error, error

        y = data["y"]
        surprises = y - p["mu"] - p["phi"] * jnp.concatenate([p["mu"][None], y[:-1]])
        errors = jax.lax.scan(next_error, jnp.zeros(()), surprises)[1]
        prior = norm.logpdf(p["mu"], 0, 10) + norm.logpdf(p["phi"], 0, 2)
        prior += norm.logpdf(p["theta"], 0, 2) + cauchy.logpdf(p["sigma"], 0, 2.5)
        return prior + norm.logpdf(errors, 0, p["sigma"]).sum()

    params = {"mu": jb.real(), "phi": jb.real(), "theta": jb.real(), "sigma": jb.positive()}
    return jb.Model(log_density, params, {"y": posteriordb_data("arma11")["y"]})


def _kernel(p: Any, x: Any, nugget: Any) -> Any:
    distance = (x[:, None] - x) / p["rho"]
    return p["alpha"] ** 2 * jnp.exp(-(distance**2) / 2) + nugget * jnp.eye(len(x))


def _kernel_prior(p: Any) -> Any:
    return gamma.logpdf(p["rho"], 25, scale=1 / 4) + norm.logpdf(p["alpha"], 0, 2)


def gp_regr() -> jb.Model:
    def log_density(p: Any, data: Any) -> Any:
        K = _kernel(p, data["x"], p["sigma"])
        prior = _kernel_prior(p) + norm.logpdf(p["sigma"])
        return prior + multivariate_normal.logpdf(data["y"], jnp.zeros(len(K)), K)

    params = {"rho": jb.positive(), "alpha": jb.positive(), "sigma": jb.positive()}
    return jb.Model(log_density, params, posteriordb_data("-gp_regr"))


def gp_pois_regr() -> jb.Model:
    def latent(p: Any, data: Any) -> Any:
        return {"f": jnp.linalg.cholesky(_kernel(p, data["x"], 1e-10)) @ p["z"]}

    def log_density(p: Any, data: Any) -> Any:
        f = latent(p, data)["f"]
        return _kernel_prior(p) + norm.logpdf(p["z"]).sum() + (data["k"] * f - jnp.exp(f)).sum()

    params = {"rho": jb.positive(), "alpha": jb.positive(), "z": jb.real(11)}
    return jb.Model(log_density, params, posteriordb_data("-gp_pois_regr"), derived=latent)


def diamonds() -> jb.Model:
    def log_density(p: Any, data: Any) -> Any:
        prior = norm.logpdf(p["b"]).sum() + t.logpdf(p["Intercept"], 3, 8, 10)
        prior += t.logpdf(p["sigma"], 3, 0, 10)
        return prior + norm.logpdf(data["y"], p["Intercept"] + data["X"] @ p["b"], p["sigma"]).sum()

    d = posteriordb_data("diamonds")
    data = {"X": d["X"][:, 1:] - d["X"][:, 1:].mean(axis=0), "y": d["Y"]}
    return jb.Model(
        log_density, {"b": jb.real(24), "Intercept": jb.real(), "sigma": jb.positive()}, data
    )


def logistic(rows: int = 10_000, columns: int = 100) -> jb.Model:
    """Neighbouring predictors have correlation 0.9."""

    def log_density(p: Any, data: Any) -> Any:
        logit = data["X"] @ p["beta"]
        return norm.logpdf(p["beta"]).sum() + (data["y"] * logit - jax.nn.softplus(logit)).sum()

    rng, index = np.random.default_rng(1), np.arange(columns)
    X = rng.normal(size=(rows, columns)) @ np.linalg.cholesky(0.9 ** abs(index - index[:, None])).T
    y = (rng.logistic(size=rows) < X @ rng.normal(0, 0.2, columns)).astype(float)
    return jb.Model(log_density, {"beta": jb.real(columns)}, {"X": X, "y": y})


def hierarchical(groups: int = 1000) -> jb.Model:
    """Non-centred normal group effects, with five records a group on average."""

    def log_density(p: Any, data: Any) -> Any:
        mean = p["mu"] + p["slope"] * data["x"] + p["tau"] * p["z"][data["group"]]
        prior = (
            norm.logpdf(p["z"]).sum() + norm.logpdf(p["mu"], 0, 5) + norm.logpdf(p["slope"], 0, 5)
        )
        prior += norm.logpdf(p["tau"], 0, 2) + norm.logpdf(p["sigma"], 0, 2)
        return prior + norm.logpdf(data["y"], mean, p["sigma"]).sum()

    rng = np.random.default_rng(2)
    group, x = np.sort(rng.integers(groups, size=5 * groups)), rng.normal(size=5 * groups)
    y = 1 + 0.5 * x + rng.normal(0, 0.7, groups)[group] + rng.normal(size=5 * groups)
    params = {"mu": jb.real(), "slope": jb.real(), "tau": jb.positive(), "sigma": jb.positive()}
    return jb.Model(log_density, params | {"z": jb.real(groups)}, {"group": group, "x": x, "y": y})


def volatility(steps: int = 2000, with_levels: bool = False) -> jb.Model:
    """Stochastic volatility: a stationary AR(1) log variance, written by its innovations."""

    def levels(p: Any, _: Any) -> Any:
        def next_level(level: Any, shock: Any) -> Any:
            level = p["phi"] * level + shock
            return level, level

        shocks = (p["sigma"] * p["z"]).at[0].divide(jnp.sqrt(1 - p["phi"] ** 2))
        return {"h": p["mu"] + jax.lax.scan(next_level, jnp.zeros(()), shocks)[1]}

    def log_density(p: Any, data: Any) -> Any:
        h = levels(p, data)["h"]
        prior = norm.logpdf(p["z"]).sum() + norm.logpdf(p["mu"], 0, 5) + norm.logpdf(p["sigma"])
        prior += beta.logpdf((p["phi"] + 1) / 2, 20, 1.5)
        return prior - (h + data["y"] ** 2 * jnp.exp(-h)).sum() / 2

    rng, h = np.random.default_rng(3), np.zeros(steps)
    for step in range(1, steps):
        h[step] = 0.95 * h[step - 1] + 0.25 * rng.normal()
    y = np.exp((h - 1) / 2) * rng.normal(size=steps)
    params = {
        "mu": jb.real(),
        "phi": jb.interval(-1, 1),
        "sigma": jb.positive(),
        "z": jb.real(steps),
    }
    return jb.Model(log_density, params, {"y": y}, derived=levels if with_levels else None)


def volatility_centred() -> jb.Model:
    """The same posterior, written by its log variances."""

    def log_density(p: Any, data: Any) -> Any:
        h, phi = p["h"] - p["mu"], p["phi"]
        prior = norm.logpdf(h[0], 0, p["sigma"] / jnp.sqrt(1 - phi**2))
        prior += norm.logpdf(h[1:], phi * h[:-1], p["sigma"]).sum() + norm.logpdf(p["sigma"])
        prior += norm.logpdf(p["mu"], 0, 5) + beta.logpdf((phi + 1) / 2, 20, 1.5)
        return prior - (p["h"] + data["y"] ** 2 * jnp.exp(-p["h"])).sum() / 2

    params = (other := volatility()).params
    params["h"] = params.pop("z")
    return jb.Model(log_density, params, other.data)


# Each posteriordb model, with the part of its folder's name that identifies it.
POSTERIORDB = {
    eight_schools: "eight_schools",
    kidiq: "kidiq",
    earnings: "earnings",
    mesquite: "mesquite",
    sblrc: "sblrc",
    arK: "arK",
    arma: "arma11",
    gp_regr: "-gp_regr",
    gp_pois_regr: "-gp_pois_regr",
    diamonds: "diamonds",
}
LARGE = (logistic, hierarchical, volatility)
