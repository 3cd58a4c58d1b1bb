"""The posterior mode, and the normal approximation there."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax

from jbayes.engine.job import Job
from jbayes.engine.run import host_arithmetic
from jbayes.engine.settings import checked_seed, dataset_keys
from jbayes.errors import ConvergenceWarning, InputError, whole_number
from jbayes.inference import flat
from jbayes.inference.climbing import LARGEST_HESSIAN, Climber, Summit
from jbayes.inference.fit import Fit
from jbayes.inference.posterior import Posterior
from jbayes.model.freezing import frozen
from jbayes.model.model import Model
from jbayes.numerics.devices import able_to, find_devices
from jbayes.numerics.metric import Dense
from jbayes.results.tables import ESTIMATES
from jbayes.samplers.hmc import HMC

# Other modes with less of the mass than this are not reported.
_NEGLIGIBLE_SHARE = 0.01


@dataclass(frozen=True)
class Mode:
    """The result of `optimize`."""

    # Parameters and derived quantities on the natural scale.
    values: dict[str, np.ndarray]
    log_density: float
    converged: bool
    # The flat unconstrained vector.
    theta: np.ndarray


@dataclass(frozen=True)
class Laplace(Posterior):
    """A normal approximation to the posterior on the unconstrained scale."""

    model: Model
    mode: Mode
    metric: Dense
    # Unconstrained, as (size, count): the modes with mass that the approximation leaves out.
    other_modes: np.ndarray

    @property
    def problems(self) -> list[str]:
        if not (count := self.other_modes.shape[1]):
            return []
        return [
            f"The posterior has at least {count + 1} modes, and this describes only the highest. "
            "Use jb.sample."
        ]

    @property
    def mean(self) -> np.ndarray:
        return self.mode.theta

    @property
    def covariance(self) -> np.ndarray:
        return self.metric.describe()["covariance"]

    @property
    def log_evidence(self) -> float:
        """Laplace's estimate. The model must be declared `normalized`."""
        self.model.require_evidence()
        if getattr(self.model, "has_variances_of_effects", False):
            raise InputError(
                "Effects and their variances are far from jointly normal, so Laplace's estimate "
                "would be wrong. Use jb.evidence(jb.sample(model))."
            )
        volume = np.linalg.slogdet(self.metric.factor)[1] + len(self.mean) / 2 * math.log(
            2 * math.pi
        )
        return float(self.mode.log_density + volume)

    def sample(self, draws: int = 4000, seed: Any = None) -> Fit:
        """Independent draws from the approximation, on the natural scale."""
        shape = len(self.mean), whole_number("draws", draws)
        noise = np.random.default_rng(checked_seed(seed)).normal(size=shape)
        values = flat.natural(self.model, self.mean[:, None] + self.metric.color(noise))
        source = "draws from a normal approximation, not from the posterior itself"
        return Fit.of_independent(values, self.model, source, self.problems)

    def summary(self) -> Any:
        """On the natural scale, from 20,000 draws, always the same ones."""
        return self.sample(20_000, seed=0).summary()[list(ESTIMATES)]

    def predict(self, new: Any = None, **options: Any) -> Fit:
        """`Fit.predict` for 4,000 draws, always the same ones."""
        return self.sample(seed=0).predict(new, **options)


def optimize(
    model: Model,
    *,
    jacobian: bool = False,
    init: Any = None,
    optimizer: Any = None,
    steps: int = 1000,
    seed: Any = 0,
    device: Any = None,
) -> Mode:
    """The highest mode that 16 dispersed starts find. Under flat priors it is the maximum likelihood.

    Args:
        model: A model with a differentiable density.
        jacobian: False for the mode on the natural scale; True for that on the unconstrained scale.
        init: A start, as for `sample`.
        optimizer: Any Optax optimiser; by default a quasi-Newton method. It works in coordinates
            that are scaled to the posterior.
        steps: The most steps that it may take.
        seed: Chooses the starts.
        device: As for `sample`. The search is in float64, so a TPU leaves it to the CPU.

    Returns:
        A `Mode`. If the point is not a maximum, a `ConvergenceWarning` says so.

    Example:
        >>> import jbayes as jb
        >>> model = jb.Model(lambda p, data: -((p["x"] - 2) ** 2), {"x": jb.real()})
        >>> round(float(jb.optimize(model).values["x"]), 6)
        2.0
    """
    mode, _ = _search(model, jacobian, init, optimizer, whole_number("steps", steps), seed, device)
    if not mode.converged:
        warnings.warn(_NO_MODE + " Otherwise raise steps.", ConvergenceWarning, stacklevel=2)
    return mode


def laplace(model: Model, *, init: Any = None, seed: Any = 0, device: Any = None) -> Laplace:
    """The normal approximation at the highest mode, on the unconstrained scale.

    Its covariance is the inverse of the negative Hessian there. If the search finds other modes
    that hold mass, a `ConvergenceWarning` says so.

    Args:
        model: A model with a differentiable density and up to 5,000 parameters.
        init: A start, as for `sample`; by default 16 dispersed ones.
        seed: Chooses the starts.
        device: As for `optimize`.

    Returns:
        A `Laplace`, with `mean` (size,), `covariance` (size, size) and `log_evidence`.

    Example:
        >>> import jbayes as jb
        >>> model = jb.Model(lambda p, data: -((p["x"] - 2) ** 2), {"x": jb.real()})
        >>> jb.laplace(model).covariance.round(6)
        array([[0.5]])
    """
    result = at_highest_mode(model, init, seed, device)
    if result.problems:
        warnings.warn(" ".join(result.problems), ConvergenceWarning, stacklevel=2)
    return result


def at_highest_mode(model: Model, init: Any = None, seed: Any = 0, device: Any = None) -> Laplace:
    """`laplace`, without its warning."""
    flat.require_smooth(model, "laplace")
    if model.size > LARGEST_HESSIAN:
        raise InputError(
            f"laplace takes at most {LARGEST_HESSIAN:,} parameters, not {model.size:,}."
        )
    model = frozen(model)
    mode, summit = _search(model, True, init, None, 1000, seed, device)
    if not mode.converged or summit.metric is None:
        raise InputError(_NO_MODE + " Use jb.sample.")
    return Laplace(model, mode, summit.metric, _other_modes(summit, summit.metric))


_NO_MODE = (
    "No maximum was found: the density may be unbounded, flat in some direction, or highest on "
    "the edge of its support."
)


def _search(
    model: Model, jacobian: bool, init: Any, optimizer: Any, steps: int, seed: Any, device: Any
) -> tuple[Mode, Summit]:
    flat.require_smooth(model, "Finding a mode")
    device = able_to(np.float64, find_devices(device)[0])
    job = Job.prepare([model], HMC(), None, [device], np.float64)
    target, keys = job.kernel.target.replace(jacobian=jacobian), dataset_keys(checked_seed(seed), 1)
    with host_arithmetic(np.float64):
        summit = Climber(job, target, keys, steps).highest(init, optimizer)
    found = flat.natural(model, summit.theta[:, None])
    values = {name: value[..., 0] for name, value in found.items()}
    return Mode(values, summit.height, summit.converged, summit.theta), summit


def _other_modes(summit: Summit, metric: Dense) -> np.ndarray:
    """Those that hold mass enough to matter, by their normal approximations, as (size, count)."""
    if summit.modes is None:
        return np.zeros((len(summit.theta), 0))
    centres, shares = summit.modes.centre.T, softmax(summit.modes.log_weight)
    apart = np.linalg.norm(metric.whiten(centres - summit.theta[:, None]), axis=0) > 1
    return centres[:, apart & (shares > 0) & (shares[apart].sum() > _NEGLIGIBLE_SHARE)]
