"""What the built-in models share."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from jbayes.errors import InputError, as_floats, is_count, known_names, listing
from jbayes.inputs.formulas import Design
from jbayes.model.model import Model


class BuiltIn(Model):
    """A `Model` that can say what it is and which priors it has."""

    checks_indices = False
    # For a model with a formula: its fixed effects, and those of them whose prior is flat.
    design: Design
    flat_terms: Sequence[str] = ()

    def __init__(self, title: str, priors: Mapping[str, str], *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.title, self.priors = title, dict(priors)

    def with_data(self, data: Mapping[str, Any]) -> Self:
        """The same model with other values for some entries of its `data`."""
        known_names("data", data, self.data)
        return super().with_data(self.data | dict(data))

    def require_comparable(self, other: Model) -> None:
        super().require_comparable(other)
        if not isinstance(other, BuiltIn):
            return
        for term in self.flat_terms:
            one, another = (m.design.X[:, m.design.labels.index(term)] for m in (self, other))
            if not np.array_equal(one, another):
                raise InputError(
                    f"The column {term} differs between the models, so its flat prior is not the "
                    "same prior, and the Bayes factor would be arbitrary."
                )

    def __repr__(self) -> str:
        priors = (f"  {name} ~ {prior}" for name, prior in self.priors.items())
        return "\n".join([self.title, *self.remarks, "Priors:", *priors])


def numbers(name: str, values: Any, length: int | None = None) -> np.ndarray:
    """A vector of finite numbers."""
    array = as_floats(name, values)
    if length is not None and array.ndim == 0:
        array = np.full(length, array)
    if array.ndim != 1 or len(array) == 0 or length not in (None, len(array)):
        size = f"of length {length}" if length else "that is not empty"
        raise InputError(f"{name} must be a vector {size}, not of shape {array.shape}.")
    require(name, np.isfinite(array), "is missing or infinite")
    return array


def counts(name: str, values: Any, length: int | None = None) -> np.ndarray:
    array = numbers(name, values, length)
    require(name, is_count(array), "is not a count (0, 1, 2, ...)")
    return array


def require(name: str, fine: np.ndarray, fault: str) -> None:
    if not fine.all():
        raise InputError(f"{name} {fault} at position {listing(np.flatnonzero(~fine))}.")
