"""What do Student-t errors buy when some records are outliers, and cost when none is?

Beside the two Bayesian fits stands the Theil–Sen slope, with its rank-based interval.
"""

import argparse

from scipy import stats

import jbayes as jb


def simulate(rng, outliers):
    """That share of 40 records has errors ten times as wide."""
    x = rng.normal(size=(40, 1))
    errors = rng.normal(size=40) * (1 + 9 * (rng.random(40) < outliers))
    return {"x": x, "y": 1 + 2 * x[:, 0] + errors}, {"beta[x0]": 2}


def normal(data, outliers):
    return jb.models.linear(data["x"], data["y"])


def student(data, outliers):
    return jb.models.linear(data["x"], data["y"], errors="t", nu=4)


def theil_sen(data, outliers, level):
    fit = stats.theilslopes(data["y"], data["x"][:, 0], alpha=level)
    return {"beta[x0]": jb.Estimates(fit.slope, lower=fit.low_slope, upper=fit.high_slope)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=500)
    parser.add_argument("--path", help="a folder for the results; run again to resume")
    parser.add_argument("--plot", help="a file for the plot of the slope")
    options = parser.parse_args()
    study = jb.study(
        simulate,
        {"normal": normal, "t, 4 df": student, "Theil–Sen": theil_sen},
        grid={"outliers": [0.0, 0.05, 0.2]},
        replicates=options.replicates,
        seed=1,
        path=options.path,
        keep=["beta", "sigma"],
    )
    print(study)
    print(study.differences("normal", ["rmse", "coverage"]).query("fits == 'all'").to_string())
    if options.plot:
        study.plot("beta[x0]").savefig(options.plot)
