"""`jb.from_pymc` beside PyMC's own log density, and beside nutpie on the same models."""

import functools
import statistics
from typing import Any

import numpy as np

import jbayes as jb
from benchmarks import measure
from jbayes.results.diagnostics import QUANTILES

ESS = 4000


def run(repeats: int, names: list[str]) -> None:
    if not measure.installed("pymc", "bambi", "nutpie"):
        return
    from benchmarks.pymc_cases import CASES

    heads = ("size", "jbayes", "nutpie", "metric", "ratio", "density", "mean z", "tail z")
    print(f"{'Warm ESS/s':<20}" + "".join(f"{head:>10}" for head in heads))
    ratios = [_compare(build, repeats) for build in CASES if build.__name__ in names or not names]
    if ratios and min(ratios) > 0:
        print(f"geometric mean {statistics.geometric_mean(ratios):.2f}×, worst {min(ratios):.2f}×")


def density_error(model: jb.Model, original: Any, points: int = 5) -> float:
    """The largest relative difference from PyMC's log density, Jacobians included.

    Points where PyMC's is not finite are passed over, since its censored Weibull term underflows.
    """
    import jax
    import pytensor

    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        theirs, start = original.compile_logp(), original.initial_point()
        ours, errors = jax.jit(model.log_posterior), []
        for theta in np.random.default_rng(0).uniform(-1, 1, (20 * points, model.size)):
            point = {}
            for name, entries in model.space.slices().items():
                free = original.rvs_to_values[original[_in_pymc(name, original)]].name
                point[free] = theta[entries].reshape(start[free].shape)
            if len(errors) < points and np.isfinite(reference := theirs(point)):
                errors.append(abs(ours(theta) / reference - 1))
    return float(np.max(errors))


def _in_pymc(name: str, original: Any) -> str:
    """Bambi's centred intercept has another name in its PyMC model."""
    return name if name in original.named_vars else name.removesuffix("_centered")


def _compare(build: Any, repeats: int) -> float:
    import nutpie

    from benchmarks.nutpie_peer import Nutpie

    class Peer(Nutpie):
        def __init__(self, adaptation: str) -> None:
            self._names, self._compiled = list(names.values()), compiled
            self._adaptation, self._draws = adaptation, 0

        def _sample(self, seed: int, draws: int) -> measure.Timing:
            latest[self._adaptation] = super()._sample(seed, draws)
            return latest[self._adaptation]

    def ours(seed: int) -> float:
        seconds, fit = measure.timed(lambda: jb.sample(model, seed=seed, target_ess=ESS))
        latest["draws"] = {name: fit.draws[name] for name in names}
        return measure.Timing(seconds, fit.summary()).rate({}) * fit.converged

    given, latest = build(), {}
    model = jb.from_pymc(given)
    original = getattr(getattr(given, "backend", None), "model", given)
    # Both store the same quantities, but for Bambi's plain intercept, which is ours alone.
    derived = model.traced_derived().program.results if model.derived else ()
    names = {name: _in_pymc(name, original) for name in model.params}
    names |= {name: name for name in derived if name not in names.values()}
    compiled = nutpie.compile_pymc_model(original, var_names=names.values(), freeze_model=True)
    jb.sample(model, seed=0, target_ess=ESS)
    peers = {a: functools.partial(Peer(a).rate, ess=ESS, moments={}) for a in ("diag", "low_rank")}
    # One run of each kind of adaptation picks the better.
    trial = measure.side_by_side(peers, 1)
    best = max(trial, key=trial.__getitem__)
    scores = measure.side_by_side({"jbayes": ours, "nutpie": peers[best]}, repeats)
    ratio = scores["jbayes"] / scores["nutpie"]
    mean_z, tail_z = _disagreement(latest["draws"], latest[best].table)
    rates = "".join(f"{rate:>10,.0f}" for rate in (model.size, *scores.values())) + f"{best:>10}"
    checks = f"{density_error(model, original):>10.0e}{mean_z:>10.1f}{tail_z:>10.1f}"
    print(f"{build.__name__:<20}{rates}{ratio:>9.2f}×{checks}", flush=True)
    return ratio


def _disagreement(draws: dict[str, np.ndarray], theirs: Any) -> tuple[float, float]:
    """In standard errors: the largest gap between means, and between shares in the outer tails."""
    ours = measure.table_of(draws)
    columns = np.concatenate([x.reshape(np.prod(x.shape[:2]), -1) for x in draws.values()], 1)
    gaps = (ours["mean"].values - theirs["mean"].values) / np.hypot(
        ours["mcse"].values, theirs["mcse"].values
    )
    variance = 1 / ours["ess_tail"].values + 1 / theirs["ess_tail"].values
    tails = [
        ((columns < theirs[label].values).mean(0) - p) / np.sqrt(p * (1 - p) * variance)
        for label, p in QUANTILES.items()
        if not 0.1 < p < 0.9
    ]
    return float(np.nanmax(np.abs(gaps))), float(np.nanmax(np.abs(tails)))
