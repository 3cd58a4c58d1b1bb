"""Priors for the built-in models, each of which takes them as `priors={name: prior}`.

`Normal`, `StudentT` and `Flat` are for coefficients and cut-points, `HalfT`, `InverseGamma` and
`Gamma` for sds, and `InverseWishart` for a covariance matrix. The others are joint priors of a linear
model's coefficients and sigma, which keep its closed form; docs/regression.md compares them. In those,
`precision` is the (shape, rate) of a gamma prior on 1/sigma²; without it, p(sigma) ∝ 1/sigma.

A `mean`, `sd` or `scale` is one number for all coefficients, a vector, or a dict by label or term.
"""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

from numpy.typing import ArrayLike

from jbayes.errors import InputError, number_between
from jbayes.model.scale_priors import Gamma, HalfT, InverseGamma
from jbayes.model.wishart import InverseWishart

__all__ = [
    "ConjugateNormal",
    "EmpiricalBayesG",
    "Flat",
    "G",
    "Gamma",
    "HalfT",
    "HyperG",
    "HyperGOverN",
    "IndependentNormal",
    "InverseGamma",
    "InverseWishart",
    "Jeffreys",
    "Normal",
    "PartitionedG",
    "Reference",
    "StudentT",
    "ZellnerSiow",
]


# One number for all coefficients, a vector, or a dict by label or term.
ByCoefficient: TypeAlias = ArrayLike | Mapping[str, float]


@dataclass(frozen=True)
class Normal:
    """Independent normal priors. `mean` and `sd` are numbers, vectors, or dicts by label or term.

    Example:
        >>> import jbayes as jb
        >>> jb.priors.Normal(0, {"Intercept": 10, "dose": 2})
        Normal(mean=0, sd={'Intercept': 10, 'dose': 2})
    """

    mean: ByCoefficient
    sd: ByCoefficient


@dataclass(frozen=True)
class StudentT:
    """Independent Student t priors, with `mean` and `scale` as for `Normal`. `df=1` is the Cauchy.

    Example:
        >>> import jbayes as jb
        >>> jb.priors.StudentT(3, 0, 2.5)
        StudentT(df=3, mean=0, scale=2.5)
    """

    df: float
    mean: ByCoefficient
    scale: ByCoefficient

    def __post_init__(self) -> None:
        number_between("df", self.df)


@dataclass(frozen=True)
class Reference:
    """The improper prior p(beta, sigma²) ∝ (sigma²)^−k. k = 1/2 is flat in beta and sigma.

    Example:
        >>> import jbayes as jb
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1, 3, 2, 4, 5, 6]}
        >>> model = jb.models.linear("y ~ x", data, prior=jb.priors.Reference(0.5))
        >>> print(jb.exact(model).summary().loc["beta[x]", "mean"].round(2))
        0.94
    """

    k: float

    def __post_init__(self) -> None:
        number_between("k", self.k, -math.inf)


@dataclass(frozen=True)
class Jeffreys(Reference):
    """The improper prior p(beta, sigma²) ∝ 1/sigma². Its intervals are the classical confidence intervals.

    Example:
        >>> import jbayes as jb
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1, 3, 2, 4, 5, 6]}
        >>> model = jb.models.linear("y ~ x", data, prior=jb.priors.Jeffreys())
        >>> print(jb.exact(model).summary().loc["beta[x]", "mean"].round(2))
        0.94
    """

    k: float = 1


@dataclass(frozen=True)
class Flat(Reference):
    """A flat prior on the quantity it is given for. As a linear model's `prior`, on beta and sigma².

    Example:
        >>> import jbayes as jb
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1, 3, 2, 4, 5, 6]}
        >>> model = jb.models.linear("y ~ x", data, prior=jb.priors.Flat())
        >>> print(jb.exact(model).summary().loc["beta[x]", "mean"].round(2))
        0.94
    """

    k: float = 0


@dataclass(frozen=True, kw_only=True)
class Informative:
    """A normal prior on some or all coefficients."""

    mean: ByCoefficient = 0.0
    precision: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        _check_pair("precision", self.precision, "(shape, rate)", 0)


@dataclass(frozen=True, kw_only=True)
class ConjugateNormal(Informative):
    """The normal–gamma prior: beta | sigma ~ N(mean, sigma² V).

    Args:
        mean: A number, a vector (k,), or a dict by label or term.
        precision: The (shape, rate) of a gamma prior on 1/sigma². Without it, p(sigma) ∝ 1/sigma.
        scale: Like `mean`, for V = diag(scale²). A coefficient whose scale is infinite, or is left
            out of a dict, has a flat prior.
        cov: V itself, (k, k), in place of `scale`.

    Example:
        >>> import jbayes as jb
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1, 3, 2, 4, 5, 6]}
        >>> model = jb.models.linear("y ~ x", data, prior=jb.priors.ConjugateNormal(scale={"x": 0.1}))
        >>> print(jb.exact(model).summary().loc["beta[x]", "mean"].round(2))
        0.14
    """

    scale: ByCoefficient | None = None
    cov: ArrayLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.scale is None) == (self.cov is None):
            raise InputError("ConjugateNormal needs either scale or cov, in units of sigma.")


@dataclass(frozen=True, kw_only=True)
class IndependentNormal(Informative):
    """The semi-conjugate prior: beta ~ N(mean, V), independently of sigma.

    Args:
        mean: A number, a vector (k,), or a dict by label or term.
        precision: As for `ConjugateNormal`.
        sd: Like `mean`, for V = diag(sd²). A coefficient whose sd is infinite, or is left out of a
            dict, has a flat prior.
        cov: V itself, (k, k), in place of `sd`.

    Example:
        >>> import jbayes as jb
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1, 3, 2, 4, 5, 6]}
        >>> model = jb.models.linear("y ~ x", data, prior=jb.priors.IndependentNormal(sd={"x": 100}))
        >>> print(jb.exact(model).summary().loc["beta[x]", "mean"].round(2))
        0.94
    """

    sd: ByCoefficient | None = None
    cov: ArrayLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.sd is None) == (self.cov is None):
            raise InputError("IndependentNormal needs either sd or cov.")


@dataclass(frozen=True)
class Zellner(Informative):
    """Slopes | sigma, g ~ N(mean, g sigma² (X'X)⁻¹) for the centred predictors X.

    The intercept is flat, unless `intercept` = (m, v) gives the mean response at the predictors'
    means the prior N(m, v sigma²).
    """

    _: KW_ONLY
    intercept: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_pair("intercept", self.intercept, "(mean, variance over sigma²)", -math.inf)


@dataclass(frozen=True)
class G(Zellner):
    """Zellner's (1986) g-prior: slopes | sigma ~ N(mean, g sigma² (X'X)⁻¹), for centred predictors X.

    Args:
        g: By default the number of rows, which gives the prior as much information as one row has.
        mean: The slopes' prior mean: a number, a vector, or a dict by label or term.
        precision: As for `ConjugateNormal`.
        intercept: (m, v) gives the mean response at the predictors' means the prior N(m, v sigma²).
            By default it is flat.

    Example:
        >>> import jbayes as jb
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1, 3, 2, 4, 5, 6]}
        >>> model = jb.models.linear("y ~ x", data, prior=jb.priors.G(1))
        >>> print(jb.exact(model).summary().loc["beta[x]", "mean"].round(2))
        0.47
    """

    g: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.g is not None:
            number_between("g", self.g)


@dataclass(frozen=True)
class PartitionedG(Zellner):
    """Like `G`, with a g for each block of terms, such as `{("a", "b"): math.inf, "c": 10}`.

    Each block is made orthogonal to those before it, and then shrinks by its own g / (1 + g).
    An infinite g makes a block flat. `mean` is on the scale of the columns as given.

    Example:
        >>> import jbayes as jb
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1, 3, 2, 4, 5, 6]}
        >>> model = jb.models.linear("y ~ x", data, prior=jb.priors.PartitionedG({"x": 1}))
        >>> print(jb.exact(model).summary().loc["beta[x]", "mean"].round(2))
        0.47
    """

    blocks: Mapping[str | tuple[str, ...], float]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.blocks, Mapping):
            raise InputError('blocks must be a dict such as {("a", "b"): 100, "c": 10}.')
        for terms, g in self.blocks.items():
            if g != math.inf:
                number_between(f"The g of {terms}", g)


@dataclass(frozen=True)
class EmpiricalBayesG(Zellner):
    """Like `G`, with the g that maximises the marginal likelihood taken as known.

    That g is max(F − 1, 0), where F is the regression's F statistic.

    Example:
        >>> import jbayes as jb
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1, 3, 2, 4, 5, 6]}
        >>> model = jb.models.linear("y ~ x", data, prior=jb.priors.EmpiricalBayesG())
        >>> print(jb.exact(model).summary().loc["beta[x]", "mean"].round(2))
        0.91
    """

    def __post_init__(self) -> None:
        if self.intercept is not None or self.precision is not None:
            raise InputError("EmpiricalBayesG takes no prior for the intercept or the precision.")


@dataclass(frozen=True)
class ZellnerSiow(Zellner):
    """Like `G`, with 1/g ~ Gamma(1/2, rate n/2), which makes the slopes Cauchy (Zellner and Siow 1980).

    Example:
        >>> import jbayes as jb
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1, 3, 2, 4, 5, 6]}
        >>> model = jb.models.linear("y ~ x", data, prior=jb.priors.ZellnerSiow())
        >>> print(jb.exact(model).summary().loc["beta[x]", "mean"].round(2))
        0.87
    """


@dataclass(frozen=True)
class HyperG(Zellner):
    """Like `G`, with p(g) ∝ (1 + g)^(−a/2), for a > 2 (Liang et al. 2008).

    Example:
        >>> import jbayes as jb
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1, 3, 2, 4, 5, 6]}
        >>> model = jb.models.linear("y ~ x", data, prior=jb.priors.HyperG())
        >>> print(jb.exact(model).summary().loc["beta[x]", "mean"].round(2))
        0.82
    """

    a: float = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        number_between("a", self.a, 2)


@dataclass(frozen=True)
class HyperGOverN(HyperG):
    """Like `G`, with p(g) ∝ (1 + g/n)^(−a/2). Unlike `HyperG`, it is consistent under the null model.

    Example:
        >>> import jbayes as jb
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1, 3, 2, 4, 5, 6]}
        >>> model = jb.models.linear("y ~ x", data, prior=jb.priors.HyperGOverN())
        >>> print(jb.exact(model).summary().loc["beta[x]", "mean"].round(2))
        0.88
    """


Prior = Reference | Informative


def _check_pair(name: str, pair: object, meaning: str, lowest_first: float) -> None:
    if pair is None:
        return
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InputError(f"{name} must be a pair {meaning}, not {pair!r}.")
    number_between(f"{name}[0]", pair[0], lowest_first)
    number_between(f"{name}[1]", pair[1])
