"""A check of whichever device JAX finds: are the answers right, and how does speed grow with chains?"""

import numpy as np

import jbayes as jb
from benchmarks import studies
from benchmarks.jax_peers import ON_CPU, WORKERS, NumPyroNUTS
from benchmarks.measure import ours, timed
from benchmarks.posteriors import BEETLE_MOMENTS, beetles

CHAINS = (1, 16, 256, 4096, 65_536)


def run() -> None:
    model = beetles()
    for sampler in (jb.RandomWalk(), jb.Independence(), jb.NUTS(), jb.HMC()):
        table = jb.sample(model, sampler, seed=1, target_ess=10_000).summary()
        errors = (table["mean"] - [mean for mean, _ in BEETLE_MOMENTS.values()]) / table["mcse"]
        print(f"{sampler}: the beetle means are within {errors.abs().max():.1f} standard errors")
        if not errors.abs().max() < 4.5:
            raise SystemExit("That is too far: this device gives wrong answers.")

    print(f"{'ESS/s; chains':<14}{'HMC':>12}{'Independence':>14}{'NumPyro NUTS':>14}")
    for chains in CHAINS:
        draws = int(np.clip(2**22 // chains, 250, 10_000)) if chains < 65_536 else 64
        runs = [
            ours(model, s, chains=chains, draws=draws)(1) for s in (jb.HMC(), jb.Independence())
        ]
        # On a CPU, 4,096 vectorised NUTS chains take longer than all the rest.
        if not (ON_CPU and chains > 256):
            runs.append(NumPyroNUTS(model, 250, lanes=-(-chains // WORKERS)).run(1, draws=draws))
        rates = "".join(f"{timing.rate(BEETLE_MOMENTS):>14,.0f}" for timing in runs)
        print(f"{chains:<12,}{rates}", flush=True)

    rng = np.random.default_rng(0)
    genotypes = rng.integers(0, 3, (1000, 5000), np.int8)
    records = {"y": genotypes[:, :20].sum(axis=1) + rng.normal(0, 4, 1000)}
    markers = jb.models.markers("y ~ 1", records, genotypes, prior="ridge")
    seconds = [
        timed(lambda n=n: jb.sample(markers, chains=16, warmup=0, draws=n))[0]
        for n in (10, 10, 110)
    ]
    print(f"A sweep of 1,000 × 5,000 genotypes: {(seconds[2] - seconds[1]) / 1.6:.2f} ms a chain")
    print(f"A study of Zellner–Siow Gibbs fits: {studies.zellner_siow(2000):,.0f} a second")
