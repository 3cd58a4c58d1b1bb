"""Wheat's pedigree and genomic kernels together, beside BGLR's RKHS under the same priors."""

import numpy as np
import pandas as pd

import jbayes as jb
from benchmarks.genomic import default_runs, load, report
from benchmarks.measure import table_of
from benchmarks.one_core import has_r, in_r, pinned
from benchmarks.reference import FOLDER
from jbayes.priors import InverseGamma

_ITERATIONS, _BURN_IN = 15_000, 500
_KERNELS = ("pedigree", "genomic")


def inputs() -> tuple[pd.DataFrame, list[np.ndarray]]:
    records, X = load("wheat")
    A, centred = pd.read_csv(FOLDER / "wheat/A.csv.gz").iloc[:, 1:].to_numpy(), X - X.mean(0)
    return records.assign(line=records.index + 1), [A, centred @ centred.T / X.var(0).sum()]


def two_kernels(records: pd.DataFrame, matrices: list[np.ndarray]) -> jb.Model:
    """As in BGLR, the priors' modes give the residual half of the variance and each kernel a quarter."""
    kernels, priors = {}, {"residual": InverseGamma(2.5, 3.5 * records.y.var() / 2)}
    for name, K in zip(_KERNELS, matrices, strict=True):
        kernels[name] = jb.Animal(matrix=K, ids=records.line)
        priors[f"line_{name}"] = InverseGamma(2.5, 3.5 * records.y.var() / 4 / K.diagonal().mean())
    return jb.models.mixed("y ~ (1 | line)", records, genetic={"line": kernels}, priors=priors)


def ours() -> tuple:
    data = inputs()
    runs = default_runs(lambda: two_kernels(*data))
    fit = jb.sample(two_kernels(*data), seed=1, target_ess=2000)
    names = ["var_residual", *(f"{kind}_line_{k}" for kind in ("var", "u") for k in _KERNELS)]
    return runs, {name: fit.summary(name) for name in names}


def bglr() -> dict[str, np.ndarray]:
    return in_r(f"""
    library(BGLR); options(matprod="blas")
    y <- table("wheat/Y.csv", check.names=FALSE)[["1"]]
    X <- scale(as.matrix(table("wheat/X.csv.gz")), scale=FALSE)
    kernels <- list(as.matrix(table("wheat/A.csv.gz")[-1]), tcrossprod(X) / sum(colMeans(X^2)))
    ETA <- lapply(kernels, function(K) list(K=K, model="RKHS", df0=5, S0=7 * var(y) / 4 / mean(diag(K))))
    run <- function(n, burn) system.time(
        fit <<- BGLR(y, ETA=ETA, nIter=n, burnIn=burn, thin=1, verbose=FALSE))[3]
    run(5, 0); give("set_up", run(5, 0)); give("seconds", run({_ITERATIONS}, {_BURN_IN}))
    give("var_residual", scan("varE.dat", quiet=TRUE))
    for (k in 1:2) {{
        name <- c("_line_pedigree", "_line_genomic")[k]
        give(paste0("var", name), scan(paste0("ETA_", k, "_varU.dat"), quiet=TRUE))
        give(paste0("u", name), fit$ETA[[k]]$u); give(paste0("sd", name), fit$ETA[[k]]$SD.u)
    }}
    """)


def run(only: list[str]) -> None:
    print("Wheat, two kernels: seconds to ESS 1,000 on the residual variance and h2, one core")
    if not has_r("BGLR"):
        return
    (runs, tables), peer = pinned(ours), bglr()
    draws = {name: x[None, _BURN_IN:] for name, x in peer.items() if name.startswith("var")}
    # BGLR keeps no draws of the effects, so its h2 has their expected variance among the records.
    units = (K.diagonal().mean() - K.mean() for K in inputs()[1])
    genetic = sum(unit * draws[f"var_line_{k}"] for unit, k in zip(units, _KERNELS, strict=True))
    theirs = table_of(draws | {"h2": genetic / (genetic + draws["var_residual"])})
    ess = theirs.loc[["var_residual", "h2"], ["ess_bulk", "ess_tail"]].min(axis=None)
    each, set_up = (_ITERATIONS - _BURN_IN) / ess, peer["set_up"][0]
    seconds = set_up + (peer["seconds"][0] - set_up) * (_BURN_IN + 1000 * each) / _ITERATIONS
    report("two kernels", runs, seconds, each)
    for name, table in tables.items():
        if name in draws:
            own, other = table.iloc[0], theirs.loc[name]
            z = (own["mean"] - other["mean"]) / np.hypot(own.mcse, other.mcse)
            print(f"  {name}: {own['mean']:.4f}, BGLR {other['mean']:.4f}, z {z:.1f}")
        else:
            gap = np.sqrt((((table["mean"] - peer[name]) / table.sd) ** 2).mean())
            ratio = (table.sd / peer[f"sd{name[1:]}"]).mean()
            print(f"  {name}: rms difference {gap:.3f} posterior sd, sd ratio {ratio:.3f}")
