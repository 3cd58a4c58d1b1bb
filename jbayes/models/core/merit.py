"""What a breeding value is made of: genetic terms, the markers' values and genetic groups."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from jbayes.errors import InputError, as_floats, known_names, listing
from jbayes.inputs import ids
from jbayes.inputs.annotations import Labels
from jbayes.inputs.formulas import INTERCEPT
from jbayes.models.core.combinations import Linear
from jbayes.models.core.derived import CANDIDATES, GENOMIC, TOTAL, Sum

if TYPE_CHECKING:
    from scipy import sparse


# The economic weights of an index: by trait, or in the traits' order. One trait needs none.
Weights = Mapping[str, float] | ArrayLike | None


class Part(NamedTuple):
    """A genetic term, or the markers."""

    name: str
    # Its place among the model's terms, and its `Animal`; None for the markers.
    term: int | None
    relatives: Any
    ids: np.ndarray
    labels: list[str]
    # The column of the records' ids, if there is one, and each record's place among `ids`.
    column: str | None
    level: np.ndarray
    # The place in β of each (genetic group, coefficient); −1 where that is 0.
    groups: np.ndarray | None = None

    @property
    def quantity(self) -> str:
        return GENOMIC if self.term is None else f"u_{self.name}"

    @property
    def multiple(self) -> int:
        return 1 if self.term is None else self.relatives.multiple

    def is_of_the_animals_of(self, other: "Part") -> bool:
        """Whether the two give each record the same animal, so that their values add up."""
        if max(self.multiple, 1) != max(other.multiple, 1):
            return False
        if self.column is not None and self.column == other.column:
            return True
        mine, theirs = (map(ids.key, map(str, part.ids[part.level])) for part in (self, other))
        return all(map(str.__eq__, mine, theirs))


@dataclasses.dataclass(frozen=True)
class Merit:
    """The sum of some parts, for the animals that all of them have."""

    parts: Sequence[Part]
    ids: np.ndarray
    # Each animal's place in each part.
    places: Sequence[np.ndarray]
    # Genotyped animals that a pedigree lacks.
    not_in_pedigree: Sequence[str]
    # Whether it is the sum that the model itself reports.
    is_default: bool

    @classmethod
    def of(cls, parts: Sequence[Part], effect: str | Sequence[str] | None = None) -> Self:
        """`effect` names some of the parts. By default they are all the additive ones."""
        import pandas as pd

        chosen, default = _named(parts, effect), _by_default(parts)
        if not (chosen := chosen or default):
            if not (additive := [part.name for part in parts if part.multiple]):
                raise InputError("The model has no genetic effect; name one in genetic=.")
            raise InputError(
                f"Say which effect is meant: {listing(additive)}. They are of different animals."
            )
        is_default = {part.name for part in chosen} == {part.name for part in default}
        first = min(chosen, key=lambda part: (_has_pedigree(part), part.term is not None))
        if len(chosen) == 1:
            return cls(chosen, first.ids, [np.arange(len(first.ids))], [], is_default)
        keys, own = pd.Index(ids.keys(first.name, first.ids)), np.arange(len(first.ids))
        places = np.array(
            [
                own if part is first else pd.Index(ids.keys(part.name, part.ids)).get_indexer(keys)
                for part in chosen
            ]
        )
        shared, listed = (places >= 0).all(0), list(map(_has_pedigree, chosen))
        not_in_pedigree = ~shared & (places[np.logical_not(listed)] >= 0).all(0) & (first.ids != "")
        not_in_pedigree &= not all(listed)
        places = places[:, shared]
        return cls(
            chosen, first.ids[shared], list(places), list(first.ids[not_in_pedigree]), is_default
        )

    @staticmethod
    def exists(parts: Sequence[Part]) -> bool:
        """Whether the parts have a default sum."""
        return bool(_by_default(parts))

    @property
    def labels(self) -> list[str]:
        """The coefficients' labels. A part with a single coefficient adds to the first."""
        return max((part.labels for part in self.parts), key=len)

    @property
    def column(self) -> str | None:
        return next((part.column for part in self.parts if part.column), None)

    @property
    def factor(self) -> float:
        """A sire's breeding value is twice his effect."""
        return math.sqrt(max(self.parts[0].multiple, 1))

    @property
    def has_groups(self) -> bool:
        return any(part.groups is not None for part in self.parts)

    def locate(self, what: str, animals: Labels | None) -> np.ndarray:
        """The positions of some animals, without repeats; of all animals for None."""
        import pandas as pd

        if animals is None:
            return np.arange(len(self.ids))
        if isinstance(animals, str) or not np.iterable(animals) or not (animals := list(animals)):
            raise InputError(f"{what} must be a list of ids, not {animals!r}.")
        return pd.unique(ids.positions(what, animals, ids.labels(what, self.ids), "the model"))

    def weights(self, given: Any) -> np.ndarray:
        """The index weights, checked, as (1, coefficient)."""
        labels = self.labels
        if given is None and len(labels) > 1:
            raise InputError(
                f"An animal has values for {listing(labels)}. Say how they count, as in "
                f"weights={{{labels[0]!r}: 1}}."
            )
        if isinstance(given, Mapping) or hasattr(given, "to_dict"):
            known_names("weights", (given := dict(given)), labels)
            given = [given.get(label, 0) for label in labels]
        found = np.atleast_1d(as_floats("weights", 1 if given is None else given))
        if found.shape != (len(labels),) or not (np.isfinite(found).all() and found.any()):
            raise InputError(f"weights needs a number for each of {listing(labels)}, not all 0.")
        return found[None]

    def forms(
        self,
        rows: "sparse.csr_array",
        weights: np.ndarray,
        stored: np.ndarray | None,
        groups: bool = True,
    ) -> list[Linear]:
        """The values `rows` ⊗ `weights` as linear combinations, in each way that a fit may allow.

        The last is in terms of the parts; earlier ones use the stored total or the candidates, whose
        positions are `stored`. Without `groups`, the genetic groups' part Q g is left out.
        """
        from scipy import sparse

        def on(places: np.ndarray, size: int, own: np.ndarray) -> "sparse.csr_array":
            chosen = sparse.eye_array(size, format="csr")[places]
            return sparse.kron(rows @ chosen, self.factor * sparse.csr_array(own), "csr")

        by_parts, of_groups = {}, []
        for part, places in zip(self.parts, self.places, strict=True):
            own = weights[:, : len(part.labels)]
            by_parts[part.quantity] = on(places, len(part.ids), own)
            if part.groups is not None:
                of_rows = sparse.coo_array(rows @ part.relatives.group_shares[places])
                shares = sparse.kron(of_rows, self.factor * own, "coo")
                entry = part.groups.ravel()[shares.col]
                of_groups.append(
                    (shares.data[entry >= 0], shares.row[entry >= 0], entry[entry >= 0])
                )
        beta = {"beta": _beta_rows(of_groups, rows.shape[0] * len(weights))} if of_groups else {}
        found: list[Linear] = [by_parts | (beta if groups else {})]
        if self.is_default:
            whole = sparse.kron(rows, self.factor * sparse.csr_array(weights), "csr")
            less = {} if groups else {name: -matrix for name, matrix in beta.items()}
            found.insert(0, {TOTAL: whole} | less)
            if stored is not None and np.isin(rows.indices, stored).all():
                entries = (stored[:, None] * weights.shape[1] + range(weights.shape[1])).ravel()
                found.insert(0, {CANDIDATES: whole[:, entries]} | less)
        return found

    def in_each_draw(self) -> Sum:
        """The sum as a record that the sampler evaluates in each draw."""
        pairs = list(zip(self.parts, self.places, strict=True))
        return Sum(
            tuple(part.quantity for part in self.parts),
            tuple(places.astype(np.int32) for places in self.places),
            tuple(
                None if part.groups is None else (part.relatives.group_shares[places], part.groups)
                for part, places in pairs
            ),
            len(self.labels),
        )


def _has_pedigree(part: Part) -> bool:
    return part.term is not None and part.relatives.pedigree is not None


def _adds_to(part: Part, widest: Part) -> bool:
    alike = part.labels == widest.labels or (
        part.labels == [INTERCEPT] and widest.labels[0] in (INTERCEPT, widest.column)
    )
    return alike and part.is_of_the_animals_of(widest)


def _by_default(parts: Sequence[Part]) -> list[Part]:
    """The additive parts; or if they are of different animals, those that go with the markers."""
    if len(additive := [part for part in parts if part.multiple]) < 2:
        return additive
    if markers := [part for part in additive if part.term is None]:
        additive = [part for part in additive if part.is_of_the_animals_of(markers[0])]
    widest = max(additive, key=lambda part: len(part.labels))
    return additive if all(_adds_to(part, widest) for part in additive) else markers


def _named(parts: Sequence[Part], effect: str | Sequence[str] | None) -> list[Part]:
    names = [] if effect is None else [effect] if isinstance(effect, str) else list(effect)
    if names and parts:
        known_names("effect", names, [part.name for part in parts])
    chosen = [part for part in parts if part.name in names]
    widest = max(chosen, key=lambda part: len(part.labels), default=None)
    if widest and not all(_adds_to(part, widest) for part in chosen):
        raise InputError(f"{listing(names)} are not values of the same animals, so have no sum.")
    return chosen


def _beta_rows(entries: Sequence[tuple[np.ndarray, ...]], count: int) -> "sparse.csr_array":
    from scipy import sparse

    value, row, column = map(np.concatenate, zip(*entries, strict=True))
    return sparse.csr_array((value, (row, column)), (count, column.max(initial=0) + 1))
