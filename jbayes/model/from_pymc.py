"""A PyMC or Bambi model as a `Model`."""

import importlib.util
from typing import Any

import jax

from jbayes.errors import InputError
from jbayes.model.model import Model


def from_pymc(model: Any, *, normalized: bool = False) -> Model:
    """Make a `Model` of a PyMC or Bambi model. It needs PyMC 5.28 or later.

    The log density and the transforms are PyMC's own, translated by PyTensor's JAX backend.
    Draws are on the natural scale, under PyMC's names, dims and coords. Deterministics become
    derived quantities, and observed variables give the pointwise log likelihood and predictions.
    `data` holds a copy of each `pm.Data` and of each observed array, so a later `pm.set_data`
    changes nothing here.

    Discrete latent variables, minibatches, `pm.Simulator` and operations without a JAX form are
    refused. See docs/pymc.md.

    Args:
        model: A `pymc.Model` or a `bambi.Model`.
        normalized: Declares that every prior is proper, and that no Potential or transform such
            as `ordered` leaves out a constant. Only then does `jb.evidence` mean anything.

    Example:
        >>> import jbayes as jb
        >>> import pymc as pm  # doctest: +SKIP
        >>> with pm.Model() as coin:  # doctest: +SKIP
        ...     heads = pm.Binomial("heads", 20, pm.Beta("p", 1, 1), observed=14)
        >>> jb.from_pymc(coin)  # doctest: +SKIP
        Model(p: interval(0.0, 1.0))
    """
    libraries = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    is_bambi = "bambi" in libraries and hasattr(model, "formula")
    if not is_bambi and not ("pymc" in libraries and hasattr(model, "free_RVs")):
        remedy = "" if importlib.util.find_spec("pymc") else " Run pip install pymc."
        raise InputError(
            f"from_pymc takes a pymc.Model or a bambi.Model, not {type(model).__name__}.{remedy}"
        )
    # Importing PyTensor's JAX backend sets JAX's precision from PyTensor's own setting.
    wide = jax.config.jax_enable_x64
    from jbayes.model.pymc_bridge import formulas
    from jbayes.model.pymc_bridge.graph import Graph
    from jbayes.model.pymc_bridge.model import PyMCModel

    if jax.config.jax_enable_x64 != wide:
        jax.config.update("jax_enable_x64", wide)
    graph = formulas.graph_of(model) if is_bambi else Graph(model)
    return PyMCModel(graph, graph.initial, normalized)
