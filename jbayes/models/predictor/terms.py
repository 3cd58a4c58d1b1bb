"""The terms of a linear predictor, and its value as a function of the parameters `p` and of `data`.

`data` holds the `terms`, the values that are `known`, and the records' `rows`, or `X` alone if there
is no term.
"""

import math
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jbayes import random
from jbayes.model.scale_priors import ScalePrior
from jbayes.model.supports import Support, real
from jbayes.model.wishart import InverseWishart
from jbayes.models.predictor.covariances import Covariance, outer_square
from jbayes.models.predictor.structures import Rotated, Unrelated
from jbayes.numerics.arrays import namespace
from jbayes.numerics.records import Array, Record, Tree, Values, static

if TYPE_CHECKING:
    from scipy import sparse


class Rows(Record):
    X: Array
    # For each term: each row's level, and its covariates as (row, coefficient). Where coefficients
    # belong to different animals, as direct and maternal ones do, the levels have that shape too.
    levels: tuple[Array, ...]
    Z: tuple[Array, ...]

    def take(self, chosen: np.ndarray) -> "Rows":
        levels, Z = (tuple(x[chosen] for x in part) for part in (self.levels, self.Z))
        return Rows(self.X[chosen], levels, Z)


class Uncentred(Support):
    """Effects for the user's columns, sampled as those of the centred ones. `bases` is as in `Term`."""

    bases: Array

    def constrain(self, free: Array) -> tuple[Array, Array]:
        return free.reshape(self.shape) @ self.bases[0].T, 0.0

    def unconstrain(self, value: Array) -> Array:
        return jnp.ravel(value @ self.bases[1].T)


class Softened(Support):
    """An sd, unconstrained by a softplus: about linear around `unit`, and logarithmic far from it.

    The log would mix badly where the data allow an sd near 0: it then has a long left tail, and
    falls steeply on the right.
    """

    unit: Array

    SOFTNESS: ClassVar[float] = 0.1

    def constrain(self, free: Array) -> tuple[Array, Array]:
        power = self.SOFTNESS * jax.nn.softplus(free)
        log_slope = power + jax.nn.log_sigmoid(free)  # Without log(unit × SOFTNESS).
        return self.unit * jnp.expm1(power).reshape(self.shape), log_slope.sum()

    def unconstrain(self, value: Array) -> Array:
        return jnp.log(jnp.expm1(jnp.log1p(value / self.unit) / self.SOFTNESS)).ravel()


class Term(Covariance, Record):
    """Effects u ~ N(0, K ⊗ Σ).

    With `bases`, Σ, `effects` and the model's Z are all for centred columns. The parameter u is
    always for the user's.
    """

    name: str = static()
    width: int = static()
    structure: Unrelated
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
    wishart: InverseWishart | None = None
    held: Array = None
    # With related levels and several coefficients: the mean of K between a record's levels.
    kinship: Array = None
    # The column of each coefficient, if they belong to different animals.
    roles: tuple[str, ...] = static(default=())
    # Its column, if that has several kernels.
    kernel_of: str = static(default="")

    is_fixed: ClassVar[bool] = False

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

    def own_covariance(self, p: Values) -> Array:
        """Σ for the user's columns."""
        return outer_square(self.root(p) if self.bases is None else self.bases[0] @ self.root(p))

    def reported(self, p: Values) -> dict[str, Array]:
        """The variances, sds and correlations for the user's columns, where no parameter is one."""
        if self.width == 1:
            return {f"var_{self.name}": p[self.sd] ** 2}
        covariance, below = self.own_covariance(p), np.tril_indices(self.width, -1)
        sd = jnp.sqrt(jnp.diagonal(covariance))
        found = {f"sd_{self.name}": sd, f"var_{self.name}": sd**2}
        found[f"corr_{self.name}"] = (covariance / jnp.outer(sd, sd))[below].squeeze()
        found |= {f"cov_{self.name}": covariance[below].squeeze()} if self.roles else {}
        constant = {} if self.priors else {f"sd_{self.name}", f"corr_{self.name}"}
        return {n: x for n, x in found.items() if n not in (self.sd, self.partial, *constant)}

    def variance(self, p: Values) -> Array:
        """What the term adds to the variance of an average record."""
        if self.shares is not None:
            # A matrix's scale and centring are arbitrary, and so is the variance that multiplies it.
            return self.shares @ (p[self.u] - self.shares @ p[self.u]) ** 2
        return (self.covariance(p) * self.leverage).sum()

    def population_variance(self, p: Values, Z: Array) -> Array:
        """What it adds to the variance of each row, for an animal or group that is drawn at random."""
        kinship = self.kinship
        if kinship is None:
            kinship = self.leverage[0, 0] if isinstance(self.structure, Rotated) else 1.0
        return (Z @ (self.covariance(p) * kinship) * Z).sum(1)

    def prior_variance(self, p: Values, Z: Array) -> Array:
        """As `population_variance`, for new levels, which have no relatives."""
        covariance = self.covariance(p)
        return (Z @ (covariance * np.eye(self.width) if self.roles else covariance) * Z).sum(1)

    def squares(self, p: Values) -> Array:
        """U'K⁻¹U, the sufficient statistic of the effects for Σ."""
        white = self.structure.whiten(self.effects(p))
        return (white**2).sum().reshape(1, 1) if self.width == 1 else white.T @ white

    def log_density(self, p: Values, squares: Array) -> Array:
        """The log prior density of the effects, without `log_constant`."""
        precision, log_determinant = self.precision(p)
        return (self.structure.size * log_determinant - (precision * squares).sum()) / 2

    def log_constant(self) -> Array:
        each = self.structure.size * math.log(2 * math.pi) + self.structure.log_determinant()
        return -self.width * each / 2

    def sample_effects(self, key: Array, p: Values) -> Array:
        noise = random.normal(key, (self.structure.size, self.width))
        return self.as_parameter(self.structure.color(noise) @ self.root(p).T)


class FixedTerm(Term):
    """A fixed factor with many levels, whose coefficients are part of `beta`.

    Its effects are each level's predictor at the `means` of the other columns, less `level`. Those
    columns are centred, and the intercept is not among them.
    """

    # How many of the other columns come before its own in beta.
    place: int = static(default=0)
    has_intercept: bool = static(default=True)
    means: Array = None
    level: Array = 0.0
    # The sd of the effects' normal prior; None if it is flat.
    spread: Array = None

    is_fixed: ClassVar[bool] = True

    def split(self, beta: Array) -> tuple[Array, Array]:
        """The coefficients of the other columns, and the effects. Both are linear in `beta`."""
        first, stop = int(self.has_intercept), self.place + self.structure.size
        others = jnp.concatenate([beta[first : first + self.place], beta[stop:]])
        cells = beta[first + self.place : stop]
        cells = beta[0] + jnp.pad(cells, (1, 0)) if first else cells
        return others, cells + self.means @ others - self.level

    def joined(self, others: Array, effects: Array) -> Array:
        cells = effects + self.level - self.means @ others
        if not self.has_intercept:
            return jnp.concatenate([cells, others])
        before, after = others[: self.place], others[self.place :]
        return jnp.concatenate([cells[:1], before, cells[1:] - cells[0], after])

    def joining(self) -> "sparse.csr_array":
        """The linear part of `joined`, as a sparse matrix on the effects and then the others."""
        from scipy import sparse

        size, place = self.structure.size, self.place
        both = sparse.eye_array(size + len(self.means), format="csr")
        cells, others = both[:size], both[size:]
        mean = sparse.csr_array(self.means[None]) @ others
        if not self.has_intercept:
            return sparse.vstack([cells - mean[[0] * size], others], "csr")
        contrasts = cells[1:] - cells[[0] * (size - 1)]
        return sparse.vstack([cells[:1] - mean, others[:place], contrasts, others[place:]], "csr")

    def root(self, p: Values) -> Array:
        return namespace(self.spread).reshape(self.spread, (1, 1))

    def precision(self, p: Values) -> tuple[Array, Array]:
        return (np.zeros((1, 1)), 0.0) if self.spread is None else super().precision(p)

    def log_constant(self) -> Array:
        return 0.0 if self.spread is None else super().log_constant()

    def log_prior(self, p: Values) -> Array:
        return 0.0


def fixed_term(data: Tree) -> FixedTerm | None:
    """The large fixed factor, if there is one. It is the last term."""
    return next((term for term in data["terms"] if isinstance(term, FixedTerm)), None)


def random_terms(data: Tree) -> list[Term]:
    return [term for term in data["terms"] if not term.is_fixed]


def rows_of(data: Tree) -> Rows:
    return data["rows"] if "rows" in data else Rows(data["X"], (), ())


def complete(p: Values, data: Tree) -> dict[str, Array]:
    """The parameters with the values that are known, and with a `FixedTerm` taken out of beta."""
    found, term = {**data["known"], **p}, fixed_term(data)
    if term is not None and "beta" in p and term.u not in p:
        found["beta"], found[term.u] = term.split(p["beta"])
    return found


def as_declared(p: Values, data: Tree) -> dict[str, Array]:
    """The parameters with a `FixedTerm` put back into beta."""
    found = dict(p)
    if (term := fixed_term(data)) is not None:
        found["beta"] = term.joined(found.get("beta", jnp.zeros(0)), found.pop(term.u))
    return found


def misfit_of(data: Tree) -> Array:
    """The least-squares residual sd of a record with the mean weight."""
    if "weights" not in data:
        return data["misfit"]
    return data["misfit"] * (data["weights"].sum() / (data["weights"] > 0).sum()) ** -0.5


def sd_units(data: Tree) -> dict[str, Array]:
    """The value at which each sd would explain the whole least-squares residual variance."""
    if "sd_units" in data:
        return data["sd_units"]
    found = {t.sd: jnp.diagonal(t.leverage).reshape(t.shape) ** -0.5 for t in random_terms(data)}
    return {name: misfit_of(data) * unit for name, unit in found.items()} | {
        "sigma": data["misfit"]
    }


def by_coefficient(level: Array) -> Array:
    """A term's levels, in a shape that broadcasts to (row, coefficient)."""
    return level[:, None] if level.ndim == 1 else level


def contribution(effects: Array, level: Array, Z: Array) -> Array:
    return (effects[_places(level)] * Z).sum(1)


def totals(values: Array, level: Array, Z: Array, size: int) -> Array:
    """The transpose of `contribution`."""
    return jnp.zeros((size, Z.shape[1])).at[_places(level)].add(values[:, None] * Z)


def _places(level: Array) -> Any:
    return level if level.ndim == 1 else (level, np.arange(level.shape[1]))


def predictor(p: Values, data: Tree) -> Array:
    """Xβ + Σ Z u, without `offset_of` or markers."""
    p, rows = complete(p, data), rows_of(data)
    parts = zip(data["terms"], rows.levels, rows.Z, strict=True)
    return sum((contribution(term.effects(p), i, Z) for term, i, Z in parts), rows.X @ p["beta"])


def offset_of(data: Tree) -> Array:
    """The part of the predictor that no parameter moves."""
    term = fixed_term(data)
    return data.get("offset", 0.0) + (0.0 if term is None else term.level)
