"""The methods of a fit that draw figures."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes.engine.settings import Seed
from jbayes.errors import InputError, listing, whole_number
from jbayes.inference import prediction
from jbayes.inference.prediction import Names
from jbayes.results import figures, headline, plots
from jbayes.results.draws import Draws

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class WithPlots:
    """A part of `Fit`."""

    model: Any
    _outcome: Any
    _draws: Draws
    _formula: Callable[[], Any]
    _only: Callable[[Names], Draws]

    def plot_trace(self, names: Names = None) -> "Figure":
        """Trace plots: a 95% band over all chains, and lines for four. Warm-up is shown if it was kept."""
        return self._titled(plots.trace(self._leading(names)))

    def plot_autocorrelation(self, names: Names = None, lags: int = 40) -> "Figure":
        """Autocorrelations about the overall mean, averaged over chains."""
        return self._titled(plots.autocorrelation(self._leading(names), whole_number("lags", lags)))

    def plot_density(self, names: Names = None) -> "Figure":
        """Marginal densities of all chains, and of four sets of chains that started apart."""
        return self._titled(plots.density(self._leading(names)))

    def plot_pairs(self, names: Names = None) -> "Figure":
        """Joint densities of the first six scalars, with divergences in red."""
        return self._titled(plots.pairs(self._leading(names)))

    def plot_effects(self, names: Names = None, prob: float = 0.95) -> "Figure":
        """Medians and central intervals; by default of the fixed effects other than the intercept."""
        draws = headline.slopes(self._draws) if names is None else self._only(names)
        return self._titled(figures.intervals(draws, prob))

    def plot_predictive(self, *, seed: Seed = 0) -> "Figure":
        """The observations beside posterior predictive draws; for censored times, Kaplan–Meier."""
        if getattr(self.model, "is_incomplete", False):
            return self._titled(self._formula().check_of_incomplete(self))
        few = self._draws.thinned(max(self._draws.chains * self._draws.length // 2000, 1))
        predicted = prediction.predict(few, self.model, None, seed)
        observed = {}
        for values, name, mask in self.model.observations().values():
            counted = np.ones((), bool) if mask is None else mask
            counted = np.expand_dims(counted, tuple(range(counted.ndim, np.ndim(values))))
            observed[name] = np.where(counted, values, np.nan)
        if not observed:
            raise InputError(
                f"simulate returns {listing(predicted)}, which data does not hold as such."
            )
        return self._titled(plots.predictive_check(observed, predicted))

    def _leading(self, names: Names) -> Draws:
        return (
            self._only(names)
            if names is not None
            else headline.leading(self._draws, plots.MOST_PANELS)
        )

    def _titled(self, figure: "Figure") -> "Figure":
        return plots.titled(figure, self._outcome.verdicts[0].converged)
