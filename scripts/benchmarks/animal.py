"""Animal models beside MCMCglmm, on one core, by the worst (co)variance."""

import math
import time
from typing import NamedTuple

import pandas as pd

import jbayes as jb
from benchmarks.measure import Timing, show, table_of
from benchmarks.one_core import has_r, in_r, pinned
from benchmarks.reference import FOLDER


class Case(NamedTuple):
    traits: list[str]
    fixed: list[str]
    # The first is genetic, and a second term for that column is the permanent environment.
    groups: list[str]
    records: str
    pedigree: str


_GRYPHON = "gryphon/gryphon.csv", "gryphon/gryphonped.csv"
CASES = {
    "gryphon": Case(["bwt"], [], ["animal"], *_GRYPHON),
    "gryphon-2": Case(["bwt", "tarsus"], [], ["animal"], *_GRYPHON),
    "bluetit-2": Case(
        ["tarsus", "back"],
        ["sex", "hatchdate"],
        ["animal", "fosternest"],
        "bluetit/BTdata.csv",
        "bluetit/BTped.csv",
    ),
    "milk": Case(
        ["milk"], ["lact", "log(dim)"], ["id", "id", "herd"], "milk/milk.csv", "milk/pedCows.csv"
    ),
}
_ITERATIONS, _BURN_IN = 13_000, 1000


def ours(name: str, repeats: int) -> list[Timing]:
    """From the tables in memory to the verdict. The first run compiles."""
    case = CASES[name]
    records, pedigree = pd.read_csv(FOLDER / case.records), pd.read_csv(FOLDER / case.pedigree)
    records = records.dropna(subset=case.traits, how="all")
    right = " + ".join([*case.fixed, *(f"(1 | {group})" for group in case.groups)])

    def run(seed: int) -> Timing:
        began = time.perf_counter()
        genetic = {case.groups[0]: jb.Animal(pedigree)}
        model = jb.models.mixed(
            [f"{trait} ~ {right}" for trait in case.traits], records, genetic=genetic
        )
        fit = jb.sample(model, seed=seed)
        seconds = time.perf_counter() - began if fit.converged else math.inf
        kind = "cov_" if len(case.traits) > 1 else "var_"
        return Timing(seconds, fit.summary([name for name in fit.draws if name.startswith(kind)]))

    return [run(seed) for seed in range(repeats + 1)]


def mcmcglmm(name: str, expanded: bool) -> Timing:
    """Parameter expansion gives priors like our half-t ones; the others are the usual vague ones."""
    case = CASES[name]
    width, groups = len(case.traits), ["animal", *case.groups[1:]]
    vague = f"V=v/2, nu={width - 1}.002"
    prior = f"V=diag({width}), nu=3, alpha.mu=rep(0, {width}), alpha.V=v" if expanded else vague
    fixed, random, residual = f"{case.traits[0]} ~ {' + '.join(case.fixed) or 1}", groups, "units"
    if width > 1:
        fixed = f"cbind({', '.join(case.traits)}) ~ " + " + trait:".join(["trait - 1", *case.fixed])
        random, residual = [f"us(trait):{group}" for group in groups], "us(trait):units"
    found = in_r(f"""
    suppressMessages(library(MCMCglmm))
    d <- table("{case.records}"); ped <- table("{case.pedigree}", na.strings=c("", "NA", "0"))
    y <- d[c({", ".join(map(repr, case.traits))})]; d <- d[rowSums(!is.na(y)) > 0, ]
    v <- diag(sapply(y, var, na.rm=TRUE), {width}); d$animal <- d${case.groups[0]}
    for (name in c({", ".join(map(repr, groups))})) d[[name]] <- factor(d[[name]])
    prior <- list(R=list({vague}), G=rep(list(list({prior})), {len(groups)}))
    give("seconds", system.time(fit <- MCMCglmm({fixed}, ~ {" + ".join(random)}, ~ {residual},
        family=rep("gaussian", {width}), data=d, pedigree=ped[, c(1, 3, 2)], prior=prior,
        nitt={_ITERATIONS}, burnin={_BURN_IN}, thin=1, verbose=FALSE))[3])
    give("draws", fit$VCV)
    """)
    names = [f"{group} {entry}" for group in (*groups, "residual") for entry in range(width**2)]
    draws = found["draws"].reshape(len(names), 1, -1)
    return Timing(found["seconds"][0], table_of(dict(zip(names, draws, strict=True))))


def run(repeats: int, only: list[str]) -> None:
    for case in (name for name in CASES if name in only or not only):
        cold, *warm = pinned(ours, case, repeats)
        runs = {"jbayes": sorted(warm, key=lambda t: t.ess / t.seconds)[(len(warm) - 1) // 2]}
        runs["jbayes, compilation included"] = cold
        if has_r("MCMCglmm"):
            runs |= {"MCMCglmm": mcmcglmm(case, False), "MCMCglmm, expanded": mcmcglmm(case, True)}
        rates = {name: timing.ess / timing.seconds for name, timing in runs.items()}
        best = max((name for name in rates if "MCMC" in name), key=rates.get, default=None)
        show(f"{case}, one core", rates, "ESS/s", best)
        for name, timing in runs.items():
            means = ", ".join(f"{row} {mean:.4g}" for row, mean in timing.table["mean"].items())
            print(f"    {name}: ESS {timing.ess:,.0f} in {timing.seconds:.2f} s; {means}")
