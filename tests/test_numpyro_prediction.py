"""Forecasts, passed values, new groups and missing values, at parameters that are known."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import deterministic, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats

import jbayes as jb

DRAWS = 2000
X, GROUP = np.array([1.0, 2, 3, 4]), np.array([0, 1, 2, 0])
HISTORY, GAPPY = np.array([1.0, 3, 6, 10]), np.array([1.0, np.nan, 3, np.nan])
slow = pytest.mark.slow


def at(fn, *args, **values):
    draws = {n: np.repeat(np.array(x, float)[..., None], DRAWS, -1) for n, x in values.items()}
    return jb.Fit.of_independent(draws, jb.from_numpyro(fn, args), "draws")


def assert_normal(draws, mean, sd):
    """Each entry has this mean and sd, to 4.5 standard errors. An sd of 0 asks for equality."""
    draws, (mean, sd) = draws[0], np.broadcast_arrays(mean, sd)
    assert draws.shape[1:] == mean.shape
    assert (abs(draws.mean(0) - mean) <= 4.5 * sd / DRAWS**0.5 + 1e-9).all(), draws.mean(0)
    assert (abs(draws.std(0) - sd) <= 4.5 * sd / (2 * DRAWS) ** 0.5 + 1e-9).all(), draws.std(0)


def coefficient(name="b"):
    return sample(name, dist.Normal(0, 5))


def under_condition(y, future=0):
    b = coefficient()

    def step(last, _):
        now = sample("y", dist.Normal(b * last, 1))
        return now, now

    with handlers.condition(data={"y": y[1:]}):
        _, path = scan(step, y[0], None, length=len(y) - 1 + future)
    if future:
        deterministic("ahead", path[-future:])


def second_scan(y, future=0):
    b = coefficient()

    def step(name):
        return lambda last, seen: (sample(name, dist.Normal(b * last, 1), obs=seen),) * 2

    last, _ = scan(step("y"), 0.0, y)
    if future:
        scan(step("ahead"), last, None, length=future)


def python_loop(y, future=0):
    b, path = coefficient(), [0.0]
    for t in range(len(y) + future):
        path.append(sample(f"y{t}", dist.Normal(b * path[-1], 1), obs=y[t] if t < len(y) else None))
    if future:
        deterministic("ahead", jnp.stack(path[-future:]))


@pytest.mark.parametrize(
    "fn", [under_condition, *(pytest.param(fn, marks=slow) for fn in (second_scan, python_loop))]
)
def test_a_forecast_goes_on_from_the_history(fn):
    fit, sd = at(fn, HISTORY, b=0.5), np.sqrt([1, 1.25, 1.3125])
    assert_normal(fit.predict({"future": 3}).draws["ahead"], [5, 2.5, 1.25], sd)
    assert_normal(fit.predict({"future": 3, "y": [0, 0, -8]}).draws["ahead"], [-4, -2, -1], sd)


def test_a_history_that_is_padded_with_nan_is_a_problem():
    with pytest.warns(jb.ConvergenceWarning, match="predictions of y are NaN"):
        assert not at(under_condition, HISTORY, b=0.5).predict({"y": [1, np.nan, np.nan]}).converged


@slow
def test_a_series_is_replicated_or_predicted_a_step_ahead():
    fit, sd = at(under_condition, HISTORY, b=0.5), np.sqrt([1, 1.25, 1.3125])
    assert_normal(fit.predict().draws["y"], [0.5, 0.25, 0.125], sd)
    assert_normal(fit.predict({"future": 1}).draws["y"], [3, 6, 10, 5], [0, 0, 0, 1])
    assert_normal(fit.predict({"y": [2, 4, 8]}).draws["y"], [1, 2], 1)
    afresh = fit.predict({"future": 1}, redraw="y").draws["y"]
    assert_normal(afresh[..., :3], [0.5, 0.25, 0.125], sd)


@slow
def test_a_forecast_with_predictors_and_states():
    def model(x, y):
        b = coefficient()

        def step(carry, x):
            level = sample("level", dist.Normal(carry[0], 1))
            return (level, sample("y", dist.Normal(level + b * carry[1] + x, 1))), None

        with handlers.condition(data={"y": y}):
            scan(step, (0.0, 0.0), x)

    fit = at(model, X, HISTORY, b=0.5, level=[1, 2, 3, 4])
    found = fit.predict({"x": [*X, 100]}).draws
    assert_normal(found["y"], [*HISTORY, 109], [0, 0, 0, 0, 2**0.5])
    assert_normal(found["level"], [1, 2, 3, 4, 4], [0, 0, 0, 0, 1])
    assert_normal(fit.predict({"x": -X}).draws["y"][..., 0], 0, 1)
    with pytest.raises(jb.InputError, match=r"redraw=\['y'\]"):
        fit.predict({"x": [*-X, 100]})


def mediated(x, m=None, y=None):
    m = sample("m", dist.Normal(coefficient("a") * x, 1), obs=m)
    sample("obs", dist.Normal(coefficient() * m, 1), obs=y)


def test_a_passed_value_conditions_what_depends_on_it():
    fit = at(mediated, X, X, X, a=1, b=2)
    found = fit.predict({"x": [0, 0], "m": [-5, 5], "y": [0, 0]}).draws
    assert_normal(found["y"], [-10, 10], 1)
    assert_normal(found["m"], [-5, 5], 0)
    assert_normal(fit.predict({"x": [0, 3]}).draws["y"], [0, 6], 5**0.5)


@slow
def test_passed_values_of_other_kinds():
    fit = at(mediated, X, X, X, a=1, b=2)
    assert_normal(fit.predict({"x": [0, 0], "m": [-5, 5]}).draws["y"], [-10, 10], 1)
    assert_normal(fit.predict({"x": 0 * X, "m": X}).draws["y"], 2 * X, 1)
    assert_normal(fit.predict({"x": 0 * X}).draws["y"], 0 * X, 5**0.5)
    assert_normal(fit.predict({"x": [0], "m": [5]}, redraw="m").draws["y"], [0], 5**0.5)
    assert_normal(fit.predict({"x": [0], "m": [5], "b": 3.0}).draws["y"], [15], 1)
    rows = {"x": [0.0], "y": [1.0]}
    with pytest.raises(jb.InputError, match="m is absent"):
        fit.predictive_density(rows)
    density = fit.predictive_density(rows, var_name="y")
    assert abs(density.value[0] - stats.norm.pdf(1, 0, 5**0.5)) < 4 * density.se[0]


def logged(d):
    x, m, y = (np.asarray(d[name]) for name in "xmy")
    mediated(x, np.log(m), y)


@slow
@pytest.mark.parametrize("holder", [dict, pd.DataFrame])
def test_values_inside_a_dict_or_table_that_the_model_transforms(holder):
    fit = at(logged, holder({"x": X, "m": X + 1, "y": -X}), a=1, b=2)
    new = holder({"x": np.zeros(2), "m": np.exp([-5, 5]), "y": np.zeros(2)})
    assert_normal(fit.predict({"d": new}).draws["obs"], [-10, 10], 1)
    if holder is dict:
        assert_normal(fit.predict({"d": {"x": [0, 3]}}).draws["obs"], [0, 6], 5**0.5)


@slow
def test_an_outdated_value_is_no_predictor():
    def model(x, m, y):
        sample("m", dist.Normal(coefficient("a") * x, 1), obs=m)
        sample("y", dist.Normal(coefficient() * m, 1), obs=y)

    fit = at(model, X, X, X, a=1, b=2)
    assert_normal(fit.predict({"x": [0], "m": [5]}).draws["y"], [10], 1)
    for x in ([0], -X):
        with pytest.raises(jb.InputError, match=r"Pass m in new|reads m, so new must hold"):
            fit.predict({"x": x})


def grouped(group, count, y=None):
    b = coefficient()
    with plate("groups", count):
        u = sample("u", dist.Normal(b, 2))
    sample("y", dist.Normal(u[group], 1), obs=y)


def test_new_groups_are_drawn_only_when_named():
    fit, new = at(grouped, GROUP, 3, X, b=1, u=[7, 8, 9]), {"group": [0, 4], "count": 5}
    with pytest.raises(jb.InputError, match=r"redraw=\['u'\]"):
        fit.predict(new)
    found = fit.predict(new, redraw=["u"]).draws
    assert_normal(found["y"], [1, 1], 5**0.5)
    assert_normal(found["u"], np.ones(5), 2)
    with pytest.raises(jb.InputError, match="redraw names 'v'"):
        fit.predict(redraw=["v"])


@slow
def test_groups_by_code_and_under_a_reparameteriser():
    fit = at(grouped, GROUP, 3, X, b=1, u=[7, 8, 9])
    assert_normal(fit.predict({"group": [2]}).draws["y"], [9], 1)
    for code in (3, -1):
        with pytest.raises(jb.InputError, match=f"entry {code} of"):
            fit.predict({"group": [code]})
    with pytest.raises(jb.InputError, match="entry -1 of"):
        jb.from_numpyro(lambda g: grouped(g, np.asarray(g).max() + 1, X), (GROUP - 1,))
    decentred = handlers.reparam(grouped, {"u": LocScaleReparam(0)})
    fit = at(decentred, GROUP, 3, X, b=1, u_decentered=[7, 8, 9])
    assert_normal(fit.predict(redraw="u").draws["y"], np.ones(4), 5**0.5)
    with pytest.raises(jb.InputError, match="for a NumPyro or PyMC model"):
        jb.Fit(fit._outcome, jb.Model(None, {"b": jb.real()})).predict(redraw="b")


def with_mask(x, y, seen):
    b = coefficient()
    with plate("rows", len(x)):
        sample("y", dist.Normal(b * x, 1), obs=y, obs_mask=seen)


def with_nans(x, y):
    with_mask(x, jnp.nan_to_num(y), ~jnp.isnan(y))


@pytest.mark.parametrize(
    ("fn", "args"), [(with_mask, (X, GROUP > 0)), pytest.param(with_nans, (GAPPY,), marks=slow)]
)
def test_obs_mask_for_other_rows(fn, args):
    fit = at(fn, X, *args, b=2, y_unobserved=np.full(4, 50))
    for x in ([5, 6], [5, 6, 7, 8]):
        assert_normal(fit.predict({"x": x}).draws["y"], 2 * np.array(x), 1)
    assert_normal(fit.predict({"x": [5, 6], "y": [0, np.nan]}).draws["y"], [10, 12], 1)


def without_prior(x, y=None):
    gaps = np.flatnonzero(np.isnan(x))
    filled = (
        jnp.asarray(x).at[gaps].set(sample("gap", dist.Normal().expand([len(gaps)]).mask(False)))
    )
    sample("x", dist.Normal(coefficient("a"), 2), obs=filled)
    sample("y", dist.Normal(coefficient() * filled, 1), obs=y)


def with_prior(x, y=None):
    gaps, law = np.flatnonzero(np.isnan(x)), dist.Normal(coefficient("a"), 2)
    filled = jnp.asarray(x).at[gaps].set(sample("gap", law.expand([len(gaps)])))
    sample("x", law, obs=x[~np.isnan(x)])
    sample("y", dist.Normal(coefficient() * filled, 1), obs=y)


@slow
@pytest.mark.parametrize("fn", [without_prior, with_prior])
@pytest.mark.parametrize("x", [[5, 6], [np.nan, 6], [np.nan, np.nan, 5, 6]])
def test_imputed_values_belong_to_the_fitted_rows(fn, x):
    fit, unknown = at(fn, GAPPY, X, a=10, b=2, gap=[-50, -60]), np.isnan(x)
    found = fit.predict({"x": x}).draws["y"]
    assert_normal(found, 2 * np.where(unknown, 10, x), np.where(unknown, 17**0.5, 1))


@slow
def test_imputed_responses_and_weights_need_no_new_values():
    def model(x, weight, y):
        gaps = np.flatnonzero(np.isnan(y))
        latent = sample("gap", dist.Normal().expand([len(gaps)]).mask(False))
        mean = coefficient() * x
        with handlers.scale(scale=weight):
            sample("y", dist.Normal(mean, 1), obs=jnp.asarray(y).at[gaps].set(latent))

    fit = at(model, X, X + 1, GAPPY, b=2, gap=[-50, -60])
    for x in ([5, 6], [5, 6, 7, 8]):
        assert_normal(fit.predict({"x": x}).draws["y"], 2 * np.array(x), 1)
    density = fit.predictive_density({"x": [1, 2], "y": [2, 5]}).value
    np.testing.assert_allclose(density, stats.norm.pdf([0, 1]))


@slow
def test_a_masked_value_that_feeds_another():
    def model(x, m, seen, y=None):
        a, b = coefficient("a"), coefficient()
        with plate("rows", len(x)):
            m = sample("m", dist.Normal(a * x, 1), obs=m, obs_mask=seen)
            sample("y", dist.Normal(b * m, 1), obs=y)

    fit, new = at(model, X, X, GROUP > 0, X, a=1, b=2, m_unobserved=50 + X), {"x": [0, 1]}
    assert_normal(fit.predict(new).draws["y"], [0, 2], 5**0.5)
    with pytest.raises(jb.InputError, match="their mask too: seen"):
        fit.predict(new | {"m": [5, 6]})
    found = fit.predict(new | {"m": [5, 6], "seen": [True, False]}).draws["y"]
    assert_normal(found, [10, 2], [1, 5**0.5])


@slow
def test_observations_that_a_handler_holds_are_passed_by_their_sites_name():
    fit = at(handlers.condition(mediated, {"m": X, "obs": X}), X, a=1, b=2)
    assert_normal(fit.predict({"x": [0, 1]}).draws["obs"], [0, 2], 5**0.5)
    assert_normal(fit.predict({"x": [0, 1], "m": [5.0, 6]}).draws["obs"], [10, 12], 1)


def test_a_longer_series_does_not_start_again_unless_told_to():
    def model(steps, y=None):
        b = coefficient()
        scan(lambda last, y: (sample("y", dist.Normal(b * last), obs=y), None), 0.0, y, steps)

    fit = at(model, 4, HISTORY, b=0)
    with pytest.raises(jb.InputError, match=r"cannot go on.*redraw=\['y'\]"):
        fit.predict({"steps": 6})
    assert_normal(fit.predict({"steps": 6}, redraw="y").draws["y"], np.zeros(6), 1)
