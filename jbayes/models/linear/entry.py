"""`linear`, and which of its models have the canonical form."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jbayes import priors as laws
from jbayes.errors import InputError, as_floats, known_names
from jbayes.inputs import columns, outcomes
from jbayes.inputs.annotations import Limits, Table
from jbayes.inputs.formulas import Design
from jbayes.models import entries
from jbayes.models.core.priors import NU_PRIOR
from jbayes.models.core.specification import by_name
from jbayes.models.families.response import FAMILIES, checked
from jbayes.models.linear import arrays, stacks
from jbayes.models.linear.model import Linear, tails
from jbayes.models.predictor import coefficients

if TYPE_CHECKING:
    import pandas as pd

    from jbayes.models.core.model import CoreModel

MOST_COEFFICIENTS = 10_000


def linear(
    formula: str | ArrayLike,
    data: Table | ArrayLike,
    *,
    prior: laws.Prior | None = None,
    priors: Mapping[str, Any] | None = None,
    weights: str | ArrayLike | None = None,
    errors: str = "normal",
    nu: float | None = None,
    nu_prior: tuple[float, float] = NU_PRIOR,
    censored: Limits | None = None,
    truncated: Limits | None = None,
    drop: Sequence[str] = (),
    missing: str = "error",
    intercept: bool | None = None,
    **options: Any,
) -> "Linear | CoreModel":
    """Linear regression, y = X beta + sigma × error, from a formula and a table or as `linear(X, y)`.

    With normal errors and no limits, `jb.exact` gives its posterior without MCMC. Missing responses
    are predicted, as `y_missing`.

    Args:
        formula: Such as "y ~ x + C(group)"; or the matrix X, (row, column).
        data: A data frame or a dict of columns; or the response y, (row,).
        prior: A joint prior of beta and sigma from `jb.priors`, such as a g-prior. The default is
            `Jeffreys()`; for a truncated response, which needs a proper prior, it is a weak g-prior
            on the scale of the data.
        priors: In place of `prior`, one for "beta", "residual" or "nu", as for `mixed`. A flat or
            normal beta, and an `InverseGamma` residual, keep the closed form.
        weights: A column, or an array (row,), that divides the residual variance.
        errors: "normal" or "t". With t errors sigma is their scale, and each record has a `weight`.
        nu: The degrees of freedom of t errors. By default they are learnt.
        nu_prior: The shape and rate of the gamma prior of nu − 1, if nu is learnt.
        censored: (low, high). A response at or beyond a limit is known only to lie beyond it.
            A limit is None, a number, a column's name or an array (row,); a blank is no limit.
        truncated: (low, high), likewise. Records outside the limits were never collected.
        drop: Labels of coefficients to hold at 0, such as aliased ones.
        missing: "drop" leaves out the rows that lack a predictor; by default they are an error.
        intercept: For arrays: a column of ones is put first, unless this is False.
        **options: Those of `mixed`, such as `offset`, `residual_by`, `residual_variance` and
            `upper`. With any of them, the model and its default priors are those of `mixed`.

    Example:
        >>> import jbayes as jb
        >>> table = {"x": [0, 1, 2, 3, 4, 5], "y": [1.1, 2.9, 5.2, 6.8, 9.1, 11.0]}
        >>> print(jb.models.linear("y ~ x", table, prior=jb.priors.G()))
        Linear model y ~ x, with normal errors; 6 rows
        Priors:
          intercept ~ flat
          slopes ~ Normal(mean 0, cov g sigma² (X'X)⁻¹), X centred
          g ~ fixed at 6
          sigma ~ density ∝ 1/sigma
    """
    pending = stacks.open_now.get()
    if weights is not None or censored is not None or truncated is not None or errors != "normal":
        pending = None
    by_default = priors is nu is None and missing == "error" and type(drop) is tuple
    if pending and by_default and not (drop or options):
        ones = intercept is not False
        if deferred := pending.of_arrays(formula, data, prior, ones, _FROM_BLOCK[ones]):
            return deferred
    known_names("errors", [errors], ("normal", "t"))
    if not isinstance(prior, laws.Prior | None) or type(prior) is laws.Informative:
        raise InputError(
            "prior must be a joint one from jb.priors, with its parentheses, such as "
            f'jb.priors.ZellnerSiow(), not {prior!r}. Others go in priors={{"beta": ...}}.'
        )
    if nu is not None and errors != "t":
        raise InputError('nu is for t errors; add errors="t".')
    priors, limits = by_name("priors", priors), {"censored": censored, "truncated": truncated}
    priors = {"nu": nu_prior} | priors if errors == "t" and nu is None else priors
    if prior is not None and (options or priors.keys() - {"nu"}):
        other = f"{next(iter(options))}=" if options else "priors="
        raise InputError(f"A joint prior= does not go with {other}. Give priors by name alone.")
    if options or (prior := prior or _joint(priors)) is NotImplemented:
        if not isinstance(formula, str):
            arrays.refuse_several_formulas(formula)
            raise InputError("These priors or options need a formula and a table, not arrays.")
        own = {"weights": weights, "nu": nu, "priors": priors, "drop": drop, "missing": missing}
        return entries.built(formula, data, {"family": errors} | own | limits | options)
    known_names("priors", priors, ["beta", "residual", *["nu"] * (errors == "t" and nu is None)])
    if len(limits := {name: pair for name, pair in limits.items() if pair is not None}) > 1:
        raise InputError("A response can be censored or truncated, but not both.")
    column = columns.clean_name(weights) if isinstance(weights, str) else None
    named = outcomes.limit_columns(limits) + ([column] if column else [])
    design = arrays.design_of(formula, data, intercept, missing, named, drop)
    if len(design.labels) > MOST_COEFFICIENTS:
        raise InputError(
            f"The model has {len(design.labels):,} coefficients, and the limit is "
            f"{MOST_COEFFICIENTS:,}. Use jb.models.mixed or jb.models.markers."
        )
    values: dict[str, Any] = {
        name: outcomes.limits(name, pair, design) for name, pair in limits.items()
    }
    if weights is not None:
        values["weights"] = checked(
            "weights",
            design.extra[column] if column else _as_column(weights, design, data),
            np.isnan(design.y),
        )
    if errors == "t":
        values |= tails({"nu_prior": priors["nu"]} if nu is None else {"nu": nu})
    if isinstance(prior, laws.ZellnerSiow | laws.HyperG) and design.labels == ["Intercept"]:
        # With no slope there is no g to learn.
        prior = laws.G(intercept=prior.intercept, precision=prior.precision)
    name = formula if isinstance(formula, str) else f"y on {len(design.labels):,} columns"
    build = functools.partial(_built, name, errors, values, column)
    return (pending and pending.of_design(name, design, prior, build)) or build(design, prior)


def _built(
    name: str,
    errors: str,
    values: dict[str, Any],
    column: str | None,
    design: Design,
    prior: laws.Prior | None,
) -> Linear:
    family = FAMILIES[errors]("identity")
    model = Linear(name, design, prior, {"X": design.X, "y": design.y, "family": family} | values)
    model.weights_column = column
    return model


def _from_block(intercept: bool, block: np.ndarray, prior: laws.Prior | None) -> Any:
    return linear(block[:, :-1], block[:, -1], prior=prior, intercept=intercept)


_FROM_BLOCK = {ones: functools.partial(_from_block, ones) for ones in (False, True)}


def _joint(priors: Mapping[str, Any]) -> Any:
    """The joint prior that they make, None for the default, or NotImplemented if there is none."""
    beta, residual = priors.get("beta"), priors.get("residual")
    if isinstance(beta, tuple | list) and len(beta) == 2:
        beta = laws.Normal(*beta)
    if isinstance(beta, laws.Normal):
        beta = laws.IndependentNormal(mean=beta.mean, sd=beta.sd)
    if coefficients.is_flat(beta) or (beta is None and residual is not None):
        if residual is None or coefficients.is_flat(residual):
            return laws.Jeffreys() if residual is None else laws.Reference(0.5)
        beta = laws.IndependentNormal(sd=math.inf)
    if residual is None:
        return beta if isinstance(beta, laws.Prior | None) else NotImplemented
    if isinstance(beta, laws.Informative) and isinstance(residual, laws.InverseGamma):
        return dataclasses.replace(beta, precision=(residual.shape, residual.scale))
    return NotImplemented


def _as_column(weights: ArrayLike, design: Design, data: Any) -> "pd.Series":
    import pandas as pd

    values, rows = (
        as_floats("weights", weights),
        len(data if design.table is None else design.table),
    )
    if values.shape != (rows,):
        raise InputError(f"weights must be a column's name, or {rows:,} numbers.")
    return pd.Series(values[design.rows], design.index, name="weights")
