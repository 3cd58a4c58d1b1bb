"""Times jbayes beside its peers, in one run, on whichever backend JAX finds.

A peer that is not installed is skipped. Run nothing else meanwhile. docs/benchmarks.md has the
method and the current figures.
"""

import argparse
import platform
import warnings

import jax
from benchmarks import (
    accelerator,
    accuracy,
    animal,
    cross_validation,
    default,
    deviceless,
    engine,
    families,
    genomic,
    genomic_kernels,
    genomic_size,
    hard,
    interfaces,
    many,
    national,
    pymc_models,
    regression,
    studies,
)

import jbayes as jb
from jbayes.numerics.devices import describe_devices, find_devices

SUITES = {
    "engine": lambda options: engine.run(options.repeats),
    "warm": lambda options: default.warm(options.repeats, options.only),
    "pymc": lambda options: pymc_models.run(options.repeats, options.only),
    "tails": lambda options: hard.tails(options.only),
    "funnels": lambda options: hard.speed(options.repeats, options.only),
    "modes": lambda options: hard.modes(options.only),
    "accuracy": lambda options: accuracy.run(options.only),
    "many": lambda options: many.run(options.repeats, options.only),
    "studies": lambda options: studies.run(options.only),
    "accelerator": lambda options: accelerator.run(),
    "regression": lambda options: regression.run(options.repeats, options.only),
    "cold": lambda options: default.cold(options.repeats, options.only),
    "interfaces": lambda options: interfaces.run(options.only),
    "animal": lambda options: animal.run(options.repeats, options.only),
    "families": lambda options: families.run(options.repeats, options.only),
    "cross-validation": lambda options: cross_validation.run(options.only),
    "marker-sweeps": lambda options: genomic.sweeps(options.only),
    "marker-runs": lambda options: genomic.convergence(options.only),
    "marker-kernels": genomic_kernels.run,
    "marker-agreement": lambda options: genomic.agreement(options.only),
    "genetic-size": lambda options: genomic_size.run(options.only),
    "national": lambda options: national.run(options.only),
    # Last, and run only on request.
    "deviceless": lambda options: deviceless.run(options.only),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all but deviceless"
    )
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", nargs="*", default=[], help="names of posteriors or cases")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    versions = f"jbayes {jb.__version__}, JAX {jax.__version__}, Python {platform.python_version()}"
    print(f"{versions}; {describe_devices(find_devices(None))}")
    for name in options.suites or list(SUITES)[:-1]:
        print()
        SUITES[name](options)


if __name__ == "__main__":
    main()
