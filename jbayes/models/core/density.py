"""The model's log density, prior draws and simulation, as functions of the parameters `p` and `data`.

`data` holds the `family`, the observed records, the covariates of the rows without a response
(`unseen`), the `terms`, the `known` values, and the priors. With markers it has their `panel` too.
"""

import jax.numpy as jnp

from jbayes import random
from jbayes.model.supports import Support, real
from jbayes.models.core.records import with_records
from jbayes.models.predictor.terms import (
    as_declared,
    by_coefficient,
    complete,
    fixed_term,
    offset_of,
    predictor,
    random_terms,
    rows_of,
)
from jbayes.numerics.records import Array, Tree, Values

UNSEEN = "y_missing"


def scale_supports(data: Tree) -> dict[str, Support]:
    """The unknown variances and correlations, and the family's own parameters."""
    found = {name: s for term in data["terms"] for name, s in term.supports().items()}
    return found | data["family"].supports(data)


def effect_supports(data: Tree) -> dict[str, Support]:
    found = {term.u: term.effect_support() for term in random_terms(data)}
    return found | ({UNSEEN: real(count_unseen(data))} if draws_unseen(data) else {})


def count_unseen(data: Tree) -> int:
    return len(rows_of(data["unseen"]).X)


def draws_unseen(data: Tree) -> bool:
    return data["family"].missing == UNSEEN and count_unseen(data) > 0


def genomic_values(p: Values, data: Tree) -> Array:
    """Each record's genomic value; 0 without markers."""
    return data["panel"].times(p["effect"][:, None])[0] if "panel" in data else 0.0


def linear_predictor(p: Values, data: Tree, genomic: Array = None) -> Array:
    """`genomic` saves the pass over the markers, where their sum is at hand."""
    genomic = genomic_values(p, data) if genomic is None else genomic
    return predictor(p, data) + offset_of(data) + genomic


def of_individuals(of_records: Array, effects: Array, data: Tree) -> Array:
    """The genomic values of all individuals, as (chain, individual)."""
    if data["others"].codes.size:
        of_records = jnp.concatenate([of_records, data["others"].times(effects)], axis=1)
    return of_records[:, data["place"]]


def unseen(p: Values, data: Tree, individuals: Array = None) -> tuple[Array, Tree]:
    """The predictor and the data of the rows without a response."""
    genomic, own = 0.0, with_records(data, data["unseen"])
    if "panel" in data:
        if individuals is None:
            recorded = genomic_values(p, data)[None]
            individuals = of_individuals(recorded, p["effect"][:, None], data)[0]
        genomic = individuals[data["unseen_individuals"]]
    return linear_predictor(p, own, genomic), own


def draw_unseen(key: Array, p: Values, data: Tree, individuals: Array = None) -> dict[str, Array]:
    if not draws_unseen(data):
        return {}
    p = complete(p, data)
    return {UNSEEN: data["family"].simulate(key, p, *unseen(p, data, individuals))["y"]}


def log_likelihood(p: Values, data: Tree) -> Array:
    """The effects of new groups, whose levels are past a term's last, are integrated out."""
    p, rows, variance = complete(p, data), rows_of(data), None
    for term, fresh, level, Z in zip(
        data["terms"], data["new_levels"], rows.levels, rows.Z, strict=True
    ):
        if len(fresh):
            p[term.u] = term.as_parameter(jnp.pad(term.effects(p), ((0, len(fresh)), (0, 0))))
            own = term.prior_variance(p, Z * (by_coefficient(level) >= term.structure.size))
            variance = own if variance is None else variance + own
    family, eta = data["family"], linear_predictor(p, data)
    if variance is None:
        return family.log_likelihood(p, eta, data)
    return family.log_likelihood_over(p, eta, variance, data)


def log_prior_of_scales(p: Values, data: Tree) -> Array:
    return sum(term.log_prior(p) for term in data["terms"]) + data["family"].log_prior(p, data)


def log_prior_of_beta(p: Values, data: Tree) -> Array:
    """`p` must have been through `complete`."""
    total = 0.0 if data["beta_prior"] is None else data["beta_prior"].log_density(p["beta"])
    if (term := fixed_term(data)) is not None:
        total += term.log_density(p, term.squares(p)) + term.log_constant()
    return total


def log_density(p: Values, data: Tree) -> Array:
    p = complete(p, data)
    total = (
        log_likelihood(p, data).sum() + log_prior_of_scales(p, data) + log_prior_of_beta(p, data)
    )
    for term in random_terms(data):
        total += term.log_density(p, term.squares(p)) + term.log_constant()
    if "marker_prior" in data:
        total += data["marker_prior"].log_density_of_all(p)
    if UNSEEN in p:
        eta, own = unseen(p, data)
        # A record of weight 0 is predicted as one of weight 1.
        family, own = data["family"], own | {"y": p[UNSEEN]}
        total += (family.log_kernel(p, eta, own) + family.log_constant(own)).sum()
    return total


def with_effects(key: Array, p: Values, data: Tree) -> dict[str, Array]:
    """`p` with all effects and missing responses drawn from their prior."""
    terms, known = random_terms(data), complete(p, data)
    keys = random.split(key, len(terms) + 2)
    p = {**p, **{term.u: term.sample_effects(keys[i], known) for i, term in enumerate(terms)}}
    if "marker_prior" in data:
        p["effect"] = data["marker_prior"].sample_effects(keys[-1], p, data["panel"].size)
    return p | draw_unseen(keys[-2], p, data)


def sample_prior(key: Array, data: Tree) -> Values:
    keys, p = random.split(key, len(data["terms"]) + 4), dict[str, Array]()
    for index, term in enumerate(data["terms"]):
        p |= term.sample_covariance(keys[index])
    if data["beta_prior"] is not None:
        p["beta"] = data["beta_prior"].sample(keys[-2])
    p |= data["family"].sample_prior(keys[-1], data["known"] | p, data)
    if "marker_prior" in data:
        p |= data["marker_prior"].sample(keys[-4], data["known"] | p)
    if (term := fixed_term(data)) is not None:
        p[term.u] = term.sample_effects(keys[len(data["terms"]) - 1], p)
    return with_effects(keys[-3], as_declared(p, data), data)


def with_new_groups(key: Array, p: Values, data: Tree) -> dict[str, Array]:
    """Levels past a term's last are new groups, whose effects come from the prior."""
    p = complete(p, data)
    for index, (term, count) in enumerate(zip(data["terms"], data["new_levels"], strict=True)):
        if len(count):
            fresh = random.normal(key, (len(count), term.width), stream=index) @ term.root(p).T
            p[term.u] = term.as_parameter(jnp.concatenate([term.effects(p), fresh]))
    return p


def simulate(key: Array, p: Values, data: Tree) -> Values:
    first, second = random.split(key)
    p = with_new_groups(first, p, data)
    return data["family"].simulate(second, p, linear_predictor(p, data), data)
