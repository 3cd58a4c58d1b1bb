"""What `genetic` says of a random effect: one kernel, several by name, or their products."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jbayes.errors import InputError, known_names
from jbayes.inputs.kernels import Cells, Kernel
from jbayes.inputs.random_effects import RandomEffect
from jbayes.inputs.relatives import Animal, Sire, names_sires


class Kernels:
    """`genetic` is by column, or by interaction such as "line:env"."""

    def __init__(self, genetic: Mapping[str, Any], effects: Sequence[RandomEffect]) -> None:
        self._given = genetic
        crossed = [c for effect in effects if self._is_product(effect.group) for c in effect.group]
        known_names("genetic", genetic, [*(":".join(effect.group) for effect in effects), *crossed])
        self._named = {
            column: _by_name(column, given)
            for column, given in genetic.items()
            if not self._chooses(column)
        }

    @property
    def one_a_column(self) -> dict[str, Animal]:
        """One set of relatives for each column: its pedigree, if it has one."""
        return {
            column: max(own.values(), key=lambda each: each.pedigree is not None)
            for column, own in self._named.items()
        }

    def of(self, group: Sequence[str], labels: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """The relatives of each term that a group has, by its name; none if it is not in `genetic`."""
        if (column := ":".join(group)) in self._named:
            return {name: _if_related(each) for name, each in self._named[column].items()}
        if not self._is_product(group):
            return {}
        factors: list[Any] = [self._named.get(part, {part: None}) for part in group]
        if column in self._given:
            chosen = self._given[column]
            chosen = [chosen] if isinstance(chosen, str) else list(chosen)
            named = [part for part in group if isinstance(self._given.get(part), Mapping)]
            known_names(f"genetic[{column!r}]", chosen, [k for c in named for k in self._given[c]])
            factors = [
                {name: own[name] for kernel in chosen if (name := f"{part}_{kernel}") in own} or own
                for part, own in zip(group, factors, strict=True)
            ]
        found = {}
        for combination in itertools.product(*(own.items() for own in factors)):
            names, each = zip(*combination, strict=True)
            related = [x if x is not None and x.ids is not None else None for x in each]
            cells = Cells(dict(zip(group, related, strict=True)), labels) if any(related) else None
            found[":".join(names)] = cells
        return found

    def _chooses(self, column: str) -> bool:
        """Whether an interaction is given the names of some of its columns' kernels."""
        given = self._given.get(column)
        return ":" in column and isinstance(given, str | list | tuple) and len(given) > 0

    def _is_product(self, group: Sequence[str]) -> bool:
        """Whether an interaction has a product kernel.

        A plain `Animal` alone gives none, because its interactions are often litters or plots.
        """
        column = ":".join(group)
        if len(group) == 1 or column in self._given:
            return self._chooses(column)
        return any(isinstance(self._given.get(part), Kernel | Mapping) for part in group)


def _by_name(column: str, given: Any) -> dict[str, Animal]:
    if not isinstance(given, Mapping):
        return {column: _checked(f"genetic[{column!r}]", column, given)}
    if not given or not all(isinstance(name, str) and name.isidentifier() for name in given):
        raise InputError(
            f"genetic[{column!r}] must name each kernel with one word, as in "
            '{"pedigree": jb.Animal(pedigree), "genomic": jb.Animal(matrix=G)}.'
        )
    found = {
        f"{column}_{name}": _checked(f"genetic[{column!r}][{name!r}]", column, each)
        for name, each in given.items()
    }
    if len({each.multiple for each in found.values()} - {0}) > 1:
        raise InputError(f"genetic[{column!r}] has both jb.Animal and jb.Sire; it holds one kind.")
    return found


def _checked(what: str, column: str, relatives: Any) -> Animal:
    if not isinstance(relatives, Animal):
        raise InputError(
            f"{what} must be jb.Animal(pedigree) or jb.Sire(pedigree), or jb.Kernel(matrix), "
            f"not a {type(relatives).__name__}."
        )
    if names_sires(column) and not isinstance(relatives, Sire | Kernel):
        raise InputError(
            f"The column {column} holds sires, whose variance is a quarter of the additive one. "
            "Use jb.Sire; or rename the column, if the records are the sires' own."
        )
    return relatives


def _if_related(relatives: Animal) -> Animal | None:
    return relatives if relatives.multiple or relatives.ids is not None else None
