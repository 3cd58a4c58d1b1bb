"""A whole run: its batches of data sets take turns on the cores or the devices."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jbayes.engine import batch as batches
from jbayes.engine import schedule
from jbayes.engine.batch import Batch
from jbayes.engine.executing.chains import Chains
from jbayes.engine.executing.programs import Programs, Resident
from jbayes.engine.executing.progress import Progress
from jbayes.engine.job import Job
from jbayes.engine.settings import Settings
from jbayes.engine.starting import choices
from jbayes.engine.starting.given import GivenInit, chains_in
from jbayes.engine.storing import memory
from jbayes.engine.thresholds import FEWEST_DRAWS
from jbayes.errors import InputError
from jbayes.numerics.programs import precision
from jbayes.numerics.threads import in_parallel, single_threaded_blas

# The threads that run batches synchronise only once in so many chunks, since each waits for the
# rest.
_CHUNKS_A_ROUND = 4


class Group(NamedTuple):
    """Data sets that share one compiled program: their positions in the call, and a key for each."""

    job: Job
    places: np.ndarray
    keys: np.ndarray
    # By position in the group, why a data set cannot be fitted. Another's data fill its row.
    refused: dict[int, str]


class Run:
    def __init__(
        self,
        groups: Sequence[Group],
        programs: Sequence[Programs],
        settings: Settings,
        init: GivenInit,
    ) -> None:
        self.groups = [g._replace(job=p.job) for g, p in zip(groups, programs, strict=True)]
        self.settings, self.job = settings, programs[0].job
        self._resident = Resident(self.job.dtype)
        # Each batch, and the places in the call of its data sets.
        self.batches: list[Batch] = []
        self.places: list[np.ndarray] = []
        for group, own in zip(self.groups, programs, strict=True):
            given, size = own.job.parse_init(init, own.layout.chains), own.layout.batch
            for first in range(0, len(group.places), size):
                rows = np.arange(first, min(first + size, len(group.places)))
                failed = {
                    i - first: why for i, why in group.refused.items() if 0 <= i - first < size
                }
                chains = Chains(own, rows, group.keys[rows])
                self.batches.append(Batch(chains, len(rows), settings, given, failed))
                self.places.append(group.places[rows])

    @staticmethod
    def planned(groups: Sequence[Group], settings: Settings, init: GivenInit) -> "Run":
        """A run before its first iteration, with all that `settings` leaves open chosen."""
        job, resident = groups[0].job, Resident(groups[0].job.dtype)
        chains = settings.chains or chains_in(init, job.kernel.target)
        if job.many:
            chains = chains or min(choices.chain_count(group.job) for group in groups)
        groups = [group._replace(refused=group.job.overruns() | group.refused) for group in groups]
        if all(len(group.refused) == len(group.places) for group in groups):
            raise InputError(groups[0].refused[0])
        _require_room(groups, settings.for_run(chains or 1, job.dtype.name, job.many))
        with host_arithmetic(job.dtype):
            programs = [choices.choose(group.job, chains, group.keys, resident) for group in groups]
        settings = settings.for_run(programs[0].layout.chains, job.dtype.name, job.many)
        _require_room(groups, settings)
        run = Run(groups, programs, settings, init)
        run._resident = resident
        return run

    @property
    def done(self) -> bool:
        return not any(batch.unfinished for batch in self.batches)

    @property
    def has_started(self) -> bool:
        """Whether any data set has started."""
        return any(batch.cohorts for batch in self.batches)

    def go(self, progress: Progress, interrupted: Callable[["Run"], bool]) -> None:
        """Run until done, or until `interrupted`, which is asked every second or so."""
        job, began = self.job, time.monotonic()
        waiting = collections.deque(batch for batch in self.batches if batch.unfinished)
        running: list[Batch | None] = [None] * (job.workers if job.many else 1)
        seconds = _CHUNKS_A_ROUND * batches.CHUNK_SECONDS * job.many

        def work(worker: int) -> None:
            devices = [job.devices[worker % len(job.devices)]] if job.many else job.devices
            while batch := running[worker] or _next_of(waiting):
                if not batch.chains.devices:
                    batch.chains.move_to(devices, self._resident)
                running[worker], before = batch, batch.unfinished
                with host_arithmetic(job.dtype):
                    batch.step(began)
                # Once few of a batch's data sets are left, the other batches go first.
                if not batch.unfinished or before > batch.count / 8 >= batch.unfinished:
                    batch.chains.leave_devices()
                    running[worker] = None
                    waiting.extend([batch] * bool(batch.unfinished))
                if time.monotonic() >= deadline:
                    return

        try:
            while waiting or any(running):
                deadline = time.monotonic() + seconds
                in_parallel(work, range(len(running)), len(running))
                self._show(progress)
                if interrupted(self):
                    return
        finally:
            for batch in self.batches:
                batch.chains.leave_devices()
            self._resident = Resident(job.dtype)

    def interrupt(self) -> bool:
        """End the draws that have begun, and say whether there are any."""
        drawn = False
        for batch in self.batches:
            for cohort in batch.cohorts or ():
                drawn |= cohort.state.draws > 0
                if cohort.state.stage == "draw" and cohort.state.draws:
                    cohort.state = dataclasses.replace(
                        cohort.state, stage="done", cut_short_by="interrupt"
                    )
        return drawn

    def extend(self, draws: int) -> None:
        """Make every data set go on until it has `draws` more than the longest has now."""
        every = [(batch, cohort) for batch in self.batches for cohort in batch.cohorts or ()]
        total = draws + max(cohort.state.draws for _, cohort in every)
        required = self.settings.required_ess
        self.change_settings(draws=total, target_ess=required, max_time=None)
        _require_room(self.groups, self.settings)
        for batch, cohort in every:
            if not cohort.state.in_warmup:
                state = dataclasses.replace(cohort.state, cut_short_by="")
                batch.move_on(cohort, schedule.extended(state, total - state.draws))

    def change_settings(self, **changes: Any) -> None:
        self.settings = dataclasses.replace(self.settings, **changes)
        for batch in self.batches:
            batch.settings = self.settings

    def _show(self, progress: Progress) -> None:
        batch = self.batches[0]
        if self.job.many:
            total = sum(map(len, self.places))
            progress.show("data sets", total - sum(b.unfinished for b in self.batches), total)
        elif batch.cohorts and (state := batch.cohorts[0].state).in_warmup:
            progress.show("warm-up", state.iteration, self.settings.warmup)
        elif batch.cohorts:
            progress.show("sampling", state.draws, state.planned_draws)


@contextlib.contextmanager
def host_arithmetic(dtype: DTypeLike) -> Iterator[None]:
    """For starts and tuning in NumPy, which expect NaNs and infinities and so must not warn of them."""
    with np.errstate(all="ignore"), single_threaded_blas(), precision(dtype):
        yield


def _next_of(waiting: collections.deque[Batch]) -> Batch | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None


def _require_room(groups: Sequence[Group], settings: Settings) -> None:
    draws = settings.draws or settings.common_length or FEWEST_DRAWS
    draws += (settings.warmup or 100) * settings.keep_warmup
    shapes = [(group.job.shapes, len(group.places)) for group in groups]
    memory.require_room(shapes, settings.chains or 1, draws)
