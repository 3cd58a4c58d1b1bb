"""Digests of numbers that tell an edit from the rounding differences between machines."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jbayes.numerics.hashing import Hash
from jbayes.numerics.records import Tree
from jbayes.numerics.tracing import Traced

# Relative, by the bytes in a float.
TOLERANCE = {8: 1e-11, 4: 1e-5, 2: 1e-2}
# What is left of a difference that should be 0, such as the mean of a centred column.
_NOISE = 1e-14
_BLOCKS = 64


class Sketch:
    """A hash of all that must be equal, and weighted sums of the floats, which must be close.

    An array is cut into at most 64 blocks. With `each`, every float counts by itself.
    """

    def __init__(self, values: Iterable[Any], each: bool = False) -> None:
        floats: list[np.ndarray] = []
        self._hash = Hash(floats)
        for value in values:
            if isinstance(value, Traced):
                self._hash.add_jaxpr(value.program.jaxpr)
                value = value.captured
            self._hash.add(value)
        found = [self._sums(array.ravel(), each) for array in floats if array.size]
        self.sums, self._slack = np.concatenate([np.zeros((2, 0)), *found], axis=1)

    @staticmethod
    def of_tree(tree: Tree, each: bool = False) -> "Sketch":
        """Of a tree's structure, arrays and programs."""
        leaves, structure = jax.tree.flatten(tree, lambda node: isinstance(node, Traced))
        return Sketch([str(structure), *leaves], each)

    def to_json(self) -> dict[str, Any]:
        return {"hash": self._hash.sha.hexdigest(), "sums": self.sums.tolist()}

    def has_form_of(self, stored: dict[str, Any]) -> bool:
        """Whether all but the values of the floats is the same."""
        return bool(stored["hash"] == self._hash.sha.hexdigest())

    def matches(self, stored: dict[str, Any]) -> bool:
        return self.has_form_of(stored) and bool(
            np.all(np.abs(self.sums - stored["sums"]) <= self._slack)
        )

    def _sums(self, array: np.ndarray, each: bool) -> np.ndarray:
        """Each block's sum, and how far rounding could move it."""
        if not (finite := np.isfinite(array)).all():
            self._hash.add([np.flatnonzero(~finite), np.isnan(array[~finite]), array[~finite] > 0])
            array = np.where(finite, array, 0)
        width = 1 if each else -(-array.size // _BLOCKS)
        if width == 1:
            sums, sizes = array.astype(float), np.abs(array, dtype=float)
        else:
            # Irregular weights, so that changes do not cancel; their total is at most 1.
            weights = (1 + np.sqrt(np.arange(2.5, width + 2) * 1e6) % 1) / (2 * width)
            blocks = np.split(array, range(width, array.size, width))
            pairs = [(b @ weights[: len(b)], np.abs(b) @ weights[: len(b)]) for b in blocks]
            sums, sizes = np.transpose(pairs)
        tolerance = TOLERANCE[array.itemsize]
        if each:
            return np.array([sums, tolerance * sizes])
        slack = tolerance * sizes + (tolerance * sizes / len(sizes)).sum()
        return np.array([sums, slack + (_NOISE if array.itemsize == 8 else 0)])
