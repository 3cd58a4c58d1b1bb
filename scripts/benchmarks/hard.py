"""`jb.sample(model)` with no settings on hard posteriors: are tails and modes right, and how fast?"""

import functools
import statistics
from typing import Any

import numpy as np

import jbayes as jb
from benchmarks import funnel_slopes, funnel_tails, funnels, hard_cases, held_out
from benchmarks.jax_peers import NumPyroNUTS
from benchmarks.measure import ours, side_by_side

SEEDS, ESS = 20, 4000
# A peer that needs longer than this is credited with its rate so far.
PATIENCE = 3.0


def tails(names: list[str]) -> None:
    """The mass beyond each scale's 5% and 95% points, in standard errors."""
    print(f"{'Tails':<26}{'converged':>10}{'worst run':>10}{'pooled':>8}{'gradients/ESS':>15}")
    for build, reference in _chosen(names, funnel_slopes.CORRELATED):
        model, known, runs, costs = build(), reference(), [], []
        for seed in range(SEEDS):
            if (fit := jb.sample(model, seed=seed)).converged:
                runs.append(funnel_tails.errors(fit, known))
                costs.append(fit.evaluations / fit.raw_verdict.ess)
        each, pooled = (abs(z).max() for z in funnel_tails.z_scores(runs))
        row = f"{len(runs):>10}{each:>10.1f}{pooled:>8.1f}{statistics.median(costs):>15.0f}"
        print(f"{build.__name__:<26}{row}", flush=True)


def speed(repeats: int, names: list[str]) -> None:
    print(f"{'Warm ESS/s':<26}{'jbayes':>10}{'NumPyro':>10}{'ratio':>8}  NumPyro's best form")
    ratios = []
    for build, reference in _chosen(names):
        model, known, rates = build(), reference(), {}
        for form in ("centred", "non-centred"):
            for metric in ("diagonal", "dense"):
                peer = NumPyroNUTS(build(form == "centred"), dense=metric == "dense")
                rates[f"{form}, {metric}"] = functools.partial(_peer_rate, peer, build, known)
        # One run of each picks the two that take turns with jbayes.
        best = dict(sorted(rates.items(), key=lambda item: -item[1](0))[:2])
        run = ours(model, target_ess=ESS)
        scores = side_by_side({"jbayes": lambda seed, run=run: run(seed).rate({}), **best}, repeats)
        form = max(best, key=lambda name: scores[name])
        ratios.append(scores["jbayes"] / max(scores[form], 1e-9))
        row = f"{scores['jbayes']:>10,.0f}{scores[form]:>10,.0f}{ratios[-1]:>7.2f}×  {form}"
        print(f"{build.__name__:<26}{row}", flush=True)
    if ratios and min(ratios) > 0:
        print(f"geometric mean {statistics.geometric_mean(ratios):.2f}×, worst {min(ratios):.2f}×")


def modes(names: list[str]) -> None:
    """A known probability, in standard errors; or where there is none, only the verdict."""
    print(f"{'Other cases':<20}{'converged':>10}{'and right':>10}{'pooled':>8}{'seconds':>9}")
    for name, (build, event, truth) in hard_cases.CASES.items():
        if names and name not in names:
            continue
        model, errors, seconds = build(), [], []
        for seed in range(SEEDS):
            fit = jb.sample(model, seed=seed)
            seconds.append(fit.info["seconds"])
            if fit.converged:
                found = fit.probability(event) if event else None
                errors.append((found.value - truth) / max(found.se, 1e-3) if found else np.nan)
        right = sum(abs(error) < 4 for error in errors) if event else "-"
        pooled = f"{sum(errors) / len(errors) ** 0.5:.1f}" if event and errors else "-"
        print(
            f"{name:<20}{len(errors):>10}{right:>10}{pooled:>8}{np.median(seconds):>9.2f}",
            flush=True,
        )


def _peer_rate(peer: NumPyroNUTS, build: Any, known: dict[str, Any], seed: int) -> float:
    """Only the centred model's parameters count. A run with a wrong tail counts for nothing."""
    timing = peer.run(seed, ess=ESS, patience=PATIENCE, names=build(True).space.names)
    errors = funnel_tails.errors(jb.Fit.from_draws(peer.draws), known)
    return timing.rate({}) * bool((abs(funnel_tails.z_scores([errors])[0]) < 4).all())


def _chosen(names: list[str], more: Any = ()) -> list[tuple[Any, Any]]:
    pairs = [(build, funnel_tails.REFERENCES[build.__name__]) for build in funnels.TUNED_ON]
    pairs += (held_out.HELD_OUT | dict(more)).items()
    return [pair for pair in pairs if pair[0].__name__ in names or not names]
