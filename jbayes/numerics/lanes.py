"""`vmap` for a CPU: chains stay on the last axis throughout, so each vector lane is a chain.

`jax.vmap` moves chains to the front at the first broadcast, which leaves short inner loops over the
data, and sends each small matrix to LAPACK by itself. This evaluates a function's jaxpr with a rule
for each common operation; any other goes through `jax.vmap`. Custom derivative rules are dropped,
so differentiate first.

An array here has the rank of its variable plus one, for chains. An axis along which it is constant,
that of the chains included, may have length 1: broadcasts are put off for as long as possible.

Two rewrites change rounding: sums are regrouped, and logarithms are ones that vectorise. Neither is
applied to a value on which the first result depends discontinuously, as through `floor` or `<`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jbayes.numerics import compat, elementary, small_matrices
from jbayes.numerics.compat import Equation
from jbayes.numerics.exactness import before_jumps
from jbayes.numerics.products import column_sums, product, transposed_product
from jbayes.numerics.records import Array, Tree

ELEMENTWISE = frozenset(
    """abs add add_any and atan atan2 atanh ceil convert_element_type copy cos digamma div eq erf
    erfc exp exp2 expm1 floor ge gt integer_pow is_finite le lgamma log log1p logistic lt max min
    mul ne neg not or pow round rsqrt select_n sign sin sqrt square stop_gradient sub tanh""".split()  # noqa: SIM905
)
_ROUNDED_DIFFERENTLY = ("cholesky", "dot_general", "triangular_solve")
_OWN_VERSIONS = {"log": elementary.log, "log1p": elementary.log1p}
# Sums this short are written out, and so fuse with what they add up.
_UNROLLED_SUM = 12
_SCAN_UNROLL = 8
# Shorter sums gain nothing from regrouping: they fuse into one loop as they are.
_REGROUPED_SUM = 24


class Lanes(NamedTuple):
    array: Array
    # If the array is `operation(inner, number)`, with one number per chain, its sum is found from
    # that of `inner`. A density and its gradient then share one pass over the data.
    operation: str = ""
    inner: Any = None
    number: Array = None


def map_lanes(function: Callable[..., Tree], *args: Tree) -> Tree:
    """`jax.vmap(function, in_axes=-1, out_axes=-1)(*args)`."""
    leaves = jax.tree.leaves(args)
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[:-1], x.dtype), args)
    closed, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*one)
    count = len(closed.jaxpr.outvars)
    first = [index == 0 for index in range(count)]
    outputs = _evaluate(closed, [Lanes(leaf) for leaf in leaves], first, [False] * count)
    results = jax.tree.structure(shapes).unflatten([output.array for output in outputs])
    chains = leaves[0].shape[-1]
    return jax.tree.map(lambda x, s: jnp.broadcast_to(x, (*s.shape, chains)), results, shapes)


def _evaluate(
    closed: Any, args: Sequence[Lanes], used: list[bool], exact: list[bool]
) -> list[Lanes]:
    jaxpr = closed.jaxpr
    needed, strict = before_jumps(jaxpr, used, exact)
    known = dict(zip(jaxpr.invars, args, strict=True))
    for variable, constant in zip(jaxpr.constvars, closed.consts, strict=True):
        known[variable] = Lanes(_shared(constant))

    def read(v: Any) -> Lanes:
        return (
            Lanes(_shared(jnp.asarray(v.val, v.aval.dtype))) if compat.is_literal(v) else known[v]
        )

    for equation in jaxpr.eqns:
        inputs = [read(v) for v in equation.invars]
        used, exact = ([v in found for v in equation.outvars] for found in (needed, strict))
        if (called := compat.called_jaxpr(equation)) is not None:
            outputs = _evaluate(called, inputs, used, exact)
        else:
            outputs = _apply(equation, inputs, any(exact))
        known.update(zip(equation.outvars, outputs, strict=True))
    return [read(v) for v in jaxpr.outvars]


def _apply(equation: Equation, inputs: list[Lanes], exact: bool) -> list[Lanes]:
    name, arrays = equation.primitive.name, [x.array for x in inputs]
    if name in _OWN_VERSIONS and not exact:
        return [Lanes(_OWN_VERSIONS[name](arrays[0]))]
    if name == "reduce_sum" and not exact:
        return [Lanes(_regrouped_sum(equation, inputs[0]))]
    rule = _elementwise if name in ELEMENTWISE else _RULES.get(name)
    if exact and name in _ROUNDED_DIFFERENTLY:
        rule = None
    if (array := rule(equation, *arrays) if rule else None) is None:
        return [Lanes(x) for x in _through_vmap(equation, arrays)]
    return [Lanes(array, *_as_operation(name, inputs))]


def _as_operation(name: str, inputs: list[Lanes]) -> tuple[Any, ...]:
    """How a long array came from another and one number per chain, if it did."""
    if name not in ("neg", "mul", "div", "add", "add_any"):
        return ()
    lengths = [math.prod(x.array.shape[:-1]) for x in inputs]
    if name != "div" and lengths[0] == 1:
        inputs, lengths = inputs[::-1], lengths[::-1]
    inner = inputs[0]
    if lengths[0] < _REGROUPED_SUM or math.prod(lengths[1:]) > 1 or inner.array.dtype.kind != "f":
        return ()
    if name == "neg":
        return "mul", inner, -1
    # Shifting data first keeps the digits that a large common offset would take from their sum.
    if name.startswith("add") and inner.array.shape[-1] == 1:
        return ()
    return name, inner, inputs[1].array.reshape(-1)


def _regrouped_sum(equation: Equation, x: Lanes) -> Array:
    if not x.operation:
        return _reduce_sum(equation, x.array)
    total = _regrouped_sum(equation, x.inner)
    if x.operation.startswith("add"):
        count = math.prod(equation.invars[0].aval.shape[i] for i in equation.params["axes"])
        return total + count * x.number
    return total * x.number if x.operation == "mul" else total / x.number


def _shared(value: Array) -> Array:
    return lax.expand_dims(value, [-1])


def _spread(equation: Equation, index: int, x: Array) -> Array:
    """An input at its variable's full shape."""
    return jnp.broadcast_to(x, (*equation.invars[index].aval.shape, x.shape[-1]))


def _through_vmap(equation: Equation, inputs: Sequence[Array]) -> list[Array]:
    if equation.primitive.name == "scan" and len(equation.params["jaxpr"].jaxpr.eqns) <= 12:
        unroll = max(min(_SCAN_UNROLL, equation.params["length"]), equation.params["unroll"])
        equation = equation.replace(params=equation.params | {"unroll": unroll})
    variables = list(dict.fromkeys(v for v in equation.invars if not compat.is_literal(v)))
    full = {
        v: _spread(equation, i, x)
        for i, (v, x) in enumerate(zip(equation.invars, inputs, strict=True))
        if not compat.is_literal(v)
    }
    axes = [-1 if full[v].shape[-1] > 1 else None for v in variables]
    args = [full[v] if axis else full[v][..., 0] for v, axis in zip(variables, axes, strict=True)]
    run = functools.partial(compat.evaluate_jaxpr, compat.jaxpr_of(equation, variables), [])
    return jax.vmap(run, axes, -1)(*args) if any(axes) else [_shared(x) for x in run(*args)]


def _elementwise(equation: Equation, *inputs: Array) -> Array | None:
    shape = jnp.broadcast_shapes(*(x.shape for x in inputs))
    if not all(isinstance(x.dtype, jnp.dtype) for x in inputs) or equation.params.get("sharding"):
        return None
    return equation.primitive.bind(*(jnp.broadcast_to(x, shape) for x in inputs), **equation.params)


def _broadcast_in_dim(equation: Equation, x: Array) -> Array:
    lengths = dict(zip(equation.params["broadcast_dimensions"], x.shape, strict=False))
    return x.reshape(
        *(lengths.get(i, 1) for i in range(len(equation.params["shape"]))), x.shape[-1]
    )


def _reshape(equation: Equation, x: Array) -> Array | None:
    if equation.primitive.name == "reshape" and equation.params["dimensions"] is not None:
        return None
    return _spread(equation, 0, x).reshape(*equation.outvars[0].aval.shape, x.shape[-1])


def _reduce_sum(equation: Equation, x: Array) -> Array:
    axes, shape = tuple(equation.params["axes"]), equation.invars[0].aval.shape
    if 0 in shape:
        return _spread(equation, 0, x).sum(axes, x.dtype)
    repeats = math.prod(shape[axis] // x.shape[axis] for axis in axes)
    return sum_over(x, axes) * repeats if repeats > 1 else sum_over(x, axes)


def sum_over(x: Array, axes: Sequence[int] = (0,)) -> Array:
    for axis in sorted(axes, reverse=True):
        if x.shape[axis] <= _UNROLLED_SUM:
            x = functools.reduce(
                lax.add, [lax.index_in_dim(x, i, axis, False) for i in range(x.shape[axis])]
            )
        elif x.ndim == 2 and x.dtype.kind == "f" and axis == 0:
            x = column_sums(x)
        else:
            x = x.sum(axis, x.dtype)
    return x


def _dot_general(equation: Equation, left: Array, right: Array) -> Array | None:
    """A shared matrix times a vector, and small products of matrices that both vary by chain."""
    (left_sum, right_sum), batch = equation.params["dimension_numbers"]
    shapes, dtype = [v.aval.shape for v in equation.invars], equation.outvars[0].aval.dtype
    if sorted(map(len, shapes)) == [1, 2] and left_sum and left.dtype == right.dtype == dtype:
        side = len(shapes[1]) - 1
        matrix, vector = (_spread(equation, i, (left, right)[i]) for i in (side, 1 - side))
        if matrix.shape[-1] == 1:
            by_rows = (left_sum, right_sum)[side][0] == 1
            return (product if by_rows else transposed_product)(matrix[..., 0], vector)
    small = max(max(shape, default=1) for shape in shapes) <= small_matrices.LARGEST
    if (
        not small
        or batch[0]
        or min(left.shape[-1], right.shape[-1]) == 1
        or 0 in (*shapes[0], *shapes[1])
    ):
        return None
    summed = range(len(left_sum))
    left = jnp.moveaxis(_spread(equation, 0, left), tuple(left_sum), summed).astype(dtype)
    right = jnp.moveaxis(_spread(equation, 1, right), tuple(right_sum), summed).astype(dtype)
    own, other = left.ndim - 1, right.ndim - 1 - len(summed)
    left = lax.expand_dims(left, range(own, own + other))
    return sum_over(left * lax.expand_dims(right, range(len(summed), own)), summed)


def _is_small_matrix(equation: Equation, x: Array) -> bool:
    shape = equation.invars[0].aval.shape
    return (
        len(shape) == 2
        and 0 < shape[0] <= small_matrices.LARGEST
        and x.shape[-1] >= 8
        and x.dtype.kind == "f"
    )


def _cholesky(equation: Equation, x: Array) -> Array | None:
    return (
        small_matrices.cholesky(_spread(equation, 0, x)) if _is_small_matrix(equation, x) else None
    )


def _triangular_solve(equation: Equation, a: Array, b: Array) -> Array | None:
    if not _is_small_matrix(equation, a) or len(equation.invars[1].aval.shape) != 2:
        return None
    a, b, options = _spread(equation, 0, a), _spread(equation, 1, b), equation.params
    # x a = b is a' x' = b'.
    flipped = options["transpose_a"] == options["left_side"]
    a, b = a.swapaxes(0, 1) if flipped else a, b if options["left_side"] else b.swapaxes(0, 1)
    x = small_matrices.solve_triangular(a, b, options["lower"] != flipped, options["unit_diagonal"])
    return x if options["left_side"] else x.swapaxes(0, 1)


def _gather(equation: Equation, x: Array, indices: Array) -> Array | None:
    """With indices that all chains share, each gathered element becomes a row of chains."""
    if indices.shape[-1] > 1:
        return None
    options, rank = equation.params, len(equation.outvars[0].aval.shape)
    numbers = options["dimension_numbers"]
    wider = {
        "dimension_numbers": numbers._replace(offset_dims=(*numbers.offset_dims, rank)),
        "slice_sizes": (*options["slice_sizes"], x.shape[-1]),
    }
    arrays = _spread(equation, 0, x), _spread(equation, 1, indices)[..., 0]
    return equation.primitive.bind(*arrays, **(options | wider))


def _scatter_add(equation: Equation, x: Array, indices: Array, updates: Array) -> Array | None:
    if indices.shape[-1] > 1:
        return None
    numbers, chains = equation.params["dimension_numbers"], max(x.shape[-1], updates.shape[-1])
    x, indices, updates = (_spread(equation, *pair) for pair in enumerate((x, indices, updates)))
    x, updates = (jnp.broadcast_to(a, (*a.shape[:-1], chains)) for a in (x, updates))
    numbers = numbers._replace(update_window_dims=(*numbers.update_window_dims, updates.ndim - 1))
    options = equation.params | {"dimension_numbers": numbers}
    return equation.primitive.bind(x, indices[..., 0], updates, **options)


_RULES: dict[str, Callable[..., Array | None]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "cholesky": _cholesky,
    "dot_general": _dot_general,
    "gather": _gather,
    "reshape": _reshape,
    "scatter-add": _scatter_add,
    "squeeze": _reshape,
    "triangular_solve": _triangular_solve,
}
