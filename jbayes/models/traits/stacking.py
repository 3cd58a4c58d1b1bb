"""The data of the traits' own models, as those of one whose rows are (record, trait)."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from scipy.special import ndtri

from jbayes.errors import InputError
from jbayes.models.core import records
from jbayes.models.equations.henderson import Coordinates
from jbayes.models.predictor import maternal, slopes
from jbayes.models.predictor.coefficients import Independent
from jbayes.models.predictor.covariances import sds_and_partials
from jbayes.models.predictor.structures import Unrelated
from jbayes.models.predictor.term_priors import Built
from jbayes.models.predictor.terms import (
    Rows,
    by_coefficient,
    fixed_term,
    misfit_of,
    offset_of,
    random_terms,
    rows_of,
)
from jbayes.models.traits.family import Residual, Threshold, Traits
from jbayes.models.traits.parts import RESIDUAL, Joint, OneOfSeveral, coefficient_labels
from jbayes.models.traits.reading import Reading
from jbayes.models.traits.terms import Blocks, FixedCells, JointTerm, Share
from jbayes.numerics.records import Tree


class Stack:
    """`links` are as from `overlap.links`."""

    def __init__(
        self,
        reading: Reading,
        parts: Sequence[OneOfSeveral],
        joints: Mapping[str, Joint],
        links: Mapping[str, Any],
    ) -> None:
        self.reading, self.parts, self.joints, self.links = reading, list(parts), joints, links
        self._each = [part.data for part in parts]
        # An ordinal trait gains an intercept, in place of its first cut-point.
        self._added = [int(data["family"].has_location) for data in self._each]
        self._widths = [
            rows_of(d).X.shape[1] + k for d, k in zip(self._each, self._added, strict=True)
        ]
        self.built = [self._term(name) for name in reading.groupings] + self._fixed_cells()

    def data(self) -> dict[str, Any]:
        traits, terms = self.reading.traits, tuple(each.term for each in self.built)
        family, known = self._family(), dict[str, Any]()
        found = self.records(
            self._each, [t.records for t in traits], [t.levels for t in traits], family
        )
        for own in (*terms[: len(self.reading.groupings)], family.residual):
            if (matrix := self.joints[own.name].known) is not None:
                sds = np.sqrt(matrix.diagonal())
                known[own.sd] = (
                    sds[list(family.residual.normal)]
                    if own.name == RESIDUAL
                    else sds.reshape(own.shape)
                )
        known |= {} if sum(self._widths) else {"beta": np.zeros(0)}
        found |= {
            "terms": terms,
            "known": known,
            "beta_prior": self._beta_prior(),
            "traits": self._shares(),
        }
        found["unseen"] = records.take({"rows": found["rows"]}, np.zeros(0, int))
        found |= {
            "new_levels": tuple(np.zeros(0) for _ in terms),
            "sd_units": self._sd_units(family),
        }
        if not family.thresholds:
            each = [data["coordinates"] for data in self._each]
            centre, basis = (
                np.concatenate([c.centre for c in each]),
                _diagonal([c.basis for c in each]),
            )
            found["coordinates"] = Coordinates(centre, basis, _diagonal([c.gram for c in each]))
        return found

    def records(
        self, each: Sequence[Tree], places: Sequence[Any], levels: Sequence[Any], family: Traits
    ) -> dict[str, Any]:
        """Trait t has the data `each[t]` for the records `places[t]`, and `levels[t]` for all."""
        shape = 1 + max(own.max() for own in places), len(each)
        found = {name: np.zeros(shape) for name in ("y", "weights", "offset")}
        X, ends = np.zeros((*shape, sum(self._widths))), np.cumsum([0, *self._widths])
        for t, (data, own) in enumerate(zip(each, places, strict=True)):
            found["y"][own, t], found["offset"][own, t] = data["y"], offset_of(data)
            found["weights"][own, t] = data.get("weights", 1)
            X[own, t, ends[t] : ends[t] + self._added[t]] = 1
            X[own, t, ends[t] + self._added[t] : ends[t + 1]] = rows_of(data).X
        X[found["weights"] == 0] = 0
        all_levels, all_Z = [], []
        for (name, grouping), built in zip(
            self.reading.groupings.items(), self.built, strict=False
        ):
            Z, level = (
                np.zeros((*shape, built.term.width)),
                np.zeros((shape[0], built.term.width), np.int32),
            )
            for t, index, _, own in self.joints[name].members:
                Z[places[t], t, own] = rows_of(each[t]).Z[index]
                level[:, own] = by_coefficient(levels[t][index])
            all_levels.append((level if grouping.roles else level[:, 0]).repeat(shape[1], axis=0))
            all_Z.append(Z.reshape(-1, Z.shape[-1]))
        if len(self.built) > len(all_Z):
            cells, Z = np.zeros(shape, np.int32), np.zeros(shape)
            for t, first in enumerate(
                np.cumsum([0, *cast(FixedCells, self.built[-1].term).sizes])[:-1]
            ):
                if fixed_term(each[t]) is not None:
                    cells[:, t] = first
                    cells[places[t], t], Z[places[t], t] = first + rows_of(each[t]).levels[-1], 1
            all_levels, all_Z = [*all_levels, cells.ravel()], [*all_Z, Z.reshape(-1, 1)]
        patterns, pattern, counts = np.unique(found["weights"] > 0, False, True, True, axis=0)
        return {name: x.ravel() for name, x in found.items()} | {
            "rows": Rows(X.reshape(shape[0] * shape[1], -1), tuple(all_levels), tuple(all_Z)),
            "family": family.replace(patterns=1.0 * patterns),
            "pattern": pattern.ravel().repeat(shape[1]).astype(np.int32),
            "pattern_counts": 1.0 * counts,
        }

    def _term(self, name: str) -> Built:
        joint, grouping = self.joints[name], self.reading.groupings[name]
        builts = [self.parts[m.trait].built[m.place] for m in joint.members]
        terms = [self._each[m.trait]["terms"][m.place] for m in joint.members]
        bases = [np.stack([np.eye(t.width)] * 2) if t.bases is None else t.bases for t in terms]
        is_centred = any(term.bases is not None for term in terms)
        term = JointTerm(
            name,
            len(joint.labels),
            terms[0].structure,
            tuple(prior for term in terms for prior in term.priors),
            terms[0].lkj,
            _diagonal([term.leverage for term in terms]),
            terms[0].multiple,
            np.stack([_diagonal(own) for own in zip(*bases, strict=True)]) if is_centred else None,
            wishart=joint.wishart,
            held=self._held(name),
            kinship=self._kinship(name, terms) if grouping.relatives else None,
            linked=self.links[name],
        )
        names = [self.reading.traits[member.trait].name for member in joint.members]
        labels = (
            coefficient_labels(names, [b.columns.labels for b in builts])
            if is_centred
            else joint.labels
        )
        columns = slopes.Columns(None, labels, np.full(term.width, np.nan))
        return builts[0]._replace(term=term, columns=columns, sizes=None)

    def _held(self, name: str) -> np.ndarray | None:
        joint = self.joints[name]
        if len(joint.labels) == 1:
            return None
        if joint.known is not None:
            return sds_and_partials(joint.known)[1]
        below = self.links[name][np.tril_indices(len(joint.labels), -1)]
        return 0 * below if joint.correlated is False or not below.any() else None

    def _kinship(self, name: str, terms: Sequence[Any]) -> np.ndarray:
        grouping, units, roles = self.reading.groupings[name], [], list[str]()
        for term in terms:
            unit = term.leverage if term.kinship is None else term.kinship
            units += [np.ravel(unit)[0]] * term.width
            roles += term.roles or [term.name] * term.width
        found = np.sqrt(np.outer(units, units))
        if grouping.roles:
            places = [[each.name for each in grouping.roles].index(role) for role in roles]
            between = maternal.kinship(
                grouping.relatives, grouping.level.T, np.ones(len(grouping.level))
            )
            found *= between[np.ix_(places, places)]
        return found

    def _fixed_cells(self) -> list[Built]:
        from scipy import sparse

        own = tuple(map(fixed_term, self._each))
        if not (size := sum(term.structure.size for term in own if term is not None)):
            return []
        term = FixedCells("/", 1, Unrelated(size), (), 1.0, np.ones((1, 1)))
        term = term.replace(parts=own, columns=tuple(self._widths))
        return [Built(term, sparse.eye_array(size), slopes.Columns(None, [], np.ones(1)), None)]

    def _family(self) -> Traits:
        thresholds, gaps, levels, units = list[Threshold](), list[float](), [], []
        ends = np.cumsum([0, *self._widths]).tolist()
        for t, data in enumerate(self._each):
            family = data["family"]
            level = family.typical(data, np.zeros(len(data["y"]), int))[0]
            units.append(
                float(misfit_of(data) or data["known"]["sigma"]) if family.has_sigma else 1.0
            )
            if not family.has_sigma:
                first, categories = len(gaps), data.get("categories", np.arange(2.0))
                gaps += list(family.start(data).get("gaps", ()))
                level = -ndtri(data["cumulative"][0]) if family.has_location else level
                own = (ends[t], ends[t + 1]), (first, len(gaps))
                thresholds.append(Threshold(t, *own, categories, data.get("cutpoint_prior")))
            levels.append(level)
        joint, held = self.joints[RESIDUAL], self._held(RESIDUAL)
        independent = held is not None and not held.any()
        if len(thresholds) > 2 and not independent:
            raise InputError(
                "At most two threshold traits can have correlated residuals. Fit them in pairs, or "
                'pass correlated={"residual": False}.'
            )
        residual = Residual(
            tuple(data["family"].has_sigma for data in self._each),
            tuple(data["sigma_prior"] for data in self._each if data["sigma_prior"] is not None),
            float(self.parts[0].spec.options.lkj),
            joint.wishart,
            held,
            None if independent else self.links[RESIDUAL],
        )
        return Traits(
            "identity", residual, tuple(thresholds), None, *map(np.array, (levels, units, gaps))
        )

    def _beta_prior(self) -> Any:
        laws = [data["beta_prior"] for data in self._each]
        if all(law is None for law in laws):
            # Draws from the prior need a beta for the intercepts of ordinal traits to go in.
            return Blocks((None,), (sum(self._widths),)) if any(self._added) else None
        if all(isinstance(law, Independent) for law in laws) and not any(self._added):
            return Independent(*map(np.concatenate, zip(*laws, strict=True)))
        runs = [
            ((None, k), (law, n - k))
            for law, k, n in zip(laws, self._added, self._widths, strict=True)
        ]
        return Blocks(*zip(*itertools.chain(*runs), strict=True))

    def _shares(self) -> tuple[Share, ...]:
        lengths = [
            len(part.spec.labels) + k for part, k in zip(self.parts, self._added, strict=True)
        ]
        ends, found = np.cumsum([0, *lengths]).tolist(), []
        for t, (trait, data) in enumerate(zip(self.reading.traits, self._each, strict=True)):
            places = tuple(
                ([*self.joints].index(name), member.coefficients.start)
                for name in trait.joint_names
                for member in self.joints[name].members
                if member.trait == t
            )
            light = tuple(
                x.replace(structure=Unrelated(x.structure.size)) for x in random_terms(data)
            )
            found.append(Share(t, (ends[t], ends[t + 1]), places, data["family"], light))
        return tuple(found)

    def _sd_units(self, family: Traits) -> dict[str, np.ndarray]:
        normal = [float(data["misfit"]) for data in self._each if data["family"].has_sigma]
        found = {"sigma": np.array(normal)}
        for name, (term, *_) in zip(self.reading.groupings, self.built, strict=False):
            own = [
                m.trait
                for m in self.joints[name].members
                for _ in range(term.width)[m.coefficients]
            ]
            found[term.sd] = (family.units[own] / np.sqrt(term.leverage.diagonal())).reshape(
                term.shape
            )
        return found


def _diagonal(blocks: Sequence[np.ndarray]) -> np.ndarray:
    from scipy.linalg import block_diag

    return block_diag(*blocks)
