"""Ids of animals and groups, which one file spells 7 and the next 7.0, "7" or "007"."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from jbayes.errors import InputError, listing

_WHOLE = re.compile(r"([+-]?\d+)\.0*")


def labels(what: str, values: Any) -> np.ndarray:
    """Each id as text, and "" where it is missing."""
    import pandas as pd

    codes, distinct = pd.factorize(np.asarray(values, object))
    return np.array([*(_label(what, value) for value in distinct), ""], object)[codes]


def keys(what: str, ids: np.ndarray) -> np.ndarray:
    """What labels are matched by: a number's leading zeros do not count."""
    found = np.array([(i.lstrip("0") or "0") if i.isdecimal() else i for i in ids], object)
    spellings: dict[str, str] = {}
    for key, label in zip(found, ids, strict=True):
        if spellings.setdefault(key, label) != label and key != "0":
            raise InputError(
                f"{what} has both {spellings[key]} and {label}, which may be one id or two. "
                "Spell each id in one way."
            )
    return found


def natural_order(ids: Iterable[str]) -> list[str]:
    """The distinct ids: numbers by size, then the rest alphabetically."""
    return sorted(set(ids), key=lambda i: (0, len(i), i) if i.isdecimal() else (1, 0, i))


def positions(what: str, wanted: Any, known: np.ndarray, source: str) -> np.ndarray:
    """Where each of `wanted` is among the labels `known`."""
    import pandas as pd

    asked, index = labels(what, wanted), pd.Index(keys(source, known))
    if index.has_duplicates:
        raise InputError(f"{source} repeats the id {listing(known[index.duplicated()])}.")
    found = index.get_indexer(pd.Index(keys(what, asked)))
    if (found < 0).any():
        absent = [label or "(blank)" for label in natural_order(asked[found < 0])]
        raise InputError(
            f"{what} has ids that are not in {source}: {listing(absent)}. "
            f"The ids there are {listing(known, 4)}."
        )
    return found


def _label(what: str, value: Any) -> str:
    if isinstance(value, float | np.floating) and float(value).is_integer():
        if abs(float(value)) >= 2**53:
            raise InputError(
                f"{what} has the id {value:.0f}, a float too long to have kept its last digits. "
                "Read the ids as text."
            )
        return str(int(value))
    text = str(value).strip()
    whole = _WHOLE.fullmatch(text)
    return whole[1] if whole else text
