"""The log likelihood at each draw: pointwise for LOO, for new rows, and summed for DIC."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jbayes.errors import InputError, known_names
from jbayes.inference.mapping import Estimate, over_draws
from jbayes.inference.prediction import (
    Names,
    listed,
    mean_of,
    one_draw,
    over_new,
    over_rows,
    part_of,
    to_redraw,
)
from jbayes.model.model import Model
from jbayes.model.sited import Sited
from jbayes.numerics.records import Array, Key, Tree, Values
from jbayes.results.draws import Draws


class DIC(NamedTuple):
    dic: float
    mean_deviance: float
    # The effective number of parameters: half the variance of the deviance.
    p_d: float


def log_likelihood(draws: Draws, model: Model | None, new: Any = None) -> tuple[np.ndarray, int]:
    """Pointwise values in the layout of `Draws`, and the thinning that they were computed at."""
    function = part_of(model, "log_likelihood")

    def pointwise(key: Key, values: Values, data: Tree) -> Array:
        terms = jnp.asarray(function(values, data))
        if terms.ndim == 0:
            raise InputError("log_likelihood must return one term an observation, not their sum.")
        return terms

    return over_rows("log_likelihood", pointwise, draws, model, new)


def held_out_log_likelihood(
    draws: Draws, model: Model | None, var_name: Names = None
) -> tuple[np.ndarray, int]:
    """The terms for LOO: the model's own, with effects integrated out, where it has such."""
    if isinstance(model, Sited):
        return _over_fitted(model.likelihood_of(var_name, pooled=False), draws, model)
    _require_only_term(var_name)
    own = getattr(model, "held_out_log_likelihood", None)
    return own(draws) if own else log_likelihood(draws, model)


def named_log_likelihoods(draws: Draws, model: Model | None) -> tuple[dict[str, np.ndarray], int]:
    """The same for ArviZ, with a name for each site's terms."""
    if isinstance(model, Sited) and (function := model.site_likelihoods()):
        return _over_fitted(function, draws, model)
    pointwise, step = held_out_log_likelihood(draws, model)
    return {"y": pointwise}, step


def has_log_likelihood(model: Model | None) -> bool:
    if isinstance(model, Sited):
        return model.site_likelihoods() is not None
    return model is not None and model.log_likelihood is not None


def with_distinct_tails(pointwise: np.ndarray) -> np.ndarray:
    """Breaks ties in the tenth digit where a row's lowest terms are all equal, as a constant's are.

    The importance ratios of such a row are bounded, but ArviZ cannot fit a Pareto tail to them.
    """
    lowest, count = pointwise.min((-2, -1), keepdims=True), int(np.prod(pointwise.shape[-2:]))
    tied = (pointwise == lowest).sum((-2, -1), keepdims=True) >= min(count**0.5, count / 5)
    if not (tied := tied & np.isfinite(lowest)).any():
        return pointwise
    steps = np.linspace(0, 1e-10, count).reshape(pointwise.shape[-2:])
    return pointwise + np.where(tied, 1 + abs(lowest), 0) * steps


def predictive_density(
    draws: Draws, model: Model | None, new: Any, redraw: Names = None, var_name: Names = None
) -> Estimate:
    redraw = to_redraw(model, redraw)
    if isinstance(model, Sited):
        mapped = model.density_of(one_draw(draws, model), new, redraw, var_name)
        terms = over_new("The model", mapped, draws, model)[0]
        return mean_of(np.exp(terms), draws.groups)
    _require_only_term(var_name)
    part_of(model, "log_likelihood")
    assert model is not None
    data = model.data_for(new)
    for name, fitted in model.observed().items():
        inherited = data[name] is fitted and name not in new
        if inherited or data[name] is None or np.isnan(data[name]).all():
            raise InputError(
                f"new must hold the observations whose density is wanted; {name} is absent."
            )
    return mean_of(np.exp(log_likelihood(draws, model, new)[0]), draws.groups)


def dic(draws: Draws, model: Model | None, var_name: Names = None) -> DIC:
    if isinstance(model, Sited):
        function = model.likelihood_of(var_name, pooled=True)
    else:
        _require_only_term(var_name)
        if own := getattr(model, "deviance_information", lambda _: None)(draws):
            return own
        function = part_of(model, "log_likelihood")
    deviance = over_draws(
        "log_likelihood",
        lambda _, p, data: -2 * jnp.sum(function(p, data)),
        draws,
        model and model.data,
    )[0]
    mean, p_d = float(deviance.mean()), float(deviance.var(ddof=1) / 2)
    return DIC(mean + p_d, mean, p_d)


def _require_only_term(var_name: Names) -> None:
    known_names("var_name", listed(var_name), ["y"])


def _over_fitted(function: Any, draws: Draws, model: Any) -> tuple[Tree, int]:
    return over_rows("log_likelihood", lambda _, p, data: function(p, data), draws, model, None)
