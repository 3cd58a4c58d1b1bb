"""`with_data` on a built-in model gives what its constructor would, and refuses what that would."""

import jax
import numpy as np
import pytest
from conftest import ignoring_convergence
from stored_cases import built_in, records

import jbayes as jb
from jbayes import models

TABLE, BEETLES = records(), jb.datasets.beetles()
GENOTYPES = np.random.default_rng(1).binomial(2, 0.4, (60, 9))
NEW = {
    "mixed": (lambda t: models.mixed("y ~ x + (x | group)", t), "y"),
    "partly given": (
        lambda t: models.mixed("y ~ (1 | group)", t, priors={"group": jb.priors.HalfT(2)}),
        "y",
    ),
    "markers": (lambda t: models.markers("y ~ x + (1 | group)", t, GENOTYPES), "y"),
    "truncated": (lambda t: models.linear("y ~ x", t, truncated=(-1e4, None)), "y"),
    "censored": (lambda t: models.linear("y ~ x", t, censored=(1, None)), "y"),
    "poisson": (lambda t: models.glm("count ~ x", t, "poisson"), "count"),
    "survival": (lambda t: models.survival("time ~ x", t, event=("status", 1)), "time"),
}


def assert_same(model, other):
    assert repr(model) == repr(other)
    jax.tree.map(np.testing.assert_array_equal, model.data, other.data)


@pytest.mark.parametrize("name", NEW)
def test_another_response_gives_the_model_that_would_be_built_on_it(name):
    build, column = NEW[name]
    model, values = build(TABLE), 1000 * TABLE[column].to_numpy()
    before = repr(model)
    swapped = model.with_data({"time" if column == "time" else "y": values})
    assert_same(swapped, build(TABLE.assign(**{column: values})))
    jax.tree.map(np.testing.assert_array_equal, model.with_data(swapped.data).data, swapped.data)
    assert repr(model) == before != repr(swapped)


def test_so_do_other_doses_events_columns_and_limits():
    doses = {"dose": 1000 * BEETLES["dose"]}
    for given in {}, {"mu_prior": (3, 4)}:
        swapped = models.dose_response(BEETLES, **given).with_data(doses)
        assert_same(swapped, models.dose_response(BEETLES | doses, **given))
    build = NEW["survival"][0]
    assert_same(build(TABLE).with_data({"event": TABLE.won}), build(TABLE.assign(status=TABLE.won)))
    fewer = NEW["poisson"][0](TABLE[:40].assign(x=TABLE.x * 50))
    entries = {name: fewer.data[name] for name in ("X", "y", "trials", "offset")}
    assert_same(NEW["poisson"][0](TABLE).with_data(entries), fewer)
    looser = models.linear("y ~ x", TABLE, censored=(0, None))
    assert_same(NEW["censored"][0](TABLE).with_data({"censored": looser.data["censored"]}), looser)


@pytest.mark.slow
def test_calibration_holds_a_default_prior_fixed(monkeypatch):
    model, fitted = models.glm("y ~ 1", {"y": [1, 0, 1]}), []
    with_data = type(model).with_data

    def recorded(self, data):
        fitted.append(with_data(self, data))
        return fitted[-1]

    monkeypatch.setattr(type(model), "with_data", recorded)
    with ignoring_convergence():
        assert jb.calibrate(model, replicates=400, seed=1, chains=8, draws=100).passed
    assert len(fitted) >= 400 and all(each.priors == model.priors for each in fitted)


@pytest.mark.parametrize("name", ["mixed", "markers", "truncated", "survival"])
def test_passing_every_entry_holds_the_prior(name):
    build, column = NEW[name]
    model = build(TABLE)
    assert model.with_data(model.data | {column: 1000 * model.data[column]}).priors == model.priors


def spoilt(values, bad):
    values = np.array(values, float)
    values.flat[0] = bad
    return values


@pytest.mark.parametrize(
    ("name", "entry", "bad", "message"),
    [
        ("poisson", "y", -0.5, "not a count"),
        ("poisson", "y", 2.5, "not a count"),
        ("poisson", "offset", np.inf, "missing or infinite"),
        ("poisson", "trials", 2, "has no trials"),
        ("poisson", "X", np.nan, "Intercept is missing"),
        ("binomial", "y", 2, "above trials"),
        ("binomial", "trials", 1.5, "not a count"),
        ("weibull", "time", 0, "not above 0"),
        ("weibull", "event", 2, "neither 1"),
        ("dose_response", "killed", 99, "larger than exposed"),
        ("dose_response", "exposed", -1, "not a count"),
        ("dose_response", "variance_prior", -1, "above 0"),
        ("dose_response", "dose", np.nan, "missing"),
        ("t_errors", "nu", -1, "above 0"),
        ("learnt_nu", "nu_prior", 0, "above 0"),
        ("censored", "censored", np.nan, "NaN"),
        ("linear", "y", np.inf, "infinite"),
        ("mixed", "y", np.inf, "infinite"),
        ("ridge", "y", np.nan, "missing"),
    ],
)
def test_a_bad_value_is_refused(name, entry, bad, message):
    model = built_in()[name]()
    with pytest.raises(jb.InputError, match=message):
        model.with_data({entry: spoilt(model.data[entry], bad)})


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("poisson", {"y": np.ones(59)}, "must have 59 rows"),
        ("binomial", {"X": np.ones((60, 2))}, "collinear|constant"),
        ("weibull", {"event": np.zeros(60)}, "every time is censored"),
        ("dose_response", {"dose": np.ones(8)}, "only one value"),
        ("mixed", {"y": 2 * TABLE.x}, "does not vary"),
        ("bayes_c", {"y": np.ones(60)}, "does not vary"),
    ],
)
def test_so_are_data_that_cannot_be_fitted(name, data, message):
    with pytest.raises(jb.InputError, match=message):
        built_in()[name]().with_data(data)


@pytest.mark.slow
def test_a_batch_reports_the_data_set_that_is_refused():
    model = built_in()["poisson"]()
    with pytest.warns(jb.ConvergenceWarning):
        fits = jb.sample_many(model, [{"y": TABLE.won}, {"y": TABLE.won - 0.5}], seed=1)
    assert list(fits.converged) == [True, False] and "not a count" in fits.problems[1][0]


def test_each_data_set_has_its_own_remarks_and_rows():
    model = models.linear("y ~ x", TABLE.set_index(TABLE.id + 100), censored=(1, None), errors="t")
    y = spoilt(TABLE.y - 1, np.nan)
    other = model.with_data({"y": y})
    assert f"Censored: {(y <= 1).sum()} below" in repr(other) and "missing in 1 of 60" in repr(
        other
    )
    assert list(other.coords["missing_row"]) == [101] and other.coords["row"][0] == 102
    assert list(other.observed_rows) == list(range(102, 161))
