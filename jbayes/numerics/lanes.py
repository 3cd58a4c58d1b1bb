"""`vmap` for a CPU: chains stay on the last axis throughout, so each vector lane is a chain.

`jax.vmap` moves chains to the front at the first broadcast, which leaves short inner loops over the
data, and sends each small matrix to LAPACK by itself. This evaluates a function's jaxpr with a rule
for each common operation; any other goes through `jax.vmap`. Custom derivative rules are dropped,
so differentiate first.

An array here has the rank of its variable plus one, for chains. An axis along which it is constant,
that of the chains included, may have length 1: broadcasts are put off for as long as possible.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jbayes.numerics import deferred, elementary, small_matrices
from jbayes.numerics.deferred import Deferred
from jbayes.numerics.products import product, transposed_product
from jbayes.numerics.records import Array, Tree

_CALLS = {"jit": "jaxpr", "pjit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
_ELEMENTWISE = frozenset(
    """abs add add_any and atan atan2 atanh ceil convert_element_type copy cos digamma div eq erf
    erfc exp exp2 expm1 floor ge gt integer_pow is_finite le lgamma log log1p logistic lt max min
    mul ne neg not or pow round rsqrt select_n sign sin sqrt square stop_gradient sub tanh""".split()  # noqa: SIM905
)
# Linear in each argument, so that a deferred scale passes through.
_LINEAR = ("broadcast_in_dim", "dot_general", "reduce_sum", "reshape", "squeeze", "transpose")
_OWN_VERSIONS = {"log": elementary.log, "log1p": elementary.log1p}
# Sums this short are written out, and so fuse with what they add up.
_UNROLLED_SUM = 12
# XLA shares a sum this large among threads, which are all busy; it does not share a product.
_SHARED_SUM = 2**14
_SCAN_UNROLL = 8


def map_lanes(function: Callable[..., Tree], *args: Tree) -> Tree:
    """`jax.vmap(function, in_axes=-1, out_axes=-1)(*args)`."""
    leaves = jax.tree.leaves(args)
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[:-1], x.dtype), args)
    closed, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*one)
    outputs = _evaluate(closed, [Deferred(leaf) for leaf in leaves])
    results = jax.tree.structure(shapes).unflatten([output.value() for output in outputs])
    chains = leaves[0].shape[-1]
    return jax.tree.map(lambda x, s: jnp.broadcast_to(x, (*s.shape, chains)), results, shapes)


def _evaluate(closed: Any, args: Sequence[Deferred]) -> list[Deferred]:
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.invars, args, strict=True))
    for variable, constant in zip(jaxpr.constvars, closed.consts, strict=True):
        known[variable] = Deferred(_shared(constant))

    def read(v: Any) -> Deferred:
        if isinstance(v, core.Literal):
            return Deferred(_shared(jnp.asarray(v.val, v.aval.dtype)))
        return known[v]

    for equation in jaxpr.eqns:
        outputs = _apply(equation, [read(v) for v in equation.invars])
        known.update(zip(equation.outvars, outputs, strict=True))
    return [read(v) for v in jaxpr.outvars]


def _apply(equation: Any, inputs: list[Deferred]) -> list[Deferred]:
    name = equation.primitive.name
    if name in _CALLS:
        return _evaluate(equation.params[_CALLS[name]], inputs)
    if name in _ELEMENTWISE and (result := deferred.arithmetic(equation, inputs)):
        return [result]
    if name == "reduce_sum" and inputs[0].shift is not None:
        (total,) = _apply(equation, [inputs[0]._replace(shift=None)])
        count = math.prod(equation.invars[0].aval.shape[i] for i in equation.params["axes"])
        return [Deferred(total.value() + count * inputs[0].shift)]
    scales = []
    if name in _LINEAR:
        inputs = [x.unshifted() for x in inputs]
        scales, inputs = [x.scale for x in inputs], [Deferred(x.base) for x in inputs]
    arrays = [x.value() for x in inputs]
    rule = _elementwise if name in _ELEMENTWISE else _RULES.get(name)
    array = rule(equation, *arrays) if rule else None
    outputs = [Deferred(x) for x in (_through_vmap(equation, arrays) if array is None else [array])]
    return [functools.reduce(Deferred.times, scales, output) for output in outputs]


def _shared(value: Array) -> Array:
    return lax.expand_dims(value, [-1])


def _spread(equation: Any, index: int, x: Array) -> Array:
    """An input at its variable's full shape."""
    return jnp.broadcast_to(x, (*equation.invars[index].aval.shape, x.shape[-1]))


def _through_vmap(equation: Any, inputs: Sequence[Array]) -> list[Array]:
    if equation.primitive.name == "scan" and len(equation.params["jaxpr"].jaxpr.eqns) <= 12:
        unroll = max(min(_SCAN_UNROLL, equation.params["length"]), equation.params["unroll"])
        equation = equation.replace(params=equation.params | {"unroll": unroll})
    variables = list(dict.fromkeys(v for v in equation.invars if isinstance(v, core.Var)))
    full = {
        v: _spread(equation, i, x)
        for i, (v, x) in enumerate(zip(equation.invars, inputs, strict=True))
        if isinstance(v, core.Var)
    }
    axes = [-1 if full[v].shape[-1] > 1 else None for v in variables]
    args = [full[v] if axis else full[v][..., 0] for v, axis in zip(variables, axes, strict=True)]
    outputs = [core.Var(v.aval) for v in equation.outvars]
    alone = core.Jaxpr(
        [], variables, outputs, [equation.replace(outvars=outputs)], equation.effects, _NO_SOURCE
    )
    run = functools.partial(jax.core.eval_jaxpr, alone, [])
    return jax.vmap(run, axes, -1)(*args) if any(axes) else [_shared(x) for x in run(*args)]


def _elementwise(equation: Any, *inputs: Array) -> Array | None:
    name, shape = equation.primitive.name, jnp.broadcast_shapes(*(x.shape for x in inputs))
    if not all(isinstance(x.dtype, jnp.dtype) for x in inputs) or equation.params.get("sharding"):
        return None
    if name in _OWN_VERSIONS:
        return _OWN_VERSIONS[name](inputs[0])
    divisor = inputs[-1]
    if (
        name == "div"
        and divisor.dtype.kind == "f"
        and divisor.shape[-1] > 1
        and divisor.size < math.prod(shape)
    ):
        return inputs[0] * (1 / divisor)
    return equation.primitive.bind(*(jnp.broadcast_to(x, shape) for x in inputs), **equation.params)


def _broadcast_in_dim(equation: Any, x: Array) -> Array:
    lengths = dict(zip(equation.params["broadcast_dimensions"], x.shape, strict=False))
    return x.reshape(
        *(lengths.get(i, 1) for i in range(len(equation.params["shape"]))), x.shape[-1]
    )


def _reshape(equation: Any, x: Array) -> Array | None:
    if equation.primitive.name == "reshape" and equation.params["dimensions"] is not None:
        return None
    return _spread(equation, 0, x).reshape(*equation.outvars[0].aval.shape, x.shape[-1])


def _reduce_sum(equation: Any, x: Array) -> Array:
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
        elif x.ndim == 2 and x.size >= _SHARED_SUM and deferred.is_real(x) and axis == 0:
            x = product(jnp.ones((1, len(x)), x.dtype), x)[0]
        else:
            x = x.sum(axis, x.dtype)
    return x


def _dot_general(equation: Any, left: Array, right: Array) -> Array | None:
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


def _is_small_matrix(equation: Any, x: Array) -> bool:
    shape = equation.invars[0].aval.shape
    return (
        len(shape) == 2
        and 0 < shape[0] <= small_matrices.LARGEST
        and x.shape[-1] >= 8
        and x.dtype.kind == "f"
    )


def _cholesky(equation: Any, x: Array) -> Array | None:
    return (
        small_matrices.cholesky(_spread(equation, 0, x)) if _is_small_matrix(equation, x) else None
    )


def _triangular_solve(equation: Any, a: Array, b: Array) -> Array | None:
    if not _is_small_matrix(equation, a) or len(equation.invars[1].aval.shape) != 2:
        return None
    a, b, options = _spread(equation, 0, a), _spread(equation, 1, b), equation.params
    # x a = b is a' x' = b'.
    flipped = options["transpose_a"] == options["left_side"]
    a, b = a.swapaxes(0, 1) if flipped else a, b if options["left_side"] else b.swapaxes(0, 1)
    x = small_matrices.solve_triangular(a, b, options["lower"] != flipped, options["unit_diagonal"])
    return x if options["left_side"] else x.swapaxes(0, 1)


def _gather(equation: Any, x: Array, indices: Array) -> Array | None:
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


def _scatter_add(equation: Any, x: Array, indices: Array, updates: Array) -> Array | None:
    if indices.shape[-1] > 1:
        return None
    numbers, chains = equation.params["dimension_numbers"], max(x.shape[-1], updates.shape[-1])
    x, indices, updates = (_spread(equation, *pair) for pair in enumerate((x, indices, updates)))
    x, updates = (jnp.broadcast_to(a, (*a.shape[:-1], chains)) for a in (x, updates))
    numbers = numbers._replace(update_window_dims=(*numbers.update_window_dims, updates.ndim - 1))
    options = equation.params | {"dimension_numbers": numbers}
    return equation.primitive.bind(x, indices[..., 0], updates, **options)


_NO_SOURCE = jax.api_util.debug_info("map_lanes", lambda: None, (), {})._replace(
    arg_names=None, result_paths=None
)
_RULES: dict[str, Callable[..., Array | None]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "cholesky": _cholesky,
    "dot_general": _dot_general,
    "gather": _gather,
    "reduce_sum": _reduce_sum,
    "reshape": _reshape,
    "scatter-add": _scatter_add,
    "squeeze": _reshape,
    "triangular_solve": _triangular_solve,
}
