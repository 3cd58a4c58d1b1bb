"""The generalised logit of Prentice (1976) for a dose–response experiment."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

from jbayes import densities, random
from jbayes.errors import InputError, number_between
from jbayes.model.supports import positive, real
from jbayes.models.builtin import BuiltIn, counts, numbers, require
from jbayes.numerics.records import Array, Values

# Carlin and Louis's priors are for doses from 1.6907 to 1.8839. They are carried over to other
# doses by the same shift and stretch, so the answer does not depend on the unit.
_THEIR_LOWEST, _THEIR_RANGE = 1.6907, 1.8839 - 1.6907


def dose_response(
    dose: Any,
    killed: Any = None,
    exposed: Any = None,
    *,
    mu_prior: tuple[float, float] | None = None,
    variance_prior: tuple[float, float] | None = None,
    m1_prior: tuple[float, float] = (0.25, 0.25),
) -> BuiltIn:
    """P(death) = logistic((dose − mu) / sigma) ** m1, with binomial counts.

    The default priors are those of Carlin and Louis (2000) for the flour beetles, rescaled to the
    range of the doses. They expect sigma to be at least a twentieth of that range.

    Args:
        dose: The dose of each group; or a table with the columns dose, killed and exposed.
        killed: How many in each group responded.
        exposed: How many were in each group.
        mu_prior: The mean and sd of mu's normal prior.
        variance_prior: The shape and scale of sigma²'s inverse-gamma prior.
        m1_prior: The shape and rate of m1's gamma prior.
    """
    if killed is None and exposed is None:
        try:
            dose, killed, exposed = (dose[column] for column in ("dose", "killed", "exposed"))
        except (KeyError, IndexError, TypeError) as error:
            raise InputError(
                "Give dose, killed and exposed, or a table with those columns."
            ) from error
    dose = numbers("dose", dose)
    killed, exposed = counts("killed", killed, len(dose)), counts("exposed", exposed, len(dose))
    require("killed", killed <= exposed, "is larger than exposed")
    stretch = np.ptp(dose) / _THEIR_RANGE
    if stretch == 0:
        raise InputError("dose has only one value; a curve needs at least two.")
    if mu_prior is None:
        mu_prior = (dose.min() + (2 - _THEIR_LOWEST) * stretch, 10 * stretch)
    if variance_prior is None:
        variance_prior = (2.000004, 0.001 * stretch**2)
    data = {
        "dose": dose,
        "killed": killed,
        "exposed": exposed,
        "mu_prior": _pair("mu_prior", mu_prior, lowest_first=-np.inf),
        "variance_prior": _pair("variance_prior", variance_prior),
        "m1_prior": _pair("m1_prior", m1_prior),
    }
    priors = {
        "mu": "Normal(mean {:.6g}, sd {:.6g})".format(*data["mu_prior"]),
        "sigma²": "InverseGamma(shape {:.7g}, scale {:.6g})".format(*data["variance_prior"]),
        "m1": "Gamma(shape {:.6g}, rate {:.6g})".format(*data["m1_prior"]),
    }
    return BuiltIn(
        f"Generalised logit for {len(dose)} doses: P(death) = logistic((dose − mu) / sigma) ** m1",
        priors,
        _log_density,
        {"mu": real(), "sigma": positive(), "m1": positive()},
        data,
        log_likelihood=_log_likelihood,
        sample_prior=_sample_prior,
        simulate=_simulate,
        normalized=True,
    )


def _log_death(p: Values, data: Values) -> Array:
    return p["m1"] * jax.nn.log_sigmoid((data["dose"] - p["mu"]) / p["sigma"])


def _log_likelihood(p: Values, data: Values) -> Array:
    # Survival can round to 0; the cap keeps its log, and the gradient, finite.
    log_death = jnp.minimum(_log_death(p, data), -1e-30)
    log_survival = jnp.log(-jnp.expm1(log_death))
    return densities.binomial(data["killed"], data["exposed"], log_death, log_survival)


def _log_density(p: Values, data: Values) -> Array:
    sigma = p["sigma"]
    return (
        _log_likelihood(p, data).sum()
        + norm.logpdf(p["mu"], *data["mu_prior"])
        + densities.inverse_gamma(sigma**2, *data["variance_prior"])
        + jnp.log(2 * sigma)  # The prior is on sigma², and the parameter is sigma.
        + densities.gamma(p["m1"], *data["m1_prior"])
    )


def _sample_prior(key: Array, data: Values) -> Values:
    keys, (mean, sd) = random.split(key, 3), data["mu_prior"]
    return {
        "mu": mean + sd * random.normal(keys[0]),
        "sigma": random.gamma(keys[1], *data["variance_prior"]) ** -0.5,
        "m1": random.gamma(keys[2], *data["m1_prior"]),
    }


def _simulate(key: Array, p: Values, data: Values) -> Values:
    return {"killed": jax.random.binomial(key, data["exposed"], jnp.exp(_log_death(p, data)))}


def _pair(name: str, values: Any, lowest_first: float = 0) -> np.ndarray:
    first, second = numbers(name, values, 2)
    return np.array(
        [number_between(f"{name}[0]", first, lowest_first), number_between(f"{name}[1]", second)]
    )
