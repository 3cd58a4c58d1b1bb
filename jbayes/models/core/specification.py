"""What a user has asked for: the arguments, checked, and the formula evaluated on the table."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from jbayes.errors import InputError, known_names, listing, number_between
from jbayes.inputs import columns, outcomes
from jbayes.inputs.annotations import Table
from jbayes.inputs.formulas import Design
from jbayes.inputs.random_effects import grouping_columns, mixed_design
from jbayes.model.wishart import InverseWishart, covariance_matrix
from jbayes.models.families.base import Family
from jbayes.models.families.ordinal import Ordinal
from jbayes.models.families.response import Response
from jbayes.models.predictor import coefficients, genetic_groups, maternal
from jbayes.models.predictor.grouping import Grouping, groupings

# A fixed factor with more levels than this is kept as codes.
_MOST_DENSE_LEVELS = 500


@dataclass(frozen=True)
class Options:
    """The arguments that `jb.models.mixed` describes."""

    family: Any = "normal"
    link: Any = None
    trials: Any = None
    categories: Any = None
    nu: Any = None
    offset: Any = None
    exposure: Any = None
    weights: Any = None
    residual_variance: Any = None
    residual_by: Any = None
    event: Any = ""
    upper: Any = None
    entry: Any = None
    censored: Any = None
    truncated: Any = None
    genetic: Any = None
    variances: Any = None
    priors: Any = None
    beta_prior: Any = None
    sigma_prior: Any = None
    mean: Any = None
    lkj: Any = 1.0
    centre: Any = None
    candidates: Any = ()
    drop: Any = ()
    missing: Any = "error"
    unknown_groups: Any = "error"
    method: Any = None

    @classmethod
    def of(cls, **given: Any) -> "Options":
        known_names("The call", given, [field.name for field in fields(cls)])
        options = cls(**given)
        known_names(
            "method",
            [options.method or "gibbs"],
            ("collapsed", "gibbs", "hmc", "preconditioned", "spectral"),
        )
        known_names("unknown_groups", [options.unknown_groups], ("error", "own"))
        if options.centre not in (None, True, False):
            raise InputError(f"centre must be True, False or None, not {options.centre!r}.")
        return options


@dataclass(frozen=True)
class Specification:
    formula: str
    options: Options
    design: Design
    groupings: list[Grouping]
    response: Response
    # The known values of parameters, and the priors that were given, by term or "residual".
    known: dict[str, Any]
    priors: dict[str, Any]
    # The prior of beta as it was given, and the name that it was given under.
    beta_prior: Any
    beta_argument: str
    has_markers: bool = False

    @property
    def family(self) -> Family:
        return self.response.family

    @property
    def covariances(self) -> dict[str, np.ndarray]:
        """The matrices that are known, by term or "residual"."""
        labels = {grouping.name: grouping.effect.labels for grouping in self.groupings}
        return {
            name: covariance_matrix(f"variances[{name!r}]", value, labels.get(name, [name]))
            for name, value in by_term("variances", self.options.variances).items()
        }

    @property
    def hides_intercept(self) -> bool:
        """Whether cut-points or a large factor stand for the design's first column."""
        design = self.design
        return design.has_intercept and (self.family.has_location or bool(design.large_factor))

    @property
    def column_labels(self) -> list[str]:
        """The labels of the columns that the model holds."""
        return self.design.labels[self.hides_intercept :]

    @property
    def factor_place(self) -> int:
        """How many of those columns come before the large factor in the formula."""
        assert self.design.large_factor is not None
        return sum(map(len, [*self.design.terms.values()][1 : self.design.large_factor.after]))

    @property
    def labels(self) -> list[str]:
        """The labels of the entries of beta."""
        if (factor := self.design.large_factor) is None:
            return self.column_labels
        others, place = self.column_labels, self.factor_place
        intercept = self.design.labels[: factor.has_intercept]
        return [*intercept, *others[:place], *factor.labels, *others[place:]]

    @property
    def terms(self) -> dict[str, list[int]]:
        """The columns that the model holds for each fixed term."""
        first = self.hides_intercept
        return {
            term: [c - first for c in own] for term, own in [*self.design.terms.items()][first:]
        }


def specified(
    formula: str, data: Table, options: Options, extra: Sequence[str] = (), codes: bool = True
) -> tuple[Specification, dict[str, np.ndarray]]:
    """The specification, and the response's entries of `data` for all rows of the design.

    `codes` allows a large factor to be kept as level codes, without indicator columns.
    """
    response, frame, named = Response.of(options), columns.as_frame(data), grouping_columns(formula)
    priors = by_term("priors", options.priors)
    for key, argument in ("beta", "beta_prior"), ("residual", "sigma_prior"):
        if key in priors and key not in named and getattr(options, argument) is not None:
            raise InputError(f"priors[{key!r}] and {argument} are the same thing; give one.")
    beta_prior, beta_argument = options.beta_prior, "beta_prior"
    if "beta" in priors and "beta" not in named:
        beta_prior, beta_argument = priors.pop("beta"), "priors['beta']"
    if options.sigma_prior is not None:
        priors["residual"] = options.sigma_prior
    if isinstance(wishart := priors.get("residual"), InverseWishart):
        (priors["residual"],) = wishart.of_order("priors['residual']", ["residual"]).margins()
    categories, is_ordinal = None, isinstance(response.family, Ordinal)
    name = columns.clean_name(formula.partition("~")[0].strip().strip("`"))
    if options.family == "binomial":
        outcomes.refuse_two_words(frame, name)
    if is_ordinal:
        frame, categories = outcomes.scored(frame, name, options.categories)
    exchangeable = (beta_prior is None or coefficients.is_flat(beta_prior)) and options.mean is None
    as_codes = (
        codes and exchangeable and not is_ordinal and options.method not in ("gibbs", "spectral")
    )
    design, effects = mixed_design(
        formula,
        frame,
        options.missing,
        [*response.needed, *extra],
        response.optional,
        options.unknown_groups == "own",
        _MOST_DENSE_LEVELS if as_codes else math.inf,
    )
    groups = groupings(effects, by_name("genetic", options.genetic))
    design = genetic_groups.with_columns(design, groups, options).without(options.drop)
    response, design, entries = response.read(design, categories)
    spec = Specification(
        " ".join(formula.split()),
        options,
        design,
        groups,
        response,
        {},
        priors,
        beta_prior,
        beta_argument,
    )
    spec.known.update(known_values(spec))
    return spec, entries


def by_name(argument: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise InputError(f"{argument} must be a dict by name, not a {type(given).__name__}.")
    return dict(given or {})


def by_term(argument: str, given: Any) -> dict[str, Any]:
    """As `by_name`, with a pair of columns standing for their term."""
    return {maternal.term_name(key): x for key, x in by_name(argument, given).items()}


def known_values(spec: Specification) -> dict[str, Any]:
    """The parameters whose values were given. It also checks the names in `priors` and `variances`."""
    options, family = spec.options, spec.family
    variances, fixed_residual = by_term("variances", options.variances), options.residual_variance
    if "residual" in spec.priors | variances and (fixed_residual or not family.has_sigma):
        kind = "residual_variance=" if fixed_residual else f"the {options.family} family"
        raise InputError(f"With {kind} the model has no sigma, so the residual takes no prior.")
    if "residual" in variances and (options.residual_by or not family.precision_weights):
        raise InputError(
            "variances['residual'] is for a normal or t model with one residual variance. For a "
            "known variance in each row, use residual_variance=."
        )
    names = [*(grouping.name for grouping in spec.groupings), *["residual"] * family.has_sigma]
    own = ["cutpoints"] * family.has_location + ["nu"] * ("nu" in family.takes and not options.nu)
    known_names("variances", variances, names)
    known_names("priors", spec.priors, ["beta", *names, *own])
    if both := set(variances) & set(spec.priors):
        raise InputError(f"{listing(both)} is in both variances and priors; choose one.")
    known: dict[str, Any] = {
        "sigma" if name == "residual" else f"sd_{name}": np.sqrt(matrix.diagonal()).squeeze()[()]
        for name, matrix in spec.covariances.items()
    }
    known |= {"sigma": 1.0} if fixed_residual else {}
    known |= {} if options.nu is None else {"nu": number_between("nu", options.nu)}
    if options.mean is not None:
        given = not (spec.beta_prior is None or coefficients.is_flat(spec.beta_prior))
        if given or np.size(options.mean) != len(spec.labels):
            raise InputError(
                f"mean replaces beta_prior, with one number for each of: {listing(spec.labels)}."
            )
        known["beta"] = coefficients.by_term("mean", options.mean, spec.labels)
    elif not spec.column_labels:
        known["beta"] = np.zeros(0)
    return known
