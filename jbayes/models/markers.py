"""Regression on all markers at once: Bayesian ridge, BayesA, BayesB, BayesC and the lasso."""

import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jbayes import random
from jbayes.errors import InputError, known_names, listing, number_between, whole_number
from jbayes.inputs import columns
from jbayes.inputs.formulas import Design
from jbayes.inputs.genotypes import as_genotypes
from jbayes.inputs.random_effects import mixed_design
from jbayes.model.data import as_arrays
from jbayes.model.scale_priors import HalfT, scale_prior
from jbayes.model.supports import interval, positive, real
from jbayes.models.builtin import numbers
from jbayes.models.genomic import law
from jbayes.models.genomic.model import MarkerModel, individuals_of
from jbayes.models.genomic.panel import Panel
from jbayes.models.genomic.slabs import LaplaceSlab, MarkerPrior, NormalSlab, StudentSlab
from jbayes.models.genomic.sweep import MarkerSweep
from jbayes.models.multilevel import assembly
from jbayes.models.multilevel.grouping import groupings
from jbayes.models.multilevel.interweaved import Sweep
from jbayes.models.multilevel.term_priors import Defaults
from jbayes.numerics.records import Array, Tree, Values

_TITLES = {
    "ridge": "Bayesian ridge",
    "bayes_a": "BayesA",
    "bayes_b": "BayesB",
    "bayes_c": "BayesC",
    "lasso": "Bayesian lasso",
}
_SCALED = {
    "genomic": "sd_marker × √({}{:.6g})",
    "marker": "sd_marker",
    "marker/residual": "sd_marker / sigma",
}


def markers(
    formula: str,
    data: Any,
    genotypes: Any,
    *,
    id: str | None = None,
    prior: str = "bayes_c",
    priors: Mapping[str, Any] | None = None,
    beta_prior: Any = "flat",
    centre: bool | None = None,
    df: int = 5,
    missing: str = "error",
) -> MarkerModel:
    """y = Xβ + Σ Z u + (centred genotypes) × effect + e.

    Args:
        formula: Fixed and grouped effects, as for `mixed`; "y ~ 1" for a mean alone.
        data: A data frame or a dict of columns. A missing response is predicted as `y_missing`.
        genotypes: A `jb.Genotypes`, an array or data frame that it accepts, or the path of a PLINK
            .bed file. Individuals without a record get predictions.
        id: The column of `data` that holds the genotypes' ids. Without it, rows join by position.
        prior: "ridge" (normal), "bayes_a" (Student t) or "lasso" (Laplace); or "bayes_c" and
            "bayes_b", which are normal and t for a share `pi` of the markers and 0 for the rest.
        priors: Priors on sds as for `mixed`; the two shapes of a beta prior as "pi"; and one of
            "genomic" (the sd of genomic values that the prior implies), "marker" (`sd_marker`) and
            "marker/residual" (`sd_marker / sigma`). By default pi is uniform and "genomic" half-t.
        beta_prior: As for `mixed`.
        centre: As for `mixed`.
        df: The degrees of freedom of BayesA's and BayesB's t law, from 3 to 30.
        missing: "error" or "drop", for rows that lack a predictor or a group.
    """
    known_names("prior", [prior], _TITLES)
    priors, sparse = assembly.by_name("priors", priors), prior in ("bayes_b", "bayes_c")
    own = {name: priors.pop(name) for name in (*_SCALED, *["pi"] * sparse) if name in priors}
    frame, genotypes = columns.as_frame(data), as_genotypes(genotypes)
    fixed, effects = mixed_design(formula, frame, missing, [id] if id else [])
    groups = groupings(effects, {})
    if taken := {"marker", "genomic"} & {grouping.name for grouping in groups}:
        raise InputError(f"The model uses the name {listing(taken)}; rename that column.")
    arranged = assembly.arrange(fixed, groups, {}, priors, beta_prior, centre=centre)
    values = arranged.data
    count = len(values["coordinates"].basis)
    if groups:
        values["system"] = Sweep.of(arranged.equations(), values["rows"], count)

    individual = individuals_of(
        frame.iloc[fixed.rows] if id else frame, id, genotypes.ids, len(genotypes)
    )
    individual, observed = individual if id else individual[fixed.rows], ~np.isnan(fixed.y)
    recorded = individual[observed]
    others = np.setdiff1d(np.arange(len(genotypes)), recorded)
    mean, gaps, varies = genotypes.tally()
    if not len(used := np.flatnonzero(varies)):
        raise InputError("No marker varies among the individuals.")
    panel = Panel.of(genotypes.codes, used, recorded, mean[used])
    place, grams = np.empty(len(genotypes), np.int32), panel.grams()
    place[np.concatenate([recorded, others])] = np.arange(len(recorded) + len(others))
    spread = np.trace(grams, axis1=1, axis2=2).sum() / len(recorded)
    if spread == 0:
        raise InputError("Every genotype of the individuals with records is missing.")
    law_of_effects = _marker_prior(prior, dict(own), df, spread, float(np.std(values["y"])))
    values |= {
        "panel": panel,
        "grams": grams,
        "others": Panel.of(genotypes.codes, used, others, mean[used]),
        "place": place,
        "unseen_individuals": individual[~observed],
        "marker_prior": law_of_effects,
    }

    params = ({"beta": real(count)} if count else {}) | assembly.variance_supports(values)
    params |= {"sd_marker": positive()} | ({"pi": interval(0, 1)} if sparse else {})
    params |= assembly.effect_supports(values) | {"effect": real(len(used))}
    dims, coords = assembly.labels(fixed, groups, arranged)
    dims |= {"effect": ["marker"], "genomic": ["individual"]} | (
        {"included": ["marker"]} if sparse else {}
    )
    names = np.arange(len(genotypes)) if genotypes.ids is None else genotypes.ids
    coords |= {"marker": genotypes.markers[used], "individual": names}
    normalized = assembly.normalized(fixed, values)
    describe = functools.partial(_describe, fixed, arranged.slopes)
    model = MarkerModel(
        f"{_TITLES[prior]} for {len(recorded):,} records and {len(used):,} markers: {formula}",
        describe(values),
        None if sparse else law.log_density,
        params,
        values,
        log_likelihood=law.log_likelihood,
        sample_prior=law.sample_prior if normalized is True else None,
        simulate=law.simulate,
        derived=law.derived,
        dims=dims,
        coords=coords,
        init=_start,
        sampler=MarkerSweep(),
        normalized=not sparse and normalized,
    )
    scalars = [f"var_{name}" for name in (*(g.name for g in groups), "genomic", "residual")]
    scalars += [f"{x}_{t.name}" for t in values["terms"] if t.prefix for x in ("sd", "corr")]
    model.keep = [*(name for name in assembly.small(params) if name != "effect"), "h2", *scalars]
    model.remarks += [
        *fixed.remarks,
        f"h2 = var_genomic / (var_genomic + {assembly.total_variance(values)})",
    ]
    if gaps[used].any():
        model.remarks.append(
            f"{gaps[used].sum():,} missing genotypes were set to the marker's mean."
        )
    if not varies.all():
        model.remarks.append(f"{(~varies).sum():,} markers have one value and were left out.")
    if len(others):
        model.remarks.append(f"{len(others):,} individuals have no record and are predicted.")
    model.describe, model.earlier_defaults = describe, arranged.earlier_defaults
    model.defaults = arranged.defaults
    if not own.keys() & _SCALED:
        model.defaults = functools.partial(_defaults, arranged.defaults)
    model.design, model.groupings, model.id = fixed, groups, id
    model.width, model.used, model.names = (
        len(varies),
        used,
        genotypes.markers if genotypes.named else None,
    )
    places = {"chromosome": genotypes.chromosome, "position": genotypes.position}
    model.map = {name: given[used] for name, given in places.items() if given is not None}
    model.span = genotypes.span
    return model


def _marker_prior(
    kind: str, given: dict[str, Any], df: int, spread: float, sd: float
) -> MarkerPrior:
    slab, pi = LaplaceSlab() if kind == "lasso" else NormalSlab(), None
    if kind in ("bayes_a", "bayes_b"):
        number_between("df", df, 2, 31)
        slab = StudentSlab(whole_number("df", df))
    if kind in ("bayes_b", "bayes_c"):
        shapes = numbers("priors['pi']", given.pop("pi", (1, 1)))
        if len(shapes) != 2 or shapes.min() <= 0:
            raise InputError("priors['pi'] must be the two shapes of a beta law, both above 0.")
        pi = shapes
    if len(given) > 1:
        raise InputError(f"priors has {listing(given)}, which all set sd_marker's. Choose one.")
    on, scale = given.popitem() if given else ("genomic", HalfT(sd))
    return MarkerPrior(slab, pi, scale_prior(f"priors[{on!r}]", scale), on, spread)


def _defaults(of_mixed: Defaults, data: Tree) -> dict[str, Any]:
    found, scale = of_mixed(data), as_arrays(HalfT(float(np.std(data["y"]))))
    return found | {"marker_prior": data["marker_prior"].replace(scale=scale)}


def _describe(fixed: Design, slopes: list[list[str]], data: Tree) -> dict[str, str]:
    prior = data["marker_prior"]
    sparse = prior.pi is not None
    found = assembly.describe_priors(fixed, slopes, data) | {
        "effect": f"{prior.slab}, sd sd_marker" + ", with probability pi; otherwise 0" * sparse,
        _SCALED[prior.on].format("pi × " * sparse, prior.spread): str(prior.scale),
    }
    return found | ({"pi": "Beta({:g}, {:g})".format(*prior.pi)} if sparse else {})


def _start(key: Array, data: Tree) -> Values:
    keys, prior = random.split(key, 3), data["marker_prior"]
    p, spread = dict(assembly.start(keys[0], data)), random.uniform(keys[1], 2)
    if prior.pi is not None:
        p["pi"] = (prior.pi[0] + 6 * spread[0]) / (prior.pi.sum() + 6)
    p["sd_marker"] = (
        data["misfit"] * (0.3 + 0.5 * spread[1]) / jnp.sqrt(prior.spread * p.get("pi", 1))
    )
    return law.with_marker_effects(keys[2], p, data)
