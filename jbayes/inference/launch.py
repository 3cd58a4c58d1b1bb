"""Starting a run, or picking up the one that a checkpoint holds."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from jbayes.engine.checkpoint import Checkpoint
from jbayes.engine.job import Job, dataset_keys
from jbayes.engine.layout import find_devices
from jbayes.engine.plan import Plan
from jbayes.engine.run import Run
from jbayes.errors import InputError
from jbayes.inference import identity
from jbayes.inference.outcome import Outcome, finish, host_arithmetic
from jbayes.model.model import Model

# Left out of a later call, these are inherited. Only max_time may differ.
_INHERITED = ("seed", "chains")


class Options(NamedTuple):
    """The arguments of `sample` that are not part of the plan."""

    init: Any
    keep: Any
    device: Any
    progress: bool | None
    checkpoint: str | os.PathLike[str] | None
    seed_given: bool


def run_to_the_end(
    models: Sequence[Model],
    sampler: Any,
    plan: Plan,
    options: Options,
    refused: dict[int, str] | None = None,
) -> Outcome:
    began = time.perf_counter()
    job = Job.prepare(models, sampler, options.keep, find_devices(options.device), plan.dtype)
    path = options.checkpoint
    with (
        host_arithmetic(),
        contextlib.nullcontext() if path is None else Checkpoint.opened(path) as checkpoint,
    ):
        if checkpoint is None:
            job, run = job.start(plan, options.init, dataset_keys(plan.seed, len(models)))
        else:
            job, run = _start_or_resume(
                checkpoint, job, plan, options.init, len(models), options.seed_given
            )
        run.refuse(refused or {})
        return finish(job, run, options.progress, began, checkpoint)


def _start_or_resume(
    checkpoint: Checkpoint, job: Job, plan: Plan, init: Any, datasets: int, seed_given: bool
) -> tuple[Job, Run]:
    asked = dataclasses.asdict(plan) | {"keep": list(job.kernel.stored), "max_time": None}
    saved = checkpoint.load()
    if saved is None:
        job, run = job.start(plan, init, dataset_keys(plan.seed, datasets))
        settings = asked | {
            "chains": run.plan.chains,
            "init": job.init_fingerprint(init, run.layout.chains),
        }
        checkpoint.header = {"settings": settings, "reason": job.reason}
        checkpoint.header |= identity.identity(job, None)
        return job, run

    what, stored = f"The checkpoint {checkpoint.folder}", saved.header["settings"]
    job = job.as_chosen(saved.header["reason"])
    identity.require_same(saved.header, job, what, saved.draws)
    asked |= {"seed": plan.seed if seed_given else None}
    for name, value in asked.items():
        if value != stored[name] and not (value is None and name in _INHERITED):
            raise InputError(
                f"{what} was made with {name}={stored[name]!r}, not {value!r}. "
                "Pass the same settings, or name another checkpoint."
            )
    if job.init_fingerprint(init, stored["chains"]) != stored["init"]:
        raise InputError(
            f"{what} was made with another init. Pass the same, or name another checkpoint."
        )
    run = job.resume(saved.snapshot, saved.draws, dataset_keys(stored["seed"], datasets))
    run.plan = dataclasses.replace(run.plan, max_time=plan.max_time)
    if run.course.stage == "done" and run.course.iteration < run.course.stop:
        run.course.stage, run.course.cut_short = "draw", ""
        run.recorder.make_room()
    return job, run
