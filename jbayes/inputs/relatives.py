"""`Animal` and `Sire`: how the levels of a random effect are related."""

import copy
import functools
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from jbayes.errors import InputError, listing
from jbayes.inputs import columns, ids
from jbayes.inputs.annotations import Labels, Table
from jbayes.inputs.gene_flow import GeneFlow
from jbayes.inputs.genotypes import LARGEST_MATRIX, pieces
from jbayes.inputs.pedigrees import SIRE_COLUMNS, Pedigree
from jbayes.inputs.placeholders import plain_name
from jbayes.inputs.single_step import BLENDING, Genotyped
from jbayes.model.labels import has_default_labels

if TYPE_CHECKING:
    import pandas as pd

    from jbayes.inputs.genotypes import GenotypesLike


class Animal:
    """Marks a random effect as the animal's own additive genetic value: u ~ N(0, A σ²ₐ).

    A comes from a pedigree or a matrix. With a pedigree and genotypes it is the single-step H
    (Aguilar et al. 2010; Christensen and Lund 2010).

    Args:
        pedigree: A `Pedigree`, or a table that it accepts.
        matrix: In place of a pedigree, a relationship matrix, (animal, animal): a data frame
            labelled by id, such as `jb.genomic_relationship` returns, or an array with `ids`.
        ids: The id of each row of `matrix`, (animal,).
        groups: The labels among the pedigree's parents that are genetic groups. They are fixed
            effects, and part of the breeding values.
        genotypes: For a single-step evaluation, the genotypes of some animals of the pedigree: a
            `jb.Genotypes` with ids, a data frame that it accepts, or the path of a PLINK .bed file.
        blending: The weight w in (1 − w) G + w A₂₂, the genotyped animals' matrix; 0.05 by default.
        tuning: Whether that matrix is then shifted and scaled to the mean diagonal and mean element
            of A₂₂, as it is by default.

    With no pedigree and no matrix, the animals are unrelated.

    Example:
        >>> import jbayes as jb
        >>> calves = {"id": [3, 4, 5], "sire": [1, 1, 3], "dam": [2, 0, 4], "y": [45, 29, 50]}
        >>> model = jb.models.mixed("y ~ (1 | id)", calves, genetic={"id": jb.Animal(calves)})
        >>> model.remarks
        ['h2 = var_id / (var_id + var_residual)']
    """

    # The additive variance, as a multiple of this effect's.
    multiple = 1

    def __init__(
        self,
        pedigree: Pedigree | Table | None = None,
        *,
        matrix: "pd.DataFrame | ArrayLike | None" = None,
        ids: Labels | None = None,
        groups: Labels | None = None,
        genotypes: "GenotypesLike | None" = None,
        blending: float | None = None,
        tuning: bool | None = None,
    ) -> None:
        if pedigree is not None and matrix is not None:
            raise InputError("Give a pedigree or a matrix, not both.")
        if pedigree is None and not (groups is None and genotypes is None):
            raise InputError(
                "groups and genotypes go with a pedigree. For genotypes alone, pass "
                "matrix=jb.genomic_relationship(genotypes)."
            )
        if genotypes is None and not (blending is None and tuning is None):
            raise InputError("blending and tuning are for single step, which needs genotypes.")
        self.genotyped: Genotyped | None = None
        self.pedigree: Pedigree | None = None
        self.matrix: np.ndarray | None = None
        self.ids: np.ndarray | None = None
        if matrix is not None:
            self.matrix, self.ids = _relationship_matrix(matrix, ids)
        elif pedigree is not None:
            shape: Any = getattr(pedigree, "shape", ())
            if len(shape) == 2 and shape[1] >= shape[0] > 6:
                raise InputError("That looks like a relationship matrix; pass it as matrix=.")
            if not isinstance(pedigree, Pedigree):
                pedigree = Pedigree(pedigree, groups=groups)
            elif groups is not None:
                raise InputError("Pass groups to jb.Pedigree, which reads the table.")
            self.pedigree, self.ids = pedigree, pedigree.ids
            if genotypes is not None:
                self.genotyped = Genotyped(
                    pedigree,
                    genotypes,
                    BLENDING if blending is None else blending,
                    tuning is None or tuning,
                )

    def with_pedigree(self, pedigree: Pedigree) -> Self:
        """A copy on `pedigree`, which is this one's with more founders."""
        larger = copy.copy(self)
        vars(larger).update(pedigree=pedigree, ids=pedigree.ids)
        for cached in "own_variance", "group_shares":
            vars(larger).pop(cached, None)
        return larger

    @functools.cached_property
    def own_variance(self) -> np.ndarray:
        """Each animal's relationship with itself."""
        if self.pedigree is None:
            assert self.matrix is not None
            return np.diagonal(self.matrix)
        if self.genotyped is not None:
            return self.genotyped.diagonal(self.pedigree)
        return 1 + self.pedigree.inbreeding.to_numpy()

    def times(self, x: np.ndarray) -> np.ndarray:
        """The relationship matrix times `x`, of shape (animal, column)."""
        if self.pedigree is None:
            return self.matrix @ x
        flow, mendelian = GeneFlow.of(self.pedigree), self.pedigree.mendelian_variances()
        found = flow.related(mendelian, x.astype(float))
        if self.genotyped is not None:
            places = self.genotyped.places(self.pedigree)
            found += flow.of_some(mendelian, places, self.genotyped.correction(found[places]))
        return found

    def between(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """A block of the relationship matrix. `rows` and `columns` are positions in `ids`."""
        if self.matrix is not None:
            return self.matrix[np.ix_(rows, columns)]
        everyone = np.arange(len(self.own_variance))[:, None]
        runs = pieces(len(columns), len(everyone))
        return np.hstack([self.times(everyone == columns[own])[rows] for own in runs])

    @property
    def groups(self) -> np.ndarray:
        """The names of the genetic groups."""
        known = self.pedigree and self.pedigree.groups
        return known.names if known else np.zeros(0, object)

    @functools.cached_property
    def group_shares(self) -> np.ndarray:
        """The share of each animal's genes from each genetic group, (animal, group)."""
        assert self.pedigree is not None and self.pedigree.groups is not None
        return self.pedigree.groups.shares(self.pedigree)

    @property
    def source(self) -> str:
        """What relates the animals, in words, for messages."""
        return "the pedigree" if self.matrix is None else "the relationship matrix"

    def locate(self, column: str, found: np.ndarray) -> np.ndarray:
        """The position among `ids` of each record's id."""
        assert self.ids is not None
        places = ids.positions(f"The column {column}", found, self.ids, self.source)
        if self.pedigree is not None and (names_sires(column) or isinstance(self, Sire)):
            distinct = np.unique(places)
            if len(dams := np.intersect1d(distinct, self.pedigree.dams)):
                raise InputError(
                    f"{len(dams)} of the {len(distinct)} ids in the column {column} are dams in "
                    f"the pedigree ({listing(self.ids[dams], 4)}), so the column does not hold "
                    "the pedigree's ids of sires. Look each animal's sire up in the pedigree."
                )
        return places


class Sire(Animal):
    """Marks a random effect as that of the record's sire, which is half his breeding value.

    The additive variance is four times the sire variance. The arguments are those of `Animal`.

    Example:
        >>> import jbayes as jb
        >>> lambs = {"sire": list("aabbcc"), "y": [9, 8, 6, 7, 12, 11]}
        >>> jb.models.mixed("y ~ (1 | sire)", lambs, genetic={"sire": jb.Sire()}).remarks
        ['h2 = 4 × var_sire / (var_sire + var_residual)']
    """

    multiple = 4


def names_sires(column: str) -> bool:
    return plain_name(column) in SIRE_COLUMNS


def _relationship_matrix(given: Any, names: Labels | None) -> tuple[np.ndarray, np.ndarray]:
    what = "The relationship matrix"
    if len(shape := np.shape(given)) != 2 or shape[0] != shape[1] or not shape[0]:
        raise InputError(
            f"{what} must be square, not of shape {shape}. "
            "If its first column holds the ids, make that the index."
        )
    if shape[0] > LARGEST_MATRIX:
        raise InputError(
            f"{what} has {shape[0]:,} rows; the most is {LARGEST_MATRIX:,}. "
            "Use a pedigree, or jb.models.markers with the genotypes."
        )
    try:
        matrix = np.array(given.toarray() if hasattr(given, "toarray") else given, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must hold numbers only: {error}") from error
    if names is None and (not hasattr(given, "columns") or has_default_labels(given.columns)):
        raise InputError(
            f"{what} needs ids: pass ids=, or a data frame that is labelled by them. For a genomic "
            "matrix, give the genotypes their ids."
        )
    rows = ids.labels(what, given.columns if names is None else names)
    if len(rows) != len(matrix):
        raise InputError(f"{what} has {len(matrix):,} rows, but there are {len(rows):,} ids.")
    if names is None and not (has_default_labels(given.index) or columns.is_by_line(given.index)):
        matrix = matrix[
            ids.positions(f"{what}'s header", rows, ids.labels(what, given.index), "its index")
        ]
    if not np.isfinite(matrix).all():
        raise InputError(f"{what} has gaps for {listing(rows[~np.isfinite(matrix).all(1)])}.")
    if not (np.diagonal(matrix) > 0).all():
        raise InputError(f"{what} must have a positive diagonal.")
    if np.abs(matrix - matrix.T).max() > 1e-5 * matrix.max():
        raise InputError(f"{what} must be symmetric. Give both of its triangles.")
    return (matrix + matrix.T) / 2, rows
