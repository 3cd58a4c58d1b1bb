"""Ways in which a study could compare unlike things."""

import contextlib
import random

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


@pytest.mark.parametrize("seeded", [False, True])
def test_a_rare_draw_from_the_global_generator_is_refused_unless_it_is_seeded(seeded):
    calls = []

    def simulate(rng):
        y = rng.normal(size=5)
        calls.append(rare := y[0] > 2.2)
        if rare and seeded:
            random.seed(int(rng.integers(1000)))
        return y + (random.random() if rare else 0), {"mu": 0}

    refusal = pytest.raises(jb.InputError, match="gave other data when it was called again")
    with contextlib.nullcontext() if seeded else refusal:
        jb.study(simulate, {"mean": lambda y: {"mu": y.mean()}}, replicates=400, seed=1)
    assert any(calls) and not any(calls[:20])


@pytest.mark.parametrize("absent", "abc")
@pytest.mark.parametrize("factor", ["g", "C(g)"])
@pytest.mark.parametrize("fitted", [jb.models.linear, lambda *args: smf.ols(*args).fit()])
def test_true_contrasts_are_refused_only_if_the_baseline_is_sometimes_absent(
    fitted, factor, absent
):
    def simulate(rng):
        levels = list("abcd".replace(absent, "") if rng.random() < 0.3 else "abcd") * 5
        data = pd.DataFrame({"g": levels, "y": rng.normal(size=len(levels))})
        return data, {f"beta[{factor}[T.{level}]]": 0 for level in "bcd"}

    refusal = pytest.raises(jb.InputError, match="baseline of g is b in some replicates")
    with refusal if absent == "a" else contextlib.nullcontext():
        study = jb.study(simulate, {"m": lambda d: fitted(f"y ~ {factor}", d)}, None, 12, seed=1)
        assert study.table.groupby("replicate").size().nunique() == 2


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
