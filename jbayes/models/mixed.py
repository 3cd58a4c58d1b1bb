"""Linear mixed models: grouped effects, random slopes, and sire, animal and GBLUP models."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jbayes.errors import InputError, known_names
from jbayes.inputs import ids
from jbayes.inputs.random_effects import mixed_design
from jbayes.inputs.relatives import Animal
from jbayes.model.space import Space
from jbayes.model.supports import real
from jbayes.models.multilevel import assembly
from jbayes.models.multilevel import terms as law
from jbayes.models.multilevel.collapsed import Bordered, Collapsed
from jbayes.models.multilevel.grouping import Grouping, groupings
from jbayes.models.multilevel.interweaved import Sweep, interweaved
from jbayes.models.multilevel.model import CANDIDATES, MixedModel
from jbayes.numerics.elimination import UPDATE_COST, Plan
from jbayes.numerics.records import Tree, Values

# A factorisation pays if it costs less than this many flops, or than this many Gibbs sweeps.
_CHEAP, _SWEEPS = 3e8, 60
_LARGEST_CORE = 6000
_MOST_INVERSION_WORK = 3e11


def mixed(
    formula: str,
    data: Any,
    *,
    genetic: Mapping[str, Animal] | None = None,
    variances: Mapping[str, float] | None = None,
    priors: Mapping[str, Any] | None = None,
    beta_prior: Any = "flat",
    mean: Any = None,
    lkj: float = 1.0,
    centre: bool | None = None,
    candidates: Sequence[Any] = (),
    missing: str = "error",
    method: str | None = None,
) -> MixedModel:
    """y = Xβ + Σ Z u + e, with normal effects and residuals.

    Args:
        formula: In lme4's notation: (1 | g), (x | g), (0 + x | g), (x || g), (1 | a/b), (1 | a:b).
            A second (1 | id) for a genetic column is the permanent-environment effect, `id_pe`.
        data: A data frame or a dict of columns. A missing response is predicted as `y_missing`.
        genetic: `jb.Animal(...)` or `jb.Sire(...)`, by the column that holds the ids.
        variances: Known variances, by the term's name or "residual". If all are known, `jb.exact`
            gives BLUP and PEV.
        priors: For the sd of a term or of the "residual", `jb.priors.HalfT` or
            `jb.priors.InverseGamma`; a list for a term with slopes. The default is half-t with
            3 degrees of freedom and the response's sd as scale.
        beta_prior: "flat", (mean, sd) for independent normal priors, or a dict of such by term.
        mean: The known value of β: one number for a model with an intercept alone.
        lkj: The shape of the LKJ prior on correlations; 1 is uniform.
        centre: Whether the prior of correlated slopes is for centred covariates, and for a factor's
            levels in place of its contrasts. By default it is, unless `priors` names the term.
            False also takes a relationship matrix as it stands, in its prior and in `h2`.
        candidates: Animals whose draws are stored even in a large model, to compare them.
        missing: "error" or "drop", for rows that lack a predictor or a group.
        method: "collapsed" or "gibbs". By default the first, unless the equations are too large.
    """
    known_names("method", [method or "gibbs"], ("collapsed", "gibbs"))
    genetic, priors = assembly.by_name("genetic", genetic), assembly.by_name("priors", priors)
    variances = assembly.by_name("variances", variances)
    fixed, effects = mixed_design(formula, data, missing)
    if not effects:
        raise InputError("The formula has no random effect such as (1 | group); use models.linear.")
    groups = groupings(effects, genetic)
    arranged = assembly.arrange(fixed, groups, variances, priors, beta_prior, mean, lkj, centre)
    values = arranged.data
    terms, count = values["terms"], len(values["coordinates"].basis)
    spreads = assembly.variance_supports(values)
    params = ({"beta": real(count)} if count else {}) | spreads | assembly.effect_supports(values)

    equations = arranged.equations()
    plan = Bordered.plan(equations, count)
    if method == "collapsed" and plan.core > _LARGEST_CORE:
        raise InputError(
            f"The equations leave a dense core of {plan.core:,} unknowns, and the most is "
            f'{_LARGEST_CORE:,}. Use method="gibbs".'
        )
    sweep = UPDATE_COST * (equations.gram.nnz + equations.prior.nnz)
    pays = plan.cost < max(_CHEAP, _SWEEPS * sweep) and plan.core <= _LARGEST_CORE
    sampler: Any = Collapsed(tuple(spreads))
    if method == "collapsed" or (method is None and pays):
        values["system"] = Bordered.of(equations, plan, count)
    else:
        values["system"] = Sweep.of(equations, values["rows"], count)
        sampler = interweaved(Space.of(params), tuple(spreads), terms)

    dims, coords = assembly.labels(fixed, groups, arranged)
    if len(candidates):
        values[CANDIDATES], coords["candidate"] = _candidates(candidates, groups)
        dims[CANDIDATES] = ["candidate"]
    normalized = assembly.normalized(fixed, values)
    describe = functools.partial(assembly.describe_priors, fixed, arranged.slopes)
    model = MixedModel(
        f"Linear mixed model for {len(values['y']):,} records: {' '.join(formula.split())}",
        describe(values),
        law.log_density,
        params,
        values,
        log_likelihood=law.log_likelihood,
        sample_prior=law.sample_prior if normalized is True else None,
        simulate=law.simulate,
        derived=_derived if spreads or len(candidates) else None,
        dims=dims,
        coords=coords,
        init=assembly.start,
        sampler=sampler,
        normalized=normalized,
    )
    if len(stored := assembly.small(params)) < len(params):
        derived = model.traced_derived()
        model.keep = [*stored, *(derived.program.results if derived else ())]
    model.remarks += [*fixed.remarks, *_remarks(groups, values)]
    model.design, model.groupings = fixed, groups
    model.defaults, model.describe = arranged.defaults, describe
    model.earlier_defaults = arranged.earlier_defaults
    model.equations = equations if plan.core <= _LARGEST_CORE or _invertible(plan) else None
    model.invertible, model.factorable = _invertible(plan), plan.core <= _LARGEST_CORE
    return model


def _invertible(plan: Plan) -> bool:
    return plan.size * plan.slots < _MOST_INVERSION_WORK


def _derived(p: Values, data: Tree) -> Values:
    found = dict(law.variance_components(p, data)) if assembly.variance_supports(data) else {}
    if CANDIDATES in data:
        (term,) = law.heritabilities(data["terms"]).values()
        found[CANDIDATES] = p[term.u][data[CANDIDATES]]
    return found


def _candidates(chosen: Sequence[Any], groups: Sequence[Grouping]) -> tuple[np.ndarray, np.ndarray]:
    genetic = [grouping for grouping in groups if grouping.relatives]
    if len(genetic) != 1:
        raise InputError("candidates needs a model with exactly one genetic effect.")
    places = np.unique(ids.positions("candidates", list(chosen), genetic[0].ids, "the model"))
    return places, genetic[0].ids[places]


def _remarks(groups: Sequence[Grouping], data: Tree) -> list[str]:
    terms, total, found = data["terms"], assembly.total_variance(data), []
    for label, term in law.heritabilities(terms).items():
        times = f"{term.multiple} × " * (term.multiple > 1)
        found.append(f"{label} = {times}{assembly.share(term)} / ({total})")
    for grouping, term, level in zip(groups, terms, data["rows"].levels, strict=True):
        alone = sum(other.effect.group == grouping.effect.group for other in groups) == 1
        if term.multiple == 1 and term.priors and alone and np.bincount(level).max() > 1:
            found.append(
                f"Some levels of {term.name} have several records, and their lasting environment "
                f"counts as genetic. A second (1 | {term.name}) separates it."
            )
    return found
