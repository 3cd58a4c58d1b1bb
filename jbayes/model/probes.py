"""The values of a model's functions at fixed points, to compare models whose programs cannot be."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jbayes.model.space import Space
from jbayes.numerics import bits
from jbayes.numerics.programs import compiled
from jbayes.numerics.records import Array, Tree, Values
from jbayes.numerics.tracing import Traced

POINTS = 16
_MOST_DATASETS = 256
_TOLERANCE = {8: 1e-10, 4: 1e-4}
# Each point is evaluated again this many machine epsilons away, to measure the rounding error
# there.
_NUDGE, _MARGIN = 16, 100


class Readings(NamedTuple):
    """Arrays (point, 1 + function): the log Jacobian, then a weighted sum of each one's results."""

    values: np.ndarray
    slack: np.ndarray

    def to_json(self) -> list[Any]:
        return np.where(np.isfinite(self.values), self.values, None).tolist()  # type: ignore[call-overload]

    def agree(self, stored: Any) -> np.ndarray:
        """For each column, whether it is within rounding of the stored one."""
        old, width = np.array(stored, float), self.values.shape[1]
        if len(old) != len(self.values):
            return np.zeros(width, bool)
        # Functions that only one side has come last.
        old = np.hstack([old, self.values[:, old.shape[1] :]])[:, :width]
        with np.errstate(invalid="ignore"):
            close = np.abs(old - self.values) <= self.slack
        return np.where(np.isfinite(self.values), close, ~np.isfinite(old)).all(0)


def rows(datasets: int) -> np.ndarray:
    """The data set of each point."""
    count = min(max(datasets, POINTS), _MOST_DATASETS)
    return np.arange(count) * datasets // count


def read(
    space: Space,
    functions: Sequence[Traced],
    data: Tree,
    dtype: DTypeLike,
    given: Mapping[str, Any] | None = None,
) -> Readings:
    """Evaluate functions of keys, values and, last, one of the data sets that `data` stacks.

    Points are spread over (−2, 2) on the unconstrained scale, where chains start. `given` replaces
    some parameters, by natural values with points first; they are repeated if they are too few.
    """
    leaves = jax.tree.leaves(data)
    used, index = np.unique(rows(len(leaves[0]) if leaves else 1), return_inverse=True)
    if leaves and len(used) < len(leaves[0]):
        data = jax.tree.map(lambda leaf: leaf[used], data)
    count, given = len(index), given or {}
    words = bits.derive(np.zeros(2, np.uint32), np.arange(count * space.size))[:, 0]
    theta = (words / 2**30 - 2).reshape(count, -1)
    nudge = 1 + _NUDGE * np.finfo(dtype).eps

    def both(array: np.ndarray, continuous: bool) -> np.ndarray:
        whole = np.int64 if np.dtype(dtype) == np.float64 else np.int32
        return np.concatenate([array, array * nudge if continuous else array]).astype(
            dtype if continuous else whole
        )

    values = {
        name: both(np.resize(given.get(name, 0), (count, *s.shape)), name not in space.discrete)
        for name, s in space.items()
    }
    chosen = {name: np.array(name in given) for name in space.names}
    points = both(theta, True), values, both(index, False)
    args = space, tuple(functions), data, chosen, points
    try:
        found = np.asarray(compiled(_at_points, args, dtype=dtype)(*args), float)
    except (jax.errors.JaxRuntimeError, ValueError):
        # A callback may raise far from the posterior.
        found = np.full((2 * count, 1 + len(functions), 2), np.nan)
    (sums, sizes), nudged = np.moveaxis(found[:count], -1, 0), found[count:, :, 0]
    with np.errstate(invalid="ignore"):
        rounding = np.nan_to_num(np.abs(nudged - sums), nan=0, posinf=0)
    return Readings(sums, _TOLERANCE[np.dtype(dtype).itemsize] * (sizes + 1) + _MARGIN * rounding)


def _at_points(
    space: Space, functions: tuple[Traced, ...], datasets: Tree, chosen: Values, points: Tree
) -> Array:
    def at(point: Tree) -> Array:
        theta, given, index = point
        data = jax.tree.map(lambda leaf: leaf[index], datasets)
        values, log_jacobian = space.constrain(theta, data)
        values = {name: jnp.where(chosen[name], given[name], x) for name, x in values.items()}
        results = [log_jacobian, *(f(*_arguments(f, values, data, index)) for f in functions)]
        return jnp.stack([_sums(result) for result in results])

    return jax.lax.map(at, points)


def _arguments(function: Traced, values: Values, data: Tree, number: Array) -> list[Tree]:
    """A key or a parameter where the function takes one, and ones for all else."""
    shapes = function.program.shapes()

    def fill(path: Any, like: Any) -> Array:
        if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
            return bits.as_key(jnp.full(2, number, np.uint32))
        value = values.get(getattr(path[-1], "key", ""), 1)
        # A proposal's density takes two points, which should differ.
        scale = 1 - path[0].idx / 64 if jnp.issubdtype(like.dtype, jnp.floating) else 1
        return jnp.broadcast_to(value * scale, like.shape).astype(like.dtype)

    filled = list(jax.tree.map_with_path(fill, shapes[:-1]))
    if jax.tree.structure(shapes[-1]) == jax.tree.structure(data):
        return [*filled, data]
    return [*filled, jax.tree.map_with_path(fill, shapes[-1:])[0]]


def _sums(result: Tree) -> Array:
    """A weighted sum of the entries, and the same of their sizes. One number is its own sum."""
    flat = jnp.concatenate([jnp.zeros(0), *(jnp.ravel(x) for x in jax.tree.leaves(result))])
    if flat.size > 1:
        flat = jnp.where(jnp.isfinite(flat), flat, 0) * (1 + jnp.sqrt(jnp.arange(flat.size) + 0.5))
    return jnp.stack([flat.sum(), jnp.abs(flat).sum()])
