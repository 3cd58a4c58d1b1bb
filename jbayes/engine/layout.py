"""How chains and data sets are cut into tiles, each of which one core or device runs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jbayes.errors import InputError, listing
from jbayes.numerics.programs import default_device
from jbayes.numerics.records import Tree
from jbayes.numerics.threads import cores

# The entries of a tile's largest array: what a core's cache, or an accelerator's memory, holds well.
_TILE_ENTRIES = {"cpu": 2**18, "accelerator": 2**27}
CPU_PLATFORMS = ("cpu",)
_WIDEST_ON_CPU = 512


class Tile(NamedTuple):
    number: int
    datasets: slice
    chains: slice


@dataclass(frozen=True)
class Layout:
    """Draws are bit-identical for one seed, version, backend and layout."""

    datasets: int
    chains: int
    # Chains in a tile, and data sets in a tile. The last tile is padded with copies.
    width: int
    batch: int

    @staticmethod
    def choose(datasets: int, chains: int, work: int, on_cpu: bool, workers: int) -> "Layout":
        """`work` is the size of the largest array that one chain's step makes."""
        lanes = _TILE_ENTRIES["cpu" if on_cpu else "accelerator"] // work
        if datasets > 1:
            batch = max(1, (min(lanes, 2 * _WIDEST_ON_CPU) if on_cpu else lanes) // chains)
            return Layout(datasets, chains, chains, _even_share(datasets, batch, workers))
        widest = min(max(lanes, 32), _WIDEST_ON_CPU) if on_cpu else max(lanes, 1)
        return Layout(1, chains, _even_share(chains, widest, workers), 1)

    def tiles(self) -> list[Tile]:
        corners = [
            (dataset, chain)
            for dataset in range(0, self.datasets, self.batch)
            for chain in range(0, self.chains, self.width)
        ]
        return [
            Tile(number, slice(d, d + self.batch), slice(c, c + self.width))
            for number, (d, c) in enumerate(corners)
        ]

    def cut(self, tree: Tree, tile: Tile, by_chain: bool = True) -> Tree:
        """A tile's part of arrays (data set, ..., chain). A batch of one has no data-set axis."""

        def part(array: np.ndarray) -> np.ndarray:
            array = _padded(array[tile.datasets], 0, self.batch)
            if by_chain:
                array = _padded(array[..., tile.chains], -1, self.width)
            return array[0, ...] if self.batch == 1 else array

        return jax.tree.map(part, tree)

    def paste(self, whole: np.ndarray, tile: Tile, part: Any, rows: Any = slice(None)) -> None:
        """The inverse of `cut`, for one array, or for some rows of its axis 1. Padding is dropped."""
        place = whole[tile.datasets, ..., tile.chains]
        place[...] = self.with_dataset_axis(part)[:, rows][: len(place), ..., : place.shape[-1]]

    def with_dataset_axis(self, part: Any) -> np.ndarray:
        return np.asarray(part)[None] if self.batch == 1 else np.asarray(part)

    def whole_shape(self, part: tuple[int, ...]) -> tuple[int, ...]:
        return (self.datasets, *part[self.batch > 1 : -1], self.chains)


def find_devices(device: Any) -> list[Any]:
    """Every accelerator, or the CPU; or what the user asked for."""
    if device is None:
        chosen = default_device()
        if jax.config.jax_default_device is not None:  # type: ignore[attr-defined]
            return [chosen]
        device = chosen.platform
    if isinstance(device, str):
        platform, _, number = device.lower().partition(":")
        try:
            found = jax.local_devices(backend=platform)
            return [found[int(number)]] if number else found[: 1 if platform == "cpu" else None]
        except (RuntimeError, IndexError, ValueError) as error:
            raise InputError(
                f"device={device!r} is not available; JAX sees {listing(jax.local_devices())}. "
                "For an accelerator, install the cuda12, cuda13 or tpu extra."
            ) from error
    devices = list(device) if isinstance(device, list | tuple) else [device]
    if not devices or not all(isinstance(d, jax.Device) for d in devices):
        raise InputError(
            f'device must be "cpu", "gpu", "tpu", "gpu:1", a JAX device or a list, not {device!r}.'
        )
    return devices


def on_cpu(devices: list[Any]) -> bool:
    """Every choice that suits a CPU but not an accelerator asks here."""
    return devices[0].platform in CPU_PLATFORMS


def workers(devices: list[Any]) -> int:
    """Threads share one CPU device, which needs one compilation and no flags."""
    return max(cores(), len(devices)) if on_cpu(devices) else len(devices)


def describe_devices(devices: list[Any]) -> str:
    if on_cpu(devices):
        return f"CPU, {cores()} core{'s' * (cores() > 1)}"
    return f"{len(devices)} × {devices[0].device_kind}"


def _even_share(total: int, most: int, workers: int) -> int:
    """The size of equal parts, at most `most`, whose number is a multiple of `workers`."""
    rounds = -(-total // (most * workers))
    return -(-total // (rounds * workers))


def _padded(array: np.ndarray, axis: int, length: int) -> np.ndarray:
    if array.shape[axis] == length:
        return array
    return array.take(np.minimum(np.arange(length), array.shape[axis] - 1), axis)
