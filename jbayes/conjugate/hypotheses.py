"""Bayes' theorem for a finite set of hypotheses."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.conjugate.checks import checked, require
from jbayes.errors import InputError, listing
from jbayes.model.labels import in_label_order
from jbayes.numerics.records import Array, Record, static

if TYPE_CHECKING:
    import pandas as pd


def discrete(prior: Any) -> "Hypotheses":
    """Hypotheses with prior probabilities or odds, as a dict by name or as a vector.

    Example:
        >>> import jbayes as jb
        >>> prior = jb.conjugate.discrete({"carrier": 0.5, "clear": 0.5})
        >>> round(float(prior.update([0.25, 1]).posterior["carrier"]), 3)
        0.2
    """
    prior = prior.to_dict() if hasattr(prior, "loc") else prior
    named = isinstance(prior, Mapping)
    odds = checked("prior", list(prior.values()) if named else prior, "at least 0")
    require(
        odds.ndim == 1 and odds.sum() > 0, "prior needs a number for each hypothesis, not all 0."
    )
    names = tuple(prior if named else range(len(odds)))
    return Hypotheses(names, jnp.log(odds / odds.sum()), np.zeros(()))


class Hypotheses(Record):
    """Values by hypothesis are a dict by name, or an array whose first axis runs over them."""

    names: tuple[Hashable, ...] = static()
    log_probabilities: Array
    log_evidence: Array

    @property
    def posterior(self) -> dict[Hashable, Array]:
        """The probability of each hypothesis."""
        return dict(zip(self.names, jnp.exp(self.log_probabilities), strict=True))

    def update(self, likelihood: Any = None, *, log_likelihood: Any = None) -> Self:
        """Take in the probability of an observation, or of several, under each hypothesis."""
        if (likelihood is None) == (log_likelihood is None):
            raise InputError("Give either likelihood or log_likelihood.")
        if log_likelihood is None:
            logs = jnp.log(self._aligned("likelihood", likelihood, "at least 0"))
        else:
            logs = self._aligned("log_likelihood", log_likelihood, "a number")
        logs = self.log_probabilities + logs.reshape(len(self.names), -1).sum(1)
        gain = jax.nn.logsumexp(logs)
        require(gain > -np.inf, "The data are impossible under every hypothesis that is left.")
        return self.replace(log_probabilities=logs - gain, log_evidence=self.log_evidence + gain)

    def predictive(self, likelihood: Any) -> Array:
        """The probability of a future event, from its probability under each hypothesis."""
        chances = self._aligned("likelihood", likelihood, "at least 0")
        return jnp.tensordot(jnp.exp(self.log_probabilities), chances, 1)

    def credible_set(self, prob: float = 0.95) -> list[Hashable]:
        """The fewest hypotheses that hold `prob` between them. It cannot be traced."""
        order = np.argsort(-np.asarray(self.log_probabilities), kind="stable")
        held = np.exp(np.asarray(self.log_probabilities)[order]).cumsum()
        short = held < checked("prob", prob, "between 0 and 1") - 1e-12
        return [self.names[index] for index in order[: short.sum() + 1]]

    def summary(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame({"probability": np.exp(self.log_probabilities)}, list(self.names))

    def _aligned(self, name: str, values: Any, rule: str) -> Array:
        values = in_label_order(name, values, self.names)
        if isinstance(values, Mapping) and set(values) == set(self.names):
            values = [values[key] for key in self.names]
        if isinstance(values, Mapping) or (array := checked(name, values, rule)).shape[:1] != (
            len(self.names),
        ):
            raise InputError(f"{name} needs a value for each of {listing(self.names)}.")
        return array
