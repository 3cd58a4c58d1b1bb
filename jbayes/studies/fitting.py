"""One batch of a study on the engine."""

import dataclasses
import inspect
import time
from typing import Any, NamedTuple

from jbayes.engine.job import Job
from jbayes.engine.layout import find_devices, on_cpu
from jbayes.engine.plan import Plan
from jbayes.inference.many import Fits, stand_in
from jbayes.inference.outcome import finish, host_arithmetic
from jbayes.inference.sample import sample
from jbayes.model.model import Model
from jbayes.results import tables
from jbayes.results.diagnostics import Columns
from jbayes.studies.design import Design, Task

# A batch is tiled for this many workers on every machine, so that the machine changes no draw.
_WORKERS = {"cpu": 2, "accelerator": 1}


class Results(NamedTuple):
    # For each replicate: a factor may lack a level in some of them.
    labels: list[list[str]]
    # Arrays (replicate, scalar).
    columns: Columns
    problems: list[str]
    failed: set[int]
    # Each replicate's fit or exact posterior.
    fits: Any


def plan_of(design: Design) -> Plan:
    defaults = {name: p.default for name, p in inspect.signature(sample).parameters.items()}
    fields = inspect.signature(Plan.checked).parameters
    # The clock must decide nothing, or a slow worker would change results.
    chosen: dict[str, Any] = defaults | design.settings | {"seed": design.seed, "max_time": 1e12}
    return Plan.checked(**{name: chosen[name] for name in fields})


def by_sampling(design: Design, task: Task, built: list[Any], sampler: Any) -> Results:
    models, refused = stand_in(built)
    keys = design.keys(task.condition, task.replicates, task.method)
    with host_arithmetic():
        job, run = job_of(design, models, sampler).start(plan_of(design), None, keys)
        run.refuse(refused)
        outcome = finish(job, run, False, time.perf_counter(), interruptible=False)
    problems = [" ".join(verdict.failures.values()) for verdict in outcome.verdicts]
    failed = {i for i, verdict in enumerate(outcome.verdicts) if not verdict.has_draws}
    draws = outcome.draws
    labels = [dataclasses.replace(draws, coords=model.coords).labels for model in models]
    return Results(labels, tables.summary(draws), problems, failed, Fits(outcome, models))


def job_of(design: Design, models: list[Model], sampler: Any) -> Job:
    devices = find_devices(design.settings.get("device"))
    job = Job.prepare(models, sampler, design.settings.get("keep"), devices, plan_of(design).dtype)
    kind = "cpu" if on_cpu(devices) else "accelerator"
    return dataclasses.replace(job, workers=_WORKERS[kind])
