"""Breeding values, the selection index, ranking probabilities and the genetic trend."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import ndtr

from jbayes.engine.settings import Seed
from jbayes.errors import InputError, listing, whole_number
from jbayes.inference.fit import Fit
from jbayes.inputs.annotations import Id, Labels
from jbayes.inputs.formulas import INTERCEPT
from jbayes.models.core import combinations
from jbayes.models.core.cohorts import cohorts_of
from jbayes.models.core.combinations import Linear
from jbayes.models.core.genetic_parts import WithGeneticParts
from jbayes.models.core.merit import Merit, Weights
from jbayes.models.core.reliability import reliabilities
from jbayes.models.equations.blup import Blup
from jbayes.models.exact import generator_of
from jbayes.results import plots

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure
    from scipy import sparse

# Draws from an exact posterior. A probability then has a standard error of at most 0.005.
_EXACT_DRAWS = 10_000


class WithBreedingValues(WithGeneticParts):
    """The part of `CoreModel` that reads its genetic effects."""

    def breeding_values(
        self, posterior: Fit | Blup, effect: str | Sequence[str] | None = None
    ) -> "pd.DataFrame":
        """Estimated breeding values: a table by id, for every animal in the pedigree or matrix.

        A value is the sum of the animal's additive terms, markers and genetic groups, on the scale
        of the linear predictor. With several traits the index is (animal, trait), and with
        maternal effects or slopes (animal, coefficient).

        The columns are `records`, the breeding value `ebv`, its posterior variance `pev`, the
        `reliability` 1 − pev / (its prior variance, inbreeding included), and for a fit `mcse`.
        The reliability is conditional on the variances, then averaged over their posterior. It
        leaves out genetic groups. A sire model adds `transmitting_ability`, half of `ebv`.

        Args:
            posterior: From `jb.sample` or `jb.exact`.
            effect: The name of one genetic term or "genomic", or a list of those to sum.

        Example:
            >>> import jbayes as jb
            >>> calves = {"id": [3, 4, 5], "sire": [1, 2, 1], "dam": [0, 0, 4], "y": [45, 29, 50]}
            >>> genetic, known = {"id": jb.Animal(calves)}, {"id": 20, "residual": 40}
            >>> model = jb.models.mixed("y ~ (1 | id)", calves, genetic=genetic, variances=known)
            >>> model.breeding_values(jb.exact(model))["ebv"].round(2).to_dict()
            {'1': 2.32, '2': -1.41, '3': 1.91, '4': -2.82, '5': 1.58}
        """
        merit = self.merit(effect)
        table = self.values_of(posterior, merit, np.eye(len(merit.labels)))
        table.insert(0, "records", self._records(merit).ravel())
        if merit.factor > 1:
            table["transmitting_ability"] = table["ebv"] / merit.factor
        return table.set_axis(self._index(merit, merit.ids, merit.column))

    def selection_index(
        self,
        posterior: Fit | Blup,
        weights: Weights | None = None,
        candidates: Labels | None = None,
        *,
        top: int | None = None,
        effect: str | Sequence[str] | None = None,
    ) -> "pd.DataFrame":
        """The animals in order of their `merit`, the sum of weights times breeding values.

        The table has the `rank`, and the merit's `pev`, `reliability` and `mcse` as in
        `breeding_values`. They come from the joint posterior of the traits.

        Args:
            posterior: From `jb.sample` or `jb.exact`.
            weights: The economic value of one unit of each trait or coefficient: a dict, or (trait,).
                Those that a dict leaves out count 0. For one trait, −1 ranks from the lowest.
            candidates: The ids to rank; by default, all.
            top: Adds `probability_top`, the probability of being among the best `top` candidates.
            effect: As for `breeding_values`.

        Example:
            >>> import jbayes as jb
            >>> lambs = {"sire": list("aabbcc"), "gain": [9, 8, 6, 7, 9, 9], "fat": [3, 4, 2, 2, 6, 5]}
            >>> known = {"sire": [[1, 0.2], [0.2, 1]], "residual": [[4, 0], [0, 4]]}
            >>> formulas, genetic = ["gain ~ (1 | sire)", "fat ~ (1 | sire)"], {"sire": jb.Sire()}
            >>> model = jb.models.mixed(formulas, lambs, genetic=genetic, variances=known)
            >>> index = model.selection_index(jb.exact(model), {"gain": 1, "fat": -0.5})
            >>> index["merit"].round(2).to_dict()
            {'a': 0.35, 'c': 0.17, 'b': -0.52}
        """
        merit = self.merit(effect)
        animals = merit.locate("candidates", candidates)
        table = self.values_of(_warned(posterior), merit, merit.weights(weights), animals)
        table = table.rename(columns={"ebv": "merit"}).set_axis(merit.ids[animals])
        if top is not None:
            best = self.probability_top(posterior, top, table.index, weights, effect=effect)
            table["probability_top"] = best["probability"]
        table = table.sort_values("merit", ascending=False, kind="stable")
        table.insert(0, "rank", np.arange(len(table)) + 1)
        return table.rename_axis(merit.column)

    def probability_top(
        self,
        posterior: Fit | Blup,
        k: int,
        candidates: Labels | None = None,
        weights: Weights | None = None,
        *,
        effect: str | Sequence[str] | None = None,
        seed: Seed = 0,
    ) -> "pd.DataFrame":
        """Each candidate's `probability` of being among the `k` best of them, with its `mcse`.

        Args:
            posterior: From `jb.sample`, or from `jb.exact`, which then gives 10,000 draws.
            k: How many are selected. The probabilities add up to it.
            candidates: Their ids. By default those that the model was given, or else all animals.
            weights: As for `selection_index`.
            effect: As for `breeding_values`.
            seed: For the draws from an exact posterior.

        Example:
            >>> import jbayes as jb
            >>> lambs = {"sire": list("aabbcc"), "y": [9, 8, 6, 7, 12, 11]}
            >>> genetic, known = {"sire": jb.Sire()}, {"sire": 1, "residual": 4}
            >>> model = jb.models.mixed("y ~ (1 | sire)", lambs, genetic=genetic, variances=known)
            >>> model.probability_top(jb.exact(model), 1)["probability"].round(1).to_dict()
            {'c': 0.8, 'a': 0.2, 'b': 0.0}
        """
        import pandas as pd

        merit = self.merit(effect)
        self.require_own(posterior)
        candidates = self.coords.get("candidate") if candidates is None else candidates
        animals = merit.locate("candidates", candidates)
        if (k := whole_number("k", k)) > len(animals):
            raise InputError(f"The top {k:,} needs as many candidates, not {len(animals):,}.")
        forms = self.forms_of(merit, _selection_matrix(animals, merit), merit.weights(weights))
        if isinstance(posterior, Blup):
            drawn = combinations.simulated(posterior, forms[-1], _EXACT_DRAWS, generator_of(seed))
            mean = sum(_in_top(values, k).sum(1) for values in drawn) / _EXACT_DRAWS
            error = np.sqrt(mean * (1 - mean) / _EXACT_DRAWS)
        else:
            found = combinations.of_draws(posterior, _in_top(_joint(_warned(posterior), forms), k))
            mean, error = found["mean"], np.where(found["sd"] > 0, found["mcse"], 0)
        index = pd.Index(merit.ids[animals], name=merit.column)
        table = pd.DataFrame({"probability": mean, "mcse": error}, index)
        return table.sort_values("probability", ascending=False, kind="stable")

    def probability_better(
        self,
        posterior: Fit | Blup,
        first: Id,
        second: Id,
        effect: str | Sequence[str] | None = None,
        *,
        weights: Weights | None = None,
    ) -> float:
        """The probability that the breeding value of `first` is above that of `second`.

        `effect` is as for `breeding_values`, and `weights` as for `selection_index`.

        Example:
            >>> import jbayes as jb
            >>> lambs = {"sire": list("aabbcc"), "y": [9, 8, 6, 7, 12, 11]}
            >>> genetic, known = {"sire": jb.Sire()}, {"sire": 1, "residual": 4}
            >>> model = jb.models.mixed("y ~ (1 | sire)", lambs, genetic=genetic, variances=known)
            >>> round(model.probability_better(jb.exact(model), "c", "a"), 3)
            0.807
        """
        merit = self.merit(effect)
        self.require_own(posterior)
        if len(pair := merit.locate("The pair", [first, second])) == 1:
            raise InputError(f"{first} and {second} are the same animal.")
        rows = _selection_matrix(pair, merit)
        forms = self.forms_of(merit, rows[[0]] - rows[[1]], merit.weights(weights))
        if isinstance(posterior, Blup):
            difference = posterior.combination(forms[-1])
            return float(ndtr(difference.mean / difference.sd)[0])
        return float((_joint(posterior, forms) > 0).mean())

    def genetic_trend(
        self,
        posterior: Fit | Blup,
        by: "str | pd.Series | Mapping[Any, Any] | None" = None,
        weights: Weights | None = None,
        *,
        base: Id | None = None,
        effect: str | Sequence[str] | None = None,
    ) -> "pd.DataFrame":
        """The posterior of each cohort's mean breeding value, with the number of its `animals`.

        Where a fit has only running summaries of the animals, all but the `mean` are NaN.

        Args:
            posterior: From `jb.sample` or `jb.exact`.
            by: Each animal's cohort, such as its year of birth: a Series or dict by id, or a column
                of the records. By default it is the generation in the pedigree.
            weights: As for `selection_index`. Without them each trait has its own trend.
            base: A cohort, whose mean is then subtracted in each draw.
            effect: As for `breeding_values`.

        Example:
            >>> import jbayes as jb
            >>> calves = {"id": [3, 4, 5], "sire": [1, 2, 1], "dam": [0, 0, 4], "y": [45, 29, 50]}
            >>> genetic, known = {"id": jb.Animal(calves)}, {"id": 20, "residual": 40}
            >>> model = jb.models.mixed("y ~ (1 | id)", calves, genetic=genetic, variances=known)
            >>> model.genetic_trend(jb.exact(model))["mean"].round(2).to_dict()
            {0: 0.46, 1: -0.46, 2: 1.58}
        """
        import pandas as pd

        merit = self.merit(effect)
        self.require_own(posterior)
        name, labels, counts, rows = cohorts_of(merit, self.table, by, base)
        each = np.eye(len(merit.labels)) if weights is None else merit.weights(weights)
        found = combinations.of_averages(_warned(posterior), self.forms_of(merit, rows, each))
        index = self._index(merit, labels, name) if weights is None else pd.Index(labels, name=name)
        return pd.DataFrame({"animals": counts.repeat(len(each))} | found, index)

    def plot_trend(
        self,
        posterior: Fit | Blup,
        by: "str | pd.Series | Mapping[Any, Any] | None" = None,
        weights: Weights | None = None,
        **options: Any,
    ) -> "Figure":
        """`genetic_trend` with its 95% band, in a panel for each trait. Returns the figure."""
        table = self.genetic_trend(posterior, by, weights, **options)
        label = "mean breeding value" if weights is None else "mean merit"
        label += "" if options.get("base") is None else f",\nless that of {options['base']}"
        return plots.titled(plots.trend(table, label), posterior.converged)

    def values_of(
        self,
        posterior: Fit | Blup,
        merit: Merit,
        weights: np.ndarray,
        animals: np.ndarray | None = None,
    ) -> "pd.DataFrame":
        """`ebv`, `pev`, `reliability` and any `mcse`, for each animal and each row of weights."""
        import pandas as pd

        self.require_own(posterior)
        animals = np.arange(len(merit.ids)) if animals is None else animals
        rows = _selection_matrix(animals, merit)
        found = combinations.summarised(posterior, forms := self.forms_of(merit, rows, weights))
        table = {"ebv": found["mean"], "pev": (pev := found["sd"] ** 2)}
        if merit.has_groups:
            forms, pev = self.forms_of(merit, rows, weights, groups=False), None
        table["reliability"] = reliabilities(self, posterior, merit, animals, weights, forms, pev)
        if isinstance(posterior, Blup) and posterior.approximates(len(found["mean"])):
            table["pev_is_approximate"] = np.ones(len(found["mean"]), bool)
        return pd.DataFrame(table | ({"mcse": found["mcse"]} if "mcse" in found else {}))

    def _index(self, merit: Merit, rows: Labels, name: str | None) -> "pd.Index":
        import pandas as pd

        if merit.labels == [INTERCEPT]:
            return pd.Index(rows, name=name)
        inner = "trait" if set(merit.labels) <= set(self.traits) else "coefficient"
        # These levels keep their order, so that `loc` needs no sorting and `unstack` does none.
        codes = np.indices((len(rows), len(merit.labels))).reshape(2, -1)
        return pd.MultiIndex([rows, merit.labels], codes, names=[name, inner])


def _selection_matrix(animals: np.ndarray, merit: Merit) -> "sparse.csr_array":
    from scipy import sparse

    return sparse.eye_array(len(merit.ids), format="csr")[animals]


def _warned(posterior: Fit | Blup) -> Any:
    return posterior if isinstance(posterior, Blup) else posterior.warned()


def _joint(fit: Fit, forms: Sequence[Linear]) -> np.ndarray:
    if (drawn := combinations.stored(fit, forms)) is None:
        absent = [name for name in forms[-1] if name not in fit.raw.values]
        raise InputError(
            f"The fit has only running summaries of {listing(absent)}. Name these animals in the "
            f"model's candidates=, or {listing(absent)} in sample(keep=...)."
        )
    return drawn


def _in_top(values: np.ndarray, k: int) -> np.ndarray:
    """1 for the k highest along the first axis. Those that tie for the last places share them."""
    last = np.partition(values, -k, axis=0)[-k]
    above, tied = values > last, values == last
    return above + tied * (k - above.sum(0)) / tied.sum(0)
