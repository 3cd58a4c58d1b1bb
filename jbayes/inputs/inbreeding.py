"""Inbreeding coefficients, generation by generation, from the relationships of mates.

With A = T D T′, a relationship is a sum over common ancestors. While each animal has few ancestors,
the sparse rows of T give it in time linear in the animals (Meuwissen and Luo 1992). Once they have
many, it is quicker to find each sire's column of A (Colleau 2002).
"""

import itertools
from typing import TYPE_CHECKING

import numpy as np

from jbayes.inputs.gene_flow import GeneFlow

if TYPE_CHECKING:
    from jbayes.inputs.pedigrees import Pedigree

_SIRES_AT_ONCE, _ENTRIES_AT_ONCE = 64, 2**21
# The cost of a sparse entry relative to a dense one, and the most sparse entries that are held.
_ENTRY_COST, _MOST_ENTRIES = 4, 10**8


def mendelian_variances(pedigree: "Pedigree", inbreeding: np.ndarray) -> np.ndarray:
    inherited = np.append(1 + inbreeding, 0)[pedigree.parents] @ pedigree.shares**2
    # Long selfing takes it to 0 by rounding.
    return np.maximum(1 - inherited, 1e-10)


def coefficients(pedigree: "Pedigree") -> np.ndarray:
    parents, found, flow = pedigree.parents, np.zeros(len(pedigree)), GeneFlow.of(pedigree)
    ends = np.cumsum(np.bincount(pedigree.generation))
    ancestry: _Ancestry | None = _Ancestry(pedigree)
    for generation, (start, stop) in enumerate(itertools.pairwise(ends)):
        young = start + np.flatnonzero((parents[start:stop] >= 0).all(axis=1))
        mendelian, pairs = mendelian_variances(pedigree, found), parents[young]
        sires, which = np.unique(pairs[:, 0], return_inverse=True)
        budget = max(len(sires), _SIRES_AT_ONCE) * start / _ENTRY_COST
        if ancestry and ancestry.advance(generation, budget):
            found[young] = ancestry.relationships(pairs, mendelian)
        else:
            ancestry = None
            for number in range(-(-len(sires) // _SIRES_AT_ONCE)):
                chosen = which // _SIRES_AT_ONCE == number
                found[young[chosen]] = _by_columns(flow, parents, pairs[chosen], mendelian)
        found[young] *= 2 * pedigree.shares.prod()
    return found


class _Ancestry:
    """The rows of T for the animals that have offspring yet to come, and an empty one."""

    def __init__(self, pedigree: "Pedigree") -> None:
        from scipy import sparse

        self._pedigree, size = pedigree, len(pedigree)
        self._rows, self._held = sparse.csr_array((1, size)), np.array([-1])
        # The generation of each animal's last offspring. That of an unknown parent never comes.
        self._last = np.zeros(size + 1, int)
        np.maximum.at(self._last, pedigree.parents, pedigree.generation[:, None])
        self._last[-1] = size

    def advance(self, generation: int, budget: float) -> bool:
        """Add this generation's parents, unless their rows would have more entries than that."""
        from scipy import sparse

        pedigree = self._pedigree
        new = np.flatnonzero((pedigree.generation == generation) & (self._last[:-1] > 0))
        places = np.searchsorted(self._held, pedigree.parents[new])
        kept, lengths = self._last[self._held] > generation, np.diff(self._rows.indptr)
        if (
            4 * lengths[places].sum() > budget
            or lengths[places].sum() + lengths[kept].sum() > _MOST_ENTRIES
        ):
            return False
        blocks = [self._rows[kept]]
        for piece in _pieces(lengths[places]):
            animals = new[piece].astype(np.int32)
            entries = np.ones(len(animals)), animals, np.arange(len(animals) + 1, dtype=np.int32)
            own = sparse.csr_array(entries, (len(animals), len(pedigree)))
            sides = zip(pedigree.shares, places[piece].T, strict=True)
            blocks.append(sum((share * self._rows[side] for share, side in sides), own))
        self._rows, self._held = sparse.vstack(blocks, "csr"), np.append(self._held[kept], new)
        return True

    def relationships(self, pairs: np.ndarray, mendelian: np.ndarray) -> np.ndarray:
        places, found = np.searchsorted(self._held, pairs), np.zeros(len(pairs))
        for piece in _pieces(np.diff(self._rows.indptr)[places]):
            sires, dams = (self._rows[side] for side in places[piece].T)
            found[piece] = sires.multiply(dams) @ mendelian
        return found


def _pieces(lengths: np.ndarray) -> list[slice]:
    step = max(_ENTRIES_AT_ONCE * len(lengths) // max(int(lengths.sum()), 1), 1)
    return [slice(first, first + step) for first in range(0, len(lengths), step)]


def _by_columns(
    flow: GeneFlow, parents: np.ndarray, pairs: np.ndarray, mendelian: np.ndarray
) -> np.ndarray:
    """A[sire, dam] for each pair, by two passes over their ancestors."""
    needed, latest = np.zeros(len(parents) + 1, bool), np.unique(pairs)
    needed[-1] = True
    while len(latest):
        needed[latest] = True
        latest = np.unique(parents[latest])
        latest = latest[~needed[latest]]
    kept = np.flatnonzero(needed[:-1])
    pairs = np.searchsorted(kept, pairs)
    sires, which = np.unique(pairs[:, 0], return_inverse=True)
    return flow.among(kept).of_some(mendelian[kept], sires, np.eye(len(sires)))[pairs[:, 1], which]
