"""The likelihood of several traits: a multivariate normal, with some entries seen only as categories.

Rows are (record, trait), flattened. In `data`, a trait that a record lacks has the weight 0, and
"pattern" says for each row which traits its record has.
"""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jbayes import random
from jbayes.errors import InputError
from jbayes.model.scale_priors import ScalePrior
from jbayes.model.supports import Support, positive
from jbayes.model.wishart import InverseWishart
from jbayes.models.families.base import Family
from jbayes.models.families.ordinal import CutpointPrior, Ordinal
from jbayes.models.predictor.covariances import Covariance
from jbayes.numerics import student, tails
from jbayes.numerics.arrays import namespace
from jbayes.numerics.elimination import rows_of
from jbayes.numerics.records import Array, Record, Tree, Values, static

_LOG_2PI = math.log(2 * math.pi)
_HUGE = 1e30


class Residual(Covariance, Record):
    """The covariance of a record's residuals. A liability's has the sd 1, and no entry in sigma."""

    # Whether each trait is normal.
    normal: tuple[bool, ...] = static()
    priors: tuple[ScalePrior, ...]
    lkj: Array
    wishart: InverseWishart | None
    held: Array
    # 0 for the pairs of traits that no record has together, and otherwise 1.
    linked: Array

    name: ClassVar[str] = "residual"  # type: ignore[misc]
    sd: ClassVar[str] = "sigma"
    partial: ClassVar[str] = "partial_residual"

    @property
    def width(self) -> int:  # type: ignore[override]
        return len(self.normal)

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(self.normal),)

    def sds(self, p: Values) -> Array:
        if all(self.normal):
            return p["sigma"]
        sigma = p.get("sigma", np.ones(1))
        return namespace(sigma).where(np.array(self.normal), sigma[np.cumsum(self.normal) - 1], 1)


class Threshold(Record):
    """A trait in ordered categories. Its first cut-point is 0, and its predictor has an intercept."""

    trait: int = static()
    # Its entries of beta and of gaps, as (start, stop).
    columns: tuple[int, int] = static()
    gaps: tuple[int, int] = static()
    categories: Array
    # An ordinal trait's prior for its cut-points less its intercept, unless that is flat.
    prior: CutpointPrior | None

    def cutpoints(self, p: Values) -> Array:
        gaps = p.get("gaps", jnp.zeros(0))[slice(*self.gaps)]
        return jnp.cumsum(jnp.concatenate([jnp.zeros(1), gaps]))

    def bounds(self, p: Values, y: Array) -> tuple[Array, Array]:
        """The lower and upper bound of each record's liability."""
        ends = jnp.concatenate([jnp.full(1, -_HUGE), self.cutpoints(p), jnp.full(1, _HUGE)])
        code = (y[:, None] > self.categories[:-1]).sum(1)
        chosen = 1.0 * (code[:, None] == np.arange(len(self.categories)))
        return chosen @ ends[:-1], chosen @ ends[1:]

    def as_ordinal(self, p: Values) -> tuple[dict[str, Array], Tree]:
        """The parameters and data of the same trait by itself, which has no intercept."""
        beta = p.get("beta", jnp.zeros(self.columns[1]))[slice(*self.columns)]
        own = {"beta": beta[1:], "cutpoints": self.cutpoints(p) - beta[0]}
        return own, {"cutpoint_prior": self.prior, "categories": self.categories}


class Traits(Family):
    residual: Residual
    thresholds: tuple[Threshold, ...]
    # (pattern, trait): 1 for the traits that a record of that pattern has.
    patterns: Array
    # For each trait: a typical predictor, and a natural size for an effect. Rough values of the gaps.
    levels: Array
    units: Array
    gaps: Array

    title: ClassVar[str] = "Multi-trait"
    missing: ClassVar[str] = ""
    precision_weights: ClassVar[bool] = True

    @property
    def width(self) -> int:
        return self.residual.width

    def supports(self, data: Tree) -> dict[str, Support]:
        return self.residual.supports() | (
            {"gaps": positive(len(self.gaps))} if len(self.gaps) else {}
        )

    def log_prior(self, p: Values, data: Tree) -> Array:
        ordinal = (Ordinal("probit").log_prior(*each.as_ordinal(p)) for each in self._with_priors)
        return self.residual.log_prior(p) + sum(ordinal)

    def sample_prior(self, key: Array, p: Values, data: Tree) -> dict[str, Array]:
        """An ordinal trait's intercept comes with its cut-points, so this gives beta again."""
        keys = random.split(key, len(self.thresholds) + 1)
        found, gaps = dict(self.residual.sample_covariance(keys[-1])), []
        for index, each in enumerate(self._with_priors):
            points = Ordinal("probit").sample_prior(keys[index], *each.as_ordinal(p))["cutpoints"]
            found["beta"] = (
                jnp.asarray(found.get("beta", p["beta"])).at[each.columns[0]].set(-points[0])
            )
            gaps.append(jnp.diff(points))
        return found | ({"gaps": jnp.concatenate(gaps)} if len(self.gaps) else {})

    def precisions(self, p: Values) -> tuple[Array, Array]:
        """For normal traits, by pattern: R⁻¹, with 0 for absent traits, and its log determinant."""
        left, regression = self._given_normal(p)
        xp, variances = namespace(left), left.diagonal(0, 1, 2)
        weighted = regression * (self.patterns / variances)[..., None]
        return (weighted[..., None] * regression[:, :, None]).sum(1), -xp.log(variances).sum(1)

    def log_kernel(self, p: Values, eta: Array, data: Tree) -> Array:
        """By factorisation: each normal trait given the earlier ones, then threshold traits given all."""
        y, eta, weights = (
            jnp.unstack(jnp.reshape(x, (-1, self.width)), axis=1)
            for x in (data["y"], eta, data["weights"])
        )
        left, regression = self._given_normal(p)

        def of_records(table: Array) -> Array:
            if len(table) == 1:
                return table
            # Without the barrier XLA would work out the entry again for each record.
            return rows_of(jax.lax.optimization_barrier(table), data["pattern"][:: self.width])

        normal, z, terms, bounds = np.flatnonzero(self.residual.normal), [], [], []
        errors = {t: (y[t] - eta[t]) * jnp.sqrt(weights[t]) for t in normal}
        scales = [jax.lax.rsqrt(left[:, t, t]) for t in range(self.width)]
        for t, scale in enumerate(scales):
            given = normal[normal <= t] if t in normal else normal
            z.append(sum(of_records(regression[:, t, k] * scale) * errors[k] for k in given))
            terms.append(of_records(jnp.log(scale) - _LOG_2PI / 2) - z[t] ** 2 / 2)
        for each in self.thresholds:
            t, seen = each.trait, weights[each.trait] > 0
            low, high = ((x - eta[t]) * of_records(scales[t]) + z[t] for x in each.bounds(p, y[t]))
            bounds.append((jnp.where(seen, low, -_HUGE), jnp.where(seen, high, _HUGE)))
            if len(each.categories) == 2:
                margin = jnp.where(y[t] > each.categories[0], -bounds[-1][0], bounds[-1][1])
                terms[t] = tails.log_normal_cdf(margin)
            else:
                terms[t] = student.log_symmetric_mass(tails.log_normal_cdf, *bounds[-1])
        if len(bounds) == 2 and self.residual.linked is not None:
            a, b = (each.trait for each in self.thresholds)
            correlation = left[:, a, b] / jnp.sqrt(left[:, a, a] * left[:, b, b])
            both = tails.log_normal_rectangle(
                bounds[0], bounds[1], of_records(correlation), terms[a] + terms[b]
            )
            terms[b] = both - terms[a]
        return jnp.stack(terms, axis=1).ravel()

    def log_constant(self, data: Tree) -> Array:
        return jnp.log(jnp.where(data["weights"] > 0, data["weights"], 1)) / 2

    def log_likelihood_over(self, p: Values, eta: Array, variance: Array, data: Tree) -> Array:
        raise InputError(
            "With several traits, the density of a record needs groups that the fit has seen. For "
            "one trait in new groups, use model.trait(fit, name)."
        )

    def simulate(self, key: Array, p: Values, eta: Array, data: Tree) -> dict[str, Array]:
        eta, weights = eta.reshape(-1, self.width), data["weights"].reshape(-1, self.width)
        errors = random.normal(key, eta.shape) @ self.residual.root(p).T
        y = eta + errors / jnp.sqrt(jnp.where(weights > 0, weights, 1))
        for each in self.thresholds:
            code = (y[:, each.trait, None] > each.cutpoints(p)).sum(1)
            y = y.at[:, each.trait].set(jnp.asarray(each.categories)[code])
        return {"y": jnp.where(weights > 0, y, 0).ravel()}

    def mean_over(self, p: Values, eta: Array, variance: Array, data: Tree) -> Array:
        """For a trait in categories, its mean score."""
        means, variance = jnp.reshape(eta, (-1, self.width)), variance.reshape(-1, self.width)
        for each in self.thresholds:
            margins = means[:, each.trait, None] - each.cutpoints(p)
            beyond = jnp.exp(
                tails.log_normal_cdf(margins / jnp.sqrt(1 + variance[:, [each.trait]]))
            )
            means = means.at[:, each.trait].set(
                each.categories[0] + beyond @ jnp.diff(each.categories)
            )
        return means.ravel()

    def start(self, data: Tree) -> dict[str, Any]:
        values = {"sigma": 0.7 * self.units[np.array(self.residual.normal)], "gaps": self.gaps}
        return {name: values[name] for name in self.supports(data) if name in values}

    @property
    def _with_priors(self) -> list[Threshold]:
        return [each for each in self.thresholds if each.prior is not None]

    def _given_normal(self, p: Values) -> tuple[Array, Array]:
        """By pattern: the covariance once the normal traits are regressed out in turn, and the
        matrix that does so. An absent trait is independent, with the variance 1.
        """
        identity, pending = np.eye(self.width, dtype=np.int8), np.ones(self.width, np.int8)
        both = self.patterns[:, :, None] * self.patterns[:, None]
        left, regression = (
            both * self.residual.covariance(p) + (1 - both) * identity,
            identity + 0 * both,
        )
        for k in np.flatnonzero(self.residual.normal):
            pending = pending - identity[k]
            slopes = (pending * left[:, :, k] / left[:, k, k, None])[..., None]
            left, regression = (x - slopes * x[:, None, k] for x in (left, regression))
        return left, regression
