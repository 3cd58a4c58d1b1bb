"""Putting together the data, parameters and labels of a model with random terms."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jbayes import random
from jbayes.errors import InputError, known_names, listing, number_between
from jbayes.inputs.collinearity import require_full_rank
from jbayes.inputs.formulas import INTERCEPT, Design
from jbayes.model.scale_priors import scale_prior
from jbayes.model.supports import Support, positive, real
from jbayes.models import coefficients
from jbayes.models.multilevel import terms as law
from jbayes.models.multilevel.equations import Equations
from jbayes.models.multilevel.grouping import Grouping
from jbayes.models.multilevel.term_priors import Built, Defaults, term_of
from jbayes.models.multilevel.terms import UNSEEN, Rows, Term
from jbayes.numerics.records import Array, Tree, Values

# Effects with more entries than this get running summaries, not stored draws.
_MOST_STORED = 10_000


class Arranged(NamedTuple):
    # What the functions in multilevel.terms read.
    data: dict[str, Any]
    built: list[Built]
    defaults: Defaults

    def equations(self) -> Equations:
        data, inverses = self.data, [each.inverse for each in self.built]
        return Equations.of(data["terms"], inverses, data["rows"], data["coordinates"].basis)

    @property
    def slopes(self) -> list[list[str]]:
        """The labels of the columns that each term's prior is for."""
        return [each.columns.labels for each in self.built]

    @property
    def earlier_defaults(self) -> str:
        changed = any(
            term.bases is not None or term.shares is not None or np.isfinite(columns.sizes).any()
            for term, _, columns, _ in self.built
        )
        return "If it was made by jbayes 0.1.0, build the model with centre=False." * changed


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
    centre: bool | None = None,
) -> Arranged:
    if centre not in (None, True, False):
        raise InputError(f"centre must be True, False or None, not {centre!r}.")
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
        X = X[:, :0]
    else:
        require_full_rank(X, fixed.labels)
    estimated, built = len(variances) < len(names), []
    centre = (centre if centre is None else bool(centre)) if estimated else False
    matrix = any(g.relatives is not None and g.relatives.matrix is not None for g in groups)
    free_mean = matrix and bool(X.shape[1]) and _spans_constant(X)
    for grouping in groups:
        is_known = grouping.name in variances
        if is_known and len(grouping.effect.labels) > 1:
            raise InputError(f"{grouping.name} has correlated slopes, so no single variance.")
        if not is_known:
            grouping.check_estimable(observed, X)
        own = () if is_known else priors.get(grouping.name)
        built.append(term_of(grouping, observed, own, lkj, centre, free_mean))
    terms, residual = tuple(each.term for each in built), priors.get("residual")
    Z = tuple(term.centred(g.effect.Z) for term, g in zip(terms, groups, strict=True))
    rows = Rows(fixed.X, tuple(g.level for g in groups), Z)
    values = {
        "y": y,
        "rows": rows.take(observed),
        "unseen": rows.take(~observed),
        "new_levels": tuple(np.zeros(0) for _ in groups),
        "terms": terms,
        "known": known,
        "beta_prior": prior,
        "sigma_prior": None if residual is None else scale_prior("priors['residual']", residual),
    }
    sizes = tuple(each.sizes for each in built)
    defaults = Defaults(fixed.response, sizes, "sigma" not in known and residual is None, estimated)
    return Arranged(values | defaults(values), built, defaults)


def _spans_constant(X: np.ndarray) -> bool:
    scaled = X / np.linalg.norm(X, axis=0)
    return np.allclose(scaled @ np.linalg.lstsq(scaled, np.ones(len(X)))[0], 1)


def variance_supports(data: Tree) -> dict[str, Support]:
    found = {name: s for term in data["terms"] for name, s in term.supports().items()}
    return found | ({} if data["sigma_prior"] is None else {"sigma": positive()})


def effect_supports(data: Tree) -> dict[str, Support]:
    found = {term.u: term.effect_support() for term in data["terms"]}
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


def labels(fixed: Design, groups: Sequence[Grouping], arranged: Arranged) -> tuple[dict, dict]:
    data = arranged.data
    dims: dict[str, list[str]] = {} if "beta" in data["known"] else {"beta": ["term"]}
    coords: dict[str, Any] = {"term": fixed.labels} if dims else {}
    for grouping, term, centred in zip(groups, data["terms"], arranged.slopes, strict=True):
        name, level = term.name, f"{term.name}_level"
        coords[level], dims[term.u] = grouping.ids, [level]
        if term.width == 1:
            continue
        dims |= {term.u: [level, f"{name}_slope"], f"var_{name}": [f"{name}_slope"]}
        for prefix, names in {term.prefix: centred, "": grouping.effect.labels}.items():
            slope, pair = f"{prefix}{name}_slope", f"{prefix}{name}_pair"
            coords[slope], dims[f"{prefix}sd_{name}"] = names, [slope]
            if term.width > 2:
                below = zip(*np.tril_indices(term.width, -1), strict=True)
                coords[pair] = [f"{names[column]} & {names[row]}" for row, column in below]
        if term.width > 2:
            dims |= {term.partial: [f"{term.prefix}{name}_pair"], f"corr_{name}": [f"{name}_pair"]}
    if len(data["unseen"].X):
        dims[UNSEEN], coords["missing_row"] = ["missing_row"], coefficients.unseen_rows(fixed)
    return dims, coords


def describe_priors(fixed: Design, slopes: Sequence[Sequence[str]], data: Tree) -> dict[str, str]:
    found = {
        name: f"known, {np.round(value, 10)}"
        for name, value in data["known"].items()
        if np.size(value)
    }
    if "beta" not in data["known"]:
        found |= coefficients.describe(data["beta_prior"], fixed.labels)
    for names, term in zip(slopes, data["terms"], strict=True):
        for label, prior in zip(names, term.priors, strict=False):
            found[term.sd if label == INTERCEPT and term.width == 1 else f"{term.sd}[{label}]"] = (
                str(prior)
            )
        if term.width > 1:
            found[f"{term.prefix}corr_{term.name}"] = f"LKJ({term.lkj:g})"
    return found | ({} if data["sigma_prior"] is None else {"sigma": str(data["sigma_prior"])})


def small(params: Mapping[str, Support]) -> list[str]:
    return [name for name, support in params.items() if support.size <= _MOST_STORED]


def normalized(fixed: Design, data: Tree) -> Any:
    """True, or the improper part of the prior."""
    flat = data["beta_prior"] is None and "beta" not in data["known"]
    return coefficients.flat(fixed.labels) if flat else True


def share(term: Term) -> str:
    """A term's part of the phenotypic variance, as text."""
    if term.shares is not None:
        return f"variance of {term.u} among the records"
    if term.width > 1:
        return f"mean variance from {term.name}"
    unit = float(term.leverage[0, 0])
    return f"{unit:.4g} × " * (abs(unit - 1) > 1e-9) + f"var_{term.name}"


def total_variance(data: Tree) -> str:
    return " + ".join([*map(share, data["terms"]), "var_residual"])
