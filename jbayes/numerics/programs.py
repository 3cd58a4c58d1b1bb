"""A bounded cache of compiled programs, keyed on what they compute."""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from jbayes.numerics.records import Tree
from jbayes.numerics.threads import lapack_turns

CACHED_PROGRAMS = 96
CPU_OPTIONS = {
    # XLA otherwise leaves half of an AVX-512 register unused.
    "xla_cpu_prefer_vector_width": 512,
    # Each core has chains of its own, so sharing out one operation only adds waiting.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_multi_thread_eigen": False,
}

_cache: OrderedDict[Hashable, Future[Any]] = OrderedDict()
_lock = threading.Lock()


@contextlib.contextmanager
def precision(dtype: Any) -> Iterator[None]:
    """Trace in `dtype` throughout. Matrix products keep every bit of it, on a GPU too."""
    enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64  # JAX 0.7
    with enable_x64(np.dtype(dtype) == np.float64), jax.default_matmul_precision("highest"):
        yield


class Compiled:
    def __init__(self, program: Any, dtype: Any, turns: threading.Semaphore | None) -> None:
        self._program, self._dtype, self._turns = program, dtype, turns
        # The shapes and types of what a call returns.
        self.results = program.out_info

    def __call__(self, *args: Tree) -> Tree:
        with precision(self._dtype):
            if self._turns is None:
                return self._program(*jax.tree.leaves(args))
            with self._turns:
                return jax.block_until_ready(self._program(*jax.tree.leaves(args)))


def compiled(
    function: Callable[..., Tree],
    args: tuple[Tree, ...],
    *,
    device: Any = None,
    dtype: Any = np.float64,
    **constants: Hashable,
) -> Compiled:
    """`function(*args, **constants)` compiled for arguments shaped like `args`.

    `function` must be one of ours, defined at the top of a module; users' code comes in `args`, as
    `Traced` values. Threads that ask for the same program share one compilation.
    """
    device = device or default_device()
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
            program.set_result(_compile(bound, structure, shapes, device, dtype))
        except BaseException as error:
            with _lock:
                _cache.pop(key, None)
            program.set_exception(error)
    return program.result()


def default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def to_host(tree: Tree) -> Tree:
    return jax.tree.map(np.asarray, tree)


def _dtype(leaf: Any) -> Any:
    return leaf.dtype if hasattr(leaf, "dtype") else np.result_type(leaf)


def _compile(
    function: Callable[..., Tree], structure: Any, shapes: Any, device: Any, dtype: Any
) -> Compiled:
    newer = getattr(jax.sharding, "make_single_device_sharding", None)  # JAX 0.12
    sharding = (newer or jax.sharding.SingleDeviceSharding)(device)
    args = [jax.ShapeDtypeStruct(*shape, sharding=sharding) for shape in shapes]
    with precision(dtype):
        lowered = jax.jit(lambda *leaves: function(*structure.unflatten(leaves))).lower(*args)
        program = lowered.compile(CPU_OPTIONS if device.platform == "cpu" else None)
    turns = lapack_turns()
    return Compiled(program, dtype, turns if turns and "lapack_" in lowered.as_text() else None)
