"""Which values of a jaxpr feed a discontinuity, where a change in the last bit is not small."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jbayes.numerics import compat
from jbayes.numerics.compat import Equation, Jaxpr

# Real functions that are continuous wherever they are finite. All others may jump.
_CONTINUOUS = frozenset(
    """abs acos acosh add add_any asin asinh atan atanh broadcast_in_dim cholesky clamp concatenate
    conj copy cos cosh cumlogsumexp cummax cummin cumprod cumsum digamma div dot_general
    dynamic_slice dynamic_update_slice erf erf_inv erfc exp exp2 expm1 gather igamma igammac
    integer_pow lgamma log log1p logistic max min mul neg pad pow reduce_max reduce_min reduce_prod
    reduce_sum reshape rev rsqrt scatter scatter-add select_n sin sinh slice split sqrt square squeeze
    stack stop_gradient sub tan tanh transpose triangular_solve unstack""".split()  # noqa: SIM905
)


def before_jumps(jaxpr: Jaxpr, used: Sequence[bool], exact: Sequence[bool]) -> tuple[set, set]:
    """The variables that the `used` outputs depend on, and those of them that must be exact.

    A variable must be exact if it reaches rounding, a comparison or an `exact` output.
    """

    def variables(atoms: Sequence[Any], chosen: Sequence[bool]) -> set:
        return {v for v, c in zip(atoms, chosen, strict=True) if c and not compat.is_literal(v)}

    needed, strict = variables(jaxpr.outvars, used), variables(jaxpr.outvars, exact)
    for equation in reversed(jaxpr.eqns):
        if needed.isdisjoint(equation.outvars):
            continue
        count = len(equation.invars)
        if (called := compat.called_jaxpr(equation)) is not None:
            flags = ([v in found for v in equation.outvars] for found in (needed, strict))
            inner = before_jumps(called.jaxpr, *flags)
            reads, jumps = ([v in found for v in called.jaxpr.invars] for found in inner)
        else:
            passed_on = not strict.isdisjoint(equation.outvars) or _may_jump(equation)
            reads, jumps = [True] * count, [passed_on and not _tests_for_nan(equation)] * count
        needed |= variables(equation.invars, reads)
        strict |= variables(equation.invars, jumps)
    return needed, strict


def with_exact_division(jaxpr: Jaxpr, exact: Sequence[bool]) -> Any:
    """`jaxpr`, with true division wherever a quotient reaches a discontinuity; itself if none does.

    Some versions of XLA divide an array by a number by multiplying, so that 49 / 49 is below 1.
    """
    strict, equations = before_jumps(jaxpr, [True] * len(exact), exact)[1], []
    for equation in jaxpr.eqns:
        wanted = [v in strict for v in equation.outvars]
        if (
            equation.primitive.name == "div"
            and wanted[0]
            and equation.outvars[0].aval.dtype.kind == "f"
        ):
            (call,) = jax.make_jaxpr(_divide)(*(v.aval for v in equation.invars)).eqns
            equation = call.replace(invars=equation.invars, outvars=equation.outvars)
        elif compat.inner_jaxprs(equation):

            def rewritten(inner: Any, wanted: bool = any(wanted)) -> Any:
                return with_exact_division(inner, [wanted] * len(inner.outvars))

            equation = compat.with_inner_jaxprs(equation, rewritten)
        equations.append(equation)
    unchanged = all(new is old for new, old in zip(equations, jaxpr.eqns, strict=True))
    return jaxpr if unchanged else jaxpr.replace(eqns=equations)


@jax.jit
def _divide(above: Any, below: Any) -> Any:
    # A divisor that depends on each entry is no longer one number. A NaN sum has a NaN quotient.
    both = above + below
    return jax.lax.div(above, jnp.where(jnp.isnan(both), both, below))


def _may_jump(equation: Equation) -> bool:
    name = equation.primitive.name
    if not any(jnp.issubdtype(v.aval.dtype, jnp.inexact) for v in equation.invars):
        return False
    if name == "convert_element_type":
        return equation.outvars[0].aval.dtype.kind != "f"
    if bodies := compat.inner_jaxprs(equation):
        return any(_may_jump(e) and not _tests_for_nan(e) for body in bodies for e in body.eqns)
    return name not in _CONTINUOUS


def _tests_for_nan(equation: Equation) -> bool:
    name, inputs = equation.primitive.name, equation.invars
    return name == "is_finite" or (name == "ne" and inputs[0] is inputs[1])
