"""Trying out a study's methods and true values, before any long work."""

import difflib
import warnings
from collections.abc import Iterable
from types import CodeType
from typing import Any

from jbayes.errors import InputError, listing
from jbayes.numerics import reach
from jbayes.numerics.tracing import fingerprint
from jbayes.studies.batch import labels_of
from jbayes.studies.building import Outputs, described
from jbayes.studies.design import Condition, Dataset, StudyDesign, Task, digest
from jbayes.studies.records import require_reproducible
from jbayes.studies.truths import by_label, quantity_of

# A later stretch is looked at only while something is in doubt.
_STRETCHES = (range(10), range(10, 100), range(100, 1000))


class Trial:
    """Every method on the first replicates of every condition."""

    def __init__(self, design: StudyDesign, grid: list[Condition], count: int) -> None:
        self._design, self._grid, self._count = design, grid, count
        self._names, self._labels = set[str](), set[str]()
        # By condition, replicate and label: a true value, and the method that first had it.
        self._truths: dict[tuple[bytes, int, str], tuple[str, float]] = {}
        names, errors = set[str](), {method: list[Any]() for method in design.methods}
        for condition in grid:
            datasets = design.datasets(condition, _STRETCHES[0])
            require_reproducible(datasets, design.datasets(condition, _STRETCHES[0]))
            names.update(*(truth for _, truth in datasets))
            for method in design.methods:
                errors[method].append((condition, self._try(condition, method, datasets)))
            self._truths.clear()
        for method, found in errors.items():
            _report(method, found)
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
        quantities, own = {quantity_of(label) for label in self._labels}, quantity_of(name)
        if name in self._labels or name in quantities:
            return []
        lacking = [x for x in sorted(self._labels) if self._names.isdisjoint((x, quantity_of(x)))]
        if own in quantities:
            return [label for label in lacking if quantity_of(label) == own]
        return list(dict.fromkeys(map(quantity_of, lacking)))

    def _try(self, condition: Condition, method: str, datasets: list[Dataset]) -> Exception | None:
        """Returns the first error, if the method fails on every data set that it is tried on."""
        fitted, simulated, first = set[str](), set[str](), None
        for replicates in _STRETCHES:
            if replicates.start:
                datasets = self._design.datasets(condition, replicates)
            outputs = self._outputs(Task(condition, method, replicates), datasets)
            first = first or next(iter(outputs.errors.values()), None)
            if len(outputs.errors) == len(datasets) and not fitted and replicates.start:
                return first
            # An estimator may rightly give the same value for all.
            if outputs.reported:
                return None
            for place, model in outputs.models():
                fitted.add(fingerprint(model.data))
                if len(fitted) > 1:
                    return None
                simulated.add(fingerprint(reach.contents(datasets[place][0])))
        if len(simulated) > 1:
            raise InputError(
                f"The method {method!r} fits the same data in every replicate. Build the model from "
                "its first argument."
            )
        return None

    def _look_at(self, replicates: range) -> None:
        for condition in self._grid:
            datasets = self._design.datasets(condition, replicates)
            for method in self._design.methods:
                self._outputs(Task(condition, method, replicates), datasets)

    def _outputs(self, task: Task, datasets: list[Dataset]) -> Outputs:
        """Also notes their labels, and the true value that each gets."""
        outputs, condition = Outputs(self._design, task, datasets), digest([task.condition])
        for place, labels in labels_of(self._design, outputs).items():
            self._labels.update(labels)
            for label, value in by_label(datasets[place][1], labels, task.method).items():
                key = condition, task.replicates[place], label
                other, known = self._truths.setdefault(key, (task.method, value))
                if other != task.method and abs(value - known) > 1e-8 * abs(known):
                    raise InputError(
                        f"The methods {other!r} and {task.method!r} have {label} in different places, "
                        f"so it would be {known:g} for one and {value:g} for the other. Give each "
                        f'true value by its label, as in {{"{label}": {known:g}}}.'
                    )
        # A sampler's latent variables are in the table if they are kept.
        for models, _ in outputs.sampled:
            keep = self._design.settings.get("keep") or next(iter(models.values())).keep or ()
            kept = {keep} if isinstance(keep, str) else set(keep)
            self._labels |= kept - set(map(quantity_of, self._labels))
        return outputs


def _report(method: str, errors: list[tuple[Condition, Exception | None]]) -> None:
    """A method that always fails is a mistake. In some conditions alone, that may be a finding."""
    failures = [(condition, error) for condition, error in errors if error is not None]
    if len(failures) == len(errors):
        error = failures[0][1]
        raise InputError(
            f"The method {method!r} refused every data set: {described(error)}"
        ) from error
    for condition, error in failures:
        warnings.warn(
            f"The method {method!r} failed on each of the first {_STRETCHES[1].stop} data sets at "
            f"{condition}: {described(error)}",
            stacklevel=4,
        )
