"""Products of a matrix with one column per chain, in the forms that XLA is fast at on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.numerics.records import Array

# For a matrix with fewer entries, XLA's own loop beats its library.
_SMALL = 32 * 32
# A product with a matrix this small is written out, and so fuses with what is around it.
_WRITTEN_OUT = 4
_FEW_ROWS = 48
# XLA shares a sum this large among threads, which are all busy; it does not share a product.
_SHARED_SUM = 2**13


def column_sums(x: Array) -> Array:
    """x.sum(-2). XLA's own sum down a tall, narrow matrix takes several times as long on a CPU."""
    if isinstance(x, np.ndarray) or x.size < _SHARED_SUM:
        return x.sum(-2)
    return product(jnp.ones((1, x.shape[-2]), x.dtype), x)[..., 0, :]


def product(left: Array, right: Array) -> Array:
    """left @ right, in NumPy or JAX."""
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        return left @ right
    if 0 < (terms := left.shape[-1]) <= _WRITTEN_OUT and left.shape[-2] <= _WRITTEN_OUT:
        return sum(left[..., i, None] * right[..., None, i, :] for i in range(terms))
    # Float64 is exact at any setting, and XLA has some of its kernels at the default one only.
    exact_anyway = left.dtype == np.float64 and (left.size >= _SMALL or right.size >= 8 * _SMALL)
    return jnp.matmul(left, right, precision="default" if exact_anyway else "highest")


def transposed_product(matrix: Array, columns: Array) -> Array:
    """matrix' @ columns. A tall matrix is read in its own order, which is up to 8 times as fast."""
    rows, width = matrix.shape[-2:]
    if isinstance(columns, np.ndarray) or rows < 256 or columns.shape[-1] == 1:
        return product(matrix.mT, columns)
    # Without barriers XLA would fold the transposes back into the product.
    keep = jax.lax.optimization_barrier
    if width < 16:
        return product(keep(matrix.mT) if columns.shape[-1] <= 8 else matrix.mT, columns)
    return keep(product(keep(columns.mT), matrix)).mT


@jax.custom_vjp
def components(rows: Array, columns: Array) -> Array:
    """rows @ columns, for a few long rows that are constant."""
    return product(rows, columns)


@jax.custom_vjp
def combination(rows: Array, weights: Array) -> Array:
    """rows' @ weights, likewise. XLA's library is slow at it, so it is written out."""
    if not 0 < len(rows) <= _FEW_ROWS:
        return product(rows.T, weights)
    return sum(row[:, None] * weight for row, weight in zip(rows, weights, strict=True))


components.defvjp(lambda x, y: (components(x, y), x), lambda x, y: (None, combination(x, y)))
combination.defvjp(lambda x, y: (combination(x, y), x), lambda x, y: (None, components(x, y)))
