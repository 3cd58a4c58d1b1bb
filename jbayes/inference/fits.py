"""`Fits`: the draws from the posteriors of many data sets."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from jbayes.engine.settings import Seed
from jbayes.errors import InputError, listing, warn_unconverged
from jbayes.inference import outcome as outcomes
from jbayes.inference.fit import Fit
from jbayes.inference.outcome import Outcome, Part
from jbayes.model.model import Model
from jbayes.results import tables
from jbayes.results.diagnostics import Columns
from jbayes.results.draws import Draws, for_users

if TYPE_CHECKING:
    import pandas as pd


class Fits:
    """The fits of many data sets, from `jb.sample_many`. `fits[i]` is the `Fit` of one.

    Example:
        >>> import jbayes as jb
        >>> def log_density(p, data):
        ...     return -((data["y"] - p["mu"]) ** 2).sum() / 2
        >>> model = jb.Model(log_density, {"mu": jb.real()}, {"y": [0.0, 0.0]})
        >>> fits = jb.sample_many(model, stacked={"y": [[0.5, 1.5], [2.0, 4.0]]}, seed=1)
        >>> fits.converged.tolist(), fits.summary().index.tolist()
        ([True, True], [(0, 'mu'), (1, 'mu')])
    """

    def __init__(self, parts: Sequence[Part], models: Sequence[Model]) -> None:
        self._parts, self._models = parts, models
        # Each data set's part, and its place there.
        self._where = np.empty((len(models), 2), int)
        for number, (places, _) in enumerate(parts):
            self._where[places] = np.column_stack(
                [np.full(len(places), number), range(len(places))]
            )
        self.raw_verdicts = [parts[p].outcome.verdicts[i] for p, i in self._where.tolist()]

    @property
    def draws(self) -> dict[str, np.ndarray]:
        """Arrays (data set, chain, draw, *shape). Draws that a data set lacks are NaN."""
        return {name: for_users(array) for name, array in self.raw.values.items()}

    @functools.cached_property
    def raw(self) -> Draws:
        """The stored draws alone, in the library's own layout."""
        first = self._outcome(0).draws
        ours = {name: first.shapes[name] for name in first.values}
        for places, outcome in self._parts:
            theirs = {name: outcome.draws.shapes[name] for name in outcome.draws.values}
            if differ := [n for n in theirs | ours if theirs.get(n) != ours.get(n)]:
                one, other = (x.get(differ[0], "none") for x in (ours, theirs))
                raise InputError(
                    f"The draws do not make one array: {differ[0]} has the shape {one} in data set 0 "
                    f"and {other} in data set {places[0]}. Use fits[i].draws."
                )
        return Draws({name: self._joined(name) for name in first.values}, first.groups)

    @property
    def converged(self) -> np.ndarray:
        """Whether each data set passed every check, as (data set,)."""
        return np.array([verdict.converged for verdict in self.raw_verdicts])

    @property
    def problems(self) -> list[list[str]]:
        """For each data set, what is wrong and what to try."""
        return [list(verdict.failures.values()) for verdict in self.raw_verdicts]

    @property
    def seed(self) -> Seed:
        """Pass it to `sample_many` to repeat the run."""
        return self._outcome(0).about["seed"]

    def summary(self) -> "pd.DataFrame":
        """The columns of `Fit.summary` and `converged`, indexed by data set and parameter."""
        import pandas as pd

        labels, columns = self.raw_summary()
        datasets = np.repeat(np.arange(len(self)), [len(own) for own in labels])
        levels = [datasets, [label for own in labels for label in own]]
        index = pd.MultiIndex.from_arrays(levels, names=["dataset", "parameter"])
        return pd.DataFrame(columns | {"converged": self.converged[datasets]}, index)

    def raw_summary(self) -> tuple[list[list[str]], Columns]:
        """Each data set's row labels, and the summary's columns with one data set's rows after another's."""
        known: dict[tuple[int, int], list[str]] = {}
        labels = []
        for (part, _), model in zip(self._where.tolist(), self._models, strict=True):
            if (part, id(model.coords)) not in known:
                draws = dataclasses.replace(self._parts[part].outcome.draws, coords=model.coords)
                known[part, id(model.coords)] = draws.labels
            labels.append(known[part, id(model.coords)])
        found = [tables.summary(part.outcome.draws) for part in self._parts]
        owners = [
            p.places.repeat(x["mean"].shape[1]) for p, x in zip(self._parts, found, strict=True)
        ]
        order = np.argsort(np.concatenate(owners), kind="stable")
        return labels, {n: np.concatenate([x[n].ravel() for x in found])[order] for n in found[0]}

    def extend(self, draws: int, *, progress: bool | None = None) -> "Fits":
        """New fits with `draws` more draws per chain."""
        return Fits(outcomes.extend(self._outcome(0), draws, progress), self._models).warned()

    def warned(self) -> Self:
        if not self.converged.all():
            warn_unconverged(self._verdict())
        return self

    def __len__(self) -> int:
        return len(self._models)

    def __getitem__(self, index: int) -> Fit:
        if isinstance(index, slice):
            raise InputError("Fits are taken one at a time. For several, use list(fits)[i:j].")
        whole, model, place = self._outcome(index), self._models[index], self._where[index, 1]
        tuning = {name: value[place : place + 1] for name, value in whole.tuning.items()}
        draws = dataclasses.replace(whole.draws.dataset(place), coords=model.coords)
        about = whole.about | {"remarks": model.remarks}
        return Fit(Outcome(draws, [whole.verdicts[place]], about, tuning), model)

    def __iter__(self) -> Iterator[Fit]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        drawn = [outcome for _, outcome in self._parts if outcome.draws.iterations]

        def span(numbers: list[int]) -> str:
            return " to ".join(f"{n:,}" for n in sorted({min(numbers), max(numbers)}))

        samplers = listing(dict.fromkeys(outcome.about["sampler"] for outcome in drawn))
        lengths = span([outcome.draws.length for outcome in drawn])
        thin, warmup = (span([each.about[name] for each in drawn]) for name in ("thin", "warmup"))
        return (
            f"{len(self):,} data sets; {samplers}: {drawn[0].draws.chains:,} chains × {lengths} draws"
            f"{f', one in {thin} iterations' * (thin != '1')}, after {warmup} of warm-up\n"
            f"{self._verdict()}"
        )

    def _outcome(self, index: int) -> Outcome:
        return self._parts[self._where[index, 0]].outcome

    def _joined(self, name: str) -> np.ndarray:
        arrays = [outcome.draws.values[name] for _, outcome in self._parts]
        length = max(
            a.shape[-2]
            for a, p in zip(arrays, self._parts, strict=True)
            if p.outcome.draws.iterations
        )
        shape, dtype = arrays[0].shape, np.result_type(*arrays)
        filler = np.nan if dtype.kind == "f" else 0
        whole = np.full((len(self), *shape[1:-2], length, shape[-1]), filler, dtype)
        for (places, _), array in zip(self._parts, arrays, strict=True):
            whole[places, ..., : array.shape[-2], :] = array[..., :length, :]
        return whole

    def _verdict(self) -> str:
        bad = np.flatnonzero(~self.converged)
        if not len(bad):
            return "All have converged."
        return (
            f"{len(bad):,} of {len(self):,} data sets have NOT CONVERGED: {listing(bad)}. "
            f"The first: {' '.join(self.problems[bad[0]])}"
        )
