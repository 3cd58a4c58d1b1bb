"""`sample_many` beside a NumPyro loop that is compiled once, fit for fit at an ESS of 1,000."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import jbayes as jb
from benchmarks import posteriors
from benchmarks.jax_peers import jit
from benchmarks.measure import show, side_by_side, table_of, timed
from jbayes.numerics.threads import in_parallel

_WARMUP, _PILOT_DRAWS = 300, 2000


def normal_means(count: int) -> tuple[jb.Model, dict[str, np.ndarray]]:
    """A normal mean and sd with 12 observations."""

    def log_density(p: Any, data: Any) -> Any:
        prior = norm.logpdf(p["mu"], 0, 10) + norm.logpdf(p["sigma"], 0, 5)
        return prior + norm.logpdf(data["y"], p["mu"], p["sigma"]).sum()

    y = np.random.default_rng(0).normal(1, 2, (count, 12))
    return jb.Model(log_density, {"mu": jb.real(), "sigma": jb.positive()}, {"y": y[0]}), {"y": y}


def logistic_regressions(count: int) -> tuple[jb.Model, dict[str, np.ndarray]]:
    """200 rows and 5 predictors."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(count, 200, 5))
    y = (rng.logistic(size=(count, 200)) < X @ np.linspace(-1, 1, 5)) * 1.0
    return posteriors.logistic(200, 5), {"X": X, "y": y}


def run(repeats: int, names: list[str]) -> None:
    for build, count in ((normal_means, 10_000), (logistic_regressions, 1000)):
        if build.__name__ in names or not names:
            _compare(build, count, min(repeats, 3))


def _compare(build: Callable[[int], Any], count: int, repeats: int) -> None:
    model, stacked = build(count)
    unconverged = []

    def ours(size: int) -> Callable[[int], float]:
        part = {name: x[:size] for name, x in stacked.items()}
        jb.sample_many(model, stacked=part, seed=0)

        def rate(seed: int) -> float:
            seconds, fits = timed(lambda: jb.sample_many(model, stacked=part, seed=seed))
            unconverged.extend(~fits.converged)
            return size / seconds

        return rate

    contenders = {
        "jbayes": ours(count),
        "jbayes, a tenth as many": ours(count // 10),
        "NumPyro loop": numpyro_loop(model, stacked, count // 5),
    }
    title = f"{count:,} {build.__name__.replace('_', ' ')}"
    show(title, side_by_side(contenders, repeats), "fits/s", "NumPyro loop")
    print(f"  {sum(unconverged):,} of {len(unconverged):,} fits did not converge")


def numpyro_loop(model: jb.Model, stacked: Any, count: int) -> Callable[[int], float]:
    """One chain a fit and one fit a core, just long enough for the median fit to reach the ESS."""
    from numpyro.infer.hmc import hmc

    init, kernel = hmc(potential_fn_gen=lambda data: lambda x: -model.log_posterior(x, data))

    def fitter(draws: int) -> Callable[[int, int], list[np.ndarray]]:
        @jit
        def fit(key: Any, data: Any) -> Any:
            start = jnp.zeros(model.size)
            state = init(start, _WARMUP, dense_mass=True, model_args=(data,), rng_key=key)
            step = lambda s, _: (t := kernel(s, (data,)), t.z)  # noqa: E731
            return jax.lax.scan(step, state, length=_WARMUP + draws)[1][_WARMUP:]

        def some(seed: int, count: int) -> list[np.ndarray]:
            keys = np.asarray(jax.random.split(jax.random.PRNGKey(seed), count))
            return in_parallel(
                lambda i: np.asarray(fit(keys[i], {n: x[i] for n, x in stacked.items()})),
                range(count),
            )

        return some

    pilot = [table_of({"x": x[None]}) for x in fitter(_PILOT_DRAWS)(0, 50)]
    ess = np.median([table[["ess_bulk", "ess_tail"]].min(axis=None) for table in pilot])
    loop = fitter(draws := math.ceil(_PILOT_DRAWS * 1000 / ess))
    print(f"NumPyro takes {draws:,} draws after {_WARMUP} of warm-up")
    loop(0, 2)
    return lambda seed: count / timed(lambda: loop(seed, count))[0]
