"""Users' functions as values: traced afresh on each call, and compared by what they compute.

A cache keyed on a function's identity would keep the old value of a global that has changed since.
A `Traced` is equal to another when their jaxprs are, and the arrays it captured are its leaves.
"""

import functools
import hashlib
import re
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jbayes.numerics.records import Record, Tree, Values, static

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_JAXPRS = (core.Jaxpr, core.ClosedJaxpr)
# Bookkeeping of `jit` that is slow to print and does not change the result.
_COSMETIC = {"in_shardings", "out_shardings", "in_layouts", "out_layouts", "ctx_mesh", "sharding"}
_inner_digests: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()
_inner_callbacks: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


class Program:
    """A jaxpr with the trees of its arguments and results."""

    def __init__(self, jaxpr: Any, arguments: Tree, results: Tree) -> None:
        self.jaxpr = jaxpr
        self.arguments = jax.tree.structure(arguments)
        self.results = results
        digest = hashlib.sha256(f"{self.arguments}{jax.tree.structure(results)}".encode())
        _digest_jaxpr(jaxpr, digest)
        self.digest = digest.hexdigest()
        # A callback's Python code is not in the jaxpr, so only its identity can stand for it.
        self._callbacks = _callbacks(jaxpr)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Program):
            return False
        return self.digest == other.digest and self._callbacks == other._callbacks

    def __repr__(self) -> str:
        return f"Program({self.digest})"

    def largest_array(self) -> int:
        """The number of elements in the largest array that depends on more than the data.

        The data are the last argument.
        """
        first = self.arguments.num_leaves - self.arguments.children()[-1].num_leaves
        moving, largest = set(self.jaxpr.invars[:first]), 1
        for equation in self.jaxpr.eqns:
            if any(isinstance(v, core.Var) and v in moving for v in equation.invars):
                moving.update(equation.outvars)
                largest = max(largest, *(getattr(v.aval, "size", 1) for v in equation.outvars), 1)
        return largest

    def reads(self) -> Tree:
        """The tree of arguments, with True where the function looks at one."""
        inputs = [v for equation in self.jaxpr.eqns for v in equation.invars]
        read = {v for v in (*inputs, *self.jaxpr.outvars) if isinstance(v, core.Var)}
        return self.arguments.unflatten([v in read for v in self.jaxpr.invars])


class Traced(Record):
    """A function frozen at one moment, for arguments of fixed shapes."""

    captured: list[Any]
    program: Program = static()

    def __call__(self, *args: Tree) -> Tree:
        leaves = self.program.arguments.flatten_up_to(args)
        results = jax.core.eval_jaxpr(self.program.jaxpr, self.captured, *leaves)
        return jax.tree.structure(self.program.results).unflatten(results)

    def on_subset(self, values: Values, *rest: Tree) -> Tree:
        """Call a function of a dict with only those of `values` that it was traced with."""
        names = self.program.arguments.children()[0].node_data()[1]
        return self({name: values[name] for name in names}, *rest)


def trace(function: Callable[..., Tree], *args: Tree) -> Traced:
    """Trace `function` on arguments like `args`: arrays or `jax.ShapeDtypeStruct`s."""
    # JAX caches traces by identity; a new lambda makes it read the function's globals again.
    closed, results = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*args)
    captured = [c if isinstance(c, jax.Array) else np.array(c) for c in closed.consts]
    return Traced(captured, Program(closed.jaxpr, args, results))


def key_shape() -> jax.ShapeDtypeStruct:
    """A stand-in for a random key, to trace with."""
    return jax.eval_shape(_any_key)


def _any_key() -> jax.Array:
    return jax.random.wrap_key_data(np.zeros(2, np.uint32), impl="threefry2x32")


def fingerprint(tree: Tree) -> str:
    """A hash of a tree's structure, programs and values that is the same in every process."""
    leaves, structure = jax.tree.flatten(tree)
    digest = hashlib.sha256(_ADDRESS.sub("", str(structure)).encode())
    for leaf in leaves:
        _digest_value(leaf, digest)
    return digest.hexdigest()


def _callbacks(jaxpr: Any) -> list[Any]:
    """The Python callbacks of every equation, those inside loops and calls included."""
    if jaxpr not in _inner_callbacks:
        found = [e.params["callback"] for e in jaxpr.eqns if "callback" in e.params]
        for value in (value for equation in jaxpr.eqns for value in equation.params.values()):
            for inner in value if type(value) is tuple else (value,):
                found += _callbacks(inner) if isinstance(inner, _JAXPRS) else []
        _inner_callbacks[jaxpr] = found
    return _inner_callbacks[jaxpr]


@functools.lru_cache(maxsize=1024)
def _describe(aval: Any) -> str:
    return str(aval.str_short())


def _inner_digest(jaxpr: Any) -> bytes:
    """JAX reuses the jaxprs of jitted functions, so each is hashed once."""
    if jaxpr not in _inner_digests:
        digest = hashlib.sha256()
        _digest_value(list(getattr(jaxpr, "consts", ())), digest)
        _digest_jaxpr(getattr(jaxpr, "jaxpr", jaxpr), digest)
        _inner_digests[jaxpr] = digest.digest()
    return _inner_digests[jaxpr]


def _digest_jaxpr(jaxpr: Any, digest: Any) -> None:
    numbers: dict[Any, int] = {}

    def add(variables: Any) -> None:
        for v in variables:
            if isinstance(v, core.Literal):
                _digest_value(np.asarray(v.val, v.aval.dtype), digest)
            else:
                digest.update(f"{numbers.setdefault(v, len(numbers))}{_describe(v.aval)}".encode())

    add([*jaxpr.constvars, *jaxpr.invars])
    for equation in jaxpr.eqns:
        digest.update(equation.primitive.name.encode())
        for name, value in equation.params.items():
            if name not in _COSMETIC:
                _digest_value(value, digest)
        add([*equation.invars, *equation.outvars])
    add(jaxpr.outvars)


def _digest_value(value: Any, digest: Any) -> None:
    if isinstance(value, _JAXPRS):
        digest.update(_inner_digest(value))
    elif type(value) in (tuple, list):
        digest.update(b"(")
        for item in value:
            _digest_value(item, digest)
    elif hasattr(value, "__array__") and not isinstance(value, type):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        array = np.asarray(value, order="C")
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8))
    elif not callable(value):  # A derivative rule would print its file and line.
        digest.update(_ADDRESS.sub("", repr(value)).encode())
