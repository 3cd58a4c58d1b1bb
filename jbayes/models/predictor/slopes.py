"""Centred columns for random slopes, so that their prior depends on no origin or baseline level."""

from typing import NamedTuple

import numpy as np

from jbayes.errors import InputError
from jbayes.inputs.formulas import INTERCEPT
from jbayes.inputs.random_effects import RandomEffect


class Columns(NamedTuple):
    # They are Z @ basis, whose determinant is 1; None if they are Z itself.
    basis: np.ndarray | None
    labels: list[str]
    # A typical size of each, which the levels of a factor share; NaN for its root mean square.
    sizes: np.ndarray


class _Block(NamedTuple):
    """One covariate, or the levels of one factor, alone or times a covariate."""

    variables: frozenset[str]
    columns: list[int]
    by_level: bool


def as_given(effect: RandomEffect) -> Columns:
    return Columns(None, effect.labels, np.full(len(effect.labels), np.nan))


def centred(effect: RandomEffect, observed: np.ndarray) -> Columns:
    """Each level gets its own column, and each covariate is made orthogonal to those before it.

    Without an intercept, or a factor that stands for one, a covariate's origin is part of the
    model, and stays.
    """
    Z, labels = effect.slopes.X[observed], list(effect.slopes.labels)
    blocks, basis, sizes = _blocks(effect, Z), np.eye(len(labels)), np.full(len(labels), np.nan)
    for block in blocks:
        if block.by_level and (own := Z[:, block.columns]).any():
            sizes[block.columns] = np.sqrt(np.mean(own[own != 0] ** 2))
    if len(effect.used) == 1:
        return Columns(None, effect.labels, sizes[effect.used])
    merged = _with_baselines(blocks, Z, basis, labels)
    indicators = [b for b in merged if b.by_level and np.isin(Z[:, b.columns], (0, 1)).all()]
    constant = next((b for b in merged if (Z @ basis[:, b.columns].sum(1) == 1).all()), None)
    if len(merged) == len(blocks) and (constant is None or len(merged) == 1):
        return Columns(None, labels, sizes)
    before = list(constant.columns) if constant else []
    for block in merged:
        given = Z @ basis[:, block.columns]
        if constant and block is not constant:
            # The second pass removes what rounding left of a covariate far from 0.
            for _ in range(2):
                earlier = Z @ basis[:, before]
                lengths = np.linalg.norm(earlier, axis=0).clip(np.finfo(float).tiny)
                fitted = np.linalg.lstsq(earlier / lengths, Z @ basis[:, block.columns])[0]
                basis[:, block.columns] -= basis[:, before] @ (fitted / lengths[:, None])
            before += block.columns
        size = np.linalg.norm(Z @ basis[:, block.columns])
        if given.any() and size < 1e-13 * np.linalg.norm(given):
            raise InputError(
                f"The slope {labels[block.columns[0]]} of {':'.join(effect.group)} is constant, or "
                "collinear with the others, in the rows that have a response. Leave it out."
            )
        sizes[block.columns] = 1.0 if block in indicators else size / np.sqrt(len(Z))
    return Columns(basis, labels, sizes)


def _blocks(effect: RandomEffect, Z: np.ndarray) -> list[_Block]:
    found = []
    for term, columns in effect.slopes.terms.items():
        variables = frozenset(term.split(":")) - {INTERCEPT}
        coded = bool(columns) and effect.slopes.labels[columns[0]] != term
        if coded and np.count_nonzero(Z[:, columns], axis=1).max() <= 1:
            found.append(_Block(variables, list(columns), True))
        else:
            found += [_Block(variables, [column], False) for column in columns]
    return found


def _with_baselines(
    blocks: list[_Block], Z: np.ndarray, basis: np.ndarray, labels: list[str]
) -> list[_Block]:
    """Join each factor's contrasts with the column that they are contrasts from, in place."""
    merged: list[_Block] = []
    for block in blocks:
        total = Z[:, block.columns].sum(1)
        for place, earlier in enumerate(merged):
            first = earlier.columns[0]
            if (
                block.by_level
                and not earlier.by_level
                and earlier.variables < block.variables
                and len(block.variables - earlier.variables) == 1
                and ((total == 0) | (total == Z[:, first])).all()
            ):
                basis[block.columns, first] = -1
                for column in block.columns:
                    labels[column] = f"{labels[first]} + {labels[column]}"
                merged[place] = _Block(block.variables, [first, *block.columns], True)
                break
        else:
            merged.append(block)
    return merged
