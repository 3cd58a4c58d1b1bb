"""`mixed`, `glm` and `survival`: one model, with other defaults."""

from collections.abc import Mapping, Sequence
from typing import Any

from jbayes.errors import InputError, known_names
from jbayes.models.core.model import CoreModel
from jbayes.models.core.specification import Options, specified
from jbayes.models.core.survival import SurvivalModel
from jbayes.models.families.times import Weibull
from jbayes.models.traits.model import SeveralTraits


def mixed(
    formula: str | Sequence[str],
    data: Any,
    *,
    family: str | Sequence[str] = "normal",
    link: str | None = None,
    trials: str | None = None,
    categories: Sequence[Any] | None = None,
    nu: float | None = None,
    offset: str | None = None,
    exposure: str | None = None,
    weights: str | None = None,
    residual_variance: str | None = None,
    residual_by: str | None = None,
    event: Any = "",
    upper: str | None = None,
    entry: str | None = None,
    censored: tuple[Any, Any] | None = None,
    truncated: tuple[Any, Any] | None = None,
    genetic: Mapping[Any, Any] | None = None,
    variances: Mapping[Any, Any] | None = None,
    priors: Mapping[Any, Any] | None = None,
    correlated: Mapping[Any, bool] | None = None,
    beta_prior: Any = None,
    mean: Any = None,
    lkj: float = 1.0,
    centre: bool | None = None,
    candidates: Sequence[Any] = (),
    drop: Sequence[str] = (),
    missing: str = "error",
    unknown_groups: str = "error",
    method: str | None = None,
) -> CoreModel:
    """A response of any family, whose linear predictor is Xβ + Σ Z u + offset.

    Args:
        formula: In lme4's notation: (1 | g), (x | g), (0 + x | g), (x || g), (1 | a/b), (1 | a:b).
            A second (1 | id) for a genetic column is the permanent-environment effect, `id_pe`.
            A list of formulas is a model of several traits; see docs/several-traits.md.
        data: A data frame or a dict of columns. A missing response is predicted.
        family: "normal", "t", "binomial", "poisson", "negative_binomial", "ordinal", "weibull" or
            "exponential".
        link: For binomial, "logit" (the default), "probit" or "cloglog"; for ordinal, "probit" (the
            default) or "logit".
        trials: The column with each row's number of binomial trials; without it, 1.
        categories: An ordinal response's categories from lowest to highest, if it is neither numbers
            nor an ordered categorical.
        nu: The degrees of freedom of the t family. By default they are learnt.
        offset: A column that is added to the predictor as it is.
        exposure: A column, such as time at risk, whose log is added to the predictor.
        weights: A column that divides the residual variance in the normal and t families, and counts
            repeated records in the others. A record of weight 0 does not count.
        residual_variance: A column of residual variances that are known, so that there is no sigma.
        residual_by: A factor with a sigma for each level.
        event: As for `survival`.
        upper: A column: the response is known only to lie between the formula's left side and it.
            A blank at either end is no bound, and equal ends are an exact record.
        entry: As for `survival`.
        censored: (low, high). A response at or beyond a limit is known only to lie beyond it.
            A limit is None, a number, a column's name or one number a row; a blank is no limit.
        truncated: (low, high), likewise. Records outside the limits were never collected.
        genetic: `jb.Animal(...)` or `jb.Sire(...)`, by the column that holds the ids. A pair of
            columns, such as ("id", "dam"), has correlated direct and maternal effects. A dict of
            them by name gives a column several kernels. With one, or with a `jb.Kernel` for env,
            (1 | line:env) is a genotype-by-environment term; see docs/markers.md.
        variances: Known variances, by the term's name or "residual"; matrices for slopes, maternal
            effects or several traits. If all are known in a normal model, `jb.exact` gives BLUPs.
        priors: From `jb.priors`, by name: "beta", a term, "residual", "cutpoints" or "nu". A term
            with several coefficients takes a list, or an `InverseWishart`. docs/priors.md has the
            defaults.
        correlated: With several traits: False for a term, or "residual", whose correlations are 0.
        beta_prior: The same as `priors["beta"]`. "flat" and (mean, sd) are short for `Flat()` and
            `Normal(mean, sd)`.
        mean: The known value of β: one number for a model with an intercept alone.
        lkj: The shape of the LKJ prior on correlations; 1 is uniform.
        centre: Whether the prior of correlated slopes is for centred covariates, and for a factor's
            levels in place of its contrasts. By default it is, unless `priors` names the term.
            False also takes a relationship matrix as it stands, in its prior and in `h2`.
        candidates: Animals whose draws are stored even in a large model, to compare them.
        drop: Labels of fixed effects to hold at 0, such as aliased ones.
        missing: "error" or "drop", for rows that lack a predictor or a group.
        unknown_groups: "own" keeps a row that lacks a group, such as a dam, as a group by itself.
        method: "collapsed", "spectral", "gibbs", "hmc" or "preconditioned". By default it follows
            from the model.
    """
    options = {name: value for name, value in locals().items() if name not in ("formula", "data")}
    del options["correlated"]
    if isinstance(formula, list | tuple) and len(formula) != 1:
        return SeveralTraits(formula, data, Options.of(**options), correlated)
    if correlated is not None:
        raise InputError(
            "correlated= is for several traits. For independent slopes, write (x || g)."
        )
    if isinstance(formula, list | tuple):
        formula = formula[0]
        options["family"] = family = (
            family[0] if isinstance(family, list | tuple) and len(family) == 1 else family
        )
    model = built(formula, data, options)
    if family == "normal" and not (
        model.data["terms"] or residual_variance or residual_by or upper
    ):
        raise InputError("The formula has no random effect such as (1 | group); use models.linear.")
    return model


def glm(
    formula: str, data: Any, family: str = "binomial", link: str | None = None, **options: Any
) -> CoreModel:
    """link(mean) = Xβ + offset + log(exposure), with any random terms.

    It is `mixed` with the binomial family as its default, and takes all the same arguments, such as
    `trials`, `offset`, `exposure`, `weights`, `priors`, `beta_prior` and `missing`.
    """
    return built(formula, data, options | {"family": family, "link": link})


def survival(
    formula: str,
    data: Any,
    family: str = "weibull",
    *,
    event: Any = "",
    upper: str | None = None,
    entry: str | None = None,
    sigma_prior: Any = None,
    **options: Any,
) -> SurvivalModel:
    """log(time) = Xβ + Σ Z u + sigma × W, where W has the standard minimum extreme-value law.

    A positive coefficient lengthens the time, by the factor exp(β). The Weibull `shape` is
    1 / sigma, and `log_hazard_ratio` is −β / sigma. In the exponential model sigma is 1.

    Args:
        formula: Such as "time ~ age + sex + (1 | sire)".
        data: A data frame or a dict of columns. A missing time's median is `median_missing`.
        family: "weibull" or "exponential".
        event: A column and the value, or list of values, that marks an observed event, such as
            ("status", 2). Other rows are right-censored. None says that no time is censored.
        upper: A column: the event lies between the time and it. A time of 0 or a blank one is then
            left-censored. A blank `upper` is right-censored, unless `event` marks an event.
        entry: A column with the time from which each record was at risk, for delayed entry.
        sigma_prior: The same as `priors["residual"]`.
        **options: As for `mixed`, such as `genetic`, `weights`, `priors` and `missing`.
    """
    known_names("family", [family], ("weibull", "exponential"))
    own = {"event": event, "upper": upper, "entry": entry, "sigma_prior": sigma_prior}
    return built(formula, data, options | own | {"family": family})


def built(formula: Any, data: Any, options: Mapping[str, Any]) -> Any:
    spec, entries = specified(formula, data, Options.of(**options))
    return (SurvivalModel if isinstance(spec.family, Weibull) else CoreModel)(spec, entries)
