"""Which inputs each result of a function is computed from."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jbayes.model import checks
from jbayes.model.numpyro_bridge.arguments import flat, nested
from jbayes.numerics import compat
from jbayes.numerics.programs import compiled, to_host
from jbayes.numerics.records import Array, Tree, Values
from jbayes.numerics.tracing import Traced, key_shape


class Input(NamedTuple):
    # "key", "latent", or "argument". A captured array is both a "constant" and a "copy".
    kind: str
    name: Any


KEY = Input("key", None)
Inputs = frozenset[Input]


def constant(array: Array) -> Input:
    """Constants are known by their entries, so that they can be compared between traces."""
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    entries = np.asarray(array, float).tobytes()
    return Input("constant", (np.size(array), hashlib.sha256(entries).digest()))


def names(inputs: Inputs, kind: str) -> set[Any]:
    return {each.name for each in inputs if each.kind == kind}


def inputs_of(function: Callable[[Array, Values, Tree], Tree], values: Values, data: Tree) -> Tree:
    """The tree that `function(key, values, data)` returns, with the inputs of each leaf."""
    traced = checks.trace_checked("The NumPyro model", function, key_shape(), values, data)
    arguments = jax.tree.leaves(
        (
            KEY,
            {name: Input("latent", name) for name in values},
            nested({path: Input("argument", path) for path in flat(data)}),
        ),
        lambda node: isinstance(node, Input),
    )
    jaxpr = traced.program.jaxpr
    found = {v: frozenset([label]) for v, label in zip(jaxpr.invars, arguments, strict=True)}
    for place, (v, array) in enumerate(zip(jaxpr.constvars, traced.captured, strict=True)):
        # Within a trace, this tells apart two arrays that happen to be equal.
        found[v] = frozenset([constant(array), Input("copy", (np.size(array), place))])
    for equation in jaxpr.eqns:
        for result, operands in zip(equation.outvars, _operands(equation), strict=True):
            found[result] = frozenset().union(*(found[v] for v in operands))
    results = [
        frozenset([constant(np.asarray(v.val))]) if compat.is_literal(v) else found[v]
        for v in jaxpr.outvars
    ]
    return jax.tree.structure(traced.program.results).unflatten(results)


def _operands(equation: Any) -> list[list[Any]]:
    """Those that each result needs. For a loop or a call, JAX finds them."""
    operands = list(dict.fromkeys(v for v in equation.invars if not compat.is_literal(v)))
    if len(equation.outvars) == 1:
        return [operands]
    alone = compat.jaxpr_of(equation, operands)
    return [
        [
            v
            for v, used in zip(operands, compat.inputs_needed(alone, wanted.tolist()), strict=True)
            if used
        ]
        for wanted in np.eye(len(equation.outvars), dtype=bool)
    ]


def evaluated(function: Callable[..., Tree], *args: Tree) -> Tree:
    """`function(*args)` as one compiled program, which is kept for the next such call."""
    args = (checks.trace_checked("The NumPyro model", function, *args), *args)
    return to_host(compiled(Traced.__call__, args)(*args))
