"""The host loop: it takes a run through its legs, a compiled chunk at a time."""

import copy
import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jbayes.engine import store, warmup
from jbayes.engine.chains import Chains
from jbayes.engine.chunk import Order
from jbayes.engine.course import Course
from jbayes.engine.plan import Plan
from jbayes.engine.progress import Progress
from jbayes.engine.recorder import Recorder
from jbayes.engine.starts import Starts
from jbayes.errors import listing
from jbayes.model.data import cast
from jbayes.numerics.records import Tree
from jbayes.results import verdict
from jbayes.results.draws import Draws
from jbayes.results.verdict import Verdict
from jbayes.samplers.protocol import Window

# How often the loop comes back to show progress, notice Ctrl-C and write checkpoints.
_CHUNK_SECONDS = 0.3
# Fewer chains than this reach no useful ESS unless each is long enough to be judged alone.
_MANY_CHAINS, _LONG_CHAIN_ESS = 64, 6
_RESTART_REASONS = (
    "were not finite or could not move",
    "sat where the posterior has negligible mass",
)


class Snapshot(NamedTuple):
    """With the draws so far, all that is needed to go on bit for bit. `facts` is plain JSON."""

    facts: dict[str, Any]
    arrays: list[np.ndarray]


class Run:
    def __init__(self, chains: Chains, plan: Plan, labels: Draws) -> None:
        """`labels` has no draws yet, only what describes them."""
        self.chains, self.plan, self._labels = chains, plan, labels
        self.layout, self.kernel = chains.layout, chains.workers.kernel
        first = self.kernel.sampler.first_window(self.kernel.target.size)
        self.course = Course(max(first, 32 // self.layout.chains))
        self.recorder = Recorder(chains, self.course, plan.keep_warmup)
        # By data set: "notes" to report, "doubts" that draws cannot show, and why it was "refused".
        self.remarks: dict[str, dict[str, Any]] = {"notes": {}, "doubts": {}, "refused": {}}
        self.groups = np.zeros(self.layout.chains, int)
        self.restarts = np.zeros((self.layout.datasets, len(_RESTART_REASONS)), int)
        # The watched values halfway through the last window that was learnt from.
        self.midway = np.zeros((self.layout.datasets, 0, self.layout.chains))
        self.unsettled = np.zeros((self.layout.datasets, len(self.kernel.target.space.names)), bool)
        # The sampler's counts in this window, or in all kept draws.
        self.counts = chains.blank_counts()
        self._seconds_an_iteration = _CHUNK_SECONDS / first
        self._judged: tuple[int, Draws, list[Verdict]] | None = None

    def start(self, starts: Starts) -> None:
        self.groups = starts.groups
        self.remarks["notes"] = {str(i): notes for i, notes in starts.notes.items()}
        self.remarks["doubts"] = {str(i): doubt for i, doubt in starts.doubts.items()}
        self.refuse(starts.failed)
        self.chains.start(starts.theta)
        self.course.begin(self.plan)

    def refuse(self, reasons: dict[int, str]) -> None:
        """Mark data sets as failed whose places others have taken."""
        self.remarks["refused"] |= {str(index): reason for index, reason in reasons.items()}

    def go(self, progress: Progress, interrupted: Callable[["Run"], bool]) -> None:
        """Run until done, out of time, or `interrupted`, which is asked after every chunk."""
        course, began = self.course, time.monotonic()
        while course.stage != "done":
            self._chunk()
            if course.stage == "draw":
                progress.show(
                    "sampling", course.draws, (course.stop - course.warmup) // course.thin
                )
            else:
                progress.show("warm-up", course.iteration, self.plan.warmup)
            if course.iteration == course.stop:
                self._end_draws() if course.stage == "draw" else self._end_window()
            if interrupted(self):
                return
            if course.stage != "done":
                self._mind_the_time(time.monotonic() - began)

    def draws(self) -> Draws:
        """The draws so far."""
        for array in self.recorder.records.values.values():
            array[[int(index) for index in self.remarks["refused"]]] = (
                np.nan if array.dtype.kind == "f" else 0
            )
        return dataclasses.replace(
            self._labels,
            groups=self.groups,
            counts=self.counts,
            iterations=self.course.iteration - self.course.warmup,
            **self.recorder.contents(),
        )

    def result(self) -> tuple[Draws, list[Verdict]]:
        """The draws so far, and a verdict for each data set."""
        draws, verdicts = self._judge(provisional=False)
        return draws, [self._annotated(index, judged) for index, judged in enumerate(verdicts)]

    def snapshot(self) -> Snapshot:
        facts = {
            "plan": dataclasses.asdict(self.plan),
            "layout": dataclasses.asdict(self.layout),
            "course": dataclasses.asdict(self.course),
            "remarks": copy.deepcopy(self.remarks),
        }
        return Snapshot(facts, jax.tree.leaves(self._changing()))

    def restore(self, snapshot: Snapshot, draws: Draws) -> None:
        vars(self.course).update(copy.deepcopy(snapshot.facts["course"]))
        self.remarks, recorder = copy.deepcopy(snapshot.facts["remarks"]), self.recorder
        arrays = jax.tree.structure(self._changing()).unflatten(map(np.array, snapshot.arrays))
        self.chains.carry, self.chains.tuning, recorder.running, recorder.watch = arrays[:4]
        self.groups, self.restarts, self.counts, self.midway, self.unsettled = arrays[4:]
        if self.course.draws:
            recorder.records = recorder.records._replace(values=draws.values, stats=draws.stats)
        recorder.warmup = draws.warmup or recorder.warmup
        if self.course.stage != "done":
            recorder.make_room()

    def _changing(self) -> Tree:
        recorded = self.recorder.running, self.recorder.watch
        own = self.groups, self.restarts, self.counts, self.midway, self.unsettled
        return self.chains.carry, self.chains.tuning, *recorded, *own

    def _chunk(self) -> None:
        course = self.course
        if course.iteration == course.origin:
            self.recorder.begin_leg()
            if course.draws == 0:
                self.counts = self.chains.blank_counts()
        stride, left, accumulated = self.recorder.next_records()
        affordable = int(_CHUNK_SECONDS / self._seconds_an_iteration / stride)
        records, lead = min(left // stride, max(affordable, 1)), left % stride
        order = Order(
            course.iteration, records, stride, lead, course.origin, course.gain, accumulated
        )
        began = time.perf_counter()
        counts = self.chains.advance(order, self.recorder.take, watching=course.stage != "draw")
        iterations = lead + records * stride
        self._seconds_an_iteration = (time.perf_counter() - began) / iterations
        course.iteration += iterations
        self.counts = {name: total + counts[name] for name, total in self.counts.items()}
        self.recorder.after_chunk()

    def _end_window(self) -> None:
        course = self.course
        length = course.stop - course.origin
        course.charge(self._typical("evaluations", length, default=1))
        if course.stage != "rest":
            self._adapt(length)
        else:
            troubled = warmup.troubled(self.counts, length, self.layout.datasets)
            self._calm(troubled)
            course.after_rest(self.plan, troubled)
            if not course.queue and self.layout.chains >= _MANY_CHAINS:
                end = self.recorder.watch.parameters[:, -1]
                self.unsettled = warmup.unsettled(self.midway, end, self.kernel.target.space)
        if course.stage == "learn" and not course.queue:
            mixed, ess_a_chain = np.zeros(self.layout.datasets, bool), np.ones(1)
            if course.windows > 1:
                size = self.kernel.target.size
                mixed, ess_a_chain = warmup.mixing(self.recorder.watch, self.layout.chains, size)
            records = self.recorder.watch.parameters.shape[1]
            course.after_open_window(self.plan, mixed[self._live()], ess_a_chain, records)
        course.next_leg(self.plan)

    def _adapt(self, length: int) -> None:
        course, chains, watch = self.course, self.chains, self.recorder.watch
        health = warmup.health(watch, self.kernel.target.size, length, course.windows)
        window = Window(
            observed=watch.observed,
            usable=health.usable,
            iterations=length,
            elapsed=course.iteration,
            index=course.windows,
            stage=course.stage,
        )
        before = chains.carry.state, chains.tuning
        after = self.kernel.sampler.adapt(*before, window)
        state, chains.tuning = jax.tree.map(lambda x, old: np.array(x, old.dtype), after, before)
        if course.stage == "learn":
            self.restarts += warmup.restart(state, health, self.groups)
        chains.carry = chains.carry._replace(state=state)
        course.windows += 1
        if course.stage != "settle":
            self.midway = watch.parameters[:, watch.parameters.shape[1] // 2].copy()

    def _end_draws(self) -> None:
        course = self.course
        course.charge(self._typical("evaluations", course.iteration - course.warmup, default=1))
        draws, required = self.draws(), self.plan.required_ess
        if course.weakest is not None and self.plan.draws is None:
            # While the weakest scalar is a little short, the others need no second look.
            ess = verdict.ess_of(draws, course.weakest)
            if 0.6 * required < ess < required and draws.length < self.plan.most_draws // 2:
                course.draw_more(2 * math.ceil(draws.length * (1.07 * required / ess - 1) / 2))
                course.weakest = None
                return
        draws, judged = self._judge(provisional=self.plan.draws is None)
        verdicts = [self._annotated(index, each) for index, each in enumerate(judged)]
        course.after_draws(self.plan, verdicts, store.room_for(draws))
        if course.stage not in ("draw", "done"):
            self._calm(np.array(["divergences" in v.failures for v in verdicts]))

    def _calm(self, troubled: np.ndarray) -> None:
        calmer = self.kernel.sampler.calm(self.chains.tuning, troubled)
        self.chains.tuning = cast(calmer, self.chains.workers.dtype)

    def _mind_the_time(self, elapsed: float) -> None:
        """An open warm-up may take half of the time. A run that is cut short still draws a little."""
        course, limit = self.course, self.plan.seconds
        sentence = f"The run reached its limit of {limit:g} s; raise max_time."
        if course.stage == "draw":
            if elapsed >= limit and course.draws > 0:
                course.stage, course.cut_short = "done", sentence
        elif elapsed >= (limit / 2 if self.plan.warmup is None else limit):
            carry = self.chains.carry
            self.chains.carry = carry._replace(state=self.kernel.sampler.freeze(carry.state))
            course.queue, course.cut_short, course.memory = [], sentence, 1.0
            course.next_leg(self.plan)

    def _judge(self, provisional: bool) -> tuple[Draws, list[Verdict]]:
        if self._judged is not None and self._judged[0] == self.course.iteration:
            return self._judged[1:]
        draws = self.draws()
        verdicts = verdict.judge(draws, self.plan.required_ess, provisional)
        if not (
            provisional
            and np.mean([bool({"ess", "finite"} & set(v.failures)) for v in verdicts]) > 0.5
        ):
            self._judged = self.course.iteration, draws, verdicts
        return draws, verdicts

    def _annotated(self, index: int, judged: Verdict) -> Verdict:
        failures, notes = dict(judged.failures), list(self.remarks["notes"].get(str(index), []))
        if str(index) in self.remarks["refused"]:
            return Verdict({"start": self.remarks["refused"][str(index)]})
        if self.unsettled[index].any() and judged.ess < _LONG_CHAIN_ESS * self.layout.chains:
            flagged = np.array(self.kernel.target.space.names)[self.unsettled[index]]
            if names := [name for name in flagged if name in self._labels.continuous]:
                failures["unsettled"] = verdict.SENTENCES["unsettled"].format(names=listing(names))
        if str(index) in self.remarks["doubts"]:
            failures["modes"] = self.remarks["doubts"][str(index)]
        for count, reason in zip(self.restarts[index], _RESTART_REASONS, strict=True):
            if count:
                notes.append(f"Warm-up restarted {count:,} of the chains, which {reason}.")
        if self.course.out_of_budget and failures:
            failures["budget"] = (
                f"The run ended after {self.course.iteration:,} iterations without converging, at "
                "its budget. To go on regardless, set warmup and draws, or call extend."
            )
        elif self.course.cut_short and failures:
            failures["budget"] = self.course.cut_short
        elif self.course.cut_short:
            notes.append(self.course.cut_short)
        return Verdict(failures, notes + judged.notes, judged.ess)

    def _typical(self, count: str, iterations: int, default: float = 0) -> float:
        """A count for one chain and iteration, in the median data set."""
        if count not in self.counts:
            return default
        return float(np.median(self.counts[count].mean(axis=1))) / iterations

    def _live(self) -> np.ndarray:
        live = np.ones(self.layout.datasets, bool)
        live[[int(index) for index in self.remarks["refused"]]] = False
        return live if live.any() else ~live
