"""The parts of PyMC that jbayes cannot sample, each refused by name."""

from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Op
from pytensor.graph.traversal import ancestors

from jbayes.errors import InputError, listing
from jbayes.model.pymc_bridge.program import NodeError

_MINIBATCH = "uses a minibatch, whose density changes from call to call. Pass all the data."
# By the names of the classes of operations.
_REASONS = {
    "MinibatchOp": _MINIBATCH,
    "MinibatchRandomVariable": _MINIBATCH[:-1] + ", and leave out total_size.",
    "SimulatorRV": "is a pm.Simulator, which has no likelihood to evaluate. Use pm.sample_smc.",
    "BARTRV": "is a BART variable, which only its own sampler can update.",
}


def require_supported(model: pm.Model) -> None:
    if model.parent is not None:
        raise InputError(f"{model.name} is nested in another model. Pass the outermost one.")
    if not model.free_RVs:
        raise InputError("The PyMC model has no free variable, so there is nothing to sample.")
    for x in (*model.basic_RVs, *model.potentials, *model.deterministics):
        if not isinstance(x.type, pt.TensorType):
            raise InputError(
                f"{x.name} is not a plain tensor, as those of pymc.dims are not. "
                "Write it with pymc's own distributions and dims=."
            )
        parts = ancestors([x, model.rvs_to_values.get(x, x)], set(model.basic_RVs) - {x})
        for part in parts:
            if part.owner and (part is x or part not in model.basic_RVs):
                for kind in type(part.owner.op).__mro__:
                    if kind.__name__ in _REASONS:
                        raise InputError(f"{x.name} {_REASONS[kind.__name__]}")
    if discrete := [rv.name for rv in model.free_RVs if not rv.dtype.startswith("float")]:
        if all(name.endswith("_unobserved") for name in discrete):
            remedy = "PyMC made it to impute missing counts or categories. Leave those rows out."
        else:
            remedy = f"Sum it out with pymc_extras.marginalize(model, {discrete}), or pm.Mixture."
        raise InputError(
            f"{listing(discrete)} is a discrete latent variable, which has no gradient. {remedy}"
        )


def unknown_shape(name: str, reads: set[Any]) -> NodeError:
    sources = listing(sorted(source for _, source in reads))
    message = f"The shape of {name} depends on the value of {sources}, but it must be fixed."
    return NodeError(message, [reads])


def calls_user(op: Op) -> bool:
    """Whether an operation holds a Python function of the user's, or is of a class of theirs."""
    library = type(op).__module__.partition(".")[0] in ("pymc", "pytensor", "pymc_extras")
    return not library or hasattr(op, "_random_fn") or hasattr(op, "perform_jax")
