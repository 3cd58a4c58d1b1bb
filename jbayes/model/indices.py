"""Finding indices that JAX would silently clamp, drop or wrap round."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from jbayes.model.lookups import Guard, Origin, Report, has_lookup
from jbayes.numerics import compat
from jbayes.numerics.compat import Jaxpr
from jbayes.numerics.programs import compiled, to_host
from jbayes.numerics.records import Array, Key, Tree
from jbayes.numerics.tracing import Program, Traced

_BLOCK_ENTRIES = 2**20
_WIDEST = 256
# A faulty index is allowed if a mask keeps it from affecting the results at so many random
# parameters.
_TRIALS = 32

# For each array that a function captured, whether it counts as data.
Flags = tuple[bool, ...]


def out_of_bounds(
    label: str, function: Traced, datasets: Tree, codes: Sequence[Array] = ()
) -> dict[int, str]:
    """A sentence for each data set with such an index. The data are the function's last argument.

    `datasets` has a leading axis of data sets. An index is faulty if it is past either end of its
    axis, or is negative and comes from the data. `get` with a `mode` may run past the end, and an
    index that follows a parameter is not known here. Captured arrays among `codes` count as data.
    """
    captured = tuple(any(np.array_equal(c, x) for x in codes) for c in function.captured)
    if _guarded(function.program, captured, Report.ALL) is None:
        return {}
    faults = {}
    for first, count, run in _blocks(function, jax.tree.leaves(datasets)):
        errors = run(_errors, captured=captured, report=Report.ALL)
        if not (failed := _failed(errors)).any():
            continue
        unmaskable = _failed(run(_errors, captured=captured, report=Report.UNMASKABLE))
        failed &= unmaskable | ~run(_is_masked, captured=captured)
        for row in np.flatnonzero(failed[:count]).tolist():
            fault = jax.tree.map(lambda x, row=row: x[row], errors).get().partition(" (")[0]
            faults[first + row] = f"{label} uses {fault}. {_advice(fault)}"
    return faults


def _failed(errors: checkify.Error) -> np.ndarray:
    return np.any([leaf for leaf in jax.tree.leaves(errors) if leaf.dtype == bool], axis=0)


def _advice(fault: str) -> str:
    if "-" in fault:
        return (
            "A negative index counts from the end, and pandas codes a missing category as -1. Drop "
            "those rows, or give them a level. To count from the end, write index % length."
        )
    return (
        "Indices count from 0, so subtract 1 from codes that start at 1. "
        "Pad with a valid index and a mask. To predict for a new group, its effects need a longer "
        "axis and redraw=."
    )


def _blocks(function: Traced, leaves: list[Array]) -> Iterator[tuple[int, int, Any]]:
    """Data sets go in blocks of one width, so that another number of them compiles nothing."""
    total = len(leaves[0]) if leaves else 1
    size = max(sum(leaf.size for leaf in leaves) // total, 1)
    width = 1 if total == 1 else int(np.clip(_BLOCK_ENTRIES // size, 1, _WIDEST))
    inputs = function.program.jaxpr.invars[::-1]
    types = [v.aval.dtype for v in inputs[: len(leaves)]][::-1]
    for first in range(0, total, width):
        rows = np.minimum(np.arange(first, first + width, dtype=np.int32), total - 1)
        part = slice(first, first + 1) if width == 1 else rows
        block = [np.asarray(x[part], dtype) for x, dtype in zip(leaves, types, strict=True)]
        yield first, min(width, total - first), functools.partial(_run, (function, rows, block))


def _run(args: tuple[Tree, ...], step: Callable[..., Tree], **constants: Any) -> Tree:
    return to_host(compiled(step, args, dtype=jnp.result_type(float), **constants)(*args))


@functools.lru_cache(maxsize=64)
def _guarded(program: Program, captured: Flags, report: Report) -> Any:
    if not has_lookup(program.jaxpr):
        return None
    guard, entries = Guard(report), program.arguments.children()[-1].num_leaves
    origins = [Origin.DATA if is_data else Origin.CODE for is_data in captured]
    origins += [Origin.PARAMETERS] * (program.arguments.num_leaves - entries)
    jaxpr = guard.rewrite(program.jaxpr, origins + [Origin.DATA] * entries)[0]
    return jaxpr if guard.count else None


def _errors(
    function: Traced, rows: Array, block: list[Array], captured: Flags, report: Report
) -> checkify.Error:
    """The results are not used, so XLA keeps only what the indices need."""

    def one(row: tuple[Array, list[Array]]) -> None:
        _evaluate(_guarded(function.program, captured, report), function, None, row[1])

    return jax.lax.map(checkify.checkify(one), (rows, block))[0]


def _is_masked(function: Traced, rows: Array, block: list[Array], captured: Flags) -> Array:
    """Whether the results stay as they are when each faulty index picks another entry."""
    jaxprs = function.program.jaxpr, _guarded(function.program, captured, Report.NONE)

    def same(data: list[Array], key: Key) -> Array:
        pairs = zip(*(_evaluate(jaxpr, function, key, data) for jaxpr in jaxprs), strict=True)
        close = [(jnp.isfinite(a) & jnp.isclose(a, b, 1e-12, 0)).all() for a, b in pairs]
        return jnp.array(close).all()

    def one(row: tuple[Array, list[Array]]) -> Array:
        keys = jax.random.split(jax.random.key(0, impl="threefry2x32"), _TRIALS)
        return jax.lax.map(functools.partial(same, row[1]), keys).all()

    return jax.lax.map(one, (rows, block))


def _evaluate(jaxpr: Jaxpr, function: Traced, key: Key | None, data: list[Array]) -> list[Array]:
    """The results at random parameters, or without a key at zeros."""
    values = []
    for number, variable in enumerate(jaxpr.invars[: len(jaxpr.invars) - len(data)]):
        shape, dtype = variable.aval.shape, variable.aval.dtype
        if key is None:
            values.append(jnp.zeros(shape, dtype))
        elif jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
            values.append(jax.random.split(key, shape))
        else:
            uniform = jax.random.uniform(jax.random.fold_in(key, number), shape, float, 0.1, 0.9)
            values.append((uniform if dtype.kind == "f" else uniform > 0.5).astype(dtype))
    return compat.evaluate_jaxpr(jaxpr, function.captured, *values, *data)
