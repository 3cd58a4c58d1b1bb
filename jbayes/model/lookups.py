"""Putting a guard on the indices of a traced function, for `checkify` to carry through its loops.

`checkify.index_checks` cannot be used as it is. It fails `mode="fill"`, it fails an index that
follows a parameter at whatever value stands in for that, and it sees −1 only once it has wrapped.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from jbayes.numerics import compat
from jbayes.numerics.compat import Equation, Jaxpr
from jbayes.numerics.records import Array

_FAULT = "entry {} of an axis of length {}"
# The primitives that checkify looks inside, and the parameter that holds their code.
_BODIES = {"cond": "branches", "while": "body_jaxpr"}
_BODIES |= dict.fromkeys(["jit", "pjit", "scan", "checkpoint", "remat2"], "jaxpr")
_BODIES |= dict.fromkeys(["custom_jvp_call", "custom_vjp_call", "closed_call"], "call_jaxpr")


class Origin(enum.IntEnum):
    """What a value depends on. That of a result is the highest of its operands'."""

    CODE = 0
    DATA = 1
    PARAMETERS = 2


class Report(enum.Enum):
    """Which faults fail a `checkify.check`."""

    NONE = enum.auto()
    ALL = enum.auto()
    # Data that a scatter drops, and lookups on an axis that has no other entry to try.
    UNMASKABLE = enum.auto()


class Rule(NamedTuple):
    """The valid indices, for each axis that a lookup runs along."""

    lengths: tuple[int, ...]
    lowest: float
    highest: tuple[float, ...]
    unwrapped: bool = False
    drops_data: bool = False

    def outside(self, index: Array) -> Array:
        return (index < self.lowest) | (index > np.squeeze(self.highest))

    def diverted(self, index: Array) -> Array:
        """Each faulty index picks another entry than JAX would give it."""
        if self.unwrapped:
            other = (index + 1) % self.lengths[0]
        else:
            other = jnp.where(index < 0, np.squeeze(self.highest), 0)
        return jnp.where(self.outside(index), other, index).astype(index.dtype)


class Guard:
    """Rewrites a jaxpr to report faulty indices, or with `Report.NONE` to divert them."""

    def __init__(self, report: Report) -> None:
        self.report, self.count = report, 0

    def rewrite(
        self, jaxpr: Jaxpr, given: Sequence[Origin], name: str = ""
    ) -> tuple[Any, list[Any]]:
        """The new jaxpr, and the origins of its results. `given` has those of its last inputs."""
        origins = dict(zip([*jaxpr.constvars, *jaxpr.invars][::-1], given[::-1], strict=False))
        makers = {v: equation for equation in jaxpr.eqns for v in equation.outvars}
        equations = []
        # Like indices share a check, or a Python loop would compile one for each turn.
        alike: dict[tuple[Rule, Any], list[Any]] = {}

        def origin(v: Any) -> Origin:
            return Origin.CODE if compat.is_literal(v) else origins.get(v, Origin.CODE)

        def guarded(index: Any, rule: Rule) -> Any:
            self.count += 1
            if self.report is not Report.NONE:
                alike.setdefault((rule, index.aval), []).append(index)
                return index
            equations.append(_equation(rule.diverted, index))
            return equations[-1].outvars[0]

        for equation in jaxpr.eqns:
            operands, inputs = list(equation.invars), [origin(v) for v in equation.invars]
            outputs = [max(inputs, default=Origin.CODE)] * len(equation.outvars)
            if (wrap := _wrap(equation, makers, name)) and origin(wrap[0]) == Origin.DATA:
                index = guarded(wrap[0], Rule((wrap[1],), 0, (np.inf,), unwrapped=True))
                if index is not wrap[0]:
                    equation = equations.pop().replace(outvars=equation.outvars)
            elif equation.primitive.name in _BODIES:
                equation, outputs = self._inside(equation, inputs)
            elif rules := _rules(equation):
                for place, rule in rules.items():
                    drops_data = rule.lowest < 0 and inputs[place] == Origin.DATA
                    if inputs[place] != Origin.PARAMETERS:
                        operands[place] = guarded(
                            operands[place], rule._replace(drops_data=drops_data)
                        )
                equation = equation.replace(invars=operands)
            equations.append(equation)
            origins.update(zip(equation.outvars, outputs, strict=True))
        for (rule, _), indices in alike.items():
            equations.append(_equation(functools.partial(self._check, rule), *indices))
        return jaxpr.replace(eqns=equations), [origin(v) for v in jaxpr.outvars]

    def _inside(self, equation: Equation, inputs: list[Origin]) -> tuple[Any, list[Origin]]:
        kind, params = equation.primitive.name, equation.params
        code, new, outputs = params[_BODIES[kind]], [], [Origin.CODE] * len(equation.outvars)
        for body in code if kind == "cond" else [code]:
            jaxpr, before = getattr(body, "jaxpr", body), None
            carried = compat.carried(equation, jaxpr) if kind in ("scan", "while") else []
            while inputs != before:
                before, own = list(inputs), inputs[len(inputs) - len(jaxpr.invars) :]
                rewritten, results = self.rewrite(jaxpr, own, params.get("name", ""))
                for place, result in zip(carried, results, strict=False):
                    inputs[place] = max(inputs[place], result)
            new.append(rewritten if body is jaxpr else body.replace(jaxpr=rewritten))
            outputs = list(map(max, outputs, results))
        control = inputs[0] if kind == "cond" else Origin.CODE
        if kind == "while":
            test, carry = params["cond_jaxpr"].jaxpr, inputs[-len(outputs) :]
            (control,) = Guard(Report.NONE).rewrite(test, inputs[: params["cond_nconsts"]] + carry)[
                1
            ]
            # Such a loop may never end at made-up parameters, and checkify refuses a batched one.
            if control == Origin.PARAMETERS or test.outvars[0].aval.shape:
                skipped = equation if self.report is Report.NONE else _zeros(equation)
                return skipped, [Origin.PARAMETERS] * len(outputs)
        for place, carry_place in enumerate(carried):
            outputs[place] = inputs[carry_place]
        params = params | {_BODIES[kind]: tuple(new) if kind == "cond" else new[0]}
        return equation.replace(params=params), [max(control, each) for each in outputs]

    def _check(self, rule: Rule, *indices: Array) -> None:
        index = jnp.stack(indices)
        outside, length = rule.outside(index), np.array(rule.lengths, int).squeeze()
        if self.report is Report.UNMASKABLE:
            outside &= rule.drops_data | (length == 1)
        # JAX has already added the length to a negative index that reaches a lookup.
        shown = index if rule.unwrapped else jnp.where(index < 0, index - length, index)
        first = jnp.argmax(outside.ravel())
        found = (jnp.broadcast_to(x, outside.shape).ravel()[first] for x in (shown, length))
        checkify.check(~outside.any(), _FAULT, *(x.astype(int) for x in found))


def has_lookup(jaxpr: Jaxpr) -> bool:
    """Whether there is anything to guard. It traces nothing."""
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        code = equation.params.get(_BODIES.get(equation.primitive.name, ""), ())
        if equation.primitive.name == "gather" or _rules(equation):
            return True
        if any(map(has_lookup, code if isinstance(code, tuple) else [code])):
            return True
    return False


def _rules(equation: Equation) -> dict[int, Rule]:
    """One for each operand that holds indices which may be faulty."""
    name, params, operands = equation.primitive.name, equation.params, equation.invars
    if name in ("dynamic_slice", "dynamic_update_slice"):
        shape, sizes = operands[0].aval.shape, params.get("slice_sizes") or operands[1].aval.shape
        return {
            place: Rule((length,), 0, (length - size,))
            for place, (length, size) in enumerate(
                zip(shape, sizes, strict=True), len(operands) - len(shape)
            )
            if not 0 <= getattr(operands[place], "val", -1) <= length - size
        }
    if not (name == "gather" or name.startswith("scatter")) or not operands[1].aval.size:
        return {}
    numbers, modes = params["dimension_numbers"], jax.lax.GatherScatterMode
    if name == "gather":
        # Under vmap a plain `u[i]` is a clipping gather too, but one that collapses no axis.
        clips = params["mode"] == modes.CLIP
        if params["mode"] == modes.FILL_OR_DROP or (clips and numbers.collapsed_slice_dims):
            return {}
        axes = list(numbers.start_index_map)
        sizes = np.array(params["slice_sizes"])[axes]
    else:
        axes, sizes = list(numbers.scatter_dims_to_operand_dims), 1
    lengths = np.array(operands[0].aval.shape)[axes]
    # `segment_sum` drops rows with a negative index, by design.
    lowest = 0 if name == "gather" else -np.inf
    return {1: Rule(tuple(lengths.tolist()), lowest, tuple((lengths - sizes).tolist()))}


def _wrap(equation: Equation, makers: dict[Any, Any], inside: str) -> tuple[Any, int] | None:
    """The index and the length, if this is JAX's `where(index < 0, index + length, index)`."""
    in_take = equation.params.get("name") == "_where" and "take" in inside
    if not (equation.primitive.name == "select_n" or in_take):
        return None
    if len(equation.invars) != 3 or equation.outvars[0].aval.dtype.kind != "i":
        return None

    def with_constant(v: Any, operation: str) -> tuple[Any, Any]:
        maker = None if compat.is_literal(v) else makers.get(v)
        if maker is None or maker.primitive.name != operation:
            return None, None
        return maker.invars[0], getattr(maker.invars[-1], "val", None)

    test, index, shifted = (equation.invars[i] for i in ((0, 2, 1) if in_take else (0, 1, 2)))
    (tested, zero), (base, length) = with_constant(test, "lt"), with_constant(shifted, "add")
    # For a NumPy index, newer JAX makes the comparison while it traces.
    foregone = not any(compat.is_literal(v) or v in makers for v in (test, index))
    if not (foregone or (tested is index and zero == 0)) or not length:
        return None
    same = base is index or with_constant(base, "convert_element_type")[0] is index
    return (index, int(length)) if same else None


def _equation(function: Callable[..., Any], *operands: Any) -> Any:
    shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in operands]
    return jax.make_jaxpr(jax.jit(function))(*shapes).eqns[0].replace(invars=list(operands))


def _zeros(equation: Equation) -> Any:
    blank = _equation(lambda: [jnp.zeros(v.aval.shape, v.aval.dtype) for v in equation.outvars])
    return blank.replace(outvars=equation.outvars)
