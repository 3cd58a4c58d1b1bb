"""Fitting one batch of a study, and the rows of its table."""

import functools
import hashlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jbayes.errors import InputError, listing
from jbayes.inference import identity
from jbayes.model.model import Model
from jbayes.models.exact import Exact
from jbayes.numerics.threads import release_freed_memory
from jbayes.results import tables
from jbayes.studies.design import Condition, Design, Task
from jbayes.studies.fitting import Results, by_sampling, job_of

if TYPE_CHECKING:
    import pandas as pd

NUMBERS = (*tables.ESTIMATES, "mcse", "ess_bulk", "ess_tail", "r_hat")
SETTINGS = ("chains", "warmup", "draws", "thin", "target_ess", "keep", "device", "dtype")
# Replicates between releases of memory, each of which is paid for in page faults.
_RELEASE_EVERY = 1000


def fit_batch(design: Design, task: Task) -> "pd.DataFrame":
    import pandas as pd

    if task.replicates.start % _RELEASE_EVERY < len(task.replicates):
        release_freed_memory()
    datasets = design.datasets(task.condition, task.replicates)
    built, samplers = _built(design, task.condition, task.method, datasets)
    if all(isinstance(item, InputError) for item in built):
        # A whole batch that fails is a mistake in the study; a lone replicate may be bad luck.
        if len(built) >= 10:
            raise InputError(f"The method {task.method!r} refused every data set: {built[0]}")
        problems = [str(item) for item in built]
        labels = list(
            fit_batch(design, Task(task.condition, task.method, range(10)))["parameter"].unique()
        )
        results = Results([labels] * len(built), {}, problems, set(range(len(built))), None)
    elif any(isinstance(item, Exact) for item in built):
        results = _exactly(built)
    else:
        results = by_sampling(design, task, built, samplers[0])

    count, width = len(built), len(results.labels[0])
    failed = np.isin(np.arange(count), list(results.failed))
    status = np.where(
        failed, "failed", np.where(np.array(results.problems) != "", "unconverged", "converged")
    )
    table: dict[str, Any] = {
        **task.condition,
        "method": task.method,
        "replicate": np.repeat(task.replicates, width),
        "parameter": [label for labels in results.labels for label in labels],
        "truth": _truths([truth for _, truth in datasets], results.labels, task.method).ravel(),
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


def fingerprints(design: Design, condition: Condition, method: str) -> dict[str, str]:
    """What a stored cell must share with a study that adds to it. It also tries the method out."""
    datasets = design.datasets(condition, range(10))
    built, samplers = _built(design, condition, method, datasets)
    good = [item for item in built if not isinstance(item, InputError)]
    if not good:
        raise InputError(f"The method {method!r} refused every data set: {built[0]}")
    found = {"simulated data": _rounded_hash(datasets[0])}
    if isinstance(good[0], Exact):
        _require_own_data(method, [item.model for item in good], datasets)
        return found | {"posterior": _rounded_hash(good[0].table()[1])}
    first, second = (identity.fingerprints(job_of(design, [good[i]], samplers[i])) for i in (0, -1))
    if any(first[part] != second[part] for part in first if part != "data"):
        raise InputError(
            f"The method {method!r} builds other code for each data set, so they cannot be fitted "
            "together. Pass the data as jb.Model's data, and let the model's and the sampler's "
            "functions read them from their `data` argument."
        )
    _require_own_data(method, good, datasets)
    return found | first | {"data": _rounded_hash(good[0].data)}


def _require_own_data(method: str, models: list[Model], datasets: list[Any]) -> None:
    fitted = {_rounded_hash(model.data) for model in models}
    simulated = {_rounded_hash(data) for data, _ in datasets}
    if len(fitted) == 1 < len(simulated) == len(models):
        raise InputError(
            f"The method {method!r} fits the same data in every replicate. Build the model from "
            "its first argument."
        )


def _built(
    design: Design, condition: Condition, method: str, datasets: list[Any]
) -> tuple[list[Any], list[Any]]:
    """For each data set a model, its exact posterior or the error that refused it.

    Also the sampler of each that was not refused.
    """
    built, samplers, solvable = [], [], None
    for data, _ in datasets:
        try:
            item = design.methods[method](data, **condition)
            item, sampler = item if isinstance(item, tuple) and len(item) == 2 else (item, None)
            if solvable is None:
                solvable = sampler is None and _has_closed_form(item)
            built.append(item.exact() if solvable else item)
            samplers.append(sampler)
        except InputError as error:
            built.append(error)
        if not isinstance(built[-1], Model | Exact | InputError):
            raise InputError(
                f"The method {method!r} must return a model, or a model and a sampler, "
                f"not {type(built[-1]).__name__}."
            )
    return built, samplers


def _has_closed_form(model: Any) -> bool:
    try:
        return hasattr(model, "exact") and isinstance(model.exact(), Exact)
    except InputError:
        return False


def _exactly(built: list[Any]) -> Results:
    failed = {i for i, item in enumerate(built) if isinstance(item, InputError)}
    good = next(item for item in built if isinstance(item, Exact))
    parts = [(good if i in failed else item).table() for i, item in enumerate(built)]
    if any(len(labels) != len(parts[0][0]) for labels, _ in parts):
        raise InputError("The replicates of one condition must all have as many parameters.")
    columns = {name: np.stack([part[name] for _, part in parts]) for name in tables.ESTIMATES}
    problems = [str(item) if i in failed else "" for i, item in enumerate(built)]
    return Results([labels for labels, _ in parts], columns, problems, failed, built)


def _truths(truths: list[Mapping[str, Any]], labels: list[list[str]], method: str) -> np.ndarray:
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


def _rounded_hash(tree: Any) -> str:
    """Machines of a cluster may differ in the last digits, so two rounded sums stand for an array."""
    arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]
    numbers = [np.abs(a[np.isfinite(a)] * 1.0).ravel() for a in arrays if a.dtype.kind in "biuf"]
    sums = [
        f"{x.size} {x.sum():.6g} {x @ np.arange(x.size):.6g}" for x in numbers if x.sum() > 1e-9
    ]
    return hashlib.sha256(" ".join(sums).encode()).hexdigest()
