"""The information about each animal in its relatives' records, by approximate peeling.

Each animal passes its information to its parents one at a time, as if the mate were known. Arrays
are (animal, coefficient, coefficient), for coefficients whose prior covariance is the identity.
"""

from typing import Any

import numpy as np

from jbayes.models.predictor.structures import Descent, Rotated


def pedigree_of(structure: Any) -> Descent:
    """Single-step relationships are approximated by their pedigree's."""
    return getattr(structure, "pedigree", structure)


def generations_of(generations: np.ndarray) -> list[slice]:
    ends = np.cumsum(np.bincount(generations)).tolist()
    return list(map(slice, [0, *ends], ends))


def with_descendants(node: Any, own: np.ndarray) -> np.ndarray:
    """Each animal's information with its descendants'."""
    pedigree, total, identity = pedigree_of(node.structure), own.copy(), np.eye(own.shape[-1])
    mendelian = pedigree.deviation[..., None] ** 2
    for young in generations_of(node.generations)[:0:-1]:
        passed = inverse(identity + total[young] * mendelian[young]) @ total[young]
        passed = pedigree.shares[young, :, None, None] ** 2 * passed[:, None]
        _add_at(total, pedigree.parents[young], passed)
    return total


def in_all(node: Any, own: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """`with_descendants` in natural units, given the prior's precision."""
    whitener = np.linalg.inv(root := np.linalg.cholesky(precision))
    return root @ with_descendants(node, whitener @ own @ whitener.T) @ root.T


def with_calves(
    node: Any, own: np.ndarray, precision: np.ndarray, mothered: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`in_all`, where a record's direct effects come with `mothered` times its dam's effects.

    Also returns the information that links each animal's effects to those that lie above them.
    """
    pedigree, total, linked = pedigree_of(node.structure), own.copy(), own.copy()
    for young in generations_of(node.generations)[:0:-1]:
        whole, direct, shares = total[young], own[young], pedigree.shares[young, :, None, None]
        left = inverse(whole + precision / pedigree.deviation[young, None] ** 2)
        inherited, across = whole - whole @ left @ whole, direct - whole @ left @ direct
        across = shares[:, 1] * across @ mothered
        through_dam = (shares[:, 1] > 0) * mothered.T @ (direct - direct @ left @ direct) @ mothered
        _add_at(total, pedigree.parents[young], shares**2 * inherited[:, None])
        _add_at(total, pedigree.parents[young, 1], across + across.mT + through_dam)
        _add_at(linked, pedigree.parents[young, 1], across + through_dam)
    return total, linked


def _add_at(total: np.ndarray, animals: np.ndarray, blocks: np.ndarray) -> None:
    """With one index and one dimension, `np.add.at` is ten times as fast."""
    places = animals[..., None] * total[0].size + np.arange(total[0].size)
    np.add.at(total.reshape(-1), places.ravel(), blocks.ravel())


def of_relatives(node: Any, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each level's posterior covariance, and the share of each Mendelian deviation's that the data
    explain.
    """
    identity = np.eye(own.shape[-1])
    if isinstance(node.structure, Rotated):
        squares = node.structure.root**2
        left = inverse(identity + np.tensordot(squares, own, (0, 0)))
        return np.tensordot(squares, left, 1), identity - left
    pedigree, variance, inherited = pedigree_of(node.structure), 0 * own, 0 * own
    mendelian = pedigree.deviation[..., None] ** 2
    left = inverse(identity + with_descendants(node, own) * mendelian)
    for young in generations_of(node.generations):
        shares = pedigree.shares[young, :, None, None]
        inherited[young] = (shares**2 * variance[pedigree.parents[young]]).sum(1)
        variance[young] = left[young] @ (
            mendelian[young] * identity + inherited[young] @ left[young]
        )
    return variance, (identity - left) @ (identity - inherited @ (identity - left) / mendelian)


def applied(blocks: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (
        blocks[:, 0] * vectors
        if blocks.shape[-1] == 1
        else np.einsum("nab,nb->na", blocks, vectors)
    )


def inverse(blocks: np.ndarray) -> np.ndarray:
    return 1 / blocks if blocks.shape[-1] == 1 else np.linalg.inv(blocks)
