"""For float32: a mixed model restated for its least-squares residuals, in units of their sd."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jbayes.errors import InputError
from jbayes.model.centring import Affine
from jbayes.models.core.density import UNSEEN
from jbayes.models.equations.interweaved import Sweep
from jbayes.models.predictor.coefficients import Independent
from jbayes.models.predictor.terms import Term, rows_of
from jbayes.numerics.records import Tree

# The quantities that are in the response's unit, by the start of their names.
_IN_THE_UNIT = (
    "sigma",
    "sd_",
    "centred_sd_",
    "u_",
    "candidates",
    "breeding_value",
    "effect",
    "genomic",
)
# The factor by which float32's rounding may grow and leave estimates right to three digits.
_WORST_CONDITION = 1e4


def centred(data: Tree, names: Iterable[str]) -> tuple[dict[str, Any], dict[str, Affine]]:
    """`names` are the model's quantities."""
    coordinates, known, prior = data["coordinates"], data["known"], data["beta_prior"]
    origin, X = known.get("beta", coordinates.centre), rows_of(data).X
    unit = float(data["misfit"] or known["sigma"])
    for term in data["terms"]:
        _require_conditioned(term, data)
    # Independent priors stay independent only if the columns are not mixed.
    basis = np.zeros((X.shape[1],) * 2) if "beta" in known else coordinates.basis * np.sqrt(len(X))
    if prior is not None:
        basis = np.diag(np.sqrt(len(X)) / np.linalg.norm(X, axis=0))
        prior = Independent(
            *(x / (unit * np.diagonal(basis)) for x in (prior[0] - origin, prior[1]))
        )

    def turned(records: Tree) -> dict[str, Any]:
        own = {"offset": 0 * records["offset"]} if "offset" in records else {}
        if "X" in records:
            return own | {"X": records["X"] @ basis}
        return own | {"rows": records["rows"].replace(X=records["rows"].X @ basis)}

    unseen = data["unseen"]
    found = data | turned(data)
    found |= {
        "y": (data["y"] - data.get("offset", 0) - X @ origin) / unit,
        "unseen": unseen | turned(unseen),
        "terms": tuple(
            term.replace(
                priors=tuple(each.in_units_of(unit) for each in term.priors),
                wishart=term.wishart and term.wishart.replace(scale=term.wishart.scale / unit**2),
            )
            for term in data["terms"]
        ),
        "known": {name: 0 * x if name == "beta" else x / unit for name, x in known.items()},
        "beta_prior": prior,
        "sigma_prior": data["sigma_prior"] and data["sigma_prior"].in_units_of(unit),
        "misfit": data["misfit"] / unit,
    }
    back = {name: Affine(unit) for name in names if name.startswith(_IN_THE_UNIT)}
    back |= {name: Affine(unit**2) for name in names if name.startswith(("var_", "cov_"))}
    back[UNSEEN] = Affine(unit, rows_of(unseen).X @ origin + unseen.get("offset", 0))
    if "beta" not in known:
        inverse, back["beta"] = np.linalg.inv(basis), Affine(unit * basis, origin)
        found["coordinates"] = coordinates.replace(
            centre=0 * origin, basis=inverse @ coordinates.basis
        )
        if isinstance(sweep := data.get("system"), Sweep):
            found["system"] = sweep.replace(shifts=tuple(b @ inverse.T for b in sweep.shifts))
    if (markers := data.get("marker_prior")) and markers.on != "marker/residual":
        found["marker_prior"] = markers.replace(scale=markers.scale.in_units_of(unit))
    return found, back


def _require_conditioned(term: Term, data: Tree) -> None:
    """Refuses rounding errors that no check of the density would reveal.

    They come with known variances, and when centred slopes are mapped back.
    """
    known, cause = data["known"], ""
    if term.bases is not None:
        sizes = np.sqrt(np.diagonal(term.leverage))
        if (np.abs(term.bases[0]) * sizes[:, None] / sizes).max() > _WORST_CONDITION:
            cause = f"A slope of {term.name} is on a covariate too far from 0"
    if {term.sd, "sigma"} <= set(known):
        signal = (
            (term.covariance(known) * term.leverage).sum() * len(data["y"]) / term.structure.size
        )
        if signal > _WORST_CONDITION * known["sigma"] ** 2:
            cause = f"The variance of {term.name} is too large beside the residual's"
    if cause:
        raise InputError(f'{cause} for float32. Use dtype="float64".')
