"""The plot of a model average."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_MOST_TERMS = 50


def inclusion_figure(inclusion: "pd.Series", best: "pd.DataFrame") -> "Figure":
    """Bars for the terms and, beside them, a column for each model, as wide as it is probable."""
    import matplotlib.pyplot as plt

    shown = inclusion.nlargest(_MOST_TERMS)[::-1]
    size = (9, 1.4 + 0.24 * len(shown))
    figure, (bars, grid) = plt.subplots(1, 2, figsize=size, sharey=True, layout="constrained")
    rows = np.arange(len(shown))
    bars.barh(rows, shown)
    bars.set_yticks(rows, shown.index, parse_math=False)
    bars.axvline(0.5, color="0.4", linestyle=":", linewidth=1)
    bars.set(xlim=(0, 1), xlabel="posterior probability of inclusion")
    held = [[term in terms for terms in best["terms"]] for term in shown.index]
    edges, heights = np.r_[0, best["probability"].cumsum()], np.arange(len(shown) + 1) - 0.5
    grid.pcolormesh(edges, heights, held, cmap="Blues", vmin=-0.1, vmax=1.35, ec="white", lw=0.5)
    grid.set(xlabel=f"cumulative probability of the best {len(best)} models")
    grid.tick_params(left=False)
    return figure
