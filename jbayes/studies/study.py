"""`study`: simulate, fit with each method, and tabulate; resumable, in shards or on a cluster."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jbayes.engine.executing.progress import Progress
from jbayes.engine.settings import checked_seed
from jbayes.errors import InputError, known_names, listing, number_between, whole_number
from jbayes.numerics.programs import precision
from jbayes.results.diagnostics import Columns
from jbayes.studies import batch as batches
from jbayes.studies import resuming
from jbayes.studies.archive import Archive
from jbayes.studies.design import (
    DEFAULT_LEVEL,
    RESERVED,
    Dataset,
    StudyDesign,
    Task,
    conditions,
    estimate_columns,
)
from jbayes.studies.dispatch import run_tasks
from jbayes.studies.fitting import plan_of
from jbayes.studies.records import Codes
from jbayes.studies.result import Study
from jbayes.studies.trial import Trial

DEFAULT_BATCH = 250
SETTINGS = ("chains", "warmup", "draws", "thin", "target_ess", "keep", "judge", "device", "dtype")


def study(
    simulate: Callable[..., Dataset],
    methods: Mapping[str, Callable[..., Any]],
    grid: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    replicates: int = 1000,
    *,
    seed: Any = None,
    statistics: Mapping[str, Callable[..., float]] | None = None,
    level: float | None = None,
    path: str | os.PathLike[str] | None = None,
    batch: int | None = None,
    shard: tuple[int, int] | None = None,
    client: Any = None,
    max_time: float | None = None,
    max_fit_time: float | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> Study:
    """Run a simulation study: simulate data sets, apply each method to all, and tabulate.

    Args:
        simulate: `simulate(key, **condition)` in pure JAX returns `(data, truth)`, where truth is a
            dict of true values by parameter. If the first argument is called `rng`, it gets a NumPy
            generator instead and may be any Python; sizes may then vary between replicates.
        methods: By name, `method(data, **condition)`. It returns a model, `(model, sampler)`, a dict
            of `Estimates` by parameter, or a statsmodels fit. A model with a closed form, given no
            sampler, skips MCMC. If it raises an error, that replicate's fit has failed. A parameter
            `level` gets the study's level, and `rng` a NumPy generator, if they have no default.
        grid: The conditions: a dict of lists, which are crossed, or a list of dicts.
        replicates: Data sets for each condition.
        seed: A replicate's data depend on this, its condition and its number alone.
        statistics: By name, `statistic(fit, data, truth)`, which returns a number.
        level: The probability of every interval, 0.95 by default. Tests have the size 1 − level.
        path: A folder to write results to as they come. Run again, only what is missing is done,
            and an edit that would change what is stored is refused.
        batch: Replicates that are fitted together: 250 by default. Draws depend on it.
        shard: `(i, n)` does the i-th of n shares of the work, counting from 0. It needs `path`.
        client: A `dask.distributed.Client` to run the batches on.
        max_time: Seconds after which no further batch begins. `Study.missing` counts what is left.
        max_fit_time: Seconds of MCMC for each fit, pooled over those that run together. Fits that
            it cuts short are judged as they stand, so results then depend on the machine.
        progress: As for `sample`.
        **settings: chains, warmup, draws, thin, target_ess, keep, judge, device and dtype, as for
            `sample`.

    Example:
        >>> import jbayes as jb
        >>> def simulate(rng, n):
        ...     x = rng.normal(size=n)
        ...     return {"x": x, "y": 2 * x + rng.normal(size=n)}, {"beta[x]": 2}
        >>> methods = {"Jeffreys": lambda data, n: jb.models.linear("y ~ x", data)}
        >>> study = jb.study(simulate, methods, {"n": [10, 40]}, replicates=100, seed=1)
        >>> study.summary().query("fits == 'all'")["rmse"].round(1).tolist()
        [0.4, 0.2]
    """
    deadline = time.monotonic() + (
        math.inf if max_time is None else number_between("max_time", max_time)
    )
    every, count = conditions(grid), whole_number("replicates", replicates)
    statistics = dict(statistics or {})
    index, shards = _shard(shard, path, seed)
    archive = None if path is None else Archive(path)
    stored = (archive and archive.manifest()) or {}
    seed = checked_seed(stored.get("seed") if seed is None else seed)
    size = whole_number("batch", stored.get("batch", DEFAULT_BATCH) if batch is None else batch)
    level = number_between(
        "level", stored.get("level", DEFAULT_LEVEL) if level is None else level, 0, 1
    )
    _check(simulate, methods, statistics, every[0], settings, level)
    if max_fit_time is not None:
        settings["max_fit_time"] = number_between("max_fit_time", max_fit_time)
    design = StudyDesign(simulate, dict(methods), statistics, seed, settings, bool(archive), level)
    cells = [Task(condition, method, range(0)) for condition in every for method in methods]
    plan, codes = plan_of(design), archive and Codes(design)
    with precision(np.float64):
        trial = Trial(design, every, count)
    if archive and codes:
        fixed = {name: getattr(plan, name, None) for name in SETTINGS}
        fixed |= {name: settings.get(name) for name in ("keep", "max_fit_time")}
        fixed |= {"seed": seed, "batch": size, "level": level, "statistics": list(statistics)}
        archive.agree(fixed | {"factors": sorted(every[0])})
        found = resuming.stored_batches(archive, design, every, count, codes)
        checked = run_tasks(resuming.check, design, found, client)
        # Nothing is written until all has passed.
        for task, record in [(old.task, record) for old, record in checked if record]:
            archive.write_record(task, codes.added_to(record, task.method))
        archive.migrate()
        for cell in cells:
            archive.add_cell(cell)

    def outstanding() -> Iterator[tuple[int, Task]]:
        for number, cell in enumerate(cells):
            done = list(archive.parts(cell)) if archive else []
            for replicates in _gaps(done, count, size):
                yield number + replicates.start // size, replace(cell, replicates=replicates)

    tasks = [task for number, task in outstanding() if number % shards == index]
    if max_time is not None and not archive:
        # What there is time for is then spread over all conditions and methods.
        tasks.sort(key=lambda task: task.replicates.start)
    in_memory, finished = {cell.cell: dict[int, Columns]() for cell in cells}, 0
    total = sum(len(task.replicates) for task in tasks)
    with contextlib.closing(Progress(progress)) as bar:
        for task, (table, names, record) in run_tasks(
            batches.fit_batch, design, tasks, client, deadline
        ):
            trial.require_known(names)
            if archive and codes:
                archive.write(task, table, codes.added_to(record, task.method))
            else:
                in_memory[task.cell][task.replicates.start] = table
            finished += len(task.replicates)
            bar.show("fits", finished, total)
    if archive:
        readers = [functools.partial(archive.batches, cell, count) for cell in cells]
        missing = sum(len(task.replicates) for _, task in outstanding())
    else:
        ordered = ([own[first] for first in sorted(own)] for own in in_memory.values())
        readers, missing = [functools.partial(iter, own) for own in ordered], total - finished
    results = list(zip(cells, readers, strict=True))
    return Study(results, list(every[0]), list(statistics), seed, missing, level)


def load_study(path: str | os.PathLike[str]) -> Study:
    """Open all that a study's folder holds. It needs none of the study's code.

    Example:
        >>> import jbayes as jb
        >>> import tempfile
        >>> def simulate(rng):
        ...     return rng.normal(size=5), {"mu": 0}
        >>> with tempfile.TemporaryDirectory() as path:
        ...     _ = jb.study(simulate, {"mean": lambda y: {"mu": y.mean()}}, None, 20, path=path)
        ...     len(jb.load_study(path).table)
        20
    """
    archive = Archive(path)
    manifest = archive.manifest()
    if manifest is None:
        raise InputError(f"There is no study in {archive.folder}.")
    factors = manifest["factors"]
    cells = sorted(archive.cells(), key=lambda c: (*(c.condition[f] for f in factors), c.method))
    parts = [list(archive.parts(cell)) for cell in cells]
    count = max((part.stop for own in parts for part in own), default=0)
    missing = sum(count - sum(map(len, own)) for own in parts)
    results = [(cell, functools.partial(archive.batches, cell, count)) for cell in cells]
    return Study(
        results, factors, manifest["statistics"], manifest["seed"], missing, manifest["level"]
    )


def _gaps(done: list[range], count: int, size: int) -> Iterator[range]:
    """The replicates below `count` that are not done, cut at multiples of `size`."""
    reached = 0
    for part in (*done, range(count, count)):
        while reached < min(part.start, count):
            stop = min((reached // size + 1) * size, part.start, count)
            yield range(reached, stop)
            reached = stop
        reached = max(reached, part.stop)


def _shard(shard: Any, path: Any, seed: Any) -> tuple[int, int]:
    if shard is None:
        return 0, 1
    if path is None or seed is None:
        raise InputError("shard needs a path and a seed that all shards share.")
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise InputError(f"shard must be (i, n), not {shard!r}.")
    index, count = whole_number("shard[0]", shard[0], 0), whole_number("shard[1]", shard[1])
    if index >= count:
        raise InputError(f"shard counts from 0, so its first number must be below {count}.")
    return index, count


def _check(
    simulate: Any, methods: Any, statistics: Any, condition: Any, settings: Any, level: float
) -> None:
    known_names("A setting", settings, SETTINGS)
    if not isinstance(methods, Mapping) or not methods:
        raise InputError('methods must be a dict such as {"flat": build}.')
    for name, function in (("simulate", simulate), *methods.items(), *statistics.items()):
        if not isinstance(name, str) or not callable(function):
            raise InputError(f"{name!r} must be text that names a function, not {function!r}.")
    if clashes := {*estimate_columns(level)} & set(condition):
        raise InputError(
            f"grid uses {listing(clashes)}, which is a column of the results; rename it."
        )
    if clashes := {*RESERVED, *estimate_columns(level), *condition} & set(statistics):
        raise InputError(
            f"statistics uses {listing(clashes)}, which is a column already; rename it."
        )
