"""Censoring, truncation and t errors: their arguments, and when they leave a proper posterior."""

import math
from typing import Any

import numpy as np

from jbayes import priors
from jbayes.errors import InputError
from jbayes.inputs import columns
from jbayes.inputs.formulas import Design
from jbayes.models.regression import reduction
from jbayes.models.regression.density import LOWEST_NU, censored_side
from jbayes.numerics.records import Values

_OPEN = (-math.inf, math.inf)


def with_open_ends(table: Any, limits: dict[str, Any]) -> tuple[Any, list[str]]:
    """The table with blanks in its columns of limits read as no limit, and those columns."""
    named: dict[str, float] = {}
    for name, pair in limits.items():
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"{name} must be a pair (low, high), with None for no limit.")
        named |= {end: none for end, none in zip(pair, _OPEN, strict=True) if isinstance(end, str)}
    if named and not isinstance(table, np.ndarray | list):
        table = columns.as_frame(table)
        for name, none in named.items():
            if name in table.columns:
                table[name] = columns.numeric(columns.tidy(table[name])).fillna(none)
    return table, list(named)


def by_row(name: str, pair: Any, design: Design) -> np.ndarray:
    """The limits of each row of the design, as (2, rows)."""
    limits = np.empty((2, len(design.y)))
    for side, (end, none) in enumerate(zip(pair, _OPEN, strict=True)):
        try:
            values = np.asarray(design.extra[end] if isinstance(end, str) else end, float)
            dropped = values.ndim == 1 and len(values) > len(design.y) and design.remarks
            values = values[design.rows] if dropped else values
            limits[side] = np.where(np.isnan(values), none, values)
        except (IndexError, TypeError, ValueError):
            raise InputError(
                f"Each limit in {name} must be None, a number, a column's name or one number a row."
            ) from None
    return limits


def require_inside(name: str, data: Values, design: Design) -> None:
    """Refuse limits that cross, and responses that truncation would have hidden."""
    y = data["y"]
    if np.shape(data[name]) != (2, len(y)):
        raise InputError(f"{name} must have a low and a high limit for each y, as (2, {len(y)}).")
    (low, high), index = data[name], design.index
    if len(y) < len(index):
        index = index[~np.isnan(design.y)]
    if np.isnan(data[name]).any():
        raise InputError(f"{name} has NaN. For no limit, write -np.inf or np.inf.")
    if (crossed := low >= high).any():
        raise InputError(f"{name} has low ≥ high in {columns.places(index, crossed)}.")
    if name == "truncated" and (outside := (y < low) | (y > high)).any():
        raise InputError(
            f"{design.response} lies outside the limits of truncation in "
            f"{columns.places(index, outside)}."
        )


def weak_prior(design: Design) -> priors.G:
    """For truncated data: proper, centred on least squares, and ten times as wide as one record."""
    seen = ~np.isnan(design.y)
    y, first = design.y[seen], int(design.has_intercept)
    form = reduction.reduce(design.X[seen], y, priors.Jeffreys(), design)
    return priors.G(
        100 * len(y),
        mean=(form.from_z @ form.target)[first:],
        intercept=(y.mean(), 100) if first else None,
        precision=(1, form.residual / form.df),
    )


def require_proper(data: Values, prior: priors.Prior, design: Design) -> None:
    """What the checks for complete data with normal errors do not cover."""
    form, y = data["canonical"], data["y"]
    if isinstance(prior, priors.EmpiricalBayesG):
        raise InputError("EmpiricalBayesG needs normal errors and no limits. Use ZellnerSiow.")
    if form.rate > 0 and form.proper == len(form.gain):
        return
    if "truncated" in data:
        raise InputError(
            "With a truncated response the likelihood does not vanish as sigma grows, so an "
            "improper prior gives an improper posterior. Leave prior out, or give a proper one."
        )
    if "censored" in data:
        exact = censored_side(data) == 0
        y, belief = y[exact], reduction.belief_of(prior, design, len(y))
        joint = np.zeros((len(form.gain) + 1,) * 2)
        if len(y):
            joint = reduction.joint_triangle(data["X"][exact], y, design.has_intercept)
        try:
            reduction.require_proper(joint, len(y), prior, design, belief._replace(g=None))
        except InputError as error:
            raise InputError(f"Among the responses that are not censored: {error}") from None
    if {"nu", "nu_prior"} & set(data) and form.rate == 0:
        ties = np.unique(y, return_counts=True)[1].max()
        room = (form.rows - ties) * data.get("nu", LOWEST_NU)
        if room <= ties - len(form.gain) + form.scaled * form.proper + 2 * form.shape:
            raise InputError(
                f"{ties:,} of the {len(y):,} responses are equal. t errors can fit those exactly, "
                "which makes the posterior of sigma improper. Fix a larger nu, or give the prior "
                "a proper precision."
            )
