"""The data and models that the timed features share.

A case takes a size and returns two contenders: ours, and the peer's or None. They import their
libraries when they are called, so that a first call pays for that. One that keeps its own clock
returns its seconds.
"""

import contextlib
import functools
import io
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

PREDICTORS = [f"x{i}" for i in range(8)]
TERMS = " + ".join(PREDICTORS)

Contender = Callable[[], Any]
Pair = tuple[Contender, Contender | None]


class Case(NamedTuple):
    build: Callable[[int], Pair]
    label: str
    peer: str
    small: int
    large: int


def table(rows: int) -> pd.DataFrame:
    """Correlated predictors, of which one is binary and one skewed, and responses of each kind."""
    rng = np.random.default_rng([16, rows])
    X = 0.7 * rng.normal(size=(rows, 1)) + rng.normal(size=(rows, len(PREDICTORS)))
    X[:, 0], X[:, 1] = X[:, 0] > 0.3, np.exp(X[:, 1] / 3)
    eta, group = X[:, :4] @ [0.5, -0.4, 0.3, -0.2], np.arange(rows) % (rows // 10)
    time, effect = np.exp(eta) * rng.weibull(1.5, rows), rng.normal(0, 0.6, rows // 10)[group]
    return pd.DataFrame(X, columns=PREDICTORS).assign(
        y=eta + effect + rng.standard_t(5, rows),
        count=rng.poisson(np.exp(1 + eta)),
        ill=(rng.logistic(size=rows) < eta + effect) * 1,
        time=np.minimum(time, 2),
        event=(time < 2) * 1,
        group=group,
        diet=rng.choice(["hay", "grass", "silage", "grain"], rows),
    )


def arrays(data: pd.DataFrame) -> dict[str, np.ndarray]:
    X, rest = data.filter(regex="^x"), data.select_dtypes("number").filter(regex="^[^x]")
    return {"X": np.ascontiguousarray(X)} | {name: rest[name].to_numpy() for name in rest}


def ours(call: Callable[[Any], Any]) -> Contender:
    def run() -> None:
        import jbayes as jb

        call(jb)

    return run


def command(*arguments: str) -> Contender:
    def run() -> None:
        from jbayes.cli import main

        with contextlib.redirect_stdout(io.StringIO()):
            assert main(arguments) == 0

    return run


def site(name: str, law: str, *parameters: Any, shape: Any = (), obs: Any = None) -> Any:
    import numpyro

    return numpyro.sample(name, getattr(numpyro.distributions, law)(*parameters), obs, None, shape)


def predictor(data: Any, sd: Any = 5) -> Any:
    slopes = site("slopes", "Normal", shape=data["X"].shape[1:])
    return site("intercept", "Normal", 0, 5) + data["X"] @ (sd * slopes)


def poisson_model(data: Any) -> None:
    import jax.numpy as jnp

    site("count", "Poisson", jnp.exp(predictor(data)), obs=data["count"])


def with_jax(build: Callable[[Any], Any]) -> Callable[[], Any]:
    """`build(jax)` in float64, once, so that what it compiles is kept."""

    @functools.cache
    def built() -> Any:
        import jax

        jax.config.update("jax_enable_x64", True)
        return build(jax)

    return built


def potential_of(model: Callable[[Any], None], data: Any) -> Callable[[Any], Any]:
    """NumPyro's negative log density of a regression, as a function of (intercept, *slopes)."""
    from numpyro.infer.util import potential_energy

    return lambda x: potential_energy(model, (data,), {}, {"intercept": x[0], "slopes": x[1:]})
