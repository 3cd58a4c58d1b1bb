"""Regression on all markers at once: Bayesian ridge, BayesA, BayesB, BayesC and the lasso."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jbayes.errors import InputError, known_names, listing, number_between, whole_number
from jbayes.inputs import columns
from jbayes.inputs.annotations import Table
from jbayes.inputs.genotypes import as_genotypes
from jbayes.model.scale_priors import scale_prior
from jbayes.models.builtin import numbers
from jbayes.models.core.specification import Options, by_name, specified
from jbayes.models.core.survival import SurvivalModel
from jbayes.models.families.times import Weibull
from jbayes.models.markers.model import SCALED, TITLES, MarkerModel, RecordGenotypes
from jbayes.models.markers.results import individuals_of
from jbayes.models.markers.slabs import LaplaceSlab, MarkerPrior, NormalSlab, StudentSlab

if TYPE_CHECKING:
    from jbayes.inputs.genotypes import GenotypesLike


class SurvivalMarkerModel(MarkerModel, SurvivalModel):
    """A regression of survival times on all markers."""


def markers(
    formula: str,
    data: Table,
    genotypes: "GenotypesLike",
    *,
    id: str | None = None,
    prior: str = "bayes_c",
    priors: Mapping[Any, Any] | None = None,
    df: int = 5,
    **options: Any,
) -> MarkerModel:
    """Whole-genome regression, with the predictor Xβ + Σ Z u + (centred genotypes) × effect.

    The priors of the effects are BayesA and BayesB (Meuwissen et al. 2001), BayesCπ (Habier et al.
    2011), the Bayesian lasso (Park and Casella 2008) and ridge. The response may be of any family.

    Args:
        formula: Fixed and grouped effects, as for `mixed`; "y ~ 1" for a mean alone.
        data: A data frame or a dict of columns, each (row,). A missing response is predicted.
        genotypes: A `jb.Genotypes`, an array or data frame (individual, marker), or the path of a
            PLINK .bed file. Individuals without a record get predictions.
        id: The column of `data` that holds the genotypes' ids. Without it, rows join by position.
        prior: "ridge" (normal), "bayes_a" (Student t) or "lasso" (Laplace); or "bayes_c" and
            "bayes_b", which are normal and t for a share `pi` of the markers and 0 for the rest.
        priors: As for `mixed`; the two shapes of a beta prior as "pi"; and one of "genomic" (the sd
            of genomic values that the prior implies), "marker" (`sd_marker`) and "marker/residual"
            (`sd_marker / sigma`). By default pi is uniform and "genomic" half-t.
        df: The degrees of freedom of BayesA's and BayesB's t prior, from 3 to 30.
        **options: As for `mixed`, such as `family`, `weights`, `genetic` and `missing`.

    Example:
        >>> import jbayes as jb
        >>> lines = {"y": [4.1, 5.3, 6.2, 4.8]}
        >>> genotypes = [[0, 1, 2], [1, 1, 0], [2, 0, 1], [0, 2, 1]]
        >>> print(jb.models.markers("y ~ 1", lines, genotypes, prior="bayes_c"))
        BayesC for 4 records and 3 markers: y ~ 1
        h2 = var_genomic / (var_genomic + var_residual)
        Priors:
          beta ~ flat
          sigma ~ half-t(3 df, scale 0.7649)
          effect ~ normal, sd sd_marker, with probability pi; otherwise 0
          sd_marker × √(pi × 1.6875) ~ half-t(3 df, scale 0.7649)
          pi ~ Beta(1, 1)
    """
    known_names("prior", [prior], TITLES)
    if options.get("method") not in (None, "gibbs"):
        raise InputError('A marker model takes method="gibbs", for the plain sweep, or no method.')
    priors, sparse = by_name("priors", priors), prior in ("bayes_b", "bayes_c")
    own = {name: priors.pop(name) for name in (*SCALED, *["pi"] * sparse) if name in priors}
    frame, genotypes = columns.as_frame(data), as_genotypes(genotypes)
    spec, entries = specified(
        formula, frame, Options.of(priors=priors, **options), [id] if id else []
    )
    if taken := {"marker", "genomic"} & {grouping.name for grouping in spec.groupings}:
        raise InputError(f"The model uses the name {listing(taken)}; rename that column.")
    rows = spec.design.rows
    individual = individuals_of(
        frame.iloc[rows] if id else frame, id, genotypes.ids, len(genotypes)
    )
    genotyped = RecordGenotypes(genotypes, individual if id else individual[rows], id, prior)
    kind = SurvivalMarkerModel if isinstance(spec.family, Weibull) else MarkerModel
    return kind(
        dataclasses.replace(spec, has_markers=True),
        entries,
        genotyped,
        _marker_prior(prior, own, df),
    )


def _marker_prior(kind: str, given: dict[str, Any], df: int) -> MarkerPrior:
    """Its `scale` is None for the default, and its `spread` is left to the model."""
    slab, pi = LaplaceSlab() if kind == "lasso" else NormalSlab(), None
    if kind in ("bayes_a", "bayes_b"):
        number_between("df", df, 2, 31)
        slab = StudentSlab(whole_number("df", df))
    if kind in ("bayes_b", "bayes_c"):
        pi = numbers("priors['pi']", given.pop("pi", (1, 1)))
        if len(pi) != 2 or pi.min() <= 0:
            raise InputError("priors['pi'] must be the two shapes of a beta prior, both above 0.")
    if len(given) > 1:
        raise InputError(f"priors has {listing(given)}, which all set sd_marker's. Choose one.")
    on, scale = given.popitem() if given else ("genomic", None)
    law: Any = scale and scale_prior(f"priors[{on!r}]", scale)
    return MarkerPrior(slab, pi, law, on, None)
