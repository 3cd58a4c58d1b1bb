"""Predictions and densities for rows that a fit has not seen, and swapping a model's data."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from conftest import ignoring_convergence
from jax.scipy.stats import norm
from scipy import stats

import jbayes as jb

RNG = np.random.default_rng(0)
DATA = pd.DataFrame({"x": RNG.normal(size=24), "g": ["001", "002", "003"] * 8})
DATA = DATA.assign(y=RNG.normal(size=24), k=RNG.poisson(3, 24), status=[1, 2] * 12)


def at(model, **values):
    """A fit whose draws all stand at one point, so that its predictive law is known."""
    draws = {name: np.repeat(np.array(x, float)[..., None], 4, -1) for name, x in values.items()}
    return jb.Fit.of_independent(draws, model, "draws")


def test_a_glm_and_a_survival_model_read_the_new_responses():
    fit = at(jb.models.glm("k ~ x", DATA, "poisson"), beta=[1, 0.5])
    found = fit.predictive_density({"x": [0, 0, 2], "k": [0, 5, 30]}).value
    np.testing.assert_allclose(found, stats.poisson.pmf([0, 5, 30], np.exp([1, 1, 2])))
    with pytest.raises(jb.InputError, match="y is absent"):
        fit.predictive_density({"x": 0})

    model = jb.models.survival("exp(y) ~ 1", DATA, event=("status", 2))
    fit, law = at(model, beta=[1], sigma=0.5), stats.weibull_min(2, scale=np.e)
    found = fit.predictive_density({"y": [0.5, 1], "status": [2, 1]}).value
    np.testing.assert_allclose(found, [law.pdf(np.exp(0.5)), law.sf(np.e)])
    with pytest.raises(jb.InputError, match="event is absent"):
        fit.predictive_density({"y": 0.5})


def test_a_known_group_keeps_its_effect_and_a_new_one_is_integrated_out():
    model = jb.models.mixed("y ~ 1 + (1 | g)", DATA)
    fit = at(model, beta=[1], sd_g=2, sigma=1, u_g=[-1, 3, 0])
    found = fit.predictive_density({"g": [2, 9], "y": [3.5, 3.5]}).value
    np.testing.assert_allclose(found, stats.norm.pdf(3.5, [4, 1], [1, 5**0.5]))


def grouped(**data):
    return jb.Model(
        lambda p, d: norm.logpdf(d["y"], p["u"][d["g"]]).sum(),
        {"u": jb.real(3)},
        {"y": np.zeros(3), "g": np.arange(3)} | data,
        derived=lambda p, d: {"mean": p["u"][d["g"]]},
        log_likelihood=lambda p, d: norm.logpdf(d["y"], p["mean"]),
        simulate=lambda key, p, d: {"y": p["u"][d["g"]]},
    )


def test_a_derived_quantity_that_new_rows_change_is_not_used():
    fit = at(grouped(), u=[1, 2, 3], mean=[1, 2, 3])
    found = fit.predictive_density({"y": [1, 1, 1]}).value
    np.testing.assert_allclose(found, stats.norm.pdf([0, 1, 2]))
    with pytest.raises(jb.InputError, match="derived mean, which new would change"):
        fit.predictive_density({"g": [2, 2, 0], "y": [1, 1, 1]})
    with pytest.raises(jb.InputError, match="y is absent"):
        fit.predictive_density({"g": [2, 2, 0]})


def test_an_index_past_the_end_is_refused_and_not_clamped():
    with pytest.raises(jb.InputError, match="entry 3 of an axis of length 3"):
        jb.sample(grouped(g=np.array([1, 2, 3])))
    with pytest.raises(jb.InputError, match="simulate uses entry 9"):
        at(grouped(), u=[1, 2, 3]).predict({"g": [9]})
    sums = jb.Gibbs({"u": lambda key, p, d: jax.ops.segment_sum(d["y"], d["g"], 3)})
    with pytest.raises(jb.InputError, match="the sampler uses entry 3"):
        jb.sample(jb.Model(None, {"u": jb.real(3)}, grouped(g=np.arange(1, 4)).data), sums)
    datasets = [grouped(g=np.array(g)).data for g in ([0, 1, 2], [1, 2, 3])]
    with pytest.warns(jb.ConvergenceWarning, match="entry 3"):
        assert jb.sample_many(grouped(), datasets, seed=1).converged.tolist() == [True, False]


def test_a_term_that_depends_on_other_rows_is_not_predicted():
    new = {"x": [10.0]}
    plain = jb.exact(jb.models.linear("y ~ x", DATA)).predict(new)
    for term in ("center(x)", "I(x - np.mean(x))"):
        centred = jb.exact(jb.models.linear(f"y ~ {term}", DATA)).predict(new)
        pd.testing.assert_frame_equal(centred, plain)
    with pytest.raises(jb.InputError, match="depends on the other rows"):
        jb.exact(jb.models.linear("y ~ np.cumsum(x)", DATA)).predict(new)


def test_new_genotypes_must_be_coded_as_the_fitted_ones():
    genotypes = RNG.integers(0, 3, (24, 5))
    model = jb.models.markers("y ~ 1", DATA, genotypes, prior="ridge")
    with pytest.raises(jb.InputError, match="from -1 to 1, and the fitted ones from 0 to 2"):
        model.breeding_values(None, genotypes - 1)


def test_with_data_keeps_other_entries_and_refuses_what_would_go_stale():
    model = jb.models.glm("k ~ x", DATA, "poisson").with_data({"y": np.ones(24)})
    rebuilt = jb.models.glm("one ~ x", DATA.assign(one=1), "poisson")
    p = {"beta": jnp.array([0.3, 1])}
    np.testing.assert_allclose(*(m.log_likelihood(p, m.data) for m in (model, rebuilt)))
    mixed, other = (jb.models.mixed("y ~ x + (1 | g)", d) for d in (DATA, DATA.assign(x=DATA.k)))
    with pytest.raises(jb.InputError, match="for rows, build it again"):
        mixed.with_data({"rows": other.data["rows"]})
    with pytest.raises(jb.InputError, match="outside the limits"):
        jb.models.linear("y ~ x", DATA, truncated=(-9, None)).with_data({"y": DATA.y - 10})


def test_a_fit_without_a_run_is_not_loaded_with_another_model(tmp_path):
    model = jb.models.linear("y ~ x", DATA)
    jb.exact(model).sample(10).save(tmp_path / "fit.nc")
    assert jb.load(tmp_path / "fit.nc", model).model is model
    with pytest.raises(jb.InputError, match="difference in the data"):
        jb.load(tmp_path / "fit.nc", jb.models.linear("k ~ x", DATA))


def test_loo_labels_its_rows_as_the_table_does():
    table = DATA.assign(k=DATA["k"].mask(DATA.index == 1)).set_axis(range(100, 124))
    draws = {"beta": np.random.default_rng(1).normal([1, 0], 0.05, (4, 500, 2))}
    with ignoring_convergence():
        fit = jb.Fit.from_draws(draws, model=jb.models.glm("k ~ x", table, "poisson"))
        found = fit.loo(pointwise=True).pareto_k, fit.to_arviz().log_likelihood["y"]
    for terms in found:
        assert list(terms[terms.dims[-1]]) == [100, *range(102, 124)]
