"""Random draws of a PyMC model's variables, by PyMC's own generators on the host.

PyTensor's JAX backend lacks many distributions, and draws Categorical from other probabilities.
So JAX computes only a distribution's parameters.
"""

import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Constant, FunctionGraph, Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from jbayes.errors import InputError, listing
from jbayes.model.pymc_bridge.cutting import Key
from jbayes.model.pymc_bridge.graph import Graph
from jbayes.model.pymc_bridge.operations import widened
from jbayes.numerics.records import Array

# A compiled PyTensor function keeps its arguments in itself while it runs.
_turn = threading.Lock()


def drawer_of(graph: Graph, name: str) -> "Drawer":
    names = graph.siblings(name)
    return graph.once(("draw", names[0]), lambda: Drawer(graph, names))


class Drawer:
    """Draws the variables that one operation makes, given their parents."""

    def __init__(self, graph: Graph, names: list[str]) -> None:
        self._names, laws = names, [graph.nodes[name].law for name in names]
        self._dtypes, self._node = [law.dtype for law in laws], laws[0].owner
        whole = FunctionGraph(outputs=laws, clone=False)
        generators = [x for x in whole.inputs if isinstance(x.type, RandomType)]
        random, nodes, self._arguments = set(generators), [], list[Variable]()
        for node in whole.toposort():
            if not random.isdisjoint(node.inputs):
                random.update(node.outputs)
                nodes.append(node)
                _require_generator(names, node)
                self._arguments += [x for x in node.inputs if x not in random]
        self._arguments = [x for x in dict.fromkeys(self._arguments) if not isinstance(x, Constant)]
        self._labels = [f"argument {i + 1} of {names[0]}" for i in range(len(self._arguments))]
        tensors = map(pt.as_tensor, self._arguments)
        self._program = graph.program(dict(zip(self._labels, tensors, strict=True)))
        is_plain = nodes == [self._node] and isinstance(self._node.op, RandomVariable)
        self._generators = len(generators)
        self._function = None if is_plain else _compiled([*generators, *self._arguments], laws)

    def __call__(
        self, key: Array, given: Mapping[Key, Array], shapes: Sequence[tuple[int, ...]]
    ) -> dict[str, Array]:
        arguments = [widened(x) for x in self._program(self._labels, given).values()]
        like = [
            jax.ShapeDtypeStruct(shape, widened(np.zeros((), dtype)).dtype)
            for shape, dtype in zip(shapes, self._dtypes, strict=True)
        ]
        on_host = jax.tree_util.Partial(self._on_host, tuple(like))
        words = jax.random.key_data(key)
        drawn = jax.pure_callback(on_host, like, words, *arguments, vmap_method="expand_dims")
        return dict(zip(self._names, drawn, strict=True))

    def reads(self) -> set[Key]:
        return set().union(*map(self._program.reads, self._labels))

    def _on_host(self, like: Sequence[Any], words: Array, *arguments: Array) -> list[np.ndarray]:
        """Under `vmap` all have leading axes, of length 1 where they are shared."""
        axes = words.ndim - 1
        arrays = [np.asarray(words)]
        arrays += [np.asarray(x, v.dtype) for x, v in zip(arguments, self._arguments, strict=True)]
        batch = np.broadcast_shapes(*(x.shape[:axes] for x in arrays))
        arrays = [np.broadcast_to(x, batch + x.shape[axes:]) for x in arrays]
        results = [np.empty(batch + each.shape, each.dtype) for each in like]
        for place in np.ndindex(batch):
            seed, *values = (x[(*place, ...)] for x in arrays)
            try:
                with np.errstate(all="ignore"):
                    drawn = self._one(seed.tolist(), values)
            except Exception as error:
                said = str(error).strip().partition("\n")[0]
                raise InputError(f"PyMC could not draw {listing(self._names)}: {said}") from None
            for result, value in zip(results, drawn, strict=True):
                result[place] = value
        return results

    def _one(self, seed: list[int], values: list[np.ndarray]) -> list[np.ndarray]:
        generators = [np.random.default_rng([*seed, i]) for i in range(self._generators)]
        if self._function is not None:
            with _turn:
                return self._function(*generators, *values)
        known = dict(zip(self._arguments, values, strict=True))
        inputs = self._node.inputs[1:]
        size, *rest = (x.data if isinstance(x, Constant) else known[x] for x in inputs)
        return [self._node.op.rng_fn(generators[0], *rest, size if size is None else tuple(size))]


def _require_generator(names: list[str], node: Any) -> None:
    if not isinstance(node.op, RandomVariable):
        return
    parameters = [np.ones((1,) * x.ndim, x.dtype) for x in node.inputs[2:]]
    try:
        with warnings.catch_warnings(action="ignore"):
            node.op.rng_fn(np.random.default_rng(0), *parameters, None)
    except NotImplementedError as error:
        raise InputError(f"PyMC cannot draw {listing(names)}: {error}") from error
    except Exception:
        # These parameters need not suit the distribution.
        return


def _compiled(arguments: list[Variable], laws: list[Variable]) -> Any:
    """In Python, which compiles at once, unless a loop makes that too slow to run."""
    inputs = {x: x.type() for x in arguments}
    graph = FunctionGraph(outputs=clone_replace(laws, inputs), clone=False)
    while nested := [node for node in graph.toposort() if isinstance(node.op, OpFromGraph)]:
        node, inner = nested[0], nested[0].op.fgraph
        inner = inner.unfreeze() if hasattr(inner, "unfreeze") else inner
        outputs = clone_replace(inner.outputs, dict(zip(inner.inputs, node.inputs, strict=True)))
        graph.replace_all(list(zip(node.outputs, outputs, strict=True)), import_missing=True)
    loops = any(x.owner and isinstance(x.owner.op, Scan) for x in ancestors(graph.outputs))
    with warnings.catch_warnings(action="ignore"):
        return pytensor.function(
            list(inputs.values()),
            graph.outputs,
            mode=None if loops else "FAST_COMPILE",
            on_unused_input="ignore",
        )
