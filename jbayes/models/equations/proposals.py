"""Independence proposals for (co)variances: a mixture of t distributions on two scales.

On the unconstrained scale a t distribution covers variances near 0. But the records determine sums
of variances, so the posterior has ridges that are straight only on the scale of the (co)variances
themselves. With proposals on one scale alone, a chain would stick at the end of such a ridge.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jbayes.model.supports import interval
from jbayes.model.target import each_chain
from jbayes.models.predictor.covariances import (
    log_jacobian_of_entries,
    outer_square,
    root_of,
    sds_and_partials,
)
from jbayes.models.predictor.terms import Softened
from jbayes.numerics import variates
from jbayes.numerics.elementary import log
from jbayes.numerics.metric import Dense
from jbayes.numerics.records import Array, Record, static
from jbayes.samplers.protocol import Addition

# Each component's degrees of freedom (even), its weight, and whether it is on the (co)variances' scale.
_COMPONENTS = ((4, 0.25, False), (12, 0.4, False), (8, 0.35, True))
# A component has the variance (df − this) / (df − 2) times the posterior's.
_NARROWING = 0.75


class Block(NamedTuple):
    """A covariance matrix, whose sds and then any partial correlations follow one another."""

    width: int
    is_correlated: bool

    @property
    def size(self) -> int:
        return math.comb(self.width + 1, 2) if self.is_correlated else self.width


class Scales(Record):
    """Between unconstrained points and the distinct entries of the matrices, as (size, chain).

    Entries are in the squared units of the softened sds.
    """

    blocks: tuple[Block, ...] = static()

    def entries(self, theta: Array) -> tuple[Array, Array]:
        """The matrices' entries, and the log Jacobian."""

        def of_block(block: Block, free: Array) -> tuple[Array, Array]:
            width = block.width
            sds, total = Softened((width,), 1.0).constrain(free[:width])
            total += width * math.log(Softened.SOFTNESS)
            if not block.is_correlated:
                return sds**2, total + jnp.log(2 * sds).sum()
            partials, own = interval(-1, 1, block.size - width).constrain(free[width:])
            total += own + log_jacobian_of_entries(sds, partials)
            return outer_square(root_of(sds, partials))[np.tril_indices(width)], total

        def of_chain(one: Array) -> tuple[Array, Array]:
            parts, totals = zip(*map(of_block, self.blocks, self._cut(one)), strict=True)
            return jnp.concatenate(parts), sum(totals)

        return each_chain(of_chain, theta)

    def points(self, entries: Array) -> Array:
        """The inverse of `entries`. It is NaN unless every matrix is positive definite."""

        def of_block(block: Block, own: Array) -> Array:
            softened, places = Softened((block.width,), 1.0), np.zeros((block.width,) * 2, int)
            if not block.is_correlated:
                return softened.unconstrain(jnp.sqrt(own))
            places[np.tril_indices(block.width)] = range(block.size)
            sds, partials = sds_and_partials(own[np.maximum(places, places.T)])
            return jnp.concatenate(
                [softened.unconstrain(sds), interval(-1, 1).unconstrain(partials)]
            )

        return each_chain(
            lambda one: jnp.concatenate(list(map(of_block, self.blocks, self._cut(one)))), entries
        )

    def _cut(self, vector: Array) -> Sequence[Array]:
        return jnp.split(vector, np.cumsum([block.size for block in self.blocks])[:-1])


class OfEntries(Record):
    """The mean and covariance of the matrices' entries."""

    mean: Array
    metric: Dense
    # Its volume over that of the unconstrained metric, as a log; and 1 once it has been fitted.
    log_volume: Array
    is_fitted: Array


class Learnt(Addition):
    of_entries: OfEntries
    # An approximate likelihood, if there is to be one, and 1 while it screens the proposals.
    strata: Any
    screens: Array


class ProposalTuning(NamedTuple):
    """The fields of a `WalkTuning`, and what the collapsed sampler learns besides."""

    mean: Array
    metric: Dense
    step_size: Array
    scanning: Array
    learnt: Learnt


def draw(key: Array, scales: Scales, tuning: ProposalTuning, count: int) -> Array:
    """Proposals, as (size, count). One that is no covariance is NaN."""
    second, halves = tuning.learnt.of_entries, max(df for df, *_ in _COMPONENTS) // 2
    noise = variates.normal(key, (len(tuning.mean), count))
    chooser, *uniforms = variates.uniform(key, (1 + halves, count), stream=1)
    component = (chooser * _shares(second).sum() > jnp.cumsum(_shares(second))[:-1, None]).sum(0)
    df, of_entries = (jnp.array([each[part] for each in _COMPONENTS])[component] for part in (0, 2))
    chi_square = -2 * log(math.prod(jnp.where(2 * i < df, u, 1) for i, u in enumerate(uniforms)))
    white = noise * jnp.sqrt((df - _NARROWING) / chi_square)
    other = scales.points(second.mean[:, None] + second.metric.color(white))
    return jnp.where(of_entries, other, tuning.mean[:, None] + tuning.metric.color(white))


def log_density(theta: Array, scales: Scales, tuning: ProposalTuning) -> tuple[Array, Array]:
    """The log density of `draw`, up to a constant; and the matrices' entries."""
    second, (entries, log_jacobian), size = (
        tuning.learnt.of_entries,
        scales.entries(theta),
        len(theta),
    )
    squares = [
        (tuning.metric.whiten(theta - tuning.mean[:, None]) ** 2).sum(0),
        (second.metric.whiten(entries - second.mean[:, None]) ** 2).sum(0),
    ]
    each = []
    for df, _, of_entries in _COMPONENTS:
        scale, power = df - _NARROWING, (df + size) / 2
        constant = math.lgamma(power) - math.lgamma(df / 2) - size * math.log(scale) / 2
        own = constant - power * log(1 + squares[of_entries] / scale)
        each.append(own + log_jacobian - second.log_volume if of_entries else own)
    # Far in a tail, rounding can leave the entries' density undefined.
    logs = jnp.where(_shares(second)[:, None] > 0, jnp.fmax(jnp.stack(each), -jnp.inf), -jnp.inf)
    top = logs.max(0)
    return top + log(_shares(second) @ jnp.exp(logs - top)), entries


def _shares(second: OfEntries) -> Array:
    return jnp.stack(
        [share * (second.is_fitted if own else jnp.ones(())) for _, share, own in _COMPONENTS]
    )
