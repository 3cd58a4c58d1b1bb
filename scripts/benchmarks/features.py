"""Each feature, and what a Python user would otherwise run. `interfaces` times them.

A case takes a number of rows and returns the two contenders. They import their libraries when they
are called, so that a first call pays for that. One that keeps its own clock returns its seconds.
"""

import contextlib
import functools
import io
import itertools
from typing import Any

import numpy as np
import pandas as pd

PREDICTORS = [f"x{i}" for i in range(6)]
TERMS = " + ".join(PREDICTORS)


def table(rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(rows)
    X = rng.normal(size=(rows, 1)) + rng.normal(size=(rows, 6))
    eta, group = X @ [0.4, -0.3, 0.2, 0, 0, 0], np.arange(rows) % (rows // 10)
    time = np.exp(eta) * rng.weibull(1.5, rows)
    return pd.DataFrame(X, columns=PREDICTORS).assign(
        y=eta + rng.normal(0, 0.6, rows // 10)[group] + rng.standard_t(5, rows),
        count=rng.poisson(np.exp(eta)),
        time=np.minimum(time, 2),
        event=(time < 2) * 1,
        group=group,
    )


def ours(call: Any) -> Any:
    def run() -> None:
        import jbayes as jb

        call(jb)

    return run


def fitted(build: Any) -> Any:
    def call(jb: Any) -> None:
        fit = jb.sample(build(jb), seed=1)
        fit.summary()
        assert fit.converged

    return ours(call)


def nuts(model: Any, data: pd.DataFrame) -> Any:
    """NumPyro's NUTS, compiled once. Its time is prorated to ESS 1,000 if it falls short."""

    @functools.cache
    def compiled() -> Any:
        import jbayes as jb
        from benchmarks.jax_peers import NumPyroNUTS

        return NumPyroNUTS(jb.from_numpyro(model, (arrays(data),)))

    def run() -> float:
        from benchmarks.measure import timed

        seconds, peer = timed(compiled)
        timing = peer.run(1, ess=1000, patience=10)
        return seconds + timing.seconds * max(1000 / timing.ess, 1)

    return run


def arrays(data: pd.DataFrame) -> dict[str, np.ndarray]:
    X = data[[name for name in data if name[0] == "x"]].to_numpy()
    return {"X": X} | {name: data[name].to_numpy() for name in data if name[0] != "x"}


def site(name: str, law: str, *parameters: Any, shape: Any = (), obs: Any = None) -> Any:
    import numpyro

    return numpyro.sample(name, getattr(numpyro.distributions, law)(*parameters), obs, None, shape)


def predictor(data: Any, sd: Any = 5) -> Any:
    slopes = site("slopes", "Normal", shape=data["X"].shape[1:])
    return site("intercept", "Normal", 0, 5) + data["X"] @ (sd * slopes)


def poisson_model(data: Any) -> None:
    import jax.numpy as jnp

    site("count", "Poisson", jnp.exp(predictor(data)), obs=data["count"])


def ols(data: pd.DataFrame) -> Any:
    import statsmodels.formula.api as smf

    return smf.ols(f"y ~ {TERMS}", data).fit().conf_int()


def conjugate(rows: int) -> Any:
    counts = table(rows)["count"].to_numpy()

    def peer() -> None:
        from scipy import stats

        stats.gamma(1 + counts.sum(), scale=1 / (1 + rows)).interval(0.95)

    return ours(
        lambda jb: np.asarray(jb.conjugate.poisson(counts, shape=1, rate=1).interval())
    ), peer


def exact(rows: int) -> Any:
    data = table(rows)
    return ours(lambda jb: jb.exact(jb.models.linear(f"y ~ {TERMS}", data)).summary()), lambda: ols(
        data
    )


def average(rows: int) -> Any:
    rng, width = np.random.default_rng(0), 10 if rows < 1000 else 16
    X, y = rng.normal(size=(rows, width)), rng.normal(size=rows)
    data = pd.DataFrame(X).add_prefix("x").assign(y=y)

    def peer() -> None:
        gram = np.corrcoef(data.T)
        for chosen in map(np.flatnonzero, itertools.product((0, 1), repeat=width)):
            gram[-1, chosen] @ np.linalg.solve(gram[np.ix_(chosen, chosen)], gram[chosen, -1])

    return ours(lambda jb: jb.average("y ~ .", data, prior=jb.priors.G()).inclusion), peer


def t_errors(rows: int) -> Any:
    def model(data: Any) -> None:
        nu, sigma = 1 + site("nu", "Gamma", 2, 0.1), site("sigma", "HalfCauchy")
        site("y", "StudentT", nu, predictor(data), sigma, obs=data["y"])

    data = table(rows)
    return fitted(lambda jb: jb.models.linear(f"y ~ {TERMS}", data, errors="t")), nuts(model, data)


def glm(rows: int) -> Any:
    data = table(rows)
    return fitted(lambda jb: jb.models.glm(f"count ~ {TERMS}", data, "poisson")), nuts(
        poisson_model, data
    )


def survival(rows: int) -> Any:
    def model(data: Any) -> None:
        import jax.numpy as jnp
        import numpyro

        sigma = site("sigma", "HalfCauchy")
        z = (jnp.log(data["time"]) - predictor(data)) / sigma
        numpyro.factor("time", data["event"] * (z - jnp.log(sigma)) - jnp.exp(z))

    data = table(rows)
    mine = fitted(lambda jb: jb.models.survival(f"time ~ {TERMS}", data, event=("event", 1)))
    return mine, nuts(model, data)


def mixed(rows: int) -> Any:
    def model(data: Any) -> None:
        effects = site("tau", "HalfCauchy") * site("z", "Normal", shape=(rows // 10,))
        mean = predictor(data) + effects[data["group"]]
        site("y", "Normal", mean, site("sigma", "HalfCauchy"), obs=data["y"])

    data = table(rows)
    return fitted(lambda jb: jb.models.mixed(f"y ~ {TERMS} + (1 | group)", data)), nuts(model, data)


def markers(rows: int) -> Any:
    def model(data: Any) -> None:
        mean = predictor(data, site("sd", "HalfCauchy", 0.1))
        site("y", "Normal", mean, site("sigma", "HalfCauchy"), obs=data["y"])

    rng = np.random.default_rng(0)
    X = rng.binomial(2, 0.3, (rows, 2 * rows))
    y = X @ rng.normal(0, rows**-0.5, 2 * rows) + rng.normal(size=rows)
    data = pd.DataFrame(X - X.mean(0)).add_prefix("x").assign(y=y)
    return fitted(lambda jb: jb.models.markers("y ~ 1", {"y": y}, X, prior="ridge")), nuts(
        model, data
    )


def from_numpyro(rows: int) -> Any:
    data = table(rows)
    return fitted(lambda jb: jb.from_numpyro(poisson_model, (arrays(data),))), nuts(
        poisson_model, data
    )


def laplace(rows: int) -> Any:
    data = arrays(table(rows))

    @functools.cache
    def compiled() -> Any:
        import jax
        from jax.flatten_util import ravel_pytree
        from numpyro.infer.util import potential_energy

        jax.config.update("jax_enable_x64", True)
        start, unravel = ravel_pytree({"slopes": np.zeros(6), "intercept": 0.0})

        def potential(x: Any) -> Any:
            return potential_energy(poisson_model, (data,), {}, unravel(x))

        return start, jax.jit(jax.value_and_grad(potential)), jax.jit(jax.hessian(potential))

    def peer() -> None:
        from scipy.optimize import minimize

        start, objective, hessian = compiled()
        np.linalg.inv(hessian(minimize(objective, start, jac=True).x))

    return ours(lambda jb: jb.laplace(jb.from_numpyro(poisson_model, (data,)))), peer


def predict(rows: int) -> Any:
    data, rng = arrays(table(rows)), np.random.default_rng(0)
    draws = {"slopes": rng.normal(0, 0.02, (4, 250, 6)), "intercept": rng.normal(size=(4, 250))}

    def call(jb: Any) -> None:
        jb.Fit.from_draws(draws, model=jb.from_numpyro(poisson_model, (data,))).predict()

    def peer() -> None:
        import jax
        from numpyro.infer import Predictive

        jax.config.update("jax_enable_x64", True)
        predictive = Predictive(poisson_model, draws, batch_ndims=2, parallel=True)
        np.asarray(predictive(jax.random.key(0), data | {"count": None})["count"])

    return ours(call), peer


def summarise_and_save(rows: int) -> Any:
    draws = {"x": np.random.default_rng(0).normal(size=(4, 1000, rows // 10))}

    def call(jb: Any) -> None:
        fit = jb.Fit.from_draws(draws)
        fit.summary(), fit.save("fit.nc"), jb.load("fit.nc")

    def peer() -> None:
        import arviz
        import xarray

        posterior = arviz.convert_to_dataset(draws)
        arviz.summary(posterior), posterior.to_netcdf("fit.nc"), xarray.load_dataset("fit.nc")

    return ours(call), peer


def command_line(rows: int) -> Any:
    table(rows).to_csv("table.csv", index=False)

    def call(jb: Any) -> None:
        from jbayes.cli import main

        with contextlib.redirect_stdout(io.StringIO()):
            assert main(["fit", "table.csv", f"y ~ {TERMS}"]) == 0

    return ours(call), lambda: ols(pd.read_csv("table.csv"))


def study(rows: int) -> Any:
    """`rows` replicates of a regression that has a closed form."""

    def simulate(rng: Any) -> Any:
        x = rng.normal(size=(40, 2))
        return {"X": x, "y": x.sum(1) + rng.normal(size=40)}, {"beta": [0, 1, 1]}

    def call(jb: Any) -> None:
        methods = {"exact": lambda data: jb.models.linear(data["X"], data["y"])}
        jb.study(simulate, methods, replicates=rows, seed=1).summary()

    def peer() -> None:
        import statsmodels.api as sm

        rng = np.random.default_rng(1)
        for data, _ in (simulate(rng) for _ in range(rows)):
            sm.OLS(data["y"], sm.add_constant(data["X"])).fit().conf_int()

    return ours(call), peer


# Each case with its small and its large size, and its peer.
CASES = {
    conjugate: (50, 1_000_000, "SciPy"),
    exact: (50, 1_000_000, "statsmodels"),
    average: (50, 5000, "a NumPy loop"),
    t_errors: (100, 10_000, "NumPyro"),
    glm: (100, 20_000, "NumPyro"),
    survival: (100, 20_000, "NumPyro"),
    mixed: (100, 10_000, "NumPyro"),
    markers: (100, 800, "NumPyro"),
    from_numpyro: (100, 20_000, "NumPyro"),
    laplace: (100, 200_000, "SciPy on JAX"),
    predict: (100, 10_000, "NumPyro"),
    summarise_and_save: (100, 10_000, "ArviZ"),
    command_line: (50, 500_000, "pandas, statsmodels"),
    study: (100, 5000, "a statsmodels loop"),
}
