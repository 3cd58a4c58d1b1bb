"""A NumPyro model with its arguments, some of which are traced as data."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpyro import handlers

from jbayes.errors import InputError
from jbayes.model.data import as_arrays, is_list_of_numbers
from jbayes.numerics.records import Tree

# An argument's name, and then the keys of any dicts inside it.
Path = tuple[Any, ...]
# Stands among the arguments for values that are given to sites by name.
SITES = "site values"


@dataclasses.dataclass(frozen=True)
class Call:
    fn: Callable[..., Any]
    arguments: dict[str, Any]

    @staticmethod
    def of(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Call":
        try:
            bound = _signature(fn).bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"args and kwargs do not fit the model: {error}.") from error
        bound.apply_defaults()
        return Call(fn, dict(bound.arguments))

    def __call__(self, data: Tree) -> Any:
        bound = _signature(self.fn).bind_partial()
        bound.arguments.update(merged(self.arguments, data))
        given = bound.arguments.pop(SITES, None)
        fn = handlers.condition(self.fn, data=given) if given else self.fn
        return fn(*bound.args, **bound.kwargs)

    def replacing(self, arguments: Mapping[str, Any]) -> "Call":
        return Call(self.fn, merged(self.arguments, arguments))


def traceable(value: Any, kinds: str = "biuf") -> Tree:
    """The part of an argument that can be data, or None."""
    if isinstance(value, dict):
        parts = {name: traceable(part, kinds) for name, part in value.items()}
        return {name: part for name, part in parts.items() if part is not None} or None
    value = np.asarray(value) if is_list_of_numbers(value) else value
    if hasattr(value, "columns") or not (hasattr(value, "shape") or isinstance(value, float)):
        return None
    kind = np.asarray(value).dtype.kind
    return as_arrays(value) if kind in kinds and (kind == "f" or np.ndim(value)) else None


def merged(arguments: Mapping[str, Any], data: Mapping[str, Any]) -> dict[str, Any]:
    inner = {
        name: merged(arguments[name], part)
        for name, part in data.items()
        if isinstance(part, dict) and isinstance(arguments.get(name), dict)
    }
    return {**arguments, **data, **inner}


def flat(arguments: Mapping[str, Any], start: Path = ()) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    for name, value in arguments.items():
        path = (*start, name)
        found |= flat(value, path) if isinstance(value, dict) else {path: value}
    return found


def nested(entries: Mapping[Path, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for (*outer, name), value in entries.items():
        inner = found
        for key in outer:
            inner = inner.setdefault(key, {})
        inner[name] = value
    return found


def arrays(arguments: Mapping[Path, Any]) -> dict[Path, np.ndarray]:
    """Those that are numbers along one or more axes."""
    found = {path: traceable(value) for path, value in arguments.items()}
    return {path: np.asarray(value) for path, value in found.items() if np.ndim(value)}


def spelt(path: Path) -> str:
    return path[0] + "".join(f"[{key!r}]" for key in path[1:])


def _signature(fn: Any) -> inspect.Signature:
    """A NumPyro handler passes its arguments on to the model that it wraps."""
    return _signature(fn.fn) if hasattr(fn, "process_message") else inspect.signature(fn)
