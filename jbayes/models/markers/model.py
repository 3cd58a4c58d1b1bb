"""`MarkerModel`: the core model with an effect for each marker."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jbayes.errors import InputError
from jbayes.inputs.genotypes import Genotypes
from jbayes.model.data import as_arrays
from jbayes.model.scale_priors import HalfT
from jbayes.model.space import Space
from jbayes.model.supports import Support, interval, positive, real
from jbayes.models.core import density, derived, priors, solving
from jbayes.models.core.specification import Specification
from jbayes.models.markers.panel import Panel
from jbayes.models.markers.results import WithMarkerResults
from jbayes.models.markers.ridge import MarkerBasis, SpectralRidge
from jbayes.models.markers.slabs import MarkerPrior
from jbayes.models.markers.spectral_sweep import SpectralSweep
from jbayes.models.markers.sweep import MarkerSweep
from jbayes.models.markers.working import WorkingSweep
from jbayes.models.predictor.terms import fixed_term
from jbayes.models.spectral import bases
from jbayes.numerics.records import Tree

if TYPE_CHECKING:
    from jbayes.models.spectral.bases import Eigenbasis
    from jbayes.samplers.protocol import Sampler

TITLES = {
    "ridge": "Bayesian ridge",
    "bayes_a": "BayesA",
    "bayes_b": "BayesB",
    "bayes_c": "BayesC",
    "lasso": "Bayesian lasso",
}
SCALED = {
    "genomic": "sd_marker × √({}{:.6g})",
    "marker": "sd_marker",
    "marker/residual": "sd_marker / sigma",
}


class RecordGenotypes(NamedTuple):
    genotypes: Genotypes
    # The individual of each row of the design, the column that says so, and the name of the prior.
    individual: np.ndarray
    id: str | None
    prior: str


class MarkerModel(WithMarkerResults):
    """A regression on all markers. `jb.models.markers` makes one.

    Its `data` also holds the genotypes of the records (`panel`) and of the individuals without a
    record (`others`), each individual's `place` in the two, and the individual of each unseen row.
    """

    _ridge: bool | None = None

    def __init__(
        self,
        spec: Specification,
        entries: dict[str, Any],
        genotyped: RecordGenotypes,
        prior: MarkerPrior,
    ) -> None:
        genotypes, individual, self.id, self._kind = genotyped
        observed, (mean, missing_counts, varies) = ~np.isnan(spec.design.y), genotypes.tally()
        recorded = individual[observed]
        others = np.setdiff1d(np.arange(len(genotypes)), recorded)
        if not len(used := np.flatnonzero(varies)):
            raise InputError("No marker varies among the individuals.")
        place = np.empty(len(genotypes), np.int32)
        place[np.concatenate([recorded, others])] = np.arange(len(recorded) + len(others))
        self._prior, self._panels = (
            prior,
            {
                "panel": Panel.of(genotypes.codes, used, recorded, mean[used]),
                "others": Panel.of(genotypes.codes, used, others, mean[used]),
                "place": place,
                "unseen_individuals": individual[~observed],
            },
        )
        self.width, self.used, self.span = len(varies), used, genotypes.span
        self.names = genotypes.markers if genotypes.named else None
        places = {"chromosome": genotypes.chromosome, "position": genotypes.position}
        self.map = {name: given[used] for name, given in places.items() if given is not None}
        names = np.arange(len(genotypes)) if genotypes.ids is None else genotypes.ids
        self._coords = {"marker": genotypes.markers[used], "individual": names}
        counts = {
            "missing genotypes were set to the marker's mean.": missing_counts[used].sum(),
            "markers have one value and were left out.": (~varies).sum(),
            "individuals have no record and are predicted.": len(others),
        }
        self._remarks = [f"{count:,} {text}" for text, count in counts.items() if count]
        super().__init__(spec, entries)
        if prior.pi is not None:
            self.log_density, self.normalized = None, False

    def _constants(self) -> dict[str, Any]:
        return super()._constants() | self._panels

    def _priors(self, data: Tree, structural: bool) -> dict[str, Any]:
        found, spread = (
            super()._priors(data, structural),
            getattr(data.get("marker_prior"), "spread", 0),
        )
        if structural:
            repeats = data["family"].repeats(data)
            found["grams"] = data["panel"].grams(repeats if "weights" in data else None)
            spread = np.trace(found["grams"], axis1=1, axis2=2).sum() / repeats.sum()
            if data["family"].precision_weights and not np.array_equal(
                data.get("weights", repeats), repeats
            ):
                found["grams"] = data["panel"].grams(data["weights"])
        if spread == 0:
            raise InputError("Every genotype of the individuals with records is missing.")
        scale = self._prior.scale or HalfT(priors.response_scale(self.spec, data))
        return found | {"marker_prior": self._prior.replace(scale=scale, spread=spread)}

    def _completed(self, data: Tree, *args: Any, **options: Any) -> Tree:
        data = super()._completed(data, *args, **options)
        if self.method == "hmc":
            data["grams"] = as_arrays(data["panel"].grams(data["whitening"].working[0]))
        return data

    def _method(self, data: Tree) -> str:
        if solving.is_gaussian(self.spec, data) and fixed_term(data) is None:
            return self.spec.options.method or (
                "spectral" if self._suits_spectral(data) else "gibbs"
            )
        if self.spec.options.method:
            raise InputError("This marker model has one sampler; leave method out.")
        if self._prior.on == "marker/residual":
            raise InputError(
                "priors['marker/residual'] is for normal errors with one variance and no censoring. "
                "Give priors['genomic'] or priors['marker']."
            )
        return "hmc"

    def _sampler(self, space: Space, data: Tree) -> "Sampler":
        if self.method == "spectral":
            return SpectralRidge() if self._is_spectral_ridge(data) else SpectralSweep()
        return MarkerSweep() if self.method == "gibbs" else WorkingSweep()

    def _suits_spectral(self, data: Tree) -> bool:
        """Whether the markers or a related term are worth an eigendecomposition."""
        related = any(grouping.related for grouping in self.groupings)
        most = np.clip(4 * data["panel"].codes.size, 1e6, bases.MOST_ENTRIES)
        return (related or self._is_spectral_ridge(data)) and bases.decomposable(data, most)

    def _is_spectral_ridge(self, data: Tree) -> bool:
        """Whether the markers are sampled in their eigenbasis. Other weights do not change it."""
        if self._ridge is None:
            affordable = MarkerBasis.affordable(data["panel"], bases.weights_of(data))
            self._ridge = self._kind == "ridge" and affordable
        return self._ridge

    def _further_bases(self, data: Tree) -> "list[Eigenbasis]":
        if not self._is_spectral_ridge(data):
            return []
        return [MarkerBasis.of_panel(data["panel"], bases.weights_of(data))]

    def _supports(self, data: Tree) -> dict[str, Support]:
        effects = density.effect_supports(data)
        found = {name: s for name, s in super()._supports(data).items() if name not in effects}
        found |= {"sd_marker": positive()} | (
            {} if self._prior.pi is None else {"pi": interval(0, 1)}
        )
        return found | effects | {"effect": real(len(self.used))}

    def _labels(self, data: Tree) -> tuple[dict, dict]:
        dims, coords = super()._labels(data)
        dims |= {"effect": ["marker"], derived.GENOMIC: ["individual"]}
        return dims | (
            {} if self._prior.pi is None else {"included": ["marker"]}
        ), coords | self._coords

    def _kept_by_default(self) -> list[str]:
        large = ("effect", "included", derived.GENOMIC)
        return [name for name in super()._kept_by_default() or () if name not in large]

    def _describe(self) -> None:
        super()._describe()
        prior, records = self.data["marker_prior"], self.data["panel"].codes.shape[2]
        family, sparse = self.spec.family, prior.pi is not None
        kind = (
            ""
            if family.title == "Normal"
            else f", {family.title.lower()} with a {family.link} link,"
        )
        counts = f"{records:,} records and {len(self.used):,} markers"
        self.title = f"{TITLES[self._kind]}{kind} for {counts}: {self.spec.formula}"
        self.priors |= {
            "effect": f"{prior.slab}, sd sd_marker" + ", with probability pi; otherwise 0" * sparse,
            SCALED[prior.on].format("pi × " * sparse, prior.spread): str(prior.scale),
        }
        self.priors |= {"pi": "Beta({:g}, {:g})".format(*prior.pi)} if sparse else {}
        self.remarks += self._remarks
