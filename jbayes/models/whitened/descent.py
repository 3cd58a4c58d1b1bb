"""The block of a pedigree: each animal given its parents, in runs (batches) that fit in a CPU's cache.

With W′W the covariance of an animal given its parents, its Mendelian deviation is m = W′(W pull + z).
Vectors and triangles are lists, with an (animal, chain) array for each entry.
"""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jbayes.models.predictor.structures import SingleStep
from jbayes.models.whitened.blocks import Block, between_levels, for_each, over_levels, turned_by
from jbayes.numerics import listed
from jbayes.numerics.elementary import computed_once, log
from jbayes.numerics.elimination import add_to_rows, rows_of
from jbayes.numerics.listed import Triangle, Vector, add, dot, lower, once, shared, upper
from jbayes.numerics.records import Array, Tree, static

# Up to this many effects all stay in the cache, and runs do only what must be done in order.
_FEW = 8192


class Pedigreed(Block):
    """Its `information` includes that of each animal's descendants."""

    own_information: Array = None
    deviation: Array = None
    # (side, animal)
    parents: Array = None
    shares: Array = None
    # The first and one past the last of each run of animals of one generation, and its most animals.
    runs: Array = None
    length: int = static(default=0)
    # Pairs of a direct coefficient and a maternal one. The dam's is taken to lie above her calf's.
    mothered: tuple[tuple[int, int], ...] = static(default=())

    @property
    def at_once(self) -> bool:
        return self.score.size <= _FEW

    def effects(
        self, z: Array, root: Array, weight: Array, above: Vector | None, turn: Array = None
    ) -> tuple[Vector, Array]:
        (width, size), moved = self.score.shape, None
        sds = [root[k, k] for k in range(width)]
        if turn is not None:
            moved = [[turn[k, j] - (j == k) for j in range(k + 1)] for k in range(width)]
        scales = _Scales(listed.precision(root), jax.lax.stop_gradient(sds), weight[None], moved)
        span = size if self.at_once else self.length
        scales = jax.tree.map(lambda x: for_each(jnp.broadcast_to(x, z[:1].shape), span), scales)
        if above is not None:
            above = _with_dams(
                self.mothered, above, above, self.parents[1], self.shares[1, :, None]
            )
        inputs = list(jnp.split(z, width)), above
        effects, total = _descend(self, scales, inputs)
        # This is 0. It has the gradient that was kept from the runs.
        rest = sum(jnp.log(sd / jax.lax.stop_gradient(sd))[0] for sd in sds)
        return effects, over_levels(total) - size * rest


def genotyped_remainder(structure: SingleStep, effects: Vector, root: Array) -> Array:
    """What single-step relationships add to the log prior under their pedigree."""
    white = jnp.stack(turned_by(root, [rows_of(x, structure.genotyped) for x in effects], True))
    return -over_levels((white * between_levels(structure.excess, white)).sum(0)) / 2


class _Scales(NamedTuple):
    # Σ⁻¹, and the diagonal of its root.
    precision: Triangle
    sds: Vector
    weight: Array
    # `turn` less the identity.
    moved: Triangle | None


class _Window(NamedTuple):
    """Consecutive animals, of which only those `within` the run count. The others are in other runs."""

    start: Array
    within: Array
    information: Array
    own_information: Array
    score: Array
    aim: Array
    deviation: Array
    shares: Array
    parents: Array
    scales: _Scales

    @classmethod
    def of(cls, block: Pedigreed, scales: _Scales, run: Array = None) -> Self:
        """By default, the whole pedigree."""
        start, within, length = 0, jnp.ones(1), len(block.deviation)
        if run is not None:
            start, length = jnp.minimum(run[0], length - block.length), block.length
            animals = start + jnp.arange(length, dtype=start.dtype)
            within = computed_once(((animals >= run[0]) & (animals < run[1])).astype(float))
        whole: Any = block.information, block.own_information, block.score, block.aim
        whole += block.deviation[:, 0], block.shares, block.parents
        *own, parents = _cut(whole, start, length, -1)
        own = jax.tree.map(lambda x: x[..., None], [within, *own])
        return cls._make([start, *own, parents, _cut(scales, 0, length)])

    @property
    def mendelian_precision(self) -> Array:
        return computed_once(self.deviation**-2)

    def whitener(self) -> Triangle:
        information = self.scales.weight * self.information
        return listed.whitener(
            [
                [x * self.mendelian_precision + information[k, j] for j, x in enumerate(row)]
                for k, row in enumerate(self.scales.precision)
            ]
        )

    def prior_times(self, m: Vector) -> Vector:
        """The prior's precision times the deviations."""
        return [
            dot(row, m) * self.mendelian_precision for row in listed.in_full(self.scales.precision)
        ]

    def deviations(self, W: Triangle, inherited: Vector, z: Vector, above: Vector) -> Vector:
        gap = inherited
        if self.scales.moved is not None:
            gap = [x - y for x, y in zip(gap, lower(self.scales.moved, self.aim), strict=True)]
        pull = shared(
            self.scales.weight * (score - dot(gap, total) - dot(above, own))
            for score, total, own in zip(
                self.score, self.information, self.own_information, strict=True
            )
        )
        return once(upper(W, shared(add(lower(W, pull), z))))

    def log_terms(self, W: Triangle, m: Vector) -> Array:
        pairs = zip(W, self.scales.sds, strict=True)
        volume = math.prod(row[-1] / (sd * self.deviation) for row, sd in pairs)
        return self.within * (log(volume) - dot(m, self.prior_times(m)) / 2)

    def gradient_of_gap(self, W: Triangle, of_z: Vector, information: Array) -> Vector:
        """The gradient with respect to an x that enters the pull as −`information`′x."""
        of_pull = shared(self.scales.weight * x for x in upper(W, of_z))
        return [-dot(of_pull, row) for row in information]

    def gradient_of_scales(
        self, W: Triangle, m: Vector, z: Vector, of_z: Vector, of_log: Array
    ) -> _Scales:
        """A change dQ of the precision changes W by −Φ(W dQ W′) W, where Φ takes the lower triangle
        and halves the diagonal.
        """
        every, both = range(len(m)), list[Array]()
        # W pull + z, by back-substitution.
        for k in reversed(every):
            both.insert(0, (m[k] - dot(both, [row[k] for row in W[k + 1 :]])) / W[k][k])
        half = [both[k] - z[k] for k in every]
        inner = [
            shared(
                of_z[j] * both[k] + of_z[k] * half[j] + (j == k) * of_log for j in every[: k + 1]
            )
            for k in every
        ]
        right = [shared(upper(W, row)) for row in listed.in_full(inner)]
        outer = [upper(W, column) for column in zip(*right, strict=True)]
        of_weight = dot(of_z, half) / self.scales.weight
        of_weight -= sum(map(dot, outer, self.information)) / 2
        of_precision = [
            [
                -(outer[k][j] + of_log * m[k] * m[j]) * self.mendelian_precision / (1 + (j == k))
                for j in every[: k + 1]
            ]
            for k in every
        ]
        of_gap = shared(self.gradient_of_gap(W, of_z, self.information))
        of_moved = self.scales.moved and [
            [-of_gap[k] * x for x in self.aim[: k + 1]] for k in every
        ]
        found = _Scales(of_precision, [jnp.zeros_like(x) for x in m], of_weight, of_moved)
        return jax.tree.map(lambda x: self.within * x, found)


@jax.custom_vjp
def _descend(block: Pedigreed, scales: _Scales, inputs: Tree) -> tuple[Vector, Array]:
    """The effects, and terms that sum to the log of their prior times the Jacobian."""
    return _forward(block, scales, inputs)[0]


def _forward(block: Pedigreed, scales: _Scales, inputs: Tree) -> Any:
    whole = _Window.of(block, scales) if block.at_once else None
    whiteners: Any = whole and whole.whitener()

    def descend(carry: Any, run: Array) -> Any:
        (effects, deviations, total), here = carry, _Window.of(block, scales, run)
        (z, above), W = _cut((inputs, whiteners), here.start, block.length)
        W = W or here.whitener()
        inherited = once(dot(here.shares, [rows_of(x, i) for i in here.parents]) for x in effects)
        above = _with_dams(block.mothered, above, effects, here.parents[1], here.shares[1])
        m = here.deviations(W, inherited, z, above)
        new = _put((effects, deviations), (add(inherited, m), m), here.start)
        return (*new, None if whole else total + here.log_terms(W, m)), None

    nothing = jax.tree.map(jnp.zeros_like, (inputs[0], inputs[0], None if whole else scales.weight))
    effects, deviations, total = jax.lax.scan(descend, nothing, block.runs)[0]
    total = whole.log_terms(whiteners, deviations) if whole else total
    return (effects, total), (block, scales, inputs, deviations, whiteners)


def _backward(saved: Any, slopes: Any) -> Any:
    """JAX's own transpose would copy every animal's slope at each run."""
    (block, scales, inputs, deviations, whiteners), (of_effects, of_log) = saved, slopes

    def ascend(carry: Any, run: Array) -> Any:
        (of_effects, of_inputs, of_scales), here = carry, _Window.of(block, scales, run)
        known = of_effects, inputs[0], deviations, whiteners
        slope, z, m, W = _cut(known, here.start, block.length)
        W, held = W or here.whitener(), [-of_log[: block.length] * x for x in here.prior_times(m)]
        of_z = once(lower(W, shared(add(slope, held))))
        of_above = here.gradient_of_gap(W, of_z, here.own_information.swapaxes(0, 1))
        of_gap = shared(here.gradient_of_gap(W, of_z, here.information))
        passed = once(here.within * x for x in add(slope, of_gap))
        for parents, shares in zip(here.parents, here.shares, strict=True):
            pairs = zip(of_effects, passed, strict=True)
            of_effects = [add_to_rows(total, parents, shares * x) for total, x in pairs]
        for direct, maternal in block.mothered:
            passed_on = here.within * (here.shares[1] > 0) * of_above[direct]
            of_effects[maternal] = add_to_rows(of_effects[maternal], here.parents[1], passed_on)
        if not block.at_once:
            of_scales = add(of_scales, here.gradient_of_scales(W, m, z, of_z, of_log))
        return (
            of_effects,
            _put(of_inputs, (of_z, inputs[1] and of_above), here.start),
            of_scales,
        ), None

    nothing = jax.tree.map(jnp.zeros_like, (inputs, None if block.at_once else scales))
    _, of_inputs, of_scales = jax.lax.scan(
        ascend, (of_effects, *nothing), block.runs, reverse=True
    )[0]
    if block.at_once:
        given = whiteners, deviations, inputs[0], of_inputs[0], of_log
        of_scales = _Window.of(block, scales).gradient_of_scales(*given)
    return None, of_scales, of_inputs


_descend.defvjp(_forward, _backward)


def _with_dams(pairs: Any, above: Any, of_dams: Vector, dams: Array, share: Array) -> Vector:
    found = list(above or [0.0] * len(of_dams) * bool(pairs))
    for direct, maternal in pairs:
        found[direct] = computed_once(
            found[direct] + (share > 0) * rows_of(of_dams[maternal], dams)
        )
    return found


def _cut(tree: Tree, start: Array, length: int, axis: int = 0) -> Tree:
    options: Any = {"allow_negative_indices": False}
    return jax.tree.map(
        lambda x: jax.lax.dynamic_slice_in_dim(x, start, length, axis % x.ndim, **options), tree
    )


def _put(tree: Tree, new: Tree, start: Array) -> Tree:
    options: Any = {"axis": 0, "allow_negative_indices": False}
    return jax.tree.map(
        lambda x, rows: jax.lax.dynamic_update_slice_in_dim(x, rows, start, **options), tree, new
    )
