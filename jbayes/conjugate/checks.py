"""Checks of arguments that may be traced. A traced value cannot be looked at, and passes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.errors import InputError, as_floats, is_count
from jbayes.numerics import compat
from jbayes.numerics.records import Array

_RULES: dict[str, Callable[[Any], Any]] = {
    "finite": np.isfinite,
    "a number": lambda x: ~np.isnan(x),
    "above 0": lambda x: np.isfinite(x) & (x > 0),
    "at least 0": lambda x: np.isfinite(x) & (x >= 0),
    "a count (0, 1, 2, ...)": is_count,
    "True or False": lambda x: (x == 0) | (x == 1),
    "between 0 and 1": lambda x: (x > 0) & (x < 1),
}
COUNT = "a count (0, 1, 2, ...)"


def traced(*values: Any) -> bool:
    return any(compat.is_tracer(leaf) for leaf in jax.tree.leaves(values))


def checked(name: str, value: Any, rule: str = "finite", like: Any = None) -> Array:
    """`value` as floats, with the shape of `like` if that is given."""
    array = jnp.asarray(value, float) if traced(value) else as_floats(name, value)
    if not traced(array) and not (fine := _RULES[rule](array)).all():
        where = f" at position {np.flatnonzero(~fine)[0]}" if array.ndim else ""
        raise InputError(f"{name} must be {rule}, and is {array[~fine][0]:g}{where}.")
    if like is None:
        return array
    if array.shape not in ((), np.shape(like)):
        raise InputError(f"{name} must be one number or have the shape {np.shape(like)}.")
    return array + np.zeros(np.shape(like))


def scalar(name: str, value: Any, rule: str = "finite") -> Array:
    if (array := checked(name, value, rule)).shape != ():
        raise InputError(f"{name} must be one number. Use jax.vmap for many.")
    return array


def holds(condition: Any) -> bool:
    return traced(condition) or bool(np.all(condition))


def require(condition: Any, message: str) -> None:
    if not holds(condition):
        raise InputError(message)
