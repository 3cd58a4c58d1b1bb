"""`mixed`, `glm` and `survival`: one model, with different default families."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from jbayes.errors import InputError, known_names
from jbayes.inputs.annotations import Event, Labels, Limits, Table
from jbayes.models.core.model import CoreModel
from jbayes.models.core.specification import Options, specified
from jbayes.models.core.survival import SurvivalModel
from jbayes.models.families.times import Weibull
from jbayes.models.traits.model import SeveralTraits
from jbayes.priors import Flat

if TYPE_CHECKING:
    from jbayes.inputs.relatives import Animal
    from jbayes.model.scale_priors import ScalePrior
    from jbayes.models.predictor.coefficients import BetaPrior


def mixed(
    formula: str | Sequence[str],
    data: Table,
    *,
    family: str | Sequence[str] = "normal",
    link: str | None = None,
    trials: str | None = None,
    categories: Labels | None = None,
    nu: float | None = None,
    offset: str | None = None,
    exposure: str | None = None,
    weights: str | None = None,
    residual_variance: str | None = None,
    residual_by: str | None = None,
    event: Event = "",
    upper: str | None = None,
    entry: str | None = None,
    censored: Limits | None = None,
    truncated: Limits | None = None,
    genetic: "Mapping[Any, Animal | Mapping[str, Animal] | str | Sequence[str]] | None" = None,
    variances: Mapping[Any, ArrayLike] | None = None,
    priors: Mapping[Any, Any] | None = None,
    correlated: Mapping[Any, bool] | None = None,
    beta_prior: "BetaPrior | None" = None,
    mean: ArrayLike | None = None,
    lkj: float = 1.0,
    centre: bool | None = None,
    candidates: Labels = (),
    drop: Sequence[str] = (),
    missing: str = "error",
    unknown_groups: str = "error",
    method: str | None = None,
) -> CoreModel:
    """A generalised linear mixed model, with the linear predictor Xβ + Σ Z u + offset.

    Each random term has u ~ N(0, K ⊗ Σ). K relates its levels: the identity, or the relationships
    given in `genetic`. Σ is the covariance of its coefficients.

    Args:
        formula: In lme4's notation: (1 | g), (x | g), (0 + x | g), (x || g), (1 | a/b), (1 | a:b).
            A second (1 | id) for a genetic column is the permanent-environment effect, `id_pe`.
            A list of formulas is a model of several traits; see docs/several-traits.md.
        data: A data frame or a dict of columns, each (row,). A missing response is predicted.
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
            A limit is None, a number, a column's name or an array (row,); a blank is no limit.
        truncated: (low, high), likewise. Records outside the limits were never collected.
        genetic: `jb.Animal(...)` or `jb.Sire(...)`, by the column that holds the ids. A pair of
            columns, such as ("id", "dam"), has correlated direct and maternal effects. A dict of
            them by name gives a column several kernels. With one, or with a `jb.Kernel` for env,
            (1 | line:env) is a genotype-by-environment term; see docs/markers.md.
        variances: Known variances, by the term's name or "residual". With slopes, maternal effects
            or several traits, each is a matrix (coefficient, coefficient). If all are known in a
            normal model, `jb.exact` gives BLUPs.
        priors: From `jb.priors`, by name: "beta", a term, "residual", "cutpoints" or "nu". A term
            with several coefficients takes a list, or an `InverseWishart`. docs/priors.md has the
            defaults.
        correlated: With several traits: False for a term, or "residual", whose correlations are 0.
        beta_prior: The same as `priors["beta"]`. "flat" and (mean, sd) are short for `Flat()` and
            `Normal(mean, sd)`.
        mean: The known value of β, (coefficient,); one number for an intercept alone.
        lkj: The shape of the LKJ prior on correlations; 1 is uniform.
        centre: Whether the prior of correlated slopes is for centred covariates, and for a factor's
            levels in place of its contrasts. By default it is, unless `priors` names the term.
            False also takes a relationship matrix as it stands, in its prior and in `h2`.
        candidates: Ids of animals whose draws are stored even in a large model, to compare them.
        drop: Labels of fixed effects to hold at 0, such as aliased ones.
        missing: "error" or "drop", for rows that lack a predictor or a group.
        unknown_groups: "own" keeps a row that lacks a group, such as a dam, as a group by itself.
        method: "collapsed", "spectral", "gibbs", "hmc" or "preconditioned". By default it follows
            from the model.

    Example:
        >>> import jbayes as jb
        >>> plots = {"y": [5.1, 4.7, 6.3, 6.9, 5.6, 5.0], "block": list("aabbcc")}
        >>> print(jb.models.mixed("y ~ (1 | block)", plots))
        Linear mixed model for 6 records: y ~ (1 | block)
        Priors:
          beta ~ flat
          sd_block ~ half-t(3 df, scale 0.7746)
          sigma ~ half-t(3 df, scale 0.7746)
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
    formula: str, data: Table, family: str = "binomial", link: str | None = None, **options: Any
) -> CoreModel:
    """A generalised linear model: link(mean) = Xβ + offset + log(exposure), with any random terms.

    It is `mixed` with the binomial family as its default.

    Args:
        formula: Such as "dead ~ log(dose)" or "cases ~ period + (1 | herd)".
        data: A data frame or a dict of columns, each (row,).
        family: Any family of `mixed`, such as "binomial", "poisson" or "ordinal".
        link: For binomial, "logit" (the default), "probit" or "cloglog"; for ordinal, "probit" (the
            default) or "logit".
        **options: As for `mixed`, such as `trials`, `offset`, `exposure`, `weights`, `priors`,
            `beta_prior` and `missing`.

    Example:
        >>> import jbayes as jb
        >>> assay = {"dose": [1, 2, 4, 8], "dead": [1, 4, 9, 17], "exposed": [20] * 4}
        >>> prior = jb.priors.Normal(0, 5)
        >>> print(jb.models.glm("dead ~ log(dose)", assay, trials="exposed", beta_prior=prior))
        Binomial regression with a logit link for 4 records: dead ~ log(dose)
        Priors:
          beta ~ Normal(mean 0, sd 5)
    """
    return built(formula, data, options | {"family": family, "link": link})


def survival(
    formula: str,
    data: Table,
    family: str = "weibull",
    *,
    event: Event = "",
    upper: str | None = None,
    entry: str | None = None,
    sigma_prior: "ScalePrior | Flat | str | None" = None,
    **options: Any,
) -> SurvivalModel:
    """An accelerated failure time model: log(time) = Xβ + Σ Z u + sigma × W.

    W has the standard minimum extreme-value distribution, so times are Weibull. A positive
    coefficient lengthens the time, by the factor exp(β). The Weibull `shape` is 1 / sigma, and
    `log_hazard_ratio` is −β / sigma. In the exponential model sigma is 1.

    Args:
        formula: Such as "time ~ age + sex + (1 | sire)".
        data: A data frame or a dict of columns, each (row,). A missing time is predicted by its
            median, `median_missing`.
        family: "weibull" or "exponential".
        event: A column and the value, or list of values, that marks an observed event, such as
            ("status", 2). Other rows are right-censored. None says that no time is censored.
        upper: A column: the event lies between the time and it. A time of 0 or a blank one is then
            left-censored. A blank `upper` is right-censored, unless `event` marks an event.
        entry: A column with the time from which each record was at risk, for delayed entry.
        sigma_prior: The same as `priors["residual"]`.
        **options: As for `mixed`, such as `genetic`, `weights`, `priors` and `missing`.

    Example:
        >>> import jbayes as jb
        >>> trial = {"time": [4, 7, 9, 12, 15, 15], "status": [1, 1, 1, 1, 1, 0], "arm": [0, 1] * 3}
        >>> model = jb.models.survival("time ~ arm", trial, event=("status", 1))
        >>> model.title, model.remarks[0]
        ('Weibull regression for 6 records: time ~ arm', '5 events (status = 1) and 1 censored times.')
    """
    known_names("family", [family], ("weibull", "exponential"))
    own = {"event": event, "upper": upper, "entry": entry, "sigma_prior": sigma_prior}
    return built(formula, data, options | own | {"family": family})


def built(formula: Any, data: Table, options: Mapping[str, Any]) -> Any:
    spec, entries = specified(formula, data, Options.of(**options))
    return (SurvivalModel if isinstance(spec.family, Weibull) else CoreModel)(spec, entries)
