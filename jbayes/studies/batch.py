"""Fitting one batch of a study, and the rows of its table."""

import functools
import pickle
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jbayes.errors import InputError
from jbayes.numerics.programs import precision
from jbayes.numerics.threads import release_freed_memory
from jbayes.results.diagnostics import Columns
from jbayes.results.draws import row_labels
from jbayes.studies import truths
from jbayes.studies.baselines import require_one_baseline
from jbayes.studies.building import Outputs
from jbayes.studies.design import DIAGNOSTICS, Dataset, StudyDesign, Task, estimate_columns
from jbayes.studies.fitting import Sampling, Summaries
from jbayes.studies.records import record_of, require_reproducible, sketch_of

# Replicates between releases of memory, each of which is paid for in page faults.
_RELEASE_EVERY = 1000
# Where all of a batch fails, the labels of its rows are sought among these replicates.
_FIRST_REPLICATES = range(10), range(10, 100)


class FittedBatch(NamedTuple):
    # The columns of the table, but for the condition and the method.
    table: Columns
    # The names of its true values.
    names: set[str]
    # What to store beside it, if the study is on disk.
    record: dict[str, Any]


def fit_batch(design: StudyDesign, task: Task) -> FittedBatch:
    with precision(np.float64):
        before = _global_generators()
        datasets = design.datasets(task.condition, task.replicates)
        if _global_generators() != before:
            require_reproducible(datasets, design.datasets(task.condition, task.replicates))
        # Before the method, which might alter the data.
        simulated = sketch_of(datasets) if design.on_disk else None
        outputs = Outputs(design, task, datasets)
        require_one_baseline(outputs, [truth for _, truth in datasets])
        if outputs.sampled and task.replicates.start % _RELEASE_EVERY < len(task.replicates):
            release_freed_memory()
        sampling = sampling_of(design, outputs)
        table = table_of(design, task, datasets, outputs, sampling)
        record = record_of(simulated, outputs, sampling) if simulated else {}
    return FittedBatch(table, set().union(*[truth for _, truth in datasets]), record)


def _global_generators() -> bytes:
    """Their states, which show a draw from them in any replicate, however rare."""
    return pickle.dumps((np.random.get_state(), random.getstate()))  # noqa: NPY002


def sampling_of(design: StudyDesign, outputs: Outputs) -> Sampling:
    return Sampling(design, outputs.sampled, outputs.problems, outputs.count)


def table_of(
    design: StudyDesign, task: Task, datasets: list[Dataset], outputs: Outputs, sampling: Sampling
) -> Columns:
    parts = [*sampling.run(task), *without_sampling(outputs, design.level)]
    known = [truth for _, truth in datasets]
    errors = {p: why for p, why in outputs.problems.items() if p not in sampling.refused}
    if errors := errors | sampling.unstarted:
        parts += _of_failures(design, task, known, errors, parts)
    failed, problems = np.zeros(len(datasets), bool), np.full(len(datasets), "", object)
    for part in parts:
        failed[list(part.failed)], problems[list(part.problems)] = (
            True,
            list(part.problems.values()),
        )
    status = np.array(["converged", "unconverged", "failed"], object)[(problems != "") * 1 + failed]
    places = np.concatenate([np.repeat(part.places, len(part.labels)) for part in parts])
    order = np.argsort(places, kind="stable")
    places = places[order]

    def joined(arrays: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([array.ravel() for array in arrays])[order]

    labels = [np.tile(np.array(part.labels, object), len(part.places)) for part in parts]
    table = {"replicate": places + task.replicates.start, "parameter": joined(labels)}
    table["truth"] = truths.by_row(known, places, table["parameter"], failed, task.method)
    tested = any("p_value" in part.columns for part in parts)
    if tested and "p_value" in {*design.statistics, *task.condition}:
        raise InputError(f"The method {task.method!r} gives the column p_value; rename your own.")
    for name in (*estimate_columns(design.level), *["p_value"] * tested, *DIAGNOSTICS):
        found = [p.columns.get(name) for p in parts]
        blank = (np.full(len(p.places) * len(p.labels), np.nan) for p in parts)
        column = joined([other if x is None else x for x, other in zip(found, blank, strict=True)])
        table[name] = np.where(failed[places], np.nan, column)
    table |= {"status": status[places], "problem": problems[places]}
    values = np.full((len(design.statistics), len(datasets)), np.nan)
    fit_at = {place: part.fit_at for part in parts for place in part.places} if len(values) else {}
    for row, (name, statistic) in zip(values, design.statistics.items(), strict=True):
        for place in np.flatnonzero(~failed).tolist():
            row[place] = _number(name, statistic(fit_at[place](place), *datasets[place]))
        table[name] = row[places]
    return table


def without_sampling(outputs: Outputs, level: float) -> Iterator[Summaries]:
    """Those of the closed forms and of the methods' own estimates."""
    for stack, members in outputs.stacked.items():
        labels, columns = stack.table(level)
        chosen = {name: column[list(members.values())] for name, column in columns.items()}
        fit_at = functools.cache(lambda p, s=stack, at=members: s.model(at[p]).exact())
        yield Summaries(list(members), labels, chosen, fit_at)
    tables = {place: exact.table(prob=level) for place, exact in outputs.exact.items()}
    for names, places in _by_labels({p: table[0] for p, table in tables.items()}).items():
        columns = {n: np.array([tables[p][1][n] for p in places]) for n in tables[places[0]][1]}
        yield Summaries(places, names, columns, outputs.exact.__getitem__)
    found = outputs.reported
    for names, places in _by_labels({p: own.labels for p, own in found.items()}).items():
        value, se, lower, upper, p_value = np.array([found[p].numbers.T for p in places]).swapaxes(
            0, 1
        )
        columns = dict(zip(estimate_columns(level), (value, se, lower, value, upper), strict=True))
        columns |= {} if np.isnan(p_value).all() else {"p_value": p_value}
        problems = {
            p: "The method says that it did not converge." for p in places if not found[p].converged
        }
        yield Summaries(places, names, columns, lambda p: found[p].returned, problems)


def _by_labels(labels: Mapping[int, Sequence[str]]) -> dict[tuple[str, ...], list[int]]:
    groups: dict[tuple[str, ...], list[int]] = {}
    for place in sorted(labels):
        groups.setdefault(tuple(labels[place]), []).append(place)
    return groups


def _of_failures(
    design: StudyDesign,
    task: Task,
    known: list[Mapping[str, Any]],
    errors: dict[int, str],
    parts: list[Summaries],
) -> list[Summaries]:
    """A failed replicate has the rows of the first good one that suits its true values."""
    choices = [part.labels for part in sorted(parts, key=lambda part: min(part.places))]
    for replicates in () if choices else _FIRST_REPLICATES:
        other = Task(task.condition, task.method, replicates)
        outputs = Outputs(design, other, design.datasets(task.condition, replicates))
        if choices := list(labels_of(design, outputs).values()):
            break
    labels = {place: truths.labels_for(known[place], choices) for place in errors}
    return [
        Summaries(places, names, {}, lambda _: None, {p: errors[p] for p in places}, places)
        for names, places in _by_labels(labels).items()
    ]


def labels_of(design: StudyDesign, outputs: Outputs) -> dict[int, Sequence[str]]:
    """By place, the rows that each replicate will have, without sampling any."""
    found = {
        p: part.labels for part in without_sampling(outputs, design.level) for p in part.places
    }
    for models, _ in outputs.sampled:
        first = next(iter(models.values()))
        derived = first.traced_derived()
        shapes = first.space.shapes() | (derived.program.results if derived else {})
        for place, model in models.items():
            rows = (
                row_labels(n, like.shape, model.dims, model.coords) for n, like in shapes.items()
            )
            found[place] = [label for own in rows for label in own]
    return dict(sorted(found.items()))


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The statistic {name!r} must return one number, not {value!r}."
        ) from error
