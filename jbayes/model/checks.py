"""Tracing a user's function, with each failure put in the user's terms."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.errors import InputError, listing
from jbayes.model.space import Space
from jbayes.numerics.records import Array, Tree
from jbayes.numerics.tracing import Traced, trace

_ADVICE: dict[Any, str] = {
    jax.errors.TracerArrayConversionError: (
        "passes a traced value to NumPy or SciPy, or indexes a NumPy array with one. "
        "Use jax.numpy and jax.scipy in their place, and put arrays in data"
    ),
    jax.errors.TracerBoolConversionError: (
        "uses a traced value in `if`, `and`, `or`, `min` or `max`. Use jnp.where or jax.lax.cond"
    ),
    jax.errors.NonConcreteBooleanIndexError: (
        "selects with a boolean mask, whose result has no fixed shape. Use jnp.where"
    ),
    (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError): (
        "needs a traced value as a plain number, as `math.log`, `float`, `range` and shapes do. "
        "Use jax.numpy, and take sizes from `array.shape`, not from data"
    ),
}


def trace_checked(label: str, function: Callable[..., Tree], *args: Tree) -> Traced:
    """`trace`, where an error of the user's function is an InputError that names `label`."""
    try:
        return trace(function, *args)
    except InputError:
        raise
    except Exception as error:
        for kind, advice in _ADVICE.items():
            if isinstance(error, kind):
                raise InputError(f"{label} {advice}.") from error
        if isinstance(error, KeyError):
            message = f"{label} looks up {error}, which is neither a parameter nor in data."
            raise InputError(message) from error
        first_line = str(error).strip().partition("\n")[0]
        raise InputError(f"{label} raised {type(error).__name__}: {first_line}") from error


def scalar(label: str, value: Any) -> Array:
    if value is None:
        raise InputError(f"{label} returned None. It must return one number.")
    if not hasattr(value, "shape") and not isinstance(value, int | float):
        raise InputError(f"{label} must return one number, not a {type(value).__name__}.")
    if np.shape(value) != ():
        raise InputError(
            f"{label} must return a scalar, not an array of shape {np.shape(value)}. "
            "Sum its terms with .sum()."
        )
    if jnp.iscomplexobj(value):
        raise InputError(f"{label} must return a real number, not a complex one.")
    return jnp.asarray(value, float)


def new_values(label: str, result: Any, space: Space) -> dict[str, Array]:
    """What a user's function drew for `space`: a dict, or for one parameter its bare value."""
    if not isinstance(result, Mapping) and len(space.names) == 1:
        result = {space.names[0]: result}
    if not isinstance(result, Mapping) or set(result) != set(space.names):
        got = listing(result) if isinstance(result, Mapping) else f"a {type(result).__name__}"
        raise InputError(f"{label} must return a dict of {listing(space.names)}; it gave {got}.")
    values = {}
    for name, support in space.items():
        value = jnp.asarray(result[name])
        if value.shape != support.shape:
            raise InputError(
                f"{label} gave {name} the shape {value.shape}; it is declared as {support}."
            )
        values[name] = value if name in space.discrete else value.astype(support.dtype)
    return values
