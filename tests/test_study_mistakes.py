"""Ways in which a study could compare unlike things."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import jbayes as jb


def test_a_splines_columns_have_the_same_labels_in_statsmodels():
    def simulate(rng):
        z = np.linspace(0, 1, 40)
        return pd.DataFrame({"z": z, "y": 6 * z + rng.normal(size=40)}), {}

    formula = "y ~ bs(z, df=4)"
    methods = {
        "ours": lambda data: jb.models.linear(formula, data),
        "theirs": lambda data: smf.ols(formula, data).fit(),
    }
    table = jb.study(simulate, methods, replicates=3, seed=1).table
    means = table.pivot(index=["replicate", "parameter"], columns="method", values="mean")
    means = means.drop("sigma", level="parameter")
    np.testing.assert_allclose(means["ours"], means["theirs"], equal_nan=False)


def test_a_simulator_with_a_generator_of_its_own_is_refused():
    own = np.random.default_rng(0)
    with pytest.raises(jb.InputError, match="gave other data when it was called again"):
        jb.study(lambda rng: (own.normal(size=5), {"mu": 0}), {"mean": lambda y: {"mu": y.mean()}})


def test_a_baseline_that_may_be_absent_is_pointed_out():
    def simulate(rng):
        levels = list("abc" if rng.random() < 0.5 else "bc") * 5
        return {"g": levels, "y": rng.normal(size=len(levels))}, {
            "beta[g[T.c]]": 0,
            "beta[g[T.b]]": 0,
        }

    with pytest.warns(UserWarning, match=r"lack beta\[g\[T.b\]\]"):
        jb.study(
            simulate, {"ours": lambda data: jb.models.linear("y ~ g", data)}, replicates=12, seed=1
        )


@pytest.mark.filterwarnings("ignore")
def test_a_separated_glm_has_not_converged():
    def simulate(rng, overlap):
        x = np.arange(8.0) + rng.random()
        return pd.DataFrame({"x": x, "y": [0, 0, 0, overlap, 0, 1, 1, 1]}), {}

    methods = {
        "glm": lambda data, overlap: smf.glm("y ~ x", data, family=sm.families.Binomial()).fit()
    }
    table = jb.study(simulate, methods, {"overlap": [0, 1]}, replicates=3, seed=1).table
    assert ((table["status"] == "converged") == (table["overlap"] == 1)).all()
