"""Which sampler a model's structure calls for, and the equations that the normal ones work on."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp

from jbayes import random
from jbayes.errors import InputError
from jbayes.model.data import as_arrays
from jbayes.model.space import Space
from jbayes.models.core import density
from jbayes.models.core.specification import Specification
from jbayes.models.equations.collapsed import Collapsed
from jbayes.models.equations.henderson import Equations
from jbayes.models.equations.interweaved import Sweep, interweaved
from jbayes.models.equations.marginal import Bordered
from jbayes.models.families.continuous import INCOMPLETE, Normal
from jbayes.models.predictor import coefficients
from jbayes.models.predictor.grouping import coarser
from jbayes.models.predictor.structures import Descent, SingleStep, Unrelated
from jbayes.models.predictor.term_priors import Built
from jbayes.models.predictor.terms import as_declared, fixed_term, misfit_of, rows_of, sd_units
from jbayes.models.spectral import bases
from jbayes.models.spectral.sampler import Spectral
from jbayes.models.whitened import coordinates, preconditioner
from jbayes.models.whitened.rotation import Preconditioned
from jbayes.models.whitened.sampler import Whitened
from jbayes.numerics.elimination import UPDATE_COST, Plan
from jbayes.numerics.records import Array, Tree, Values
from jbayes.samplers.hmc import HMC
from jbayes.samplers.independence import Independence
from jbayes.samplers.protocol import Sampler

# A factorisation is used if it costs less than this many flops, or than this many Gibbs sweeps.
_CHEAP, _SWEEPS = 3e8, 60
# The most unknowns in the dense core, which is what sparse elimination leaves of the equations.
_LARGEST_CORE = 6000
# The flops that preconditioned HMC takes for an effective draw, for each effect on a pedigree.
_DRAW_OF_AN_EFFECT = 1e4
# Without relatives, HMC is quicker than a factor with a dense core of this many effects.
_LARGEST_CROSSED = 450
# The effects of genotyped animals are a dense block, which a sweep takes one at a time.
_MOST_SWEPT = 1000
_MOST_INVERSION_WORK = 3e11
# An independence sampler suits this many parameters.
_FEW = 6
# Numbers of effects on pedigrees. From the first, the variances' posterior is nearly normal; from
# the second, no sampler factorises; from the third, even the symbolic factorisation is too costly.
_MANY_RELATED, _TOO_MANY_TO_SAMPLE, _TOO_MANY_TO_PLAN = 8000, 40_000, 150_000
# The methods that work in the coordinates of a pilot fit.
WHITENED = ("hmc", "preconditioned")
# With more (co)variances of traits or genetic slopes, HMC is quicker than the collapsed sampler.
_MOST_COLLAPSED = 14


def is_gaussian(spec: Specification, data: Tree) -> bool:
    """Whether beta and the effects are normal given the variances."""
    given = spec.beta_prior
    normal_prior = given is None or not (coefficients.is_automatic(given) or hasattr(given, "df"))
    return type(spec.family) is Normal and normal_prior and not {"stratum", *INCOMPLETE} & set(data)


class Solver:
    """The equations of a Gaussian model, which are built when they are first wanted."""

    def __init__(self, data: Tree, built: Sequence[Built]) -> None:
        self._data, self._built = data, built
        self._fixed = len(data["coordinates"].basis)

    @functools.cached_property
    def equations(self) -> Equations:
        return Equations.of(self._data, [each.inverse for each in self._built])

    @functools.cached_property
    def plan(self) -> Plan:
        return Bordered.plan(self.equations, self._fixed)

    @property
    def factorable(self) -> bool:
        return self._plannable and self.plan.core <= _LARGEST_CORE

    @property
    def invertible(self) -> bool:
        return self._plannable and self.plan.size * self.plan.slots < _MOST_INVERSION_WORK

    def method(self) -> str:
        related = any(type(each.term.structure) is not Unrelated for each in self._built)
        if not related and self._widely_crossed():
            return "hmc"
        wide = any(each.term.width > 1 and each.term.multiple for each in self._built)
        size = sum(support.size for support in density.scale_supports(self._data).values())
        if size > _MOST_COLLAPSED and (wide or "pattern" in self._data):
            return _whitened(self._data)
        if (
            _on_pedigrees(self._data) >= _TOO_MANY_TO_SAMPLE
            or _genotyped(self._data) > _LARGEST_CROSSED
        ):
            return _whitened(self._data)
        sweep = UPDATE_COST * (self.equations.gram.nnz + self.equations.prior.nnz)
        pays = self.plan.cost < max(_CHEAP, _SWEEPS * sweep) and self.factorable
        if effects := _on_pedigrees(self._data):
            # A draw of the collapsed sampler takes about this many factorisations.
            pays &= self.plan.cost * (1 + size / 10) < _CHEAP + _DRAW_OF_AN_EFFECT * effects
        if pays and (related or self.plan.core - self._fixed <= _LARGEST_CROSSED):
            return "collapsed"
        if _on_pedigrees(self._data) and density.scale_supports(self._data):
            return "preconditioned"
        return "gibbs" if related and self._sweepable and fixed_term(self._data) is None else "hmc"

    def system(self, method: str) -> Bordered | Sweep:
        if method == "gibbs" and not self._sweepable:
            raise InputError(
                'method="gibbs" takes one trait, no maternal effect and no inverse Wishart. '
                "Leave method out."
            )
        most = _MOST_SWEPT if method == "gibbs" else _LARGEST_CORE
        if (dense := _genotyped(self._data)) > most:
            raise InputError(
                f'method="{method}" takes at most {most:,} effects of genotyped animals, not '
                f"{dense:,}. Leave method out."
            )
        if method == "gibbs":
            return Sweep.of(self.equations, rows_of(self._data), self._fixed)
        if self.plan.core > _LARGEST_CORE:
            raise InputError(
                f"The equations leave a dense core of {self.plan.core:,} unknowns, and the limit is "
                f"{_LARGEST_CORE:,}. Leave method out."
            )
        return Bordered.of(self.equations, self.plan, self._fixed)

    @property
    def _plannable(self) -> bool:
        data = self._data
        return _on_pedigrees(data) < _TOO_MANY_TO_PLAN and _genotyped(data) <= _LARGEST_CORE

    @property
    def _sweepable(self) -> bool:
        terms = self._data["terms"]
        return "pattern" not in self._data and not any(t.roles or t.wishart for t in terms)

    def _widely_crossed(self) -> bool:
        """Whether large terms are crossed, so that the symbolic factorisation would outlast the fit."""
        levels = sorted(rows_of(self._data).levels, key=lambda level: -level.max())
        many = [level for level in levels[1:] if level.max() > 2 * _LARGEST_CROSSED]
        return any(coarser(level, levels[0]) is None for level in many)


def method_of(spec: Specification, data: Tree, solver: Solver | None) -> str:
    """The sampler's `method`: one that a user may ask for, or "plain" for the density as it stands."""
    asked = spec.options.method
    if asked == "preconditioned" and not (data["terms"] and density.scale_supports(data)):
        raise InputError(
            'method="preconditioned" needs a random effect and an unknown variance. Leave method out.'
        )
    if solver is not None and asked == "spectral" and not bases.decomposable(data):
        raise InputError(
            'method="spectral" takes one trait, terms without slopes, weights within a factor of '
            f"1,000, and pedigrees of at most {bases.LARGEST:,} recorded animals. Leave method out."
        )
    if solver is not None:
        return asked or ("spectral" if bases.suits(data) else solver.method())
    if asked not in (None, *WHITENED):
        raise InputError(
            f'method="{asked}" needs normal errors with one unknown variance, no censoring and a '
            "normal or flat prior of beta. Leave method out."
        )
    family = spec.family
    plain = not (data["terms"] or family.has_location or family.precision_weights or asked)
    return "plain" if plain and "beta" not in data["known"] else asked or _whitened(data)


def _on_pedigrees(data: Tree) -> int:
    terms = (term for term in data["terms"] if isinstance(term.structure, Descent | SingleStep))
    return sum(term.structure.size * term.width for term in terms)


def _genotyped(data: Tree) -> int:
    terms = (term for term in data["terms"] if isinstance(term.structure, SingleStep))
    return sum(len(term.structure.genotyped) * term.width for term in terms)


def _whitened(data: Tree) -> str:
    large = _on_pedigrees(data) >= _MANY_RELATED and density.scale_supports(data)
    # The preconditioner takes H for A, which is far off where many are genotyped.
    return "preconditioned" if large and _genotyped(data) <= _LARGEST_CROSSED else "hmc"


def with_whitening(method: str, data: Tree, built: Sequence[Built]) -> Tree:
    data = {name: x for name, x in data.items() if name != "preconditioner"}
    data["whitening"] = as_arrays(coordinates.whitening(data, built))
    return data if method == "hmc" else data | as_arrays(preconditioner.preconditioned(data))


def sampler_of(method: str, space: Space, data: Tree) -> Sampler:
    scales = tuple(density.scale_supports(data))
    if method == "plain":
        return Independence() if data["beta_prior"] is not None and space.size <= _FEW else HMC()
    if method == "preconditioned":
        return Preconditioned()
    if method == "spectral":
        return Spectral()
    if method == "gibbs":
        return interweaved(space, scales, data["terms"])
    return Collapsed(scales) if method == "collapsed" else Whitened()


def start(key: Array, data: Tree) -> Values:
    """A start for a Gaussian model: the least-squares residual variance, split at random among terms."""
    units, share, p = sd_units(data), (len(data["terms"]) + 1) ** -0.5, dict[str, Array]()
    for index, (name, support) in enumerate(density.scale_supports(data).items()):
        spread = random.uniform(key, support.shape, stream=index) - 0.5
        p[name] = share * units[name] * jnp.exp(1.4 * spread) if name in units else spread
    if "beta" not in data["known"]:
        p["beta"] = data["coordinates"].centre
    if (term := fixed_term(data)) is not None:
        p[term.u] = jnp.zeros(term.structure.size)
    if "marker_prior" in data:
        p |= data["marker_prior"].start(random.split(key)[0], misfit_of(data))
    return density.with_effects(key, as_declared(p, data), data)
