"""The pointwise log likelihood of a NumPyro model, site by site."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jbayes.errors import InputError, known_names, listing
from jbayes.model.model import Model, Observations
from jbayes.model.numpyro_bridge import dependence, discrete, sites
from jbayes.model.numpyro_bridge.arguments import Call
from jbayes.model.numpyro_bridge.outline import outline_of_fit
from jbayes.model.supports import Support
from jbayes.numerics import bits
from jbayes.numerics.records import Array, Tree, Values


class WithLikelihood(Model):
    """A part of `NumPyroModel`."""

    _call: Call
    _roles: discrete.Roles
    _supports: dict[str, Support]
    # For each observed site, the name of its predictions: its argument's, if it has one as it is.
    _observed: dict[str, str]
    _as_given: list[str]
    _factors: set[str]
    # The shape of the terms of each observed site and factor, and those of them under `scale`.
    _shapes: dict[str, tuple[int, ...]]
    _scaled: set[str]

    @property
    def latent_names(self) -> list[str]:
        return [*self._supports, *self._roles.summed]

    def observations(self) -> dict[str, Observations]:
        self.require_unchanged()
        names = self._names_of_terms()

        def values(p: Values, data: Tree) -> Tree:
            run = self._sites(data, p)
            return {name: (run[name]["value"], sites.mask_of(run[name])) for name in self._observed}

        found = dependence.evaluated(values, {}, self.data)
        return {
            names[name]: Observations(
                x if mask.all() else np.broadcast_to(x, mask.shape + x.shape[mask.ndim :]),
                self._observed[name],
                None if mask.all() else mask,
            )
            for name, (x, mask) in found.items()
        }

    def held_out_replicates(self) -> Callable[[Array, Values, Tree], Values] | None:
        if (enumeration := self._roles.enumeration) is None:
            return None

        def replicates(key: Array, p: Values, data: Tree) -> Values:
            terms = self._terms_given_states(p, data)
            terms = {name: terms[name] for name in self._observed}
            drawn = enumeration.replicates(key, self._sampled(p), data, terms)
            return {entry: drawn[name] for name, entry in self._observed.items()}

        return replicates

    def likelihood_of(self, var_name: Any, pooled: bool) -> Callable[[Values, Tree], Array]:
        chosen = self._chosen(var_name, pooled)
        summed = [name for name in chosen if name in self._factors and not self._shapes[name]]
        if self.space.discrete and not pooled:
            raise InputError(
                f"{listing(self.space.discrete)} could not be summed out. Given sampled states, "
                "leave-one-out estimates are biased; hold rows out and use predictive_density."
            )
        if summed and not pooled:
            raise InputError(
                f"The factor {summed[0]} is one number, so no row of it can be left out. "
                "Give numpyro.factor a term for each row, not their sum."
            )

        def terms(p: Values, data: Tree) -> Array:
            if pooled and (enumeration := self._roles.enumeration):
                self.require_unchanged()
                return enumeration.log_likelihood(self._sampled(p), data, chosen)
            if self._scaled.intersection(chosen) and not self._roles.summed:
                self.require_unchanged()
                run = self._sites(data, p)
                found = {name: sites.log_prob(run[name]) for name in chosen}
            else:
                found = self._terms(chosen, p, data)
            return jnp.concatenate([found[name].ravel() for name in chosen])

        return terms

    def site_likelihoods(self) -> Callable[[Values, Tree], Values] | None:
        chosen = [name for name, shape in self._shapes.items() if all(shape)]
        names = self._names_of_terms()

        def terms(p: Values, data: Tree) -> Values:
            found = self._terms(chosen, p, data)
            return {names[name]: jnp.atleast_1d(found[name]) for name in chosen}

        return terms if chosen and not self.space.discrete else None

    def _log_likelihood(self, p: Values, data: Tree) -> Array:
        terms = self._pointwise(p, data)
        return jnp.concatenate([terms[name].ravel() for name in self._observed])

    def _names_of_terms(self) -> dict[str, str]:
        """For ArviZ. A lone site goes by the name that its predictions have."""
        alone = sum(map(all, self._shapes.values())) == 1
        return {name: self._observed.get(name, name) if alone else name for name in self._shapes}

    def _terms(self, chosen: list[str], p: Values, data: Tree) -> dict[str, Array]:
        """From `log_likelihood` where it has them, since a fit keeps that as it was."""
        if self.log_likelihood is None or self._factors.intersection(chosen):
            self.require_unchanged()
            return self._pointwise(p, data)
        ends = np.cumsum([math.prod(self._shapes[name]) for name in self._observed])
        pieces = zip(self._observed, jnp.split(self.log_likelihood(p, data), ends), strict=False)
        return {name: piece.reshape(self._shapes[name]) for name, piece in pieces}

    def _chosen(self, var_name: Any, pooled: bool) -> list[str]:
        """The sites named. By default all, unless they may be different things."""
        terms = sorted(self._shapes, key=self._factors.__contains__)
        if not terms:
            raise InputError("No site of the NumPyro model is observed, so it has no likelihood.")
        if var_name is None and (len(terms) == 1 or (pooled and not self._factors)):
            return terms
        nodes = outline_of_fit(self._call, self.data, self.space.shapes())
        held = {name: {path[-1] for path in nodes[name].sources} for name in terms}
        if var_name is None:
            first = held[terms[0]]
            if first and all(each == first for each in held.values()):
                return terms
            raise InputError(
                f"The model has likelihood terms from the sites {listing(terms)}. Choose with "
                f"var_name={terms[0]!r}, or give a list of those to count together. Leave out a "
                "factor that is part of the prior."
            )
        chosen: list[str] = []
        for name in [var_name] if isinstance(var_name, str) else var_name:
            called = [n for n in terms if name in held[n] or name == nodes[n].masked_as]
            if name in terms or not called:
                known_names("var_name", [name], terms)
            chosen += [name] if name in terms else called
        return list(dict.fromkeys(chosen))

    def _pointwise(self, p: Values, data: Tree) -> dict[str, Array]:
        values, enumeration = self._sampled(p), self._roles.enumeration
        if not self._roles.drawn:
            return sites.log_likelihoods(self._call, data, values)
        terms = self._terms_given_states(p, data)
        return enumeration.held_out(values, data, terms) if enumeration else terms

    def _terms_given_states(self, p: Values, data: Tree) -> dict[str, Array]:
        summed = self._roles.summed
        run = self._sites(data, p if p.keys() >= {*summed} else self._with_states(p, data)[0])
        return {
            name: jnp.broadcast_to(sites.log_prob(run[name], bool(summed)), shape)
            for name, shape in self._shapes.items()
        }

    def _with_states(self, p: Values, data: Tree) -> tuple[Values, Array]:
        """With the summed sites drawn, and a key for those that are predicted."""
        values = self._sampled(p)
        first, second = bits.split(discrete.key_of(self.space.in_order(p)))
        enumeration = self._roles.enumeration
        return {**values, **(enumeration.draw(first, values, data) if enumeration else {})}, second

    def _sites(self, data: Tree, p: Values, *args: Any, **options: Any) -> dict[str, Any]:
        return sites.run(self._call, data, self._latent(p), *args, **options)

    def _latent(self, p: Values) -> Values:
        # NumPyro would put a stored deterministic value in, and not compute it from these data.
        return {name: p[name] for name in self.latent_names if name in p}

    def _sampled(self, p: Values) -> Values:
        return {name: p[name] for name in self._supports}
