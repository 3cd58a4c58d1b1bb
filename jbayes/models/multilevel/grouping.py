"""From the random effects of a formula to their names and levels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jbayes.errors import InputError, known_names
from jbayes.inputs import ids
from jbayes.inputs.columns import clean_name
from jbayes.inputs.formulas import INTERCEPT
from jbayes.inputs.random_effects import RandomEffect
from jbayes.inputs.relatives import Animal, Sire, names_sires


@dataclass(frozen=True)
class Grouping:
    """What the host knows of one term."""

    name: str
    effect: RandomEffect
    relatives: Animal | None
    # The ids of all levels, and each row's level.
    ids: np.ndarray
    level: np.ndarray

    @property
    def related(self) -> bool:
        return self.relatives is not None and self.relatives.ids is not None

    @property
    def own_variance(self) -> np.ndarray:
        """K's diagonal."""
        if self.relatives is not None and self.relatives.pedigree is not None:
            return 1 + self.relatives.pedigree.inbreeding.to_numpy()
        if self.relatives is not None and self.relatives.matrix is not None:
            return np.diagonal(self.relatives.matrix)
        return np.ones(len(self.ids))

    def locate(self, new: Any) -> tuple[np.ndarray, np.ndarray]:
        """The levels and Z of new rows. New groups are numbered after the known ones."""
        import pandas as pd

        found, Z = self.effect.encode(new)
        if self.relatives is not None and self.related:
            return self.relatives.locate(self.name, found), Z
        keys = [ids.keys(f"The column {self.name}", each) for each in (self.ids, found)]
        return pd.factorize(np.concatenate(keys))[0][len(self.ids) :], Z

    def check_estimable(self, observed: np.ndarray, X: np.ndarray) -> None:
        """Refuse a variance of which the data can say nothing."""
        level, Z = self.level[observed], self.effect.Z[observed]
        levels = len(np.unique(level))
        if levels == 1:
            raise InputError(
                f"{self.name} has one level only, which says nothing of its variance. "
                "Give that in variances=, or leave the term out."
            )
        pedigree = self.relatives and self.relatives.pedigree
        linked = self.related and not (pedigree and (pedigree.parents < 0).all())
        if levels == len(level) and self.effect.is_intercept and not linked:
            raise InputError(
                f"Each level of {self.name} has one record and no known relative, so its variance "
                "cannot be told from the residual. Leave the term out, or give a pedigree."
            )
        if levels <= X.shape[1]:
            probe = Z[:, 0] * np.random.default_rng(0).standard_normal(len(self.ids))[level]
            scaled = X / np.linalg.norm(X, axis=0)
            left = probe - scaled @ np.linalg.lstsq(scaled, probe)[0]
            if np.linalg.norm(left) < 1e-8 * np.linalg.norm(probe):
                raise InputError(
                    f"The fixed effects already fit every level of {self.name}, so the data say "
                    "nothing of its variance. Make it fixed or random, not both."
                )


def groupings(effects: Sequence[RandomEffect], genetic: Mapping[str, Animal]) -> list[Grouping]:
    """A term is named for its group. The second (1 | id) of a genetic group is id_pe."""
    genetic = {clean_name(column): relatives for column, relatives in genetic.items()}
    known_names("genetic", genetic, [":".join(effect.group) for effect in effects])
    found: dict[str, Grouping] = {}
    for effect in sorted(effects, key=lambda effect: INTERCEPT not in effect.labels):
        column = ":".join(effect.group)
        name, relatives = column.replace("/", "_"), None
        if column in genetic and name not in found:
            relatives = _checked(column, genetic[column], effect)
        elif column in genetic and effect.is_intercept:
            name += "_pe"
        elif INTERCEPT not in effect.labels:
            name = "_".join([name, *effect.labels]).replace("/", "_")
        if name in found or name == "residual":
            raise InputError(
                f"The formula has the random effect {name} twice, or the name is taken. "
                "Only a column named in genetic= may serve two effects."
            )
        if relatives is not None and relatives.ids is not None:
            levels, level = relatives.ids, relatives.locate(column, effect.ids)
        else:
            levels = np.array(ids.natural_order(effect.ids), object)
            level = ids.positions(
                f"The column {column}", effect.ids, levels, f"The column {column}"
            )
        found[name] = Grouping(name, effect, relatives, levels, level.astype(np.int32))
    return list(found.values())


def _checked(column: str, relatives: Any, effect: RandomEffect) -> Animal:
    if not isinstance(relatives, Animal):
        raise InputError(
            f"genetic[{column!r}] must be jb.Animal(pedigree) or jb.Sire(pedigree), "
            f"not a {type(relatives).__name__}."
        )
    if not effect.is_intercept:
        raise InputError(f"A genetic effect takes no slopes; write (1 | {column}).")
    if names_sires(column) and not isinstance(relatives, Sire):
        raise InputError(
            f"The column {column} holds sires, whose variance is a quarter of the additive one. "
            "Use jb.Sire; or rename the column, if the records are the sires' own."
        )
    return relatives
