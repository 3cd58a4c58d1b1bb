"""Fitting one batch of a study, and the rows of its table."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jbayes.errors import InputError, listing
from jbayes.models.exact import Exact
from jbayes.numerics.programs import precision
from jbayes.numerics.threads import release_freed_memory
from jbayes.results import tables
from jbayes.studies.building import build
from jbayes.studies.design import StudyDesign, Task
from jbayes.studies.fitting import Results, by_sampling
from jbayes.studies.records import record_of, sketch_of

if TYPE_CHECKING:
    import pandas as pd

NUMBERS = (*tables.ESTIMATES, "mcse", "ess_bulk", "ess_tail", "r_hat")
SETTINGS = ("chains", "warmup", "draws", "thin", "target_ess", "keep", "device", "dtype")
# Replicates between releases of memory, each of which is paid for in page faults.
_RELEASE_EVERY = 1000


class FittedBatch(NamedTuple):
    table: "pd.DataFrame"
    # The names of its true values.
    names: set[str]
    # What to store beside it, if the study is on disk.
    record: dict[str, Any]


def fit_batch(design: StudyDesign, task: Task) -> FittedBatch:
    if task.replicates.start % _RELEASE_EVERY < len(task.replicates):
        release_freed_memory()
    with precision(np.float64):
        datasets = design.datasets(task.condition, task.replicates)
        # Before the method, which might alter the data.
        simulated = sketch_of(datasets) if design.on_disk else None
        built, sampler = build(design, task.condition, task.method, datasets)
        results = results_of(design, task, built, sampler)
        record = record_of(design, simulated, built, sampler, results.fits) if simulated else {}
        table = table_of(design, task, datasets, results)
    return FittedBatch(table, {name for _, truth in datasets for name in truth}, record)


def results_of(design: StudyDesign, task: Task, built: list[Any], sampler: Any) -> Results:
    if all(isinstance(item, InputError) for item in built):
        # A whole batch that fails is a mistake in the study; a lone replicate may be bad luck.
        if len(built) >= 10:
            raise InputError(f"The method {task.method!r} refused every data set: {built[0]}")
        problems = [str(item) for item in built]
        first = fit_batch(design, Task(task.condition, task.method, range(10))).table
        labels = list(first["parameter"].unique())
        return Results([labels] * len(built), {}, problems, set(range(len(built))), None)
    if any(isinstance(item, Exact) for item in built):
        return _exactly(built)
    return by_sampling(design, task, built, sampler)


def table_of(
    design: StudyDesign, task: Task, datasets: list[Any], results: Results
) -> "pd.DataFrame":
    import pandas as pd

    count, width = len(datasets), len(results.labels[0])
    failed = np.isin(np.arange(count), list(results.failed))
    status = np.where(
        failed, "failed", np.where(np.array(results.problems) != "", "unconverged", "converged")
    )
    table: dict[str, Any] = {
        **task.condition,
        "method": task.method,
        "replicate": np.repeat(task.replicates, width),
        "parameter": [label for labels in results.labels for label in labels],
        "truth": true_values([truth for _, truth in datasets], results.labels, task.method).ravel(),
    }
    for name in NUMBERS:
        table[name] = np.where(
            failed[:, None], np.nan, results.columns.get(name, np.full(width, np.nan))
        ).ravel()
    table |= {"status": np.repeat(status, width), "problem": np.repeat(results.problems, width)}
    for name, statistic in design.statistics.items():
        values = [
            np.nan if failed[i] else _number(name, statistic(results.fits[i], *datasets[i]))
            for i in range(count)
        ]
        table[name] = np.repeat(values, width)
    return pd.DataFrame(table)


def _exactly(built: list[Any]) -> Results:
    failed = {i for i, item in enumerate(built) if isinstance(item, InputError)}
    good = next(item for item in built if isinstance(item, Exact))
    parts = [(good if i in failed else item).table() for i, item in enumerate(built)]
    if any(len(labels) != len(parts[0][0]) for labels, _ in parts):
        raise InputError("The replicates of one condition must all have as many parameters.")
    columns = {name: np.stack([part[name] for _, part in parts]) for name in tables.ESTIMATES}
    problems = [str(item) if i in failed else "" for i, item in enumerate(built)]
    return Results([labels for labels, _ in parts], columns, problems, failed, built)


def true_values(
    truths: list[Mapping[str, Any]], labels: list[list[str]], method: str
) -> np.ndarray:
    """A true value goes by a quantity's name, or by one scalar's label such as "beta[x]"."""
    table, matched = np.full((len(truths), len(labels[0])), np.nan), False
    for row, truth, own in zip(table, truths, map(tuple, labels), strict=True):
        for name, value in truth.items():
            if not (places := _places(name, own)):
                continue
            if np.size(value) != len(places):
                raise InputError(
                    f"truth[{name!r}] has {np.size(value)} values, but the method {method!r} has "
                    f"{listing(own[place] for place in places)}."
                )
            row[places], matched = np.ravel(value), True
    if truths[0] and not matched:
        raise InputError(
            f"truth names {listing(truths[0])}, but the method {method!r} has {listing(labels[0])}."
        )
    return table


@functools.lru_cache(maxsize=64)
def _places(name: str, labels: tuple[str, ...]) -> list[int]:
    return [i for i, label in enumerate(labels) if name in (label, label.partition("[")[0])]


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The statistic {name!r} must return one number, not {value!r}."
        ) from error
