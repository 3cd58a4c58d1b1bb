"""Applying a function of one draw to every draw, in compiled batches on all cores."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jbayes.engine import store
from jbayes.errors import InputError, listing
from jbayes.model import checks
from jbayes.model.data import cast
from jbayes.model.target import each_chain
from jbayes.numerics import bits
from jbayes.numerics.programs import compiled
from jbayes.numerics.records import Array, Tree, Values
from jbayes.numerics.threads import in_parallel
from jbayes.numerics.tracing import Traced, key_shape
from jbayes.results.draws import Draws

_BATCH_ENTRIES = 2**20
_WIDEST = 4096


class Estimate(NamedTuple):
    """A Monte Carlo estimate and its standard error. Both are numbers, or arrays of one shape."""

    value: Any
    se: Any

    def __float__(self) -> float:
        return float(self.value)

    def __str__(self) -> str:
        return f"{self.value:.6g} ± {self.se:.2g}" if np.ndim(self.value) == 0 else repr(self)


class DrawMap:
    """A traced `function(key, values, data)`. The values it is applied to have draws last."""

    def __init__(self, label: str, function: Callable[..., Tree], like: Values, data: Tree) -> None:
        shapes = {
            n: jax.ShapeDtypeStruct(a.shape[:-1], a.dtype)
            for n, a in cast(like, np.float64).items()
        }
        self.data = cast(data, np.float64)
        self.traced = checks.trace_checked(label, function, key_shape(), shapes, self.data)
        self.size = sum(result.size for result in jax.tree.leaves(self.traced.program.results))
        self._label = label

    def __call__(self, values: Values, seed: np.ndarray | None = None, data: Tree = None) -> Tree:
        """The results, with draws last. `seed` is key data, and `data` replaces the traced data."""
        count = next(iter(values.values())).shape[-1]
        if (needed := 8 * self.size * count) > 2**26 and needed > store.memory_budget():
            raise InputError(
                f"{self._label} would fill {needed / 1e9:,.1f} GB; return fewer numbers."
            )
        fitting = max(_BATCH_ENTRIES // self.traced.program.largest_array(), 1)
        width = min(
            2 ** int(math.log2(fitting)), _WIDEST, max(2 ** math.ceil(math.log2(count)), 256)
        )
        keys = bits.derive(
            np.zeros(2, np.uint32) if seed is None else seed, np.arange(0, count, width)
        )
        shared = jax.device_put((self.traced, self.data if data is None else data))
        shapes = self.traced.program.results
        results = jax.tree.map(lambda s: np.empty((*s.shape, count), s.dtype), shapes)

        def job(number: int) -> None:
            first = number * width
            columns = np.minimum(np.arange(first, first + width), count - 1)
            batch = cast(
                {name: array.take(columns, -1) for name, array in values.items()}, np.float64
            )
            args = (*shared, keys[number], batch)
            parts = compiled(_apply, args)(*args)
            for whole, part in zip(*map(jax.tree.leaves, (results, parts)), strict=True):
                whole[..., first : first + width] = np.asarray(part)[..., : count - first]

        in_parallel(job, range(len(keys)))
        return results


def over_draws(
    label: str,
    function: Callable[..., Tree],
    draws: Draws,
    data: Tree,
    seed: np.ndarray | None = None,
    most: float = math.inf,
    check: Callable[[DrawMap], None] | None = None,
) -> tuple[Tree, int]:
    """Results in the layout of `Draws`, and the thinning that kept them within `most` numbers."""
    if not draws.values:
        raise InputError(f"{label} needs draws, and none were stored. Sample again without keep.")
    try:
        mapped = DrawMap(label, function, flattened(draws.thinned(draws.length)), data)
    except InputError as error:
        cause = error.__cause__
        if isinstance(cause, KeyError) and (unstored := set(cause.args) & set(draws.running)):
            message = (
                f"This needs the draws of {listing(unstored)}. Sample again, and name it in keep."
            )
            raise InputError(message) from error
        raise
    if check is not None:
        check(mapped)
    step = max(math.ceil(mapped.size * draws.chains * draws.length / most), 1)
    results = mapped(flattened(draws.thinned(step)), seed)
    return jax.tree.map(lambda x: x.reshape(1, *x.shape[:-1], -1, draws.chains), results), step


def flattened(draws: Draws) -> dict[str, np.ndarray]:
    """The first data set's values, with draws and chains on one last axis."""
    return {name: array[0].reshape(*array.shape[1:-2], -1) for name, array in draws.values.items()}


def of_draw(label: str, function: Any, default_name: str = "value") -> Callable[..., Values]:
    """A user's `function(p)` or `function(p, data)` in the form that `DrawMap` takes."""
    if not callable(function):
        raise InputError(f'{label} must be a function, such as lambda p: p["a"] / p["b"].')
    parameters = inspect.signature(function).parameters.values()
    needed = sum(p.default is p.empty and p.kind != p.VAR_KEYWORD for p in parameters)

    def named(key: Array, values: Values, data: Tree) -> Values:
        result = function(values, data) if needed > 1 else function(values)
        results = result if isinstance(result, Mapping) else {default_name: result}
        return {name: jax.numpy.asarray(value) for name, value in results.items()}

    return named


def _apply(function: Traced, data: Tree, key_data: Array, values: Values) -> Tree:
    keys = bits.split(bits.as_key(key_data), next(iter(values.values())).shape[-1])
    return each_chain(lambda key, one: function(key, one, data), keys, values)
