"""`Linear`: regression with normal or Student-t errors, under priors that keep a closed form."""

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from jbayes import priors
from jbayes.errors import InputError, known_names, listing, number_between
from jbayes.inference import prediction
from jbayes.inference.mapping import over_draws
from jbayes.inputs import columns
from jbayes.inputs.annotations import Table
from jbayes.inputs.formulas import Design, missing_responses, require_finite
from jbayes.model.centring import Centred
from jbayes.model.data import as_arrays
from jbayes.model.model import Model
from jbayes.model.supports import interval, positive, real
from jbayes.models.builtin import design_matrix, numbers, row_labels
from jbayes.models.core.priors import nu_prior
from jbayes.models.families.base import Places
from jbayes.models.families.continuous import censored_side
from jbayes.models.families.response import CHECKS, checked
from jbayes.models.linear import centring, density, gibbs, limits, reduction, wording
from jbayes.models.linear.posterior import LinearPosterior
from jbayes.models.marginal_means import WithFormula
from jbayes.numerics.records import Array, Data, Tree
from jbayes.numerics.tracing import Traced
from jbayes.results.draws import Draws
from jbayes.samplers.gradient import DENSE_UP_TO
from jbayes.samplers.protocol import Sampler

# A quantity with an entry for more rows than this gets running summaries, not stored draws.
_MOST_STORED = 200
_LIMITS = ("censored", "truncated")
_MOST_TRACES = 256

_traces: dict[Any, Traced | None] = {}


class Linear(WithFormula):
    """A linear model. `jb.models.linear` makes one."""

    # The column of the weights, if one has them.
    weights_column: str | None = None

    def __init__(self, name: str, design: Design, prior: priors.Prior | None, values: Data) -> None:
        # Whether the prior is set from the data, as the default for a truncated response is.
        self._from_data = prior is None and "truncated" in values
        data, seen = _observed(values, design), ~np.isnan(design.y)
        if prior is None:
            prior = limits.weak_prior(data, design) if self._from_data else priors.Jeffreys()
        data |= _reduced(data, prior, design)
        form, rows, t_errors = (
            data["canonical"],
            len(data["y"]),
            bool({"nu", "nu_prior"} & set(data)),
        )
        params = {"beta": real(len(design.labels)), "sigma": positive()}
        dims, coords = {"beta": ["term"]}, {"term": design.labels}
        flat = reduction.column_prior_of(prior, design, rows).flat
        words, indices = wording.describe(prior, form, design), {}
        if density.is_plain(data):
            indices = {"beta": np.where(form.scaled | flat, form.df, math.inf), "sigma": form.df}
        if form.mixing is not None:
            params["g"], indices["g"] = positive(), form.mixed.sum() / 2 + form.mixing.shape
        if "nu_prior" in data:
            params["nu"] = interval(density.LOWEST_NU, math.inf)
            words["nu − 1"] = "Gamma(shape {:.6g}, rate {:.6g})".format(*data["nu_prior"])
        if "X_missing" in data:
            params["y_missing"], dims["y_missing"] = real(len(data["X_missing"])), ["missing_row"]
            coords["missing_row"] = row_labels(design, ~seen)
            indices |= {"y_missing": form.df} if density.is_plain(data) else {}
        sizes = {name: support.size for name, support in params.items()} | {"beta": 1}
        if t_errors:
            dims["weight"], coords["row"] = ["row"], row_labels(design, seen)
            sizes["weight"], indices["weight"] = rows, math.inf
        normalized = wording.improper_part(form, flat, design)
        # Gibbs draws a weight for each record, which costs five gradients, and moves nu slowly.
        prefers_hmc = "nu_prior" in data and sum(s.size for s in params.values()) <= DENSE_UP_TO
        errors = f"t errors (nu = {data['nu']:g})" if "nu" in data else "t errors"
        super().__init__(
            f"Linear model {name}, with {errors if t_errors else 'normal errors'}; {rows:,} rows",
            words,
            density.log_density,
            params,
            data,
            log_likelihood=density.log_likelihood,
            sample_prior=density.sample_prior if normalized is True else None,
            simulate=density.simulate,
            derived=density.weights if t_errors else None,
            dims=dims,
            coords=coords,
            init=gibbs.start,
            sampler=None if prefers_hmc else gibbs.sweep(data),
            keep=[name for name, size in sizes.items() if size <= _MOST_STORED],
            normalized=normalized,
            tail_index=indices,
        )
        self.design, self.prior, self._name = design, prior, name
        self.flat_terms = [
            label for label, is_flat in zip(design.labels, flat, strict=True) if is_flat
        ]
        self.remarks += design.remarks + data["family"].remarks(data) + self._remarks()

    @property
    def g(self) -> float | None:
        """The value of g, if the prior has one that is fixed or estimated."""
        fixed = isinstance(self.prior, priors.G | priors.EmpiricalBayesG)
        slopes = len(self.design.labels) > self.design.has_intercept
        return 1 / float(self.data["canonical"].weight[-1]) if fixed and slopes else None

    def traced_density(self) -> Traced | None:
        """The library's density reads only its arguments, so a trace serves all of their shapes."""
        if self.log_density is not density.log_density:
            return super().traced_density()
        leaves, structure = jax.tree.flatten(self._arguments_like())
        key = structure, *[(leaf.shape, leaf.dtype) for leaf in leaves]
        if (traced := _traces.get(key)) is None:
            if len(_traces) >= _MOST_TRACES:
                _traces.clear()
            traced = _traces[key] = super().traced_density()
        return traced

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

    def gibbs(self, blocks: str | Sequence[str | Sequence[str]] = "joint") -> Sampler:
        """A Gibbs sampler that works on sufficient statistics. The joint one is the default.

        Args:
            blocks: "joint"; "terms"; "single", for one coefficient at a time; or a list of blocks,
                each a term or label, or a list of them. What is left out forms a last block.

        Example:
            >>> import jbayes as jb
            >>> table = {"x": [0, 1, 2, 3, 4, 5], "y": [1.1, 2.9, 5.2, 6.8, 9.1, 11.0]}
            >>> isinstance(jb.models.linear("y ~ x", table).gibbs("single"), jb.Gibbs)
            True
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
        if alike and len(values) == 3 and not estimated and math.isfinite(X.sum() + y.sum()):
            # A simulation study comes this way thousands of times.
            form = reduction.reduce(X, y, self.prior, self.design)
            self.data = old | {"X": X, "y": y, "canonical": jax.tree.map(np.asarray, form)}
            same = X is old["X"] or np.array_equal(X, old["X"])
            variables = self.design.variables if same else {}
            self.design = dataclasses.replace(self.design, X=X, y=y, variables=variables)
            return
        if values["y"] is old["y"]:
            # The stored responses are clipped to its limits of censoring, which may be changing.
            y = self.design.y[~np.isnan(self.design.y)]
        require_finite(X, labels, np.arange(len(y)))
        require_finite(np.where(np.isnan(y), 0, y)[:, None], ["y"], np.arange(len(y)))
        if alike and "X_missing" in old:
            require_finite(y[:, None], ["y"], self.observed_rows)
            design_matrix("X_missing", values["X_missing"], labels, len(old["X_missing"]))
            self._take_rows(X, y)
        else:
            values = {n: x for n, x in values.items() if not n.endswith("_missing")}
            same = len(y) == len(self.design.y)
            rows: Any = {} if same else {"index": np.arange(len(y)), "rows": np.arange(len(y))}
            rows |= {} if same else {"table": None}
            rows |= {} if np.array_equal(X, self.design.X) else {"variables": {}}
            remarks = missing_responses(y)
            self.design = dataclasses.replace(self.design, X=X, y=y, remarks=remarks, **rows)
        from_data = self._from_data
        prior = None if from_data and given.get("canonical") is not old["canonical"] else self.prior
        values |= tails(values) | {"X": X, "y": y}
        Linear.__init__(self, self._name, self.design, prior, values)
        self._from_data = from_data

    def data_for(self, new: Table | ArrayLike | None) -> dict[str, Any]:
        """New rows are predicted without censoring or truncation."""
        X = self.design.encode(new)
        data = {name: value for name, value in self.data.items() if name not in (*_LIMITS, "Z")}
        data.pop("weights", None)
        if self.weights_column in (
            frame := columns.as_frame(new, "new") if self.weights_column else {}
        ):
            data["weights"] = checked("weights", columns.tidy(frame[self.weights_column]))
        return data | {"X": X, "y": self.design.responses(new, len(X))}

    def predictions(
        self,
        draws: Draws,
        new: Table | ArrayLike | None,
        of: str,
        groups: str | Sequence[str],
        key: np.ndarray,
    ) -> tuple[dict[str, np.ndarray], dict, dict]:
        known_names("groups", [str(groups)], ("given", "population", "typical"))

        def predicted(key: Array, p: Tree, data: Tree) -> Tree:
            return density.simulate(key, p, data) if of == "record" else {of: data["X"] @ p["beta"]}

        data = self.data if new is None else self.data_for(new)
        return (
            over_draws("predict", predicted, draws, as_arrays(data), key, prediction.MOST_NUMBERS)[
                0
            ],
            {},
            {},
        )

    def fold(self, held_out: np.ndarray, index: np.ndarray) -> Self:
        model, weights = copy.copy(self), self.data.get("weights", np.ones(len(held_out)))
        values = {n: x for n, x in self.data.items() if not n.endswith("_missing")}
        design = dataclasses.replace(
            self.design, X=values["X"], y=values["y"], index=self.observed_rows
        )
        prior = None if self._from_data else self.prior
        Linear.__init__(
            model, self._name, design, prior, values | {"weights": weights * (1 - held_out)}
        )
        model.data |= as_arrays({"held_out": (index, weights)})
        model.derived, model.keep, model.tail_index = density.of_fold, [], {}
        model.dims = {"beta": model.dims["beta"]}
        return model

    def _remarks(self) -> list[str]:
        remarks = ["Each record's weight divides its residual variance."] * ("weights" in self.data)
        if (
            isinstance(self.prior, priors.EmpiricalBayesG)
            and (self.g or 1) < 2 * reduction.SMALLEST_G
        ):
            remarks.append("g is estimated as 0, which holds the slopes at their prior mean.")
        return remarks


def tails(given: Mapping[str, Any]) -> dict[str, Any]:
    """The degrees of freedom of t errors, or their prior, as far as `given` has them."""
    found: dict[str, Any] = {"nu": number_between("nu", given["nu"])} if "nu" in given else {}
    return found | (
        {"nu_prior": nu_prior("nu_prior", given["nu_prior"])} if "nu_prior" in given else {}
    )


def _observed(values: Data, design: Design) -> dict[str, Any]:
    """The model's data for the rows that have a response, checked."""
    data, seen = dict(values), ~np.isnan(values["y"])
    for name in set(_LIMITS) & set(data):
        if np.shape(data[name]) != (2, len(seen)):
            raise InputError(
                f"{name} must have a low and a high limit for each y, as (2, {len(seen)})."
            )
        data[name] = data[name][:, seen]
    places = Places({"y": design.response}, design.index[~np.isnan(design.y)])
    if "weights" in data:
        weights = numbers("weights", data["weights"], len(seen))
        data["weights"] = weights[seen]
        places.require("weights", CHECKS["weights"][0](weights[seen]), CHECKS["weights"][1])
        data |= {} if seen.all() else {"weights_missing": np.where(weights > 0, weights, 1)[~seen]}
    if not seen.all():
        data |= {"X": data["X"][seen], "y": data["y"][seen], "X_missing": data["X"][~seen]}
    data["family"].check(data, places)
    return data | ({"y": np.clip(data["y"], *data["censored"])} if "censored" in data else {})


def _reduced(data: dict[str, Any], prior: priors.Prior, design: Design) -> dict[str, Any]:
    """The canonical form, and what the sampler needs if that does not hold the whole likelihood."""
    weights, improper = data.get("weights"), reduction.precision_kernel(prior)[1] == 0
    if "censored" in data and improper and censored_side(data["y"], data).all():
        raise InputError("Every response is censored, so only a proper prior will do.")
    form = reduction.reduce(data["X"], data["y"], prior, design, weights)
    if not density.is_plain(data):
        limits.require_proper(data | {"canonical": form}, prior, design)
        return {"canonical": form, "Z": data["X"] @ form.from_z}
    if weights is not None:
        form = form.replace(log_constant=form.log_constant + np.log(weights[weights > 0]).sum() / 2)
    return {"canonical": form}
