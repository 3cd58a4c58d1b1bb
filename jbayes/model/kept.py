"""A user's function as it was when a fit was made, whatever its globals become."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jbayes.errors import InputError
from jbayes.model.probes import Readings
from jbayes.numerics import compat
from jbayes.numerics.programs import precision
from jbayes.numerics.records import Tree
from jbayes.numerics.tracing import Traced, fingerprint

_REMEDY = "Undo the change, or sample again. Pass values that vary between fits as data."


class Kept:
    """Called like `function(..., p, data)`, it runs the trace that was made at first.

    Other shapes or another precision need `function` itself, and are refused if it has changed.

    Args:
        label: The function's name, for messages.
        function: The user's function.
        traced: Its trace in float64.
        retrace: Traces it for the same shapes again.
        read: Evaluates a trace at fixed points. A callback's code can be watched in no other way.
    """

    def __init__(
        self,
        label: str,
        function: Callable[..., Tree],
        traced: Traced,
        retrace: Callable[[], Traced],
        read: Callable[[Traced], Readings] | None = None,
    ) -> None:
        self.label, self.function, self.traced, self._retrace = label, function, traced, retrace
        outside = traced.program.outside
        self._read = read if outside.calls_back else None
        self._readings = self._read and self._read(traced).to_json()
        self._arrays = outside.arrays and fingerprint(outside.arrays)

    def __call__(self, *args: Tree) -> Tree:
        fitted = self._fitted(*args)
        if fitted is None or not self.traced.program.takes(*fitted):
            self.require_unchanged()
            return self.function(*args)
        self.require_intact()
        return self.traced(*fitted)

    @compat.outside_any_trace()  # A caller may be tracing.
    def require_intact(self) -> None:
        """Refuse if something has changed that the trace refers to but could not copy."""
        arrays = self.traced.program.outside.arrays
        if (arrays and fingerprint(arrays) != self._arrays) or (
            self._read and not self._read(self.traced).agree(self._readings).all()
        ):
            raise InputError(
                f"{self.label} has changed since the fit was made, in a callback or in an array "
                f"under jax.jit, which a fit cannot keep. {_REMEDY}"
            )

    @compat.outside_any_trace()
    def require_unchanged(self) -> None:
        """Refuse unless the Python function still does what the trace does."""
        self.require_intact()
        try:
            with precision(np.float64):
                same = fingerprint(self._retrace()) == fingerprint(self.traced)
        except InputError:
            same = False
        if not same:
            raise InputError(
                f"{self.label}, or a variable that it reads, has changed since the fit was made, "
                f"and this needs to run it again. {_REMEDY}"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        """A jaxpr cannot be pickled."""
        self.require_unchanged()
        return functools.partial, (self.function,)

    def _fitted(self, *args: Tree) -> tuple[Tree, ...] | None:
        """The arguments, with just the values that the trace takes; None if they cannot be."""
        program = self.traced.program
        if len(args) != len(program.arguments.children()) or not isinstance(args[-2], Mapping):
            return None
        if jnp.result_type(float) != np.float64:
            return None
        *keys, given, data = args
        values, reads = {}, program.reads()[-2]
        for name, like in program.shapes()[-2].items():
            # As the function itself would, this raises KeyError for a value that it needs.
            value = jnp.asarray(given[name]) if reads[name] else np.zeros(like.shape, like.dtype)
            values[name] = (
                value.astype(like.dtype) if value.dtype.kind == like.dtype.kind else value
            )
        return *keys, values, data


class SelfContained(functools.partial):
    """A function that reads nothing that could change, so a fit holds it as it is."""


def needs_keeping(function: Any) -> bool:
    return not (is_built_in(function) or isinstance(function, SelfContained))


def guarded(check: Callable[[], None], function: Callable[..., Tree], *args: Tree) -> Tree:
    """A function that has no trace of its own, and runs only while the others are unchanged."""
    check()
    return function(*args)


def is_built_in(function: Any) -> bool:
    """The functions of jbayes' own models read nothing but their arguments."""
    while isinstance(function, functools.partial):
        function = function.func
    return function is None or str(getattr(function, "__module__", "")).startswith("jbayes.models.")
