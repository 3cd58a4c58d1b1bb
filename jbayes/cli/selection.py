"""Breeding values, the ranking and the trend. What is asked is checked before the model is fitted."""

import argparse
from typing import Any

import numpy as np

from jbayes.cli import files, values
from jbayes.errors import InputError
from jbayes.inputs.tables import write_csv
from jbayes.models.core.cohorts import cohorts_of
from jbayes.models.core.derived import GENOMIC
from jbayes.models.core.genetic_parts import MOST_STORED

_PRINTED = 10


class Selection:
    def __init__(self, options: argparse.Namespace, model: Any, candidates: Any) -> None:
        self._options, self._model, self._candidates = options, model, candidates
        self._ranks = any(
            x is not None for x in (options.ranking, options.index, options.top, candidates)
        )
        self.has_trend = bool(options.trend or options.trend_by or options.trend_base)
        # For `jb.sample`.
        self.keep: list[str] | None = None
        self._points = _points(options, model)
        if not files.asks_for_values(options):
            return
        self._asked = {"effect": options.genetic_effect}
        self._weights = options.index and values.weights(options.index)
        merit = model.merit(options.genetic_effect)
        if self._ranks:
            merit.weights(self._weights)
            count = len(merit.locate("--candidates", candidates))
            if options.top is not None and not 0 < options.top <= count:
                raise InputError(f"--top must be from 1 to the {count:,} candidates.")
        if self.has_trend:
            by = files.cohorts(options, model.table)
            cohorts_of(merit, model.table, by, options.trend_base)
            self._trend = {"by": by, "weights": self._weights, "base": options.trend_base}
        is_large = max(len(part.ids) * len(part.labels) for part in merit.parts) > MOST_STORED
        by_candidates = candidates is not None and merit.is_default
        if options.top and is_large and not by_candidates and options.sampler != "exact":
            raise InputError("With so many animals, --top needs the --candidates.")
        if not is_large and any(part.quantity == GENOMIC for part in merit.parts):
            self.keep = [*model.keep, GENOMIC] if options.top or self.has_trend else None

    def report(self, result: Any) -> None:
        options, model = self._options, self._model
        if options.breeding_values:
            write_csv(model.breeding_values(result, **self._asked), options.breeding_values)
        if self._ranks:
            table = model.selection_index(
                result, self._weights, self._candidates, top=options.top, **self._asked
            )
            shown = table.head(max(_PRINTED, min(options.top or 0, 5 * _PRINTED)))
            _show(f"The best {len(shown)} of {len(table):,}", shown, table, options.ranking)
        if self.has_trend:
            table = model.genetic_trend(result, **self._trend, **self._asked)
            _show("The genetic trend", table, table, options.trend)
        if self._points is not None:
            self._report_curves(result)

    def _report_curves(self, result: Any) -> None:
        import pandas as pd

        model, tables = self._model, {}
        for trait in model.traits or [None]:
            if self._options.sampler != "exact":
                print(
                    f"\n{trait or 'Heritability'}: {model.h2_along(result, self._points, trait=trait)}"
                )
            if self._options.curves:
                tables[trait] = model.breeding_values_along(result, self._points, trait=trait)
        if tables:
            write_csv(
                pd.concat(tables, names=["trait"]) if model.traits else tables[None],
                self._options.curves,
            )

    def plot_trend(self, result: Any) -> Any:
        return self._model.plot_trend(result, **self._trend, **self._asked)


def _points(options: argparse.Namespace, model: Any) -> dict[str, list[float]] | None:
    if options.along is None:
        if options.curves:
            raise InputError("--curves needs the points, as in --along dim=30,150,305.")
        return None
    if not hasattr(model, "curve_weights"):
        raise InputError("--along is for a genetic term with slopes.")
    column, listed = values.named(options.along)
    points = {column: [values.number(each) for each in listed.split(",")]}
    for trait in model.traits or [None]:
        model.curve_weights(points, trait)
    return points


def _show(title: str, shown: Any, table: Any, path: Any) -> None:
    print(f"\n{title}:\n{shown.to_string(float_format=_short, max_rows=100)}")
    if path:
        write_csv(table, path)


def _short(number: float) -> str:
    return np.format_float_positional(number, 4, fractional=False, trim="-")
