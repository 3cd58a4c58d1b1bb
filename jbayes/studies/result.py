"""`Study`: the table of a simulation study, and its operating characteristics."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes.errors import InputError, known_names
from jbayes.studies.design import MEASURES

if TYPE_CHECKING:
    import pandas as pd

_STATUSES = ("converged", "unconverged", "failed")


class Study:
    """What `jb.study` and `jb.load_study` return. A study on disk is read a file at a time."""

    def __init__(
        self,
        pieces: Callable[[], Iterator["pd.DataFrame"]],
        factors: list[str],
        statistics: list[str],
        seed: Any,
        missing: int,
    ) -> None:
        self._pieces, self._factors, self._statistics = pieces, factors, statistics
        self.seed = seed
        # Fits that were asked for and are not yet there, because other shards have them.
        self.missing = missing

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each condition, method, replicate and parameter."""
        import pandas as pd

        return pd.concat(list(self._pieces()) or [pd.DataFrame()], ignore_index=True)

    def summary(self, estimate: str = "mean") -> "pd.DataFrame":
        """Bias, RMSE, coverage and width of 95% intervals, each with its Monte Carlo standard error.

        Each parameter with a true value has two rows. Where `fits` is "converged" the other fits
        are left out. Where it is "all" they are in, and a failed fit counts as not covering.

        Args:
            estimate: "mean", or "q50" for the posterior median, which always exists.
        """
        import pandas as pd

        known_names("estimate", [estimate], ("mean", "q50"))
        keys = [*self._factors, "method", "parameter", "fits"]
        parts = [self._totals(piece, estimate, keys) for piece in self._pieces()]
        if not parts:
            raise InputError("The study has no results yet.")
        totals = pd.concat(parts).groupby(level=keys, sort=False).sum()
        table = totals[["replicates", "unconverged", "failed"]].astype(int)
        for name in (*MEASURES, *self._statistics):
            count = totals[f"{name} count"].where(lambda n: n > 0)
            mean = totals[f"{name} sum"] / count
            error = np.sqrt(
                ((totals[f"{name} squares"] / count - mean**2) / (count - 1)).clip(lower=0)
            )
            if name == "rmse":
                mean, error = np.sqrt(mean), error / (2 * np.sqrt(mean))
            table[name], table[f"{name}_se"] = mean, error
        table["no_estimate"] = (totals["coverage count"] - totals["bias count"]).astype(int)
        return table.reset_index()

    def plot(
        self,
        parameter: str,
        measures: Any = ("bias", "rmse", "coverage", "width"),
        fits: str = "all",
    ) -> Any:
        """Each measure across conditions, for each method, with two standard errors either side."""
        from matplotlib import pyplot

        table, measures = (
            self.summary(),
            [measures] if isinstance(measures, str) else list(measures),
        )
        known_names("parameter", [parameter], table["parameter"].unique())
        known_names("fits", [fits], ("all", "converged"))
        known_names("measures", measures, [c[:-3] for c in table.columns if c.endswith("_se")])
        table = table[(table["parameter"] == parameter) & (table["fits"] == fits)]
        names = ["\n".join(f"{f} = {row[f]}" for f in self._factors) for _, row in table.iterrows()]
        ticks, methods = list(dict.fromkeys(names)), list(table["method"].unique())
        places = np.array([ticks.index(name) for name in names])
        size = (max(6, 1.1 * len(ticks) + 2), 2.2 * len(measures) + 0.6)
        figure, grid = pyplot.subplots(
            len(measures), figsize=size, sharex=True, squeeze=False, layout="constrained"
        )
        for axes, measure in zip(grid[:, 0], measures, strict=True):
            for number, method in enumerate(methods):
                own, shift = (
                    (table["method"] == method).to_numpy(),
                    (number + 0.5) / len(methods) - 0.5,
                )
                errors = 2 * table[f"{measure}_se"][own]
                axes.errorbar(
                    places[own] + shift / 2, table[measure][own], errors, fmt="o", label=method
                )
            if measure in ("bias", "coverage"):
                axes.axhline(0.95 * (measure == "coverage"), color="black", linewidth=0.7)
            axes.set_ylabel(measure, parse_math=False)
        axes.set_xticks(range(len(ticks)), ticks, parse_math=False)
        legend = figure.legend(axes.containers, methods, loc="outside right upper")
        for text in (*legend.get_texts(), figure.suptitle(parameter)):
            text.set_parse_math(False)
        return figure

    def __repr__(self) -> str:
        note = f"INCOMPLETE: {self.missing:,} fits are missing.\n" if self.missing else ""
        if next(self._pieces(), None) is None:
            return note + "The study has no results yet."
        table = self.summary()
        if not table[["unconverged", "failed"]].any(axis=None):
            table = table[table["fits"] == "all"].drop(columns=["fits"])
        return note + table.to_string(index=False, float_format="{:.4g}".format, max_rows=100)

    def _totals(self, piece: "pd.DataFrame", estimate: str, keys: list[str]) -> "pd.DataFrame":
        import pandas as pd

        piece = piece[piece["truth"].notna()] if piece["truth"].notna().any() else piece
        error, covers = (
            piece[estimate] - piece["truth"],
            piece["truth"].between(piece["q2.5"], piece["q97.5"]),
        )
        measures = {
            "bias": error,
            "rmse": error**2,
            "coverage": (covers * 1.0).where(piece["truth"].notna()),
            "width": piece["q97.5"] - piece["q2.5"],
            **{name: piece[name] for name in self._statistics},
        }
        views = []
        for fits, used in (
            ("all", piece["status"].notna()),
            ("converged", piece["status"] == "converged"),
        ):
            columns = {key: piece[key] for key in keys[:-1]} | {"fits": fits, "replicates": used}
            columns |= {status: piece["status"] == status for status in _STATUSES[1:]}
            for name, values in measures.items():
                values = values.where(used)
                columns |= {
                    f"{name} count": values.notna(),
                    f"{name} sum": values,
                    f"{name} squares": values**2,
                }
            views.append(pd.DataFrame(columns))
        return pd.concat(views).groupby(keys, sort=False).sum()
