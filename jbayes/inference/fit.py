"""`Fit`: the draws from one posterior, and what can be done with them."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from jbayes.engine.settings import Seed, checked_seed
from jbayes.errors import InputError, known_names, listing, warn_unconverged, whole_number
from jbayes.inference import likelihood, mapping, prediction, printing, storage
from jbayes.inference import outcome as outcomes
from jbayes.inference.fit_arviz import WithArviz
from jbayes.inference.fit_plots import WithPlots
from jbayes.inference.fit_run import WithRun
from jbayes.inference.likelihood import DIC
from jbayes.inference.mapping import Estimate
from jbayes.inference.means import WithMeans
from jbayes.inference.outcome import Outcome
from jbayes.inference.posterior import Posterior
from jbayes.inference.prediction import Names, NewData, OfDraw
from jbayes.model.freezing import frozen
from jbayes.model.labels import check_labels, labels_of
from jbayes.model.model import Model, require_model
from jbayes.model.space import check_name
from jbayes.numerics.shapes import ChainDraws
from jbayes.results import tables, verdict
from jbayes.results.advice import SENTENCES
from jbayes.results.draws import Draws, for_users, from_users
from jbayes.results.verdict import Verdict
from jbayes.samplers.protocol import Sampler

if TYPE_CHECKING:
    import pandas as pd


class Fit(WithRun, WithMeans, WithArviz, WithPlots, Posterior):
    """Posterior draws with their diagnostics. `jb.sample`, `jb.load` and `from_draws` make one.

    Where a method takes `names`, that is a quantity's name or a list of them; by default all.

    Example:
        >>> import jbayes as jb
        >>> fit = jb.sample(jb.models.dose_response(jb.datasets.beetles()), seed=1)
        >>> fit.converged, fit.summary().index.tolist()
        (True, ['mu', 'sigma', 'm1'])
    """

    def __init__(self, outcome: Outcome, model: Model | None = None) -> None:
        self._outcome, self._draws, self.model = outcome, outcome.draws, model

    @classmethod
    def from_draws(
        cls,
        draws: Mapping[str, ArrayLike],
        *,
        groups: ArrayLike | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, ArrayLike] | None = None,
        model: Model | None = None,
    ) -> "Fit":
        """A fit of draws from any other sampler, under the same convergence checks.

        Args:
            draws: Arrays (chain, draw, *shape), by name.
            groups: Labels (chain,) for nested R-hat. Chains with one label shared a starting point.
            dims: As for `Model`.
            coords: As for `Model`.
            model: The model of the draws, for predictions and the like.

        Example:
            >>> import jbayes as jb, numpy as np
            >>> beta = np.random.default_rng(0).normal(size=(4, 1000, 2))
            >>> jb.Fit.from_draws({"beta": beta}).summary().index.tolist()
            ['beta[0]', 'beta[1]']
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
            circular=model.circular_ranges if model else {},
        )
        check_labels(plain.shapes, own_dims, own_coords)
        return cls(Outcome(plain, verdict.judge(plain)), model and frozen(model)).warned()

    @classmethod
    def of_independent(
        cls,
        values: Mapping[str, np.ndarray],
        model: Model,
        source: str,
        problems: Sequence[str] = (),
        acceptance: float | None = None,
    ) -> "Fit":
        """One chain of independent draws, which need no convergence checks. `values` are (*shape, draw)."""
        draws = Draws(
            {name: array[None, ..., None] for name, array in values.items()},
            np.zeros(1, int),
            counts={} if acceptance is None else {"acceptance": np.full((1, 1), acceptance)},
            iterations=int(acceptance is not None),
            dims={name: dims for name, dims in model.dims.items() if name in values},
            coords=model.coords,
            tail_index=model.tail_index,
            circular=model.circular_ranges,
        )
        judged = Verdict({str(i): problem for i, problem in enumerate(problems)}, ess=draws.length)
        return cls(Outcome(draws, [judged], {"source": f"{draws.length:,} {source}"}), model)

    @property
    def raw(self) -> Draws:
        """The draws in the library's own layout, which may change between versions."""
        return self._draws

    @property
    def raw_verdict(self) -> Verdict:
        """The result of each check in the library's own layout, which may change between versions."""
        return self._outcome.verdicts[0]

    @property
    def draws(self) -> dict[str, ChainDraws]:
        """Read-only arrays (chain, draw, *shape) on the natural scale."""
        return _Named(self._draws.values, self._draws.running)

    @property
    def converged(self) -> bool:
        """Whether the draws passed every check in docs/diagnostics.md."""
        return self.raw_verdict.converged

    @property
    def problems(self) -> list[str]:
        """What is wrong and what to try. It is empty if the fit has converged."""
        return list(self.raw_verdict.failures.values())

    @property
    def notes(self) -> list[str]:
        """Things to know that do not invalidate the draws, such as restarts and NaN proposals."""
        return list(self.raw_verdict.notes)

    def summary(self, names: Names = None) -> "pd.DataFrame":
        """The mean, sd, quantiles, MCSE, bulk and tail ESS and split R-hat, in a row for each scalar.

        ESS and R-hat are rank-normalised (Vehtari et al. 2021). A moment that does not exist is
        NaN; see docs/diagnostics.md.

        Example:
            >>> import jbayes as jb, numpy as np
            >>> fit = jb.Fit.from_draws({"x": np.random.default_rng(0).normal(size=(4, 1000))})
            >>> fit.summary().columns.tolist()
            ['mean', 'sd', 'q2.5', 'q50', 'q97.5', 'mcse', 'ess_bulk', 'ess_tail', 'r_hat']
        """
        return self._table(tables.summary, names)

    def diagnostics(self, names: Names = None) -> "pd.DataFrame":
        """Each statistic behind `converged`, beside its limit.

        Example:
            >>> import jbayes as jb, numpy as np
            >>> fit = jb.Fit.from_draws({"x": np.random.default_rng(0).normal(size=(4, 1000))})
            >>> row = fit.diagnostics().loc["x"]
            >>> bool(row["r_hat_nested"] < row["r_hat_nested_limit"])
            True
        """
        return self._table(tables.convergence, names)

    def hpd(self, prob: float = 0.95, names: Names = None) -> "pd.DataFrame":
        """Highest posterior density intervals: the shortest that holds `prob` of each scalar's draws.

        Example:
            >>> import jbayes as jb, numpy as np
            >>> fit = jb.Fit.from_draws({"x": np.random.default_rng(0).normal(size=(4, 1000))})
            >>> fit.hpd(0.95).round().loc["x"].to_dict()
            {'lower': -2.0, 'upper': 2.0}
        """
        return self._table(lambda draws: tables.hpd(draws, prob), names)

    def derive(self, function: OfDraw, name: str = "value") -> "Fit":
        """A fit of functions of the draws, with their own summary and diagnostics.

        `function(p)` or `function(p, data)` is pure JAX for one draw. It returns a dict of
        quantities, or a single one that is called `name`.

        Example:
            >>> import jbayes as jb, numpy as np
            >>> fit = jb.Fit.from_draws({"x": np.random.default_rng(0).normal(size=(4, 1000))})
            >>> fit.derive(lambda p: p["x"] ** 2, "square").draws["square"].shape
            (4, 1000)
        """
        mapped = mapping.of_draw("function", function, name)
        values = mapping.over_draws("function", mapped, self._draws, self._data)[0]
        return self._offspring(values, "functions of the draws", judged=True)

    def probability(self, event: OfDraw) -> Estimate:
        """The posterior probability that `event(p)` or `event(p, data)` is true, with its MCSE.

        Example:
            >>> import jbayes as jb, numpy as np
            >>> fit = jb.Fit.from_draws({"x": np.random.default_rng(0).normal(size=(4, 1000))})
            >>> round(float(fit.probability(lambda p: p["x"] > 0)), 1)
            0.5
        """
        return prediction.average(self.warned()._draws, self._data, event, event=True)

    def average(self, function: OfDraw) -> Estimate:
        """The posterior mean of `function(p)` or `function(p, data)`, with its MCSE.

        Given a conditional probability, density or mean, this is its Rao–Blackwell estimate.

        Example:
            >>> import jbayes as jb, numpy as np
            >>> fit = jb.Fit.from_draws({"x": np.random.default_rng(0).normal(size=(4, 1000))})
            >>> round(float(fit.average(lambda p: p["x"] ** 2)), 1)
            1.0
        """
        return prediction.average(self.warned()._draws, self._data, function)

    @property
    def log_evidence(self) -> Estimate:
        """The log marginal likelihood with its standard error, as from `jb.evidence`."""
        from jbayes.inference.evidence import evidence

        return evidence(self)

    def sample(self, n: int | None = None, seed: Seed = None) -> "Fit":
        """`n` stored draws, chosen without replacement. `n` is at most the ESS, which is the default."""
        values, most = mapping.flattened(self._draws), self._draws.chains * self._draws.length
        most = max(int(np.fmin(self.raw_verdict.ess, most)), 1)
        if (count := most if n is None else whole_number("n", n)) > most:
            raise InputError(f"n is at most the effective size, {most:,}. Raise target_ess.")
        generator = np.random.default_rng(checked_seed(seed))
        chosen = generator.choice(self._draws.chains * self._draws.length, count, replace=False)
        values = {name: array[..., chosen] for name, array in values.items()}
        labels: Any = self.model or self._draws
        fit = Fit.of_independent(values, labels, "draws chosen from a fit", self.problems)
        return Fit(fit._outcome, self.model).warned()

    def predict(
        self,
        new: "NewData | None" = None,
        *,
        of: str = "record",
        groups: str | Sequence[str] = "given",
        redraw: Names = None,
        seed: Seed = 0,
    ) -> "Fit":
        """Posterior predictive draws, for the model's data or for `new`, as a `Fit`.

        They are (chain, draw, *shape). If they would exceed 33 million numbers, the posterior's
        draws are evenly thinned first.

        Args:
            new: A dict of the entries of `data` that differ; for a built-in model, a table of rows;
                for a NumPyro model, a dict of its arguments or sites.
            of: With a formula: a new "record", its "mean", or its linear predictor, "link".
            groups: With a formula: "given", the groups that the rows name; "population", over all
                groups; "typical", with random effects of 0; or a list of the terms that are given.
            redraw: Sites of a NumPyro model to draw afresh, such as the effects of new groups.
            seed: An int or a JAX key.

        Example:
            >>> import jbayes as jb
            >>> fit = jb.sample(jb.models.dose_response(jb.datasets.beetles()), seed=1)
            >>> fit.predict({"dose": [1.7, 1.8], "exposed": [50, 50]}).draws["killed"].shape[2:]
            (2,)
        """
        values, *labels = prediction.predict_as(
            self._draws, self.model, new, seed, redraw, of, groups
        )
        source = "posterior predictive draws" if of == "record" else f"draws of the {of}"
        return self._offspring(values, source, False, *labels)

    def predictive_density(
        self, new: NewData, *, redraw: Names = None, var_name: Names = None
    ) -> Estimate:
        """The posterior predictive density of each observation in `new`, with its MCSE.

        `redraw` is as for `predict`, and `var_name` as for `loo`.
        """
        return likelihood.predictive_density(
            self.warned()._draws, self.model, new, redraw, var_name
        )

    def dic(self, *, var_name: Names = None) -> DIC:
        """The deviance information criterion (Spiegelhalter et al. 2002), as (dic, mean_deviance, p_d).

        The effective number of parameters, `p_d`, is half the posterior variance of the deviance.
        `var_name` is as for `loo`.
        """
        return likelihood.dic(self.warned()._draws, self.model, var_name)

    def extend(self, draws: int, *, progress: bool | None = None) -> "Fit":
        """A new fit with `draws` more draws per chain: exactly those that a longer run would make.

        Example:
            >>> import jbayes as jb
            >>> fit = jb.sample(jb.models.dose_response(jb.datasets.beetles()), seed=1)
            >>> fit.extend(100).info["draws"] - fit.info["draws"]
            100
        """
        if self._outcome.job is None:
            raise InputError(
                "Only a run of jb.sample can be extended, and a loaded one needs its model: "
                "jb.load(path, model=model, sampler=sampler). For one of many, use fits.extend."
            )
        (part,) = outcomes.extend(self._outcome, draws, progress)
        return Fit(part.outcome, self.model).warned()

    def warned(self) -> Self:
        """Issue a `ConvergenceWarning` if the fit has not converged."""
        if not self.converged:
            message = " ".join(["The fit has not converged.", *self.problems])
            warn_unconverged(message)
        return self

    def __repr__(self) -> str:
        return printing.report(self._outcome, self.acceptance_rate)

    @property
    def _data(self) -> Any:
        return self.model and self.model.data

    def _only(self, names: Names) -> Draws:
        if names is None:
            return self._draws
        names = [names] if isinstance(names, str) else list(names)
        known_names("names", names, self._draws.shapes)
        return self._draws.only(names)

    def _table(self, columns: Callable[[Draws], Any], names: Names) -> "pd.DataFrame":
        draws = self._only(names)
        return tables.frame(draws, columns(draws))

    def _offspring(
        self, values: dict[str, np.ndarray], source: str, judged: bool, *labels: Any
    ) -> "Fit":
        """A fit of quantities computed from these draws. It inherits the problems of the whole run.

        If `judged`, its own ESS and R-hat replace this fit's.
        """
        for name in values:
            check_name("The result", name)
        dims, coords = labels_of(*labels or (None, None))
        draws = Draws(values, self._draws.groups, dims=dims, coords=coords)
        own = verdict.judge(draws)[0] if judged else Verdict()
        if not judged and (undefined := [n for n, x in values.items() if np.isnan(x).any()]):
            own.failures["undefined"] = SENTENCES["undefined"].format(names=listing(undefined))
        own = own.after(self.raw_verdict, judged and all(map(_varies, values.values())))
        about = {"source": f"{draws.chains:,} × {draws.length:,} {source}"}
        return Fit(Outcome(draws, [own], about)).warned()


def load(
    path: str | os.PathLike[str], model: Model | None = None, sampler: Sampler | None = None
) -> Fit:
    """Open a fit that `Fit.save` wrote. Loading runs no code from the file.

    Args:
        path: The netCDF file. Its draws and diagnostics need nothing else.
        model: The fit's model, to predict or to extend the run. It is checked against the file.
        sampler: The sampler, to extend a run that was given one. It is checked likewise.

    Example:
        >>> import jbayes as jb, numpy as np
        >>> jb.Fit.from_draws({"x": np.random.default_rng(0).normal(size=(4, 1000))}).save("fit.nc")
        >>> jb.load("fit.nc").draws["x"].shape
        (4, 1000)
    """
    if model is not None:
        require_model(model)
        model = frozen(model)
    return Fit(storage.load(path, model, sampler), model).warned()


def _varies(array: np.ndarray) -> bool:
    return bool((array != array[..., :1, :1]).any())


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
