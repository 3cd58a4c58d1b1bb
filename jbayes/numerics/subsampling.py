"""A traced function of many rows, estimated from a random few.

Every long axis is cut to the same random rows in each array that has it, and each sum along it is
weighted up to the full length. That is right only where rows are treated alike and apart, so any
other operation along such an axis, as in a time series, means that there is no subsample.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jbayes.numerics import compat
from jbayes.numerics.compat import Equation, Jaxpr
from jbayes.numerics.records import Array, Tree
from jbayes.numerics.tracing import Program, Traced

# An axis is long if the subsample is at most this share of it.
_LARGEST_SHARE = 1 / 8
# These may add or remove a long axis; the others must keep those that they are given.
_RESHAPING = frozenset(
    """broadcast_in_dim dot_general gather iota reduce_and reduce_max reduce_min reduce_or
    reduce_sum""".split()  # noqa: SIM905
)
_KEEPING = frozenset(
    """concatenate cumsum dynamic_slice pad reshape slice split squeeze stack transpose
    unstack""".split()  # noqa: SIM905
)
_LENGTHS = ("limit_indices", "new_sizes", "shape", "slice_sizes")


class Subsampled(Traced):
    """Both fields are keyed by the length of a long axis."""

    rows: dict[int, Array]
    weights: dict[int, Array]

    def __call__(self, *args: Tree) -> Tree:
        inputs = [*self.captured, *self.program.arguments.flatten_up_to(args)]
        results = self._evaluate(self.program.jaxpr, [self._cut(x) for x in inputs])
        return jax.tree.structure(self.program.results).unflatten(results)

    def without_rows(self) -> "Subsampled":
        """What is left when every sum over rows is 0: of a posterior density, its prior."""
        return self.replace(weights={length: 0 * x for length, x in self.weights.items()})

    def _cut(self, array: Array) -> Array:
        for axis, length in enumerate(np.shape(array)):
            if length in self.rows:
                array = jax.numpy.take(array, self.rows[length], axis, mode="clip")
        return array

    def _evaluate(self, jaxpr: Jaxpr, inputs: Sequence[Array]) -> list[Array]:
        """A value is None if it cannot be had from the subsample, which matters only if it is used."""
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

        def read(variable: Any) -> Array:
            return variable.val if compat.is_literal(variable) else known[variable]

        for equation in jaxpr.eqns:
            outputs = self._apply(equation, [read(v) for v in equation.invars])
            known.update(
                zip(equation.outvars, outputs or [None] * len(equation.outvars), strict=True)
            )
        return [read(v) for v in jaxpr.outvars]

    def _apply(self, equation: Equation, inputs: list[Array]) -> list[Array] | None:
        before, after = (
            {length for v in side for length in v.aval.shape if length in self.rows}
            for side in (equation.invars, equation.outvars)
        )
        if any(x is None for x in inputs):
            return None
        if not before | after:
            return compat.evaluate_jaxpr(compat.jaxpr_of(equation), [], *inputs)
        if (called := compat.called_jaxpr(equation)) is not None:
            return self._evaluate(called.jaxpr, [*map(self._cut, called.consts), *inputs])
        name = equation.primitive.name
        keeping = name in _KEEPING or compat.is_elementwise(equation)
        allowed = name in _RESHAPING or (keeping and before == after)
        if not allowed or _mixes_rows(equation, before | after):
            return None
        shorter = {
            option: tuple(len(self.rows[n]) if n in self.rows else n for n in lengths)
            for option, lengths in equation.params.items()
            if option in _LENGTHS
        }
        result = equation.primitive.bind(*inputs, **(equation.params | shorter))
        if name in ("reduce_sum", "dot_general") and before - after:
            result = result * math.prod(self.weights[length] for length in before - after)
            result = result.astype(equation.outvars[0].aval.dtype)
        return result if equation.primitive.multiple_results else [result]


def subsampled(function: Traced, count: int) -> Subsampled | None:
    """`function` on `count` rows of each long axis, always the same ones; None if it cannot be."""
    if (found := _plan(function.program, count)) is None:
        return None
    return found.replace(captured=function.captured)


@functools.lru_cache(maxsize=32)
def _plan(program: Program, count: int) -> Subsampled | None:
    inputs = [*program.jaxpr.constvars, *program.jaxpr.invars]
    lengths = {n for v in inputs for n in v.aval.shape if count <= _LARGEST_SHARE * n}
    if not lengths:
        return None
    # One row from each of `count` equal stretches, so that sorted data are covered evenly.
    places = (np.arange(count) + np.random.default_rng(0).random(count)) / count
    rows = {n: (n * places).astype(int) for n in lengths}
    plan = Subsampled([], program, rows, {n: np.asarray(n / count) for n in lengths})
    captured = [v.aval for v in program.jaxpr.constvars]
    try:
        results = jax.eval_shape(
            lambda arrays, args: plan.replace(captured=arrays)(*args), captured, program.shapes()
        )
    except Exception:
        # It reads JAX's internals. The caller then uses all rows.
        return None
    shapes = (jax.tree.map(lambda x: x.shape, tree) for tree in (results, program.results))
    return plan if next(shapes) == next(shapes) else None


def _mixes_rows(equation: Equation, long: set[int]) -> bool:
    """Whether a row of the result depends on its position, or on another row."""
    name, options = equation.primitive.name, equation.params
    shape = (equation.invars or equation.outvars)[0].aval.shape
    if name == "iota":
        return shape[options["dimension"]] in long
    if name == "cumsum":
        return shape[options["axis"]] in long
    if name == "pad":
        return any(
            n in long and any(x) for n, x in zip(shape, options["padding_config"], strict=True)
        )
    if name == "reshape":
        both = shape, equation.outvars[0].aval.shape
        return [n for n in both[0] if n > 1] != [n for n in both[1] if n > 1]
    if name == "gather":
        paired = options["dimension_numbers"].operand_batching_dims
        return any(
            n in long and options["slice_sizes"][axis] != n and axis not in paired
            for axis, n in enumerate(shape)
        )
    return False
