"""From a list of formulas to each trait's specification, with levels that all of them share."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jbayes.errors import InputError, known_names, listing
from jbayes.inputs import columns
from jbayes.inputs.annotations import Table
from jbayes.inputs.formulas import INTERCEPT, Design, design
from jbayes.inputs.random_effects import UNKNOWN_GROUP, group_labels, grouping_columns
from jbayes.models.core.specification import Options, Specification, by_name, by_term, specified
from jbayes.models.predictor import maternal
from jbayes.models.predictor.grouping import Grouping, groupings

if TYPE_CHECKING:
    import pandas as pd

MOST_TRAITS = 30
# The arguments that may differ between traits, and those of them that may be lists in their order.
_LISTED = ("family", "link", "offset", "weights")
_BY_TRAIT = (*_LISTED, "categories", "drop", "beta_prior")
_FOR_ALL = ("lkj", "centre", "missing", "unknown_groups")
_OF_THE_WHOLE = ("genetic", "variances", "priors", "candidates", "method")
_ABSENT = {"family": "normal", "drop": ()}


class Trait(NamedTuple):
    name: str
    spec: Specification
    entries: dict[str, np.ndarray]
    # The records that have it.
    records: np.ndarray
    # For each of its terms: the joint term's name, and the level of every record.
    joint_names: Sequence[str] = ()
    levels: Sequence[np.ndarray] = ()


class Reading(NamedTuple):
    traits: list[Trait]
    # The rows of the table that have any trait.
    table: "pd.DataFrame"
    # One for each joint term.
    groupings: dict[str, Grouping]


def read(formulas: Sequence[Any], data: Table, options: Options) -> Reading:
    names, frame = _names(formulas), columns.as_frame(data)
    genetic, traits = by_name("genetic", options.genetic), []
    for name, formula, own in zip(names, formulas, _by_trait(options, names), strict=True):
        own = dataclasses.replace(own, genetic=_within(genetic, grouping_columns(formula)))
        (seen,) = np.nonzero(_recorded(name, formula, frame))
        try:
            spec, entries = specified(formula, frame.iloc[seen], own, codes=own.family == "normal")
        except InputError as error:
            raise InputError(f"In the formula of {name}: {error}") from error
        traits.append(Trait(name, spec, entries, seen[spec.design.rows]))
    kept = np.unique(np.concatenate([trait.records for trait in traits]))
    traits = [trait._replace(records=np.searchsorted(kept, trait.records)) for trait in traits]
    used = [column for formula in formulas for column in grouping_columns(formula)]
    known_names("genetic", [c for key in genetic for c in _parts(key)], used)
    return _with_shared_levels(traits, frame.iloc[kept], genetic)


def _names(formulas: Sequence[Any]) -> list[str]:
    if not all(isinstance(each, str) and each.partition("~")[0].strip() for each in formulas):
        raise InputError('Each trait needs a formula with its response, such as "y ~ (1 | id)".')
    if not 2 <= len(formulas) <= MOST_TRAITS:
        raise InputError(
            f"A list of formulas is for 2 to {MOST_TRAITS} traits, not {len(formulas)}."
        )
    names = [columns.clean_name(each.partition("~")[0].strip().strip("`")) for each in formulas]
    if twice := {name for name in names if names.count(name) > 1}:
        raise InputError(f"{listing(twice)} is the response of several formulas.")
    return names


def _by_trait(options: Options, names: list[str]) -> list[Options]:
    """Each trait's arguments, but for the priors of its variances."""
    given, priors = vars(options).copy(), by_term("priors", options.priors)
    for argument, default in vars(Options()).items():
        unset = isinstance(given[argument], type(default)) and given[argument] == default
        if not unset and argument not in (*_BY_TRAIT, *_FOR_ALL, *_OF_THE_WHOLE):
            raise InputError(f"{argument}= is for a model of one trait.")
    if "beta" in priors and options.beta_prior is not None:
        raise InputError("priors['beta'] and beta_prior are the same thing; give one.")
    given["beta_prior"] = priors.get("beta", options.beta_prior)
    each = {argument: _for_each_trait(argument, given[argument], names) for argument in _BY_TRAIT}
    found = []
    for index, name in enumerate(names):
        own = {a: x[index] for a, x in each.items()} | {a: given[a] for a in _FOR_ALL}
        if own["family"] in ("binomial", "ordinal") and own["link"] in (None, "probit"):
            own["link"] = "probit"
            if own["weights"] is not None:
                raise InputError(f"weights are for normal traits, and {name} is {own['family']}.")
        elif own["family"] != "normal":
            raise InputError(
                'Among several traits, each is "normal", or "binomial" or "ordinal" with the probit '
                f"link. Fit {name} by itself."
            )
        found.append(Options.of(**own))
    return found


def _for_each_trait(argument: str, given: Any, names: list[str]) -> list[Any]:
    """One value for each trait, from one for all, a list or a dict by trait."""
    if isinstance(given, Mapping) and (argument != "beta_prior" or set(given) & set(names)):
        known_names(argument, given, names)
        return [given.get(name, _ABSENT.get(argument)) for name in names]
    if argument in _LISTED and isinstance(given, list | tuple):
        if len(given) != len(names):
            raise InputError(f"{argument} needs one entry for each of {listing(names)}.")
        return list(given)
    if argument == "categories" and given is not None:
        raise InputError('categories must be a dict by trait, such as {"ease": ["easy", "hard"]}.')
    return [given] * len(names)


def _recorded(name: str, formula: str, frame: "pd.DataFrame") -> np.ndarray:
    """A trait's predictors and groups are read only where it has a record."""
    if name not in frame.columns or frame[name].ndim > 1:
        return ~np.isnan(design(formula.partition("~")[0] + "~ 1", frame).y)
    if not (seen := columns.tidy(frame[name]).notna().to_numpy()).any():
        raise InputError(f"{name} is missing in every row.")
    return seen


def _parts(key: Any) -> list[str]:
    return [part for column in maternal.columns_of(key) for part in column.split(":")]


def _within(genetic: Mapping[Any, Any], present: Sequence[str]) -> dict[Any, Any]:
    """The part of `genetic` that is about these columns."""
    found = {}
    for key, relatives in genetic.items():
        if own := tuple(c for c in maternal.columns_of(key) if set(_parts(c)) <= set(present)):
            found[own if len(own) > 1 else own[0]] = relatives
    return found


def _with_shared_levels(
    traits: list[Trait], table: "pd.DataFrame", genetic: Mapping[Any, Any]
) -> Reading:
    """The groups are read once more, for all records together."""
    effects: dict[str, Any] = {}
    for trait in traits:
        own = [each for grouping in trait.spec.groupings for each in grouping.roles or [grouping]]
        for place, each in enumerate(own):
            if not any(each.effect is earlier.effect for earlier in own[:place]):
                either = effects.get(each.name, each.effect), each.effect
                effects[each.name] = min(
                    either, key=lambda e: (INTERCEPT not in e.labels, len(e.labels))
                )
    labels = _labels(traits, table)
    whole = [
        dataclasses.replace(
            effect,
            parts={column: labels[column] for column in effect.group},
            slopes=Design(None, np.ones((len(table), len(effect.used))), effect.labels, {}),
            used=list(range(len(effect.used))),
        )
        for effect in effects.values()
    ]
    joint = {grouping.name: grouping for grouping in groupings(whole, genetic)}
    owners = {each.name: (g.name, each) for g in joint.values() for each in (g, *g.roles)}
    shared: dict[str, dict[str, Any]] = {name: {} for name in joint}

    def on_records(grouping: Grouping, records: np.ndarray) -> tuple[str, np.ndarray, Grouping]:
        roles = [on_records(each, records) for each in grouping.roles]
        name, common = owners[(grouping.roles or [grouping])[0].name]
        level = np.column_stack([role[1] for role in roles]) if roles else common.level
        changes: Any = {"relatives": common.relatives, "ids": common.ids, "level": level[records]}
        changes |= {"roles": tuple(role[2] for role in roles), "shared": shared[name]}
        return name, level, dataclasses.replace(grouping, **changes)

    for index, trait in enumerate(traits):
        found = [on_records(grouping, trait.records) for grouping in trait.spec.groupings]
        names, levels, own = (
            [each[0] for each in found],
            [each[1] for each in found],
            [each[2] for each in found],
        )
        spec = dataclasses.replace(trait.spec, groupings=own)
        traits[index] = trait._replace(spec=spec, joint_names=names, levels=levels)
    return Reading(traits, table, joint)


def _labels(traits: list[Trait], table: "pd.DataFrame") -> dict[str, np.ndarray]:
    """Each grouping column's labels. A blank in a row that no trait uses gets an existing label."""
    needed: dict[str, np.ndarray] = {}
    for trait in traits:
        for column in grouping_columns(trait.spec.formula):
            needed.setdefault(column, np.zeros(len(table), bool))[trait.records] = True
    found = group_labels({column: columns.tidy(table[column]) for column in needed}, True)
    for column, labels in found.items():
        unread = [
            row for row in np.flatnonzero(~needed[column]) if labels[row].startswith(UNKNOWN_GROUP)
        ]
        labels[unread] = labels[needed[column].argmax()]
    return found
