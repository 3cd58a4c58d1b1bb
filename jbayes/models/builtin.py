"""What the built-in models share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jbayes.errors import InputError, listing
from jbayes.model.model import Model


class BuiltIn(Model):
    """A `Model` that can say what it is and which priors it has."""

    def __init__(self, title: str, priors: Mapping[str, str], *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.title, self.priors = title, dict(priors)

    def __repr__(self) -> str:
        priors = (f"  {name} ~ {prior}" for name, prior in self.priors.items())
        return "\n".join([self.title, *self.remarks, "Priors:", *priors])


def numbers(name: str, values: Any, length: int | None = None) -> np.ndarray:
    """A vector of finite numbers."""
    try:
        array = np.asarray(values, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers: {error}") from error
    if length is not None and array.ndim == 0:
        array = np.full(length, array)
    if array.ndim != 1 or len(array) == 0 or length not in (None, len(array)):
        size = f"of length {length}" if length else "that is not empty"
        raise InputError(f"{name} must be a vector {size}, not of shape {array.shape}.")
    require(name, np.isfinite(array), "is missing or infinite")
    return array


def counts(name: str, values: Any, length: int | None = None) -> np.ndarray:
    array = numbers(name, values, length)
    require(name, (array >= 0) & (array == np.round(array)), "is not a count (0, 1, 2, ...)")
    return array


def require(name: str, fine: np.ndarray, fault: str) -> None:
    if not fine.all():
        raise InputError(f"{name} {fault} at position {listing(np.flatnonzero(~fine))}.")
