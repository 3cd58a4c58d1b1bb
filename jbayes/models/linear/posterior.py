"""The posterior of a normal linear model: t distributions, mixed over g (or sigma) by quadrature."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jbayes.errors import InputError, listing
from jbayes.inputs.annotations import Table
from jbayes.model.labels import in_label_order
from jbayes.models.exact import Exact, MarginalLaw, estimates, row_labels, table_of
from jbayes.models.linear.canonical import LOG_2PI, Canonical
from jbayes.models.linear.reduction import columns_of
from jbayes.numerics.mixtures import InBlocks, LogGrid, RootInverseGammaMixture, StudentMixture
from jbayes.numerics.records import Array

if TYPE_CHECKING:
    import pandas as pd

_FEW_ROWS = 64


class LinearPosterior(Exact):
    """What `jb.exact` returns for `jb.models.linear`."""

    model: Any

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._form: Canonical = model.data["canonical"]
        self._grid = _grid(self._form)
        self._weights = np.ones(1) if self._grid is None else self._grid.weights
        nodes = np.ones(1) if self._grid is None else np.exp(self._grid.nodes)
        self._mean, self._precision, self._rate = self._given(nodes)
        self._df = float(self._form.df) if self._form.scaled else math.inf
        self._variance = 2 * self._rate / self._df if self._form.scaled else nodes**2

    @property
    def log_marginal(self) -> float:
        """The log evidence, up to the constant of the prior's improper part, `model.normalized`."""
        if self._grid is None:
            return float(self._form.log_marginal(None, None))
        return self._grid.log_integral

    @property
    def log_evidence(self) -> float:
        """The log marginal likelihood. It exists only under a proper prior."""
        if self.model.normalized is not True:
            raise InputError(
                f"The prior is improper ({self.model.normalized}), so the model has no evidence. "
                "Under a g-prior, use log_bayes_factor."
            )
        return self.log_marginal

    @property
    def log_bayes_factor(self) -> float:
        """The log Bayes factor against the intercept alone, which must be the only flat coefficient."""
        if self.model.normalized != "flat intercept, 1/sigma":
            raise InputError(
                "A Bayes factor against the intercept alone needs proper priors on the slopes, "
                "a flat intercept and p(sigma) ∝ 1/sigma, as in jb.priors.G()."
            )
        y = self.model.data["y"]
        weights = self.model.data.get("weights", np.ones(len(y)))
        half, total = (self._form.rows - 1) / 2, weights @ (y - np.average(y, weights=weights)) ** 2
        null = math.lgamma(half) - half * (LOG_2PI + math.log(total / 2))
        null += np.log(weights[weights > 0]).sum() / 2
        return float(self.log_marginal - null + math.log(2 * math.sqrt(weights.sum())))

    @property
    def shrinkage(self) -> float:
        """The posterior mean of g / (1 + g)."""
        if self.model.g is not None:
            return float(self.model.g / (1 + self.model.g))
        if self._form.mixing is None:
            raise InputError("Only a prior with one g has one shrinkage factor.")
        return float(self._weights @ (1 / self._precision[:, -1]))

    def marginals(self) -> Mapping[str, MarginalLaw]:
        form, data = self._form, self.model.data
        laws: dict[str, Any] = {"beta": self._law(np.eye(len(form.gain)))}
        if form.scaled:
            laws["sigma"] = RootInverseGammaMixture(self._weights, self._df / 2, self._rate)
        if self._grid is not None:
            laws["g" if form.scaled else "sigma"] = self._grid
        if "X_missing" in data:
            laws["y_missing"] = self._law(
                data["X_missing"], noise=1 / data.get("weights_missing", 1)
            )
        return laws

    def predictive(self, new: Table | ArrayLike | None) -> MarginalLaw:
        data = self.model.data if new is None else self.model.data_for(new)
        weights = data.get("weights", 1.0)
        return self._law(data["X"], noise=1 / np.where(weights > 0, weights, 1))

    def predict(self, new: Table | ArrayLike | None = None, prob: float = 0.95) -> "pd.DataFrame":
        """The response in each new row, or in each observed one: mean, sd, median and interval."""
        return table_of(self.predictive(new), self._index(new), prob)

    def fitted(self, new: Table | ArrayLike | None = None, prob: float = 0.95) -> "pd.DataFrame":
        """As `predict`, for the mean response x'beta."""
        return table_of(self._law(self._rows(new)), self._index(new), prob)

    def residuals(self, prob: float = 0.95) -> "pd.DataFrame":
        """The posterior of each observed row's error, y − x'beta."""
        data = self.model.data
        return table_of(self._law(-data["X"], data["y"]), self._index(None), prob)

    def combination(
        self, weights: Mapping[str, float] | Sequence[Any] | np.ndarray, prob: float = 0.95
    ) -> "pd.DataFrame":
        """Linear combinations of the coefficients, each with its probability of exceeding 0.

        Args:
            weights: A dict by label, such as `{"a": 1, "b": -1}`, or a vector (coefficient,); or a
                list of them.
            prob: The probability of the central interval.

        Example:
            >>> import jbayes as jb
            >>> table = {"g": list("aabbcc"), "y": [1.0, 1.4, 2.1, 2.5, 2.6, 3.2]}
            >>> posterior = jb.exact(jb.models.linear("y ~ g", table))
            >>> print(posterior.combination({"g[T.c]": 1, "g[T.b]": -1}).round(2))
               mean    sd  q2.5  q50  q97.5  p_positive
            0   0.6  0.58 -0.47  0.6   1.67        0.91
        """
        single = isinstance(weights, Mapping) or all(map(np.isscalar, weights))
        matrix = np.array([self._weights_of(one) for one in ([weights] if single else weights)])
        law = self._block(matrix, 0.0, 0)
        return table_of(law, None, prob).assign(p_positive=self._block(-matrix, 0.0, 0).cdf(0.0))

    def draw(self, generator: np.random.Generator, count: int) -> dict[str, np.ndarray]:
        form, grid = self._form, self._grid
        nodes = np.ones(count) if grid is None else grid.quantile(generator.random(count))
        mean, precision, rate = self._given(nodes)
        sigma = np.sqrt(rate / generator.gamma(self._df / 2, size=count)) if form.scaled else nodes
        z = mean + sigma[:, None] * generator.normal(size=mean.shape) / np.sqrt(precision)
        draws = {"beta": z @ form.from_z.T, "sigma": sigma}
        if form.mixing is not None:
            draws["g"] = nodes
        if "X_missing" in self.model.data:
            means = draws["beta"] @ self.model.data["X_missing"].T
            spread = self.model.data.get("weights_missing", 1.0) ** -0.5
            draws["y_missing"] = generator.normal(means, sigma[:, None] * spread)
        return draws

    def _given(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The canonical moments at values of whichever is mixed over, g or sigma."""
        form = self._form
        strength = np.broadcast_to(form.strength(nodes, nodes), (len(nodes), len(form.gain)))
        mean, precision, squares = form.given(strength)
        return mean, precision, form.rate + squares / 2

    def _law(self, X: np.ndarray, offset: Array = 0.0, noise: Array = 0) -> MarginalLaw:
        if len(X) <= _FEW_ROWS:
            return self._block(X, offset, noise)
        offset, noise = np.broadcast_to(offset, len(X)), np.broadcast_to(noise, len(X))
        entries = len(self._weights) + X.shape[1]
        return InBlocks(
            lambda rows: self._block(X[rows], offset[rows], noise[rows]), len(X), entries
        )

    def _block(self, X: np.ndarray, offset: Array, noise: Array) -> StudentMixture:
        form = self._form
        Z = form.from_z.T @ X.T
        variance = self._variance[:, None] * ((1 / self._precision) @ Z**2 + noise)
        # Under an independent prior, only what involves a flat coefficient inherits sigma's tail.
        bounded = (noise == 0) & ~X[:, ~form.prior_root.any(0)].any(1) & (not form.scaled)
        index = np.where(bounded, math.inf, form.df)
        loc = offset + self._mean @ Z
        return StudentMixture(self._weights, self._df, loc, np.sqrt(variance), index)

    def _rows(self, new: Table | ArrayLike | None) -> np.ndarray:
        return self.model.data["X"] if new is None else self.model.design.encode(new)

    def _index(self, new: Table | ArrayLike | None) -> Any:
        return self.model.observed_rows if new is None else row_labels(new)

    def _weights_of(self, given: Any) -> np.ndarray:
        design = self.model.design
        row = np.zeros(len(design.labels))
        if isinstance(given, Mapping):
            for name, weight in given.items():
                row[columns_of("weights", name, design)] = weight
        elif np.shape(given) == row.shape:
            row[:] = in_label_order("weights", given, design.labels)
        if not (np.isfinite(row).all() and row.any()):
            raise InputError(f"weights needs numbers, not all 0, for {listing(design.labels)}.")
        return row


def stacked_estimates(form: Canonical, prob: float) -> dict[str, np.ndarray]:
    """The summaries of beta and sigma as (model, scalar), for a stack of forms with a known g."""
    mean, precision, squares = form.given(form.weight)
    df, rate, one = float(form.df), (form.rate + squares / 2)[:, None], np.ones(1)
    loc = (form.from_z * mean[:, None]).sum(-1)
    scale = np.sqrt(2 * rate / df * (form.from_z**2 / precision[..., None, :]).sum(-1))
    beta = estimates(StudentMixture(one, df, loc.reshape(1, -1), scale.reshape(1, -1)), prob)
    sigma = estimates(RootInverseGammaMixture(one, df / 2, one), prob)
    return {n: np.hstack([beta[n].reshape(loc.shape), sigma[n] * np.sqrt(rate)]) for n in beta}


def _grid(form: Canonical) -> LogGrid | None:
    df = float(form.df)
    if not form.scaled:
        low, high = map(float, form.sigma_range())
        margin, step = 3 + 40 / df, 0.35 / math.sqrt(df + 8)
        return LogGrid(
            lambda t: form.log_marginal(np.exp(t), None), low - 3, high + margin, step, df
        )
    if form.mixing is None:
        return None
    count = form.mixed.sum()
    signal = form.squares(form.centre * form.mixed + form.target * ~form.mixed) + 2 * form.rate
    high = math.log(form.rows * signal / (form.residual + 2 * form.rate)) + 35
    index = float(count / 2 + form.mixing.shape)
    step = 0.6 / math.sqrt(index + 3)
    return LogGrid(lambda t: form.log_marginal(None, np.exp(t)), -35, high, step, index)
