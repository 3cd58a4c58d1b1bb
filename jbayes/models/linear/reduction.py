"""From data and a prior to the canonical form, refusing a posterior that would be improper."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jbayes import priors
from jbayes.errors import InputError, known_names, listing
from jbayes.inputs.collinearity import require_full_rank
from jbayes.inputs.formulas import Design
from jbayes.models.builtin import numbers
from jbayes.models.linear.canonical import LOG_2PI, Canonical, Mixing
from jbayes.numerics.least_squares import triangle, triangles

# Residuals this small, relative to the terms of the fit, are rounding error.
_ROUNDING = 2e-15
# That test is made only if the residual is below this share of the response.
_SMALL_RESIDUAL = 1e-4
# Empirical Bayes may estimate g as 0. This pins the slopes as well, and keeps a density.
SMALLEST_G = 1e-12


class ColumnPrior(NamedTuple):
    """A prior, spelt out for each column of a design."""

    mean: np.ndarray
    flat: np.ndarray
    # For Zellner's family and reference priors: each column's g, and the order of the blocks.
    g: Any = None
    order: Any = None
    # For the others: the inverse of a Cholesky factor of the covariance.
    root: Any = None


def joint_triangle(
    X: np.ndarray, y: np.ndarray, has_intercept: bool, weights: np.ndarray | None = None
) -> np.ndarray:
    """The R factor of [X, y]. Subtracting rough means first keeps the digits of columns far from 0."""
    shift = np.zeros(X.shape[1] + 1)
    if has_intercept:
        shift[1:] = np.append(X[:256].mean(0), y[:256].mean())[1:]
    if weights is None:
        root = triangle(X, y, shift=shift)
    else:
        root = triangle((np.column_stack([X, y]) - shift) * np.sqrt(weights)[:, None])
    root[0] += root[0, 0] * shift
    return root


def joint_triangles(blocks: np.ndarray, has_intercept: bool) -> np.ndarray:
    """`joint_triangle` for a stack of [X, y], as (model, row, column) with no fewer rows than columns."""
    shift = np.ones(blocks.shape[1]) @ blocks * (has_intercept / blocks.shape[1])
    shift[:, 0] = 0
    root = triangles(blocks - shift[:, None])
    root[:, 0] += root[:, 0, :1] * shift
    return root


def is_plainly_proper(joint: np.ndarray) -> np.ndarray:
    """Which triangles of a stack are finite, and far from the collinearity and the perfect fit that
    `require_proper` refuses. Rounding then moves their posteriors by less than 1 part in 10⁹.
    """
    shares = _diagonal(joint) / np.sqrt((joint**2).sum(-2))
    return (shares[:, :-1].prod(-1) > 1e-6) & (shares[:, -1] > _SMALL_RESIDUAL)


def reduce(
    X: np.ndarray,
    y: np.ndarray,
    prior: priors.Prior,
    design: Design,
    weights: np.ndarray | None = None,
) -> Canonical:
    """`design` gives the labels and terms of X's columns."""
    rows = len(X) if weights is None else int(np.count_nonzero(weights))
    joint = joint_triangle(X, y, design.has_intercept, weights)
    column_prior = column_prior_of(prior, design, rows, None if weights is None else weights.sum())
    require_proper(joint, rows, prior, design, column_prior)
    return canonical(joint, rows, prior, design, column_prior)


def canonical(
    joint: np.ndarray,
    rows: int,
    prior: priors.Prior,
    design: Design,
    column_prior: ColumnPrior | None = None,
) -> Canonical:
    """The canonical form, from a checked R factor. For a stack, what depends on the data is stacked."""
    column_prior, width = column_prior or column_prior_of(prior, design, rows), joint.shape[-1] - 1
    shape, rate = precision_kernel(prior)
    mixing, scaled = Mixing.of(prior, rows), not isinstance(prior, priors.IndependentNormal)
    if column_prior.root is None:
        parts, log_det = _orthogonal(joint, rows, prior, column_prior, design.has_intercept)
    else:
        noise = 1.0 if scaled else np.sqrt((joint[..., -1, -1] ** 2 + 2 * rate) / rows)
        noise = np.where(noise, noise, np.abs(joint[..., -1]).max(-1))
        parts, log_det = _diagonalised(joint, column_prior, noise[..., None])
    proper = width - column_prior.flat.sum()
    log_constant = log_det - proper * LOG_2PI / 2
    if rate > 0:
        log_constant += math.log(2) + shape * math.log(rate) - math.lgamma(shape)
    mixed = np.full(width, mixing is not None)
    mixed[: int(design.has_intercept)] = False
    return Canonical(
        rows=float(rows),
        mixed=mixed,
        proper=float(proper),
        shape=shape,
        rate=rate,
        log_constant=log_constant,
        mixing=mixing,
        scaled=scaled,
        **parts,
    )


def precision_kernel(prior: priors.Prior) -> tuple[float, float]:
    if isinstance(prior, priors.Reference):
        return prior.k - 1.0, 0.0
    shape, rate = prior.precision or (0, 0)
    return float(shape), float(rate)


def column_prior_of(
    prior: priors.Prior, design: Design, rows: int, weight: float | None = None
) -> ColumnPrior:
    """The prior for this design. `weight` is the sum of the rows' weights, if they have any."""
    width, first = len(design.labels), int(design.has_intercept)
    order, g = np.arange(width), np.full(width, math.inf)
    if isinstance(prior, priors.Reference):
        return ColumnPrior(np.zeros(width), np.ones(width, bool), g, order)
    if isinstance(prior, priors.ConjugateNormal | priors.IndependentNormal):
        root = _inverse_root(prior, design)
        mean = numbers("mean", _by_column("mean", prior.mean, design, 0, 0.0))
        return ColumnPrior(mean, np.diag(root) == 0, root=root)
    assert isinstance(prior, priors.Zellner)
    if isinstance(prior, priors.PartitionedG):
        blocks = [(columns_of("blocks", key, design), value) for key, value in prior.blocks.items()]
        order = np.array([*range(first), *(c for chosen, _ in blocks for c in chosen)], int)
        if wrong := np.flatnonzero(np.bincount(order, minlength=width) != 1).tolist():
            raise InputError(
                "blocks must hold each term but the intercept once, which fails for "
                f"{listing(design.labels[c] for c in wrong)}."
            )
        for chosen, value in blocks:
            g[chosen] = value
    else:
        g[first:] = (prior.g or rows) if isinstance(prior, priors.G) else 1
    if prior.intercept is not None:
        if not first:
            raise InputError("The prior has an intercept, and the model has none.")
        g[0] = prior.intercept[1] * (weight or rows)
    mean = numbers("mean", _by_column("mean", prior.mean, design, first, 0.0))
    return ColumnPrior(mean, g == math.inf, g, order)


def columns_of(argument: str, names: Any, design: Design) -> list[int]:
    """The columns that one or several terms or labels stand for."""
    known = {label: [column] for column, label in enumerate(design.labels)} | design.terms
    names = list(names) if isinstance(names, list | tuple) else [names]
    known_names(argument, names, known)
    return [column for name in names for column in known[name]]


def require_proper(
    joint: np.ndarray, rows: int, prior: priors.Prior, design: Design, column_prior: ColumnPrior
) -> None:
    """Refuse an improper posterior. `joint` is the R factor of `rows` uncensored rows."""
    (shape, rate), width = precision_kernel(prior), len(joint) - 1
    determined = column_prior.flat if column_prior.g is None else np.ones(width, bool)
    learns_g = isinstance(prior, priors.ZellnerSiow | priors.HyperG | priors.EmpiricalBayesG)
    needs_residual = rate == 0 and (learns_g or isinstance(prior, priors.IndependentNormal))
    needs_residual |= rate == 0 and bool(column_prior.flat.all())
    least = max(column_prior.flat.sum() - 2 * shape, determined.sum() - 1, width * needs_residual)
    if rows <= least:
        raise InputError(
            f"Too few rows: with {width} coefficients this prior needs at least "
            f"{math.floor(least) + 1} observed responses for a proper posterior, and there are "
            f"{rows}. Leave out terms, or use ConjugateNormal with a proper precision."
        )
    require_full_rank(joint[:, :-1][:, determined], np.array(design.labels)[determined].tolist())
    if rate > 0 or joint[-1, -1] > _SMALL_RESIDUAL * np.abs(joint[:, -1]).max():
        return
    free = np.ones(width, bool) if needs_residual else column_prior.flat
    held = joint[:, :-1] @ np.where(free, 0, column_prior.mean)
    if fits_perfectly(joint[:, :-1][:, free], joint[:, -1] - held):
        raise InputError(
            f"The model fits {design.response} perfectly, so the posterior of sigma is improper. "
            "Check that the response varies and is not computed from the predictors, or give "
            "the prior a proper precision."
        )


def fits_perfectly(X: np.ndarray, y: np.ndarray) -> bool:
    lengths = np.linalg.norm(X, axis=0)
    unit = X / np.where(lengths > 0, lengths, 1)
    terms = np.linalg.lstsq(unit, y, rcond=1e-13)[0]
    size = np.abs(terms).sum() + np.linalg.norm(y)
    return bool(np.linalg.norm(y - unit @ terms) <= _ROUNDING * size * math.sqrt(len(y)))


def _orthogonal(
    joint: np.ndarray,
    rows: int,
    prior: priors.Prior,
    column_prior: ColumnPrior,
    has_intercept: bool,
) -> tuple[dict[str, Any], float]:
    """QR centres the columns, and makes each block orthogonal to those before it."""
    from scipy.linalg import lapack

    order, first, width, alone = (
        column_prior.order,
        int(has_intercept),
        len(column_prior.mean),
        joint.ndim == 2,
    )
    back = np.argsort(order)
    if isinstance(prior, priors.PartitionedG):
        joint = (triangle if alone else triangles)(joint[..., [*order, -1]])
    root, target, residual = joint[..., :-1, :-1], joint[..., :-1, -1], joint[..., -1, -1] ** 2
    to_z, (mean, g) = (
        root[..., back],
        (x + np.zeros(target.shape) for x in (column_prior.mean, column_prior.g[order])),
    )
    if isinstance(prior, priors.Zellner) and prior.intercept is not None:
        mean[..., 0] = prior.intercept[0] - to_z[..., 0, :] @ column_prior.mean / to_z[..., 0, 0]
    centre = _times(to_z, mean)
    if isinstance(prior, priors.EmpiricalBayesG) and width > first:
        f_ratio = np.mean((target - centre)[..., first:] ** 2, -1) / (residual / (rows - width))
        g[..., first:] = np.maximum(f_ratio - 1, SMALLEST_G)[..., None]
    parts = {
        "residual": residual,
        "to_z": to_z,
        "from_z": (lapack.dtrtri(root)[0] if alone else np.linalg.inv(root))[..., back, :],
        "log_det_to_z": np.log(_diagonal(root)).sum(-1),
        "gain": np.ones(width),
        "target": target,
        "centre": centre,
        "weight": 1 / g,
        "prior_root": to_z / np.sqrt(g)[..., None],
        "prior_mean": mean,
    }
    return parts, np.log((_diagonal(root) / np.sqrt(g))[..., ~column_prior.flat[order]]).sum(-1)


def _diagonalised(
    joint: np.ndarray, column_prior: ColumnPrior, noise: np.ndarray
) -> tuple[dict[str, Any], float]:
    """The generalised SVD of the design and the prior. Either of them may be singular."""
    from scipy.linalg import solve_triangular

    width = len(column_prior.mean)
    pair = np.broadcast_arrays(joint[..., :-1, :-1] / noise[..., None], column_prior.root)
    both, root = np.linalg.qr(np.concatenate(pair, axis=-2))
    left, cosines, right = np.linalg.svd(both[..., :width, :])
    target, unseen = _times(left.mT, joint[..., :-1, -1]), cosines < 1e-14
    parts = {
        "residual": joint[..., -1, -1] ** 2 + (target**2 * unseen).sum(-1),
        "to_z": right @ root,
        "from_z": (solve_triangular if root.ndim == 2 else np.linalg.solve)(root, right.mT),
        "log_det_to_z": np.log(np.abs(_diagonal(root))).sum(-1),
        "gain": np.where(unseen, 0, cosines * noise),
        "target": np.where(unseen, 0, target),
        "centre": _times(right, root @ column_prior.mean),
        "weight": ((both[..., width:, :] @ right.mT) ** 2).sum(-2),
        "prior_root": column_prior.root,
        "prior_mean": column_prior.mean,
    }
    return parts, np.log(np.diag(column_prior.root)[~column_prior.flat]).sum()


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (matrices @ vectors[..., None])[..., 0]


def _diagonal(matrices: np.ndarray) -> np.ndarray:
    return matrices.diagonal(0, -2, -1)


def _inverse_root(
    prior: priors.ConjugateNormal | priors.IndependentNormal, design: Design
) -> np.ndarray:
    from scipy.linalg import solve_triangular

    width = len(design.labels)
    if prior.cov is None:
        name = "sd" if isinstance(prior, priors.IndependentNormal) else "scale"
        spread = _by_column(name, getattr(prior, name), design, 0, math.inf)
        if not (spread > 0).all():
            raise InputError(f"{name} must be above 0, not {spread[~(spread > 0)][0]}.")
        return np.diag(1 / spread)
    given: Any = prior.cov
    labelled = hasattr(given, "loc") and set(given.columns) == set(design.labels)
    try:
        cov = np.asarray(given.loc[design.labels, design.labels] if labelled else given, float)
        if cov.shape != (width, width) or not np.allclose(cov, cov.T, atol=0, rtol=1e-8):
            raise ValueError
        return solve_triangular(np.linalg.cholesky(cov), np.eye(width), lower=True)
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"cov must be a symmetric, positive-definite matrix for {listing(design.labels)}."
        ) from None


def _by_column(name: str, given: Any, design: Design, first: int, default: float) -> np.ndarray:
    """Values for the columns from `first` on."""
    values = np.full(len(design.labels), default)
    named = isinstance(given, Mapping) or (
        hasattr(given, "to_dict") and all(isinstance(key, str) for key in given.index)
    )
    pieces = [(slice(first, None), given)] if not named else []
    for key, value in given.items() if named else ():
        if min(chosen := columns_of(name, key, design)) < first:
            raise InputError(f"{name} is for the slopes; the intercept has `intercept=`.")
        pieces.append((chosen, value))  # type: ignore[arg-type]
    for where, value in pieces:
        try:
            values[where] = value
        except (TypeError, ValueError):
            raise InputError(
                f"{name} must be one number, or one for each of "
                f"{listing(np.array(design.labels)[where])}, not {value!r}."
            ) from None
    return values
