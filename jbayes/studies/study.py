"""`study`: simulate, fit with each method, and tabulate; resumable, in shards or on a cluster."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes.engine.executing.progress import Progress
from jbayes.engine.settings import checked_seed
from jbayes.errors import InputError, known_names, listing, whole_number
from jbayes.numerics.programs import precision
from jbayes.studies import batch as batches
from jbayes.studies import resuming
from jbayes.studies.archive import Archive
from jbayes.studies.design import RESERVED, StudyDesign, Task, conditions
from jbayes.studies.fitting import plan_of
from jbayes.studies.records import code_of_statistics
from jbayes.studies.result import Study
from jbayes.studies.trial import Trial

if TYPE_CHECKING:
    import pandas as pd

DEFAULT_BATCH = 250
_IN_FLIGHT = 256


def study(
    simulate: Callable[..., Any],
    methods: Mapping[str, Callable[..., Any]],
    grid: Any = None,
    replicates: int = 1000,
    *,
    seed: Any = None,
    statistics: Mapping[str, Callable[..., Any]] | None = None,
    path: str | os.PathLike[str] | None = None,
    batch: int | None = None,
    shard: tuple[int, int] | None = None,
    client: Any = None,
    progress: bool | None = None,
    **settings: Any,
) -> Study:
    """Run a simulation study. All methods see the same data sets.

    Args:
        simulate: `simulate(key, **condition)` in pure JAX returns `(data, truth)`, where truth is a
            dict of true values by parameter. If the first argument is called `rng`, it gets a NumPy
            generator instead and may be any Python.
        methods: By name, `build(data, **condition)`, which returns a model or `(model, sampler)`.
            A model with a closed form, given no sampler, skips MCMC.
        grid: The conditions: a dict of lists, which are crossed, or a list of dicts.
        replicates: Data sets for each condition.
        seed: A replicate's data depend on this, its condition and its number alone.
        statistics: By name, `statistic(fit, data, truth)`, which returns a number.
        path: A folder to write results to as they come. Run again, only what is missing is done,
            and an edit that would change what is stored is refused.
        batch: Replicates that are fitted together: 250 by default. Draws depend on it.
        shard: `(i, n)` does the i-th of n shares of the work, counting from 0. It needs `path`.
        client: A `dask.distributed.Client` to run the batches on.
        progress: As for `sample`.
        **settings: chains, warmup, draws, thin, target_ess, keep, device and dtype, as for `sample`.
    """
    grid, count = conditions(grid), whole_number("replicates", replicates)
    statistics = dict(statistics or {})
    _check(simulate, methods, statistics, grid[0], settings)
    index, shards = _shard(shard, path, seed)
    archive = None if path is None else Archive(path)
    stored = (archive and archive.manifest()) or {}
    seed = checked_seed(stored.get("seed") if seed is None else seed)
    size = whole_number("batch", stored.get("batch", DEFAULT_BATCH) if batch is None else batch)
    design = StudyDesign(simulate, dict(methods), statistics, seed, settings, archive is not None)
    cells = [Task(condition, method, range(0)) for condition in grid for method in methods]
    # Before a statistic has run, and changed anything that it holds.
    codes = code_of_statistics(design) if archive else {}
    written = {"statistics": {name: code and code.to_json() for name, code in codes.items()}}
    with precision(np.float64):
        trial = Trial(design, grid, count)
    if archive:
        plan = {name: getattr(plan_of(design), name, None) for name in batches.SETTINGS}
        archive.agree(
            plan
            | {
                "keep": settings.get("keep"),
                "seed": seed,
                "batch": size,
                "statistics": list(statistics),
                "factors": sorted(grid[0]),
            }
        )
        found = resuming.stored_batches(archive, design, grid, count, codes)
        checked = _run(resuming.check, design, found, client)
        # Nothing is written until all has passed.
        for task, record in [(old.task, record) for old, record in checked if record]:
            archive.write_record(task, record | written)
        archive.migrate()
        for cell in cells:
            archive.add_cell(cell)

    def outstanding() -> Iterator[tuple[int, Task]]:
        for number, cell in enumerate(cells):
            done = list(archive.parts(cell)) if archive else []
            for replicates in _gaps(done, count, size):
                yield (
                    number + replicates.start // size,
                    Task(cell.condition, cell.method, replicates),
                )

    tasks = [task for number, task in outstanding() if number % shards == index]
    in_memory, finished = {}, 0
    with contextlib.closing(Progress(progress)) as bar:
        for task, (table, names, record) in _run(batches.fit_batch, design, tasks, client):
            trial.require_known(names)
            if archive:
                archive.write(task, table, record | written)
            else:
                in_memory[task.cell, task.replicates] = table
            finished += len(task.replicates)
            bar.show("fits", finished, sum(len(task.replicates) for task in tasks))
    if archive is None:
        ordered = [in_memory[task.cell, task.replicates] for task in tasks]
        return Study(ordered.__iter__, list(grid[0]), list(statistics), seed, 0)
    missing = sum(len(task.replicates) for _, task in outstanding())
    return Study(
        lambda: _read(archive, cells, count), list(grid[0]), list(statistics), seed, missing
    )


def load_study(path: str | os.PathLike[str]) -> Study:
    """Open all that a study's folder holds. It needs none of the study's code."""
    archive = Archive(path)
    manifest = archive.manifest()
    if manifest is None:
        raise InputError(f"There is no study in {archive.folder}.")
    factors = manifest["factors"]
    cells = sorted(archive.cells(), key=lambda c: (*(c.condition[f] for f in factors), c.method))
    parts = [list(archive.parts(cell)) for cell in cells]
    count = max((part.stop for own in parts for part in own), default=0)
    missing = sum(count - sum(map(len, own)) for own in parts)
    return Study(
        lambda: _read(archive, cells, count),
        factors,
        manifest["statistics"],
        manifest["seed"],
        missing,
    )


def _run(
    work: Callable[[StudyDesign, Any], Any], design: StudyDesign, tasks: Iterable[Any], client: Any
) -> Iterator[tuple[Any, Any]]:
    """Each task with its result, as they come."""
    if client is None:
        yield from ((task, work(design, task)) for task in tasks)
        return
    from distributed import as_completed

    # The scheduler gives the batches of a worker that dies to another. Only this process writes.
    waiting, sent, pool = iter(tasks), {}, as_completed()

    def send(count: int) -> None:
        for task in itertools.islice(waiting, count):
            future = client.submit(work, design, task, pure=False)
            sent[future] = task
            pool.add(future)

    try:
        send(_IN_FLIGHT)
        for future in pool:
            yield sent.pop(future), future.result()
            send(1)
    finally:
        client.cancel(list(sent))


def _read(archive: Archive, cells: list[Task], count: int) -> Iterator["pd.DataFrame"]:
    import pandas as pd

    for cell in cells:
        for replicates, path in archive.parts(cell).items():
            if replicates.start < count:
                table = pd.read_parquet(path)
                yield table[table["replicate"] < count]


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


def _check(simulate: Any, methods: Any, statistics: Any, condition: Any, settings: Any) -> None:
    known_names("A setting", settings, batches.SETTINGS)
    if not isinstance(methods, Mapping) or not methods:
        raise InputError('methods must be a dict such as {"flat": build}.')
    for name, function in (("simulate", simulate), *methods.items(), *statistics.items()):
        if not isinstance(name, str) or not callable(function):
            raise InputError(f"{name!r} must be text that names a function, not {function!r}.")
    if clashes := {*RESERVED, *condition} & set(statistics):
        raise InputError(
            f"statistics uses {listing(clashes)}, which is a column already; rename it."
        )
