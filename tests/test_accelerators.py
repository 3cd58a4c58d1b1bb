"""The accelerators' path, run on two CPU devices, with each program also lowered for CUDA and TPU."""

import jax
import numpy as np
import pytest
from cases import normal_model, poisson_gibbs, poisson_model
from conftest import errors_of_moments

import jbayes as jb
from jbayes.engine import layout
from jbayes.numerics import programs


@pytest.fixture
def lowered(monkeypatch):
    texts, compile_here = {"cuda": [], "tpu": []}, programs._compile

    def compile_everywhere(function, structure, shapes, device, dtype):
        if device == jax.devices()[0]:
            flat = jax.jit(lambda *leaves: function(*structure.unflatten(leaves)))
            with programs.precision(dtype):
                traced = flat.trace(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
                for platform, found in texts.items():
                    found.append(traced.lower(lowering_platforms=(platform,)).as_text())
        return compile_here(function, structure, shapes, device, dtype)

    monkeypatch.setattr(layout, "CPU_PLATFORMS", ())
    monkeypatch.setattr(programs, "_compile", compile_everywhere)
    monkeypatch.setattr(programs, "_cache", type(programs._cache)())
    return texts


SLOW = [pytest.param(sampler, marks=pytest.mark.slow) for sampler in (jb.NUTS(), jb.Independence())]


@pytest.mark.parametrize("sampler", [jb.HMC(), poisson_gibbs(), *SLOW], ids=str)
def test_float32_programs_lower_with_full_precision_and_no_float64(sampler, lowered):
    fit = jb.sample(poisson_model(), sampler, device=jax.devices(), dtype="float32", seed=1)
    assert fit.info["chains"] == 8192 and errors_of_moments(fit, "rate", 16 / 6, 4 / 6).max() < 4
    text = "".join(lowered["cuda"] + lowered["tpu"])
    assert len(lowered["tpu"]) >= 2 and "xf64>" not in text and "<f64>" not in text
    assert all("HIGHEST" in line for line in text.splitlines() if "stablehlo.dot_general" in line)


def test_data_sets_are_shared_out_among_devices(lowered):
    means = np.arange(5.0)
    datasets = [{"mean": [mean], "sd": [1.0]} for mean in means]
    table = jb.sample_many(
        normal_model(), datasets, jb.RandomWalk(), device=jax.devices(), seed=1
    ).summary()
    assert (abs(table["mean"] - means) < 4 * table["mcse"]).all() and lowered["cuda"]
