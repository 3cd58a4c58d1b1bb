"""A bounded cache of compiled programs, keyed on what they compute."""

import contextlib
import contextvars
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from jbayes.numerics import compat
from jbayes.numerics.compat import Jaxpr
from jbayes.numerics.devices import Device, able_to
from jbayes.numerics.records import Tree
from jbayes.numerics.threads import lapack_turns, refuse_if_forked

CACHED_PROGRAMS = 128

_cache: OrderedDict[Hashable, Future[Any]] = OrderedDict()
_lock = threading.Lock()
# The device of the program that this thread is tracing, if it is one of ours.
compiling_for: contextvars.ContextVar[Any] = contextvars.ContextVar("device", default=None)


@contextlib.contextmanager
def precision(dtype: DTypeLike) -> Iterator[None]:
    """Trace in `dtype` throughout. Matrix products keep every bit of it, on a GPU too."""
    with compat.enable_x64(np.dtype(dtype) == np.float64), jax.default_matmul_precision("highest"):
        yield


class Compiled:
    def __init__(self, lowered: Any, jaxpr: Jaxpr, device: Device, dtype: DTypeLike) -> None:
        self.jaxpr = jaxpr
        self.executable, self._dtype = compat.compile_tuned(lowered, device), dtype
        turns = lapack_turns()
        self._turns = turns if turns and "lapack_" in lowered.as_text() else None
        # The shapes and types of what a call returns.
        self.results = self.executable.out_info

    def __call__(self, *args: Tree) -> Tree:
        with precision(self._dtype):
            if self._turns is None:
                return self.executable(*jax.tree.leaves(args))
            with self._turns:
                return jax.block_until_ready(self.executable(*jax.tree.leaves(args)))

    @functools.cached_property
    def working_bytes(self) -> int:
        """The device memory that a call needs beyond its arguments."""
        use = self.executable.memory_analysis()
        return use.output_size_in_bytes + use.temp_size_in_bytes - use.alias_size_in_bytes


def compiled(
    function: Callable[..., Tree],
    args: tuple[Tree, ...],
    *,
    device: Device | None = None,
    dtype: DTypeLike = np.float64,
    donates_last: bool = False,
    **constants: Hashable,
) -> Compiled:
    """`function(*args, **constants)` compiled for arguments shaped like `args`.

    `function` must be one of ours, defined at the top of a module; users' code comes in `args`, as
    `Traced` values. Threads that ask for the same program share one compilation. With
    `donates_last`, a call may write its results over the last argument.
    """
    refuse_if_forked()
    device = device or able_to(dtype)
    leaves, structure = jax.tree.flatten(args)
    shapes = tuple((getattr(leaf, "shape", ()), _dtype(leaf)) for leaf in leaves)
    key = (function, structure, shapes, device, np.dtype(dtype), tuple(constants.items()))
    with _lock:
        known = key in _cache
        program = _cache.setdefault(key, Future())
        _cache.move_to_end(key)
        if len(_cache) > CACHED_PROGRAMS:
            _cache.popitem(last=False)
    if not known:
        try:
            bound = functools.partial(function, **constants)
            lowered, jaxpr = _lower(bound, structure, shapes, device, dtype, donates_last)
            program.set_result(Compiled(lowered, jaxpr, device, dtype))
        except BaseException as error:
            with _lock:
                _cache.pop(key, None)
            program.set_exception(error)
    return program.result()


def to_host(tree: Tree) -> Tree:
    return jax.tree.map(np.asarray, tree)


def shapes_of(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def bytes_of(tree: Tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _dtype(leaf: Any) -> Any:
    return leaf.dtype if hasattr(leaf, "dtype") else np.result_type(leaf)


def _lower(
    function: Callable[..., Tree],
    structure: Any,
    shapes: Any,
    device: Device,
    dtype: DTypeLike,
    donates_last: bool,
) -> Any:
    args = [jax.ShapeDtypeStruct(*shape, sharding=compat.sharding_on(device)) for shape in shapes]
    count = structure.children()[-1].num_leaves if donates_last else 0
    flat = jax.jit(
        lambda *leaves: function(*structure.unflatten(leaves)),
        donate_argnums=tuple(range(len(args) - count, len(args))),
    )
    token = compiling_for.set(device)
    try:
        with precision(dtype):
            traced = flat.trace(*args)
            return traced.lower(), traced.jaxpr.jaxpr
    finally:
        compiling_for.reset(token)
