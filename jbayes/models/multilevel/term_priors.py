"""A grouping's term: the covariance between its levels, and the priors of its sds."""

from typing import Any

import numpy as np

from jbayes.errors import InputError, listing, number_between
from jbayes.model.scale_priors import HalfT, ScalePrior, scale_prior
from jbayes.models.multilevel.grouping import Grouping
from jbayes.models.multilevel.structures import Descent, Rotated, Unrelated
from jbayes.models.multilevel.terms import Term


def term_of(
    grouping: Grouping, observed: np.ndarray, prior: Any, scale: float, lkj: float
) -> tuple[Term, Any]:
    """The term and its sparse K⁻¹. `prior` is None for the default, and () if it is known."""
    from scipy import sparse

    size, Z, relatives = len(grouping.ids), grouping.effect.Z[observed], grouping.relatives
    structure, inverse, unit = Unrelated(size), sparse.eye_array(size), 1.0
    if relatives is not None and relatives.pedigree is not None:
        structure, inverse = Descent.of(relatives.pedigree), relatives.pedigree.inverse()
    elif relatives is not None and relatives.matrix is not None:
        structure = Rotated.of(relatives.matrix, np.bincount(grouping.level[observed], None, size))
        unit = float(grouping.own_variance[grouping.level[observed]].mean())
    leverage = unit * Z.T @ Z / len(Z)
    if not np.diagonal(leverage).all():
        raise InputError(f"A slope of {grouping.name} is 0 in every row that has a response.")
    priors: tuple[ScalePrior, ...]
    if prior is None:
        priors = tuple(HalfT(s) for s in scale / np.sqrt(np.diagonal(leverage)))
    else:
        each = prior if isinstance(prior, list | tuple) else [prior] * Z.shape[1]
        priors = tuple(scale_prior(f"priors[{grouping.name!r}]", one) for one in each)
        if len(priors) not in (0, Z.shape[1]):
            raise InputError(
                f"priors[{grouping.name!r}] needs one for {listing(grouping.effect.labels)}."
            )
    multiple = relatives.multiple if relatives else 0
    lkj = number_between("lkj", lkj)
    return Term(grouping.name, Z.shape[1], structure, priors, lkj, leverage, multiple), inverse
