"""Averages over the draws, predictive draws and densities, and DIC."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jbayes.engine.plan import checked_seed, key_data
from jbayes.errors import InputError
from jbayes.inference.mapping import Estimate, of_draw, over_draws
from jbayes.model.data import as_arrays
from jbayes.model.model import Model
from jbayes.numerics.records import Array, Tree, Values
from jbayes.results.draws import Draws

# Results with a number for each observation are computed on evenly thinned draws beyond this size.
MOST_NUMBERS = 2**25


class DIC(NamedTuple):
    dic: float
    mean_deviance: float
    # The effective number of parameters: half the variance of the deviance.
    p_d: float


def part_of(model: Model | None, name: str) -> Callable[..., Any]:
    """One of the model's optional functions, or an error that says how to supply it."""
    if model is None:
        raise InputError("This fit has no model. Pass model= to jb.load or Fit.from_draws.")
    if getattr(model, name) is None:
        raise InputError(f"This needs the model's {name}. Pass {name}= to jb.Model.")
    return getattr(model, name)


def mean_of(array: np.ndarray, groups: np.ndarray) -> Estimate:
    """The mean of each scalar of an array in the layout of `Draws`."""
    columns, shape = Draws({"x": array}, groups).estimates, array.shape[1:-2]
    return Estimate(*(columns[name].reshape(shape)[()] for name in ("mean", "mcse")))


def average(draws: Draws, data: Tree, function: Any, event: bool = False) -> Estimate:
    label = "event" if event else "function"
    results = over_draws(label, of_draw(label, function), draws, data)[0]
    if list(results) != ["value"]:
        raise InputError(f"{label} must return a number or an array; for a dict, use derive.")
    if event and results["value"].dtype != bool:
        raise InputError('event must return True or False, as lambda p: p["a"] > 0 does.')
    return mean_of(results["value"], draws.groups)


def simulation(model: Model | None) -> Callable[[Array, Values, Tree], Values]:
    """The model's `simulate`, returning a dict."""
    simulate = part_of(model, "simulate")

    def named(key: Array, values: Values, data: Tree) -> Values:
        result = simulate(key, values, data)
        entries = result if isinstance(result, Mapping) else {"y": result}
        return {name: jnp.asarray(value) for name, value in entries.items()}

    return named


def predict(draws: Draws, model: Model | None, new: Any, seed: Any) -> dict[str, np.ndarray]:
    function, key = simulation(model), key_data(checked_seed(seed))
    return over_draws("simulate", function, draws, _data(model, new), key, MOST_NUMBERS)[0]


def log_likelihood(draws: Draws, model: Model | None, new: Any = None) -> tuple[np.ndarray, int]:
    """Pointwise values in the layout of `Draws`, and the thinning that they were computed at."""
    function = part_of(model, "log_likelihood")

    def pointwise(key: Array, values: Values, data: Tree) -> Array:
        terms = jnp.asarray(function(values, data))
        if terms.ndim == 0:
            raise InputError("log_likelihood must return one term an observation, not their sum.")
        return terms

    return over_draws("log_likelihood", pointwise, draws, _data(model, new), most=MOST_NUMBERS)


def predictive_density(draws: Draws, model: Model | None, new: Any) -> Estimate:
    return mean_of(np.exp(log_likelihood(draws, model, new)[0]), draws.groups)


def dic(draws: Draws, model: Model | None) -> DIC:
    function = part_of(model, "log_likelihood")
    deviance = over_draws(
        "log_likelihood",
        lambda _, p, data: -2 * jnp.sum(function(p, data)),
        draws,
        _data(model, None),
    )[0]
    mean, p_d = float(deviance.mean()), float(deviance.var(ddof=1) / 2)
    return DIC(mean + p_d, mean, p_d)


def _data(model: Model | None, new: Any) -> Tree:
    assert model is not None
    return model.data if new is None else as_arrays(model.data_for(new), "new")
