"""True values, which go by a quantity's name or by one scalar's label such as "beta[x]"."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jbayes.errors import InputError, listing
from jbayes.results.draws import row_labels

Truth = Mapping[str, Any]


def by_row(
    truths: list[Truth], places: np.ndarray, labels: np.ndarray, failed: np.ndarray, method: str
) -> np.ndarray:
    """For each row of a batch's table. `places`, which are sorted, say whose it is."""
    ends = np.searchsorted(places, np.arange(len(truths) + 1)).tolist()
    listed, alike = labels.tolist(), dict[Any, list[int]]()
    for place, (truth, (first, stop)) in enumerate(
        zip(truths, itertools.pairwise(ends), strict=True)
    ):
        alike.setdefault((tuple(truth), tuple(listed[first:stop])), []).append(place)
    found, matched = np.full(len(places), np.nan), False
    for (names, own), chosen in alike.items():
        firsts = np.array(ends)[chosen, None]
        for name in (name for name in names if _entries(name, own)):
            values = [truths[place][name] for place in chosen]
            found[firsts + _entries(name, own)] = _stacked(name, values, own, method)
            matched = True
    if truths[0] and not matched and not failed.all():
        raise InputError(
            f"truth names {listing(truths[0])}, but the method {method!r} has "
            f"{listing(listed[: ends[1]])}."
        )
    return found


def by_label(truth: Truth, labels: Sequence[str], method: str) -> dict[str, float]:
    found, own = dict[str, float](), tuple(labels)
    for name in (name for name in truth if _entries(name, own)):
        values = _stacked(name, [truth[name]], own, method)[0].tolist()
        found |= zip([own[entry] for entry in _entries(name, own)], values, strict=True)
    return found


def labels_for(truth: Truth, choices: Sequence[Sequence[str]]) -> Sequence[str]:
    """The first of `choices` with as many entries as each true value has; else the truth's own."""
    for own in map(tuple, choices):
        if all(len(_entries(name, own)) in (0, np.size(value)) for name, value in truth.items()):
            return own
    kept = {n: x for n, x in truth.items() if not choices or _entries(n, tuple(choices[0]))}
    return [label for n, x in kept.items() for label in row_labels(n, np.shape(x), {}, {})] or [""]


def quantity_of(label: str) -> str:
    return str(label).partition("[")[0]


@functools.lru_cache(maxsize=256)
def _entries(name: str, labels: tuple[str, ...]) -> list[int]:
    return [i for i, label in enumerate(labels) if name in (label, quantity_of(label))]


def _stacked(name: str, values: list[Any], labels: tuple[str, ...], method: str) -> np.ndarray:
    entries = _entries(name, labels)
    try:
        return np.array(values, float).reshape(len(values), len(entries))
    except ValueError:
        for size in {np.size(value) for value in values} - {len(entries)}:
            raise InputError(
                f"truth[{name!r}] has {size} values, but the method {method!r} has "
                f"{listing(labels[entry] for entry in entries)}."
            ) from None
        return np.array([np.ravel(value) for value in values], float)
