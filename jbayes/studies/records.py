"""What is stored beside a batch, by which a later run knows that it would make the same one."""

import dis
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from jbayes.errors import InputError
from jbayes.inference.identity import identity
from jbayes.numerics import reach
from jbayes.numerics.sketches import Sketch
from jbayes.studies.building import Outputs
from jbayes.studies.design import Dataset, StudyDesign
from jbayes.studies.fitting import Sampling

PYTHON = sys.implementation.cache_tag
_LARGEST_JOINED = 4096


def record_of(simulated: Sketch, outputs: Outputs, sampling: Sampling) -> dict[str, Any]:
    """JSON. An exact posterior needs none of its own, as the table tells it."""
    record: dict[str, Any] = {"simulated": simulated.to_json(), "python": PYTHON}
    if outputs.reported and len(outputs.reported) + len(outputs.errors) == outputs.count:
        record["estimator"] = True
    if sampling.jobs:
        record["options"] = options_of(outputs).to_json()
        every = sampling.fits or [None] * len(sampling.jobs)
        draws = [None if fits is None else fits.raw for fits in every]
        first, *others = map(identity, sampling.jobs, draws)
        record |= first | ({"other shapes": others} if others else {})
    return record


def options_of(outputs: Outputs) -> Sketch:
    """What shapes a sampled batch's table, though not its posteriors."""
    groups = [[models[place] for place in sorted(models)] for models, _ in outputs.sampled]
    refused = [place in outputs.errors for place in range(outputs.count)]
    firsts = [(refused, models[0].keep, models[0].tail_index) for models in groups]
    labels = [(model.dims, model.coords) for models in groups for model in models if model.coords]
    places = [sorted(models) for models, _ in outputs.sampled]
    whole = len(groups[0]) + len(outputs.errors) == outputs.count
    return sketch_of([*firsts, *labels, *([] if whole else [str(places)])])


class Codes:
    """The code of a study's statistics and methods, taken before they run and alter what they hold."""

    def __init__(self, design: StudyDesign) -> None:
        self._statistics = _code_of(design.statistics)
        self._methods = _code_of({n: f for n, f in design.methods.items() if not _imports(f)})

    def added_to(self, record: dict[str, Any], method: str) -> dict[str, Any]:
        found: dict[str, Any] = {n: code and code.to_json() for n, code in self._statistics.items()}
        code = self._methods.get(method) if "estimator" in record else None
        return record | {"statistics": found, "method": code and code.to_json()}

    def doubtful(self, record: dict[str, Any]) -> list[str]:
        """The statistics whose code is not known to be the one that filled the table."""
        known = record.get("statistics", {})
        return [n for n, code in self._statistics.items() if not _matches(code, known.get(n))]

    def knows_estimator(self, method: str, record: dict[str, Any]) -> bool:
        return _matches(self._methods.get(method), record.get("method"))


def _imports(function: Callable[..., Any]) -> bool:
    """Whether it imports a module of the user's as it runs, whose code cannot be seen from it."""
    codes = [part for part in reach.reachable(function) if isinstance(part, CodeType)]
    for code in codes:  # It grows, to take in nested functions.
        codes += [part for part in code.co_consts if isinstance(part, CodeType)]
    steps = (step for code in codes for step in dis.get_instructions(code))
    modules = (ModuleType(step.argval) for step in steps if step.opname == "IMPORT_NAME")
    return not all(map(reach.in_library, modules))


def _matches(code: Sketch | None, stored: dict[str, Any] | None) -> bool:
    return bool(code and stored and code.matches(stored))


def _code_of(functions: Mapping[str, Callable[..., Any]]) -> dict[str, Sketch | None]:
    """Each one's Python code and all that it reads; None where that is too much to list."""
    return {
        name: sketch_of([function]) if reach.is_whole(reach.contents(function)) else None
        for name, function in functions.items()
    }


def require_reproducible(datasets: list[Dataset], again: list[Dataset]) -> None:
    """Each method simulates the data anew, so they must follow from the first argument alone."""
    if not sketch_of(again).matches(sketch_of(datasets).to_json()):
        raise InputError(
            "simulate gave other data when it was called again, so methods would not see the same "
            "data sets. Draw everything from its first argument, not from np.random or the like."
        )


def sketch_of(values: Iterable[Any]) -> Sketch:
    """Of any Python values. Their small arrays are joined by position, to keep the sketch short."""
    words, floats, large, columns = [], [], {}, defaultdict(list)
    for value in values:
        position = 0
        for part in reach.contents(value):
            if type(part) is str:
                words.append(part)
            elif type(part) is float:
                floats.append(part)
            else:
                words.append(str(part.shape))
                position += 1
                if part.size > _LARGEST_JOINED:
                    large[id(part)] = part
                else:
                    columns[position, part.dtype].append(part.ravel())
    joined = map(np.concatenate, columns.values())
    return Sketch([" ".join(words), np.array(floats), *joined, *large.values()])
