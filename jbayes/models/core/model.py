"""`CoreModel`: what `glm`, `mixed`, `survival` and `markers` return."""

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jbayes.errors import InputError, listing
from jbayes.inference.likelihood import DIC, log_likelihood
from jbayes.inference.mapping import over_draws
from jbayes.inference.prediction import MOST_NUMBERS
from jbayes.model.centring import Affine, Centred
from jbayes.model.data import as_arrays
from jbayes.model.space import Space
from jbayes.model.supports import Support, real
from jbayes.models.builtin import same_values
from jbayes.models.core import (
    density,
    derived,
    earlier,
    new_data,
    priors,
    records,
    solving,
    wording,
)
from jbayes.models.core.curves import WithCurves
from jbayes.models.core.genetic_parts import MOST_STORED
from jbayes.models.core.predictions import WithPredictions
from jbayes.models.core.specification import Specification
from jbayes.models.equations import centring
from jbayes.models.equations.blup import Blup
from jbayes.models.equations.integrated import Integrated
from jbayes.models.equations.iterative import IterativeBlup
from jbayes.models.families.times import Weibull
from jbayes.models.predictor import coefficients
from jbayes.models.predictor.coefficients import JointNormal, Orthogonalised
from jbayes.models.predictor.structures import Unrelated
from jbayes.models.predictor.terms import fixed_term, random_terms, rows_of
from jbayes.models.spectral.bases import Spectra
from jbayes.models.whitened import sampler
from jbayes.numerics.records import Tree
from jbayes.results.draws import Draws

if TYPE_CHECKING:
    from jbayes.models.predictor.grouping import Grouping
    from jbayes.samplers.protocol import Sampler

_MOST_COEFFICIENTS_STORED = 50_000
# However costly a factorisation is, `loo` uses at least this many draws of the variances.
_FEWEST_FOR_LOO = 400


class CoreModel(WithPredictions, WithCurves):
    """A linear predictor, a family and their priors.

    `entries` holds the response and what goes with it, such as weights, for all rows of the design.
    """

    _beta_words: dict[str, str]

    def __init__(self, spec: Specification, entries: dict[str, Any]) -> None:
        self.spec, self.design, self.method = spec, spec.design, ""
        seen, design = ~np.isnan(spec.design.y), spec.design
        data = records.take(entries, seen) | spec.response.constants() | {"known": spec.known}
        spec.family.check(data, spec.response.places(design))
        self.built = records.terms_of(spec, data, solving.is_gaussian(spec, data))
        terms, groups = [each.term for each in self.built], spec.groupings
        levels = [g.level for g in groups] + (
            [design.large_factor.codes] if design.large_factor else []
        )
        entries = entries | records.design_entries(
            spec, terms, design.X, levels, [g.effect.Z for g in groups]
        )
        covariates = {name: x for name, x in entries.items() if name in records.COVARIATES}
        data |= records.take(covariates, seen) | {"unseen": records.take(covariates, ~seen)}
        data |= {"new_levels": tuple(np.zeros(0) for _ in terms)} | self._constants()
        data = self._completed(data, {}, True)
        if not (params := self._supports(data)):
            raise InputError('The formula has no term; write "y ~ 1" for an intercept alone.')
        normalized, (dims, coords) = wording.normalized(spec, data), self._labels(data)
        starts = {"plain": None} | dict.fromkeys(solving.WHITENED, sampler.start)
        super().__init__(
            "",
            {},
            density.log_density,
            params,
            data,
            log_likelihood=density.log_likelihood,
            sample_prior=density.sample_prior if normalized is True else None,
            simulate=density.simulate,
            derived=derived.derived if derived.is_wanted(data) else None,
            dims=dims,
            coords=coords,
            init=starts.get(self.method, solving.start),
            sampler=self._sampler(Space.of(params), data),
            normalized=normalized,
        )
        self.keep = self._kept_by_default()
        self._describe()

    @property
    def groupings(self) -> "Sequence[Grouping]":
        return self.spec.groupings

    @property
    def flat_terms(self) -> Sequence[str]:  # type: ignore[override]
        """A large factor has no columns to compare, and its levels are in `normalized`."""
        flat = set(wording.flat_terms(self.spec, self.data))
        return [label for label in self.design.labels if label in flat]

    @property
    def earlier_defaults(self) -> str:  # type: ignore[override]
        spec, advice = self.spec, "If it was made by jbayes {}, build the model with {}."
        if self.method == "hmc" and self._solver is not None and not spec.options.method:
            return advice.format("0.2.0", 'method="collapsed" or method="gibbs"')
        if self.method == "spectral" and not spec.options.method:
            return advice.format("0.3.0", 'method="gibbs" or method="collapsed"')
        if self.method == "plain" and spec.beta_prior is None:
            return advice.format("0.1.0", 'beta_prior="normal"')
        centred = any(
            term.bases is not None or term.shares is not None or np.isfinite(columns.sizes).any()
            for term, _, columns, *_ in self.built[: len(spec.groupings)]
        )
        return advice.format("0.1.0", "centre=False") * centred

    def as_stored(self, stored: Mapping[str, Any]) -> Self:
        return earlier.as_stored(self, stored)

    @property
    def has_variances_of_effects(self) -> bool:
        """Whether some effects have an unknown sd, which gives the posterior a funnel."""
        unknown = any(term.priors for term in self.data["terms"]) or "panel" in self.data
        return unknown or (bool(self.data["terms"]) and "sigma" in self.params)

    def exact(self) -> Blup:
        """The normal posterior given the variances, whose means are BLUPs and variances PEVs."""
        if self._solver is None or "panel" in self.data:
            raise InputError("This model has no closed-form posterior. Use jb.sample(model).")
        unknown = [term.name for term in self.data["terms"] if term.priors]
        if unknown := unknown + ["residual"] * ("sigma" in self.params):
            raise InputError(
                f"An exact posterior needs every variance in variances=; {listing(unknown)} "
                "is missing. To estimate them, use jb.sample(model)."
            )
        if not self._solver.invertible:
            return IterativeBlup(self, self.built)
        return Blup(self, self._solver.equations)

    @property
    def factorable(self) -> bool:
        """Whether the effects can be integrated out."""
        return self._solver is not None and "panel" not in self.data and self._solver.factorable

    def integrated(self) -> Integrated | None:
        """The model of the variances alone, for the evidence; None unless the model is Gaussian."""
        if self._solver is None or "panel" in self.data:
            return None
        if not self.factorable:
            raise InputError(
                "This needs the effects integrated out, and the equations are too large to "
                "factorise. Compare the models on fewer records, or by jb.cross_validate."
            )
        scales = self.space.subset(density.scale_supports(self.data))
        return Integrated(self.data, self._solver.equations, scales)

    def held_out_log_likelihood(self, draws: Draws) -> tuple[np.ndarray, int]:
        """Each record's log density given the other records and the variances; and the thinning used.

        The effects are integrated out, because importance sampling cannot leave out a record that
        has largely determined its own effect.
        """
        if self.data["family"].repeats(self.data).max() > 1:
            raise InputError(
                "A row of this model stands for several records, and loo would leave them all out "
                "at once. Use jb.cross_validate, or give each record a row."
            )
        if not (self.factorable and (integrated := self.integrated())):
            return log_likelihood(draws, self)
        most = min(integrated.affordable(_FEWEST_FOR_LOO), MOST_NUMBERS // len(self.data["y"]))
        step = max(min(math.ceil(draws.chains * draws.length / most), draws.length // 4), 1)
        terms = integrated.held_out(integrated.points(draws.thinned(step)))
        return terms.reshape(1, len(terms), -1, draws.chains), step

    def deviance_information(self, draws: Draws) -> DIC | None:
        """With random effects: the DIC conditional on them, with Spiegelhalter's penalty.

        Half the variance of the deviance would be a poor penalty here. The deviance varies with the
        residual's share of the variance, even where that hardly changes the predictions.
        """
        if not (random_terms(self.data) or "panel" in self.data):
            return None

        def deviance(of: Draws) -> float:
            totals = over_draws(
                "log_likelihood", lambda _, p, d: density.log_likelihood(p, d).sum(), of, self.data
            )
            return -2 * float(totals[0].mean())

        means = {n: x.mean((-2, -1), float, keepdims=True) for n, x in draws.values.items()}
        if "sigma" in means:
            means["sigma"] = np.sqrt(np.mean(draws.values["sigma"] ** 2.0, (-2, -1), keepdims=True))
        mean = deviance(draws)
        penalty = mean - deviance(Draws(means, np.zeros(1, int)))
        return DIC(mean + penalty, mean, penalty)

    def centred(self) -> Centred | None:
        data = self.data
        if "held_out" in data or fixed_term(data) is not None or "whitening" in data:
            return None
        if derived.SUMMED in data and any(data[derived.SUMMED].groups):
            return None
        if self.method == "plain":
            return self._orthogonalised()
        names = [f"{kind}_{term.name}" for term in data["terms"] for kind in ("sd", "var", "cov")]
        names += ["var_residual", "var_genomic", derived.GENOMIC, derived.CANDIDATES, derived.TOTAL]
        return self._restated(*centring.centred(data, [*self.params, *names]))

    def fold(self, held_out: np.ndarray, index: np.ndarray) -> Self:
        model, data = copy.copy(self), self.data
        weights = data.get("weights", np.ones(len(held_out)))
        changes: dict[str, Any] = {
            "weights": weights * (1 - held_out),
            "held_out": (index, weights),
        }
        changes["lost"] = [
            1.0 * (np.bincount(level, changes["weights"])[level[index]] == 0)
            if type(term.structure) is Unrelated
            else np.zeros(len(index))
            for term, level in zip(random_terms(data), rows_of(data).levels, strict=False)
        ]
        model.built = records.terms_of(self.spec, data | changes, self._solver is not None)
        model.data = model._completed(data | changes, {}, True, may_lack_categories=True)
        model.derived, model.keep = derived.derived, []
        model.dims = {name: dims for name, dims in self.dims.items() if name in self.params}
        return model

    def _swap(self, given: dict[str, Any]) -> None:
        old, spec = self.data, self.spec
        held = {name: given[name] for name in priors.ENTRIES if name in given}
        data, structural = new_data.checked(spec, old, given)
        self._take_rows(data.get("X"), data[spec.family.response], spec.hides_intercept)
        self.spec = dataclasses.replace(spec, design=self.design)
        if structural:
            self.built = records.terms_of(self.spec, data, self._solver is not None)
        words, proper = self._beta_words, held.get("cutpoint_prior") is not None
        self.data = self._completed(data, held, structural, proper)
        if "beta_prior" in held and not same_values(held["beta_prior"], old["beta_prior"]):
            self._beta_words = {"beta": "as given in data"}
        elif "beta_prior" in held:
            self._beta_words = words
        others = given.keys() - {*priors.ENTRIES, *new_data.SWAPPED}
        changed = [name for name in others if not same_values(given[name], old[name])]
        self._require_unchanged(given, changed)
        self._describe()

    def _completed(
        self, data: Tree, held: Tree, structural: bool, may_lack_categories: bool = False
    ) -> Tree:
        """`data` with its summaries, priors and equations. `structural` says that X or the weights
        changed.
        """
        data = data | priors.summaries(self.spec, data, may_lack_categories)
        data = as_arrays(new_data.holding(data | self._priors(data, structural), held))
        return self._with_system(data, structural, solving.is_gaussian(self.spec, data))

    def _with_system(self, data: Tree, structural: bool, gaussian: bool) -> Tree:
        """`data` with the equations, eigenbases or whitening that the sampler needs."""
        if structural:
            self._solver = solving.Solver(data, self.built) if gaussian else None
            self.method = self.method or self._method(data)
            if self.method == "spectral":
                spectra = Spectra.of(data, self.groupings, *self._further_bases(data))
                data["system"] = as_arrays(spectra)
            elif (
                self._solver
                and self.method not in solving.WHITENED
                and (data["terms"] or "panel" not in data)
            ):
                data["system"] = as_arrays(self._solver.system(self.method))
        if self.method in solving.WHITENED:
            return solving.with_whitening(self.method, data, self.built)
        return data

    def _further_bases(self, data: Tree) -> list[Any]:
        return []

    def _constants(self) -> dict[str, Any]:
        spec, found = self.spec, dict[str, Any]()
        if isinstance(spec.family, Weibull):
            count = len(spec.labels) * (spec.options.mean is None)
            found["slopes"] = np.arange(spec.labels[:1] == ["Intercept"], count)
        return found | self._breeding_data(spec.options.candidates)

    def _priors(self, data: Tree, structural: bool) -> dict[str, Any]:
        found, self._beta_words = priors.entries(self.spec, self.built, data)
        return found

    def _method(self, data: Tree) -> str:
        return solving.method_of(self.spec, data, self._solver)

    def _sampler(self, space: Space, data: Tree) -> "Sampler | None":
        return solving.sampler_of(self.method, space, data)

    def _supports(self, data: Tree) -> dict[str, Support]:
        count, found = len(self.spec.labels) * (self.spec.options.mean is None), {}
        if count and (self._solver is not None or fixed_term(data) is not None):
            found["beta"] = real(count)
        elif count:
            found["beta"] = Orthogonalised((count,), priors.axes(self.spec, data))
        return found | density.scale_supports(data) | density.effect_supports(data)

    def _labels(self, data: Tree) -> tuple[dict, dict]:
        dims, coords = wording.labels(self.spec, self.built, data)
        own_dims, own_coords = self._breeding_labels(data, dims)
        return dims | own_dims, coords | own_coords

    def _kept_by_default(self) -> list[str] | None:
        most = dict.fromkeys(self.params, MOST_STORED) | {"beta": _MOST_COEFFICIENTS_STORED}
        stored = [name for name, support in self.params.items() if support.size <= most[name]]
        if len(stored) == len(self.params) and "panel" not in self.data:
            return None
        traced = self.traced_derived()
        results = traced.program.results if traced else {}
        return stored + [
            n for n, x in results.items() if n != derived.TOTAL or x.size <= MOST_STORED
        ]

    def _describe(self) -> None:
        spec, data = self.spec, self.data
        self.title = f"{wording.kind(spec)} for {len(rows_of(data).X):,} records: {spec.formula}"
        self.priors = wording.priors(spec, self.built, data, self._beta_words)
        self.remarks = wording.remarks(spec, data)

    def _orthogonalised(self) -> Centred | None:
        """A model without terms, on a basis that makes its columns orthonormal."""
        data, axes = self.data, self.params["beta"].axes  # type: ignore[attr-defined]
        prior, basis, identity = data["beta_prior"], axes.root, np.eye(len(axes.root))
        if isinstance(prior, coefficients.IndependentT):
            return None
        if isinstance(prior, coefficients.Independent):
            prior = JointNormal(prior.mean, np.diag(prior.sd), prior.inverse)
        prior = prior and prior.replace(
            mean=axes.inverse @ prior.mean,
            root=axes.inverse @ prior.root,
            inverse=prior.inverse @ basis,
        )
        unseen = data["unseen"] | {"X": data["unseen"]["X"] @ basis}
        data = data | {"X": data["X"] @ basis, "unseen": unseen, "beta_prior": prior}
        back = {"beta": Affine(basis)}
        if "slopes" in data:
            # The basis is triangular, so the slopes depend on no intercept.
            back["log_hazard_ratio"] = Affine(basis[np.ix_(data["slopes"], data["slopes"])])
        support = Orthogonalised(
            (len(basis),), JointNormal(axes.inverse @ axes.mean, identity, identity)
        )
        return self._restated(data, back, beta=support)
