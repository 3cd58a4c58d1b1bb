"""A model's density and transforms at many points of the flat unconstrained space."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.engine.executing.density_checks import differs
from jbayes.errors import InputError, listing
from jbayes.inference.mapping import DrawMap
from jbayes.model.model import Model, require_model
from jbayes.model.target import Target
from jbayes.numerics.devices import able_to, on_cpu
from jbayes.numerics.programs import compiled, precision, to_host
from jbayes.numerics.records import Array, Tree, Values
from jbayes.numerics.threads import cores, in_parallel

# Larger arrays leave the cache, and are mapped into memory afresh at each call.
_BATCH_ENTRIES, _NARROWEST, _BATCHES_A_CALL = 2**19, 4, 32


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


def in_batches(model: Model, theta: np.ndarray) -> np.ndarray:
    """`log_posterior` in float64 on the default device. With many rows a CPU is faster this way."""
    if not on_cpu(device := able_to(np.float64)):
        return log_posterior(model, theta)
    with precision(np.float64):
        return np.fmax(
            log_densities(jax.device_put(model.target(), device), theta, device), -np.inf
        )


def log_densities(target: Target, theta: np.ndarray, device: Any) -> np.ndarray:
    """For points (size, count), on all cores. A CPU uses lanes where they prove right."""
    count, in_lanes = theta.shape[1], target.replace(in_lanes=on_cpu(device))
    width = min(2 ** int(np.log2(np.clip(_BATCH_ENTRIES / target.work, _NARROWEST, 1024))), count)
    each = width * min(math.ceil(count / width / cores()), _BATCHES_A_CALL)

    def call(first: int) -> np.ndarray:
        points = theta.take(range(first, first + each), 1, mode="clip")
        batches = np.ascontiguousarray(points.reshape(len(theta), -1, width).swapaxes(0, 1))
        for args in (in_lanes, batches), (target, batches):
            values, doubtful = to_host(compiled(_checked, args, device=device)(*args))
            if not doubtful:
                break
        return values

    return np.concatenate(in_parallel(call, range(0, count, each)))[:count]


def _checked(target: Target, batches: Array) -> tuple[Array, Array]:
    """The log densities, and whether the first differs from the plain one."""
    values, first = jax.lax.map(target.log_density, batches).ravel(), batches[0, :, 0]
    return values, target.in_lanes and differs(values[0], target.one_log_density(first, {}))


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
