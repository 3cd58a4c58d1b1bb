"""The methods of a fit that hand it to ArviZ, or write it in ArviZ's format."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes.engine.settings import Seed
from jbayes.inference import export, likelihood, storage
from jbayes.inference.outcome import Outcome
from jbayes.inference.prediction import Names
from jbayes.results import netcdf
from jbayes.results.draws import Draws, for_users

if TYPE_CHECKING:
    from arviz import ELPDData, InferenceData
    from xarray import DataTree


class WithArviz:
    """A part of `Fit`."""

    model: Any
    warned: Callable[[], Any]
    _outcome: Outcome
    _draws: Draws

    def loo(self, *, var_name: Names = None, **options: object) -> "ELPDData":
        """Leave-one-out cross-validation by Pareto-smoothed importance sampling (Vehtari et al. 2017).

        Args:
            var_name: The sites of a NumPyro model whose rows are left out, where it has several.
            options: Passed to `arviz.loo`.

        Example:
            >>> import jbayes as jb
            >>> fit = jb.sample(jb.models.dose_response(jb.datasets.beetles()), seed=1)
            >>> fit.loo(pointwise=True).pareto_k.shape
            (8,)
        """
        import arviz

        draws = self.warned()._draws
        pointwise, step = likelihood.held_out_log_likelihood(draws, self.model, var_name)
        rows = getattr(self.model, "observed_rows", None)
        if rows is not None and pointwise.shape[1:-2] == (len(rows),):
            rows = np.asarray(rows if rows.nlevels == 1 else rows.map(str))
        else:
            rows = None
        # A masked observation has the term 0 in every draw.
        if not (counted := pointwise.any(axis=(0, -2, -1))).all():
            rows = np.flatnonzero(counted) if rows is None else rows[counted]
            pointwise = pointwise[:, counted]
        terms = {"y": for_users(likelihood.with_distinct_tails(pointwise))[0]}
        labels = {} if rows is None else {"y_dim_0": rows}
        groups = netcdf.to_groups(draws.thinned(step))
        groups["log_likelihood"] = netcdf.dataset(terms, {}, labels)
        return arviz.loo(netcdf.to_arviz(groups), **options)

    def to_arviz(
        self, *, log_likelihood: bool | None = None, predictive: bool = False, seed: Seed = 0
    ) -> "InferenceData | DataTree":
        """An `InferenceData` under ArviZ 0.x and a `DataTree` under 1.x.

        It has the draws, the sampler's statistics, and the observed and constant data.

        Args:
            log_likelihood: By default the pointwise log likelihood is included if the model gives
                one and it takes under 33 million numbers. With True, the draws are thinned to that.
            predictive: Adds the posterior predictive draws, thinned likewise, and for a proper
                prior 1,000 draws from it and from the prior predictive distribution.
            seed: For those draws.

        Example:
            >>> import jbayes as jb, numpy as np
            >>> fit = jb.Fit.from_draws({"x": np.random.default_rng(0).normal(size=(4, 1000))})
            >>> fit.to_arviz().posterior["x"].dims
            ('chain', 'draw')
        """
        groups = netcdf.to_groups(self._draws) | self._exported(log_likelihood, predictive, seed)
        return netcdf.to_arviz(export.on_common_draws(groups, bool(log_likelihood) or predictive))

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        log_likelihood: bool | None = None,
        predictive: bool = False,
        data: bool = True,
        seed: Seed = 0,
    ) -> None:
        """Write a netCDF file that `jb.load` and ArviZ open. It holds every draw, and no code.

        It has the groups of `to_arviz`, with the same options. With `data=False` it has neither
        the observed nor the constant data.
        """
        groups = self._exported(log_likelihood, predictive, seed)
        groups = {name: own for name, own in groups.items() if data or not name.endswith("_data")}
        storage.save(path, self._outcome, self.model, groups)

    def _exported(self, log_likelihood: bool | None, predictive: bool, seed: Seed) -> export.Groups:
        stored = self._outcome.exported
        return export.exported(self._draws, self.model, stored, log_likelihood, predictive, seed)
