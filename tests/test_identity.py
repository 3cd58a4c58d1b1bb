"""A checkpoint or saved fit knows its model, on another machine and under another JAX too."""

import shutil
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stored_cases

import jbayes as jb
from jbayes.inference import format_1, identity
from jbayes.numerics.sketches import Sketch

pytestmark = pytest.mark.filterwarnings("ignore::jbayes.ConvergenceWarning")
STORED = Path(__file__).parent / "stored" / "1"
SHORT = {"chains": 4, "warmup": 20, "draws": 20, "seed": 1}
CENTRE, LIMIT = 5.0, np.inf


def bounded(high=(1.0, 2.0), scale=1.0, weights=(1.0, 3.0)):
    def log_density(p, data):
        return -scale * ((p["x"] * data) ** 2).sum()

    return jb.Model(log_density, {"x": jb.interval(0, np.array(high))}, np.array(weights))


def called_back():
    def outside(x):
        return np.where(x < LIMIT, -((np.asarray(x) - CENTRE) ** 2) / 2, -np.inf)

    def log_density(p, data):
        return jax.pure_callback(outside, p["x"], p["x"], vmap_method="expand_dims")

    return jb.Model(log_density, {"x": jb.real()})


@pytest.fixture
def reopen(tmp_path):
    """Stores a run, and returns the two ways to open it with a model."""

    def store(model, sampler):
        jb.sample(model, sampler, checkpoint=tmp_path / "run", **SHORT).save(tmp_path / "fit.nc")
        return [
            lambda m, s=sampler: jb.sample(m, s, checkpoint=tmp_path / "run", **SHORT),
            lambda m, s=sampler: jb.load(tmp_path / "fit.nc", m, s),
        ]

    return store


@pytest.fixture(params=["the same JAX", "another JAX"])
def upgrade(request, monkeypatch):
    version = jax.__version__ + ".1" * (request.param == "another JAX")
    return lambda: monkeypatch.setattr(jax, "__version__", version)


@pytest.mark.slow
def test_a_tenth_digit_is_an_edit_and_a_last_digit_is_not(reopen, upgrade):
    ways = reopen(bounded(), jb.RandomWalk())
    upgrade()
    for again in ways:
        for model, part in [
            (bounded(high=(1.0, 2.000000001)), "bounds"),
            (bounded(weights=(1.0, -3.0)), "data"),
            (bounded(weights=(1.000000001, 3.0)), "data"),
            (bounded(scale=1.000001), "model's code"),
        ]:
            with pytest.raises(jb.InputError, match=part):
                again(model)
        with pytest.raises(jb.InputError, match="settings"):
            again(bounded(), jb.RandomWalk(2.0))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*could not be checked")
            again(bounded((1.0, 2 + 1e-14), 1 + 1e-14, (1 - 1e-14, 3.0)))


def test_a_global_that_a_callback_reads(reopen, monkeypatch):
    ways = reopen(called_back(), jb.RandomWalk())
    for again in ways:
        again(called_back())
    monkeypatch.setitem(globals(), "CENTRE", 5.001)
    for again in ways:
        with pytest.raises(jb.InputError, match="model's code"):
            again(called_back())
    # Only the stored draws lie where this one matters.
    monkeypatch.setitem(globals(), "CENTRE", 5.0)
    monkeypatch.setitem(globals(), "LIMIT", 4.0)
    with pytest.raises(jb.InputError, match="model's code"):
        ways[1](called_back())


def test_an_edited_exact_draw(reopen, upgrade):
    def sampler(sd):
        return jb.Gibbs({"x": lambda key, p, data: sd * jb.random.normal(key)})

    model = jb.Model(None, {"x": jb.real()})
    ways = reopen(model, sampler(1.0))
    upgrade()
    for again in ways:
        again(model, sampler(1.0))
        with pytest.raises(jb.InputError, match="sampler's code"):
            again(model, sampler(1.0001))


def test_a_built_in_model_may_hold_its_basis_with_other_signs(tmp_path):
    table = stored_cases.records()
    model = jb.models.linear("y ~ x", table)
    jb.exact(model).sample(10, seed=1).save(tmp_path / "fit.nc")
    form = model.data["canonical"]
    signs = {name: -getattr(form, name) for name in ("to_z", "from_z", "target", "centre")}
    model.data = model.data | {"canonical": form.replace(**signs)}
    jb.load(tmp_path / "fit.nc", model)
    model.data = model.data | {"canonical": form.replace(residual=1.001 * form.residual)}
    with pytest.raises(jb.InputError, match="data"):
        jb.load(tmp_path / "fit.nc", model)


@pytest.mark.parametrize("family", ["poisson", "mixed"])
def test_a_built_in_model_takes_last_digits_but_no_other_prior(tmp_path, family):
    table = stored_cases.records().assign(year=lambda t: 2000 + t["x"], y=lambda t: 1e4 * t["y"])

    def build(table, sd=3.0):
        prior = (0.0, sd)
        if family == "mixed":
            return jb.models.mixed("y ~ year + (1 | group)", table, beta_prior=prior)
        return jb.models.glm("count ~ year", table, "poisson", beta_prior=prior)

    stored = identity.identity_of_model(build(table), None)
    rounded = table.assign(year=table["year"] * (1 + 4e-16 * (table.index % 3 - 1)))
    identity.require_same_model(stored, build(rounded), "The run", None)
    with pytest.raises(jb.InputError, match="data"):
        identity.require_same_model(stored, build(table, 3.01), "The run", None)


def test_a_sketch_sees_signs_order_and_single_entries():
    x = np.random.default_rng(0).normal(size=100_000)
    stored = Sketch([x]).to_json()
    assert Sketch([x * (1 + 1e-13)]).matches(stored)
    swapped, nudged, missing = x.copy(), x.copy(), x.copy()
    swapped[[7, 8]], nudged[777], missing[5] = x[[8, 7]], x[777] + 1e-6, np.nan
    for other in -x, swapped, nudged, missing, x[:-1], x.reshape(2, -1):
        assert not Sketch([other]).matches(stored)


def test_a_format_1_fit_is_judged_by_its_log_densities():
    path = STORED / "samplers" / "hmc.nc"
    jb.load(path, stored_cases.normal(3 + 1e-15 * 3))
    params = {"x": jb.real(), "y": jb.real()}
    heavier = jb.Model(lambda p, c: -((p["x"] - c) ** 2) / 2 - jnp.abs(p["y"]), params, 3.0)
    for model in stored_cases.normal(3.0001), heavier:
        with pytest.raises(jb.InputError, match="difference in the"):
            jb.load(path, model)


@pytest.mark.filterwarnings("ignore:.*could not be checked")
@pytest.mark.parametrize("name", ["dose_response", pytest.param("mixed", marks=pytest.mark.slow)])
def test_a_format_1_built_in_model_from_another_processor(name, monkeypatch):
    monkeypatch.setattr(format_1, "fingerprint", lambda tree: "another hash")
    model, path = stored_cases.built_in()[name](), STORED / "models" / f"{name}.nc"
    jb.load(path, model)
    prior = "mu_prior" if name == "dose_response" else "sigma_prior"
    model.data = model.data | {prior: jax.tree.map(lambda x: 1.01 * x, model.data[prior])}
    monkeypatch.setattr(type(model), "earlier_defaults", "It was made so.")
    vars(model).pop("earlier_defaults", None)
    with pytest.raises(jb.InputError, match=r"priors.*It was made so\."):
        jb.load(path, model)


@pytest.mark.skipif("0.10.2" not in identity.versions(), reason="hashes are of one JAX")
def test_format_1_code_without_densities_is_judged_by_its_hash(tmp_path):
    params = {"x": jb.real(), "y": jb.real()}
    edited = jb.Model(lambda p, c: -((p["x"] + c) ** 2 + p["y"] ** 2) / 2, params, 3.0)
    with pytest.raises(jb.InputError, match="model's code"):
        jb.load(shutil.copy(STORED / "fit.nc", tmp_path), edited)


def test_a_float32_fit_sees_an_edit_below_its_own_digits(tmp_path):
    def build(shift):
        y = 1e6 + np.random.default_rng(0).normal(0, 0.05, 20) + shift
        return jb.models.linear("y ~ x", {"x": np.arange(20.0), "y": y})

    jb.sample(build(0), dtype="float32", **SHORT).save(tmp_path / "fit.nc")
    assert jb.load(tmp_path / "fit.nc", build(0)).extend(4).draws["sigma"].shape == (4, 24)
    with pytest.raises(jb.InputError, match="difference in the data"):
        jb.load(tmp_path / "fit.nc", build(0.03))
