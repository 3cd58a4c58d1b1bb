"""Whether a traced function keeps the entries along one axis of an input apart.

The axis is followed through the jaxpr by its stride: entry k of a flattened array that has it is
computed from entry `k // stride % length` alone. An operation with no rule is taken to mix them.
"""

import math
from collections.abc import Sequence
from typing import Any

from jbayes.numerics import compat
from jbayes.numerics.compat import Equation, Jaxpr

# A stride; 0 for a value that does not depend on the input; or MIXED.
Stride = int
MIXED = -1

# These keep the rank, and leave alone an axis that they are not told of and whose length stays.
_ALONG_AXES = frozenset(
    """concatenate cumlogsumexp cummax cummin cumprod cumsum dynamic_slice rev slice sort
    split""".split()  # noqa: SIM905
)
_ON_MATRICES = frozenset({"cholesky", "eigh", "lu", "triangular_solve"})
_CALLS = frozenset({"jit", "pjit", "custom_jvp_call", "custom_vjp_call", "closed_call", "remat2"})


def stride_of(shape: Sequence[int], axis: int) -> Stride:
    return math.prod(shape[axis:][1:])


def strides(jaxpr: Jaxpr, inputs: Sequence[Stride], length: int) -> dict[Any, Stride]:
    """Those of all the variables, from those of the inputs. `length` is that of the axis."""
    found = dict(zip(jaxpr.invars, inputs, strict=True))
    for equation in jaxpr.eqns:
        if any(given := read(found, equation.invars)):
            found.update(zip(equation.outvars, _after(equation, given, length), strict=True))
    return found


def read(found: dict[Any, Stride], variables: Sequence[Any]) -> list[Stride]:
    return [0 if compat.is_literal(v) else found.get(v, 0) for v in variables]


def results(jaxpr: Jaxpr, inputs: Sequence[Stride], length: int) -> list[Stride]:
    return read(strides(jaxpr, inputs, length), jaxpr.outvars)


def _after(equation: Equation, given: list[Stride], length: int) -> list[Stride]:
    name, bodies = equation.primitive.name, compat.inner_jaxprs(equation)
    if name in _CALLS:
        return results(bodies[0], given, length)
    if name == "cond" and not given[0]:
        branches = [results(body, given[1:], length) for body in bodies]
        return [_joined(*each) for each in zip(*branches, strict=True)]
    if name == "custom_linear_solve":
        counts, solve = equation.params["const_lengths"], equation.params["jaxprs"].solve
        own = given[counts.matvec + counts.vecmat :][: counts.solve] + given[sum(counts) :]
        return results(getattr(solve, "jaxpr", solve), own, length)
    if name == "scan":
        return _after_scan(equation, bodies[0], given, length)
    if name == "squeeze" or (name == "reshape" and equation.params["dimensions"] is None):
        return given[:1]

    def moved(place: int, result: Any) -> Stride:
        shape = equation.invars[place].aval.shape
        axis = _axis_with(shape, given[place], length)
        if axis is None or (new := _new_axis(equation, place, axis)) is None:
            return MIXED
        if result.aval.shape[new : new + 1] != (shape[axis],):
            return MIXED
        return given[place] // stride_of(shape, axis) * stride_of(result.aval.shape, new)

    places = [place for place, stride in enumerate(given) if stride]
    return [_joined(*(moved(place, v) for place in places)) for v in equation.outvars]


def _after_scan(scan: Equation, body: Jaxpr, given: list[Stride], length: int) -> list[Stride]:
    """Stacking steps on a first axis changes no stride, unless that is the axis which is followed."""
    inputs = [
        stride if stride <= 0 or v.aval.size % (stride * length) == 0 else MIXED
        for stride, v in zip(given, body.invars, strict=True)
    ]
    carried, before = compat.carried(scan, body), None
    while inputs != before:
        before, outputs = list(inputs), results(body, inputs, length)
        for place, stride in zip(carried, outputs, strict=False):
            inputs[place] = _joined(inputs[place], stride)
    return [inputs[place] for place in carried] + outputs[len(carried) :]


def _joined(*each: Stride) -> Stride:
    distinct = set(each) - {0}
    return MIXED if len(distinct) > 1 else sum(distinct)


def _axis_with(shape: Sequence[int], stride: Stride, length: int) -> int | None:
    """The axis that holds the one which is followed. A reshape may have merged it with others."""
    for axis, size in enumerate(shape if stride > 0 else ()):
        step = stride_of(shape, axis)
        if step and stride % step == 0 and step * size % (stride * length) == 0:
            return axis
    return None


def _new_axis(equation: Equation, place: int, axis: int) -> int | None:
    """Where an axis of the operand at `place` lies in the result; None if it is worked along."""
    name, options = equation.primitive.name, equation.params
    rank = equation.invars[place].aval.ndim
    if compat.is_elementwise(equation):
        return axis
    if name in _ALONG_AXES:
        along = options.get("dimensions", [options.get("axis", options.get("dimension"))])
        return None if axis in along else axis
    if name in _ON_MATRICES:
        # Each right-hand side is solved for by itself.
        sides = rank - 2 + options["left_side"] if place == 1 else None
        return axis if axis < rank - 2 or axis == sides else None
    if name == "pad":
        return None if any(options["padding_config"][axis]) else axis
    if name == "broadcast_in_dim":
        return options["broadcast_dimensions"][axis]
    if name == "transpose":
        return list(options["permutation"]).index(axis)
    if name == "stack":
        return axis + (axis >= options["axis"])
    if name == "unstack":
        return _among_the_rest(axis, [options["axis"]])
    if name.startswith(("reduce_", "argm")) and "axes" in options:
        return _among_the_rest(axis, options["axes"])
    if name == "dot_general":
        contracted, batch = options["dimension_numbers"]
        if axis in batch[place]:
            return list(batch[place]).index(axis)
        first = equation.invars[0].aval.ndim - len(contracted[0]) if place else len(batch[0])
        own = _among_the_rest(axis, [*contracted[place], *batch[place]])
        return None if own is None else first + own
    if name.startswith("scatter"):
        return _after_scatter(equation, place, axis)
    return _after_gather(equation, place, axis) if name == "gather" else None


def _after_scatter(scatter: Equation, place: int, axis: int) -> int | None:
    numbers, rank = scatter.params["dimension_numbers"], scatter.outvars[0].aval.ndim
    if place == 0:
        return axis
    if place == 1 or axis not in numbers.update_window_dims:
        return None
    fixed = [*numbers.inserted_window_dims, *numbers.operand_batching_dims]
    return [new for new in range(rank) if new not in fixed][numbers.update_window_dims.index(axis)]


def _after_gather(gather: Equation, place: int, axis: int) -> int | None:
    numbers, rank = gather.params["dimension_numbers"], gather.outvars[0].aval.ndim
    of_indices = [new for new in range(rank) if new not in numbers.offset_dims]
    if place == 1:
        return of_indices[axis] if axis < len(of_indices) else None
    paired = list(numbers.operand_batching_dims)
    if axis in paired:
        return of_indices[numbers.start_indices_batching_dims[paired.index(axis)]]
    own = _among_the_rest(axis, [*numbers.collapsed_slice_dims, *paired])
    return None if own is None else numbers.offset_dims[own]


def _among_the_rest(axis: int, removed: Sequence[int]) -> int | None:
    return None if axis in removed else axis - sum(other < axis for other in removed)
