"""A NumPyro model as a `Model`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

from jbayes.errors import InputError, known_names, listing
from jbayes.model import checks
from jbayes.model.indices import out_of_bounds
from jbayes.model.labels import Labels, check_labels, labels_of
from jbayes.model.numpyro_bridge import discrete, parameters, sites
from jbayes.model.numpyro_bridge.arguments import Call, arrays, flat, merged, traceable
from jbayes.model.numpyro_bridge.likelihood import WithLikelihood
from jbayes.model.numpyro_bridge.outline import feeds_another
from jbayes.model.numpyro_bridge.plates import axes_of
from jbayes.model.numpyro_bridge.recipe import Recipe, recipe_for
from jbayes.model.numpyro_bridge.request import Request
from jbayes.model.sited import Mapped
from jbayes.numerics import bits, variates
from jbayes.numerics.records import Array, Tree, Values


class NumPyroModel(WithLikelihood):
    _deterministic: list[str]
    _discrete: dict[str, discrete.Discrete]
    # The shape of each site's value, and the names that plates give its axes.
    _sizes: dict[str, tuple[int, ...]]
    _axes: dict[str, tuple[str, ...]]

    def __init__(self, call: Call, normalized: bool, labels: Labels) -> None:
        self._call, self._labels = call, labels
        data = self._traced_arguments()
        latent = parameters.in_order(call, self._supports, data)
        self._roles = roles = discrete.roles_of(call, data, latent, self._discrete)
        self._supports = {n: s for n, s in latent.items() if n not in roles.drawn}
        params = discrete.with_source_of_keys(self._supports, roles)
        has_integers = bool(self._discrete.keys() & params)
        super().__init__(
            self._log_density,
            params,
            data,
            log_likelihood=self._log_likelihood if self._observed else None,
            simulate=self._simulate if self._observed else None,
            sample_prior=self._sample_prior,
            derived=self._derived if self._deterministic or roles.drawn else None,
            coords=labels.coords,
            init=self._start if has_integers else None,
            normalized=normalized,
        )
        self._label_axes()
        self.remarks += roles.remarks
        self.derives_draws = bool(roles.drawn)
        if not self._observed and not self._factors:
            self.remarks.append("No site of the NumPyro model is observed, so this is its prior.")
        if codes := _fixed_negative_codes(call, data):
            density = self.traced("log_density", self._log_density)
            alone = jax.tree.map(lambda leaf: leaf[None], self.data)
            if faults := out_of_bounds("The NumPyro model", density, alone, codes):
                raise InputError(faults[0])

    def with_data(self, data: Tree) -> Any:
        """The model with some or all arguments replaced, given by name."""
        known_names("data", data, self._call.arguments)
        if flat(data).keys() <= flat(self.data).keys():
            new = merged(self.data, {name: traceable(value) for name, value in data.items()})
            if jax.tree.map(np.shape, new) == jax.tree.map(np.shape, self.data):
                return super().with_data(new)
        call = self._call.replacing(self.data).replacing(data)
        return NumPyroModel(call, bool(self.normalized), self._labels._replace(strict=False))

    def joint_prior(self, key: Array, data: Tree) -> Values | None:
        if not self._roles.drawn:
            return None
        self.require_unchanged()
        run = sites.run(self._call, data, {}, key, redraw=self._observed)
        shown = [*sites.latent(run), *self._deterministic]
        return {self._observed.get(name, name): run[name]["value"] for name in shown}

    def observed(self) -> dict[str, Array]:
        """Not those that the model transforms, though a site may share its argument's name."""
        return {name: self.data[name] for name in self._as_given}

    def faults_in_data(self) -> str:
        run = sites.observed(sites.run(self._call, self.data, {}))
        outside = [n for n, s in run.items() if not np.all(sites.is_possible(s["fn"], s["value"]))]
        sentence = (
            f" Some observations of {listing(outside)} lie outside its distribution's support."
        )
        return super().faults_in_data() or sentence * bool(outside)

    def predictor(self, draw: Values, new: Any, redraw: Sequence[str]) -> Mapped:
        request, recipe = self._recipe(draw, new, redraw)
        nodes = recipe.nodes
        # A response that predicts no other is drawn, though its value was passed.
        again = [
            name
            for name, node in nodes.items()
            if name in request.passed and node.kind == "observed"
            if not node.extended and not feeds_another(nodes, name)
        ]
        shown = {
            name: self._observed.get(name, name)
            for name, node in nodes.items()
            if node.kind != "factor" and all(node.shape)
            if node.extended or name not in recipe.kept
            if not node.masked_as or name in self._observed
        }
        names = {name: node.numpyro_name for name, node in nodes.items()}

        def predict(key: Array, p: Values, data: Tree) -> Values:
            values = recipe.values(key, p, data)
            drawn = sites.draw(recipe.call, data, values, key, recipe.redraw, names, again)
            whole = {nodes[name].masked_as: drawn[name] for name in again}
            return {entry: whole.get(name, drawn[name]) for name, entry in shown.items()}

        return Mapped(predict, recipe.data, _fixed_negative_codes(recipe.call, recipe.data))

    def density_of(self, draw: Values, new: Any, redraw: Sequence[str], var_name: Any) -> Mapped:
        chosen = self._chosen(var_name, pooled=True)
        request, recipe = self._recipe(draw, new, redraw)
        for name in self._observed.keys() & chosen:
            if name not in request.passed or recipe.nodes[name].kind != "observed":
                raise InputError(
                    "new must hold the observations whose density is wanted; "
                    f"{self._observed[name]} is absent."
                )
            request.require_mask(name)
        for name in self._factors.intersection(chosen):
            request.require_rows(name)

        def terms(key: Array, p: Values, data: Tree) -> Array:
            run = sites.run(recipe.call, data, recipe.values(key, p, data), key, recipe.redraw)
            return jnp.concatenate([_density(run[name]).ravel() for name in chosen])

        return Mapped(terms, recipe.data, _fixed_negative_codes(recipe.call, recipe.data))

    def _recipe(self, draw: Values, new: Any, redraw: Sequence[str]) -> tuple[Request, Recipe]:
        self.require_unchanged()
        request = Request(self._call, self.data, self._latent(draw), new, redraw)
        return request, recipe_for(request, [(name,) for name in self._as_given])

    def _traced_arguments(self) -> Tree:
        """As many as the model allows: all arrays, floats alone, or none."""
        usable: list[Tree] = []
        for kinds in ("biuf", "f", ""):
            data = traceable(self._call.arguments, kinds) or {}
            try:
                checks.trace_checked("The NumPyro model", self._inspect, data)
            except InputError as error:
                if not usable and (not kinds or error.__cause__ is None):
                    raise
                continue
            # Enumeration needs the number of states, which an argument may set.
            if all(site.states is not None for site in self._discrete.values()):
                return data
            usable.append(data)
        checks.trace_checked("The NumPyro model", self._inspect, usable[0])
        return usable[0]

    def _label_axes(self) -> None:
        given = labels_of(self._labels.dims, None)[0]
        known_names("dims", given, [*self._sizes, *self._call.arguments])
        axes = self._axes | given
        quantities = [*self.params, *self._roles.drawn, *self._deterministic]
        self.dims = {name: axes[name] for name in quantities if name in axes}
        self.data_dims = {name: axes[name] for name in axes if name not in quantities}
        names = self._names_of_terms()
        self.data_dims |= {self._observed[n]: axes[n] for n in self._observed if n in axes}
        self.data_dims |= {names[n]: self.data_dims[n] for n in names if n in self.data_dims}
        lengths = {
            dim: length
            for name in axes.keys() & self._sizes.keys()
            for dim, length in zip(axes[name], self._sizes[name], strict=False)
        }
        if not self._labels.strict:
            self.coords = {d: x for d, x in self.coords.items() if len(x) == lengths.get(d)}
        known_names("coords", self.coords, {dim for each in axes.values() for dim in each})
        check_labels(self._sizes, {n: axes[n] for n in axes if n in self._sizes}, self.coords)

    def _inspect(self, data: Tree) -> None:
        run = sites.run(self._call, data, {})
        self._supports = {
            name: parameters.declared(self._call, name, site)
            for name, site in sites.latent(run).items()
        }
        if not self._supports:
            raise InputError("The NumPyro model has no latent site, so there is nothing to sample.")
        self._observed, self._as_given = {}, []
        for name, site in sites.observed(run).items():
            sites.require_matching_shape(name, site)
            sources = [argument for argument, value in data.items() if value is site["value"]]
            # Where two sites observe one argument, the second goes by its own name.
            sources = [argument for argument in sources if argument not in self._as_given]
            self._observed[name] = sources[0] if sources else name
            self._as_given += sources[:1]
        self._factors = {name for name, site in run.items() if sites.is_factor(site)}
        terms = {name: site for name, site in run.items() if site.get("is_observed")}
        self._shapes = {name: sites.shape_of_terms(site) for name, site in terms.items()}
        self._scaled = {name for name, site in terms.items() if site["scale"] is not None}
        self._deterministic = [n for n, site in run.items() if site["type"] == "deterministic"]
        self._discrete = {
            name: discrete.Discrete.of(site)
            for name, site in sites.latent(run).items()
            if site["fn"].support.is_discrete
        }
        # NumPyro lists a distribution's parameters in the order of their names' hashes.
        self.traces_alike = not (
            self._discrete or any("_control_flow_done" in s for s in run.values())
        )
        valued = [*self._supports, *self._observed, *self._deterministic]
        self._sizes = {name: jnp.shape(jax.tree.leaves(run[name]["value"])[0]) for name in valued}
        self._axes = axes_of({name: run[name] for name in valued})

    def _log_density(self, p: Values, data: Tree) -> Array:
        total = norm.logpdf(p[discrete.SOURCE]) if self.params.keys() - self._supports else 0.0
        if enumeration := self._roles.enumeration:
            return total + enumeration.log_density(self._sampled(p), data)
        for name, site in self._sites(data, self._sampled(p)).items():
            if site["type"] == "sample" and name not in self._roles.predicted:
                terms, possible = sites.log_density_terms(site)
                total += terms.sum()
                if possible is not True:
                    total += jnp.where(jnp.all(possible), 0, -jnp.inf)
        return total

    def _derived(self, p: Values, data: Tree) -> Values:
        run = self._sites(data, *self._with_states(p, data) if self._roles.drawn else [p])
        return {name: run[name]["value"] for name in (*self._roles.drawn, *self._deterministic)}

    def _start(self, key: Array, data: Tree) -> Values:
        return discrete.starting_values(self._call, self.space, self._log_density, key, data)

    def _simulate(self, key: Array, p: Values, data: Tree) -> Values:
        run = self._sites(data, p, key, redraw=self._observed)
        return {entry: run[name]["value"] for name, entry in self._observed.items()}

    def _sample_prior(self, key: Array, data: Tree) -> Values:
        run = sites.run(self._call, data, {}, key)
        source = {discrete.SOURCE: variates.normal(bits.fold_in(key, 1), ())}
        return {name: run[name]["value"] if name in run else source[name] for name in self.params}


def _density(site: sites.Site) -> Array:
    possible = sites.is_possible(site["fn"], site["value"])
    return jnp.where(possible, sites.log_prob(site, scaled=False), -jnp.inf)


def _fixed_negative_codes(call: Call, data: Tree) -> list[Array]:
    """Codes that set a size are not traced, but a −1 among them is a missing category too."""
    fixed = {path: value for path, value in flat(call.arguments).items() if path not in flat(data)}
    return [x for x in arrays(fixed).values() if x.dtype.kind == "i" and (x < 0).any()]
