"""A PyMC model as a `Model`."""

import copy
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jbayes.errors import InputError, known_names, listing
from jbayes.model import checks
from jbayes.model.kept import SelfContained
from jbayes.model.model import Model
from jbayes.model.pymc_bridge import inputs as bindings
from jbayes.model.pymc_bridge.cutting import Inputs, Key
from jbayes.model.pymc_bridge.graph import Graph
from jbayes.model.pymc_bridge.labels import labels_for
from jbayes.model.pymc_bridge.parameters import support_of
from jbayes.model.pymc_bridge.prediction import Request, draw, terms_of
from jbayes.model.pymc_bridge.program import NodeError
from jbayes.model.sited import Mapped
from jbayes.model.supports import Support
from jbayes.numerics.programs import precision
from jbayes.numerics.records import Array, Tree, Values


class PyMCModel(Model):
    """`fixed` names the data that set a shape, and so cannot be traced."""

    _supports: dict[str, Support]
    # Of the parameters, Deterministics and observed variables; and of each one's log density.
    _shapes: dict[str, tuple[int, ...]]
    _term_shapes: dict[str, tuple[int, ...]]

    def __init__(
        self, graph: Graph, inputs: Inputs, normalized: bool, fixed: Collection[str] = ()
    ) -> None:
        self._graph, self._inputs = graph, inputs
        data = self._traceable({n: x for n, x in inputs.data.items() if n not in fixed})
        # A fit need not trace and watch what is fixed when the model is made.
        kept: Any = functools.partial if graph.runs_users_code else SelfContained
        super().__init__(
            self._log_density,
            self._supports,
            data,
            log_likelihood=kept(self._log_likelihood) if graph.observations else None,
            simulate=kept(self._simulate) if graph.observations else None,
            sample_prior=kept(self._sample_prior),
            derived=self._derived if graph.recorded else None,
            normalized=normalized,
        )
        self._label()
        if not graph.observations and not graph.potentials:
            self.remarks.append("No variable of the PyMC model is observed, so this is its prior.")

    def with_data(self, data: Tree) -> Any:
        """The model with some `pm.Data`, observed arrays or coords replaced, given by name."""
        old = self._current()
        new, passed = bindings.replaced(self._graph, old, data, "data")
        fixed = old.data.keys() - self.data.keys()
        same = all(new.data[name].shape == old.data[name].shape for name in passed)
        same &= all(np.array_equal(new.data[name], old.data[name]) for name in fixed & passed)
        if same and all(new.lengths[dim] == length for dim, length in old.lengths.items()):
            model = copy.copy(self)
            model._inputs, model.data = new, {name: new.data[name] for name in self.data}
            if any(labels is not old.coords.get(dim) for dim, labels in new.coords.items()):
                model._label()
            return model
        if lacking := bindings.with_room(self._graph, old, new, passed)[1]:
            raise InputError(
                f"data has other rows, so it must hold {listing(sorted(lacking))} too."
            )
        return PyMCModel(self._graph, new, bool(self.normalized), fixed)

    def observed(self) -> dict[str, Array]:
        """The observations, by the name of their variable."""
        given = {("data", name): np.asarray(x) for name, x in self._current().data.items()}
        return self._graph.observed(self._graph.observations, given)

    def constants(self) -> dict[str, Array]:
        observed = self._graph.sources.values()
        return {name: x for name, x in self._current().data.items() if name not in observed}

    def joint_prior(self, key: Array, data: Tree) -> Values:
        graph, given = self._graph, self._bound({}, data)
        drawn = draw(graph, key, given, graph.nodes)
        return drawn | graph.quantities(graph.recorded, given)

    def faults_in_data(self) -> str:
        if faults := super().faults_in_data():
            return faults
        values = self.constrain(np.full(self.size, 0.1))
        terms = self._terms(self._term_shapes, values, self.data)
        names = [name for name, x in terms.items() if not np.isfinite(x).all()]
        sentence = (
            f" At one point, the log density of {listing(names)} is not finite. Check its "
            "parameters, and that its observations lie within its support."
        )
        return sentence * bool(names)

    def predictor(self, draw: Values, new: Any, redraw: Sequence[str]) -> Mapped:
        return self._request(new, redraw).predictor()

    def density_of(self, draw: Values, new: Any, redraw: Sequence[str], var_name: Any) -> Mapped:
        return self._request(new, redraw).density(self._chosen(var_name, pooled=True))

    def likelihood_of(self, var_name: Any, pooled: bool) -> Callable[[Values, Tree], Array]:
        chosen = self._chosen(var_name, pooled)
        for name in () if pooled else chosen:
            if not self._term_shapes[name] and self._shapes.get(name) != ():
                raise InputError(
                    f"The log density of {name} is one number, so no row of it can be left out."
                )
        self._require_same_code()
        return functools.partial(self._joined, chosen)

    def site_likelihoods(self) -> Callable[[Values, Tree], Values] | None:
        names = [name for name in self._graph.observations if all(self._term_shapes[name])]

        def terms(p: Values, data: Tree) -> Values:
            self._require_same_code()
            return {name: jnp.atleast_1d(x) for name, x in self._terms(names, p, data).items()}

        return terms if names else None

    def _chosen(self, var_name: Any, pooled: bool) -> list[str]:
        """The variables named. By default all, unless they may be different things."""
        terms = [*self._graph.observations, *self._graph.potentials]
        if not terms:
            raise InputError("No variable of the PyMC model is observed, so it has no likelihood.")
        if var_name is not None:
            chosen = [var_name] if isinstance(var_name, str) else list(dict.fromkeys(var_name))
            known_names("var_name", chosen, terms)
            return chosen
        if len(terms) == 1 or (pooled and not self._graph.potentials):
            return terms
        raise InputError(
            f"The model has likelihood terms from {listing(terms)}. Choose with "
            f"var_name={terms[0]!r}, or give a list of those to count together. Leave out a "
            "Potential that is part of the prior."
        )

    def _request(self, new: Any, redraw: Sequence[str]) -> Request:
        self._require_same_code()
        return Request(self._graph, self._current(), self.data, new, redraw)

    def _require_same_code(self) -> None:
        if self._graph.runs_users_code:
            self.require_unchanged()

    def _current(self) -> Inputs:
        return self._inputs._replace(data=self._inputs.data | self.data)

    def _traceable(self, data: dict[str, Array]) -> dict[str, Array]:
        """The data, without those whose values some operation needs while it is traced."""
        while True:
            try:
                with precision(np.float64):
                    checks.trace_checked("The PyMC model", self._inspect, data)
                return data
            except NodeError as error:
                traced = {("data", name) for name in data}
                needed = [
                    keys & traced
                    for keys in ({self._as_data(key) for key in each} for each in error.unknown)
                    if keys & traced and all(role != "value" for role, _ in keys)
                ]
                if not needed:
                    raise InputError(str(error)) from error.__cause__
                data = {name: x for name, x in data.items() if ("data", name) not in needed[0]}

    def _as_data(self, key: Key) -> Key:
        source = self._graph.sources.get(key[1]) if key[0] == "value" else None
        return ("data", source) if source else key

    def _inspect(self, data: Tree) -> None:
        graph, self._supports = self._graph, {}
        given = self._bound({}, data)
        for name in graph.free:
            shape = graph.shape_of(name, given)
            if not all(shape):
                raise InputError(f"{name} has the shape {shape}, so it has no entries to sample.")
            self._supports[name] = support_of(graph, name, shape, self._bound, given)
            given["value", name] = jnp.zeros(shape)
        terms = terms_of(graph, [*graph.nodes, *graph.potentials], given)
        values = {name: given["value", name] for name in graph.nodes}
        values |= graph.quantities(graph.recorded, given)
        self._shapes, self._term_shapes = (
            {name: np.shape(x) for name, x in each.items()} for each in (values, terms)
        )

    def _label(self) -> None:
        graph, data = self._graph, self._inputs.data
        shapes = self._shapes | {name: x.shape for name, x in data.items()}
        dims = {name: bindings.dims_of(graph, name) for name in data} | graph.dims
        dims = {n: dims[source] for n, source in graph.sources.items()} | dims
        named, self.coords = labels_for(shapes, dims, self._inputs.coords)
        self.dims = {n: d for n, d in named.items() if n in graph.free or n in graph.recorded}
        self.data_dims = {n: d for n, d in named.items() if n not in self.dims}

    def _bound(self, p: Values, data: Tree) -> dict[Key, Array]:
        return bindings.bound(self._graph, self._inputs, p, data)

    def _terms(self, names: Collection[str], p: Values, data: Tree) -> dict[str, Array]:
        return terms_of(self._graph, names, self._bound(p, data))

    def _joined(self, names: Collection[str], p: Values, data: Tree) -> Array:
        return jnp.concatenate([x.ravel() for x in self._terms(names, p, data).values()])

    def _log_density(self, p: Values, data: Tree) -> Array:
        return sum(x.sum() for x in self._terms(self._term_shapes, p, data).values())

    def _log_likelihood(self, p: Values, data: Tree) -> Array:
        return self._joined(self._graph.observations, p, data)

    def _derived(self, p: Values, data: Tree) -> Values:
        return self._graph.quantities(self._graph.recorded, self._bound(p, data))

    def _simulate(self, key: Array, p: Values, data: Tree) -> Values:
        return draw(self._graph, key, self._bound(p, data), self._graph.observations)

    def _sample_prior(self, key: Array, data: Tree) -> Values:
        return draw(self._graph, key, self._bound({}, data), self._graph.free)
