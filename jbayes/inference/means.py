"""The methods of a fit that need a formula: marginal means, contrasts and their plot."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jbayes.errors import InputError
from jbayes.inference.prediction import Names, listed
from jbayes.results import figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jbayes.inference.fit import Fit


class WithMeans:
    """The part of `Fit` that asks its model for a grid of means."""

    model: Any
    raw: Any
    _offspring: Any
    _titled: Any

    def marginal_means(
        self, names: Names, *, at: Mapping[str, ArrayLike] | None = None, scale: str = "link"
    ) -> "Fit":
        """The mean for each level of a factor, or each combination of several, as a `Fit`.

        Other factors are averaged with equal weights, covariates are at their means, and random
        effects and offsets are 0.

        Args:
            names: One or several columns of the formula's fixed part.
            at: Values by column, in place of a factor's levels or a covariate's mean.
            scale: "link", that of the linear predictor; or "response", which takes each mean through
                the inverse link, for one trial or one unit of exposure.

        Example:
            >>> import jbayes as jb
            >>> data = {"sex": list("ffffmmmm"), "y": [0.9, 1.1, 0.8, 1.2, 2.9, 3.1, 2.8, 3.2]}
            >>> model = jb.models.linear("y ~ sex", data, prior=jb.priors.Jeffreys())
            >>> fit = jb.exact(model).sample(2000, seed=1)
            >>> fit.marginal_means("sex").summary()["q50"].round(1).tolist()
            [1.0, 3.0]
        """
        cells = self._cells(listed(names), at, scale)
        return self._of_cells("marginal_mean", cells.draws, cells.labels, cells, scale)

    def contrasts(
        self,
        names: Names,
        weights: Hashable | Mapping[str, Mapping[Hashable, float]] = None,
        *,
        by: Names = None,
        at: Mapping[str, ArrayLike] | None = None,
        scale: str = "link",
    ) -> "Fit":
        """Differences between marginal means, as a `Fit`.

        Args:
            names: As for `marginal_means`. So are `at` and `scale`.
            weights: By default every pair of levels is compared. Give one level to compare the others
                with it, or named contrasts, such as `{"a - rest": {"a": 1, "b": -0.5, "c": -0.5}}`.
            by: Columns within whose levels the contrasts are taken.

        Example:
            >>> import jbayes as jb
            >>> data = {"sex": list("ffffmmmm"), "y": [0.9, 1.1, 0.8, 1.2, 2.9, 3.1, 2.8, 3.2]}
            >>> model = jb.models.linear("y ~ sex", data, prior=jb.priors.Jeffreys())
            >>> fit = jb.exact(model).sample(2000, seed=1)
            >>> fit.contrasts("sex", "f").summary()["q50"].round(1).tolist()
            [2.0]
        """
        cells = self._cells([*listed(by), *listed(names)], at, scale, listed(names))
        draws, labels = self.model.contrasts(cells, listed(by), weights)
        return self._of_cells("contrast", draws, labels, cells, scale)

    def plot_marginal(
        self,
        name: str,
        by: Names = None,
        *,
        at: Mapping[str, ArrayLike] | None = None,
        scale: str = "response",
        prob: float = 0.95,
    ) -> "Figure":
        """Marginal means against one predictor, with a curve for each level of `by`."""
        grid = self._formula().covariate_range(name)
        at = {**({} if grid is None else {name: grid}), **(at or {})}
        cells, by = self._cells([*listed(by), name], at, scale), listed(by)
        own = cells._replace(table=cells.table[[name]].drop_duplicates())
        x = own.labels if grid is None else own.table[name].to_numpy(float)
        rows = cells.table[by].iloc[:: len(x)].to_dict("records") or [{}]
        curves = [", ".join(f"{column} = {value}" for column, value in row.items()) for row in rows]
        limits: Any = figures.quantiles(cells.draws[0], prob).reshape(3, len(curves), len(x), -1)
        response = self.model.design.response
        if cells.categories is not None:
            parts = [f"{response} = {category}" for category in cells.categories]
            curves = [", ".join(filter(None, (curve, part))) for curve in curves for part in parts]
            response = "probability"
        label = response if scale == "response" else f"linear predictor of {response}"
        limits = limits.swapaxes(2, 3).reshape(3, len(curves), len(x))
        return self._titled(figures.marginal(x, limits, curves, (name, label)))

    def _formula(self) -> Any:
        if not hasattr(self.model, "cells"):
            raise InputError(
                "Marginal means need a model with a formula from jb.models. For a loaded fit, pass "
                "model= to jb.load."
            )
        return self.model

    def _cells(self, names: list[str], at: Any, scale: str, needed: Any = None) -> Any:
        if not (names if needed is None else needed):
            raise InputError('Name the column whose levels are compared, such as "sex".')
        return self._formula().cells(self.raw, names, at, scale)

    def _of_cells(self, name: str, draws: Any, labels: list[str], cells: Any, scale: str) -> Any:
        coords = {"cell": np.array(labels)}
        coords |= {} if cells.categories is None else {"category": cells.categories}
        source = f"draws of {name.replace('_', ' ')}s on the {scale} scale"
        return self._offspring({name: draws}, source, True, {name: list(coords)}, coords)
