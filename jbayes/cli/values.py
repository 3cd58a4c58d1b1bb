"""Numbers, matrices, weights and priors, as they are typed in options."""

import math
import re
from typing import Any

import numpy as np

import jbayes as jb
from jbayes.errors import InputError, known_names

_LAWS: dict[str, Any] = {
    "flat": (jb.priors.Flat, ""),
    "normal": (jb.priors.Normal, "mean,sd"),
    "student-t": (jb.priors.StudentT, "df,mean,scale"),
    "half-t": (jb.priors.HalfT, "scale[,df]"),
    "inverse-gamma": (jb.priors.InverseGamma, "shape,scale"),
    "inverse-wishart": (jb.priors.InverseWishart, "df,scale"),
    "gamma": (jb.priors.Gamma, "shape,rate"),
    "beta": (lambda a, b: (a, b), "a,b"),
}


def named(text: str) -> tuple[str, str]:
    name, found, value = text.rpartition("=")
    if not (found and name.strip() and value.strip()):
        raise InputError(f"Write {text!r} as a name, an equals sign and a value.")
    return name.strip(), value.strip()


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{text!r} is not a number.") from None


def matrix(text: str) -> Any:
    """A number, or a square matrix row by row: "2,1,1,3" or "2 1; 1 3"."""
    rows = [[number(x) for x in row.replace(",", " ").split()] for row in text.split(";")]
    entries = [entry for row in rows for entry in row]
    order = math.isqrt(len(entries))
    if not entries or order**2 != len(entries) or {*map(len, rows)} not in ({order}, {order**2}):
        raise InputError(
            f'{text!r} is no number and no square matrix. Write each row in full, as in "2 1; 1 3".'
        )
    return entries[0] if order == 1 else np.reshape(entries, (order, order))


def weights(text: str) -> Any:
    """From "milk=1,fat=3", or from numbers in the order of the traits."""
    if "=" not in text:
        return [number(each) for each in text.split(",")]
    # A coefficient's label may hold commas, as legendre(dim, 2)[1] does.
    pairs = [named(each) for each in re.findall(r"[^=]*=[^,]*(?:,|$)|.+", text)]
    if len(dict(pairs)) < len(pairs):
        raise InputError(f"{text!r} gives one name two weights.")
    return {name: number(value.rstrip(",")) for name, value in pairs}


def priors(texts: list[str]) -> dict[str, Any]:
    """A name that is repeated takes a list: a law for each of a term's coefficients."""
    laws: dict[str, list[Any]] = {}
    for name, text in map(named, texts):
        laws.setdefault(name, []).append(_law(text))
    found = {name: own[0] if len(own) == 1 else own for name, own in laws.items()}
    single: Any = {
        name[5:-1]: found.pop(name) for name in laws if re.fullmatch(r"beta\[.+\]", name)
    }
    if single:
        found["beta"] = single | ({...: found["beta"]} if "beta" in found else {})
    return found


def _law(text: str) -> Any:
    name, _, rest = text.lower().removesuffix(")").partition("(")
    known_names("--prior", [name := name.strip().replace("_", "-")], _LAWS)
    law, usage = _LAWS[name]
    if law is jb.priors.InverseWishart and "," in rest:
        df, _, scale = rest.partition(",")
        return law(number(df), matrix(scale))
    given = [number(value) for value in rest.split(",")] if rest.strip() else []
    most, required = len(re.findall(r"\w+", usage)), usage.partition("[")[0]
    if not len(re.findall(r"\w+", required)) <= len(given) <= most:
        raise InputError(f"Write the prior {text} as {name}({usage}).")
    return law(*given)
