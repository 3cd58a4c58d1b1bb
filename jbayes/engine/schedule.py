"""What a run does next: pure functions from its state and a phase's evidence to the next phase.

A run is a series of phases, which docs/how-a-run-works.md describes. Their stages are:

- "learn": a warm-up window that adapts all tuning; "last" is the final one of a fixed warm-up.
- "settle": a window that adapts the step size alone.
- "check": a look for divergences, with all tuning frozen.
- "draw": draws are kept.

Data sets that share a state form a cohort, and a decision may split it. Only `out_of_time` depends
on the clock.
"""

import math
from dataclasses import replace

import numpy as np

from jbayes.engine import thresholds as limits
from jbayes.engine.run_state import Branches, DrawEvidence, Phase, RunState, WindowEvidence
from jbayes.engine.settings import Settings

# Failed checks that more draws will not cure.
_INCURABLE = ("finite", "ladder", "limits", "modes", "outside", "search")


def begin(settings: Settings, first_window: int) -> RunState:
    queue: tuple[Phase, ...] = (("learn", first_window),)
    if settings.warmup is not None:
        queue = _fixed_windows(settings.warmup, first_window)
    return _next_phase(RunState(first_window, queue=queue), settings)


def wants_mixing(state: RunState) -> bool:
    """Whether mixing must be measured at the end of this window, to decide if warm-up goes on."""
    enough = state.windows + 1 >= limits.WINDOWS_BEFORE_MIXING_COUNTS
    return state.stage == "learn" and not state.queue and enough


def may_stay_apart(state: RunState) -> bool:
    """Whether warm-up may end with chains that each mix well but disagree, as in separate modes."""
    return state.windows >= limits.WINDOWS_BEFORE_STAYING_APART


def may_search_for_funnels(state: RunState) -> bool:
    """At the end of a window. A search that found none is repeated once chains have gone further."""
    last, wait = state.searched_after, limits.WINDOWS_BETWEEN_SEARCHES
    due = state.windows >= (wait * 2 * state.straightenings if last is None else last + wait)
    if state.stage == "check":
        return not (state.straightenings or state.step_size_cuts or last == state.windows)
    return due and state.stage in ("learn", "last")


def gives_plain_a_trial(state: RunState, settings: Settings, size: int) -> bool:
    """Whether funnels are sought only if chains fail to mix, and once for a neck if they do mix."""
    short = settings.warmup is None and settings.required_ess < limits.LONG_RUN_ESS
    return size > limits.MANY_ENTRIES and short and not state.straightenings


def laggards_may_climb(state: RunState) -> bool:
    """Whether chains far below the rest are moved up by L-BFGS now: after every second window."""
    return state.stage == "learn" and state.windows % 2 == 1


def returns_to_adaptation(state: RunState, settings: Settings, stranded: float) -> bool:
    """Whether to adapt again, since cutting the common step size has not freed the stuck chains."""
    affordable = state.evaluations < limits.WARMUP_BUDGET_SHARE * settings.most_evaluations
    allowed = settings.warmup is None and state.returns_to_warmup < limits.MOST_RETURNS_TO_WARMUP
    tried = state.step_size_cuts >= limits.CUTS_BEFORE_LEARNING_AGAIN
    return stranded > limits.RECHECK_SHARE and tried and allowed and affordable


def after_window(state: RunState, settings: Settings, evidence: WindowEvidence) -> Branches:
    state, everyone = (
        _with_evaluations(state, evidence.evaluations_an_iteration),
        np.ones_like(evidence.mixed),
    )
    if state.stage == "check":
        if returns_to_adaptation(state, settings, evidence.stranded):
            state = replace(state, returns_to_warmup=state.returns_to_warmup + 1, step_size_cuts=0)
            length = _window_length(state.first_window, state.windows)
            return {_enter(state, "learn", length): everyone}
        again = settings.warmup is None and evidence.diverged.mean() > limits.RECHECK_SHARE
        if again and state.step_size_cuts < limits.MOST_STEP_SIZE_CUTS:
            queue = (_check(state, settings),)
            state = replace(state, queue=queue, step_size_cuts=state.step_size_cuts + 1)
        return {_next_phase(state, settings): everyone}
    state = replace(state, windows=state.windows + 1)
    if state.queue or state.stage != "learn":
        return {_next_phase(state, settings): everyone}

    ready = evidence.mixed & ~_worth_tuning(
        _with_autocorrelation_time(state, evidence, everyone), settings
    )
    waited = state.windows_waited + 1 if ready.any() else 0
    if ready.mean() < limits.READY_SHARE and waited <= limits.WINDOWS_OF_WAITING:
        ready = ~everyone
    else:
        waited = 0
    if state.evaluations > limits.WARMUP_BUDGET_SHARE * settings.most_evaluations:
        ready = everyone
    branches = {}
    if ready.any():
        done = _with_autocorrelation_time(state, evidence, ready)
        settle = "settle", max(state.first_window, (state.stop - state.origin) // 3)
        branches[_enter(replace(done, queue=(_check(done, settings),)), *settle)] = ready
    if not ready.all():
        rest = replace(_with_autocorrelation_time(state, evidence, ~ready), windows_waited=waited)
        branches[_enter(rest, "learn", _window_length(state.first_window, state.windows))] = ~ready
    return branches


def after_draws(state: RunState, settings: Settings, evidence: DrawEvidence) -> Branches:
    """Each data set ends, draws more, or returns to warm-up."""
    state, ess = _with_evaluations(state, evidence.evaluations_an_iteration), evidence.ess

    def any_of(kinds: list[str]) -> np.ndarray:
        return np.any([np.zeros(len(ess), bool), *(evidence.failed[k] for k in kinds)], axis=0)

    kinds = list(evidence.failed)
    incurable = any_of([kind for kind in kinds if kind.startswith(_INCURABLE)])
    going_on = any_of(kinds) & ~incurable & (settings.draws is None)
    in_doubt = any_of([kind for kind in kinds if kind != "ess"])
    # With a small ESS, chains may disagree by chance alone.
    ample = state.draws * state.further_thinning > limits.AMPLE_DRAWS
    unexplained = in_doubt & ((ess > settings.required_ess) | ample)
    diverged = any_of([kind for kind in kinds if kind in ("divergences", "neck")])

    branches = {} if going_on.all() else {replace(state, stage="done"): ~going_on}
    findings = np.column_stack([in_doubt, unexplained, diverged])
    for finding in np.unique(findings[going_on], axis=0):
        chosen = going_on & (findings == finding).all(axis=1)
        shortfall = settings.required_ess / max(float(np.median(ess[chosen])), 1)
        weakest = int(evidence.weakest[0]) if not (settings.common_length or finding[0]) else None
        own = replace(state, weakest=weakest)
        own = _after_failure(own, settings, shortfall, evidence.room, *finding.tolist())
        branches[own] = chosen | branches.get(own, False)
    return branches


def may_lengthen_for_r_hat(state: RunState, settings: Settings) -> bool:
    chosen = (settings.draws, settings.thin, settings.target_ess, settings.common_length)
    return all(each is None for each in chosen) and not state.cut_short_by


def lengthened_for_r_hat(
    state: RunState, r_hat: float, seconds_an_evaluation: float, seconds_a_draw: float
) -> RunState | None:
    """The longer run that should bring split R-hat under 1.01, if that is needed and cheap.

    Split R-hat² − 1 falls in inverse proportion to a chain's length, or faster if it is thinned.
    Thinning leaves about as many draws to store and check as before.
    """
    if not r_hat > limits.R_HAT_LIMIT:
        return None
    growth = max((r_hat**2 - 1) / (limits.R_HAT_AIM**2 - 1), 2)
    factor = max(f for f in (1, 2, 4, 8) if f <= growth / 1.25 and state.draws % f == 0)
    draws = 8 * math.ceil(state.draws * growth / factor / 8)
    evaluations = (draws * factor - state.draws) * state.thin * state.evaluations_an_iteration
    seconds = state.seconds_for_r_hat + evaluations * seconds_an_evaluation + draws * seconds_a_draw
    if seconds > limits.SECONDS_FOR_R_HAT:
        return None
    state = replace(state, thin=state.thin * factor, weakest=None, seconds_for_r_hat=seconds)
    return extended(state, draws - state.draws)


def topped_up(state: RunState, settings: Settings, weakest_ess: float) -> RunState | None:
    """A slightly longer run, without a full check, if the smallest ESS is still a little short."""
    shortfall = settings.required_ess / weakest_ess if weakest_ess > 0 else math.inf
    if not (1 < shortfall < 1 / 0.6 and state.draws < settings.most_draws // 2):
        return None
    state = replace(_with_evaluations(state, state.evaluations_an_iteration), weakest=None)
    return extended(state, _even(state.draws * (_with_margin(shortfall) - 1)))


def extended(state: RunState, draws: int) -> RunState:
    return _enter(state, "draw", draws * state.thin)


def out_of_time(state: RunState, settings: Settings, seconds: float) -> RunState:
    """The state after the time limit is applied. A run that is cut short still makes a few draws.

    A warm-up of unfixed length may take half of the time.
    """
    if state.stage == "draw" and state.draws and seconds >= settings.seconds:
        return replace(state, stage="done", cut_short_by="time")
    if state.in_warmup and seconds >= settings.seconds / (2 if settings.warmup is None else 1):
        return _cut_short(state, settings, "time")
    if settings.warmup is settings.draws is None and seconds > limits.PATIENCE * settings.seconds:
        an_iteration = seconds * state.evaluations_an_iteration / max(state.evaluations, 1)
        needed = (
            an_iteration
            * state.autocorrelation_time
            * settings.required_ess
            / (settings.chains or 1)
        )
        measured = state.windows >= limits.WINDOWS_BEFORE_STAYING_APART and state.stage == "learn"
        if measured and needed > limits.HOPELESS_SHORTFALL * settings.seconds:
            return _cut_short(state, settings, "hopeless")
    return state


def _cut_short(state: RunState, settings: Settings, cause: str) -> RunState:
    late = replace(state, queue=(), cut_short_by=cause, autocorrelation_time=1.0)
    return _next_phase(late, settings)


def resumed(state: RunState) -> RunState:
    """For a resumed checkpoint: draws that the time limit or an interrupt ended go on."""
    cut_short = state.stage == "done" and state.iteration < state.stop
    return replace(state, stage="draw", cut_short_by="") if cut_short else state


def _after_failure(
    state: RunState,
    settings: Settings,
    shortfall: float,
    room: int,
    in_doubt: bool,
    unexplained: bool,
    diverged: bool,
) -> RunState:
    state = replace(state, failed_checks=state.failed_checks + 1 if unexplained else 0)
    stagnant = shortfall > max(2, state.shortfall / limits.STAGNANT_GROWTH) and state.shortfall > 0
    state = replace(
        state, shortfall=shortfall, stagnant_checks=(state.stagnant_checks + 1) * stagnant
    )
    lasting, affordable = state.failed_checks >= 2, _affordable_iterations(state, settings)
    if state.cut_short_by == "hopeless" or _is_hopeless(state, affordable):
        return replace(state, stage="done", cut_short_by="hopeless")
    may_return = (
        settings.warmup is None
        and state.evaluations < settings.most_evaluations / 2
        and state.returns_to_warmup < limits.MOST_RETURNS_TO_WARMUP
    )
    if (diverged or lasting) and may_return:
        # The draws so far become warm-up.
        length = min(state.iteration - state.warmup, int(affordable / 2)) // 2 + 1
        phase = _check(state, settings) if diverged else ("learn", length)
        returns = state.returns_to_warmup + 1
        state = replace(state, returns_to_warmup=returns, failed_checks=0, shortfall=0.0)
        return _enter(state, *phase)

    growth = min(_with_margin(shortfall), limits.MOST_GROWTH)
    if in_doubt:
        growth = min(max(growth, 2), limits.MOST_GROWTH_IN_DOUBT)
    if diverged and lasting:
        return replace(state, stage="done", cut_short_by="budget")
    if settings.common_length:
        most = 1 + affordable / (state.iteration - state.warmup)
        most = min(most, limits.MOST_FURTHER_THINNING / state.further_thinning, 8)
        if most >= 2:
            factor = 2 ** min(max(math.ceil(math.log2(growth)), 1), int(math.log2(most)))
            thinning = state.further_thinning * factor
            state = replace(state, thin=state.thin * factor, further_thinning=thinning)
            return extended(state, settings.common_length - state.draws)
    else:
        most = min(settings.most_draws, room, state.draws + int(affordable / state.thin))
        if (wanted := min(_even(growth * state.draws), most)) >= 1.05 * state.draws:
            return extended(state, wanted - state.draws)
    return replace(state, stage="done", cut_short_by="budget")


def _is_hopeless(state: RunState, affordable: float) -> bool:
    """Whether the budget cannot reach the target ESS, even after a long warm-up or a second one."""
    tuned = state.returns_to_warmup > 0 or state.windows > limits.WINDOWS_BEFORE_STAYING_APART
    needed = (state.shortfall - 1) * (state.iteration - state.warmup)
    stagnant = state.stagnant_checks >= limits.STAGNANT_CHECKS
    return tuned and (stagnant or needed > limits.HOPELESS_SHORTFALL * affordable > 0)


def _next_phase(state: RunState, settings: Settings) -> RunState:
    if state.queue:
        return _enter(replace(state, queue=state.queue[1:]), *state.queue[0])
    time, half_budget = state.autocorrelation_time, _affordable_iterations(state, settings) / 2
    length = settings.draws or settings.common_length
    share = limits.COMMON_LENGTH_SPACING if settings.common_length else limits.DRAW_SPACING
    spacing = min(share * time, half_budget / (length or limits.FEWEST_DRAWS))
    thin = settings.thin or (1 if settings.draws else max(1, int(spacing)))
    if not length:
        # The first check comes early, since warm-up's estimate of the autocorrelation time is
        # rough.
        expected = settings.required_ess * time / (settings.chains or 1) / 8
        length = min(_even(min(expected, half_budget / 4) / thin), settings.most_draws // 4)
        length = max(length, limits.FEWEST_DRAWS)
    return extended(replace(state, warmup=state.iteration, thin=thin, further_thinning=1), length)


def _fixed_windows(iterations: int, first: int) -> tuple[Phase, ...]:
    checks = [iterations // 25] * 3 if iterations >= 100 else [iterations // 10]
    settle = iterations // 8 if iterations >= 3 * first else 0
    left, windows = iterations - sum(checks) - settle, list[Phase]()
    while left > (1 + limits.WINDOW_GROWTH) * (size := _window_length(first, len(windows))):
        windows.append(("learn", size))
        left -= size
    windows += [("last", left), ("settle", settle), *(("check", check) for check in checks)]
    return tuple(window for window in windows if window[1])


def _window_length(first: int, index: int) -> int:
    return round(first * limits.WINDOW_GROWTH**index)


def _with_autocorrelation_time(
    state: RunState, evidence: WindowEvidence, chosen: np.ndarray
) -> RunState:
    """With the autocorrelation time of the median of the chosen data sets."""
    length = state.stop - state.origin
    ess = float(np.median(evidence.ess_a_chain[chosen]).clip(1, length))
    # Records that look independent show only that the time is no longer than their spacing.
    independent = ess > evidence.records / 2 and state.windows > 1
    longest = state.autocorrelation_time if independent else length
    return replace(state, autocorrelation_time=min(length / ess, longest))


def _worth_tuning(state: RunState, settings: Settings) -> np.bool_:
    """Whether another window would cost little beside the draws that it may speed up."""
    drawing = settings.required_ess * state.autocorrelation_time / (settings.chains or 1)
    if settings.draws:
        drawing = settings.draws * (settings.thin or 1)
    longer = state.iteration + 2 * (state.stop - state.origin)
    return np.bool_(longer < limits.CHEAP_WARMUP_SHARE * drawing)


def _check(state: RunState, settings: Settings) -> Phase:
    decorrelation = round(
        min(state.autocorrelation_time, _affordable_iterations(state, settings) / 20)
    )
    return "check", max(
        4, decorrelation, min(limits.CHECK_TRANSITIONS // (settings.chains or 1), 16)
    )


def _with_evaluations(state: RunState, each: float) -> RunState:
    total = state.evaluations + each * (state.stop - state.origin)
    return replace(state, evaluations=total, evaluations_an_iteration=each)


def _affordable_iterations(state: RunState, settings: Settings) -> float:
    """The iterations that the rest of the budget pays for."""
    return max(settings.most_evaluations - state.evaluations, 0) / state.evaluations_an_iteration


def _with_margin(shortfall: float) -> float:
    """An ESS from few draws is a rough guide, and a second check costs more than a margin."""
    return shortfall * (1.2 if shortfall > 1.5 else 1.07)


def _even(number: float) -> int:
    return 2 * math.ceil(number / 2)


def _enter(state: RunState, stage: str, iterations: int) -> RunState:
    return replace(state, stage=stage, origin=state.iteration, stop=state.iteration + iterations)
