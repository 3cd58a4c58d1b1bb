"""Driving a run to its end, and what it leaves behind."""

import contextlib
import dataclasses
import functools
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike

from jbayes.engine.batch import Batch
from jbayes.engine.executing import signals
from jbayes.engine.executing.progress import Progress
from jbayes.engine.job import REASONS, Job
from jbayes.engine.run import Group, Run, host_arithmetic
from jbayes.engine.run_state import RunState
from jbayes.engine.storing import snapshot as snapshots
from jbayes.engine.storing.checkpoint import Checkpoint
from jbayes.engine.storing.snapshot import Snapshot
from jbayes.errors import InputError, whole_number
from jbayes.model.data import non_finite_entries
from jbayes.numerics.devices import describe_devices
from jbayes.results.advice import SENTENCES
from jbayes.results.draws import Draws
from jbayes.results.running import Moments, Running
from jbayes.results.verdict import Verdict


class Continuation(NamedTuple):
    """What is needed to extend a run. A loaded fit has groups only if it was given its model."""

    groups: Sequence[Group]
    snapshot: Callable[[], Snapshot]


@dataclass(frozen=True)
class Outcome:
    """The finished draws of one data set, or of several that were run alike."""

    draws: Draws
    verdicts: list[Verdict]
    # How the draws were made, as JSON: sampler, seed, device, warm-up and so on.
    about: dict[str, Any] = dataclasses.field(default_factory=dict)
    tuning: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    continuation: Continuation | None = None
    # ArviZ's other groups, if it was loaded from a file that has them.
    exported: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def job(self) -> Job | None:
        groups = self.continuation.groups if self.continuation else ()
        return groups[0].job if groups else None


class Part(NamedTuple):
    # The places of the outcome's data sets in the call.
    places: np.ndarray
    outcome: Outcome


def finish(
    run: Run,
    progress: bool | None,
    began: float,
    checkpoint: Checkpoint | None = None,
    interruptible: bool = True,
) -> list[Part]:
    """After Ctrl-C the draws so far are returned; with none yet, the interrupt passes on.

    With a checkpoint, SIGTERM waits until the run has been saved.
    """
    numbers = [signal.SIGINT] * interruptible + [signal.SIGTERM] * (checkpoint is not None)
    snapshot = functools.partial(snapshots.take, run)
    with contextlib.closing(Progress(progress)) as bar, signals.held(*numbers) as arrived:

        def after_chunk(run: Run) -> bool:
            if checkpoint and checkpoint.is_due and run.has_started and not run.done:
                checkpoint.save(snapshot)
            return bool(arrived)

        was_done = run.done
        run.go(bar, after_chunk)
        if run.done and not run.has_started:
            raise InputError(run.batches[0].findings.failed[0] + run.job.model.faults_in_data())
        if checkpoint and not was_done:
            checkpoint.save(snapshot)
    if signal.SIGTERM in arrived:
        signal.raise_signal(signal.SIGTERM)
    if not run.done and not run.interrupt():
        raise KeyboardInterrupt
    continuation, seconds = Continuation(run.groups, snapshot), time.perf_counter() - began
    with host_arithmetic(run.job.dtype):
        return [
            Part(
                places[rows],
                Outcome(draws, verdicts, about | {"seconds": seconds}, tuning, continuation),
            )
            for batch, places in zip(run.batches, run.places, strict=True)
            for rows, draws, verdicts, about, tuning in _results(batch)
        ]


def extend(outcome: Outcome, draws: int, progress: bool | None) -> list[Part]:
    count, began = whole_number("draws", draws), time.perf_counter() - outcome.about["seconds"]
    assert outcome.continuation is not None and outcome.job is not None
    for group in outcome.continuation.groups:
        group.job.model.require_intact()
    with host_arithmetic(outcome.job.dtype):
        run = snapshots.restore(outcome.continuation.groups, outcome.continuation.snapshot())
        run.extend(count)
    return finish(run, progress, began)


def _results(batch: Batch) -> Iterator[tuple[Any, ...]]:
    """Each cohort's, and then those of the data sets that have no draws."""
    adaptation, missing = batch.chains.adaptation, np.ones(batch.count, bool)
    for cohort in batch.cohorts or ():
        if cohort.state.draws:
            rows = cohort.recorder.rows
            tuning = jax.tree.map(lambda x, rows=rows: x[rows], batch.chains.tuning)
            yield (
                rows,
                *batch.result_of(cohort),
                _about(batch, cohort.state),
                adaptation.describe(tuning),
            )
            missing[rows] = False
    if len(rows := np.flatnonzero(missing)):
        reasons = (
            batch.findings.failed.get(row, SENTENCES["not reached"]) for row in rows.tolist()
        )
        models = (batch.job.models[row] for row in batch.chains.rows[rows])
        verdicts = [
            Verdict({"start": reason + non_finite_entries(model.data)})
            for reason, model in zip(reasons, models, strict=True)
        ]
        yield rows, _no_draws(batch, len(rows)), verdicts, _about(batch, RunState(0)), {}


def _about(batch: Batch, state: RunState) -> dict[str, Any]:
    job = batch.job
    return {
        "sampler": str(job.kernel.sampler),
        "reason": REASONS[job.choice],
        "seed": batch.settings.seed,
        "warmup": state.warmup,
        "thin": state.thin,
        "cut_short_by": state.cut_short_by,
        "device": describe_devices(job.devices),
        "dtype": job.dtype.name,
        "centred": bool(job.back),
        "remarks": job.model.remarks,
    }


def _no_draws(batch: Batch, count: int) -> Draws:
    """NaN throughout, or 0 for an integer."""
    job, settings, chains = batch.job, batch.settings, batch.layout.chains
    length = settings.draws or settings.common_length or 1

    def blank(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        filler = np.array(np.nan if np.dtype(dtype).kind == "f" else 0, dtype)
        return np.broadcast_to(filler, (count, *shape))

    running = {}
    for name, moments in batch.chains.programs.carry.moments.items():
        empty = Running.empty((count, *moments.mean.shape[1:-1]), chains)
        unknown = blank((*empty.shape, empty.cells.mean.shape[-1]), float)
        running[name] = empty.with_batches([(Moments(unknown, unknown), length)])
    return Draws(
        {name: blank((*s.shape, length, chains), s.dtype) for name, s in job.shapes.items()},
        batch.findings.groups,
        running={name: running[name] for name in job.kernel.unstored},
        dims=job.model.dims,
        coords=job.model.coords,
    )
