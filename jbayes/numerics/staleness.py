"""Whether JAX may have answered from an old trace of a user's function.

`jit`, `scan`, `cond` and their like keep each function's first trace, with the globals that it read
then. Tracing everything again would cure that, but would also retrace every `jax.numpy` function.
"""

import types
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jbayes.numerics import compat, reach
from jbayes.numerics.compat import Equation, Jaxpr

# Their code reads no setting of a user's.
JAX = f"{Path(jax.__file__).parent.as_posix()}/_src/"
_JBAYES = f"{Path(__file__).parents[1].as_posix()}/"
_NUMPYRO = "-packages/numpyro/"
# The parts of JAX that wrap a function which they are given, and so hide where it came from.
_WRAPPERS = (
    "/control_flow/",
    "ad_checkpoint.py",
    "ufunc_api.py",
    " _piecewise",
    "/lax/slicing.py",
)
# Among those, the test of a `fori_loop`'s counter wraps nothing.
_LOOP_TEST = " _fori_cond_fun"
# These can leave no mark of a cached trace in the jaxpr: `jit` does with inline=True.
_UNMARKED = {"jit", "closure_convert", "make_jaxpr", "eval_shape", "frompyfunc"}
# A longer list or dict is taken to hold data.
_MOST_ENTRIES = 100
_verdicts: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def inner_jaxprs(equation: Equation) -> Iterator[Any]:
    for value in equation.params.values():
        for inner in value if type(value) is tuple else (value,):
            if isinstance(inner, compat.JAXPRS):
                yield inner


def source_of(traced: Any) -> str:
    """The file, line and name of the function behind a jaxpr, or behind a rule that JAX holds."""
    name, _, place = str(getattr(traced.debug_info, "func_src_info", "")).partition(" at ")
    return f"{place} {name}".replace("\\", "/")


def is_fixed(traced: Any) -> bool:
    """Whether that function is a library's own."""
    source = source_of(traced)
    if source.startswith(JAX):
        return source.endswith(_LOOP_TEST) or not any(wrapper in source for wrapper in _WRAPPERS)
    return source.startswith(_JBAYES) or _NUMPYRO in source


def nests_users_code(jaxpr: Jaxpr) -> bool:
    """Whether some call, loop or branch in a jaxpr is a trace of a user's function."""
    return any(_is_or_nests(inner) for e in jaxpr.eqns for inner in inner_jaxprs(e))


def hides_traces(function: Any) -> bool:
    """Whether a function leads to a cached trace that its jaxpr may not show."""
    return any(
        _UNMARKED & {*reach.names_in(value)} if type(value) is types.CodeType else _is_jitted(value)
        for value in reach.reachable(function, _code_in)
    )


def _is_jitted(value: Any) -> bool:
    """A user's function under `jax.jit`."""
    return hasattr(type(value), "lower") and callable(value) and not reach.in_library(value)


def _code_in(value: Any) -> list[Any]:
    parts = reach.parts_of(value)
    return parts if isinstance(value, types.MethodType) else [p for p in parts if _may_be_code(p)]


def _may_be_code(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return len(value) <= _MOST_ENTRIES
    return callable(value) or type(value) is types.CodeType or not reach.in_library(type(value))


def _is_or_nests(inner: Any) -> bool:
    if inner not in _verdicts:
        jaxpr = getattr(inner, "jaxpr", inner)
        _verdicts[inner] = not is_fixed(jaxpr) or nests_users_code(jaxpr)
    return _verdicts[inner]
