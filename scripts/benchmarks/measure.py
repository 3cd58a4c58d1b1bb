"""The one method: ESS a second with warm-up included, counted only if the answer is right."""

import importlib.util
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jbayes as jb
from jbayes.results.draws import Draws, from_users
from jbayes.results.tables import frame, summary

Moments = Mapping[str, tuple[float, float]]


class Timing(NamedTuple):
    seconds: float
    table: Any

    @property
    def ess(self) -> float:
        return float(self.table[["ess_bulk", "ess_tail"]].min(axis=None))

    def rate(self, reference: Moments) -> float:
        """ESS a second; 0 if a mean or an sd is further off than Monte Carlo error allows."""
        slack = max(0.1, 5 / self.ess**0.5)
        for name, (mean, sd) in reference.items():
            row = self.table.loc[name]
            if not (abs(row["mean"] - mean) < slack * sd and abs(row["sd"] / sd - 1) < slack):
                return 0.0
        return self.ess / self.seconds


def table_of(draws: Mapping[str, np.ndarray]) -> Any:
    """A peer's draws get the same estimators as ours, off the clock."""
    values = {name: from_users(name, array) for name, array in draws.items()}
    plain = Draws(values, np.arange(len(next(iter(draws.values())))))
    return frame(plain, summary(plain))


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = function()
    return time.perf_counter() - began, result


def peak_megabytes() -> float:
    """Of this process, on Linux. `ru_maxrss` would count its parent's peak too."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def ours(model: jb.Model, sampler: Any = None, **settings: Any) -> Callable[[int], Timing]:
    """The whole call to `sample` is timed, its convergence checks included."""

    def run(seed: int) -> Timing:
        seconds, fit = timed(lambda: jb.sample(model, sampler, seed=seed, **settings))
        return Timing(seconds if fit.converged else np.inf, fit.summary())

    run(0)
    return run


def side_by_side(
    contenders: Mapping[str, Callable[[int], float]], repeats: int
) -> dict[str, float]:
    """Median scores. Contenders take turns, so that a slow spell of the machine hits them all."""
    rounds = [
        {name: run(seed) for name, run in contenders.items()} for seed in range(1, repeats + 1)
    ]
    # A peer's run that failed does not count against it; one of ours does.
    return {
        name: statistics.median([r[name] for r in rounds if r[name] or "jbayes" in name] or [0.0])
        for name in contenders
    }


def installed(*packages: str) -> bool:
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    if missing:
        print(f"  skipped a peer: {', '.join(missing)} is not installed")
    return not missing


def show(title: str, scores: Mapping[str, float], unit: str, baseline: str | None = None) -> None:
    print(title)
    for name, score in scores.items():
        ratio = f"{score / scores[baseline]:9.2f}×" if scores.get(baseline or "") else ""
        print(f"  {name:<44}{score:>14,.{0 if score >= 100 else 3}f} {unit}{ratio}", flush=True)
