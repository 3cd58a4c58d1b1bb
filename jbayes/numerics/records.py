"""Immutable records that JAX can pass through `jit` and `vmap`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias, dataclass_transform

import jax
import numpy as np

# Much of the package runs both on NumPy arrays on the host and on JAX's inside a compiled program.
Array: TypeAlias = jax.Array | np.ndarray
# An array or a plain number.
Numeric: TypeAlias = Array | float
# A random key, from `jax.random.key`.
Key: TypeAlias = jax.Array
# Any nesting of containers and records with arrays as leaves (a pytree). No static type says that.
Tree: TypeAlias = Any
# Named quantities, such as the parameters.
Values: TypeAlias = Mapping[str, Array]
# A built-in model's data, whose entries may be records.
Data: TypeAlias = Mapping[str, Tree]


def static(**options: Any) -> Any:
    """Declares a field of a `Sampler` or `Adaptation` that is not an array, such as a count or a name.

    Its value is part of the compiled program, so another value compiles again. `options` are those
    of `dataclasses.field`.

    Example:
        >>> import jbayes as jb
        >>> class Slice(jb.Sampler):
        ...     most_doublings: int = jb.static(default=10)
        >>> Slice().most_doublings
        10
    """
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Record:
    """Every subclass is a frozen dataclass and a pytree."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        moving = [field.name for field in fields if field.name not in fixed]

        def flatten(record: Any) -> tuple[list[Any], tuple[Any, ...]]:
            children = [getattr(record, name) for name in moving]
            return children, tuple(getattr(record, name) for name in fixed)

        def flatten_with_names(record: Any) -> tuple[list[Any], tuple[Any, ...]]:
            children, constants = flatten(record)
            return list(
                zip(map(jax.tree_util.GetAttrKey, moving), children, strict=True)
            ), constants

        def unflatten(constants: tuple[Any, ...], children: Any) -> Any:
            # JAX rebuilds records around placeholders, which a constructor's checks would refuse.
            record = object.__new__(cls)
            vars(record).update(zip(fixed + moving, (*constants, *children), strict=True))
            return record

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_names, unflatten, flatten)

    def replace(self, **changes: Any) -> Any:
        """A copy with some fields changed. The constructor's checks are not repeated."""
        record = object.__new__(type(self))
        vars(record).update(vars(self), **changes)
        return record
