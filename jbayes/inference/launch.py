"""Starting a run, or picking up the one that a checkpoint holds."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jbayes.engine import schedule
from jbayes.engine.job import Job
from jbayes.engine.run import Group, Run, host_arithmetic
from jbayes.engine.settings import Settings, dataset_keys
from jbayes.engine.starting.given import GivenInit
from jbayes.engine.storing import format1, snapshot
from jbayes.engine.storing.checkpoint import Checkpoint, Saved
from jbayes.errors import InputError
from jbayes.inference import identity
from jbayes.inference.outcome import Outcome, Part, finish
from jbayes.model.model import Model
from jbayes.numerics.devices import find_devices
from jbayes.results.draws import Draws

# Left out of a later call, these are inherited. Only max_time may differ.
_INHERITED = ("seed", "chains")


class Options(NamedTuple):
    """The arguments of `sample` that are not part of the settings."""

    init: GivenInit
    keep: Any
    device: Any
    progress: bool | None
    checkpoint: str | os.PathLike[str] | None
    seed_given: bool


def run_one(model: Model, sampler: Any, settings: Settings, options: Options) -> Outcome:
    began = time.perf_counter()
    devices, may_centre = find_devices(options.device), options.init is None
    job = Job.prepare(
        [model], sampler, options.keep, devices, settings.dtype, False, may_centre, settings.judge
    )
    group = Group(job, np.arange(1), dataset_keys(settings.seed, 1), {})
    return run_to_the_end([group], settings, options, began)[0].outcome


def run_to_the_end(
    groups: Sequence[Group], settings: Settings, options: Options, began: float
) -> list[Part]:
    path = options.checkpoint
    with contextlib.nullcontext() if path is None else Checkpoint.opened(path) as checkpoint:
        if saved := checkpoint and checkpoint.load():
            run = _resumed(checkpoint, saved, groups, settings, options)
        else:
            run = Run.planned(groups, settings, options.init)
        if checkpoint:
            checkpoint.describe = _Header(run, options.init)
        return finish(run, options.progress, began, checkpoint)


def _asked(job: Job, settings: Settings) -> dict[str, Any]:
    asked = dataclasses.asdict(settings) | {"keep": list(job.kernel.stored)}
    return {
        name: value for name, value in asked.items() if name not in ("max_time", "common_length")
    }


class _Header:
    """A checkpoint's description of its run. It is slow to make, so is redone only at the first draws."""

    def __init__(self, run: Run, init: GivenInit) -> None:
        self._run, self._init, self._made = run, init, dict[bool, dict[str, Any]]()

    def __call__(self) -> dict[str, Any]:
        run, batch = self._run, self._run.batches[0]
        drawn = bool(not run.job.many and batch.cohorts and batch.cohorts[0].state.draws)
        if drawn not in self._made:
            draws = batch.draws_of(batch.cohorts[0]) if drawn and batch.cohorts else None
            groups = [
                {"choice": job.choice, "places": places.tolist(), **identity.identity(job, draws)}
                for job, places, *_ in run.groups
            ]
            init = run.job.init_fingerprint(self._init, batch.layout.chains)
            settings = _asked(run.job, run.settings) | {"init": init}
            self._made[drawn] = {"settings": settings, "groups": groups}
        return self._made[drawn]


def _resumed(
    checkpoint: Checkpoint,
    saved: Saved,
    groups: Sequence[Group],
    settings: Settings,
    options: Options,
) -> Run:
    what, header, stored = f"The checkpoint {checkpoint.folder}", saved.header, saved.snapshot
    draws, records = None, header.get("groups", [])
    if saved.version == 1:
        places = list(range(stored.facts["layout"]["datasets"]))
        groups = [group._replace(job=group.job.uncentred) for group in groups]
        records = [header | {"choice": format1.choice_of(header["reason"]), "places": places}]
        fields: Any = {"values": {}, **stored.series}
        draws = Draws(groups=np.arange(stored.facts["layout"]["chains"]), **fields)
    if [group.places.tolist() for group in groups] != [record["places"] for record in records]:
        raise InputError(f"{what} was made with a difference in the data. Pass the same ones.")
    keys = dataset_keys(header["settings"]["seed"], sum(len(group.places) for group in groups))
    groups = [
        group._replace(
            job=group.job.as_stored(record["fingerprints"]).as_chosen(record["choice"]),
            keys=keys[group.places],
        )
        for group, record in zip(groups, records, strict=True)
    ]
    _require_same_settings(what, header["settings"], groups[0].job, settings, options)
    for group, record in zip(groups, records, strict=True):
        identity.require_same(record, group.job, what, draws)
    # Format 1 named the parts of `init` by their code, which any release changes.
    init = groups[0].job.init_fingerprint(options.init, header["settings"]["chains"])
    if init != header["settings"]["init"] and saved.version > 1:
        raise InputError(
            f"{what} was made with another init. Pass the same, or name another checkpoint."
        )
    with host_arithmetic(groups[0].job.dtype):
        if saved.version == 1:
            listed = [stored.arrays[f"array_{i}"] for i in range(len(stored.arrays))]
            stored = format1.upgraded(groups[0].job, stored.facts, listed, stored.series)
        run = snapshot.restore(groups, stored, options.init)
        run.change_settings(max_time=settings.max_time)
        for batch in run.batches:
            for cohort in batch.cohorts or ():
                if (state := schedule.resumed(cohort.state)) is not cohort.state:
                    batch.move_on(cohort, state)
    return run


def _require_same_settings(
    what: str, stored: dict[str, Any], job: Job, settings: Settings, options: Options
) -> None:
    asked = _asked(job, settings) | {"dtype": job.dtype.name}
    for name, value in (asked | {"seed": settings.seed if options.seed_given else None}).items():
        if value != stored.get(name) and not (value is None and name in _INHERITED):
            raise InputError(
                f"{what} was made with {name}={stored.get(name)!r}, not {value!r}. "
                "Pass the same settings, or name another checkpoint."
            )
