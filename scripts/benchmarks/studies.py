"""Many fits: beside a JAGS loop, and what memory and checkpoints cost."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jbayes as jb
from benchmarks import posteriors
from benchmarks.measure import show, timed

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
    for part in (gibbs, memory, checkpoints):
        if part.__name__ in names or not names:
            part()


def zellner_siow(replicates: int, path: str | None = None) -> float:
    """Fits a second, with simulation, compilation and summaries on the clock."""

    def simulate(rng: Any) -> Any:
        x = rng.normal(size=(30, 1))
        return {"x": x, "y": 1 + x[:, 0] + rng.normal(size=30)}, {"beta": [1, 1], "sigma": 1}

    def method(data: Any) -> Any:
        model = jb.models.linear(data["x"], data["y"], prior=jb.priors.ZellnerSiow())
        return model, model.sampler

    settings = {"chains": 1, "warmup": 100, "draws": 1000, "seed": 1, "path": path}
    seconds = timed(
        lambda: jb.study(simulate, {"gibbs": method}, None, replicates, **settings).summary()
    )[0]
    return replicates / seconds


def gibbs() -> None:
    rates = {"jbayes": _in_a_process(_ON_ONE_CORE + _importing("print(zellner_siow(10_000))"))}
    if shutil.which("Rscript"):
        done = subprocess.run(
            ["Rscript", "-"], input=_JAGS_LOOP, capture_output=True, text=True, check=True
        )
        rates["JAGS"] = 1 / float(done.stdout)
    else:
        print("  skipped a peer: Rscript is not on the PATH")
    show("Zellner–Siow Gibbs fits, n = 30, 1,000 draws, one core", rates, "fits/s", "JAGS")


def memory() -> None:
    with tempfile.TemporaryDirectory() as folder:
        peaks = {
            f"{count:,} replicates": _in_a_process(
                _importing(f"zellner_siow({count}, {f'{folder}/{count}'!r})") + _PEAK
            )
            for count in (1000, 10_000)
        }
    show("Peak memory of a study", peaks, "MB", "1,000 replicates")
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
