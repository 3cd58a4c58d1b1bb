"""Whether a study would make again the batches that its folder holds.

Every stored replicate is simulated again and its model rebuilt. Exact posteriors are compared with
the table, and sampled ones with their batch's record. Only where that cannot tell is a batch refitted.
"""

import dataclasses
import hashlib
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jbayes.errors import InputError
from jbayes.inference import format_1, identity
from jbayes.inference.many import stand_in
from jbayes.model.kept import is_built_in
from jbayes.model.model import Model
from jbayes.numerics.programs import precision
from jbayes.numerics.sketches import Sketch
from jbayes.studies import agreement
from jbayes.studies.archive import Archive
from jbayes.studies.batch import results_of, table_of, true_values
from jbayes.studies.building import build
from jbayes.studies.design import Condition, StudyDesign, Task, digest
from jbayes.studies.fitting import job_of
from jbayes.studies.records import PYTHON, options_of, record_of, sketch_of

if TYPE_CHECKING:
    import pandas as pd


class Stored(NamedTuple):
    """One batch, with all that a worker needs to check it."""

    task: Task
    what: str
    table: "pd.DataFrame"
    record: dict[str, Any] | None
    # The statistics whose code is not known to be the one that filled the table.
    doubtful: list[str]
    # Whether it is its cell's first or last, which are refitted where a record cannot tell.
    at_end: bool
    # The hashes of format 1, for the first batch.
    hashes: dict[str, Any]


def stored_batches(
    archive: Archive,
    design: StudyDesign,
    grid: list[Condition],
    count: int,
    codes: dict[str, Sketch | None],
) -> Iterator[Stored]:
    """Those below `count`, with those of methods and conditions that are now left out."""
    import pandas as pd

    methods, every = defaultdict(list), {digest([condition]): condition for condition in grid}
    for cell in archive.cells():
        methods[key := digest([cell.condition])].append(cell.method)
        every.setdefault(key, {name: cell.condition[name] for name in grid[0]})
    for key, condition in every.items():
        for method in dict.fromkeys([*design.methods, *methods[key]]):
            what = f"The method {method!r} at {condition} in {archive.folder}"
            parts = archive.parts(Task(condition, method, range(0)))
            needed = [replicates for replicates in parts if replicates.start < count]
            for replicates in needed:
                task = Task(condition, method, replicates)
                record, table = archive.record(task), pd.read_parquet(parts[replicates])
                known = (record or {}).get("statistics", {})
                doubtful = [
                    name
                    for name, code in codes.items()
                    if not (code and known.get(name) and code.matches(known[name]))
                ]
                at_end = replicates in (needed[0], needed[-1])
                hashes = archive.about(task) if not (record or replicates.start) else {}
                yield Stored(task, what, table, record, doubtful, at_end, hashes)


def check(design: StudyDesign, stored: Stored) -> dict[str, Any] | None:
    """Refuse unless the design gives this batch. Returns its record, if that needs writing anew."""
    with precision(np.float64):
        return _check(
            design, stored, design.datasets(stored.task.condition, stored.task.replicates)
        )


def _check(design: StudyDesign, stored: Stored, datasets: list[Any]) -> dict[str, Any] | None:
    task, record = stored.task, stored.record
    _require(stored, "true values", _has_truths(stored, datasets))
    simulated = sketch_of(datasets)
    _require(stored, "simulated data", not record or simulated.matches(record["simulated"]))
    if task.method not in design.methods:
        return None
    built, sampler = build(design, task.condition, task.method, datasets)
    sampled = any(isinstance(item, Model) for item in built)
    _require(stored, "sampler", not record or sampled == ("options" in record))
    if sampled and record:
        job = job_of(design, stand_in(built)[0], sampler)
        identity.require_same(record, job, stored.what)
        _require(stored, "labels or refusals", options_of(built).matches(record["options"]))
    elif sampled and "fingerprints" in stored.hashes:
        _check_hashes(design, stored, built, sampler)
    # Another Python compiles every statistic to other code, so a difference is no sign of an edit.
    suspect = record and stored.doubtful and record["python"] == PYTHON
    if not sampled or suspect or (stored.at_end and (stored.doubtful or not record)):
        _refit(design, stored, datasets, built, sampler)
    if record is None:
        return record_of(design, simulated, built, sampler)
    return record | {"python": PYTHON} if stored.doubtful else None


def _refit(
    design: StudyDesign, stored: Stored, datasets: list[Any], built: list[Any], sampler: Any
) -> None:
    design = dataclasses.replace(
        design, statistics={n: design.statistics[n] for n in stored.doubtful}
    )
    task, old = stored.task, stored.table
    new = table_of(design, task, datasets, results_of(design, task, built, sampler))
    _require(stored, "parameters", list(old["parameter"]) == list(new["parameter"]))
    repeated = agreement.is_repeated(old, new)
    if not (repeated or "fingerprints" in (stored.record or {})):
        _require(stored, "posteriors", agreement.is_within_error(old, new))
    if changed := [n for n in stored.doubtful if not agreement.are_close(old[n], new[n])]:
        # A second fit shows how much a statistic moves by chance; another name gives it other draws.
        if not repeated:
            task = dataclasses.replace(task, method=f"{task.method} again")
        again = table_of(design, task, datasets, results_of(design, task, built, sampler))
        for name in changed:
            by_chance = agreement.is_chance(old, new, again, name, repeated)
            _require(stored, f"statistic {name!r}", by_chance)


def _has_truths(stored: Stored, datasets: list[Any]) -> bool:
    labels = stored.table["parameter"].to_numpy().reshape(len(datasets), -1).tolist()
    truths = true_values([truth for _, truth in datasets], labels, stored.task.method)
    return agreement.are_close(stored.table["truth"], truths.ravel())


def _check_hashes(design: StudyDesign, stored: Stored, built: list[Any], sampler: Any) -> None:
    """Format 1's hashes of the first model see some edits that are too small for a refit."""
    model = next(item for item in built if isinstance(item, Model))
    hashes, subject = (
        stored.hashes["fingerprints"],
        identity.Subject.as_run(job_of(design, [model], sampler)),
    )
    _require(
        stored, "sampler", "model's code" in hashes and hashes["sampler"] == str(subject.sampler)
    )
    edited = format_1.is_edited(subject, hashes, stored.hashes["versions"])
    _require(stored, "model's code", not edited)
    # A built-in model may hold the same prior in other arrays today.
    if model.earlier_defaults or not is_built_in(model.log_density):
        same = hashes["data"] == _rounded_hash(model.data)
        _require(stored, "data or the priors", same, model.earlier_defaults)


def _rounded_hash(tree: Any) -> str:
    arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]
    numbers = [np.abs(a[np.isfinite(a)] * 1.0).ravel() for a in arrays if a.dtype.kind in "biuf"]
    sums = [
        f"{x.size} {x.sum():.6g} {x @ np.arange(x.size):.6g}" for x in numbers if x.sum() > 1e-9
    ]
    return hashlib.sha256(" ".join(sums).encode()).hexdigest()


def _require(stored: Stored, part: str, same: bool, advice: str = "") -> None:
    if not same:
        raise InputError(
            f"{stored.what} was made with a difference in the {part}. Undo the edit, or name "
            f"another folder. {advice}".strip()
        )
