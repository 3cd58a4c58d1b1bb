"""Putting together the data, parameters and labels of a model with random terms."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jbayes import random
from jbayes.errors import InputError, known_names, listing, number_between
from jbayes.inputs.collinearity import require_full_rank
from jbayes.inputs.formulas import INTERCEPT, Design
from jbayes.model.scale_priors import HalfT, scale_prior
from jbayes.model.supports import Support, positive, real
from jbayes.models import coefficients
from jbayes.models.multilevel import terms as law
from jbayes.models.multilevel.equations import Coordinates
from jbayes.models.multilevel.grouping import Grouping
from jbayes.models.multilevel.term_priors import term_of
from jbayes.models.multilevel.terms import UNSEEN, Rows, Term
from jbayes.numerics.records import Array, Tree, Values

# Effects with more entries than this get running summaries, not stored draws.
_MOST_STORED = 10_000


def by_name(argument: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise InputError(f"{argument} must be a dict by name, not a {type(given).__name__}.")
    return dict(given or {})


def arrange(
    fixed: Design,
    groups: Sequence[Grouping],
    variances: Mapping[str, float],
    priors: Mapping[str, Any],
    beta_prior: Any,
    mean: Any = None,
    lkj: float = 1.0,
) -> tuple[dict[str, Any], list[Any]]:
    """The `data` that the functions in multilevel.terms read, and each term's K⁻¹."""
    names = [*(grouping.name for grouping in groups), "residual"]
    known_names("variances", variances, names)
    known_names("priors", priors, names)
    if both := set(variances) & set(priors):
        raise InputError(f"{listing(both)} is in both variances and priors; choose one.")
    known: dict[str, Any] = {
        "sigma" if name == "residual" else f"sd_{name}": math.sqrt(
            number_between(f"variances[{name!r}]", value)
        )
        for name, value in variances.items()
    }
    observed = ~np.isnan(fixed.y)
    y, X = fixed.y[observed], fixed.X[observed]
    prior = coefficients.normal_prior(beta_prior, fixed.labels) if fixed.labels else None
    if mean is not None and (prior is not None or np.size(mean) != len(fixed.labels)):
        raise InputError(
            f"mean replaces beta_prior, with one number for each of: {listing(fixed.labels)}."
        )
    if mean is not None or not fixed.labels:
        known["beta"] = (
            np.zeros(0) if mean is None else coefficients.by_term("mean", mean, fixed.labels)
        )
        offset, X = X @ known["beta"], X[:, :0]
    else:
        require_full_rank(X, fixed.labels)
        offset = 0
    coordinates = Coordinates.of(X, y)
    scale = float(np.std(y) if X.shape[1] else np.sqrt(np.mean((y - offset) ** 2)))
    misfit = np.linalg.norm(y - offset - X @ coordinates.centre)
    if len(variances) < len(names) and (scale == 0 or misfit <= 1e-13 * np.linalg.norm(y)):
        raise InputError(f"{fixed.response} does not vary beyond what the fixed effects explain.")
    terms, inverses = [], []
    for grouping in groups:
        is_known = grouping.name in variances
        if is_known and len(grouping.effect.labels) > 1:
            raise InputError(f"{grouping.name} has correlated slopes, so no single variance.")
        if not is_known:
            grouping.check_estimable(observed, X)
        term, inverse = term_of(
            grouping, observed, () if is_known else priors.get(grouping.name), scale, lkj
        )
        terms.append(term)
        inverses.append(inverse)
    sigma_prior = None
    if "sigma" not in known:
        sigma_prior = scale_prior("priors['residual']", priors.get("residual") or HalfT(scale))
    rows = Rows(fixed.X, tuple(g.level for g in groups), tuple(g.effect.Z for g in groups))
    values = {
        "y": y,
        "rows": rows.take(observed),
        "unseen": rows.take(~observed),
        "new_levels": tuple(np.zeros(0) for _ in groups),
        "terms": tuple(terms),
        "known": known,
        "beta_prior": prior,
        "sigma_prior": sigma_prior,
        "coordinates": coordinates,
        "misfit": misfit / math.sqrt(max(len(y) - X.shape[1], 1)),
    }
    return values, inverses


def variance_supports(data: Tree) -> dict[str, Support]:
    found = {name: s for term in data["terms"] for name, s in term.supports().items()}
    return found | ({} if data["sigma_prior"] is None else {"sigma": positive()})


def effect_supports(data: Tree) -> dict[str, Support]:
    found = {term.u: real(term.structure.size, *term.shape) for term in data["terms"]}
    return found | ({UNSEEN: real(count)} if (count := len(data["unseen"].X)) else {})


def start(key: Array, data: Tree) -> Values:
    """The least-squares misfit, shared out at random among the variances."""
    units, share, p = law.sd_units(data), (len(data["terms"]) + 1) ** -0.5, dict[str, Array]()
    for index, (name, support) in enumerate(variance_supports(data).items()):
        spread = random.uniform(key, support.shape, stream=index) - 0.5
        p[name] = share * units[name] * jnp.exp(1.4 * spread) if name in units else spread
    if "beta" not in data["known"]:
        p["beta"] = data["coordinates"].centre
    return law.with_effects(key, p, data)


def labels(fixed: Design, groups: Sequence[Grouping], data: Tree) -> tuple[dict, dict]:
    dims: dict[str, list[str]] = {} if "beta" in data["known"] else {"beta": ["term"]}
    coords: dict[str, Any] = {"term": fixed.labels} if dims else {}
    for grouping, term in zip(groups, data["terms"], strict=True):
        level, slope, pair = (f"{term.name}_{axis}" for axis in ("level", "slope", "pair"))
        coords[level], dims[term.u], names = grouping.ids, [level], grouping.effect.labels
        if term.width > 1:
            coords[slope] = names
            dims |= {term.u: [level, slope], term.sd: [slope], f"var_{term.name}": [slope]}
        if term.width > 2:
            below = zip(*np.tril_indices(term.width, -1), strict=True)
            coords[pair] = [f"{names[column]} & {names[row]}" for row, column in below]
            dims |= {term.partial: [pair], f"corr_{term.name}": [pair]}
    if len(data["unseen"].X):
        dims[UNSEEN], coords["missing_row"] = ["missing_row"], coefficients.unseen_rows(fixed)
    return dims, coords


def describe_priors(fixed: Design, groups: Sequence[Grouping], data: Tree) -> dict[str, str]:
    found = {
        name: f"known, {np.round(value, 10)}"
        for name, value in data["known"].items()
        if np.size(value)
    }
    if "beta" not in data["known"]:
        found |= coefficients.describe(data["beta_prior"], fixed.labels)
    for grouping, term in zip(groups, data["terms"], strict=True):
        for label, prior in zip(grouping.effect.labels, term.priors, strict=False):
            found[term.sd if label == INTERCEPT and term.width == 1 else f"{term.sd}[{label}]"] = (
                str(prior)
            )
        if term.width > 1:
            found[f"corr_{term.name}"] = f"LKJ({term.lkj:g})"
    return found | ({} if data["sigma_prior"] is None else {"sigma": str(data["sigma_prior"])})


def small(params: Mapping[str, Support]) -> list[str]:
    return [name for name, support in params.items() if support.size <= _MOST_STORED]


def normalized(fixed: Design, data: Tree) -> Any:
    """True, or the improper part of the prior."""
    flat = data["beta_prior"] is None and "beta" not in data["known"]
    return coefficients.flat(fixed.labels) if flat else True


def share(term: Term) -> str:
    """A term's part of the phenotypic variance, as text."""
    if term.width > 1:
        return f"mean variance from {term.name}"
    unit = float(term.leverage[0, 0])
    return f"{unit:.4g} × " * (abs(unit - 1) > 1e-9) + f"var_{term.name}"


def total_variance(data: Tree) -> str:
    return " + ".join([*map(share, data["terms"]), "var_residual"])
