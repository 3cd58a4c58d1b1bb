"""Running a function, or an R script, in a fresh process on one core."""

import contextlib
import multiprocessing
import os
import shutil
import subprocess
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.reference import FOLDER


@contextlib.contextmanager
def _pinned():
    """Children inherit the core. Only Linux can set it."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def fresh(function, *args):
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), warnings.simplefilter, ("ignore",)
    ) as pool:
        return pool.submit(function, *args).result()


def pinned(function, *args):
    with _pinned():
        return fresh(function, *args)


def has_r(package: str) -> bool:
    found = (
        shutil.which("Rscript")
        and not subprocess.run(
            ["Rscript", "-e", f"library({package})"], capture_output=True
        ).returncode
    )
    if not found:
        print(f"  skipped a peer: R's {package} is not installed")
    return bool(found)


def in_r(script: str) -> dict[str, np.ndarray]:
    """What the script passes to `give(name, numbers)`. Its `folder` is that of the data."""
    start = """folder <- commandArgs(TRUE)[1]; set.seed(1)
    give <- function(name, x) writeBin(as.double(x), paste0(name, ".out"))
    table <- function(name, ...) read.csv(file.path(folder, name), ...)
    """
    with tempfile.TemporaryDirectory() as scratch, _pinned():
        Path(scratch, "peer.R").write_text(start + script)
        command, threads = ["Rscript", "peer.R", FOLDER.resolve()], {"OPENBLAS_NUM_THREADS": "1"}
        subprocess.run(
            command, cwd=scratch, check=True, env=os.environ | threads, stdout=subprocess.DEVNULL
        )
        return {path.stem: np.fromfile(path) for path in Path(scratch).glob("*.out")}
