"""Frequentist methods in a study, its performance measures, and its level and time limits."""

import json
import math
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from matplotlib import pyplot
from scipy import stats

import jbayes as jb
from jbayes.studies import result


def normals(rng, mu=0.0):
    return mu + rng.normal(size=8), {"mu": mu}


def t_test(y, **_):
    se = y.std(ddof=1) / len(y) ** 0.5
    return {"mu": jb.Estimates(y.mean(), se=se, df=len(y) - 1)}


def z_test(y, level, **_):
    half, p = Z[level] / 8**0.5, math.erfc(2 * abs(y.mean()))
    ends = {"lower": y.mean() - half, "upper": y.mean() + half}
    return {"mu": jb.Estimates(y.mean(), se=8**-0.5, p_value=p, **ends)}


def halved(y, **_):
    return {"mu": y.mean() / 2}


Z = {level: stats.norm.ppf(0.5 + level / 2) for level in (0.8, 0.9, 0.95)}
METHODS = {"t": t_test, "z": z_test, "halved": halved}


def of_all(table):
    return table.query("fits == 'all'").set_index("method")


@pytest.fixture(scope="module")
def means():
    return jb.study(normals, METHODS, {"mu": 0.6}, 4000, seed=1, level=0.9)


def test_measures_have_their_known_values(means):
    table, sd, cut = of_all(means.summary(measures="all")), 8**-0.5, stats.t.ppf(0.95, 7)
    power = stats.nct.sf(cut, 7, 0.6 / sd) + stats.nct.cdf(-cut, 7, 0.6 / sd)
    known = {
        "t": {"coverage": 0.9, "debiased_coverage": 0.9, "model_se": sd, "se_ratio": 1},
        "z": {"rejection": stats.foldnorm.sf(Z[0.9], 0.6 / sd), "coverage": 0.9, "bias": 0},
        "halved": {"bias": -0.3, "empirical_se": sd / 2, "mse": 0.09 + sd**2 / 4},
    }
    known["t"] |= {"rejection": power, "width": 2 * cut * sd * stats.chi.mean(7) / 7**0.5}
    for method, values in known.items():
        for name, value in values.items():
            assert abs(table[name][method] - value) < 4 * table[f"{name}_se"][method], name
    assert table.loc["halved", ["coverage", "width", "rejection", "model_se"]].isna().all()
    size = of_all(means.summary(measures="rejection", null={"mu": 0.6}))["rejection"]
    assert np.allclose(size[["t", "z"]], 1 - table["coverage"][["t", "z"]])


def test_errors_are_those_of_morris_white_and_crowther(means):
    found, n = of_all(means.summary(measures="all")).loc["t"], 4000
    rows = means.table.query("method == 't'")
    error, variance, spread = rows["mean"] - 0.6, rows["sd"] ** 2, rows["mean"].std()
    ratio = variance.mean() ** 0.5 / spread
    exact = {
        "empirical_se": spread,
        "bias_se": spread / n**0.5,
        "mse_se": (error**2).std() / n**0.5,
        "model_se_se": (variance.var() / (4 * n * variance.mean())) ** 0.5,
        "rejection_se": (found["rejection"] * (1 - found["rejection"]) / (n - 1)) ** 0.5,
    }
    # These two of their formulas assume normal estimates, which these are.
    normal = {
        "empirical_se_se": spread / (2 * (n - 1)) ** 0.5,
        "se_ratio_se": ratio * (variance.var() / (4 * n * variance.mean() ** 2) + 0.5 / n) ** 0.5,
    }
    assert dict(found[list(exact)]) == pytest.approx(exact, rel=1e-9)
    assert dict(found[list(normal)]) == pytest.approx(normal, rel=0.06)


def test_differences_are_paired(means):
    found = of_all(means.differences("z", "all"))
    wide = means.table.pivot(index="replicate", columns="method")
    covers = (wide["q5"] <= 0.6) & (wide["q95"] >= 0.6)
    gap, squares = covers["t"] * 1 - covers["z"], (wide["mean"] - 0.6) ** 2
    assert tuple(found.loc["t", ["coverage", "coverage_se"]]) == pytest.approx(
        (gap.mean(), gap.sem())
    )
    assert tuple(found.loc["t", ["bias", "bias_se"]]) == (0, 0)
    pairs = squares[["halved", "z"]].to_numpy()
    left_out = np.sqrt((pairs.sum(0) - pairs) / 3999) @ [1, -1]
    assert found["rmse_se"]["halved"] == pytest.approx(left_out.std() * 3999**0.5, rel=0.01)
    assert len(means.plot("mu", ["mse", "rejection"], reference="z").axes) == 2
    pyplot.close("all")
    with pytest.raises(jb.InputError, match="reference names 'zz'"):
        means.differences("zz")
    with pytest.raises(jb.InputError, match="null names 'nu'"):
        means.summary(null={"nu": 1})


def regression(rng):
    n = rng.integers(12, 16)
    x, g = rng.normal(size=n), np.resize(["a", "b", "c"], n)
    return pd.DataFrame({"x": x, "g": g, "y": x + rng.normal(size=n)}), {
        "beta[x]": 1,
        "beta[g[T.b]]": 0,
    }


def test_least_squares_equals_jeffreys_at_any_level():
    sm = pytest.importorskip("statsmodels.api")
    methods = {
        "ols": lambda d: sm.formula.ols("y ~ x + g", d).fit(),
        "jeffreys": lambda d: jb.models.linear("y ~ x + g", d),
    }
    study = jb.study(regression, methods, replicates=30, seed=1, level=0.8)
    wide = study.table.dropna(subset="truth").pivot(
        index=["replicate", "parameter"], columns="method"
    )
    for column in ("mean", "q10", "q90"):
        assert np.allclose(wide[column]["ols"], wide[column]["jeffreys"], rtol=1e-9)
    gaps = study.differences("ols", ["coverage", "rejection"])
    assert len(gaps) == 4 and (gaps[["coverage", "rejection"]] == 0).all(axis=None)

    def arrays(rng):
        X = rng.normal(size=(20, 2))
        return (X, X[:, 1] + rng.normal(size=20)), {"beta": [0, 0, 1]}

    methods = {
        "ols": lambda d: sm.OLS(d[1], sm.add_constant(d[0])).fit(),
        "jeffreys": lambda d: jb.models.linear(*d),
    }
    gaps = jb.study(arrays, methods, replicates=20, seed=1).differences("ols")
    assert len(gaps) == 6 and gaps[["bias", "width"]].abs().max(axis=None) < 1e-12


def test_a_vector_of_true_values_must_mean_the_same_for_all_methods():
    def simulate(rng):
        return dict(zip("aby", rng.normal(size=(3, 10)), strict=True)), {"beta": [0, 1, 2]}

    methods = {f: lambda d, f=f: jb.models.linear(f, d) for f in ("y ~ a + b", "y ~ b + a")}
    with pytest.raises(jb.InputError, match=r"beta\[b\] in different places"):
        jb.study(simulate, methods, replicates=5)


def fragile(y, **_):
    if y[0] > 0.5:
        raise np.linalg.LinAlgError("Singular matrix")
    return {"mu": jb.Estimates(y.mean(), se=8**-0.5, p_value=0.01, converged=y[1] < 1)}


def first(fit, data, truth):
    return data[0]


def test_a_method_that_raises_has_failed_on_that_replicate():
    study = jb.study(
        normals,
        {"z": z_test, "fragile": fragile},
        None,
        200,
        seed=1,
        batch=2,
        statistics={"y0": first},
    )
    y0, status = (
        study.table.query(f"method == '{m}'")[c].to_numpy()
        for m, c in [("z", "y0"), ("fragile", "status")]
    )
    assert np.array_equal(status == "failed", y0 > 0.5) and "unconverged" in status
    assert "first failure of 'fragile': LinAlgError: Singular matrix" in repr(study)
    found = of_all(study.summary(measures=["rejection", "bias"])).loc["fragile"]
    assert found["rejection"] == np.mean(y0 <= 0.5) and found["no_estimate"] == found["failed"]
    both = study.differences("z", "bias").query("fits == 'converged'").iloc[0]
    assert (both["replicates"], both["bias"]) == ((status == "converged").sum(), 0)


def test_a_method_that_always_fails_is_refused_unless_some_condition_suits_it():
    with pytest.raises(jb.InputError, match="refused every data set: KeyError") as caught:
        jb.study(normals, {"typo": lambda y: {}["y"]})
    assert isinstance(caught.value.__cause__, KeyError)
    with pytest.warns(UserWarning, match=r"failed on each .* at \{'mu': 9"):
        study = jb.study(normals, {"fragile": fragile}, {"mu": [0, 9]}, 20, seed=1)
    hopeless = study.summary().query("mu == 9").iloc[0]
    assert tuple(hopeless[["parameter", "failed", "coverage"]]) == ("mu", 20, 0)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (1.5, "must return a model"),
        ({"mu": "1,5"}, "must be numbers"),
        ({"mu": jb.Estimates([1, 2], se=[1, 2, 3])}, "all of one shape"),
        ({"mu": jb.Estimates(1, lower=2, upper=0)}, "lower ≤ upper"),
        ({"mu": jb.Estimates(1, p_value=1.5)}, "p_value from 0 to 1"),
        ({"mu": jb.Estimates([1, 2], labels=["a"])}, "1 labels"),
        ({"mu": jb.Estimates(1, lower=0, upper=2)}, "not told that the level is 0.9"),
        ({"mu": [1, 2]}, "has 1 values"),
        ({"nu": 1}, "truth names"),
    ],
)
def test_bad_estimates_are_refused(returned, message):
    with pytest.raises(jb.InputError, match=message):
        jb.study(normals, {"m": lambda y: returned}, replicates=5, level=0.9)


def test_labels_follow_a_series_and_one_end_is_one_sided():
    value, lower = pd.Series({"a": 1.0, "b": 5.0}), pd.Series({"b": 4.0, "a": 0.0})
    methods = {"m": lambda y: {"mu": jb.Estimates(value, lower=lower)}}
    table = jb.study(lambda rng: (0, {"mu[b]": 99}), methods, replicates=1).table
    assert table[["parameter", "q2.5", "q97.5"]].values.tolist() == [
        ["mu[a]", 0, np.inf],
        ["mu[b]", 4, np.inf],
    ]


def test_names_of_the_users_that_are_now_measures_still_work():
    statistics = {"p_value": lambda *_: 1.0, "mse": first}
    methods = {"t": lambda y, level, k=2: t_test(y + level)}
    study = jb.study(
        lambda rng, level: normals(rng), methods, {"level": 5}, 20, statistics=statistics
    )
    found = study.summary(measures=["bias", "rejection"]).iloc[0]
    assert abs(found["bias"] - 5) < 1 and found["rejection"] == 1
    with pytest.raises(jb.InputError, match="its own mse"):
        study.summary(measures="all")


def bootstrap(y, rng, level, **_):
    ends = np.quantile(rng.choice(y, (50, len(y))).mean(1), [0.5 - level / 2, 0.5 + level / 2])
    return {"mu": jb.Estimates(y.mean(), lower=ends[0], upper=ends[1])}


def stored_study(path, **changes):
    methods = {"z": z_test, "fragile": fragile, "bootstrap": bootstrap}
    options = {"methods": methods, "replicates": 40, "batch": 10, "seed": 1, "level": 0.8}
    return jb.study(normals, path=path, **options | changes)


def test_shards_restarts_and_time_limits_change_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(result, "_ROWS_AT_ONCE", 1)
    whole = stored_study(None)
    stored_study(tmp_path, methods={"z": z_test}, replicates=17)
    partial = stored_study(tmp_path, shard=(0, 2))
    assert partial.differences("z")["replicates"][0] == 7
    assert stored_study(tmp_path, max_time=1e-9).missing == partial.missing - 3
    for study in stored_study(tmp_path, level=None), jb.load_study(tmp_path):
        order = ["method", "replicate"]
        tables = (
            s.table.sort_values(order, ignore_index=True)[whole.table.columns]
            for s in (study, whole)
        )
        pd.testing.assert_frame_equal(*tables, check_exact=True)
        gaps = (
            s.differences("z", "all").sort_values(["method", "fits"], ignore_index=True)
            for s in (study, whole)
        )
        pd.testing.assert_frame_equal(*gaps, atol=1e-7)
    assert stored_study(None, max_time=1e-9).missing == 110


def test_an_edited_estimator_is_refused(tmp_path, monkeypatch):
    def rare(y):
        return t_test(y if y.min() > -2.3 else y[1:])

    def other_p(y, level):
        found = vars(z_test(y, level)["mu"])
        return {"mu": jb.Estimates(**found | {"p_value": found["p_value"] / 2})}

    stored_study(tmp_path, methods={"t": t_test, "z": z_test, "fragile": fragile})
    for edit in {"t": rare}, {"z": other_p}, {"fragile": z_test}, {"t": halved}:
        with pytest.raises(jb.InputError, match="difference in the estimates"):
            stored_study(tmp_path, methods=edit)
    with pytest.raises(jb.InputError, match="difference in the"):
        stored_study(tmp_path, methods={"t": lambda y: {"mu": 1 / int(y[0] > 1)}})
    for name, value in {"level": 0.9, "max_fit_time": 5, "judge": ["mu"]}.items():
        with pytest.raises(jb.InputError, match=f"made with {name}="):
            stored_study(tmp_path, **{name: value})
    # The same estimates from other code pass, and that code is then not run again.
    rewritten = {"t": lambda y: t_test(y * 1)}
    stored_study(tmp_path, methods=rewritten)
    monkeypatch.setattr("jbayes.studies.resuming.Outputs", None)
    assert stored_study(tmp_path, methods=rewritten, replicates=50).missing == 0


def test_a_format_3_study_takes_more_replicates(tmp_path):
    """`stored_study(folder, replicates=10)` made it."""
    folder = shutil.copytree(Path(__file__).parent / "stored" / "3" / "study", tmp_path / "copy")
    assert json.loads((folder / "study.json").read_text())["format_version"] == 3
    old, new = jb.load_study(folder), stored_study(folder, replicates=20).table
    assert old.level == 0.8 and len(old.table.merge(new)) == 30 == len(new) / 2


def two_scales(y):
    """`stuck` barely moves."""

    def draw(key, p, data):
        noise = jb.random.normal(key, 2)
        return {
            "mu": data["y"].mean() + noise[0] / len(data["y"]) ** 0.5,
            "stuck": p["stuck"] + noise[1] / 1e3,
        }

    params = {"mu": jb.real(), "stuck": jb.real()}
    return jb.Model(None, params, {"y": y}), jb.Gibbs({("mu", "stuck"): draw})


def uneven(rng):
    return rng.normal(size=rng.choice([3, 12])), {"mu": 0}


def test_sizes_may_vary_and_judge_and_level_reach_the_sampler(tmp_path):
    def study(sign=1, **changes):
        statistics = {
            "n": lambda fit, y, _: len(y),
            "ybar": lambda fit, y, _: fit.model.data["y"].mean(),
        }
        methods = {"m": lambda y: two_scales(y * sign if len(y) == 12 else y)}
        options = {"judge": ["mu"], "path": tmp_path, "replicates": 12, "warmup": 0, "draws": 1000}
        return jb.study(
            uneven, methods, seed=1, batch=12, level=0.8, statistics=statistics, **options | changes
        )

    study()
    rows = study(replicates=24).table.query("parameter == 'mu'")
    assert set(rows["n"]) == {3, 12} and (rows["status"] == "converged").all()
    error = (0.09 / 4000) ** 0.5 / norm.pdf(Z[0.8])
    assert (abs((rows["q90"] - rows["ybar"]) * rows["n"] ** 0.5 - Z[0.8]) < 4 * float(error)).all()
    with pytest.raises(jb.InputError, match="difference in the data"):
        study(-1)
    hasty = study(
        judge=None, path=None, draws=10**6, thin=100, replicates=2, max_fit_time=0.01
    ).table
    assert (hasty["status"] == "unconverged").all() and hasty["problem"].str.contains(
        "max_time"
    ).all()


def test_a_global_that_differs_between_shapes_is_refused():
    latest = [0]

    def log_density(p, data):
        return -latest[0] * (p["mu"] - data["y"].mean()) ** 2 / 2

    def method(y):
        latest[0] = len(y)
        return jb.Model(log_density, {"mu": jb.real()}, {"y": y})

    with pytest.raises(jb.InputError, match="other code for each data set"):
        jb.study(uneven, {"m": method}, replicates=10, seed=1)


def test_a_shape_whose_only_fits_cannot_start_does_not_end_the_study(tmp_path):
    def method(y):
        data = {"y": y, "at": np.array([0, 5])}
        draw = {"mu": lambda key, p, d: d["y"][d["at"]].mean() + jb.random.normal(key)}
        return jb.Model(None, {"mu": jb.real()}, data), jb.Gibbs(draw)

    for _ in range(2):
        options = {"seed": 1, "warmup": 0, "draws": 500, "path": tmp_path}
        table = jb.study(uneven, {"m": method}, replicates=8, **options).table
    assert set(table["status"]) == {"failed", "converged"} and (table["truth"] == 0).all()


def test_an_edit_in_a_module_that_a_method_imports_is_refused(tmp_path, monkeypatch):
    def method(y):
        import own_estimators

        return own_estimators.estimate(y)

    monkeypatch.setitem(sys.modules, "own_estimators", SimpleNamespace(estimate=t_test))
    for _ in range(2):
        stored_study(tmp_path, methods={"m": method}, statistics={"p_value": first})
    monkeypatch.setitem(sys.modules, "own_estimators", SimpleNamespace(estimate=halved))
    with pytest.raises(jb.InputError, match="difference in the estimates"):
        stored_study(tmp_path, methods={"m": method}, statistics={"p_value": first})
