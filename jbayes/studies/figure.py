"""The plot of a study's performance measures."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib import pyplot
from matplotlib.figure import Figure

if TYPE_CHECKING:
    import pandas as pd


def draw(
    table: "pd.DataFrame",
    factors: Sequence[str],
    measures: Sequence[str],
    lines: Mapping[str, float],
    title: str,
) -> Figure:
    """A panel for each measure, from one parameter's rows. `lines` marks their ideal values."""
    names = ["\n".join(f"{f} = {row[f]}" for f in factors) for _, row in table.iterrows()]
    ticks, methods = list(dict.fromkeys(names)), list(table["method"].unique())
    places = np.array([ticks.index(name) for name in names])
    size = (max(6, 1.1 * len(ticks) + 2), 2.2 * len(measures) + 0.6)
    figure, grid = pyplot.subplots(
        len(measures), figsize=size, sharex=True, squeeze=False, layout="constrained"
    )
    for axes, measure in zip(grid[:, 0], measures, strict=True):
        for number, method in enumerate(methods):
            own, shift = (table["method"] == method).to_numpy(), (number + 0.5) / len(methods) - 0.5
            errors = 2 * table[f"{measure}_se"][own]
            axes.errorbar(
                places[own] + shift / 2, table[measure][own], errors, fmt="o", label=method
            )
        if measure in lines:
            axes.axhline(lines[measure], color="black", linewidth=0.7)
        axes.set_ylabel(measure, parse_math=False)
    axes.set_xticks(range(len(ticks)), ticks, parse_math=False)
    legend = figure.legend(axes.containers, methods, loc="outside right upper")
    for text in (*legend.get_texts(), figure.suptitle(title)):
        text.set_parse_math(False)
    return figure
