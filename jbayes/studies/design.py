"""What a study is made of: conditions, simulated data sets, and the models that methods build."""

import functools
import hashlib
import inspect
import itertools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jbayes.engine.settings import key_data
from jbayes.errors import InputError, listing
from jbayes.model.checks import trace_checked
from jbayes.model.sited import numpyro_turn
from jbayes.models.exact import quantiles_around
from jbayes.numerics import bits
from jbayes.numerics.programs import compiled, to_host
from jbayes.numerics.records import Array, Tree
from jbayes.numerics.tracing import Traced, key_shape

Condition = dict[str, Any]

# Data, and true values by name.
Dataset = tuple[Tree, Mapping[str, Any]]

DEFAULT_LEVEL = 0.95
DIAGNOSTICS = ("mcse", "ess_bulk", "ess_tail", "r_hat")
# The columns of a study's table and of its summary.
RESERVED = (
    *("method", "replicate", "parameter", "truth", "status", "problem"),
    *("mean", "sd", "q2.5", "q50", "q97.5", *DIAGNOSTICS),
    *("fits", "replicates", "failed", "unconverged", "no_estimate"),
    *(name + ending for name in ("bias", "rmse", "coverage", "width") for ending in ("", "_se")),
)
_SIMULATED_AT_ONCE = 50


@dataclass(frozen=True)
class StudyDesign:
    """All that a worker needs to fit any batch of a study."""

    simulate: Callable[..., Any]
    methods: dict[str, Callable[..., Any]]
    statistics: dict[str, Callable[..., Any]]
    seed: int | list[int]
    # Keyword arguments of `sample`, and any `max_fit_time`.
    settings: dict[str, Any]
    on_disk: bool = False
    level: float = DEFAULT_LEVEL

    def keys(
        self, condition: Condition, replicates: range, method: str | None = None
    ) -> np.ndarray:
        """Key data that depend on the seed, the condition's values and the replicate alone."""
        key = key_data(self.seed)
        for word in np.frombuffer(digest([condition, method])[:8], "<u4"):
            key = bits.derive(key, word)
        return bits.derive(key, np.array(replicates))

    def datasets(self, condition: Condition, replicates: range) -> list[Dataset]:
        """Each replicate's data and true values."""
        keys = self.keys(condition, replicates)
        # A simulator may use NumPyro's handlers, whose stack all threads share.
        if next(iter(inspect.signature(self.simulate).parameters), None) == "rng":
            with numpyro_turn:
                return [
                    _checked(self.simulate(np.random.default_rng(k), **condition)) for k in keys
                ]
        with numpyro_turn:
            traced = trace_checked(
                "simulate, which is JAX unless its first argument is called rng,",
                lambda key: _checked(self.simulate(key, **condition)),
                key_shape(),
            )
        drawn = []
        for first in range(0, len(keys), _SIMULATED_AT_ONCE):
            args = traced, keys.take(range(first, first + _SIMULATED_AT_ONCE), axis=0, mode="clip")
            leaves, structure = jax.tree.flatten(to_host(compiled(_one_by_one, args)(*args)))
            drawn += [
                structure.unflatten([x[i, ...] for x in leaves]) for i in range(_SIMULATED_AT_ONCE)
            ]
        return drawn[: len(keys)]


@dataclass(frozen=True)
class Task:
    """One method on consecutive replicates of one condition."""

    condition: Condition
    method: str
    replicates: range

    @functools.cached_property
    def cell(self) -> str:
        """A name for the condition and method that is safe as a file name."""
        return digest([self.condition, self.method]).hex()[:16]


def conditions(grid: Any) -> list[Condition]:
    """Every combination of a dict of lists; or a list of conditions as it is."""
    if grid is None or isinstance(grid, Mapping):
        axes = {n: [v] if np.ndim(v) == 0 else list(v) for n, v in (grid or {}).items()}
        grid = [
            dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())
        ]
    if not grid or not all(isinstance(c, Mapping) and c.keys() == grid[0].keys() for c in grid):
        raise InputError(
            'grid must be like {"n": [30, 100]}, or a list of dicts with the same keys.'
        )
    if clashes := set(grid[0]) & set(RESERVED):
        raise InputError(
            f"grid uses {listing(clashes)}, which is a column of the results; rename it."
        )
    plain = [{name: _plain(name, value) for name, value in c.items()} for c in grid]
    for name in plain[0]:
        if len({type(c[name]) in (int, float) or type(c[name]) for c in plain}) > 1:
            raise InputError(f"grid[{name!r}] mixes kinds of value; use all numbers or all text.")
    if len({digest([c]) for c in plain}) < len(plain):
        raise InputError("grid repeats a condition, which would give the same data sets twice.")
    return plain


def estimate_columns(level: float) -> tuple[str, ...]:
    """The mean, the sd, and the interval's lower end, the median and its upper end."""
    return "mean", "sd", *quantiles_around(level)


def digest(parts: list[Any]) -> bytes:
    """1 and 1.0 are the same condition."""
    text = json.dumps(json.loads(json.dumps(parts), parse_int=float), sort_keys=True)
    return hashlib.sha256(text.encode()).digest()


def _plain(name: str, value: Any) -> Any:
    value = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(value, bool | int | float | str) or value != value:
        raise InputError(
            f"grid[{name!r}] has {value!r}. Use numbers or text, and look the rest up by name."
        )
    return value


def _checked(result: Any) -> Dataset:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise InputError(
            'simulate must return (data, truth), with truth a dict such as {"beta": beta}.'
        )
    return result[0], dict(result[1])


def _one_by_one(simulate: Traced, keys: Array) -> Tree:
    # Under vmap, a replicate's last digits could depend on its place in the batch.
    return jax.lax.map(lambda key: simulate(bits.as_key(key)), keys)
