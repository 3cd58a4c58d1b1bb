"""What several families share: the `beta_prior` argument, and labels for missing responses."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jbayes.errors import InputError, known_names, listing
from jbayes.inputs.formulas import Design
from jbayes.model.labels import in_label_order
from jbayes.models.builtin import numbers, row_labels


def normal_prior(given: Any, labels: Sequence[str]) -> tuple[np.ndarray, np.ndarray] | None:
    """None for "flat"; otherwise a mean and an sd for each coefficient."""
    if isinstance(given, str) and given == "flat":
        return None
    if isinstance(given, Mapping):
        known_names("beta_prior", given, labels)
        if absent := [label for label in labels if label not in given]:
            raise InputError(f"beta_prior lacks {listing(absent)}.")
        given = tuple(np.transpose([numbers(f"beta_prior[{n!r}]", given[n], 2) for n in labels]))
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise InputError(
            f'beta_prior must be "flat", (mean, sd) or a dict of such pairs by term, not {given!r}.'
        )
    mean, sd = (
        by_term(f"beta_prior's {n}", x, labels) for n, x in zip(("mean", "sd"), given, strict=True)
    )
    if not (sd > 0).all():
        raise InputError("beta_prior's sd must be above 0.")
    return mean, sd


def by_term(name: str, values: Any, labels: Sequence[str]) -> np.ndarray:
    return numbers(name, in_label_order(name, values, labels), len(labels))


def describe(prior: tuple[np.ndarray, np.ndarray] | None, labels: Sequence[str]) -> dict[str, str]:
    if prior is None:
        return {"beta": "flat"}
    laws = [f"Normal(mean {mean:.6g}, sd {sd:.6g})" for mean, sd in zip(*prior, strict=True)]
    if len(set(laws)) == 1:
        return {"beta": laws[0]}
    return {f"beta[{label}]": law for label, law in zip(labels, laws, strict=True)}


def flat(labels: Sequence[str], scale: str = "the response") -> Any:
    """The name of an improper prior. Models that share it have Bayes factors."""
    return f"flat prior on {', '.join(labels)}, on the scale of {scale}"


def unseen_rows(design: Design) -> Any:
    """Labels for the rows whose response is missing."""
    return row_labels(design, np.isnan(design.y))
