"""Marginal means and their contrasts, for any model with a formula.

They are those of Searle, Speed and Milliken (1980): the predictor is averaged with equal weights over
the levels of the other factors, with each covariate at its mean and all random effects at 0.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jbayes.errors import InputError, known_names, listing
from jbayes.inference.mapping import over_draws
from jbayes.inputs import columns, ids
from jbayes.inputs.annotations import Id
from jbayes.models.builtin import BuiltIn, numbers
from jbayes.numerics.records import Array, Values
from jbayes.results.draws import Draws

if TYPE_CHECKING:
    import pandas as pd

# A covariate with more distinct values than this needs `at`.
_MOST_VALUES = 12
# The largest reference grid.
_MOST_ROWS = 10**6


class CellMeans(NamedTuple):
    """Draws as (1, cell, ..., draw, chain), and the value of each variable in each cell."""

    draws: np.ndarray
    table: "pd.DataFrame"
    # The labels of a second axis, if there is one: an ordinal response's categories.
    categories: np.ndarray | None

    @property
    def labels(self) -> list[str]:
        return [
            ":".join(row)
            for row in zip(*(ids.labels(n, x) for n, x in self.table.items()), strict=True)
        ]


class WithFormula(BuiltIn):
    """The part of a model that averages its fixed effects over a grid."""

    def from_link(self, p: Values, eta: Array) -> Array:
        """The mean of the response."""
        return eta

    def coefficient_rows(self, X: np.ndarray, shares: np.ndarray | None) -> np.ndarray:
        """Weights on beta, from rows of the design and the shares of a large factor's levels."""
        return X

    def cells(
        self, draws: Draws, names: Sequence[str], at: Mapping[str, Any] | None, scale: str
    ) -> CellMeans:
        known_names("scale", [scale], ("link", "response"))
        if not self.design.variables or "beta" not in self.params:
            raise InputError(
                "Marginal means need a formula with predictors, and the table that it read."
            )
        if not isinstance(at, Mapping | None):
            raise InputError('at must be a dict of values by column, such as {"age": [30, 60]}.')
        at = {columns.clean_name(name): x for name, x in (at or {}).items()}
        known_names("The formula's fixed part", [*names, *at], self.design.variables)
        if len(set(names)) < len(names):
            raise InputError(f"{listing(names)} names a column twice.")
        values = {
            name: self._values(name, name in names, at.get(name)) for name in self.design.variables
        }
        table = _grid({name: values[name] for name in names})
        weights = self._weights(table, values)

        def means(_: Array, p: Values, __: Any) -> Array:
            eta = weights @ p["beta"]
            origin = p["cutpoints"].mean() if "cutpoints" in p else 0.0
            return eta - origin if scale == "link" else self.from_link(p, eta)

        found = over_draws(
            "marginal_means", means, draws.only(["beta", "sigma", "cutpoints"]), None
        )[0]
        return CellMeans(found, table, self.category_labels if found.ndim > 4 else None)

    def contrasts(
        self, cells: CellMeans, by: Sequence[str], weights: Mapping[str, Any] | Id | None
    ) -> tuple[np.ndarray, list[str]]:
        return _contrasted(cells, by, weights)

    @property
    def category_labels(self) -> np.ndarray | None:
        return None

    def covariate_range(self, name: str) -> np.ndarray | None:
        """Points across a covariate that has many values; None for any other variable."""
        known_names("The formula's fixed part", [name], self.design.variables)
        if self._levels(name) is not None or len(seen := np.unique(self._observed(name))) <= 2:
            return None
        return np.linspace(seen[0], seen[-1], 50)

    def _levels(self, name: str) -> Any:
        factor = self.design.large_factor
        if factor is not None and name == factor.column:
            return factor.levels
        return self.design.encoder.predictors.factors.get(name)

    def _observed(self, name: str) -> np.ndarray:
        return columns.numeric(self.design.variables[name]).to_numpy()[~np.isnan(self.design.y)]

    def _values(self, name: str, is_shown: bool, given: Any) -> list[Any]:
        if given is not None:
            return list(given) if np.ndim(given) else [given]
        if (levels := self._levels(name)) is not None:
            return list(levels)
        observed = self._observed(name)
        if not is_shown:
            family = self.data.get("family")
            return [np.average(observed, weights=family and family.repeats(self.data))]
        if len(distinct := np.unique(observed)) > _MOST_VALUES:
            raise InputError(
                f"{name} is a covariate. Give its values, as in at={{{name!r}: [1, 2]}}."
            )
        return list(distinct)

    def _weights(self, table: "pd.DataFrame", values: dict[str, list[Any]]) -> np.ndarray:
        """Each mean's weights on β. Each term is averaged over a grid of its own variables only."""
        design, factor, shown = self.design, self.design.large_factor, list(table.columns)
        X: Any = 0.0
        for variables, own in design.encoder.predictors.term_variables:
            others = {name: values[name] for name in variables if name not in shown}
            rest = {name: x[:1] for name, x in values.items() if name not in (*shown, *others)}
            grid = _grid({name: values[name] for name in shown} | others | rest)
            encoded = design.encoder(grid)
            X += encoded.reshape(len(table), -1, encoded.shape[1]).mean(1) * np.isin(
                np.arange(encoded.shape[1]), own
            )
        X, shares = self._estimable(X, table), None
        if factor is not None:
            name, size = factor.column, len(factor.levels)
            codes = factor.encode((table if name in shown else _grid({name: values[name]}))[name])
            shares = np.bincount(codes, minlength=size) / len(codes) + np.zeros((len(table), 1))
            shares = 1.0 * (codes[:, None] == np.arange(size)) if name in shown else shares
        return self.coefficient_rows(X, shares)

    def _estimable(self, X: np.ndarray, table: "pd.DataFrame") -> np.ndarray:
        """The kept columns, unless a mean would depend on which aliased ones were dropped."""
        import pandas as pd

        design, kept = self.design, self.design.kept
        if kept is None:
            return X
        whole = design.encoder(pd.DataFrame(design.variables))[~np.isnan(design.y)]
        lengths = np.linalg.norm(whole, axis=0).clip(1e-300)
        whole, scaled = whole / lengths, X / np.where(lengths > 1e-300, lengths, 1)
        aliases = np.linalg.lstsq(whole[:, kept], whole[:, ~kept])[0]
        aliased = np.linalg.norm(whole[:, kept] @ aliases - whole[:, ~kept], axis=0) < 1e-8
        gaps = np.abs(scaled[:, kept] @ aliases - scaled[:, ~kept])[:, aliased]
        if (lost := (gaps > 1e-7 * np.abs(scaled).max()).any(1)).any():
            raise InputError(
                f"The marginal mean of {listing(np.array(CellMeans(X, table, None).labels)[lost])} cannot "
                "be estimated: it depends on which aliased columns were dropped. Choose the levels "
                "that it averages over with at=."
            )
        return X[:, kept]


def _contrasted(cells: CellMeans, by: Sequence[str], weights: Any) -> tuple[np.ndarray, list[str]]:
    """The draws and labels of contrasts among the cells, within each value of `by`."""
    names = [name for name in cells.table.columns if name not in by]
    levels = list(dict.fromkeys(CellMeans(cells.draws, cells.table[names], None).labels))
    if weights is None:
        weights = {f"{b} - {a}": {b: 1, a: -1} for a, b in itertools.combinations(levels, 2)}
    elif not isinstance(weights, Mapping):
        known_names("The reference level", [base := ids.labels("weights", [weights])[0]], levels)
        weights = {f"{level} - {base}": {level: 1, base: -1} for level in levels if level != base}
    if not weights:
        raise InputError(f"There is nothing to contrast: {listing(names)} has one value.")
    matrix = np.array([_contrast(name, given, levels) for name, given in weights.items()])
    draws = cells.draws[0].reshape(-1, len(levels), *cells.draws.shape[2:])
    found = np.einsum("kl,bl...->bk...", matrix, draws).reshape(1, -1, *draws.shape[2:])
    within = [
        f" | {x}" for x in dict.fromkeys(CellMeans(found, cells.table[list(by)], None).labels)
    ]
    return found, [f"{name}{suffix}" for suffix in within or [""] for name in weights]


def _contrast(name: str, given: Any, levels: list[str]) -> np.ndarray:
    if isinstance(given, Mapping):
        keys = [
            ":".join(ids.labels(name, key if isinstance(key, tuple) else [key])) for key in given
        ]
        known_names(f"The contrast {name!r}", keys, levels)
        by_level = dict(zip(keys, given.values(), strict=True))
        given = [by_level.get(level, 0) for level in levels]
    elif np.ndim(given) == 0:
        raise InputError(
            'Contrasts are a dict by name, each with a weight for some levels, as in {"b - a": '
            '{"b": 1, "a": -1}}.'
        )
    return numbers(f"The contrast {name!r}", given, len(levels))


def _grid(values: Mapping[str, Sequence[Any]]) -> "pd.DataFrame":
    import pandas as pd

    if math.prod(map(len, values.values())) > _MOST_ROWS:
        raise InputError(
            f"The levels of {listing(values)} make too many combinations. Choose some with at=."
        )
    return pd.MultiIndex.from_product(values.values(), names=list(values)).to_frame(index=False)
