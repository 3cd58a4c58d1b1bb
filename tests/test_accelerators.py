"""The accelerators' path, run on two CPU devices, with each program also lowered for CUDA and TPU."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import normal_model, poisson_gibbs, poisson_model
from conftest import errors_of_moments, ignoring_convergence
from scipy.special import gamma

import jbayes as jb
from jbayes.engine.adapting import windows
from jbayes.engine.batch import Batch
from jbayes.engine.executing import planning
from jbayes.engine.executing.layout import Layout
from jbayes.engine.job import Job
from jbayes.engine.starting import choices
from jbayes.models.markers import block
from jbayes.numerics import devices, programs
from jbayes.numerics.arrays import Workspace
from jbayes.results import diagnostics


@pytest.fixture(autouse=True)
def as_an_accelerator(monkeypatch):
    monkeypatch.setattr(devices, "CPU_PLATFORMS", ())
    monkeypatch.setattr(programs, "_cache", type(programs._cache)())


@pytest.fixture
def lowered(monkeypatch):
    texts, lower_here = {"cuda": [], "tpu": []}, programs._lower

    def lower_everywhere(function, structure, shapes, device, dtype, donates):
        if device == jax.devices()[0] and dtype == np.float32:
            flat = jax.jit(lambda *leaves: function(*structure.unflatten(leaves)))
            with programs.precision(dtype):
                traced = flat.trace(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
                for platform, found in texts.items():
                    found.append(traced.lower(lowering_platforms=(platform,)).as_text())
        return lower_here(function, structure, shapes, device, dtype, donates)

    monkeypatch.setattr(programs, "_lower", lower_everywhere)
    return texts


def in_chunks_of(monkeypatch, records):
    monkeypatch.setattr(Batch, "_records_in_time", lambda *_: records)


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize(
    "sampler", [jb.HMC(), *slow(poisson_gibbs(), jb.NUTS(), jb.Independence())], ids=str
)
@pytest.mark.slow
def test_float32_programs_lower_with_full_precision_and_no_float64(sampler, lowered):
    fit = jb.sample(poisson_model(), sampler, device=jax.devices(), dtype="float32", seed=1)
    assert fit.info["chains"] == 8192 and errors_of_moments(fit, "rate", 16 / 6, 4 / 6).max() < 4
    text = "".join(lowered["cuda"] + lowered["tpu"])
    assert len(lowered["tpu"]) >= 4 and "xf64>" not in text and "<f64>" not in text
    assert all("HIGHEST" in line for line in text.splitlines() if "stablehlo.dot_general" in line)


@pytest.mark.slow
def test_data_sets_are_shared_out_among_devices_and_stop_one_by_one():
    # The larger the power, the harder the walls, and the slower a random walk mixes.
    model = jb.Model(
        lambda p, data: -(jnp.abs(p["x"] - data["mean"]) ** data["power"]), {"x": jb.real()}
    )
    powers = [2.0, 2.0, 0.4, 2.0, 1.0, 2.0, 2.0]
    datasets = [{"mean": float(mean), "power": power} for mean, power in enumerate(powers)]
    fits = jb.sample_many(model, datasets, jb.RandomWalk(), device=jax.devices(), seed=1)
    table, iterations = fits.summary(), [fit.info["thin"] for fit in fits]
    variances = gamma(3 / np.array(powers)) / gamma(1 / np.array(powers))
    assert (abs(table["mean"] - np.arange(7)) < 4 * np.sqrt(variances / table["ess_bulk"])).all()
    assert iterations[2] > max(iterations[:2])


@pytest.mark.slow
def test_blocks_give_the_same_draws_however_the_run_is_cut(monkeypatch, tmp_path):
    model = normal_model([1.0, -2.0])
    model.derived = lambda p, data: {"sum": p["x"].sum()}
    settings = {
        "chains": 64,
        "warmup": 150,
        "thin": 3,
        "seed": 1,
        "keep": ["x"],
        "keep_warmup": True,
    }
    whole = jb.sample(model, jb.RandomWalk(), draws=90, **settings)
    assert whole._outcome.continuation.snapshot().facts["batches"][0]["layout"]["block"] > 1
    assert (abs(whole.summary()["mean"] - [1, -2, -1]) < 4 * whole.summary()["mcse"]).all()
    in_chunks_of(monkeypatch, 7)
    jb.sample(model, jb.RandomWalk(), draws=65, **settings).save(tmp_path / "fit.nc")
    cut = jb.load(tmp_path / "fit.nc", model, jb.RandomWalk()).extend(25)
    assert np.array_equal(cut.warmup_draws["x"], whole.warmup_draws["x"])
    assert np.array_equal(cut.draws["x"], whole.draws["x"]) and cut.summary().equals(
        whole.summary()
    )


@pytest.fixture
def traffic(monkeypatch):
    """The bytes that have gone to the host and to the device, by every way that the engine has."""
    moved = {"to host": 0, "to device": 0}

    def counted(function, way, kind):
        def call(*args, **options):
            own = args[1:] if function is plain_call else args[:1]
            moved[way] += sum(x.nbytes for x in jax.tree.leaves(own) if isinstance(x, kind))
            return function(*args, **options)

        return call

    plain_call = programs.Compiled.__call__
    for name in ("array", "asarray", "concatenate"):
        monkeypatch.setattr(np, name, counted(getattr(np, name), "to host", jax.Array))
    monkeypatch.setattr(jax, "device_put", counted(jax.device_put, "to device", np.ndarray))
    monkeypatch.setattr(programs.Compiled, "__call__", counted(plain_call, "to device", np.ndarray))
    return moved


@pytest.mark.slow
def test_more_chunks_move_no_more_of_the_state(monkeypatch, traffic):
    model, chains = normal_model(np.zeros(40)), 256
    state, kept = 40 * chains * 8, 64 * chains * 40 * 8

    def moved(records, draws):
        in_chunks_of(monkeypatch, records)
        traffic.update(dict.fromkeys(traffic, 0))
        with ignoring_convergence():
            jb.sample(model, jb.RandomWalk(), chains=chains, warmup=64, draws=draws, seed=1)
        return dict(traffic)

    few, many, longer = moved(64, 64), moved(1, 64), moved(1, 128)
    for way in traffic:
        # Each of some 90 more chunks takes an order of a few numbers.
        assert many[way] - few[way] < state / 10
        # The draws come once, with their log density, and go back once to be screened.
        assert kept <= longer[way] - many[way] < 1.05 * kept


def test_the_screen_on_a_device_is_the_screen_in_numpy():
    rng, groups = np.random.default_rng(0), np.arange(32) % 16
    draws = rng.standard_t(3, (4, 100, 32)).cumsum(1) * [[[0.0]], [[1]], [[0.1]], [[1e-3]]]
    draws += rng.normal(size=draws.shape) + 1e6
    draws[3, :, 5], draws[2, 7, 1] = 1e6, np.nan
    here, there = (
        diagnostics.screen([draws], groups, Workspace(d)) for d in (None, jax.devices()[0])
    )
    assert here["stuck"][3] == 1 and not here["finite"][2] and here["ess_bulk"][1] < 200
    for name, column in here.items():
        sound = here["finite"] | (name == "finite")
        np.testing.assert_allclose(there[name][sound], column[sound], rtol=1e-3, atol=1e-5)


def test_a_lost_chain_takes_a_sound_one_of_its_group_or_else_any():
    groups, broken = np.arange(8) % 4, np.zeros((3, 8), bool)
    broken[0, 1], broken[1, [2, 6]], broken[2] = True, True, True
    for xp in np, jnp:
        health = windows.Health(*map(xp.asarray, (~broken, broken, broken & False)))
        source = np.asarray(windows.donors(health, xp.asarray(groups)))
        assert source[0].tolist() == [0, 5, 2, 3, 4, 5, 6, 7] and source[2].tolist() == list(
            range(8)
        )
        assert not broken[1, source[1]].any() and (source[1] != np.arange(8)).sum() == 2


def hidden_under_jit():
    # The sort keeps XLA from summing the table without storing it.
    table = jax.jit(lambda x: jnp.sort(jnp.outer(x + np.arange(64), x + np.arange(64))).sum())
    return jb.Model(lambda p, data: table(p["x"]) - p["x"] ** 2, {"x": jb.real()})


def test_chains_and_tiles_shrink_to_the_free_memory(monkeypatch):
    monkeypatch.setattr(
        Layout, "on", lambda self, *_: dataclasses.replace(self, buffer_bytes=2**12)
    )
    job = Job.prepare([hidden_under_jit()], jb.RandomWalk(), None, jax.devices()[:1], None)
    first = choices.first_programs(job, None)
    free = planning.bytes_needed(first) // 3
    assert job.cost.work == 64**2 and first.layout.chains == 4096
    fewer, narrower = (planning.fitted(first, may_cut, free) for may_cut in (True, False))
    assert fewer.layout.chains <= 1024 and narrower.layout.chains == 4096 > narrower.layout.width
    assert max(map(planning.bytes_needed, (fewer, narrower))) <= free
    with pytest.raises(jb.InputError, match="fewer chains"):
        planning.fitted(first, False, 10)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("backwards", [False, True])
def test_the_markers_kernel_gives_what_the_loop_gives(sparse, backwards):
    rng = np.random.default_rng(0)
    X, (old, noise, bar) = rng.normal(size=(2, 32, 50)), rng.normal(size=(3, 2, 32, 24))
    law = block.Conditional(rng.uniform(0, 0.02, old.shape), noise, 50 * bar**2 if sparse else None)
    args = 7 * rng.normal(size=(32, 24)), X @ X.mT, old, law, np.int32(1), backwards
    plain = jax.jit(block.in_a_loop)(*args)
    np.testing.assert_allclose(
        jax.jit(block.in_a_kernel, static_argnums=6)(*args, True), plain, atol=1e-9
    )
    assert sparse == bool((plain[1] == -old[1]).any())
