"""The methods of a fit that hand its draws and pointwise log likelihood to ArviZ."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jbayes.inference import prediction
from jbayes.inference.prediction import Names
from jbayes.results import netcdf
from jbayes.results.draws import Draws, for_users


class WithArviz:
    """A part of `Fit`."""

    model: Any
    warned: Callable[[], Any]
    _draws: Draws

    def loo(self, *, var_name: Names = None, **options: Any) -> Any:
        """Leave-one-out cross-validation by `arviz.loo`, which takes the options.

        `var_name` names the sites of a NumPyro model whose rows are left out, where it has several.
        """
        import arviz

        draws = self.warned()._draws
        pointwise, step = prediction.held_out_log_likelihood(draws, self.model, var_name)
        # A masked observation has the term 0 in every draw.
        rows, counted = self._rows(pointwise), pointwise.any(axis=(0, -2, -1))
        if not counted.all():
            rows = np.flatnonzero(counted) if rows is None else rows[counted]
            pointwise = pointwise[:, counted]
        terms = {"y": prediction.with_distinct_tails(pointwise)}
        return arviz.loo(self._with_likelihood(terms, step, rows), **options)

    def to_arviz(self, *, log_likelihood: bool | None = None) -> Any:
        """An `InferenceData` under ArviZ 0.x and a `DataTree` under 1.x.

        By default it has the pointwise log likelihood if the model gives one and it takes under
        33 million numbers. With True it always has, and the draws are thinned to that size.
        """
        available = prediction.has_log_likelihood(self.model) and not self._draws.running
        if log_likelihood or (log_likelihood is None and available):
            terms, step = prediction.named_log_likelihoods(self._draws, self.model)
            if log_likelihood or step == 1:
                return self._with_likelihood(terms, step, self._rows(terms.get("y")))
        return netcdf.to_arviz(netcdf.to_groups(self._draws))

    def _rows(self, pointwise: np.ndarray | None) -> np.ndarray | None:
        """The table's labels for the pointwise terms of a built-in model."""
        rows = getattr(self.model, "observed_rows", None)
        if rows is None or pointwise is None or pointwise.shape[1:-2] != (len(rows),):
            return None
        return np.asarray(rows if rows.nlevels == 1 else rows.map(str))

    def _with_likelihood(self, terms: Mapping[str, np.ndarray], step: int, rows: Any) -> Any:
        extra = {"log_likelihood": {name: for_users(array)[0] for name, array in terms.items()}}
        groups = netcdf.to_groups(self._draws.thinned(step), extra)
        if rows is not None:
            unlabelled = groups["log_likelihood"]
            groups["log_likelihood"] = unlabelled.assign_coords({unlabelled["y"].dims[-1]: rows})
        return netcdf.to_arviz(groups)
