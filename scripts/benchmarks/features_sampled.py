"""The features that run a sampler, beside NumPyro's NUTS."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.feature_parts import (
    TERMS,
    Case,
    Contender,
    Pair,
    arrays,
    command,
    ours,
    poisson_model,
    predictor,
    site,
    table,
)

_SMALL_REGRESSION = "y ~ 0 + x0 + x1 + x2 + x3 + x4"


def fitted(build: Callable[[Any], Any], sampler: str = "") -> Contender:
    def call(jb: Any) -> None:
        fit = jb.sample(build(jb), getattr(jb, sampler)() if sampler else None, seed=1)
        fit.summary()
        assert fit.converged

    return ours(call)


def nuts(model: Any, data: pd.DataFrame, fits: int = 1, ess: int = 1000) -> Contender:
    """Compiled once. Its time is prorated if it falls short of the ESS, and for further fits."""

    @functools.cache
    def compiled() -> Any:
        import jbayes as jb
        from benchmarks.jax_peers import NumPyroNUTS

        return NumPyroNUTS(jb.from_numpyro(model, (arrays(data),)))

    def run() -> float:
        began = time.perf_counter()
        import numpyro  # noqa: F401

        importing = time.perf_counter() - began
        from benchmarks.measure import timed  # This imports jbayes, which is off the peer's clock.

        compiling, peer = timed(compiled)
        timing = peer.run(1, ess=ess, patience=3)
        return importing + compiling + fits * timing.seconds * max(ess / timing.ess, 1)

    return run


def t_errors(rows: int) -> Pair:
    def model(data: Any) -> None:
        nu, sigma = 1 + site("nu", "Gamma", 2, 0.1), site("sigma", "HalfCauchy")
        site("y", "StudentT", nu, predictor(data), sigma, obs=data["y"])

    data = table(rows)
    return fitted(lambda jb: jb.models.linear(f"y ~ {TERMS}", data, errors="t")), nuts(model, data)


def glm(rows: int) -> Pair:
    data = table(rows)
    mine = fitted(lambda jb: jb.models.glm(f"count ~ {TERMS}", data, "poisson"))
    return mine, nuts(poisson_model, data)


def survival(rows: int) -> Pair:
    def model(data: Any) -> None:
        import jax.numpy as jnp
        import numpyro

        sigma = site("sigma", "HalfCauchy")
        z = (jnp.log(data["time"]) - predictor(data)) / sigma
        numpyro.factor("time", data["event"] * (z - jnp.log(sigma)) - jnp.exp(z))

    data = table(rows)
    mine = fitted(lambda jb: jb.models.survival(f"time ~ {TERMS}", data, event=("event", 1)))
    return mine, nuts(model, data)


def _with_groups(data: Any) -> Any:
    effects = site("tau", "HalfCauchy") * site("z", "Normal", shape=(len(data["group"]) // 10,))
    return predictor(data) + effects[data["group"]]


def mixed(rows: int) -> Pair:
    def model(data: Any) -> None:
        site("y", "Normal", _with_groups(data), site("sigma", "HalfCauchy"), obs=data["y"])

    data = table(rows)
    return fitted(lambda jb: jb.models.mixed(f"y ~ {TERMS} + (1 | group)", data)), nuts(model, data)


def glmm(rows: int) -> Pair:
    def model(data: Any) -> None:
        site("ill", "BernoulliLogits", _with_groups(data), obs=data["ill"])

    data = table(rows)
    return fitted(lambda jb: jb.models.glm(f"ill ~ {TERMS} + (1 | group)", data)), nuts(model, data)


def traits(rows: int) -> Pair:
    data = table(rows).assign(z=lambda d: d.ill + np.log(d.time))
    formulas = [f"{name} ~ {TERMS} + (1 | group)" for name in "yz"]
    return fitted(lambda jb: jb.models.mixed(formulas, data)), None


def markers(rows: int) -> Pair:
    def model(data: Any) -> None:
        mean = predictor(data, site("sd", "HalfCauchy", 0.1))
        site("y", "Normal", mean, site("sigma", "HalfCauchy"), obs=data["y"])

    rng = np.random.default_rng(0)
    X = rng.binomial(2, 0.3, (rows, 2 * rows))
    y = X @ rng.normal(0, rows**-0.5, 2 * rows) + rng.normal(size=rows)
    data = pd.DataFrame(X - X.mean(0)).add_prefix("x").assign(y=y)
    mine = fitted(lambda jb: jb.models.markers("y ~ 1", {"y": y}, X, prior="ridge"))
    return mine, nuts(model, data)


def from_numpyro(rows: int) -> Pair:
    data = table(rows)
    mine = fitted(lambda jb: jb.from_numpyro(poisson_model, (arrays(data),)))
    return mine, nuts(poisson_model, data)


def tempering(rows: int) -> Pair:
    """The sign of the mean is unknown, so there are two modes."""
    y = np.random.default_rng(rows).normal(2, 1, rows)

    def log_density(p: Any, y: Any) -> Any:
        return -((p["root"] - 0.3) ** 2 + ((y - p["root"] ** 2) ** 2).sum()) / 2

    return fitted(lambda jb: jb.Model(log_density, {"root": jb.real()}, y), "Tempering"), None


def cross_validate(rows: int) -> Pair:
    data = table(rows)
    mine = ours(lambda jb: jb.cross_validate(jb.models.glm(f"count ~ {TERMS}", data, "poisson")))
    return mine, nuts(poisson_model, data[: rows * 4 // 5], fits=5, ess=400)


def command_sampled(rows: int) -> Pair:
    """The peer is not charged for reading the file."""
    (data := table(rows)).to_csv("table.csv", index=False)
    mine = command("fit", "table.csv", f"count ~ {TERMS}", "--family", "poisson", "--seed", "1")
    return mine, nuts(poisson_model, data)


@functools.cache
def _regressions(count: int) -> Any:
    from benchmarks.many import logistic_regressions

    return logistic_regressions(count)


def _loop(count: int) -> Contender:
    """A pilot run sets the length of its fits, so it has no cold time."""
    loops: list[Any] = []

    def run() -> float:
        from benchmarks.many import numpyro_loop

        if not loops:
            loops.append(numpyro_loop(*_regressions(max(count, 50)), min(count, 50)))
            return math.nan
        return count / loops[0](1)

    return run


def sample_many(count: int) -> Pair:
    def call(jb: Any) -> None:
        model, stacked = _regressions(count)
        jb.sample_many(model, stacked=stacked, seed=1).summary()

    return ours(call), _loop(count)


def study_sampled(replicates: int) -> Pair:
    slopes = np.linspace(-1, 1, 5)

    def simulate(rng: Any) -> Any:
        X = rng.normal(size=(200, 5))
        y = (rng.logistic(size=200) < X @ slopes) * 1
        return pd.DataFrame(X).add_prefix("x").assign(y=y), {"beta": slopes}

    def call(jb: Any) -> None:
        methods = {"glm": lambda data: jb.models.glm(_SMALL_REGRESSION, data)}
        jb.study(simulate, methods, replicates=replicates, seed=1).summary()

    return ours(call), _loop(replicates)


CASES = [
    Case(t_errors, "`linear`, t errors", "NumPyro", 100, 4000),
    Case(glm, "`glm`", "NumPyro", 100, 5000),
    Case(survival, "`survival`", "NumPyro", 100, 5000),
    Case(mixed, "`mixed`", "NumPyro", 100, 4000),
    Case(glmm, "`glm` with groups", "NumPyro", 200, 3000),
    Case(traits, "`mixed`, two traits", "", 200, 5000),
    Case(markers, "`markers`, twice as many as rows", "NumPyro", 100, 250),
    Case(from_numpyro, "`from_numpyro`, `sample`", "NumPyro", 100, 5000),
    Case(tempering, "`Tempering`", "", 100, 2000),
    Case(cross_validate, "`cross_validate`, 5 folds", "NumPyro", 100, 5000),
    Case(sample_many, "`sample_many`; data sets", "a NumPyro loop", 20, 400),
    Case(command_sampled, "`jbayes fit`, sampled", "NumPyro", 100, 5000),
    Case(study_sampled, "`study`, sampled; replicates", "a NumPyro loop", 20, 400),
]
