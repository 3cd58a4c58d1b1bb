"""`MixedModel`: what `mixed` returns, with the questions that breeders ask of its posterior."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from scipy.special import ndtr

from jbayes.errors import InputError, known_names, listing
from jbayes.inputs import ids
from jbayes.models.builtin import BuiltIn, numbers
from jbayes.models.multilevel.blup import Blup
from jbayes.models.multilevel.equations import Equations
from jbayes.models.multilevel.grouping import Grouping
from jbayes.models.multilevel.terms import Rows
from jbayes.numerics.records import Tree
from jbayes.numerics.tracing import fingerprint

CANDIDATES = "candidates"


class Grouped(BuiltIn):
    """A model with fixed effects and any number of random terms."""

    groupings: list[Grouping]

    @property
    def flat_terms(self) -> Sequence[str]:  # type: ignore[override]
        return () if self.normalized is True else self.design.labels

    def with_data(self, data: Mapping[str, Any]) -> Self:
        """The same model with another "y". Its equations are built from the other entries."""
        known_names("data", data, self.data)
        for name in data.keys() - {"y"}:
            own = self.data[name]
            if data[name] is not own and fingerprint(data[name]) != fingerprint(own):
                raise InputError(
                    f"Only y can be swapped in this model; for {name}, build it again."
                )
        y = numbers("y", data.get("y", self.data["y"]), len(self.data["y"]))
        return super().with_data({"y": y})

    def data_for(self, new: Any) -> Tree:
        """`data` for new rows. A group that the fit has not seen gets a new effect."""
        found = [grouping.locate(new) for grouping in self.groupings]
        levels, Z = (tuple(pair[side] for pair in found) for side in (0, 1))
        pairs = zip(levels, self.groupings, strict=True)
        fresh = tuple(np.zeros(max(level.max() + 1 - len(g.ids), 0)) for level, g in pairs)
        rows = Rows(self.design.encode(new), levels, Z)
        y = self.design.responses(new, len(rows.X))
        return self.data | {"y": y, "rows": rows, "new_levels": fresh}


class MixedModel(Grouped):
    """A linear mixed model. `jb.models.mixed` makes one."""

    # None unless the variances are known and the equations small enough to invert.
    equations: Equations | None

    def exact(self) -> Blup:
        """The normal posterior given the variances, whose means are BLUPs and variances PEVs."""
        unknown = [term.name for term in self.data["terms"] if term.priors]
        if unknown := unknown + ["residual"] * ("sigma" in self.params):
            raise InputError(
                f"An exact posterior needs every variance in variances=; {listing(unknown)} "
                "is missing. To estimate them, use jb.sample(model)."
            )
        if self.equations is None:
            raise InputError("These equations are too large to invert. Use jb.sample(model).")
        return Blup(self, self.equations)

    def breeding_values(self, posterior: Any, effect: str | None = None) -> Any:
        """A table by id, for every animal in the pedigree or matrix.

        Its columns are `records`, the breeding value `ebv`, its posterior variance `pev`, the
        `reliability` 1 − pev / (its prior variance, inbreeding included), and for a fit `mcse`.
        A sire model adds `transmitting_ability`, the sire effect itself, which is half of `ebv`.

        Args:
            posterior: From `jb.sample` or `jb.exact`.
            effect: Which genetic effect, if there are several.
        """
        import pandas as pd

        index, grouping = self._genetic(effect)
        term, known = self.data["terms"][index], self.data["known"]
        table = posterior.summary(term.u)
        if term.priors:
            sd = posterior.summary(term.sd).iloc[0]
            variance = np.nan_to_num(sd["mean"] ** 2 + sd["sd"] ** 2, nan=sd["q50"] ** 2)
        else:
            variance = known[term.sd] ** 2
        mean, pev = table["mean"].to_numpy(), table["sd"].to_numpy() ** 2
        columns = {
            "records": np.bincount(self.data["rows"].levels[index], minlength=len(grouping.ids)),
            "ebv": math.sqrt(term.multiple) * mean,
            "pev": term.multiple * pev,
            "reliability": np.clip(1 - pev / (variance * grouping.own_variance), 0, 1),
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

    def _genetic(self, effect: str | None) -> tuple[int, Grouping]:
        genetic = {g.name: (i, g) for i, g in enumerate(self.groupings) if g.relatives}
        if not genetic:
            raise InputError("The model has no genetic effect; name one in genetic=.")
        if effect is None and len(genetic) > 1:
            raise InputError(f"Say which effect is meant: {listing(genetic)}.")
        known_names("effect", [effect := effect or next(iter(genetic))], genetic)
        return genetic[effect]
