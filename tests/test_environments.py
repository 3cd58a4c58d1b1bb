"""Processes, file systems and settings that are not the usual ones."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from cases import normal_model

import jbayes as jb
from jbayes.engine.storing.checkpoint import Checkpoint

SHORT = {"chains": 16, "warmup": 200, "draws": 400, "seed": 1}


def in_a_process(script, *arguments, **variables):
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, env=environment, timeout=300, check=True, stdout=subprocess.PIPE)


def test_a_forked_pool_is_refused_at_once():
    script = """
import multiprocessing, jax.numpy as jnp, jbayes as jb
def fit(seed):
    try:
        jb.sample(jb.Model(lambda p, d: -(p["x"] - jnp.ones(2).sum()) ** 2, {"x": jb.real()}), seed=seed)
    except jb.InputError as error:
        return str(error)
jnp.ones(2).sum().item()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map(fit, [1])[0])
"""
    message = in_a_process(script).stdout.decode()
    assert "spawn" in message and "jb.study" in message


def test_a_file_system_without_locks(tmp_path):
    """Every call of flock fails, as on many clusters."""
    source, library = tmp_path / "no_locks.c", tmp_path / "no_locks.so"
    source.write_text(
        "#include <errno.h>\nint flock(int f, int how) { errno = ENOLCK; return -1; }"
    )
    try:
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    except FileNotFoundError:
        pytest.skip("no C compiler")
    script = f"""
import sys, jbayes as jb
from cases import normal_model
for _ in range(2):
    fit = jb.sample(normal_model(), jb.RandomWalk(), checkpoint=sys.argv[1] + "/run", **{SHORT})
    fit.save(sys.argv[1] + "/fit.nc")
assert jb.load(sys.argv[1] + "/fit.nc").converged
"""
    in_a_process(script, tmp_path, LD_PRELOAD=str(library))


def test_another_host_takes_a_checkpoint_over_and_the_first_then_stops(tmp_path):
    with Checkpoint.opened(tmp_path) as first:
        claim = Path(tmp_path, "lock")
        claim.write_text(json.dumps(json.loads(claim.read_text()) | {"host": "node 7"}))
        fit = jb.sample(normal_model(), jb.RandomWalk(), checkpoint=tmp_path, **SHORT)
        before = sorted(tmp_path.iterdir())
        with pytest.raises(jb.InputError, match="taken over"):
            first.save(fit._outcome.continuation.snapshot)
    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.slow
def test_64_bit_mode_may_be_turned_off_after_the_import():
    model = normal_model(1e9)
    jax.config.update("jax_enable_x64", False)
    try:
        fit = jb.sample(model, jb.RandomWalk(), init={"x": 1e9}, **SHORT).extend(10)
        squares = fit.average(lambda p: (p["x"][0] - 1e9) ** 2)
        mode = jb.laplace(normal_model(3.0))
        counts = jb.sample(jb.models.glm("y ~ 1", {"y": [3, 5, 4]}, "poisson"), seed=1).predict()
    finally:
        jax.config.update("jax_enable_x64", True)
    assert abs(squares.value - 1) < 4 * squares.se and np.allclose(mode.mean, 3)
    assert counts.draws["y"].mean() == pytest.approx(4, abs=0.3)


def test_a_quantity_of_length_0_is_saved_and_loaded(tmp_path):
    model = jb.Model(
        lambda p, data: -(p["x"] ** 2), {"x": jb.real()}, derived=lambda p, _: {"none": np.ones(0)}
    )
    fit = jb.sample(model, jb.RandomWalk(), **SHORT)
    fit.save(tmp_path / "fit.nc")
    longer = jb.load(tmp_path / "fit.nc", model, jb.RandomWalk()).extend(5)
    assert longer.draws["none"].shape == (16, 405, 0) and list(longer.summary().index) == ["x"]
