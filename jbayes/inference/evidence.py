"""The marginal likelihood by bridge sampling (Meng and Wong 1996), and Bayes factors."""

import math
import warnings
from typing import Any

import jax
import numpy as np
from scipy.special import expit

from jbayes.engine.plan import checked_seed
from jbayes.errors import ConvergenceWarning, InputError
from jbayes.inference import flat
from jbayes.inference.fit import Fit
from jbayes.inference.mapping import Estimate, flattened
from jbayes.inference.prediction import mean_of, part_of
from jbayes.model.model import Model
from jbayes.numerics.metric import Dense, LowRank, Metric, outer_mean, root_mean_square

_MOST_DRAWS = 2**17
_LARGEST_ERROR = 0.3


def evidence(fit: Fit, *, seed: Any = 0) -> Estimate:
    """The log evidence, log p(data), with its standard error.

    It exists only under a proper prior, so a model of your own must be declared `normalized`.
    """
    _model(fit).require_evidence()
    return _bridge(fit, seed)


def bayes_factor(first: Fit, second: Fit, *, seed: Any = 0) -> Estimate:
    """The log Bayes factor for the first model against the second, with its standard error.

    The models must be fitted to the same observations. Their priors must be proper, but for a part
    that both share, such as a flat intercept.
    """
    _model(first).require_comparable(_model(second))
    one, other = _bridge(first, seed), _bridge(second, seed, stream=1)
    return Estimate(one.value - other.value, math.hypot(one.se, other.se))


def _model(fit: Fit) -> Model:
    if not isinstance(fit, Fit):
        raise InputError(f"fit must be the result of jb.sample, not a {type(fit).__name__}.")
    part_of(fit.model, "log_density")
    assert fit.model is not None
    flat.require_smooth(fit.model, "Bridge sampling")
    return fit.model


def _bridge(fit: Fit, seed: Any, stream: int = 0) -> Estimate:
    """Early draws shape a normal proposal; late draws and fresh proposals build the bridge."""
    model, draws = _model(fit), fit.warned().raw
    draws = draws.thinned(
        math.ceil(draws.chains * draws.length / max(_MOST_DRAWS, 20 * draws.chains))
    )
    if draws.length < 2 or draws.length * draws.chains < 200:
        raise InputError("Bridge sampling needs at least 200 draws, and 2 a chain.")
    theta = flat.unconstrained(model, flattened(draws))
    early, late = np.split(theta, [draws.length // 2 * draws.chains], axis=1)
    mean = early.mean(axis=1, keepdims=True)
    metric: Metric = LowRank.diagonal(root_mean_square(early - mean))
    log_volume = np.log(metric.variances()).sum() / 2
    if early.shape[1] > 10 * len(early):
        metric = Dense.from_covariance(outer_mean(early - mean))
        log_volume = np.linalg.slogdet(metric.factor)[1]
    noise = np.random.default_rng([stream, *jax.tree.leaves(checked_seed(seed))]).normal(
        size=late.shape
    )

    def log_ratio(points: np.ndarray) -> np.ndarray:
        squares = (metric.whiten(points - mean) ** 2).sum(0) + len(points) * math.log(2 * math.pi)
        return flat.log_posterior(model, points) + squares / 2 + log_volume

    own, fresh = log_ratio(late), log_ratio(mean + metric.color(noise))
    if not np.isfinite(own).all():
        raise InputError(
            "The log density is not finite at some draws, so they are not this model's."
        )
    estimate = float(np.median(own))
    for _ in range(1000):
        from_own, from_fresh = expit(estimate - own), expit(fresh - estimate)
        with np.errstate(divide="ignore"):
            change = float(np.log(from_fresh.mean() / from_own.mean()).clip(-50, 50))
        estimate += change
        if abs(change) < 1e-10:
            break
    # Frühwirth-Schnatter (2004): each side's relative error, the chains' by their autocorrelation.
    chained = mean_of(from_own.reshape(1, -1, draws.chains), draws.groups)
    error = math.hypot(
        chained.se / chained.value, from_fresh.std() / from_fresh.mean() / len(fresh) ** 0.5
    )
    if not error < _LARGEST_ERROR or abs(change) > 1e-6:
        message = (
            "The posterior is too far from normal for these draws to give its evidence; draw more."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return Estimate(estimate, error)
