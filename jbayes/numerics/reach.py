"""What a Python value can reach: its parts, and a function's code, closure and globals."""

import dataclasses
import functools
import hashlib
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jbayes.numerics import compat

# Their functions are taken by name, since nobody edits them between two calls.
_LIBRARIES = sys.stdlib_module_names | {
    *("jbayes", "jax", "jaxlib", "numpyro", "optax", "numpy", "scipy", "pandas", "formulaic"),
    *("arviz", "arviz_base", "arviz_stats", "xarray", "matplotlib", "statsmodels", "sklearn"),
}
_SCALARS = {type(None), bool, int, float, complex, str, bytes}
_MOST_PARTS = 4000
# Stands for the rest of a value that is too intricate to list.
_UNKNOWN = "<too many parts>"

Parts = Callable[[Any], list[Any]]


def in_library(value: Any) -> bool:
    """Whether a function, class or module belongs to Python or to a well-known package."""
    if isinstance(value, types.ModuleType):
        name = value.__name__
    elif isinstance(value, types.FunctionType):
        name = value.__globals__.get("__name__", "")
    else:
        name = getattr(value, "__module__", "")
    return str(name).partition(".")[0] in _LIBRARIES


def parts_of(value: Any) -> list[Any]:
    """What a value refers to directly, in an order that is the same in every process."""
    if isinstance(value, types.FunctionType):
        return _parts_of_function(value)
    if isinstance(value, types.CodeType | np.ndarray | np.generic):
        return []
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, value.keywords]
    if isinstance(value, Mapping):
        return [part for item in sorted(value.items(), key=lambda i: str(i[0])) for part in item]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, types.ModuleType | type):
        if not isinstance(value, type) or in_library(value):
            return []
        members = [m for n, m in vars(value).items() if callable(m) or not n.startswith("__")]
        return [*value.__bases__, *members]
    if isinstance(value, property):
        return [value.fget]
    if hasattr(type(value), "iloc"):
        return [dict(value.items())] if value.ndim == 2 else [value.to_numpy()]
    if isinstance(value, jax.Array):
        return []
    fields = getattr(value, "__dict__", {})
    if "__wrapped__" in fields:
        return [value.__wrapped__]
    if dataclasses.is_dataclass(value):
        fields = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
    return [type(value), *parts_of(fields)]


def reachable(root: Any, parts: Parts = parts_of) -> Iterator[Any]:
    """The root and all that it leads to, depth first."""
    waiting, seen = [root], dict[int, Any]()
    while waiting:
        value = waiting.pop()
        yield value
        if type(value) in _SCALARS or id(value) in seen:
            continue
        if len(seen) == _MOST_PARTS:
            yield _UNKNOWN
            return
        seen[id(value)] = value
        waiting += reversed(parts(value))


def contents(root: Any, parts: Parts = parts_of) -> list[Any]:
    """All that the root leads to, as text, floats and arrays of numbers."""
    return [plain(value) for value in reachable(root, parts)]


def is_whole(found: list[Any]) -> bool:
    """Whether `contents` came to the end."""
    return found[-1] is not _UNKNOWN


def plain(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value if type(value) in (float, str) else repr(value)
    if isinstance(value, types.CodeType):
        return _hash_of(value)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        if compat.is_tracer(value):
            return "a tracer"
        if isinstance(value, jax.Array) and not isinstance(value.dtype, np.dtype):
            value = jax.random.key_data(value)
        array = np.asarray(value)
        return array if array.dtype.kind in "biuf" else str(array.tolist())
    if isinstance(value, list | tuple | Mapping | set):
        return f"{len(value)} entries"
    if isinstance(value, range | slice | np.dtype):
        return repr(value)
    if isinstance(value, types.ModuleType) or (callable(value) and in_library(value)):
        return str(getattr(value, "__name__", ""))
    # A user's function is known by its code, so it may be renamed or moved.
    return type(value).__name__


def _parts_of_function(function: Any) -> list[Any]:
    held = []
    for cell in function.__closure__ or ():
        try:
            held.append(cell.cell_contents)
        except ValueError:  # The variable has no value yet.
            continue
    if in_library(function):
        return held
    names = names_in(function.__code__)
    held += [function.__globals__[name] for name in names if name in function.__globals__]
    modules: list[Any] = []
    for value in held:  # It grows, to take in a module's own modules.
        if isinstance(value, types.ModuleType) and not in_library(value) and value not in modules:
            modules.append(value)
            held += [vars(value)[name] for name in names if name in vars(value)]
    return [function.__code__, *held, *(function.__defaults__ or ()), function.__kwdefaults__]


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that code names, in the functions that it defines too."""
    inner = (names_in(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return tuple(sorted(set(code.co_names).union(*inner)))


def constants_in(code: types.CodeType) -> Iterator[Any]:
    for value in reachable(code.co_consts):
        yield from constants_in(value) if isinstance(value, types.CodeType) else [value]


@functools.lru_cache(maxsize=1024)
def _hash_of(code: types.CodeType) -> str:
    """Without its name, file and line numbers."""
    parts = code.co_code, code.co_names, contents(code.co_consts)
    return hashlib.sha256(repr(parts).encode()).hexdigest()
