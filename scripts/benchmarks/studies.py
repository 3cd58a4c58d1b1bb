"""Many fits: beside loops of JAGS and of statsmodels, and what memory and checkpoints cost."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jbayes as jb
from benchmarks import posteriors
from benchmarks.measure import installed, show, side_by_side, timed

_JAGS_LOOP = """
suppressMessages(library(rjags))
code <- "model {
  for (i in 1:n) { y[i] ~ dnorm(b0 + b * x[i], phi) }
  b0 ~ dnorm(0, 1e-6 * phi); b ~ dnorm(0, phi * tau * sxx)
  phi ~ dgamma(0.001, 0.001); tau ~ dgamma(0.5, n / 2); sigma <- 1 / sqrt(phi); g <- 1 / tau
}"
cat(system.time(for (i in 1:300) {
  x <- rnorm(30); x <- x - mean(x)
  data <- list(y = 1 + x + rnorm(30), x = x, n = 30, sxx = sum(x^2))
  model <- jags.model(textConnection(code), data, n.adapt = 0, quiet = TRUE)
  update(model, 100, progress.bar = "none")
  summary(coda.samples(model, c("b0", "b", "sigma", "g"), 1000, progress.bar = "none"))
})[["elapsed"]] / 300)
"""
_ON_ONE_CORE = "import os; os.sched_setaffinity(0, list(os.sched_getaffinity(0))[:1])\n"
_PEAK = "\nfrom benchmarks.measure import peak_megabytes; print(peak_megabytes())"


def run(names: list[str]) -> None:
    for part in (gibbs, closed_form, memory, memory_of_runs, checkpoints):
        if part.__name__ in names or not names:
            part()


def zellner_siow(replicates: int, path: str | None = None) -> float:
    """Fits a second, with all but the imports on the clock, and every fit diagnosed."""

    def simulate(rng: Any) -> Any:
        x = rng.normal(size=(30, 1))
        return {"x": x, "y": 1 + x[:, 0] + rng.normal(size=30)}, {"beta": [1, 1], "sigma": 1}

    def method(data: Any) -> Any:
        model = jb.models.linear(data["x"], data["y"], prior=jb.priors.ZellnerSiow())
        return model, model.sampler

    settings = {"chains": 1, "warmup": 100, "draws": 1000, "seed": 1, "path": path}
    seconds, table = timed(
        lambda: jb.study(simulate, {"gibbs": method}, None, replicates, **settings).summary()
    )
    assert (abs(table["coverage"] - 0.95) < 0.03).all() and not table["failed"].any()
    return replicates / seconds


def gibbs() -> None:
    def jags(_: int) -> float:
        done = subprocess.run(
            ["Rscript", "-"], input=_JAGS_LOOP, capture_output=True, text=True, check=True
        )
        return 1 / float(done.stdout)

    script = _ON_ONE_CORE + _importing("print(zellner_siow(10_000))")
    contenders = {"jbayes": lambda _: _in_a_process(script)}
    if shutil.which("Rscript"):
        contenders["JAGS"] = jags
    else:
        print("  skipped a peer: Rscript is not on the PATH")
    title = "Zellner–Siow Gibbs fits, n = 30, 1,000 draws, one core"
    show(title, side_by_side(contenders, 3), "fits/s", "JAGS")


def closed_form() -> None:
    """Jeffreys' posterior beside least squares, from arrays and from formulas. It is warm."""
    if not installed("statsmodels"):
        return
    import statsmodels.api as sm

    def arrays(rng: np.random.Generator) -> Any:
        X = rng.normal(size=(40, 2))
        return (X, X.sum(1) + rng.normal(size=40)), {"beta": [0, 1, 1]}

    def table(rng: np.random.Generator) -> Any:
        x, z, noise = rng.normal(size=(3, 40))
        return {"x": x, "z": z, "g": rng.choice(["a", "b", "c"], 40), "y": x + noise}, {"sigma": 1}

    def by_formula(formula: str) -> Any:
        return (
            lambda data: jb.models.linear(formula, data),
            lambda data: sm.formula.ols(formula, pd.DataFrame(data)),
        )

    def compare(title: str, simulate: Any, count: int, method: Any, peer: Any) -> None:
        def study(seed: int) -> None:
            jb.study(simulate, {"exact": method}, None, count, seed=seed).summary()

        def loop(seed: int) -> None:
            rng = np.random.default_rng(seed)
            for _ in range(count):
                peer(simulate(rng)[0]).fit().conf_int()

        def rate(run: Any) -> Any:
            return lambda seed: count / timed(lambda: run(seed))[0]

        rates = side_by_side({"jbayes": rate(study), "statsmodels": rate(loop)}, 3)
        show(f"{count:,} closed forms, n = 40, {title}", rates, "fits/s", "statsmodels")

    def least_squares(data: Any) -> Any:
        return sm.OLS(data[1], sm.add_constant(data[0]))

    compare("from arrays", arrays, 5000, lambda data: jb.models.linear(*data), least_squares)
    for formula in ("y ~ x + z", "y ~ x + g", "y ~ bs(x, df=5) + g"):
        compare(formula, table, 500, *by_formula(formula))


def memory() -> None:
    with tempfile.TemporaryDirectory() as folder:
        peaks = {
            f"{count:,} replicates": _in_a_process(
                _importing(f"zellner_siow({count}, {f'{folder}/{count}'!r})") + _PEAK
            )
            for count in (1000, 10_000, 100_000)
        }
    show("Peak memory of a study", peaks, "MB", "1,000 replicates")


def memory_of_runs() -> None:
    call = "jb.sample(posteriors.hierarchical(200), chains=32, warmup=100, draws={}, keep=['tau'])"
    peaks = {
        f"{n:,} draws": _in_a_process(_importing(call.format(n)) + _PEAK) for n in (1000, 10_000)
    }
    show("Peak memory under keep=", peaks, "MB", "1,000 draws")
    call = "assert jb.sample(posteriors.hierarchical({}), seed=1).converged"
    peaks = {
        f"{n:,} groups": _in_a_process(_importing(call.format(n)) + _PEAK)
        for n in (1000, 3000, 10_000)
    }
    show("Peak memory of a default run", peaks, "MB", "1,000 groups")


def checkpoints() -> None:
    """Two runs differ by more than the cost, so the saves themselves are timed."""
    from jbayes.engine.storing.checkpoint import Checkpoint

    save, spent, model = Checkpoint.save, [], posteriors.logistic()
    Checkpoint.save = lambda *args: spent.append(timed(lambda: save(*args))[0])
    with tempfile.TemporaryDirectory(dir=os.curdir) as folder:
        fit = jb.sample(model, draws=100_000, max_time=60, checkpoint=folder)
    Checkpoint.save = save
    size = fit.draws["beta"].nbytes / 1e6
    print(
        f"Checkpoints of a 60 s run: {len(spent)} saves, {size:.0f} MB, {sum(spent) / 60:.1%} of the time"
    )


def _importing(statement: str) -> str:
    return f"from benchmarks.studies import jb, posteriors, zellner_siow\n{statement}"


def _in_a_process(script: str) -> float:
    options = {"cwd": Path(__file__).parents[1], "check": True, "stdout": subprocess.PIPE}
    return float(subprocess.run([sys.executable, "-W", "ignore", "-c", script], **options).stdout)
