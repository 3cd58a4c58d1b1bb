"""Driving a run to its end, and what it leaves behind."""

import contextlib
import dataclasses
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jbayes.engine import signals, store
from jbayes.engine.checkpoint import Checkpoint
from jbayes.engine.job import Job, dataset_keys
from jbayes.engine.layout import describe_devices
from jbayes.engine.progress import Progress
from jbayes.engine.run import Run, Snapshot
from jbayes.errors import whole_number
from jbayes.numerics.threads import single_threaded_blas
from jbayes.results.draws import Draws
from jbayes.results.verdict import Verdict


@dataclass(frozen=True)
class Outcome:
    """A finished run, of one data set or many."""

    draws: Draws
    verdicts: list[Verdict]
    # How the draws were made, as JSON: sampler, seed, device, warm-up and so on.
    about: dict[str, Any] = dataclasses.field(default_factory=dict)
    tuning: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    # What it takes to go on.
    job: Job | None = None
    snapshot: Snapshot | None = None


@contextlib.contextmanager
def host_arithmetic() -> Iterator[None]:
    """Starts and tuning meet NaNs and infinities as a matter of course, and deal with them."""
    with np.errstate(all="ignore"), single_threaded_blas():
        yield


def finish(
    job: Job,
    run: Run,
    progress: bool | None,
    began: float,
    checkpoint: Checkpoint | None = None,
    interruptible: bool = True,
) -> Outcome:
    """After Ctrl-C the draws so far are returned; with none yet, the interrupt passes on.

    With a checkpoint, SIGTERM waits until the run has been saved.
    """
    numbers = [signal.SIGINT] * interruptible + [signal.SIGTERM] * (checkpoint is not None)
    with contextlib.closing(Progress(progress)) as bar, signals.held(*numbers) as arrived:

        def after_chunk(run: Run) -> bool:
            if checkpoint and run.course.stage != "done":
                checkpoint.save_if_due(run)
            return bool(arrived)

        was_done = run.course.stage == "done"
        run.go(bar, after_chunk)
        if checkpoint and not was_done:
            checkpoint.save(run)
    if signal.SIGTERM in arrived:
        signal.raise_signal(signal.SIGTERM)
    course = run.course
    if course.stage != "done":
        if course.draws == 0:
            raise KeyboardInterrupt
        course.stage, course.cut_short = "done", "The run was interrupted; extend continues it."
    draws, verdicts = run.result()
    about = {
        "sampler": str(job.kernel.sampler),
        "reason": job.reason,
        "seed": run.plan.seed,
        "warmup": course.warmup,
        "thin": course.thin,
        "device": describe_devices(job.devices),
        "dtype": run.plan.dtype,
        "remarks": job.model.remarks,
        "seconds": time.perf_counter() - began,
    }
    tuning = job.kernel.sampler.describe(run.chains.tuning)
    return Outcome(draws, verdicts, about, tuning, job, run.snapshot())


def extend(outcome: Outcome, draws: int, progress: bool | None) -> Outcome:
    job, snapshot, count = outcome.job, outcome.snapshot, whole_number("draws", draws)
    assert job is not None and snapshot is not None
    began = time.perf_counter() - outcome.about["seconds"]
    with host_arithmetic():
        keys = dataset_keys(outcome.about["seed"], outcome.draws.datasets)
        run = job.resume(snapshot, outcome.draws, keys)
        total = outcome.draws.length + count
        store.require_room(job.shapes, run.layout, total)
        run.plan = dataclasses.replace(
            run.plan, draws=total, target_ess=run.plan.required_ess, max_time=None
        )
        run.course.cut_short, run.course.out_of_budget = "", False
        run.course.draw_more(count)
        return finish(job, run, progress, began)
