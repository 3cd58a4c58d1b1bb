"""Arrays whose scale and shift, one number a chain each, have not been applied yet.

A log density and its gradient multiply the same long vector by several such numbers and add each
result up. With the numbers taken outside, the sums become one, which halves the passes over the
data in a regression. Arrays are laid out as in `lanes`.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp

from jbayes.numerics.records import Array

# Shorter vectors gain nothing: their operations fuse into one loop as they are.
_SHORTEST = 24


class Deferred(NamedTuple):
    """base × scale + shift. The last two have the shape (chains,) or (1,), or are absent."""

    base: Array
    scale: Array | None = None
    shift: Array | None = None

    def value(self) -> Array:
        scaled = self.base if self.scale is None else self.base * self.scale
        return scaled if self.shift is None else scaled + self.shift

    def unshifted(self) -> "Deferred":
        return self if self.shift is None else Deferred(self.value())

    def times(self, factor: Array | None) -> "Deferred":
        shift = None if self.shift is None else _product(self.shift, factor)
        return Deferred(self.base, _product(self.scale, factor), shift)

    @property
    def is_long(self) -> bool:
        return math.prod(self.base.shape[:-1]) >= _SHORTEST

    @property
    def is_number(self) -> bool:
        return math.prod(self.base.shape[:-1]) == 1

    def number(self) -> Array:
        return self.value().reshape(-1)


def arithmetic(equation: Any, inputs: list[Deferred]) -> Deferred | None:
    """The result of an elementwise equation with its scale still deferred, where that is possible."""
    name = equation.primitive.name
    if not any(x.is_long for x in inputs) or not all(is_real(x.base) for x in inputs):
        return None
    if name == "square" or (name == "integer_pow" and equation.params["y"] == 2):
        name, inputs = "mul", inputs * 2
    if name in ("neg", "copy") or (name == "integer_pow" and equation.params["y"] == 1):
        return inputs[0].times(-jnp.ones(1, inputs[0].base.dtype)) if name == "neg" else inputs[0]
    if (
        name not in ("mul", "div", "add", "add_any")
        or equation.outvars[0].aval.dtype != inputs[0].base.dtype
    ):
        return None
    left, right = inputs
    if name != "div" and left.is_number:
        left, right = right, left
    if name == "mul" and not right.is_number:
        left, right = left.unshifted(), right.unshifted()
        return Deferred(left.base * right.base, _product(left.scale, right.scale))
    if not right.is_number:
        return None
    number = right.number()
    if name == "mul":
        return left.times(number)
    if name == "div":
        # What depends on the data alone is divided exactly, since it may be rounded or compared.
        return left.times(1 / number) if max(left.base.shape[-1], len(number)) > 1 else None
    # Shifting data first keeps the digits that a large common offset would take from their sum.
    if left.base.shape[-1] == 1:
        return None
    return left._replace(shift=number if left.shift is None else left.shift + number)


def is_real(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _product(a: Array | None, b: Array | None) -> Array | None:
    return b if a is None else a if b is None else a * b
