"""PyMC's dims and coords, under the stricter rules of a netCDF file."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jbayes.model.labels import Coords, Dims, labels_of


def labels_for(
    shapes: Mapping[str, tuple[int, ...]],
    dims: Mapping[str, tuple[str | None, ...]],
    coords: Mapping[str, Any],
) -> tuple[Dims, Coords]:
    """An axis gets another name if it has that of a variable, or of an axis with another length."""
    named, labelled, lengths = {}, {}, {dim: len(labels) for dim, labels in coords.items()}
    for name, shape in shapes.items():
        if len(dims.get(name, ())) != len(shape) or not any(dims.get(name, ())):
            continue
        axes: list[str] = []
        for axis, (dim, length) in enumerate(zip(dims[name], shape, strict=True)):
            if dim is None or lengths.setdefault(dim, length) != length:
                axes.append(f"{name}_dim_{axis}")
                continue
            called = dim.replace("/", ".")
            while called in (*shapes, *axes, "dataset"):
                called += "_"
            axes.append(called)
            if dim in coords and len(set(map(str, coords[dim]))) == length:
                labelled[called] = [x if np.ndim(x) == 0 else _joined(x) for x in coords[dim]]
        named[name] = axes
    return labels_of(named, labelled)


def _joined(levels: Any) -> str:
    return ":".join(map(str, levels))
