"""Draws as plain data, for one data set or many."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jbayes.errors import InputError
from jbayes.numerics.arrays import Workspace
from jbayes.numerics.devices import Device
from jbayes.numerics.shapes import HeldDraws
from jbayes.numerics.threads import in_parallel, single_threaded_blas
from jbayes.results import diagnostics
from jbayes.results.diagnostics import Columns
from jbayes.results.running import Running


@dataclass(frozen=True)
class Draws:
    """Arrays are (data set, *shape, draw, chain): the order in which they are made and analysed."""

    values: dict[str, HeldDraws]
    # Chains with the same number shared a starting point.
    groups: np.ndarray
    # The continuous parameters, which must move. Anything else may rightly be constant.
    continuous: tuple[str, ...] = ()
    running: dict[str, Running] = field(default_factory=dict)
    # One number per draw, such as the log density.
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    # The sampler's counts for each (data set, chain), over `iterations` iterations.
    counts: dict[str, np.ndarray] = field(default_factory=dict)
    iterations: int = 0
    warmup: dict[str, np.ndarray] = field(default_factory=dict)
    dims: dict[str, tuple[str, ...]] = field(default_factory=dict)
    coords: dict[str, np.ndarray] = field(default_factory=dict)
    tail_index: dict[str, Any] = field(default_factory=dict)
    # For each circular quantity, the two ends of its range.
    circular: dict[str, Any] = field(default_factory=dict)
    # Where and in what precision they were made, which whatever is computed from them follows.
    device: Device | None = None
    dtype: str = "float64"

    @property
    def datasets(self) -> int:
        arrays = [*self.values.values(), *(r.cells.mean for r in self.running.values())]
        return len(arrays[0])

    @property
    def chains(self) -> int:
        return len(self.groups)

    @property
    def length(self) -> int:
        """Draws per chain."""
        for array in self.values.values():
            return array.shape[-2]
        return int(next(iter(self.running.values())).counts.sum())

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The stored quantities, then those with running summaries: the order of all tables."""
        stored = {name: array.shape[1:-2] for name, array in self.values.items()}
        return stored | {name: running.shape for name, running in self.running.items()}

    @functools.cached_property
    def labels(self) -> list[str]:
        """A row name for each scalar, such as `beta[0]` or `beta[dose]`."""
        return [
            label
            for name, shape in self.shapes.items()
            for label in row_labels(name, shape, self.dims, self.coords)
        ]

    @functools.cached_property
    def analysed(self) -> dict[str, np.ndarray]:
        """`values`, with each circular quantity unwrapped around its circular mean."""
        found = dict(self.values)
        for name in self.circular.keys() & found.keys():
            low, high = self.circular[name]
            turns = (found[name] - low) / (high - low)
            centre = np.angle(np.exp(2j * np.pi * turns).mean((-2, -1), keepdims=True)) / (
                2 * np.pi
            )
            found[name] = found[name] - (high - low) * np.round(turns - centre % 1)
        return found

    def per_row(self, by_name: Mapping[str, Any], default: Any) -> np.ndarray:
        """Spread a value for each quantity over its scalars."""
        spread = (np.broadcast_to(by_name.get(n, default), s) for n, s in self.shapes.items())
        return np.concatenate([array.ravel() for array in spread])

    def must_move(self, constant: np.ndarray) -> np.ndarray:
        """Which (data set, scalar) are continuous parameters, and so must not be `constant`.

        The fixed zeros and ones of a Cholesky factor or a correlation matrix are exempt.
        """
        wanted, first = self.per_row(dict.fromkeys(self.continuous, True), False), 0
        wanted = np.tile(wanted, (len(constant), 1))
        for name, shape in self.shapes.items():
            rows, first = slice(first, first + math.prod(shape)), first + math.prod(shape)
            if len(shape) >= 2 and shape[-1] == shape[-2]:
                array = self.values[name] if name in self.values else self.running[name].cells.mean
                fixed = np.triu(np.isin(array[..., 0, 0], (0, 1))).reshape(len(constant), -1)
                others_move = ~constant[:, rows].all(axis=1, keepdims=True)
                wanted[:, rows] &= ~(fixed & constant[:, rows] & others_move)
        return wanted

    @functools.cached_property
    def diagnostics(self) -> Columns:
        """Arrays (data set, scalar). What moments cannot tell of an unstored quantity is NaN."""
        return self.columns(functools.partial(diagnostics.diagnose, groups=self.groups))

    @functools.cached_property
    def estimates(self) -> Columns:
        declared = set(self.values) <= set(self.tail_index)
        return self.columns(functools.partial(diagnostics.estimate, with_tails=not declared))

    def estimates_and_diagnostics(self) -> list[Columns]:
        """A few long rows do not divide evenly among cores, so one task runs beside the other."""
        with single_threaded_blas():
            return in_parallel(functools.partial(getattr, self), ("estimates", "diagnostics"))

    def columns(self, function: Callable[[np.ndarray], Columns]) -> Columns:
        """Apply a function of (scalar, draw, chain) to all draws. Its columns become (data set, scalar)."""
        return self._columns(functools.partial(diagnostics.by_blocks, function))

    def _columns(self, of_arrays: Callable[[list[np.ndarray]], Columns]) -> Columns:
        arrays = [a.reshape(math.prod(a.shape[:-2]), *a.shape[-2:]) for a in self.analysed.values()]
        stored = of_arrays(arrays or [np.zeros((1, 4, self.chains))])
        ends = np.cumsum([len(array) for array in arrays])
        table = {}
        for name, column in stored.items():
            pieces = np.split(column, ends)[:-1] if arrays else []
            for moments in self._running_columns:
                pieces.append(moments.get(name, np.full(len(moments["mean"]), np.nan)))
            table[name] = np.hstack([piece.reshape(self.datasets, -1) for piece in pieces])
        return table

    def rough_diagnostics(self) -> Columns:
        # Float64 draws of a float32 run were shifted on the host, and may need all their digits.
        narrowed = any(a.dtype.kind == "f" and a.dtype != self.dtype for a in self.values.values())
        workspace = Workspace()
        if self.device is not None and not narrowed:
            workspace = Workspace.beside(self.device, self.dtype)
        return self._columns(lambda arrays: diagnostics.screen(arrays, self.groups, workspace))

    def refine(self, table: Columns, chosen: np.ndarray) -> None:
        """Put the exact diagnostics in `table` for the chosen (data set, scalar) that are stored."""
        if not chosen.any():
            return
        arrays, places, first = [], [], 0
        for array in self.analysed.values():
            rows = array.reshape(self.datasets, -1, *array.shape[-2:])
            datasets, scalars = np.nonzero(chosen[:, first : first + rows.shape[1]])
            arrays.append(
                rows[datasets, scalars]
                if len(scalars) < math.prod(rows.shape[:2])
                else rows.reshape(-1, *array.shape[-2:])
            )
            places.append((datasets, first + scalars))
            first += rows.shape[1]
        if any(map(len, arrays)):
            exact = functools.partial(diagnostics.diagnose, groups=self.groups)
            found = diagnostics.by_blocks(exact, arrays)
            for name, column in table.items():
                column[tuple(np.hstack(places))] = found[name]

    def thinned(self, step: int) -> "Draws":
        values, stats = (
            {n: a[..., ::step, :] for n, a in x.items()} for x in (self.values, self.stats)
        )
        return replace(self, values=values, stats=stats)

    def some_entries(self, most: int) -> "Draws":
        """With at most so many evenly spaced rows of each quantity. They lose their labels."""
        values = dict(self.analysed)
        for name, array in values.items():
            # A square matrix is kept whole, so that `must_move` can recognise its fixed entries.
            if (shape := array.shape[1:-2]) and shape[-2:] != (shape[-1],) * 2:
                values[name] = array[:, :: max(-(-shape[0] // most), 1)]
        return replace(self, values=values, circular={}, coords={})

    def only(self, names: Sequence[str]) -> "Draws":
        values = {name: self.values[name] for name in names if name in self.values}
        running = {name: self.running[name] for name in names if name in self.running}
        return replace(self, values=values, running=running)

    def dataset(self, index: int) -> "Draws":
        """One data set's draws, without a copy."""

        def pick(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
            return {name: array[index : index + 1] for name, array in arrays.items()}

        running = {name: r.of_datasets(slice(index, index + 1)) for name, r in self.running.items()}
        arrays = {
            name: pick(getattr(self, name)) for name in ("values", "stats", "counts", "warmup")
        }
        return replace(self, running=running, **arrays)  # type: ignore[arg-type]

    @functools.cached_property
    def _running_columns(self) -> list[Columns]:
        with np.errstate(all="ignore"):
            return [running.columns() for running in self.running.values()]


def row_labels(
    name: str, shape: tuple[int, ...], dims: Mapping[str, Any], coords: Mapping[str, Any]
) -> list[str]:
    if not shape:
        return [name]
    named = dims.get(name, [None] * len(shape))
    axes = [coords.get(dim, range(length)) for dim, length in zip(named, shape, strict=True)]
    return [f"{name}[{', '.join(map(str, index))}]" for index in itertools.product(*axes)]


def for_users(array: HeldDraws) -> np.ndarray:
    """A read-only view as (data set, chain, draw, *shape)."""
    view = np.moveaxis(array, (-1, -2), (1, 2))
    view.flags.writeable = False
    return view


def from_users(name: str, array: ArrayLike) -> HeldDraws:
    """A copy of one data set's (chain, draw, *shape) in the order that `Draws` holds."""
    array = np.asarray(array)
    if array.ndim < 2 or array.dtype.kind not in "biuf" or 0 in array.shape[:2]:
        raise InputError(
            f"{name} must be numbers of shape (chain, draw, ...), not {array.dtype} of shape "
            f"{array.shape}. For one chain, add an axis with x[None]."
        )
    return np.array(np.moveaxis(array, (0, 1), (-1, -2)), order="C")[None]
