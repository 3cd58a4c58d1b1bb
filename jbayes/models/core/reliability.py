"""The reliability 1 − PEV / prior variance, given the variances and averaged over their posterior.

A fit's own PEV also holds how far each BLUP moves with the variances. For an outstanding animal that
can exceed its whole prior variance, unless there are very many records.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jbayes.inference.mapping import flattened
from jbayes.model.target import each_chain
from jbayes.models.core import combinations
from jbayes.models.core.combinations import Linear
from jbayes.models.core.density import scale_supports
from jbayes.models.core.merit import Merit, Part
from jbayes.models.equations.blup import Blup
from jbayes.models.predictor.structures import Rotated
from jbayes.numerics.programs import precision
from jbayes.numerics.records import Array, Values

if TYPE_CHECKING:
    from jbayes.models.core.model import CoreModel
    from jbayes.models.predictor.terms import Term

# The fewest and most draws of the variances at which the equations are solved.
_FEWEST_STRATA, _MOST_STRATA = 8, 256
# The most unknowns in a dense block, which is inverted at each such draw.
_LARGEST_DENSE = 3000
# A regression on the variances needs this many draws for each of them.
_DRAWS_A_COLUMN = 50


def reliabilities(
    model: Any,
    posterior: Any,
    merit: Merit,
    animals: np.ndarray,
    weights: np.ndarray,
    forms: Sequence[Linear],
    pev: np.ndarray | None,
) -> np.ndarray:
    """The reliability of each animal's random part times each row of `weights`, given as `forms`.

    `pev` is their posterior variance, if that is at hand.
    """
    scales = scales_of(model, posterior)
    own = [
        model.own_variances(p)[at[animals]] for p, at in zip(merit.parts, merit.places, strict=True)
    ]
    spreads = merit.factor**2 * np.array(
        np.broadcast_arrays(*(variances(model, part, weights, scales) for part in merit.parts))
    )

    def prior(spreads: np.ndarray) -> np.ndarray:
        """(row, draw), from (part, weights, draw)."""
        return np.tensordot(own, spreads, (0, 0)).reshape(-1, spreads.shape[-1])

    is_drawn = not isinstance(posterior, Blup) and set(scales) <= set(posterior.raw.values)
    if is_drawn and _has_selected_inverse(model, merit):
        integrated = model.integrated()
        theta = integrated.points(posterior.raw)
        spreads = np.broadcast_to(spreads, (*spreads.shape[:2], theta.shape[1]))
        count = min(integrated.affordable(_FEWEST_STRATA), _MOST_STRATA, theta.shape[1])
        # The middles of equal strata of heritability leave little Monte Carlo error.
        sigma = np.log(scales.get("sigma", np.ones(theta.shape[1]))).reshape(-1, theta.shape[1])
        order = np.argsort(np.log(spreads.sum(0)).mean(0) - 2 * sigma.mean(0))
        chosen = order[((np.arange(count) + 0.5) * len(order) / count).astype(int)]
        each = integrated.variances(theta[:, chosen], forms[-1])
        shares = ((v / prior(spreads[..., chosen[at]])).sum(1) for at, v in each)
        return np.clip(1 - sum(shares) / count, 0, 1)
    if is_drawn and (drawn := combinations.stored(posterior, forms)) is not None:
        standard = drawn.reshape(len(drawn), -1) / np.sqrt(prior(spreads))
        return np.clip(1 - _conditional_variance(standard, scales), 0, 1)
    pev = combinations.summarised(posterior, forms)["sd"] ** 2 if pev is None else pev
    return np.clip(1 - pev / prior(spreads.mean(-1, keepdims=True))[:, 0], 0, 1)


def scales_of(model: "CoreModel", posterior: Any) -> dict[str, np.ndarray]:
    """The variance parameters, with draws last. If some were not stored, one typical point."""
    names = [
        name for name in (*scale_supports(model.data), "sd_marker", "pi") if name in model.params
    ]
    if not names or set(names) <= set(posterior.raw.values):
        return flattened(posterior.raw.only(names)) if names else {}
    found = {name: np.full((*model.params[name].shape, 1), np.nan) for name in names}
    for name in found.keys() & posterior.raw.shapes.keys():
        mean, sd = posterior.summary(name)[["mean", "sd"]].to_numpy().T
        found[name][..., 0] = np.hypot(mean, sd) if "sd_" in name else mean
    return found


def variances(model: "CoreModel", part: Part, weights: np.ndarray, scales: Values) -> np.ndarray:
    """The variance that multiplies a part's relationship matrix, as (row of weights, draw)."""
    weights = weights[:, : len(part.labels)]
    if part.term is None:
        return weights**2 * scales["sd_marker"] ** 2 * scales.get("pi", 1)
    term = model.data["terms"][part.term].replace(structure=None, shares=None)
    if not (names := term.supports()):
        covariances = term.own_covariance(model.data["known"])[..., None]
    else:
        with precision(np.float64):
            own = {name: np.float64(scales[name]) for name in names}
            covariances = np.asarray(_covariances(term, model.data["known"], own))
    return np.einsum("ka,abn,kb->kn", weights, covariances, weights)


@jax.jit
def _covariances(term: "Term", known: Values, scales: Values) -> Array:
    return each_chain(lambda p: term.own_covariance({**known, **p}), scales)


def _has_selected_inverse(model: "CoreModel", merit: Merit) -> bool:
    """A sparse factor has entries for the coefficients of one level, but not across terms."""
    terms = model.data["terms"]
    if matrices := [term for term in terms if isinstance(term.structure, Rotated)]:
        diagonal = max(term.structure.size * (term.width == 1) for term in matrices)
        dense = sum(term.structure.size * term.width for term in terms) - diagonal
    else:
        dense = sum(len(getattr(term.structure, "genotyped", ())) * term.width for term in terms)
    return dense <= _LARGEST_DENSE and bool(matrices or len(merit.parts) == 1) and model.factorable


def _conditional_variance(standard: np.ndarray, scales: Values) -> np.ndarray:
    """The variance of each row of draws about its regression on the scales and their squares."""
    count = standard.shape[1]
    columns = np.vstack([np.zeros((0, count)), *(x.reshape(-1, count) for x in scales.values())])
    columns = columns - columns.mean(1, keepdims=True)
    columns = np.vstack([np.ones(count), columns, columns**2])[: 1 + count // _DRAWS_A_COLUMN]
    basis = np.linalg.qr(columns.T)[0]
    left = standard - standard @ basis @ basis.T
    return (left**2).sum(1) / max(count - len(columns), 1)
