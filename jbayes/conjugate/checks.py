"""Checks of arguments that may be traced. A traced value cannot be looked at, and passes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special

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


def special(*values: Any) -> Any:
    """SciPy's special functions, which need no compiling, or JAX's if a value is traced."""
    return jax.scipy.special if traced(*values) else scipy.special


def checked(name: str, value: Any, rule: str = "finite", like: Any = None) -> Array:
    """`value` as floats, with the shape of `like` if that is given."""
    array = observed(name, value, rule, like).astype(float, copy=False)
    return array if like is None else array + np.zeros(np.shape(like))


def observed(name: str, value: Any, rule: str, like: Any = None) -> Array:
    """Like `checked`, but with no copy: integers stay so, and one number is not repeated."""
    kind = dtype.kind if isinstance(dtype := getattr(value, "dtype", None), np.dtype) else "O"
    if traced(value):
        array = jnp.asarray(value, float)
    else:
        whole = kind in "biu" and not np.ma.is_masked(value)
        array = np.asarray(value) if whole else as_floats(name, value)
    _require_rule(name, array, rule, like)
    return array


def _require_rule(name: str, array: Array, rule: str, like: Any) -> None:
    if not traced(array) and array.size:
        # A range holds throughout if it does at the extremes, and those are NaN if any entry is.
        is_range = array.dtype.kind != "f" or rule not in (COUNT, "True or False")
        judged = array
        if is_range:
            ends = (np.min,) if rule == COUNT else (np.min, np.max)
            judged = np.array([end(array) for end in ends], float)
        if not _RULES[rule](judged).all():
            wrong = np.flatnonzero(~_RULES[rule](array.astype(float)))[0]
            where = f" at position {wrong}" if array.ndim else ""
            raise InputError(f"{name} must be {rule}, and is {array.flat[wrong]:g}{where}.")
    if like is not None and array.shape not in ((), np.shape(like)):
        raise InputError(f"{name} must be one number or have the shape {np.shape(like)}.")


def scalar(name: str, value: Any, rule: str = "finite") -> Array:
    if (array := checked(name, value, rule)).shape != ():
        raise InputError(f"{name} must be one number. Use jax.vmap for many.")
    return array


def holds(condition: Any) -> bool:
    return traced(condition) or bool(np.all(condition))


def require(condition: Any, message: str) -> None:
    if not holds(condition):
        raise InputError(message)
