"""Host memory for what a run records, and the refusal of runs that would not fit in it."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jbayes.engine.layout import Layout
from jbayes.errors import InputError
from jbayes.numerics.records import Tree
from jbayes.results.draws import Draws

# Diagnostics need working space, and the user's next step usually makes a copy.
_SHARE_OF_MEMORY = 0.5
_ALWAYS_FITS = 2**26
_STATS_BYTES = 9
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def memory_budget() -> int:
    """The bytes that stored draws may take."""
    import psutil

    available = psutil.virtual_memory().available
    # A container or a SLURM job may have less than the machine.
    if _CGROUP_LIMIT.exists() and (limit := _CGROUP_LIMIT.read_text().strip()).isdigit():
        available = min(available, int(limit))
    return int(_SHARE_OF_MEMORY * available)


def room_for(draws: Draws) -> int:
    """The most draws a chain that a store like this one may grow to."""
    size = sum(array.nbytes for array in (*draws.values.values(), *draws.stats.values()))
    return memory_budget() * draws.length // size if size > _ALWAYS_FITS // 8 else 2**31


def require_room(shapes: Mapping[str, Any], layout: Layout, draws: int) -> None:
    each = sum(math.prod(s.shape) * np.dtype(s.dtype).itemsize for s in shapes.values())
    needed = (each + _STATS_BYTES) * layout.chains * layout.datasets * draws
    if needed > _ALWAYS_FITS and needed > (budget := memory_budget()):
        scalars = sum(math.prod(s.shape) for s in shapes.values())
        datasets = f"{layout.datasets:,} data sets × " if layout.datasets > 1 else ""
        raise InputError(
            f"{datasets}{layout.chains:,} chains × {draws:,} draws × {scalars:,} quantities need "
            f"{needed / 1e9:,.1f} GB, and {budget / 1e9:,.1f} GB can be spared. Store fewer "
            "quantities with keep=[...], or fewer draws further apart with thin, or run fewer chains."
        )


def allocate(buffers: Tree, layout: Layout, records: int, records_first: bool) -> Tree:
    """Room for `records` records of a program's output buffers, for all data sets and chains.

    Records go on axis 1 if `records_first`, and otherwise just before the chains.
    """

    def room(buffer: Any) -> np.ndarray:
        datasets, _, *shape, chains = layout.whole_shape(buffer.shape)
        axes = (records, *shape) if records_first else (*shape, records)
        return np.zeros((datasets, *axes, chains), buffer.dtype)

    return jax.tree.map(room, buffers)


def lengthened(store: Tree, records: int) -> Tree:
    """A store with at least `records` records before the chain axis."""

    def grow(array: np.ndarray) -> np.ndarray:
        if array.shape[-2] >= records:
            return array
        longer = np.zeros((*array.shape[:-2], records, array.shape[-1]), array.dtype)
        longer[..., : array.shape[-2], :] = array
        return longer

    return jax.tree.map(grow, store)
