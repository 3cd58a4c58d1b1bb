"""The range of a parameter, and the bijection to it from the unconstrained scale."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jbayes.errors import InputError, whole_number
from jbayes.numerics.records import Array, Record, static


class Support(Record):
    """The shape and range of one parameter. This base class is the real line."""

    shape: tuple[int, ...] = static()

    @property
    def size(self) -> int:
        """How many entries of the flat unconstrained vector the parameter takes."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        return jnp.result_type(float)

    @property
    def bounds(self) -> tuple[Any, Any] | None:
        """The range of each entry, if that is all there is to the support."""
        return -math.inf, math.inf

    def constrain(self, free: Array) -> tuple[Array, Array]:
        """The value for a flat unconstrained vector, and the log Jacobian determinant."""
        return free.reshape(self.shape), 0.0

    def unconstrain(self, value: Array) -> Array:
        """The inverse of `constrain`. It is not finite for a value outside the support."""
        return jnp.ravel(value)

    def admits(self, value: Array) -> Array:
        """A cheap check that a Gibbs draw is in range. A value that was rounded onto a bound passes."""
        return jnp.isfinite(value).all()

    def __str__(self) -> str:
        return self._describe("real")

    def _describe(self, name: str, *before: Any) -> str:
        return f"{name}({', '.join(map(str, (*before, *self.shape)))})"


class Positive(Support):
    bounds = 0.0, math.inf

    def constrain(self, free: Array) -> tuple[Array, Array]:
        return jnp.exp(free).reshape(self.shape), free.sum()

    def unconstrain(self, value: Array) -> Array:
        return jnp.log(value).ravel()

    def admits(self, value: Array) -> Array:
        return ((value >= 0) & (value < jnp.inf)).all()

    def __str__(self) -> str:
        return self._describe("positive")


class Interval(Support):
    low: Array
    high: Array

    @property
    def bounds(self) -> tuple[Any, Any]:
        return self.low, self.high

    def constrain(self, free: Array) -> tuple[Array, Array]:
        free, width = free.reshape(self.shape), self.high - self.low
        # Measuring from the nearer end keeps the precision of values close to either bound.
        above_low, below_high = width * jax.nn.sigmoid(free), width * jax.nn.sigmoid(-free)
        value = jnp.where(free < 0, self.low + above_low, self.high - below_high)
        return value, (jnp.log(width) + 2 * jax.nn.log_sigmoid(free) - free).sum()

    def unconstrain(self, value: Array) -> Array:
        return (jnp.log(value - self.low) - jnp.log(self.high - value)).ravel()

    def admits(self, value: Array) -> Array:
        return ((value >= self.low) & (value <= self.high)).all()

    def __str__(self) -> str:
        return self._describe("interval", self.low, self.high)


class HalfLine(Support):
    """Above `bound` if `side` is 1, below it if −1."""

    bound: Array
    side: int = static()

    @property
    def bounds(self) -> tuple[Any, Any]:
        return (self.bound, math.inf) if self.side > 0 else (-math.inf, self.bound)

    def constrain(self, free: Array) -> tuple[Array, Array]:
        return self.bound + self.side * jnp.exp(free).reshape(self.shape), free.sum()

    def unconstrain(self, value: Array) -> Array:
        return jnp.log(self.side * (value - self.bound)).ravel()

    def admits(self, value: Array) -> Array:
        return (self.side * (value - self.bound) >= 0).all()

    def __str__(self) -> str:
        return self._describe("interval", *(self.bound, self.side * math.inf)[:: self.side])


class Constrained(Support):
    """Any NumPyro constraint, through NumPyro's bijection."""

    constraint: Any
    free_shape: tuple[int, ...] = static()
    label: str = static()

    @property
    def size(self) -> int:
        return math.prod(self.free_shape)

    @property
    def bounds(self) -> tuple[Any, Any] | None:
        inner = innermost(self.constraint)
        if type(inner) is type(_constraints().simplex):
            return 0.0, math.inf
        if self.free_shape != self.shape:
            return None
        return getattr(inner, "lower_bound", -math.inf), getattr(inner, "upper_bound", math.inf)

    def constrain(self, free: Array) -> tuple[Array, Array]:
        bijection, free = _bijection(self.constraint), free.reshape(self.free_shape)
        value = bijection(free)
        log_jacobian = jnp.sum(bijection.log_abs_det_jacobian(free, value))
        if type(innermost(self.constraint)) is type(_constraints().corr_matrix):
            # Rounding noise on the diagonal would be judged as if it were a chain.
            value = jnp.where(np.eye(self.shape[-1], dtype=bool), 1, value)
        return value, log_jacobian

    def unconstrain(self, value: Array) -> Array:
        free = _bijection(self.constraint).inv(value).ravel()
        return jnp.where(jnp.all(self.constraint(value)), free, jnp.nan)

    def __str__(self) -> str:
        return self.label


class Integer(Support):
    """Whole numbers. They stand in the flat vector as they are, with no Jacobian."""

    low: float = static()
    high: float = static()
    bounds = None

    @property
    def dtype(self) -> Any:
        return jnp.result_type(int)

    def constrain(self, free: Array) -> tuple[Array, Array]:
        value = jnp.clip(jnp.round(free), self.low, self.high)
        return value.astype(self.dtype).reshape(self.shape), 0.0

    def unconstrain(self, value: Array) -> Array:
        free = jnp.ravel(value).astype(float)
        inside = (free >= self.low) & (free <= self.high) & (free == jnp.round(free))
        return jnp.where(inside, free, jnp.nan)

    def admits(self, value: Array) -> Array:
        return jnp.isfinite(self.unconstrain(value)).all()

    def __str__(self) -> str:
        return self._describe("integer", f"{self.low:g}..{self.high:g}")


def real(*shape: int) -> Support:
    """Unrestricted real numbers: `real()` is a scalar, `real(3, 2)` a matrix.

    Example:
        >>> import jbayes as jb
        >>> jb.real(3, 2).shape
        (3, 2)
    """
    return Support(checked_shape(shape))


def positive(*shape: int) -> Support:
    """Numbers above 0 of the given shape, sampled on the log scale.

    Example:
        >>> import jbayes as jb
        >>> jb.Model(None, {"sd": jb.positive()}).unconstrain({"sd": 1.0}).tolist()
        [0.0]
    """
    return Positive(checked_shape(shape))


def interval(low: ArrayLike, high: ArrayLike, *shape: int) -> Support:
    """Numbers between `low` and `high`, sampled on the logit scale.

    The bounds may be arrays that broadcast to `shape`. If one is infinite, the log of the distance
    from the other is sampled.

    Example:
        >>> import jbayes as jb
        >>> jb.Model(None, {"rho": jb.interval(-1, 1)}).unconstrain({"rho": 0.0}).tolist()
        [0.0]
    """
    try:
        lows, highs = np.asarray(low, float), np.asarray(high, float)
        size = checked_shape(shape) or np.broadcast_shapes(lows.shape, highs.shape)
        np.broadcast_to(lows, size), np.broadcast_to(highs, size)
    except (TypeError, ValueError) as error:
        raise InputError(f"interval needs bounds that are numbers of its shape: {error}") from error
    if not np.all(lows < highs):
        raise InputError(f"interval needs low < high, not low={low!r} and high={high!r}.")
    bounded_below, bounded_above = np.isfinite(lows), np.isfinite(highs)
    if np.ptp(bounded_below * 1) or np.ptp(bounded_above * 1):
        raise InputError("interval cannot mix finite and infinite bounds; declare two parameters.")
    if bounded_below.all():
        return Interval(size, lows, highs) if bounded_above.all() else HalfLine(size, lows, 1)
    return HalfLine(size, highs, -1) if bounded_above.all() else Support(size)


def simplex(k: int) -> Support:
    """A vector (k,) of positive numbers that sum to 1, sampled by stick-breaking.

    The density is with respect to the first k − 1.

    Example:
        >>> import jbayes as jb
        >>> jb.simplex(3).shape, jb.simplex(3).size
        ((3,), 2)
    """
    k = whole_number("The length of a simplex", k, 2)
    return from_constraint(_constraints().simplex, (k,), f"simplex({k})")


def ordered(k: int) -> Support:
    """A vector (k,) of increasing numbers, sampled as the first and the logs of the gaps.

    Example:
        >>> import jbayes as jb
        >>> jb.Model(None, {"cuts": jb.ordered(3)}).constrain([0.0, 0.0, 0.0])["cuts"].tolist()
        [0.0, 1.0, 2.0]
    """
    k = whole_number("The length of an ordered vector", k)
    return from_constraint(_constraints().ordered_vector, (k,), f"ordered({k})")


def covariance(k: int) -> Support:
    """A positive-definite matrix (k, k), sampled through its Cholesky factor.

    The density is with respect to its lower triangle.

    Example:
        >>> import jbayes as jb
        >>> jb.covariance(3).shape, jb.covariance(3).size
        ((3, 3), 6)
    """
    k = whole_number("The order of a covariance matrix", k)
    return from_constraint(_constraints().positive_definite, (k, k), f"covariance({k})")


def integer(*shape: int, low: int | None = None, high: int | None = None) -> Support:
    """Whole numbers of the given shape, from `low` to `high` inclusive.

    By default they are moved one at a time by Metropolis steps. `Gibbs` takes any other update.

    Example:
        >>> import jbayes as jb
        >>> print(jb.integer(low=1, high=6))
        integer(1..6)
    """
    lowest = -math.inf if low is None else whole_number("low", low, -(2**53))
    highest = math.inf if high is None else whole_number("high", high, -(2**53))
    if lowest > highest:
        raise InputError(f"integer needs low <= high, not low={low} and high={high}.")
    return Integer(checked_shape(shape), float(lowest), float(highest))


def from_constraint(constraint: Any, shape: tuple[int, ...], label: str) -> Support:
    constraint = jax.tree.map(
        lambda x: x if hasattr(x, "dtype") else np.asarray(x, float), constraint
    )
    return Constrained(shape, constraint, tuple(_bijection(constraint).inverse_shape(shape)), label)


def innermost(constraint: Any) -> Any:
    while hasattr(constraint, "base_constraint"):
        constraint = constraint.base_constraint
    return constraint


def checked_shape(shape: tuple[Any, ...]) -> tuple[int, ...]:
    if len(shape) == 1 and isinstance(shape[0], tuple | list):
        shape = tuple(shape[0])
    return tuple(whole_number("Each length in a parameter's shape", length) for length in shape)


# NumPyro takes most of a second to import, and most models need none of it.
def _constraints() -> Any:
    from numpyro.distributions import constraints

    return constraints


def _bijection(constraint: Any) -> Any:
    from numpyro.distributions import biject_to

    return biject_to(constraint)
