import os
import shutil
import signal
import subprocess
import sys

import arviz as az
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import normal_model, poisson_gibbs, poisson_model
from conftest import errors_of_moments, ignoring_convergence

import jbayes as jb
from jbayes.engine import batch
from jbayes.engine.executing.progress import Progress
from jbayes.samplers.metropolis import Point, accept

MODEL = normal_model([1.0, -2.0], [1.0, 0.5])
SHORT = {"chains": 64, "warmup": 200, "draws": 300, "seed": 1}
CENTRE, SHIFT = 0.0, np.zeros(2)


def adaptive(model=MODEL, **settings):
    return jb.sample(model, jb.AdaptiveMetropolis(), **SHORT | settings)


def same(first, second):
    return all(np.array_equal(first.draws[name], second.draws[name]) for name in first.draws)


def test_a_warm_up_of_any_short_length_runs():
    with ignoring_convergence():
        for warmup in range(32):
            assert jb.sample(MODEL, warmup=warmup, draws=4, seed=1).info["warmup"] == warmup


def test_one_seed_gives_the_same_draws_however_the_run_is_cut(monkeypatch):
    fit, open_ended = adaptive(), jb.sample(MODEL)
    assert same(fit, adaptive(seed=jax.random.key(1))) and not same(fit, adaptive(seed=2))
    monkeypatch.setattr(batch, "CHUNK_SECONDS", 1e-4)
    assert same(fit, adaptive()) and same(open_ended, jb.sample(MODEL, seed=open_ended.seed))
    kept = adaptive(keep_warmup=True)
    assert same(fit, kept) and kept.warmup_draws["x"].shape == (64, 200, 2)
    assert np.array_equal(adaptive(draws=100, thin=3).draws["x"], fit.draws["x"][:, 2::3])
    assert same(fit, adaptive(draws=200).extend(100))


def test_other_data_and_lengths_compile_nothing(compilations):
    adaptive(), jb.sample(MODEL, seed=1)
    compilations.clear()
    other = MODEL.with_data({"mean": [5.0, 5.0], "sd": [2, 3.0]})
    for fit in adaptive(other, draws=777, warmup=333), jb.sample(other, seed=1):
        assert np.allclose(fit.summary()["mean"], 5, atol=0.3)
    assert not compilations


def test_a_changed_global_is_seen(monkeypatch, compilations):
    model = jb.Model(lambda p, data: -((p["x"] - CENTRE - SHIFT) ** 2).sum() / 2, {"x": jb.real(2)})
    assert abs(adaptive(model).draws["x"].mean()) < 0.1
    monkeypatch.setitem(globals(), "CENTRE", 3.0)
    assert abs(adaptive(model).draws["x"].mean() - 3) < 0.1
    compilations.clear()
    monkeypatch.setitem(globals(), "SHIFT", np.ones(2))
    assert abs(adaptive(model).draws["x"].mean() - 4) < 0.1 and not compilations


def test_a_sampler_of_ones_own(monkeypatch):
    class Box(jb.Sampler):
        def init(self, key, theta, target):
            return Point(theta, target.log_density(theta))

        def step(self, key, state, target, tuning, clock):
            new = state.position + (2 + CENTRE) * (
                jb.random.uniform(key, state.position.shape) - 0.5
            )
            return accept(key, state, Point(new, target.log_density(new)))

    fit = jb.sample(MODEL, Box(), **SHORT | {"draws": 2000})
    assert np.allclose(fit.summary()["mean"], [1, -2], atol=4 * fit.summary()["mcse"].max())
    monkeypatch.setitem(globals(), "CENTRE", 2.0)
    assert jb.sample(MODEL, Box(), **SHORT).acceptance_rate < fit.acceptance_rate - 0.1


@pytest.mark.parametrize("chains", [1, 7])
def test_any_chain_count_tunes_and_no_chain_is_a_copy(chains):
    fit = jb.sample(
        normal_model([0.0, 5.0], [1e-3, 1e3]), jb.AdaptiveMetropolis(), chains=chains, seed=1
    )
    assert np.allclose(np.diag(fit.tuning["covariance"]), [1e-6, 1e6], rtol=0.5)
    assert len(np.unique(fit.draws["x"][:, -1, 0])) == chains


def test_several_devices_give_the_draws_of_one():
    assert len(jax.devices()) == 2 and same(adaptive(), adaptive(device=jax.devices()))


def test_float32():
    fit = jb.sample(poisson_model(), dtype="float32", seed=1)
    assert fit.draws["rate"].dtype == np.float32
    assert errors_of_moments(fit, "rate", 16 / 6, 4 / 6).max() < 4


def test_many_short_chains_are_judged():
    settings = {"chains": 4096, "draws": 2, "seed": 1}
    assert jb.sample(MODEL, jb.RandomWalk(1.0), warmup=100, **settings).converged
    with pytest.warns(jb.ConvergenceWarning, match="disagree"):
        jb.sample(MODEL, jb.RandomWalk(1e-4), warmup=100, **settings)


def test_running_summaries_match_stored_draws():
    model = poisson_model()
    model.derived = lambda p, data: {"big": 1e9 + p["rate"] * jnp.arange(1.0, 3.0)}
    full, slim = (adaptive(model, draws=1001, keep=keep) for keep in (None, ["rate"]))
    assert list(slim.draws) == ["rate"] and same(slim, full) and slim.converged
    whole, running = full.summary("big"), slim.summary("big")
    np.testing.assert_allclose(running["mean"] - 1e9, whole["mean"] - 1e9, rtol=1e-5)
    np.testing.assert_allclose(running["sd"], whole["sd"], rtol=1e-5)
    np.testing.assert_allclose(running["mcse"], whole["mcse"], rtol=0.3)
    assert 8 < len(slim.raw.running["big"].counts) < 200
    with pytest.raises(KeyError, match="keep"):
        slim.draws["big"]
    with pytest.warns(jb.ConvergenceWarning, match="disagree"):
        jb.sample(model, jb.RandomWalk(1e-6), keep=[], **SHORT)


def test_a_saved_fit_opens_whole_and_goes_on(tmp_path):
    labels = {"dims": {"x": ["term"]}, "coords": {"term": ["größe", "a b"]}}
    derived = {"derived": lambda p, data: {"sum": p["x"].sum(), "up": p["x"][0] > 1}}
    model = jb.Model(MODEL.log_density, MODEL.params, MODEL.data, **labels, **derived)
    fit, path = adaptive(model, keep=["x", "up"], keep_warmup=True), tmp_path / "fit.nc"
    fit.save(path)
    loaded = jb.load(path)
    assert same(fit, loaded) and repr(loaded) == repr(fit) and "x[größe]" in repr(fit)
    assert np.array_equal(loaded.warmup_draws["x"], fit.warmup_draws["x"])
    assert np.array_equal(loaded.tuning["covariance"], fit.tuning["covariance"])
    # ArviZ keeps open the file that it reads.
    for data in az.from_netcdf(shutil.copy(path, tmp_path / "copy.nc")), fit.to_arviz():
        assert np.array_equal(data.posterior["x"].sel(term="a b"), fit.draws["x"][..., 1])
    longer = jb.load(path, model, jb.AdaptiveMetropolis()).extend(50)
    assert longer.summary().equals(adaptive(model, keep=["x", "up"], draws=350).summary())
    with pytest.raises(jb.InputError, match="needs its model"):
        loaded.extend(1)
    with pytest.raises(jb.InputError, match="difference in the data"):
        jb.load(path, model.with_data(MODEL.data | {"sd": [1.0, 1.0]}))
    with pytest.raises(jb.InputError, match="difference in the sampler"):
        jb.load(path, model, jb.RandomWalk())
    with h5py.File(path, "r+") as file:
        file["jbayes"].attrs["format_version"] = 99
    with pytest.raises(jb.InputError, match="newer"):
        jb.load(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(jb.InputError, match="damaged"):
        jb.load(path)


def test_progress_shows_on_request_and_stays_out_of_logs(capsys, monkeypatch):
    monkeypatch.setattr("jbayes.engine.executing.progress._DELAY", 0)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    settings = {"chains": 2048, "draws": 10, "seed": 1}
    jb.sample(poisson_model(), poisson_gibbs(), **settings)
    assert capsys.readouterr().err == ""
    jb.sample(poisson_model(), poisson_gibbs(), progress=True, **settings)
    assert "sampling" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    jb.sample(poisson_model(), poisson_gibbs(), **settings)
    assert "warm-up" in capsys.readouterr().err


def test_ctrl_c_keeps_what_was_drawn(monkeypatch):
    whole = adaptive(draws=2000)

    def interrupt(self, label, done, total):
        if label == "sampling" and done > 500:
            os.kill(os.getpid(), signal.SIGINT)

    # A job that a shell puts in the background starts with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr(batch, "CHUNK_SECONDS", 1e-4)
        patch.setattr(Progress, "show", interrupt)
        part = adaptive(draws=2000)
    assert "interrupted" in part.notes[0] and 500 < part.info["draws"] < 2000
    assert same(part.extend(2000 - part.info["draws"]), whole)


def test_max_time_ends_a_run():
    with ignoring_convergence():
        fit = adaptive(warmup=10**8, max_time=0.2)
    assert fit.info["warmup"] < 10**8 and "max_time" in " ".join(fit.problems + fit.notes)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chains": 0}, "chains"),
        ({"draws": 2.5}, "draws"),
        ({"seed": "a"}, "seed"),
        ({"dtype": "int"}, "dtype"),
        ({"device": "tpu:9"}, "not available"),
        ({"keep": ["xx"]}, "Did you mean 'x'"),
        ({"init": {"x": np.zeros(3)}}, "shape"),
        ({"init": {"x": np.nan}}, "inside the support of x"),
        ({"sampler": jb.NUTS}, "parentheses"),
        ({"sampler": jb.RandomWalk(np.eye(3))}, "2 unconstrained"),
        ({"sampler": jb.RandomWalk([[1, 2], [2, 1]])}, "positive definite"),
        ({"sampler": jb.Gibbs({"x": lambda key, p, data: 0.0})}, "shape"),
        (
            {
                "model": jb.Model(None, {"x": jb.real(), "y": jb.real()}),
                "sampler": jb.Gibbs({"x": print}),
            },
            "no block for y",
        ),
        (
            {"model": jb.Model(lambda p, d: 0.0, {"k": jb.integer()}), "sampler": jb.HMC()},
            "integer parameter k",
        ),
        ({"model": normal_model(np.zeros(1000)), "chains": 40_960, "draws": 1000}, "keep.*thin"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(jb.InputError, match=message):
        jb.sample(**{"model": MODEL} | settings)


def test_importing_is_light_and_starts_no_backend():
    script = (
        "import sys, jbayes, jax; from jax._src import xla_bridge;"
        "assert jax.config.jax_enable_x64 and not xla_bridge.backends_are_initialized();"
        "assert not {'arviz', 'pandas', 'numpyro', 'matplotlib', 'optax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_high_target_does_not_feed_on_its_own_warm_up():
    fit = jb.sample(poisson_model(), poisson_gibbs(), chains=256, target_ess=1e6, seed=1)
    assert fit.converged and fit.info["thin"] == 1 and fit.info["warmup"] < fit.info["draws"]


def test_running_summaries_go_on_from_the_middle_of_their_first_batch(monkeypatch):
    monkeypatch.setattr(batch.Batch, "_records_in_time", lambda *_: 2)
    settings = {"chains": 24, "warmup": 0, "keep": [], "seed": 1}
    with ignoring_convergence():
        cut = jb.sample(poisson_model(), poisson_gibbs(), draws=100, max_time=1e-9, **settings)
        whole = jb.sample(poisson_model(), poisson_gibbs(), draws=12, **settings | {"keep": None})
        assert cut.info["draws"] == 2
        moments = [fit.summary()[["mean", "sd"]] for fit in (cut.extend(10), whole)]
    np.testing.assert_allclose(*moments)
