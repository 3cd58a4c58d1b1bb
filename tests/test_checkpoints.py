import errno
import os
import signal
import subprocess
import sys
import time

import checkpointed
import numpy as np
import pytest
from cases import poisson_model
from checkpointed import sample, save_constantly

import jbayes as jb
from jbayes.engine.storing.checkpoint import Checkpoint


@pytest.fixture(scope="module")
def unbroken():
    return sample(None)


def identical(fit, other):
    pairs = (fit.draws, other.draws), (fit.warmup_draws, other.warmup_draws)
    return all(np.array_equal(a["rate"], b["rate"]) for a, b in pairs) and fit.summary().equals(
        other.summary()
    )


def newest(folder):
    return max((path.name for path in folder.glob("state-*")), default="")


def start_and_wait_for_a_save(folder):
    before = newest(folder)
    process = subprocess.Popen([sys.executable, checkpointed.__file__, str(folder)])
    while newest(folder) == before and process.poll() is None:
        time.sleep(0.002)
    return process


def fail_at_write(monkeypatch, number):
    writes, savez = iter(range(10**6)), np.savez

    def full_disk(file, **arrays):
        if next(writes) == number:
            file.write(b"PK")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        savez(file, **arrays)

    save_constantly(monkeypatch.setattr)
    monkeypatch.setattr(np, "savez", full_disk)


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_a_killed_run_resumes_bit_for_bit(tmp_path, unbroken, kills):
    stages = set()
    for delay in np.random.default_rng(0).uniform(0, 0.08, kills):
        process = start_and_wait_for_a_save(tmp_path)
        time.sleep(delay)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        stages.add(
            Checkpoint(tmp_path).load().snapshot.facts["batches"][0]["cohorts"][0]["state"]["stage"]
        )
    assert kills < 20 or {"learn", "draw"} <= stages
    assert identical(sample(tmp_path, seed=None, chains=None), unbroken)
    assert identical(sample(tmp_path), unbroken)


def test_a_living_process_keeps_its_checkpoint_and_saves_on_sigterm(tmp_path, unbroken):
    process = start_and_wait_for_a_save(tmp_path)
    process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(jb.InputError, match="in use"):
            sample(tmp_path)
        before = newest(tmp_path)
    finally:
        process.terminate()
        process.send_signal(signal.SIGCONT)
    assert process.wait() == -signal.SIGTERM and newest(tmp_path) > before
    assert identical(sample(tmp_path), unbroken)


def test_a_full_disk_again_and_again(tmp_path, unbroken, monkeypatch):
    for number in np.random.default_rng(1).integers(5, 25, 1000):
        with monkeypatch.context() as patch:
            fail_at_write(patch, number)
            try:
                fit = sample(tmp_path)
                break
            except OSError as error:
                assert "No space left" in str(error) and "resumes" in str(error)
    assert identical(fit, unbroken) and newest(tmp_path) > "state-000000020"


def test_damage_falls_back_or_is_named(tmp_path, unbroken, monkeypatch):
    with monkeypatch.context() as patch:
        save_constantly(patch.setattr)
        sample(tmp_path)
    os.truncate(tmp_path / newest(tmp_path), 300)
    assert identical(sample(tmp_path), unbroken)
    os.truncate(min(tmp_path.glob("draws-*")), 300)
    with pytest.raises(jb.InputError, match="damaged"):
        sample(tmp_path)


def test_another_run_is_refused_and_nothing_is_touched(tmp_path):
    def contents():
        return {p.name: p.read_bytes() for p in tmp_path.iterdir() if p.name != "lock"}

    model = sample(tmp_path).model
    before, recoded = contents(), poisson_model()
    recoded.derived = lambda p, data: {"wait": 2 / p["rate"]}
    for change, message in [
        ({"seed": 8}, "seed=7"),
        ({"warmup": 10}, "warmup=1500"),
        ({"keep": None}, "keep"),
        ({"init": {"rate": 1.0}}, "init"),
        ({"sampler": jb.RandomWalk()}, "sampler"),
        ({"model": model.with_data(model.data | {"a": 2.0})}, "data"),
        ({"model": recoded}, "code"),
    ]:
        with pytest.raises(jb.InputError, match=message):
            sample(tmp_path, **change)
    assert contents() == before
    (tmp_path / "thesis.tex").write_text("precious")
    with pytest.raises(jb.InputError, match="no checkpoint"):
        sample(tmp_path)
