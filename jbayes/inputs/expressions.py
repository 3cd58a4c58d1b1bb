"""The Python expressions in a formula, made to mean the same in new rows as in the fitted ones.

An operation is known to treat each row by itself, or it is a summary such as np.min(year), which
is tied to the fitted rows. A term with anything else in it can be fitted, but not predicted.
"""

import ast
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes.errors import InputError
from jbayes.inputs import spelling
from jbayes.numerics.records import Array

if TYPE_CHECKING:
    import formulaic

# Besides NumPy's ufuncs, these treat each row of each argument by itself.
_ELEMENTWISE = {
    *("I", "abs", "pow", "round", "exp10"),
    *("np.where", "np.clip", "np.round", "np.around", "np.fix", "np.nan_to_num", "np.isclose"),
    *("np.sinc", "np.array", "np.asarray"),
}
# These do so for their first argument; the others are settings.
_OF_FIRST = {"C", "factor", "hashed", "np.isin", "np.digitize", "np.interp"}
_METHODS = {
    *("astype", "abs", "between", "clip", "isin", "map", "round", "to_numpy"),
    *("contains", "startswith", "endswith", "lower", "upper"),
}
# These do so for a list of columns, NumPy's only with axis=0.
_ACROSS = {"np.sum", "np.prod", "np.mean", "np.median", "np.min", "np.max", "np.std", "np.var"}


def functions() -> dict[str, Any]:
    """What a formula may call."""
    from formulaic.transforms import TRANSFORMS, stateful_transform

    own = {"sqrt": np.sqrt, "sin": np.sin, "cos": np.cos, "log1p": np.log1p, "exp10": _exp10}
    return TRANSFORMS | own | {"factor": TRANSFORMS["C"], "legendre": stateful_transform(_legendre)}


def _legendre(
    x: Array,
    degree: int,
    low: float | None = None,
    high: float | None = None,
    include_intercept: bool = False,
    _state: Any = None,
) -> dict[int, Any]:
    """√(k + ½) Pₖ for k = 1 to `degree`, from −1 at `low` to 1 at `high`: by default the range of x."""
    x = np.asarray(x, float)
    low = _state.setdefault("low", np.nanmin(x) if low is None else low)
    high = _state.setdefault("high", np.nanmax(x) if high is None else high)
    if (np.abs(x - (low + high) / 2) > 0.6 * abs(high - low)).any():
        raise InputError(
            f"legendre is defined from {low:g} to {high:g}, and a value is far outside."
        )
    values = np.polynomial.legendre.legvander(2 * (x - low) / (high - low) - 1, degree)
    return {k: (k + 0.5) ** 0.5 * values[:, k] for k in range(not include_intercept, degree + 1)}


def _exp10(x: Array) -> Array:
    # Formulaic's own is x to the power of 10.
    return 10.0**x


def rewritten(terms: "formulaic.Formula", change: Callable[[str], str]) -> "formulaic.Formula":
    """The formula with each of its Python expressions changed."""
    from formulaic import Formula
    from formulaic.parser.types import Factor, Term

    def factor(old: Any) -> Any:
        is_code = old.eval_method is Factor.EvalMethod.PYTHON
        return Factor(change(old.expr), eval_method="python") if is_code else old

    return Formula([Term(map(factor, term.factors)) for term in terms], _ordering="none")


def value(code: str, columns: Mapping[str, Any]) -> Any:
    """The value of an expression. None if it fails: formulaic gives the reason when it builds the
    design.
    """
    try:
        with np.errstate(all="ignore"):
            return eval(code, functions() | dict(columns))
    except Exception:
        return None


class Anchor:
    """Ties the summaries in expressions to the fitted rows, whose columns are given by alias."""

    def __init__(self, columns: Mapping[str, Any], rows: int) -> None:
        self.columns, self.rows = columns, rows
        # The operations that have no meaning for new rows.
        self.unpredictable: list[str] = []

    def __call__(self, code: str) -> str:
        tree = ast.parse(code.strip(), mode="eval")
        before, self.remembering = ast.dump(tree), set[str]()
        self._visit(tree.body)
        return code if ast.dump(tree) == before else ast.unparse(tree)

    def _visit(self, node: ast.expr) -> None:
        if isinstance(node, ast.Name | ast.Constant) or re.fullmatch(r"np\.\w+", ast.unparse(node)):
            return
        if (parts := self._parts(node)) is None:
            return self._fix(node)
        for row_valued in parts[0]:
            self._visit(row_valued)
        for setting in parts[1]:
            if spelling.uses(ast.unparse(setting)):
                self._fix(setting)
        if (
            isinstance(node, ast.Call)
            and self._remembers(node)
            and spelling.uses(ast.unparse(node))
        ):
            # Of equal calls in one expression, formulaic gives only one its fitted state.
            while ast.unparse(node) in self.remembering:
                _mark(node, "_")
            self.remembering.add(ast.unparse(node))

    def _fix(self, node: ast.expr) -> None:
        found = value(code := ast.unparse(node), self.columns)
        try:
            is_summary = found is not None and self.rows not in np.shape(found)
        except (TypeError, ValueError):
            is_summary = False
        if is_summary and not isinstance(found, dict):
            _mark(node, spelling.FITTED)
        else:
            self.unpredictable.append(code)

    def _parts(self, node: ast.expr) -> tuple[list[ast.expr], list[ast.expr]] | None:
        """The operands and settings of an operation that treats each row by itself."""
        match node:
            case ast.BinOp(left, operator, right) if not isinstance(operator, ast.MatMult):
                return [left, right], []
            case ast.UnaryOp(_, operand):
                return [operand], []
            case ast.Compare(left, [operator], [right]) if not isinstance(
                operator, ast.In | ast.NotIn
            ):
                return [left, right], []
            case ast.Attribute(owner, "str" | "values"):
                return [owner], []
            case ast.Call():
                return self._arguments(node)
        return None

    def _arguments(self, call: ast.Call) -> tuple[list[ast.expr], list[ast.expr]] | None:
        name, given = ast.unparse(call.func), [*call.args, *(k.value for k in call.keywords)]
        if isinstance(call.func, ast.Attribute) and spelling.uses(name):
            if call.func.attr not in _METHODS:
                return None
            is_lookup = call.func.attr in ("isin", "map")
            return ([call.func.value], given) if is_lookup else ([call.func.value, *given], [])
        function = value(name, {})
        is_ufunc = isinstance(function, np.ufunc) and not function.signature
        is_cast = isinstance(function, type) and issubclass(function, np.generic)
        if name in _ELEMENTWISE or is_ufunc or is_cast:
            return given, []
        if name in _OF_FIRST or self._remembers(call):
            return given[:1], given[1:]
        lists = [each.elts for each in given if isinstance(each, ast.List | ast.Tuple)]
        if name == "np.select" and len(lists) == 2:
            return [*lists[0], *lists[1], *given[2:]], []
        rest = [ast.unparse(each) for each in (*call.args[1:], *call.keywords)]
        across = (name in _ACROSS and rest in (["0"], ["axis=0"])) or (name == "sum" and not rest)
        return (lists[0], []) if across and lists else None

    def _remembers(self, call: ast.Call) -> bool:
        """Whether it is center(), bs() or the like, which keep what they learn from the fit."""
        return hasattr(value(ast.unparse(call.func), {}), "__is_stateful_transform__")


def _mark(node: ast.expr, suffix: str) -> None:
    for name in ast.walk(node):
        if isinstance(name, ast.Name) and re.fullmatch(spelling.ALIAS, name.id):
            name.id += suffix
