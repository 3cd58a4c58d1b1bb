"""Where a run stands and what it does next. Decisions depend on draws, never on the clock."""

import math
from dataclasses import dataclass, field

import numpy as np

from jbayes.engine.plan import Plan
from jbayes.engine.warmup import fixed_windows, window_length
from jbayes.results.verdict import Verdict

_FEWEST_DRAWS = 64
_RETRIES = 3
_RESTS = 5
_REST_TRANSITIONS = 1024
# Failures that more draws will not cure.
_INCURABLE = ("finite", "outside", "start", "modes")
_GAINS = {"learn": 1.0, "last": 1.0, "settle": 0.6, "rest": 0.0, "draw": 0.0}


@dataclass
class Course:
    """A run is a series of legs: windows of warm-up, then stretches of draws. It is plain JSON."""

    first_window: int
    stage: str = "learn"
    # The leg runs from iteration `origin` to `stop`.
    origin: int = 0
    stop: int = 0
    iteration: int = 0
    windows: int = 0
    # Legs that are already decided, as (stage, iterations).
    queue: list[tuple[str, int]] = field(default_factory=list)
    # The iteration at which the kept draws begin.
    warmup: int = 0
    thin: int = 1
    # Draws in each of the first batches of the running summaries.
    batch: int = 1
    # Density evaluations of a typical chain: in all, and for each iteration of the last leg.
    evaluations: float = 0.0
    cost: float = 1.0
    # Windows in a row in which most data sets had mixed; checks in a row that more draws failed.
    mixed_streak: int = 0
    failed_streak: int = 0
    rests: int = 0
    retries: int = 0
    # Iterations for one effective draw, as warm-up measured it.
    memory: float = 1.0
    # The scalar with the smallest ESS, when that was all that the last check found wanting.
    weakest: int | None = None
    out_of_budget: bool = False
    # A sentence, if the clock or the user ended warm-up or the draws early.
    cut_short: str = ""

    @property
    def gain(self) -> float:
        return _GAINS[self.stage]

    @property
    def draws(self) -> int:
        return (self.iteration - self.warmup) // self.thin if self.stage in ("draw", "done") else 0

    def begin(self, plan: Plan) -> None:
        if plan.warmup is None:
            self.queue = [("learn", self.first_window)]
        else:
            self.queue = fixed_windows(plan.warmup, self.first_window)
        self.next_leg(plan)

    def next_leg(self, plan: Plan) -> None:
        if self.queue:
            self._enter(*self.queue.pop(0))
            return
        self.warmup = self.iteration
        # Draws much closer than the chains' memory cost space and time, and add nothing.
        spacing = min(self.memory / 4, self._affordable(plan) / 2 / _FEWEST_DRAWS)
        self.thin = plan.thin or (1 if plan.draws else max(1, int(spacing)))
        expected = plan.required_ess * self.memory / (plan.chains or 1) / 8
        first = min(expected, self._affordable(plan) / 2) / self.thin
        first = max(_FEWEST_DRAWS, min(2 * math.ceil(first / 2), plan.most_draws // 4))
        # Closing a batch costs several draws, so only a short run has batches of one.
        self.batch = 4 if (plan.draws or first) >= _FEWEST_DRAWS else 1
        self._enter("draw", (plan.draws or first) * self.thin)

    def charge(self, cost: float) -> None:
        self.cost = cost
        self.evaluations += cost * (self.stop - self.origin)

    def after_open_window(
        self, plan: Plan, mixed: np.ndarray, ess_a_chain: np.ndarray, records: int
    ) -> None:
        """Queue another window, or the end of a warm-up whose length was left open.

        The ESS was measured on `records` evenly spaced iterations of the window.
        """
        length, share = self.stop - self.origin, mixed.mean()
        ess = float(np.median(ess_a_chain).clip(1, length))
        # Records that look independent show only that the memory is no longer than their spacing.
        longest = self.memory if ess > records / 2 and self.windows > 1 else length
        self.memory = min(length / ess, longest)
        self.mixed_streak = self.mixed_streak + 1 if share >= 0.5 else 0
        # A few bad data sets may hold up the rest only so long.
        ready = self.mixed_streak >= (1 if share == 1 else 2 if share >= 0.9 else 4)
        drawing = (plan.draws or 0) * (plan.thin or 1) or plan.required_ess * self.memory / (
            plan.chains or 1
        )
        worth_tuning = self.windows < 2 or self.iteration + 2 * length < 0.1 * drawing
        if (ready and not worth_tuning) or self.evaluations > plan.evaluations / 5:
            self.queue = [("settle", max(self.first_window, length // 3)), self._rest(plan)]
        else:
            self.queue = [("learn", window_length(self.first_window, self.windows))]

    def after_rest(self, plan: Plan, troubled: np.ndarray) -> None:
        """The step size has just been cut where there was trouble; see whether that was enough."""
        if plan.warmup is None and troubled.mean() > 0.1 and self.rests < _RESTS:
            self.rests += 1
            self.queue = [self._rest(plan)]

    def after_draws(self, plan: Plan, verdicts: list[Verdict], room: int) -> None:
        """End the run, draw more, or return to warm-up.

        `room` is the most draws that fit in memory.
        """
        failing = [v for v in verdicts if v.failures and not set(v.failures) & set(_INCURABLE)]
        if plan.draws or not failing:
            self.stage = "done"
            return
        deep = [v for v in failing if set(v.failures) - {"ess"}]
        diverging = sum("divergences" in v.failures for v in failing) > len(verdicts) / 2
        self.weakest = failing[0].weakest if len(verdicts) == 1 and not deep else None
        # Few effective draws are reason enough for chains to disagree.
        unexplained = sum(v.ess > plan.required_ess or self.draws > 500 for v in deep)
        self.failed_streak = self.failed_streak + 1 if unexplained else 0
        widespread = unexplained > len(verdicts) / 2 and self.failed_streak >= 2
        affordable = plan.warmup is None and self.evaluations < plan.evaluations / 2
        if (diverging or widespread) and affordable and self.retries < _RETRIES:
            # The draws so far become warm-up.
            length = min(self.iteration - self.warmup, int(self._affordable(plan) / 2)) // 2 + 1
            self.queue = [self._rest(plan) if diverging else ("learn", length)]
            self.retries, self.failed_streak = self.retries + 1, 0
            self.next_leg(plan)
            return
        # An ESS from few draws is a rough guide, and a second check costs more than a margin.
        needs = [plan.required_ess / max(v.ess, 1) for v in failing]
        needs = [
            max(n * (1.2 if n > 1.5 else 1.07), 2 * (v in deep))
            for n, v in zip(needs, failing, strict=True)
        ]
        # Among many data sets the worst estimate is mostly noise, so the run grows by steps.
        usual = plan.required_ess / np.nanquantile(
            [min(max(v.ess, 1), 1e300) for v in verdicts], 0.2
        )
        growth = min(
            max(needs), 3 if deep else 16, max(1.3 * usual, 1.5) if len(verdicts) > 1 else 16
        )
        left = self._affordable(plan) / self.thin
        most = min(plan.most_draws, room, self.draws + int(left))
        wanted = min(2 * math.ceil(growth * self.draws / 2), most)
        outliers = len(failing) <= len(verdicts) / 2 and (self.failed_streak > 2 or min(needs) > 8)
        if wanted < 1.05 * self.draws or outliers or (diverging and self.failed_streak > 1):
            self.stage = "done"
            self.out_of_budget = True
        else:
            self.draw_more(wanted - self.draws)

    def draw_more(self, draws: int) -> None:
        self._enter("draw", draws * self.thin)

    def _affordable(self, plan: Plan) -> float:
        """The iterations that the rest of the budget pays for."""
        return max(plan.evaluations - self.evaluations, 0) / self.cost

    def _rest(self, plan: Plan) -> tuple[str, int]:
        return "rest", max(
            4,
            round(min(self.memory, self._affordable(plan) / 20)),
            min(_REST_TRANSITIONS // (plan.chains or 1), 16),
        )

    def _enter(self, stage: str, iterations: int) -> None:
        self.stage, self.origin, self.stop = stage, self.iteration, self.iteration + iterations
