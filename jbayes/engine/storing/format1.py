"""Reading the runs that jbayes 0.1.0 stored, whose arrays are a list without names."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jbayes.engine.executing.layout import Layout
from jbayes.engine.executing.programs import Programs
from jbayes.engine.job import REASONS, Job
from jbayes.engine.run_state import RunState
from jbayes.engine.settings import Settings
from jbayes.engine.storing.snapshot import Arrays, Snapshot, named, series_key, without_additions
from jbayes.errors import InputError
from jbayes.numerics.devices import on_cpu
from jbayes.results.running import Running

# Fields of the run's state that have only changed their names.
_RENAMED = {
    "cost": "evaluations_an_iteration",
    "memory": "autocorrelation_time",
    "failed_streak": "failed_checks",
    "rests": "step_size_cuts",
    "retries": "returns_to_warmup",
}
_UNCHANGED = (
    "first_window",
    "origin",
    "stop",
    "iteration",
    "windows",
    "warmup",
    "thin",
    "evaluations",
)


def choice_of(reason: str) -> str:
    return next(choice for choice, sentence in REASONS.items() if sentence == reason)


def upgraded(
    job: Job, facts: dict[str, Any], listed: Sequence[np.ndarray], draws: Mapping[str, Arrays]
) -> Snapshot:
    """`job` has the sampler that the run had, and `draws` has the fields of `Draws` by name.

    The run becomes one batch and one cohort. A window of warm-up that had begun is run again.
    """
    old, state, remarks = facts["layout"], _state(facts["course"]), facts["remarks"]
    count, device = old["datasets"], job.devices[0]
    layout = Layout(old["chains"], old["width"], batch=count).on(device, job.cost)
    settings = Settings(**facts["plan"]).for_run(layout.chains, job.dtype.name, job.many)
    if settings.common_length and not state.in_warmup:
        length = max(settings.common_length, 8 * -(-state.planned_draws // 8))
        settings = dataclasses.replace(settings, common_length=length)
        if state.stage == "draw":
            state = dataclasses.replace(state, stop=state.warmup + length * state.thin)

    programs = Programs(job, layout, on_cpu(device))
    running = dict.fromkeys(job.kernel.unstored, Running.empty((), layout.chains))
    counts = dict.fromkeys(set(programs.output.counts.names) - {"stalled"}, 0)
    order = programs.carry, programs.tuning, running, programs.output.watch, 0, 0, counts, 0, 0
    order = without_additions(order)
    if jax.tree.structure(order).num_leaves != len(listed):
        raise InputError("The stored run has other arrays than this sampler, so it had another.")
    carry, tuning, running, _, groups, restarts, counts, midway, unsettled = jax.tree.structure(
        order
    ).unflatten(listed)

    failed = [(int(row), why) for row, why in remarks["refused"].items()]
    rows = np.setdiff1d(np.arange(count), [row for row, _ in failed])
    cohort = {
        "counts": {name: total[rows] for name, total in counts.items()},
        "running": {name: own.of_datasets(rows) for name, own in running.items()},
        "midway": midway[rows, None] if midway.size else None,
    }
    recalled = [remarks["notes"].get(str(row), ["0"])[0].split()[0] for row in range(count)]
    found = {
        "groups": groups,
        "recalled": np.array(recalled, int),
        "multimodal": np.array([str(row) in remarks["doubts"] for row in range(count)]),
        "restarts": restarts,
        "unsettled": unsettled,
    }
    closed = next((int(own.counts.sum()) for own in running.values()), state.draws)
    batch = {
        "choice": job.choice,
        "layout": dataclasses.asdict(layout),
        "on_cpu": on_cpu(device),
        "in_lanes": on_cpu(device),
        "failed": failed,
        "cohorts": [
            {
                "rows": rows.tolist(),
                "state": dataclasses.asdict(state),
                "accumulated": state.draws - closed,
            }
        ],
    }
    arrays = named({**carry._asdict(), "tuning": tuning, **found, "cohorts": [cohort]}, "0.")
    series = {
        series_key(0, rows.tolist(), state, field): {name: x[rows] for name, x in own.items()}
        for field, own in draws.items()
    }
    return Snapshot({"settings": dataclasses.asdict(settings), "batches": [batch]}, arrays, series)


def _state(course: dict[str, Any]) -> RunState:
    def stage(name: str) -> str:
        return "check" if name == "rest" else name

    cause = "time" if "max_time" in course["cut_short"] else "interrupt" * bool(course["cut_short"])
    return RunState(
        stage=stage(course["stage"]),
        queue=tuple((stage(name), length) for name, length in course["queue"]),
        cut_short_by="budget" if course["out_of_budget"] else cause,
        **{name: course[name] for name in _UNCHANGED},
        **{new: course[name] for name, new in _RENAMED.items()},
    )
