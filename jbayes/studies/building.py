"""A method's models for some data sets, which must differ in their data alone."""

import copy
import functools
from typing import Any

import jax
import numpy as np

from jbayes.errors import InputError
from jbayes.inference.identity import BOUNDED
from jbayes.model.model import Model
from jbayes.model.space import Dependent, Space
from jbayes.models.exact import Exact
from jbayes.numerics import reach
from jbayes.numerics.tracing import fingerprint, traced_in
from jbayes.studies.design import Condition, StudyDesign
from jbayes.studies.fitting import job_of

# A larger array is known by its identity, which is quicker than by its entries.
_LARGEST_COMPARED = 2**16


def build(
    design: StudyDesign, condition: Condition, method: str, datasets: list[Any]
) -> tuple[list[Any], Any]:
    """For each data set a model, its exact posterior or the error that refused it; and the sampler."""
    built: list[Any] = []
    solvable, first = None, None
    for data, _ in datasets:
        try:
            item = design.methods[method](data, **condition)
            item, sampler = item if isinstance(item, tuple) and len(item) == 2 else (item, None)
            if solvable is None:
                solvable = sampler is None and _has_closed_form(item)
            item = item.exact() if solvable else item
        except InputError as error:
            item = error
        if not isinstance(item, Model | Exact | InputError):
            raise InputError(
                f"The method {method!r} must return a model, or a model and a sampler, "
                f"not {type(item).__name__}."
            )
        # At once, for the next replicate may change a global that this model reads.
        if isinstance(item, Model) and first is None:
            first = _Code(design, method, item, sampler)
        elif isinstance(item, Model) and first is not None:
            first.require_same(item, sampler)
        built.append(item)
    return built, first and first.sampler


class _Code:
    """The first replicate's code, with which the whole batch is fitted."""

    def __init__(self, design: StudyDesign, method: str, model: Model, sampler: Any) -> None:
        self._design, self._method, self._data, self.sampler = design, method, model.data, sampler
        self._large: list[np.ndarray] = []
        self._program = self._program_of(model, sampler)
        self._source = self._source_of(model, sampler)
        self._large_in_first = len(self._large)

    def require_same(self, model: Model, sampler: Any) -> None:
        # Tracing takes longer than fitting a replicate, and the same Python needs none.
        source = self._source_of(model, sampler)
        del self._large[self._large_in_first :]
        if source == self._source and reach.is_whole(source):
            return
        if _shapes(model.data) != _shapes(self._data):
            raise InputError(
                f"The method {self._method!r} builds models whose data differ in shape, so they "
                "cannot be fitted together. Pad and mask them, or make the size a condition."
            )
        if self._program_of(model, sampler) != self._program:
            raise InputError(
                f"The method {self._method!r} builds other code for each data set, so they cannot be "
                "fitted together. Pass the data as jb.Model's data, and let the model's and the "
                "sampler's functions read them from their `data` argument."
            )

    def _source_of(self, model: Model, sampler: Any) -> list[Any]:
        code = model.log_density, model.derived, _ranges(model.space), sampler or model.sampler
        entries = model.data.items() if isinstance(model.data, dict) else ()
        passed = {name for name, entry in entries if isinstance(entry, np.ndarray | jax.Array)}
        return [
            self._comparable(part) if isinstance(part, np.ndarray) else part
            for part in reach.contents(code, functools.partial(_parts_but, passed))
        ]

    def _comparable(self, array: np.ndarray) -> Any:
        if array.size <= _LARGEST_COMPARED:
            return array.shape, array.dtype, array.tobytes()
        self._large.append(array)  # While it lives, no other array has its identity.
        return id(array)

    def _program_of(self, model: Model, sampler: Any) -> str:
        model = copy.copy(model)
        model.data = self._data
        kernel = job_of(self._design, [model], sampler).kernel
        code = _ranges(kernel.target.space), kernel.target.density, kernel.derived, kernel.sampler
        callbacks = [function.program.outside.callbacks for function in traced_in(code)]
        return fingerprint((code, kernel.digest, reach.contents(callbacks)))


def _ranges(space: Space) -> list[Any]:
    """Where the parameters lie. Axes that were turned to suit one data set serve for all."""
    return [
        (name, support if isinstance(support, (*BOUNDED, Dependent)) else str(support))
        for name, support in space.items()
    ]


def _parts_but(passed: set[str], value: Any) -> list[Any]:
    """Leaves out a model's own copies of the entries of data that its functions are `passed`."""
    parts = reach.parts_of(value)
    if not type(value).__module__.startswith("jbayes.model."):
        return parts
    return [
        {name: x for name, x in part.items() if name not in passed or not _is_numbers(x)}
        if isinstance(part, dict)
        else part
        for part in parts
    ]


def _is_numbers(value: Any) -> bool:
    return isinstance(value, float | list) or hasattr(value, "__array__")


def _shapes(data: Any) -> Any:
    leaves, structure = jax.tree.flatten(data)
    return structure, [leaf.shape for leaf in leaves]


def _has_closed_form(model: Any) -> bool:
    try:
        return hasattr(model, "exact") and isinstance(model.exact(), Exact)
    except InputError:
        return False
