"""What a study shares between replicates changes no result: each equals a model built afresh."""

import copy

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jbayes as jb
from jbayes import priors
from jbayes.engine import batch as engine
from jbayes.inputs import encoding, formulas, replay
from jbayes.models.linear import model as linear_model
from jbayes.studies.design import StudyDesign

ESTIMATES = ["mean", "sd", "q2.5", "q50", "q97.5"]


def table(rng, rows=40):
    """Its size, its levels and the range of x all vary."""
    n, x = rows + rng.integers(2), rng.uniform(1, rng.uniform(3, 9), size=rows + 1)
    g = rng.permutation(np.resize(list(rng.choice(["abc", "abd", "bc"], p=[0.8, 0.1, 0.1])), n))
    data = {"x": x[:n], "z": rng.normal(size=n), "g": g, "k": np.resize([7, 3, 10], n)}
    data["c"] = pd.Categorical(rng.choice(["lo", "hi"], n), ["lo", "mid", "hi"])
    return data | {"y": np.exp(rng.normal(x[:n] / 5, 0.3)), "flag": rng.random(n) < 0.5}, {}


def datasets(simulate, count):
    return [data for data, _ in StudyDesign(simulate, {}, {}, 1, {}).datasets({}, range(count))]


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a: calls.append(a) or function(*a))
    return calls


@pytest.mark.parametrize(
    ("formula", "is_compiled"),
    [
        ("y ~ x * g + flag", True),
        ("log(y) ~ 0 + g:c + x:z:C(k)", True),
        ("y ~ C(g, contr.sum) * C(k, contr.poly) + k + 2:z", True),
        ("y ~ C(k, contr.treatment(10), levels=[10, 7, 3]) + I(x * (g == 'b'))", True),
        ("sqrt(y) ~ bs(x, df=5) + center(z):g + poly(z, 2)", True),
        ("y ~ bs(x, df=5, include_intercept=True) + legendre(z, 2)", True),
        ("y ~ bs(x, knots=np.quantile(x, [0.3, 0.6])) + I(z - np.mean(z))", True),
        ("y ~ np.argsort(x) + I(x > 2)", True),
        ("y ~ C(x > 2) + z", False),
    ],
)
def test_a_formula_is_compiled_once_and_gives_each_table_its_own_design(
    formula, is_compiled, monkeypatch
):
    tables, new = (
        datasets(table, 8),
        {"x": [2.0], "z": [0.1], "g": ["b"], "k": [3], "c": ["hi"], "flag": [True]},
    )
    tables[5]["y"][3] = np.nan
    afresh = [formulas.design(formula, data) for data in tables]
    with replay.reusing_formulas():
        for data in tables:
            formulas.design(formula, data)
        calls = counted(monkeypatch, encoding, "encoded")
        reused = [formulas.design(formula, data) for data in tables]
    assert (not calls) == is_compiled
    for one, other in zip(afresh, reused, strict=True):
        assert (one.labels, one.terms, one.remarks) == (other.labels, other.terms, other.remarks)
        np.testing.assert_allclose(np.c_[other.X, other.y], np.c_[one.X, one.y], rtol=1e-14)
        if "argsort" not in formula:
            np.testing.assert_allclose(other.encode(new), one.encode(new), rtol=1e-14)


def spoilt(rng):
    """Most are sound. The rest are each wrong or unusual in some way."""
    X, y, fault = rng.normal(3, size=(12, 2)), rng.normal(size=12), rng.integers(16)
    X[:, 0] = {0: 1, 1: X[:, 1], 2: np.r_[np.inf, X[1:, 0]], 3: X[:, 1] + 1e-8 * X[:, 0]}.get(
        fault, X[:, 0]
    )
    y = {4: X.sum(1), 5: np.r_[np.nan, y[1:]], 6: y + 1e9}.get(fault, y)
    return (X, y), {}


def with_fallback(data):
    try:
        return jb.models.linear(*data)
    except jb.InputError:
        return jb.models.linear(data[0][:, 1], data[1])


def in_place(data):
    data[1][:] *= 2
    return jb.models.linear(*data)


HELD = np.zeros(2)


def with_changing_prior(data):
    HELD[:] = data[1][1] > 0
    return jb.models.linear(*data, prior=priors.G(mean=HELD))


def assert_as_afresh(simulate, method, count):
    statistics = {
        "sum": lambda fit, data, truth: fit.table()[1]["q50"].sum(),
        "words": lambda fit, *_: hash(repr(fit.model)) % 997,
    }
    found = jb.study(simulate, {"m": method}, replicates=count, seed=1, statistics=statistics).table
    for (_, rows), data in zip(found.groupby("replicate"), datasets(simulate, count), strict=True):
        try:
            exact = method(data).exact()
        except jb.InputError as error:
            assert set(zip(rows["status"], rows["problem"], strict=True)) == {
                ("failed", str(error))
            }
            continue
        wanted = exact.summary()
        assert list(rows["parameter"]) == list(wanted.index)
        np.testing.assert_allclose(rows[ESTIMATES], wanted, rtol=1e-8, atol=1e-11)
        np.testing.assert_allclose(rows["sum"], wanted["q50"].sum(), rtol=1e-8)
        assert rows["words"].iloc[0] == hash(repr(exact.model)) % 997


PRIORS = [
    None,
    priors.G(3, mean=[1, -1], intercept=(2, 4), precision=(2, 3)),
    priors.PartitionedG({"x1": np.inf, "x0": 2}),
    priors.EmpiricalBayesG(),
    priors.ConjugateNormal(mean=1, scale=2, precision=(1, 1)),
    priors.IndependentNormal(sd={"x1": 0.5}),
    priors.ZellnerSiow(),
]


@pytest.mark.parametrize(
    "method",
    [
        *(lambda data, prior=prior: jb.models.linear(*data, prior=prior) for prior in PRIORS),
        lambda data: jb.models.linear(
            np.c_[np.sign(data[1] + 2) if data[1][2] > 1 else np.ones(12), data[0]], data[1]
        ),
        lambda data: jb.models.linear(*data, intercept=False),
        lambda data: jb.models.linear(*data, prior=priors.G(1 + data[1][3] ** 2)),
        lambda data: copy.copy(jb.models.linear(*data)),
        with_fallback,
        in_place,
        with_changing_prior,
    ],
)
def test_closed_forms_equal_those_of_models_built_afresh(method):
    assert_as_afresh(spoilt, method, 48)


def test_a_formula_keeps_each_replicates_knots_levels_and_prior(monkeypatch):
    def method(data):
        return jb.models.linear("y ~ bs(x, df=4) + g", data, prior=priors.G())

    assert_as_afresh(table, method, 24)
    built, parsed = (
        counted(monkeypatch, linear_model, "_reduced"),
        counted(monkeypatch, encoding, "encoded"),
    )
    jb.study(table, {"m": method}, replicates=100, seed=1)
    assert len(built) <= 12 and not parsed


def test_sampled_models_keep_their_own_default_priors():
    def build(data):
        return jb.models.mixed("y ~ center(x) + (z | g)", data)

    tables = datasets(table, 4)
    with replay.reusing_formulas():
        reused = [build(data) for data in tables * 2][4:]
    assert len({str(model.priors) for model in reused}) == 4
    for data, model in zip(tables, reused, strict=True):
        afresh = build(data)
        assert repr(afresh) == repr(model)
        jax.tree.map(np.testing.assert_array_equal, afresh.data, model.data)


def slopes(rng):
    X = rng.normal(size=(rng.integers(9, 11), 3))
    return (X, X[:, 0] * rng.choice([0, 1, 30]) + rng.normal(size=len(X))), {}


def gibbs(prior):
    def method(data):
        model = jb.models.linear(*data, prior=prior)
        return model, model.sampler

    return method


@pytest.mark.parametrize(
    "prior",
    [
        priors.ZellnerSiow(),
        priors.HyperG(mean=0.5, intercept=(1, 0.3), precision=(2, 1)),
        priors.ConjugateNormal(mean=1, scale=2),
    ],
)
def test_gibbs_sampling_in_numpy_agrees_with_quadrature(prior, monkeypatch):
    def miss(name, entry, share):
        def statistic(fit, data, truth):
            exact = jb.models.linear(*data, prior=prior).exact().marginals()
            name_ = name if name in exact else "sigma"
            draws = fit.draws[name_].reshape(4000, -1)[:, entry]
            return np.mean(draws < np.ravel(exact[name_].quantile(share))[entry]) - share

        return statistic

    monkeypatch.setattr("jbayes.engine.executing.programs.compiled", None)
    scalars = [("beta", 0), ("beta", 1), ("sigma", 0), ("g", 0)]
    statistics = {f"{s} {q}": miss(*s, q) for s in scalars for q in (0.01, 0.5, 0.99)}
    options = {"replicates": 20, "seed": 1, "warmup": 50, "draws": 1000, "thin": 3}
    found = jb.study(slopes, {"m": gibbs(prior)}, statistics=statistics, **options).table
    misses = found.drop_duplicates("replicate")[list(statistics)]
    assert (abs(misses.mean()) < stats.t.isf(1e-4, 19) * misses.sem()).all()
    assert misses.abs().max(axis=None) < 0.06 and (found["status"] == "converged").all()


def test_where_chunks_end_changes_no_draw_in_numpy(monkeypatch):
    def study():
        return jb.study(
            slopes, {"m": gibbs(priors.HyperG())}, replicates=24, seed=1, chains=2
        ).table

    wanted = study()
    monkeypatch.setattr(engine, "CHUNK_SECONDS", 2e-3)
    pd.testing.assert_frame_equal(study(), wanted, check_exact=True)
    assert (wanted["status"] == "converged").all()
