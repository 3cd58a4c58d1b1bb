"""The generalised logit of Prentice (1976) for a dose–response experiment."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from numpy.typing import ArrayLike

from jbayes import datasets, densities, random
from jbayes.errors import InputError, number_between
from jbayes.inputs.annotations import Table
from jbayes.model.centring import Affine, Centred
from jbayes.model.supports import positive, real
from jbayes.models.builtin import BuiltIn, counts, numbers, require
from jbayes.models.predictor import scoring
from jbayes.numerics.records import Array, Values

# Carlin and Louis's priors for the beetles: mu's mean and sd, and sigma²'s shape and scale.
_BEETLE_MU, _BEETLE_VARIANCE = (2, 10), (2.000004, 0.001)
_BEETLE_LOWEST_DOSE, _BEETLE_DOSE_RANGE = 1.6907, 1.8839 - 1.6907
# With more data the prior of sigma² is weakened, but never below this share of its weight.
_LEAST_PRIOR_WEIGHT = 0.1


class DoseResponse(BuiltIn):
    # The entries of data that are default priors.
    defaults: list[str]

    def _swap(self, given: dict[str, Any]) -> None:
        kept = {name: x for name, x in self.data.items() if name not in self.defaults}
        self.data = _checked(kept | given)
        self.title, self.priors = _description(self.data)

    def centred(self) -> Centred:
        data = self.data
        origin, unit = data["dose"].mean(), data["dose"].std()
        data = data | {
            "dose": (data["dose"] - origin) / unit,
            "mu_prior": (data["mu_prior"] - [origin, 0]) / unit,
            "variance_prior": data["variance_prior"] / [1, unit**2],
        }
        return self._restated(data, {"mu": Affine(unit, origin), "sigma": Affine(unit)})

    @property
    def earlier_defaults(self) -> str:  # type: ignore[override]
        dose = self.data["dose"]
        then = _rescaled_priors(float(dose.min()), float(np.ptp(dose)) / _BEETLE_DOSE_RANGE, 1.0)
        call = ", ".join(
            f"{name}={then[name]}"
            for name in self.defaults
            if not np.array_equal(then[name], self.data[name])
        )
        return call and f"If it was made by jbayes 0.1.0, build the model with {call}."


def dose_response(
    dose: ArrayLike | Table,
    killed: ArrayLike | None = None,
    exposed: ArrayLike | None = None,
    *,
    mu_prior: tuple[float, float] | None = None,
    variance_prior: tuple[float, float] | None = None,
    m1_prior: tuple[float, float] = (0.25, 0.25),
) -> DoseResponse:
    """The generalised logit of Prentice (1976): P(death) = logistic((dose − mu) / sigma) ** m1.

    Counts are binomial. The default priors are those of Carlin and Louis (2000) for the flour
    beetles, rescaled by the slope of a logistic regression on the data. So neither the unit of dose
    nor a control group changes them. The prior of sigma is weakened where the data are more
    informative than the beetles.

    Args:
        dose: The doses, (group,); or a table with the columns dose, killed and exposed.
        killed: The numbers that responded, (group,).
        exposed: The numbers that were exposed, (group,).
        mu_prior: The mean and sd of mu's normal prior.
        variance_prior: The shape and scale of sigma²'s inverse-gamma prior.
        m1_prior: The shape and rate of m1's gamma prior.

    Example:
        >>> import jbayes as jb
        >>> print(jb.models.dose_response(jb.datasets.beetles()))
        Generalised logit for 8 doses: P(death) = logistic((dose − mu) / sigma) ** m1
        Priors:
          mu ~ Normal(mean 2, sd 10)
          sigma² ~ InverseGamma(shape 2.000004, scale 0.001)
          m1 ~ Gamma(shape 0.25, rate 0.25)
    """
    if killed is None and exposed is None:
        try:
            table: Any = dose
            dose, killed, exposed = (table[column] for column in ("dose", "killed", "exposed"))
        except (KeyError, IndexError, TypeError) as error:
            raise InputError(
                "Give dose, killed and exposed, or a table with those columns."
            ) from error
    priors = {"mu_prior": mu_prior, "variance_prior": variance_prior, "m1_prior": m1_prior}
    given = {name: pair for name, pair in priors.items() if pair is not None}
    data = _checked({"dose": dose, "killed": killed, "exposed": exposed} | given)
    model = DoseResponse(
        *_description(data),
        _log_density,
        {"mu": real(), "sigma": positive(), "m1": positive()},
        data,
        log_likelihood=_log_likelihood,
        sample_prior=_sample_prior,
        simulate=_simulate,
        normalized=True,
    )
    model.defaults = [name for name in priors if name not in given]
    return model


def _checked(given: dict[str, Any]) -> dict[str, np.ndarray]:
    """The model's data, with default priors for those that are not given."""
    dose = numbers("dose", given["dose"])
    killed, exposed = (counts(name, given[name], len(dose)) for name in ("killed", "exposed"))
    require("killed", killed <= exposed, "is larger than exposed")
    if not exposed.any() or np.ptp(dose[exposed > 0]) == 0:
        raise InputError("dose has only one value; a curve needs at least two.")
    if not {"mu_prior", "variance_prior"} <= set(given):
        given = _default_priors(*(x[exposed > 0] for x in (dose, killed, exposed))) | given
    return {
        "dose": dose,
        "killed": killed,
        "exposed": exposed,
        "mu_prior": _pair("mu_prior", given["mu_prior"], lowest_first=-np.inf),
        "variance_prior": _pair("variance_prior", given["variance_prior"]),
        "m1_prior": _pair("m1_prior", given.get("m1_prior")),
    }


def _default_priors(dose: np.ndarray, killed: np.ndarray, exposed: np.ndarray) -> dict[str, Any]:
    (width, information), beetles = _width_and_information(dose, killed, exposed), _beetles()
    lowest = dose[killed > 0].min() if killed.any() else dose.max()
    weight = max(beetles[1] / max(information, beetles[1]), _LEAST_PRIOR_WEIGHT)
    return _rescaled_priors(lowest, width / beetles[0], weight)


def _rescaled_priors(lowest: float, stretch: float, weight: float) -> dict[str, Any]:
    """The beetles' priors for doses that are shifted and stretched."""
    (mean, sd), (shape, scale) = _BEETLE_MU, _BEETLE_VARIANCE
    return {
        "mu_prior": (lowest + (mean - _BEETLE_LOWEST_DOSE) * stretch, sd * stretch),
        "variance_prior": (shape * weight, scale * stretch**2 * weight),
    }


def _width_and_information(
    dose: np.ndarray, killed: np.ndarray, exposed: np.ndarray
) -> tuple[float, float]:
    """The dose that adds 1 to the logit, and the information in the groups with a mixed outcome."""
    information = float((killed * (exposed - killed) / exposed).sum())
    died, lived = dose[killed > 0], dose[killed < exposed]
    if not len(died) or not len(lived):
        return np.ptp(dose), information
    for low, high in (lived.max(), died.min()), (died.max(), lived.min()):
        if low <= high:
            # The curve is a step, which the data only place between two doses. It is taken to
            # rise by 4 logits from the one to the other.
            gaps = np.abs(dose - low)
            return (high - low or gaps[gaps > 0].min()) / 4, information
    X = np.column_stack([np.ones(len(dose)), (dose - dose.mean()) / dose.std()])
    beta, curvature = scoring.fisher_scoring(
        X, 0 * dose, scoring.binomial("logit", killed, exposed)
    )
    return dose.std() / np.sqrt(beta[1] ** 2 + np.linalg.pinv(curvature)[1, 1]), information


@functools.cache
def _beetles() -> tuple[float, float]:
    return _width_and_information(
        **{name: 1.0 * column for name, column in datasets.beetles().items()}
    )


def _description(data: Values) -> tuple[str, dict[str, str]]:
    curve = "P(death) = logistic((dose − mu) / sigma) ** m1"
    return f"Generalised logit for {len(data['dose'])} doses: {curve}", {
        "mu": "Normal(mean {:.6g}, sd {:.6g})".format(*data["mu_prior"]),
        "sigma²": "InverseGamma(shape {:.7g}, scale {:.6g})".format(*data["variance_prior"]),
        "m1": "Gamma(shape {:.6g}, rate {:.6g})".format(*data["m1_prior"]),
    }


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
