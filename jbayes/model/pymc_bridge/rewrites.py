"""PyTensor's rewrites for JAX, and those that a sampler needs before and after them."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.mode import JAX
from pytensor.graph import Apply, Constant, FunctionGraph, Op, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.elemwise import Elemwise

# XLA does the fusing. Shapes are computed in NumPy, so they need not be tuples.
_MODE = JAX.excluding("fusion", "jax_shape_parameter_as_tuple")
# Operations by the names of their classes, since these move between PyTensor's modules.
_SELECTING = {
    *("AdvancedSubtensor", "AdvancedSubtensor1", "Alloc", "DimShuffle", "Identity", "Reshape"),
    *("SpecifyShape", "Subtensor", "ViewOp"),
}
_INTO_UNIT = {"Sigmoid", "Softmax"}
_INTO_POSITIVE = {"Exp", "Softplus", *_INTO_UNIT}
_KEEPING_POSITIVE = {"Abs", "Add", "Mul", "Reciprocal", "Sign", "Sqr", "Sqrt", "TrueDiv"}
# Their derivatives are finite whatever their arguments.
_TAME = {"Add", "Neg", "Sigmoid", "Softplus", "Sub", "Switch"}


class Known(NamedTuple):
    """What holds for the inputs of a graph, by their supports."""

    positive: Collection[Variable] = ()
    below_one: Collection[Variable] = ()
    zero_sum: Collection[Variable] = ()
    # PyMC's `check_bounds`.
    checked: bool = True


class Guard(Op):
    """Its first input, whose gradient is cut wherever the condition is not `selected`."""

    __props__ = ("selected",)

    def __init__(self, selected: bool) -> None:
        self.selected = selected

    def make_node(self, x: Variable, condition: Variable) -> Apply:
        return Apply(self, [x, condition], [pt.switch(condition, x, x).type()])

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], outputs: list) -> None:
        outputs[0][0] = np.broadcast_arrays(*inputs)[0]


def kind_of(node: Apply) -> str:
    return type(node.op.scalar_op if isinstance(node.op, Elemwise) else node.op).__name__


def optimize(graph: FunctionGraph, known: Known) -> None:
    _settle_checks(graph, known)
    # PyTensor 3 rewrites the bodies of loops for this mode.
    graph._compile_mode = _MODE
    _MODE.optimizer.rewrite(graph)
    rules: dict[str, Callable[..., Variable | None]] = {"Switch": _merged, "Log1mexp": _complement}
    for node in graph.toposort():
        rule = rules.get(kind_of(node))
        if rule and (simpler := rule(*node.inputs)) is not None:
            graph.replace(node.outputs[0], simpler.astype(node.outputs[0].dtype))


def guard_branches(graph: FunctionGraph, parameters: Collection[Variable]) -> None:
    """Keep the branch that a switch leaves out from putting 0 × ∞ into the gradient.

    Censored and truncated densities have such branches. PyTensor repairs its own gradients, but
    here JAX takes them.
    """
    nodes, varying = graph.toposort(), set(parameters)
    for node in nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(v for v in node.outputs if getattr(v, "dtype", "").startswith("float"))
    cuts = []
    for switch in (node for node in nodes if kind_of(node) == "Switch"):
        for place in 1, 2:
            branch = _branch(graph, switch, place, varying)
            cuts += [
                (node, index, switch.inputs[0], place == 1)
                for node, is_risky in branch.items()
                for index, x in enumerate(node.inputs)
                if is_risky and x in varying and x.owner not in branch
            ]
    for node, index, condition, selected in cuts:
        guarded = Guard(selected)(node.inputs[index], condition)
        graph.change_node_input(node, index, guarded, check=False)


def _branch(
    graph: FunctionGraph, switch: Apply, place: int, varying: set[Variable]
) -> dict[Apply, bool]:
    """The entrywise operations that only this branch uses, with an entry for each condition.

    Each has True if its derivative, or one between it and the switch, may be infinite.
    """
    found: dict[Apply, bool] = {}
    waiting, spread = [switch.inputs[place]], switch.inputs[0].type.broadcastable
    while waiting:
        x = waiting.pop()
        if x not in varying or x.owner is None or x.owner in found:
            continue
        if not isinstance(x.owner.op, Elemwise) or len(x.owner.outputs) > 1:
            continue
        own = all(user in found or (user, at) == (switch, place) for user, at in graph.clients[x])
        if own and all(np.less_equal(x.type.broadcastable, spread)):
            later = (found.get(user, False) for user, _ in graph.clients[x])
            found[x.owner] = kind_of(x.owner) not in _TAME or any(later)
            waiting += x.owner.inputs
    return found


def _merged(condition: Variable, first: Variable, second: Variable) -> Variable | None:
    """f(switch(c, a, b)) for switch(c, f(a), f(b)), which halves the work of a Bernoulli term."""
    a, b = first.owner, second.owner
    if not (a and b and a.op == b.op and kind_of(a) in ("Neg", "Softplus")):
        return None
    inner = _merged(condition, *a.inputs, *b.inputs)
    return a.op(pt.switch(condition, *a.inputs, *b.inputs) if inner is None else inner)


def _complement(x: Variable) -> Variable | None:
    """log(1 − eˣ), if x is that of another value. A right-censored Weibull term would underflow."""
    if x.owner and kind_of(x.owner) == "Log1mexp":
        return x.owner.inputs[0]
    if x.owner and kind_of(x.owner) == "Switch":
        condition, *branches = x.owner.inputs
        found = [_complement(branch) for branch in branches]
        if any(each is not None for each in found):
            pairs = zip(branches, found, strict=True)
            return pt.switch(condition, *(pt.log1mexp(b) if f is None else f for b, f in pairs))
    return None


def _settle_checks(graph: FunctionGraph, known: Known) -> None:
    """A failed check of a parameter gives −∞, as in PyMC. Those that cannot fail are left out."""
    positive, below_one = set(known.positive), set(known.below_one)
    for node in graph.toposort():
        kind, result = kind_of(node), node.outputs[0]
        for x in filter(_is_number, node.inputs):
            positive.update([x] if np.all(x.data > 0) else [])
        passes_on = kind in _SELECTING or (kind == "Cast" and result.dtype.startswith("float"))
        if (
            kind in _INTO_POSITIVE
            or (kind in _KEEPING_POSITIVE and positive.issuperset(node.inputs))
            or ((passes_on or kind == "Pow") and node.inputs[0] in positive)
        ):
            positive.add(result)
        if kind in _INTO_UNIT or (passes_on and node.inputs[0] in below_one):
            below_one.add(result)
        if kind in ("GE", "GT", "LE", "LT"):
            x, bound = node.inputs[0], _one_number(node.inputs[1])
            if (x in positive and bound == 0) or (x in below_one and bound == 1):
                holds = kind.startswith("G") == (bound == 0)
                graph.replace(result, pt.full_like(x, np.array(holds), dtype="bool"))
        elif isinstance(node.op, CheckParameterValue) and node.op.can_be_replaced_by_ninf:
            term, *conditions = node.inputs
            read = {x for x in graph_inputs(conditions) if not isinstance(x, Constant)}
            # PyMC's tolerance for a sum of 0 is below the rounding of large values, or of float32.
            if known.checked and not (len(read) == 1 and _tests_zero_sum(node, read, known)):
                term = pt.switch(pt.all(conditions), term, -np.inf).astype(result.dtype)
            graph.replace(result, term)


def _tests_zero_sum(node: Apply, read: set[Variable], known: Known) -> bool:
    return "zerosum" in node.op.msg and read.issubset(known.zero_sum)


def _is_number(x: Variable) -> bool:
    return isinstance(x, pt.TensorConstant) and isinstance(x.data, np.ndarray)


def _one_number(x: Variable) -> float | None:
    while x.owner and kind_of(x.owner) == "DimShuffle":
        x = x.owner.inputs[0]
    return x.data.item() if _is_number(x) and x.data.size == 1 else None
