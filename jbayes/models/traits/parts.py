"""Each trait's own model, which checks its records and sets its default priors."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jbayes.errors import InputError, known_names, listing
from jbayes.inputs.formulas import INTERCEPT
from jbayes.model.space import Space
from jbayes.model.wishart import InverseWishart, covariance_matrix
from jbayes.models.core.model import CoreModel
from jbayes.models.core.specification import Options, by_term, known_values
from jbayes.models.predictor.covariances import given_prior
from jbayes.models.traits.reading import Reading, Trait
from jbayes.numerics.records import Tree

RESIDUAL = "residual"


class OneOfSeveral(CoreModel):
    """One trait's own model. It has no sampler: its draws come from those of the joint model."""

    def __init__(self, trait: Trait) -> None:
        super().__init__(trait.spec, trait.entries)
        # No evidence can be had from these draws.
        self.own_normalized, self.normalized = self.normalized, False

    def fold(self, held_out: np.ndarray, index: np.ndarray) -> Any:
        raise InputError("cross_validate takes a model of one trait, fitted by itself.")

    def centred(self) -> None:
        return None

    def _breeding_data(self, candidates: Any) -> dict[str, Any]:
        return {}

    def _with_system(self, data: Tree, structural: bool, gaussian: bool) -> Tree:
        self._solver, self.method = None, "plain"
        return data

    def _sampler(self, space: Space, data: Tree) -> None:
        return None


class Member(NamedTuple):
    """A trait's coefficients in a joint term, or its residual."""

    trait: int
    # The term's place and name in that trait, and its coefficients' in the joint term.
    place: int
    name: str
    coefficients: slice


class Joint(NamedTuple):
    """A covariance between traits, with what the user has said of it."""

    members: list[Member]
    labels: list[str]
    known: np.ndarray | None
    wishart: InverseWishart | None
    # None estimates the correlations wherever the records identify them.
    correlated: bool | None


def coefficient_labels(names: list[str], each: list[list[str]]) -> list[str]:
    """The labels of a joint term's coefficients, from those of each trait."""
    if all(labels == [INTERCEPT] for labels in each):
        return names
    return [
        f"{name}: {label}" for name, labels in zip(names, each, strict=True) for label in labels
    ]


def parts_of(
    reading: Reading, options: Options, correlated: Mapping[Any, Any] | None
) -> tuple[list[OneOfSeveral], dict[str, Joint]]:
    traits, names = reading.traits, [*reading.groupings, RESIDUAL]
    variances, priors = by_term("variances", options.variances), by_term("priors", options.priors)
    correlated, is_ordinal = (
        by_term("correlated", correlated),
        [t.spec.family.has_location for t in traits],
    )
    known_names("variances", variances, names)
    known_names("correlated", correlated, names)
    known_names("priors", priors, ["beta", *names, *["cutpoints"] * any(is_ordinal)])
    if both := set(variances) & set(priors):
        raise InputError(f"{listing(both)} is in both variances and priors; choose one.")
    own_variances: list[dict[str, Any]] = [{} for _ in traits]
    own_priors = [
        {n: x for n, x in priors.items() if n == "cutpoints" and ordinal} for ordinal in is_ordinal
    ]
    joints = {}
    for name in names:
        joints[name] = joint = _joint(name, reading, variances, priors, correlated)
        having = [
            m for m in joint.members if name != RESIDUAL or traits[m.trait].spec.family.has_sigma
        ]
        labels = [label for member in having for label in joint.labels[member.coefficients]]
        laws = list(given_prior(name, priors[name], labels).priors) if name in priors else []
        for member in having:
            own, width = member.coefficients, len(joint.labels[member.coefficients])
            if joint.known is not None:
                own_variances[member.trait][member.name] = joint.known[own, own]
            elif laws:
                law, laws = laws[:width] if width > 1 else laws[0], laws[width:]
                wide = joint.wishart is not None and width > 1
                own_priors[member.trait][member.name] = joint.wishart.block(own) if wide else law  # type: ignore[union-attr]
    return list(map(_part, traits, own_variances, own_priors)), joints


def _part(trait: Trait, variances: dict[str, Any], priors: dict[str, Any]) -> OneOfSeveral:
    options = dataclasses.replace(trait.spec.options, variances=variances)
    spec = dataclasses.replace(trait.spec, options=options, priors=priors)
    try:
        return OneOfSeveral(
            trait._replace(spec=dataclasses.replace(spec, known=known_values(spec)))
        )
    except InputError as error:
        raise InputError(f"For the trait {trait.name}: {error}") from error


def _joint(
    name: str,
    reading: Reading,
    variances: Mapping[str, Any],
    priors: Mapping[str, Any],
    correlated: Mapping[str, bool],
) -> Joint:
    members, each = list[Member](), list[list[str]]()
    for t, trait in enumerate(reading.traits):
        own = [(0, RESIDUAL, [INTERCEPT])] * (name == RESIDUAL)
        for index, grouping in enumerate(trait.spec.groupings):
            in_a_role = bool(
                reading.groupings[trait.joint_names[index]].roles and not grouping.roles
            )
            labels = (
                [grouping.name]
                if in_a_role and grouping.effect.is_intercept
                else grouping.effect.labels
            )
            own += [(index, grouping.name, labels)] * (trait.joint_names[index] == name)
        for index, own_name, labels in own:
            first = sum(map(len, each))
            members.append(Member(t, index, own_name, slice(first, first + len(labels))))
            each.append(labels)
    labels = coefficient_labels([reading.traits[m.trait].name for m in members], each)
    known = (
        covariance_matrix(f"variances[{name!r}]", variances[name], labels)
        if name in variances
        else None
    )
    wishart = (
        given.of_order(f"priors[{name!r}]", labels)
        if isinstance(given := priors.get(name), InverseWishart)
        else None
    )
    if (asked := correlated.get(name)) not in (None, True, False):
        raise InputError(f"correlated[{name!r}] must be True or False, not {asked!r}.")
    if asked is False and (wishart is not None or (known is not None and np.triu(known, 1).any())):
        raise InputError(
            f"correlated[{name!r}] is False, but its inverse Wishart or its known matrix has "
            "covariances. Give a prior for each variance, or a diagonal matrix."
        )
    liabilities = [t for t, trait in enumerate(reading.traits) if not trait.spec.family.has_sigma]
    is_off = known is not None and name == RESIDUAL and (known.diagonal()[liabilities] != 1).any()
    if is_off or (name == RESIDUAL and liabilities and wishart is not None):
        raise InputError(
            "A threshold trait's residual variance is 1. So the residual takes no inverse Wishart, "
            "and a known matrix must have 1 there."
        )
    return Joint(
        members, labels, known, wishart if len(labels) > 1 else None, True if wishart else asked
    )
