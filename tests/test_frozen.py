"""A fit keeps the program that it sampled."""

import functools
import pickle

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from scipy import stats

import jbayes as jb
from jbayes.model.freezing import frozen

Y = np.array([0.3, -0.5, 0.1, 0.4, -0.3])
PRIOR_SD, NOISE, SPREAD = 1.0, 1.0, 1.0
AT = {"mu": 0.5}


def log_likelihood(p, data):
    return norm.logpdf(data["y"], p["mu"], NOISE)


def log_density(p, data):
    return norm.logpdf(p["mu"], 0, PRIOR_SD) + log_likelihood(p, data).sum()


def simulate(key, p, data):
    return {"y": p["mu"] + SPREAD * jb.random.normal(key, data["y"].shape)}


def normal_mean():
    parts = {"log_likelihood": log_likelihood, "simulate": simulate, "normalized": True}
    return jb.Model(log_density, {"mu": jb.real()}, {"y": Y}, **parts)


def in_numpyro(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, PRIOR_SD)), NOISE), obs=y)


def log_evidence(prior_sd, y=Y):
    return stats.multivariate_normal(cov=np.eye(len(y)) + prior_sd**2).logpdf(y)


@pytest.fixture
def change(monkeypatch):
    return functools.partial(monkeypatch.setitem, globals())


@pytest.fixture(scope="module")
def fit():
    return jb.sample(normal_mean(), jb.RandomWalk(), seed=1)


def test_fits_made_in_a_loop_have_their_own_evidence():
    fits = []
    for sd in 1, 100:

        def density(p, data):
            return norm.logpdf(p["mu"], 0, sd) + norm.logpdf(data, p["mu"]).sum()  # noqa: B023

        model = jb.Model(density, {"mu": jb.real()}, Y, normalized=True)
        fits.append(jb.sample(model, jb.RandomWalk(), seed=1))
    factor = jb.bayes_factor(*fits)
    assert abs(factor.value - (log_evidence(1) - log_evidence(100))) < 4 * factor.se < 0.1


def test_criteria_and_predictions_ignore_later_changes(fit, change):
    def results():
        same_shape = fit.predict({"y": np.ones(5)}).draws["y"]
        return (
            fit.dic(),
            str(fit.loo()),
            same_shape,
        )

    before, replicated = results(), fit.predict().draws["y"]
    for name in "PRIOR_SD", "NOISE", "SPREAD":
        change(name, 7.0)
    np.testing.assert_equal(results(), before)
    assert np.array_equal(fit.predict().draws["y"], replicated)
    assert replicated.std() == pytest.approx((1 + 1 / 6) ** 0.5, rel=0.03)


def test_new_shapes_are_refused_only_if_their_function_has_changed(fit, change):
    new = {"y": np.zeros(2)}
    change("PRIOR_SD", 7.0)
    assert fit.predict(new).draws["y"].std() == pytest.approx((1 + 1 / 6) ** 0.5, rel=0.03)
    change("SPREAD", 7.0)
    with pytest.raises(jb.InputError, match="simulate, or a variable that it reads, has changed"):
        fit.predict(new)


def test_each_of_many_fits_keeps_the_code(change):
    fits = jb.sample_many(normal_mean(), [{"y": Y}, {"y": Y + 1}], jb.RandomWalk(), seed=1)
    change("PRIOR_SD", 100.0)
    found = jb.evidence(fits[1])
    assert abs(found.value - log_evidence(1, Y + 1)) < 4 * found.se


@pytest.mark.parametrize("build", [normal_mean, lambda: jb.from_numpyro(in_numpyro, (Y,))])
def test_a_frozen_model_is_still_the_users(build, change):
    model = build()
    first, wanted = frozen(model), stats.norm.logpdf(Y, 0.5)
    longer = first.with_data({"y": np.r_[Y, Y]})
    np.testing.assert_allclose(longer.log_likelihood(AT, longer.data), np.r_[wanted, wanted])
    change("NOISE", 2.0)
    second = frozen(model)
    model.data["y"] = Y + 9
    assert type(first) is type(model) and repr(first) == repr(model)
    np.testing.assert_allclose(first.log_likelihood(AT, first.data), wanted)
    np.testing.assert_allclose(second.log_likelihood(AT, second.data), stats.norm.logpdf(Y, 0.5, 2))
    slope = jax.grad(first.log_posterior)(np.array([0.5]))
    np.testing.assert_allclose(slope, Y.sum() - 6 * 0.5)


def test_a_numpyro_fit_never_reads_new_globals(change):
    fit = jb.sample(jb.from_numpyro(in_numpyro, (Y,)), jb.RandomWalk(), seed=1)
    uses = [
        fit.dic,
        lambda: str(fit.loo()),
        lambda: fit.predict().draws["y"],
        lambda: fit.predict({"y": np.zeros(2)}).draws["y"],
        lambda: fit.predictive_density({"y": np.zeros(2)}),
    ]
    before = [use() for use in uses]
    change("NOISE", 7.0)
    for use, wanted in zip(uses, before, strict=True):
        try:
            np.testing.assert_equal(use(), wanted)
        except jb.InputError as error:
            assert "has changed since the fit was made" in str(error)


def test_a_frozen_model_can_be_pickled():
    copied = pickle.loads(pickle.dumps(frozen(normal_mean())))
    np.testing.assert_allclose(copied.log_likelihood(AT, {"y": Y}), stats.norm.logpdf(Y, 0.5))


def test_a_faulty_optional_function_does_not_stop_sampling():
    model = jb.Model(log_density, {"mu": jb.real()}, {"y": Y}, simulate=lambda key, p, d: p["m"])
    with pytest.raises(jb.InputError, match="simulate looks up 'm'"):
        jb.sample(model, jb.RandomWalk(), seed=1).predict()


def test_what_a_trace_cannot_hold_is_refused_once_it_changes(change):
    centre = np.zeros(1)

    def called_back(p, data):
        return jax.pure_callback(lambda x: np.asarray(-((x / NOISE) ** 2)), p["mu"], p["mu"])

    def jitted(p, data):
        return jax.jit(lambda x: -((x - centre) ** 2).sum())(p["mu"])

    models = [frozen(jb.Model(f, {"mu": jb.real()})) for f in (called_back, jitted)]
    assert [jax.jit(model.log_posterior)(np.ones(1)) for model in models] == [-1, -1]
    change("NOISE", 2.0)
    centre += 1
    with pytest.raises(jb.InputError, match="has changed since the fit was made, in a callback"):
        models[0].log_posterior(np.ones(1))
    # Some versions of JAX copy the array, and then the fit has kept it.
    try:
        assert models[1].log_posterior(np.ones(1)) == -1
    except jb.InputError as error:
        assert "array under jax.jit" in str(error)
