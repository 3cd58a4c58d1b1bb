"""One batch of data sets on its way through the schedule, a compiled chunk at a time."""

import dataclasses
import functools
import math
import time
from dataclasses import dataclass

import numpy as np

from jbayes.engine import aids, schedule
from jbayes.engine import thresholds as limits
from jbayes.engine.adapting import warmup
from jbayes.engine.executing.chains import Chains
from jbayes.engine.executing.chunk import Order
from jbayes.engine.executing.density_checks import holds_density
from jbayes.engine.executing.programs import Programs
from jbayes.engine.findings import FROM_STARTS, Findings
from jbayes.engine.plateaus import find_plateaus
from jbayes.engine.run_state import Branches, DrawEvidence, RunState
from jbayes.engine.settings import Settings
from jbayes.engine.single_precision import unresolved
from jbayes.engine.starting.given import Init
from jbayes.engine.starting.points import find_starts
from jbayes.engine.storing import memory
from jbayes.engine.storing.recorder import Recorder
from jbayes.engine.storing.uncentring import uncentred
from jbayes.numerics.devices import on_cpu
from jbayes.numerics.operations import operations
from jbayes.results.draws import Draws
from jbayes.results.verdict import Assessment, Verdict, ess_of

# How often a run comes back to show progress, notice Ctrl-C and write checkpoints.
CHUNK_SECONDS = 0.3
# On a CPU each call allocates its working memory anew, at about 1 ns per byte. So past this many
# bytes a chunk is longer in proportion, up to this factor.
_WORKING_BYTES, _MOST_LENGTHENING = 1e7, 13


@dataclass
class Cohort:
    """Data sets of a batch that are at the same point of the schedule."""

    state: RunState
    recorder: Recorder
    # Set once it is done, if its convergence has been checked.
    draws: Draws | None = None
    verdicts: list[Verdict] | None = None


class Batch:
    """`cohorts` is None until the chains have started. The first that is not done runs next."""

    def __init__(
        self,
        chains: Chains,
        count: int,
        settings: Settings,
        init: Init | None,
        failed: dict[int, str],
    ) -> None:
        """The first `count` rows are data sets, and `failed` says why some cannot be fitted."""
        self.chains, self.count, self.settings, self._init = chains, count, settings, init
        self.job, self.layout, self._refused = chains.programs.job, chains.layout, failed
        self.findings = Findings.blank(self.layout, self.job.kernel.target.space, failed)
        self.cohorts: list[Cohort] | None = None
        # The time of one iteration of one vectorised group of data sets, as last measured.
        self._seconds = CHUNK_SECONDS / self.job.cost.first_window / chains.groups(count)

    @property
    def unfinished(self) -> int:
        if self.cohorts is None:
            return self.count
        return sum(len(c.recorder.rows) for c in self.cohorts if c.state.stage != "done")

    @property
    def current(self) -> Cohort:
        return next(cohort for cohort in self.cohorts or () if cohort.state.stage != "done")

    def step(self, began: float) -> None:
        """Start, or run one chunk and make any decision that is then due."""
        if self.cohorts is None:
            self._start()
            return
        cohort = self.current
        if (
            cohort.state.stage == "draw"
            and not cohort.state.draws
            and self._drops_unresolved(cohort)
        ):
            return
        if cohort.state.iteration < cohort.state.stop:
            self._run_chunk(cohort)
        if cohort.state.iteration == cohort.state.stop:
            self.chains.wait()
            self._end_window(cohort) if cohort.state.in_warmup else self._end_draws(cohort)
        if self.cohorts is not None and self.unfinished:
            self._apply_time_limit(self.current, time.monotonic() - began)
        if self.cohorts and not self.unfinished:
            self.findings.plateaus = find_plateaus(self.chains, self._init is None)

    def draws_of(self, cohort: Cohort) -> Draws:
        state, recorder, model = cohort.state, cohort.recorder, self.job.model
        self.chains.wait()
        draws = Draws(
            groups=self.findings.groups,
            continuous=tuple(n for n in model.space.names if n not in model.space.discrete),
            running=recorder.summaries(),
            counts=recorder.host_counts(),
            iterations=state.iteration - state.warmup,
            dims=model.dims,
            coords=model.coords,
            tail_index=model.tail_index,
            circular=model.circular_ranges,
            device=self.job.devices[0],
            dtype=self.job.dtype.name,
            **recorder.recorded(state),  # type: ignore[arg-type]
        )
        ways = [self.job.back[row] for row in self.chains.rows[recorder.rows] if self.job.back]
        return uncentred(draws, ways) if ways else draws

    def result_of(self, cohort: Cohort) -> tuple[Draws, list[Verdict]]:
        draws, rows = cohort.draws or self.draws_of(cohort), cohort.recorder.rows
        verdicts = cohort.verdicts or self._assess(draws).verdicts(np.arange(len(rows)))
        return draws, self.findings.added_to(
            verdicts, draws, rows, cohort.state, self.settings, self.chains.programs.aid
        )

    def change(self, cohort: Cohort, branches: Branches) -> list[Cohort]:
        """Split a cohort by its branches. The cohorts whose phase ends soonest run first."""
        assert self.cohorts is not None
        self.chains.wait()
        parts = [Cohort(state, cohort.recorder.part(chosen)) for state, chosen in branches.items()]
        for part in parts:
            part.recorder.change_phase(cohort.state, part.state)
        others = [other for other in self.cohorts if other is not cohort]
        self.cohorts = sorted([*others, *parts], key=lambda each: each.state.stop)
        return parts

    def move_on(self, cohort: Cohort, state: RunState) -> None:
        self.change(cohort, {state: np.ones(len(cohort.recorder.rows), bool)})

    def _start(self) -> None:
        starts = find_starts(self.chains, self.chains.programs.kernel.target, self._init)
        if starts.guess.modes is not None and aids.can_aid(self.chains):
            self.chains = aids.with_jumps(self.chains, starts.guess.modes)
        self.chains.start(starts.theta, self.chains.programs.initial_tuning(starts.guess))
        rows = np.array([row for row in range(self.count) if row not in self._refused], int)
        if self._restarts_without_lanes(rows):
            return
        failed = {row: why for row, why in starts.failed.items() if row < self.count}
        self.findings = dataclasses.replace(
            Findings.blank(self.layout, self.job.kernel.target.space, failed | self._refused),
            **{name: getattr(starts, name) for name in FROM_STARTS},
        )
        self._begin_warmup()

    def _begin_warmup(self, straightenings: int = 0) -> None:
        self.cohorts, rows = [], np.setdiff1d(np.arange(self.count), list(self.findings.failed))
        if len(rows):
            first = max(self.job.cost.first_window, 32 // self.layout.chains)
            cohort = Cohort(RunState(first), Recorder(self.chains, rows, self.settings.keep_warmup))
            state = schedule.begin(self.settings, first)
            self.move_on(cohort, dataclasses.replace(state, straightenings=straightenings))

    def _can_straighten(self, cohort: Cohort) -> bool:
        fresh = cohort.state.straightenings < limits.MOST_STRAIGHTENINGS
        fresh &= not cohort.state.cut_short_by
        return fresh and aids.can_aid(self.chains)

    def _straightens(self, cohort: Cohort, suspect: np.ndarray, necks_only: bool = False) -> bool:
        """If the suspect data sets have funnels, reparameterise all and restart warm-up; say if so."""
        rows = cohort.recorder.rows[suspect]
        if len(rows) < limits.STRAIGHTENING_SHARE * self.count or not self._can_straighten(cohort):
            return False
        cohort.state = dataclasses.replace(cohort.state, searched_after=cohort.state.windows)
        chains = aids.straighten(self.chains, rows[0], cohort.state.iteration, necks_only)
        if chains is None:
            return False
        self.chains = chains
        self._begin_warmup(cohort.state.straightenings + 1)
        return True

    def _restarts_without_lanes(self, rows: np.ndarray) -> bool:
        """If the vectorised density (`numerics.lanes`) differs from the plain one, start again without it."""
        if not self.chains.lanes_disagree(rows):
            return False
        self.chains = self.chains.with_programs(Programs(self.job, self.layout, in_lanes=False))
        self.cohorts = None
        return True

    def _drops_unresolved(self, cohort: Cohort) -> bool:
        """Take out the data sets that float32 cannot resolve, and say whether there were any."""
        rows = cohort.recorder.rows
        if self.job.dtype != np.float32 or not (why := unresolved(self.chains, rows, cohort.state)):
            return False
        assert self.cohorts is not None
        self.findings.failed |= why
        if (left := ~np.isin(rows, list(why))).any():
            cohort.recorder = cohort.recorder.part(left)
        else:
            self.cohorts = [other for other in self.cohorts if other is not cohort]
        return True

    def _run_chunk(self, cohort: Cohort) -> None:
        state, recorder, chains = cohort.state, cohort.recorder, self.chains
        stride, left = recorder.next_records(state)
        records, lead = min(left // stride, self._records_in_time(cohort, stride)), left % stride
        order = Order(
            state.iteration, records, stride, lead, state.origin, state.gain, recorder.accumulated
        )
        began, before = time.perf_counter(), chains.finished
        chains.advance(
            recorder.rows, order, functools.partial(recorder.take, state), state.in_warmup
        )
        if chains.finished > before:
            self._seconds = (time.perf_counter() - began) / (chains.finished - before)
        cohort.state = dataclasses.replace(
            state, iteration=state.iteration + lead + records * stride
        )
        recorder.after_chunk(cohort.state, records)

    def _records_in_time(self, cohort: Cohort, stride: int) -> int:
        groups = self.chains.groups(len(cohort.recorder.rows))
        device, seconds = self.chains.devices[0], CHUNK_SECONDS
        if on_cpu(device):
            fresh = self.chains.programs.advance(device).working_bytes
            seconds *= min(max(fresh / _WORKING_BYTES, 1), _MOST_LENGTHENING)
        records = max(int(seconds / self._seconds / groups / stride), 1)
        # On an accelerator, each number of records is another small program to slice them with.
        return records if self.chains.workspace.device is None else 1 << records.bit_length() - 1

    def _end_window(self, cohort: Cohort) -> None:
        state, recorder = cohort.state, cohort.recorder
        due = self._can_straighten(cohort) and schedule.may_search_for_funnels(state)
        on_trial = schedule.gives_plain_a_trial(state, self.settings, self.chains.size)
        if due and on_trial and state.stage == "check":
            if self._straightens(cohort, np.ones(len(recorder.rows), bool), necks_only=True):
                return
        elif due and not (on_trial or state.straightenings):
            suspect = warmup.suspects_funnels(self.chains, recorder, state, self.findings)
            if suspect.mean() > 0.5 and self._straightens(cohort, suspect):
                return
        evidence = warmup.end_window(self.chains, recorder, state, self.settings, self.findings)
        # Chains that still do not mix need a reparameterisation, or another one.
        overdue = state.straightenings or (
            on_trial and state.windows + 1 >= limits.WINDOWS_OF_PLAIN_TRIAL
        )
        if due and overdue and schedule.wants_mixing(state):
            suspect = ~evidence.mixed | bool(state.returns_to_warmup > 1)
            if suspect.mean() > 0.5 and self._straightens(cohort, suspect):
                return
        self.change(cohort, schedule.after_window(cohort.state, self.settings, evidence))

    def _end_draws(self, cohort: Cohort) -> None:
        state, rows = cohort.state, cohort.recorder.rows
        if self._restarts_without_lanes(rows) or self._drops_unresolved(cohort):
            return
        draws = self.draws_of(cohort)
        judged = draws.only(self.settings.judge) if self.settings.judge else draws
        weakest = None if self.settings.draws else state.weakest
        if weakest is not None and (
            more := schedule.topped_up(state, self.settings, ess_of(judged, weakest))
        ):
            self.move_on(cohort, more)
            return
        branches: Branches = {}
        scalars = sum(math.prod(shape[1:-2]) for shape in map(np.shape, draws.values.values()))
        if scalars > limits.MANY_SCALARS and not (self.job.many or self.settings.draws):
            # A few scalars can show that the run must go on, but it ends only after a check of all.
            found = self._assess(draws.some_entries(limits.ENTRIES_LOOKED_AT), bounded=False)
            if found.ess[0] < limits.PLAINLY_SHORT * self.settings.required_ess:
                branches = self._branches(cohort, draws, found)
                branches = {dataclasses.replace(s, weakest=None): at for s, at in branches.items()}
        if not branches or any(new.stage == "done" for new in branches):
            branches = self._branches(cohort, draws, found := self._assess(draws))
        if longer := self._lengthened_for_r_hat(next(iter(branches)), judged, found):
            self.move_on(cohort, longer)
            return
        back = np.any([at & new.in_warmup for new, at in branches.items()], axis=0)
        if not state.straightenings and self._straightens(cohort, back):
            return
        verdicts = {
            new: found.verdicts(np.flatnonzero(chosen))
            for new, chosen in branches.items()
            if new.stage == "done"
        }
        for part in self.change(cohort, branches):
            if part.state.stage == "check":
                warmup.shorten_steps(self.chains, part.recorder.rows)
            elif part.state.stage == "done":
                part.verdicts = verdicts[part.state]
                part.draws = draws if len(branches) == 1 else self.draws_of(part)

    def _lengthened_for_r_hat(
        self, state: RunState, judged: Draws, found: Assessment
    ) -> RunState | None:
        device, passed = self.chains.devices[0], state.stage == "done"
        if not (
            passed and on_cpu(device) and schedule.may_lengthen_for_r_hat(state, self.settings)
        ):
            return None
        if self.job.many or not found.verdicts(np.arange(1))[0].converged:
            return None
        # The loops over records, over iterations, and over the steps of a trajectory.
        loops = 2 + ("evaluations" in judged.counts)
        count = operations(self.chains.programs.advance(device).jaxpr, loops)
        tiles = -(-self.layout.tiles // self.job.workers)
        scalars = sum(math.prod(shape) for shape in judged.shapes.values())
        return schedule.lengthened_for_r_hat(
            state,
            found.largest_r_hat(0),
            limits.SECONDS_AN_OPERATION * count * tiles,
            limits.SECONDS_A_CHECKED_DRAW * scalars * self.layout.chains,
        )

    def _branches(self, cohort: Cohort, draws: Draws, found: Assessment) -> Branches:
        rates = {
            name: total.mean(axis=1) / draws.iterations for name, total in draws.counts.items()
        }
        own = self.findings.failed_checks(cohort.recorder.rows, found.ess, self.settings.judge)
        evidence = DrawEvidence(
            warmup.evaluations(rates),
            found.failed | own,
            found.ess,
            found.weakest,
            memory.room_for(draws),
        )
        return schedule.after_draws(cohort.state, self.settings, evidence)

    def _assess(self, draws: Draws, bounded: bool = True) -> Assessment:
        settings, space = self.settings, self.job.model.space
        # An exact draw may rightly round to its bound.
        bounded &= holds_density(self.chains.programs.carry.state)
        bounds = space.fixed_bounds() if bounded else None
        return Assessment(
            draws, settings.required_ess, settings.draws is None, settings.judge, bounds
        )

    def _apply_time_limit(self, cohort: Cohort, seconds: float) -> None:
        state = schedule.out_of_time(cohort.state, self.settings, seconds)
        if state is cohort.state:
            return
        if cohort.state.in_warmup:
            self.chains.reset_own_steps()
        self.move_on(cohort, state)
