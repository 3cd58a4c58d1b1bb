"""Plots that stay readable with thousands of chains: bands for all, lines for a few."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes.errors import InputError
from jbayes.results.draws import Draws
from jbayes.results.ess import autocovariances

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_PANELS = 12
_LINES = 4
_MOST_POINTS = 1500
_BAND: dict[str, Any] = {"color": "0.8", "linewidth": 0}


def trace(draws: Draws) -> "Figure":
    warm = dict(_scalars(draws, draws.warmup))
    figure, panels = _panels(draws, columns=1, size=(8, 1.7))
    for axes, label, series in panels:
        start = -len(warm.get(label, ()))
        whole = np.vstack([warm[label], series]) if start else series
        step = math.ceil(len(whole) / _MOST_POINTS)
        shown, times = whole[::step], np.arange(start, len(series))[::step]
        if draws.chains > _LINES:
            axes.fill_between(
                times, *np.quantile(shown, [0.025, 0.975], axis=1), **_BAND, label="95% of chains"
            )
        axes.plot(times, shown[:, :_LINES], linewidth=0.6)
        if start:
            axes.axvline(0, color="black", linestyle="--", linewidth=0.8, label="end of warm-up")
        axes.set_ylabel(label, parse_math=False)
    axes.set_xlabel("draw")
    return _with_legend(figure, axes)


def autocorrelation(draws: Draws, lags: int) -> "Figure":
    figure, panels = _panels(draws)
    for axes, label, series in panels:
        centred = series[:, :1024] - series.mean()
        covariances = autocovariances((centred / (centred.std() or 1)).astype(np.float32)[None])[
            0, : lags + 1
        ]
        pairs = len(series) - np.arange(len(covariances))
        axes.vlines(np.arange(len(covariances)), 0, covariances * len(series) / pairs)
        axes.axhline(0, color="black", linewidth=0.6)
        axes.set(xlabel="lag", ylim=(-0.5, 1.05))
        axes.set_title(label, parse_math=False)
    return figure


def density(draws: Draws) -> "Figure":
    """Groups of chains that started apart are drawn apart, so that a disagreement shows."""
    figure, panels = _panels(draws)
    for axes, label, series in panels:
        edges = _edges(series)
        axes.stairs(_heights(series, edges), edges, fill=True, **_BAND, label="all chains")
        for part in range(min(_LINES, draws.groups.max() + 1)):
            axes.stairs(
                _heights(series[:, draws.groups % _LINES == part], edges), edges, linewidth=0.8
            )
        axes.set_yticks([])
        axes.set_title(label, parse_math=False)
    return figure


def pairs(draws: Draws) -> "Figure":
    from matplotlib import pyplot

    scalars = list(_scalars(draws, draws.values))[:6]
    count = len(scalars)
    figure, grid = pyplot.subplots(
        count,
        count,
        figsize=(2 * count + 0.5,) * 2,
        squeeze=False,
        layout="constrained",
        sharex="col",
    )
    diverged = draws.stats.get("diverging", np.zeros((1, draws.length, draws.chains), bool))[0]
    for (row, column), axes in np.ndenumerate(grid):
        (across, x), (up, y) = scalars[column], scalars[row]
        if column > row:
            axes.remove()
            continue
        if column == row:
            axes.stairs(_heights(x, _edges(x)), _edges(x), fill=True, **_BAND)
            axes.set_yticks([])
        else:
            axes.hist2d(
                x.ravel() * 1.0, y.ravel() * 1.0, [_edges(x), _edges(y)], cmap="Blues", cmin=1
            )
            axes.plot(
                x[diverged][:500],
                y[diverged][:500],
                ".",
                color="tab:red",
                markersize=2,
                scalex=False,
                scaley=False,
            )
        axes.set_xlabel(across if row == count - 1 else "", parse_math=False)
        axes.set_ylabel(up if column == 0 else "", parse_math=False)
    return figure


def predictive_check(observed: dict[str, np.ndarray], predicted: dict[str, np.ndarray]) -> "Figure":
    """Observations against their predictive intervals, and the two as sorted samples."""
    from matplotlib import pyplot

    figure, grid = pyplot.subplots(
        len(observed), 2, figsize=(9, 3.4 * len(observed)), squeeze=False, layout="constrained"
    )
    for (left, right), (name, values) in zip(grid, observed.items(), strict=True):
        known = np.isfinite(np.ravel(values))
        values = np.ravel(values)[known]
        replicas = predicted[name].reshape(len(known), -1)[known] * 1.0
        replicas = replicas[:, :: math.ceil(replicas.shape[1] / 2000)]
        by_mean = np.argsort(replicas.mean(axis=1))
        views = {
            left: ("observations, by predicted mean", replicas[by_mean], values[by_mean]),
            right: ("rank within a data set", np.sort(replicas, axis=0), np.sort(values)),
        }
        for axes, (meaning, drawn, seen) in views.items():
            low, median, high = np.quantile(drawn, [0.025, 0.5, 0.975], axis=1)
            axes.fill_between(range(len(seen)), low, high, **_BAND, label="95% predictive")
            axes.plot(median, color="tab:blue", linewidth=1, label="predictive median")
            axes.plot(seen, "k.", markersize=5 if len(seen) < 100 else 1.5, label="observed")
            axes.set_xlabel(meaning)
            axes.set_ylabel(name, parse_math=False)
    return _with_legend(figure, right)


def trend(table: "pd.DataFrame", label: str) -> "Figure":
    """Each cohort's mean and its 95% interval, from a table by cohort or by (cohort, trait)."""
    from matplotlib import pyplot, ticker

    parts = [("", table)]
    if table.index.nlevels > 1:
        parts = [(name, own.droplevel(1)) for name, own in table.groupby(level=1, sort=False)]
    columns = min(len(parts), 3)
    rows = math.ceil(len(parts) / columns)
    figure = pyplot.figure(figsize=(1.5 + 3.5 * columns, 0.4 + 3 * rows), layout="constrained")
    for place, (name, own) in enumerate(parts, 1):
        axes, cohorts = figure.add_subplot(rows, columns, place), own.index
        x = cohorts.to_numpy() if cohorts.dtype.kind in "iufM" else np.arange(len(cohorts))
        if cohorts.dtype.kind not in "iufM":
            step = math.ceil(len(x) / 8)
            axes.set_xticks(x[::step], map(str, cohorts[::step]), parse_math=False)
        elif cohorts.dtype.kind != "M" and not (x % 1).any():
            axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True))
        if own["sd"].notna().any():
            axes.fill_between(x, own["q2.5"], own["q97.5"], **_BAND, label="95% interval")
        axes.plot(x, own["mean"], "o-", markersize=4, label="posterior mean")
        axes.set_xlabel(cohorts.name, parse_math=False)
        axes.set_ylabel(label if (place - 1) % columns == 0 else "", parse_math=False)
        axes.set_title(name, parse_math=False)
    return _with_legend(figure, axes)


def titled(figure: "Figure", converged: bool) -> "Figure":
    if not converged:
        figure.suptitle("NOT CONVERGED", color="tab:red", x=0.02, horizontalalignment="left")
    return figure


def _scalars(draws: Draws, arrays: dict[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """Each scalar's label and its (draw, chain)."""
    rows = (
        row
        for name in draws.values
        if name in arrays
        for row in arrays[name].reshape(-1, *arrays[name].shape[-2:])
    )
    return zip(draws.labels, rows, strict=False)


def _panels(
    draws: Draws, columns: int = 3, size: tuple[float, float] = (3, 2.3)
) -> tuple[Any, list[Any]]:
    from matplotlib import pyplot

    scalars = list(_scalars(draws, draws.values))
    if not scalars:
        raise InputError("There are no stored draws to plot; name the quantities in keep.")
    shown = scalars[:MOST_PANELS]
    columns = min(columns, len(shown))
    rows = math.ceil(len(shown) / columns)
    figure = pyplot.figure(figsize=(size[0] * columns, size[1] * rows + 0.4), layout="constrained")
    if len(shown) < len(scalars):
        figure.supxlabel(
            f"The first {len(shown)} of {len(scalars):,}; choose others by name.", size="small"
        )
    return figure, [
        (figure.add_subplot(rows, columns, i + 1), *scalar) for i, scalar in enumerate(shown)
    ]


def _with_legend(figure: "Figure", axes: "Axes") -> "Figure":
    handles, labels = axes.get_legend_handles_labels()
    if handles:
        figure.legend(handles, labels, loc="outside upper right", ncols=3, frameon=False)
    return figure


def _edges(series: np.ndarray) -> np.ndarray:
    low, high = np.nanquantile(series * 1.0, [0.001, 0.999])
    if low == high or (series.dtype.kind != "f" and high - low < 100):
        return np.arange(np.floor(low) - 0.5, high + 1)
    return np.linspace(low, high, int(np.clip(series.size**0.4, 20, 80)))


def _heights(series: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.histogram(series * 1.0, edges)[0] / series.size / np.diff(edges)
