"""Whether a study would make again the batches that its folder holds.

Every stored replicate is simulated again and its model rebuilt. Exact posteriors are compared with
the table, sampled ones with their batch's record, and an estimator with the record of its code. Only
where that cannot tell is a batch refitted.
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
from jbayes.model.kept import is_built_in
from jbayes.numerics.programs import precision
from jbayes.results.diagnostics import Columns
from jbayes.studies import truths
from jbayes.studies.agreement import Agreement, are_close, is_chance
from jbayes.studies.archive import Archive, as_frame, read_table
from jbayes.studies.batch import sampling_of, table_of
from jbayes.studies.building import Outputs
from jbayes.studies.design import Condition, Dataset, StudyDesign, Task, digest
from jbayes.studies.fitting import Alike, job_of
from jbayes.studies.records import PYTHON, Codes, options_of, record_of, sketch_of

if TYPE_CHECKING:
    import pandas as pd


class Stored(NamedTuple):
    """One batch, with all that a worker needs to check it."""

    task: Task
    what: str
    table: Columns
    record: dict[str, Any] | None
    # The statistics whose code is not known to be the one that filled the table.
    doubtful: list[str]
    # Whether it holds a method's own estimates, from code that has not changed.
    is_known_estimator: bool
    # Whether it is its cell's first or last, which are refitted where a record cannot tell.
    at_end: bool
    # The hashes of format 1, for the first batch.
    hashes: dict[str, Any]


def stored_batches(
    archive: Archive,
    design: StudyDesign,
    grid: list[Condition],
    count: int,
    codes: Codes,
) -> Iterator[Stored]:
    """Those below `count`, with those of methods and conditions that are now left out."""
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
                record, table = archive.record(task), read_table(parts[replicates], task)
                known = codes.doubtful(record or {}), codes.knows_estimator(method, record or {})
                at_end = replicates in (needed[0], needed[-1])
                hashes = archive.about(task) if not (record or replicates.start) else {}
                yield Stored(task, what, table, record, *known, at_end, hashes)


def check(design: StudyDesign, stored: Stored) -> dict[str, Any] | None:
    """Refuse unless the design gives this batch. Returns its record, if that needs writing anew."""
    with precision(np.float64):
        return _check(
            design, stored, design.datasets(stored.task.condition, stored.task.replicates)
        )


def _check(design: StudyDesign, stored: Stored, datasets: list[Dataset]) -> dict[str, Any] | None:
    task, record = stored.task, stored.record
    _require(stored, "true values", _has_truths(stored, datasets))
    simulated = sketch_of(datasets)
    _require(stored, "simulated data", not record or simulated.matches(record["simulated"]))
    if task.method not in design.methods or (stored.is_known_estimator and not stored.doubtful):
        return None
    outputs = Outputs(design, task, datasets)
    sampling = sampling_of(design, outputs)
    jobs, solved = sampling.jobs, outputs.exact or outputs.stacked or outputs.reported
    _require(stored, "sampler", not record or bool(jobs) == ("options" in record))
    if jobs and record:
        identities = [record, *record.get("other shapes", ())]
        _require(stored, "shapes of the models' data", len(identities) == len(jobs))
        for own, job in zip(identities, jobs, strict=True):
            identity.require_same(own, job, stored.what)
        _require(stored, "labels or refusals", options_of(outputs).matches(record["options"]))
    elif jobs and "fingerprints" in stored.hashes:
        _check_hashes(design, stored, outputs.sampled[0])
    # Another Python compiles every statistic to other code, so a difference is no sign of an edit.
    suspect = record and stored.doubtful and record["python"] == PYTHON
    if solved or not jobs or suspect or (stored.at_end and (stored.doubtful or not record)):
        _refit(design, stored, datasets, outputs)
    if record is None:
        return record_of(simulated, outputs, sampling)
    is_new = stored.doubtful or (outputs.reported and not stored.is_known_estimator)
    return record | {"python": PYTHON} if is_new else None


def _refit(design: StudyDesign, stored: Stored, datasets: list[Dataset], outputs: Outputs) -> None:
    users = [*design.statistics, *stored.task.condition]
    design = dataclasses.replace(
        design, statistics={n: design.statistics[n] for n in stored.doubtful}
    )

    def fitted(task: Task) -> "pd.DataFrame":
        table = table_of(design, task, datasets, outputs, sampling_of(design, outputs))
        return as_frame(stored.task, table)

    task, old, new = stored.task, as_frame(stored.task, stored.table), fitted(stored.task)
    same = all(list(old[name]) == list(new[name]) for name in ("replicate", "parameter"))
    _require(stored, "parameters", same)
    tables = (table.drop(columns=users, errors="ignore") for table in (old, new))
    agreement = Agreement(next(tables), next(tables), design.level, bool(outputs.reported))
    sampled = np.isin(
        old["replicate"] - task.replicates.start, [p for g in outputs.sampled for p in g.models]
    )
    unsampled = ~sampled & (new["status"] != "failed").to_numpy() if sampled.any() else ~sampled
    _require(
        stored, "estimates" if outputs.reported else "posteriors", agreement.is_repeated(unsampled)
    )
    repeated = agreement.is_repeated()
    if not (repeated or "fingerprints" in (stored.record or {})):
        _require(stored, "posteriors", agreement.is_within_error())
    if changed := [n for n in stored.doubtful if not are_close(old[n], new[n])]:
        # A second fit shows how much a statistic moves by chance; another name gives it other draws.
        again = fitted(
            task if repeated else dataclasses.replace(task, method=f"{task.method} again")
        )
        for name in changed:
            _require(stored, f"statistic {name!r}", is_chance(old, new, again, name, repeated))


def _has_truths(stored: Stored, datasets: list[Dataset]) -> bool:
    table, known = stored.table, [truth for _, truth in datasets]
    places, failed = table["replicate"] - stored.task.replicates.start, table["status"] == "failed"
    found = truths.by_row(known, places, table["parameter"], failed, stored.task.method)
    return are_close(table["truth"], found)


def _check_hashes(design: StudyDesign, stored: Stored, group: Alike) -> None:
    """Format 1's hashes of the first model see some edits that are too small for a refit."""
    model, sampler = group.models[min(group.models)], group.sampler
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
