"""Saving a fit, and loading one with its model and sampler."""

import dataclasses
import functools
import os
from typing import Any

import numpy as np

from jbayes.engine.job import Job
from jbayes.engine.run import Group, host_arithmetic
from jbayes.engine.settings import dataset_keys
from jbayes.engine.storing import format1
from jbayes.engine.storing.snapshot import FIELDS, Snapshot, series_key, state_from
from jbayes.engine.storing.uncentring import mapped
from jbayes.errors import InputError
from jbayes.inference.identity import identity, identity_of_model, require_same, require_same_model
from jbayes.inference.outcome import Continuation, Outcome
from jbayes.model.data import cast
from jbayes.model.model import Model
from jbayes.numerics.devices import able_to, find_devices
from jbayes.results import netcdf
from jbayes.results.draws import Draws
from jbayes.results.verdict import Verdict
from jbayes.samplers.protocol import Sampler


def save(
    path: str | os.PathLike[str], outcome: Outcome, model: Model | None, more: dict[str, Any]
) -> None:
    about = outcome.about
    if outcome.job:
        about = about | identity(outcome.job, outcome.draws)
    elif model is not None and "fingerprints" not in about:
        about = about | identity_of_model(model, outcome.draws)
    run = outcome.continuation.snapshot() if outcome.continuation else None
    facts = {
        "about": about,
        "verdict": dataclasses.asdict(outcome.verdicts[0]),
        "run": run and run.facts,
    }
    arrays = {"tuning": outcome.tuning, "run": run.arrays if run else {}}
    netcdf.write(path, outcome.draws, facts, arrays, more)


def load(path: str | os.PathLike[str], model: Model | None, sampler: Sampler | None) -> Outcome:
    draws, facts, arrays, more = netcdf.read(path)
    about, run, groups = facts["about"], facts["run"], []
    draws = dataclasses.replace(draws, dtype=about.get("dtype", "float64"))
    if sampler is not None and model is None:
        raise InputError("A sampler is of use only with its model: pass model= too.")
    model = model and model.as_stored(about.get("fingerprints", {}))
    if model is not None and run and (sampler is not None or about["reason"]):
        devices = find_devices(able_to(draws.dtype).platform if _needs_the_cpu(draws) else None)
        choice = (
            format1.choice_of(about["reason"]) if _is_format_1(run) else run["batches"][0]["choice"]
        )
        centred, judge = about.get("centred", False), run.get("settings", {}).get("judge")
        try:
            stored = list(draws.values)
            job = Job.prepare([model], sampler, stored, devices, draws.dtype, False, centred, judge)
        except InputError as error:
            raise InputError(f"{path} was not made with this model and sampler: {error}") from error
        job = job.as_chosen(choice)
        require_same(about, job, str(path), draws)
        groups = [Group(job, np.arange(1), dataset_keys(about["seed"], 1), {})]
    elif model is not None and "fingerprints" in about:
        require_same_model(about, model, str(path), draws)
    snapshot = functools.partial(_snapshot, run, arrays["run"], draws, groups)
    continuation = Continuation(groups, snapshot) if run else None
    return Outcome(
        draws, [Verdict(**facts["verdict"])], about, arrays["tuning"], continuation, more
    )


def _needs_the_cpu(draws: Draws) -> bool:
    return able_to(draws.dtype) != able_to(np.float32)


def _is_format_1(run: dict[str, Any]) -> bool:
    return "course" in run


def _snapshot(run: dict[str, Any], arrays: Any, draws: Draws, groups: list[Group]) -> Snapshot:
    fields = {field: getattr(draws, field) for field in FIELDS}
    if groups and groups[0].job.back:
        ways = [{name: way.inverse() for name, way in groups[0].job.back[0].items()}]
        fields |= {f: cast(mapped(fields[f], ways), np.float32) for f in ("values", "warmup")}
    if not _is_format_1(run):
        state = state_from(run["batches"][0]["cohorts"][0]["state"])
        return Snapshot(run, arrays, {series_key(0, [0], state, f): x for f, x in fields.items()})
    if not groups:
        # Only the sampler can name these arrays, so without it they are saved again as they are.
        return Snapshot(run, arrays, {})
    with host_arithmetic(draws.dtype):
        return format1.upgraded(groups[0].job, run, arrays, fields)
