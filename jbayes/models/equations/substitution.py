"""M C⁻¹ M′ for a sparse M of many rows, from the factors L D L′ of the mixed-model equations.

A row of M reaches few unknowns in forward substitution until it meets the core: the sires, herds
and fixed effects that fill in. So substitution is sparse up to there, and the core is inverted whole.
"""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array
    from scipy.sparse.linalg import SuperLU

# An unknown is in the core if its column of L has more entries than this.
_SPARSE_COLUMN = 64
_ENTRIES_AT_ONCE = 2**22


class Substitution:
    def __init__(self, factor: "SuperLU") -> None:
        from scipy import linalg, sparse

        below = sparse.tril(sparse.csc_array(factor.L), -1, "csc")
        counts, pivots = np.diff(below.indptr), factor.U.diagonal()
        core = counts > _SPARSE_COLUMN
        # Whatever an unknown of the core passes its value on to is in the core too.
        while (reached := below[:, core].indices)[~core[reached]].size:
            core[reached] = True
        self._order, self._core = np.argsort(factor.perm_r), core
        self._onward = (below @ sparse.diags_array(1.0 * ~core)).T.tocsr()
        self._onward.eliminate_zeros()
        self._weights = 1 / pivots[~core]
        root = (below[:, core][core].toarray() + np.eye(core.sum())) * np.sqrt(pivots[core])
        inverse = linalg.lapack.dpotri(root, lower=1)[0] if core.any() else root
        self._core_inverse = inverse + np.tril(inverse, -1).T

    def variances(self, matrix: "csr_array") -> np.ndarray:
        step, found = max(_ENTRIES_AT_ONCE // (len(self._core_inverse) + 1), 1), []
        for start in range(0, matrix.shape[0], step):
            outer, inner = self._substituted(matrix[start : start + step])
            found.append(outer**2 @ self._weights + (inner * (inner @ self._core_inverse)).sum(1))
        return np.concatenate(found)

    def covariance(self, matrix: "csr_array") -> np.ndarray:
        outer, inner = self._substituted(matrix)
        return ((outer * self._weights) @ outer.T).toarray() + inner @ (
            inner @ self._core_inverse
        ).T

    def _substituted(self, matrix: "csr_array") -> tuple["csr_array", "csr_array"]:
        """The solution outside the core, and the right-hand side that is left for the core."""
        total = term = matrix[:, self._order]
        while (term := -term @ self._onward).nnz:
            total = total + term
        return total[:, ~self._core], total[:, self._core]
