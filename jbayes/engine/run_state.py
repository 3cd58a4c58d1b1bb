"""Where a cohort of data sets stands in its run, and the evidence on which it moves on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# How strongly each chain adjusts its own step size.
_GAINS = {"learn": 1.0, "last": 1.0, "settle": 0.6}

Phase = tuple[str, int]


@dataclass(frozen=True)
class RunState:
    """Where a cohort stands. It is plain JSON."""

    first_window: int
    stage: str = "learn"
    # The phase runs from iteration `origin` to `stop`.
    origin: int = 0
    stop: int = 0
    iteration: int = 0
    windows: int = 0
    # Phases that are already decided, as (stage, iterations).
    queue: tuple[Phase, ...] = ()
    # The iteration at which the kept draws begin, their spacing, and how much that has been widened.
    warmup: int = 0
    thin: int = 1
    further_thinning: int = 1
    # Density evaluations of a typical chain: in all, and for each iteration of the last phase.
    evaluations: float = 0.0
    evaluations_an_iteration: float = 1.0
    # In iterations, as warm-up measured it.
    autocorrelation_time: float = 1.0
    # Windows in a row in which some data sets had mixed; checks in a row that more draws failed.
    windows_waited: int = 0
    failed_checks: int = 0
    step_size_cuts: int = 0
    returns_to_warmup: int = 0
    # The window after which the density was last searched for funnels, and how often warm-up
    # has begun again on a straightened posterior.
    searched_after: int | None = None
    straightenings: int = 0
    # The scalar with the smallest ESS, when that was all that the last check found wanting.
    weakest: int | None = None
    # How far short of its target the ESS fell at the last check, and the checks in a row at which
    # that had hardly changed.
    shortfall: float = 0.0
    stagnant_checks: int = 0
    # The seconds that lengthening the run for split R-hat was foreseen to take.
    seconds_for_r_hat: float = 0.0
    # "budget", "hopeless", "time" or "interrupt", if one of those ended warm-up or the draws.
    cut_short_by: str = ""

    @property
    def gain(self) -> float:
        return _GAINS.get(self.stage, 0.0)

    @property
    def in_warmup(self) -> bool:
        return self.stage not in ("draw", "done")

    @property
    def draws(self) -> int:
        return 0 if self.in_warmup else (self.iteration - self.warmup) // self.thin

    @property
    def planned_draws(self) -> int:
        return (self.stop - self.warmup) // self.thin


class WindowEvidence(NamedTuple):
    """Arrays have an entry for each data set of the cohort."""

    evaluations_an_iteration: float
    # Whether steps were too long, in a "check".
    diverged: np.ndarray
    # Measured on `records` evenly spaced iterations, where `wants_mixing` asks for it.
    mixed: np.ndarray
    ess_a_chain: np.ndarray
    records: int
    # In a "check", the share of data sets in which some chain cannot move at the common step size.
    stranded: float = 0.0


class DrawEvidence(NamedTuple):
    evaluations_an_iteration: float
    # For each check of the verdict, the data sets that failed it.
    failed: Mapping[str, np.ndarray]
    ess: np.ndarray
    weakest: np.ndarray
    # The most draws a chain that fit in memory.
    room: int


# The next state of each part of a cohort, with a mask of its data sets.
Branches = dict[RunState, np.ndarray]
