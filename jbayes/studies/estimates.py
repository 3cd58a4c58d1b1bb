"""`Estimates`: what a method returns if it is no Bayesian model, and its rows in a study's table."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

from jbayes.errors import InputError
from jbayes.inputs.formulas import INTERCEPT
from jbayes.model.labels import has_default_labels, in_label_order
from jbayes.results.draws import row_labels

# The columns of `Reported.numbers`.
FIELDS = ("value", "se", "lower", "upper", "p_value")
_SPLINE_COLUMN = re.compile(r"(\bbs\([^:]*\))\[(\d+)\]")


@dataclass(frozen=True)
class Estimates:
    """One quantity's estimates from any method, for `jb.study` to set beside the Bayesian ones.

    A method returns a dict of these by the quantity's name. Every field may be left out. Each is a
    number or has the quantity's shape; a pandas Series also gives the entries their labels.

    Args:
        value: The point estimate.
        se: Its standard error. Without `lower` and `upper`, the interval is value ± t × se at the
            study's level.
        lower: The interval's lower end. One end alone makes a one-sided interval.
        upper: Its upper end.
        p_value: Of a test on the quantity, for the rejection rate.
        df: The degrees of freedom of that t. By default the quantile is the normal's.
        labels: Names for a vector's entries, such as `["Intercept", "x"]`, to match a model's.
        converged: False marks the replicate as unconverged.

    Example:
        >>> import jbayes as jb
        >>> def simulate(rng):
        ...     return rng.normal(1, 2, size=10), {"mu": 1}
        >>> def t_interval(y):
        ...     return {"mu": jb.Estimates(y.mean(), se=y.std(ddof=1) / 10**0.5, df=9)}
        >>> table = jb.study(simulate, {"t": t_interval}, replicates=500, seed=1).summary()
        >>> bool(abs(table["coverage"][0] - 0.95) < 3 * table["coverage_se"][0])
        True
    """

    value: ArrayLike | None = None
    _: KW_ONLY
    se: ArrayLike | None = None
    lower: ArrayLike | None = None
    upper: ArrayLike | None = None
    p_value: ArrayLike | None = None
    df: ArrayLike | None = None
    labels: Sequence[str] | None = None
    converged: bool = True


class Reported(NamedTuple):
    """One replicate's estimates."""

    labels: tuple[str, ...]
    # (scalar, field); NaN where the method gave nothing.
    numbers: np.ndarray
    converged: bool
    # Whether the method worked out any interval itself.
    has_own_interval: bool
    # What it returned, which statistics get in place of a fit.
    returned: Any


def reported(returned: Any, level: float) -> Reported | None:
    """From a dict of `Estimates` or of numbers, or a statsmodels fit; None for anything else."""
    if isinstance(returned, Mapping) and returned:
        given = {n: x if isinstance(x, Estimates) else Estimates(x) for n, x in returned.items()}
        own = any(x.lower is not None or x.upper is not None for x in given.values())
    elif all(hasattr(type(returned), n) or hasattr(returned, n) for n in ("params", "conf_int")):
        given, own = {"beta": _of_statsmodels(returned, level)}, False
    else:
        return None
    parts = [_rows(str(name), each, level) for name, each in given.items()]
    labels = tuple(label for names, _ in parts for label in names)
    if len(set(labels)) < len(labels):
        raise InputError(f"it gives {max(labels, key=labels.count)} twice.")
    converged = all(each.converged for each in given.values())
    return Reported(labels, np.concatenate([rows for _, rows in parts]), converged, own, returned)


def _rows(name: str, given: Estimates, level: float) -> tuple[list[str], np.ndarray]:
    fields = {field: getattr(given, field) for field in (*FIELDS, "df")}
    indexes = [x.index for x in fields.values() if hasattr(x, "loc") and x.ndim == 1]
    named = next((list(index) for index in indexes if not has_default_labels(index)), None)
    labels = named if given.labels is None else list(given.labels)
    if named is not None:
        fields = {n: in_label_order(n, x, named) for n, x in fields.items()}
    try:
        arrays = [np.asarray(np.nan if x is None else x, float) for x in fields.values()]
        (shape,) = {array.shape for array in arrays} - {()} or {()}
    except (TypeError, ValueError):
        raise InputError(f"the estimates of {name} must be numbers, all of one shape.") from None
    if labels is not None and (len(labels),) != (shape := shape or (1,)):
        raise InputError(f"{name} has {len(labels)} labels, and estimates of the shape {shape}.")
    numbers = np.empty((len(arrays), *shape))
    for place, array in enumerate(arrays):
        numbers[place] = array
    value, se, lower, upper, p_value, df = numbers = numbers.reshape(len(arrays), -1)
    if given.lower is not None or given.upper is not None:
        lower[:] = -np.inf if given.lower is None else lower
        upper[:] = np.inf if given.upper is None else upper
    elif given.se is not None:
        half = se * (ndtri(0.5 + level / 2) if given.df is None else stdtrit(df, 0.5 + level / 2))
        with np.errstate(invalid="ignore"):
            lower[:], upper[:] = value - half, value + half
    if ((se < 0) | (lower > upper) | (p_value < 0) | (p_value > 1) | (df <= 0)).any():
        raise InputError(
            f"{name} needs se ≥ 0, lower ≤ upper, df > 0 and a p_value from 0 to 1, not {given}."
        )
    coords = {} if labels is None else {"entry": labels}
    return row_labels(name, shape, {name: ["entry"]} if coords else {}, coords), numbers[:-1].T


def _of_statsmodels(fit: Any, level: float) -> Estimates:
    """Its coefficients, labelled as `jb.models.linear` labels those of the same table or matrix."""
    ends, value = np.asarray(fit.conf_int(alpha=1 - level)), fit.params
    if hasattr(value, "loc"):
        labels = _renumbered([INTERCEPT if name == "const" else str(name) for name in value.index])
    else:
        first = list(getattr(fit.model, "exog_names", None) or ())[:1] == ["const"]
        labels = [INTERCEPT] * first + [f"x{i}" for i in range(len(value) - first)]
    reports = getattr(fit, "mle_retvals", None) or {}
    # A GLM that fits every response exactly, as under separation, still says that it has converged.
    separated = hasattr(fit, "mu") and np.allclose(fit.mu, fit.model.endog)
    return Estimates(
        np.asarray(value),
        se=np.asarray(fit.bse),
        lower=ends[..., 0],
        upper=ends[..., 1],
        p_value=np.asarray(fit.pvalues),
        labels=labels,
        converged=not separated and bool(reports.get("converged", getattr(fit, "converged", True))),
    )


def _renumbered(labels: list[str]) -> list[str]:
    """Patsy counts a B-spline's columns from 0. Formulaic does so only with `include_intercept`."""
    found = (column for label in labels for column in _SPLINE_COLUMN.findall(label))
    shifted = {
        term for term, number in found if number == "0" and "include_intercept=True" not in term
    }
    return [
        _SPLINE_COLUMN.sub(
            lambda column: f"{column[1]}[{int(column[2]) + (column[1] in shifted)}]", label
        )
        for label in labels
    ]
