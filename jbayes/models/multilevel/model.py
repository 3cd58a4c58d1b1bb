"""`MixedModel`: what `mixed` returns, with the questions that breeders ask of its posterior."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr

from jbayes.errors import InputError, known_names, listing
from jbayes.inference.mapping import flattened, over_draws
from jbayes.inference.prediction import DIC, MOST_NUMBERS, log_likelihood, part_of
from jbayes.inputs import ids
from jbayes.model.centring import Centred
from jbayes.models.builtin import BuiltIn, numbers, same_values
from jbayes.models.multilevel import centring
from jbayes.models.multilevel.assembly import variance_supports
from jbayes.models.multilevel.blup import Blup
from jbayes.models.multilevel.equations import Equations
from jbayes.models.multilevel.grouping import Grouping
from jbayes.models.multilevel.integrated import Integrated
from jbayes.models.multilevel.terms import Rows
from jbayes.numerics.records import Tree
from jbayes.results.draws import Draws

CANDIDATES = "candidates"
# Draws of the variances at which the equations are solved, where each is costly.
_FEWEST_FOR_LOO, _FEWEST_STRATA, _MOST_STRATA = 400, 8, 256


class Grouped(BuiltIn):
    """A model with fixed effects and any number of random terms."""

    groupings: list[Grouping]
    # Of the data: the entries that follow from the response, and the priors in words.
    defaults: Callable[[Tree], dict[str, Any]]
    describe: Callable[[Tree], dict[str, str]]

    @property
    def flat_terms(self) -> Sequence[str]:  # type: ignore[override]
        return () if self.normalized is True else self.design.labels

    def _swap(self, given: dict[str, Any]) -> None:
        """Only "y" can differ, with what follows from it. The equations are built from the rest."""
        y = numbers("y", given.get("y", self.data["y"]), len(self.data["y"]))
        follows = self.defaults(self.data | {"y": y})
        changed = [
            name
            for name in given.keys() - {"y"}
            if given[name] is not self.data[name]
            and (name not in follows or not same_values(given[name], follows[name]))
        ]
        self._require_unchanged(given, changed)
        self.data = self.data | follows | given | {"y": y}
        self.priors = self.describe(self.data)

    def centred(self) -> Centred:
        terms = self.data["terms"]
        derived = [f"{kind}_{term.name}" for term in terms for kind in ("sd", "var")]
        others = ["var_residual", "var_genomic", "genomic", CANDIDATES]
        return self._restated(*centring.centred(self.data, [*self.params, *derived, *others]))

    def deviance_information(self, draws: Draws) -> DIC:
        """The deviance is given the effects. Its penalty is Spiegelhalter's, as in MCMCglmm.

        Half its variance is no measure of complexity here: the deviance moves with the share of
        the variance that the residual gets, however little that changes the predictions.
        """
        function = part_of(self, "log_likelihood")

        def deviance(of: Draws) -> float:
            totals = over_draws(
                "log_likelihood", lambda _, p, d: function(p, d).sum(), of, self.data
            )
            return -2 * float(totals[0].mean())

        means = {n: x.mean((-2, -1), float, keepdims=True) for n, x in draws.values.items()}
        if "sigma" in means:
            means["sigma"] = np.sqrt(np.mean(draws.values["sigma"] ** 2.0, keepdims=True))
        mean = deviance(draws)
        penalty = mean - deviance(Draws(means, np.zeros(1, int)))
        return DIC(mean + penalty, mean, penalty)

    def data_for(self, new: Any) -> Tree:
        """`data` for new rows. A group that the fit has not seen gets a new effect."""
        found = [grouping.locate(new) for grouping in self.groupings]
        levels, Z = (tuple(pair[side] for pair in found) for side in (0, 1))
        Z = tuple(term.centred(own) for term, own in zip(self.data["terms"], Z, strict=True))
        pairs = zip(levels, self.groupings, strict=True)
        fresh = tuple(np.zeros(max(level.max() + 1 - len(g.ids), 0)) for level, g in pairs)
        rows = Rows(self.design.encode(new), levels, Z)
        y = self.design.responses(new, len(rows.X))
        return self.data | {"y": y, "rows": rows, "new_levels": fresh}


class MixedModel(Grouped):
    """A linear mixed model. `jb.models.mixed` makes one."""

    # Whether the equations are small enough to invert, and to factorise many times; None if neither.
    invertible: bool
    factorable: bool
    equations: Equations | None

    def integrated(self) -> Integrated:
        """The model of the variances alone, for the evidence."""
        if self.equations is None or not self.factorable:
            raise InputError(
                "This needs the effects integrated out, and the equations are too large to "
                "factorise. Compare the models on fewer records, or by predicting held-out ones."
            )
        variances = self.space.subset(variance_supports(self.data))
        return Integrated(self.data, self.equations, variances)

    def held_out_log_likelihood(self, draws: Draws) -> tuple[np.ndarray, int]:
        """Each record's density given the others and the variances, and the draws' thinning.

        Given its own effect, a record is fitted too well for importance sampling to leave it out.
        """
        if not self.factorable:
            return log_likelihood(draws, self)
        integrated = self.integrated()
        most = min(integrated.affordable(_FEWEST_FOR_LOO), MOST_NUMBERS // len(self.data["y"]))
        step = max(min(math.ceil(draws.chains * draws.length / most), draws.length // 4), 1)
        terms = integrated.held_out(integrated.points(draws.thinned(step)))
        return terms.reshape(1, len(terms), -1, draws.chains), step

    def exact(self) -> Blup:
        """The normal posterior given the variances, whose means are BLUPs and variances PEVs."""
        unknown = [term.name for term in self.data["terms"] if term.priors]
        if unknown := unknown + ["residual"] * ("sigma" in self.params):
            raise InputError(
                f"An exact posterior needs every variance in variances=; {listing(unknown)} "
                "is missing. To estimate them, use jb.sample(model)."
            )
        if self.equations is None or not self.invertible:
            raise InputError("These equations are too large to invert. Use jb.sample(model).")
        return Blup(self, self.equations)

    def breeding_values(self, posterior: Any, effect: str | None = None) -> Any:
        """A table by id, for every animal in the pedigree or matrix.

        Its columns are `records`, the breeding value `ebv`, its posterior variance `pev`, the
        `reliability` 1 − pev / (its prior variance, inbreeding included), and for a fit `mcse`.
        For a fit, the reliability is that given the variances, averaged over their posterior.
        A sire model adds `transmitting_ability`, the sire effect itself, which is half of `ebv`.

        Args:
            posterior: From `jb.sample` or `jb.exact`.
            effect: Which genetic effect, if there are several.
        """
        import pandas as pd

        index, grouping = self._genetic(effect)
        term = self.data["terms"][index]
        table = posterior.summary(term.u)
        mean, pev = table["mean"].to_numpy(), table["sd"].to_numpy() ** 2
        unexplained = self._unexplained(posterior, index, pev)
        columns = {
            "records": np.bincount(self.data["rows"].levels[index], minlength=len(grouping.ids)),
            "ebv": math.sqrt(term.multiple) * mean,
            "pev": term.multiple * pev,
            "reliability": np.clip(1 - unexplained / grouping.own_variance, 0, 1),
        }
        if "mcse" in table:
            columns["mcse"] = math.sqrt(term.multiple) * table["mcse"].to_numpy()
        if term.multiple > 1:
            columns["transmitting_ability"] = mean
        return pd.DataFrame(columns, pd.Index(grouping.ids, name=grouping.name))

    def probability_better(
        self, posterior: Any, first: Any, second: Any, effect: str | None = None
    ) -> float:
        """The probability that the breeding value of `first` is above that of `second`."""
        grouping = self._genetic(effect)[1]
        name = f"u_{grouping.name}"
        one, other = ids.positions("The pair", [first, second], grouping.ids, "the model")
        if one == other:
            raise InputError(f"{first} and {second} are the same animal.")
        if isinstance(posterior, Blup):
            difference = posterior.contrast(name, one, other)
            return float(ndtr(difference.mean / difference.sd)[0])
        if name not in posterior.draws:
            chosen = list(self.coords.get("candidate", ()))
            if not {grouping.ids[one], grouping.ids[other]} <= set(chosen):
                raise InputError(
                    f"The fit has only running summaries of {name}. Name these animals in "
                    f"mixed(candidates=...), or {name} in sample(keep=...)."
                )
            name, (one, other) = CANDIDATES, map(chosen.index, grouping.ids[[one, other]])
        draws = posterior.draws[name]
        return float((draws[..., one] > draws[..., other]).mean())

    def _unexplained(self, posterior: Any, index: int, pev: np.ndarray) -> np.ndarray:
        """The PEV of a term's effects as a share of its variance.

        A fit's PEV also holds how far each BLUP moves with the variances. For an outstanding animal
        that can exceed its whole prior variance, unless there are very many records.
        """
        term = self.data["terms"][index]
        if self.factorable and not isinstance(posterior, Blup):
            integrated = self.integrated()
            theta = integrated.points(posterior.raw)
            count = min(integrated.affordable(_FEWEST_STRATA), _MOST_STRATA, theta.shape[1])
            # The middles of equal strata of heritability leave little Monte Carlo error.
            sds = self.data["known"] | flattened(posterior.raw.only(integrated.space.names))
            order = np.argsort(np.broadcast_to(sds[term.sd] / sds["sigma"], theta.shape[1]))
            chosen = order[((np.arange(count) + 0.5) * len(order) / count).astype(int)]
            return integrated.unexplained(theta[:, chosen], index)
        if not term.priors:
            return pev / self.data["known"][term.sd] ** 2
        sd = posterior.summary(term.sd).iloc[0]
        return pev / np.nan_to_num(sd["mean"] ** 2 + sd["sd"] ** 2, nan=sd["q50"] ** 2)

    def _genetic(self, effect: str | None) -> tuple[int, Grouping]:
        genetic = {g.name: (i, g) for i, g in enumerate(self.groupings) if g.relatives}
        if not genetic:
            raise InputError("The model has no genetic effect; name one in genetic=.")
        if effect is None and len(genetic) > 1:
            raise InputError(f"Say which effect is meant: {listing(genetic)}.")
        known_names("effect", [effect := effect or next(iter(genetic))], genetic)
        return genetic[effect]
