"""What is done with a fit. Both sides are given the same 4,000 draws, so no sampler is timed."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.feature_parts import (
    TERMS,
    Case,
    Contender,
    Pair,
    arrays,
    ours,
    poisson_model,
    potential_of,
    table,
    with_jax,
)


def posterior(rows: int) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The data of `poisson_model`, and draws from its normal approximation."""
    data = arrays(table(rows))
    X, y = np.c_[np.ones(rows), 5 * data["X"]], data["count"]
    mode = np.linalg.lstsq(X, np.log(y + 0.5))[0]
    for _ in range(10):
        covariance = np.linalg.inv(X.T * (mean := np.exp(X @ mode)) @ X)
        mode += covariance @ ((y - mean) @ X)
    draws = np.random.default_rng(0).multivariate_normal(mode, covariance, (4, 1000))
    return data, {"intercept": draws[..., 0], "slopes": draws[..., 1:]}


def of_fit(data: Any, draws: Any, call: Callable[[Any, Any], Any]) -> Contender:
    """The fit is made by the first call only."""

    @functools.cache
    def fit(jb: Any) -> Any:
        return jb.Fit.from_draws(
            draws, model=jb.from_numpyro(poisson_model, (data,), normalized=True)
        )

    return ours(lambda jb: call(jb, fit(jb)))


def exported(data: Any, draws: Any) -> Contender:
    @with_jax
    def pointwise(jax: Any) -> Any:
        from numpyro.infer import log_likelihood

        options = {"batch_ndims": 2, "parallel": True}
        return jax.jit(lambda draws: log_likelihood(poisson_model, draws, data, **options))

    def run() -> Any:
        import arviz

        groups = {
            "posterior": draws,
            "log_likelihood": {"count": np.asarray(pointwise()(draws)["count"])},
            "observed_data": {"count": data["count"]},
        }
        return arviz.from_dict(**groups) if arviz.__version__ < "1" else arviz.from_dict(groups)

    return run


def predict(rows: int) -> Pair:
    data, draws = posterior(rows)

    @with_jax
    def simulate(jax: Any) -> Any:
        from numpyro.infer import Predictive

        def counts(draws: Any) -> Any:
            predictive = Predictive(poisson_model, draws, batch_ndims=2, parallel=True)
            return predictive(jax.random.key(0), data | {"count": None})["count"]

        return jax.jit(counts)

    return of_fit(data, draws, lambda _, fit: fit.predict()), lambda: np.asarray(simulate()(draws))


def evidence(rows: int) -> Pair:
    data, draws = posterior(rows)
    points = np.dstack([draws["intercept"], draws["slopes"]]).reshape(2, 2000, -1)

    @with_jax
    def potentials(jax: Any) -> Any:
        potential = potential_of(poisson_model, data)
        return jax.jit(lambda points: jax.lax.map(potential, points, batch_size=100))

    def bridge(shaping: np.ndarray, held: np.ndarray) -> float:
        from scipy import special, stats

        normal = stats.multivariate_normal(shaping.mean(0), np.cov(shaping.T), seed=1)
        own, fresh = (
            -np.asarray(potentials()(x)) - normal.logpdf(x) for x in (held, normal.rvs(2000))
        )
        value = np.median(own)
        for _ in range(20):
            value += np.log(special.expit(fresh - value).sum() / special.expit(value - own).sum())
        return value

    mine = of_fit(data, draws, lambda jb, fit: jb.evidence(fit))
    return mine, lambda: [bridge(*points), bridge(*points[::-1])]


def sensitivity(rows: int) -> Pair:
    data, draws = posterior(rows)

    def log_density(p: Any, data: Any) -> Any:
        import jax.numpy as jnp

        eta = p["intercept"] + data["X"] @ (5 * p["slopes"])
        prior = (p["slopes"] ** 2).sum() / data["sd"] ** 2 + p["intercept"] ** 2 / 25
        return (data["count"] * eta - jnp.exp(eta)).sum() - prior / 2

    @functools.cache
    def fit(jb: Any) -> Any:
        params = {name: jb.real(x.shape[2:]) for name, x in draws.items()}
        return jb.Fit.from_draws(draws, model=jb.Model(log_density, params, data | {"sd": 1.0}))

    return ours(lambda jb: jb.sensitivity(fit(jb), "sd")), None


def loo(rows: int) -> Pair:
    data, draws = posterior(rows)
    export = exported(data, draws)

    def peer() -> None:
        import arviz

        arviz.loo(export())

    return of_fit(data, draws, lambda _, fit: fit.loo()), peer


def to_arviz(rows: int) -> Pair:
    data, draws = posterior(rows)
    return of_fit(data, draws, lambda _, fit: fit.to_arviz()), exported(data, draws)


def marginal_means(rows: int) -> Pair:
    data = table(rows)

    @functools.cache
    def fit(jb: Any) -> Any:
        return jb.exact(jb.models.linear(f"y ~ diet + {TERMS}", data)).sample(4000, seed=1)

    def call(jb: Any) -> None:
        fit(jb).marginal_means("diet").summary(), fit(jb).contrasts("diet").summary()

    return ours(call), None


def summarise_and_save(scalars: int) -> Pair:
    draws = {"x": np.random.default_rng(0).normal(size=(4, 1000, scalars))}

    def call(jb: Any) -> None:
        fit = jb.Fit.from_draws(draws)
        fit.summary(), fit.save("fit.nc"), jb.load("fit.nc")

    def peer() -> None:
        import arviz
        import xarray

        posterior = arviz.convert_to_dataset(draws)
        arviz.summary(posterior), posterior.to_netcdf("fit.nc"), xarray.load_dataset("fit.nc")

    return ours(call), peer


CASES = [
    Case(predict, "`predict`", "NumPyro", 100, 1000),
    Case(evidence, "`evidence`", "SciPy on JAX", 100, 20_000),
    Case(sensitivity, "`sensitivity`", "", 100, 10_000),
    Case(loo, "`loo`", "NumPyro, ArviZ", 100, 3000),
    Case(to_arviz, "`to_arviz`", "NumPyro, ArviZ", 100, 5000),
    Case(marginal_means, "`marginal_means`, `contrasts`", "", 100, 500_000),
    Case(summarise_and_save, "`summary`, `save`, `load`; scalars", "ArviZ", 10, 400),
]
