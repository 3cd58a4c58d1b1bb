"""Running a PyMC model forwards: which variables are drawn, and from what."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.errors import InputError, known_names, listing
from jbayes.model.pymc_bridge import inputs as bindings
from jbayes.model.pymc_bridge.cutting import Inputs, Key
from jbayes.model.pymc_bridge.drawing import drawer_of
from jbayes.model.pymc_bridge.graph import Graph
from jbayes.model.sited import Mapped
from jbayes.numerics.records import Array, Tree, Values


def draw(
    graph: Graph,
    key: Array,
    given: dict[Key, Array],
    names: Collection[str],
    held: Collection[str] = (),
) -> dict[str, Array]:
    """Draws the named variables, parents first, and puts them in `given` unless they are `held`."""
    drawn: dict[str, Array] = {}
    for number, name in enumerate(graph.nodes):
        if name in names and name not in drawn:
            _require_own_law(graph, name)
            shapes = [graph.shape_of(other, given) for other in graph.siblings(name)]
            found = drawer_of(graph, name)(jax.random.fold_in(key, number), given, shapes)
            drawn |= {other: x for other, x in found.items() if other in names}
            # The density finds parameters that do not fit the shape, before the host would.
            terms_of(graph, [name], given | {("value", n): x for n, x in found.items()})
            given |= {("value", n): drawn[n] for n in found if n in names and n not in held}
    return drawn


def terms_of(graph: Graph, names: Iterable[str], given: Mapping[Key, Array]) -> dict[str, Array]:
    """The pointwise log densities of some variables and Potentials."""
    terms = {name: jnp.asarray(x, float) for name, x in graph.terms(names, given).items()}
    for name in terms.keys() & graph.observations.keys():
        shape = np.shape(given["value", name])
        if terms[name].size > np.prod(shape) and len(graph.siblings(name)) == 1:
            raise InputError(
                f"The observations of {name} have the shape {shape}, and broadcast against its "
                f"distribution to {terms[name].shape}, so each would count several times."
            )
    return terms


def _require_own_law(graph: Graph, name: str) -> None:
    """PyMC would draw from the distribution alone, which is then not the model's."""
    node = graph.nodes[name]
    if node.is_restricted:
        raise InputError(
            f"{name} cannot be drawn: its transform, {node.transform.name}, restricts the "
            "distribution that PyMC draws from."
        )
    for potential, x in graph.potentials.items():
        keys = graph.inputs_of(x)
        if ("value", name) in keys:
            raise InputError(
                f"{name} cannot be drawn: the Potential {potential} changes the distribution that "
                "PyMC draws from."
            )


class Request:
    """New data for a fitted model, and the free variables that are to be drawn afresh."""

    def __init__(
        self, graph: Graph, fitted: Inputs, traced: Collection[str], new: Any, redraw: Sequence[str]
    ) -> None:
        known_names("redraw", redraw, graph.nodes)
        inputs, self._passed = bindings.replaced(graph, fitted, new, "new")
        self._inputs, self._unfit = bindings.with_room(graph, fitted, inputs, self._passed)
        self._graph, self._data = graph, {name: self._inputs.data[name] for name in traced}
        self._changed = {("data", name) for name in self._passed} | {
            ("length", d) for d, n in self._inputs.lengths.items() if n != fitted.lengths.get(d)
        }
        self._relabelled = {
            dim
            for dim, labels in inputs.coords.items()
            if not isinstance(labels, range)
            and tuple(labels) != tuple(fitted.coords.get(dim, labels))
        }
        resized = {
            ("data", n) for n in self._passed if inputs.data[n].shape != fitted.data[n].shape
        }
        for name in graph.free:
            if name.endswith("_unobserved") and graph.inputs_of(graph.nodes[name].law) & resized:
                raise InputError(
                    f"PyMC fixes which rows of {name.removesuffix('_unobserved')} are missing, so "
                    "their number cannot change. Leave the missing rows out of the model, and "
                    "predict them as new rows."
                )
        # The observed variables whose observations are in the new data.
        self._held = {
            name
            for name, x in graph.observations.items()
            if (keys := graph.inputs_of(x)) and keys <= self._changed and name not in redraw
        }
        # Imputed values belong to the fitted rows, so they are drawn again if their parents move.
        self._redraw, moved = set[str](), self._changed | {("value", n) for n in graph.observations}
        for name in graph.free:
            is_imputed = name.endswith("_unobserved")
            if name in redraw or (is_imputed and graph.inputs_of(graph.nodes[name].law) & moved):
                self._redraw.add(name)
                moved.add(("value", name))

    def predictor(self) -> Mapped:
        graph = self._graph
        names = [name for name in graph.nodes if name in self._redraw or name not in graph.free]
        moved = self._changed | {("value", name) for name in names}
        unfit = {("data", name) for name in self._unfit}
        quantities = [
            name
            for name, x in graph.deterministics.items()
            if graph.inputs_of(x) & moved and not graph.quantities.reads(name) & unfit
        ]
        if not names and not quantities:
            raise InputError(
                "The model has no observed variable, and new changes no Deterministic."
            )
        reads = set[Key]().union(*(drawer_of(graph, name).reads() for name in names))
        reads = reads.union(*map(graph.quantities.reads, quantities))

        def predict(key: Array, p: Values, data: Tree) -> Values:
            given = self._given(p, data, reads - {("value", name) for name in names})
            drawn = draw(graph, key, given, names, self._held)
            return drawn | {
                n: jnp.asarray(x) for n, x in graph.quantities(quantities, given).items()
            }

        return Mapped(predict, self._data)

    def density(self, chosen: Sequence[str]) -> Mapped:
        graph = self._graph
        for name in chosen:
            if name in graph.observations and name not in self._held:
                raise InputError(
                    f"new must hold the observations whose density is wanted; {name} is absent."
                )
            if name in graph.potentials and not graph.terms.reads(name) & self._changed:
                raise InputError(f"new holds none of the data that the Potential {name} reads.")
        reads = set[Key]().union(*map(graph.terms.reads, chosen))
        reads = reads.union(*(drawer_of(graph, name).reads() for name in self._redraw))

        def terms(key: Array, p: Values, data: Tree) -> Array:
            given = self._given(p, data, reads - {("value", name) for name in self._redraw})
            draw(graph, key, given, self._redraw)
            return jnp.concatenate([x.ravel() for x in terms_of(graph, chosen, given).values()])

        return Mapped(terms, self._data)

    def _given(self, p: Values, data: Tree, reads: set[Key]) -> dict[Key, Array]:
        """The graph's inputs, after a check of those whose values will be read."""
        graph = self._graph
        entries = {graph.sources.get(name) if role == "value" else name for role, name in reads}
        if lacking := sorted(self._unfit.intersection(entries)):
            raise InputError(
                f"new has other rows than the fit, so it must hold {listing(lacking)}."
            )
        given = bindings.bound(graph, self._inputs, p, data)
        # The shapes that they would have if all were drawn afresh.
        afresh = dict(given)
        for name in graph.free:
            shape = graph.shape_of(name, afresh)
            afresh["value", name] = jnp.zeros(shape)
            if ("value", name) in reads and shape != np.shape(p[name]):
                raise InputError(
                    f"{name} has the shape {np.shape(p[name])} in the fit, and new needs {shape}. "
                    f"To draw it afresh, as for new groups, pass redraw=[{name!r}]."
                )
            if ("value", name) in reads and (
                dims := self._relabelled.intersection(graph.dims.get(name, ()))
            ):
                raise InputError(
                    f"new gives {min(dims)} other labels, but the draws of {name} are in the fitted "
                    f"order. Index by the fitted labels, or for new groups pass redraw=[{name!r}]."
                )
        return given
