"""Recognising the model of a format 1 fit or checkpoint, which holds exact hashes alone.

Those can differ on another processor, and the code's differs under another version. The log
density that was stored with each draw then decides.
"""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jbayes.model.kept import Kept
from jbayes.model.target import Target
from jbayes.numerics import bits
from jbayes.numerics.hashing import Hash
from jbayes.numerics.programs import compiled
from jbayes.numerics.reach import reachable
from jbayes.numerics.records import Array, Tree, Values
from jbayes.numerics.tracing import fingerprint, traced_in
from jbayes.results.draws import Draws

if TYPE_CHECKING:
    from jbayes.inference.identity import Subject

_POINTS = 32
# Relative; a draw has been through its transform and back.
_TOLERANCE = {8: 1e-9, 4: 1e-4}


def compare(
    subject: "Subject", stored: dict[str, str], made_under: str, draws: Draws | None
) -> tuple[str, str]:
    """For an `identity.Subject`: a part that differs, and one that cannot be compared."""
    target, sampler = subject.target, subject.sampler
    if stored["parameters"] != "; ".join(f"{name}: {s}" for name, s in target.space.items()):
        return "parameters", ""
    if sampler is not None and stored["sampler"] != str(sampler):
        return "sampler", ""
    data = stored["data"] == fingerprint([np.ravel(x) for x in jax.tree.leaves(subject.data)])
    code = stored["model's code"] == fingerprint((target.density, subject.derived))
    hidden = any(f.program.outside.calls_back for f in traced_in(target))
    if not (data and code) or hidden:
        verdict = _gives_stored_densities(subject, draws)
        if verdict is False or (verdict is None and not data):
            return "model's code" if data else "data or the priors", ""
        if verdict is None and not code and is_edited(subject, stored, made_under):
            return "model's code", ""
        if verdict is None:
            return "", "model's code"
    settings = "sampler's code or settings"
    same = sampler is None or stored[settings] == fingerprint((sampler, subject.digest))
    return "", "" if same else settings


def is_edited(subject: "Subject", stored: dict[str, str], made_under: str) -> bool:
    """Whether the hash of the model's code differs, and only an edit can be the cause."""
    target, model = subject.target, subject.model
    if stored["model's code"] == fingerprint((target.density, subject.derived)):
        return False
    functions = [
        f.function if isinstance(f, Kept) else f for f in (model.log_density, model.derived)
    ]
    modules = (
        getattr(x, "__module__", None) or getattr(x, "__name__", "") for x in reachable(functions)
    )
    if any(str(name).startswith(("jbayes", "numpyro")) for name in modules):
        return False
    with_rules, without = Hash(), Hash(order=0)
    for function in traced_in((target.density, subject.derived)):
        with_rules.add(function.program.jaxpr)
        without.add(function.program.jaxpr)
    # Format 1 left derivative rules out of the hash.
    same_hash = with_rules.sha.digest() == without.sha.digest()
    return same_hash and made_under.endswith(f"JAX {jax.__version__}")


def _gives_stored_densities(subject: "Subject", draws: Draws | None) -> bool | None:
    """None if the file has none to compare."""
    target, names = subject.target, subject.target.space.names
    if draws is None or "lp" not in draws.stats or not set(names) <= set(draws.values):
        return None
    if target.density is None or not draws.length:
        return None

    def last(array: np.ndarray) -> np.ndarray:
        return array.reshape(*array.shape[:-2], -1)[..., -_POINTS:]

    stored, values = last(draws.stats["lp"]), {name: last(draws.values[name]) for name in names}
    # A sampler that integrates some parameters out stored the density of the others.
    own = subject.sampler or subject.model.sampler
    collapsed = own is not None and own.cost(target).uses == "nothing"
    tolerance, usable = _TOLERANCE[np.dtype(subject.dtype).itemsize], np.isfinite(stored)
    args = target, own.prepare(target) if collapsed else None, subject.data, values
    found = np.asarray(compiled(_densities, args, dtype=subject.dtype)(*args))
    return bool(np.allclose(found[usable], stored[usable], rtol=tolerance, atol=tolerance))


def _densities(target: Target, collapsed: Any, datasets: Tree, values: Values) -> Array:
    def of_dataset(one: Tree) -> Array:
        own = target.replace(data=one[0])
        theta = own.unconstrain(one[1])
        if collapsed is None:
            return own.log_density(theta)
        key = bits.as_key(np.zeros(2, np.uint32))
        return collapsed.init(key, theta, own).log_density

    return jax.lax.map(of_dataset, (datasets, values))
