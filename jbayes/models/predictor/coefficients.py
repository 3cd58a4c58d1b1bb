"""The priors of the fixed effects: those that users give, and the default. None stands for flat."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jax.scipy.stats import norm

from jbayes import priors, random
from jbayes.errors import InputError, known_names, listing
from jbayes.model.labels import in_label_order
from jbayes.model.supports import Support
from jbayes.models.builtin import numbers
from jbayes.models.predictor import scoring
from jbayes.numerics import student
from jbayes.numerics.records import Array, Record

# What `beta_prior` takes: a prior, "flat" or "normal", (mean, sd), or a dict of these by term.
BetaPrior = priors.Normal | priors.StudentT | priors.Prior | str | Sequence[Any] | Mapping[Any, Any]

# The default prior's smallest scale for each orthogonal part of the predictor, on the link's scale.
SPREAD = 5.0
# Heavy tails that still leave separated data a mean and a variance (Ghosh, Li and Mitra 2018).
DEGREES = 7.0
# The scale is at least this many times the size of the effects that are clearly not 0.
_SCALE_MARGIN = 3.0
# An effect gets half weight in that size when it is this many standard errors from 0.
_HALF_WEIGHT_Z = 3.0


class Independent(NamedTuple):
    mean: Array
    sd: Array

    @property
    def inverse(self) -> np.ndarray:
        return np.diag(1 / self.sd)

    def log_density(self, beta: Array) -> Array:
        return norm.logpdf(beta, self.mean, self.sd).sum()

    def sample(self, key: Array) -> Array:
        return self.mean + self.sd * random.normal(key, self.mean.shape)

    def laws(self) -> list[str]:
        return [f"Normal(mean {m:.6g}, sd {sd:.6g})" for m, sd in zip(*self, strict=True)]


class IndependentT(Record):
    mean: Array
    scale: Array
    df: Array

    @property
    def inverse(self) -> np.ndarray:
        return np.diag(1 / self.scale)

    def log_density(self, beta: Array) -> Array:
        white = (beta - self.mean) / self.scale
        return (student.log_pdf(white, self.df) - jnp.log(self.scale)).sum()

    def sample(self, key: Array) -> Array:
        first, second = random.split(key)
        weights = random.gamma(first, self.df / 2, self.df / 2, self.mean.shape)
        return self.mean + self.scale * random.normal(second, self.mean.shape) / jnp.sqrt(weights)

    def laws(self) -> list[str]:
        pairs = zip(self.mean, self.scale, strict=True)
        return [f"Student t({self.df:g} df, centre {m:.6g}, scale {s:.6g})" for m, s in pairs]


class JointNormal(Record):
    """beta = mean + root × standard normals, with a triangular root."""

    mean: Array
    root: Array
    inverse: Array

    def log_density(self, beta: Array) -> Array:
        white = self.inverse @ (beta - self.mean)
        return (norm.logpdf(white) + jnp.log(jnp.abs(jnp.diagonal(self.inverse)))).sum()

    def sample(self, key: Array) -> Array:
        return self.mean + self.root @ random.normal(key, self.mean.shape)


class JointT(JointNormal):
    """The same with one multivariate Student t in place of the normals."""

    df: Array = DEGREES

    def log_density(self, beta: Array) -> Array:
        white, power = self.inverse @ (beta - self.mean), (self.df + len(beta)) / 2
        constant = gammaln(power) - gammaln(self.df / 2) - len(beta) * jnp.log(self.df * np.pi) / 2
        log_jacobian = jnp.log(jnp.abs(jnp.diagonal(self.inverse))).sum()
        return constant + log_jacobian - power * jnp.log1p(white @ white / self.df)

    def sample(self, key: Array) -> Array:
        first, second = random.split(key)
        weight = random.gamma(first, self.df / 2, self.df / 2)
        return self.mean + self.root @ random.normal(second, self.mean.shape) / jnp.sqrt(weight)


class Orthogonalised(Support):
    """Real coefficients, sampled as those of orthogonalised columns, so that units do not matter."""

    axes: JointNormal

    def constrain(self, free: Array) -> tuple[Array, Array]:
        log_jacobian = jnp.log(jnp.abs(jnp.diagonal(self.axes.root))).sum()
        return self.axes.mean + self.axes.root @ free, log_jacobian

    def unconstrain(self, value: Array) -> Array:
        return self.axes.inverse @ (value - self.axes.mean)


def is_flat(given: Any) -> bool:
    return isinstance(given, priors.Flat) or (isinstance(given, str) and given == "flat")


def is_automatic(given: Any) -> bool:
    return given is None or (isinstance(given, str) and given == "normal")


def given_prior(
    name: str, given: Any, labels: Sequence[str], terms: Mapping[str, Sequence[int]]
) -> Independent | IndependentT | None:
    """`name` is what the user calls the argument."""
    if is_flat(given):
        return None
    if isinstance(given, priors.IndependentNormal) and given.sd is not None and not given.precision:
        given = priors.Normal(given.mean, given.sd)
    if isinstance(given, Mapping):
        laws = _by_label(name, given, labels, terms)
        pairs = [(x.mean, x.sd) if isinstance(x, priors.Normal) else x for x in laws]
        given = tuple(
            np.transpose(
                [numbers(f"{name}[{n!r}]", x, 2) for n, x in zip(labels, pairs, strict=True)]
            )
        )
    if isinstance(given, priors.Normal | priors.StudentT):
        df, given = getattr(given, "df", None), [*vars(given).values()][-2:]
    elif isinstance(given, tuple | list) and len(given) == 2:
        df = None
    else:
        closed = " That one is for jb.models.linear." * isinstance(given, priors.Prior)
        raise InputError(
            f'{name} must be jb.priors.Normal or StudentT, "flat", (mean, sd) or a dict of such '
            f"pairs by term, not {given!r}.{closed}"
        )
    mean, sd = (
        by_term(f"{name}'s {what}", _by_label(name, x, labels, terms), labels)
        for what, x in zip(("mean", "sd"), given, strict=True)
    )
    if not (sd > 0).all():
        raise InputError(f"{name}'s sd must be above 0.")
    return Independent(mean, sd) if df is None else IndependentT(mean, sd, float(df))


def by_term(name: str, values: Any, labels: Sequence[str]) -> np.ndarray:
    return numbers(name, in_label_order(name, values, labels), len(labels))


def axes_of(X: np.ndarray, repeats: np.ndarray, level: float) -> JointNormal:
    """The normal prior of β with covariance n (X'X)⁻¹, centred so that Xβ is about `level`."""
    root_repeats, total = np.sqrt(repeats)[:, None], np.sqrt(repeats.sum())
    orthonormal, triangle = np.linalg.qr(X * root_repeats / total)
    root = np.linalg.inv(triangle)
    return JointNormal(root @ (orthonormal * root_repeats).sum(0) * level / total, root, triangle)


def default_scale(
    axes: JointNormal, X: np.ndarray, offset: Array, working: scoring.Likelihood
) -> float:
    """`SPREAD`, doubled until it is well above the size of the significant orthogonal effects.

    Heavy tails are not enough: with a skewed predictor, even Cauchy tails pull an estimate by half
    its sd. Under separation the estimate is large but not significant, so it does not count.
    """
    effects, information = scoring.fisher_scoring(X @ axes.root, X @ axes.mean + offset, working)
    size = effects @ effects
    if size * _SCALE_MARGIN**2 <= SPREAD**2:
        return SPREAD
    values, vectors = np.linalg.eigh(information)
    z_squared = values.clip(0) * size
    significant = np.linalg.norm(effects @ vectors * z_squared / (z_squared + _HALF_WEIGHT_Z**2))
    return SPREAD * 2.0 ** math.ceil(math.log2(max(_SCALE_MARGIN * significant / SPREAD, 1)))


def described(
    name: str, prior: Independent | IndependentT | None, labels: Sequence[str]
) -> dict[str, str]:
    """A flat or independent prior in words."""
    laws = ["flat"] if prior is None else prior.laws()
    if len(set(laws)) == 1:
        return {name: laws[0]}
    return {f"{name}[{label}]": law for label, law in zip(labels, laws, strict=True)}


def _by_label(name: str, given: Any, labels: Sequence[str], terms: Mapping[str, Any]) -> Any:
    """A dict by label or term, with `...` for the rest, as a list; anything else as it is."""
    if not isinstance(given, Mapping):
        return given
    known_names(name, [key for key in given if key is not ...], [*labels, *terms])
    found = {labels[column]: x for term, x in given.items() for column in terms.get(term, ())}
    found = (dict.fromkeys(labels, given[...]) if ... in given else {}) | found | dict(given)
    if absent := [label for label in labels if label not in found]:
        raise InputError(f"{name} lacks {listing(absent)}.")
    return [found[label] for label in labels]
