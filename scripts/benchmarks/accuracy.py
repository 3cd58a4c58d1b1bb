"""The default sampler against long NUTS runs by NumPyro, where no reference is published."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm, poisson, t
from scipy import stats

import jbayes as jb
from benchmarks.jax_peers import NumPyroNUTS
from benchmarks.measure import Timing


def ordinal() -> jb.Model:
    def log_density(p: Any, data: Any) -> Any:
        below = jax.nn.sigmoid(p["cuts"] - (data["X"] @ p["beta"])[:, None])
        cells = jnp.diff(below, axis=1, prepend=0.0, append=1.0)
        prior = norm.logpdf(p["cuts"], 0, 5).sum() + norm.logpdf(p["beta"], 0, 2).sum()
        return prior + jnp.log(cells[jnp.arange(len(cells)), data["y"]]).sum()

    rng = np.random.default_rng(4)
    X = rng.normal(1, 1, (150, 3))
    y = np.digitize(X @ [1, -0.5, 0] + rng.logistic(size=150), [-1, 0.5, 0.8, 3])
    return jb.Model(log_density, {"cuts": jb.ordered(4), "beta": jb.real(3)}, {"X": X, "y": y})


def growth() -> jb.Model:
    """A saturating curve whose parameters lie along a bent ridge, with t errors."""

    def log_density(p: Any, data: Any) -> Any:
        mean = p["top"] * data["x"] / (p["half"] + data["x"])
        prior = norm.logpdf(p["top"], 0, 500) + norm.logpdf(p["half"], 0, 50) - p["sigma"] / 10
        return prior + t.logpdf(data["y"], 4, mean, p["sigma"]).sum()

    x = np.linspace(0.5, 8, 14)
    y = 200 * x / (6 + x) + 8 * np.random.default_rng(5).standard_t(4, 14)
    return jb.Model(
        log_density, dict.fromkeys(("top", "half", "sigma"), jb.positive()), {"x": x, "y": y}
    )


def item_response() -> jb.Model:
    def log_density(p: Any, data: Any) -> Any:
        logit = p["slope"] * (p["ability"][:, None] - p["difficulty"])
        prior = norm.logpdf(p["ability"]).sum() + norm.logpdf(p["difficulty"], 0, 2).sum()
        prior += (norm.logpdf(jnp.log(p["slope"]), 0, 0.5) - jnp.log(p["slope"])).sum()
        return prior + jax.nn.log_sigmoid(data * logit).sum()

    rng = np.random.default_rng(6)
    signs = np.sign(rng.normal(size=(120, 1)) - rng.normal(size=12) + rng.logistic(size=(120, 12)))
    params = {"slope": jb.positive(12), "difficulty": jb.real(12), "ability": jb.real(120)}
    return jb.Model(log_density, params, signs)


def count_mixture() -> jb.Model:
    def log_density(p: Any, data: Any) -> Any:
        parts = jnp.log(p["weights"]) + poisson.logpmf(data[:, None], jnp.exp(p["log_rates"]))
        return norm.logpdf(p["log_rates"], 2, 2).sum() + jax.nn.logsumexp(parts, axis=1).sum()

    rng = np.random.default_rng(7)
    counts = rng.poisson(rng.choice([1, 9, 30], 200, p=[0.5, 0.3, 0.2])) * 1.0
    return jb.Model(log_density, {"weights": jb.simplex(3), "log_rates": jb.ordered(3)}, counts)


# These were first run after the sampler's constants had been fixed.
HELD_OUT = (ordinal, growth, item_response, count_mixture)


def compare(name: str, ours: Timing, theirs: Timing) -> None:
    """The largest differences in standard errors, beside the 1% limit for that many comparisons."""
    mine, other = ours.table, theirs.table.loc[ours.table.index]
    means = (mine["mean"] - other["mean"]) / np.hypot(mine["mcse"], other["mcse"])
    # The log of a central interval's width has the variance 0.93 / ESS, for a normal law.
    ratios = np.log((mine["q97.5"] - mine["q2.5"]) / (other["q97.5"] - other["q2.5"]))
    widths = ratios / np.sqrt(0.93 / mine["ess_tail"] + 0.93 / other["ess_tail"])
    limit = stats.norm.isf(0.01 / (4 * len(mine)))
    print(
        f"  {name}: {len(mine):,} scalars, NUTS ESS {theirs.ess:,.0f}; largest |z| {means.abs().max():.1f} "
        f"for means and {widths.abs().max():.1f} for widths, limit {limit:.1f}; "
        f"sds within {(mine['sd'] / other['sd'] - 1).abs().max():.0%}",
        flush=True,
    )


def run(names: list[str]) -> None:
    print("The default sampler against NumPyro's NUTS")
    for build in HELD_OUT:
        if build.__name__ in names or not names:
            fit = jb.sample(build(), seed=1, target_ess=4000)
            theirs = NumPyroNUTS(build()).run(1, ess=4000)
            label = build.__name__ + ("" if fit.converged else " (NOT CONVERGED)")
            compare(label, Timing(0, fit.summary()), theirs)
