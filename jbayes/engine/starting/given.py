"""The starting values that the user or the model gives."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jbayes.engine.executing.chunk import Kernel
from jbayes.errors import InputError, known_names
from jbayes.model import checks
from jbayes.model.data import cast
from jbayes.model.target import Target, each_chain
from jbayes.numerics import bits
from jbayes.numerics.records import Array, Key, Record, Tree, Values, static
from jbayes.numerics.tracing import Traced, key_shape

# What `init=` takes: values by name, or `init(key, data)`.
GivenInit: TypeAlias = Mapping[str, ArrayLike] | Callable[[Key, Tree], Values] | None


class Init(Record):
    """The starting values that the user or the model gives, for some or all parameters."""

    # Natural values with chains last; that axis has length 1 where they are shared.
    values: dict[str, Array]
    function: Traced | None
    one_a_chain: bool = static()

    @staticmethod
    def parse(init: GivenInit, default: Any, target: Target, chains: int) -> "Init | None":
        if init is None:
            return default and Init({}, _traced(default, target), False)
        if callable(init):
            return Init({}, _traced(init, target), True)
        if not isinstance(init, Mapping):
            raise InputError("init must be a dict of starting values or a function of (key, data).")
        known_names("init", init, target.space.names)
        values = {n: _by_chain(n, v, target.space[n].shape, chains) for n, v in init.items()}
        each = any(value.shape[-1] > 1 for value in values.values())
        function = default and _traced(default, target)
        return Init(cast(values, jnp.result_type(float)), function, each)


def chains_in(init: GivenInit, target: Target) -> int | None:
    """The chain count that an init with one value per chain implies."""
    for name, value in init.items() if isinstance(init, dict) else ():
        if name in target.space.names and np.ndim(value) > len(target.space[name].shape):
            return len(value)
    return None


def place(kernel: Kernel, init: Init, key_data: Array, theta: Array) -> Array:
    """Dispersed points with the given values put in."""
    target, count = kernel.target, theta.shape[-1]
    values = target.constrain(theta)
    if init.function is not None:
        function, keys = (
            init.function,
            bits.split(bits.fold_in(bits.as_key(key_data), 2**31), count),
        )
        values |= each_chain(lambda key: function(key, target.data), keys)
    values |= {n: jnp.broadcast_to(v, (*v.shape[:-1], count)) for n, v in init.values.items()}
    return target.unconstrain(values)


def _traced(function: Callable[[Array, Tree], Values], target: Target) -> Traced:
    def checked(key: Key, data: Tree) -> Values:
        values = function(key, data)
        if not isinstance(values, Mapping):
            raise InputError("init must return a dict of starting values.")
        known_names("init", values, target.space.names)
        return checks.new_values("init", values, target.space.subset(values))

    return checks.trace_checked("init", checked, key_shape(), target.data)


def _by_chain(name: str, value: Any, shape: tuple[int, ...], chains: int) -> np.ndarray:
    try:
        array = np.asarray(value, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"init[{name!r}] must be numbers, not {value!r}.") from error
    if array.shape in ((), shape):
        return np.broadcast_to(array, shape)[..., None]
    if array.shape != (chains, *shape):
        raise InputError(
            f"init[{name!r}] has the shape {array.shape}. Give {shape} for all chains, or "
            f"{(chains, *shape)} for one value a chain."
        )
    return np.moveaxis(array, 0, -1)
