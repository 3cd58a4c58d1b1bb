"""Whether the (co)variances are identified.

Each multiplies a matrix in the covariance of the records. They are identified if those matrices are
linearly independent once the fixed effects are taken out, which their products with a few random
vectors show with probability 1.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jbayes.errors import InputError, listing

_PROBES, _ROUNDING = 4, 1e-8


class Loading(NamedTuple):
    """One coefficient of a term in some records."""

    label: str
    level: np.ndarray
    z: np.ndarray


class Component(NamedTuple):
    """The covariance of two coefficients. `relatives` is None if the levels are unrelated."""

    term: str
    left: Loading
    right: Loading
    relatives: Any
    # Whether the model is refused if this component is not identified.
    checked: bool

    def times(self, x: np.ndarray) -> np.ndarray:
        left, right = self.left, self.right
        related = self.relatives is not None and self.relatives.ids is not None
        size = len(self.relatives.ids) if related else max(left.level.max(), right.level.max()) + 1
        totals = np.column_stack([np.bincount(right.level, right.z * own, size) for own in x.T])
        totals = self.relatives.times(totals) if related else totals
        return left.z[:, None] * totals[left.level]

    def __str__(self) -> str:
        if self.left.label == self.right.label:
            return f"the variance of {self.left.label}"
        return f"the covariance of {self.left.label} with {self.right.label}"


def require_identified(
    components: Sequence[Component], left: np.ndarray, right: np.ndarray | None, remedy: str
) -> None:
    """`left` and `right` are the fixed effects of two traits; with one trait, `right` is None."""
    if not any(component.checked for component in components):
        return
    bases = [np.linalg.qr(X)[0] for X in (left, right) if X is not None]
    probes = np.random.default_rng(0).standard_normal((len(bases[-1]), _PROBES))
    probes -= bases[-1] @ (bases[-1].T @ probes)
    images = []
    for each in components:
        image = each.times(probes)
        if right is None and each.left is not each.right:
            image += each._replace(left=each.right, right=each.left).times(probes)
        size = np.linalg.norm(image) or 1
        images.append((image - bases[0] @ (bases[0].T @ image)).ravel() / size)
    _, values, vectors = np.linalg.svd(np.linalg.qr(np.transpose(images), "r"))
    involved = np.linalg.norm(vectors[np.count_nonzero(values > _ROUNDING) :], axis=0) > 1e-5
    lost = [each for each, is_lost in zip(components, involved, strict=True) if is_lost]
    if any(each.checked for each in lost):
        first, *others = sorted(lost, key=lambda each: not each.checked)
        fault = f"tell {first} from {listing(others, 4)}" if others else f"identify {first}"
        raise InputError(f"The records cannot {fault}. {remedy}")
