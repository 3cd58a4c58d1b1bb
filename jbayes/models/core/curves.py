"""Random regression: heritabilities and breeding values at chosen values of its covariates."""

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jbayes.errors import InputError, known_names, listing
from jbayes.inference.fit import Fit
from jbayes.inference.mapping import over_draws
from jbayes.inputs import columns, ids
from jbayes.inputs.annotations import Labels, Table
from jbayes.inputs.encoding import with_levels
from jbayes.inputs.formulas import new_columns
from jbayes.models.core.breeding import WithBreedingValues
from jbayes.models.core.records import with_records
from jbayes.models.predictor.covariances import correlations_of
from jbayes.models.predictor.terms import complete, random_terms
from jbayes.numerics.records import Array, Tree, Values

if TYPE_CHECKING:
    import pandas as pd

    from jbayes.models.core.merit import Merit
    from jbayes.models.equations.blup import Blup

# With more points than this, the correlations between them are not reported.
_MOST_CORRELATED = 20


class WithCurves(WithBreedingValues):
    """The part of `CoreModel` that evaluates genetic slopes."""

    spec: Any

    def h2_along(self, fit: Fit, at: Table, *, trait: str | None = None) -> Fit:
        """A `Fit` of `h2`, `var_genetic` and `var_phenotypic` at each point of a random regression.

        Each is (chain, draw, point). For up to 20 points it also has `corr_genetic`, the genetic
        correlations between them.

        Args:
            fit: From `jb.sample`.
            at: A row for each point, with the covariates of the random slopes, such as
                `{"dim": [30, 150, 305]}`; and the column of `residual_by`, if the model has one.
            trait: The trait's name, if there are several.

        Example:
            >>> import jbayes as jb
            >>> tests = {"id": list("aaabbb"), "t": [-1, 0, 1] * 2, "y": [20, 24, 27, 22, 21, 19]}
            >>> genetic, known = {"id": jb.Animal()}, {"id": [[2, 0], [0, 1]], "residual": 1}
            >>> model = jb.models.mixed("y ~ t + (t | id)", tests, genetic=genetic, variances=known)
            >>> curve = model.h2_along(jb.exact(model).sample(seed=1), {"t": [0, 1]})
            >>> curve.draws["h2"].mean((0, 1)).round(3).tolist()
            [0.667, 0.75]
        """
        if not isinstance(fit, Fit):
            raise InputError("This needs draws; for an exact posterior, pass its sample().")
        self.require_own(fit)
        if self._trait_place(trait) is not None:
            own = self.trait(fit, trait)  # type: ignore[attr-defined]
            return own.model.h2_along(own, at)
        frame, merit, response = columns.as_frame(at, "at"), self.merit(), self.spec.response
        self._require_slopes(merit)
        Z = [
            None if g.effect.is_intercept or g.roles else term.centred(g.effect.encode(frame))
            for g, term in zip(self.groupings, self.data["terms"], strict=False)
        ]
        strata = np.zeros(len(frame), int)
        if column := response.columns.get("residual_by"):
            coded = with_levels(new_columns(frame, [column])[column], response.strata)
            strata = coded.cat.codes.to_numpy(int)
        additive = [part.term for part in merit.parts]

        def along(_: Array, p: Values, data: Tree) -> Values:
            return _variances(complete(p, data), data, Z, additive, strata)

        values, labels = over_draws("h2_along", along, fit.raw, self.data)[0], _labels(frame)
        dims = {name: ["point", "other_point"][: x.ndim - 3] for name, x in values.items()}
        coords = {"point": labels, "other_point": labels}
        return fit._offspring(values, "draws along the curve", True, dims, coords)

    def breeding_values_along(
        self,
        posterior: "Fit | Blup",
        at: Table,
        animals: Labels | None = None,
        *,
        total: bool = False,
        trait: str | None = None,
    ) -> "pd.DataFrame":
        """The table of `breeding_values`, by (animal, point) of a random regression.

        Args:
            posterior: From `jb.sample` or `jb.exact`.
            at: A row for each point, with the covariates of the genetic slopes.
            animals: Their ids; by default, all.
            total: Give each animal's sum over the points, such as a 305-day yield.
            trait: The trait's name, if there are several.

        Example:
            >>> import jbayes as jb
            >>> tests = {"id": list("aaabbb"), "t": [-1, 0, 1] * 2, "y": [20, 24, 27, 22, 21, 19]}
            >>> genetic, known = {"id": jb.Animal()}, {"id": [[2, 0], [0, 1]], "residual": 1}
            >>> model = jb.models.mixed("y ~ t + (t | id)", tests, genetic=genetic, variances=known)
            >>> values = model.breeding_values_along(jb.exact(model), {"t": [-1, 1]}, ["a"])
            >>> values["ebv"].round(2).tolist()
            [-0.38, 2.95]
        """
        import pandas as pd

        frame, merit = columns.as_frame(at, "at"), self.merit()
        weights, chosen = self.curve_weights(frame, trait), merit.locate("animals", animals)
        table = self.values_of(posterior, merit, weights.sum(0)[None] if total else weights, chosen)
        if total:
            return table.set_axis(pd.Index(merit.ids[chosen], name=merit.column))
        points = frame.iloc[:, 0] if frame.shape[1] == 1 else _labels(frame)
        names = [merit.column, frame.columns[0] if frame.shape[1] == 1 else "point"]
        return table.set_axis(pd.MultiIndex.from_product([merit.ids[chosen], points], names=names))

    def curve_weights(self, at: Table, trait: str | None) -> np.ndarray:
        """The weights of an animal's genetic coefficients at each point: (point, coefficient)."""
        frame, merit, place = columns.as_frame(at, "at"), self.merit(), self._trait_place(trait)
        widest = self._require_slopes(merit)
        blocks = []
        for source in self._sources(widest.term)[1]:
            effect = source.model.groupings[source.term].effect
            wanted = place is None or source.model.design.response == trait
            blocks.append(
                effect.encode(frame) if wanted else np.zeros((len(frame), len(effect.labels)))
            )
        return np.hstack(blocks)

    def _trait_place(self, trait: str | None) -> int | None:
        if trait is None and self.traits:
            raise InputError(f"Say which trait is meant: {listing(self.traits)}.")
        if trait is not None and not self.traits:
            raise InputError("trait= is for a model of several traits.")
        known_names("trait", [trait] * (trait is not None), self.traits)
        return None if trait is None else list(self.traits).index(trait)

    def _require_slopes(self, merit: "Merit") -> Any:
        """The genetic part that has slopes. It is an error if there is none."""
        widest = max(merit.parts, key=lambda part: len(part.labels))
        sources = [] if widest.term is None else self._sources(widest.term)[1]
        own = [source.model.groupings[source.term] for source in sources]
        if all(each.effect.is_intercept or each.roles for each in own):
            raise InputError("The genetic effect has no slopes, as (legendre(age, 2) | id) would.")
        return widest


def _variances(
    p: Values, data: Tree, Z: list[Any], additive: list[Any], strata: np.ndarray
) -> Values:
    family, count = data["family"], len(strata)
    if "stratum" in data:
        each = (with_records(data, {"stratum": np.array([k])}) for k in range(len(data["strata"])))
        total = jnp.stack([family.residual_variance(p, own) for own in each])[strata]
    else:
        total = jnp.full(count, family.residual_variance(p, data))
    total, genetic = total + p.get("var_genomic", 0.0), jnp.zeros((count, count))
    genetic += p["var_genomic"] if None in additive else 0.0
    for index, (term, own) in enumerate(zip(random_terms(data), Z, strict=True)):
        if own is None:
            covariance = jnp.full((count, count), term.variance(p))
        else:
            covariance = (
                own @ (term.covariance(p) * (1 if term.kinship is None else term.kinship)) @ own.T
            )
        total += jnp.diagonal(covariance)
        genetic += term.multiple * covariance * (index in additive)
    variances = jnp.diagonal(genetic)
    found = {"h2": variances / total, "var_genetic": variances, "var_phenotypic": total}
    if 1 < count <= _MOST_CORRELATED:
        found["corr_genetic"] = correlations_of(genetic)
    return found


def _labels(frame: "pd.DataFrame") -> np.ndarray:
    each = [[f"{name}={x}" for x in ids.labels(name, column)] for name, column in frame.items()]
    if len(set(labels := [" ".join(row) for row in zip(*each, strict=True)])) < len(labels):
        raise InputError("at repeats a point.")
    return np.array(labels)
