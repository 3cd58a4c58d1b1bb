"""HMC on all parameters together, in the coordinates of `Whitening`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes import random
from jbayes.model.target import Target, each_chain
from jbayes.models.core import density
from jbayes.models.core.records import traits_of
from jbayes.models.predictor.structures import SingleStep
from jbayes.models.predictor.terms import as_declared, complete, fixed_term, rows_of
from jbayes.models.whitened import likelihood
from jbayes.models.whitened.blocks import inverse_root, times, turned_by
from jbayes.models.whitened.descent import Pedigreed, genotyped_remainder
from jbayes.numerics import bits
from jbayes.numerics.listed import dot
from jbayes.numerics.products import components, product
from jbayes.numerics.records import Array, Record, Tree, Values, static
from jbayes.samplers.hmc import HMC
from jbayes.samplers.protocol import (
    Adaptation,
    Clock,
    Combinator,
    Cost,
    Guess,
    Info,
    Sampler,
    Window,
)

# The sd that stands for a flat prior in the change of variables, in residual sds.
_FLAT = 1e3


class WhitenedLaw(Record):
    """The posterior in the whitened coordinates, with the methods that HMC needs of a target."""

    data: Tree
    in_lanes: bool = static()
    # With markers: the genomic values for an sd_marker of 1, and the parameters that are held.
    genomic: Array = None
    given: Any = None

    @property
    def size(self) -> int:
        return self.data["whitening"].size

    @property
    def work(self) -> int:
        return max(self.size, len(rows_of(self.data).X))

    def log_density(self, theta: Array) -> Array:
        return self.value_and_grad(theta)[0]

    def value_and_grad(self, theta: Array) -> tuple[Array, Array]:
        return self.evaluated(theta)[:2]

    def evaluated(self, theta: Array) -> tuple[Array, Array, Tree]:
        """The log density, its gradient, and the arguments of `named`."""
        (sums, p, large, total), back, effects = jax.vjp(self._parts, theta, has_aux=True)
        value, *slopes = likelihood.value_and_grad(sums, p, self.data, self.genomic, self.in_lanes)
        both = jax.value_and_grad(self._log_prior, (0, 1))
        prior, (of_p, of_large) = likelihood.over_chains(self.in_lanes, both, p, large, self.given)
        of_p = jax.tree.map(jnp.add, of_p, slopes[1])
        return (
            total + value + prior,
            back((slopes[0], of_p, of_large, jnp.ones_like(total)))[0],
            (p, effects),
        )

    def constrain(self, theta: Array) -> tuple[list[Array], dict[str, Array], dict, Array]:
        """The `sums` of `likelihood`, the small parameters, each term's effects, and the log of the
        effects' prior times the Jacobian.
        """
        data, w = self.data, self.data["whitening"]
        sizes = np.cumsum([w.space.size, len(w.centre), *(link.block.size for link in w.links)])
        scales, fixed, *parts = jnp.split(theta, sizes[:-1])
        free, roots, weight, total = each_chain(self._scales, scales)
        total -= len(fixed) * jnp.log(weight) / 2
        fixed, sums = fixed * jax.lax.rsqrt(weight), list[Array]()
        shift = jnp.reshape(w.shift, (-1, 1))[: len(w.large)] + 0 * weight
        turn = None if w.overlap is None else self._turn(free, weight)
        effects: dict[int, Array] = {}
        coarser: list[list[Any]] = [[] for _ in w.links]
        for index, link in reversed(list(enumerate(w.links))):
            given = parts[index], roots[index], weight if link.finer < 0 else jnp.ones(1)
            own, summed, part = link.effects(*given, coarser[index], turn)
            widths = np.cumsum([data["terms"][term].width for term in link.terms])
            effects |= dict(zip(link.terms, jnp.split(jnp.stack(own), widths[:-1]), strict=True))
            total, structure = total + part, data["terms"][link.terms[0]].structure
            if isinstance(structure, SingleStep) and isinstance(link.block, Pedigreed):
                total += genotyped_remainder(structure, own, roots[index])
            if link.finer >= 0:
                coarser[link.finer].append(
                    ([dot(summed, row) for row in link.loading], link.of_finer)
                )
                continue
            sums = [*summed, *sums]
            moved: Array = sum(map(components, link.coupling, summed))
            fixed, shift = fixed - moved[len(shift) :], shift - moved[: len(shift)]
        p = each_chain(self.located, free, w.centre[:, None] + product(w.basis, fixed))
        if w.large:
            traits, sizes = np.transpose(w.large)
            p["shift"] = product(np.eye(traits_of(data))[:, traits], shift)
            effects[len(effects) - 1] += jnp.repeat(shift, sizes, axis=0)
        return sums, p, effects, total

    def values(self, theta: Array) -> dict[str, Array]:
        """The model's parameters, but for markers' effects and missing responses."""
        return self.named(*self.constrain(theta)[1:3])

    def named(self, p: Values, effects: dict[int, Array]) -> dict[str, Array]:
        p = {name: x for name, x in p.items() if name != "shift"}

        def named(p: Values, effects: dict[int, Array]) -> Values:
            terms = self.data["terms"]
            found = {terms[i].u: terms[i].as_parameter(own.T) for i, own in effects.items()}
            return as_declared({**p, **found}, self.data)

        return each_chain(named, p, effects)

    def position(self, p: Values) -> Array:
        """One chain's starting coordinates. Effects are standardised by their prior, not by the data."""
        data, w = self.data, self.data["whitening"]
        p = complete(p, data)
        free, location = data["family"].freed(p, data)
        parts = [(w.space.unconstrain(free, None) - w.origin) / w.scale] if w.space.names else []
        fixed = [jnp.reshape(location, 1)] * data["family"].has_location
        fixed += [] if "beta" in data["known"] else [p["beta"]]
        parts.append(w.inverse @ (jnp.concatenate([w.centre[:0], *fixed]) - w.centre))
        for link in w.links:
            for term in (data["terms"][index] for index in link.terms):
                white = term.structure.whiten(term.effects(p))
                if not term.is_fixed:
                    white = jnp.stack(
                        turned_by(term.root(p)[..., None, None], white.T[..., None], True)
                    )
                parts.append((not term.is_fixed) * white.ravel())
            parts.append(jnp.zeros(len(link.block.confounded)))
        return jnp.concatenate(parts)

    def _scales(self, z: Array) -> tuple[Values, list[Array], Array, Array]:
        data, w = self.data, self.data["whitening"]
        free, log_jacobian = w.space.constrain(w.origin + w.scale * z, None)
        p = data["known"] | free

        def root(term: Any) -> Array:
            if not term.is_fixed or term.spread is not None:
                return term.root(p)
            unit = data["family"].units.max() if "pattern" in data else data.get("misfit", 1.0)
            return jnp.full((1, 1), _FLAT * unit)

        roots = [
            jax.scipy.linalg.block_diag(*(root(data["terms"][index]) for index in link.terms))
            for link in w.links
        ]
        weight = data["family"].precision(p) / w.precision
        return free, [x[:, :, None] for x in roots], weight, log_jacobian + 0 * weight

    def _turn(self, free: Values, weight: Array) -> Array:
        """The B that takes the pilot's residual precision to the present one, B′ R₀⁻¹ B."""
        data, w = self.data, self.data["whitening"]

        def covariance(free: Values, _: Array) -> Array:
            return (w.overlap * data["family"].residual.covariance(data["known"] | free))[..., None]

        whitener = inverse_root(each_chain(covariance, free, weight))[0]
        return times(w.residual[..., None, None], whitener.swapaxes(0, 1))

    def located(self, free: Values, fixed: Array) -> dict[str, Array]:
        family, first = self.data["family"], int(self.data["family"].has_location)
        found = family.located(free, fixed[:first].sum(), self.data)
        return found | ({} if "beta" in self.data["known"] else {"beta": fixed[first:]})

    def _parts(self, theta: Array) -> tuple[Tree, Tree]:
        """As `constrain`, with the effects of a large factor alone; and then all the effects."""
        (sums, p, effects, total), term = self.constrain(theta), fixed_term(self.data)
        large = {} if term is None else {term.u: effects[len(effects) - 1][0]}
        return (sums, p, large, total), effects

    def _log_prior(self, p: Values, large: Values, given: Any) -> Array:
        """One chain's log prior of everything but the random effects."""
        data, p = self.data, {**self.data["known"], **p, **large, **(given or {})}
        total = density.log_prior_of_scales(p, data) + density.log_prior_of_beta(p, data)
        total += 0.0 if given is None else data["marker_prior"].log_kernel(p)
        return jnp.asarray(total, float)


class FromStandardNormal(Adaptation):
    """HMC's own adaptation, which starts from the law that the coordinates were made to have."""

    inner: Adaptation
    size: int = static()

    def initial(self, guess: Guess) -> Tree:
        ones = np.ones((len(guess.mean), self.size))
        return self.inner.initial(Guess(0 * ones, ones, None, ones[:, 0] > 0))

    def observe(self, state: Tree) -> Tree:
        return self.inner.observe(state)

    def update(self, state: Tree, tuning: Tree, window: Window) -> tuple[Tree, Tree]:
        return self.inner.update(state, tuning, window)

    def scale_step_size(self, tuning: Tree, factor: Array) -> Tree:
        return self.inner.scale_step_size(tuning, factor)


class Whitened(Combinator):
    """HMC in the whitened coordinates. It needs no search for a mode."""

    size: int = static(default=0)

    def prepare(self, target: Target) -> Sampler:
        return self.replace(size=target.data["whitening"].size)

    def init(self, key: Array, theta: Array, target: Target) -> Tree:
        posterior = self.inner_target(target)
        return HMC().init(key, each_chain(posterior.position, target.constrain(theta)), posterior)

    def step(
        self, key: Array, state: Tree, target: Target, tuning: Tree, clock: Clock
    ) -> tuple[Tree, Info]:
        return HMC().step(key, state, self.inner_target(target), tuning, clock)

    def emit(self, key: Array, state: Tree, target: Target) -> Values:
        p, keys = self.values(state, target), bits.split(key, state.position.shape[-1])
        return p | each_chain(lambda key, one: density.draw_unseen(key, one, target.data), keys, p)

    def values(self, state: Tree, target: Target) -> dict[str, Array]:
        return self.inner_target(target).values(state.position)

    def adaptation(self) -> Adaptation:
        return FromStandardNormal(HMC().adaptation(), self.size)

    def cost(self, target: Target) -> Cost:
        posterior = self.inner_target(target)
        chains = 32 if posterior.work <= 256 else 8 if posterior.work <= 2**18 else 4
        return HMC().cost(posterior)._replace(uses="nothing", chains_a_core=chains)

    def inner_target(self, target: Target) -> Any:
        return WhitenedLaw(target.data, target.in_lanes)

    def __str__(self) -> str:
        return "Whitened HMC"


def start(key: Array, data: Tree) -> Values:
    """A start that is overdispersed around the pilot fit."""
    w, posterior, (first, second) = data["whitening"], WhitenedLaw(data, False), random.split(key)
    z = 4 * random.uniform(first, w.space.size + len(w.centre)) - 2
    free = w.space.constrain(w.origin + w.scale * z[: w.space.size], None)[0]
    p = posterior.located(free, w.centre + w.basis @ z[w.space.size :])
    if (term := fixed_term(data)) is not None:
        p[term.u] = jnp.zeros(term.structure.size)
    if "marker_prior" in data:
        p = data["marker_prior"].start(first, 1.0) | p
    return density.with_effects(second, as_declared(p, data), data)
