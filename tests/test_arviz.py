"""Exports and saved files work in ArviZ, and default runs pass its R-hat."""

import re

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import jbayes as jb
from jbayes.inference import export, prediction

OLD = az.__version__.startswith("0.")
SD = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
Y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
GROUPS = {"observed_data", "constant_data", "log_likelihood", "posterior_predictive", "prior"}
rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {"x": rng.normal(size=30), "f": list("abc") * 10}, [f"r{i}" for i in range(30)]
)
TABLE["yield_"] = np.where(np.arange(30) == 4, np.nan, TABLE.x + rng.normal(size=30))


def schools(sd, y):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfNormal(5))
    with numpyro.plate("school", len(sd)):
        theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", dist.Normal()))
        numpyro.sample("obs", dist.Normal(theta, sd), obs=y)


def groups_of(data):
    return set(data.groups() if OLD else data.children)


@pytest.fixture(scope="module")
def fit():
    model = jb.from_numpyro(schools, (SD, Y), coords={"school": list("ABCDEFGH")})
    return jb.sample(model, seed=1)


@pytest.fixture(scope="module")
def data(fit):
    return fit.to_arviz(predictive=True)


def test_plates_label_every_group(fit, data):
    assert groups_of(data) >= GROUPS | {"prior_predictive", "sample_stats"}
    assert "theta[C]" in fit.summary().index and "y[C]" in fit.predict().summary().index
    assert data["observed_data"]["y"].sel(school="C") == -3
    assert np.array_equal(data["constant_data"]["sd"], SD)
    theta = data["posterior"]["theta"].sel(school="C")
    terms = data["log_likelihood"]["y"].sel(school="C")
    np.testing.assert_allclose(terms, stats.norm.logpdf(-3, theta, 16))
    for replicates, given in ("posterior_predictive", "posterior"), ("prior_predictive", "prior"):
        errors = ((data[replicates]["y"] - data[given]["theta"]) / SD).to_numpy().ravel()
        assert stats.kstest(errors, "norm").pvalue > 1e-3
    assert stats.kstest(data["prior"]["mu"][0], stats.norm(0, 5).cdf).pvalue > 1e-3


@pytest.mark.filterwarnings("ignore")
def test_arviz_checks_and_compares(fit, data):
    az.plot_energy(data)
    az.plot_ppc(data, num_pp_samples=5) if OLD else az.plot_ppc_dist(data, num_samples=5)
    pit = np.ravel(az.loo_pit(data, y="y") if OLD else az.loo_pit(data)["y"])
    assert pit.argmax() == 0 and 0.85 < pit[0] < 0.97
    assert len(az.compare({"one": data, "other": fit.to_arviz()})) == 2


@pytest.mark.parametrize("sampler", [None, jb.NUTS()], ids=str)
def test_the_energy_less_the_potential_is_half_a_chi_square(fit, sampler):
    found = (jb.sample(fit.model, sampler, seed=1) if sampler else fit).stats
    kinetic = found["energy"] + found["lp"]
    assert stats.kstest(2 * kinetic[:, ::8].ravel(), stats.chi2(10).cdf).pvalue > 1e-3


def test_a_default_run_passes_the_usual_r_hat_and_a_short_one_says_how_to(fit):
    assert az.rhat(fit.to_arviz(log_likelihood=False))["z"].max() < 1.01
    assert fit.summary()["r_hat"].max() < 1.01 and "r_hat exceeds" not in repr(fit)
    short = jb.sample(fit.model, seed=1, target_ess=1000)
    text = " ".join(repr(short).split())
    assert short.summary()["r_hat"].max() > 1.01 and "nested R-hat (Margossian" in text
    longer = short.extend(int(re.search(r"fit.extend\((\d+)\)", text)[1]))
    assert longer.summary()["r_hat"].max() < 1.01


def test_a_file_has_the_groups_and_keeps_them_without_its_model(fit, data, tmp_path):
    fit.save(tmp_path / "fit.nc", predictive=True)
    jb.load(tmp_path / "fit.nc").save(tmp_path / "again.nc")
    for found in az.from_netcdf(tmp_path / "again.nc"), jb.load(tmp_path / "fit.nc").to_arviz():
        for group in GROUPS:
            for name, values in data[group].data_vars.items():
                assert found[group][name].equals(values), (group, name)
    fit.save(tmp_path / "bare.nc", data=False, log_likelihood=False)
    assert not groups_of(az.from_netcdf(tmp_path / "bare.nc")) & GROUPS


def test_a_plate_whose_name_cannot_be_an_axis_is_left_unnamed():
    def model():
        for name, plate, size in (
            ("a", "dataset", 2),
            ("b", "rows", 2),
            ("c", "rows", 3),
            ("d", "k", 2),
        ):
            with numpyro.plate(plate, size):
                numpyro.sample(name, dist.Normal())

    assert jb.from_numpyro(model).dims == {"d": ("k",)}


def test_a_formula_has_its_rows_and_predictors(tmp_path):
    fit = jb.exact(jb.models.linear("yield_ ~ x + f", TABLE)).sample(500, seed=1)
    fit.save(tmp_path / "fit.nc", predictive=True)
    found, seen = az.from_netcdf(tmp_path / "fit.nc"), TABLE.dropna()
    for group in "observed_data", "log_likelihood", "posterior_predictive":
        assert list(found[group]["y"]["row"].to_numpy()) == list(seen.index)
    assert np.array_equal(found["observed_data"]["y"], seen["yield_"])
    assert found["constant_data"]["f"].sel(row="r5") == "c"
    assert found["constant_data"]["x"].sel(row="r5") == TABLE.x["r5"]


def test_masked_observations_are_left_out_of_every_group():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal())
        with numpyro.plate("unit", 3), numpyro.handlers.mask(mask=y > -9):
            numpyro.sample("obs", dist.Normal(mu, 1), obs=y)

    model = jb.from_numpyro(model, (np.array([0.5, -9, 1.5]),), coords={"unit": list("abc")})
    fit = jb.Fit.from_draws({"mu": rng.normal(size=(4, 400))}, model=model)
    found = fit.to_arviz(predictive=True)
    for group in "observed_data", "log_likelihood", "posterior_predictive", "prior_predictive":
        assert list(found[group]["y"]["y_seen"].to_numpy()) == ["a", "c"]
    terms = stats.norm.logpdf([0.5, 1.5], fit.draws["mu"][..., None])
    np.testing.assert_allclose(found["log_likelihood"]["y"], terms)
    fit.plot_predictive()


def test_counts_and_survival_times_are_as_arviz_expects():
    table = {"n": [0, 3, 1, 2], "t": [1.0, 2.5, 4.0, 3.2], "died": [1, 0, 1, 1]}
    draws = {"beta": rng.normal(size=(4, 400, 1))}
    counts = jb.models.glm("n ~ 1", table, family="poisson")
    found = jb.Fit.from_draws(draws, model=counts).to_arviz(predictive=True)
    for group in "observed_data", "posterior_predictive":
        assert found[group]["y"].dtype.kind == "i"
    times = jb.models.survival("t ~ 1", table, event=("died", 1), family="exponential")
    found = jb.Fit.from_draws(draws, model=times).to_arviz(predictive=True)
    for group in "observed_data", "posterior_predictive", "log_likelihood":
        assert list(found[group].data_vars) == ["time"] and "row" in found[group].dims
    assert list(found["constant_data"]["time"]) == table["died"]


def test_thinned_groups_stay_paired_with_their_draws(fit, monkeypatch, tmp_path):
    for module in export, prediction:
        monkeypatch.setattr(module, "MOST_NUMBERS", 20_000)
    assert "log_likelihood" not in groups_of(fit.to_arviz())
    fit.save(tmp_path / "fit.nc", predictive=True)
    loaded = jb.load(tmp_path / "fit.nc")
    assert np.array_equal(loaded.draws["mu"], fit.draws["mu"])
    for found in fit.to_arviz(predictive=True), loaded.to_arviz(predictive=True):
        theta = found["posterior"]["theta"]
        assert theta.size <= 25_000 and found["posterior_predictive"]["y"].shape == theta.shape
        np.testing.assert_allclose(found["log_likelihood"]["y"], stats.norm.logpdf(Y, theta, SD))


def test_a_fit_whose_code_has_changed_is_still_saved(tmp_path):
    scale = [1.0]

    def model(y):
        numpyro.sample("obs", dist.Normal(numpyro.sample("mu", dist.Normal()), scale[0]), obs=y)

    draws = {"mu": np.asarray(jax.random.normal(jax.random.key(0), (4, 500)))}
    fit = jb.Fit.from_draws(draws, model=jb.from_numpyro(model, (Y,)))
    scale[0] = 2.0
    fit.save(tmp_path / "fit.nc")
    assert np.array_equal(jb.load(tmp_path / "fit.nc").draws["mu"], draws["mu"])


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda model: jb.sample(schools), r"jb.from_numpyro\(schools"),
        (lambda model: jb.laplace(schools), r"jb.from_numpyro\(schools"),
        (lambda model: jb.sample(type("Model", (), {"__module__": "pymc.model"})()), "from_pymc"),
        (lambda model: jb.sample(model, target_accept=0.9), r"jb.HMC\(target_accept="),
        (lambda model: jb.sample_many(model, [{}], num_warmup=9), "Write warmup="),
        (lambda model: jb.sample(model, chain=4), "Did you mean 'chains'"),
        (lambda model: jb.sample(model, 1000), "draws=1000"),
    ],
)
def test_another_librarys_habits_get_advice(call, advice):
    with pytest.raises(jb.InputError, match=advice):
        call(jb.models.dose_response(jb.datasets.beetles()))
