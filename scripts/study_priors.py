"""Do 95% intervals cover when the prior is wrong? Flat, Jeffreys, g and Zellner–Siow priors.

The g-priors are centred on a slope of 0. A fixed g keeps shrinking however far the truth lies from
that, and inflates sigma to explain the gap; the Zellner–Siow prior gives way.
"""

import argparse

import numpy as np

import jbayes as jb

PRIORS = {
    "flat": jb.priors.Flat(),
    "Jeffreys": jb.priors.Jeffreys(),
    "g = 5": jb.priors.G(5),
    "Zellner–Siow": jb.priors.ZellnerSiow(),
}


def simulate(rng, n, slope):
    x = rng.normal(size=(n, 1))
    return {"x": x, "y": 1 + slope * x[:, 0] + rng.normal(size=n)}, {"beta": [1, slope], "sigma": 1}


def method(prior):
    return lambda data, n, slope: jb.models.linear(data["x"], data["y"], prior=prior)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument("--path", help="a folder for the results; run again to resume")
    parser.add_argument("--shard", type=int, nargs=2, metavar=("I", "N"))
    parser.add_argument("--plot", help="a file for the plot of sigma")
    options = parser.parse_args()
    study = jb.study(
        simulate,
        {name: method(prior) for name, prior in PRIORS.items()},
        grid={"n": [15, 60], "slope": np.array([0.0, 1.0, 5.0])},
        replicates=options.replicates,
        seed=1,
        path=options.path,
        shard=options.shard,
    )
    print(study)
    if options.plot:
        study.plot("sigma").savefig(options.plot)
