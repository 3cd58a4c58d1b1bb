"""From the random effects of a formula to their names and levels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jbayes.errors import InputError, listing
from jbayes.inputs import ids
from jbayes.inputs.annotations import Table
from jbayes.inputs.columns import require_one_spelling
from jbayes.inputs.formulas import INTERCEPT
from jbayes.inputs.kernels import Cells
from jbayes.inputs.placeholders import is_unknown
from jbayes.inputs.random_effects import UNKNOWN_GROUP, RandomEffect, group_ids, new_labels
from jbayes.inputs.relatives import Animal, Sire
from jbayes.inputs.unknown_parents import DAM, ParentColumn, parent_column, side_named
from jbayes.models.predictor import maternal
from jbayes.models.predictor.kernels import Kernels


@dataclass(frozen=True)
class Grouping:
    """One random term before it is compiled: its name, levels and relationships."""

    name: str
    # A `RandomEffect`, or `maternal.Roles`.
    effect: Any
    relatives: Animal | None
    # The ids of all levels, and each row's level.
    ids: np.ndarray
    level: np.ndarray
    # Those of its columns that hold parents, some of whom may be unknown.
    parents: tuple[ParentColumn, ...] = ()
    # For direct and maternal effects, the grouping of each. `level` then has a column for each.
    roles: tuple["Grouping", ...] = ()
    # A cache that the traits of one model share, so that the term's structure is built once.
    shared: dict[str, Any] | None = None
    # Its column, if that has several kernels.
    kernel_of: str = ""

    @property
    def related(self) -> bool:
        return self.relatives is not None and self.relatives.ids is not None

    @property
    def own_variance(self) -> np.ndarray:
        """K's diagonal."""
        return (
            self.relatives.own_variance
            if self.relatives and self.related
            else np.ones(len(self.ids))
        )

    def locate(self, new: Table, own_if_unknown: bool) -> np.ndarray:
        """The levels of new rows. New groups are numbered after the known ones."""
        import pandas as pd

        if self.roles:
            level = np.column_stack([each.locate(new, own_if_unknown) for each in self.roles])
            unknown = level >= len(self.ids)
            level[unknown] = len(self.ids) + np.arange(unknown.sum())
            return level
        group = self.effect.group
        animals = (each.animal for each in self.parents if each.animal)
        table = new_labels(new, [*group, *animals], own_if_unknown)
        filled = {each.name: each.filled(table, "new record") for each in self.parents}
        parts = {name: filled.get(name, table[name]) for name in group}
        if isinstance(self.relatives, Cells):
            return self.relatives.of_rows(parts)
        found = group_ids(parts)
        if self.relatives is not None and self.related:
            unknown, level = _is_unknown_group(found), np.empty(len(found), int)
            level[~unknown] = self.relatives.locate(self.name, found[~unknown])
            level[unknown] = len(self.ids) + np.arange(unknown.sum())
            return level
        for name in set(group) - self.effect.declared:
            ids.require_distinct(name, parts[name], self.effect.parts[name])
        keys = [
            ids.keys(f"The column {self.name}", each, joined=len(group) > 1)
            for each in (self.ids, found)
        ]
        return pd.factorize(np.concatenate(keys))[0][len(self.ids) :]

    def check_estimable(self, observed: np.ndarray, X: np.ndarray, like_residual: bool) -> None:
        """Refuse a variance of which the data can say nothing.

        `like_residual` says that an effect for each record would do what the residual does.
        """
        if self.roles:
            for each in self.roles:
                each.check_estimable(observed, X, like_residual)
            return
        level, Z = self.level[observed], self.effect.Z[observed]
        levels = len(np.unique(level))
        if levels == 1:
            raise InputError(
                f"{self.name} has one level only, which says nothing of its variance. "
                "Give that in variances=, or leave the term out."
            )
        pedigree = self.relatives and not self.relatives.genotyped and self.relatives.pedigree
        linked = self.related and not (pedigree and (pedigree.parents < 0).all())
        if levels == len(level) and self.effect.is_intercept and like_residual and not linked:
            raise InputError(
                f"Each level of {self.name} has one record and no known relative, so its variance "
                "cannot be told from the residual. Leave the term out, or give a pedigree."
            )
        if levels <= X.shape[1]:
            probe = Z[:, 0] * np.random.default_rng(0).standard_normal(len(self.ids))[level]
            scaled = X / np.linalg.norm(X, axis=0)
            left = probe - scaled @ np.linalg.lstsq(scaled, probe)[0]
            if np.linalg.norm(left) < 1e-8 * np.linalg.norm(probe):
                self._refuse_as_fixed()

    def check_beside(self, observed: np.ndarray, factor: np.ndarray) -> None:
        """Refuse a term that a fixed factor, of which `factor` has the codes, already fits."""
        if self.effect.is_intercept and coarser(self.level[observed], factor) is not None:
            self._refuse_as_fixed()

    def _refuse_as_fixed(self) -> None:
        raise InputError(
            f"The fixed effects already fit every level of {self.name}, so the data say "
            "nothing of its variance. Make it fixed or random, not both."
        )


def coarser(level: np.ndarray, finer: np.ndarray, size: int = 0) -> np.ndarray | None:
    """The level that each of the `size` finer levels is nested in; None if they are not nested."""
    found = np.zeros(max(size, finer.max() + 1), np.int32)
    found[finer] = level
    return found if np.array_equal(found[finer], level) else None


def groupings(effects: Sequence[RandomEffect], genetic: Mapping[Any, Animal]) -> list[Grouping]:
    """A term is named for its group. The second (1 | id) of a genetic group is id_pe."""
    genetic, correlated = maternal.by_column(genetic)
    kernels = Kernels(genetic, effects)
    table = {name: labels for effect in effects for name, labels in effect.parts.items()}
    for column in (each for columns in correlated for each in columns[1:] if each in table):
        # A blank dam is the unknown dam of that animal, as 0 is.
        table[column] = np.where(_is_unknown_group(table[column]), "0", table[column])
    parents, found = _parent_columns(effects, table, kernels.one_a_column), dict[str, Grouping]()
    filled = table | {name: column.filled(table) for name, column in parents.items()}
    _check_spelling(effects, kernels.one_a_column)
    related: dict[str, RandomEffect] = {}
    for effect in sorted(effects, key=lambda effect: INTERCEPT not in effect.labels):
        column = ":".join(effect.group)
        terms = {} if column in related else kernels.of(effect.group, filled)
        if any(terms.values()):
            related[column] = effect
        elif column in related and (
            INTERCEPT in effect.labels or effect.labels == related[column].labels
        ):
            terms = {f"{column}_pe": None}
        else:
            terms = {"_".join([column, *effect.labels * (INTERCEPT not in effect.labels)]): None}
        own = tuple(parents[part] for part in effect.group if part in parents)
        for label, relatives in terms.items():
            if (name := label.replace("/", "_")) in found or name == "residual":
                raise InputError(
                    f"The formula has the random effect {name} twice, or the name is taken. "
                    "Only a column named in genetic= may serve two effects."
                )
            about = _with_levels(effect, relatives, own, table, filled)
            kernel_of = column.replace("/", "_") * (len(terms) > 1)
            found[name] = Grouping(name, effect, *about, own, kernel_of=kernel_of)
    for columns in correlated:
        roles = [found[column.replace("/", "_")] for column in columns]
        if (joined := _correlated(roles, genetic[columns[0]])).name in found:
            raise InputError(f"The name {joined.name} is taken by another term. Rename its column.")
        others = {each.name for each in roles[1:]}
        found = {
            n: joined if each is roles[0] else each for n, each in found.items() if n not in others
        }
    return list(found.values())


def _with_levels(
    effect: RandomEffect,
    relatives: Animal | None,
    parents: Sequence[ParentColumn],
    table: Mapping[str, np.ndarray],
    filled: Mapping[str, np.ndarray],
) -> tuple[Animal | None, np.ndarray, np.ndarray]:
    """The relatives with any unknown animals added, the ids of all levels, and each row's level."""
    column, labels = ":".join(effect.group), group_ids({c: filled[c] for c in effect.group})
    if isinstance(relatives, Cells):
        levels, level = np.asarray(relatives.ids), relatives.of_rows(filled)
    elif relatives is not None and relatives.ids is not None:
        if parents and parents[0].side == DAM:
            relatives = _with_unknown_dams(relatives, parents[0], table)
        relatives = _with_unknown_groups(column, relatives, labels)
        levels, level = np.asarray(relatives.ids), relatives.locate(column, labels)
    else:
        levels, what = np.array(ids.natural_order(labels), object), f"The column {column}"
        ids.keys(what, levels, joined=len(effect.group) > 1)  # Refuses 2:1 beside 02:01.
        level = ids.positions(what, labels, levels, what)
    return relatives, levels, level.astype(np.int32)


def _correlated(roles: Sequence[Grouping], given: Animal) -> Grouping:
    """One term for the effects of several columns, whose animals are in one pedigree."""
    import pandas as pd

    names = tuple(each.name for each in roles)
    if not all(each.effect.is_intercept for each in roles):
        raise InputError(f"Correlated effects of {listing(names)} take no slopes; write (1 | ...).")
    relatives = given
    for each in roles:
        relatives = _with_founders_of(relatives, each.relatives)
    if relatives is not given:
        places = pd.Index(relatives.ids)
        roles = [
            replace(each, level=places.get_indexer(each.ids)[each.level].astype(np.int32))
            for each in roles
        ]
    roles = [replace(each, relatives=relatives, ids=np.asarray(relatives.ids)) for each in roles]
    level = np.column_stack([each.level for each in roles])
    effect = maternal.Roles(tuple(":".join(each.effect.group) for each in roles), len(level))
    return Grouping("_".join(names), effect, relatives, roles[0].ids, level, (), tuple(roles))


def _with_founders_of(relatives: Any, other: Any) -> Animal:
    """With the founders that stand for unknown dams and animals in another copy of its pedigree."""
    import pandas as pd

    if other is relatives or relatives.pedigree is None:
        return relatives
    places, pedigree = pd.Index(relatives.ids).get_indexer(other.ids), other.pedigree
    if not len(added := np.flatnonzero(places < 0)):
        return relatives
    offspring = np.full(len(pedigree) + 1, -1)
    offspring[pedigree.parents[:, 1]] = places
    return _with_founders(relatives, other.ids[added], offspring[added])


def _with_founders(relatives: Any, labels: np.ndarray, offspring: np.ndarray) -> Animal:
    return relatives.with_pedigree(relatives.pedigree.with_dams(labels, offspring))


def _parent_columns(
    effects: Sequence[RandomEffect], table: Mapping[str, np.ndarray], genetic: Mapping[str, Any]
) -> dict[str, ParentColumn]:
    """The grouping columns of dams or sires. Without a pedigree, 0 is a label like any other."""
    known = {name: each for name, each in genetic.items() if getattr(each, "pedigree", None)}
    sires = {name for name, each in known.items() if isinstance(each, Sire)}
    animals = {
        name: each.pedigree
        for name, each in known.items()
        if name in table
        and name not in sires
        and side_named(name) is None
        and not any(map(is_unknown, set(table[name])))
        and not _is_unknown_group(table[name]).any()
    }
    declared = {name for effect in effects for name in effect.in_calls}
    others = [name for name in table if known and name not in {*animals, *sires, *declared}]
    return {name: found for name in others if (found := parent_column(name, table, animals))}


def _with_unknown_dams(
    relatives: Animal, column: ParentColumn, table: Mapping[str, np.ndarray]
) -> Animal:
    """For a maternal genetic effect, each unknown dam joins the pedigree as a founder."""
    pedigree, unknown = relatives.pedigree, column.unknown(table[column.name])
    if pedigree is None or not unknown.any():
        return relatives
    dams, first = np.unique(column.filled(table)[unknown], return_index=True)
    place = {ids.key(label): position for position, label in enumerate(pedigree.ids)}
    children = table[column.animal][unknown][first] if column.animal else [""] * len(dams)
    offspring = np.array([place.get(ids.key(child), -1) for child in children])
    return _with_founders(relatives, dams, offspring)


def _is_unknown_group(labels: np.ndarray) -> np.ndarray:
    return np.array([label.startswith(UNKNOWN_GROUP) for label in labels], bool)


def _with_unknown_groups(column: str, relatives: Animal, labels: np.ndarray) -> Animal:
    """Each record of an unknown animal adds a founder to the pedigree."""
    if not len(founders := labels[_is_unknown_group(labels)]):
        return relatives
    if relatives.pedigree is None:
        raise InputError(
            f"{column} is unknown in {len(founders):,} rows, and the relationship matrix has no "
            'row for such animals. Drop them with missing="drop" and unknown_groups="error".'
        )
    return _with_founders(relatives, founders, np.full(len(founders), -1))


def _check_spelling(effects: Sequence[RandomEffect], genetic: Mapping[str, Any]) -> None:
    """Refuse the groups A and a, unless the user or a pedigree says that they differ."""
    given = (getattr(relatives, "ids", None) for relatives in genetic.values())
    listed = {label for labels in given if labels is not None for label in labels}
    for effect in effects:
        for name in set(effect.group) - effect.declared:
            distinct = dict.fromkeys(effect.parts[name])
            if not all(label in listed or is_unknown(label) for label in distinct):
                require_one_spelling(name, distinct)
