"""One side of a formula, compiled from its first table for others of the same kind.

Which columns a formula gives depends only on which variables are numbers and on the levels of the
rest. Those are the key under which it is kept. Its expressions are evaluated anew for each table,
so knots, centres and other summaries are that table's own.
"""

import contextlib
import contextvars
import dataclasses
import functools
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes.inputs import encoding, expressions, spelling
from jbayes.inputs.encoding import Encoding

if TYPE_CHECKING:
    import formulaic
    import pandas as pd

_MOST_KEPT = 256
# With more entries than this, parsing is a small part of the work.
_LARGEST = 10**6

_is_on = contextvars.ContextVar("reusing formulas", default=False)
_kept: OrderedDict[Hashable, "Replay | None"] = OrderedDict()
_lock = threading.Lock()


@contextlib.contextmanager
def reusing_formulas() -> Iterator[None]:
    """For code that evaluates the same formulas on many tables."""
    token = _is_on.set(True)
    try:
        yield
    finally:
        _is_on.reset(token)


def encoded(
    terms: "formulaic.Formula", given: "dict[int, pd.Series]", rows: int, names: list[str]
) -> tuple[np.ndarray, Encoding]:
    """What `encoding.encoded` returns."""
    if not _is_on.get():
        return encoding.encoded(terms, given, rows, names)
    text = " + ".join(map(str, terms))
    read = {place: _read(given[place], declared) for place, declared in _variables(text).items()}
    if not all(read.values()):
        return encoding.encoded(terms, given, rows, names)
    key = text, *names, *(column.kind for column in read.values() if column)
    with _lock:
        is_new, replay = key not in _kept, _kept.get(key)
    if replay and (found := replay(given, read, rows)):
        return found
    X, fitted = encoding.encoded(terms, given, rows, names)
    if is_new and X.size <= _LARGEST:
        replay = Replay.learnt(terms, given, read, X, fitted)
        with _lock:
            _kept[key] = replay
            if len(_kept) > _MOST_KEPT:
                _kept.popitem(last=False)
    return X, fitted


@dataclasses.dataclass(frozen=True)
class Variable:
    """A column as numbers, if it is that, and as positions among its distinct values, if needed."""

    kind: Hashable
    numbers: np.ndarray | None = None
    codes: Any = None


class Replay:
    def __init__(
        self,
        terms: "formulaic.Formula",
        given: "dict[int, pd.Series]",
        read: dict[int, Any],
        X: np.ndarray,
        first: Encoding,
    ) -> None:
        from formulaic.parser.types import Factor

        self._first, self._width = first, X.shape[1]
        self._declared = expressions.rewritten(terms, spelling.with_declared_factors)
        self._written = list(map(str, first.spec.formula))
        # By use as a factor: the level of each distinct value.
        self._levels: dict[str, Any] = {}
        for use, column in encoding.typed_columns(self._declared, given).items():
            if column.dtype.name == "category":
                codes = read[_place(use)].codes
                places = np.empty(codes.max() + 1, int)
                places[codes] = column.cat.codes
                self._levels[use] = places, column.dtype
            elif read[_place(use)].numbers is None:
                raise ValueError("Text that stands for numbers.")
        self._products = [s for term in first.spec.structure for s in term.scoped_terms]
        self._codings, self._code, self._fields = {}, {}, dict[str, Any]()
        for scoped in (scoped for product in self._products for scoped in product.factors):
            factor = scoped.factor.factor
            if contrasts := first.spec.factor_contrasts.get(factor):
                self._codings[factor.expr, scoped.reduced] = self._coding(scoped, contrasts)
            elif factor.eval_method is Factor.EvalMethod.PYTHON:
                self._code[factor.expr] = compile(factor.expr.strip(), "", "eval")

    @staticmethod
    def learnt(
        terms: "formulaic.Formula",
        given: "dict[int, pd.Series]",
        read: dict[int, Any],
        X: np.ndarray,
        first: Encoding,
    ) -> "Replay | None":
        """None unless it gives the matrix that formulaic gave."""
        try:
            replay = Replay(terms, given, read, X, first)
        except (AttributeError, KeyError, SyntaxError, ValueError):
            return None
        again = replay(given, read, len(X))
        return replay if again and np.allclose(again[0], X, 1e-14, 0, equal_nan=True) else None

    def __call__(
        self, given: "dict[int, pd.Series]", read: dict[int, Any], rows: int
    ) -> tuple[np.ndarray, Encoding] | None:
        """None if this table needs formulaic, which also gives the reason for any error."""
        if rows * self._width > _LARGEST:
            return None
        first, numerical = self._first, dict[str, Any]()
        if self._code:
            try:
                with encoding.explained(first.names):
                    numerical, first = self._evaluated(given, read, rows)
            except Exception:
                return None
        blocks = [np.empty((rows, 0))]
        with np.errstate(all="ignore"):
            for product in self._products:
                block = np.full((rows, 1), product.scale, float)
                for scoped in product.factors:
                    # The first factor's columns vary fastest.
                    columns = self._columns(scoped, read, numerical)
                    block = (block[:, None, :] * columns[:, :, None]).reshape(rows, -1)
                blocks.append(block)
        X = np.concatenate(blocks, axis=1)
        return (X, first) if X.shape[1] == self._width else None

    def _coding(self, scoped: Any, contrasts: Any) -> tuple[int, np.ndarray]:
        """A factor's column in the table, and its row of the design for each distinct value."""
        code = scoped.factor.factor.expr
        (use,) = spelling.uses(code)
        plain = code == use or code.partition("(")[2].startswith((f"{use})", f"{use},"))
        if not (plain and code.startswith((use, "C(", "factor(")) and code.count(use) == 1):
            raise ValueError("The levels are computed.")
        places, dtype = self._levels[use]
        order = [list(contrasts.levels).index(level) for level in dtype.categories]
        matrix = np.asarray(contrasts.get_coding_matrix(reduced_rank=scoped.reduced), float)
        return _place(use), matrix[order][places]

    def _columns(self, scoped: Any, read: dict[int, Any], numerical: dict[str, Any]) -> np.ndarray:
        code = scoped.factor.factor.expr
        if coding := self._codings.get((code, scoped.reduced)):
            return coding[1][read[coding[0]].codes]
        if code not in numerical:
            return read[_place(code)].numbers[:, None]
        columns, spanning = numerical[code]
        return np.delete(columns, spanning, 1) if scoped.reduced and spanning else columns

    def _evaluated(
        self, given: "dict[int, pd.Series]", read: dict[int, Any], rows: int
    ) -> tuple[dict[str, Any], Encoding]:
        """Each expression's columns; and the encoding, with what they have learnt from these rows."""
        import pandas as pd
        from formulaic.utils.stateful_transforms import stateful_eval

        first, typed = self._first, {}
        for use in {*first.levels, *first.fitted}:
            column, levels = read[_place(use)], self._levels.get(spelling.unmarked(use))
            if levels:
                values = pd.Categorical.from_codes(levels[0][column.codes], dtype=levels[1])
            name = given[_place(use)].name if use in first.fitted else use
            typed[use] = pd.Series(values if levels else column.numbers, name=name)
        if first.fitted or first.unpredictable:
            # Whether an operation is a summary is told by the shape of its result.
            anchor = expressions.Anchor({spelling.unmarked(u): x for u, x in typed.items()}, rows)
            written = list(map(str, expressions.rewritten(self._declared, anchor)))
            if (written, anchor.unpredictable) != (self._written, first.unpredictable):
                raise ValueError
        scope, state, found = expressions.functions() | typed, dict[str, Any](), {}
        for code, compiled in self._code.items():
            if any(call in code for call in first.spec.transform_state):
                value = stateful_eval(code, scope, None, state, first.spec)
            else:
                value = eval(compiled, {}, scope)
            found[code] = self._as_matrix(code, value, rows)
        if state.keys() != first.spec.transform_state.keys():
            raise ValueError
        if not (state or first.fitted):
            return found, first
        spec, fitted = first.spec.update(transform_state=state), {u: typed[u] for u in first.fitted}
        return found, dataclasses.replace(first, spec=spec, fitted=fitted)

    def _as_matrix(self, code: str, value: Any, rows: int) -> tuple[np.ndarray, list[int]]:
        """With the column that an intercept makes redundant, if there is one."""
        from formulaic.utils.cast import as_columns

        value = as_columns(value)
        about, value = (
            getattr(value, "__formulaic_metadata__", None),
            getattr(value, "__wrapped__", value),
        )
        fields = value if isinstance(value, dict) else {None: value}
        fields = {name: x for name, x in fields.items() if not str(name).startswith("__")}
        numeric = all(x.dtype.kind in "biuf" and x.shape == (rows,) for x in fields.values())
        if not numeric or list(fields) != self._fields.setdefault(code, list(fields)):
            raise ValueError
        spanning = [list(fields).index(about.drop_field)] if about and about.spans_intercept else []
        return np.array([np.asarray(x) for x in fields.values()], float).T, spanning


@functools.lru_cache(maxsize=_MOST_KEPT)
def _variables(text: str) -> dict[int, bool]:
    """The columns that the terms read, and whether they declare each to be a factor."""
    uses = spelling.uses(spelling.with_declared_factors(text))
    declared = {_place(use) for use in uses if spelling.LEVELS in use}
    return {place: place in declared for place in spelling.positions(text)}


@functools.lru_cache(maxsize=1024)
def _place(use: str) -> int:
    return spelling.positions(use)[0]


def _read(column: "pd.Series", declared: bool) -> Variable | None:
    """None for a column whose kind does not settle how it is encoded."""
    dtype = column.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        values = column.to_numpy()
        if not declared:
            return Variable("numbers", values.astype(float))
        distinct, codes = np.unique(values, return_inverse=True)
        if np.isnan(distinct).any():
            return None
        return Variable((dtype, distinct.tobytes()), values.astype(float), codes)
    if dtype.name == "category":
        distinct, codes = np.unique(column.array.codes, return_inverse=True)
        levels = dtype.categories
        kind = dtype.ordered, levels.dtype, repr(levels.tolist()), distinct.tobytes()
        return None if distinct[0] < 0 else Variable(kind, None, codes)
    cells = column.tolist()
    if set(map(type, cells)) - {str, np.str_}:
        return None
    places = {level: place for place, level in enumerate(sorted(set(cells)))}
    return Variable((dtype, *places), None, np.array([places[cell] for cell in cells]))
