"""Small vectors and lower triangles as lists, with an array for each entry.

In a loop over parts of a large array, XLA copies the whole of it if its entries are stacked.
"""

from collections.abc import Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jbayes.numerics.elementary import computed_once
from jbayes.numerics.records import Array, Tree

Vector: TypeAlias = list[Array]
Triangle: TypeAlias = list[Vector]


def dot(left: Any, right: Any) -> Array:
    """Over the entries of `left`."""
    return sum(left[k] * right[k] for k in range(len(left)))


def add(one: Tree, other: Tree) -> Tree:
    return jax.tree.map(jnp.add, one, other)


def lower(triangle: Triangle, vector: Any) -> Vector:
    return [dot(row, vector) for row in triangle]


def upper(triangle: Triangle, vector: Any) -> Vector:
    """The product with its transpose."""
    return [dot([row[k] for row in triangle[k:]], vector[k:]) for k in range(len(triangle))]


def in_full(triangle: Triangle) -> list[Vector]:
    """The rows of the symmetric matrix."""
    return [[*own[:k], *(row[k] for row in triangle[k:])] for k, own in enumerate(triangle)]


def whitener(matrix: Triangle) -> Triangle:
    """C⁻¹, where C is the Cholesky factor of the symmetric matrix."""
    found: Triangle = []
    for row in matrix:
        root = lower(found, row)
        diagonal = jax.lax.rsqrt(row[-1] - dot(root, root))
        found.append([*once(-diagonal * x for x in upper(found, root)), diagonal])
    return found


def precision(root: Any) -> Triangle:
    """The inverse of root root′, for a lower triangle."""
    every, columns = range(len(root)), []
    for j in every:
        column: Vector = []
        for k in every[j:]:
            column.append(((k == j) - dot(column, root[k][j:])) / root[k][k])
        columns.append(column)
    return [[dot(columns[k], columns[j][k - j :]) for j in range(k + 1)] for k in every]


def once(vector: Iterable[Array]) -> Vector:
    return [computed_once(x) for x in vector]


def shared(vector: Iterable[Array]) -> Vector:
    """With several entries, each has so many uses that it pays to compute it once."""
    return once(entries) if len(entries := list(vector)) > 1 else entries
