"""The checks of `with_data`: those of the constructor, applied to arrays in place of a table."""

from typing import Any

import jax
import numpy as np

from jbayes.errors import InputError, as_floats
from jbayes.models.builtin import design_matrix, numbers, same_values
from jbayes.models.core.records import LIMITS, OUTCOMES
from jbayes.models.core.specification import Specification
from jbayes.models.families.base import Places
from jbayes.models.families.counts import Binomial
from jbayes.models.families.response import CHECKS
from jbayes.numerics.records import Tree

SWAPPED = (*OUTCOMES, "X", "offset", "trials", "weights")


def checked(spec: Specification, old: Tree, given: dict[str, Any]) -> tuple[Tree, bool]:
    """The data with the records' new entries, and whether X or the weights are among them."""
    data, response = old | {n: x for n, x in given.items() if n in SWAPPED}, spec.family.response
    # Only without terms or markers can the number of records change.
    free = "X" in old
    count = len(numbers(response, data[response], None if free else len(old[response])))
    if "X" in data:
        data["X"] = design_matrix("X", data["X"], spec.column_labels, count)
    places = Places({name: name for name in SWAPPED}, np.arange(count))
    for name in data.keys() & {*SWAPPED, "stratum"} - {"X"}:
        shape = (2, count) if name in LIMITS else (count,)
        if name in (*LIMITS, "width", "stratum") and np.shape(data[name]) != shape:
            raise InputError(f"{name} must have the shape {shape}, not {np.shape(data[name])}.")
        if name != "stratum":
            open_ended = name in (*LIMITS, "width")
            data[name] = (
                as_floats(name, data[name]) if open_ended else numbers(name, data[name], count)
            )
        if name in CHECKS:
            places.require(name, CHECKS[name][0](data[name]), CHECKS[name][1])
    if "censored" in data:
        data[response] = np.clip(data[response], *data["censored"])
    if isinstance(data["family"], Binomial) and (data["trials"] != 1).any():
        data["family"] = data["family"].replace(binary=False)
    data["family"].check(data, places)
    return data, any(
        not same_values(data[name], old[name]) for name in data.keys() & {"X", "weights"}
    )


def holding(data: Tree, held: Tree) -> Tree:
    """`data` with its priors replaced by those in `held`."""
    found = dict(data)
    for name, prior in held.items():
        if jax.tree.structure(prior) != jax.tree.structure(data[name]):
            raise InputError(f"For another kind of {name}, build the model again.")
        found[name] = prior
    if "terms" in held:
        # Only a term's prior is held. The rest of it follows the new records.
        kept = ("priors", "lkj", "wishart", "level", "spread")
        found["terms"] = tuple(
            own.replace(**{name: x for name, x in vars(given).items() if name in kept})
            for own, given in zip(data["terms"], held["terms"], strict=True)
        )
    if "marker_prior" in held:
        found["marker_prior"] = held["marker_prior"].replace(spread=data["marker_prior"].spread)
    return found
