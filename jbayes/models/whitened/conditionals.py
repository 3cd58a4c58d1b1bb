"""Each node's block, whose score makes the pilot's effects the conditional mean at its variances.

Effects are (level, coefficient) here, and `above` is None or the sum of those of coarser nodes.
"""

import itertools
from typing import Any

import numpy as np

from jbayes.models.predictor.structures import Descent, Rotated, SingleStep, Unrelated
from jbayes.models.whitened import peeling
from jbayes.models.whitened.blocks import Block, Spectral
from jbayes.models.whitened.descent import Pedigreed
from jbayes.models.whitened.nesting import Information, Node
from jbayes.models.whitened.peeling import applied
from jbayes.numerics.records import Array

_MOST_CONFOUNDED = 32
# A pedigree of up to this many animals is treated exactly, as a matrix. So is one of up to the
# second number, if a third of them are genotyped and so make a dense block anyway.
_SMALL_PEDIGREE, _SMALL_IF_GENOTYPED = 256, 3000
# The animals × coefficients of one run, whose arrays then fit in a core's cache.
_RUN = 1024


def block_of(
    node: Node, known: Information, precision: Array, effects: Array, above: Array, turns: bool
) -> Block:
    """`turns` says that it will be given a `turn`."""
    structure, size = node.structure, len(effects)
    dense = isinstance(structure, Rotated) or size <= _SMALL_PEDIGREE
    if isinstance(structure, SingleStep):
        dense |= size <= min(3 * len(structure.genotyped), _SMALL_IF_GENOTYPED)
    if type(structure) is Unrelated or dense:
        # Rounding may leave the block of the fixed effects short of positive definite.
        values, vectors = np.linalg.eigh(known.fixed)
        cross = known.cross @ (vectors / np.sqrt(values.clip(1e-12)))
        build = _unrelated if type(structure) is Unrelated else _spectral
        block = build(structure, known.own, cross, precision, effects, above)
    else:
        block = _pedigreed(node, known.own, precision, effects, above)
    if not turns:
        return block
    information = block.information.transpose(2, 0, 1) + 1e-3 * precision
    return block.replace(aim=applied(peeling.inverse(information), block.score.T).T)


def _unrelated(
    structure: Any, own: Array, cross: Array, precision: Array, effects: Array, above: Array
) -> Block:
    total = effects if above is None else effects + above
    taken = np.tensordot(cross, peeling.inverse(own + precision) @ cross, ([0, 1], [0, 1]))
    cross = cross @ np.linalg.eigh(taken)[1][:, ::-1][:, : min(_MOST_CONFOUNDED, effects.size)]
    score = applied(own, total) - cross @ np.tensordot(total, cross, 2)
    return Block(own.transpose(1, 2, 0), (score + effects @ precision).T, cross.T)


def _spectral(
    structure: Any, own: Array, cross: Array, precision: Array, effects: Array, above: Array
) -> Block:
    size, width = effects.shape
    is_rotated = isinstance(structure, Rotated)
    root = structure.root if is_rotated else np.linalg.inv(structure.whiten(np.eye(size)))
    # The directions are those of the coefficients' mean information, in units of their prior's.
    shares = 1 / precision.diagonal() / (1 / precision.diagonal()).sum()
    pooled = (cross * np.sqrt(shares)[:, None]).reshape(size, -1)
    response = root.T * (own.diagonal(0, 1, 2) @ shares) - (root.T @ pooled) @ pooled.T
    values, turn = np.linalg.eigh(response @ root)
    response, vectors = turn.T @ response, root @ turn
    information, shape = values.clip(0)[:, None, None], None
    taken = 0 * effects if above is None else response @ above
    if width > 1:
        cross = np.tensordot(vectors, cross, (0, 0))
        information = np.tensordot(vectors**2, own, (0, 0)) - cross @ cross.mT
        # What is this small beside the prior's precision is rounding.
        shape = (
            information / np.maximum(values, 1e-8 * shares @ precision.diagonal())[:, None, None]
        )
        taken, shape = applied(shape, taken), shape.transpose(1, 2, 0)
    score = applied(information + precision, turn.T @ np.asarray(structure.whiten(effects))) + taken
    parts = information.transpose(1, 2, 0), score.T, np.zeros((0, width, size))
    if above is None:
        return Spectral(*parts, vectors=vectors)
    return Spectral(*parts, vectors=vectors, response=response, shape=shape)


def _pedigreed(node: Node, own: Array, precision: Array, effects: Array, above: Array) -> Block:
    assert node.generations is not None
    pedigree, (size, width) = peeling.pedigree_of(node.structure), effects.shape
    pairs, mothered = _maternal_pairs(node, pedigree), np.zeros((width, width))
    if pairs:
        mothered[tuple(np.transpose(pairs))] = 1
        direct, above = ~mothered.any(0), 0 * effects if above is None else above
        total, own = peeling.with_calves(node, own * np.outer(direct, direct), precision, mothered)
        of_dams = (effects + above)[pedigree.parents[:, 1]] * (pedigree.shares[:, 1:] > 0)
        above = above + of_dams @ mothered.T
    else:
        total = peeling.in_all(node, own, precision)
    score = applied(total, effects) + pedigree.whiten(effects) / pedigree.deviation @ precision
    score += 0.0 if above is None else applied(own, above)
    generations = peeling.generations_of(node.generations)
    length = _run_length(
        np.array([young.stop - young.start for young in generations]), _RUN // width
    )
    runs = [
        (start, min(start + length, young.stop))
        for young in generations
        for start in range(young.start, young.stop, length)
    ]
    return Pedigreed(
        total.transpose(1, 2, 0),
        score.T,
        np.zeros((0, width, size)),
        own_information=own.transpose(1, 2, 0),
        deviation=pedigree.deviation,
        parents=pedigree.parents.T,
        shares=pedigree.shares.T,
        runs=np.array(runs, np.int32),
        length=length,
        mothered=pairs,
    )


def _maternal_pairs(node: Node, pedigree: Descent) -> tuple[tuple[int, int], ...]:
    """Pairs (direct, maternal): coefficients with one covariate, where the second is mostly the dam's."""
    return tuple(
        (a.coefficient, b.coefficient)
        for a, b in itertools.permutations(node.columns, 2)
        if a.trait == b.trait
        and np.array_equal(a.z, b.z)
        and np.average(pedigree.parents[a.level, 1] == b.level, weights=a.z != 0) > 0.8
    )


def _run_length(generations: np.ndarray, most: int) -> int:
    """The number of animals in a run that minimises the work, if starting one costs as much as 32."""
    lengths = np.arange(1, min(max(most, 64), generations.max()) + 1)
    return int(lengths[(-(-generations[:, None] // lengths) * (lengths + 32)).sum(0).argmin()])
