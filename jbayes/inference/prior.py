"""Draws from the prior and from the prior predictive distribution."""

from jbayes.engine.settings import Seed, checked_seed, key_data
from jbayes.errors import whole_number
from jbayes.inference.fit import Fit
from jbayes.inference.joint import prior_draws
from jbayes.model.model import Model


def prior_predictive(model: Model, draws: int = 1000, *, seed: Seed = None) -> Fit:
    """Independent draws of the parameters from their prior, with derived quantities and simulated data.

    It needs the model's `sample_prior`. Without `simulate` it returns the parameters alone.
    """
    count, key = whole_number("draws", draws), key_data(checked_seed(seed))
    return Fit.of_independent(prior_draws(model, count, key), model, "draws from the prior")
