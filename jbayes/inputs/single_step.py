"""Single step: a pedigree in which the genotyped animals have their genomic relationships.

Their values have the covariance G, and the others follow from theirs as the pedigree says. So
H⁻¹ is A⁻¹ with G⁻¹ − A₂₂⁻¹ added in their block (Aguilar et al. 2010; Christensen and Lund 2010).
"""

import functools
from typing import TYPE_CHECKING

import numpy as np

from jbayes.errors import InputError, listing, number_between
from jbayes.inputs import ids
from jbayes.inputs.gene_flow import GeneFlow
from jbayes.inputs.genotypes import as_genotypes, genomic_relationship, pieces
from jbayes.inputs.pedigrees import Pedigree

if TYPE_CHECKING:
    from scipy import sparse

    from jbayes.inputs.genotypes import GenotypesLike

MOST_GENOTYPED = 5000
# BLUPF90's default.
BLENDING = 0.05
# The least share of an animal's variance that its genotyped relatives may leave unexplained.
_SINGULAR = 1e-8


class Genotyped:
    """The genotyped animals of a pedigree, with the Cholesky factors of their A₂₂ and G."""

    def __init__(
        self, pedigree: Pedigree, genotypes: "GenotypesLike", blending: float, tuning: bool
    ) -> None:
        genotypes = as_genotypes(genotypes)
        if blending != 0:
            number_between("blending", blending, 0, 1)
        if not isinstance(tuning, bool | np.bool_):
            raise InputError(f"tuning must be True or False, not {tuning!r}.")
        if len(genotypes) > MOST_GENOTYPED:
            raise InputError(
                f"There are {len(genotypes):,} genotyped animals, and single step takes at most "
                f"{MOST_GENOTYPED:,}. Keep the genotypes of the candidates and of the animals with "
                "most records or offspring, or use jb.models.markers."
            )
        places = _places(pedigree, genotypes.ids)
        self.ids = pedigree.ids[places]
        A = _among(pedigree, places)
        G = genomic_relationship(genotypes, genotypes.span.ploidy).to_numpy()
        G, (shift, scale) = (1 - blending) * G + blending * A, (0.0, 1.0)
        if tuning:
            scale = (A.diagonal().mean() - A.mean()) / (G.diagonal().mean() - G.mean())
            shift = A.mean() - scale * G.mean()
        self.pedigree_root, self.root = _root(A, self.ids), _root(shift + scale * G, self.ids)
        blended = f"blended as {1 - blending:g} G + {blending:g} A22" if blending else "not blended"
        tuned = f"tuned to A22's mean diagonal and mean element as {shift:.3f} + {scale:.3f} G"
        self.words = (
            f"{len(places):,} animals are genotyped at {len(genotypes.markers):,} markers. G is "
            f"VanRaden's, with their allele frequencies, {blended}, and "
            f"{'then ' + tuned if tuning else 'not tuned'}."
        )

    def places(self, pedigree: Pedigree) -> np.ndarray:
        import pandas as pd

        return pd.Index(pedigree.ids).get_indexer(self.ids)

    @functools.cached_property
    def excess(self) -> np.ndarray:
        """G⁻¹ − A₂₂⁻¹."""
        genomic, pedigree = map(inverse_of_root, (self.root, self.pedigree_root))
        return genomic.T @ genomic - pedigree.T @ pedigree

    def inverse(self, pedigree: Pedigree) -> "sparse.csr_array":
        """The sparse H⁻¹."""
        from scipy import sparse

        places = self.places(pedigree).astype(np.int32)
        entries = self.excess.ravel(), (places.repeat(len(places)), np.tile(places, len(places)))
        return pedigree.inverse() + sparse.csr_array(entries, (len(pedigree),) * 2)

    def correction(self, x: np.ndarray) -> np.ndarray:
        """A₂₂⁻¹ (G − A₂₂) A₂₂⁻¹ x."""
        from scipy.linalg import cho_solve

        solved = cho_solve((self.pedigree_root, True), x)
        return cho_solve((self.pedigree_root, True), self.root @ (self.root.T @ solved)) - solved

    def diagonal(self, pedigree: Pedigree) -> np.ndarray:
        """The diagonal of H = A + A₍.₂₎ A₂₂⁻¹ (G − A₂₂) A₂₂⁻¹ A₍₂.₎."""
        whitener = inverse_of_root(self.pedigree_root)
        flow, mendelian = GeneFlow.of(pedigree), pedigree.mendelian_variances()
        found, places = 1 + pedigree.inbreeding.to_numpy(), self.places(pedigree)
        for sign, root in (1, whitener.T @ (whitener @ self.root)), (-1, whitener.T):
            for piece in pieces(len(places), len(pedigree) // 4):
                found += sign * (flow.of_some(mendelian, places, root[:, piece]) ** 2).sum(1)
        return found


def inverse_of_root(root: np.ndarray) -> np.ndarray:
    from scipy.linalg.lapack import dtrtri

    return dtrtri(root, lower=1)[0]


def _places(pedigree: Pedigree, given: np.ndarray | None) -> np.ndarray:
    if given is None:
        raise InputError(
            "The genotypes have no ids to find in the pedigree; row numbers do not count. Give them "
            "a first column named id, or pass jb.Genotypes(values, ids)."
        )
    try:
        places = ids.positions("The set of genotypes", given, pedigree.ids, "the pedigree")
    except InputError as error:
        raise InputError(
            f"{error} Give every genotyped animal a row in the pedigree, or leave its genotypes out."
        ) from error
    if len(twice := np.flatnonzero(np.bincount(places) > 1)):
        raise InputError(f"The genotypes have several rows for {listing(pedigree.ids[twice])}.")
    return places


def _among(pedigree: Pedigree, places: np.ndarray) -> np.ndarray:
    """A₂₂, by passes over those animals' ancestors."""
    flow, count = GeneFlow.of(pedigree), len(places)
    kept = np.flatnonzero(flow.up(1.0 * np.isin(np.arange(len(pedigree)), places)))
    flow, mendelian = flow.among(kept), pedigree.mendelian_variances()[kept]
    places, identity, found = np.searchsorted(kept, places), np.eye(count), np.empty((count, count))
    for piece in pieces(count, len(kept) // 4):
        found[:, piece] = flow.of_some(mendelian, places, identity[:, piece])[places]
    return found


def _root(matrix: np.ndarray, names: np.ndarray) -> np.ndarray:
    from scipy.linalg.lapack import dpotrf

    root, failed = dpotrf(matrix, lower=1)
    left = root.diagonal() ** 2 / matrix.diagonal().mean()
    if failed or left.min() < _SINGULAR:
        raise InputError(
            f"The relationships of the genotyped animals are singular: those of "
            f"{names[failed - 1 if failed else left.argmin()]} follow from the others', as with "
            f"clones or fewer markers than animals. Blend them, as with blending={BLENDING}."
        )
    return root
