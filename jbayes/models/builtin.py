"""What the built-in models share."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from jbayes.errors import InputError, as_floats, is_count, known_names, listing
from jbayes.inputs.formulas import Design, require_finite
from jbayes.model.centring import Affine, Centred
from jbayes.model.data import as_arrays
from jbayes.model.model import Model
from jbayes.model.space import Space
from jbayes.model.supports import Support
from jbayes.numerics.records import Tree


class BuiltIn(Model):
    """A `Model` that can say what it is and which priors it has."""

    checks_indices = False
    # For a model with a formula: its fixed effects, and those of them whose prior is flat.
    design: Design = None  # type: ignore[assignment]
    flat_terms: Sequence[str] = ()

    def __init__(self, title: str, priors: Mapping[str, str], *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.title, self.priors = title, dict(priors)

    @property
    def observed_rows(self) -> Any:
        """The table's labels for the rows that have a response; None if there is no such table."""
        return None if self.design is None else self.design.index[~np.isnan(self.design.y)]

    def constants(self) -> dict[str, Any]:
        """With a formula, the columns of the predictors in the rows that have a response."""
        if self.design is None:
            return super().constants()
        design = self.design
        columns = design.variables or ({"X": design.X} if design.encoder is None else {})
        columns = {
            n: x for n, x in (design.extra | columns).items() if np.shape(x)[:1] == design.y.shape
        }
        return {name: np.asarray(x)[~np.isnan(design.y)] for name, x in columns.items()}

    def with_data(self, data: Mapping[str, Any]) -> Self:
        """The model that would be built from other values of some entries of `data`.

        They get the same checks, and default priors are recomputed. An entry that is passed is used
        as it is, so `model.data | {"y": y}` holds the prior fixed.

        Args:
            data: Arrays by name, such as "y", (row,), for the rows that have a response.

        Example:
            >>> import jbayes as jb
            >>> model = jb.models.linear("y ~ 1", {"y": [1.0, 2.0, 3.0, 6.0]})
            >>> other = model.with_data({"y": [4.0, 5.0, 6.0, 9.0]})
            >>> jb.exact(other).summary("beta")["mean"].round(2).tolist()
            [6.0]
        """
        known_names("data", data, self.data)
        model = copy.copy(self)
        model._swap({n: x if x is self.data[n] else as_arrays(x, n) for n, x in data.items()})
        return model

    def _restated(self, data: Tree, back: Mapping[str, Affine], **supports: Support) -> Centred:
        model, params = copy.copy(self), self.params | supports
        model.data, model.space = as_arrays(data), Space.of(params)
        return Centred(model, back)

    def _swap(self, given: dict[str, Any]) -> None:
        """Check these entries and put them in, with all that follows from them. `self` is a copy."""
        raise NotImplementedError

    def _require_unchanged(self, given: Mapping[str, Any], names: Iterable[str]) -> None:
        """Refuse other values for entries that the model's structure was built from."""
        for name in given.keys() & names:
            if not same_values(given[name], self.data[name]):
                raise InputError(f"This model cannot swap every entry; for {name}, build it again.")

    def _take_rows(self, X: np.ndarray | None, y: np.ndarray, add_ones: bool = False) -> None:
        """Put other observed rows in the design. Their labels stay if their number does."""
        old = self.design
        seen, index, rows = ~np.isnan(old.y), old.index, old.rows
        X = old.X[seen] if X is None else np.c_[np.ones(len(y)), X] if add_ones else X
        variables = old.variables if np.array_equal(X, old.X[seen]) else {}
        if len(y) != seen.sum():
            index = rows = np.arange(len(y))
        elif not seen.all():
            observed, (X, y) = (X, y), (old.X.copy(), old.y.copy())
            X[seen], y[seen] = observed
        changes = {"X": X, "y": y, "index": index, "rows": rows, "variables": variables}
        changes |= {} if len(y) == len(old.y) else {"table": None}
        self.design = dataclasses.replace(old, **changes)

    def fold(self, held_out: np.ndarray, index: np.ndarray) -> Self:
        """The model for one fold of cross-validation, which predicts the records that it leaves out.

        `held_out` is the share of each observed row that is left out. `index` has those rows'
        positions, padded to a length that all folds share.
        """
        raise InputError("cross_validate needs a model with a formula.")

    def require_comparable(self, other: Model) -> None:
        super().require_comparable(other)
        if isinstance(other, BuiltIn):
            self.require_same_flat_terms(other)

    def require_same_flat_terms(self, other: "BuiltIn") -> None:
        for term in self.flat_terms:
            one, another = (m.design.X[:, m.design.labels.index(term)] for m in (self, other))
            if not np.array_equal(one, another):
                raise InputError(
                    f"The column {term} differs between the models, so its flat prior is not the "
                    "same prior, and the Bayes factor would be arbitrary."
                )

    def __repr__(self) -> str:
        priors = (f"  {name} ~ {prior}" for name, prior in self.priors.items())
        return "\n".join([self.title, *self.remarks, "Priors:", *priors])


def same_values(one: Tree, other: Tree) -> bool:
    (first, structure), (second, like) = jax.tree.flatten(one), jax.tree.flatten(other)
    pairs = zip(first, second, strict=False)
    return structure == like and all(a is b or np.array_equal(a, b) for a, b in pairs)


def row_labels(design: Design, chosen: np.ndarray) -> Any:
    """The table's labels for some rows, or their positions in it if labels repeat."""
    labels = np.asarray(design.index[chosen])
    return labels if len(set(labels.tolist())) == len(labels) else design.rows[chosen]


def design_matrix(
    name: str, values: ArrayLike, labels: Sequence[str], rows: int | None = None
) -> np.ndarray:
    """Finite numbers, with a column for each label."""
    X = as_floats(name, values)
    if X.ndim != 2 or X.shape[1] != len(labels) or rows not in (None, len(X)):
        raise InputError(
            f"{name} must have {'rows' if rows is None else f'{rows:,} rows'} and the columns "
            f"{listing(labels)}, not the shape {X.shape}."
        )
    require_finite(X, labels, np.arange(len(X)))
    return X


def numbers(name: str, values: Any, length: int | None = None) -> np.ndarray:
    """A vector of finite numbers."""
    array = as_floats(name, values)
    if length is not None and array.ndim == 0:
        array = np.full(length, array)
    if array.ndim != 1 or len(array) == 0 or length not in (None, len(array)):
        size = f"of length {length}" if length else "that is not empty"
        raise InputError(f"{name} must be a vector {size}, not of shape {array.shape}.")
    require(name, np.isfinite(array), "is missing or infinite")
    return array


def counts(name: str, values: Any, length: int | None = None) -> np.ndarray:
    array = numbers(name, values, length)
    require(name, is_count(array), "is not a count (0, 1, 2, ...)")
    return array


def require(name: str, fine: np.ndarray, fault: str) -> None:
    if not fine.all():
        raise InputError(f"{name} {fault} at position {listing(np.flatnonzero(~fine))}.")
