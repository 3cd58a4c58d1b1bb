"""Other data for a PyMC model, and the lengths of its dims that follow from them."""

from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jbayes.errors import InputError, known_names, whole_number
from jbayes.model.data import as_arrays
from jbayes.model.pymc_bridge.cutting import Inputs, Key
from jbayes.model.pymc_bridge.graph import Graph
from jbayes.model.pymc_bridge.operations import widened
from jbayes.numerics.records import Array, Tree, Values


def bound(graph: Graph, inputs: Inputs, values: Values, data: Tree) -> dict[Key, Array]:
    """The graph's inputs. Data that `data` lacks are fixed, and observed variables are as observed."""
    given: dict[Key, Array] = {("length", d): np.asarray(n) for d, n in inputs.lengths.items()}
    for name, x in inputs.data.items():
        given["data", name] = widened(data[name]) if name in data else x
    given |= {("value", n): x for n, x in graph.observed(graph.observations, given).items()}
    # A stored Deterministic is not an input: it is computed again from these data.
    return given | {("value", n): jnp.asarray(values[n], float) for n in graph.free if n in values}


def replaced(graph: Graph, old: Inputs, new: Any, argument: str) -> tuple[Inputs, set[str]]:
    """The inputs with some data or coords replaced, and the names of the data that were given."""
    if hasattr(new, "columns"):
        new = {column: new[column] for column in new.columns}
    if not isinstance(new, Mapping):
        raise InputError(
            f'{argument} must be a dict of the model\'s data, such as {{"x": [1, 2]}}.'
        )
    try:
        known_names(argument, new, {**old.data, **graph.sources, **old.lengths})
    except InputError as error:
        raise InputError(f"{error} {graph.advice}") from None
    data: dict[str, np.ndarray] = {}
    for name in sorted(new.keys() & {**old.data, **graph.sources}, key=graph.sources.__contains__):
        entry = graph.sources.get(name, name)
        if entry in data and new[entry] is not old.data[entry]:
            raise InputError(f"{argument} names both {name} and {entry}, which are the same array.")
        data[entry] = _converted(graph, entry, old.data[entry], new[name], f"{argument}[{name!r}]")
    lengths, coords = dict[str, int](), dict(old.coords)
    for dim in new.keys() - {**old.data, **graph.sources}:
        labelled = np.ndim(new[dim]) > 0
        lengths[dim] = len(new[dim]) if labelled else whole_number(f"{argument}[{dim!r}]", new[dim])
        coords[dim] = tuple(new[dim]) if labelled else range(lengths[dim])
    for name, x in data.items():
        for dim, length in zip(dims_of(graph, name), x.shape, strict=True):
            if dim and lengths.setdefault(dim, length) != length:
                raise InputError(f"{argument} gives {dim} the lengths {lengths[dim]} and {length}.")
    coords = {dim: c for dim, c in coords.items() if len(c) == lengths.get(dim, len(c))}
    return Inputs(old.data | data, old.lengths | lengths, coords), set(data)


def with_room(
    graph: Graph, old: Inputs, new: Inputs, passed: Collection[str]
) -> tuple[Inputs, set[str]]:
    """Gives observations that were not passed as many rows as their predictors have now.

    Also returns the data that do not go with the new rows: those, and others of a changed dim.
    """
    data, lengths = dict(new.data), dict(new.lengths)
    for name, entry in graph.sources.items():
        if entry in passed:
            continue
        read = {n for role, n in graph.inputs_of(graph.nodes[name].law) if role == "data"}
        moves = {
            pair
            for n in read.intersection(passed)
            for pair in zip(old.data[n].shape, new.data[n].shape, strict=True)
            if pair[0] != pair[1]
        }
        shape = list(old.data[entry].shape)
        for axis, dim in enumerate(dims_of(graph, entry)):
            choices = {after for before, after in moves if before == shape[axis]}
            if dim and new.lengths.get(dim, shape[axis]) != shape[axis]:
                choices = {new.lengths[dim]}
            if len(choices) > 1:
                raise InputError(f"The data in new that predict {name} have different lengths.")
            shape[axis] = min(choices, default=shape[axis])
            lengths |= {dim: shape[axis]} if dim else {}
        if tuple(shape) != old.data[entry].shape:
            data[entry] = np.zeros(shape, old.data[entry].dtype)
    unfit = {name for name, x in data.items() if x is not new.data[name]}
    for name, x in data.items():
        if any(lengths.get(d, n) != n for d, n in zip(dims_of(graph, name), x.shape, strict=True)):
            unfit.add(name)
    return Inputs(data, lengths, new.coords), unfit


def dims_of(graph: Graph, entry: str) -> tuple[Any, ...]:
    """Of an entry of the data: its own, or those of the variable that observes it. None is unnamed."""
    names = [entry, *(name for name, source in graph.sources.items() if source == entry)]
    named = [graph.dims[name] for name in names if name in graph.dims]
    return named[0] if named else (None,) * graph.initial.data[entry].ndim


def _converted(graph: Graph, entry: str, old: np.ndarray, value: Any, label: str) -> np.ndarray:
    if value is old:
        return old
    array = as_arrays(value, label)
    if getattr(array, "ndim", None) != old.ndim:
        raise InputError(f"{label} must be an array with {old.ndim} axes, as in the PyMC model.")
    observers = [graph.nodes[name].law for name, source in graph.sources.items() if source == entry]
    is_whole = old.dtype.kind != "f" or any("float" not in law.dtype for law in observers)
    if is_whole and not (np.isfinite(array) & (array == np.round(array))).all():
        raise InputError(f"{label} must hold whole numbers, as it does in the PyMC model.")
    if old.dtype.kind == "b" and not np.isin(array, (0, 1)).all():
        raise InputError(f"{label} must hold True and False, as it does in the PyMC model.")
    return as_arrays(np.asarray(array, old.dtype))
