"""The engine on the flour beetles, written as a user's own log density."""

import jax.numpy as jnp
import numpy as np

import jbayes as jb
from benchmarks import measure
from benchmarks.jax_peers import WORKERS, NumPyroNUTS, blackjax_chains
from benchmarks.measure import ours, show, side_by_side, timed
from benchmarks.posteriors import BEETLE_MOMENTS, BEETLE_PROPOSAL, beetles

CHAINS, WARMUP, DRAWS = 1024, 500, 2000


def run(repeats: int) -> None:
    model = beetles()
    pilot = jb.sample(model, jb.Independence(), chains=CHAINS, draws=200, seed=0)
    theta = np.stack(list(pilot.draws.values()), axis=-1)
    _random_walk(model, theta[:, -1], repeats)
    _best_sampler(model, theta, repeats)
    _nuts(model, repeats)
    _summary(model)


def _random_walk(model: jb.Model, start: np.ndarray, repeats: int) -> None:
    steps = CHAINS * (WARMUP + DRAWS)
    runs = {
        "jbayes RandomWalk": ours(
            model, jb.RandomWalk(BEETLE_PROPOSAL), chains=CHAINS, warmup=WARMUP, draws=DRAWS
        )
    }
    if measure.installed("blackjax"):
        import blackjax

        factor = jnp.linalg.cholesky(BEETLE_PROPOSAL)
        walk = blackjax.normal_random_walk(model.log_posterior, factor)
        runs["BlackJAX"] = blackjax_chains(model, walk, start, WARMUP + DRAWS)
    scores = {name: lambda seed, run=run: steps / run(seed).seconds for name, run in runs.items()}
    show(f"Random walk, {CHAINS:,} chains", side_by_side(scores, repeats), "steps/s", "BlackJAX")


def _best_sampler(model: jb.Model, theta: np.ndarray, repeats: int) -> None:
    samplers = (jb.Independence(), jb.AdaptiveMetropolis(), jb.HMC())
    runs = {f"jbayes {s}": ours(model, s, chains=CHAINS, draws=DRAWS) for s in samplers}
    peer = NumPyroNUTS(model)
    runs["NumPyro NUTS"] = lambda seed: peer.run(seed, draws=25_000)
    if measure.installed("blackjax"):
        import blackjax

        covariance = jnp.asarray(np.cov(theta.reshape(-1, 3).T))
        hmc = blackjax.hmc(model.log_posterior, 0.45, covariance, 4)
        runs["BlackJAX HMC, tuned by hand, no warm-up"] = blackjax_chains(
            model, hmc, theta[:, -1], 1000
        )
    scores = {n: lambda seed, run=run: run(seed).rate(BEETLE_MOMENTS) for n, run in runs.items()}
    show("Each sampler tuning itself", side_by_side(scores, repeats), "ESS/s", "NumPyro NUTS")


def _nuts(model: jb.Model, repeats: int) -> None:
    few = {"chains": max(WORKERS, 2), "warmup": WARMUP, "draws": 25_000}
    peer, mine = NumPyroNUTS(model), ours(model, jb.NUTS(), **few)
    runs = {"jbayes NUTS": mine, "NumPyro NUTS": lambda seed: peer.run(seed, draws=few["draws"])}
    scores = {n: lambda seed, run=run: run(seed).rate(BEETLE_MOMENTS) for n, run in runs.items()}
    show(f"NUTS, {few['chains']} chains", side_by_side(scores, repeats), "ESS/s", "NumPyro NUTS")

    def gradients(seed: int, **settings: int) -> float:
        seconds, fit = timed(lambda: jb.sample(model, jb.NUTS(), seed=seed, **settings))
        return fit.evaluations * (1 + settings["warmup"] / settings["draws"]) / seconds

    many = {"chains": CHAINS, "warmup": 200, "draws": 200}
    gradients(0, **many)
    scores = {
        "jbayes NUTS, few chains": lambda seed: gradients(seed, **few),
        f"jbayes NUTS, {CHAINS:,} chains": lambda seed: gradients(seed, **many),
        "NumPyro NUTS": lambda seed: (
            1 / peer.run(seed, draws=few["draws"]).seconds * peer.gradients
        ),
    }
    show("NUTS gradients", side_by_side(scores, repeats), "a second", "NumPyro NUTS")


def _summary(model: jb.Model) -> None:
    import arviz

    def fit(seed: int) -> jb.Fit:
        return jb.sample(model, jb.AdaptiveMetropolis(), chains=4096, draws=1000, seed=seed)

    def theirs(seed: int) -> float:
        data = fit(seed).to_arviz()
        return timed(lambda: arviz.summary(data))[0]

    seconds = side_by_side({"jbayes": lambda seed: timed(fit(seed).summary)[0], "ArviZ": theirs}, 3)
    show("Summary of 4,096 × 1,000 draws", seconds, "s", "ArviZ")
