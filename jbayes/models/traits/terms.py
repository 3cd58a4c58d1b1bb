"""The joint terms and fixed effects of several traits, and each trait's part of them."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jbayes import random
from jbayes.models.families.base import Family
from jbayes.models.predictor.covariances import correlations_of
from jbayes.models.predictor.terms import FixedTerm, Term
from jbayes.numerics.arrays import namespace
from jbayes.numerics.records import Array, Record, Tree, Values, static

if TYPE_CHECKING:
    from scipy import sparse


class JointTerm(Term):
    """Its coefficients are those of the traits that have it, trait by trait."""

    # 0 for the pairs of coefficients that no level has together, and otherwise 1.
    linked: Array = None

    @property
    def partial(self) -> str:
        return f"{self.prefix}partial_{self.name}"

    def reported(self, p: Values) -> dict[str, Array]:
        if self.width == 1:
            return super().reported(p)
        found = matrices(self.name, self.own_covariance(p), self.linked)
        own = {} if self.bases is None else {f"sd_{self.name}": found[f"var_{self.name}"] ** 0.5}
        return own | found


def matrices(name: str, covariance: Array, linked: Array) -> dict[str, Array]:
    """The variances, covariances and correlations, with 0 for pairs that are not `linked`."""
    variances, covariance = jnp.diagonal(covariance), covariance * (1 if linked is None else linked)
    correlations = correlations_of(covariance)
    return {f"var_{name}": variances, f"cov_{name}": covariance, f"corr_{name}": correlations}


class FixedCells(FixedTerm):
    """The traits' large fixed factors, as one with a level for each trait and level."""

    # Each trait's own term, if it has one, and its number of other columns.
    parts: tuple[FixedTerm | None, ...] = ()
    columns: tuple[int, ...] = static(default=())

    @property
    def sizes(self) -> list[int]:
        return [0 if part is None else part.structure.size for part in self.parts]

    def split(self, beta: Array) -> tuple[Array, Array]:
        each = zip(self.parts, _cut(beta, np.add(self.columns, self.sizes)), strict=True)
        pairs = [(own, own[:0]) if part is None else part.split(own) for part, own in each]
        others, effects = map(jnp.concatenate, zip(*pairs, strict=True))
        return others, effects

    def joined(self, others: Array, effects: Array) -> Array:
        each = zip(self.parts, _cut(others, self.columns), _cut(effects, self.sizes), strict=True)
        return jnp.concatenate([x if part is None else part.joined(x, u) for part, x, u in each])

    def joining(self) -> "sparse.csr_array":
        from scipy import sparse

        blocks = [
            sparse.eye_array(count, format="csr") if part is None else part.joining()
            for part, count in zip(self.parts, self.columns, strict=True)
        ]
        of_effects = [block[:, :size] for block, size in zip(blocks, self.sizes, strict=True)]
        of_others = [block[:, size:] for block, size in zip(blocks, self.sizes, strict=True)]
        return sparse.hstack([sparse.block_diag(of_effects), sparse.block_diag(of_others)], "csr")


class Blocks(Record):
    """A prior of beta with a separate distribution for each block of coefficients; None is flat."""

    laws: tuple[Any, ...]
    lengths: tuple[int, ...] = static()

    @property
    def mean(self) -> np.ndarray:
        return np.concatenate([np.zeros(n) if law is None else law.mean for law, n in self._runs])

    @property
    def inverse(self) -> np.ndarray:
        from scipy.linalg import block_diag

        return block_diag(
            *(np.zeros((n, n)) if law is None else law.inverse for law, n in self._runs)
        )

    def log_density(self, beta: Array) -> Array:
        pairs = zip(self.laws, _cut(beta, self.lengths), strict=True)
        return sum(law.log_density(own) for law, own in pairs if law is not None)

    def sample(self, key: Array) -> Array:
        pairs = zip(random.split(key, len(self.laws)), self._runs, strict=True)
        return jnp.concatenate(
            [jnp.zeros(n) if law is None else law.sample(k) for k, (law, n) in pairs]
        )

    @property
    def _runs(self) -> list[tuple[Any, int]]:
        return list(zip(self.laws, self.lengths, strict=True))


class Share(Record):
    """One trait's part of the joint model."""

    trait: int = static()
    # Its entries of beta as (start, stop), and for each of its terms (joint term, first coefficient).
    beta: tuple[int, int] = static()
    places: tuple[tuple[int, int], ...] = static()
    family: Family
    # Without their structures.
    terms: tuple[Term, ...]

    def values(self, p: Values, data: Tree) -> dict[str, Array]:
        """The parameters of the trait's own model, known ones too, from those that `p` has."""
        p, family, found = {**data["known"], **p}, data["family"], {}
        if "beta" in p:
            found["beta"] = p["beta"][slice(*self.beta)]
        if family.residual.normal[self.trait]:
            found["sigma"] = family.residual.sds(p)[self.trait]
        for each in family.thresholds:
            if each.trait == self.trait and self.family.has_location:
                found |= each.replace(columns=self.beta).as_ordinal(p)[0]
        for term, (index, first) in zip(self.terms, self.places, strict=True):
            joint, own = data["terms"][index], slice(first, first + term.width)
            covariance = joint.covariance(p)[own, own]
            found[term.sd] = namespace(covariance).sqrt(covariance.diagonal()).reshape(term.shape)
            found |= term.parameters(covariance) if term.has_free_correlations else {}
            if joint.u in p:
                found[term.u] = p[joint.u].reshape(-1, joint.width)[:, own].reshape(-1, *term.shape)
        return found


def _cut(values: Array, lengths: Sequence[int] | np.ndarray) -> list[Array]:
    ends = np.cumsum([0, *lengths]).tolist()
    return [values[start:stop] for start, stop in itertools.pairwise(ends)]
