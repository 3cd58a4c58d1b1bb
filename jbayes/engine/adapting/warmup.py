"""The end of a window of warm-up: the chains are tuned, and the schedule gets its evidence."""

import jax
import numpy as np

from jbayes.engine import aids, schedule
from jbayes.engine import thresholds as limits
from jbayes.engine.adapting import mixing, windows
from jbayes.engine.adapting.catching_up import catch_up
from jbayes.engine.executing.chains import Chains
from jbayes.engine.findings import Findings
from jbayes.engine.run_state import RunState, WindowEvidence
from jbayes.engine.settings import Settings
from jbayes.engine.starting.density import LARGEST_CLIMB
from jbayes.engine.storing.recorder import Recorder
from jbayes.numerics.arrays import Workspace
from jbayes.samplers.protocol import Window


def end_window(
    chains: Chains, recorder: Recorder, state: RunState, settings: Settings, findings: Findings
) -> WindowEvidence:
    rows, length = recorder.rows, state.stop - state.origin
    rates, stranded = recorder.rates(length), np.zeros(len(rows), bool)
    diverged, mixed, ess = np.zeros(len(rows), bool), np.zeros(len(rows), bool), np.ones(len(rows))
    if state.stage == "check":
        if aids.can_aid(chains) and rates["unstable"].any():
            stranded = mixing.stranded(recorder.host_counts(), length)
        if not schedule.returns_to_adaptation(state, settings, stranded.mean()):
            diverged = stranded | mixing.steps_too_long(rates, len(rows))
            shorten_steps(chains, rows[diverged])
    else:
        _learn(chains, recorder, state, findings)
    if schedule.wants_mixing(state):
        mixed, ess = _mixing(chains, recorder, state, settings)
    if chains.layout.chains >= limits.MANY_CHAINS:
        _watch_settling(chains, recorder, state, findings)
    assert recorder.watch is not None
    records = recorder.watch.parameters.shape[1]
    return WindowEvidence(evaluations(rates), diverged, mixed, ess, records, stranded.mean())


def suspects_funnels(
    chains: Chains, recorder: Recorder, state: RunState, findings: Findings
) -> np.ndarray:
    """By data set of the cohort: whether this window gives reason to search for funnels."""
    assert recorder.watch is not None
    log_densities = chains.workspace.part(recorder.watch.height, (..., slice(128)))
    found = mixing.suggests_funnels(np.asarray(log_densities)[: len(recorder.rows)], chains.size)
    # A density with no mode suggests a funnel, which chains may be slow to enter.
    found |= (findings.modes[recorder.rows] == 0) & (state.windows > 0)
    # A funnel of a few effects shows only in long trajectories.
    cost = evaluations(recorder.rates(state.stop - state.origin))
    found |= (
        cost > limits.LONG_TRAJECTORY and state.windows > 3 and chains.size <= limits.FEW_ENTRIES
    )
    # In many dimensions, chains are still far apart after one window, which looks the same.
    return found & (state.windows > 0 or chains.size <= LARGEST_CLIMB)


def shorten_steps(chains: Chains, rows: np.ndarray) -> None:
    if len(rows):
        args = chains.adaptation, chains.tuning, np.isin(np.arange(chains.layout.batch), rows)
        chains.set_tuning(chains.workspace.run(windows.shorten_steps, *args))


def evaluations(rates: dict[str, np.ndarray]) -> float:
    """Density evaluations per chain and iteration, in the median data set."""
    return float(np.median(rates["evaluations"])) if "evaluations" in rates else 1.0


def _learn(chains: Chains, recorder: Recorder, state: RunState, findings: Findings) -> None:
    numbers = np.array([state.stop - state.origin, state.iteration, state.windows], np.int32)
    space, rows, slots, watch = chains.workspace, recorder.rows, recorder.slots, recorder.watch
    if chains.adaptation.on_host:
        space, slots = Workspace(), rows
        watch = jax.tree.map(lambda x: np.asarray(x)[: len(rows)], watch)
    states, tuning, restarts, lagging = space.run(
        windows.learn,
        chains.adaptation,
        chains.states(),
        chains.tuning,
        slots,
        watch,
        findings.groups.astype(np.int32),
        Window((), (), *numbers, state.stage),  # type: ignore[call-arg]
        layout=chains.layout,
        size=chains.size,
    )
    chains.set_states(states)
    chains.set_tuning(tuning)
    findings.restarts[rows] += np.asarray(restarts)[: len(rows)]
    if aids.can_climb(chains) and schedule.laggards_may_climb(state):
        behind = np.zeros((chains.layout.batch, chains.layout.chains), bool)
        behind[rows] = np.asarray(lagging)[: len(rows)]
        if behind.any():
            catch_up(chains, behind)


def _mixing(
    chains: Chains, recorder: Recorder, state: RunState, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    assert recorder.watch is not None
    judge, job = settings.judge, chains.programs.job
    columns = mixing.watched_columns(job.watched_shapes, judge) if judge else None
    size = job.cost.learnt or chains.size
    args = recorder.watch, len(recorder.rows), size, chains.workspace, columns
    mixed, ess = mixing.mixing(*args, apart=False)
    if schedule.may_stay_apart(state) and not mixed.all():
        alone, own_ess = mixing.mixing(*args, apart=True)
        return mixed | alone, np.where(alone & ~mixed, own_ess, ess)
    return mixed, ess


def _watch_settling(
    chains: Chains, recorder: Recorder, state: RunState, findings: Findings
) -> None:
    """Compare the chains halfway through the last full adaptation window and at the end of warm-up."""
    assert recorder.watch is not None
    space, watched, rows = chains.workspace, recorder.watch.parameters, recorder.rows
    if state.stage in ("learn", "last"):
        recorder.midway = space.part(watched, (slice(None), np.array([watched.shape[1] // 2])))
    elif state.stage == "check" and recorder.midway is not None:
        end = space.part(watched, (slice(None), np.array([watched.shape[1] - 1])))
        midway, end = (np.asarray(x)[: len(rows), 0] for x in (recorder.midway, end))
        findings.unsettled[rows] = mixing.unsettled(midway, end, findings.space)
