"""One PyTensor operation in JAX: by PyTensor's backend, except where that would lose something."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
import scipy.sparse
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Op
from pytensor.link.jax.dispatch import jax_funcify, jax_typify
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import Elemwise

from jbayes.model.pymc_bridge import special
from jbayes.model.pymc_bridge.rewrites import Guard, kind_of
from jbayes.numerics.records import Array


def in_jax(node: Apply, inputs: Sequence[Any]) -> list[Array]:
    """The results of a node, some of whose inputs are JAX's arrays."""
    op = node.op
    if isinstance(op, Guard):
        return [_guarded(op.selected, *inputs)]
    if isinstance(op, CheckAndRaise):
        return [_checked(op, *inputs)]
    if isinstance(op, Elemwise):
        return _entrywise(node, inputs)
    # The backend wants a shape or a length as a constant of the graph.
    known = [
        pt.constant(value) if x.owner and isinstance(value, np.ndarray) and value.ndim < 2 else x
        for x, value in zip(node.inputs, inputs, strict=True)
    ]
    if kind_of(node) in ("Reshape", "Split"):
        node = Apply(op, known, [x.type() for x in node.outputs])
    return [widened(x) for x in listed(jax_funcify(op, node=node)(*for_jax(inputs)))]


def has_own_form(op: Op) -> bool:
    """Whether the operation is or may hold a check, which the backend would skip."""
    return isinstance(op, CheckAndRaise | OpFromGraph | Scan)


def for_jax(inputs: Sequence[Any]) -> list[Any]:
    """Integers and masks after the first input stay known, since they may set a shape."""

    def converted(place: int, value: Any) -> Any:
        if scipy.sparse.issparse(value):
            return jax_typify(value)
        if not isinstance(value, np.ndarray | np.generic):
            return value
        if value.dtype.kind == "f" or (place == 0 and value.ndim):
            return widened(value)
        return _widened_on_host(value)

    return [converted(place, value) for place, value in enumerate(inputs)]


def widened(value: Any) -> Array:
    """In the working precision. PyTensor gives each constant the narrowest type that holds it."""
    if not isinstance(value, jax.Array):
        return jnp.asarray(_widened_on_host(value))
    return value.astype(_working(value.dtype))


def listed(results: Any) -> list[Array]:
    return list(results) if isinstance(results, list | tuple) else [results]


def unlisted(results: Sequence[Array]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _working(dtype: Any) -> Any:
    kind = np.dtype(dtype).kind
    return jnp.result_type(float if kind == "f" else int if kind in "iu" else dtype)


def _widened_on_host(value: Any) -> np.ndarray:
    return np.asarray(value, _working(np.asarray(value).dtype))


def _entrywise(node: Apply, inputs: Sequence[Any]) -> list[Array]:
    # JAX would stretch an axis of length 1 where PyTensor takes that for a mistake.
    Elemwise._check_runtime_broadcast(
        node, [x if hasattr(x, "shape") else np.asarray(x) for x in inputs]
    )
    kind, dtype = kind_of(node), _working(node.outputs[0].dtype)
    shape = np.broadcast_shapes(*map(np.shape, inputs))
    values = [x if isinstance(x, jax.Array) else _as_number(x) for x in inputs]
    if kind == "Switch" and (same := _uniform(values[0])) is not None:
        results = [values[1 if same else 2]]
    elif kind == "EQ" and not isinstance(values[1], jax.Array) and np.all(values[1] == -np.inf):
        # Unlike a comparison, this lets lanes use their faster logarithms before it.
        results = [~jnp.isfinite(jnp.minimum(values[0], 0.0)) & ~jnp.isnan(values[0])]
    else:
        function = special.FUNCTIONS.get(kind) or jax_funcify(node.op.scalar_op, node=node)
        results = listed(function(*values))
    return [jnp.broadcast_to(jnp.asarray(x).astype(dtype), shape) for x in results]


def _as_number(value: Any) -> np.ndarray:
    """One repeated value becomes a literal, which XLA can fold."""
    value = _widened_on_host(value)
    return value.ravel()[0, ...] if value.size and (value == value.flat[0]).all() else value


def _uniform(condition: Array) -> bool | None:
    """The condition's value, if it is known and the same everywhere."""
    if isinstance(condition, jax.Array) or np.any(condition) != np.all(condition):
        return None
    return bool(np.all(condition))


def _guarded(selected: bool, x: Array, condition: Array) -> Array:
    if _uniform(condition) is not None:
        return jnp.broadcast_to(x, np.broadcast_shapes(x.shape, np.shape(condition)))
    branches = x, jax.lax.stop_gradient(x)
    return jnp.where(condition, *(branches if selected else branches[::-1]))


def _checked(op: CheckAndRaise, x: Array, *conditions: Array) -> Array:
    """JAX cannot raise an error for a traced value, so a failed check spoils the result."""
    as_density = isinstance(op, CheckParameterValue) and op.can_be_replaced_by_ninf
    for condition in conditions:
        if not (as_density or isinstance(condition, jax.Array) or np.all(condition)):
            raise ValueError(op.msg)
        if np.dtype(x.dtype).kind == "f" and not _uniform(condition):
            x = jnp.where(condition, widened(x), -jnp.inf if as_density else jnp.nan)
    return x
