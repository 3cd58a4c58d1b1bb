"""Which quantities a printed fit and the default plots show, and in what order."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from jbayes.results.draws import Draws

# What built-in models have for each marker, individual or record, by name and first dimension.
_MANY = {
    ("effect", "marker"),
    ("included", "marker"),
    ("genomic", "individual"),
    ("candidates", "candidate"),
    ("breeding_value", "breeding_id"),
    ("weight", "row"),
}
_FIRST = ("beta", "cutpoints", "sd_", "corr_", "sigma", "h2")


def is_effect(name: str, dims: Mapping[str, Sequence[str]]) -> bool:
    dim = next(iter(dims.get(name, ())), "")
    return (name, dim) in _MANY or dim == "missing_row" or f"u_{dim}" == f"{name}_level"


def effects(draws: Draws) -> list[str]:
    """A built-in model's random effects and the like, which are counted and not listed."""
    return [name for name in draws.shapes if is_effect(name, draws.dims)]


def headline(draws: Draws) -> Draws:
    """Without `effects`, unless there is nothing else, and with each correlation once."""
    # Several traits sample the gaps between cut-points, and report the cut-points too.
    hidden = effects(draws) + ["gaps"] * (draws.dims.get("gaps") == ("cutpoint",))
    rest = [name for name in draws.shapes if name not in hidden]
    found = draws.only(rest) if 0 < len(rest) < len(draws.shapes) else draws
    for name, (first, *others) in [(n, draws.dims.get(n) or ("",)) for n in found.values]:
        if (
            others == [f"other_{first}"]
            and first in draws.coords
            and name.startswith(("corr_", "cov_"))
        ):
            found = _above_diagonal(found, name, first)
    return found


def _above_diagonal(draws: Draws, name: str, dim: str) -> Draws:
    """A symmetric matrix as a vector, and without the partial correlations behind it."""
    (row, column), labels = np.triu_indices(draws.shapes[name][0], 1), draws.coords[dim]
    pairs = np.array([f"{labels[i]}, {labels[j]}" for i, j in zip(row, column, strict=True)])
    partial = name.replace("corr_", "partial_", 1) if name.startswith("corr_") else ""
    values, warmup = (
        {n: x[:, row, column] if n == name else x for n, x in arrays.items() if n != partial}
        for arrays in (draws.values, draws.warmup)
    )
    dims, coords = draws.dims | {name: (f"{dim} pair",)}, draws.coords | {f"{dim} pair": pairs}
    return replace(draws, values=values, warmup=warmup, dims=dims, coords=coords)


def leading(draws: Draws, room: int) -> Draws:
    """For `room` panels: fixed effects, sds, correlations and heritabilities come first."""
    if not effects(draws) and draws.dims.get("beta") != ("term",):
        return draws
    names = list((shown := headline(draws)).values)
    first = [name for start in _FIRST for name in names if name.startswith(start)]
    ordered = shown.only([*first, *(n for n in names if n not in first and n[:4] != "var_")])
    others = sum(math.prod(ordered.shapes[name]) for name in first if name != "beta")
    return _with_coefficients(ordered, slice(max(room - others, room // 3)))


def slopes(draws: Draws) -> Draws:
    """The fixed effects without the intercept, if there are any; otherwise `headline`."""
    labels = list(draws.coords.get("term", ())) if "beta" in draws.values else []
    if len(labels) <= (first := int(labels[:1] == ["Intercept"])):
        return (shown := headline(draws)).only(list(shown.values))
    return _with_coefficients(draws.only(["beta"]), slice(first, None))


def _with_coefficients(draws: Draws, chosen: slice) -> Draws:
    if "beta" not in draws.values or draws.dims.get("beta") != ("term",):
        return draws
    values, warmup = (
        {name: x[:, chosen] if name == "beta" else x for name, x in arrays.items()}
        for arrays in (draws.values, draws.warmup)
    )
    coords = draws.coords | {"term": draws.coords["term"][chosen]}
    return replace(draws, values=values, warmup=warmup, coords=coords)
