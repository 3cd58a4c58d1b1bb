"""Log densities that JAX lacks, or has only in a form that loses accuracy.

All are elementwise, and their arguments broadcast together.
"""

import math

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

from jbayes.numerics.records import Array, Numeric

__all__ = ["binomial", "binomial_logit", "gamma", "inverse_gamma", "log1mexp"]


def log1mexp(x: Numeric) -> Array:
    """log(1 − eˣ) for x ≤ 0, accurate at both ends (Mächler 2012).

    Example:
        >>> import jbayes as jb
        >>> print(f"{jb.densities.log1mexp(-1e-20):.3f}")
        -46.052
    """
    near_zero = x > -math.log(2)
    far = jnp.where(near_zero, -1.0, x)  # Keeps the unused branch's gradient finite.
    return jnp.where(near_zero, jnp.log(-jnp.expm1(x)), jnp.log1p(-jnp.exp(far)))


def binomial(successes: Numeric, trials: Numeric, log_p: Numeric, log_not_p: Numeric) -> Array:
    """The binomial log probability from log p and log(1 − p), which stays accurate for p near 0 or 1.

    Example:
        >>> import jbayes as jb, numpy as np
        >>> print(f"{np.exp(jb.densities.binomial(1, 2, np.log(0.3), np.log(0.7))):.2f}")
        0.42
    """
    failures = trials - successes
    log_choose = gammaln(trials + 1.0) - gammaln(successes + 1.0) - gammaln(failures + 1.0)
    return (
        log_choose
        + jnp.where(successes > 0, successes * log_p, 0.0)
        + jnp.where(failures > 0, failures * log_not_p, 0.0)
    )


def binomial_logit(successes: Numeric, trials: Numeric, logit: Numeric) -> Array:
    """The binomial log probability with p = 1 / (1 + exp(−logit)).

    Example:
        >>> import jbayes as jb, numpy as np
        >>> print(f"{np.exp(jb.densities.binomial_logit(1, 2, 0.0)):.2f}")
        0.50
    """
    log_p = jax.nn.log_sigmoid(logit)
    return binomial(successes, trials, log_p, log_p - logit)


def gamma(x: Numeric, concentration: Numeric, rate: Numeric) -> Array:
    """The gamma log density at x > 0, with shape `concentration` and mean concentration / rate.

    Example:
        >>> import jbayes as jb
        >>> print(f"{jb.densities.gamma(3.0, 1.0, rate=1.0):.1f}")
        -3.0
    """
    constant = concentration * jnp.log(rate) - gammaln(concentration)
    return constant + (concentration - 1) * jnp.log(x) - rate * x


def inverse_gamma(x: Numeric, concentration: Numeric, scale: Numeric) -> Array:
    """The log density at x > 0 of 1 / Gamma(concentration, rate=scale).

    Example:
        >>> import jbayes as jb
        >>> print(f"{jb.densities.inverse_gamma(1.0, 1.0, scale=1.0):.1f}")
        -1.0
    """
    constant = concentration * jnp.log(scale) - gammaln(concentration)
    return constant - (concentration + 1) * jnp.log(x) - scale / x
