"""Plots for a paper: estimates with their intervals, and curves with their bands."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jbayes.errors import InputError, number_between
from jbayes.results.draws import Draws

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

MOST_CURVES, _MOST_ESTIMATES = 10, 60


def quantiles(values: np.ndarray, prob: float) -> np.ndarray:
    """The low end, median and high end, from an array that ends in draws and chains."""
    tail = (1 - number_between("prob", prob, 0, 1)) / 2
    return np.quantile(values, [tail, 0.5, 1 - tail], axis=(-2, -1))


def band(axes: "Axes", x: ArrayLike, limits: np.ndarray, label: str) -> "Line2D":
    """Returns the line of the medians."""
    (line,) = axes.plot(x, limits[1], label=_plain(label))
    axes.fill_between(x, limits[0], limits[2], color=line.get_color(), alpha=0.2, linewidth=0)
    return line


def intervals(draws: Draws, prob: float) -> "Figure":
    """A row for each scalar. Of very many, those with the lowest and the highest medians."""
    from matplotlib import pyplot

    if draws.running or not draws.values:
        raise InputError("There are no stored draws to plot; name the quantities in keep.")
    rows = np.concatenate([x.reshape(-1, *x.shape[-2:]) for x in draws.values.values()])
    (low, median, high), (lower, _, upper) = quantiles(rows, prob), quantiles(rows, prob / 1.9)
    shown, note = (
        np.arange(len(rows)),
        f"median, with {prob / 1.9:.0%} and {100 * prob:g}% intervals",
    )
    if len(rows) > _MOST_ESTIMATES:
        shown = np.argsort(-median)[np.r_[: _MOST_ESTIMATES // 2, -_MOST_ESTIMATES // 2 : 0]]
        note += f"\nthe highest and lowest {_MOST_ESTIMATES // 2} of {len(rows):,}"
    figure, axes = pyplot.subplots(figsize=(6.5, 1.2 + 0.22 * len(shown)), layout="constrained")
    places = np.arange(len(shown))
    axes.axvline(0, color="0.6", linewidth=0.8)
    axes.hlines(places, low[shown], high[shown], linewidth=1)
    axes.hlines(places, lower[shown], upper[shown], linewidth=3)
    axes.plot(median[shown], places, "o", color="black", markersize=4)
    axes.set_yticks(places, [_plain(draws.labels[row]) for row in shown])
    axes.set(xlabel=note, ylim=(len(shown) - 0.3, -0.7))
    return figure


def marginal(
    x: Sequence[Any], limits: np.ndarray, curves: Sequence[str], names: tuple[str, str]
) -> "Figure":
    """`limits` is (3, curve, x). Numbers give bands, and the labels of levels give bars."""
    from matplotlib import pyplot

    if len(curves) > MOST_CURVES:
        raise InputError(f"That would be {len(curves):,} curves. Choose some levels with at=.")
    figure, axes = pyplot.subplots(layout="constrained")
    for index, (label, own) in enumerate(zip(curves, limits.swapaxes(0, 1), strict=True)):
        if not isinstance(x[0], str):
            band(axes, x, own, label)
            continue
        places = np.arange(len(x)) + 0.4 * ((index + 0.5) / len(curves) - 0.5)
        axes.errorbar(places, own[1], np.diff(own, axis=0), fmt="o", label=_plain(label))
        axes.set_xticks(range(len(x)), map(_plain, x))
    axes.set(xlabel=_plain(names[0]), ylabel=_plain(names[1]))
    if any(curves):
        axes.legend()
    return figure


def _plain(text: str) -> str:
    return text.replace("$", r"\$")
