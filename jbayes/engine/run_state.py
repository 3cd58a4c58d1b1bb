"""Where a cohort of data sets stands in its run, and the evidence on which it moves on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# By stage, the learning rate at which each chain adapts its own step size.
_GAINS = {"learn": 1.0, "last": 1.0, "settle": 0.6}

Phase = tuple[str, int]


@dataclass(frozen=True)
class RunState:
    """Where a cohort stands. It is stored as JSON, so its fields must keep their names."""

    first_window: int
    stage: str = "learn"
    # The phase runs from iteration `origin` to `stop`.
    origin: int = 0
    stop: int = 0
    iteration: int = 0
    windows: int = 0
    # Phases that are already decided, as (stage, iterations).
    queue: tuple[Phase, ...] = ()
    # The iteration at which the kept draws begin, their thinning, and the factor by which that has
    # grown.
    warmup: int = 0
    thin: int = 1
    further_thinning: int = 1
    # Density evaluations of a typical chain: in all, and for each iteration of the last phase.
    evaluations: float = 0.0
    evaluations_an_iteration: float = 1.0
    # In iterations, as warm-up measured it.
    autocorrelation_time: float = 1.0
    # Consecutive windows in which only some data sets had mixed; and consecutive convergence checks
    # whose failure a small ESS does not explain.
    windows_waited: int = 0
    failed_checks: int = 0
    step_size_cuts: int = 0
    returns_to_warmup: int = 0
    # The window after which the density was last searched for funnels, and how often warm-up has
    # restarted after a reparameterisation.
    searched_after: int | None = None
    straightenings: int = 0
    # The scalar with the smallest ESS, if ESS was the only check that failed last time.
    weakest: int | None = None
    # The target ESS divided by the ESS at the last check, and the consecutive checks at which that
    # ratio had hardly fallen.
    shortfall: float = 0.0
    stagnant_checks: int = 0
    # The seconds that lengthening the run for split R-hat was predicted to take.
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
    # In a "check": whether there were too many divergences or large energy errors.
    diverged: np.ndarray
    # Measured on `records` evenly spaced iterations, where `wants_mixing` asks for it.
    mixed: np.ndarray
    ess_a_chain: np.ndarray
    records: int
    # In a "check": the share of data sets in which some chain cannot move at the common step size.
    stranded: float = 0.0


class DrawEvidence(NamedTuple):
    evaluations_an_iteration: float
    # For each check of the verdict, the data sets that failed it.
    failed: Mapping[str, np.ndarray]
    ess: np.ndarray
    weakest: np.ndarray
    # The most draws per chain that fit in memory.
    room: int


# The next state of each part of a cohort, with a mask of its data sets.
Branches = dict[RunState, np.ndarray]
