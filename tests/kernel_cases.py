"""A small trial: lines of a pedigree in three environments, unbalanced, with few markers."""

import numpy as np
import pandas as pd

import jbayes as jb

_rng = np.random.default_rng(3)
_young = np.arange(7, 25)
PEDIGREE = pd.DataFrame({"id": _young, "sire": _young // 6 * 2 - 1, "dam": _young // 5 * 2})
LINES = np.arange(5, 23)
GENOTYPES = pd.DataFrame(_rng.binomial(2, 0.4, (len(LINES), 12)), pd.Index(LINES, name="id"))
TRIAL = pd.DataFrame(
    {
        "line": _rng.choice(LINES[:-2], 45),
        "env": _rng.choice(["dry", "hot", "wet"], 45),
        "x": _rng.normal(size=45),
        "w": _rng.uniform(0.5, 2, 45),
        "y": _rng.normal(size=45),
    }
)


def beside_markers(prior="bayes_c", **options):
    genetic = {"line": jb.Animal(PEDIGREE)}
    return jb.models.markers(
        "y ~ x + (1 | line)", TRIAL, GENOTYPES, id="line", prior=prior, genetic=genetic, **options
    )
