"""A design from a formula and a table, or from arrays."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jbayes.errors import InputError, as_floats, known_names, listing
from jbayes.inputs import formulas
from jbayes.inputs.formulas import INTERCEPT, Design


def design_of(
    first: Any,
    second: Any,
    intercept: bool | None,
    missing: str,
    extra: Sequence[str] = (),
    drop: Sequence[str] = (),
) -> Design:
    """`first` and `second` are a formula and a table, or X and y."""
    if isinstance(first, str):
        if intercept is not None:
            raise InputError('A formula sets its own intercept; write "y ~ 0 + x" for none.')
        design = formulas.design(first, second, missing=missing, optional=extra)
        if design.y is None:
            raise InputError(f'The formula needs a response, as in "y ~ x", not {first!r}.')
    else:
        refuse_several_formulas(first)
        known_names("missing", [missing], ("error", "drop"))
        if extra:
            raise InputError(
                f"With arrays, limits and weights are numbers, not the name {extra[0]!r}."
            )
        design = _from_arrays(first, second, intercept is not False, missing)
    if not (design := design.without(drop)).labels:
        raise InputError("The model has no coefficients.")
    # A model copies the arrays that could still be changed.
    design.X.flags.writeable = design.y.flags.writeable = False
    return design


def refuse_several_formulas(first: object) -> None:
    """A list of formulas would otherwise be taken for the matrix X."""
    if isinstance(first, list | tuple) and first and isinstance(first[0], str) and "~" in first[0]:
        raise InputError(
            "This takes one formula, not a list. For several traits, use jb.models.mixed."
        )


def _from_arrays(predictors: Any, response: Any, intercept: bool, missing: str) -> Design:
    X, y = _matrix("X", predictors), _matrix("y", response)
    if y.shape != (len(X), 1) or len(X) == 0:
        raise InputError(f"y must have one number for each of the {len(X):,} rows of X.")
    if hasattr(predictors, "loc") and hasattr(response, "loc"):  # noqa: SIM102
        if not predictors.index.equals(response.index):
            raise InputError("X and y have different indexes. Align them, or pass arrays.")
    named = [str(name) for name in getattr(predictors, "columns", ())]
    labels = named or [f"x{column}" for column in range(X.shape[1])]
    has_ones = intercept and X.size > 0 and bool((X[:, 0] == 1).all())
    added = intercept and not has_ones
    labels = [INTERCEPT] * intercept + labels[has_ones:]
    if len(set(labels)) < len(labels):
        raise InputError(f"The columns of X need different names, not {listing(labels)}.")
    X, y, rows, remarks = _with_ones(X, added), y[:, 0].copy(), np.arange(len(y)), []
    if missing == "drop" and (gaps := np.isnan(X).any(1)).any():
        remarks = [f"Dropped {gaps.sum():,} of {len(y):,} rows that lack a predictor."]
        X, y, rows = X[~gaps], y[~gaps], rows[~gaps]
    formulas.require_finite(X, labels, rows)
    formulas.require_finite(np.where(np.isnan(y), 0, y)[:, None], ["y"], rows)
    remarks += formulas.missing_responses(y)
    terms = {label: [column] for column, label in enumerate(labels)}
    encoder = functools.partial(_encode, named, added, len(labels))
    index = predictors.index[rows] if named else rows
    return Design(y, X, labels, terms, "y", index, rows, {}, remarks, encoder)


def _encode(named: list[str], added: bool, width: int, new: Any) -> np.ndarray:
    if named and hasattr(new, "loc"):
        new = new.rename(columns=str)
        known_names("The model", named, new.columns)
        new = new[named]
    X = _matrix("new", new)
    X = _with_ones(X.T if np.ndim(new) == 1 and width - added > 1 else X, added)
    if X.shape[1] != width or not np.isfinite(X).all():
        raise InputError(f"new must have {width - added} finite numbers a row, as X has.")
    return X


def _matrix(name: str, values: ArrayLike) -> np.ndarray:
    try:
        array = as_floats(name, values)
    except InputError as error:
        raise InputError(f"{name} must hold numbers only; use a formula for factors.") from error
    if array.ndim not in (1, 2):
        raise InputError(f"{name} must be a vector or a matrix, not of shape {array.shape}.")
    return array[:, None] if array.ndim == 1 else array


def _with_ones(X: np.ndarray, added: bool) -> np.ndarray:
    return np.concatenate([np.ones((len(X), int(added))), X], axis=1)
