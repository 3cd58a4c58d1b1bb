"""What a traced function does with its parameters: how large its arrays are, and whether it jumps."""

import functools
from collections.abc import Sequence
from typing import Any

from jbayes.numerics import compat
from jbayes.numerics.compat import Jaxpr
from jbayes.numerics.exactness import before_jumps
from jbayes.numerics.records import Tree
from jbayes.numerics.tracing import Program, traced_in


def largest_array(functions: Tree) -> int:
    """The entries of the largest array that depends on more than the data, in any of `functions`.

    The data are each function's last argument.
    """
    return max([1, *(_of_program(function.program) for function in traced_in(functions))])


def has_jumps(functions: Tree) -> bool:
    """Whether anything but the data reaches a comparison or a rounding. It may still be smooth."""
    return any(_has_jumps(function.program) for function in traced_in(functions))


@functools.lru_cache(maxsize=256)
def _has_jumps(program: Program) -> bool:
    count = len(program.jaxpr.outvars)
    strict = before_jumps(program.jaxpr, [True] * count, [False] * count)[1]
    return not strict.isdisjoint(_parameters(program))


def _parameters(program: Program) -> Sequence[Any]:
    return program.jaxpr.invars[
        : program.arguments.num_leaves - program.arguments.children()[-1].num_leaves
    ]


@functools.lru_cache(maxsize=256)
def _of_program(program: Program) -> int:
    return _largest(program.jaxpr, _parameters(program))


def _largest(jaxpr: Jaxpr, inputs: Sequence[Any]) -> int:
    varying, largest = set(inputs), 1
    for equation in jaxpr.eqns:
        varies = [not compat.is_literal(v) and v in varying for v in equation.invars]
        if any(varies):
            varying.update(equation.outvars)
            sizes = [getattr(v.aval, "size", 1) for v in equation.outvars]
            for inner in compat.inner_jaxprs(equation):
                # A call's inputs are its body's. In a loop or a branch, any of them may vary.
                same = compat.called_jaxpr(equation) is not None
                own = [v for i, v in enumerate(inner.invars) if not same or varies[i]]
                sizes.append(_largest(inner, own))
            largest = max([largest, *sizes])
    return largest
