"""The marginal likelihood by bridge sampling (Meng and Wong 1996), and Bayes factors."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import jax
import numpy as np
from scipy.special import expit

from jbayes.engine.settings import checked_seed
from jbayes.errors import InputError
from jbayes.inference import flat
from jbayes.inference.fit import Fit
from jbayes.inference.mapping import Estimate, flattened, following
from jbayes.inference.prediction import mean_of, part_of
from jbayes.model.model import Model
from jbayes.numerics.metric import Dense, LowRank, Metric, outer_mean, root_mean_square
from jbayes.samplers import ladder

_FEWEST_DRAWS, _MOST_DRAWS = 1000, 2**16
# What each half of the draws must reach: draws that the proposal could as well have made, and the
# standard error; and how many standard errors the halves may be apart.
_LEAST_OVERLAP, _LARGEST_ERROR, _MOST_DISAGREEMENT = 20, 0.3, 5
# The standard error of tempering's estimate comes from the spread of its chains.
_FEWEST_LADDERS = 8


def evidence(fit: Fit, *, seed: Any = 0) -> Estimate:
    """The log evidence, log p(data), with its standard error.

    It is found by bridge sampling, or for a fit by `Tempering` along its ladder.
    It exists only under a proper prior, so a model of your own must be declared `normalized`.
    An estimate that fails its checks is refused.

    Example:
        >>> import jbayes as jb
        >>> from jax.scipy.stats import norm
        >>> model = jb.Model(lambda p, y: norm.logpdf(p["mu"]) + norm.logpdf(y, p["mu"]),
        ...                  {"mu": jb.real()}, 1.0, normalized=True)
        >>> round(jb.evidence(jb.sample(model, seed=1)).value, 1)  # log N(1 | 0, 2)
        -1.5
    """
    _model(fit).require_evidence()
    return _bridge(fit, seed)


def bayes_factor(first: Fit, second: Fit, *, seed: Any = 0) -> Estimate:
    """The log Bayes factor for the first model against the second, with its standard error.

    The models must be fitted to the same observations. Their priors must be proper, but for a part
    that both share, such as a flat intercept.

    Example:
        >>> import jbayes as jb
        >>> from jax.scipy.stats import norm
        >>> model = jb.Model(lambda p, sd: norm.logpdf(p["mu"], 0, sd) + norm.logpdf(1, p["mu"]),
        ...                  {"mu": jb.real()}, 1.0, normalized=True)
        >>> narrow, wide = (jb.sample(model.with_data(sd), seed=1) for sd in (1.0, 3.0))
        >>> round(jb.bayes_factor(narrow, wide).value, 1)
        0.6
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
    if "betas" in fit.tuning and fit.warned().raw.chains >= _FEWEST_LADDERS:
        counts = {name: total[0] for name, total in fit.raw.counts.items()}
        estimate = Estimate(*ladder.log_evidence(counts, fit.tuning))
        if not estimate.se < _LARGEST_ERROR:
            raise InputError(
                f"The ladder gives the evidence only as {estimate}. Draw more, or add rungs."
            )
        return estimate
    with following(fit.raw):
        return _both_ways(fit, seed, stream)


def _both_ways(fit: Fit, seed: Any, stream: int) -> Estimate:
    """Each half of the draws shapes a normal proposal for the other, and the two must agree."""
    model, draws = _model(fit), fit.warned().raw
    # A mixed model's effects are too many for any proposal, and have a closed-form integral.
    integrated = model.integrated() if hasattr(model, "integrated") else None
    log_density = integrated.log_density if integrated else partial(flat.log_posterior, model)
    if integrated and not integrated.space.names:
        return Estimate(float(log_density(np.zeros((0, 1)))[0]), 0.0)
    most = min(integrated.affordable(_FEWEST_DRAWS) if integrated else math.inf, _MOST_DRAWS)
    draws = draws.thinned(math.ceil(draws.chains * draws.length / max(most, 8 * draws.chains)))
    if draws.length < 2 or draws.length * draws.chains < 200:
        raise InputError("Bridge sampling needs at least 200 draws, and 2 a chain.")
    theta = integrated.points(draws) if integrated else flat.unconstrained(model, flattened(draws))
    generator = np.random.default_rng([stream, *jax.tree.leaves(checked_seed(seed))])
    if model.space.circular:
        theta = model.space.with_radii(theta, generator.normal(size=theta.shape))
    # Halves of one chain are correlated, which would flatter the proposal and bias the estimate.
    halves = np.array_split(theta.reshape(len(theta), -1, draws.chains), 2, 1 + (draws.chains > 1))
    one, other = (_across(a, b, log_density, generator) for a, b in (halves, halves[::-1]))
    error = math.hypot(one.se, other.se)
    if not abs(one.value - other.value) < _MOST_DISAGREEMENT * error + 1e-9:
        _refuse(f"the two halves of the draws give {one} and {other}")
    return Estimate((one.value + other.value) / 2, error / 2)


def _across(
    shaping: np.ndarray,
    held: np.ndarray,
    log_density: Callable[[np.ndarray], np.ndarray],
    generator: np.random.Generator,
) -> Estimate:
    """The bridge between the `held` draws, (size, draw, chain), and a normal fitted to others."""
    chains, (shaping, held) = held.shape[-1], (x.reshape(len(x), -1) for x in (shaping, held))
    mean = shaping.mean(axis=1, keepdims=True)
    metric: Metric = LowRank.diagonal(root_mean_square(shaping - mean))
    log_volume = np.log(metric.variances()).sum() / 2
    if shaping.shape[1] > 10 * len(shaping):
        metric = Dense.from_covariance(outer_mean(shaping - mean))
        log_volume = np.linalg.slogdet(metric.factor)[1]

    def log_ratio(points: np.ndarray) -> np.ndarray:
        squares = (metric.whiten(points - mean) ** 2).sum(0) + len(points) * math.log(2 * math.pi)
        return log_density(points) + squares / 2 + log_volume

    own, fresh = log_ratio(held), log_ratio(mean + metric.color(generator.normal(size=held.shape)))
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
    # Each term is at most 1. Where their sum is small, their spread says nothing of the error.
    if abs(change) > 1e-6 or not from_own.sum() >= _LEAST_OVERLAP:
        _refuse(f"only {from_own.sum():.2g} of {len(own):,} draws overlap with the normal proposal")
    # Frühwirth-Schnatter (2004): each side's relative error, the chains' by their autocorrelation.
    chained = mean_of(from_own.reshape(1, -1, chains), np.arange(chains))
    error = math.hypot(
        chained.se / chained.value, from_fresh.std() / from_fresh.mean() / len(fresh) ** 0.5
    )
    if not error < _LARGEST_ERROR:
        _refuse(f"its standard error is {error:.2g}")
    return Estimate(estimate, error)


def _refuse(reason: str) -> NoReturn:
    raise InputError(
        f"Bridge sampling cannot be trusted here: {reason}. Draw more, or write the model with "
        "fewer parameters, such as with its latent effects integrated out."
    )
