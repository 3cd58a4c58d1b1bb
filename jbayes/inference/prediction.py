"""Averages over the draws, and predictive draws for the fitted rows or for new ones."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.engine.settings import Seed, checked_seed, key_data
from jbayes.errors import InputError, known_names
from jbayes.inference.mapping import DrawMap, Estimate, of_draw, over_draws
from jbayes.model.data import as_arrays, cast
from jbayes.model.indices import out_of_bounds
from jbayes.model.model import Model, require_model
from jbayes.model.sited import Mapped, Sited
from jbayes.numerics.records import Array, Key, Numeric, Tree, Values
from jbayes.results.draws import Draws

if TYPE_CHECKING:
    import pandas as pd

# Results with a number for each observation are computed on evenly thinned draws beyond this size.
MOST_NUMBERS = 2**25

Names = str | Sequence[str] | None
# Rows to predict for: a table, or what `Model.data` holds.
NewData: TypeAlias = "pd.DataFrame | Mapping[str, object] | Sequence[object] | Array"
# `function(p)` or `function(p, data)`, for one draw.
OfDraw: TypeAlias = (
    Callable[[Values], Numeric | Values] | Callable[[Values, Tree], Numeric | Values]
)


def part_of(model: Model | None, name: str) -> Callable[..., Any]:
    """One of the model's optional functions, or an error that says how to supply it."""
    if model is None:
        raise InputError("This fit has no model. Pass model= to jb.load or Fit.from_draws.")
    require_model(model)
    if name == "sample_prior" and model.sample_prior is None and isinstance(model.normalized, str):
        raise InputError(f"An improper prior ({model.normalized}) has no draws. Use a proper one.")
    if getattr(model, name) is None and isinstance(model, Sited):
        raise InputError("This needs observations, and no variable of the model is observed.")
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


def simulation(model: Any, new_rows: bool = False) -> Callable[[Array, Values, Tree], Values]:
    """The model's `simulate`, returning a dict."""
    simulate = part_of(model, "simulate")

    def named(key: Key, values: Values, data: Tree) -> Values:
        result = (model.predictive if new_rows else simulate)(key, values, data)
        entries = result if isinstance(result, Mapping) else {"y": result}
        return {name: jnp.asarray(value) for name, value in entries.items()}

    return named


def predict(
    draws: Draws, model: Model | None, new: Any, seed: Seed, redraw: Names = None
) -> dict[str, np.ndarray]:
    key, redraw = key_data(checked_seed(seed)), to_redraw(model, redraw)
    if isinstance(model, Sited):
        draw = one_draw(draws, model)
        if new is not None or redraw:
            mapped = model.predictor(draw, {} if new is None else new, redraw)
            return over_new("The model", mapped, draws, model, key)[0]
    return over_rows("simulate", simulation(model, new is not None), draws, model, new, key)[0]


def predict_as(
    draws: Draws, model: Any, new: Any, seed: Seed, redraw: Names, of: str, groups: Any
) -> tuple[dict[str, np.ndarray], dict, dict]:
    """`predict` with all its choices. Also returns the dims and coords of the result."""
    known_names("of", [of], ("record", "mean", "link"))
    if hasattr(model, "predictions") and not to_redraw(model, redraw):
        return model.predictions(draws, new, of, groups, key_data(checked_seed(seed)))
    if of != "record" or not (isinstance(groups, str) and groups == "given"):
        raise InputError("of= and groups= are for a model with a formula.")
    values = predict(draws, model, new, seed, redraw)
    axes = model.data_dims | model.dims if new is None else {}
    dims = {n: axes[n] for n, x in values.items() if len(axes.get(n, ())) == x.ndim - 3 > 0}
    return values, dims, model.coords if dims else {}


def listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else [] if names is None else list(names)


def to_redraw(model: Model | None, redraw: Names) -> list[str]:
    if (names := listed(redraw)) and model is not None and not isinstance(model, Sited):
        raise InputError(
            "redraw is for a NumPyro or PyMC model. A built-in model draws the effect of any group "
            "with a new label and takes groups=, and in a jb.Model simulate decides what is drawn."
        )
    return names


def one_draw(draws: Draws, model: Any) -> dict[str, np.ndarray]:
    if lacking := [name for name in model.latent_names if name not in draws.values]:
        raise InputError(
            f"This needs the draws of {lacking[0]}. Sample again, and name it in keep."
        )
    first = {name: np.asarray(draws.values[name][0, ..., 0, 0]) for name in model.latent_names}
    return cast(first, np.float64)


def over_rows(
    label: str, function: Any, draws: Draws, model: Any, new: Any, key: np.ndarray | None = None
) -> tuple[Tree, int]:
    """`over_draws` for the model's data, or for `new` after some checks."""
    if new is None:
        return over_draws(label, function, draws, model.data, key, MOST_NUMBERS)
    mapped = Mapped(function, as_arrays(model.data_for(new), "new"))
    return over_new(label, mapped, draws, model, key)


def over_new(
    label: str, new: Mapped, draws: Draws, model: Any, key: np.ndarray | None = None
) -> tuple[Tree, int]:
    def check(mapped: DrawMap) -> None:
        alone = jax.tree.map(lambda leaf: leaf[None], mapped.data)
        if model.checks_indices and (
            faults := out_of_bounds(label, mapped.traced, alone, new.codes)
        ):
            raise InputError(faults[0])
        read = [n for n, is_read in mapped.traced.program.reads()[1].items() if is_read]
        if model.derived and set(read) - set(model.latent_names):
            _require_unchanged(label, read, draws, model, mapped.data)

    return over_draws(label, new.function, draws, new.data, key, MOST_NUMBERS, check)


def _require_unchanged(label: str, names: list[str], draws: Draws, model: Any, data: Tree) -> None:
    """Refuse a derived quantity that new rows would change: its fitted or its new value may be meant."""
    one = {name: jnp.asarray(array[0, ..., 0, 0]) for name, array in draws.values.items()}
    fitted, fresh = (model.derived(one, jax.device_put(each)) for each in (model.data, data))
    for name in set(names) & set(fitted):
        if not np.array_equal(fitted[name], fresh[name], equal_nan=True):
            raise InputError(
                f"{label} reads the derived {name}, which new would change. If it should change, "
                f"compute it in {label}. If not, derive it from entries of data that stay."
            )
