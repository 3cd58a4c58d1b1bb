"""Formulas with random effects in lme4's notation, such as "y ~ x + (1 + x | subject)"."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jbayes.errors import InputError, listing
from jbayes.inputs import columns, ids, spelling
from jbayes.inputs.annotations import Table
from jbayes.inputs.formulas import INTERCEPT, Design, design, new_columns

if TYPE_CHECKING:
    import pandas as pd

# The start of the label that a record gets when its group is unknown.
UNKNOWN_GROUP = "unknown group of"
_DECLARED = r"(?:^|(?<=[:/]))\s*(?:C|factor)\(\s*(`[^`]*`|[^()`]+)\s*\)"
_PIECES = r"""`[^`]*`|'[^']*'|"[^"]*"|\|\||."""


@dataclass(frozen=True)
class RandomEffect:
    """One (slopes | group) term. Its coefficients are correlated within a level."""

    # The columns whose combinations are the levels, and each row's label in each.
    group: tuple[str, ...]
    parts: dict[str, np.ndarray]
    slopes: Design
    # The columns of `slopes.X` that belong to this term.
    used: list[int]
    # The grouping columns in C(), whose labels are meant as they stand, and the categorical ones.
    in_calls: frozenset[str] = frozenset()
    categorical: frozenset[str] = frozenset()

    @property
    def declared(self) -> frozenset[str]:
        """The columns in which A and a are two groups."""
        return self.in_calls | self.categorical

    @property
    def labels(self) -> list[str]:
        return [self.slopes.labels[column] for column in self.used]

    @property
    def Z(self) -> np.ndarray:
        return self.slopes.X[:, self.used]

    @property
    def is_intercept(self) -> bool:
        return self.labels == [INTERCEPT]

    def encode(self, new: Table) -> np.ndarray:
        """Z of new rows."""
        return self.slopes.encode(new)[:, self.used]


def grouping_columns(formula: str) -> list[str]:
    """The columns that stand after a bar; none in a formula of fixed effects."""
    named = (
        name for _, _, right in _split(formula)[1] for group in _groups(right) for name in group
    )
    return list(dict.fromkeys(named))


def mixed_design(
    formula: str,
    data: Table,
    missing: str = "error",
    extra: Sequence[str] = (),
    optional: Sequence[str] = (),
    own_if_unknown: bool = False,
    most_levels: float = math.inf,
) -> tuple[Design, list[RandomEffect]]:
    """The fixed part, and the random terms with `a/b` and `||` written out.

    With `own_if_unknown`, a record whose group is blank is a group by itself.
    """
    fixed_part, bars = _split(formula)
    frame, groups = columns.as_frame(data), grouping_columns(formula)
    names = list(frame.columns)
    covariates = [names[p] for left, _, _ in bars for p in _columns_in(left, names)]
    dropping = missing == "drop" and not own_if_unknown
    fixed = design(
        fixed_part,
        frame,
        missing=missing,
        extra=[*groups * dropping, *extra],
        needed=covariates,
        optional=[*groups, *optional],
        most_levels=most_levels,
    )
    if fixed.y is None:
        raise InputError('The formula needs a response on its left, as in "y ~ x".')
    labels = group_labels({name: fixed.extra[name] for name in groups}, own_if_unknown)
    for name in groups:
        if count := fixed.extra[name].isna().sum():
            fixed.remarks.append(f"{name} is unknown in {count:,} rows, each a group by itself.")
    effects = []
    for left, bar, right in bars:
        slopes = design(left, frame.iloc[fixed.rows])
        everything = list(range(len(slopes.labels)))
        if not everything:
            raise InputError(f"({left}{bar}{right}) has no intercept and no slope.")
        for group in _groups(right):
            parts = {name: labels[name] for name in group}
            typed = frozenset(name for name in group if fixed.extra[name].dtype.name == "category")
            for used in [everything] if bar == "|" else [[column] for column in everything]:
                effects.append(RandomEffect(group, parts, slopes, used, _in_calls(right), typed))
    return fixed, effects


def group_labels(
    given: "Mapping[str, pd.Series]", own_if_unknown: bool, noun: str = "record"
) -> dict[str, np.ndarray]:
    """The labels in tidy grouping columns."""
    found = {name: ids.labels(f"The column {name}", column) for name, column in given.items()}
    for name, column in given.items():
        if (blank := found[name] == "").any() and not own_if_unknown:
            raise InputError(
                f"Values are missing: {name} in {columns.places(column.index, blank)}. Fill them "
                'in, make each such record a group by itself with unknown_groups="own", or drop '
                'them with missing="drop".'
            )
        found[name][blank] = [f"{UNKNOWN_GROUP} {noun} {row + 1}" for row in np.flatnonzero(blank)]
    return found


def new_labels(new: Table, names: Sequence[str], own_if_unknown: bool) -> dict[str, np.ndarray]:
    given = new_columns(columns.as_frame(new, "new"), names)
    return group_labels(given, own_if_unknown, "new record")


def group_ids(parts: Mapping[str, np.ndarray]) -> np.ndarray:
    """One label a row, such as "A:3" for two columns."""
    if len(parts) == 1:
        return next(iter(parts.values()))
    rows = list(zip(*parts.values(), strict=True))
    joined = np.array([":".join(row) for row in rows], object)
    if len(set(joined)) < len(set(rows)):
        raise InputError(
            f"Colons in the values of {listing(parts)} make their combinations ambiguous."
        )
    return joined


def _columns_in(text: str, names: list[str]) -> list[int]:
    return spelling.positions(spelling.with_aliases(text, names))


def _split(formula: str) -> tuple[str, list[tuple[str, str, str]]]:
    """The fixed formula, and each random term as (left, bar, right)."""
    if not isinstance(formula, str):
        several = " Only jb.models.mixed takes a list." * isinstance(formula, list | tuple)
        raise InputError(
            f'The formula must be text such as "y ~ (1 | group)", not {formula!r}.{several}'
        )
    usage = "A random effect stands in parentheses and is added to the rest: y ~ x + (1 | group)."
    fixed, bars, inside, depth = "", [], list[str](), 0
    pieces = re.findall(_PIECES, formula, re.DOTALL)
    for place, piece in enumerate(pieces):
        depth += (piece in "({") - (piece in ")}")
        inside.append(piece)
        if depth > 0:
            continue
        found = [i for i, p in enumerate(inside) if p in ("|", "||")]
        is_call = inside[0] == "{" or re.search(r"\w$", fixed)
        if not found or (is_call and len(inside) > 1):
            fixed += "".join(inside)
        else:
            before, after = fixed.rstrip(), "".join(pieces[place + 1 :]).lstrip()
            alone = before[-1:] in ("+", "~") and after[:1] in ("", "+", "-")
            if len(found) > 1 or len(inside) == 1 or not alone:
                raise InputError(usage)
            (bar,) = found
            bars.append(("".join(inside[1:bar]), inside[bar], "".join(inside[bar + 1 : -1])))
            fixed = before[:-1] if before[-1] == "+" else before + " 1"
        inside = []
    if depth:
        raise InputError(f"The parentheses in {formula!r} do not match.")
    return fixed, bars


def _in_calls(text: str) -> frozenset[str]:
    return frozenset(columns.clean_name(name.strip("`")) for name in re.findall(_DECLARED, text))


def _groups(text: str) -> list[tuple[str, ...]]:
    """a/b is a, and b within a."""
    groups, current = list[tuple[str, ...]](), list[str]()
    bare = re.sub(_DECLARED, r"\1", text)
    for name, joint in re.findall(r"\s*(`[^`]*`|[^:/`]+)\s*([:/]|$)", bare):
        current.append(columns.clean_name(name.strip("`")))
        if joint != ":":
            groups.append(tuple(current))
    if not groups or groups[-1] != tuple(current):
        raise InputError(f"After a | comes a column, a:b or a/b, not {text.strip()!r}.")
    return groups
