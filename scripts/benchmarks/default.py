"""`jb.sample(model)` with no settings, beside NumPyro and nutpie."""

import functools
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks import measure, posteriors, reference
from benchmarks.accuracy import compare
from benchmarks.jax_peers import ChEES, NumPyroNUTS
from benchmarks.measure import ours, side_by_side, timed
from benchmarks.posteriors import LARGE, POSTERIORDB

SLOW = (*LARGE, posteriors.volatility_centred, posteriors.gp_pois_regr, posteriors.diamonds)

_COLD_START = "from benchmarks.posteriors import {name}; model = {name}()\n"
_COLD = {
    "jbayes": "import jbayes as jb; fit = jb.sample(model, seed={seed}); print(fit); assert fit.converged",
    "NumPyro": """
import jax, numpyro
mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(potential_fn=lambda x: -model.log_posterior(x)),
                          num_warmup=1000, num_samples=1000, num_chains=4)
key = jax.random.key({seed})
mcmc.run(key, init_params=jax.random.uniform(key, (4, model.size), minval=-2, maxval=2))
mcmc.print_summary()""",
}


def warm(repeats: int, names: list[str]) -> None:
    """Volatility in centred form is run last, and is not in the geometric mean."""
    print(f"{'Warm ESS/s':<20}{'jbayes':>10}{'NumPyro':>10}{'nutpie':>10}{'ChEES':>10}{'ratio':>8}")
    with_nutpie, ratios = measure.installed("nutpie", "pymc"), []
    for build in _chosen((*POSTERIORDB, *LARGE, posteriors.volatility_centred), names):
        scores = _warm_scores(build, 1 if build in SLOW else repeats, with_nutpie)
        peers = (
            scores["NumPyro"],
            max(scores.get("low_rank", 0), scores.get("diag", 0)),
            scores.get("ChEES", 0),
        )
        ratio = scores["jbayes"] / max(*peers, 1e-9)
        ratios += [ratio] * (build is not posteriors.volatility_centred)
        rates = "".join(f"{rate:>10,.0f}" for rate in (scores["jbayes"], *peers))
        print(f"{build.__name__:<20}{rates}{ratio:>7.2f}×", flush=True)
    if ratios and min(ratios) > 0:
        print(f"geometric mean {statistics.geometric_mean(ratios):.2f}×, worst {min(ratios):.2f}×")


def cold(repeats: int, names: list[str]) -> None:
    """From starting Python to a printed summary."""
    print(f"{'Cold seconds':<16}{'jbayes':>10}{'NumPyro':>10}{'ratio':>8}")
    ratios = []
    for build in _chosen(POSTERIORDB, names):
        runs = {name: lambda seed, n=name, b=build: _process(n, b.__name__, seed) for name in _COLD}
        seconds = side_by_side(runs, 1)
        ratios.append(seconds["jbayes"] / seconds["NumPyro"])
        times = "".join(f"{s:>10.2f}" for s in seconds.values())
        print(f"{build.__name__:<16}{times}{ratios[-1]:>7.2f}×", flush=True)
    if ratios:
        print(f"geometric mean {statistics.geometric_mean(ratios):.2f}×")


def _chosen(builders, names: list[str]) -> list:
    if not reference.FOLDER.is_dir():
        print(f"  skipped posteriordb: there is no {reference.FOLDER}")
        builders = [build for build in builders if build in LARGE]
    return [build for build in builders if build.__name__ in names or not names]


def _warm_scores(build, repeats: int, with_nutpie: bool) -> dict[str, float]:
    model, ess = build(), 2000 if build in SLOW else 20_000
    moments = reference.posteriordb_moments(POSTERIORDB[build]) if build in POSTERIORDB else {}
    numpyro = NumPyroNUTS(model)
    runs = {
        "jbayes": ours(model, target_ess=ess),
        "NumPyro": lambda s: numpyro.run(s, ess=ess, patience=10),
    }
    latest = {}

    def score(name: str, seed: int) -> float:
        latest[name] = runs[name](seed)
        return latest[name].rate(moments)

    contenders = {name: functools.partial(score, name) for name in runs}
    if with_nutpie:
        from benchmarks.nutpie_peer import Nutpie

        for adaptation in ("low_rank", "diag") if model.size >= 100 else ("low_rank",):
            peer = Nutpie(build.__name__, model, adaptation)
            contenders[adaptation] = functools.partial(peer.rate, ess=ess, moments=moments)
    if model.size > 1000 and measure.installed("blackjax"):
        contenders["ChEES"] = functools.partial(ChEES(model).rate, ess=ess)
    scores = side_by_side(contenders, repeats)
    if build in LARGE:
        compare(build.__name__, latest["jbayes"], latest["NumPyro"])
    elif build is posteriors.volatility_centred:
        # NumPyro does not converge on this form, so the other one is the reference.
        other = NumPyroNUTS(posteriors.volatility(with_levels=True)).run(1, ess=ess)
        compare(build.__name__, latest["jbayes"], other)
    return scores


def _process(library: str, name: str, seed: int) -> float:
    script = (_COLD_START + _COLD[library]).format(name=name, seed=seed)
    options = {"cwd": Path(__file__).parents[1], "check": True, "capture_output": True}
    return timed(lambda: subprocess.run([sys.executable, "-c", script], **options))[0]
