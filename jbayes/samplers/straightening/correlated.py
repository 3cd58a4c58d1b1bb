"""A change of variables for effects that are correlated within groups, as intercepts and slopes are.

Their covariance may be written in any way, so no formula for it is fitted. Instead, given all other
parameters, the gradient at a fixed centre and at one step along each kind of effect gives every
group's conditional precision P = LL' and mean m. Then x = m + L'⁻¹z makes z standard normal if
the effects are normal, and is a valid change of variables in any case (compare Kleppe 2019).

With k effects a group, a gradient of z costs about 2(k + 2) of the model's.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.model.target import Target
from jbayes.numerics.entries import Entries, entries_of, with_entries
from jbayes.numerics.records import Array, Numeric, Record, Values, static

# Where the density is not concave, the conditional sd is at most this many of `Correlated.step`.
_WIDEST = 1e3


class _Law(NamedTuple):
    """The rows of L, and L⁻¹ times the gradient at the centre. Each entry is (group, 1)."""

    factor: list[list[Array]]
    pull: list[Array]


class Correlated(Record):
    """The methods take one chain's point, as a column."""

    # For each kind of effect, such as the slopes, its entry in each group.
    kinds: tuple[Entries, ...] = static()
    # (kind, group)
    centre: Array
    step: Array

    @staticmethod
    def around(kinds: tuple[Entries, ...], x: np.ndarray) -> "Correlated":
        """For points (data set, size, point)."""
        low, middle, high = np.quantile(x[:, np.array(kinds)], [0.16, 0.5, 0.84], axis=-1)
        return Correlated(kinds, middle, (high - low) / 2)

    @property
    def entries(self) -> Entries:
        return sum(self.kinds, ())

    def with_offsets(self, point: Array, offsets: Numeric = 0.0) -> Array:
        """The point with the effects that far from their centre."""
        return with_entries(point, self.entries, (self.centre + offsets).reshape(-1, 1))

    def law(self, point: Array, gradient_at: Callable[[Array], Array]) -> _Law:
        def gradients(offsets: Array) -> list[Array]:
            found = gradient_at(self.with_offsets(point, offsets))
            return [entries_of(found, entries) for entries in self.kinds]

        at_centre, law = gradients(0.0), _Law([[] for _ in self.kinds], [])
        for j, own in enumerate(law.factor):
            step = self.step[j, :, None]
            moved = gradients(self.step * np.eye(len(self.kinds))[j, :, None])
            column = [
                (at_centre[i] - moved[i]) / step - _dot(law.factor[i], own)
                for i in range(j, len(self.kinds))
            ]
            root = jnp.sqrt(abs(column[0]) + (_WIDEST * step) ** -2)
            law.pull.append((at_centre[j] - _dot(own, law.pull)) / root)
            for row, entry in zip(
                law.factor[j:], [root, *(x / root for x in column[1:])], strict=True
            ):
                row.append(entry)
        return law

    def offsets(self, law: _Law, z: Array) -> Array:
        found: list[Array] = []
        for j in reversed(range(len(self.kinds))):
            later = _dot([row[j] for row in law.factor[j + 1 :]], found)
            found.insert(0, (entries_of(z, self.kinds[j]) + law.pull[j] - later) / law.factor[j][j])
        return jnp.stack(found)[..., 0]

    def standardised(self, law: _Law, x: Array) -> Array:
        offsets = [entries_of(x, own) - self.centre[j, :, None] for j, own in enumerate(self.kinds)]
        return jnp.concatenate(
            [
                _dot([row[j] for row in law.factor[j:]], offsets[j:]) - pull
                for j, pull in enumerate(law.pull)
            ]
        )


class Decorrelated(Target):
    """The target in z. Each of `sets` is standardised given those before it, with later ones at centre."""

    sets: tuple[Correlated, ...] = ()

    @staticmethod
    def of(target: Target, sets: tuple[Correlated, ...]) -> "Decorrelated":
        return Decorrelated(**vars(target), sets=sets)

    def one_log_density(self, theta: Array, given: Values) -> Array:
        x, log_jacobian = self._placed(theta, given)
        return Target.one_log_density(self, x, given) + log_jacobian

    def placed(self, z: Array) -> tuple[Array, Array]:
        """The model's points and the log Jacobian."""
        return self.over_chains(self._placed, z)

    def standardised(self, theta: Array) -> Array:
        return self.over_chains(self._standardised, theta)

    def _placed(self, z: Array, given: Values) -> tuple[Array, Array]:
        x = z[:, None]
        total: Numeric = 0.0
        for index, own in enumerate(self.sets):
            law = self._law(index, x, given)
            x = own.with_offsets(x, own.offsets(law, z[:, None]))
            total += _log_jacobian(law)
        return x[:, 0], total

    def _standardised(self, x: Array, given: Values) -> Array:
        z = x = x[:, None]
        for index, own in enumerate(self.sets):
            z = with_entries(z, own.entries, own.standardised(self._law(index, x, given), x))
        return z[:, 0]

    def _law(self, index: int, point: Array, given: Values) -> _Law:
        for later in self.sets[index + 1 :]:
            point = later.with_offsets(point)
        gradient = jax.grad(lambda x: Target.one_log_density(self, x[:, 0], given))
        return self.sets[index].law(point, gradient)


def _log_jacobian(law: _Law) -> Array:
    return -sum(jnp.log(row[-1]).sum() for row in law.factor)


def _dot(left: list[Array], right: list[Array]) -> Array:
    return sum(a * b for a, b in zip(left, right, strict=True))
