"""Marker models beside BGLR, under BGLR's default priors, on one core and in float64."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

import jbayes as jb
from benchmarks.measure import table_of, timed
from benchmarks.one_core import has_r, in_r, pinned
from benchmarks.reference import FOLDER
from jbayes.priors import Gamma, InverseGamma

MODELS = {
    "ridge": "BRR",
    "bayes_a": "BayesA",
    "bayes_b": "BayesB",
    "bayes_c": "BayesC",
    "lasso": "BL",
}
# The trait's table and column, and how many leading columns of the genotypes are ids.
_DATA = {"wheat": ("Y.csv", "1", 0), "mice": ("pheno.csv", "Obesity.BMI", 1)}
_SWEEPS = {"wheat": 1500, "mice": 100}
# BGLR's iterations, from which its ESS an iteration is estimated, and its default burn-in.
_LONG, _BURN_IN = {"wheat": 20_000, "mice": 3500}, 500


def load(case: str) -> tuple[pd.DataFrame, np.ndarray]:
    file, trait, skip = _DATA[case]
    y = pd.read_csv(FOLDER / case / file)[trait]
    return pd.DataFrame({"y": y}), pd.read_csv(FOLDER / case / "X.csv.gz").iloc[:, skip:].to_numpy()


def as_in_bglr(prior: str, records: pd.DataFrame, X: np.ndarray, **options: Any) -> jb.Model:
    """BGLR puts each prior's mode where markers and residual share the variance equally."""
    half, spread = records.y.var() / 2, X.var(0).sum()
    scale = 7 * half / spread * (2 if prior in ("bayes_b", "bayes_c") else 1)
    priors: dict = {"residual": InverseGamma(2.5, 7 * half / 2)}
    if prior == "lasso":
        priors["marker/residual"] = InverseGamma(1.1, 2 * 0.1 / (2 * spread))
    elif prior in ("bayes_a", "bayes_b"):
        priors["marker"] = Gamma(1.1, 3 * 0.1 / scale)
    else:
        priors["marker"] = InverseGamma(2.5, scale / 2)
    if prior in ("bayes_b", "bayes_c"):
        priors["pi"] = (6, 6)
    return jb.models.markers("y ~ 1", records, X, prior=prior, priors=priors, **options)


def bglr(case: str, prior: str, iterations: int, thin: int = 0) -> dict[str, np.ndarray]:
    """Seconds for the set-up and for a sweep; or with `thin`, the draws."""
    file, trait, skip = _DATA[case]
    found = in_r(f"""
    library(BGLR)
    y <- table("{case}/{file}", check.names=FALSE)[["{trait}"]]
    X <- table("{case}/X.csv.gz"); X <- scale(as.matrix(X[(1 + {skip}):ncol(X)]), scale=FALSE)
    run <- function(n, thin, save) system.time(BGLR(y, ETA=list(list(X=X, model="{MODELS[prior]}",
        saveEffects=save)), nIter=n, burnIn=0, thin=thin, verbose=FALSE), gcFirst=TRUE)[3]
    run(5, 5, FALSE); set_up <- run(5, 5, FALSE); give("set_up", set_up)
    if ({thin} == 0) give("sweep", (run({iterations} + 5, 5, FALSE) - set_up) / {iterations}) else {{
        run({iterations}, {thin}, TRUE)
        give("effects", t(readBinMat("ETA_1_b.bin"))); give("var_residual", scan("varE.dat", quiet=TRUE))
    }}
    """)
    if thin:
        X, skipped = load(case)[1], _BURN_IN // thin
        effects, residual = found["effects"].reshape(-1, X.shape[1]), found["var_residual"]
        genomic = (effects @ X.T).var(1)
        draws = {"effect": effects, "var_residual": residual, "h2": genomic / (genomic + residual)}
        return {name: values[None, skipped:] for name, values in draws.items()}
    return found


def our_sweeps(case: str, priors: list[str]) -> dict[tuple[str, int], float]:
    data = load(case)
    return {
        (p, n): _a_sweep(as_in_bglr(p, *data, method="gibbs"), n, _SWEEPS[case])
        for p in priors
        for n in (1, 16)
    }


def _a_sweep(model: jb.Model, chains: int, count: int) -> float:
    """Seconds a sweep and chain, from two whole runs. Like BGLR, they summarise one in five."""
    count //= 1 if chains == 1 else 2

    def seconds(draws: int) -> float:
        options = {"chains": chains, "warmup": 1, "draws": draws, "thin": 5}
        return timed(lambda: jb.sample(model, seed=1, **options))[0]

    seconds(4)
    return (seconds(4 + count // 5) - seconds(4)) / (count * chains)


def default_runs(build: Callable[[], jb.Model], seeds: int = 3) -> tuple[float, float, float, dict]:
    """The median warm run from the tables in memory: its seconds, the first call's, its ESS, its info."""
    compiling = timed(lambda: jb.sample(build(), seed=0, warmup=1, draws=4))[0]
    runs = [timed(lambda s=s: jb.sample(build(), seed=1 + s)) for s in range(seeds)]
    seconds, fit = sorted(runs, key=lambda run: run[0])[seeds // 2]
    ess = fit.summary(["var_residual", "h2"])[["ess_bulk", "ess_tail"]].min(axis=None)
    return seconds if all(fit.converged for _, fit in runs) else np.inf, compiling, ess, fit.info


def our_run(case: str, prior: str) -> tuple[float, float, float, dict]:
    data = load(case)
    return default_runs(lambda: as_in_bglr(prior, *data), 3 if case == "wheat" else 1)


def report(name: str, ours: tuple[float, float, float, dict], peer: float, each: float) -> None:
    (seconds, compiling, ess, info), kept = ours, ours[3]["draws"] * ours[3]["thin"]
    reached = seconds * (info["warmup"] + kept * min(1000 / ess, 1)) / (info["warmup"] + kept)
    print(
        f"  {name:<14}BGLR {peer:.1f} (projected from {each:.0f} iterations an ESS); whole default "
        f"run {seconds:.2f} ({peer / seconds:.1f}×) with ESS {ess:,.0f} and warm-up "
        f"{info['warmup']:,}; prorated {reached:.2f} ({peer / reached:.1f}×); compilation {compiling:.1f}",
        flush=True,
    )


def sweeps(only: list[str]) -> None:
    print("ms a sweep and chain, one core: BGLR, jbayes with 1 chain, jbayes with 16")
    for case in _chosen(_DATA, only) if has_r("BGLR") else ():
        ours = pinned(our_sweeps, case, priors := _chosen(MODELS, only))
        for prior in priors:
            peer = bglr(case, prior, _SWEEPS[case])["sweep"][0]
            cells = (f"{1e3 * ours[prior, n]:8.3f} ({peer / ours[prior, n]:.2f}×)" for n in (1, 16))
            print(f"  {case:<6}{prior:<8}{1e3 * peer:8.3f}", *cells, flush=True)


def convergence(only: list[str]) -> None:
    print("Seconds to ESS 1,000 on the residual variance and h2, one core, burn-in included")
    for case in _chosen(_DATA, only) if has_r("BGLR") else ():
        for prior in _chosen(MODELS, only):
            ours = pinned(our_run, case, prior)
            draws, speed = bglr(case, prior, _LONG[case], 2), bglr(case, prior, _SWEEPS[case])
            table = table_of({name: draws[name] for name in ("var_residual", "h2")})
            each = (_LONG[case] - _BURN_IN) / table[["ess_bulk", "ess_tail"]].min(axis=None)
            peer = speed["set_up"][0] + speed["sweep"][0] * (_BURN_IN + 1000 * each)
            report(f"{case} {prior}", ours, peer, each)


def agreement(only: list[str]) -> None:
    print("Wheat: differences from 60,000 BGLR iterations, in Monte Carlo standard errors")
    for prior in _chosen(MODELS, only) if has_r("BGLR") else ():
        draws = bglr("wheat", prior, 60_000, 10)
        if prior in ("bayes_b", "bayes_c"):
            draws["included"] = 1.0 * (draws["effect"] != 0)
        fit = jb.sample(as_in_bglr(prior, *load("wheat")), seed=1, target_ess=2000)
        cells = []
        for name, values in draws.items():
            ours, theirs = fit.summary(name), table_of({name: values})
            z = (ours["mean"].to_numpy() - theirs["mean"]) / np.hypot(
                ours.mcse.to_numpy(), theirs.mcse
            )
            if len(z) == 1:
                cells.append(f"{name} {ours['mean'].iloc[0]:.4f}, z {z.iloc[0]:.1f}")
                cells[-1] += f" (BGLR's ESS {theirs[['ess_bulk', 'ess_tail']].min(axis=None):,.0f})"
            else:
                ratio = (ours.sd.to_numpy() / theirs.sd).mean()
                cells.append(
                    f"{name}: rms z {np.sqrt((z**2).mean()):.2f}, largest {z.abs().max():.1f}, "
                    f"sd ratio {ratio:.3f}"
                )
        print(f"  {prior:<8}", "; ".join(cells), flush=True)


def _chosen(names, only: list[str]) -> list[str]:
    return [name for name in names if name in only] or list(names)
