"""Survival curves, hazards and median times, and the Kaplan–Meier estimate to check them by."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax.nn import softmax
from numpy.typing import ArrayLike

from jbayes import random
from jbayes.errors import InputError, known_names, number_between
from jbayes.inference.fit import Fit
from jbayes.inputs import columns
from jbayes.inputs.annotations import Table
from jbayes.models.builtin import numbers, require
from jbayes.models.core.model import CoreModel
from jbayes.models.exact import quantiles_around
from jbayes.models.families.base import MASSES, NODES
from jbayes.models.families.continuous import censored_side
from jbayes.numerics.records import Array, Tree, Values
from jbayes.numerics.student import bisect
from jbayes.results import figures

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The draws and times that a curve over all records is computed at.
_CURVE_DRAWS, _CURVE_POINTS = 400, 101


class SurvivalModel(CoreModel):
    """A Weibull or exponential model. `jb.models.survival` makes one.

    Its curves take a fit, `times` of shape (time,), and a table `new` of covariates, which "time ~
    1" does not need. For each row and time they give the posterior median and a central interval of
    probability `prob`. With frailties, `groups` is as for `Fit.predict`.
    """

    def survivor(
        self,
        fit: Fit,
        times: ArrayLike,
        new: Table | None = None,
        prob: float = 0.95,
        groups: str | Sequence[str] = "given",
    ) -> "pd.DataFrame":
        """The survivor function S(t). The column `mean` is the predictive probability of survival.

        Example:
            >>> import jbayes as jb
            >>> trial = {"time": [4, 7, 9, 12, 15, 15], "status": [1, 1, 1, 1, 1, 0]}
            >>> model = jb.models.survival("time ~ 1", trial, event=("status", 1))
            >>> curve = model.survivor(jb.sample(model, seed=1), times=[5, 10])
            >>> list(curve.columns), curve["mean"].is_monotonic_decreasing
            (['mean', 'q2.5', 'q50', 'q97.5'], True)
        """
        return self._table(_survivor, fit, new, prob, groups, _times(times), with_mean=True)

    def hazard(
        self,
        fit: Fit,
        times: ArrayLike,
        new: Table | None = None,
        prob: float = 0.95,
        groups: str | Sequence[str] = "given",
    ) -> "pd.DataFrame":
        """The hazard h(t): the rate of events among those who have survived until each time."""
        return self._table(_hazard, fit, new, prob, groups, _times(times))

    def median_time(
        self,
        fit: Fit,
        new: Table | None = None,
        prob: float = 0.95,
        groups: str | Sequence[str] = "given",
    ) -> "pd.DataFrame":
        """The time by which half have had the event."""
        return self._table(_median, fit, new, prob, groups, None)

    def plot(
        self,
        fit: Fit,
        new: Table | None = None,
        show: str = "survivor",
        prob: float = 0.95,
        ax: "Axes | None" = None,
        groups: str | Sequence[str] = "given",
    ) -> "Axes":
        """A "survivor" or "hazard" curve with a pointwise band for each row. Returns the axes."""
        import matplotlib.pyplot as plt

        known_names("show", [show], ("survivor", "hazard"))
        times = np.linspace(0, self.data["time"].max(), _CURVE_POINTS)[show == "hazard" :]
        bands = getattr(self, show)(fit, times, new, prob, groups).to_numpy()[:, -3:]
        rows = [{}] if new is None else columns.as_frame(new, "new").to_dict("records")
        ax = ax or plt.subplots(layout="constrained")[1]
        for row, band in zip(rows, np.split(bands, len(rows)), strict=True):
            label = ", ".join(f"{name} = {value}" for name, value in row.items())
            figures.band(ax, times, band.T, label)
        ax.set(xlabel=self.design.response, ylabel=show.capitalize(), ylim=(0, None))
        if new is not None:
            ax.legend()
        return ax

    def plot_kaplan_meier(self, fit: Fit, by: str | None = None, prob: float = 0.95) -> "Figure":
        """The Kaplan–Meier estimate over the model's survivor curve, which is averaged over the same
        records. `by` names a factor or grouping column that splits them. With delayed entry, both
        are given survival to the earliest entry. Returns the figure.
        """
        import matplotlib.pyplot as plt

        data, time = self.data, self.data["time"]
        side, repeats = censored_side(time, data), data["family"].repeats(data)
        if (side < 0).any() or (np.isfinite(width := data.get("width", 0.0)) & (width > 0)).any():
            raise InputError("Kaplan–Meier takes right-censored times only. Use model.plot.")
        labels, members = self._split(by)
        times, weights = np.linspace(0, time.max(), _CURVE_POINTS), members * repeats
        entry = data["truncated"][0] if "truncated" in data else np.zeros(len(time))
        first = np.where(weights > 0, entry.clip(0), np.inf).min(1)
        curve = functools.partial(_averaged, times, first, weights)
        draws = fit.raw.thinned(max(fit.raw.chains * fit.raw.length // _CURVE_DRAWS, 1))
        # Without the draws of the effects, the curve is that of new groups.
        groups = "given" if set(self.params) <= set(fit.draws) else "population"
        bands = _quantiles(self.over_rows(curve, draws, None, groups)["value"], prob)[1]
        figure, ax = plt.subplots(layout="constrained")
        for label, own, band in zip(labels, weights, bands.swapaxes(0, 1), strict=True):
            line = figures.band(ax, times, band, label)
            steps = kaplan_meier(time, side == 0, entry, own)
            ax.step(*steps, where="post", color=line.get_color(), linewidth=0.9)
        ax.set(xlabel=self.design.response, ylabel="Survivor", ylim=(0, 1.02))
        ax.legend(title="Model; steps are Kaplan–Meier")
        return figure

    def check_of_incomplete(self, fit: Fit) -> "Figure":
        return (
            super().check_of_incomplete(fit)
            if "width" in self.data
            else self.plot_kaplan_meier(fit)
        )

    def _split(self, by: str | None) -> tuple[list[str], np.ndarray]:
        """Labels, and which observed records belong to each."""
        seen, known = ~np.isnan(self.design.y), self.design.extra | self.design.variables
        if by is None:
            return ["all records"], np.ones((1, seen.sum()))
        known_names("by", [by], known)
        column = columns.categories(known[by][seen])
        if len(levels := column.cat.categories) > figures.MOST_CURVES:
            raise InputError(f"{by} has {len(levels):,} values, too many for a curve each.")
        members = column.cat.codes.to_numpy() == np.arange(len(levels))[:, None]
        return [f"{by} = {level}" for level in levels], members

    def _table(
        self,
        quantity: Callable[..., Array],
        fit: Fit,
        new: Table | None,
        prob: float,
        groups: str | Sequence[str],
        times: np.ndarray | None,
        with_mean: bool = False,
    ) -> "pd.DataFrame":
        import pandas as pd

        if new is None and (self.design.variables or "offset" in self.data):
            raise InputError("Give new, a table of the covariates that the curves are for.")
        new = pd.DataFrame(index=[0]) if new is None else new
        index = columns.as_frame(new[0] if isinstance(new, tuple) else new, "new").index
        nodes = NODES if len(self._given_terms(groups)) < len(self._names) else np.zeros(1)
        function = functools.partial(_at_nodes, quantity, times, nodes)
        values = self.over_rows(function, fit.raw, new, groups)["value"]
        names, limits = _quantiles(values, prob)
        found = [*[values[0].mean((-2, -1))] * with_mean, *limits]
        if times is not None:
            index = pd.MultiIndex.from_product([index, times], names=["row", "time"])
        return pd.DataFrame(
            np.column_stack([x.ravel() for x in found]), index, ["mean"] * with_mean + names
        )


def kaplan_meier(
    time: np.ndarray, event: np.ndarray, entry: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The corners of the product-limit estimate. A record is at risk after it enters, until it ends."""
    times, place = np.unique(time[event & (weights > 0)], return_inverse=True)
    deaths = np.bincount(place, weights[event & (weights > 0)])

    def from_then_on(values: np.ndarray) -> np.ndarray:
        order = np.argsort(values)
        return np.append(np.cumsum(weights[order][::-1])[::-1], 0)[
            np.searchsorted(values[order], times)
        ]

    at_risk = from_then_on(time) - from_then_on(entry)
    survivor = np.r_[1, np.cumprod(1 - deaths / np.maximum(at_risk, deaths))]
    return np.r_[0, times, time[weights > 0].max()], np.r_[survivor, survivor[-1]]


def _at_nodes(
    quantity: Callable[..., Array],
    times: np.ndarray | None,
    nodes: np.ndarray,
    key: Array,
    p: Values,
    eta: Array,
    variance: Array,
    data: Tree,
) -> Values:
    """Predictors are (row, time, node), where the nodes stand for the frailties of a population."""
    spread = eta[:, None, None] + jnp.sqrt(variance)[:, None, None] * nodes
    masses = MASSES if len(nodes) > 1 else np.ones(1)
    return {
        "value": quantity(
            None if times is None else times[:, None], spread, masses, p.get("sigma", 1.0)
        )
    }


def _survivor(times: Array, eta: Array, masses: Array, sigma: Array) -> Array:
    return jnp.exp(-((times * jnp.exp(-eta)) ** (1 / sigma))) @ masses


def _hazard(times: Array, eta: Array, masses: Array, sigma: Array) -> Array:
    scaled = times * jnp.exp(-eta)
    lasting = softmax(np.log(masses) - jnp.minimum(scaled ** (1 / sigma), 1e30))
    return jnp.where(
        lasting > 0, lasting * scaled ** (1 / sigma - 1) * jnp.exp(-eta) / sigma, 0
    ).sum(-1)


def _median(_: None, eta: Array, masses: Array, sigma: Array) -> Array:
    centre = eta @ masses

    def is_past(log_time: Array) -> Array:
        return _survivor(jnp.exp(log_time)[..., None], eta - centre[..., None], masses, sigma) < 0.5

    return jnp.exp(centre + bisect(is_past, centre.shape, 64.0))


def _averaged(
    times: Array,
    first: Array,
    weights: Array,
    key: Array,
    p: Values,
    eta: Array,
    variance: Array,
    data: Tree,
) -> Values:
    eta += jnp.sqrt(variance) * random.normal(key, eta.shape)
    at = jnp.concatenate([times, first])[:, None]
    alive = weights @ _survivor(at, eta[:, None, None], np.ones(1), p.get("sigma", 1.0))
    return {
        "value": jnp.minimum(alive[:, : len(times)] / alive[:, len(times) :].diagonal()[:, None], 1)
    }


def _quantiles(values: np.ndarray, prob: float) -> tuple[list[str], np.ndarray]:
    levels = quantiles_around(number_between("prob", prob, 0, 1))
    found = np.quantile(values[0], [*levels.values()], axis=(-2, -1), method="inverted_cdf")
    return list(levels), found


def _times(given: ArrayLike) -> np.ndarray:
    times = numbers("times", np.atleast_1d(given))
    require("times", times >= 0, "is negative")
    return times
