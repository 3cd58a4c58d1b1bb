"""A PyTensor graph as a function that JAX can trace, for inputs of any shape.

Each operation is translated by PyTensor's JAX backend. One whose inputs are all known, as shapes
are, is computed in NumPy, so the graph is rewritten only once.
"""

import functools
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Constant, FunctionGraph, Op, Variable
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.random.type import RandomType

from jbayes.errors import InputError
from jbayes.model.pymc_bridge import operations, rewrites
from jbayes.model.pymc_bridge.rewrites import Known, kind_of
from jbayes.numerics.records import Array

_SHAPES = ("Shape", "Shape_i")


class NodeError(InputError):
    """An operation failed. `unknown` has, for each of its traced inputs, the graph's that it reads."""

    def __init__(self, message: str, unknown: Sequence[set[Any]] = ()) -> None:
        super().__init__(message)
        self.unknown = unknown


class Program:
    """Named results of a graph, of which a call computes only those that it asks for.

    Args:
        outputs: The results by name.
        inputs: The key of each input.
        parameters: The inputs that gradients are taken for.
        known: What holds for the inputs, for the rewrites. With None, the graph stays as it is.
    """

    # Without a `__dict__`, the search for a user's code does not walk the graph.
    __slots__ = ("_bodies", "_keys", "_outputs")

    def __init__(
        self,
        outputs: Mapping[Any, Variable],
        inputs: Mapping[Variable, Hashable],
        parameters: Collection[Variable] = (),
        known: Known | None = None,
    ) -> None:
        self._keys, self._bodies = dict(inputs), dict[Op, Callable[..., Any]]()
        graph = FunctionGraph(outputs=list(outputs.values()), clone=True, copy_inputs=False)
        with warnings.catch_warnings(action="ignore"):
            if known is not None and graph.apply_nodes:
                rewrites.optimize(graph, known)
                # Without the record of shapes, which a guard's broadcasting would contradict.
                graph = FunctionGraph(outputs=graph.outputs, clone=True, copy_inputs=False)
            rewrites.guard_branches(graph, parameters)
        self._outputs = dict(zip(outputs, graph.outputs, strict=True))

    def __call__(self, names: Iterable[Any], given: Mapping[Any, Array]) -> dict[Any, Array]:
        """Inputs that are NumPy arrays count as known. So are the results that only they decide."""
        values = {x: given[key] for x, key in self._keys.items() if key in given}

        def value_of(x: Variable) -> Any:
            if not isinstance(x, Constant) and x not in values:
                raise KeyError(x.name)
            return x.data if isinstance(x, Constant) else values[x]

        results = {}
        with warnings.catch_warnings(action="ignore"):
            for name in names:
                for node in _ordered([self._outputs[name]], values):
                    if any(isinstance(x.type, RandomType) for x in node.inputs):
                        raise NodeError(
                            f"{name} uses a random variable that is not part of the model, such as "
                            "one made by .dist(). Give it a name in the model."
                        )
                    found = self._checked(name, node, [value_of(x) for x in node.inputs])
                    values.update(zip(node.outputs, found, strict=True))
                results[name] = value_of(self._outputs[name])
        return results

    def reads(self, name: Any) -> set[Any]:
        """The keys of the inputs whose values, and not only their shapes, a result depends on."""
        return self._reads(self._outputs[name])

    def _reads(self, x: Variable) -> set[Any]:
        nodes = _ordered([x], (), _SHAPES)
        used = [x, *(each for node in nodes for each in node.inputs)]
        return {self._keys[each] for each in used if each in self._keys}

    def _checked(self, name: Any, node: Apply, inputs: list[Any]) -> Sequence[Any]:
        try:
            return self._apply(node, inputs)
        except Exception as error:
            pairs = zip(node.inputs, inputs, strict=True)
            traced = [x for x, value in pairs if isinstance(value, jax.Array)]
            traced.sort(key=lambda x: x.dtype.startswith("float"))
            said = str(error).strip().partition("\n")[0]
            if isinstance(error, NotImplementedError):
                detail = "" if said.startswith("No JAX conversion") else f" ({said})"
                said = f"has no JAX form in PyTensor{detail}. Write it with other operations."
            else:
                shapes = " and ".join(str(np.shape(value)) for value in inputs)
                said = f"fails for the shapes {shapes}: {said}"
            kind = (
                type(node.op.core_op).__name__ if isinstance(node.op, Blockwise) else kind_of(node)
            )
            message = f"{name} uses the operation {kind}, which {said}"
            raise NodeError(message, [self._reads(x) for x in traced]) from error

    def _apply(self, node: Apply, inputs: list[Any]) -> Sequence[Any]:
        op = node.op
        if kind_of(node) in _SHAPES:
            shape = np.array(np.shape(inputs[0]), np.int64)
            return [shape[op.i, ...] if hasattr(op, "i") else shape]
        if isinstance(op, Blockwise) and operations.has_own_form(op.core_op):
            core = op._create_dummy_core_node(node.inputs)

            def one(*entries: Array) -> Any:
                return operations.unlisted(self._apply(core, list(entries)))

            return operations.listed(jnp.vectorize(one, signature=op.signature)(*inputs))
        if isinstance(op, Scan):
            return operations.listed(self._body(node)(*operations.for_jax(inputs)))
        if jax_funcify.dispatch(type(op)) is jax_funcify.dispatch(OpFromGraph):
            return self._body(node)(*inputs)
        if any(isinstance(value, jax.Array) for value in inputs):
            return operations.in_jax(node, inputs)
        if kind_of(node) == "AllocEmpty":
            # What happened to be in memory would enter the model's fingerprint.
            return [np.zeros(inputs, op.dtype)]
        cells: list[list[Any]] = [[None] for _ in node.outputs]
        op.perform(node, inputs, cells)
        return [cell[0] for cell in cells]

    def _body(self, node: Apply) -> Callable[..., Any]:
        """An operation that holds a graph, with that graph evaluated as this one is."""
        op = node.op
        if op not in self._bodies:
            # PyTensor 3 freezes inner graphs, and has rewritten them with the outer one.
            frozen = hasattr(op.fgraph, "unfreeze")
            inner = op.fgraph.unfreeze() if frozen else op.fgraph
            names = [f"its result {place + 1}" for place in range(len(inner.outputs))]
            program = Program(
                dict(zip(names, inner.outputs, strict=True)),
                {x: place for place, x in enumerate(inner.inputs)},
                inner.inputs,
                None if frozen else Known(),
            )
            body: Any = functools.partial(_by_position, program, names)
            if isinstance(op, Scan):
                inputs = [x.type() for x in inner.inputs]
                outputs = _Body(body, [x.type for x in inner.outputs])(*inputs, return_list=True)
                body = jax_funcify(Scan(inputs, outputs, op.info), node=node)
            self._bodies[op] = body
        return self._bodies[op]


class _Body(Op):
    """Stands for the body of a loop, where PyTensor's JAX backend would translate it."""

    def __init__(self, function: Callable[..., Sequence[Array]], types: Sequence[Any]) -> None:
        self.function, self.types = function, types

    def make_node(self, *inputs: pt.TensorVariable) -> Apply:
        return Apply(self, inputs, [each() for each in self.types])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        raise NotImplementedError


@jax_funcify.register(_Body)
def _body_in_jax(op: _Body, **_: Any) -> Callable[..., Any]:
    return lambda *inputs: operations.unlisted([*map(operations.widened, op.function(*inputs))])


def _by_position(program: Program, names: list[str], *inputs: Array) -> list[Array]:
    return list(program(names, dict(enumerate(inputs))).values())


def _ordered(
    outputs: Sequence[Variable], done: Collection[Variable], skipped: Collection[str] = ()
) -> list[Apply]:
    """The nodes that lead to the outputs, inputs first, in the same order in every process."""
    order, seen = list[Apply](), set[Apply]()
    waiting = [(x.owner, False) for x in outputs if x not in done]
    while waiting:
        node, is_ready = waiting.pop()
        if is_ready:
            order.append(node)
        elif node is not None and node not in seen and kind_of(node) not in skipped:
            seen.add(node)
            waiting += [(node, True), *((x.owner, False) for x in node.inputs if x not in done)]
    return order
