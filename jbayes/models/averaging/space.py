"""The space of models: candidate terms, standardised, with the terms in `always` regressed out."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from jbayes.models.averaging.scores import LEAST_UNEXPLAINED, Score
from jbayes.numerics.records import Array, Record, static

# A column with less than this share of its variance left, given a model's others, is collinear.
LEAST_PIVOT = 1e-11
_BLOCK_ENTRIES = 2**21


class ModelSpace(Record):
    # Correlations of the candidate columns and, last, the response.
    gram: Array
    # The number of columns of each term. A term's columns are adjacent.
    widths: tuple[int, ...] = static()
    score: Score
    # The log prior probability of one model, by its number of terms.
    log_prior: Array

    def log_posterior(
        self, size: Array, width: Array, unexplained: Array, xp: ModuleType = np
    ) -> Array:
        """Unnormalised. Collinear models, whose 1 − R² is ∞, and saturated ones get no weight."""
        share = xp.clip(unexplained, LEAST_UNEXPLAINED, 1.0)
        value = self.score.log_factor(width, share, xp) + xp.take(self.log_prior, size, mode="clip")
        return xp.where((unexplained < np.inf) & (width < self.score.df), value, -np.inf)

    def multipliers(self, width: Array, unexplained: Array) -> tuple[Array, Array, Array, Array]:
        """Within a model, the posterior means of s, s², s sigma² and sigma².

        Those of sigma² are still to be divided by df − 2.
        """
        share = np.clip(unexplained, LEAST_UNEXPLAINED, 1.0)
        slack, square = self.score.slack(width, share)
        return (
            1 - slack,
            1 - 2 * slack + square,
            (slack - square) + share * (1 - 2 * slack + square),
            slack + share * (1 - slack),
        )

    def solved(self, models: np.ndarray) -> Iterator["Solved"]:
        """Least squares for each row of a (model, term) array, in batches of one width."""
        chosen = np.repeat(models, self.widths, axis=1)
        widths = chosen.sum(1)
        for width in np.unique(widths).tolist():
            alike = np.flatnonzero(widths == width)
            batches = len(alike) * (width**2 + 1024) // _BLOCK_ENTRIES + 1
            for rows in np.array_split(alike, min(batches, len(alike))):
                columns = np.nonzero(chosen[rows])[1].reshape(len(rows), width)
                root = np.linalg.inv(
                    np.linalg.cholesky(self.gram[columns[..., None], columns[:, None]])
                )
                effects = (root @ self.gram[columns, -1][..., None])[..., 0]
                unexplained = np.maximum(1 - (effects**2).sum(1), LEAST_UNEXPLAINED)
                beta = (effects[:, None] @ root)[:, 0]
                yield Solved(rows, width, columns, beta, root, unexplained)


class Solved(NamedTuple):
    rows: np.ndarray
    width: int
    columns: np.ndarray
    beta: np.ndarray
    # root'root is the inverse of the model's Gram matrix.
    root: np.ndarray
    unexplained: np.ndarray


class SearchResult(NamedTuple):
    """What a search of the space gives, on its standardised scale."""

    inclusion: np.ndarray
    # The probability of each number of terms.
    sizes: np.ndarray
    # E[beta], E[beta beta'] and E[sigma²].
    mean: np.ndarray
    second: np.ndarray
    variance: float
    # The most probable models, as (model, term), and the log of the sum over all models.
    best: np.ndarray
    log_total: float
    # `draw(generator, count)` gives models from the posterior.
    draw: Callable[[np.random.Generator, int], np.ndarray]
    remarks: list[str]
    # For MCMC: the Monte Carlo error of `inclusion`, and why it may not be trusted.
    mcse: np.ndarray
    problems: list[str]


def over_df(space: ModelSpace, value: Any) -> Any:
    """value / (df − 2); NaN where there are too few rows for a variance."""
    return value / (space.score.df - 2) if space.score.df > 2 else value * np.nan
