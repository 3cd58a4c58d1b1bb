"""A model's parameters in the order declared, and the flat unconstrained vector behind them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.errors import InputError
from jbayes.model.supports import Integer, Support
from jbayes.numerics.records import Array, Record, Tree, Values, static

_RESERVED = ("chain", "draw", "dataset")


class Dependent(Support):
    """A support that the data or earlier parameters move. `like` is one instance of it."""

    like: Support
    resolve: Callable[[Values, Tree], Support]

    @property
    def size(self) -> int:
        return self.like.size

    def __str__(self) -> str:
        return str(self.like)


class Space(Record):
    """JAX sorts the keys of a dict, so the order is held here."""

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

    def shapes(self) -> dict[str, Any]:
        """Stand-ins for one chain's values, to trace with."""
        return {name: jax.ShapeDtypeStruct(s.shape, s.dtype) for name, s in self.items()}

    def constrain(
        self, theta: Array, data: Tree, given: Values | None = None
    ) -> tuple[dict[str, Array], Array]:
        """One chain's natural values and the log Jacobian. `given` holds any other parameters."""
        values: dict[str, Array] = {}
        log_jacobian = 0.0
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
    if not isinstance(name, str) or not name or "/" in name or name in _RESERVED:
        raise InputError(
            f"{argument} has the name {name!r}. A name is text without '/', "
            f"and none of {', '.join(_RESERVED)}."
        )
