"""Code that is written once, and runs in NumPy on a CPU and compiled on an accelerator.

On a CPU, compiling a reduction for tuning or diagnostics would cost more than it saves.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jbayes.numerics.devices import Device, on_cpu
from jbayes.numerics.programs import compiled, precision
from jbayes.numerics.records import Array, Tree


def namespace(*arrays: Array) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, and otherwise `numpy`."""
    for array in arrays:
        # The first test is a tenth of the second's cost, and tuning asks thousands of times.
        if type(array) is not np.ndarray and isinstance(array, jax.Array):
            return jnp
    return np


def with_rows(array: Array, rows: Array, values: Array) -> Array:
    """A copy with some rows replaced. In JAX, a row past the end is padding and is dropped."""
    if isinstance(array, jax.Array):
        return array.at[rows].set(values.astype(array.dtype), mode="drop")
    array = array.copy()
    array[rows] = values
    return array


def where_rows(chosen: np.ndarray, new: Tree, old: Tree) -> Tree:
    """On the host: `new` in the chosen rows and `old` in the others, or either tree itself."""
    if chosen.all() or not chosen.any():
        return new if chosen.all() else old
    return jax.tree.map(
        lambda x, y: np.where(chosen.reshape(-1, *[1] * (x.ndim - 1)), x, y), new, old
    )


@dataclass(frozen=True)
class Workspace:
    """Where such code runs and its arrays live: on `device`, or in NumPy if that is None."""

    device: Device | None = None
    dtype: DTypeLike = np.float64

    @staticmethod
    def beside(device: Device, dtype: DTypeLike) -> "Workspace":
        return Workspace(None if on_cpu(device) else device, dtype)

    def run(self, function: Callable[..., Tree], *args: Tree, **constants: Any) -> Tree:
        args = self.take(args)
        if self.device is None:
            return function(*args, **constants)
        return compiled(function, args, device=self.device, dtype=self.dtype, **constants)(*args)

    def take(self, tree: Tree) -> Tree:
        """The arrays, here. NumPy's are views, which last only until their source is donated."""
        if self.device is None:
            return jax.tree.map(np.asarray, tree)
        with precision(self.dtype):
            return jax.device_put(tree, self.device)

    def own(self, tree: Tree) -> Tree:
        """Like `take`, but nothing else can change the arrays or be changed through them."""
        return jax.tree.map(np.array, tree) if self.device is None else self.take(tree)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        if self.device is None:
            return np.zeros(shape, dtype)
        with precision(self.dtype):
            return jnp.zeros(shape, jax.dtypes.canonicalize_dtype(dtype), device=self.device)

    def assigned(self, whole: Array, place: Any, part: Array, add: bool = False) -> Array:
        """`whole` with `part` put in its place, or added to it. NumPy does that in place."""
        if self.device is None:
            whole[place] = whole[place] + part if add else part
            return whole
        with precision(self.dtype):
            whole, part = self.take((whole, part))
            return whole.at[place].add(part) if add else whole.at[place].set(part)

    def part(self, array: Array, place: Any) -> Array:
        """A slice, taken on the array's device so that no more than it need be copied."""
        if self.device is None:
            return np.asarray(array)[place]
        with precision(self.dtype):
            return array[place]
