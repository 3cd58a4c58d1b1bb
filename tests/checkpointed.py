"""A run for the tests to kill: `python checkpointed.py FOLDER`. It saves after every short chunk."""

import sys

from cases import poisson_model

import jbayes as jb
from jbayes.engine.batch import Batch
from jbayes.engine.storing import checkpoint


def sample(folder, **changes):
    model = poisson_model()
    model.derived = lambda p, data: {"wait": 1 / p["rate"]}
    settings = {"chains": 32, "warmup": 1500, "target_ess": 20_000, "thin": 1, "seed": 7}
    settings |= {"keep": ["rate"], "keep_warmup": True, "checkpoint": folder}
    return jb.sample(**{"model": model, "sampler": jb.AdaptiveMetropolis()} | settings | changes)


def save_constantly(set_attribute=setattr):
    set_attribute(checkpoint, "INTERVAL", 0)
    set_attribute(checkpoint, "_IDLE_FOR_EACH_SECOND", 0)
    set_attribute(Batch, "_records_in_time", lambda self, cohort, stride: max(60 // stride, 1))


if __name__ == "__main__":
    save_constantly()
    sample(sys.argv[1])
