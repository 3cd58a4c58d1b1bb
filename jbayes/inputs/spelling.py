"""Column names in a formula. Each is swapped for a plain alias before the formula is parsed.

So any name works inside any function, and no text from a table is ever evaluated as code.
"""

import re
import unicodedata
from collections.abc import Sequence

from jbayes.errors import InputError, known_names
from jbayes.inputs.columns import clean_name

ALIAS = r"_column(\d+)_\w*"
# Suffixes of an alias. The first marks a use as a factor, the second a use of the fitted rows.
LEVELS, FITTED = "levels", "fitted"
_STRING = r"""'[^']*'|"[^"]*\""""
_BARE = r"(?![\d.]+$)[\w.]+(?: [\w.]+)*"


def alias(position: int) -> str:
    return f"_column{position}_"


def with_aliases(formula: str, names: Sequence[str]) -> str:
    """Names made of words and dots may stand bare; any name may stand in backticks."""
    bare = sorted((n for n in set(names) if re.fullmatch(_BARE, n)), key=len, reverse=True)
    choices = "|".join(re.escape(name).replace(r"\ ", r"\s+") for name in bare) or "(?!)"
    # Not a function's name, nor a keyword argument's.
    pattern = rf"`([^`]*)`|{_STRING}|\^|(?<![\w.])({choices})(?![\w.]|\s*\(|\s*=[^=])"

    def swap(match: re.Match[str]) -> str:
        written = match[1] or match[2]
        if written is None:
            return "**" if match[0] == "^" else match[0]
        known_names("The formula", [name := clean_name(written)], names)
        return alias(names.index(name))

    return re.sub(pattern, swap, unicodedata.normalize("NFC", formula))


def with_names(text: str, names: Sequence[str]) -> str:
    return re.sub(ALIAS, lambda match: names[int(match[1])], text)


def positions(text: str) -> list[int]:
    """The columns that a piece of an aliased formula reads."""
    return list(dict.fromkeys(map(int, re.findall(ALIAS, text))))


def uses(text: str) -> list[str]:
    """The distinct aliases in it, with their endings."""
    return list(dict.fromkeys(match[0] for match in re.finditer(ALIAS, text)))


def unmarked(use: str) -> str:
    """The alias with no ending but the one that declares a factor."""
    return alias(positions(use)[0]) + LEVELS * (LEVELS in use)


def with_declared_factors(code: str) -> str:
    """C(t) makes t a factor there, and nowhere else in the formula."""
    return re.sub(rf"\b(?:C|factor)\({ALIAS}(?=[,)])", rf"\g<0>{LEVELS}", code)


def check_top_level(formula: str, names: Sequence[str]) -> None:
    """Refuse unknown names, and what would parse but not mean what it seems to."""
    text = re.sub(_STRING, "", formula)
    text = re.sub(r"\{[^}]*\}", "@", text)
    outside, opened = "", list[bool]()
    for piece in re.findall(r"[\w.]*\(|\)|[\w.]+|.", text, re.DOTALL):
        if piece.endswith("("):
            opened.append(len(piece) > 1)
        outside += "@" if any(opened) else piece
        if piece == ")" and opened:
            opened.pop()
    if "|" in outside:
        raise InputError("The formula has a random effect, (… | …). Fit it with jb.models.mixed.")
    if re.search(r"[-+*/:].*~", outside, re.DOTALL):
        left = with_names(formula.rpartition("~")[0].strip(), names)
        raise InputError(f"The left side must be one column or an expression in I(): I({left}).")
    for word in re.findall(r"[\w.]+(?: +[\w.]+)*", outside):
        if not re.fullmatch(rf"{ALIAS}|[\d.]+", word):
            word = with_names(word, names)
            odd = [n for n in names if n.startswith(word) and not re.fullmatch(_BARE, n)]
            if odd:
                raise InputError(f"Write the column {odd[0]} in backticks: `{odd[0]}`.")
            known_names("The formula", [word], names)
    if power := re.search(rf"{ALIAS}\s*\*\*\s*(\d+)", outside):
        term = f"{names[int(power[1])]}^{power[2]}"
        raise InputError(f"In a formula {term} is not a power. Write I({term}).")
