"""Direct and maternal effects: an animal acts on its own records, and as a dam on its offspring's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes.errors import InputError, listing
from jbayes.inputs.columns import clean_name
from jbayes.inputs.relatives import Animal

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Roles:
    """In place of a `RandomEffect`: an intercept for each column of `group`."""

    group: tuple[str, ...]
    rows: int
    is_intercept: bool = False

    @property
    def labels(self) -> list[str]:
        return list(self.group)

    @property
    def Z(self) -> np.ndarray:
        return np.ones((self.rows, len(self.group)))

    def encode(self, new: "pd.DataFrame") -> np.ndarray:
        return np.ones((len(new), len(self.group)))


def columns_of(key: str | tuple[str, ...]) -> tuple[str, ...]:
    """The columns in a key of `genetic`, `variances` or `priors`."""
    return tuple(map(clean_name, key)) if isinstance(key, tuple) else (clean_name(key),)


def term_name(key: str | tuple[str, ...]) -> str:
    """("id", "dam") names the term id_dam."""
    return "_".join(columns_of(key)).replace("/", "_") if isinstance(key, tuple) else key


def by_column(genetic: Mapping[Any, Any]) -> tuple[dict[str, Any], list[tuple[str, ...]]]:
    """Each column's relatives, and the sets of columns whose effects are correlated."""
    found: dict[str, Any] = {}
    for key, relatives in genetic.items():
        for column in columns_of(key):
            if column in found:
                raise InputError(f"genetic names the column {column} twice.")
            found[column] = relatives
        related = type(relatives) is Animal and relatives.ids is not None
        if len(columns_of(key)) > 1 and not related:
            raise InputError(
                f"The correlated effects of {listing(key)} need jb.Animal with a pedigree or a "
                "matrix that holds the animals of each."
            )
    return found, [columns_of(key) for key in genetic if len(columns_of(key)) > 1]


def kinship(relatives: Any, levels: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    """The mean relationship between the animals in two roles of a record. `levels` is (role, record).

    In a pedigree it is that of parent and offspring without inbreeding, as in Willham (1972).
    """
    found = np.eye(len(levels))
    for a, b in zip(*np.tril_indices(len(levels), -1), strict=True):
        one, other = levels[a], levels[b]
        if (pedigree := relatives.pedigree) is None:
            matrix = relatives.matrix
            each = matrix[one, other] / np.sqrt(matrix[one, one] * matrix[other, other])
        else:
            descends = (pedigree.parents[one] == other[:, None]) | (
                pedigree.parents[other] == one[:, None]
            )
            each = (one == other) + descends @ pedigree.shares
        found[a, b] = found[b, a] = np.average(each, weights=repeats)
    return found
