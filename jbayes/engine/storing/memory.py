"""Host memory for what a run records, and the refusal of runs that would not fit in it."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jbayes.errors import InputError
from jbayes.numerics.devices import free_host_memory
from jbayes.numerics.programs import bytes_of
from jbayes.numerics.records import Tree
from jbayes.results.draws import Draws

# Diagnostics need working space, and the user's next step usually makes a copy.
_SHARE_OF_MEMORY = 0.5
_ALWAYS_FITS = 2**26
_STATS_BYTES = 9


def memory_budget() -> int:
    """The bytes that stored draws may take."""
    return int(_SHARE_OF_MEMORY * free_host_memory())


def room_for(draws: Draws) -> int:
    """The most draws per chain that a store like this one may grow to."""
    size = sum(array.nbytes for array in (*draws.values.values(), *draws.stats.values()))
    return memory_budget() * draws.length // size if size > _ALWAYS_FITS // 8 else 2**31


def require_room(groups: Sequence[tuple[Mapping[str, Any], int]], chains: int, draws: int) -> None:
    """`groups` has the shapes of one chain's stored quantities, and how many data sets have them."""
    needed = chains * draws * sum((bytes_of(shapes) + _STATS_BYTES) * n for shapes, n in groups)
    if needed > _ALWAYS_FITS and needed > (budget := memory_budget()):
        scalars = max(sum(s.size for s in shapes.values()) for shapes, _ in groups)
        datasets = sum(count for _, count in groups)
        raise InputError(
            f"{f'{datasets:,} data sets × ' * (datasets > 1)}{chains:,} chains × {draws:,} draws × "
            f"{scalars:,} quantities need {needed / 1e9:,.1f} GB, and {budget / 1e9:,.1f} GB can be "
            "spared. Store fewer quantities with keep=[...], or fewer draws further apart with "
            "thin, or run fewer chains."
        )


def lengthened(store: Tree, records: int) -> Tree:
    """A store with at least `records` records before the chain axis."""

    def grow(array: np.ndarray) -> np.ndarray:
        if array.shape[-2] >= records:
            return array
        longer = np.zeros((*array.shape[:-2], records, array.shape[-1]), array.dtype)
        longer[..., : array.shape[-2], :] = array
        return longer

    return jax.tree.map(grow, store)
