"""The density of a linear mixed model, as functions of the parameters `p` and of `data`.

`data` holds the observed responses `y` and their `rows`, the rows whose response is `unseen`, the
random `terms`, the `known` standard deviations, and the priors.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax.scipy import linalg
from jax.scipy.stats import beta as beta_law
from jax.scipy.stats import norm

from jbayes import random
from jbayes.model.scale_priors import ScalePrior
from jbayes.model.supports import Support, interval, positive, real
from jbayes.models.multilevel.structures import Unrelated
from jbayes.numerics.records import Array, Record, Tree, Values, static

UNSEEN = "y_missing"


class Rows(Record):
    X: Array
    # For each term: each row's level, and its covariates as (row, coefficient).
    levels: tuple[Array, ...]
    Z: tuple[Array, ...]

    def take(self, chosen: np.ndarray) -> "Rows":
        levels, Z = (tuple(x[chosen] for x in part) for part in (self.levels, self.Z))
        return Rows(self.X[chosen], levels, Z)


class Uncentred(Support):
    """Effects that samplers move as those of the centred columns. `bases` is as in `Term`."""

    bases: Array

    def constrain(self, free: Array) -> tuple[Array, Array]:
        return free.reshape(self.shape) @ self.bases[0].T, 0.0

    def unconstrain(self, value: Array) -> Array:
        return jnp.ravel(value @ self.bases[1].T)


class Term(Record):
    """Effects u ~ N(0, K ⊗ Σ). Σ has sds, and partial correlations on a C-vine.

    With `bases`, Σ, `effects` and the model's Z are all for centred columns. The parameter u is
    always for the user's.
    """

    name: str = static()
    width: int = static()
    structure: Unrelated
    # One for each coefficient; none if the variance is known.
    priors: tuple[ScalePrior, ...]
    lkj: Array
    # The mean over records of z z' times K's diagonal: its inner product with Σ is a variance.
    leverage: Array
    # The additive variance as a multiple of this term's; 0 if it is not genetic.
    multiple: int = static(default=0)
    # B and B⁻¹, where the centred columns are the user's times B.
    bases: Array = None
    # Each level's share of the records, if the term's variance is that of its effects among them.
    shares: Array = None

    @property
    def prefix(self) -> str:
        return "" if self.bases is None else "centred_"

    @property
    def sd(self) -> str:
        return f"{self.prefix}sd_{self.name}"

    @property
    def u(self) -> str:
        return f"u_{self.name}"

    @property
    def partial(self) -> str:
        return f"{self.prefix}{'corr' if self.width == 2 else 'partial'}_{self.name}"

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self.width == 1 else (self.width,)

    def supports(self) -> dict[str, Support]:
        """The unknown parameters of Σ."""
        pairs = math.comb(self.width, 2)
        found = {self.sd: positive(*self.shape)} if self.priors else {}
        return found | ({self.partial: interval(-1, 1, *[pairs] * (pairs > 1))} if pairs else {})

    def effect_support(self) -> Support:
        shape = self.structure.size, *self.shape
        return real(*shape) if self.bases is None else Uncentred(shape, self.bases)

    def effects(self, p: Values) -> Array:
        u = p[self.u].reshape(-1, self.width)
        return u if self.bases is None else u @ self.bases[1].T

    def as_parameter(self, effects: Array) -> Array:
        return (effects if self.bases is None else effects @ self.bases[0].T).reshape(
            -1, *self.shape
        )

    def centred(self, Z: np.ndarray) -> np.ndarray:
        return Z if self.bases is None else Z @ self.bases[0]

    def reported(self, p: Values) -> dict[str, Array]:
        """The variances, sds and correlations for the user's columns, where no parameter is one."""
        if self.bases is None and self.width <= 2:
            return {f"var_{self.name}": p[self.sd] ** 2}
        root = self.root(p) if self.bases is None else self.bases[0] @ self.root(p)
        sd = p[self.sd] if self.bases is None else jnp.linalg.norm(root, axis=1)
        correlations = (root @ root.T / jnp.outer(sd, sd))[np.tril_indices(self.width, -1)]
        found = {} if self.bases is None else {f"sd_{self.name}": sd}
        return found | {f"var_{self.name}": sd**2, f"corr_{self.name}": correlations.squeeze()}

    def root(self, p: Values) -> Array:
        """The Cholesky factor of Σ."""
        if self.width == 1:
            return jnp.reshape(p[self.sd], (1, 1))
        below = np.tril_indices(self.width, -1)
        partial = jnp.zeros((self.width,) * 2).at[below].set(p[self.partial])
        left = jnp.cumprod(jnp.sqrt(1 - partial**2), axis=1)
        left = jnp.concatenate([jnp.ones((self.width, 1)), left[:, :-1]], axis=1)
        return p[self.sd][:, None] * (partial + jnp.eye(self.width)) * left

    def precision(self, p: Values) -> tuple[Array, Array]:
        """Σ⁻¹ and its log determinant."""
        root = self.root(p)
        identity = jnp.eye(self.width)
        inverse = root**-2 if self.width == 1 else linalg.cho_solve((root, True), identity)
        return inverse, -2 * jnp.log(jnp.diagonal(root)).sum()

    def variance(self, p: Values) -> Array:
        """What the term adds to the variance of an average record."""
        if self.shares is not None:
            # A matrix's scale and centring are arbitrary, and so is the variance that multiplies it.
            return self.shares @ (p[self.u] - self.shares @ p[self.u]) ** 2
        return (self.root(p) @ self.root(p).T * self.leverage).sum()

    def squares(self, p: Values) -> Array:
        """U'K⁻¹U, which is all that the effects say of Σ."""
        white = self.structure.whiten(self.effects(p))
        return (white**2).sum().reshape(1, 1) if self.width == 1 else white.T @ white

    def log_density(self, p: Values, squares: Array) -> Array:
        """Of the effects, without `log_constant`."""
        precision, log_determinant = self.precision(p)
        return (self.structure.size * log_determinant - (precision * squares).sum()) / 2

    def log_constant(self) -> Array:
        each = self.structure.size * math.log(2 * math.pi) + self.structure.log_determinant()
        return -self.width * each / 2

    def log_prior(self, p: Values) -> Array:
        sds = jnp.ravel(p[self.sd])
        total = sum(prior.log_density(sds[i]) for i, prior in enumerate(self.priors))
        if self.width == 1:
            return total
        shape = self._beta_shapes()
        return (
            total + (beta_law.logpdf((p[self.partial] + 1) / 2, shape, shape) - math.log(2)).sum()
        )

    def sample_covariance(self, key: Array) -> Values:
        keys, supports = random.split(key, self.width + 1), self.supports()
        drawn = {}
        if self.priors:
            drawn[self.sd] = jnp.stack([p.sample(keys[i]) for i, p in enumerate(self.priors)])
        if self.width > 1:
            drawn[self.partial] = 2 * random.beta(keys[-1], *[self._beta_shapes()] * 2) - 1
        return {name: value.reshape(supports[name].shape) for name, value in drawn.items()}

    def sample_effects(self, key: Array, p: Values) -> Array:
        noise = random.normal(key, (self.structure.size, self.width))
        return self.as_parameter(self.structure.color(noise) @ self.root(p).T)

    def _beta_shapes(self) -> Array:
        """These make the correlation matrix LKJ (Lewandowski, Kurowicka and Joe 2009)."""
        return self.lkj + (self.width - 2 - np.tril_indices(self.width, -1)[1]) / 2


def complete(p: Values, data: Tree) -> dict[str, Array]:
    """The parameters together with the values that are known."""
    return {**data["known"], **p}


def sd_units(data: Tree) -> dict[str, Array]:
    """The value at which each sd would explain the whole least-squares misfit."""
    found = {t.sd: jnp.diagonal(t.leverage).reshape(t.shape) ** -0.5 for t in data["terms"]}
    return {name: data["misfit"] * unit for name, unit in (found | {"sigma": 1.0}).items()}


def contribution(effects: Array, level: Array, Z: Array) -> Array:
    return (effects[level] * Z).sum(1)


def totals(values: Array, level: Array, Z: Array, size: int) -> Array:
    """The transpose of `contribution`."""
    return jnp.zeros((size, Z.shape[1])).at[level].add(values[:, None] * Z)


def predictor(p: Values, data: Tree, rows: Rows) -> Array:
    parts = zip(data["terms"], rows.levels, rows.Z, strict=True)
    random_part = sum(contribution(term.effects(p), level, Z) for term, level, Z in parts)
    return rows.X @ complete(p, data)["beta"] + random_part


def log_likelihood(p: Values, data: Tree) -> Array:
    """The effects of new groups, whose levels are past a term's last, are integrated out."""
    p, rows = complete(p, data), data["rows"]
    sd = p["sigma"]
    for term, fresh, level, Z in zip(
        data["terms"], data["new_levels"], rows.levels, rows.Z, strict=True
    ):
        if len(fresh):
            p[term.u] = term.as_parameter(jnp.pad(term.effects(p), ((0, len(fresh)), (0, 0))))
            variance = ((Z @ term.root(p)) ** 2).sum(1)
            sd = jnp.sqrt(sd**2 + (level >= term.structure.size) * variance)
    return norm.logpdf(data["y"], predictor(p, data, rows), sd)


def log_prior_of_variances(p: Values, data: Tree) -> Array:
    total = sum(term.log_prior(p) for term in data["terms"])
    prior = data["sigma_prior"]
    return total if prior is None else total + prior.log_density(p["sigma"])


def log_density(p: Values, data: Tree) -> Array:
    p = complete(p, data)
    total = log_likelihood(p, data).sum() + log_prior_of_variances(p, data)
    for term in data["terms"]:
        total += term.log_density(p, term.squares(p)) + term.log_constant()
    if data["beta_prior"] is not None:
        total += norm.logpdf(p["beta"], *data["beta_prior"]).sum()
    if UNSEEN in p:
        total += norm.logpdf(p[UNSEEN], predictor(p, data, data["unseen"]), p["sigma"]).sum()
    return total


def draw_unseen(key: Array, p: Values, data: Tree) -> Values:
    if not len(data["unseen"].X):
        return {}
    mean = predictor(p, data, data["unseen"])
    return {UNSEEN: mean + complete(p, data)["sigma"] * random.normal(key, mean.shape)}


def with_effects(key: Array, p: Values, data: Tree) -> Values:
    """`p` with effects and missing responses drawn from their prior."""
    keys, known = random.split(key, len(data["terms"]) + 1), complete(p, data)
    p = {**p, **{t.u: t.sample_effects(keys[i], known) for i, t in enumerate(data["terms"])}}
    return {**p, **draw_unseen(keys[-1], p, data)}


def sample_prior(key: Array, data: Tree) -> Values:
    keys, p = random.split(key, len(data["terms"]) + 3), dict[str, Array]()
    for index, term in enumerate(data["terms"]):
        p |= term.sample_covariance(keys[index])
    if data["sigma_prior"] is not None:
        p["sigma"] = data["sigma_prior"].sample(keys[-1])
    if data["beta_prior"] is not None:
        mean, sd = data["beta_prior"]
        p["beta"] = mean + sd * random.normal(keys[-2], mean.shape)
    return with_effects(keys[-3], p, data)


def simulate(key: Array, p: Values, data: Tree) -> Values:
    """Levels past a term's last are new groups, whose effects come from the prior."""
    p, rows = complete(p, data), data["rows"]
    keys = random.split(key, len(data["terms"]) + 1)
    for index, (term, count) in enumerate(zip(data["terms"], data["new_levels"], strict=True)):
        fresh = random.normal(keys[index], (len(count), term.width)) @ term.root(p).T
        p[term.u] = term.as_parameter(jnp.concatenate([term.effects(p), fresh]))
    mean = predictor(p, data, rows)
    return {"y": mean + p["sigma"] * random.normal(keys[-1], mean.shape)}


def variance_components(p: Values, data: Tree) -> Values:
    """Variances, correlations and heritabilities."""
    p, terms = complete(p, data), data["terms"]
    found, shares = dict[str, Array](), {}
    for term in terms:
        found |= term.reported(p)
        shares[term.name] = term.variance(p)
    found["var_residual"] = p["sigma"] ** 2
    phenotypic = sum(shares.values()) + found["var_residual"]
    for label, term in heritabilities(terms).items():
        found[label] = term.multiple * shares[term.name] / phenotypic
        if term.multiple == 1 and f"{term.name}_pe" in shares:
            lasting = shares[term.name] + shares[f"{term.name}_pe"]
            found[label.replace("h2", "repeatability", 1)] = lasting / phenotypic
    return found


def heritabilities(terms: tuple[Term, ...]) -> dict[str, Term]:
    genetic = [term for term in terms if term.multiple]
    return {"h2" if len(genetic) == 1 else f"h2_{term.name}": term for term in genetic}
