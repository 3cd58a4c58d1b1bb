"""Refusing true contrasts where a factor's baseline level differs between replicates."""

import functools
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jbayes.errors import InputError, listing
from jbayes.studies.building import Outputs

# The column and the level of a treatment contrast, such as `g[T.b]` or `C(g, ...)[T.b]`.
_CONTRAST = re.compile(r"[\[:](?:(?:C|factor)\(([^,)]+)[^:\[]*|([^:\[]+))\[T\.([^\]]*)\]")


def require_one_baseline(outputs: Outputs, truths: Sequence[Mapping[str, Any]]) -> None:
    """Where the baseline is absent, the next level takes its place and the labels stay.

    A true value that is given by its label would then be set against another contrast.
    """
    if not (named := _contrasts(tuple(map(str, set().union(*truths))))):
        return
    found: dict[str, set[str]] = {}
    fits = (reported.returned for reported in outputs.reported.values())
    for labels, levels in itertools.chain(
        (_of_model(model, named) for _, model in outputs.models()),
        (_of_statsmodels(fit, named) for fit in fits),
    ):
        for column, contrasted in _contrasts(labels).items():
            others = set(map(str, levels.get(column, ()))) - contrasted
            found.setdefault(column, set()).update(others if len(others) == 1 else ())
    for column, baselines in found.items():
        if len(baselines) > 1 or baselines & named.get(column, set()):
            raise InputError(
                f"The baseline of {column} is {max(baselines)} in some replicates, which lack an "
                f"earlier level, so the true contrasts with {listing(sorted(named[column]))} do not "
                "hold there. Simulate every level, or make a common one the first."
            )


@functools.lru_cache(maxsize=256)
def _contrasts(labels: tuple[str, ...]) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for declared, plain, level in (each for label in labels for each in _CONTRAST.findall(label)):
        found.setdefault(declared or plain, set()).add(level)
    return found


def _of_model(model: Any, columns: Collection[str]) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The labels of its coefficients, and the levels of those columns."""
    design = getattr(model, "design", None)
    if design is None or not hasattr(design.encoder, "predictors"):
        return (), {}
    levels = design.encoder.predictors.factors
    return _labelled(design.labels), {c: levels[c] for c in columns if c in levels}


def _of_statsmodels(fit: Any, columns: Collection[str]) -> tuple[tuple[str, ...], dict[str, Any]]:
    try:
        labels, frame = fit.params.index, fit.model.data.frame
    except AttributeError:
        return (), {}
    return _labelled(labels), {c: set(frame[c]) for c in columns if c in frame}


def _labelled(terms: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"beta[{term}]" for term in terms)
