"""Finding indices in the data that run past an array's end, which JAX would clamp or drop."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jbayes.numerics.records import Array, Tree
from jbayes.numerics.tracing import Traced

# Computes a value that depends on the data alone. None stands for any other value.
Source = Callable[[], Array] | None


def out_of_bounds(label: str, function: Traced, datasets: Tree) -> dict[int, str]:
    """A sentence for each data set with such an index. The data are the function's last argument.

    `datasets` has a leading axis of data sets. `get` with an explicit `mode` is left alone,
    and so are negative indices, by which `segment_sum` marks padding.
    """
    jaxpr, leaves = function.program.jaxpr, jax.tree.leaves(datasets)
    count, faults = len(leaves[0]) if leaves else 1, {}
    lengths: list[np.ndarray] = []

    def indices(_: Array, *data: Array) -> list[Array]:
        moving = [None] * (len(jaxpr.invars) - len(data))
        given = [*map(_known, function.captured), *moving, *map(_known, data)]
        found = list(_lookups(jaxpr, given, []))
        lengths.extend(length for _, length in found)
        return [source() for source, _ in found]

    if not _has_lookup(jaxpr):
        return {}
    for found, length in zip(jax.vmap(indices)(np.zeros(count), *leaves), lengths, strict=True):
        entries = np.asarray(found).reshape(count, -1, len(length))
        outside = entries >= length
        for dataset in np.flatnonzero(outside.any(axis=(1, 2))):
            row, axis = np.argwhere(outside[dataset])[0]
            index = entries[dataset, row, axis]
            faults[int(dataset)] = (
                f"{label} uses entry {index} of an axis of "
                f"length {length[axis]}. Indices count from 0, so subtract 1 from codes that start "
                "at 1. Pad with a valid index and a mask."
            )
    return faults


def _known(value: Array) -> Source:
    return lambda: value


def _inner(equation: Any) -> Any:
    return equation.params["jaxpr"] if equation.primitive.name in ("jit", "pjit") else None


def _is_lookup(equation: Any) -> bool:
    name, unchecked = equation.primitive.name, jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS
    return name.startswith("scatter") or (name == "gather" and equation.params["mode"] == unchecked)


def _lengths(equation: Any) -> np.ndarray:
    """The lengths of the axes that a lookup's indices run along."""
    numbers = equation.params["dimension_numbers"]
    axes = getattr(numbers, "start_index_map", None) or numbers.scatter_dims_to_operand_dims
    return np.array(equation.invars[0].aval.shape)[list(axes)]


def _has_lookup(jaxpr: Any) -> bool:
    return any(_is_lookup(e) or (_inner(e) and _has_lookup(_inner(e).jaxpr)) for e in jaxpr.eqns)


def _lookups(jaxpr: Any, given: list[Source], results: list[Source]) -> Iterator[tuple[Any, Any]]:
    """Each lookup's indices and the lengths that bound them. The outputs go to `results`."""
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))

    def read(v: Any) -> Source:
        return _known(np.asarray(v.val, v.aval.dtype)) if isinstance(v, core.Literal) else known[v]

    for equation in jaxpr.eqns:
        inputs, outputs = [read(v) for v in equation.invars], list[Source]()
        if _is_lookup(equation) and inputs[1] and equation.invars[1].aval.size:
            yield inputs[1], _lengths(equation)
        if inner := _inner(equation):
            yield from _lookups(inner.jaxpr, [*map(_known, inner.consts), *inputs], outputs)
        elif all(inputs) and not equation.primitive.multiple_results:
            outputs = [functools.cache(functools.partial(_apply, equation, inputs))]
        known.update(zip(equation.outvars, outputs or [None] * len(equation.outvars), strict=True))
    results.extend(read(v) for v in jaxpr.outvars)


def _apply(equation: Any, inputs: list[Any]) -> Array:
    return equation.primitive.bind(*(source() for source in inputs), **equation.params)
