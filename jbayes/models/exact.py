"""`exact`, and what all posteriors that need no MCMC share."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from jbayes.engine.settings import Seed, checked_seed
from jbayes.errors import InputError, known_names, number_between, whole_number
from jbayes.inference import printing
from jbayes.inference.fit import Fit
from jbayes.inference.posterior import Posterior
from jbayes.inputs.annotations import Table
from jbayes.model.model import Model
from jbayes.numerics.records import Array
from jbayes.results.diagnostics import QUANTILES
from jbayes.results.draws import row_labels as entry_labels
from jbayes.results.headline import is_effect

if TYPE_CHECKING:
    import pandas as pd


class MarginalLaw(Protocol):
    """The distribution of each entry of a quantity. A moment that does not exist is NaN."""

    @property
    def mean(self) -> Array: ...

    @property
    def sd(self) -> Array: ...

    def quantile(self, probability: float) -> Array: ...


def exact(model: Model) -> "Exact":
    """The posterior of a built-in model, in closed form or by one-dimensional quadrature.

    Args:
        model: From `jb.models.linear`, with normal errors and no censoring or truncation; or a normal
            model from `jb.models.mixed` with every variance in `variances`, whose posterior means are
            then the BLUPs of Henderson's equations.

    Example:
        >>> import jbayes as jb
        >>> table = {"x": [0, 1, 2, 3, 4, 5], "y": [1.1, 2.9, 5.2, 6.8, 9.1, 11.0]}
        >>> posterior = jb.exact(jb.models.linear("y ~ x", table))
        >>> print(posterior.summary("beta").round(2))
                         mean    sd  q2.5   q50  q97.5
        beta[Intercept]  1.04  0.17  0.71  1.04   1.37
        beta[x]          1.99  0.06  1.88  1.99   2.10
    """
    if not hasattr(model, "exact"):
        raise InputError("This model has no closed-form posterior. Use jb.sample(model).")
    return model.exact()


class Exact(Posterior):
    """A posterior known without MCMC. A subclass gives `marginals` and `draw`."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def marginals(self) -> Mapping[str, MarginalLaw]:
        """The marginal posterior of each quantity: a scalar, or an array labelled by the model's coords."""
        raise NotImplementedError

    def draw(self, generator: np.random.Generator, count: int) -> dict[str, np.ndarray]:
        """Independent joint draws, as arrays of shape (count, ...)."""
        raise NotImplementedError

    def predictive(self, new: Table | ArrayLike | None) -> MarginalLaw:
        """The posterior predictive distribution of the response in new rows."""
        raise InputError("This posterior has no exact predictions. Use sample(n).predict(new).")

    @property
    def log_evidence(self) -> float:
        """The log marginal likelihood. It exists only under a proper prior."""
        raise InputError("The prior is improper, so the model has no evidence.")

    def summary(self, names: str | Sequence[str] | None = None) -> "pd.DataFrame":
        """A row for each scalar. A moment that does not exist is NaN."""
        import pandas as pd

        labels, columns = self.table(names)
        return pd.DataFrame(columns, index=labels)

    def predict(self, new: Table | ArrayLike | None = None, prob: float = 0.95) -> "pd.DataFrame":
        """The posterior predictive mean, sd, median and central interval of the response in each row.

        Args:
            new: A table of new rows; by default, the fitted ones.
            prob: The probability of the interval.

        Example:
            >>> import jbayes as jb
            >>> table = {"x": [0, 1, 2, 3, 4, 5], "y": [1.1, 2.9, 5.2, 6.8, 9.1, 11.0]}
            >>> posterior = jb.exact(jb.models.linear("y ~ x", table))
            >>> print(posterior.predict({"x": [6]}, prob=0.9).round(2))
                mean    sd     q5    q50    q95
            0  12.99  0.32  12.51  12.99  13.46
        """
        if own := getattr(self.model, "exact_predictions", None):
            law, index = own(self, new)
            return table_of(law, index, prob)
        return table_of(self.predictive(new), row_labels(new), prob)

    def sample(self, n: int = 4000, seed: Seed = None) -> Fit:
        """`n` independent draws, as a `Fit` with one chain."""
        draws = self.draw(generator_of(seed), whole_number("n", n))
        return independent_fit(draws, self.model, "independent draws from the exact posterior")

    def __repr__(self) -> str:
        table = printing.table(*self.table(names := self.headline))
        counts = {n: np.size(law.mean) for n, law in self.marginals().items() if n not in names}
        return "\n".join(
            [f"{self.model!r}\n\nExact posterior:\n{table}", *printing.not_listed(counts)]
        )

    @property
    def headline(self) -> list[str]:
        """The quantities that are printed: all but random effects and missing responses."""
        names = list(self.marginals())
        return [name for name in names if not is_effect(name, self.model.dims)] or names

    def table(
        self, names: str | Sequence[str] | None = None, prob: float | None = None
    ) -> tuple[list[str], dict[str, np.ndarray]]:
        """The rows and columns of `summary`, without pandas."""
        marginals = self.marginals()
        chosen = list(marginals if names is None else [names] if isinstance(names, str) else names)
        known_names("names", chosen, marginals)
        labels, parts = list[str](), [estimates(marginals[name], prob) for name in chosen]
        for name in chosen:
            shape = np.shape(marginals[name].mean)
            labels += entry_labels(name, shape, self.model.dims, self.model.coords)
        return labels, {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def generator_of(seed: Seed) -> np.random.Generator:
    """A NumPy generator from an int, a JAX key or None."""
    return np.random.default_rng(checked_seed(seed))


def independent_fit(
    draws: Mapping[str, np.ndarray], model: Model, source: str, problems: Sequence[str] = ()
) -> Fit:
    """A `Fit` of independent draws, from arrays of shape (count, ...)."""
    values = {name: np.moveaxis(array, 0, -1).copy() for name, array in draws.items()}
    return Fit.of_independent(values, model, source, problems).warned()


def estimates(law: MarginalLaw, prob: float | None = None) -> dict[str, np.ndarray]:
    """The first five columns of a summary, with a central interval that holds `prob`."""
    levels = QUANTILES if prob is None else quantiles_around(number_between("prob", prob, 0, 1))
    columns = {"mean": law.mean, "sd": law.sd} | {n: law.quantile(p) for n, p in levels.items()}
    return {name: np.ravel(np.asarray(column, float)) for name, column in columns.items()}


def quantiles_around(prob: float) -> dict[str, float]:
    """The median and the ends of a central interval, by the names of their columns."""
    tail = (1 - prob) / 2
    return {f"q{100 * level:.10g}": level for level in (tail, 0.5, 1 - tail)}


def table_of(
    law: MarginalLaw, index: "pd.Index | np.ndarray | None" = None, prob: float = 0.95
) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(estimates(law, prob), index=index)


def row_labels(table: Any) -> "pd.Index | None":
    """A data frame's index; None for anything else."""
    return getattr(table, "index", None) if hasattr(table, "columns") else None
