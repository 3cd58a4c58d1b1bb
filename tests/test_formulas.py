"""Formulas and the tables that they read."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jbayes import InputError
from jbayes.inputs.collinearity import collinear, require_full_rank
from jbayes.inputs.columns import clean_name
from jbayes.inputs.formulas import design
from jbayes.inputs.random_effects import mixed_design
from jbayes.numerics.least_squares import triangle

X = np.array([1.0, 2.0, 4.0, 8.0, 9.0])


def table(**columns):
    return pd.DataFrame({"y": [3.0, 1, 4, 1, 5], "x": X, "g": list("abcab")} | columns)


def test_factors_terms_and_labels():
    found = design("log(y) ~ x + g", table())
    assert found.labels == ["Intercept", "x", "g[T.b]", "g[T.c]"]
    assert found.terms == {"Intercept": [0], "x": [1], "g": [2, 3]}
    assert found.response == "log(y)" and found.has_intercept
    np.testing.assert_array_equal(found.X[1], [1, 2, 1, 0])
    np.testing.assert_allclose(found.y, np.log([3, 1, 4, 1, 5]))
    assert design("y ~ . - g", table(id=1), extra=["id"]).labels == ["Intercept", "x"]
    assert design("~ 0 + x", table()).y is None
    assert design("y ~ 0", table()).X.shape == (5, 0)


@pytest.mark.parametrize("name", ["ph.ecog", "body weight", "größe", "log", "C", "class", "2nd"])
def test_odd_names_work_bare_and_inside_functions(name):
    found = design(f"y ~ {name} + log({name}) + C(g)", table(**{f" {name} ": X}))
    assert found.labels[1:3] == [name, f"log({name})"]
    np.testing.assert_allclose(found.X[:, 2], np.log(X))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.text(st.characters(exclude_characters="`", exclude_categories=["Cs"]), max_size=12))
def test_any_name_works_in_backticks(name):
    name = f"v{name}"
    found = design(f"y ~ sqrt(`{name}`)", table(**{name: X}))
    assert found.labels[1] == f"sqrt({clean_name(name)})"
    np.testing.assert_allclose(found.X[:, 1], np.sqrt(X))


def test_a_caret_is_a_power_and_integers_do_not_overflow():
    found = design("y ~ I(k^3)", table(k=np.arange(1, 6) * 10**7))
    np.testing.assert_allclose(found.X[:, 1], (np.arange(1, 6) * 1e7) ** 3)


def test_missing_values():
    gappy = table(x=[1, np.nan, 3, 4, 5], y=[1, 2, None, 4, 5], herd=[1, 1, 2, 2, None])
    with pytest.raises(InputError, match="x in row 1"):
        design("y ~ x", gappy)
    found = design("y ~ x", gappy, missing="drop", extra=["herd"])
    assert found.rows.tolist() == [0, 2, 3] and found.extra["herd"].tolist() == [1, 2, 2]
    np.testing.assert_array_equal(found.y, [1, np.nan, 4])
    assert "Dropped 2 of 5" in found.remarks[0] and "missing in 1 of 3" in found.remarks[1]


def test_new_rows_keep_levels_and_centres():
    found = design("y ~ center(x) + g + C(k)", table(k=[7.0, 7, 8, 8, 8]))
    assert found.labels[-1] == "C(k)[T.8]"
    for k in (8, 8.0, "8"):
        encoded = found.encode({"x": [5], "g": ["c "], "k": [k]})
        np.testing.assert_allclose(encoded, [[1, 5 - X.mean(), 0, 1, 1]])
    with pytest.raises(InputError, match="level z"):
        found.encode({"x": [5], "g": ["z"], "k": [7]})
    with pytest.raises(InputError, match="lack the column k"):
        found.encode({"x": [5], "g": ["a"]})


@pytest.mark.parametrize(
    ("formula", "columns", "message"),
    [
        ("y ~ x", {"x": ["1.5", "2", "n.d.", "4", "5"]}, "'n.d.' in row 2"),
        ("y ~ x", {"x": ["1,5", "2,5", "3,5", "4,5", "5,5"]}, "should hold numbers"),
        ("y ~ x", {"x": list("12345")}, "as text"),
        ("y ~ x", {"x": pd.date_range("2020", periods=5)}, "not plain numbers"),
        ("g ~ x", {}, "should hold numbers"),
        ("y ~ log(x - 1)", {}, "undefined in row 0"),
        ("log(y - 2) ~ x", {}, "undefined in rows 1, 3"),
        ("y ~ weigth", {"weight": X}, "Did you mean 'weight'"),
        ("y ~ log(weigth)", {"weight": X}, "Did you mean 'weight'"),
        ("y ~ mass (kg)", {"mass (kg)": X}, "backticks"),
        ("y ~ x + x^2", {}, r"I\(x\^2\)"),
        ("y ~ x + (1 | g)", {}, "mixed"),
        ("y ~ x +", {}, "cannot be used"),
        ("y ~ y + x", {}, "both sides"),
        ("y ~ x", {"x ": X}, "Several columns"),
        ("y ~ g", {"g": ["a", "b", "A.", "b", "a"]}, "levels 'a', 'A.'"),
        ("y ~ g", {"g": ["a"] * 5}, "one level"),
    ],
)
def test_bad_input_names_its_cause(formula, columns, message):
    with pytest.raises(InputError, match=message):
        design(formula, table(**columns))


def test_collinear_columns_are_named_in_any_units():
    a, b, c = np.random.default_rng(0).normal(size=(3, 40))
    assert collinear(np.c_[np.ones(40), 1e9 + a, 1e-9 * b]) == []
    with pytest.raises(InputError, match="columns a, c, d are collinear"):
        require_full_rank(np.c_[a, b, 1e6 * c, a - c, b], "abcde")


def test_blocked_triangle_has_the_same_gram_matrix():
    A = np.random.default_rng(0).normal(size=(70_001, 5))
    root = triangle(A[:, :4], A[:, 4], shift=1.0)
    np.testing.assert_allclose(root, np.linalg.cholesky((A - 1).T @ (A - 1)).T, atol=1e-9)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y - x ~ g", r"I\(y - x\)"),
        ("(y - 1) ~ g", "left side"),
        ("y ~ I(x - x.mean())", "no methods"),
        ("y ~ g + offset(x)", "offset= or exposure="),
    ],
)
def test_habits_from_elsewhere_are_explained(formula, message):
    with pytest.raises(InputError, match=message):
        design(formula, table())


def test_a_dot_leaves_out_row_labels_and_groups_but_not_slopes():
    data = table().reset_index(names="Unnamed: 0")
    assert mixed_design("y ~ . + (x | g)", data)[0].labels == ["Intercept", "x"]
