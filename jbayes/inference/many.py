"""`sample_many`: one model, many data sets, one compilation."""

import dataclasses
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from jbayes.engine.plan import Plan
from jbayes.errors import ConvergenceWarning, InputError, listing
from jbayes.inference import outcome as outcomes
from jbayes.inference import printing
from jbayes.inference.fit import Fit
from jbayes.inference.launch import Options, run_to_the_end
from jbayes.inference.outcome import Outcome
from jbayes.model.data import as_arrays
from jbayes.model.freezing import SharingCode
from jbayes.model.model import Model
from jbayes.numerics.records import Tree
from jbayes.results import tables
from jbayes.results.draws import for_users
from jbayes.samplers.protocol import Sampler

if TYPE_CHECKING:
    import pandas as pd


class Fits:
    """The fits of many data sets. `fits[i]` is the `Fit` of one."""

    def __init__(self, outcome: Outcome, models: Sequence[Model]) -> None:
        self.outcome, self._models = outcome, models

    @property
    def draws(self) -> dict[str, np.ndarray]:
        """Arrays (data set, chain, draw, *shape). A data set that could not start has NaN."""
        return {name: for_users(array) for name, array in self.outcome.draws.values.items()}

    @property
    def converged(self) -> np.ndarray:
        return np.array([verdict.converged for verdict in self.outcome.verdicts])

    @property
    def problems(self) -> list[list[str]]:
        """For each data set, what is wrong and what to try."""
        return [list(verdict.failures.values()) for verdict in self.outcome.verdicts]

    @property
    def seed(self) -> Any:
        return self.outcome.about["seed"]

    def summary(self) -> "pd.DataFrame":
        """The columns of `Fit.summary` and `converged`, indexed by data set and parameter."""
        draws = self.outcome.draws
        verdicts = np.repeat(self.converged, len(draws.labels))
        return tables.frame(draws, tables.summary(draws) | {"converged": verdicts}, by_dataset=True)

    def extend(self, draws: int, *, progress: bool | None = None) -> "Fits":
        """New fits with `draws` more draws a chain."""
        return Fits(outcomes.extend(self.outcome, draws, progress), self._models).warned()

    def warned(self) -> Self:
        if not self.converged.all():
            warnings.warn(self._verdict(), ConvergenceWarning, stacklevel=3)
        return self

    def __len__(self) -> int:
        return len(self.outcome.verdicts)

    def __getitem__(self, index: int) -> Fit:
        index, whole = range(len(self))[index], self.outcome
        tuning = {name: value[index : index + 1] for name, value in whole.tuning.items()}
        model = self._models[index]
        draws = dataclasses.replace(whole.draws.dataset(index), coords=model.coords)
        return Fit(Outcome(draws, [whole.verdicts[index]], whole.about, tuning), model)

    def __iter__(self) -> Iterator[Fit]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"{len(self):,} data sets; {printing.origin(self.outcome, 0)[0]}\n{self._verdict()}"

    def _verdict(self) -> str:
        bad = np.flatnonzero(~self.converged)
        if not len(bad):
            return "All have converged."
        return (
            f"{len(bad):,} of {len(self):,} data sets have NOT CONVERGED: {listing(bad)}. "
            f"The first: {' '.join(self.problems[bad[0]])}"
        )


def sample_many(
    model: Model,
    datasets: Sequence[Tree] | None = None,
    sampler: Sampler | None = None,
    *,
    stacked: Tree = None,
    seed: Any = None,
    chains: int | None = None,
    warmup: int | None = None,
    draws: int | None = None,
    thin: int | None = None,
    init: Any = None,
    keep: Sequence[str] | None = None,
    keep_warmup: bool = False,
    target_ess: float | None = None,
    max_time: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    device: Any = None,
    dtype: Any = None,
    progress: bool | None = None,
) -> Fits:
    """Fit one model to many data sets of the same shapes, vectorised over data sets and chains.

    Each data set has its own starts, tuning and verdict; all get the same number of draws. One that
    cannot be fitted is reported, and does not spoil the others. The settings are those of `sample`.

    Args:
        model: A `Model`.
        datasets: A list of values for `model.with_data`.
        sampler: As for `sample`.
        stacked: In place of `datasets`, one such value whose arrays have a leading axis of data sets.
    """
    plan = Plan.checked(seed, chains, warmup, draws, thin, keep_warmup, target_ess, max_time, dtype)
    if not isinstance(model, Model):
        raise InputError(f"model must be a jb.Model, not {type(model).__name__}.")
    built = [_attempt(model, data) for data in _listed(datasets, stacked)]
    models, refused = stand_in(built)
    options = Options(init, keep, device, progress, checkpoint, seed is not None)
    kept = SharingCode(models)
    outcome = run_to_the_end([kept.first, *models[1:]], sampler, plan, options, refused)
    return Fits(outcome, kept).warned()


def stand_in(built: Sequence[Model | InputError]) -> tuple[list[Model], dict[int, str]]:
    """Models, with a good one in the place of each that was refused; and why each was."""
    refused = {i: str(item) for i, item in enumerate(built) if isinstance(item, InputError)}
    good = next((item for item in built if isinstance(item, Model)), None)
    if good is None:
        raise InputError(f"No data set can be fitted. The first: {refused[0]}")
    return [item if isinstance(item, Model) else good for item in built], refused


def _attempt(model: Model, data: Tree) -> Model | InputError:
    try:
        return model.with_data(data)
    except InputError as error:
        return error


def _listed(datasets: Sequence[Tree] | None, stacked: Tree) -> Sequence[Tree]:
    if (datasets is None) == (stacked is None):
        raise InputError("Give either datasets, a list of data, or stacked, but not both.")
    if datasets is not None:
        if not isinstance(datasets, list | tuple) or not datasets:
            raise InputError(
                "datasets must be a list of data. For arrays with a leading axis, use stacked=."
            )
        return datasets
    leaves, structure = jax.tree.flatten(jax.tree.map(np.asarray, as_arrays(stacked, "stacked")))
    lengths = {leaf.shape[:1] for leaf in leaves}
    if len(lengths) != 1 or lengths <= {(), (0,)}:
        raise InputError("Every array in stacked needs a leading axis of data sets, of one length.")
    return [structure.unflatten([leaf[i, ...] for leaf in leaves]) for i in range(len(leaves[0]))]
