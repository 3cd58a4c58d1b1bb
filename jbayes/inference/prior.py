"""Draws from the prior and from the prior predictive distribution."""

from jbayes.engine.settings import Seed, checked_seed, key_data
from jbayes.errors import whole_number
from jbayes.inference.fit import Fit
from jbayes.inference.joint import prior_draws
from jbayes.model.model import Model


def prior_predictive(model: Model, draws: int = 1000, *, seed: Seed = None) -> Fit:
    """Independent draws of the parameters from their prior, and of data given them, as a `Fit`.

    Args:
        model: A model with a proper prior. A `jb.Model` needs `sample_prior`, and without
            `simulate` gives the parameters and derived quantities alone.
        draws: How many. Each quantity is (1, draws, *shape).
        seed: An int or a JAX key.

    Example:
        >>> import jbayes as jb
        >>> model = jb.models.dose_response(jb.datasets.beetles())
        >>> jb.prior_predictive(model, 100, seed=1).draws["killed"].shape
        (1, 100, 8)
    """
    count, key = whole_number("draws", draws), key_data(checked_seed(seed))
    return Fit.of_independent(prior_draws(model, count, key), model, "draws from the prior")
