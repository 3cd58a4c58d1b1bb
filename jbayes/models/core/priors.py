"""The priors of a model as entries of its data: those that were given, and defaults for the rest.

A default follows the response, so that no change of its unit or origin changes the answer.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jbayes.errors import InputError, listing, number_between
from jbayes.model.scale_priors import HalfT, ScalePrior, scale_prior
from jbayes.models.builtin import numbers
from jbayes.models.core.records import within
from jbayes.models.core.specification import Specification
from jbayes.models.equations.henderson import Coordinates
from jbayes.models.families.continuous import INCOMPLETE, LOWEST_NU, Student
from jbayes.models.families.ordinal import CutpointPrior, Ordinal
from jbayes.models.families.times import Weibull
from jbayes.models.predictor import coefficients
from jbayes.models.predictor.coefficients import DEGREES, SPREAD, JointNormal, JointT
from jbayes.models.predictor.term_priors import Built
from jbayes.models.predictor.terms import FixedTerm, by_coefficient, rows_of
from jbayes.numerics.records import Array, Tree

# The entries that `with_data` holds fixed if they are passed. "terms" has the priors of the sds.
ENTRIES = ("beta_prior", "sigma_prior", "nu_prior", "cutpoint_prior", "marker_prior", "terms")
NU_PRIOR = (2, 0.1)


class FlatScale(ScalePrior):
    def log_density(self, sd: Array) -> Array:
        return jnp.zeros_like(sd)

    log_kernel = log_density

    def in_units_of(self, unit: float) -> ScalePrior:
        return self

    def __str__(self) -> str:
        return "flat"


def summaries(spec: Specification, data: Tree, may_lack_categories: bool) -> dict[str, Any]:
    """Summaries of the response that priors and samplers use. An uninformative one is refused."""
    family = spec.family
    if isinstance(family, Ordinal):
        totals = family.totals(data)
        if not (totals.all() or may_lack_categories):
            empty = np.array(spec.response.category_labels())[totals == 0]
            raise InputError(
                f"{spec.design.response} has no record in the category {listing(empty)}, so the data "
                "cannot place its cut-points. List the categories that occur in categories=."
            )
        totals = np.where(totals > 0, totals, 0.5)
        return {"cumulative": np.cumsum(totals)[:-1] / totals.sum()}
    return _least_squares(spec, data) if family.precision_weights else {}


def entries(spec: Specification, built: Sequence[Built], data: Tree) -> tuple[dict[str, Any], dict]:
    """The priors as entries of `data`, and a description of the prior of beta."""
    family, scale = spec.family, response_scale(spec, data)
    level = _level(data)
    prior, spread, words = _beta(spec, data, level, scale)
    terms = []
    for term, _, _, sizes, _ in built:
        if isinstance(term, FixedTerm):
            term = term.replace(level=level, spread=spread)
        terms.append(
            term if sizes is None else term.replace(priors=tuple(map(HalfT, scale / sizes)))
        )
    found = {"beta_prior": prior, "terms": tuple(terms), "sigma_prior": _sigma(spec, data, scale)}
    if isinstance(family, Student) and "nu" not in spec.known:
        found["nu_prior"] = nu_prior("priors['nu']", spec.priors.get("nu", NU_PRIOR))
    if isinstance(family, Ordinal):
        found["cutpoint_prior"] = _cutpoints(spec, data, spread or SPREAD)
    return found, words


def nu_prior(name: str, given: Any) -> np.ndarray:
    """The shape and rate of the gamma prior of nu − 1."""
    pair = (given.shape, given.rate) if hasattr(given, "rate") else given
    return np.array([number_between(name, value) for value in numbers(name, pair, 2)])


def response_scale(spec: Specification, data: Tree) -> float:
    """The scale of the default priors of the sds, on the scale of the predictor."""
    family, rows = spec.family, rows_of(data)
    if family.precision_weights and spec.options.mean is None and spec.labels:
        return family.unit(data)
    if family.precision_weights:
        rest = data["y"] - data.get("offset", 0) - rows.X @ data["known"]["beta"]
        return float(np.sqrt(np.mean(rest[family.repeats(data) > 0] ** 2)))
    repeats, spreads = family.repeats(data), [family.unit(data)]
    for level in (x for own in rows.levels[: len(spec.groupings)] for x in by_coefficient(own).T):
        records = np.bincount(level, repeats)
        offsets = np.bincount(level, repeats * data.get("offset", 0))[records > 0]
        crude = family.typical(data, level)[records > 0] - offsets / records[records > 0]
        spreads.append(float(crude.std()))
    return max(spreads)


def _level(data: Tree) -> float:
    """A typical value of the predictor without its offset."""
    repeats = data["family"].repeats(data)
    overall = data["family"].typical(data, np.zeros(len(repeats), int))[0]
    return float(
        overall - np.average(data["offset"], weights=repeats) if "offset" in data else overall
    )


def _least_squares(spec: Specification, data: Tree) -> dict[str, Any]:
    rows, repeats = rows_of(data), spec.family.repeats(data)
    y, X, count = data["y"] - data.get("offset", 0), rows.X, repeats.sum()
    size = np.linalg.norm(y * np.sqrt(data.get("weights", 1)))
    if "beta" in data["known"]:
        y, X = y - X @ data["known"]["beta"], X[:, :0]
    if factor := spec.design.large_factor:
        both = within(np.column_stack([X, y]), rows.levels[-1], data.get("weights", repeats))
        X, y, count = both[:, :-1], both[:, -1], count - len(factor.levels)
    if "weights" in data:
        X, y = X * np.sqrt(data["weights"])[:, None], y * np.sqrt(data["weights"])
    coordinates = Coordinates.of(X, y)
    misfit = np.linalg.norm(y - X @ coordinates.centre)
    unknown = "sigma" not in spec.known or any(
        f"sd_{g.name}" not in spec.known for g in spec.groupings
    )
    if unknown and (misfit <= 1e-13 * size or response_scale(spec, data) == 0):
        raise InputError(
            f"{spec.design.response} does not vary beyond what the fixed effects explain."
        )
    if isinstance(spec.family, Student) and not spec.groupings and "residual" not in spec.priors:
        ties = np.unique(data["y"][repeats > 0], return_counts=True)[1].max()
        if unknown and (count - ties) * spec.known.get("nu", LOWEST_NU) <= ties - X.shape[1] - 1:
            raise InputError(
                f"{ties:,} of the responses are equal. t errors can fit those exactly, which makes "
                "the posterior of sigma improper. Fix a larger nu, or give the residual an "
                "InverseGamma prior."
            )
    return {"coordinates": coordinates, "misfit": misfit / math.sqrt(max(count - X.shape[1], 1))}


def _sigma(spec: Specification, data: Tree, scale: float) -> ScalePrior | None:
    family, given = spec.family, spec.priors.get("residual")
    if not family.has_sigma or "sigma" in spec.known:
        return None
    if given is not None:
        name = "priors['residual']" if spec.options.sigma_prior is None else "sigma_prior"
        return FlatScale() if coefficients.is_flat(given) else scale_prior(name, given)
    if not family.precision_weights:
        return HalfT(2 if isinstance(family, Weibull) else 1)
    if "weights" not in data:
        return HalfT(scale)
    weights, y = data["weights"], data["y"] - data.get("offset", 0)
    squares = weights @ (y - np.average(y, weights=weights)) ** 2 / np.count_nonzero(weights)
    return HalfT(max(math.sqrt(squares), float(data["misfit"])))


def _beta(
    spec: Specification, data: Tree, level: float, scale: float
) -> tuple[Any, float | None, dict[str, str]]:
    """The prior of beta, its scale if it is the default, and its description."""
    family, given, labels = spec.family, spec.beta_prior, spec.column_labels
    if spec.options.mean is not None:
        return None, None, {}
    if given is None and family.precision_weights and not INCOMPLETE & set(data):
        given = "flat"
    if coefficients.is_flat(given) and family.precision_weights and "truncated" in data:
        raise InputError(
            "With a truncated response, a flat prior of beta can give an improper posterior. Leave "
            "the prior out, or give a proper one."
        )
    if not coefficients.is_automatic(given):
        prior: Any = (
            coefficients.given_prior(spec.beta_argument, given, labels, spec.terms)
            if labels
            else None
        )
        return prior, None, coefficients.described("beta", prior, labels) if spec.labels else {}
    X, repeats, first = rows_of(data).X, family.repeats(data), int(spec.hides_intercept)
    first |= family.has_location
    X = np.column_stack([np.ones(len(X)), X]) if first else X
    if not X.shape[1]:
        return None, None, {}
    axes, spread = coefficients.axes_of(X, repeats, level), SPREAD
    if (working := family.working(data)) is None:
        spread *= 2 * scale
    elif given is None:
        spread = coefficients.default_scale(axes, X, data.get("offset", 0), working)
    own = slice(first, None)
    law, name = (
        (JointT, f"Student t with {DEGREES:g} df") if given is None else (JointNormal, "Normal")
    )
    prior = law(axes.mean[own], axes.root[own, own] * spread, axes.inverse[own, own] / spread)
    centre = "X centred" if first else f"X beta centred on {level:.4g}"
    words = (
        {"beta": f"{name}, with {centre} and scale matrix {spread:g}² n (X'X)⁻¹"} if labels else {}
    )
    if factor := spec.design.large_factor:
        words[f"each level of {factor.term}"] = f"Normal(mean {level:.4g}, sd {spread:g})"
    return prior if labels else None, spread, words


def _cutpoints(spec: Specification, data: Tree, spread: float) -> CutpointPrior | None:
    X, count = rows_of(data).X, len(data["categories"]) - 1
    given = spec.priors.get("cutpoints", "flat" if coefficients.is_flat(spec.beta_prior) else None)
    if given is None:
        repeats = spec.family.repeats(data)
        centre = np.average(data["offset"], weights=repeats) if "offset" in data else 0.0
        law = coefficients.IndependentT(np.full(count, centre), np.full(count, spread), DEGREES)
        return CutpointPrior(law, np.average(X, 0, repeats))
    own = coefficients.given_prior("priors['cutpoints']", given, [""] * count, {})
    if own is not None and len(set(own.laws())) > 1:
        raise InputError(
            "priors['cutpoints'] is one law for all of them, which are then put in order."
        )
    return None if own is None else CutpointPrior(own, np.zeros(X.shape[1]))


def axes(spec: Specification, data: Tree) -> JointNormal:
    """The orthogonalised coordinates in which beta is sampled when there are no random terms."""
    family, X = spec.family, rows_of(data).X
    found = coefficients.axes_of(X, family.repeats(data), _level(data) * (not family.has_location))
    unit = data["misfit"] if family.precision_weights and data["misfit"] else 1.0
    return found.replace(root=found.root * unit, inverse=found.inverse / unit)
