"""How terms are nested, and the Fisher information about each under a normal approximation.

A term acts on the records, or through a finer term whose levels are nested in its own. Integrating
the finer one out passes information up, which is exact for nested terms. Crossed ones are each
taken by themselves.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jbayes.models.predictor.grouping import coarser
from jbayes.models.predictor.structures import Unrelated
from jbayes.models.predictor.term_priors import Built
from jbayes.models.predictor.terms import Rows, Term, by_coefficient
from jbayes.models.whitened.peeling import applied, inverse, of_relatives


class Column(NamedTuple):
    """How a coefficient acts on one trait: each record's level and covariate."""

    coefficient: int
    trait: int
    level: np.ndarray
    z: np.ndarray


class Node(NamedTuple):
    """A term, or several that have the same unrelated levels."""

    terms: tuple[int, ...]
    structure: Unrelated
    generations: np.ndarray | None
    # Each row's levels and covariates, as (row, coefficient).
    level: np.ndarray
    Z: np.ndarray
    columns: Sequence[Column] = ()
    # The node that it acts through, or −1 for the records; the level of each of that one's; and the
    # matrix that takes its coefficients to the finer node's.
    finer: int = -1
    of_finer: Any = None
    loading: Any = None

    @property
    def has_one_level(self) -> bool:
        """Whether each record's coefficients all belong to the same level."""
        return bool((self.level == self.level[:, :1]).all())


class Information(NamedTuple):
    """Blocks of the equations for a node and the fixed effects, with finer nodes integrated out."""

    # (level, coefficient, coefficient), (level, coefficient, column) and (column, column).
    own: np.ndarray
    cross: np.ndarray
    fixed: np.ndarray


def nodes_of(terms: Sequence[Term], built: Sequence[Built], rows: Rows, traits: int) -> list[Node]:
    """The terms as nodes, with finer ones first."""
    merged: list[Node] = []
    for index, (term, level, Z) in enumerate(zip(terms, rows.levels, rows.Z, strict=True)):
        each = np.broadcast_to(by_coefficient(level), Z.shape)
        for place, node in enumerate(merged):
            plain = type(node.structure) is type(term.structure) is Unrelated and not term.is_fixed
            if plain and level.ndim == 1 and np.array_equal(rows.levels[node.terms[0]], level):
                both: Any = {"level": np.hstack([node.level, each]), "Z": np.hstack([node.Z, Z])}
                merged[place] = node._replace(terms=(*node.terms, index), **both)
                break
        else:
            merged.append(Node((index,), term.structure, built[index].generations, each, Z))
    merged.sort(
        key=lambda n: (
            -np.count_nonzero(np.bincount(n.level.ravel())),
            type(n.structure) is not Unrelated,
        )
    )
    found: list[Node] = []
    for node in merged:
        for place, finer in reversed(list(enumerate(found))):
            if not terms[finer.terms[0]].is_fixed and (route := _route(node, finer, traits)):
                node = node._replace(finer=place, of_finer=route[0], loading=route[1])
                break
        columns = [
            Column(k, t, node.level[t::traits, k], node.Z[t::traits, k])
            for k, t in np.ndindex(node.Z.shape[1], traits)
            if traits == 1 or node.Z[t::traits, k].any()
        ]
        found.append(node._replace(columns=columns))
    return found


def _route(node: Node, finer: Node, traits: int) -> tuple[np.ndarray, np.ndarray] | None:
    """`of_finer` and `loading`, through those of the finer node's coefficients that share a level."""
    # A record that lacks a trait has any level there.
    used = (node.Z != 0) | (traits == 1)
    for k in reversed(range(finer.Z.shape[1])):
        same = (finer.level == finer.level[:, [k]]).all(0)
        if same[:k].any():
            continue
        below = np.broadcast_to(finer.level[:, [k]], used.shape)[used]
        if (levels := coarser(node.level[used], below, finer.structure.size)) is not None:
            loading = np.zeros((len(same), node.Z.shape[1]))
            loading[same] = np.linalg.lstsq(finer.Z[:, same], node.Z)[0]
            if np.abs(finer.Z @ loading - node.Z).max() <= 1e-12 * np.abs(node.Z).max():
                return levels, loading
    return None


def maternal(nodes: Sequence[Node], terms: Sequence[Term]) -> list[np.ndarray]:
    """For each term, a mask of its maternal coefficients.

    Those have fewer levels in use than the term's others, or act through coefficients that do.
    """
    of_nodes, found = list[np.ndarray](), dict[int, np.ndarray]()
    for node in nodes:
        used = np.array([np.count_nonzero(np.bincount(level)) for level in node.level.T])
        own = used < used.max()
        of_nodes.append(
            own if node.finer < 0 else own | (of_nodes[node.finer] @ (node.loading != 0))
        )
        ends = np.cumsum([terms[index].width for index in node.terms])
        found |= dict(zip(node.terms, np.split(of_nodes[-1], ends[:-1]), strict=True))
    return [found[index] for index in range(len(terms))]


def weighted(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`weights` are (record, trait, trait), and `values` have one entry or row for each row."""
    if values.ndim == 1:
        return applied(weights, values.reshape(len(weights), -1)).ravel()
    each = values.reshape(*weights.shape[:2], values.shape[1])
    return (weights * each if weights.shape[1] == 1 else weights @ each).reshape(values.shape)


def information(
    nodes: Sequence[Node], precisions: Sequence[Any], weights: np.ndarray, X: np.ndarray, fixed: Any
) -> list[Information]:
    """`precisions` are the prior's for each node's coefficients, and `fixed` is the block of X."""
    found, X = list[Information](), weighted(weights, X).reshape(*weights.shape[:2], X.shape[1])
    for node in nodes:
        size, width = node.structure.size, node.Z.shape[1]
        if node.finer >= 0:
            (own, cross, below), precision = found[node.finer], precisions[node.finer]
            covariance, cross = inverse(own + precision), cross * nodes[node.finer].has_one_level
            below = below - np.tensordot(cross, covariance @ cross, ([0, 1], [0, 1]))
            passed = node.loading.T @ precision @ covariance
            own = _sums(passed @ own @ node.loading, node.of_finer, size)
            found.append(Information(own, _sums(passed @ cross, node.of_finer, size), below))
            continue
        own, cross = np.zeros((size, width, width)), np.zeros((size, width, X.shape[-1]))
        for a, b, both in _pairs(node):
            each = both * weights[:, a.trait, b.trait]
            own[:, a.coefficient, b.coefficient] += np.bincount(a.level, each, size)
        for a in node.columns if X.size else ():
            cross[:, a.coefficient] += _sums(a.z[:, None] * X[:, a.trait], a.level, size)
        found.append(Information(own, cross, fixed))
    return found


def uncertainty(
    nodes: Sequence[Node], precisions: Sequence[Any], found: Sequence[Information], shape: Any
) -> tuple[np.ndarray, list[np.ndarray], list[np.ndarray]]:
    """The covariance of each record's effects, which has the `shape` of the weights. Also, for each
    level, the share of its covariance that the data explain, where the prior's is made the identity;
    and the covariance of its own effects.
    """
    above: list[Any] = [0.0] * len(nodes)
    variance, explained, each = np.zeros(shape), *([np.zeros(0)] * len(nodes) for _ in range(2))
    for index, node in reversed(list(enumerate(nodes))):
        root = np.linalg.cholesky(np.linalg.inv(precisions[index]))
        whitener, identity = np.linalg.inv(root), np.eye(len(root))
        own = root.T @ found[index].own @ root
        outer = whitener @ (above[index] + np.zeros_like(own)) @ whitener.T
        if type(node.structure) is Unrelated:
            left = inverse(identity + own)
            total, pull = left + left @ outer @ left, identity - left
            shares = pull - pull @ outer @ pull
        else:
            total, shares = of_relatives(node, inverse(identity + own @ outer) @ own)
        each[index] = (
            root @ (identity - shares if type(node.structure) is Unrelated else total) @ root.T
        )
        total, bound = root @ total @ root.T, np.sqrt(shares.diagonal(0, 1, 2).clip(0, 1))
        bound = bound[:, :, None] * bound[:, None]
        explained[index] = shares.clip(-bound, bound)
        if node.finer >= 0:
            above[node.finer] += (node.loading @ total @ node.loading.T)[node.of_finer]
            continue
        for a, b, both in _pairs(node):
            variance[:, a.trait, b.trait] += both * total[a.level, a.coefficient, b.coefficient]
    return variance, explained, each


def _pairs(node: Node) -> Any:
    """Each pair of columns, with the product of their covariates where their levels agree."""
    for a, b in itertools.product(node.columns, repeat=2):
        yield a, b, a.z * b.z * (a.level == b.level)


def _sums(values: np.ndarray, level: np.ndarray, size: int) -> np.ndarray:
    from scipy import sparse

    count = len(level)
    sums = sparse.csc_array((np.ones(count), level, np.arange(count + 1)), (size, count))
    return (sums @ values.reshape(count, -1)).reshape(size, *values.shape[1:])
