"""Whether a model and sampler are the ones that a stored run was made with."""

import warnings
from typing import Any

import jax

from jbayes.engine.job import Job, model_fingerprints
from jbayes.errors import InputError
from jbayes.model.model import Model
from jbayes.numerics.programs import precision
from jbayes.version import __version__


def identity(job: Job) -> dict[str, Any]:
    return {"fingerprints": job.fingerprints(), "versions": versions()}


def require_same(
    stored: dict[str, Any], fingerprints: dict[str, str], what: str, advice: str = ""
) -> None:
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
                f"{what} was made with a difference in the {part}. Pass the same ones. {advice}".strip()
            )


def of_model(model: Model, about: dict[str, Any]) -> dict[str, str]:
    with precision(about.get("dtype", "float64")):
        target, derived = model.target(), model.traced_derived()
    return model_fingerprints(target, derived, target.data)


def versions() -> str:
    return f"jbayes {__version__} and JAX {jax.__version__}"
