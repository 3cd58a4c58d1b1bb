"""A cheap surrogate for the likelihood of the (co)variances, fitted to some values of the exact one.

In a balanced design the restricted likelihood is a sum over strata of −(df log det V + tr(V⁻¹S)) / 2,
where V is the residual covariance plus a multiple of each term's. Any design is close to such a sum.
Here the multiples are drawn once, and each stratum's df and sums of squares S are fitted. They are
kept positive, so that far from the fitted points it still behaves as a likelihood does.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from jbayes.models.predictor.structures import Unrelated
from jbayes.models.predictor.terms import random_terms
from jbayes.numerics.arrays import namespace
from jbayes.numerics.records import Array, Record, Tree

_STRATA_A_TERM, _MOST_STRATA = 24, 96
# In log units. Without a bound, the correction could do anything beyond the fitted points.
_LARGEST_CORRECTION = 4.0
_SMALLEST_MULTIPLE = 0.1
# Relatives make a stratum's multiple larger than the records of one level would.
_AMONG_RELATIVES = 30


class TermOutline(NamedTuple):
    """A term, as far as the strata need to know it."""

    # Its number of coefficients in each trait.
    widths: Sequence[int]
    # Roughly, the most records that share one of its effects.
    largest_multiple: float


class Strata(Record):
    """Each V is `maps` times the entries of the terms' covariances, the residual one, and a 1."""

    # (row, column, stratum, entry).
    maps: Array
    # What multiplies each of `_features`: in the likelihood, and in a correction of any sign.
    weights: Array
    # The correction's mean among the fitted points.
    level: Array

    @classmethod
    def drawn(cls, outlines: Sequence[TermOutline], traits: int) -> Self:
        """For covariances in units of the response's variance. Nothing is fitted yet."""
        rng, rows = np.random.default_rng(0), max([1, *(max(s.widths) for s in outlines)])
        count = min(_STRATA_A_TERM * max(len(outlines), 1) * rows, _MOST_STRATA)
        maps = np.stack([_drawn_map(rng, outlines, traits, rows, k) for k in range(count)], axis=2)
        weights = np.zeros((2, (1 + len(maps) ** 2) * count))
        return cls(maps, weights, np.zeros(()))

    def log_likelihood(self, entries: Array) -> Array:
        """`entries` are (entry, chain)."""
        value, correction = self.weights @ _features(self.maps, entries)
        bounded = namespace(value).tanh((correction - self.level) / _LARGEST_CORRECTION)
        return value + _LARGEST_CORRECTION * bounded

    def fitted(
        self, entries: np.ndarray, values: np.ndarray, weights: np.ndarray
    ) -> tuple[Self, float]:
        """By weighted least squares, up to a constant: non-negative, and then ridge on the rest.

        Also returns the root mean square of the weighted errors, with each point left out.
        """
        from scipy.optimize import nnls

        shares = weights**2 / (weights**2).sum()
        maps = _whitened(self.maps, entries @ shares)
        means = (features := _features(maps, entries)) @ shares
        features, values = (
            (features - means[:, None]) * weights,
            (values - values @ shares) * weights,
        )
        cone = _positive_directions(len(maps))
        design = (cone @ features.reshape(len(cone), -1)).reshape(features.shape)
        sizes = _sizes(design)
        found = nnls(design.T / sizes, values, maxiter=30 * len(sizes))[0] / sizes
        found, sizes = (cone.T @ found.reshape(len(cone), -1)).ravel(), _sizes(features)
        correction, error = _ridge(features.T / sizes, values - found @ features)
        correction = correction / sizes
        return type(self)(maps, np.stack([found, correction]), correction @ means), error


def _features(maps: Array, entries: Array) -> Array:
    """−½ × every stratum's log det V, and then each entry of its V⁻¹, as (feature, chain)."""
    xp, chains = namespace(maps, entries), entries.shape[-1]
    matrices = maps.reshape(-1, len(entries)) @ entries
    inverse, log_determinant = _inverted(matrices.reshape(*maps.shape[:3], chains))
    return -xp.concatenate([log_determinant, inverse.reshape(-1, chains)]) / 2


def _positive_directions(order: int) -> np.ndarray:
    """Rows (df, S) whose positive sums are those with S diagonally dominant."""
    unit = np.eye(order)
    pairs = [a + sign * b for a, b in itertools.combinations(unit, 2) for sign in (1, -1)]
    squares = [np.append(0, np.outer(u, u)) for u in (*unit, *pairs)]
    return np.array([np.eye(order**2 + 1)[0], *squares])


def _sizes(features: np.ndarray) -> np.ndarray:
    """Infinite for an absent trait's, which are constant but for rounding."""
    sizes = np.linalg.norm(features, axis=1)
    return np.where(sizes < 1e-9 * sizes.max(), np.inf, sizes)


def _ridge(X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, float]:
    """With the penalty that predicts each point best from the others, and the error of that."""
    vectors, values, others = np.linalg.svd(X, full_matrices=False)
    penalties, turned = values[0] ** 2 * 10.0 ** np.arange(-10, 1)[:, None], y @ vectors
    kept = values**2 / (values**2 + penalties)
    errors = np.mean(((y - (kept * turned) @ vectors.T) / (1 - kept @ vectors.T**2)) ** 2, axis=1)
    best = errors.argmin()
    return (turned * values / (values**2 + penalties[best])) @ others, float(errors[best] ** 0.5)


def _drawn_map(
    rng: np.random.Generator, outlines: Sequence[TermOutline], traits: int, rows: int, index: int
) -> np.ndarray:
    """A stratum has some of the traits, and for each some contrasts among a level's records."""
    present = np.ones((traits, rows), bool)
    if index % 3 == 2:
        present[rng.permutation(traits)[: rng.integers(traits)]] = False
    present[:, rng.integers(rows) + 1 if index % 2 else rows :] = False
    contrasts = np.linalg.qr(rng.standard_normal((rows, rows)))[0] * rng.lognormal(
        0, 0.4, (rows, 1)
    )
    loadings = []
    for outline in outlines:
        bounds = np.log([_SMALLEST_MULTIPLE, outline.largest_multiple])
        multiple = np.exp(rng.uniform(*bounds)) * (rng.random() > 0.3) * (index > 1)
        own = (
            contrasts
            if max(outline.widths) > 1 or rng.random() < 0.5
            else rng.permutation(contrasts.T).T
        )
        scales = rng.lognormal(0, 0.15 * (index % 2), traits) * multiple**0.5
        blocks = zip(np.eye(traits), scales, outline.widths, strict=True)
        loadings.append(np.hstack([np.kron(t[:, None], x * own[:, :w]) for t, x, w in blocks]))
    order, identity = traits * rows, np.eye(traits)
    parts = [np.einsum("ia,jb->ijab", x, x) for x in loadings]
    parts.append(np.einsum("sa,tb,ij->sitjab", identity, identity, np.eye(rows)))
    found = np.concatenate([x.reshape(order, order, -1) for x in parts], axis=2)
    found *= np.outer(present, present)[..., None]
    return np.dstack([found, np.diag(~present.ravel())])


def _whitened(maps: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """So that every V is the identity at these entries."""
    whiteners = np.linalg.inv(np.linalg.cholesky((maps @ entries).T))
    return np.einsum("kia,abke,kjb->ijke", whiteners, maps, whiteners, optimize=True)


def _inverted(matrices: Array) -> tuple[Array, Array]:
    """The inverses and log determinants of (row, column, ...), by the sweep operator."""
    xp, pivots = namespace(matrices), []
    for k, unit in enumerate(np.eye(len(matrices), dtype=np.int8)[..., None, None]):
        pivots.append(matrices[k, k])
        column = matrices[k] - unit
        matrices = matrices - column[:, None] * (column / pivots[-1]) - 2 * unit[:, None] * unit
    return -matrices, xp.log(xp.stack(pivots)).sum(0)


def outlines_of(data: Tree) -> tuple[list[TermOutline], int]:
    """A `TermOutline` for each random term, and the number of traits."""
    terms, shares = random_terms(data), data.get("traits", ())
    widths = [[0] * len(shares) if shares else [term.width] for term in terms]
    for share in shares:
        for own, (index, _) in zip(share.terms, share.places, strict=True):
            widths[index][share.trait] = own.width
    traits, found = max(len(shares), 1), []
    for term, own in zip(terms, widths, strict=True):
        largest = 4 * max(len(data["y"]) / traits / term.structure.size, 1)
        is_related = type(term.structure) is not Unrelated
        found.append(TermOutline(own, max(largest, is_related * _AMONG_RELATIVES)))
    return found, traits
