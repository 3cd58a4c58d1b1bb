"""What every conjugate model offers, and finite mixtures of them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.conjugate.checks import checked, require, special
from jbayes.conjugate.laws import Law, Mixture
from jbayes.errors import InputError
from jbayes.numerics.records import Array, Record, static
from jbayes.results.diagnostics import QUANTILES

if TYPE_CHECKING:
    import pandas as pd


class Conjugate(Record):
    """What is believed after the data so far. `update` returns the belief after more.

    Example:
        >>> import jbayes as jb
        >>> belief = jb.conjugate.binomial(a=1, b=1).update(7, 8)
        >>> round(float(belief.posterior.mean), 2)
        0.8
    """

    parameter: ClassVar[str]
    _log_evidence: Array
    # Whether the first prior was proper.
    proper: bool = static()

    @property
    def posterior(self) -> Law:
        """The law of the parameter; before any data, its prior."""
        raise NotImplementedError

    def predictive(self, *args: Any, **options: Any) -> Law:
        """The law of a future observation."""
        raise NotImplementedError

    def update(self, *args: Any, **options: Any) -> Self:
        raise NotImplementedError

    @property
    def log_evidence(self) -> Array:
        """The log probability of all the data so far, under the first prior."""
        require(self.proper, "The prior is improper, so there is no evidence.")
        return self._log_evidence

    def interval(self, prob: float = 0.95) -> Array:
        """The ends of the parameter's central credible interval."""
        return self.posterior.interval(prob)

    def marginals(self) -> dict[str, Law]:
        """The law of each parameter, by name."""
        return {self.parameter: self.posterior}

    def summary(self) -> "pd.DataFrame":
        """A row for each parameter. A moment that does not exist is NaN."""
        import pandas as pd

        levels, laws = np.array(list(QUANTILES.values())), self.marginals()
        rows = [np.r_[law.mean, law.sd, law.quantile(levels)] for law in laws.values()]
        return pd.DataFrame(rows, list(laws), ["mean", "sd", *QUANTILES])

    def _moved(self, log_likelihood: Array, **changes: Array) -> Self:
        """The belief with new hyperparameters. The evidence is a ratio of normalising constants."""
        new = self.replace(**changes)
        if not self.proper:
            return new
        gain = log_likelihood + new._log_normaliser() - self._log_normaliser()
        return new.replace(_log_evidence=self._log_evidence + gain)

    def _log_normaliser(self) -> Array:
        raise NotImplementedError


class Mixed(Conjugate):
    """A finite mixture. The arrays of `components` have a first axis that runs over them."""

    log_weights: Array
    components: Conjugate

    @property
    def weights(self) -> Array:
        """The posterior probability of each component."""
        return jnp.exp(self.log_weights)

    @property
    def posterior(self) -> Law:
        return self._mixed(self.components.posterior)

    def predictive(self, *args: Any, **options: Any) -> Law:
        return self._mixed(jax.vmap(lambda one: one.predictive(*args, **options))(self.components))

    def marginals(self) -> dict[str, Law]:
        return {name: self._mixed(law) for name, law in self.components.marginals().items()}

    def update(self, *args: Any, **options: Any) -> Self:
        """Takes the data as its components do."""
        new = jax.vmap(lambda one: one.update(*args, **options))(self.components)
        logs = self.log_weights + new.log_evidence - self.components.log_evidence
        gain = jax.nn.logsumexp(logs)
        return self.replace(
            _log_evidence=self._log_evidence + gain, log_weights=logs - gain, components=new
        )

    def _mixed(self, laws: Law) -> Law:
        return Mixture(self.log_weights, laws)


def log_gamma_integral(shape: Array, rate: Array) -> Array:
    """The log of a gamma law's normalising constant."""
    functions = special(shape, rate)
    return functions.gammaln(shape) - functions.xlogy(shape, rate)


def mixture(priors: Sequence[Conjugate], weights: Any = None) -> Mixed:
    """A prior that mixes proper conjugate priors of one family, by default with equal weights.

    Example:
        >>> import jbayes as jb
        >>> priors = [jb.conjugate.binomial(a=50, b=50), jb.conjugate.binomial()]
        >>> round(float(jb.conjugate.mixture(priors).update(17, 20).weights[1]), 2)
        0.95
    """
    if not priors or not all(isinstance(p, Conjugate) and not isinstance(p, Mixed) for p in priors):
        raise InputError("priors must be a list such as [binomial(a=1, b=1), binomial(a=9, b=9)].")
    if len({jax.tree.structure(prior) for prior in priors}) > 1 or not priors[0].proper:
        raise InputError("The priors of a mixture must be proper, and all of one kind.")
    shares = checked("weights", 1 if weights is None else weights, "above 0", np.empty(len(priors)))
    stacked = jax.tree.map(lambda *leaves: jnp.array(leaves), *priors)
    return Mixed(np.zeros(()), True, jnp.log(shares / shares.sum()), stacked)
