"""Shared settings. Statistical tests are seeded, and their tolerances are in standard errors."""

import os
import warnings

# ArviZ's first import of a day writes a file, and two workers that do so at once collide.
# pytest reads this module before it starts them.
import arviz  # noqa: F401
import jax
import numpy as np
import pytest
from benchmarks import reference
from hypothesis import settings

import jbayes as jb

os.environ.setdefault("MPLBACKEND", "agg")
# Two devices let the tests cover the path that several GPUs take.
jax.config.update("jax_num_cpu_devices", 2)
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

needs_reference = pytest.mark.skipif(
    not reference.FOLDER.is_dir(), reason="no reference data; set JBAYES_REFERENCE_DATA"
)


def errors_of_moments(fit, name, mean, sd):
    """How many Monte Carlo standard errors a scalar's mean and variance are from the truth."""
    standard = (fit.draws[name] - mean) / sd
    moments = {"first": standard, "second": standard**2 - 1}
    with ignoring_convergence():
        columns = jb.Fit.from_draws(moments).raw.estimates
    return np.abs(columns["mean"] / columns["mcse"])[0]


def by_default(quick, names):
    """Cases to parametrize with, of which all but `quick` are slow."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def ignoring_convergence():
    return warnings.catch_warnings(action="ignore", category=jb.ConvergenceWarning)


@pytest.fixture
def compilations():
    """A list that gains an entry for each program that XLA compiles."""
    seen = []
    _listeners.append(seen)
    yield seen
    _listeners.remove(seen)


_listeners = []


def _count(event, duration, **_):
    if event.endswith("backend_compile_duration"):
        for seen in _listeners:
            seen.append(duration)


jax.monitoring.register_event_duration_secs_listener(_count)
