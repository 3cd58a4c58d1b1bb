"""Peak memory and time a sweep for a large pedigree and marker panel, and a tenth of each."""

import resource

import numpy as np
import pandas as pd

import jbayes as jb
from benchmarks.measure import timed
from benchmarks.one_core import fresh

# A user's own array stays in memory too.
_held = []


def animals(size: int, method: str | None = "gibbs") -> jb.Model:
    """Ten generations of random mating, with one sire to 50 offspring and h2 = 0.3."""
    rng, each = np.random.default_rng(1), size // 10
    parents, value = np.zeros((size + 1, 2), int), rng.normal(0, 0.3**0.5, size + 1)
    for start in range(each + 1, size, each):
        born = slice(start, start + each)
        parents[born, 0] = start - each + rng.integers(each // 50, size=each)
        parents[born, 1] = start - 1 - rng.integers(each // 2, size=each)
        value[born] = value[parents[born]].mean(1) + value[born] * 0.5**0.5
    pedigree = pd.DataFrame({"id": range(size + 1), "sire": parents[:, 0], "dam": parents[:, 1]})[
        1:
    ]
    records = pd.DataFrame({"id": pedigree.id, "y": value[1:] + rng.normal(0, 0.7**0.5, size)})
    return jb.models.mixed(
        "y ~ (1 | id)", records, genetic={"id": jb.Animal(pedigree)}, method=method
    )


def markers(count: int, width: int) -> jb.Model:
    """Independent markers, one in 100 with an effect, and h2 = 0.5."""
    rng = np.random.default_rng(1)
    X = rng.integers(3, size=(count, width), dtype=np.int8)
    _held.append(X)
    value = X[:, ::100] @ rng.normal(size=width // 100)
    return jb.models.markers("y ~ 1", {"y": value / value.std() + rng.normal(size=count)}, X)


CASES = {
    "animals-tenth": (animals, (10_000,), 2000),
    "animals": (animals, (100_000,), 200),
    "markers-tenth-individuals": (markers, (1000, 50_000), 16),
    "markers-tenth-markers": (markers, (10_000, 5000), 16),
    "markers": (markers, (10_000, 50_000), 16),
}


def measure(case: str, converge: bool) -> str:
    build, size, sweeps = CASES[case]
    set_up, model = timed(lambda: build(*size))
    if converge:
        seconds, fit = timed(lambda: jb.sample(model, seed=1))
        h2 = fit.summary("h2").iloc[0]
        result = f"{seconds:.0f} s, converged {fit.converged}, h2 {h2['mean']:.3f} ± {h2['sd']:.3f}"
    else:
        runs = [
            timed(lambda n=n: jb.sample(model, seed=1, warmup=1, draws=4, thin=n))
            for n in (1, 1, 1 + sweeps // 4)
        ]
        fit = runs[2][1]
        result = f"{1e3 * (runs[2][0] - runs[1][0]) / sweeps / fit.info['chains']:.2f} ms a sweep and chain"
        # Running summaries are at their largest after 32 draws.
        del runs, fit
        fit = jb.sample(model, seed=1, warmup=1, draws=36)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return f"set-up {set_up:.1f} s, {fit.info['chains']} chains, {result}, peak {peak:.2f} GB"


def run(only: list[str]) -> None:
    """With "converge" among `only`, each is a run to convergence. Animals use the Gibbs sampler."""
    print("Size, on all cores")
    for case in [name for name in CASES if name in only] or CASES:
        print(f"  {case} {CASES[case][1]}: {fresh(measure, case, 'converge' in only)}", flush=True)
