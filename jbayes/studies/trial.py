"""Trying out a study's methods and true values, before any long work."""

import difflib
from collections.abc import Iterable
from types import CodeType
from typing import Any

from jbayes.errors import InputError, listing
from jbayes.model.model import Model
from jbayes.models.exact import Exact
from jbayes.numerics import reach
from jbayes.numerics.tracing import fingerprint
from jbayes.results.draws import row_labels
from jbayes.studies.building import build
from jbayes.studies.design import Condition, StudyDesign

# A later stretch is looked at only while something is in doubt.
_STRETCHES = (range(10), range(10, 100), range(100, 1000))


class Trial:
    """Every method on the first replicates of every condition."""

    def __init__(self, design: StudyDesign, grid: list[Condition], count: int) -> None:
        self._design, self._grid, self._count = design, grid, count
        self._names, self._labels = set[str](), set[str]()
        names: set[str] = set()
        for condition in grid:
            datasets = design.datasets(condition, _STRETCHES[0])
            names.update(*(truth for _, truth in datasets))
            for method in design.methods:
                self._try(condition, method, datasets)
        self.require_known(names)

    def require_known(self, names: Iterable[str]) -> None:
        """Refuse a true value's name that may be a misspelling, which would leave a parameter out.

        A name may belong to one method alone, to a level that few data sets have, or to a statistic.
        """
        new = set(names) - self._names
        self._names |= new
        doubtful = [name for name in sorted(new, key=str) if self._candidates(name)]
        if not doubtful:
            return
        doubtful = [name for name in doubtful if name not in self._words_of_statistics()]
        for name in doubtful:
            for replicates in _STRETCHES[1:] if "[" in str(name) else ():
                if replicates.start < self._count and self._candidates(name):
                    self._look_at(replicates)
            if candidates := self._candidates(name):
                nearest = difflib.get_close_matches(str(name), candidates, n=1)
                hint = f"Did you mean {nearest[0]!r}?" if nearest else ""
                raise InputError(
                    f"truth names {name!r}, which no method estimates, and has no value for "
                    f"{listing(candidates)}. Correct the name, or leave it out. {hint}".strip()
                )

    def _words_of_statistics(self) -> set[str]:
        found = list(reach.reachable(list(self._design.statistics.values())))
        found += [x for code in found if type(code) is CodeType for x in reach.constants_in(code)]
        return {word for word in found if type(word) is str}

    def _candidates(self, name: str) -> list[str]:
        """The quantities with no true value that an unknown name may have been meant for."""
        quantities, own = {_quantity(label) for label in self._labels}, _quantity(name)
        if name in self._labels or name in quantities:
            return []
        lacking = [x for x in sorted(self._labels) if self._names.isdisjoint((x, _quantity(x)))]
        if own in quantities:
            return [label for label in lacking if _quantity(label) == own]
        return list(dict.fromkeys(map(_quantity, lacking)))

    def _try(self, condition: Condition, method: str, datasets: list[Any]) -> None:
        fitted, simulated = set[str](), set[str]()
        for replicates in _STRETCHES:
            if replicates.start:
                datasets = self._design.datasets(condition, replicates)
            built = build(self._design, condition, method, datasets)[0]
            pairs = zip(built, datasets, strict=True)
            good = [(x, data) for x, (data, _) in pairs if not isinstance(x, InputError)]
            if not good and not fitted:
                raise InputError(f"The method {method!r} refused every data set: {built[0]}")
            self._labels |= self._labels_of([item for item, _ in good])
            for item, data in good:
                fitted.add(fingerprint((item.model if isinstance(item, Exact) else item).data))
                if len(fitted) > 1:
                    return
                simulated.add(fingerprint(reach.contents(data)))
        if len(simulated) > 1:
            raise InputError(
                f"The method {method!r} fits the same data in every replicate. Build the model from "
                "its first argument."
            )

    def _look_at(self, replicates: range) -> None:
        for condition in self._grid:
            datasets = self._design.datasets(condition, replicates)
            for method in self._design.methods:
                self._labels |= self._labels_of(build(self._design, condition, method, datasets)[0])

    def _labels_of(self, built: list[Any]) -> set[str]:
        labels = {label for item in built if isinstance(item, Exact) for label in item.table()[0]}
        if models := [item for item in built if isinstance(item, Model)]:
            derived = models[0].traced_derived()
            shapes = models[0].space.shapes() | (derived.program.results if derived else {})
            # A sampler's latent variables are in the table if they are kept.
            keep = self._design.settings.get("keep") or models[0].keep or ()
            labels.update(
                {keep} - set(shapes) if isinstance(keep, str) else set(keep) - set(shapes)
            )
            for model in models if models[0].coords else models[:1]:
                for name, like in shapes.items():
                    labels.update(row_labels(name, like.shape, model.dims, model.coords))
        return labels


def _quantity(label: str) -> str:
    return str(label).partition("[")[0]
