"""`Posterior`: what every kind of posterior can be asked."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, SupportsFloat

if TYPE_CHECKING:
    import pandas as pd

    from jbayes.inference.fit import Fit
    from jbayes.inference.prediction import NewData


class Posterior(ABC):
    """What a fit, an exact posterior, a model average, a Laplace fit and weighted draws all offer.

    Example:
        >>> import jbayes as jb, numpy as np
        >>> posterior = jb.Fit.from_draws({"x": np.random.default_rng(0).normal(size=(4, 1000))})
        >>> isinstance(posterior, jb.Posterior), posterior.problems
        (True, [])
    """

    @abstractmethod
    def summary(self) -> "pd.DataFrame":
        """A data frame with a row for each scalar, and its `mean` and `sd` among the columns."""

    @abstractmethod
    def sample(self, *args: Any, **options: Any) -> "Fit":
        """`sample(n, seed=...)` gives `n` draws as a `Fit`."""

    @abstractmethod
    def predict(self, new: "NewData | None" = None) -> "Fit | pd.DataFrame":
        """Predictions for new rows: a table from a closed form, and otherwise a `Fit`."""

    @property
    @abstractmethod
    def log_evidence(self) -> SupportsFloat:
        """The log marginal likelihood; `float(...)` gives its value. An improper prior has none."""

    @property
    def problems(self) -> list[str]:
        """Why it cannot be trusted. It is empty if it can."""
        return []

    @property
    def converged(self) -> bool:
        """Whether there are no `problems`."""
        return not self.problems
