"""The flour-beetle posterior by every sampler, side by side."""

import time
import warnings
from typing import Any

import jbayes as jb

_COLUMNS = "{:<22}{:>17}{:>19}{:>15}{:>8}{:>10}{:>9}{:>12}  {}"


def run(chains: int, draws: int, seed: int, device: str | None, dtype: str | None) -> bool:
    """Print the table, and return whether every fit converged."""
    model = jb.models.dose_response(jb.datasets.beetles())
    samplers = {
        "random walk": jb.RandomWalk(),
        "adaptive Metropolis": jb.AdaptiveMetropolis(),
        "independence": jb.Independence(),
        "Metropolis in Gibbs": jb.Gibbs(
            {("mu", "m1"): jb.AdaptiveMetropolis(), "sigma": jb.RandomWalk()}
        ),
        "NUTS": jb.NUTS(),
        "HMC": jb.HMC(),
    }
    warmup, converged = draws // 2, True
    for row, (name, sampler) in enumerate(samplers.items()):
        settings: dict[str, Any] = {
            "chains": chains,
            "seed": seed,
            "device": device,
            "dtype": dtype,
        }
        _compile(model, sampler, settings)
        began = time.perf_counter()
        fit = jb.sample(model, sampler, warmup=warmup, draws=draws, **settings)
        seconds = time.perf_counter() - began
        if row == 0:
            print(model, end="\n\n")
            print(
                f"{chains:,} chains × {draws:,} draws after {warmup:,} of warm-up, on {fit.info['device']}."
            )
            print("Times cover warm-up and convergence checks, but not compilation.\n")
            heads = (
                "mu (sd)",
                "sigma (sd)",
                "m1 (sd)",
                "accept",
                "ESS",
                "seconds",
                "ESS/s",
                "converged",
            )
            print(_COLUMNS.format("sampler", *heads))
        table = fit.summary()
        ess = table[["ess_bulk", "ess_tail"]].min(axis=None)
        digits = {"mu": 4, "sigma": 5, "m1": 3}
        estimates = (
            f"{table['mean'][n]:.{d}f} ({table['sd'][n]:.{d}f})" for n, d in digits.items()
        )
        speed = (
            f"{fit.acceptance_rate:.3f}",
            f"{ess:,.0f}",
            f"{seconds:.2f}",
            f"{ess / seconds:,.0f}",
        )
        print(
            _COLUMNS.format(name, *estimates, *speed, "yes" if fit.converged else "NO"), flush=True
        )
        converged &= fit.converged
    return converged


def _compile(model: jb.Model, sampler: jb.Sampler, settings: dict[str, Any]) -> None:
    with warnings.catch_warnings(action="ignore", category=jb.ConvergenceWarning):
        jb.sample(model, sampler, warmup=0, draws=1, **settings)
