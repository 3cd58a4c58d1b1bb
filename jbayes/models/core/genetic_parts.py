"""Which of a model's terms are genetic, and what its sampler keeps of their sum."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jbayes.errors import InputError, listing
from jbayes.inputs.annotations import Labels
from jbayes.models.core.combinations import Linear
from jbayes.models.core.derived import CANDIDATES, SUMMED, TOTAL
from jbayes.models.core.merit import Merit, Part
from jbayes.models.predictor import genetic_groups
from jbayes.models.predictor.terms import by_coefficient
from jbayes.numerics.records import Tree

if TYPE_CHECKING:
    import pandas as pd
    from scipy import sparse

    from jbayes.inference.fit import Fit
    from jbayes.models.equations.blup import Blup


# Quantities with more entries than this get running summaries, not stored draws.
MOST_STORED = 10_000


class Source(NamedTuple):
    """A single-trait model, the index of a term in it, and where its β starts in the joint β."""

    model: Any
    term: int
    first: int = 0


class WithGeneticParts:
    data: Any
    coords: Any
    design: Any
    groupings: Any
    traits: Sequence[str] = ()

    @property
    def table(self) -> "pd.DataFrame":
        """The table of records."""
        return self.design.table

    def merit(self, effect: str | Sequence[str] | None = None) -> Merit:
        """What the breeding values are made of."""
        merit = Merit.of(self._parts(), effect)
        if merit.not_in_pedigree:
            raise InputError(
                f"The genotyped animals {listing(merit.not_in_pedigree)} are not in the pedigree, so their "
                "values have no sum. Give them rows in it, or name one part in effect=."
            )
        return merit

    def require_own(self, posterior: "Fit | Blup") -> None:
        """Refuse a posterior whose animals or traits are not this model's, in this order."""
        theirs = posterior.raw.coords if hasattr(posterior, "raw") else posterior.model.coords
        for dim in sorted(theirs.keys() & self.coords.keys() - {"term", "missing_row"}):
            if list(map(str, theirs[dim])) != list(map(str, self.coords[dim])):
                raise InputError(
                    f"The posterior is of another model: its {dim} runs {listing(theirs[dim], 4)}, "
                    f"and this model's {listing(self.coords[dim], 4)}. Use the model that was fitted."
                )

    def forms_of(
        self, merit: Merit, rows: "sparse.csr_array", weights: np.ndarray, groups: bool = True
    ) -> list[Linear]:
        forms = merit.forms(rows, weights, self.data.get(CANDIDATES), groups)
        for matrix in (form["beta"] for form in forms if "beta" in form):
            matrix.resize(matrix.shape[0], len(self.coords["term"]))
        return forms

    def own_variances(self, part: Part) -> np.ndarray:
        """The diagonal of a part's relationships."""
        return self.groupings[part.term].own_variance

    def _sources(self, term: int) -> tuple[list[str], list[Source]]:
        """The labels of a term's coefficients, and the traits that they belong to, in order."""
        return self.groupings[term].effect.labels, [Source(self, term)]

    def _parts(self) -> list[Part]:
        found = []
        for index, grouping in enumerate(self.groupings):
            if grouping.relatives:
                (labels, sources), own = self._sources(index), (grouping.roles or [grouping])[0]
                groups = None
                if genetic_groups.has_groups(grouping):
                    groups = np.hstack(
                        [
                            genetic_groups.places(m.groupings[t], m.spec.labels, k)
                            for m, t, k in sources
                        ]
                    )
                about = grouping.relatives, grouping.ids, labels, ":".join(own.effect.group)
                found.append(Part(grouping.name, index, *about, own.level, groups))
        return found

    def _records(self, merit: Merit) -> np.ndarray:
        """The number of records of each (animal, coefficient)."""
        pairs = zip(merit.parts, merit.places, strict=True)
        part, places = max(pairs, key=lambda pair: (len(pair[0].labels), pair[0].term is not None))
        if part.term is None:
            each = [(part.level[~np.isnan(self.design.y)], self.data)]
        else:
            each = [
                (level, model.data)
                for model, term, _ in self._sources(part.term)[1]
                for level in np.broadcast_arrays(
                    by_coefficient(model.data["rows"].levels[term]), model.data["rows"].Z[term]
                )[0].T
            ]
        counts = [np.bincount(i, data["family"].repeats(data), len(part.ids)) for i, data in each]
        return np.column_stack(counts)[places].round().astype(int)

    def _breeding_data(self, candidates: Labels) -> dict[str, Any]:
        """The candidates' places, and the sum if it cannot be had from stored draws of its parts."""
        parts, found = self._parts(), dict[str, Any]()
        if not (len(candidates) or Merit.exists(parts)):
            return found
        if not Merit.exists(parts):
            raise InputError(
                "candidates needs a model whose genetic effects are of the same animals."
            )
        merit = Merit.of(parts)
        if len(candidates):
            found[CANDIDATES] = np.sort(merit.locate("candidates", candidates))
        unstored = (p.term is None or len(p.ids) * len(p.labels) > MOST_STORED for p in merit.parts)
        if (len(merit.parts) > 1 or merit.has_groups) and (found or any(unstored)):
            found[SUMMED] = merit.in_each_draw()
        return found

    def _breeding_labels(self, data: Tree, dims: dict) -> tuple[dict, dict]:
        """`dims` are those of the effects."""
        if not {CANDIDATES, SUMMED} & set(data):
            return {}, {}
        merit, found, coords = Merit.of(self._parts()), {}, {}
        inner = max((dims.get(part.quantity, [])[1:] for part in merit.parts), key=len)
        if SUMMED in data:
            found[TOTAL], coords["breeding_id"] = ["breeding_id", *inner], merit.ids
        if CANDIDATES in data:
            found[CANDIDATES], coords["candidate"] = (
                ["candidate", *inner],
                merit.ids[data[CANDIDATES]],
            )
        return found, coords
