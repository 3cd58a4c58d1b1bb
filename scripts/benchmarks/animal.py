"""Animal models beside MCMCglmm, on one core, by the worst variance component."""

import math
import time

import pandas as pd

import jbayes as jb
from benchmarks.measure import Timing, show, table_of
from benchmarks.one_core import has_r, in_r, pinned
from benchmarks.reference import FOLDER

# The formula, the tables and the id column.
CASES = {
    "gryphon": (
        "bwt ~ 1 + (1 | animal)",
        "gryphon/gryphon.csv",
        "gryphon/gryphonped.csv",
        "animal",
    ),
    "milk": (
        "milk ~ lact + log(dim) + (1 | id) + (1 | id) + (1 | herd)",
        "milk/milk.csv",
        "milk/pedCows.csv",
        "id",
    ),
}
_PEER = {
    "gryphon": ("bwt ~ 1", ["animal"]),
    "milk": ("milk ~ lact + log(dim)", ["animal", "id", "herd"]),
}
_ITERATIONS, _BURN_IN = 13_000, 1000
# A run about as long as MCMCglmm's on gryphon, which like it stores no draws of the effects.
_LONG_ESS = 40_000


def ours(case: str, repeats: int, long: bool = False) -> list[Timing]:
    """From the tables in memory to the verdict. The first run compiles."""
    formula, records, pedigree, column = CASES[case]
    records, pedigree = pd.read_csv(FOLDER / records), pd.read_csv(FOLDER / pedigree)
    records = records.dropna(subset=formula.split()[0])

    def run(seed: int) -> Timing:
        began = time.perf_counter()
        model = jb.models.mixed(formula, records, genetic={column: jb.Animal(pedigree)})
        names = [f"var_{name}" for name in (*(g.name for g in model.groupings), "residual")]
        options = {"keep": names, "target_ess": _LONG_ESS} if long else {}
        fit = jb.sample(model, seed=seed, **options)
        return Timing(
            time.perf_counter() - began if fit.converged else math.inf, fit.summary(names)
        )

    return [run(seed) for seed in range(repeats + 1)]


def mcmcglmm(case: str, expanded: bool) -> Timing:
    """Parameter expansion gives our half-t priors; the other priors are the usual vague ones."""
    (_, records, pedigree, column), (fixed, groups) = CASES[case], _PEER[case]
    prior = "V=1, nu=3, alpha.mu=0, alpha.V=v" if expanded else "V=v/2, nu=0.002"
    found = in_r(f"""
    suppressMessages(library(MCMCglmm))
    d <- table("{records}"); ped <- table("{pedigree}"); ped[ped == 0] <- NA
    d <- d[!is.na(d${fixed.split()[0]}), ]; v <- var(d${fixed.split()[0]}); d$animal <- d${column}
    for (name in c({", ".join(map(repr, groups))})) d[[name]] <- factor(d[[name]])
    prior <- list(R=list(V=v/2, nu=0.002), G=rep(list(list({prior})), {len(groups)}))
    give("seconds", system.time(fit <- MCMCglmm({fixed}, ~ {" + ".join(groups)}, data=d,
        pedigree=ped[, c(1, 3, 2)], prior=prior, nitt={_ITERATIONS}, burnin={_BURN_IN}, thin=1,
        verbose=FALSE))[3])
    give("draws", fit$VCV)
    """)
    draws = found["draws"].reshape(len(groups) + 1, 1, -1)
    return Timing(
        found["seconds"][0], table_of(dict(zip([*groups, "residual"], draws, strict=True)))
    )


def run(repeats: int, only: list[str]) -> None:
    for case in (name for name in CASES if name in only or not only):
        cold, *warm = pinned(ours, case, repeats)
        runs = {"jbayes": sorted(warm, key=lambda t: t.ess / t.seconds)[(len(warm) - 1) // 2]}
        runs["jbayes, compilation included"] = cold
        if case == "gryphon":
            runs[f"jbayes, to ESS {_LONG_ESS:,}"] = pinned(ours, case, 1, True)[1]
        if has_r("MCMCglmm"):
            runs |= {"MCMCglmm": mcmcglmm(case, False), "MCMCglmm, expanded": mcmcglmm(case, True)}
        rates = {name: timing.ess / timing.seconds for name, timing in runs.items()}
        best = max((name for name in rates if "MCMC" in name), key=rates.get, default=None)
        show(f"{case}, one core", rates, "ESS/s", best)
        for name, timing in runs.items():
            means = ", ".join(f"{row} {mean:.4g}" for row, mean in timing.table["mean"].items())
            print(f"    {name}: ESS {timing.ess:,.0f} in {timing.seconds:.2f} s; {means}")
