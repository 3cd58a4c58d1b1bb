"""The density of a marker model: a mixed model for what the markers leave of the response.

Beside a mixed model's entries, `data` holds the `panel` of the records, that of the `others`, who
have none, each individual's `place` in the two, and the individual of each unseen row.
"""

import jax.numpy as jnp

from jbayes import random
from jbayes.models.multilevel import terms
from jbayes.models.multilevel.terms import UNSEEN
from jbayes.numerics.records import Array, Tree, Values


def recorded(p: Values, data: Tree) -> Array:
    """The genomic value of each record."""
    return data["panel"].times(p["effect"][:, None])[0]


def everyone(of_records: Array, effects: Array, data: Tree) -> Array:
    """The genomic values of all individuals, as (chain, individual)."""
    if data["others"].codes.size:
        of_records = jnp.concatenate([of_records, data["others"].times(effects)], axis=1)
    return of_records[:, data["place"]]


def unseen_part(p: Values, data: Tree) -> Array:
    values = everyone(recorded(p, data)[None], p["effect"][:, None], data)
    return values[0, data["unseen_individuals"]]


def log_likelihood(p: Values, data: Tree) -> Array:
    return terms.log_likelihood(p, data | {"y": data["y"] - recorded(p, data)})


def log_density(p: Values, data: Tree) -> Array:
    prior, sd = data["marker_prior"], p["sd_marker"]
    total = prior.log_density(p) + (prior.slab.log_density(p["effect"] / sd) - jnp.log(sd)).sum()
    if UNSEEN in p:
        p = {**p, UNSEEN: p[UNSEEN] - unseen_part(p, data)}
    return total + terms.log_density(p, data | {"y": data["y"] - recorded(p, data)})


def with_marker_effects(key: Array, p: Values, data: Tree) -> Values:
    p = {**p, "effect": data["marker_prior"].sample_effects(key, p, data["panel"].size)}
    return p | ({UNSEEN: p[UNSEEN] + unseen_part(p, data)} if UNSEEN in p else {})


def sample_prior(key: Array, data: Tree) -> Values:
    keys = random.split(key, 3)
    p = terms.sample_prior(keys[0], data)
    return with_marker_effects(keys[1], {**p, **data["marker_prior"].sample(keys[2], p)}, data)


def simulate(key: Array, p: Values, data: Tree) -> Values:
    return {"y": terms.simulate(key, p, data)["y"] + recorded(p, data)}


def summaries(p: Values, of_records: Array, data: Tree) -> Values:
    """The variance of the genomic values among the records, and its share of the whole."""
    found = dict(terms.variance_components(p, data)) | {"var_genomic": of_records.var()}
    others = sum(term.variance(p) for term in data["terms"]) + p["sigma"] ** 2
    found["h2"] = found["var_genomic"] / (found["var_genomic"] + others)
    return found | ({"included": 1.0 * (p["effect"] != 0)} if "pi" in p else {})


def derived(p: Values, data: Tree) -> Values:
    of_records = recorded(p, data)
    values = everyone(of_records[None], p["effect"][:, None], data)[0]
    return {**summaries(p, of_records, data), "genomic": values}
