"""Enumeration of all models, at a constant cost for each.

Going down a binary tree, each term is left out or eliminated from the Gram matrix; a leaf holds its
model's 1 − R². Coming back up, back-substitution acts on weighted sums of the coefficients and of
their products, so no model's own coefficients are ever formed. Nodes lie along the last axis.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jbayes.models.averaging.space import LEAST_PIVOT, ModelSpace, SearchResult, over_df
from jbayes.numerics.threads import in_parallel

# A subtree's largest level should fit in a core's cache, and the tree above it in 2 GB.
_SUBTREE_ENTRIES, _TRUNK_ENTRIES = 2**16, 2**25
# One elimination: the multipliers of the later columns, and the inverse of the pivot.
Step = tuple[np.ndarray, np.ndarray]


class Sums(NamedTuple):
    """Over the models below each node, of 1, s sigma², v and vv′, where v = s (−beta, 1)."""

    weight: np.ndarray
    noise: np.ndarray
    first: np.ndarray
    second: np.ndarray


class Subtree(NamedTuple):
    peak: float
    sums: Sums
    inclusion: np.ndarray
    sizes: np.ndarray
    variance: float
    excluded: int
    best: np.ndarray
    best_logs: np.ndarray


def trunk_depth(widths: Sequence[int]) -> int | None:
    """How many terms are decided before the tree is cut into subtrees; None if it is too large."""
    entries = (np.cumsum([1, *widths[::-1]])[::-1] ** 2).astype(float)
    for depth in range(min(len(widths), 30) + 1):
        if entries[depth] * 2.0**depth > _TRUNK_ENTRIES:
            break
        below = entries[depth:] * 2.0 ** np.minimum(np.arange(len(entries) - depth), 99)
        if below.max() <= max(_SUBTREE_ENTRIES, 8 * entries[depth]):
            return depth
    return None


def enumerate_models(space: ModelSpace, best: int) -> SearchResult:
    tree = _Tree(space)
    parts = in_parallel(lambda node: tree.subtree(node, best), range(2**tree.depth))
    peaks = np.array([part.peak for part in parts])
    shares = np.exp(peaks - peaks.max())
    total = shares @ [part.sums.weight[0] for part in parts]
    shares /= total
    tops = Sums(
        *(np.concatenate(a, -1) * shares for a in zip(*(p.sums for p in parts), strict=True))
    )
    sums, upper = _ascend(tops, tree.steps)

    def draw(generator: np.random.Generator, count: int) -> np.ndarray:
        nodes = generator.choice(len(parts), count, p=tops.weight / tops.weight.sum())
        codes = np.empty(count, np.int64)
        for node in np.unique(nodes).tolist():
            weights, where = np.exp(tree.leaves(node)[0] - peaks[node]), nodes == node
            leaves = generator.choice(len(weights), where.sum(), p=weights / weights.sum())
            codes[where] = node + (leaves << tree.depth)
        return _decoded(codes, len(space.widths))

    logs = np.concatenate([part.best_logs for part in parts])
    order = np.argsort(-logs, kind="stable")[: min(best, np.isfinite(logs).sum())]
    excluded = sum(part.excluded for part in parts)
    remarks = [f"All {2 ** len(space.widths):,} models were enumerated."]
    if excluded:
        remarks.append(f"{excluded:,} have collinear columns or too few rows, and get no weight.")
    return SearchResult(
        inclusion=np.minimum(np.r_[upper, shares @ [part.inclusion for part in parts]], 1),
        sizes=shares @ [part.sizes for part in parts],
        mean=-sums.first[:-1, 0],
        second=sums.second[:-1, :-1, 0],
        variance=over_df(space, shares @ [part.variance for part in parts]),
        best=_decoded(np.concatenate([part.best for part in parts])[order], len(space.widths)),
        log_total=float(peaks.max() + np.log(total)),
        draw=draw,
        remarks=remarks,
        mcse=np.zeros(len(space.widths)),
        problems=[],
    )


class _Tree:
    """A model's code has one bit for each term, the first term's being the lowest."""

    def __init__(self, space: ModelSpace) -> None:
        depth = trunk_depth(space.widths)
        assert depth is not None
        self.space, self.depth, self._lower = space, depth, space.widths[depth:]
        self._grams, self.steps = _descend(space.gram[..., None], space.widths[:depth])
        self._sizes = [_totals([1] * count) for count in (depth, len(self._lower))]
        self._widths = [_totals(widths) for widths in (space.widths[:depth], self._lower)]

    def leaves(
        self, node: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, list[list[Step]]]:
        grams, steps = _descend(self._grams[..., node : node + 1], self._lower)
        size, width = (upper[node] + lower for upper, lower in (self._sizes, self._widths))
        return self.space.log_posterior(size, width, grams[0, 0]), size, width, grams[0, 0], steps

    def subtree(self, node: int, best: int) -> Subtree:
        logs, size, width, unexplained, steps = self.leaves(node)
        peak = max(logs.max(), -1e300)
        # Weights below e⁻²⁰⁰ count for nothing, and would bring slow subnormal numbers.
        weight = np.exp(np.maximum(logs - peak, -200)) * (logs > -np.inf)
        first, second, noise, variance = self.space.multipliers(width, unexplained)
        noise = over_df(self.space, weight * noise)
        leaves = Sums(weight, noise, (weight * first)[None], (weight * second)[None, None])
        sums, inclusion = _ascend(leaves, steps)
        top = np.argpartition(logs, max(len(logs) - best, 0))[-best:]
        return Subtree(
            peak,
            sums,
            inclusion,
            np.bincount(size, weight, len(self.space.widths) + 1),
            float((weight * variance).sum()),
            int(len(weight) - np.count_nonzero(weight)),
            node + (top << self.depth),
            logs[top],
        )


def _descend(grams: np.ndarray, widths: Sequence[int]) -> tuple[np.ndarray, list[list[Step]]]:
    levels = []
    for width in widths:
        left, count, steps = len(grams) - width, grams.shape[-1], []
        children = np.empty((left, left, 2 * count))
        children[..., :count] = grams[width:, width:]
        for column in range(width):
            pivot, row = grams[0, 0], grams[0, 1:]
            collinear = pivot < LEAST_PIVOT
            inverse = 1 / np.where(collinear, np.inf, pivot)
            multipliers = row * inverse
            out = children[..., count:] if column == width - 1 else None
            grams = np.subtract(grams[1:, 1:], multipliers[:, None] * row, out=out)
            if collinear.any():
                grams[-1, -1, collinear] = np.inf
            steps.append((multipliers, inverse))
        grams = children
        levels.append(steps)
    return grams, levels


def _ascend(sums: Sums, levels: list[list[Step]]) -> tuple[Sums, np.ndarray]:
    """The sums at the root, and the weight of the models that hold each level's term."""
    inclusion = []
    for steps in reversed(levels):
        half, width = len(sums.weight) // 2, len(steps)
        out, held = (
            Sums(*(a[..., part] for a in sums)) for part in (slice(half), slice(half, None))
        )
        size = len(held.first) + width
        first, second = np.empty((size, half)), np.empty((size, size, half))
        first[width:], second[width:, width:] = held.first, held.second
        for column in reversed(range(width)):
            (multipliers, inverse), later = steps[column], slice(column + 1, None)
            first[column] = -np.einsum("in,in->n", multipliers, first[later])
            cross = np.einsum("ijn,jn->in", second[later, later], multipliers)
            second[later, column] = np.negative(cross, out=second[column, later])
            second[column, column] = (
                np.einsum("in,in->n", multipliers, cross) + held.noise * inverse
            )
        first[width:] += out.first
        second[width:, width:] += out.second
        inclusion.append(held.weight.sum())
        sums = Sums(out.weight + held.weight, out.noise + held.noise, first, second)
    return sums, np.array(inclusion[::-1])


def _totals(widths: Sequence[int]) -> np.ndarray:
    totals = np.zeros(1, int)
    for width in widths:
        totals = np.concatenate([totals, totals + width])
    return totals


def _decoded(codes: np.ndarray, terms: int) -> np.ndarray:
    return (codes[:, None] >> np.arange(terms) & 1).astype(bool)
