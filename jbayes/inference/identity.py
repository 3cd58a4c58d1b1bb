"""Whether a model and sampler are the ones that a stored run was made with."""

import warnings
from typing import Any

import jax
import numpy as np

from jbayes.errors import InputError
from jbayes.model.model import Model
from jbayes.model.target import Target
from jbayes.numerics.programs import precision
from jbayes.numerics.records import Tree
from jbayes.numerics.tracing import Traced, fingerprint
from jbayes.results.draws import Draws
from jbayes.version import __version__


def identity(job: Any, draws: Draws | None) -> dict[str, Any]:
    """JSON to store beside a run's `draws`, of which there may be none yet. It holds no code."""
    return {"fingerprints": fingerprints(job), "versions": versions()}


def require_same(stored: dict[str, Any], job: Any, what: str, draws: Draws | None = None) -> None:
    """Refuse a job whose `identity` is not among the entries of `stored`.

    `draws` are the stored ones, by which a format 1 file is judged.
    """
    compare(stored, fingerprints(job), what, job.model.earlier_defaults)


def identity_of_model(model: Model, dtype: Any, draws: Draws) -> dict[str, Any]:
    """`identity` for draws that have no job."""
    return {"fingerprints": _of_model(model, dtype), "versions": versions()}


def require_same_model(stored: dict[str, Any], model: Model, what: str, draws: Draws) -> None:
    """`require_same` for the model alone."""
    compare(stored, _of_model(model, stored.get("dtype", "float64")), what, model.earlier_defaults)


def compare(stored: dict[str, Any], found: dict[str, str], what: str, advice: str = "") -> None:
    for part, value in found.items():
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


def versions() -> str:
    return f"jbayes {__version__} and JAX {jax.__version__}"


def fingerprints(job: Any) -> dict[str, str]:
    kernel = job.kernel
    return _hashes(kernel.target, kernel.derived, job.data) | {
        "sampler": str(kernel.sampler),
        "sampler's code or settings": fingerprint((kernel.sampler, kernel.digest)),
    }


def _of_model(model: Model, dtype: Any) -> dict[str, str]:
    with precision(dtype):
        target, derived = model.target(), model.traced_derived()
    return _hashes(target, derived, target.data)


def _hashes(target: Target, derived: Traced | None, data: Tree) -> dict[str, str]:
    return {
        "parameters": "; ".join(f"{name}: {support}" for name, support in target.space.items()),
        "data": fingerprint([np.ravel(leaf) for leaf in jax.tree.leaves(data)]),
        "model's code": fingerprint((target.density, derived)),
    }
