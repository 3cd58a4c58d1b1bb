"""Importance and rejection sampling, each with a check of its weights."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jbayes.engine.settings import checked_seed, key_data
from jbayes.errors import ConvergenceWarning, InputError, number_between, whole_number
from jbayes.inference import flat
from jbayes.inference.fit import Fit
from jbayes.inference.mapping import DrawMap, Estimate
from jbayes.inference.modes import at_highest_mode
from jbayes.inference.posterior import Posterior
from jbayes.model.freezing import frozen
from jbayes.model.model import Model
from jbayes.numerics import bits
from jbayes.results import tables
from jbayes.results.diagnostics import QUANTILES
from jbayes.results.draws import Draws
from jbayes.results.tails import pareto_shape
from jbayes.results.verdict import MINIMUM_ESS
from jbayes.samplers.independence import traced_proposal

_LARGEST_PARETO_K = 0.7
_MOST_PROPOSALS = 10**8
_MISSED_MODE = "The posterior has another mode, which the proposal does not reach; use jb.sample."
_DEGREES = 4

# From a count and key data to points, (size, count), and a logarithm for each.
_Propose = Callable[[int, np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Weighted(Posterior):
    """The result of `importance_sample`."""

    model: Model
    # Parameters and derived quantities, with draws last.
    values: dict[str, np.ndarray]
    log_weights: np.ndarray
    # The log weight that a draw would have at another mode than the proposal's, if any is known.
    log_weight_elsewhere: float = -math.inf

    @property
    def weights(self) -> np.ndarray:
        """They sum to 1."""
        relative = np.exp(self.log_weights - self.log_weights.max())
        return relative / relative.sum()

    @property
    def ess(self) -> float:
        return float(1 / np.sum(self.weights**2))

    @property
    def pareto_k(self) -> float:
        """The shape of the weights' tail (Vehtari et al. 2024). Above 0.7 nothing is reliable."""
        return _tail_shape(self.weights)

    @property
    def problems(self) -> list[str]:
        found = [_MISSED_MODE] if self.log_weight_elsewhere > self.log_weights.max() + 1 else []
        if self.pareto_k > _LARGEST_PARETO_K:
            found.append(f"Pareto k is {self.pareto_k:.2f}; use a proposal with heavier tails.")
        if self.ess < MINIMUM_ESS:
            found.append(
                f"The effective sample size is {self.ess:.0f}; draw more, or use jb.sample."
            )
        return found

    @property
    def log_evidence(self) -> Estimate:
        """The model must be declared `normalized`, and the weights reliable."""
        self.model.require_evidence()
        if self.problems:
            raise InputError(" ".join(["These weights cannot give the evidence.", *self.problems]))
        count = len(self.log_weights)
        value = np.logaddexp.reduce(self.log_weights) - math.log(count)
        return Estimate(float(value), math.sqrt(max(1 / self.ess - 1 / count, 0)))

    def summary(self) -> Any:
        """Weighted moments and quantiles, with the standard error of each mean."""
        weights = self.weights
        rows = np.vstack([v.reshape(-1, len(weights)) for v in self.values.values()])[
            :, weights > 0
        ]
        weights = weights[weights > 0]
        mean = rows @ weights
        squares = (rows - mean[:, None]) ** 2
        quantiles = np.quantile(
            rows, list(QUANTILES.values()), axis=1, weights=weights, method="inverted_cdf"
        )
        columns = {
            "mean": mean,
            "sd": np.sqrt(squares @ weights),
            **dict(zip(QUANTILES, quantiles, strict=True)),
        }
        values = {name: value[None, ..., None] for name, value in self.values.items()}
        labelled = Draws(values, np.zeros(1, int), dims=self.model.dims, coords=self.model.coords)
        return tables.frame(labelled, columns | {"mcse": np.sqrt(squares @ weights**2)})

    def resample(self, draws: int | None = None, *, seed: Any = None) -> Fit:
        """Unweighted draws: by default as many as the effective size, and never more."""
        count = max(int(self.ess), 1) if draws is None else whole_number("draws", draws)
        if count > max(self.ess, 1):
            raise InputError(
                f"draws is at most the effective size, {self.ess:.0f}; more would repeat."
            )
        generator = np.random.default_rng(checked_seed(seed))
        # Systematic resampling adds the least noise.
        chosen = np.searchsorted(
            np.cumsum(self.weights), (np.arange(count) + generator.random()) / count
        )
        chosen = generator.permutation(chosen.clip(max=len(self.log_weights) - 1))
        values = {name: value[..., chosen] for name, value in self.values.items()}
        return Fit.of_independent(values, self.model, "resampled importance draws", self.problems)

    def sample(self, n: int | None = None, seed: Any = None) -> Fit:
        """The same as `resample`."""
        return self.resample(n, seed=seed)

    def predict(self, new: Any = None, **options: Any) -> Fit:
        """`Fit.predict` for resampled draws, always the same ones."""
        return self.resample(seed=0).predict(new, **options)

    def __repr__(self) -> str:
        head = f"{len(self.log_weights):,} weighted draws; ESS {self.ess:,.0f}, Pareto k {self.pareto_k:.2f}"
        verdict = " ".join(["NOT RELIABLE.", *self.problems]) if self.problems else "Reliable."
        return f"{head}\n{self.summary()}\n{verdict}"


def importance_sample(
    model: Model, proposal: Any = None, *, draws: int = 20_000, seed: Any = None
) -> Weighted:
    """Weighted independent draws. A `ConvergenceWarning` says if the weights are unreliable.

    Args:
        model: A model with continuous parameters.
        proposal: A NumPyro distribution over the flat unconstrained vector. By default it is a
            Student t with 4 degrees of freedom around the Laplace approximation.
        draws: How many to propose.
        seed: An int or a JAX key.

    Example:
        >>> import jbayes as jb
        >>> model = jb.Model(lambda p, data: -((p["x"] - 2) ** 2), {"x": jb.real()})
        >>> round(float(jb.importance_sample(model, seed=1).summary()["mean"].iloc[0]), 1)
        2.0
    """
    propose, elsewhere = _proposer(model := frozen(model), proposal)
    theta, log_weights = propose(whole_number("draws", draws, 100), key_data(checked_seed(seed)))
    result = Weighted(model, flat.natural(model, theta), log_weights, elsewhere)
    if result.problems:
        warnings.warn(" ".join(result.problems), ConvergenceWarning, stacklevel=2)
    return result


def rejection_sample(
    model: Model,
    proposal: Any = None,
    *,
    draws: int = 4000,
    log_bound: float | None = None,
    seed: Any = None,
) -> Fit:
    """Independent draws from the posterior by rejection. `Fit.acceptance_rate` gives the yield.

    Args:
        model: A model with continuous parameters.
        proposal: As for `importance_sample`. Its tails must be at least as heavy as the posterior's.
        draws: How many to accept.
        log_bound: A bound on log posterior − log proposal; a proposal that breaks it is an error.
            By default it is the largest value seen (Caffo et al. 2002), and the fit has not
            converged if the ratio looks unbounded.
        seed: An int or a JAX key.

    Example:
        >>> import jbayes as jb
        >>> model = jb.Model(lambda p, data: -((p["x"] - 2) ** 2), {"x": jb.real()})
        >>> jb.rejection_sample(model, draws=500, seed=1).draws["x"].shape
        (1, 500)
    """
    propose, elsewhere = _proposer(model := frozen(model), proposal)
    count, key = whole_number("draws", draws), key_data(checked_seed(seed))
    bound = -math.inf if log_bound is None else number_between("log_bound", log_bound, -math.inf)
    kept, scores, proposed = np.zeros((model.size, 0)), np.zeros(0), 0
    batch, generator, problems = (
        max(2**22 // (model.size + 60), 1000),
        np.random.default_rng(key),
        [],
    )
    while len(scores) < count:
        theta, log_weights = propose(batch, bits.derive(key, proposed))
        if log_bound is not None and log_weights.max() > bound + 1e-9:
            raise InputError(
                f"log_bound is too low: a proposal had the log ratio {log_weights.max():.6g}."
            )
        if (
            not proposed
            and log_bound is None
            and _tail_shape(np.exp(log_weights - log_weights.max())) > 0.2
        ):
            problems.append(
                "The ratio of posterior to proposal looks unbounded; use heavier tails."
            )
        # A proposal passes if its score exceeds the bound, so a bound that rises rejudges them all.
        bound, proposed = max(bound, log_weights.max()), proposed + batch
        kept, scores = (
            np.hstack([kept, theta]),
            np.append(scores, log_weights + generator.exponential(size=batch)),
        )
        kept, scores = kept[:, scores > bound], scores[scores > bound]
        if proposed * count > _MOST_PROPOSALS * (len(scores) + 3):
            raise InputError(
                f"Only {len(scores):,} of {proposed:,} proposals were accepted, which is too few for "
                f"{count:,} draws. Use a closer proposal, or jb.sample."
            )
    if elsewhere > bound + 1:
        problems.append(_MISSED_MODE)
    values = flat.natural(model, kept[:, :count])
    return Fit.of_independent(
        values, model, "draws by rejection", problems, len(scores) / proposed
    ).warned()


def _proposer(model: Model, proposal: Any) -> tuple[_Propose, float]:
    """Gives points and their log weights; and the largest log weight at the modes that a default
    proposal is not centred on."""
    flat.require_smooth(model, "Importance or rejection sampling")
    draw, elsewhere = _student(model) if proposal is None else (_given(model, proposal), -math.inf)

    def propose(count: int, key: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        theta, log_proposal = draw(count, key)
        log_weights = flat.in_batches(model, theta) - log_proposal
        if not np.isfinite(log_weights.max()):
            raise InputError("The posterior is zero at every proposal, or infinite at some.")
        return theta, log_weights

    return propose, elsewhere


def _student(model: Model) -> tuple[_Propose, float]:
    """Student's t around the Laplace approximation."""
    normal, half = at_highest_mode(model), (_DEGREES + model.size) / 2
    constant = math.lgamma(half) - math.lgamma(_DEGREES / 2)
    constant -= model.size / 2 * math.log(_DEGREES * math.pi)
    constant -= np.linalg.slogdet(normal.metric.factor)[1]

    def log_density(white: np.ndarray) -> np.ndarray:
        return constant - half * np.log1p((white**2).sum(0) / _DEGREES)

    def draw(count: int, key: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        generator = np.random.default_rng(bits.derive(key, 0))
        white = generator.normal(size=(model.size, count))
        white /= np.sqrt(generator.chisquare(_DEGREES, count) / _DEGREES)
        return normal.mean[:, None] + normal.metric.color(white), log_density(white)

    if not (others := normal.other_modes).size:
        return draw, -math.inf
    proposed = log_density(normal.metric.whiten(others - normal.mean[:, None]))
    return draw, float(np.max(flat.in_batches(model, others) - proposed))


def _given(model: Model, proposal: Any) -> _Propose:
    traced = traced_proposal(proposal, model.size)

    def draw(key: Any, *_: Any) -> Any:
        theta = traced.draw(key)
        return theta, traced.log_density(theta)

    mapped = DrawMap("proposal", draw, {"": np.zeros(1)}, None)
    return lambda count, key: mapped({"": np.zeros(count)}, key)


def _tail_shape(weights: np.ndarray) -> float:
    size = int(min(len(weights) / 5, 3 * math.sqrt(len(weights))))
    tail = np.sort(weights)[-size - 1 :]
    if tail[-1] - tail[0] < 1e-9 * tail[-1]:
        return -math.inf
    excess = tail[1:] - tail[0]
    return pareto_shape(excess) if excess[size // 4] > 0 else math.inf
