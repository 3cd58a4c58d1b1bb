"""A rough count of a program's arithmetic, from which its time is predicted without a clock."""

import functools
import math

from jbayes.numerics import compat
from jbayes.numerics.compat import Equation, Jaxpr

_FREE = ("broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "optimization_barrier")
_SLOW = dict.fromkeys(("exp", "log", "log1p", "expm1", "logistic", "tanh", "pow", "gather"), 8)
_SLOW |= dict.fromkeys(("lgamma", "digamma", "erf", "erfc", "erf_inv", "sin", "cos", "sort"), 40)
_MATRIX = ("cholesky", "triangular_solve", "lu", "eigh", "qr", "svd")
# The fixed cost of any operation, and the iterations assumed for a loop of unknown length.
_OVERHEAD, _TURNS = 20, 10


@functools.lru_cache(maxsize=64)
def operations(jaxpr: Jaxpr, loops: int) -> float:
    """The count for one iteration of the outermost `loops` while loops, whose lengths the caller knows."""
    bodies = [e for e in jaxpr.eqns if e.primitive.name == "while"]
    return sum(_of_equation(equation, loops) for equation in bodies or jaxpr.eqns)


def _of_equation(equation: Equation, loops: int) -> float:
    name, sizes = equation.primitive.name, [math.prod(v.aval.shape) for v in equation.invars]
    if not name.startswith("scatter") and (inner := compat.inner_jaxprs(equation)):
        left = loops - (name == "while")
        each = [sum(_of_equation(e, left) for e in body.eqns) for body in inner]
        turns = _TURNS if name == "while" and left < 0 else equation.params.get("length", 1)
        return turns * (max(each) if name == "cond" else sum(each))
    size = max((math.prod(v.aval.shape) for v in equation.outvars), default=0)
    if name in _FREE:
        return 0
    if name == "dot_general":
        summed = equation.params["dimension_numbers"][0][0]
        size *= math.prod(equation.invars[0].aval.shape[axis] for axis in summed) / 2
    elif name in _MATRIX:
        size *= equation.invars[0].aval.shape[-1]
    elif name == "dynamic_update_slice":
        size = sizes[1]
    elif name.startswith("scatter"):
        size = _SLOW["gather"] * sizes[2]
    elif name.startswith(("reduce", "arg", "cum")):
        size = sizes[0]
    return _OVERHEAD + size * _SLOW.get(name, 1)
