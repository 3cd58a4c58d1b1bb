"""How a run's chains and data sets are cut into the pieces that one compiled call moves."""

import math
from dataclasses import dataclass, replace

import numpy as np

from jbayes.engine.starting.density import LARGEST_CLIMB
from jbayes.numerics.arrays import namespace
from jbayes.numerics.devices import Device, on_cpu
from jbayes.numerics.records import Array
from jbayes.samplers.protocol import Cost

# The entries of the largest array of one step: what a core's cache holds, and what fills a GPU.
_CPU_ENTRIES, _ACCELERATOR_ENTRIES = 2**18, 2**24
_WIDEST_ON_CPU = 512
# Several data sets share a CPU's vectors only while a step is this small.
_SIDE_BY_SIDE_ENTRIES, _SIDE_BY_SIDE_CHAINS = 2**12, 128
# The data sets of one call and of one batch on a CPU: enough to spread Python's overhead.
_MOST_A_CALL, _MOST_A_BATCH = 64, 1024
_MOST_DEFAULT_CHAINS = 1024
# On an accelerator, the states of a block of iterations are held and then recorded at once. A
# Metropolis step on a small density is so cheap that the loop's own overhead matters, so it is
# unrolled.
_BLOCK, _SMALL_DENSITY, _UNROLLED_BLOCK, _UNROLL = 8, 4096, 32, 4
_BUFFER_BYTES = {True: 2**20, False: 2**26}


@dataclass(frozen=True)
class Layout:
    """Draws are bit-identical for one seed, version, backend and layout. It is plain JSON."""

    chains: int
    # Chains in a tile, which one core or device runs. The last tile is padded with copies.
    width: int
    # Data sets that are vectorised together, in one call, and in a batch, which is tuned and judged
    # by one thread. Each of the last two is a multiple of the first.
    together: int = 1
    per_call: int = 1
    batch: int = 1
    # The iterations of the innermost loop, whose length is fixed, and those of one turn of it.
    block: int = 1
    unroll: int = 1
    # The size of a call's records.
    buffer_bytes: int = _BUFFER_BYTES[True]

    @staticmethod
    def choose(
        datasets: int, chains: int, size: int, cost: Cost, device: Device, workers: int
    ) -> "Layout":
        """`datasets` is 0 for a run of one, whose chains are then shared out among the workers."""
        cpu, entries = on_cpu(device), chains * cost.work
        if not datasets:
            widest = int(np.clip(_CPU_ENTRIES // cost.work, 32, _WIDEST_ON_CPU)) if cpu else chains
            return Layout(chains, _even_share(chains, widest, workers)).on(device, cost)
        # The search for a start holds a matrix for each of its 16 climbs.
        held = max(entries, 16 * size**2 * (size <= LARGEST_CLIMB))
        if cpu:
            together = min(_SIDE_BY_SIDE_ENTRIES // entries, _SIDE_BY_SIDE_CHAINS // chains)
            most = min(16 * _CPU_ENTRIES // held, _MOST_A_BATCH)
        else:
            together, most = _ACCELERATOR_ENTRIES // held, 4 * _ACCELERATOR_ENTRIES // held
        batch = _even_share(datasets, max(most, 1), workers)
        together = _even_share(batch, max(together, 1), 1)
        groups = min(_CPU_ENTRIES // entries, _MOST_A_CALL) // together if cpu else 1
        batch = together * -(-batch // together)
        per_call = min(together * max(groups, 1), batch)
        return Layout(chains, chains, together, per_call, batch).on(device, cost)

    def on(self, device: Device, cost: Cost) -> "Layout":
        """With the blocks and buffers that suit a device."""
        light = cost.work * self.width * self.together <= _ACCELERATOR_ENTRIES
        block, unroll = 1, 1
        if not on_cpu(device) and light and self.per_call == self.together:
            small = cost.uses == "density" and cost.work <= _SMALL_DENSITY
            block, unroll = (_UNROLLED_BLOCK, _UNROLL) if small else (_BLOCK, 1)
        size = _BUFFER_BYTES[on_cpu(device)] * (2 if self.per_call > 1 else 1)
        return replace(self, block=block, unroll=unroll, buffer_bytes=size)

    def smaller(self, excess: float, fewer_chains: bool) -> "Layout | None":
        """One that needs less memory, by up to the factor `excess`, if there is any."""
        factor = 2 ** max(math.ceil(math.log2(excess)), 1)
        if self.batch > 1:
            batch = max(self.batch // factor, 1)
            together = max(self.together // factor, 1)
            return replace(
                self, together=together, per_call=together, batch=batch - batch % together
            )
        if self.block > 1:
            return replace(self, block=1, unroll=1)
        if self.width == 1:
            return None
        width = max(self.width // factor, 1)
        return replace(
            self, width=width, chains=self.tiles * width if fewer_chains else self.chains
        )

    @property
    def tiles(self) -> int:
        return -(-self.chains // self.width)

    def chains_of(self, tile: int) -> slice:
        return slice(tile * self.width, min((tile + 1) * self.width, self.chains))

    def cut(self, array: Array, tile: int) -> Array:
        """A tile's part of an array with chains last."""
        return padded(array[..., tile * self.width : (tile + 1) * self.width], -1, self.width)

    def join(self, *tiles: Array) -> Array:
        """The inverse of `cut`."""
        whole = tiles[0] if len(tiles) == 1 else namespace(*tiles).concatenate(tiles, axis=-1)
        return whole[..., : self.chains]


def default_chains(many: bool, size: int, cost: Cost, device: Device, workers: int) -> int:
    """The default number of chains, before the device's memory is taken into account."""
    if many:
        return 4 if cost.uses == "nothing" else min(16, cost.chains_a_core)
    if not on_cpu(device):
        return workers * int(np.clip(2 ** int(np.log2(_ACCELERATOR_ENTRIES / cost.work)), 32, 4096))
    width = cost.chains_a_core
    if cost.uses == "gradient" and size > LARGEST_CLIMB:
        # With no mode to start from, warm-up is long, and every chain pays for it.
        width = min(width, 8)
    return max(workers, 2) * max(min(width, _MOST_DEFAULT_CHAINS // workers), 1)


def padded(array: Array, axis: int, length: int) -> Array:
    """Lengthened with copies of its last entry."""
    if array.shape[axis] == length:
        return array
    return array.take(np.minimum(np.arange(length), array.shape[axis] - 1), axis)


def _even_share(total: int, most: int, workers: int) -> int:
    """The size of equal parts, at most `most`, whose number is a multiple of `workers`."""
    rounds = -(-total // (most * workers))
    return -(-total // (rounds * workers))
