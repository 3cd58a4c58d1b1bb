"""Unknown-parent groups: labels that stand in a pedigree where a parent is not known."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jbayes.errors import InputError, listing
from jbayes.inputs import ids
from jbayes.inputs.annotations import Labels
from jbayes.inputs.gene_flow import GeneFlow
from jbayes.inputs.placeholders import is_unknown

if TYPE_CHECKING:
    from jbayes.inputs.pedigrees import Pedigree


class ParentGroups(NamedTuple):
    names: np.ndarray
    # For each parent that is a group: its offspring's id, 0 for a sire or 1 for a dam, and the group.
    offspring: np.ndarray
    side: np.ndarray
    group: np.ndarray

    def shares(self, pedigree: "Pedigree") -> np.ndarray:
        """Q: the share of each animal's genes that comes from each group."""
        import pandas as pd

        child = pd.Index(pedigree.ids).get_indexer(self.offspring)
        own, added = np.zeros((len(pedigree), len(self.names))), pedigree.parents[child, self.side]
        # A model with maternal effects makes an unknown dam an animal, who is then of the group.
        weight = np.where(added < 0, pedigree.shares[self.side], 1)
        np.add.at(own, (np.where(added < 0, child, added), self.group), weight)
        return GeneFlow.of(pedigree).down(own)


def taken_out(rows: np.ndarray, groups: Labels | None) -> tuple[np.ndarray, ParentGroups | None]:
    """Rows of labels (animal, sire, dam) in which the groups have become unknown parents."""
    import pandas as pd

    if groups is None or not len(names := _names(groups)):
        return rows, None
    cells, labels = pd.factorize(rows.ravel())
    codes = pd.Index(ids.keys("groups", names)).get_indexer(pd.Index(map(ids.key, labels)))
    codes = codes[cells].reshape(rows.shape)
    # Some programs give each group a row, with unknown parents.
    is_group = codes[:, 0] >= 0
    if (bred := is_group & (rows[:, 1:] != "").any(axis=1)).any():
        raise InputError(
            f"groups has {listing(set(rows[bred, 0]))}, which has a parent in the pedigree, and so "
            "is an animal. A group stands for parents that are not known."
        )
    if len(unused := np.setdiff1d(np.arange(len(names)), codes[:, 1:])):
        raise InputError(
            f"groups has {listing(names[unused])}, which is no animal's parent in the pedigree."
        )
    table = pd.DataFrame(np.c_[rows[:, 0], codes[:, 1:]][~is_group]).drop_duplicates()
    if (twice := table[0].duplicated()).any():
        raise InputError(f"The pedigree gives different parents for {listing(table[0][twice])}.")
    parents = table[[1, 2]].to_numpy(int)
    row, side = np.nonzero(parents >= 0)
    found = ParentGroups(names, table[0].to_numpy(object)[row], side, parents[row, side])
    return np.where(codes >= 0, "", rows)[~is_group], found


def _names(groups: Labels | None) -> np.ndarray:
    if isinstance(groups, str) or not isinstance(groups, Iterable):
        raise InputError(
            f'groups must be a list of the labels that stand for parents, such as ["g1", "g2"], not '
            f"{groups!r}."
        )
    names = ids.labels("groups", list(groups))
    if isinstance(groups, set | frozenset):
        names = np.array(ids.natural_order(names), object)
    if any(map(is_unknown, names)):
        raise InputError(
            "groups has 0, a blank or the like, which is an unknown parent of no group. Leave it "
            "out: such parents are the base that the groups are measured from."
        )
    if len(set(names)) < len(names):
        raise InputError(f"groups names one group twice: {listing(names)}.")
    return names
