"""The features that need no sampler, and what a Python user would otherwise run."""

import functools
import itertools
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.feature_parts import (
    PREDICTORS,
    TERMS,
    Case,
    Pair,
    arrays,
    command,
    ours,
    poisson_model,
    potential_of,
    predictor,
    site,
    table,
    with_jax,
)


def ols(data: pd.DataFrame) -> Any:
    import statsmodels.formula.api as smf

    return smf.ols(f"y ~ {TERMS}", data).fit().conf_int()


def conjugate(rows: int) -> Pair:
    """Both check the counts, and give an interval and the evidence."""
    counts = np.random.default_rng(rows).poisson(31, rows)

    def call(jb: Any) -> Any:
        belief = jb.conjugate.poisson(counts, shape=1, rate=1)
        return np.asarray(belief.interval()), float(belief.log_evidence)

    def peer() -> Any:
        from scipy.special import gammaincinv, gammaln

        assert counts.dtype.kind in "iu"
        repeats = np.bincount(counts)  # It refuses a negative count.
        values, rate = np.arange(len(repeats)), 1 + rows
        shape = 1 + repeats @ values
        evidence = gammaln(shape) - shape * np.log(rate) - repeats @ gammaln(values + 1)
        return gammaincinv(shape, [0.025, 0.975]) / rate, evidence

    return ours(call), peer


def exact(rows: int) -> Pair:
    data = table(rows)
    mine = ours(lambda jb: jb.exact(jb.models.linear(f"y ~ {TERMS}", data)).summary())
    return mine, lambda: ols(data)


def average(rows: int) -> Pair:
    rng, width = np.random.default_rng(0), 10 if rows < 1000 else 16
    X, y = rng.normal(size=(rows, width)), rng.normal(size=rows)
    data = pd.DataFrame(X).add_prefix("x").assign(y=y)

    def peer() -> None:
        gram = np.corrcoef(data.T)
        for chosen in map(np.flatnonzero, itertools.product((0, 1), repeat=width)):
            gram[-1, chosen] @ np.linalg.solve(gram[np.ix_(chosen, chosen)], gram[chosen, -1])

    return ours(lambda jb: jb.average("y ~ .", data, prior=jb.priors.G()).inclusion), peer


def scipy_laplace(model: Any, data: Any) -> Any:
    """One climb from 0, with no search for other modes."""

    @with_jax
    def compiled(jax: Any) -> Any:
        potential = potential_of(model, data)
        return jax.jit(jax.value_and_grad(potential)), jax.jit(jax.hessian(potential))

    def peer() -> Any:
        from scipy.optimize import minimize

        objective, hessian = compiled()
        mode = minimize(objective, np.zeros(1 + len(PREDICTORS)), jac=True).x
        return mode, np.linalg.inv(hessian(mode))

    return peer


def laplace(rows: int) -> Pair:
    def model(data: Any) -> None:
        site("ill", "BernoulliLogits", predictor(data), obs=data["ill"])

    data = arrays(table(rows)[[*PREDICTORS, "ill"]])
    return ours(lambda jb: jb.laplace(jb.from_numpyro(model, (data,)))), scipy_laplace(model, data)


def importance(rows: int) -> Pair:
    data = arrays(table(rows))
    normal = scipy_laplace(poisson_model, data)

    @with_jax
    def potentials(jax: Any) -> Any:
        potential = potential_of(poisson_model, data)
        return jax.jit(lambda points: jax.lax.map(potential, points, batch_size=100))

    def call(jb: Any) -> None:
        jb.importance_sample(jb.from_numpyro(poisson_model, (data,)), seed=1).summary()

    def peer() -> Any:
        from scipy import special, stats

        proposal = stats.multivariate_t(*normal(), df=4, seed=1)
        points = proposal.rvs(20_000)
        return special.softmax(-np.asarray(potentials()(points)) - proposal.logpdf(points)) @ points

    return ours(call), peer


def breeding_values(animals: int) -> Pair:
    @functools.cache
    def tables() -> Any:
        from benchmarks.population import population

        return population(animals)

    def call(jb: Any) -> None:
        from benchmarks.population import model_of

        model = model_of(*tables(), known=True)
        posterior, young = jb.exact(model), np.arange(animals - animals // 10, animals) + 1
        model.breeding_values(posterior), model.selection_index(posterior, None, young)

    return ours(call), None


def command_line(rows: int) -> Pair:
    table(rows).round(6).to_csv("table.csv", index=False)
    return command("fit", "table.csv", f"y ~ {TERMS}"), lambda: ols(pd.read_csv("table.csv"))


def study(replicates: int) -> Pair:
    def simulate(rng: Any) -> Any:
        x = rng.normal(size=(40, 2))
        return {"X": x, "y": x.sum(1) + rng.normal(size=40)}, {"beta": [0, 1, 1]}

    def call(jb: Any) -> None:
        methods = {"exact": lambda data: jb.models.linear(data["X"], data["y"])}
        jb.study(simulate, methods, replicates=replicates, seed=1).summary()

    def peer() -> None:
        import statsmodels.api as sm

        rng = np.random.default_rng(1)
        for data, _ in (simulate(rng) for _ in range(replicates)):
            sm.OLS(data["y"], sm.add_constant(data["X"])).fit().conf_int()

    return ours(call), peer


CASES = [
    Case(conjugate, "`conjugate.poisson`", "NumPy, SciPy", 50, 2_000_000),
    Case(exact, "`exact`, from a formula", "statsmodels", 50, 1_000_000),
    Case(average, "`average`, 2¹⁰ and 2¹⁶ models", "a NumPy loop", 50, 5000),
    Case(laplace, "`laplace`", "SciPy on JAX, one start", 100, 450_000),
    Case(importance, "`importance_sample`", "SciPy on JAX", 100, 15_000),
    Case(breeding_values, "BLUPs and `selection_index`; animals", "", 1000, 100_000),
    Case(command_line, "`jbayes fit`, closed form", "pandas, statsmodels", 50, 800_000),
    Case(study, "`study`, closed form; replicates", "a statsmodels loop", 100, 5000),
]
