"""Names and labels for the axes of quantities."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jbayes.errors import InputError, known_names, listing
from jbayes.model.space import check_name

Dims = dict[str, tuple[str, ...]]
Coords = dict[str, np.ndarray]


class Labels(NamedTuple):
    """As the user gave them. Unless `strict`, labels that no longer fit their axis are dropped."""

    dims: Mapping[str, Sequence[str]] | None = None
    coords: Mapping[str, Any] | None = None
    strict: bool = True


def labels_of(
    dims: Mapping[str, Sequence[str]] | None, coords: Mapping[str, Any] | None
) -> tuple[Dims, Coords]:
    """Axis names as tuples, and labels as arrays of numbers or of text."""
    named = {name: (d,) if isinstance(d, str) else tuple(d) for name, d in (dims or {}).items()}
    labelled = {}
    for dim, given in (coords or {}).items():
        labels = np.asarray(given)
        if labels.ndim != 1:
            raise InputError(f"coords[{dim!r}] must be a list of labels, not {given!r}.")
        labelled[dim] = labels if labels.dtype.kind in "iuf" else labels.astype(str)
    return named, labelled


def in_label_order(name: str, values: Any, labels: Sequence[Any]) -> Any:
    """Rows of a pandas object with labels are read by them. Anything else is left as it is."""
    if not hasattr(values, "loc") or has_default_labels(values.index):
        return values
    if len(values) != len(labels) or set(values.index) != set(labels):
        raise InputError(
            f"{name} is labelled {listing(values.index)}, but it needs a value for each of "
            f"{listing(labels)}."
        )
    return values.loc[list(labels)].to_numpy()


def has_default_labels(index: Any) -> bool:
    """Whether a pandas index is just 0, 1, 2, ..., which says nothing of who is who."""
    return list(index) == list(range(len(index)))


def check_labels(shapes: Mapping[str, tuple[int, ...]], axes: Dims, coords: Coords) -> None:
    """Refuse names and labels that do not fit the quantities, whose shapes are given."""
    known_names("dims", axes, shapes)
    lengths = {dim: len(labels) for dim, labels in coords.items()}
    for name, dims in axes.items():
        if len(dims) != len(shapes[name]) or len(set(dims)) < len(dims):
            raise InputError(
                f"dims[{name!r}] must give each axis of the shape {shapes[name]} its own name."
            )
        for dim, length in zip(dims, shapes[name], strict=True):
            check_name("dims", dim)
            if dim in shapes:
                raise InputError(f"dims uses {dim!r}, which names a quantity; rename the axis.")
            if lengths.setdefault(dim, length) != length:
                raise InputError(
                    f"dims and coords give {dim!r} the length {lengths[dim]}, "
                    f"but in {name} it has {length}."
                )
    for dim, labels in coords.items():
        if len(set(map(str, labels))) < len(labels):
            raise InputError(f"coords[{dim!r}] repeats a label; each must be different.")
