"""Which of a batch's models one program can fit: those that differ in their data alone."""

import copy
import functools
from typing import Any

import jax
import numpy as np

from jbayes.engine.datasets import shape_of
from jbayes.errors import InputError
from jbayes.inference.identity import BOUNDED
from jbayes.model.model import Model
from jbayes.model.space import Dependent, Space
from jbayes.numerics import reach
from jbayes.numerics.tracing import fingerprint, traced_in
from jbayes.studies.design import StudyDesign
from jbayes.studies.fitting import Alike, job_of

# A larger array is known by its identity, which is quicker than by its entries.
_LARGEST_COMPARED = 2**16


class Sharing:
    """Sorts models as they are built, for the next replicate may change a global that they read."""

    def __init__(self, design: StudyDesign, method: str) -> None:
        self._design, self._method = design, method
        self._by_shape: dict[Any, list[_Code]] = {}

    def group_of(self, model: Model, sampler: Any) -> Alike:
        known = self._by_shape.setdefault(shape_of(model), [])
        code = _Code(self._design, model, sampler, known[0].data if known else model.data)
        for other in known:
            if other.is_same(code):
                return other.group
        # The library's own code can hide no data, and may differ by its settings or its plan.
        if known and not (code.is_ours and known[0].is_ours):
            raise self._refusal()
        if not code.is_ours:
            code.program  # noqa: B018
        known.append(code)
        return code.group

    @property
    def members(self) -> list[dict[int, Model]]:
        return [code.group.models for known in self._by_shape.values() for code in known]

    def groups(self) -> list[Alike]:
        """In the order of their first replicates, once all have been built."""
        codes = [code for known in self._by_shape.values() for code in known]
        if len(codes) > 1 and not all(code.is_ours or code.is_same(code.now()) for code in codes):
            raise self._refusal()
        groups = [code.group for code in codes if code.group.models]
        return sorted(groups, key=lambda group: min(group.models))

    def _refusal(self) -> InputError:
        return InputError(
            f"The method {self._method!r} builds other code for each data set, so they cannot be "
            "fitted together. Pass the data as jb.Model's data, and let the model's and the "
            "sampler's functions read them from their `data` argument."
        )


class _Code:
    """A model's and a sampler's code, as Python and as traced for `data`."""

    def __init__(self, design: StudyDesign, model: Model, sampler: Any, data: Any) -> None:
        self._design, self._model, self.data = design, model, data
        self.group = Alike({}, sampler)
        code = model.log_density, model.derived, _ranges(model.space), sampler or model.sampler
        entries = model.data.items() if isinstance(model.data, dict) else ()
        passed = {name for name, entry in entries if isinstance(entry, np.ndarray | jax.Array)}
        self._parts = list(reach.reachable(code, functools.partial(_parts_but, passed)))
        self._source = [_comparable(reach.plain(part)) for part in self._parts]

    def now(self) -> "_Code":
        return _Code(self._design, self._model, self.group.sampler, self.data)

    def is_same(self, other: "_Code") -> bool:
        # Tracing takes longer than fitting a replicate, and the same Python needs none.
        same = self._source == other._source and reach.is_whole(self._source)
        return same or self.program == other.program

    @functools.cached_property
    def is_ours(self) -> bool:
        """Whether it reaches no code of the user's, so that it is the same whenever it is traced."""
        functions = filter(callable, self._parts)
        return reach.is_whole(self._source) and all(map(reach.in_library, functions))

    @functools.cached_property
    def program(self) -> str:
        model = copy.copy(self._model)
        model.data = self.data
        kernel = job_of(self._design, [model], self.group.sampler).kernel
        code = _ranges(kernel.target.space), kernel.target.density, kernel.derived, kernel.sampler
        callbacks = [function.program.outside.callbacks for function in traced_in(code)]
        return fingerprint((code, kernel.digest, reach.contents(callbacks)))


def _comparable(part: Any) -> Any:
    if not isinstance(part, np.ndarray):
        return part
    if part.size <= _LARGEST_COMPARED:
        return part.shape, part.dtype, part.tobytes()
    return _Identity(part)


class _Identity:
    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._array is other._array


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
