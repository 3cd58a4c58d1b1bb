"""The sampled models of one batch of a study, on the engine."""

import dataclasses
import functools
import inspect
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jbayes.engine.executing.host import RunsOnHost
from jbayes.engine.job import Job
from jbayes.engine.run import Group, Run
from jbayes.engine.settings import Settings
from jbayes.errors import InputError
from jbayes.inference.fits import Fits
from jbayes.inference.outcome import finish
from jbayes.inference.sample import sample
from jbayes.model.kept import is_built_in
from jbayes.model.model import Model
from jbayes.models.exact import quantiles_around
from jbayes.numerics.devices import default_dtype, find_devices, on_cpu
from jbayes.results import tables
from jbayes.results.diagnostics import Columns
from jbayes.results.draws import Draws
from jbayes.studies.design import DEFAULT_LEVEL, StudyDesign, Task

# A batch is tiled for this many workers on every machine, so that the machine changes no draw.
_WORKERS = {"cpu": 2, "accelerator": 1}
# Where shapes vary, each is laid out for this many data sets, however many a batch has of it. Its
# programs then serve every batch.
_OF_EACH_SHAPE = 32
# About as many as the cache of programs holds.
_MANY_SHAPES = 12
# If none of so many fits can start, the model is wrong.
_NO_BAD_LUCK = 10
# Beyond these parameters and chains, compiled code repays its compilation.
_HOST_SIZE, _HOST_CHAINS = 32, 16


class Alike(NamedTuple):
    """Models that one program fits, by their places in the batch."""

    models: dict[int, Model]
    sampler: Any


class Summaries(NamedTuple):
    """The rows of some replicates of a batch, which have the same scalars."""

    places: Sequence[int]
    labels: Sequence[str]
    # Arrays (replicate, scalar).
    columns: Columns
    # From a replicate's place to its fit, for statistics.
    fit_at: Callable[[int], Any]
    # By place, why a fit has not converged; and those that have no result at all.
    problems: Mapping[int, str] = {}
    failed: Sequence[int] = ()


class Sampling:
    """The jobs of a batch, each with the places of its data sets."""

    def __init__(
        self, design: StudyDesign, groups: list[Alike], refused: dict[int, str], count: int
    ) -> None:
        self._design, self.jobs, self._places = design, list[Job](), list[np.ndarray]()
        # Those of each job, once they have been run.
        self.fits: list[Fits | None] = []
        # By place, why a fit failed in a job that has no results at all.
        self.unstarted: dict[int, str] = {}
        whole = len(groups) == 1 and len(groups[0].models) + len(refused) == count
        # Where one program serves, a good model stands in for each refused one, to keep its layout.
        self.refused = refused if whole else {}
        for models, sampler in groups:
            places, good = sorted([*models, *self.refused]), models[min(models)]
            job = job_of(design, [models.get(place, good) for place in places], sampler)
            workers = _WORKERS["cpu" if on_cpu(job.devices[0]) else "accelerator"]
            job = dataclasses.replace(
                job, workers=workers, planned_for=0 if whole else _OF_EACH_SHAPE
            )
            if _suits_host(job, design.settings.get("chains") or 1):
                job = dataclasses.replace(job, on_host=True, workers=1)
            self.jobs.append(job)
            self._places.append(np.array(places))

    def run(self, task: Task) -> Iterator[Summaries]:
        keys = self._design.keys(task.condition, task.replicates, task.method)
        if sum(not job.on_host for job in self.jobs) > _MANY_SHAPES:
            warnings.warn(
                f"The models of {task.method!r} have more than {_MANY_SHAPES} shapes in one batch. "
                "Each shape is compiled, and with so many, again in every batch. Draw sizes from "
                "fewer values, or set batch to the number of replicates.",
                stacklevel=1,
            )
        for job, places in zip(self.jobs, self._places, strict=True):
            settings = plan_of(self._design, len(places))
            group = Group(job, np.arange(len(places)), keys[places], self.refused)
            yield from self._fitted(group, places, settings)

    def _fitted(self, group: Group, places: np.ndarray, settings: Settings) -> Iterator[Summaries]:
        job = group.job
        models = job.originals or job.models
        run = None
        try:
            run = Run.planned([group], settings, None)
            parts = finish(run, False, time.perf_counter(), interruptible=False)
        except InputError:
            # The engine refuses a run in which no data set can start. Among few, that is bad luck.
            why = job.overruns() | group.refused
            for batch, rows in zip(run.batches, run.places, strict=True) if run else ():
                why |= {int(rows[row]): text for row, text in batch.findings.failed.items()}
            if len(why) < len(places) or len(places) - len(group.refused) >= _NO_BAD_LUCK:
                raise
            self.unstarted |= {int(places[row]): text for row, text in why.items()}
            self.fits.append(None)
            return
        fits = Fits(parts, models)
        self.fits.append(fits)
        row_of = dict(zip(places.tolist(), range(len(places)), strict=True))
        for own, outcome in parts:
            columns, known = _columns(outcome.draws, self._design.level), dict[int, Any]()
            alike: dict[tuple[str, ...], list[int]] = {}
            for index, row in enumerate(own.tolist()):
                # A factor may have other levels in each replicate.
                if id(coords := models[row].coords) not in known:
                    known[id(coords)] = tuple(
                        dataclasses.replace(outcome.draws, coords=coords).labels
                    )
                alike.setdefault(known[id(coords)], []).append(index)
            for labels, chosen in alike.items():
                at = places[own[chosen]].tolist()
                verdicts = {p: outcome.verdicts[i] for p, i in zip(at, chosen, strict=True)}
                yield Summaries(
                    at,
                    labels,
                    {name: column[chosen] for name, column in columns.items()},
                    lambda place: fits[row_of[place]],
                    {p: " ".join(v.failures.values()) for p, v in verdicts.items() if v.failures},
                    [place for place, verdict in verdicts.items() if not verdict.has_draws],
                )


def plan_of(design: StudyDesign, fits: int = 1) -> Settings:
    """For so many fits that are run together."""
    fields = inspect.signature(Settings.checked).parameters
    defaults = {name: p.default for name, p in inspect.signature(sample).parameters.items()}
    # Unless it is asked to, the clock decides nothing, or a slow worker would change results.
    seconds = fits * design.settings.get("max_fit_time", 1e12)
    chosen: dict[str, Any] = defaults | design.settings | {"seed": design.seed, "max_time": seconds}
    chosen["dtype"] = chosen["dtype"] or default_dtype(find_devices(chosen["device"])[0])
    return Settings.checked(**{name: chosen[name] for name in fields})


def job_of(design: StudyDesign, models: list[Model], sampler: Any) -> Job:
    keep, devices = design.settings.get("keep"), find_devices(design.settings.get("device"))
    plan = plan_of(design)
    return Job.prepare(models, sampler, keep, devices, plan.dtype, many=True, judge=plan.judge)


def _suits_host(job: Job, chains: int) -> bool:
    kernel = job.kernel
    return (
        isinstance(kernel.sampler, RunsOnHost)
        and on_cpu(job.devices[0])
        and job.dtype == np.float64
        and is_built_in(job.model.init)
        and kernel.stored == kernel.target.space.names
        and not (kernel.derived or "y_missing" in kernel.stored)
        and kernel.target.size <= _HOST_SIZE
        and chains <= _HOST_CHAINS
    )


def _columns(draws: Draws, level: float) -> Columns:
    columns = tables.summary(draws)
    if level != DEFAULT_LEVEL:
        columns |= draws.columns(functools.partial(_quantiles, quantiles_around(level)))
    return columns


def _quantiles(levels: dict[str, float], draws: np.ndarray) -> Columns:
    found = np.quantile(draws * 1.0, list(levels.values()), axis=(1, 2))
    return dict(zip(levels, found, strict=True))
