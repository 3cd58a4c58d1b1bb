"""A run as plain data, from which it can continue bit for bit. Every array has a name."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jbayes.engine import aids, findings
from jbayes.engine.batch import Batch, Cohort
from jbayes.engine.executing.chunk import Records
from jbayes.engine.executing.layout import Layout, padded
from jbayes.engine.executing.programs import Programs
from jbayes.engine.run import Group, Run
from jbayes.engine.run_state import RunState
from jbayes.engine.settings import Settings
from jbayes.engine.starting.given import GivenInit
from jbayes.engine.storing.recorder import Recorder
from jbayes.errors import InputError
from jbayes.numerics.devices import on_cpu
from jbayes.numerics.records import Tree
from jbayes.samplers.protocol import Addition

Arrays = dict[str, np.ndarray]
FIELDS = ("values", "stats", "warmup")


class Snapshot(NamedTuple):
    # Plain JSON.
    facts: dict[str, Any]
    arrays: Arrays
    # Each cohort's draws, by `series_key`. Under one key they only ever grow, along axis −2.
    series: dict[str, Arrays]


def take(run: Run) -> Snapshot:
    facts: dict[str, Any] = {
        "settings": dataclasses.asdict(run.settings),
        "batches": [_facts_of(batch) for batch in run.batches],
    }
    trees, series = {}, {}
    for number, batch in enumerate(run.batches):
        if batch.cohorts is None:
            continue
        carries, tuning = batch.chains.on_host()
        # The padding is kept, since it takes part in the first windows of warm-up.
        carry = jax.tree.map(lambda *tiles: np.concatenate(tiles, axis=-1), *carries)
        found = {name: getattr(batch.findings, name).copy() for name in findings.ARRAYS}
        cohorts = [_arrays_of(cohort.recorder) for cohort in batch.cohorts]
        trees[number] = {**carry._asdict(), "tuning": tuning, **found, "cohorts": cohorts}
        for cohort in batch.cohorts:
            for field, arrays in cohort.recorder.recorded(cohort.state).items():
                series[series_key(number, cohort.recorder.rows, cohort.state, field)] = arrays
    return Snapshot(facts, named(trees), series)


def restore(groups: Sequence[Group], snapshot: Snapshot, init: GivenInit = None) -> Run:
    stored, programs = snapshot.facts["batches"], []
    first = 0
    for group in groups:
        job, layout = (
            group.job.as_chosen(stored[first]["choice"]),
            Layout(**stored[first]["layout"]),
        )
        if stored[first]["on_cpu"] != on_cpu(job.devices[0]):
            layout = layout.on(job.devices[0], job.cost)
        programs.append(Programs(job, layout, on_cpu(job.devices[0])))
        first += -(-len(group.places) // layout.batch)
    groups = [group._replace(refused=group.job.overruns() | group.refused) for group in groups]
    run = Run(groups, programs, Settings(**snapshot.facts["settings"]), init)
    for number, (batch, facts) in enumerate(zip(run.batches, stored, strict=True)):
        aid = aids.from_facts(facts.get("aid"), batch.job.kernel.sampler)
        in_lanes = batch.chains.programs.in_lanes and (facts["in_lanes"] or not facts["on_cpu"])
        if aid is not None or in_lanes != batch.chains.programs.in_lanes:
            own = Programs(batch.job, batch.layout, in_lanes, aid)
            batch.chains = batch.chains.with_programs(own)
        if facts["cohorts"] is not None:
            _restore_batch(batch, number, facts, snapshot)
    return run


def series_key(batch: int, rows: Any, state: RunState, field: str) -> str:
    """It changes whenever the draws change other than by growing."""
    spacing = "" if field == "warmup" else f" after {state.warmup} by {state.thin}"
    spacing += " again" * state.straightenings
    return f"{field} of {len(rows)} from row {rows[0]} of batch {batch}{spacing}"


def named(tree: Tree, prefix: str = "") -> dict[str, Any]:
    return {prefix + _name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def state_from(facts: dict[str, Any]) -> RunState:
    return dataclasses.replace(RunState(**facts), queue=tuple(map(tuple, facts["queue"])))


def without_additions(tree: Tree) -> Tree:
    def is_addition(node: Tree) -> bool:
        return isinstance(node, Addition)

    return jax.tree.map(lambda x: None if is_addition(x) else x, tree, is_leaf=is_addition)


def _additions(programs: Programs, prefix: str) -> dict[str, Any]:
    """Their shapes, by name."""
    like = {"state": programs.carry.state, "tuning": programs.tuning}
    earlier = named(without_additions(like), prefix)
    return {name: x for name, x in named(like, prefix).items() if name not in earlier}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _facts_of(batch: Batch) -> dict[str, Any]:
    cohorts = [
        {
            "rows": cohort.recorder.rows.tolist(),
            "state": dataclasses.asdict(cohort.state),
            "accumulated": cohort.recorder.accumulated,
        }
        for cohort in batch.cohorts or ()
    ]
    return {
        "choice": batch.job.choice,
        "layout": dataclasses.asdict(batch.layout),
        "on_cpu": on_cpu(batch.job.devices[0]),
        "in_lanes": batch.chains.programs.in_lanes,
        "aid": aids.to_facts(batch.chains.programs.aid),
        "failed": list(batch.findings.failed.items()),
        "cohorts": None if batch.cohorts is None else cohorts,
    }


def _arrays_of(recorder: Recorder) -> Tree:
    own = {"watch": recorder.watch, "midway": recorder.midway}
    own = jax.tree.map(lambda x: np.array(x)[: len(recorder.rows)], own)
    return own | {"counts": recorder.host_counts(), "running": recorder.running}


def _restore_batch(batch: Batch, number: int, facts: dict[str, Any], snapshot: Snapshot) -> None:
    chains, layout, arrays = batch.chains, batch.layout, dict(snapshot.arrays)

    def read(like: Tree, prefix: str) -> Tree:
        prefix = f"{number}.{prefix}"
        if missing := set(named(like, prefix)) - set(arrays):
            raise InputError(f"The stored run has no {min(missing)}, so its sampler was another.")
        return jax.tree.map_with_path(lambda path, _: arrays[prefix + _name(path)], like)

    for name, like in _additions(chains.programs, f"{number}.").items():
        shape = (*like.shape[:-1], layout.chains) if ".state." in name else like.shape
        arrays.setdefault(name, np.zeros(shape, like.dtype))
    chains.set_carry(read(chains.programs.carry, ""))
    chains.set_tuning(read({"tuning": chains.programs.tuning}, "")["tuning"])
    if f"{number}.multimodal" in arrays:
        # Formats 1 and 2 knew only whether there were several modes.
        arrays |= named(
            {
                number: {
                    name: getattr(batch.findings, name) for name in ("relabelled", "searched_out")
                }
            }
        )
        arrays[f"{number}.modes"] = 1 + arrays[f"{number}.multimodal"]
    # Formats 1 to 3 have no plateaus.
    arrays.setdefault(f"{number}.plateaus", batch.findings.plateaus)
    found = read(dict.fromkeys(findings.ARRAYS, 0), "")
    failed = {int(row): why for row, why in facts["failed"]}
    batch.findings = dataclasses.replace(
        batch.findings, failed=failed, **jax.tree.map(np.array, found)
    )
    batch.cohorts = []
    for index, own in enumerate(facts["cohorts"]):
        state, rows, prefix = state_from(own["state"]), np.array(own["rows"]), f"cohorts.{index}."
        recorder = Recorder(chains, rows, batch.settings.keep_warmup)
        values, stats, warmup = (
            snapshot.series.get(series_key(number, own["rows"], state, field), {})
            for field in FIELDS
        )
        if state.draws:
            # Formats 1 and 2 did not record stalled trajectories, nor 1 to 3 the energy.
            unknown = {
                n: np.full((len(rows), state.draws, layout.chains), np.nan, x.dtype)
                for n, x in recorder.records.stats.items()
                if n in ("stalled", "energy")
            }
            recorder.records = Records(dict(values), unknown | dict(stats))
        recorder.warmup = dict(warmup) or recorder.warmup
        recorder.running = read(recorder.running, f"{prefix}running.")
        recorder.accumulated = own["accumulated"]

        def here(array: np.ndarray, slots: int = len(recorder.slots)) -> Any:
            return chains.workspace.own(padded(array, 0, slots))

        names = chains.programs.output.counts.names
        arrays.setdefault(f"{number}.{prefix}counts.stalled", np.zeros((len(rows), layout.chains)))
        counts = read(dict.fromkeys(names, 0), f"{prefix}counts.")
        totals = np.array([counts[name] for name in names]).reshape(
            len(names), len(rows), layout.chains
        )
        recorder.counts = here(totals.swapaxes(0, 1))
        if (midway := arrays.get(f"{number}.{prefix}midway")) is not None:
            recorder.midway = here(midway)
        if state.in_warmup:
            recorder.watch = recorder.blank_watch(state)
            seen = arrays.get(f"{number}.{prefix}watch.parameters", np.zeros(0))
            watched = named(recorder.watch, f"{number}.{prefix}watch.")
            if seen.shape[1:] == recorder.watch.parameters.shape[1:] and set(watched) <= set(
                arrays
            ):
                recorder.watch = jax.tree.map(here, read(recorder.watch, f"{prefix}watch."))
            else:
                # Another backend or format watched other iterations, so the window is run again.
                state = dataclasses.replace(state, iteration=state.origin)
                recorder.counts = here(np.zeros(recorder.counts.shape))
        recorder.make_room(state)
        batch.cohorts.append(Cohort(state, recorder))
