"""`linear`: regression with normal or Student-t errors."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jbayes import priors
from jbayes.errors import InputError, known_names, listing, number_between
from jbayes.inputs.formulas import Design, missing_responses, require_finite
from jbayes.model.centring import Centred
from jbayes.model.model import Model
from jbayes.model.supports import interval, positive, real
from jbayes.models.builtin import BuiltIn, design_matrix, numbers, row_labels
from jbayes.models.regression import arrays, centring, density, gibbs, limits, reduction, wording
from jbayes.models.regression.posterior import LinearPosterior
from jbayes.samplers.gradient import DENSE_UP_TO
from jbayes.samplers.protocol import Sampler

MOST_COEFFICIENTS = 10_000
# A quantity with an entry for more rows than this gets running summaries, not stored draws.
_MOST_STORED = 200
_LIMITS = ("censored", "truncated")


def linear(
    formula: Any,
    data: Any,
    *,
    prior: priors.Prior | None = None,
    errors: str = "normal",
    nu: float | None = None,
    nu_prior: tuple[float, float] = (2, 0.1),
    censored: tuple[Any, Any] | None = None,
    truncated: tuple[Any, Any] | None = None,
    missing: str = "error",
    intercept: bool | None = None,
) -> "Linear":
    """y = X beta + sigma × error, from a formula and a table or as `linear(X, y)`.

    Missing responses are predicted, as `y_missing`.

    Args:
        formula: Such as "y ~ x + C(group)"; or the matrix X.
        data: A data frame or a dict of columns; or the vector y.
        prior: One from `jb.priors`. The default is `Jeffreys()`; for a truncated response, which
            needs a proper prior, it is a weak g-prior on the scale of the data.
        errors: "normal" or "t". With t errors sigma is their scale, and each record has a `weight`.
        nu: The degrees of freedom of t errors. By default they are learnt.
        nu_prior: The shape and rate of the gamma prior of nu − 1, if nu is learnt.
        censored: (low, high). A response at or beyond a limit is known only to lie beyond it.
            A limit is None, a number, a column's name or one number a row; a blank is no limit.
        truncated: (low, high), likewise. Records outside the limits were never collected.
        missing: "drop" leaves out the rows that lack a predictor; by default they are an error.
        intercept: For arrays: False keeps a column of ones from being put first.
    """
    known_names("errors", [errors], ("normal", "t"))
    if not isinstance(prior, priors.Prior | None) or type(prior) is priors.Informative:
        raise InputError(
            "prior must be one from jb.priors, with its parentheses, such as "
            f"jb.priors.ZellnerSiow(), not {prior!r}."
        )
    if nu is not None and errors != "t":
        raise InputError('nu is for t errors; add errors="t".')
    given = {
        n: pair for n, pair in zip(_LIMITS, (censored, truncated), strict=True) if pair is not None
    }
    if len(given) > 1:
        raise InputError("A response can be censored or truncated, but not both.")
    table, named = limits.with_open_ends(data, given)
    design = arrays.design_of(formula, table, intercept, missing, named)
    if len(design.labels) > MOST_COEFFICIENTS:
        raise InputError(
            f"The model has {len(design.labels):,} coefficients, and the limit is "
            f"{MOST_COEFFICIENTS:,}. Use jb.models.mixed or jb.models.markers."
        )
    values: dict[str, Any] = {"X": design.X, "y": design.y}
    values |= {name: limits.by_row(name, pair, design) for name, pair in given.items()}
    if errors == "t":
        values |= _tails({"nu_prior": nu_prior} if nu is None else {"nu": nu})
    if isinstance(prior, priors.ZellnerSiow | priors.HyperG) and design.labels == ["Intercept"]:
        # With no slope there is no g to learn.
        prior = priors.G(intercept=prior.intercept, precision=prior.precision)
    name = formula if isinstance(formula, str) else f"y on {len(design.labels):,} columns"
    return Linear(name, design, prior, values)


class Linear(BuiltIn):
    """A linear model. `jb.models.linear` makes one."""

    def __init__(self, name: str, design: Design, prior: priors.Prior | None, values: Any) -> None:
        # Whether the prior is set from the data, as the default for a truncated response is.
        self._from_data = prior is None and "truncated" in values
        if prior is None:
            prior = limits.weak_prior(design) if self._from_data else priors.Jeffreys()
        data, seen = _reduced(values, prior, design), ~np.isnan(design.y)
        form, rows, heavy = data["canonical"], len(data["y"]), bool({"nu", "nu_prior"} & set(data))
        params = {"beta": real(len(design.labels)), "sigma": positive()}
        dims, coords = {"beta": ["term"]}, {"term": design.labels}
        flat = reduction.belief_of(prior, design, rows).flat
        words, tails = wording.describe(prior, form, design), {}
        if density.is_plain(data):
            tails = {"beta": np.where(form.scaled | flat, form.df, math.inf), "sigma": form.df}
        if form.mixing is not None:
            params["g"], tails["g"] = positive(), form.mixed.sum() / 2 + form.mixing.shape
        if "nu_prior" in data:
            params["nu"] = interval(density.LOWEST_NU, math.inf)
            words["nu − 1"] = "Gamma(shape {:.6g}, rate {:.6g})".format(*data["nu_prior"])
        if "X_missing" in data:
            params["y_missing"], dims["y_missing"] = real(len(data["X_missing"])), ["missing_row"]
            coords["missing_row"] = row_labels(design, ~seen)
            tails |= {"y_missing": form.df} if density.is_plain(data) else {}
        sizes = {name: support.size for name, support in params.items()} | {"beta": 1}
        if heavy:
            dims["weight"], coords["row"] = ["row"], row_labels(design, seen)
            sizes["weight"], tails["weight"] = rows, math.inf
        normalized = wording.improper_part(form, flat, design)
        # Gibbs draws a weight for each record, which costs five gradients, and moves nu slowly.
        prefers_hmc = "nu_prior" in data and sum(s.size for s in params.values()) <= DENSE_UP_TO
        errors = f"t errors (nu = {data['nu']:g})" if "nu" in data else "t errors"
        super().__init__(
            f"Linear model {name}, with {errors if heavy else 'normal errors'}; {rows:,} rows",
            words,
            density.log_density,
            params,
            data,
            log_likelihood=density.log_likelihood,
            sample_prior=density.sample_prior if normalized is True else None,
            simulate=density.simulate,
            derived=density.weights if heavy else None,
            dims=dims,
            coords=coords,
            init=gibbs.start,
            sampler=None if prefers_hmc else gibbs.sweep(data),
            keep=[name for name, size in sizes.items() if size <= _MOST_STORED],
            normalized=normalized,
            tail_index=tails,
        )
        self.design, self.prior, self._name = design, prior, name
        self.flat_terms = [
            label for label, is_flat in zip(design.labels, flat, strict=True) if is_flat
        ]
        self.remarks += design.remarks + self._remarks()

    @property
    def g(self) -> float | None:
        """The value of g, if the prior has one that is fixed or estimated."""
        fixed = isinstance(self.prior, priors.G | priors.EmpiricalBayesG)
        slopes = len(self.design.labels) > self.design.has_intercept
        return 1 / float(self.data["canonical"].weight[-1]) if fixed and slopes else None

    def centred(self) -> Centred:
        data, back = centring.centred(self.data)
        if "Z" in data:
            data["Z"] = data["X"] @ data["canonical"].from_z
        return self._restated(data, back)

    def exact(self) -> LinearPosterior:
        if not density.is_plain(self.data):
            raise InputError(
                "t errors, censoring and truncation have no closed form. Use jb.sample(model)."
            )
        return LinearPosterior(self)

    def gibbs(self, blocks: str | Sequence[Any] = "joint") -> Sampler:
        """A Gibbs sampler that works on sufficient statistics. The joint one is the default.

        Args:
            blocks: "joint"; "terms"; "single", for one coefficient at a time; or a list of blocks,
                each a term or label, or a list of them. What is left out forms a last block.
        """
        every = range(len(self.design.labels))
        chosen: list[list[int]] | None = None
        if isinstance(blocks, str):
            known_names("blocks", [blocks], ("joint", "terms", "single"))
            if blocks != "joint":
                chosen = (
                    [[c] for c in every] if blocks == "single" else [*self.design.terms.values()]
                )
        else:
            chosen = [reduction.columns_of("blocks", block, self.design) for block in blocks]
            named = [column for block in chosen for column in block]
            if len(set(named)) < len(named):
                raise InputError("blocks names a coefficient twice.")
            chosen.append([column for column in every if column not in named])
        sampler = gibbs.sweep(self.data, chosen and [block for block in chosen if block])
        if sampler is None or (chosen and not density.is_plain(self.data)):
            raise InputError("This model has no such Gibbs sampler. Use its default, or jb.NUTS().")
        return sampler

    def require_evidence(self) -> None:
        if self._from_data:
            raise InputError(
                "The default prior of a truncated response is centred on the estimates, so its "
                "evidence means nothing. Give a proper prior, such as "
                "jb.priors.G(intercept=(m, v), precision=(shape, rate))."
            )
        super().require_evidence()

    def require_comparable(self, other: Model) -> None:
        for model in (self, other):
            if isinstance(model, Linear) and model._from_data:
                model.require_evidence()
        super().require_comparable(other)

    def _swap(self, given: dict[str, Any]) -> None:
        """The entries are "y", "X" (the whole design matrix), the limits and those of t errors."""
        values = {n: v for n, v in (self.data | given).items() if n not in ("canonical", "Z")}
        X, y = (np.asarray(values[name], float) for name in ("X", "y"))
        labels, old = self.design.labels, self.data
        if X.shape != (*y.shape, len(labels)) or y.ndim != 1:
            raise InputError(
                f"X must have a row for each y, and the columns {listing(labels)}; "
                f"their shapes are {X.shape} and {y.shape}."
            )
        estimated = isinstance(self.prior, priors.EmpiricalBayesG)
        alike = X.shape == old["X"].shape
        if alike and len(values) == 2 and not estimated and math.isfinite(X.sum() + y.sum()):
            # A simulation study comes this way thousands of times.
            form = reduction.reduce(X, y, self.prior, self.design)
            self.data = {"X": X, "y": y, "canonical": jax.tree.map(np.asarray, form)}
            self.design = dataclasses.replace(self.design, X=X, y=y)
            return
        if values["y"] is old["y"]:
            # The model's own are clipped to its limits of censoring, which may be changing.
            y = self.design.y[~np.isnan(self.design.y)]
        require_finite(X, labels, np.arange(len(y)))
        require_finite(np.where(np.isnan(y), 0, y)[:, None], ["y"], np.arange(len(y)))
        if alike and "X_missing" in old:
            require_finite(y[:, None], ["y"], self.observed_rows)
            design_matrix("X_missing", values["X_missing"], labels, len(old["X_missing"]))
            self._take_rows(X, y)
        else:
            values.pop("X_missing", None)
            same = len(y) == len(self.design.y)
            rows: Any = {} if same else {"index": np.arange(len(y)), "rows": np.arange(len(y))}
            remarks = missing_responses(y)
            self.design = dataclasses.replace(self.design, X=X, y=y, remarks=remarks, **rows)
        from_data = self._from_data
        prior = None if from_data and given.get("canonical") is not old["canonical"] else self.prior
        values |= _tails(values) | {"X": X, "y": y}
        Linear.__init__(self, self._name, self.design, prior, values)
        self._from_data = from_data

    def data_for(self, new: Any) -> dict[str, Any]:
        """New rows are predicted without censoring or truncation."""
        X = self.design.encode(new)
        data = {name: value for name, value in self.data.items() if name not in (*_LIMITS, "Z")}
        return data | {"X": X, "y": self.design.responses(new, len(X))}

    def _remarks(self) -> list[str]:
        remarks = []
        if "censored" in self.data:
            side = density.censored_side(self.data)
            remarks.append(f"Censored: {(side < 0).sum():,} below and {(side > 0).sum():,} above.")
        if "truncated" in self.data:
            remarks.append("The response is truncated.")
        if (
            isinstance(self.prior, priors.EmpiricalBayesG)
            and (self.g or 1) < 2 * reduction.SMALLEST_G
        ):
            remarks.append("g is estimated as 0, which holds the slopes at their prior mean.")
        return remarks


def _tails(given: Mapping[str, Any]) -> dict[str, Any]:
    """The degrees of freedom of t errors, or their prior, as far as `given` has them."""
    found: dict[str, Any] = {"nu": number_between("nu", given["nu"])} if "nu" in given else {}
    if "nu_prior" in given:
        pair = numbers("nu_prior", given["nu_prior"], 2)
        found["nu_prior"] = np.array([number_between("nu_prior", value) for value in pair])
    return found


def _reduced(values: Any, prior: priors.Prior, design: Design) -> dict[str, Any]:
    """The model's data: the observed rows, and the canonical form."""
    data, seen = dict(values), ~np.isnan(values["y"])
    for name in set(_LIMITS) & set(data):
        limits.require_inside(name, data, design)
    if not seen.all():
        data |= {name: data[name][:, seen] for name in _LIMITS if name in data}
        data |= {"X": data["X"][seen], "y": data["y"][seen], "X_missing": data["X"][~seen]}
    if "censored" in data:
        data["y"] = np.clip(data["y"], *data["censored"])
        if reduction.precision_kernel(prior)[1] == 0 and density.censored_side(data).all():
            raise InputError("Every response is censored, so only a proper prior will do.")
    data["canonical"] = reduction.reduce(data["X"], data["y"], prior, design)
    if not density.is_plain(data):
        limits.require_proper(data, prior, design)
        data["Z"] = data["X"] @ data["canonical"].from_z
    return data
