"""`cross_validate`: how well a model predicts records, or groups, that it was not fitted to."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes.engine.settings import Seed
from jbayes.errors import (
    ConvergenceWarning,
    InputError,
    known_names,
    warn_unconverged,
    whole_number,
)
from jbayes.inference import printing
from jbayes.inference.fits import Fits
from jbayes.inference.many import sample_many
from jbayes.inference.mapping import Estimate
from jbayes.inputs import columns, ids
from jbayes.inputs.annotations import Labels
from jbayes.model.model import Model
from jbayes.models.builtin import BuiltIn
from jbayes.models.core.derived import HELD_OUT
from jbayes.models.exact import generator_of
from jbayes.models.families.continuous import is_exact

if TYPE_CHECKING:
    import pandas as pd

# The Monte Carlo error of a prediction is then a twentieth of its posterior sd.
_TARGET_ESS = 400
# The relative Monte Carlo error of a mean is near 1 when a single draw dominates it.
_LARGEST_LOG_ERROR = 0.7


@dataclass(frozen=True)
class CrossValidation:
    """The result of `cross_validate`.

    `predictions` has a row for each held-out record: its `fold`, the `observed` and `predicted`
    values, the predictive `log_density`, and their Monte Carlo errors. `fits` has each fold's fit.
    """

    predictions: "pd.DataFrame"
    fits: Fits
    # How many records each row stands for, and whether its response is exact.
    _repeats: np.ndarray
    _exact: np.ndarray

    @property
    def elpd(self) -> Estimate:
        """The sum of the log predictive densities, with its standard error over records."""
        return self._total(self.predictions["log_density"].to_numpy())

    @property
    def correlation(self) -> float:
        """The correlation of predicted with observed values. NaN if some are censored."""
        return self._scores(np.ones(len(self._exact), bool))["correlation"]

    @property
    def rmse(self) -> float:
        """The root mean squared error of the predictions. NaN if some records are censored."""
        return self._scores(np.ones(len(self._exact), bool))["rmse"]

    @property
    def problems(self) -> list[str]:
        """The convergence problems of all folds. It is empty if there are none."""
        pairs = zip(np.unique(self.predictions["fold"]), self.fits.problems, strict=True)
        found = [f"Fold {fold}: {problem}" for fold, own in pairs for problem in own]
        errors = self.predictions["log_density_mcse"].fillna(1).to_numpy()
        if (errors > _LARGEST_LOG_ERROR).any():
            found.append(
                f"The density of {np.sum(errors > _LARGEST_LOG_ERROR):,} records rests on a few "
                "draws, so elpd is too low; the predictions are not affected. Raise target_ess."
            )
        return found

    @property
    def converged(self) -> bool:
        """Whether there are no `problems`."""
        return not self.problems

    def summary(self) -> "pd.DataFrame":
        """A row for each fold, and one for all together."""
        import pandas as pd

        folds = self.predictions["fold"].to_numpy()
        masks = {fold: folds == fold for fold in np.unique(folds)} | {"all": folds == folds}
        return pd.DataFrame(map(self._scores, masks.values()), pd.Index(list(masks), name="fold"))

    def compare(self, other: "CrossValidation") -> Estimate:
        """This `elpd` minus another model's on the same folds, with the paired standard error."""
        mine, theirs = (each.predictions[["fold", "observed"]] for each in (self, other))
        if not mine.equals(theirs):
            raise InputError(
                "The two results differ in their records or folds. Pass both the same folds and seed."
            )
        first, second = (each.predictions["log_density"].to_numpy() for each in (self, other))
        return self._total(first - second)

    def __repr__(self) -> str:
        table = self.summary().to_string(float_format="{:.4g}".format)
        verdict = (
            "All folds have converged." if self.converged else "NOT CONVERGED: do not use these."
        )
        lines = [f"Cross-validation in {len(self.fits)} folds", "", table, "", f"elpd {self.elpd}"]
        return "\n".join([*lines, verdict, *map(printing.bullet, self.problems)])

    def _total(self, terms: np.ndarray) -> Estimate:
        total, count = self._repeats @ terms, self._repeats.sum()
        return Estimate(float(total), float(np.sqrt(self._repeats @ (terms - total / count) ** 2)))

    def _scores(self, chosen: np.ndarray) -> dict[str, Any]:
        table, repeats = self.predictions[chosen], self._repeats[chosen]
        pair = table[["observed", "predicted"]].to_numpy().T
        pair = pair if self._exact.all() else np.nan * pair
        gaps = pair - np.average(pair, 1, repeats, keepdims=True)
        (first, product), (_, second) = gaps * repeats @ gaps.T
        return {
            "records": round(repeats.sum()),
            "correlation": float(product / np.sqrt(first * second))
            if first * second > 0
            else np.nan,
            "rmse": float(np.sqrt(np.average((pair[0] - pair[1]) ** 2, weights=repeats))),
            "elpd": float(repeats @ table["log_density"].to_numpy()),
        }


class _Folds(Model):
    """A model whose data sets are the numbers of its folds."""

    def __init__(self, models: Sequence[Model]) -> None:
        vars(self).update(vars(models[0]), _models=models)

    def with_data(self, data: Any) -> Any:
        return self._models[int(data)]  # type: ignore[attr-defined]


def cross_validate(
    model: Model,
    folds: int | Labels = 5,
    *,
    by: str | Labels | None = None,
    seed: Seed = 0,
    **settings: Any,
) -> CrossValidation:
    """K-fold cross-validation: fit the model without each fold's responses, and predict them.

    The folds run as one batch, and each sets its default priors from its own records. A prediction
    is the posterior mean of the record's mean: for an ordinal response its score, and for a time
    its median. A group that is left out whole is predicted from its relatives, or as a new one.

    Args:
        model: From `jb.models.linear`, `glm`, `mixed`, `survival` or `markers`.
        folds: The number of random folds, or each row's fold as an array (row,). If weights
            count whole records, random folds share out the records of each row.
        by: A column whose groups are kept together, or each row's group as an array (row,).
        seed: An int or a JAX key, for the folds and for the fits.
        **settings: As for `jb.sample_many`. `target_ess` is 400 by default.

    Example:
        >>> import jbayes as jb
        >>> table = {"x": range(12), "y": [0.2, 1, 2.3, 2.8, 4, 5.2, 5.9, 7, 8.4, 9, 9.7, 11]}
        >>> checked = jb.cross_validate(jb.models.linear("y ~ x", table), folds=3)
        >>> checked.summary()["records"].tolist()
        [4, 4, 4, 12]
        >>> checked.correlation > 0.99
        True
    """
    import pandas as pd

    if getattr(model, "traits", ()):
        raise InputError("cross_validate takes a model of one trait.")
    if not isinstance(model, BuiltIn) or model.design is None:
        raise InputError("cross_validate needs a built-in model with a formula.")
    data, family = model.data, model.data["family"]
    observed, repeats = data[family.response], family.repeats(data)
    names, parts = _parts(model, folds, by, repeats, generator_of(seed))
    length, models = np.count_nonzero(parts, 1).max(), []
    for name, part in zip(names, parts, strict=True):
        share = part / np.where(repeats > 0, repeats, 1)
        try:
            models.append(model.fold(share, np.resize(np.flatnonzero(part), length)))
        except InputError as error:
            raise InputError(f"Without fold {name}: {error} Or choose other folds.") from None
    if not any(np.any(fold.data.get("lost", ())) for fold in models):
        for each in models:
            each.data = {name: x for name, x in each.data.items() if name != "lost"}
    options: Any = {"seed": seed, "target_ess": _TARGET_ESS, "judge": HELD_OUT} | settings
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fits = sample_many(_Folds(models), [*range(len(models))], **options)
    row, fold = np.nonzero(parts.T)
    found = np.zeros((4, len(row)))
    for index, (fit, count) in enumerate(zip(fits, np.bincount(fold), strict=True)):
        predicted, density = (fit.summary(name)[:count] for name in HELD_OUT)
        found[:2, fold == index] = predicted["mean"], predicted["mcse"]
        with np.errstate(divide="ignore"):
            found[2:, fold == index] = np.log(density["mean"]), density["mcse"] / density["mean"]
    table = {"fold": names[fold], "observed": observed[row]}
    table |= dict(zip(("predicted", "mcse", "log_density", "log_density_mcse"), found, strict=True))
    exact = np.broadcast_to(is_exact(observed, data), observed.shape)
    frame = pd.DataFrame(table, model.observed_rows[row])
    result = CrossValidation(frame, fits, parts[fold, row], exact[row])
    if result.problems:
        warn_unconverged(" ".join(result.problems))
    return result


def _parts(
    model: BuiltIn,
    folds: Any,
    by: str | Labels | None,
    repeats: np.ndarray,
    generator: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """The folds' names, and how many of each row's records each fold has."""
    if np.ndim(folds) == 0 and by is None and repeats.max() > 1 and not (repeats % 1).any():
        count = whole_number("folds", folds, 2)
        parts = generator.multinomial(repeats.astype(int), np.full(count, 1 / count)).T
        return 1 + np.flatnonzero(parts.any(1)), parts[parts.any(1)]
    labels = _folds(model, folds, by, repeats > 0, generator)
    names = np.unique(labels[repeats > 0])
    return names, (labels == names[:, None]) * repeats


def _folds(
    model: BuiltIn,
    folds: Any,
    by: str | Labels | None,
    counts: np.ndarray,
    generator: np.random.Generator,
) -> np.ndarray:
    """The fold of each observed record."""
    import pandas as pd

    if np.ndim(folds):
        if by is not None:
            raise InputError("With a fold for each row in folds, leave by out.")
        labels = _of_records(model, "folds", folds)
        if len(set(labels[counts])) < 2:
            raise InputError("folds must have at least two labels among the records.")
        return labels.astype(int) if all(label.isdecimal() for label in labels) else labels
    count = whole_number("folds", folds, 2)
    groups = np.arange(len(counts)) if by is None else pd.factorize(_of_records(model, "by", by))[0]
    sizes = np.bincount(groups, counts)
    if count > np.count_nonzero(sizes):
        raise InputError(
            f"There are {np.count_nonzero(sizes):,} records or groups, too few for {count:,} folds."
        )
    # Groups are assigned in turn, largest first, so that the folds have similar sizes.
    order = np.lexsort([generator.random(len(sizes)), -sizes])
    return 1 + np.argsort(order)[groups] % count


def _of_records(model: BuiltIn, argument: str, given: str | Labels) -> np.ndarray:
    design, table = model.design, model.design.table
    if isinstance(given, str):
        known_names(
            argument, [name := columns.clean_name(given)], [] if table is None else table.columns
        )
        given = table[name]
    count = len(design.y) if table is None else len(table)
    if np.shape(given) != (count,):
        raise InputError(f"{argument} needs a label for each of the {count:,} rows of the table.")
    labels = ids.labels(argument, given)
    labels = (labels if table is None else labels[design.rows])[~np.isnan(design.y)]
    columns.require(argument, model.observed_rows, labels != "", "is missing")
    return labels
