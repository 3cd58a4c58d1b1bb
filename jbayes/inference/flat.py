"""A model's density and transforms at many points of the flat unconstrained space."""

import jax.numpy as jnp
import numpy as np

from jbayes.errors import InputError, listing
from jbayes.inference.mapping import DrawMap
from jbayes.model.model import Model, require_model
from jbayes.numerics.records import Array, Tree, Values


def require_smooth(model: Model, method: str) -> None:
    require_model(model)
    if model.log_density is None:
        raise InputError(f"{method} needs a log_density, and the model has none.")
    if model.space.discrete:
        raise InputError(
            f"{method} cannot handle the integer parameter {listing(model.space.discrete)}."
        )


def log_posterior(model: Model, theta: np.ndarray) -> np.ndarray:
    """For points (size, count). Where it is NaN the density counts as zero."""
    points = {"theta": theta}
    mapped = DrawMap(
        "log_density", lambda _, x, data: model.log_posterior(x["theta"], data), points, model.data
    )
    return np.fmax(mapped(points), -np.inf)


def natural(model: Model, theta: np.ndarray) -> dict[str, np.ndarray]:
    """Parameters and derived quantities, with points last."""

    def quantities(key: Array, point: Values, data: Tree) -> Values:
        values = model.constrain(point["theta"], data)
        derived = model.derived(values, data) if model.derived else {}
        return values | {name: jnp.asarray(value) for name, value in derived.items()}

    found = DrawMap("derived", quantities, {"theta": theta}, model.data)({"theta": theta})
    return model.space.in_order(found) | found


def unconstrained(model: Model, values: Values) -> np.ndarray:
    if missing := [name for name in model.space.names if name not in values]:
        raise InputError(f"The draws of {listing(missing)} were not stored; name them in keep.")
    values = model.space.in_order(values)
    return DrawMap(
        "The supports", lambda _, p, data: model.unconstrain(p, data), values, model.data
    )(values)
