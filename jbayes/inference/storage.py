"""Saving a fit, and giving a loaded one its code back."""

import dataclasses
import os

from jbayes.engine.job import Job
from jbayes.engine.layout import find_devices
from jbayes.engine.run import Snapshot
from jbayes.errors import InputError
from jbayes.inference.identity import identity, identity_of_model, require_same, require_same_model
from jbayes.inference.outcome import Outcome
from jbayes.model.model import Model
from jbayes.results import netcdf
from jbayes.results.verdict import Verdict
from jbayes.samplers.protocol import Sampler


def save(path: str | os.PathLike[str], outcome: Outcome, model: Model | None) -> None:
    about = outcome.about
    if outcome.job:
        about = about | identity(outcome.job, outcome.draws)
    elif model is not None and "fingerprints" not in about:
        about = about | identity_of_model(model, about.get("dtype", "float64"), outcome.draws)
    facts = {
        "about": about,
        "verdict": dataclasses.asdict(outcome.verdicts[0]),
        "run": outcome.snapshot and outcome.snapshot.facts,
    }
    arrays = {"tuning": outcome.tuning, "run": outcome.snapshot.arrays if outcome.snapshot else []}
    netcdf.write(path, outcome.draws, facts, arrays)


def load(path: str | os.PathLike[str], model: Model | None, sampler: Sampler | None) -> Outcome:
    draws, facts, arrays = netcdf.read(path)
    snapshot = facts["run"] and Snapshot(facts["run"], arrays["run"])
    about, job = facts["about"], None
    if sampler is not None and model is None:
        raise InputError("A sampler is of use only with its model: pass model= too.")
    if model is not None and snapshot and (sampler is not None or about["reason"]):
        devices, kept = find_devices(None), list(draws.values)
        job = Job.prepare([model], sampler, kept, devices, about["dtype"]).as_chosen(
            about["reason"]
        )
        require_same(about, job, str(path), draws)
    elif model is not None and "fingerprints" in about:
        require_same_model(about, model, str(path), draws)
    return Outcome(draws, [Verdict(**facts["verdict"])], about, arrays["tuning"], job, snapshot)
