"""Runs a function of one data set over all tiles, on every core or device."""

import copy
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

from jbayes.engine.chunk import Kernel
from jbayes.engine.layout import Layout, Tile, on_cpu, workers
from jbayes.model.data import cast
from jbayes.numerics.programs import Compiled, compiled
from jbayes.numerics.records import Tree
from jbayes.numerics.threads import in_parallel

R = TypeVar("R")


class Workers:
    """Holds the data on the devices: once for each batch of data sets, not once a chain.

    The functions it runs have the form `function(kernel, shared, *own)`, where `own` are one data
    set's arrays and `shared` is the same for all.
    """

    def __init__(
        self, kernel: Kernel, data: Tree, layout: Layout, devices: list[Any], dtype: Any
    ) -> None:
        """`data` has data sets on its first axis."""
        self.layout, self.devices, self.dtype = layout, devices, dtype
        self.tiles = layout.tiles()
        self._hold(kernel)
        self._data: dict[Hashable, Tree] = {}
        for tile in self.tiles:
            if self._home(tile) not in self._data:
                part = layout.cut(data, tile, by_chain=False)
                self._data[self._home(tile)] = jax.device_put(part, self._device(tile))

    def with_kernel(self, kernel: Kernel) -> "Workers":
        """The same data on the same devices, for another kernel."""
        other = copy.copy(self)
        other._hold(kernel)
        return other

    def each(self, job: Callable[[Tile], R], tiles: list[Tile] | None = None) -> list[R]:
        return in_parallel(job, tiles or self.tiles, workers(self.devices))

    def bind(self, function: Callable[..., Tree], shared: Tree, *own: Tree) -> "Bound":
        """Compile `function` for arguments like one tile's."""
        first = self.tiles[0]
        args = (self.kernel, self._data[self._home(first)], shared, own)

        def compile_for(device: Any) -> Compiled:
            batched = self.layout.batch > 1
            # Where one data set's chains fill a CPU's vectors, vmap would only overflow its cache.
            in_turn = batched and on_cpu(self.devices) and self.layout.width >= 8
            return compiled(
                _over_datasets,
                args,
                device=device,
                dtype=self.dtype,
                one=function,
                batched=batched,
                in_turn=in_turn,
            )

        used = self.devices[: len(self.tiles)]
        return Bound(self, dict(zip(used, in_parallel(compile_for, used), strict=True)))

    def by_dataset(
        self, function: Callable[..., Tree], shared: Tree, *like: Tree
    ) -> Callable[..., Tree]:
        """`function` on arrays with data sets first, which are not cut by chain."""
        layout = self.layout
        tiles = [tile for tile in self.tiles if tile.chains.start == 0]
        bound = self.bind(function, shared, *layout.cut(cast(like, self.dtype), tiles[0], False))

        def call(*arrays: Tree) -> Tree:
            def job(tile: Tile) -> Tree:
                results = bound(tile, shared, *layout.cut(cast(arrays, self.dtype), tile, False))
                return jax.tree.map(layout.with_dataset_axis, results)

            if len(tiles) == 1:
                return job(tiles[0])
            parts = self.each(job, tiles)
            return jax.tree.map(lambda *x: np.concatenate(x)[: layout.datasets], *parts)

        return call

    def _hold(self, kernel: Kernel) -> None:
        in_lanes = on_cpu(self.devices)
        self.kernel = kernel.replace(target=kernel.target.replace(data=None, in_lanes=in_lanes))
        self._kernels = {device: jax.device_put(self.kernel, device) for device in self.devices}

    def _device(self, tile: Tile) -> Any:
        return self.devices[tile.number % len(self.devices)]

    def _home(self, tile: Tile) -> Hashable:
        return tile.datasets.start, self._device(tile)


class Bound:
    """A compiled function with the kernel and the data filled in."""

    def __init__(self, workers: Workers, programs: dict[Any, Compiled]) -> None:
        self._workers, self._programs = workers, programs
        self.results = next(iter(programs.values())).results

    def __call__(self, tile: Tile, shared: Tree, *own: Tree) -> Tree:
        workers = self._workers
        device = workers._device(tile)
        data = workers._data[workers._home(tile)]
        return self._programs[device](workers._kernels[device], data, shared, own)


def _over_datasets(
    kernel: Kernel,
    data: Tree,
    shared: Tree,
    own: Tree,
    *,
    one: Callable[..., Tree],
    batched: bool,
    in_turn: bool,
) -> Tree:
    def run(data: Tree, own: Tree) -> Tree:
        return one(kernel.replace(target=kernel.target.replace(data=data)), shared, *own)

    if in_turn:
        return jax.lax.map(lambda pair: run(*pair), (data, own))
    return (jax.vmap(run) if batched else run)(data, own)
