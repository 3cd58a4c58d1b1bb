"""Saving a fit, and giving a loaded one its code back."""

import dataclasses
import os
import warnings
from typing import Any

import jax

from jbayes.engine.job import Job, model_fingerprints
from jbayes.engine.layout import find_devices
from jbayes.engine.run import Snapshot
from jbayes.errors import InputError
from jbayes.inference.outcome import Outcome
from jbayes.model.model import Model
from jbayes.numerics.programs import precision
from jbayes.results import netcdf
from jbayes.results.verdict import Verdict
from jbayes.samplers.protocol import Sampler
from jbayes.version import __version__


def save(path: str | os.PathLike[str], outcome: Outcome, model: Model | None) -> None:
    about = outcome.about
    if outcome.job:
        about = about | identity(outcome.job)
    elif model is not None and "fingerprints" not in about:
        about = about | {"fingerprints": _of_model(model, about), "versions": versions()}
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
        require_same(about, job.fingerprints(), str(path))
    elif model is not None and "fingerprints" in about:
        require_same(about, _of_model(model, about), str(path))
    return Outcome(draws, [Verdict(**facts["verdict"])], about, arrays["tuning"], job, snapshot)


def identity(job: Job) -> dict[str, Any]:
    return {"fingerprints": job.fingerprints(), "versions": versions()}


def require_same(stored: dict[str, Any], fingerprints: dict[str, str], what: str) -> None:
    """Refuse a model or sampler that is not the one whose `identity` was stored."""
    for part, value in fingerprints.items():
        if stored["fingerprints"][part] == value:
            continue
        if "code" in part and stored["versions"] != versions():
            # The same Python code traces to another program under another JAX.
            warnings.warn(
                f"{what} was made under {stored['versions']}, so the {part} could not be checked.",
                stacklevel=4,
            )
        else:
            raise InputError(
                f"{what} was made with a difference in the {part}. Pass the same ones."
            )


def _of_model(model: Model, about: dict[str, Any]) -> dict[str, str]:
    with precision(about.get("dtype", "float64")):
        target, derived = model.target(), model.traced_derived()
    return model_fingerprints(target, derived, target.data)


def versions() -> str:
    return f"jbayes {__version__} and JAX {jax.__version__}"
