"""`average`: Bayesian model averaging over the terms of a regression."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from jbayes import priors
from jbayes.engine.settings import Seed
from jbayes.errors import (
    InputError,
    known_names,
    listing,
    number_between,
    warn_unconverged,
    whole_number,
)
from jbayes.inputs.annotations import Table
from jbayes.inputs.collinearity import require_full_rank
from jbayes.inputs.formulas import INTERCEPT, Design
from jbayes.models.averaging.enumeration import enumerate_models, trunk_depth
from jbayes.models.averaging.result import Average, Scale
from jbayes.models.averaging.scores import LEAST_UNEXPLAINED, score_of
from jbayes.models.averaging.search import search_models
from jbayes.models.averaging.space import ModelSpace
from jbayes.models.linear import arrays, reduction
from jbayes.numerics.least_squares import triangle

MOST_COLUMNS = 1000
_ENUMERATED_TERMS = 27
_BEST_MODELS = 500
_PRIORS = priors.G | priors.ZellnerSiow | priors.HyperG | priors.EmpiricalBayesG


def average(
    formula: str | ArrayLike,
    data: Table | ArrayLike,
    *,
    prior: priors.Zellner | None = None,
    model_prior: str | float | tuple[float, float] = "beta-binomial",
    always: str | Sequence[str] = (),
    method: str = "auto",
    missing: str = "error",
    seed: Seed = None,
    chains: int = 64,
    tolerance: float = 0.002,
    max_time: float = 600,
    device: str | jax.Device | Sequence[jax.Device] | None = None,
    progress: bool | None = None,
) -> Average:
    """Bayesian model averaging of a linear regression, over every subset of its terms.

    The slopes of each model have a g-prior or a mixture of g-priors (Liang et al. 2008). A factor's
    columns enter together. Models with collinear columns get no weight.

    Args:
        formula: Such as "y ~ a + b + c"; or the matrix X, (row, column), to which an intercept is added.
        data: A data frame or a dict of columns; or the response y, (row,).
        prior: `ZellnerSiow()`, the default, `G`, `HyperG`, `HyperGOverN` or `EmpiricalBayesG`.
        model_prior: "beta-binomial", under which each number of terms is as likely as any other;
            "uniform" over models; the probability that a term is included; or the (a, b) of a beta
                prior on that probability.
        always: Terms that every model includes. Like the intercept, they have a flat prior.
        method: "enumerate", "mcmc", or "auto", which enumerates up to 27 terms.
        missing: "drop" leaves out the rows that lack a predictor; by default they are an error.
        seed: For MCMC, as are the arguments below.
        chains: At least 16, since their spread gives the Monte Carlo error.
        tolerance: The Monte Carlo error of each inclusion probability at which the run stops.
        max_time: Seconds after which it stops regardless.
        device: As for `jb.sample`.
        progress: As for `jb.sample`.

    Example:
        >>> import jbayes as jb
        >>> table = {"a": range(8), "b": [1, 0] * 4, "y": [0.3, 0.9, 2.2, 3.4, 3.8, 5.1, 6.3, 6.8]}
        >>> result = jb.average("y ~ a + b", table)
        >>> result.inclusion.round(2).to_dict()
        {'a': 1.0, 'b': 0.12}
        >>> result.best(1)["terms"].tolist()
        [('a',)]
    """
    known_names("method", [method], ("auto", "enumerate", "mcmc"))
    prior = priors.ZellnerSiow() if prior is None else prior
    if (
        not isinstance(prior, _PRIORS)
        or prior.intercept
        or prior.precision
        or np.asarray(prior.mean).any()
    ):
        raise InputError(
            "prior must be G, ZellnerSiow, HyperG, HyperGOverN or EmpiricalBayesG from jb.priors, "
            f"with no mean, intercept or precision, not {prior!r}."
        )
    design = arrays.design_of(formula, data, None, missing)
    held = [always] if isinstance(always, str) else list(always)
    known_names("always", held, design.terms)
    # Terms with many columns come first, where the tree of models has few nodes.
    terms = [term for term in design.terms if term not in (INTERCEPT, *held)]
    terms.sort(key=lambda term: -len(design.terms[term]))
    if not terms or len(design.labels) > MOST_COLUMNS:
        raise InputError(
            f"Averaging needs a term that is not always in, and at most {MOST_COLUMNS:,} columns; "
            f"there are {len(terms):,} and {len(design.labels):,}."
        )
    log_prior, wording = _model_prior(model_prior, len(terms))
    space, scale = _standardised(design, terms, prior, log_prior)
    feasible = trunk_depth(space.widths) is not None
    if method == "enumerate" and not feasible:
        raise InputError(f'2^{len(terms)} models are too many to enumerate. Use method="mcmc".')
    if method == "enumerate" or (method == "auto" and feasible and len(terms) <= _ENUMERATED_TERMS):
        found = enumerate_models(space, _BEST_MODELS)
    else:
        limits = number_between("tolerance", tolerance, 0, 1), number_between("max_time", max_time)
        settings: dict[str, Any] = {"seed": seed, "device": device, "progress": progress}
        settings["chains"] = whole_number("chains", chains, 16)
        found = search_models(space, terms, _BEST_MODELS, *limits, **settings)
    perfect = next(space.solved(found.best[:1])).unexplained[0] < 10 * LEAST_UNEXPLAINED
    if perfect and not isinstance(prior, priors.G):
        raise InputError(
            f"{design.response} is fitted perfectly by {listing(np.array(terms)[found.best[0]])}, "
            "so the posterior is improper. Check that it is not computed from the predictors."
        )
    if found.problems:
        message = " ".join(["The search has not converged.", *found.problems])
        warn_unconverged(message)
    return Average(design, terms, space, scale, found, wording)


def _model_prior(given: str | float | tuple[float, float], terms: int) -> tuple[np.ndarray, str]:
    size = np.arange(terms + 1)
    if isinstance(given, str):
        known_names("model_prior", [given], ("uniform", "beta-binomial"))
        given = 0.5 if given == "uniform" else (1, 1)
    if isinstance(given, tuple | list) and len(given) == 2:
        a, b = (number_between("Each part of model_prior", part) for part in given)
        logs = special.betaln(a + size, b + terms - size) - special.betaln(a, b)
        return logs, f"each term is in with a probability that is Beta({a:g}, {b:g})"
    chance = number_between("model_prior", given, 0, 1)
    logs = size * np.log(chance) + (terms - size) * np.log1p(-chance)
    return logs, f"each term is in with probability {chance:g}"


def _standardised(
    design: Design, terms: list[str], prior: priors.Zellner, log_prior: np.ndarray
) -> tuple[ModelSpace, Scale]:
    seen = ~np.isnan(design.y)
    X, y = (design.X, design.y) if seen.all() else (design.X[seen], design.y[seen])
    free = [column for term in terms for column in design.terms[term]]
    held = sorted(set(range(X.shape[1])) - set(free))
    count, df = len(held), len(y) - len(held)
    if df < 2:
        raise InputError(f"Too few rows: averaging needs at least {count + 2}, and has {len(y)}.")
    joint = triangle(reduction.joint_triangle(X, y, design.has_intercept)[:, [*held, *free, -1]])
    require_full_rank(
        joint[:count, :count], [design.labels[column] for column in held], may_drop=False
    )
    if reduction.fits_perfectly(joint[:, :count], joint[:, -1]):
        raise InputError(f"The terms that are always in fit {design.response} perfectly.")
    lengths = np.linalg.norm(joint[count:, count:], axis=0)
    # A column in the span of the terms in `always` becomes 0, and so collinear in any model.
    lengths[:-1][lengths[:-1] <= 1e-13 * np.linalg.norm(joint[:, count:-1], axis=0)] = np.inf
    unit = joint[count:, count:] / lengths
    score = score_of(prior, len(y), df, min(len(free), df - 1), unit[-1, -1] ** 2)
    widths = tuple(len(design.terms[term]) for term in terms)
    space = ModelSpace(unit.T @ unit, widths, score, log_prior)
    return space, Scale.of(joint, held, free, lengths)
