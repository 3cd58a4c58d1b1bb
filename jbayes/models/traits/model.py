"""`SeveralTraits`: what `mixed` returns for a list of formulas."""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes import random
from jbayes.errors import InputError, known_names
from jbayes.inference.fit import Fit
from jbayes.inference.mapping import over_draws
from jbayes.inference.outcome import Outcome
from jbayes.inference.prediction import MOST_NUMBERS
from jbayes.inputs import columns
from jbayes.inputs.annotations import Table
from jbayes.model.data import as_arrays
from jbayes.model.model import Model, Observations
from jbayes.model.space import Space
from jbayes.model.supports import real
from jbayes.models.builtin import BuiltIn, numbers, same_values
from jbayes.models.core import density, predictions, priors, records, solving
from jbayes.models.core.derived import CANDIDATES, SUMMED
from jbayes.models.core.genetic_parts import Source
from jbayes.models.core.model import CoreModel
from jbayes.models.core.predictions import NewRows
from jbayes.models.core.specification import Options
from jbayes.models.predictor.coefficients import Independent
from jbayes.models.predictor.terms import rows_of
from jbayes.models.traits import overlap, parts, reading, reporting
from jbayes.models.traits.stacking import Stack
from jbayes.models.whitened import sampler
from jbayes.numerics.records import Array, Tree, Values
from jbayes.results.draws import Draws

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from jbayes.models.equations.blup import Blup
    from jbayes.models.exact import MarginalLaw
    from jbayes.models.predictor.grouping import Grouping

_OF_ONE_TRAIT = "{} is for one trait at a time. Call it on model.trait(fit, name)."


class SeveralTraits(CoreModel):
    """Traits with a formula each. Their residuals, and the terms that they share, are correlated."""

    earlier_defaults = ""
    # So that `plot_predictive` asks `check_of_incomplete`.
    is_incomplete = True

    def __init__(
        self,
        formulas: Sequence[str],
        table: Table,
        options: Options,
        correlated: Mapping[Any, bool] | None,
    ) -> None:
        read = reading.read(formulas, table, options)
        each, joints = parts.parts_of(read, options, correlated)
        self._options, self.method = options, ""
        self._stack = Stack(read, each, joints, overlap.links(read, each, joints))
        self.traits = [trait.name for trait in read.traits]
        data = self._stacked(self._breeding_data(options.candidates))
        count = data["traits"][-1].beta[1]
        params = {"beta": real(count)} if count else {}
        params |= density.scale_supports(data) | density.effect_supports(data)
        shapes = Space.of(params).shapes()
        reported = jax.eval_shape(reporting.derived, shapes, data)
        ratios = jax.eval_shape(reporting.ratios_of_traits, shapes, data)
        dims, coords = reporting.labels(self._stack, data, {n: list(x) for n, x in ratios.items()})
        dims, coords = map(operator.or_, (dims, coords), self._breeding_labels(data, dims))
        dims = {name: own for name, own in dims.items() if name in params or name in reported}
        improper = [
            f"{n}: {p.own_normalized}"
            for n, p in zip(self.traits, each, strict=True)
            if p.own_normalized is not True
        ]
        BuiltIn.__init__(
            self,
            "",
            {},
            density.log_density,
            params,
            data,
            log_likelihood=log_likelihood,
            sample_prior=None if improper else density.sample_prior,
            simulate=density.simulate,
            derived=reporting.derived if reported else None,
            dims=dims,
            coords={
                name: x for name, x in coords.items() if any(name in own for own in dims.values())
            },
            init=sampler.start if "whitening" in data else solving.start,
            sampler=self._sampler(Space.of(params), data),
            normalized="; ".join(improper) or True,
        )
        self.keep = self._kept_by_default()
        self._describe()

    @property
    def groupings(self) -> "Sequence[Grouping]":
        return list(self._stack.reading.groupings.values())

    @property
    def flat_terms(self) -> Sequence[str]:  # type: ignore[override]
        return ()

    @property
    def observed_rows(self) -> "pd.Index":
        return self._stack.reading.table.index

    @property
    def table(self) -> "pd.DataFrame":
        return self._stack.reading.table

    def observations(self) -> dict[str, Observations]:
        y = np.where(self.data["weights"] > 0, self.data["y"], np.nan)
        return {"y": Observations(y.reshape(-1, len(self.traits)), "y")}

    def constants(self) -> dict[str, Any]:
        return {}

    def trait(self, fit: Fit, name: str) -> Fit:
        """One trait's part of a fit, under the names that a model of it alone would have.

        It has that model's marginal means, contrasts, predictions and plots.

        Args:
            fit: From `jb.sample`, or the `sample()` of an exact posterior.
            name: The trait's response.

        Example:
            >>> import jbayes as jb
            >>> lambs = {"sire": list("aabbcc"), "gain": [9, 8, 6, 7, 9, 9], "fat": [3, 4, 2, 2, 6, 5]}
            >>> known = {"sire": [[1, 0.2], [0.2, 1]], "residual": [[4, 0], [0, 4]]}
            >>> formulas = ["gain ~ (1 | sire)", "fat ~ (1 | sire)"]
            >>> model = jb.models.mixed(formulas, lambs, variances=known)
            >>> fat = model.trait(jb.exact(model).sample(1000, seed=1), "fat")
            >>> fat.draws["u_sire"].shape
            (1, 1000, 3)
        """
        known_names("name", [name], self.traits)
        if not isinstance(fit, Fit):
            raise InputError("This needs draws; for an exact posterior, pass its sample().")
        self.require_own(fit)
        part = self._stack.parts[index := self.traits.index(name)]
        own = functools.partial(_of_trait, index, tuple(part.params), part.derived)
        values = over_draws("trait", own, fit.raw, (self.data, part.data))[0]
        dims = {quantity: own for quantity, own in part.dims.items() if quantity in values}
        draws = Draws(values, fit.raw.groups, dims=dims, coords=part.coords)
        about = {"source": f"{draws.chains:,} × {draws.length:,} draws for the trait {name}"}
        return Fit(Outcome(draws, [fit.raw_verdict], about), part)

    def data_for(self, new: NewRows) -> Tree:
        """A trait that is blank in a row, or has no column, does not count towards its density."""
        data = self._data_of(new, self._names, True, blanks=True)
        return data if np.isfinite(data["y"]).any() else self._data_of(new, self._names, True)

    def predictions(
        self, draws: Draws, new: NewRows, of: str, groups: str | Sequence[str], key: np.ndarray
    ) -> tuple[dict[str, np.ndarray], dict, dict]:
        given = self._given_terms(groups)
        data = self._data_of(
            self._stack.reading.table if new is None else new, given, of == "record"
        )
        predicted = functools.partial(_predicted, of, tuple(given), groups == "typical")
        values = over_draws("predict", predicted, draws, as_arrays(data), key, MOST_NUMBERS)[0]
        return values, dict.fromkeys(values, ("row", "trait")), {"trait": self.traits}

    def exact_predictions(
        self, posterior: "Blup", new: Table | None
    ) -> "tuple[MarginalLaw, pd.Index]":
        """The law of the rows that `jb.exact` predicts, and their index."""
        import pandas as pd

        frame = self._stack.reading.table if new is None else columns.as_frame(new, "new")
        law = posterior.response(self._data_of(frame, self._names, True))
        return law, pd.MultiIndex.from_product(
            [frame.index.to_flat_index(), self.traits], names=["row", "trait"]
        )

    def check_of_incomplete(self, fit: Fit) -> "Figure":
        raise InputError(_OF_ONE_TRAIT.format("plot_predictive"))

    def cells(self, *args: Any) -> Any:
        raise InputError(_OF_ONE_TRAIT.format("A marginal mean"))

    def covariate_range(self, name: str) -> Any:
        return self.cells()

    def centred(self) -> None:
        return None

    def require_comparable(self, other: Model) -> None:
        super().require_comparable(other)
        if isinstance(other, SeveralTraits):
            for pair in zip(self._stack.parts, other._stack.parts, strict=True):
                pair[0].require_same_flat_terms(pair[1])

    @property
    def _names(self) -> list[str]:
        return list(self._stack.reading.groupings)

    def _sources(self, term: int) -> tuple[list[str], list[Source]]:
        joint, each = self._stack.joints[self._names[term]], self._stack.parts
        ends = np.cumsum([len(part.spec.labels) + part.spec.family.has_location for part in each])
        firsts = [end - len(part.spec.labels) for end, part in zip(ends, each, strict=True)]
        return joint.labels, [
            Source(each[m.trait], m.place, firsts[m.trait]) for m in joint.members
        ]

    def _data_of(self, new: Any, given: list[str], of_records: bool, blanks: bool = False) -> Tree:
        each = []
        for trait, part in zip(self._stack.reading.traits, self._stack.parts, strict=True):
            pairs = zip(part.groupings, trait.joint_names, strict=True)
            own = part._data_of(new, [g.name for g, name in pairs if name in given], of_records)
            weights = np.where(own.get("weights", 1) > 0, own.get("weights", 1), 1)
            seen = ~np.isnan(own["y"]) | (not blanks)
            each.append(own | {"weights": weights * seen, "y": np.where(seen, own["y"], 0)})
        if blanks and not any(own["weights"].any() for own in each):
            return {"y": np.full(1, np.nan)}
        places, levels = (
            [np.arange(len(each[0]["y"]))] * len(each),
            [rows_of(own).levels for own in each],
        )
        entries = self._stack.records(each, places, levels, self.data["family"])
        terms = zip(entries["rows"].levels, self.data["terms"], strict=True)
        fresh = tuple(np.zeros(max(i.max() + 1 - term.structure.size, 0)) for i, term in terms)
        return records.with_records(self.data, entries) | {"new_levels": fresh}

    def _swap(self, given: dict[str, Any]) -> None:
        changed = [
            name for name in given if name != "y" and not same_values(given[name], self.data[name])
        ]
        self._require_unchanged(given, changed)
        y = numbers("y", given.get("y", self.data["y"]), len(self.data["y"])).reshape(
            -1, len(self.traits)
        )
        stack, swapped, holds_priors = self._stack, [], "terms" in given
        for t, (trait, part) in enumerate(zip(stack.reading.traits, stack.parts, strict=True)):
            held = {
                name: x for name, x in part.data.items() if name in priors.ENTRIES and holds_priors
            }
            swapped.append(part.with_data(held | {"y": y[trait.records, t]}))
        self._stack = Stack(stack.reading, swapped, stack.joints, stack.links)
        self.data = self._stacked({n: x for n, x in self.data.items() if n in (CANDIDATES, SUMMED)})
        self._describe()

    def _stacked(self, constants: Tree) -> Tree:
        self.built, data = self._stack.built, as_arrays(self._stack.data() | constants)
        normal_prior = data["beta_prior"] is None or isinstance(data["beta_prior"], Independent)
        return self._with_system(data, True, normal_prior and not data["family"].thresholds)

    def _method(self, data: Tree) -> str:
        spec = dataclasses.replace(self._stack.parts[0].spec, options=self._options)
        method = solving.method_of(spec, data, self._solver)
        return "hmc" if method == "plain" else method

    def _describe(self) -> None:
        self.title = (
            f"Mixed model for {len(self.traits)} traits in {len(self.observed_rows):,} records:"
        )
        self.data_dims = {"y": ("row", "trait")}
        self.priors, self.remarks = (
            reporting.priors(self._stack, self.data),
            reporting.remarks(self._stack),
        )


def log_likelihood(p: Values, data: Tree) -> Array:
    """One term for each record."""
    return density.log_likelihood(p, data).reshape(-1, data["family"].width).sum(1)


def _of_trait(
    index: int, names: tuple[str, ...], derived: Any, key: Array, p: Values, both: Tree
) -> Values:
    data, own_data = both
    found = {name: x for name, x in data["traits"][index].values(p, data).items() if name in names}
    return {name: found[name] for name in names if name in found} | (
        derived(found, own_data) if derived else {}
    )


def _predicted(
    of: str, given: tuple[str, ...], typical: bool, key: Array, p: Values, data: Tree
) -> Values:
    family, (first, second) = data["family"], random.split(key)

    def of_predictor(key: Array, p: Values, eta: Array, variance: Array, _: Tree) -> Values:
        if of != "record":
            return {of: eta if of == "link" else family.mean_over(p, eta, variance, data)}
        # The effects that are averaged over are drawn for each record, since its traits share them.
        for index, (term, Z) in enumerate(zip(data["terms"], data["rows"].Z, strict=True)):
            if not (term.name in given or term.is_fixed or typical):
                root = jnp.linalg.cholesky(
                    term.covariance(p) * (1 if term.kinship is None else term.kinship)
                )
                noise = random.normal(second, (len(Z) // family.width, term.width), stream=index)
                eta += (Z * (noise @ root.T).repeat(family.width, axis=0)).sum(1)
        return family.simulate(key, p, eta, data)

    found = predictions.with_groups(of_predictor, given, typical, first, p, data)
    return {name: x.reshape(-1, family.width) for name, x in found.items()}
