"""Simulation-based calibration (Talts et al. 2018; Modrák et al. 2023)."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import bdtrik, chdtrc

from jbayes.engine.datasets import split_data
from jbayes.engine.executing.chunk import OwnData
from jbayes.engine.settings import checked_seed, key_data
from jbayes.errors import ConvergenceWarning, InputError, known_names, listing, whole_number
from jbayes.inference.fits import Fits
from jbayes.inference.joint import joint_draws
from jbayes.inference.many import sample_many
from jbayes.inference.mapping import DrawMap
from jbayes.inference.prediction import part_of
from jbayes.model.model import Model
from jbayes.numerics import bits
from jbayes.numerics.records import Array, Tree, Values
from jbayes.results.draws import row_labels
from jbayes.samplers.protocol import Sampler

FALSE_ALARM = 0.002
# Each true value is ranked among this many draws, far fewer than a converged fit's ESS.
RANKED_DRAWS = 63
_BATCH = 500
_DEGREES = 4


@dataclass(frozen=True)
class Calibration:
    """The result of `calibrate`. If sampler and model are right, every rank is uniform."""

    # By quantity, each replicate's rank as a number in (0, 1).
    ranks: dict[str, np.ndarray]
    unconverged: int
    failed: int

    @property
    def p_values(self) -> dict[str, float]:
        """Neyman's smooth test, which sees shifts, wrong spreads, skews and wrong tails."""
        found = {}
        for name, ranks in self.ranks.items():
            means = np.polynomial.legendre.legvander(2 * ranks - 1, _DEGREES).mean(axis=0)[1:]
            statistic = len(ranks) * np.sum((2 * np.arange(1, _DEGREES + 1) + 1) * means**2)
            found[name] = float(chdtrc(_DEGREES, statistic))
        return found

    @property
    def problems(self) -> list[str]:
        found, count = [], len(next(iter(self.ranks.values()))) + self.failed
        if wrong := [n for n, p in self.p_values.items() if not p > FALSE_ALARM / len(self.ranks)]:
            found.append(
                f"The ranks of {listing(wrong)} are not uniform: the sampler, the log density, "
                "sample_prior and simulate do not all describe one model."
            )
        if self.failed > 0.01 * count:
            found.append(
                f"{self.failed:,} of {count:,} fits failed, so the rest are a biased sample."
            )
        return found

    @property
    def passed(self) -> bool:
        return not self.problems

    def plot(self, names: Any = None) -> Any:
        """Rank histograms, with the band in which 99% of bars should end. At most 12 are shown."""
        from matplotlib import pyplot

        names = (
            list(self.ranks)[:12] if names is None else [names] if isinstance(names, str) else names
        )
        known_names("names", names, self.ranks)
        columns, bins = min(len(names), 3), 16
        rows = math.ceil(len(names) / columns)
        figure = pyplot.figure(figsize=(3 * columns, 2.2 * rows + 0.3), layout="constrained")
        for place, name in enumerate(names, 1):
            axes, ranks = figure.add_subplot(rows, columns, place), self.ranks[name]
            axes.axhspan(*np.ceil(bdtrik([0.005, 0.995], len(ranks), 1 / bins)), color="0.85")
            axes.hist(ranks, bins, range=(0, 1), histtype="step", linewidth=1.5)
            axes.set_title(f"{name} (p = {self.p_values[name]:.2g})", parse_math=False)
            axes.set_xlabel("rank of the true value")
        return figure

    def __repr__(self) -> str:
        count, smallest = len(next(iter(self.ranks.values()))), min(self.p_values.values())
        counts = f"{count:,} replicates, {self.unconverged:,} unconverged, {self.failed:,} failed"
        verdict = "passed" if self.passed else "FAILED"
        head = f"Calibration {verdict} ({counts}; smallest p {smallest:.2g} of {len(self.ranks)})."
        return " ".join([head, *self.problems])


def calibrate(
    model: Model,
    sampler: Sampler | None = None,
    *,
    replicates: int = 1000,
    seed: Any = None,
    **settings: Any,
) -> Calibration:
    """Check a model and sampler by simulation-based calibration.

    Parameters are drawn from the prior, data from each, and each true value is ranked among its
    posterior's draws. The pointwise log likelihood, if given, is summed and ranked too: it catches
    a sampler that ignores the data. A correct sampler fails 1 time in 500.

    Args:
        model: A model with `sample_prior` and `simulate`, and a dict as its data.
        sampler: By default, what `sample` would choose.
        replicates: How many data sets to simulate. 1,000 detect a bias of about 0.2 sd.
        seed: An int or a JAX key.
        **settings: As for `sample_many`.

    Example:
        >>> import jbayes as jb
        >>> model = jb.Model(
        ...     None,
        ...     {"mu": jb.real()},
        ...     {"y": 0.0},
        ...     sample_prior=lambda key, data: {"mu": jb.random.normal(key)},
        ...     simulate=lambda key, p, data: {"y": p["mu"] + jb.random.normal(key)},
        ... )
        >>> def draw_mu(key, p, data):
        ...     return data["y"] / 2 + jb.random.normal(key) / 2**0.5
        >>> jb.calibrate(model, jb.Gibbs({"mu": draw_mu}), replicates=50, seed=1).passed
        True
    """
    part_of(model, "simulate")
    count, key = whole_number("replicates", replicates, 20), key_data(checked_seed(seed))
    truths, simulated = joint_draws(model, count, key)
    if not isinstance(model.data, dict):
        raise InputError("calibrate needs a dict as the model's data, to put simulated entries in.")
    known_names("simulate", simulated, model.data | model.observed())
    if transformed := set(simulated) - set(model.observed()):
        raise InputError(f"The model transforms {min(transformed)}; pass it as it is observed.")
    truths, generator = model.space.in_order(truths), np.random.default_rng(key)
    pieces, unconverged, failed = [], 0, 0
    for first in range(0, count, _BATCH):
        chosen = range(first, min(first + _BATCH, count))
        datasets = [model.data | {n: x[..., i] for n, x in simulated.items()} for i in chosen]
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            options: Any = {
                "keep": list(truths),
                "seed": bits.derive(key, 2**31 + first),
            } | settings
            fits = sample_many(model, datasets, sampler, **options)
        ran = np.array([v.has_draws for v in fits.raw_verdicts])
        unconverged, failed = unconverged + (ran & ~fits.converged).sum(), failed + (~ran).sum()
        values = _with_truth_first(
            fits, {n: x[..., first : chosen.stop] for n, x in truths.items()}
        )
        if model.log_likelihood is not None:
            values["log likelihood"] = _log_likelihoods(model, fits, values)
        pieces.append({name: _ranks(x[..., ran], generator) for name, x in values.items()})
    ranks: dict[str, np.ndarray] = {}
    for name, first_piece in pieces[0].items():
        joined = np.concatenate([piece[name] for piece in pieces], axis=-1)
        labels = row_labels(name, first_piece.shape[:-1], model.dims, model.coords)
        ranks |= dict(zip(labels, joined.reshape(len(labels), -1), strict=True))
    if failed == count:
        raise InputError(f"Every fit failed. The first: {' '.join(fits.problems[0])}")
    return Calibration(ranks, int(unconverged), int(failed))


def _with_truth_first(fits: Fits, truths: Values) -> dict[str, np.ndarray]:
    """For each parameter (*shape, 1 + RANKED_DRAWS, data set): draws spread over time and chains."""
    chains, length = fits.draws[next(iter(truths))].shape[1:3]
    count = min(RANKED_DRAWS, length * chains)
    chain, draw = np.divmod(np.linspace(0, length * chains - 1, count).astype(int), length)
    return {
        name: np.concatenate(
            [truth[..., None, :], np.moveaxis(fits.draws[name][:, chain, draw], (1, 0), (-2, -1))],
            -2,
        )
        for name, truth in truths.items()
    }


def _log_likelihoods(model: Model, fits: Fits, values: Values) -> np.ndarray:
    log_likelihood = part_of(model, "log_likelihood")
    shared, own = split_data([fit.model.data for fit in fits if fit.model])
    # Each data set travels with its draws, under names that no parameter can have.
    both = {**values, **{f"/{i}": np.moveaxis(leaf, 0, -1) for i, leaf in enumerate(own)}}

    def total(key: Array, one: Values, shared: Tree) -> Array:
        data = OwnData.filled(shared, [one[f"/{i}"] for i in range(len(own))])
        return jax.vmap(lambda p: jnp.sum(log_likelihood(p, data)), -1)({n: one[n] for n in values})

    return DrawMap("log_likelihood", total, both, shared)(both)


def _ranks(values: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Ties are broken at random, which keeps the ranks of a discrete parameter uniform."""
    below, equal = (
        (compare(values, values[..., :1, :])).sum(-2) for compare in (np.less, np.equal)
    )
    return (below + generator.random(below.shape) * equal) / values.shape[-2]
