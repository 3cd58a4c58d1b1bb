"""The supports of a PyMC model's free variables, with PyMC's own transforms."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from pymc.logprob import transforms

from jbayes.errors import InputError
from jbayes.model import supports
from jbayes.model.circular import circular
from jbayes.model.pymc_bridge.cutting import Key
from jbayes.model.pymc_bridge.graph import Graph
from jbayes.model.pymc_bridge.program import Program
from jbayes.model.space import Dependent
from jbayes.model.supports import Support
from jbayes.numerics.records import Array, Tree, Values, static
from jbayes.numerics.tracing import Traced, trace

# The inputs of the graph, for values of variables and data.
Binding = Callable[[Values, Tree], dict[Key, Array]]


class Outline(Support):
    """The size and kind of a `Transformed` support."""

    free_shape: tuple[int, ...] = static()
    label: str = static()
    # Finite where the transform has a bound.
    ends: tuple[float, float] | None = static()

    @property
    def size(self) -> int:
        return math.prod(self.free_shape)

    @property
    def bounds(self) -> tuple[float, float] | None:
        return self.ends

    def __str__(self) -> str:
        return self._describe(self.label)


class Transformed(Support):
    """Through any PyMC transform, whose bounds the data and earlier parameters may move."""

    backward: Traced
    forward: Traced
    given: tuple[Values, Tree]

    def constrain(self, free: Array) -> tuple[Array, Array]:
        return self.backward(free, *self.given)

    def unconstrain(self, value: Array) -> Array:
        free = self.forward(jnp.asarray(value, float), *self.given)
        # PyMC maps a vector that is off the simplex, say, to one that is on it.
        error = abs(self.constrain(free)[0] - value)
        slack = jnp.finfo(free.dtype).eps ** 0.5 * abs(value).max()
        return jnp.where((error <= slack).all(), free, jnp.nan)


def support_of(
    graph: Graph, name: str, shape: tuple[int, ...], bind: Binding, given: Mapping[Key, Array]
) -> Support:
    """jbayes' own support where that has the same transform. `given` holds the earlier variables."""
    node = graph.nodes[name]
    kind, ends = type(node.transform), None
    if node.transform is None:
        return supports.real(*shape)
    if kind is transforms.LogTransform:
        return supports.positive(*shape)
    if kind is transforms.LogOddsTransform:
        return supports.interval(0, 1, *shape)
    if kind is transforms.CircularTransform:
        return circular(*shape)
    if isinstance(node.transform, transforms.IntervalTransform):
        low, high = graph.once(("bounds", name), lambda: _fixed_bounds(graph, name))
        known = low is not None and high is not None
        if known and not np.all(low < high):
            raise InputError(f"The lower bound of {name} must be below its upper bound.")
        if known and not (np.ptp(np.isinf(low) * 1) or np.ptp(np.isinf(high) * 1)):
            return supports.interval(low, high, *shape) if shape else supports.interval(low, high)
        is_open = [end is not None and bool(np.isinf(end).all()) for end in (low, high)]
        ends = -math.inf if is_open[0] else 0.0, math.inf if is_open[1] else 1.0
    program = graph.once(("transform", name), lambda: _program(graph, name))
    value = {("value", name): jnp.zeros(shape)}
    free_shape = np.shape(program([f"{name}'s transform"], {**given, **value}).popitem()[1])
    like = Outline(shape, free_shape, node.transform.name, ends)
    return Dependent(shape, like, functools.partial(_resolved, program, name, like, bind))


def _fixed_bounds(graph: Graph, name: str) -> list[np.ndarray | None]:
    """None for a bound that depends on an input of the graph."""
    node, found = graph.nodes[name], []
    ends = node.transform.args_fn(*node.law.owner.inputs)
    for end, default in zip(ends, (-np.inf, np.inf), strict=True):
        end = pt.as_tensor(default if end is None else end)
        value = None if graph.inputs_of(end) else Program({name: end}, {})([name], {})[name]
        if value is not None:
            value = np.asarray(value, float)
            value = value.ravel()[0] if value.size == 1 else value
        found.append(value)
    return found


def _program(graph: Graph, name: str) -> Program:
    node = graph.nodes[name]
    transform, inputs = node.transform, node.law.owner.inputs
    forward = transform.forward(node.value, *inputs)
    free = forward.type(name="free")
    log_jacobian = pt.sum(transform.log_jac_det(free, *inputs))
    outputs = {f"{name}'s transform": forward, f"{name}'s Jacobian": log_jacobian}
    return graph.program({name: transform.backward(free, *inputs), **outputs}, free)


def _resolved(
    program: Program, name: str, like: Outline, bind: Binding, values: Values, data: Tree
) -> Transformed:
    def backward(free: Array, values: Values, data: Tree) -> tuple[Array, ...]:
        given: dict[Any, Array] = {**bind(values, data), "free": free.reshape(like.free_shape)}
        found = program([name, f"{name}'s Jacobian"], given)
        return tuple(jnp.asarray(x, float) for x in found.values())

    def forward(value: Array, values: Values, data: Tree) -> Array:
        given = bind({**values, name: value}, data)
        return program([f"{name}'s transform"], given).popitem()[1].ravel()

    given = {other: x for other, x in values.items() if other != name}, data
    free, value = (jax.ShapeDtypeStruct(shape, like.dtype) for shape in ((like.size,), like.shape))
    return Transformed(
        like.shape, trace(backward, free, *given), trace(forward, value, *given), given
    )
