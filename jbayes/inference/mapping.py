"""Applying a function of one draw to every draw, in compiled batches on all cores."""

import contextlib
import contextvars
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike

from jbayes.engine.storing import memory
from jbayes.errors import InputError, listing
from jbayes.model import checks
from jbayes.model.data import cast
from jbayes.model.target import each_chain
from jbayes.numerics import bits, resolution
from jbayes.numerics.devices import able_to, on_cpu
from jbayes.numerics.programs import compiled, precision
from jbayes.numerics.records import Array, Key, Tree, Values
from jbayes.numerics.threads import in_parallel
from jbayes.numerics.tracing import Traced, key_shape
from jbayes.numerics.work import largest_array
from jbayes.results.draws import Draws

_BATCH_ENTRIES = 2**20
_WIDEST = 4096
# The draws at which float32's results are compared with float64's.
_COMPARED = 128


class Estimate(NamedTuple):
    """A Monte Carlo estimate and its standard error. Both are numbers, or arrays of one shape."""

    value: Any
    se: Any

    def __float__(self) -> float:
        return float(self.value)

    def __str__(self) -> str:
        return f"{self.value:.6g} ± {self.se:.2g}" if np.ndim(self.value) == 0 else repr(self)


# The fit whose device and precision are followed.
_followed: contextvars.ContextVar[Draws | None] = contextvars.ContextVar("draws", default=None)


@contextlib.contextmanager
def following(draws: Draws) -> Iterator[None]:
    """Within it, a new `DrawMap` runs on the device that made these draws, and in their precision."""
    token = _followed.set(draws)
    try:
        yield
    finally:
        _followed.reset(token)


class DrawMap:
    """A traced `function(key, values, data)`, applied to values (*shape, draw).

    For a float32 fit it runs in float32, unless that is too coarse for the values, the data or the
    results.
    """

    def __init__(self, label: str, function: Callable[..., Tree], like: Values, data: Tree) -> None:
        self._label, self._function, self._like = label, function, like
        self.data = cast(data, np.float64)
        self.traced = self._trace(np.float64)
        self.size = sum(result.size for result in jax.tree.leaves(self.traced.program.results))
        fit = _followed.get()
        self._device, self._narrow = fit and fit.device, fit and fit.dtype == "float32"

    def __call__(self, values: Values, seed: np.ndarray | None = None, data: Tree = None) -> Tree:
        """The results, with draws last. `seed` is key data, and `data` replaces the traced data."""
        data = self.data if data is None else data
        with np.errstate(all="ignore"):
            results = self._in_float32(values, seed, data) if self._narrow else None
        return (
            self._run(self.traced, np.float64, values, seed, data) if results is None else results
        )

    def _trace(self, dtype: DTypeLike) -> Traced:
        like = {name: array[..., :0] for name, array in self._like.items()}
        shapes = {
            n: jax.ShapeDtypeStruct(a.shape[:-1], a.dtype) for n, a in cast(like, dtype).items()
        }
        with precision(dtype):
            return checks.trace_checked(
                self._label, self._function, key_shape(), shapes, cast(self.data, dtype)
            )

    def _in_float32(self, values: Values, seed: np.ndarray | None, data: Tree) -> Tree:
        step = max(next(iter(values.values())).shape[-1] // _COMPARED, 1)
        some = jax.tree.map(lambda x: x[..., ::step], values)
        if resolution.rounded_entries(data) or any(
            resolution.too_narrow(x).any() for x in some.values()
        ):
            return None
        results = self._run(
            self._trace(np.float32), np.float32, values, seed, cast(data, np.float32)
        )
        narrow = [x[..., ::step] for x in jax.tree.leaves(results)]
        wide = jax.tree.leaves(self._run(self.traced, np.float64, some, seed, data))
        # Random results differ between the two precisions, so only their spread is checked.
        lost = resolution.differs if seed is None else lambda _, x: resolution.too_narrow(x)
        return (
            None if any(lost(*pair).any() for pair in zip(narrow, wide, strict=True)) else results
        )

    def _run(
        self, traced: Traced, dtype: DTypeLike, values: Values, seed: np.ndarray | None, data: Tree
    ) -> Tree:
        device = able_to(dtype, self._device)
        count = next(iter(values.values())).shape[-1]
        if (needed := 8 * self.size * count) > 2**26 and needed > memory.memory_budget():
            raise InputError(
                f"{self._label} would fill {needed / 1e9:,.1f} GB; return fewer numbers."
            )
        fitting = max(
            _BATCH_ENTRIES * (1 if on_cpu(device) else 16) // largest_array(self.traced), 1
        )
        width = min(
            2 ** int(math.log2(fitting)), _WIDEST, max(2 ** math.ceil(math.log2(count)), 256)
        )
        keys = bits.derive(
            np.zeros(2, np.uint32) if seed is None else seed, np.arange(0, count, width)
        )
        with precision(dtype):
            shared = jax.device_put((traced, data), device)
        shapes = traced.program.results
        results = jax.tree.map(lambda s: np.empty((*s.shape, count), s.dtype), shapes)

        def job(number: int) -> None:
            first = number * width
            columns = np.minimum(np.arange(first, first + width), count - 1)
            batch = cast({name: array.take(columns, -1) for name, array in values.items()}, dtype)
            args = (*shared, keys[number], batch)
            parts = compiled(_apply, args, device=device, dtype=dtype)(*args)
            for whole, part in zip(*map(jax.tree.leaves, (results, parts)), strict=True):
                whole[..., first : first + width] = np.asarray(part)[..., : count - first]

        try:
            in_parallel(job, range(len(keys)))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            # JAX passes on an error in a callback as text.
            if not (said := str(error).partition("InputError: ")[2]):
                raise
            raise InputError(said.partition("\n")[0]) from error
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
        with following(draws):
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

    def named(key: Key, values: Values, data: Tree) -> Values:
        result = function(values, data) if needed > 1 else function(values)
        results = result if isinstance(result, Mapping) else {default_name: result}
        return {name: jax.numpy.asarray(value) for name, value in results.items()}

    return named


def _apply(function: Traced, data: Tree, key_data: Array, values: Values) -> Tree:
    keys = bits.split(bits.as_key(key_data), next(iter(values.values())).shape[-1])
    return each_chain(lambda key, one: function(key, one, data), keys, values)
