"""Ids of animals and groups, which one file spells 7 and the next 7.0, "7" or "007"."""

import itertools
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import numpy as np

from jbayes.errors import InputError, listing
from jbayes.inputs.annotations import Labels
from jbayes.inputs.columns import clean_name, folded

_WHOLE = re.compile(r"([+-]?\d+)\.0*")
_AS_R_WRITES = re.compile(r"([1-9])(?:\.(\d*?)0*)?e\+(0[5-9]|1[0-4])")


def labels(what: str, values: Any) -> np.ndarray:
    """Each id as text, and "" where it is missing."""
    import pandas as pd

    codes, distinct = pd.factorize(np.asarray(values, object))
    return np.array([*(_label(what, value) for value in distinct), ""], object)[codes]


def key(label: str) -> str:
    """What a label is matched by: a number's leading zeros do not count."""
    return (label.lstrip("0") or "0") if label.isdecimal() else label


def keys(what: str, ids: np.ndarray, *, joined: bool = False) -> np.ndarray:
    """The key of each label, or of each part of `joined` ones such as 02:01."""
    each = (":".join(map(key, i.split(":"))) for i in ids) if joined else map(key, ids)
    found = np.array(list(each), object)
    if (found == ids).all():
        return found
    spellings: dict[str, str] = {}
    for plain, label in zip(found, ids, strict=True):
        if spellings.setdefault(plain, label) != label and plain != "0":
            raise InputError(
                f"{what} has both {spellings[plain]} and {label}, which may be one id or two. "
                "Spell each id in one way."
            )
    return found


def require_distinct(column: str, new: Iterable[str], fitted: Iterable[str]) -> None:
    """Refuse a new group that may be a fitted one, misspelt or read as a number."""

    def loose_key(label: str) -> Any:
        is_number = re.fullmatch(r"-?\d+(\.\d+)?([eE][-+]?\d{1,3})?", label)
        return Decimal(label) if is_number else folded(label)

    known = set(fitted)
    seen, near = set(map(key, known)), {loose_key(label): label for label in known}
    for label in dict.fromkeys(new):
        if key(label) not in seen and (other := near.setdefault(loose_key(label), label)) != label:
            raise InputError(
                f"The new rows have {label!r} for {column}, which may be the group {other!r}. "
                f"Spell them alike or, if they do differ, fit with C({column}) after the bar."
            )


def natural_order(ids: Iterable[str]) -> list[str]:
    """The distinct ids: numbers by size, then the rest alphabetically."""
    ordered = sorted(dict.fromkeys(ids))
    numbers = sorted(filter(str.isdecimal, ordered), key=len)
    return numbers + list(itertools.filterfalse(str.isdecimal, ordered))


def positions(what: str, wanted: Labels, known: np.ndarray, source: str) -> np.ndarray:
    """Where each of `wanted` is among the labels `known`."""
    import pandas as pd

    codes, asked = pd.factorize(labels(what, wanted))
    index = pd.Index(keys(source, known))
    if index.has_duplicates:
        raise InputError(f"{source} repeats the id {listing(known[index.duplicated()])}.")
    found = index.get_indexer(pd.Index(keys(what, asked)))
    if (found < 0).any():
        absent = [label or "(blank)" for label in natural_order(asked[found < 0])]
        raise InputError(
            f"{what} has ids that are not in {source}: {listing(absent)}. "
            f"The ids there are {listing(known, 4)}."
        )
    return found[codes]


def _label(what: str, value: Any) -> str:
    if type(value) is int or (type(value) is str and value.isascii() and value.isalnum()):
        return str(value)
    if isinstance(value, float | np.floating) and float(value).is_integer():
        if abs(float(value)) >= 2**53:
            raise InputError(
                f"{what} has the id {value:.0f}, a float too long to have kept its last digits. "
                "Read the ids as text."
            )
        return str(int(value))
    text = clean_name(value)
    if power := _AS_R_WRITES.fullmatch(text):
        digits, length = power[1] + (power[2] or ""), int(power[3]) + 1
        # R writes 1e+05 because it is shorter. A long form, 1.23457e+06, has lost digits.
        if len(digits) <= max(3, length - 6):
            return digits.ljust(length, "0")
    whole = _WHOLE.fullmatch(text)
    return whole[1] if whole else text
