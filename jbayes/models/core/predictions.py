"""Predictions for new rows: of a record, its mean or its predictor, in given groups or over all."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np

from jbayes import random
from jbayes.errors import InputError, known_names
from jbayes.inference.fit import Fit
from jbayes.inference.mapping import over_draws
from jbayes.inference.prediction import MOST_NUMBERS
from jbayes.inputs import columns, outcomes
from jbayes.inputs.annotations import Table
from jbayes.inputs.formulas import new_columns
from jbayes.inputs.genotypes import GenotypesLike
from jbayes.model.data import as_arrays
from jbayes.model.model import Observations
from jbayes.models.core import density, records
from jbayes.models.core.derived import GENOMIC
from jbayes.models.core.specification import Specification
from jbayes.models.marginal_means import WithFormula
from jbayes.models.predictor.genetic_groups import with_shares
from jbayes.models.predictor.terms import Rows, rows_of
from jbayes.numerics.records import Array, Tree, Values
from jbayes.results.draws import Draws

if TYPE_CHECKING:
    from matplotlib.figure import Figure


# New rows. A marker model also takes the pair (rows, their genotypes).
NewRows = Table | tuple[Table, GenotypesLike] | None


class WithPredictions(WithFormula):
    """The part of `CoreModel` that reads new rows."""

    spec: Specification

    def data_for(self, new: NewRows) -> Tree:
        """`data` for new rows. A group that the fit has not seen gets a new effect."""
        return self._data_of(new, self._names, True)

    def predictions(
        self, draws: Draws, new: NewRows, of: str, groups: str | Sequence[str], key: np.ndarray
    ) -> tuple[dict[str, np.ndarray], dict, dict]:
        values = self.over_rows(functools.partial(_predicted, of), draws, new, groups, of, key)
        if of != "mean" or "categories" not in self.data:
            return values, {}, {}
        return values, {"mean": ["row", "category"]}, {"category": self.category_labels}

    def over_rows(
        self,
        function: Callable[..., Values],
        draws: Draws,
        new: NewRows,
        groups: str | Sequence[str],
        of: str = "mean",
        key: np.ndarray | None = None,
    ) -> dict[str, np.ndarray]:
        """`function(key, p, eta, variance, data)` for each draw, where `variance` is that of the
        effects that are averaged over. `new` is None for the observed records.
        """
        given = self._given_terms(groups)
        data = self.data if new is None else self._data_of(new, given, of == "record")
        chosen = functools.partial(with_groups, function, tuple(given), groups == "typical")
        return over_draws("predict", chosen, draws, as_arrays(data), key, MOST_NUMBERS)[0]

    @property
    def is_incomplete(self) -> bool:
        """Whether some records are censored in a way that simulated ones are not."""
        return bool(np.any(self.data.get("event", 1) == 0) or np.any(self.data.get("width", 0)))

    def observations(self) -> dict[str, Observations]:
        response = self.data["family"].response
        return {response: Observations(self.data[response], response)}

    def constants(self) -> dict[str, Array]:
        """ArviZ looks for the event indicator here, under the response's name."""
        status = {self.data["family"].response: self.data["event"]} if "event" in self.data else {}
        return super().constants() | status

    def check_of_incomplete(self, fit: Fit) -> "Figure":
        """The figure that `plot_predictive` shows if the model `is_incomplete`."""
        raise InputError("Predicted responses cannot be drawn beside ones that are intervals.")

    @property
    def category_labels(self) -> np.ndarray:
        return np.array(self.spec.response.category_labels())

    def from_link(self, p: Values, eta: Array) -> Array:
        data = records.with_records(self.data, {})
        return data["family"].mean({**data["known"], **p}, eta, data)

    def coefficient_rows(self, X: np.ndarray, shares: np.ndarray | None) -> np.ndarray:
        spec, factor = self.spec, self.design.large_factor
        if factor is None or shares is None:
            return X[:, spec.hides_intercept :]
        if not factor.has_intercept:
            return np.hstack([shares, X[:, 1:]])
        place = 1 + spec.factor_place
        return np.hstack([X[:, :place], shares[:, 1:], X[:, place:]])

    @property
    def _names(self) -> list[str]:
        """The names of the random terms."""
        return [grouping.name for grouping in self.spec.groupings] + [GENOMIC] * (
            "panel" in self.data
        )

    def _given_terms(self, groups: str | Sequence[str]) -> list[str]:
        if isinstance(groups, str):
            known_names("groups", [groups], ("given", "population", "typical"))
            return self._names * (groups == "given")
        if not isinstance(groups, list | tuple):
            raise InputError('groups must be "given", "population", "typical" or a list of terms.')
        if groups and not self._names:
            raise InputError("The model has no random terms; leave groups out.")
        known_names("groups", groups, self._names)
        return list(groups)

    def _data_of(self, new: NewRows, given: list[str], of_records: bool) -> Tree:
        """Terms that are not `given` need no column of groups."""
        spec, frame = self.spec, columns.as_frame(new, "new")
        own_if_unknown, levels = spec.options.unknown_groups == "own", []
        for grouping in spec.groupings:
            if grouping.name not in given:
                levels.append(np.zeros(len(frame), int))
                continue
            if absent := set(grouping.effect.group) - set(frame.columns):
                raise InputError(
                    f"The new rows lack the column {min(absent)}. Give it, or predict for no "
                    'group in particular, with groups="population".'
                )
            levels.append(grouping.locate(frame, own_if_unknown))
        for grouping, level in zip(spec.groupings, levels, strict=True):
            frame = with_shares(
                frame, self.design, grouping, level if grouping.name in given else None
            )
        if factor := self.design.large_factor:
            levels.append(factor.encode(new_columns(frame, [factor.column])[factor.column]))
        terms, Z = self.data["terms"], [g.effect.encode(frame) for g in spec.groupings]
        entries = records.design_entries(spec, terms, self.design.encode(frame), levels, Z)
        if spec.response.categories is not None and of_records:
            frame = outcomes.scored(frame, self.design.response, spec.response.categories)[0]
        y = self.design.responses(frame, len(frame)) if of_records else np.full(len(frame), np.nan)
        entries |= spec.response.read_new(frame, y, of_records)
        pairs = zip(levels, terms, strict=True)
        fresh = tuple(np.zeros(max(i.max() + 1 - term.structure.size, 0)) for i, term in pairs)
        return records.with_records(self.data, entries) | {"new_levels": fresh}


def with_groups(
    function: Callable[..., Values],
    given: tuple[str, ...],
    typical: bool,
    key: Array,
    p: Values,
    data: Tree,
) -> Values:
    """Terms that are not `given` leave the predictor, and unless `typical` add their variance."""
    rows, known, kept = rows_of(data), {**data["known"], **p}, []
    variance = jnp.zeros(len(rows.X))
    for term, *own in zip(data["terms"], data["new_levels"], rows.levels, rows.Z, strict=True):
        if term.name in given or term.is_fixed:
            kept.append((term, *own))
        elif not typical:
            variance += term.population_variance(known, own[-1])
    terms, fresh, levels, Z = (tuple(each[part] for each in kept) for part in range(4))
    data = data | {"terms": terms, "new_levels": fresh, "rows": Rows(rows.X, levels, Z)}
    if "panel" in data and GENOMIC not in given:
        data = {name: x for name, x in data.items() if name != "panel"}
        variance += 0.0 if typical else p["var_genomic"]
    first, second = random.split(key)
    p = density.with_new_groups(first, p, data)
    return function(second, p, density.linear_predictor(p, data), variance, data)


def _predicted(of: str, key: Array, p: Values, eta: Array, variance: Array, data: Tree) -> Values:
    family, (first, second) = data["family"], random.split(key)
    if of == "link":
        return {"link": eta}
    if of == "mean":
        return {"mean": family.mean_over(p, eta, variance, data)}
    drawn = family.simulate(
        second, p, eta + jnp.sqrt(variance) * random.normal(first, eta.shape), data
    )
    return {name: values for name, values in drawn.items() if name != "width"}
