"""Pedigrees: ordering, inbreeding, and the sparse inverse of the relationship matrix A."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from jbayes.errors import InputError, listing
from jbayes.inputs import columns, ids, inbreeding, parent_groups, placeholders
from jbayes.inputs.annotations import Labels, Table
from jbayes.inputs.gene_flow import GeneFlow
from jbayes.inputs.placeholders import is_unknown, plain_name

if TYPE_CHECKING:
    import pandas as pd
    from scipy import sparse

MOST_GENERATIONS = 500
SIRE_COLUMNS = ("sire", "father", "dad", "sireid", "fatherid")
DAM_COLUMNS = ("dam", "mother", "mom", "mum", "damid", "motherid")
_GRANDSIRE_COLUMNS = ("mgs", "maternalgrandsire", "damsire")
ID_COLUMNS = ("id", "animal", "animalid", "individual", "iid", "progeny", "offspring")


class Pedigree:
    """Animals and their parents, checked and put in order, parents first.

    Args:
        table: A data frame with the animal, its sire and its dam, in any order of rows. Columns are
            found by names such as id, sire or father, and dam or mother; otherwise they are these
            three in this order. A column `mgs` in place of the dam is the maternal grandsire.
            Unknown parents are 0, blank or NA. Parents need no row of their own.
        selfing: Allow an individual to be both a sire and a dam, as plants may be.
        groups: The labels among the parents that are genetic groups rather than animals.

    Attributes:
        ids: Every animal's id as text, (animal,).
        parents: The positions in `ids` of each animal's sire and dam, (animal, 2); −1 if unknown.

    Example:
        >>> import jbayes as jb
        >>> pedigree = jb.Pedigree({"id": [3, 4, 5], "sire": [1, 1, 3], "dam": [2, 2, 4]})
        >>> pedigree
        Pedigree of 5 animals in 3 generations
        >>> pedigree.inbreeding.to_dict()
        {'1': 0.0, '2': 0.0, '3': 0.0, '4': 0.0, '5': 0.25}
    """

    def __init__(
        self, table: Table | np.ndarray, *, selfing: bool = False, groups: Labels | None = None
    ) -> None:
        rows, grandsires = _rows(table)
        rows, self.groups = parent_groups.taken_out(rows, groups)
        if grandsires and self.groups:
            raise InputError("Genetic groups need a pedigree of sires and dams, not of grandsires.")
        placeholders.check_spelling(rows)
        # The share of an animal's genes that each of the two columns stands for.
        self.shares = np.array([0.5, 0.25 if grandsires else 0.5])
        names, listed, parents = _numbered(rows)
        both = np.intersect1d(parents[:, 0], parents[:, 1])
        generation = _generations(names, parents)
        if (both >= 0).any() and not (selfing or grandsires):
            raise InputError(
                f"The pedigree has {listing(names[both[both >= 0]])} as both a sire and a dam. "
                "Write unknown parents as 0; for plants, pass jb.Pedigree(table, selfing=True)."
            )
        placeholders.check_descent(names, listed, parents, generation)
        self._arrange(names, parents, generation)

    def _arrange(self, names: np.ndarray, parents: np.ndarray, generation: np.ndarray) -> None:
        order = np.argsort(generation, kind="stable")
        self.ids, self.generation = names[order], generation[order]
        self.parents = np.append(np.argsort(order), -1)[parents[order]]
        sires, dams = self.parents.T
        grandsires = self.shares[1] < self.shares[0]
        self.dams = np.zeros(0, int) if grandsires else np.setdiff1d(dams, np.append(sires, -1))

    def with_dams(self, dams: np.ndarray, offspring: np.ndarray) -> "Pedigree":
        """A copy with founders added, each the dam of the animal at a position in `ids`, or of none
        (−1).
        """
        names = np.concatenate([self.ids, dams])
        parents = np.concatenate([self.parents, np.full((len(dams), 2), -1)])
        free = (offspring >= 0) & (self.parents[offspring, 1] < 0) & (self.shares[1] == 0.5)
        parents[offspring[free], 1] = len(self) + np.flatnonzero(free)
        return self.of_others(names, parents, self.groups)

    def of_others(
        self,
        names: np.ndarray,
        parents: np.ndarray,
        groups: parent_groups.ParentGroups | None = None,
    ) -> "Pedigree":
        """A pedigree of the same kind, from ids and positions of parents that need no checks."""
        other = object.__new__(Pedigree)
        other.shares, other.groups = self.shares, groups
        other._arrange(names, parents, _generations(names, parents))
        return other

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"Pedigree of {len(self):,} animals in {self.generation[-1] + 1} generations"

    @property
    def inbreeding(self) -> "pd.Series":
        """Each animal's inbreeding coefficient, as a Series by id."""
        import pandas as pd

        return pd.Series(self._inbreeding.copy(), pd.Index(self.ids, name="id"), name="inbreeding")

    def inverse(self) -> "sparse.csr_array":
        """The sparse A⁻¹, (animal, animal) in the order of `ids`, allowing for inbreeding.

        It follows the rules of Henderson (1976).

        Example:
            >>> import jbayes as jb
            >>> jb.Pedigree({"id": [3], "sire": [1], "dam": [2]}).inverse().toarray().tolist()
            [[1.5, 0.5, -1.0], [0.5, 1.5, -1.0], [-1.0, -1.0, 2.0]]
        """
        from scipy import sparse

        deviations = sparse.eye_array(len(self)) - GeneFlow.of(self).descent
        weights = sparse.diags_array(1 / self.mendelian_variances())
        return (deviations.T @ weights @ deviations).tocsr()

    def mendelian_variances(self) -> np.ndarray:
        """Each animal's Mendelian sampling variance, (animal,), in units of the additive variance."""
        return inbreeding.mendelian_variances(self, self._inbreeding)

    @functools.cached_property
    def _inbreeding(self) -> np.ndarray:
        return inbreeding.coefficients(self)


def _rows(table: Table | np.ndarray) -> tuple[np.ndarray, bool]:
    """Labels of (animal, sire, dam), "" where unknown, and whether the dams are grandsires."""
    import pandas as pd

    try:
        frame = pd.DataFrame(table)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"A pedigree must be a table of id, sire and dam, not a {type(table).__name__}."
        ) from error
    is_labelled = frame.index.name is not None and not columns.is_by_line(frame.index)
    if is_labelled and not set(map(plain_name, frame)) & set(ID_COLUMNS):
        frame = frame.reset_index()
    if frame.shape[1] < 2 or frame.empty:
        raise InputError(
            f"A pedigree needs rows of id, sire and dam; this one has {len(frame)} rows and the "
            f"columns {listing(frame.columns)}."
        )
    names = [plain_name(column) for column in frame.columns]
    header = [column for column in frame.columns[:3] if isinstance(column, str)]
    if any(is_unknown(column) or column.isdecimal() for column in header) or (
        frame.isin(header).any(axis=None)
    ):
        raise InputError(
            f"The pedigree's column names ({listing(header)}) look like an animal, or recur as "
            "one. It needs one first line that names the columns id, sire and dam."
        )
    chosen = _columns(names, frame.columns)
    rows = np.full((len(frame), 3), "", object)
    for place, column in enumerate(chosen):
        if column is not None:
            rows[:, place] = ids.labels("The pedigree", frame.iloc[:, column])
    filled = (rows != "").any(axis=1)
    rows = rows[filled]
    codes, distinct = pd.factorize(rows.ravel())
    unknown = np.array(list(map(is_unknown, distinct)), bool)[codes].reshape(rows.shape)
    if unknown[:, 0].any() or not len(rows):
        raise InputError(
            f"The pedigree has no id in {columns.places(frame.index[filled], unknown[:, 0])}. "
            "0, a blank and NA stand for an unknown parent, so no animal may have them."
        )
    rows[unknown] = ""
    return rows, chosen[2] is not None and names[chosen[2]] in _GRANDSIRE_COLUMNS


def _columns(names: list[str], given: "pd.Index") -> list[int | None]:
    roles = (ID_COLUMNS, SIRE_COLUMNS, DAM_COLUMNS + _GRANDSIRE_COLUMNS)
    animal, sire, dam = (next((names.index(n) for n in role if n in names), None) for role in roles)
    others = [place for place in range(len(names)) if place not in (animal, sire, dam)]
    if sire is None and dam is None:
        if len(names) == 3 and animal in (0, None):
            return [0, 1, 2]
    elif (animal is None and others == [0]) or (
        animal is None and others[:1] == [0] and {sire, dam} == {1, 2} and names[0][:7] != "unnamed"
    ):
        return [0, sire, dam]
    elif animal is not None and (None not in (sire, dam) or not others):
        return [animal, sire, dam]
    raise InputError(
        f"It is not clear which of the pedigree's columns ({listing(given)}) are the animal and "
        "its parents. Name them id, sire and dam."
    )


def _numbered(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every id in natural order, whether it has a row, and the positions of each one's parents."""
    import pandas as pd

    codes, distinct = pd.factorize(rows.ravel())
    names = np.array(ids.natural_order(distinct[distinct != ""]), object)
    ids.keys("The pedigree", names)  # Refuses 7 beside 007.
    numbers = pd.Index(names, object).get_indexer(pd.Index(distinct, object))[codes].reshape(-1, 3)
    parents = np.full((len(names), 2), -1)
    parents[numbers[:, 0]] = numbers[:, 1:]
    repeated = numbers[(parents[numbers[:, 0]] != numbers[:, 1:]).any(1), 0]
    if len(repeated):
        raise InputError(
            f"The pedigree gives different parents for {listing(names[np.unique(repeated)])}."
        )
    return names, np.isin(np.arange(len(names)), numbers[:, 0]), parents


def _generations(names: np.ndarray, parents: np.ndarray) -> np.ndarray:
    """The longest line of known ancestors behind each animal."""
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components

    child, side = np.nonzero(parents >= 0)
    links = sparse.csr_array(
        (np.ones(len(child)), (child, parents[child, side])), (len(names),) * 2
    )
    component = connected_components(links, connection="strong")[1]
    looped = (np.bincount(component)[component] > 1) | (links.diagonal() > 0)
    if looped.any():
        raise InputError(
            f"The pedigree has a cycle: {listing(names[looped])} would be their own ancestors."
        )
    generation = np.zeros(len(names), int)
    for _ in range(MOST_GENERATIONS):
        before, generation = generation, np.append(generation, -1)[parents].max(axis=1) + 1
        if (generation == before).all():
            return generation
    raise InputError(f"The pedigree is more than {MOST_GENERATIONS} generations deep.")
