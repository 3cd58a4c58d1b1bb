"""Linear models and model averaging beside JAGS, BMS and NumPy, on one core each."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

import jbayes as jb
from benchmarks import measure

_JAGS = """
suppressMessages(library(rjags))
d <- read.csv("data.csv")
code <- "model {
  for (i in 1:n) { y[i] ~ dnorm(b0 + b1 * x[i], phi) }
  b0 ~ dnorm(0, 1.0E-6 * phi)
  b1 ~ dnorm(0, tau * sxx * phi)
  phi ~ dgamma(0.001, 0.001)
  tau ~ dgamma(0.5, 0.5 * n)
}"
time <- system.time({
  m <- jags.model(textConnection(code), list(y = d$y, x = d$x, n = nrow(d), sxx = sum(d$x^2)),
    list(.RNG.name = "base::Mersenne-Twister", .RNG.seed = SEED), quiet = TRUE)
  update(m, 100, progress.bar = "none")
  s <- jags.samples(m, c("b0", "b1", "phi", "tau"), DRAWS, progress.bar = "none")
})
writeBin(c(time[["elapsed"]], s$b0, s$b1, s$phi, s$tau), "out.bin")
"""
_BMS = """
library(BMS)
d <- read.csv("data.csv")
time <- system.time(
  fit <- bms(d, g = "PRIOR", mprior = "uniform", mcmc = "enumerate", user.int = FALSE)
)
writeBin(c(time[["elapsed"]], coef(fit, order.by.pip = FALSE)[, "PIP"]), "out.bin")
"""
_ONE_CORE = """
import os
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
"""
_FIRST_CALL = """
import time, jbayes as jb
table = {"y": [1.2, 1.9, 3.4, 3.8, 5.1, 6.3], "x": [1, 2, 3, 4, 5, 6], "g": list("ababab")}
began = time.perf_counter()
jb.exact(jb.models.linear("y ~ x + g", table, prior=jb.priors.ZellnerSiow())).summary()
print(time.perf_counter() - began)
"""
_MEMORY = """
import resource, time, jbayes as jb
from benchmarks.regression import predictors
table, began = predictors(25), time.perf_counter()
jb.average("y ~ .", table).summary()
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""


def worked_example() -> pd.DataFrame:
    """Thirty rows with the sufficient statistics of Clyde's Zellner–Siow example."""
    raw = np.c_[np.ones(30), np.random.default_rng(0).normal(size=(30, 2))]
    _, x, noise = np.linalg.qr(raw)[0].T * np.sqrt([[1], [25.00157], [18.220013]])
    return pd.DataFrame({"x": x, "y": -0.0968528 + 3.1250493 * x + noise})


def predictors(count: int, rows: int = 100) -> pd.DataFrame:
    """A response and correlated predictors, of which four matter."""
    generator = np.random.default_rng(0)
    X = generator.normal(size=(rows, count)) + 0.5 * generator.normal(size=(rows, 1))
    y = X[:, :4].sum(1) + 3 * generator.normal(size=rows)
    return pd.DataFrame(np.c_[y, X], columns=["y", *(f"x{j}" for j in range(count))])


def run(repeats: int, only: Sequence[str]) -> None:
    """Each case runs in a process of its own, held to one core where the system allows."""
    for name in CASES:
        if not only or name in only:
            print(
                _python(f"from benchmarks.regression import CASES; CASES[{name!r}]({repeats})"),
                flush=True,
            )


def gibbs(repeats: int) -> None:
    table = worked_example()
    prior = jb.priors.ZellnerSiow(intercept=(0, 1e6), precision=(0.001, 0.001))
    model = jb.models.linear("y ~ x", table, prior=prior)
    exact = jb.exact(model).summary(["beta", "sigma"])
    reference = {name: (row["mean"], row["sd"]) for name, row in exact.iterrows()}

    def jags(seed: int, draws: int) -> float:
        out = _r(_JAGS.replace("SEED", str(seed)).replace("DRAWS", str(draws)), table)
        b0, b1, phi, tau = out[1:].reshape(4, 1, -1)
        named = {"beta[Intercept]": b0, "beta[x]": b1, "sigma": phi**-0.5, "g": 1 / tau}
        return measure.Timing(out[0], measure.table_of(named)).rate(reference)

    for draws in (25_000, 1_000_000):
        ours = measure.ours(model, chains=250, draws=draws // 250)
        contenders = {"jbayes": lambda seed, ours=ours: ours(seed).rate(reference)}
        if _has_r("rjags"):
            contenders["JAGS"] = lambda seed, draws=draws: jags(seed, draws)
        scores = measure.side_by_side(contenders, repeats)
        measure.show(f"Zellner–Siow Gibbs, {draws:,} draws", scores, "ESS/s", "JAGS")


def enumeration(repeats: int) -> None:
    fixed, mixed = ("fixed g", jb.priors.G(), "UIP"), ("hyper-g", jb.priors.HyperG(3), "hyper=3")
    for terms, (title, prior, their_prior) in ((15, fixed), (20, fixed), (15, mixed), (18, mixed)):
        table, models = predictors(terms), 2**terms

        def ours(table: pd.DataFrame = table, prior: jb.priors.Zellner = prior) -> pd.DataFrame:
            return jb.average("y ~ .", table, prior=prior, model_prior="uniform").summary()

        inclusion = ours()["inclusion"].to_numpy()[1:]
        rate = {"jbayes": lambda _, ours=ours, models=models: models / measure.timed(ours)[0]}
        scores = measure.side_by_side(rate, 3 * repeats)
        if _has_r("BMS"):  # Once: it takes many seconds, and varies little.
            out = _r(_BMS.replace("PRIOR", their_prior), table)
            np.testing.assert_allclose(inclusion, out[1:], atol=1e-5)
            scores["BMS"] = models / out[0]
        measure.show(f"All 2^{terms} models, {title}", scores, "models/s", "BMS")


def size(_: int) -> None:
    seconds, megabytes = map(float, _python(_MEMORY).split())
    print(f"All 2^25 models, Zellner–Siow: {seconds:.1f} s, {megabytes:,.0f} MB at the peak")


def exact(repeats: int) -> None:
    table = predictors(50, 1_000_000)
    X, y = np.ascontiguousarray(table.iloc[:, 1:]), table["y"].to_numpy()
    calls = {
        "jbayes, arrays": lambda: jb.exact(jb.models.linear(X, y)).summary(),
        "jbayes, formula": lambda: jb.exact(jb.models.linear("y ~ .", table)).summary(),
        "numpy.linalg.lstsq": lambda: np.linalg.lstsq(X, y),
    }
    timers = {name: lambda _, call=call: measure.timed(call)[0] for name, call in calls.items()}
    scores = measure.side_by_side(timers, repeats)
    measure.show("1,000,000 rows × 50 columns", scores, "s", "numpy.linalg.lstsq")
    first = measure.side_by_side({"jbayes": lambda _: float(_python(_FIRST_CALL))}, repeats)
    measure.show("The first call after import, on a small table", first, "s")


CASES = {"gibbs": gibbs, "enumeration": enumeration, "size": size, "exact": exact}


def _python(code: str) -> str:
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    command, environment = (
        [sys.executable, "-c", _ONE_CORE + code],
        os.environ | {"PYTHONPATH": path},
    )
    return subprocess.check_output(command, env=environment, text=True).rstrip()


def _has_r(package: str) -> bool:
    command = ["Rscript", "-e", f"library({package})"]
    if shutil.which("Rscript") and subprocess.run(command, capture_output=True).returncode == 0:
        return True
    print(f"  skipped a peer: R's {package} is not installed")
    return False


def _r(script: str, table: pd.DataFrame) -> np.ndarray:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table.to_csv(folder / "data.csv", index=False)
        (folder / "run.R").write_text(script)
        subprocess.run(["Rscript", "run.R"], cwd=folder, check=True, capture_output=True)
        return np.fromfile(folder / "out.bin")
