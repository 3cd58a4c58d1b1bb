"""Hashes of jaxprs and values that are the same in every process."""

import functools
import hashlib
import re
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.numerics import compat
from jbayes.numerics.compat import Equation, Jaxpr
from jbayes.numerics.staleness import JAX, is_fixed, source_of

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
# Bookkeeping of `jit` that is slow to print and does not change the result.
_COSMETIC = {"in_shardings", "out_shardings", "in_layouts", "out_layouts", "ctx_mesh", "sharding"}
# The parameter under which an equation holds a custom derivative, not yet traced.
_RULES = {"custom_jvp_call": "jvp_jaxpr_fun", "custom_vjp_call": "bwd"}
# A Hessian is the highest derivative that jbayes takes.
_ORDER = 2
_inner_digests: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()


class Hash:
    """SHA-256 of what is added. Given a list `floats`, it puts the floats there and not in the hash."""

    def __init__(self, floats: list[np.ndarray] | None = None, order: int = _ORDER) -> None:
        self.sha, self.floats, self._order = hashlib.sha256(), floats, order

    def add_text(self, text: str) -> None:
        self.sha.update(_ADDRESS.sub("", text).encode())

    def add_jaxpr(self, jaxpr: Jaxpr) -> None:
        numbers: dict[Any, int] = {}

        def add(variables: Any) -> None:
            for v in variables:
                if compat.is_literal(v):
                    self.add(np.asarray(v.val, v.aval.dtype))
                else:
                    number = numbers.setdefault(v, len(numbers))
                    self.sha.update(f"{number}{_describe(v.aval)}".encode())

        add([*jaxpr.constvars, *jaxpr.invars])
        for equation in jaxpr.eqns:
            self.sha.update(equation.primitive.name.encode())
            for name, value in equation.params.items():
                if name not in _COSMETIC:
                    self.add(value)
            add([*equation.invars, *equation.outvars])
            if self._order and _has_users_rule(equation):
                self._add_inner(_derivative(equation), self._order - 1)
        add(jaxpr.outvars)

    def add(self, value: Any) -> None:
        if isinstance(value, compat.JAXPRS):
            self._add_inner(value, self._order)
        elif type(value) in (tuple, list):
            self.sha.update(b"(")
            for item in value:
                self.add(item)
        elif hasattr(value, "__array__") and not isinstance(value, type):
            if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
                value = jax.random.key_data(value)
            array = np.asarray(value, order="C")
            self.sha.update(f"{array.dtype.str}{array.shape}".encode())
            if self.floats is not None and array.dtype.kind == "f":
                self.floats.append(array)
            else:
                self.sha.update(array.reshape(-1).view(np.uint8).data)
        elif not callable(value):  # A function would print its file and line.
            self.add_text(repr(value))

    def _add_inner(self, jaxpr: Jaxpr, order: int) -> None:
        """JAX reuses the jaxprs of jitted functions, so each is hashed once."""
        if jaxpr is None:
            return
        reusable = self.floats is None and order == _ORDER
        digest = _inner_digests.get(jaxpr) if reusable else None
        if digest is None:
            inner = Hash(self.floats, order)
            inner.add(list(getattr(jaxpr, "consts", ())))
            inner.add_jaxpr(getattr(jaxpr, "jaxpr", jaxpr))
            digest = inner.sha.digest()
            if reusable:
                _inner_digests[jaxpr] = digest
        self.sha.update(digest)


@functools.lru_cache(maxsize=1024)
def _describe(aval: Any) -> str:
    return str(aval.str_short())


def _has_users_rule(equation: Equation) -> bool:
    if (name := _RULES.get(equation.primitive.name)) is None:
        return False
    rule, function = equation.params[name], equation.params["call_jaxpr"]
    function = getattr(function, "jaxpr", function)
    # `defjvps` hides a rule's source, and a user may have given one to a function of JAX's.
    hidden = "custom_derivatives.py" in source_of(rule)
    return not (is_fixed(rule) and is_fixed(function)) or (
        hidden and source_of(function).startswith(JAX)
    )


def _derivative(equation: Equation) -> Any:
    """The jaxpr of an equation's custom derivative; None if the rule cannot be traced."""
    alone = compat.jaxpr_of(equation)
    inputs = alone.invars
    first = equation.params["num_consts"]
    floats = [i for i, v in enumerate(inputs) if jnp.issubdtype(v.aval.dtype, jnp.inexact)]
    moving = [i for i in floats if i >= first]

    def derivative(*values: Any) -> Any:
        def call(moved: dict[int, Any]) -> list[Any]:
            results = compat.evaluate_jaxpr(alone, [], *(dict(enumerate(values)) | moved).values())
            return [x for x in results if jnp.issubdtype(x.dtype, jnp.inexact)]

        point = {i: values[i] for i in moving}
        if equation.primitive.name == "custom_jvp_call":
            return jax.jvp(call, [point], [point])
        results, backward = jax.vjp(call, point)
        return results, backward(results)

    try:
        return jax.make_jaxpr(derivative)(*(v.aval for v in inputs))
    except Exception:  # Whatever needs the derivative will meet the error again, and report it.
        return None
