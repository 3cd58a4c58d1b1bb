"""A model's data as a tree of arrays."""

import numbers
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from jbayes.errors import InputError, listing
from jbayes.numerics import compat
from jbayes.numerics.records import Tree

_LARGEST_COPY = 2**27
_PLAIN = (np.ndarray, np.float64, float, int)
_warned_of_float32 = False


def as_arrays(data: Tree, argument: str = "data") -> Tree:
    """Numbers, lists of numbers and columns become arrays; a data frame becomes a dict of them."""

    def convert(path: Any, leaf: Any) -> Any:
        if hasattr(leaf, "columns"):
            name = argument + jax.tree_util.keystr(path)
            return as_arrays({column: leaf[column] for column in leaf.columns}, name)
        return _as_array(leaf, lambda: argument + jax.tree_util.keystr(path))

    # A study makes thousands of models, and paths cost more than the conversion.
    leaves, structure = jax.tree.flatten(data, lambda node: type(node) is list)
    if all(type(leaf) in _PLAIN and np.asarray(leaf).dtype.kind in "biuf" for leaf in leaves):
        return structure.unflatten([_frozen(np.asarray(leaf)) for leaf in leaves])
    return jax.tree.map_with_path(convert, data, is_leaf=is_list_of_numbers)


def cast(tree: Tree, dtype: DTypeLike) -> Tree:
    """Floats in `dtype`. With float32, integers are 32 bits wide too, as JAX will have them."""

    def convert(leaf: Any) -> Any:
        if compat.is_tracer(leaf) or not isinstance(leaf.dtype, np.dtype):
            return leaf
        if leaf.dtype.kind == "f" and leaf.dtype != dtype:
            return np.asarray(leaf, dtype)
        if leaf.dtype.kind in "iu" and leaf.dtype.itemsize == 8 and dtype == np.float32:
            if np.abs(np.asarray(leaf)).max(initial=0) >= 2**31:
                raise InputError("data has integers too large for dtype=float32; use float64.")
            return np.asarray(leaf, np.int32)
        return leaf

    return jax.tree.map(convert, tree)


def warn_if_rounded(tree: Tree) -> None:
    """Say, once, that JAX arrays made before jbayes was imported have lost digits."""
    global _warned_of_float32
    rounded = (isinstance(a, jax.Array) and a.dtype == np.float32 for a in jax.tree.leaves(tree))
    if not _warned_of_float32 and any(rounded):
        _warned_of_float32 = True
        warnings.warn(
            "Some of the model's JAX arrays are float32, so they are already rounded to 7 digits. "
            "Import jbayes before making them, or pass NumPy arrays.",
            stacklevel=2,
        )


def non_finite_entries(data: Tree) -> str:
    """A sentence on the NaNs and infinities in the data, or nothing."""
    found = [
        f"data{jax.tree_util.keystr(path)} ({count:,})"
        for path, leaf in jax.tree.leaves_with_path(data)
        if (count := np.size(leaf) - np.isfinite(np.asarray(leaf)).sum())
    ]
    return f" There are missing or infinite values in {listing(found)}." if found else ""


def _as_array(leaf: Any, name: Callable[[], str]) -> Any:
    if isinstance(leaf, jax.Array):
        return leaf
    if np.ma.is_masked(leaf):
        raise InputError(f"{name()} has masked entries. Drop them, or pass the mask as an array.")
    array = np.asarray(leaf)
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"{name()} must hold numbers only, not {type(leaf).__name__} of {array.dtype}. "
            "Code categories as integers, and let the functions capture other settings."
        )
    return _frozen(array)


def _frozen(array: np.ndarray) -> np.ndarray:
    if array.nbytes <= _LARGEST_COPY and not (array.flags.owndata and not array.flags.writeable):
        # A later change to the user's array must not reach a run that is then extended.
        array = array.copy()
        array.flags.writeable = False
    return array


def is_list_of_numbers(node: Any) -> bool:
    """A list, or lists of equal length, of plain numbers."""
    if not isinstance(node, list) or not node:
        return False
    if all(isinstance(item, numbers.Number | np.bool_) for item in node):
        return True
    return all(map(is_list_of_numbers, node)) and len({np.shape(item) for item in node}) == 1
