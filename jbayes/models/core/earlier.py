"""A model as the release that stored a run had it, so that the run can go on."""

import copy
from collections.abc import Mapping
from typing import Any

from jbayes.models.core.derived import SUMMED, TOTAL

# The samplers that ran where a spectral one now does, and their methods.
_METHODS = {"MarkerSweep": "gibbs", "Interweaved": "gibbs", "Collapsed": "collapsed"}


def as_stored(model: Any, stored: Mapping[str, Any]) -> Any:
    """`stored` has the run's fingerprints. Before 0.4.0, no run held a sum of genetic terms."""
    method = _METHODS.get(stored.get("sampler", "")) if model.method == "spectral" else None
    summed = any(name.startswith(f"{TOTAL}[") for name in stored.get("quantities", ()))
    if method is None and (summed or SUMMED not in model.data):
        return model
    earlier = copy.copy(model)
    earlier.method = method or model.method
    data = {name: x for name, x in model.data.items() if summed or name != SUMMED}
    earlier.data = data
    if method:
        del data["system"]
        earlier.data = earlier._with_system(data, True, True)
        earlier.sampler = earlier._sampler(model.space, earlier.data)
    earlier.dims = {name: dims for name, dims in model.dims.items() if summed or name != TOTAL}
    earlier.keep = earlier._kept_by_default()
    return earlier
