"""Known variances, the formula, and bad input. Nothing here compiles a sampler."""

import numpy as np
import pandas as pd
import pytest
from breeding import herd, reference, tabular
from scipy import stats

import jbayes as jb
from jbayes.models import mixed

PEDIGREE = herd(30)
A = tabular(PEDIGREE)


def records(count=60):
    rng = np.random.default_rng(1)
    columns = {"id": rng.integers(8, 31, count), "x": rng.normal(size=count)}
    columns |= {"pen": rng.choice(list("abcde"), count), "barn": rng.choice([1, 2], count)}
    return pd.DataFrame(columns | {"y": rng.normal(5, 2, count)})


def test_the_worked_sire_example():
    data = {"sire": [1] * 4 + [2] * 8, "y": [2, 4, 3, 3] + [2.9, 3.0] * 4}
    known = {"sire": 0.1 / (4 - 0.1), "residual": 1}
    model = mixed("y ~ (1 | sire)", data, genetic={"sire": jb.Sire()}, variances=known, mean=2.5)
    exact = jb.exact(model)
    table = exact.summary()
    np.testing.assert_allclose(table["mean"], [0.0465116279, 0.0765957447], atol=1e-10)
    np.testing.assert_allclose(table["sd"] ** 2, [0.0232558140, 0.0212765957], atol=1e-10)
    assert model.probability_better(exact, 2, "1") == pytest.approx(0.556681, abs=1e-6)
    values = model.breeding_values(exact)
    np.testing.assert_allclose(values.ebv, 2 * table["mean"])
    np.testing.assert_allclose(values.reliability, [4 / 43, 8 / 47])
    assert "h2 = 4 × var_sire / (var_sire + var_residual)" in repr(model)


def test_one_animal_with_a_known_or_a_normal_mean():
    data, known = {"id": ["a"] * 3, "y": [4.0, 6, 8]}, {"id": 1, "residual": 3}
    row = jb.exact(mixed("y ~ (1 | id)", data, variances=known, mean=2)).summary().iloc[0]
    assert (row["mean"], row["sd"] ** 2) == pytest.approx((3 / 6 * 4, 3 / 6))
    table = jb.exact(mixed("y ~ (1 | id)", data, variances=known, beta_prior=(2, 2))).summary()
    np.testing.assert_allclose(table["mean"], [2 + 4 * 4 / 6, 4 / 6])


@pytest.mark.parametrize("as_matrix", [False, True])
def test_blup_matches_conditioning_a_dense_normal(as_matrix):
    data = records()
    data.loc[[3, 9], "y"] = np.nan
    relatives = jb.Animal(matrix=A, ids=PEDIGREE.id) if as_matrix else jb.Animal(PEDIGREE)
    model = mixed(
        "y ~ x + (1 | id) + (1 | id) + (0 + x | pen)",
        data,
        genetic={"id": relatives},
        variances={"id": 2, "id_pe": 0.5, "pen_x": 0.3, "residual": 1.5},
        beta_prior=([4, 0], [3, 1]),
    )
    exact, seen = jb.exact(model), data.y.notna().to_numpy()
    Z, x, pen = np.eye(30)[data.id - 1], data.x.to_numpy(), data.pen.to_numpy()
    V = Z @ (2 * A + 0.5 * np.eye(30)) @ Z.T + 9 + 1.5 * np.eye(60)
    V += np.outer(x, x) * (1 + 0.3 * (pen[:, None] == pen))
    y, V_seen = data.y[seen].to_numpy(), V[np.ix_(seen, seen)]
    gain = np.linalg.solve(V_seen, 2 * Z[seen] @ A).T
    covariance = 2 * A - gain @ Z[seen] @ A * 2
    values = model.breeding_values(exact).loc[PEDIGREE.id.astype(str)]
    np.testing.assert_allclose(values.ebv, gain @ (y - 4), atol=1e-9)
    np.testing.assert_allclose(values.reliability, 1 - np.diag(covariance) / np.diag(2 * A))
    assert exact.log_evidence == pytest.approx(stats.multivariate_normal.logpdf(y - 4, cov=V_seen))
    weights = np.linalg.solve(V_seen, V[seen][:, ~seen])
    for table in exact.summary("y_missing"), exact.predict(data[~seen]):
        np.testing.assert_allclose(table["mean"], 4 + (y - 4) @ weights)
        np.testing.assert_allclose(
            table["sd"] ** 2, np.diag(V[~seen][:, ~seen] - V[~seen][:, seen] @ weights)
        )
    draws = exact.draw(np.random.default_rng(0), 20_000)["u_id"]
    order = model.coords["id_level"].astype(int) - 1
    np.testing.assert_allclose(np.cov(draws.T), covariance[np.ix_(order, order)], atol=0.08)


def test_a_new_group_is_predicted_with_its_prior_variance():
    model = mixed("y ~ (1 | pen)", records(), variances={"pen": 2, "residual": 1}, mean=5)
    row = jb.exact(model).predict({"pen": ["z"]}).iloc[0]
    assert (row["mean"], row["sd"] ** 2) == pytest.approx((5, 3))


def test_mrodes_examples():
    published, calves = reference("mrode/published.json"), reference("mrode/ex3_1_records.csv")
    cows = reference("mrode/ex4_1_records.csv")
    cows["hys2"], cows["hys4"] = 1.0 * (cows.hys == 2), 1.0 * (cows.hys == 4)

    def means(formula, data, column, kind, file, **variances):
        genetic = {column: kind(reference(f"mrode/{file}_pedigree.csv"))}
        table = jb.exact(mixed(formula, data, genetic=genetic, variances=variances)).summary()
        return table["mean"]

    def agree(found, name, labels, expected):
        np.testing.assert_allclose(found[[f"{name}[{x}]" for x in labels]], expected, atol=1e-3)

    found = means(
        "wwg ~ 0 + sex + (1 | calf)", calves, "calf", jb.Animal, "ex3_1", calf=20, residual=40
    )
    agree(found, "u_calf", range(1, 9), published["ex3_1"]["animal_1_to_8"])
    agree(found, "beta", ["sex[M]", "sex[F]"], list(published["ex3_1"]["sex"].values()))
    found = means(
        "wwg ~ 0 + sex + (1 | sire)", calves, "sire", jb.Sire, "ex3_2_sire", sire=5, residual=55
    )
    agree(found, "u_sire", [1, 3, 4], published["ex3_2"]["sire_1_3_4"])
    agree(found, "beta", ["sex[M]", "sex[F]"], list(published["ex3_2"]["sex"].values()))
    formula = "fat ~ 0 + C(parity) + hys2 + hys4 + (1 | cow) + (1 | cow)"
    found = means(formula, cows, "cow", jb.Animal, "ex4_1", cow=20, cow_pe=12, residual=28)
    book = published["ex4_1"]
    agree(found, "u_cow", range(1, 9), book["animal_1_to_8"])
    agree(found, "u_cow_pe", range(4, 9), book["pe_4_to_8"])
    agree(
        found,
        "beta",
        ["C(parity)[1]", "C(parity)[2]", "hys2", "hys4"],
        book["parity"] + book["hys"][1::2],
    )


@pytest.mark.parametrize(
    ("formula", "fixed", "names"),
    [
        ("y ~ (1|barn/pen)", ["Intercept"], ["barn", "barn:pen"]),
        ("y ~ (1|pen) + x + (1|barn:pen) - 1", ["x"], ["pen", "barn:pen"]),
        ("y ~ x + (x || pen)", ["Intercept", "x"], ["pen", "pen_x"]),
        ("y ~ 0 + I((x > 1) | (x < 0)) + (1 | `pen`)", ["I((x > 1) | (x < 0))"], ["pen"]),
        ("y ~ . + (1 | pen) + (1 | id)", ["Intercept", "x", "barn"], ["pen", "id"]),
    ],
)
def test_lme4_notation(formula, fixed, names):
    model = mixed(formula, records())
    assert list(model.coords["term"]) == fixed
    assert [name[2:] for name in model.params if name.startswith("u_")] == names


def test_odd_column_names_are_kept():
    data = records().rename(columns={"y": "body weight", "x": "größe", "pen": "pen.no"})
    model = mixed("body weight ~ größe + (größe | pen.no)", data)
    assert list(model.coords["pen.no_slope"]) == ["Intercept", "größe"]


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {}, "no random effect"),
        ("y ~ x + 1 | pen", {}, "stands in parentheses"),
        ("y ~ x * (1 | pen)", {}, "stands in parentheses"),
        ("y ~ (1 | pen", {}, "do not match"),
        ("y ~ (1 | pne)", {}, "Did you mean 'pen'"),
        ("y ~ (1 | pen) + (1 | pen)", {}, "pen twice"),
        ("y ~ pen + (1 | pen)", {}, "fixed or random"),
        ("y ~ (1 | x)", {}, "cannot be told from the residual"),
        ("y ~ x + I(2 * x) + (1 | pen)", {}, "collinear"),
        ("I(2 * x) ~ x + (1 | pen)", {}, "does not vary"),
        ("y ~ (1 | gappy)", {}, "gappy in row 4"),
        ("y ~ (1 | pen)", {"genetic": {"pen": jb.Animal(PEDIGREE)}}, "not in the pedigree: a, b"),
        ("y ~ (1 | id)", {"genetic": {"id": jb.Sire(PEDIGREE)}}, "are dams in the pedigree"),
        ("y ~ (1 | id)", {"genetic": {"id": PEDIGREE}}, "must be jb.Animal"),
        ("y ~ (1 | sire)", {"genetic": {"sire": jb.Animal(PEDIGREE)}}, "Use jb.Sire"),
        ("y ~ (1 | pen)", {"variances": {"pen": -1}}, "above 0"),
        ("y ~ (1 | pen)", {"priors": {"pen": 3}}, "HalfT"),
        (
            "y ~ (1 | id)",
            {
                "genetic": {
                    "id": jb.Animal(matrix=1.5 * np.eye(30) - A.clip(0, 1) * 0.9, ids=PEDIGREE.id)
                }
            },
            "no covariance",
        ),
    ],
)
def test_bad_input_is_refused_with_its_cause(formula, options, message):
    data = records().assign(gappy=lambda d: d.pen.where(d.index != 4), sire=1)
    with pytest.raises(jb.InputError, match=message):
        mixed(formula, data, **options)


def test_exact_names_the_unknown_variances():
    with pytest.raises(jb.InputError, match="residual is missing"):
        jb.exact(mixed("y ~ (1 | pen)", records(), variances={"pen": 1}))


def test_the_milk_datas_sire_codes_are_not_taken_for_pedigree_ids():
    genetic = {"sire": jb.Sire(reference("milk/pedCows.csv"))}
    with pytest.raises(jb.InputError, match="are dams in the pedigree"):
        mixed("milk ~ (1 | sire)", reference("milk/milk.csv"), genetic=genetic)
