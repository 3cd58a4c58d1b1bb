"""Updating the markers of one block in turn, through its Gram matrix.

As an XLA loop that takes three kernel launches for each marker, so on a GPU it is one Pallas kernel.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.numerics import compat
from jbayes.numerics.programs import compiling_for
from jbayes.numerics.records import Array, Tree

BLOCK = 32
_CHAINS_A_PROGRAM = 16


class Conditional(NamedTuple):
    """A draw from each effect's full conditional, as a function of r = x'(residuals without it).

    The random numbers are drawn beforehand, as `noise` and `threshold`.
    """

    gain: Array
    noise: Array
    # The effect is 0 unless r² is above this. None if every marker is in.
    threshold: Array

    def draw(self, r: Array) -> Array:
        effect = self.gain * r + self.noise
        return effect if self.threshold is None else jnp.where(r * r > self.threshold, effect, 0)


def block_solver() -> Callable[..., tuple[Array, Array]]:
    device = compiling_for.get()
    return (
        in_a_kernel if device and device.platform == "gpu" and kernel_works(device) else in_a_loop
    )


def in_a_loop(
    products: Array, grams: Array, old: Array, law: Conditional, index: Array, backwards: Array
) -> tuple[Array, Array]:
    """Each marker's r at its turn, and the change in its effect, both (marker, chain).

    `products` is X'(the residuals) for block `index`. The other arrays hold all blocks.
    """
    gram, before, own = row((grams, old, law), index)
    above = np.triu(np.ones((BLOCK, BLOCK), gram.dtype), 1)
    waiting = gram * row(np.stack([above, above.T]), jnp.asarray(backwards, np.int32))
    r = products + jnp.diagonal(gram)[:, None] * before
    r = _in_turn(r, backwards, lambda r, j: row((r, own, before, waiting), j))
    return r, own.draw(r) - before


def in_a_kernel(
    products: Array,
    grams: Array,
    old: Array,
    law: Conditional,
    index: Array,
    backwards: Array,
    interpret: bool = False,
) -> tuple[Array, Array]:
    """`in_a_loop` as one launch."""
    from jax.experimental import pallas

    width = math.gcd(products.shape[1], _CHAINS_A_PROGRAM)

    def kernel(*references: Any) -> None:
        products, grams, old, law, index, backwards, r_out, change_out = references
        block, reverse = index[...], backwards[...] != 0
        chains = pallas.ds(pallas.program_id(0) * width, width)
        markers = jax.lax.iota(np.int32, BLOCK)

        def of_marker(r: Array, j: Array) -> Any:
            own = jax.tree.map(lambda x: x[block, j, chains], (law, old))
            waiting = jnp.where(_later(markers, j, reverse), grams[block, j, :], 0)
            # Registers cannot be indexed, so a row is picked by a sum.
            return jnp.where(markers[:, None] == j, r, 0).sum(0), *own, waiting

        own, before = jax.tree.map(lambda x: x[block, :, chains], (law, old))
        lengths = jnp.where(markers[:, None] == markers[None], grams[block, :, :], 0).sum(1)
        r = _in_turn(products[:, chains] + lengths[:, None] * before, reverse, of_marker)
        r_out[:, chains], change_out[:, chains] = r, own.draw(r) - before

    return pallas.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct(products.shape, products.dtype)] * 2,
        grid=(products.shape[1] // width,),
        **({"interpret": True} if interpret else compat.triton_options()),
    )(products, grams, old, law, index.astype(np.int32), jnp.asarray(backwards, np.int32))


@functools.cache
def kernel_works(device: jax.Device) -> bool:
    """Whether this card gives the loop's answer by the kernel. Triton needs an A100 or later."""

    def draw(shape: tuple[int, ...]) -> Any:
        return np.random.default_rng(shape).random(shape, np.float32)

    old, *law = draw((4, 1, BLOCK, 32)) / 8
    args = draw((BLOCK, 32)), draw((1, BLOCK, BLOCK)), old, Conditional(*law), np.int32(0), True

    def agree() -> bool:
        there = jax.device_put(args, device)
        return np.allclose(jax.jit(in_a_kernel)(*there), jax.jit(in_a_loop)(*there), atol=1e-4)

    return compat.succeeds(agree)


def row(tree: Tree, index: Array) -> Tree:
    options = {"keepdims": False, "allow_negative_indices": False}
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, 0, **options), tree)


def _in_turn(r: Array, backwards: Array, of_marker: Callable[[Array, Array], Any]) -> Array:
    """`of_marker` gives a marker's r, law and old effect, and its products with those still to come."""

    def one(turn: Array, r: Array) -> Array:
        own_r, law, before, waiting = of_marker(r, jnp.where(backwards, BLOCK - 1 - turn, turn))
        return r - waiting[:, None] * (law.draw(own_r) - before)[None]

    return jax.lax.fori_loop(np.int32(0), np.int32(BLOCK - 1), one, r)


def _later(marker: Array, than: Array, backwards: Array) -> Array:
    return jnp.where(backwards, marker < than, marker > than)
