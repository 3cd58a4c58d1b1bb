"""Rebuilds a model as an earlier release had it, so that a run stored by that release can resume."""

import copy
from collections.abc import Mapping
from typing import Any

from jbayes.models.core.density import scale_supports
from jbayes.models.core.derived import SUMMED, TOTAL

# Samplers that were once the default for some models, and the `method` that selects each.
_METHODS = {
    "MarkerSweep": "gibbs",
    "Interweaved": "gibbs",
    "Collapsed": "collapsed",
    "Whitened HMC": "hmc",
}

_OF_SAMPLERS = ("system", "whitening", "preconditioner")


def as_stored(model: Any, stored: Mapping[str, Any]) -> Any:
    """`stored` has the run's fingerprints. Before 0.4.0, no run held a sum of genetic terms."""
    method = _METHODS.get(stored.get("sampler", "")) if _may_be_newer(model) else None
    method = None if method == model.method else method
    summed = any(name.startswith(f"{TOTAL}[") for name in stored.get("quantities", ()))
    if method is None and (summed or SUMMED not in model.data):
        return model
    earlier = copy.copy(model)
    earlier.method = method or model.method
    data = {name: x for name, x in model.data.items() if summed or name != SUMMED}
    earlier.data = data
    if method:
        data = {name: x for name, x in data.items() if name not in _OF_SAMPLERS}
        earlier.data = earlier._with_system(data, True, model._solver is not None)
        earlier.sampler = earlier._sampler(model.space, earlier.data)
    earlier.dims = {name: dims for name, dims in model.dims.items() if summed or name != TOTAL}
    earlier.keep = earlier._kept_by_default()
    return earlier


def _may_be_newer(model: Any) -> bool:
    """Whether the default has changed. HMC is new only for a large pedigree with known variances."""
    if model.method == "hmc":
        return model._solver is not None and not scale_supports(model.data)
    return model.method in ("spectral", "preconditioned")
