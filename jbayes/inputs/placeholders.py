"""Placeholders for unknown parents. Read as an animal, each would make its offspring false siblings."""

import re
import unicodedata
from collections import Counter

import numpy as np

from jbayes.errors import InputError, listing
from jbayes.inputs.columns import folded

_UNKNOWN = {"", "0", ".", "*", "-", "?", "na", "n/a", "nan", "none", "null", "unknown"}
_ROLE = "(sire|dam|father|mother|dad|mom|mum|parent|bull|cow|male|female|id)"
_WORD = (
    "(un?kn?|unkn?o?wn?|miss(ing)?|no(ne)?|nil|null|n[adkn]|nan|tb[acd]|xx+|blank|empty|nodata|false"
    "|(not|un)(known|recorded|available|identified|assigned|registered|defined)"
    "|unbekannt|inconnue?|desconocid[oa]|onbekend)"
)
# These are plain names, so an id of signs alone, such as --, is empty. The last is a second header.
_WORDS = re.compile(rf"{_ROLE}?{_WORD}{_ROLE}?||(sire|dam|father|mother)(id)?")
_FEWEST_GENERATIONS = 3


def plain_name(column: object) -> str:
    name = folded(str(column))
    return name if name.isalnum() else "".join(filter(str.isalnum, name))


def is_unknown(label: str) -> bool:
    """Whether it is one of the accepted ways to write an unknown parent."""
    label = unicodedata.normalize("NFKC", label)
    return label.lower() in _UNKNOWN or not label.strip("0")


def looks_unknown(label: str) -> bool:
    """Whether it reads as another such way: UNK, --, -99, or a spreadsheet's #REF!."""
    return bool(_WORDS.fullmatch(plain_name(label)) or re.fullmatch(r"#.*[!?]|[-−]\d+", label))


def is_nines(label: str) -> bool:
    return bool(re.fullmatch("99+", label))


def check_spelling(rows: np.ndarray) -> None:
    """`rows` holds labels of (animal, sire, dam). A parent with a row of its own is real."""
    own = set(rows[:, 0])
    numbered, plain = all(map(str.isdecimal, own)), set(map(plain_name, own))
    parents = set(rows[:, 1:].ravel())
    if "" in plain and (signs := [name for name in own - parents if not plain_name(name)]):
        raise InputError(
            f"The pedigree has the animal {listing(signs)}, which is no id. Remove its row."
        )
    rowless = sorted(parents - own - {""})
    spellings = Counter(map(folded, rowless))
    # Some programs number the founders that they add downwards from -1.
    counts_down = not numbered and sum(bool(re.fullmatch(r"-\d+", i)) for i in rowless) > 4
    _refuse(
        [
            name
            for name in rowless
            if (numbered and not name.isdecimal())
            or plain_name(name) in plain
            or spellings[folded(name)] > 1
            or (looks_unknown(name) and not (counts_down and name[1:].isdecimal()))
        ],
        "looks like a placeholder or a misspelt id",
    )


def check_descent(
    names: np.ndarray, listed: np.ndarray, parents: np.ndarray, generation: np.ndarray
) -> None:
    """Refuse a parent without a row that the pedigree uses as a code for "unknown".

    `listed` says which animals have a row, and `parents` holds positions in `names`, or −1.
    """
    for own, other in (parents[listed].T, parents[listed].T[::-1]):
        offspring = np.bincount(own[own >= 0], minlength=len(names))
        rowless = np.flatnonzero(~listed & (offspring > 0))
        # The founders have rows, and all of them name this one parent.
        if len(rowless) == 1 and own.min() >= 0 and (own != rowless[0]).any():
            founders = other < 0
            if (own[founders] == rowless[0]).sum() > 1 and not founders.all():
                _refuse(names[rowless], "stands wherever an unknown parent would")
        depth = generation.max() + 1
        pairs = np.unique((own * depth + generation[listed])[np.isin(own, rowless)])
        spans = np.bincount(pairs // depth, minlength=len(names))
        lasting = spans >= max(_FEWEST_GENERATIONS, generation.max() / 2)
        for parent in rowless[offspring[rowless] > 1]:
            name = names[parent]
            if is_nines(name) and (lasting[parent] or int(name) > _largest(names, name) + 5):
                _refuse([name], "looks like a code for an unknown one")
            if lasting[parent] and _is_unlike(name, names):
                _refuse(
                    [name],
                    f"is unlike the other ids and has offspring in {spans[parent]} generations",
                )


def _largest(names: np.ndarray, besides: str) -> int:
    return max((int(i) for i in names if i.isdecimal() and i != besides), default=0)


def _is_unlike(name: str, names: np.ndarray) -> bool:
    if name.isdecimal():
        return int(name) > 2 * _largest(names, name)
    has_digit = re.compile(r"\d").search
    return not has_digit(name) and all(has_digit(i) for i in names if i != name)


def _refuse(parents: list[str] | np.ndarray, reason: str) -> None:
    if len(parents):
        raise InputError(
            f"The pedigree has the parent {listing(parents)}, which {reason}. Write an unknown "
            "parent as 0, or give a real one a row of its own."
        )
