"""Which covariances between traits are identified."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from jbayes.errors import InputError
from jbayes.models.core.records import loadings
from jbayes.models.predictor.identification import Component, Loading, require_identified
from jbayes.models.predictor.terms import rows_of
from jbayes.models.traits.parts import RESIDUAL, Joint, OneOfSeveral
from jbayes.models.traits.reading import Reading


def links(
    reading: Reading, parts: Sequence[OneOfSeveral], joints: Mapping[str, Joint]
) -> dict[str, np.ndarray]:
    """For each covariance matrix, 0 where two traits never meet in it, and otherwise 1.

    It refuses a covariance that was asked for, or is genetic, and that the records cannot give.
    """
    found = {name: np.ones((len(joint.labels),) * 2) for name, joint in joints.items()}
    free = {n: j for n, j in joints.items() if j.known is None and j.correlated is not False}
    for s, t in itertools.combinations(range(len(parts)), 2):
        components, names = [], (reading.traits[s].name, reading.traits[t].name)
        for name, joint in free.items():
            members = {member.trait: member for member in joint.members}
            if not {s, t} <= set(members):
                continue
            left, right = (_loadings(reading, name, k, members[k].place) for k in (s, t))
            grouping = reading.groupings.get(name)
            if (grouping and grouping.related) or np.isin(left[0].level, right[0].level).any():
                relatives = grouping and grouping.relatives
                components += [Component(name, a, b, relatives, True) for a in left for b in right]
            elif joint.correlated:
                where = "record has" if name == RESIDUAL else f"level of {name} has"
                raise InputError(
                    f"No {where} both {names[0]} and {names[1]}, so the data say nothing of their "
                    f"{name} correlation. Do not ask for it with correlated= or an inverse Wishart."
                )
            else:
                one, other = members[s].coefficients, members[t].coefficients
                found[name][one, other] = found[name][other, one] = 0
        if RESIDUAL in free and not found[RESIDUAL][s, t]:
            _require_no_shared_animal(reading, components, names)
        remedy = 'Hold one at 0, as in correlated={{"{}": False}}, or give it in variances=.'
        first, second = (rows_of(parts[k].data).X for k in (s, t))
        require_identified(
            components, first, second, remedy.format(components[0].term if components else "")
        )
    return found


def _loadings(reading: Reading, name: str, t: int, index: int) -> list[Loading]:
    trait, everything = reading.traits[t], np.ones(len(reading.traits[t].records), bool)
    if name == RESIDUAL:
        return [Loading(f"{trait.name}'s residual", trait.records, 1.0 * everything)]
    return loadings(trait.spec.groupings[index], everything, f"{trait.name}'s ")


def _require_no_shared_animal(
    reading: Reading, components: Sequence[Component], names: tuple[str, str]
) -> None:
    """With one animal's traits on separate rows, what their residuals share would count as genetic."""
    for each in components:
        grouping = reading.groupings[each.term]
        animals = (
            each.relatives is not None and each.relatives.multiple == 1 and each.relatives.pedigree
        )
        group = (grouping.roles or [grouping])[0].effect.group
        permanent = any(
            reading.groupings[c.term].effect.group == group and not c.relatives for c in components
        )
        first = next(other for other in components if other.term == each.term)
        if (
            each is first
            and animals
            and not permanent
            and np.isin(each.left.level, each.right.level).any()
        ):
            raise InputError(
                f"Some animals have {names[0]} and {names[1]} on separate rows, and none has both on "
                f"one. Put each animal's traits on one row, or add a second (1 | {':'.join(group)}) to "
                'both formulas; if their residuals are independent, pass correlated={"residual": False}.'
            )
