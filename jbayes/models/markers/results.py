"""What a marker model reads from a fit, and how it finds the genotypes of new rows."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes.errors import InputError, known_names, listing
from jbayes.inference.fit import Fit
from jbayes.inputs import columns, ids
from jbayes.inputs.formulas import INTERCEPT
from jbayes.inputs.genotypes import (
    MISSING,
    Coding,
    Genotypes,
    as_genotypes,
    centred,
    pieces,
    swapped,
)
from jbayes.inputs.unknown_parents import side_named
from jbayes.models.core.derived import GENOMIC
from jbayes.models.core.merit import Part
from jbayes.models.core.model import CoreModel
from jbayes.models.core.reliability import scales_of, variances
from jbayes.models.markers.panel import Panel
from jbayes.numerics.records import Tree

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

    from jbayes.inputs.genotypes import GenotypesLike


class WithMarkerResults(CoreModel):
    # The column that joins records to genotypes, if one does.
    id: str | None
    # Of the genotypes as given: the number of markers, any names, and those that were used.
    width: int
    names: np.ndarray | None
    used: np.ndarray
    span: Coding
    # The chromosome and position of the used markers, as far as they are known.
    map: dict[str, np.ndarray]
    _coords: dict[str, np.ndarray]

    def marker_effects(self, fit: Fit) -> "pd.DataFrame":
        """A table by marker: the effect's `mean`, `sd` and `mcse`, and any `inclusion` probability.

        Where the alleles are known, it is the effect of substituting `allele` for `other_allele`.

        Example:
            >>> import numpy as np
            >>> import jbayes as jb
            >>> rng = np.random.default_rng(1)
            >>> genotypes = rng.binomial(2, 0.5, (60, 3))
            >>> lines = {"y": 2 * genotypes[:, 1] + rng.normal(size=60)}
            >>> model = jb.models.markers("y ~ 1", lines, genotypes, prior="ridge")
            >>> model.marker_effects(jb.sample(model, seed=1))["mean"].idxmax()
            '1'
        """
        table = fit.summary("effect")[["mean", "sd", "mcse"]]
        if "pi" in self.params:
            table = table.assign(inclusion=fit.summary("included")["mean"].to_numpy())
        if self.span.alleles is not None:
            counted, other = self.span.alleles[self.used].T
            table = table.assign(allele=counted, other_allele=other)
        return table.assign(**self.map).set_axis(self.coords["marker"]).rename_axis("marker")

    def breeding_values(  # type: ignore[override]
        self,
        fit: Fit,
        genotypes: "GenotypesLike | None" = None,
        *,
        effect: str | Sequence[str] | None = None,
    ) -> "pd.DataFrame":
        """A table by individual, as from a mixed model: its genomic value plus its additive terms.

        Args:
            fit: From `jb.sample`.
            genotypes: Of new individuals, (individual, marker), for their genomic values alone.
                They have a `pev` and a `reliability` only if the fit kept the draws of `effect`.
            effect: "genomic" or the name of a genetic term, for that part alone.
        """
        import pandas as pd

        if genotypes is None or effect not in (None, GENOMIC):
            return super().breeding_values(fit, effect)
        new = as_genotypes(genotypes)
        (codes, markers), mean = self._aligned(new), self._means()
        self.require_own(fit)
        stored = "effect" in fit.draws
        effects = fit.draws["effect"] if stored else fit.summary("effect")["mean"].to_numpy()
        effects = effects.reshape(-1, len(markers))
        values, squares = np.zeros((len(effects), len(new))), np.zeros(len(new))
        for piece in pieces(len(markers), len(new)):
            W = centred(codes[markers[piece]], mean[piece])
            values, squares = values + effects[:, piece] @ W, squares + (W**2).sum(0)
        found = {"ebv": values.mean(0)}
        if stored:
            each = variances(self, self._parts()[-1], np.ones((1, 1)), scales_of(self, fit)).mean()
            found["pev"] = values.var(0, ddof=1)
            found["reliability"] = np.clip(1 - found["pev"] / (each * squares), 0, 1)
        return pd.DataFrame(found, new.ids).rename_axis(self.id)

    def own_variances(self, part: Part) -> np.ndarray:
        if part.term is not None:
            return super().own_variances(part)
        squares = [
            sum(
                (centred(*block) ** 2).sum(0) for block in zip(panel.codes, panel.mean, strict=True)
            )
            for panel in (self.data["panel"], self.data["others"])
        ]
        return np.concatenate(squares)[self.data["place"]]

    def plot_manhattan(self, fit: Fit, show: str | None = None, ax: "Axes | None" = None) -> "Axes":
        """A Manhattan plot of the markers along the genome. Returns the Matplotlib axes.

        Args:
            fit: From `jb.sample`.
            show: "inclusion", the default where the prior has it, or "effect", its absolute mean.
            ax: Axes to draw on.
        """
        import matplotlib.pyplot as plt

        table = self.marker_effects(fit).assign(effect=lambda t: t["mean"].abs())
        choices = [name for name in ("inclusion", "effect") if name in table]
        known_names("show", [show := show or choices[0]], choices)
        ax = ax or plt.subplots(figsize=(10, 3), layout="constrained")[1]
        chromosome = ids.labels("chromosome", self.map.get("chromosome", [""] * len(table)))
        position = np.asarray(self.map.get("position", self.used), float)
        start, middles, gap = 0.0, {}, 0.02 * np.ptp(position)
        for index, name in enumerate(ids.natural_order(chromosome)):
            own = chromosome == name
            along = start + position[own] - position[own].min()
            ax.scatter(along, table[show][own], s=6, color=("C0", "C7")[index % 2], linewidths=0)
            middles[name], start = (start + along.max()) / 2, along.max() + gap
        if "chromosome" in self.map:
            ax.set_xticks(list(middles.values()), list(middles))
        label = "Inclusion probability" if show == "inclusion" else "|Posterior mean effect|"
        ax.set(xlabel="Chromosome" if "chromosome" in self.map else "Marker", ylabel=label)
        return ax

    def _parts(self) -> list[Part]:
        parts, names, level = super()._parts(), self._coords["individual"], self.design.rows
        if self.id is not None:
            level = ids.positions(self.id, self.design.extra[self.id], names, "the genotypes")
        elif names.dtype != object:
            # Genotypes without ids are those of the animals in their rows, if each has one row.
            for part in parts:
                is_own = part.multiple == 1 and side_named(part.column or "") is None
                if is_own and len(np.unique(part.level)) == len(level):
                    names = np.full(len(names), "", object)
                    names[level] = part.ids[part.level]
                    break
        column = self.id and columns.clean_name(self.id)
        return [*parts, Part(GENOMIC, None, None, names, [INTERCEPT], column, level)]

    def _data_of(self, new: Any, given: list[str], of_records: bool) -> Tree:
        """For new rows of genotyped individuals, or for a pair (rows, their genotypes)."""
        if GENOMIC not in given:
            return super()._data_of(new[0] if isinstance(new, tuple) else new, given, of_records)
        if isinstance(new, tuple):
            new, genotypes = new[0], as_genotypes(new[1])
            (codes, markers), known = self._aligned(genotypes), genotypes.ids
            chosen = individuals_of(columns.as_frame(new, "new"), self.id, known, len(genotypes))
        else:
            if self.id is None:
                raise InputError("The model has no id column, so give a pair (rows, genotypes).")
            both = [self.data[name].codes for name in ("panel", "others")]
            codes, markers = np.concatenate(both, axis=2), np.arange(len(self.used))
            codes, known = codes.reshape(-1, codes.shape[2]), self.coords["individual"]
            chosen = self.data["place"][
                individuals_of(columns.as_frame(new, "new"), self.id, known, len(known))
            ]
        panel = Panel.of(codes, markers, chosen, self._means())
        return super()._data_of(new, given, of_records) | {"panel": panel}

    def _means(self) -> np.ndarray:
        return self.data["panel"].mean.ravel()[: len(self.used)]

    def _aligned(self, new: Genotypes) -> tuple[np.ndarray, np.ndarray]:
        """New codes that count the fitted alleles, and the row of each used marker in them."""
        codes, markers, ends = new.codes, self._markers_in(new), new.span[:2]
        if self.span.alleles is not None and new.span.alleles is not None:
            turned = swapped(
                self.span.alleles[self.used], new.span.alleles[markers], new.markers[markers]
            )
            if turned.any():
                codes, markers = codes[markers], np.arange(len(markers))
                for rows in (
                    np.flatnonzero(turned)[piece] for piece in pieces(turned.sum(), len(new))
                ):
                    codes[rows] = new.span.other_count(codes[rows])
                ends = codes.min(initial=-MISSING - 1, where=codes != MISSING), codes.max()
        if ends[0] < np.floor(self.span.lowest) or ends[1] > np.ceil(self.span.highest):
            raise InputError(
                "The new genotypes run from {:g} to {:g}, and the fitted ones from {:g} to {:g}. "
                "Code them alike.".format(*ends, *self.span[:2])
            )
        return codes, markers

    def _markers_in(self, new: Genotypes) -> np.ndarray:
        import pandas as pd

        if self.names is None or not new.named:
            if len(new.markers) != self.width:
                raise InputError(
                    f"The new genotypes have {len(new.markers):,} markers, not {self.width:,}."
                )
            return self.used
        found = pd.Index(new.markers).get_indexer(pd.Index(self.names[self.used]))
        if (found < 0).any():
            raise InputError(f"The new genotypes lack {listing(self.names[self.used][found < 0])}.")
        return found


def individuals_of(
    frame: "pd.DataFrame", column: str | None, known: np.ndarray | None, count: int
) -> np.ndarray:
    """The row of the genotypes that belongs to each row of `frame`."""
    if column is not None:
        known_names("id", [column := columns.clean_name(column)], frame.columns)
        if known is None:
            raise InputError(
                "The genotypes have no ids to join by; row and line numbers do not count. Give "
                "them a first column named id or jb.Genotypes(values, ids), or "
                "leave id= out to join by position."
            )
        return ids.positions(f"The column {column}", frame[column], known, "the genotypes")
    if len(frame) != count:
        raise InputError(
            f"There are {len(frame):,} rows of data and {count:,} of genotypes. Name the column "
            "that joins them in id=; and markers belong in the columns."
        )
    for name, values in (("index", frame.index), *frame.items()) if known is not None else ():
        if values.is_unique and values.dtype.kind != "f" and not columns.is_by_line(values):
            own = ids.labels(name, values)
            if set(own) == set(known) and (own != known).any():  # type: ignore[arg-type]
                raise InputError(
                    f"The data's {name} holds the genotypes' ids in another order. "
                    "Name the column of ids in id=, to join by it."
                )
    return np.arange(count)
