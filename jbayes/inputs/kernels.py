"""`Kernel`, for levels that are related but hold no breeding value, and the products of kernels."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jbayes.errors import InputError, listing
from jbayes.inputs import ids
from jbayes.inputs.annotations import Labels
from jbayes.inputs.genotypes import LARGEST_MATRIX
from jbayes.inputs.pedigrees import Pedigree
from jbayes.inputs.random_effects import group_ids
from jbayes.inputs.relatives import Animal
from jbayes.numerics.eigen import semidefinite

if TYPE_CHECKING:
    import pandas as pd


class Kernel(Animal):
    """The covariance between levels whose effects are no part of a breeding value or of `h2`.

    It serves for environments, and for dominance or other non-additive effects of individuals.

    Args:
        matrix: The covariances, (level, level): a data frame labelled by level, or an array
            together with `ids`. Without it the levels are unrelated.
        ids: The level of each row of `matrix`, (level,).

    Example:
        >>> import jbayes as jb
        >>> trial = {"env": ["dry", "hot", "wet"] * 2, "y": [3.1, 3.6, 5.2, 2.7, 3.2, 5.0]}
        >>> similar = jb.Kernel([[1, 0.8, 0], [0.8, 1, 0], [0, 0, 1]], ids=["dry", "hot", "wet"])
        >>> genetic, known = {"env": similar}, {"env": 1, "residual": 0.5}
        >>> model = jb.models.mixed("y ~ (1 | env)", trial, genetic=genetic, variances=known)
        >>> jb.exact(model).summary("u_env")["mean"].round(2).to_dict()
        {'u_env[dry]': -0.88, 'u_env[hot]': -0.66, 'u_env[wet]': 0.86}
    """

    multiple = 0

    def __init__(
        self, matrix: "pd.DataFrame | ArrayLike | None" = None, *, ids: Labels | None = None
    ) -> None:
        super().__init__(matrix=matrix, ids=ids)


class Cells(Kernel):
    """The combinations of some columns' levels. Their covariance is the product of the columns' own.

    `factors` has each column's relatives, or None, and `labels` each row's label in each column.
    """

    def __init__(self, factors: Mapping[str, Any], labels: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self.factors = dict(factors)
        self._levels = {
            column: own.ids if own else np.array(ids.natural_order(labels[column]), object)
            for column, own in factors.items()
        }
        # Unrelated columns come first, so that the matrix has blocks along its diagonal.
        order = sorted(factors, key=lambda column: factors[column] is not None)
        places = np.unique([self._places(column, labels[column]) for column in order], axis=1)
        related = [own for own in factors.values() if own]
        if len(related) == 1 and related[0].pedigree and not related[0].genotyped:
            self.pedigree = self._descent(related[0].pedigree, order, places)
            self.ids = self.pedigree.ids
            return
        if places.shape[1] > LARGEST_MATRIX:
            raise InputError(
                f"{':'.join(factors)} has {places.shape[1]:,} combinations, and with a matrix the most "
                f"is {LARGEST_MATRIX:,}. Fit fewer at a time, or use a pedigree."
            )
        self.ids = self._named(order, places)
        pairs = zip(order, places, strict=True)
        self.matrix = functools.reduce(
            np.multiply, (_between(c, factors[c], own) for c, own in pairs)
        )

    def of_rows(self, labels: Mapping[str, np.ndarray]) -> np.ndarray:
        """Each row's place among `ids`."""
        import pandas as pd

        order = list(self.factors)
        wanted = self._named(order, np.array([self._places(c, labels[c]) for c in order]))
        if ((found := pd.Index(self.ids).get_indexer(wanted)) < 0).any():
            raise InputError(
                f"The model has no effect of {':'.join(order)} for {listing(np.unique(wanted[found < 0]))}. "
                "To predict a combination, fit the model with a row for it whose response is blank."
            )
        return found

    def _places(self, column: str, labels: np.ndarray) -> np.ndarray:
        if own := self.factors[column]:
            return own.locate(column, labels)
        return ids.positions(
            f"The column {column}", labels, self._levels[column], "the fitted rows"
        )

    def _named(self, order: list[str], places: np.ndarray) -> np.ndarray:
        own = dict(zip(order, places, strict=True))
        return group_ids({column: self._levels[column][own[column]] for column in self.factors})

    def _descent(self, pedigree: Pedigree, order: list[str], places: np.ndarray) -> Pedigree:
        """In each environment, a copy of its animals and their ancestors. Animals come last."""
        shape = [len(self._levels[column]) for column in order]

        def parents_of(cells: np.ndarray) -> np.ndarray:
            animal = cells % len(pedigree)
            parents = pedigree.parents[animal]
            return np.where(parents < 0, -1, (cells - animal)[:, None] + parents)

        cells = latest = np.ravel_multi_index(tuple(places), shape)
        while len(latest := np.setdiff1d(parents_of(latest), np.append(cells, -1))):
            cells = np.union1d(cells, latest)
        parents = parents_of(cells)
        names = self._named(order, np.array(np.unravel_index(cells, shape)))
        return pedigree.of_others(names, np.where(parents < 0, -1, np.searchsorted(cells, parents)))


def _between(column: str, relatives: Animal | None, places: np.ndarray) -> np.ndarray:
    """A column's covariance between some of its levels."""
    if relatives is None:
        return 1.0 * (places[:, None] == places)
    if relatives.matrix is not None:
        semidefinite(column, np.linalg.eigvalsh(relatives.matrix))
    distinct, which = np.unique(places, return_inverse=True)
    return relatives.between(distinct, distinct)[np.ix_(which, which)]
