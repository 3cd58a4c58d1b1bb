"""What do Student-t errors buy when some records are outliers, and cost when none is?"""

import argparse

import jbayes as jb


def simulate(rng, outliers):
    """That share of 40 records has errors ten times as wide."""
    x = rng.normal(size=(40, 1))
    errors = rng.normal(size=40) * (1 + 9 * (rng.random(40) < outliers))
    return {"x": x, "y": 1 + 2 * x[:, 0] + errors}, {"beta": [1, 2]}


def normal(data, outliers):
    return jb.models.linear(data["x"], data["y"])


def student(data, outliers):
    return jb.models.linear(data["x"], data["y"], errors="t", nu=4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=500)
    parser.add_argument("--path", help="a folder for the results; run again to resume")
    parser.add_argument("--plot", help="a file for the plot of the slope")
    options = parser.parse_args()
    study = jb.study(
        simulate,
        {"normal": normal, "t, 4 df": student},
        grid={"outliers": [0.0, 0.05, 0.2]},
        replicates=options.replicates,
        seed=1,
        path=options.path,
        keep=["beta", "sigma"],
    )
    print(study)
    if options.plot:
        study.plot(study.summary()["parameter"].iloc[1]).savefig(options.plot)
