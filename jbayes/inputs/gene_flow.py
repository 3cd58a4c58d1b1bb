"""Products with a relationship matrix by passes over its pedigree (Colleau 2002)."""

import itertools
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

if TYPE_CHECKING:
    from scipy import sparse

    from jbayes.inputs.pedigrees import Pedigree


class GeneFlow(NamedTuple):
    """A = T D T′, where T = (I − P)⁻¹. The passes work in place on (animal, column)."""

    # P, which has each animal's shares of its parents.
    descent: "sparse.csr_array"
    generation: np.ndarray

    @classmethod
    def of(cls, pedigree: "Pedigree") -> Self:
        from scipy import sparse

        child, side = np.nonzero(pedigree.parents >= 0)
        entries = pedigree.shares[side], (child, pedigree.parents[child, side])
        return cls(sparse.csr_array(entries, (len(pedigree),) * 2), pedigree.generation)

    def among(self, animals: np.ndarray) -> "GeneFlow":
        """The flow within some animals, who are in order and include all their ancestors."""
        return GeneFlow(self.descent[animals][:, animals], self.generation[animals])

    def down(self, x: np.ndarray) -> np.ndarray:
        """T x."""
        for young in self._generations()[1:]:
            x[young] += self.descent[young] @ x
        return x

    def up(self, x: np.ndarray) -> np.ndarray:
        """T′x."""
        ascent = self.descent.T.tocsr()
        for old in self._generations()[-2::-1]:
            x[old] += ascent[old] @ x
        return x

    def related(self, mendelian: np.ndarray, x: np.ndarray) -> np.ndarray:
        """A x, where `mendelian` is the diagonal of D."""
        return self.down(mendelian[:, None] * self.up(x))

    def of_some(self, mendelian: np.ndarray, places: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The columns of A at `places`, times x."""
        spread = np.zeros((len(mendelian), x.shape[1]))
        spread[places] = x
        return self.related(mendelian, spread)

    def _generations(self) -> list[slice]:
        edges = [0, *(np.flatnonzero(np.diff(self.generation)) + 1), len(self.generation)]
        return list(itertools.starmap(slice, itertools.pairwise(edges)))
