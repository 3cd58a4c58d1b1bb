"""Genetic groups as fixed effects: an animal's value is Q g plus its effect (Quaas 1988).

The columns Z Q join the design, so the groups take the prior of β, in every family and sampler.
"""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jbayes.errors import InputError, listing
from jbayes.inputs import columns
from jbayes.inputs.annotations import Table
from jbayes.inputs.formulas import INTERCEPT, Design
from jbayes.models.predictor.grouping import Grouping

if TYPE_CHECKING:
    import pandas as pd

    from jbayes.models.core.specification import Options


def places(grouping: Grouping, labels: Sequence[str], first: int) -> np.ndarray:
    """Where each (group, coefficient) is in β, if `labels` start at `first`; −1 if it is 0."""
    known = {label: first + place for place, label in enumerate(labels)}
    own = np.hstack(list(map(_labels, grouping.roles or [grouping])))
    return np.array([[known.get(label, -1) for label in row] for row in own], np.int32)


def with_columns(design: Design, groupings: Sequence[Grouping], options: "Options") -> Design:
    """The design with columns for the groups."""
    import pandas as pd

    drop = [options.drop] if isinstance(options.drop, str) else list(options.drop)
    for grouping in (each for g in filter(has_groups, groupings) for each in g.roles or [g]):
        if options.mean is not None:
            raise InputError("Genetic groups are estimated as a part of beta, so leave mean out.")
        shares, labels = _shares(grouping)[grouping.level], _labels(grouping)
        X = shares[:, :, None] * grouping.effect.Z[:, None]
        free, remark = _identified(design, grouping, X, np.isin(labels, drop))
        names = _shares_named(grouping)
        own = list(range(len(design.labels), len(design.labels) + free.sum()))
        design = dataclasses.replace(
            design,
            X=np.column_stack([design.X, X[:, free]]),
            labels=[*design.labels, *labels[free].tolist()],
            terms=design.terms | ({f"group of {grouping.name}": own} if own else {}),
            remarks=[*design.remarks, remark],
            encoder=_Encoder(design.encoder, grouping, free, own),
            variables=design.variables | dict(pd.DataFrame(shares, design.index, names).items()),
        )
    return design


def with_shares(
    frame: "pd.DataFrame", design: Design, grouping: Grouping, level: np.ndarray | None
) -> "pd.DataFrame":
    """New rows with their animals' shares of the groups; for no animal, the records' mean."""
    if not has_groups(grouping):
        return frame
    if grouping.roles:
        for role, each in enumerate(grouping.roles):
            frame = with_shares(frame, design, each, None if level is None else level[:, role])
        return frame
    shares = _shares(grouping)
    mean = shares[grouping.level][~np.isnan(design.y)].mean(0)
    found = mean if level is None else np.vstack([shares, mean])[level.clip(max=len(shares))].T
    return frame.assign(**dict(zip(_shares_named(grouping), found, strict=True)))


def has_groups(grouping: Grouping) -> bool:
    return grouping.relatives is not None and bool(len(grouping.relatives.groups))


def _labels(grouping: Grouping) -> np.ndarray:
    """The entries of β that the groups may have, as (group, coefficient)."""
    slopes = ["" if label == INTERCEPT else f":{label}" for label in grouping.effect.labels]
    return np.array([[share + slope for slope in slopes] for share in _shares_named(grouping)])


def _shares(grouping: Grouping) -> np.ndarray:
    assert grouping.relatives is not None
    return grouping.relatives.group_shares


def _shares_named(grouping: Grouping) -> list[str]:
    assert grouping.relatives is not None
    return [f"group of {grouping.name}[{group}]" for group in grouping.relatives.groups]


def _identified(
    design: Design, grouping: Grouping, X: np.ndarray, dropped: np.ndarray
) -> tuple[np.ndarray, str]:
    """Which (group, coefficient) get a column, and a sentence on what they are measured from."""
    assert grouping.relatives is not None
    names, observed = grouping.relatives.groups, ~np.isnan(design.y)
    X, fixed = X[observed], design.X[observed]
    if (unrecorded := (~X.any(0) & ~dropped)).any():
        raise InputError(
            f"The genetic group {listing(names[unrecorded.any(1)])} has no descendant with a record of "
            f"{design.response}, so it cannot be estimated. Merge it with another in the pedigree, "
            f"or hold it at 0 with drop={_labels(grouping)[unrecorded].tolist()}."
        )
    # If the fixed effects can take up what all groups share, only their differences are known.
    total = (X * ~dropped).sum(1)
    fixed = fixed / np.linalg.norm(fixed, axis=0).clip(np.finfo(float).tiny)
    left = total - fixed @ np.linalg.lstsq(fixed, total)[0]
    shared = np.linalg.norm(left, axis=0) < 1e-8 * np.linalg.norm(total, axis=0)
    free, first = np.ones(dropped.shape, bool), dropped.argmin(0)
    free[first[shared], shared] = False
    base = "the unknown parents that are in no group"
    if np.allclose(_shares(grouping)[grouping.level].sum(-1), 1):
        held = names[(~free | (dropped & X.any(0))).any(1)]
        base = f"{listing(held)}, which is 0" if len(held) else "0"
    return free, (
        f"The genetic groups of {grouping.name} are fixed effects, measured from {base}. Breeding "
        "values include them; the effects u are deviations from them."
    )


class _Encoder(NamedTuple):
    """Encodes the group shares of new rows as covariates, which marginal means hold at their means."""

    inner: Any
    grouping: Grouping
    free: np.ndarray
    places: list[int]

    def __call__(self, new: Table) -> np.ndarray:
        frame = columns.as_frame(new, "new")
        shares = frame[_shares_named(self.grouping)].to_numpy(float)
        X = shares[:, :, None] * self.grouping.effect.encode(frame)[:, None]
        return np.column_stack([self.inner(new), X[:, self.free]])

    def responses(self, new: Table) -> Any:
        return self.inner.responses(new)

    @property
    def predictors(self) -> "_Encoder":
        return self

    @property
    def factors(self) -> Any:
        return self.inner.predictors.factors

    @property
    def term_variables(self) -> list[tuple[list[str], list[int]]]:
        earlier = self.inner.predictors.term_variables
        slopes = {name for names, _ in earlier for name in names}
        slopes &= set(self.grouping.effect.slopes.variables)
        return [*earlier, (sorted(slopes), self.places)]
