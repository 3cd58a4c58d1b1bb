"""Many data sets: which can share a compiled program, and which of their arrays are the same."""

from collections.abc import Hashable, Sequence

import jax
import numpy as np

from jbayes.engine.executing.chunk import OwnData
from jbayes.model.model import Model
from jbayes.numerics.records import Tree

# A smaller array is stacked even if it is the same throughout, so that its value compiles nothing.
_SMALLEST_SHARED = 1024


def shape_of(model: Model) -> Hashable:
    """Models with the same code and the same shape can be fitted by one program."""
    leaves, structure = jax.tree.flatten(model.data)
    supports = tuple([support.shape for support in model.space.supports])
    return structure, tuple([leaf.shape for leaf in leaves]), model.space.names, supports


def grouped(labels: Sequence[Hashable]) -> list[np.ndarray]:
    """The positions of each label, in order of first appearance."""
    groups: dict[Hashable, list[int]] = {}
    for index, label in enumerate(labels):
        groups.setdefault(label, []).append(index)
    return [np.array(group) for group in groups.values()]


def split_data(datasets: Sequence[Tree]) -> tuple[Tree, list[np.ndarray]]:
    """The arrays that data sets of one shape share, and a stack of each of the others."""
    if len(datasets) == 1:
        return datasets[0], []
    places, own = [], list[np.ndarray]()
    for first, *others in zip(*map(jax.tree.leaves, datasets), strict=True):
        if first.nbytes >= _SMALLEST_SHARED and all(_same(first, other) for other in others):
            places.append(first)
        else:
            places.append(OwnData(len(own)))
            own.append(np.array([first, *others]))
    return jax.tree.structure(datasets[0]).unflatten(places), own


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    return one is other or np.array_equal(one, other, equal_nan=True)
