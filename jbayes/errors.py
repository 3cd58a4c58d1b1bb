"""The error and the warning that jbayes raises, and checks of simple arguments."""

import difflib
import inspect
import itertools
import math
import numbers
import traceback
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np


class InputError(ValueError):
    """An argument, a model or a file cannot be used. The message names the cause.

    Example:
        >>> import jbayes as jb
        >>> jb.interval(1, 0)
        Traceback (most recent call last):
        jbayes.errors.InputError: interval needs low < high, not low=1 and high=0.
    """


class ConvergenceWarning(UserWarning):
    """The result cannot be trusted as it stands. The message says why.

    Example:
        >>> import jbayes as jb, numpy as np, warnings
        >>> trend = np.arange(400.0).reshape(4, 100)
        >>> with warnings.catch_warnings(action="error", category=jb.ConvergenceWarning):
        ...     jb.Fit.from_draws({"x": trend})
        Traceback (most recent call last):
        jbayes.errors.ConvergenceWarning: The fit has not converged. ...
    """


def warn_unconverged(message: str) -> None:
    """Issue a `ConvergenceWarning` that points to the user's own line, however deep this call is."""
    modules = (
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    ours = itertools.takewhile(lambda name: name.startswith("jbayes."), modules)
    warnings.warn(message, ConvergenceWarning, stacklevel=1 + len(list(ours)))


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """`value` as an int. Floats such as 1e4 pass; True and 2.5 do not."""
    if not (_is_number(value) and value >= minimum and value < math.inf and value == int(value)):
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def number_between(name: str, value: Any, low: float = 0, high: float = math.inf) -> float:
    """`value` as a float strictly between `low` and `high`."""
    if not (_is_number(value) and low < value < high):
        bounds = f"above {low}" if high == math.inf else f"between {low} and {high}"
        raise InputError(f"{name} must be a finite number {bounds}, not {value!r}.")
    return float(value)


def as_floats(name: str, values: Any) -> np.ndarray:
    """An array of floats, in which a masked entry is NaN."""
    try:
        if np.ma.is_masked(values):
            values = values.astype(float).filled(np.nan)
        return np.asarray(values, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers: {error}") from error


def is_count(values: np.ndarray) -> np.ndarray:
    return np.isfinite(values) & (values >= 0) & (values == np.round(values))


def known_names(argument: str, names: Iterable[Any], known: Iterable[str]) -> None:
    """Refuse the first of `names` that is not known, and suggest the nearest."""
    choices = list(known)
    for name in names:
        if name not in choices:
            nearest = difflib.get_close_matches(str(name), [str(c) for c in choices], n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Use {listing(choices, 24)}."
            raise InputError(f"{argument} names {name!r}, which does not exist. {hint}")


def listing(items: Iterable[Any], limit: int = 8) -> str:
    """The first few items, for a message."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - limit:,} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + rest


def _is_number(value: Any) -> bool:
    if getattr(value, "shape", None) == ():
        value = value.item()
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
