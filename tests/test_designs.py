"""Design matrices against formulaic's own, and new rows against the fitted ones."""

import pickle
import tracemalloc

import formulaic
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jbayes import InputError
from jbayes.inputs.formulas import design

ROWS = 24


def records(seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "y": rng.normal(size=ROWS),
            "x": rng.normal(size=ROWS),
            "w": rng.lognormal(size=ROWS),
            "year": rng.integers(1990, 2000, ROWS),
            "t": rng.permutation(np.resize([1, 2, 4, 10], ROWS)),
            "g": pd.Series(rng.permutation(np.resize(list("bac"), ROWS)), dtype=object),
            "h": pd.Categorical(rng.permutation(np.resize(["lo", "hi"], ROWS)), ["lo", "hi"]),
        }
    )


COLUMNS = st.sampled_from(["x", "w", "year", "t"])
SUMMARIES = [
    "np.min({})",
    "np.median({})",
    "np.std({})",
    "max({})",
    "np.quantile({}, 0.3)",
    "len({})",
]
ELEMENTWISE = ["np.abs({})", "np.tanh({})", "np.clip({}, 0, 3)", "center({})", "np.round({}, 1)"]
OF_TWO = ["({} + {})", "({} * {})", "np.maximum({}, {})", "np.where({} > {}, 1.5, x)"]
ACROSS_ROWS = [
    "np.cumsum({})",
    "np.sort({})",
    "np.roll({}, 1)",
    "np.argsort({})",
    "np.gradient({})",
]
FACTORS = ["g", "h", "C(t)", "C(g)", "C(t, contr.sum)", "C(g, contr.treatment('b'))", "C(x > 0)"]
BASES = ["log(w)", "scale(year)", "poly(x, 2)", "bs(w, df=4)", "cr(x, df=3)", "I(g == 'a')"]
BASES += ["bs(x, knots=np.quantile(x, [0.4, 0.6]))", "I(np.mean([x, w], axis=0))"]


def filled(patterns, *arguments):
    return st.builds(str.format, st.sampled_from(patterns), *arguments)


def formulas(functions):
    def grow(inner):
        operand = inner | filled(SUMMARIES, inner)
        return filled(functions, inner) | filled(OF_TWO, inner, operand)

    arithmetic = st.recursive(COLUMNS, grow, max_leaves=4).map("I({})".format)
    factor = COLUMNS | st.sampled_from(FACTORS) | st.sampled_from(BASES) | arithmetic
    term = factor | filled(["{}:{}", "{} * {}", "{} / {}"], factor, factor)
    terms = st.lists(term, min_size=1, max_size=3).map(" + ".join)
    return filled(["y ~ {}", "y ~ 0 + {}"], terms)


@settings(max_examples=120)
@given(formulas(ELEMENTWISE + ACROSS_ROWS), st.integers(0, 20))
def test_designs_are_formulaics_own(formula, seed):
    table = records(seed)
    found = design(formula, table)
    expected = formulaic.model_matrix(formula, table, context={}).rhs
    assert found.labels == list(expected.columns)
    np.testing.assert_allclose(found.X, expected.to_numpy(float), rtol=1e-10, atol=1e-10)


SOME_ROWS = st.lists(st.integers(0, ROWS - 1), min_size=1, max_size=ROWS)


@settings(max_examples=120)
@given(formulas(ELEMENTWISE), st.integers(0, 20), SOME_ROWS)
def test_new_rows_are_encoded_as_they_were_among_the_fitted_ones(formula, seed, rows):
    table = records(seed)
    found = design(formula, table)
    new = table.iloc[rows].to_dict("list")
    np.testing.assert_allclose(found.encode(new), found.X[rows], rtol=1e-9, atol=1e-9)


@settings(max_examples=60)
@given(formulas(ELEMENTWISE + ACROSS_ROWS * 2), SOME_ROWS)
def test_any_other_term_is_encoded_so_or_refused(formula, rows):
    found = design(formula, table := records())
    try:
        encoded = found.encode(table.iloc[rows])
    except InputError as error:
        assert "depends on the other rows" in str(error)
        assert any(name.partition("{")[0] in formula for name in ACROSS_ROWS)
    else:
        np.testing.assert_allclose(encoded, found.X[rows], rtol=1e-9, atol=1e-9)


def test_c_applies_to_that_use_alone():
    table = records().assign(treat=np.resize([0, 1], ROWS))
    found = design("y ~ C(t) + treat:t", table)
    assert found.labels[3:] == ["C(t)[T.10]", "treat:t"]
    np.testing.assert_array_equal(found.X[:, -1], table.treat * table.t)
    np.testing.assert_array_equal(found.encode({"t": [4], "treat": [1]}), [[1, 0, 1, 0, 4]])


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(year - np.min(year))", lambda d: 2030 - d.year.min()),
        ("I(x > np.median(x))", lambda d: 1),
        ("I((x - min(x)) / (max(x) - min(x)))", lambda d: (9 - d.x.min()) / np.ptp(d.x)),
        ("I(center(x) * center(x))", lambda d: (9 - d.x.mean()) ** 2),
        ("I(x - (x).iloc[0])", lambda d: 9 - d.x[0]),
        ("I(x / np.sum(w))", lambda d: 9 / d.w.sum()),
        ("np.digitize(x, np.quantile(x, [0.3, 0.6]))", lambda d: 2),
        ("I((x > 0).astype(np.float64) * np.pi)", lambda d: np.pi),
        ("exp10(x)", lambda d: 1e9),
    ],
)
def test_summaries_are_those_of_the_fitted_rows(term, expected):
    found = pickle.loads(pickle.dumps(design(f"y ~ 0 + {term}", table := records())))
    np.testing.assert_allclose(found.encode({"x": [9], "year": [2030]}), [[expected(table)]])


def test_a_response_is_centred_on_the_fitted_mean():
    found = design("I(y - np.mean(y)) ~ x", table := records())
    np.testing.assert_allclose(found.responses({"y": [5, None]}, 2), [5 - table.y.mean(), np.nan])


@pytest.mark.parametrize(
    "term",
    [
        "np.maximum.accumulate(x)",
        "I(x * np.arange(len(x)))",
        "np.isin(t, year - 1990)",
        "np.nan_to_num(lag(x))",
    ],
)
def test_a_term_of_other_rows_is_refused_even_for_as_many_new_ones(term):
    found = design(f"y ~ {term}", records())
    with pytest.raises(InputError, match="depends on the other rows"):
        found.encode(records(1))


@pytest.mark.parametrize("terms", ["g", "C(k)", "C(k + 1)", "x:g", "C(k // 2) + C(k % 6001)"])
def test_too_many_levels_are_refused_before_the_design_is_built(terms):
    k = np.arange(24_000) % 12_000
    table = pd.DataFrame({"y": k % 7, "x": k % 5, "k": k, "g": [f"g{i}" for i in k]})
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"(12,000|6,001) levels.*random effect"):
            design(f"y ~ {terms}", table)
        assert tracemalloc.get_traced_memory()[1] < 5e7
    finally:
        tracemalloc.stop()
