"""A model's parameters in the order declared, and the flat unconstrained vector behind them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.errors import InputError
from jbayes.model.circular import Circular
from jbayes.model.supports import Integer, Support
from jbayes.numerics.arrays import namespace
from jbayes.numerics.records import Array, Numeric, Record, Tree, Values, static

RESERVED = ("chain", "draw", "dataset")


class Dependent(Support):
    """A support that depends on the data or on earlier parameters. `like` is one instance of it."""

    like: Support
    resolve: Callable[[Values, Tree], Support]

    @property
    def size(self) -> int:
        return self.like.size

    @property
    def bounds(self) -> tuple[Any, Any] | None:
        """Those of `like`, which tell only the kind."""
        return self.like.bounds

    def __str__(self) -> str:
        return str(self.like)


class Space(Record):
    """Names and supports. JAX sorts the keys of a dict, so the declared order is held here."""

    names: tuple[str, ...] = static()
    supports: tuple[Support, ...]

    @staticmethod
    def of(params: Mapping[str, Support], argument: str = "params") -> "Space":
        if not isinstance(params, Mapping) or not params:
            raise InputError(
                f'{argument} must be a dict of supports, such as {{"beta": jb.real(3)}}, '
                f"not {params!r}."
            )
        for name, support in params.items():
            check_name(argument, name)
            if not isinstance(support, Support):
                raise InputError(
                    f"{argument}[{name!r}] must be a support such as jb.real() or jb.positive(), "
                    f"with its parentheses, not {support!r}."
                )
        return Space(tuple(params), tuple(params.values()))

    @property
    def size(self) -> int:
        return sum(support.size for support in self.supports)

    @property
    def discrete(self) -> list[str]:
        return [name for name, support in self.items() if isinstance(support, Integer)]

    @property
    def circular(self) -> dict[str, Circular]:
        return {name: support for name, support in self.items() if isinstance(support, Circular)}

    def items(self) -> Iterator[tuple[str, Support]]:
        return zip(self.names, self.supports, strict=True)

    def __getitem__(self, name: str) -> Support:
        return self.supports[self.names.index(name)]

    def subset(self, names: Iterable[str]) -> "Space":
        """The named parameters, in the order named."""
        names = tuple(names)
        return Space(names, tuple(self[name] for name in names))

    def joined(self, other: "Space") -> "Space":
        return Space(self.names + other.names, self.supports + other.supports)

    def in_order(self, values: Values) -> dict[str, Array]:
        return {name: values[name] for name in self.names}

    def slices(self) -> dict[str, slice]:
        ends = np.cumsum([support.size for support in self.supports]).tolist()
        return dict(zip(self.names, map(slice, [0, *ends], ends), strict=False))

    def owners(self) -> np.ndarray:
        """For each entry of the flat vector, the name of its parameter."""
        return np.repeat(self.names, [support.size for support in self.supports])

    def bounded_sides(self) -> np.ndarray:
        """For each entry of the flat vector: 1 if it is a logarithm, 2 if a logit, or else 0."""
        sides = (sum(np.isfinite(end).all() for end in s.bounds or ()) for s in self.supports)
        return np.repeat(list(sides), [support.size for support in self.supports])

    def fixed_bounds(self) -> dict[str, tuple[Any, Any]]:
        return {n: s.bounds for n, s in self.items() if s.bounds and not isinstance(s, Dependent)}

    def radial_log_density(self, theta: Array) -> Array:
        """The part of the log Jacobian that belongs to the radii of circular parameters."""
        places = self.slices()
        return sum(s.radial_log_density(theta[places[name]]) for name, s in self.circular.items())

    def with_radii(self, theta: Array, noise: Array) -> Array:
        """`unconstrain` puts a circular parameter's point at radius 1. This draws the radius."""
        pieces = [
            self.circular[name].with_radii(theta[at], noise[at])
            if name in self.circular
            else theta[at]
            for name, at in self.slices().items()
        ]
        return namespace(theta).concatenate(pieces)

    def shapes(self) -> dict[str, Any]:
        """Stand-ins for one chain's values, to trace with."""
        return {name: jax.ShapeDtypeStruct(s.shape, s.dtype) for name, s in self.items()}

    def constrain(
        self, theta: Array, data: Tree, given: Values | None = None
    ) -> tuple[dict[str, Array], Array]:
        """One chain's natural values and the log Jacobian. `given` holds any other parameters."""
        values: dict[str, Array] = {}
        log_jacobian: Numeric = 0.0
        for name, entries in self.slices().items():
            support = self._resolved(name, {**(given or {}), **values}, data)
            value, term = support.constrain(theta[entries])
            values[name], log_jacobian = value, log_jacobian + term
        return values, log_jacobian

    def unconstrain(self, values: Values, data: Tree) -> Array:
        pieces = [self._resolved(n, values, data).unconstrain(values[n]) for n in self.names]
        return jnp.concatenate(pieces).astype(float)

    def _resolved(self, name: str, values: Values, data: Tree) -> Support:
        support = self[name]
        return support.resolve(values, data) if isinstance(support, Dependent) else support


def check_name(argument: str, name: Any) -> None:
    """Names become variables of a netCDF file, beside its dimensions."""
    if not isinstance(name, str) or not name or "/" in name or name in RESERVED:
        raise InputError(
            f"{argument} has the name {name!r}. A name is text without '/', "
            f"and none of {', '.join(RESERVED)}."
        )
