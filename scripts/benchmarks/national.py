"""Evaluations of national size, each in a fresh process on all cores.

JBAYES_EARLIER may name a checkout of an earlier release, which then runs the first case too.
"""

import os
import subprocess
import sys

import numpy as np

import jbayes as jb
from benchmarks import population
from jbayes.models.equations.iterative import IterativeBlup

CASES = {
    "fit": ("fit", 100_000, 1, "random"),
    "fixed-herds": ("fit", 100_000, 1, "fixed"),
    "three-traits": ("fit", 100_000, 3, "random"),
    "blup-tenth": ("blup", 100_000, 1, "fixed"),
    "blup": ("blup", 1_000_000, 1, "fixed"),
    "blup-three-traits": ("blup", 1_000_000, 3, "fixed"),
}
_EARLIER_SECONDS = 300


def measured(case: str, seconds: float | None = None, **environment: str) -> str:
    command = [sys.executable, "-P", population.__file__, *map(str, CASES[case])]
    try:
        done = subprocess.run(
            command,
            env=os.environ | environment,
            timeout=seconds,
            stdout=subprocess.PIPE,
            check=True,
        )
    except subprocess.TimeoutExpired:
        return f"stopped after {seconds} s"
    return done.stdout.decode().strip()


def reliability_errors(traits: int, herds: str) -> str:
    """Of the approximation, at a size where exact PEVs can still be had."""
    model = population.model_of(*population.population(6000 // traits, traits), herds, known=True)
    exact, rough = (
        model.breeding_values(each).reliability
        for each in (jb.exact(model), IterativeBlup(model, model.built))
    )
    error = np.abs(rough - exact)
    return f"bias {np.mean(rough - exact):.4f}, mean {error.mean():.4f}, largest {error.max():.3f}"


def run(only: list[str]) -> None:
    print("National size")
    for case in (name for name in CASES if name in only or not only):
        print(f"  {case} {CASES[case][1:]}: {measured(case)}", flush=True)
    if "JBAYES_EARLIER" in os.environ and ("earlier" in only or not only):
        found = measured("fit", _EARLIER_SECONDS, PYTHONPATH=os.environ["JBAYES_EARLIER"])
        print(f"  fit, by the earlier release: {found}", flush=True)
    if "reliabilities" in only or not only:
        for case in (1, "random"), (1, "fixed"), (3, "random"):
            print(f"  errors of reliabilities, 6,000 effects {case}: {reliability_errors(*case)}")
