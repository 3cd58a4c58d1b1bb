"""The entries of a model's data that have a value for each record, and the terms that they imply."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jbayes.errors import InputError
from jbayes.inputs.collinearity import require_full_rank
from jbayes.inputs.formulas import INTERCEPT
from jbayes.inputs.kernels import Kernel
from jbayes.models.core.specification import Specification
from jbayes.models.predictor import slopes
from jbayes.models.predictor.grouping import Grouping
from jbayes.models.predictor.identification import Component, Loading, require_identified
from jbayes.models.predictor.structures import Unrelated
from jbayes.models.predictor.term_priors import Built, term_of
from jbayes.models.predictor.terms import FixedTerm, Rows, Term, by_coefficient
from jbayes.numerics.records import Tree

# The entries that a record has even without a response, and those that describe the response.
COVARIATES = ("X", "rows", "offset", "trials", "weights", "stratum", "pattern")
OUTCOMES = ("y", "time", "event", "width", "censored", "truncated")
LIMITS = ("censored", "truncated")


def traits_of(data: Tree) -> int:
    """The number of traits, which is the number of rows that each record has."""
    return data["family"].width if "pattern" in data else 1


def take(entries: Mapping[str, Any], chosen: np.ndarray) -> dict[str, Any]:
    def part(name: str, x: Any) -> Any:
        return x.take(chosen) if name == "rows" else x[:, chosen] if name in LIMITS else x[chosen]

    return {name: part(name, x) for name, x in entries.items()}


def with_records(data: Tree, entries: Mapping[str, Any]) -> dict[str, Any]:
    """The data for other records."""
    return {n: x for n, x in data.items() if n not in (*COVARIATES, *OUTCOMES)} | dict(entries)


def design_entries(
    spec: Specification,
    terms: Sequence[Term],
    X: np.ndarray,
    levels: Sequence[Any],
    Z: Sequence[Any],
) -> dict[str, Any]:
    """The design as entries of `data`. A large factor's codes are the last of `levels`."""
    X = X[:, spec.hides_intercept :]
    if not (terms or spec.has_markers):
        return {"X": X}
    if terms and isinstance(terms[-1], FixedTerm):
        X, Z = X - terms[-1].means, [*Z, np.ones((len(X), 1))]
    centred = tuple(term.centred(own) for term, own in zip(terms, Z, strict=True))
    return {"rows": Rows(X, tuple(levels), centred)}


def within(values: np.ndarray, level: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Columns less their weighted means in each level."""
    from scipy import sparse

    sums = sparse.csr_array((weights, (level, np.arange(len(level)))))
    return values - (sums @ values / sums.sum(1)[:, None])[level]


def terms_of(spec: Specification, data: Tree, in_equations: bool) -> list[Built]:
    """The model's terms; any that the records cannot estimate is refused.

    `data` has the observed records' weights.
    """
    family, design, options = spec.family, spec.design, spec.options
    observed, repeats = ~np.isnan(design.y), family.repeats(data)
    if not repeats.any():
        raise InputError("Every record with a response has the weight 0.")
    counted = observed.copy()
    counted[observed] = repeats > 0
    X = _estimable_columns(spec, counted)
    variances = spec.covariances
    estimated = len(variances) < len(spec.groupings) + family.has_sigma
    centre = (
        (options.centre if options.centre is None else bool(options.centre)) if estimated else False
    )
    matrix = any(g.relatives is not None and g.relatives.matrix is not None for g in spec.groupings)
    free_mean = matrix and (spec.hides_intercept or bool(X.shape[1] and _spans_constant(X)))
    weights, built = data.get("weights", repeats) if in_equations else None, []
    for grouping in spec.groupings:
        is_known = grouping.name in variances
        if not is_known:
            grouping.check_estimable(counted, X, _has_own_residual(spec, data))
        if not is_known and design.large_factor:
            grouping.check_beside(counted, design.large_factor.codes[counted])
        prior, known = spec.priors.get(grouping.name), variances.get(grouping.name)
        built.append(
            term_of(
                grouping, observed, repeats, weights, prior, options.lkj, centre, free_mean, known
            )
        )
    _require_identified(spec, counted, X, _has_own_residual(spec, data))
    return built + ([_large_factor(spec, observed)] if design.large_factor else [])


def loadings(grouping: Grouping, rows: np.ndarray, prefix: str = "") -> list[Loading]:
    """A term's coefficients in some rows."""
    Z, labels = grouping.effect.Z[rows], grouping.effect.labels
    levels = np.broadcast_to(by_coefficient(grouping.level[rows]), Z.shape)
    if not grouping.roles:
        labels = [grouping.name + f"[{label}]" * (label != INTERCEPT) for label in labels]
    return [Loading(prefix + name, levels[:, c], Z[:, c]) for c, name in enumerate(labels)]


def _require_identified(
    spec: Specification, counted: np.ndarray, X: np.ndarray, with_residual: bool
) -> None:
    """Refuses genetic slopes, maternal effects and kernels whose covariances the records cannot give."""
    unknown = [grouping for grouping in spec.groupings if f"sd_{grouping.name}" not in spec.known]
    checked = {g.name for g in unknown if g.relatives and len(g.effect.labels) > 1}
    checked |= {g.name for g in unknown if g.kernel_of or isinstance(g.relatives, Kernel)}
    if not checked:
        return
    components = [
        Component(grouping.name, *pair, grouping.relatives, grouping.name in checked)
        for grouping in unknown
        for pair in itertools.combinations_with_replacement(loadings(grouping, counted), 2)
    ]
    residual = Loading("the residual", np.arange(len(X)), np.ones(len(X)))
    components += [Component("residual", residual, residual, None, False)] * int(with_residual)
    remedy = (
        "That needs more kinds of relatives or records. Give one in variances=, or drop a term."
    )
    require_identified(components, X, None, remedy)


def _estimable_columns(spec: Specification, counted: np.ndarray) -> np.ndarray:
    """The columns whose coefficients are unknown, in the rows that count."""
    design, labels = spec.design, spec.column_labels
    X = design.X[counted][:, spec.hides_intercept :]
    if spec.options.mean is not None:
        X, labels = X[:, :0], []
    if factor := design.large_factor:
        codes = factor.codes[counted]
        if len(empty := factor.levels[np.bincount(codes, minlength=len(factor.levels)) == 0]):
            raise InputError(
                f"The level {empty[0]} of {factor.column} has no response that counts, so its "
                "coefficient is unknown. Leave its rows out, or make the factor random."
            )
        left = within(X, codes, np.ones(len(X)))
        left *= np.linalg.norm(left, axis=0) > 1e-11 * np.linalg.norm(X, axis=0)
        require_full_rank(left, labels, factor.term) if labels else None
    elif spec.family.has_location:
        if not design.has_intercept and _spans_constant(X):
            raise InputError(
                "The cut-points stand for the intercept, so leave out the formula's 0."
            )
        X = np.column_stack([np.ones(len(X)), X])
        require_full_rank(X, ["the cut-points", *labels])
    elif labels:
        require_full_rank(X, labels)
    return X


def _has_own_residual(spec: Specification, data: Tree) -> bool:
    """Whether an effect for each record would be confounded with the family's residual."""
    family = spec.family
    if family.precision_weights:
        return "sigma" not in spec.known and "weights" not in data
    one_trial = family.has_location or (family.link != "log" and data["trials"].max() <= 1)
    return one_trial and family.repeats(data).max() <= 1


def _large_factor(spec: Specification, observed: np.ndarray) -> Built:
    from scipy import sparse

    factor = spec.design.large_factor
    assert factor is not None
    size, means = len(factor.levels), spec.design.X[observed, 1:].mean(0)
    # No grouping can have this name.
    term = FixedTerm("/", 1, Unrelated(size), (), 1.0, np.ones((1, 1)))
    term = term.replace(place=spec.factor_place, has_intercept=factor.has_intercept, means=means)
    return Built(term, sparse.eye_array(size), slopes.Columns(None, [], np.ones(1)), None)


def _spans_constant(X: np.ndarray) -> bool:
    scaled = X / np.linalg.norm(X, axis=0)
    return np.allclose(scaled @ np.linalg.lstsq(scaled, np.ones(len(X)))[0], 1)
