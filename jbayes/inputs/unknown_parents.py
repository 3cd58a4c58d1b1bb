"""A grouping column of dams or sires in which 0 means "unknown", as it does in the pedigree.

Animals of unknown dams do not share one, so each gets a dam of its own.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from jbayes.inputs import ids
from jbayes.inputs.pedigrees import DAM_COLUMNS, SIRE_COLUMNS, Pedigree
from jbayes.inputs.placeholders import is_nines, is_unknown, looks_unknown, plain_name

SIRE, DAM = 0, 1


@dataclass(frozen=True)
class ParentColumn:
    name: str
    side: int
    # The column of the records' own ids in the pedigree, if the model has one.
    animal: str | None
    # What means "unknown" here besides 0 and the like.
    codes: frozenset[str] = frozenset()

    def unknown(self, labels: np.ndarray) -> np.ndarray:
        codes = {label for label in set(labels) if is_unknown(label)} | self.codes
        return np.array([label in codes for label in labels], bool)

    def filled(self, table: Mapping[str, np.ndarray], noun: str = "record") -> np.ndarray:
        """The column's labels, with a name for each unknown parent."""
        labels = table[self.name].copy()
        for row in np.flatnonzero(self.unknown(labels)):
            child = ids.key(table[self.animal][row]) if self.animal else f"{noun} {row + 1}"
            labels[row] = f"unknown {('sire', 'dam')[self.side]} of {child}"
        return labels


def side_named(column: str) -> int | None:
    name = plain_name(column)
    return SIRE if name in SIRE_COLUMNS else DAM if name in DAM_COLUMNS else None


def parent_column(
    name: str, table: Mapping[str, np.ndarray], animals: Mapping[str, Pedigree]
) -> ParentColumn | None:
    """The column as one of parents, if its values or its name say that it is.

    `animals` has the pedigree of each column of `table` that holds the records' own ids.
    """
    import pandas as pd

    labels, named = table[name], side_named(name)
    keys = {ids.key(i) for each in animals.values() if each.groups for i in each.groups.names}
    groups = frozenset(label for label in set(labels) if keys and ids.key(label) in keys)
    if (
        named is None
        and not groups
        and not any(is_unknown(i) or _may_be_code(i) for i in set(labels))
    ):
        return None
    column = None if named is None else ParentColumn(name, named, None, groups)
    for animal, pedigree in animals.items():
        own = ids.positions(f"The column {animal}", table[animal], pedigree.ids, "the pedigree")
        listed = pd.Index(map(ids.key, pedigree.ids))
        codes, distinct = pd.factorize(labels)
        given = listed.get_indexer(pd.Index(map(ids.key, distinct)))[codes]
        for side in (SIRE, DAM):
            parents = pedigree.parents[own, side]
            known = parents >= 0
            if 2 * (given == parents)[known].sum() > known.sum():
                unmatched = set(labels[~known & (given < 0)]) - set(labels[known])
                return ParentColumn(
                    name, side, animal, groups.union(filter(_may_be_code, unmatched))
                )
        if column is not None:
            zeros = column.unknown(labels)
            # The pedigree knows these parents, so the column has codes of its own, from 0.
            if zeros.any() and (pedigree.parents[own[zeros], column.side] >= 0).all():
                return None
            column = ParentColumn(name, column.side, animal, groups)
    return column


def _may_be_code(label: str) -> bool:
    return looks_unknown(label) or is_nines(label)
