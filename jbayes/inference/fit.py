"""`Fit`: the draws from one posterior, and what can be done with them."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jbayes.errors import ConvergenceWarning, InputError, known_names, listing
from jbayes.inference import outcome as outcomes
from jbayes.inference import printing, storage
from jbayes.inference.outcome import Outcome
from jbayes.model.labels import check_labels, labels_of
from jbayes.model.model import Model
from jbayes.model.space import check_name
from jbayes.results import netcdf, tables, verdict
from jbayes.results.draws import Draws, for_users, from_users
from jbayes.samplers.protocol import Sampler

if TYPE_CHECKING:
    import pandas as pd


class Fit:
    """Posterior draws with their diagnostics. `jb.sample`, `jb.load` and `from_draws` make one."""

    def __init__(self, outcome: Outcome, model: Model | None = None) -> None:
        self._outcome, self._draws, self.model = outcome, outcome.draws, model

    @classmethod
    def from_draws(
        cls,
        draws: Mapping[str, Any],
        *,
        groups: Sequence[Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, Any] | None = None,
        model: Model | None = None,
    ) -> "Fit":
        """A fit for draws made any other way.

        Args:
            draws: Arrays of shape (chain, draw, ...), by name.
            groups: A label for each chain; those with the same label shared a starting point.
            dims: As for `Model`.
            coords: As for `Model`.
            model: The model of the draws, for predictions and the like.
        """
        if not isinstance(draws, Mapping) or not draws:
            raise InputError("draws must be a dict of arrays of shape (chain, draw, ...).")
        values = {name: from_users(f"draws[{name!r}]", array) for name, array in draws.items()}
        for name in values:
            check_name("draws", name)
        if len(sizes := {(a.shape[-1], a.shape[-2]) for a in values.values()}) > 1:
            raise InputError(f"draws must all have the same (chain, draw), not {listing(sizes)}.")
        chains = sizes.pop()[0]
        if groups is not None and np.shape(groups) != (chains,):
            raise InputError(f"groups needs one label for each of the {chains} chains.")
        own_dims, own_coords = labels_of(dims, coords)
        if model is not None:
            own_dims = {n: d for n, d in model.dims.items() if n in values} | own_dims
            own_coords = model.coords | own_coords
        plain = Draws(
            values,
            np.arange(chains) if groups is None else np.unique(groups, return_inverse=True)[1],
            continuous=tuple(name for name, a in values.items() if a.dtype.kind == "f"),
            dims=own_dims,
            coords=own_coords,
            tail_index=model.tail_index if model else {},
        )
        check_labels(plain.shapes, own_dims, own_coords)
        return cls(Outcome(plain, verdict.judge(plain)), model).warned()

    @property
    def draws(self) -> dict[str, np.ndarray]:
        """Read-only arrays (chain, draw, *shape) on the natural scale."""
        return _Named(self._draws.values, self._draws.running)

    @property
    def warmup_draws(self) -> dict[str, np.ndarray]:
        """Every warm-up iteration, if the run had `keep_warmup=True`."""
        return {name: for_users(array)[0] for name, array in self._draws.warmup.items()}

    @property
    def stats(self) -> dict[str, np.ndarray]:
        """What the sampler knows of each draw: `lp` (unconstrained scale) and `diverging`."""
        return {name: for_users(array)[0] for name, array in self._draws.stats.items()}

    @property
    def converged(self) -> bool:
        """Whether the draws passed every check in docs/diagnostics.md."""
        return self._outcome.verdicts[0].converged

    @property
    def problems(self) -> list[str]:
        """What is wrong and what to try. It is empty if the fit has converged."""
        return list(self._outcome.verdicts[0].failures.values())

    @property
    def notes(self) -> list[str]:
        """Things to know that do not invalidate the draws, such as restarts and NaN proposals."""
        return list(self._outcome.verdicts[0].notes)

    @property
    def acceptance_rate(self) -> float:
        """The mean acceptance probability; for Gibbs, over the blocks that are not exact draws."""
        if not self._draws.iterations:
            return float("nan")
        return float(np.mean(list(self.acceptance_by_block.values()) or 1.0))

    @property
    def acceptance_by_block(self) -> dict[str, float]:
        return {
            name.partition(" ")[2] or "all": float(total.mean()) / self._draws.iterations
            for name, total in self._draws.counts.items()
            if name.startswith("acceptance")
        }

    @property
    def divergences(self) -> int:
        """Divergent transitions after warm-up."""
        return int(np.sum(self._draws.counts.get("divergences", 0)))

    @property
    def evaluations(self) -> int:
        """Gradients that HMC or NUTS took after warm-up, over all chains."""
        return int(np.sum(self._draws.counts.get("evaluations", 0)))

    @property
    def tuning(self) -> dict[str, Any]:
        """What warm-up learnt, such as `covariance` and `step_size`, on the unconstrained scale."""
        return {name: value[0] for name, value in self._outcome.tuning.items()}

    @property
    def info(self) -> dict[str, Any]:
        """How the draws were made: sampler, seed, chains, warm-up, device, seconds and so on."""
        return {"chains": self._draws.chains, "draws": self._draws.length, **self._outcome.about}

    @property
    def seed(self) -> Any:
        """Pass it to `sample` to repeat the run."""
        return self._outcome.about.get("seed")

    def summary(self, names: str | Sequence[str] | None = None) -> "pd.DataFrame":
        """A row for each scalar. A moment that does not exist is NaN; see docs/diagnostics.md."""
        return self._table(tables.summary, names)

    def diagnostics(self, names: str | Sequence[str] | None = None) -> "pd.DataFrame":
        """Each statistic behind `converged`, beside its limit."""
        return self._table(tables.convergence, names)

    def hpd(self, prob: float = 0.95, names: str | Sequence[str] | None = None) -> "pd.DataFrame":
        """The shortest interval that holds `prob` of each scalar's draws."""
        return self._table(lambda draws: tables.hpd(draws, prob), names)

    def to_arviz(self) -> Any:
        """An `InferenceData` under ArviZ 0.x and a `DataTree` under 1.x."""
        return netcdf.to_arviz(netcdf.to_groups(self._draws))

    def extend(self, draws: int, *, progress: bool | None = None) -> "Fit":
        """A new fit with `draws` more draws a chain: the very ones that a longer run would make."""
        if self._outcome.job is None:
            raise InputError(
                "Only a run of jb.sample can be extended, and a loaded one needs its code back: "
                "jb.load(path, model=model, sampler=sampler)."
            )
        return Fit(outcomes.extend(self._outcome, draws, progress), self.model).warned()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF file that `jb.load` and ArviZ open. It holds no code."""
        storage.save(path, self._outcome)

    def warned(self) -> Self:
        """Issue a `ConvergenceWarning` if the fit has not converged."""
        if not self.converged:
            message = " ".join(["The fit has not converged.", *self.problems])
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return self

    def __repr__(self) -> str:
        return printing.report(self._outcome, self.acceptance_rate)

    def _table(self, columns: Any, names: str | Sequence[str] | None) -> "pd.DataFrame":
        draws = self._draws
        if names is not None:
            names = [names] if isinstance(names, str) else list(names)
            known_names("names", names, draws.shapes)
            draws = draws.only(names)
        return tables.frame(draws, columns(draws))


def load(
    path: str | os.PathLike[str], model: Model | None = None, sampler: Sampler | None = None
) -> Fit:
    """Open a saved fit.

    Its draws and diagnostics need nothing else. To predict, pass the model; to extend the run, pass
    the sampler too, if one was given. Each must match the fingerprint in the file.
    """
    return Fit(storage.load(path, model, sampler), model).warned()


class _Named(dict[str, np.ndarray]):
    """A dict that says why a name is missing."""

    def __init__(self, stored: Mapping[str, np.ndarray], unstored: Mapping[str, Any]):
        super().__init__({name: for_users(array)[0] for name, array in stored.items()})
        self._unstored = list(unstored)

    def __missing__(self, name: str) -> np.ndarray:
        if name in self._unstored:
            raise KeyError(
                f"{name} has running summaries only; name it in keep to store its draws."
            )
        raise KeyError(f"{name}; the fit has {listing(self)}.")
