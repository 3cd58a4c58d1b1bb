"""`Posterior`: what every kind of posterior can be asked."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, SupportsFloat

if TYPE_CHECKING:
    import pandas as pd

    from jbayes.inference.fit import Fit
    from jbayes.inference.prediction import NewData


class Posterior(ABC):
    """A fit, an exact posterior, a model average, a Laplace approximation or weighted draws."""

    @abstractmethod
    def summary(self) -> "pd.DataFrame":
        """A data frame with a row for each scalar, and its `mean` and `sd` among the columns."""

    @abstractmethod
    def sample(self, *args: Any, **options: Any) -> "Fit":
        """`sample(n, seed=...)` gives `n` draws as a `Fit`."""

    @abstractmethod
    def predict(self, new: "NewData | None" = None) -> "Fit | pd.DataFrame":
        """The response in new rows: a table from a closed form, and otherwise a `Fit`."""

    @property
    @abstractmethod
    def log_evidence(self) -> SupportsFloat:
        """The log marginal likelihood, which `float` takes. An improper prior has none."""

    @property
    def problems(self) -> list[str]:
        """Why it cannot be trusted. It is empty if it can."""
        return []

    @property
    def converged(self) -> bool:
        """Whether there are no `problems`."""
        return not self.problems
