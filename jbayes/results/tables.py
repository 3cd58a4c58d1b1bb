"""The tables that users read."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from jbayes.errors import listing, number_between
from jbayes.results import diagnostics, verdict
from jbayes.results.diagnostics import QUANTILES, Columns
from jbayes.results.draws import Draws

if TYPE_CHECKING:
    import pandas as pd

ESTIMATES = ("mean", "sd", *QUANTILES)


def summary(draws: Draws) -> Columns:
    """Estimates and diagnostics. A moment that does not exist is NaN."""
    estimates, table = draws.estimates_and_diagnostics()
    index = tail_index(draws)
    columns = {name: estimates[name] for name in (*ESTIMATES, "mcse")}
    for name, order in (("mean", 1), ("sd", 2), ("mcse", 2)):
        columns[name] = np.where(index <= order, np.nan, columns[name])
    frozen = table["frozen"] & draws.must_move(table["constant"])
    for name in ("ess_bulk", "ess_tail"):
        columns[name] = np.where(frozen, np.nan, table[name])
    columns["mcse"] = np.where(frozen, np.nan, columns["mcse"])
    unstored = draws.per_row(dict.fromkeys(draws.running, True), False)
    return columns | {"r_hat": np.where(unstored, table["r_hat_nested"], table["r_hat"])}


def convergence(draws: Draws) -> Columns:
    """Each statistic behind the verdict, beside its limit."""
    table = draws.diagnostics
    return {
        **{name: table[name] for name in ("ess_bulk", "ess_tail", "r_hat", "r_hat_nested")},
        "r_hat_nested_limit": verdict.r_hat_limit(draws, table),
        "drift": table["drift"],
        "drift_limit": np.broadcast_to(verdict.drift_limit(draws, table), table["drift"].shape),
        "separation": table["separation"],
        "stuck_chains": table["stuck"],
    }


def hpd(draws: Draws, prob: float) -> Columns:
    probability = number_between("prob", prob, 0, 1)
    return draws.columns(functools.partial(diagnostics.shortest_interval, probability=probability))


def tail_index(draws: Draws) -> np.ndarray:
    """What the model declares, and otherwise what the draws suggest."""
    declared = draws.per_row(draws.tail_index, np.nan)
    return np.where(np.isnan(declared), draws.estimates["tail_index"], declared)


def missing_moments(draws: Draws) -> list[str]:
    """Sentences on the first data set's moments that the summary leaves out."""
    index, labels = tail_index(draws)[0], np.array(draws.labels)
    lacking = {"mean or sd": labels[index <= 1], "sd": labels[(index > 1) & (index <= 2)]}
    return [
        f"The tails of {listing(names)} are too heavy for a {moment}; use the quantiles."
        for moment, names in lacking.items()
        if len(names)
    ]


def frame(draws: Draws, columns: Columns) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame({name: column.ravel() for name, column in columns.items()}, draws.labels)
