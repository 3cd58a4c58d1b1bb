"""Users' functions as values: traced afresh on each call, and compared by what they compute.

A cache keyed on a function's identity would keep the old value of a global that has changed since.
A `Traced` is equal to another when their jaxprs are, and the arrays it captured are its leaves.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jbayes.numerics import bits, compat, staleness
from jbayes.numerics.compat import Jaxpr
from jbayes.numerics.exactness import with_exact_division
from jbayes.numerics.hashing import Hash
from jbayes.numerics.records import Record, Tree, Values, static
from jbayes.numerics.threads import refuse_if_forked

# Under a value that it has not seen, JAX finds none of its cached traces.
_epoch, _epochs = jax.make_user_context(0), itertools.count(1)


class Outside(NamedTuple):
    """What a jaxpr refers to that Python can change later."""

    # The callbacks of every equation, those inside loops and calls included.
    callbacks: list[Any]
    # Whether the result of some callback enters the computation.
    calls_back: bool
    # NumPy arrays that an inner `jit` holds without copying them.
    arrays: list[np.ndarray]


_outsides: weakref.WeakKeyDictionary[Any, Outside] = weakref.WeakKeyDictionary()


class Program:
    """A jaxpr with the trees of its arguments and results."""

    def __init__(self, jaxpr: Jaxpr, arguments: Tree, results: Tree) -> None:
        self.jaxpr = jaxpr
        self.arguments = jax.tree.structure(arguments)
        self.results = results
        digest = Hash()
        digest.sha.update(f"{self.arguments}{jax.tree.structure(results)}".encode())
        digest.add_jaxpr(jaxpr)
        self.digest = digest.sha.hexdigest()
        self.outside = _outside(jaxpr)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Program):
            return False
        # A callback's Python code is not in the jaxpr, so only its identity can stand for it.
        return self.digest == other.digest and self.outside.callbacks == other.outside.callbacks

    def __repr__(self) -> str:
        return f"Program({self.digest})"

    @functools.cached_property
    def to_run(self) -> Any:
        try:
            return with_exact_division(self.jaxpr, [False] * len(self.jaxpr.outvars))
        except Exception:
            # It rebuilds JAX's own records. Without it, the program runs as JAX would run it.
            return self.jaxpr

    def shapes(self) -> Tree:
        """The tree of arguments, with each one's shape and type."""
        return self.arguments.unflatten([v.aval for v in self.jaxpr.invars])

    def takes(self, *args: Tree) -> bool:
        """Whether the arguments are like those that it was traced for."""
        leaves, structure = jax.tree.flatten(args)
        return structure == self.arguments and all(
            (np.shape(leaf), getattr(leaf, "dtype", type(leaf))) == (v.aval.shape, v.aval.dtype)
            for leaf, v in zip(leaves, self.jaxpr.invars, strict=True)
        )

    def reads(self) -> Tree:
        """The tree of arguments, with True where the function looks at one."""
        inputs = [v for equation in self.jaxpr.eqns for v in equation.invars]
        read = {v for v in (*inputs, *self.jaxpr.outvars) if not compat.is_literal(v)}
        return self.arguments.unflatten([v in read for v in self.jaxpr.invars])


class Traced(Record):
    """A function frozen at one moment, for arguments of fixed shapes."""

    captured: list[Any]
    program: Program = static()

    def __call__(self, *args: Tree) -> Tree:
        leaves = self.program.arguments.flatten_up_to(args)
        results = compat.evaluate_jaxpr(self.program.to_run, self.captured, *leaves)
        return jax.tree.structure(self.program.results).unflatten(results)

    def on_subset(self, values: Values, *rest: Tree) -> Tree:
        """Call a function of a dict with only those of `values` that it was traced with."""
        names = self.program.arguments.children()[0].node_data()[1]
        return self({name: values[name] for name in names}, *rest)


def trace(function: Callable[..., Tree], *args: Tree) -> Traced:
    """Trace `function` on arguments like `args`: arrays or `jax.ShapeDtypeStruct`s."""

    refuse_if_forked()

    def once() -> Any:
        # JAX caches traces by identity; a new lambda makes it read the function's globals again.
        return jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*args)

    closed = None
    if not staleness.hides_traces(function):
        # An old trace can cause an error too. A real error comes again below.
        with contextlib.suppress(Exception):
            closed, results = once()
    if closed is not None and not staleness.nests_users_code(closed.jaxpr):
        return _copied(closed, args, results)
    with _epoch(next(_epochs)):
        closed, results = once()
        return _copied(closed, args, results)


def traced_in(tree: Tree) -> list[Traced]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Traced))
    return [leaf for leaf in leaves if isinstance(leaf, Traced)]


@functools.cache
def key_shape() -> jax.ShapeDtypeStruct:
    """A stand-in for a random key, to trace with."""
    return jax.eval_shape(bits.any_key)


def fingerprint(tree: Tree) -> str:
    """A hash of a tree's structure, programs and values that is the same in every process."""
    leaves, structure = jax.tree.flatten(tree)
    digest = Hash()
    digest.add_text(str(structure))
    for leaf in leaves:
        digest.add(leaf)
    return digest.sha.hexdigest()


def _copied(closed: Any, args: Tree, results: Tree) -> Traced:
    captured = [c if isinstance(c, jax.Array) else np.array(c) for c in closed.consts]
    return Traced(captured, Program(closed.jaxpr, args, results))


def _outside(jaxpr: Jaxpr) -> Outside:
    if jaxpr not in _outsides:
        calls = [e for e in jaxpr.eqns if "callback" in e.params]
        callbacks = [e.params["callback"] for e in calls]
        calls_back, arrays = any(e.primitive.name == "pure_callback" for e in calls), []
        for inner in (inner for e in jaxpr.eqns for inner in staleness.inner_jaxprs(e)):
            found = _outside(inner)
            callbacks += found.callbacks
            calls_back |= found.calls_back
            held = (c for c in getattr(inner, "consts", ()) if not isinstance(c, jax.Array))
            arrays += [*found.arrays, *held]
        _outsides[jaxpr] = Outside(callbacks, calls_back, arrays)
    return _outsides[jaxpr]
