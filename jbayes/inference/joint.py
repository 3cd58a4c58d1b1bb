"""Joint draws of parameters from their prior, and of data given them."""

import jax
import numpy as np

from jbayes.errors import InputError, listing
from jbayes.inference.mapping import DrawMap
from jbayes.inference.prediction import part_of, simulation
from jbayes.model import checks
from jbayes.model.model import Model
from jbayes.numerics import bits
from jbayes.numerics.records import Key, Tree, Values


def prior_draws(model: Model, count: int, seed: np.ndarray) -> Values:
    """Parameters, derived quantities and simulated data, with draws last."""
    part_of(model, "sample_prior")
    nothing = {"": np.zeros(count)}
    whole = DrawMap("The model", lambda key, _, x: model.joint_prior(key, x), nothing, model.data)
    if whole.size:
        return _finite(whole(nothing, seed))
    parameters, observations = joint_draws(model, count, seed)
    if clashes := set(parameters) & set(observations):
        raise InputError(f"simulate returns {listing(clashes)}, which is also a parameter.")
    values = {**model.space.in_order(parameters), **observations}
    if (derived := model.derived) is not None:
        found = DrawMap("derived", lambda _, p, data: derived(p, data), parameters, model.data)
        values |= {name: x for name, x in found(parameters).items() if name not in values}
    return values


def joint_draws(model: Model, count: int, seed: np.ndarray) -> tuple[Values, Values]:
    """Parameters and simulated entries of the data, with draws last."""
    sample_prior = part_of(model, "sample_prior")
    simulate = simulation(model) if model.simulate else lambda *_: {}

    def draw(key: Key, _: Values, data: Tree) -> tuple[Values, Values]:
        first, second = bits.split(key)
        values = checks.new_values("sample_prior", sample_prior(first, data), model.space)
        return values, simulate(second, values, data)

    nothing = {"": np.zeros(count)}
    return _finite(DrawMap("sample_prior or simulate", draw, nothing, model.data)(nothing, seed))


def _finite(drawn: Tree) -> Tree:
    if not all(np.isfinite(array).all() for array in jax.tree.leaves(drawn)):
        raise InputError("Some draws from the prior are NaN or infinite. Use a narrower prior.")
    return drawn
