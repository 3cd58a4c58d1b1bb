"""Copying a PyMC model's graph, with an input in the place of each variable and datum."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.transforms import _default_transform
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.type import RandomType

from jbayes.errors import InputError
from jbayes.model.data import as_arrays
from jbayes.model.pymc_bridge.rewrites import kind_of

# An input of the graph: ("value", a variable), ("data", an array) or ("length", a dim).
Key = tuple[str, str]


class Inputs(NamedTuple):
    """What a graph is evaluated at, besides the values of its variables."""

    data: dict[str, np.ndarray]
    lengths: dict[str, int]
    coords: dict[str, Any]


class Node(NamedTuple):
    """A free or observed variable."""

    # Its distribution, given the inputs of the graph.
    law: Variable
    # The input that stands for it in the laws of others.
    value: Variable
    parents: frozenset[str]
    transform: Any
    # Whether the transform restricts the distribution, as `ordered` does.
    is_restricted: bool


class Cutter:
    """The copies share nothing with the model that its user could change."""

    def __init__(self, model: pm.Model, names: Mapping[Variable, str]) -> None:
        self._model, self._names = model, names
        self.keys: dict[Variable, Key] = {}
        self.inputs = Inputs({}, {}, {d: c for d, c in model.coords.items() if c is not None})
        self._copies: dict[Any, Any] = {}
        for x, name in names.items():
            if isinstance(x, SharedVariable) and isinstance(x.type, pt.TensorType):
                self._copies[x] = self._input(x.type, "data", name)
                self.inputs.data[name] = as_arrays(x.get_value(), name)
        for dim, x in model.dim_lengths.items():
            if isinstance(x, SharedVariable) and x not in self._copies:
                self._copies[x] = self._input(x.type, "length", dim)
                self.inputs.lengths[dim] = int(x.get_value())
        for rv in model.basic_RVs:
            kind = _of_any_length(rv) if self._is_resizable(rv) else rv.type
            self._copies[rv] = self._input(kind, "value", names[rv])
        self._laws = {rv: self._law(rv) for rv in model.basic_RVs}
        self.order: list[Variable] = []
        while waiting := [rv for rv in model.basic_RVs if rv not in self.order]:
            done = {names[rv] for rv in self.order}
            self.order.append(next(rv for rv in waiting if self._parents(rv) <= done))

    def node(self, rv: Variable) -> Node:
        transform = self._model.rvs_to_transforms[rv] if rv in self._model.free_RVs else None
        restricted = transform is not None and not _is_default(transform, rv)
        return Node(self._laws[rv], self._copies[rv], self._parents(rv), transform, restricted)

    def observation(self, rv: Variable) -> Variable:
        """An observed array joins the data, under its variable's name."""
        value, name = self._model.rvs_to_values[rv], self._names[rv]
        if not isinstance(value, pt.TensorConstant):
            return self.cut(value)
        self.inputs.data[name] = as_arrays(value.data, name)
        return self._input(self._copies[rv].type, "data", name)

    def cut(self, x: Variable) -> Variable:
        waiting = [x]
        while waiting:
            last = waiting[-1]
            if last in self._copies:
                waiting.pop()
            elif last.owner is None:
                self._copies[last] = _as_it_is_now(last)
            elif missing := [each for each in last.owner.inputs if each not in self._copies]:
                waiting += missing
            else:
                self._copies[last] = self._copied(last)
        return self._copies[x]

    def _copied(self, x: Variable) -> Variable:
        node = x.owner
        if node not in self._copies:
            inputs = [self.cut(each) for each in node.inputs]
            self._copies[node] = node.clone_with_new_inputs(inputs, strict=False)
        return self._copies[node].outputs[x.index]

    def _law(self, rv: Variable) -> Variable:
        law, value = self._copied(rv), self._copies[rv]
        if value.type != rv.type:
            law = change_dist_size(law, tuple(value.shape)[: rv.ndim - rv.owner.op.ndim_supp])
        law.name = self._names[rv]
        return law

    def _is_resizable(self, rv: Variable) -> bool:
        """Whether PyMC took the variable's shape from an observed array, which may be replaced."""
        value = self._model.rvs_to_values[rv]
        return (
            isinstance(value, pt.TensorConstant)
            and rv.type.shape == value.data.shape
            and isinstance(getattr(rv.owner.op, "ndim_supp", None), int)
            and sum(other.owner is rv.owner for other in self._model.basic_RVs) == 1
            and _can_change_size(rv)
        )

    def _parents(self, rv: Variable) -> frozenset[str]:
        keys = [self.keys[x] for x in graph_inputs([self._laws[rv]]) if x in self.keys]
        return frozenset(name for kind, name in keys if kind == "value") - {self._names[rv]}

    def _input(self, kind: pt.TensorType, role: str, name: str) -> Variable:
        x = kind(name=name)
        self.keys[x] = role, name
        return x


def _of_any_length(rv: Variable) -> pt.TensorType:
    rows = rv.ndim - rv.owner.op.ndim_supp
    shape = [None if axis < rows and n != 1 else n for axis, n in enumerate(rv.type.shape)]
    return rv.type.clone(shape=shape)


def _can_change_size(rv: Variable) -> bool:
    try:
        return (
            change_dist_size(rv, rv.type.shape[: rv.ndim - rv.owner.op.ndim_supp]).ndim == rv.ndim
        )
    except (NotImplementedError, TypeError, ValueError):
        return False


def _as_it_is_now(x: Variable) -> Variable:
    """A constant may be a view of the user's array, and a shared variable may be set again."""
    if isinstance(x.type, RandomType):
        return x.type()
    if isinstance(x, SharedVariable):
        return x.type.make_constant(x.get_value())
    if isinstance(x, pt.TensorConstant) and x.data.ndim:
        return x.type.make_constant(x.data.copy())
    if not isinstance(x, Constant):
        raise InputError(f"The model uses {x}, which is neither one of its variables nor pm.Data.")
    return x


def uncast(x: Variable) -> Variable:
    while x.owner and kind_of(x.owner) in ("Cast", "Identity", "SpecifyShape", "ViewOp"):
        x = x.owner.inputs[0]
    return x


def _is_default(transform: Any, rv: Variable) -> bool:
    with warnings.catch_warnings(action="ignore"):
        default = _default_transform(rv.owner.op, rv)
    codes = [getattr(getattr(t, "args_fn", None), "__code__", None) for t in (transform, default)]
    return type(transform) is type(default) and codes[0] is codes[1]
