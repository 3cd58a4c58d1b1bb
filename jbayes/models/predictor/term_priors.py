"""Builds a random term from its grouping, with the scales of its default priors."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jbayes.errors import InputError, number_between
from jbayes.models.predictor import maternal, slopes
from jbayes.models.predictor.covariances import GivenPrior, given_prior, sds_and_partials
from jbayes.models.predictor.grouping import Grouping
from jbayes.models.predictor.structures import Descent, Rotated, SingleStep, Unrelated
from jbayes.models.predictor.terms import Term, by_coefficient

if TYPE_CHECKING:
    from scipy import sparse

# A covariate whose mean is more sds than this from 0 has an intercept that no record is near.
_REMOTE = 5.0


class Built(NamedTuple):
    """A term, with what only the host needs of it."""

    # It has the priors that were given. Default ones are added later.
    term: Term
    # The sparse K⁻¹.
    inverse: "sparse.sparray"
    columns: slopes.Columns
    # Each sd's default prior has the response's scale divided by this; None without defaults.
    sizes: np.ndarray | None
    # With a pedigree, each animal's generation.
    generations: np.ndarray | None = None


def term_of(
    grouping: Grouping,
    observed: np.ndarray,
    repeats: np.ndarray,
    weights: np.ndarray | None,
    prior: Any,
    lkj: float,
    centre: bool | None,
    free_mean: bool,
    known: np.ndarray | None = None,
) -> Built:
    """`prior` is None for the default, and `known` is the covariance matrix if it was given.

    Each observed row stands for `repeats` records, and has `weights` in the equations, if the model
    has any. `free_mean` says that the fixed effects can take up whatever all levels share.
    """
    size, Z, relatives = len(grouping.ids), grouping.effect.Z[observed], grouping.relatives
    levels, width = by_coefficient(grouping.level[observed]).T, Z.shape[1]
    shared = {} if grouping.shared is None else grouping.shared
    if "structure" not in shared:
        shared["structure"] = _structure(grouping, levels[0], weights)
    (structure, inverse, generations), unit, shares = shared["structure"], 1.0, None
    if relatives is not None and relatives.matrix is not None:
        unit = float(np.average(grouping.own_variance[levels[0]], weights=repeats))
        if centre is not False:
            shares = np.bincount(levels[0], repeats, size) / repeats.sum()
            common = float(shares @ relatives.matrix @ shares) * free_mean
            unit -= common if common < (1 - 1e-9) * unit else 0
    kinship = unit * (
        maternal.kinship(relatives, levels, repeats) if grouping.roles else np.ones(1)
    )
    is_plain = known is not None or grouping.roles
    columns = (
        slopes.as_given(grouping.effect)
        if is_plain
        else _columns(grouping, observed, prior, centre)
    )
    Z = Z if columns.basis is None else Z @ columns.basis
    leverage = kinship * (Z.T * repeats @ Z) / repeats.sum()
    if not np.diagonal(leverage).all():
        raise InputError(f"A slope of {grouping.name} is 0 in every row that has a response.")
    sizes, given = None, GivenPrior((), None)
    if known is None and prior is None:
        sizes = np.where(np.isnan(columns.sizes), np.sqrt(np.diagonal(leverage)), columns.sizes)
    elif known is None:
        given = given_prior(grouping.name, prior, columns.labels)
    term = Term(
        grouping.name,
        width,
        structure,
        given.priors,
        number_between("lkj", lkj),
        leverage,
        relatives.multiple if relatives else 0,
        None if columns.basis is None else np.stack([columns.basis, np.linalg.inv(columns.basis)]),
        shares if grouping.effect.is_intercept else None,
        given.wishart,
        sds_and_partials(known)[1] if known is not None and width > 1 else None,
        kinship if relatives and not grouping.effect.is_intercept else None,
        tuple(each.name for each in grouping.roles),
        grouping.kernel_of,
    )
    return Built(term, inverse, columns, sizes, generations)


def _structure(
    grouping: Grouping, level: np.ndarray, weights: np.ndarray | None
) -> tuple[Unrelated, Any, np.ndarray | None]:
    """The term's structure, its sparse K⁻¹, and with a pedigree the animals' generations."""
    from scipy import sparse

    size, relatives = len(grouping.ids), grouping.relatives
    if relatives is not None and (pedigree := relatives.pedigree) is not None:
        if (known := relatives.genotyped) is not None:
            return SingleStep.of(pedigree, known), known.inverse(pedigree), pedigree.generation
        return Descent.of(pedigree), pedigree.inverse(), pedigree.generation
    if relatives is not None and relatives.matrix is not None:
        information = np.ones(size) if weights is None else np.bincount(level, weights, size)
        return (
            Rotated.of(grouping.name, relatives.matrix, information),
            sparse.eye_array(size),
            None,
        )
    return Unrelated(size), sparse.eye_array(size), None


def _columns(
    grouping: Grouping, observed: np.ndarray, prior: Any, centre: bool | None
) -> slopes.Columns:
    """A prior that the user gives is for the columns as they stand, unless `centre` says not."""
    effect = grouping.effect
    if centre or (centre is None and prior is None):
        return slopes.centred(effect, observed)
    if centre is None and len(effect.labels) > 1:
        Z = effect.Z[observed]
        remote = (np.abs(Z.mean(0)) > _REMOTE * Z.std(0)) & (np.ptp(Z, axis=0) > 0)
        remote &= ~np.isin(Z, (0, 1)).all(0)
        if remote.any() and slopes.centred(effect, observed).basis is not None:
            name = effect.labels[remote.argmax()]
            raise InputError(
                f"{name} is far from 0, so priors[{grouping.name!r}] and the prior of the "
                f"correlation would overrule the data if they held at {name} = 0. Pass centre=True "
                "to put them at its mean, or centre=False if 0 is meant."
            )
    return slopes.as_given(effect)
