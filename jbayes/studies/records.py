"""What is stored beside a batch, by which a later run knows that it would make the same one."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from jbayes.errors import InputError
from jbayes.inference.identity import identity
from jbayes.inference.many import stand_in
from jbayes.model.model import Model
from jbayes.numerics import reach
from jbayes.numerics.sketches import Sketch
from jbayes.studies.design import StudyDesign
from jbayes.studies.fitting import job_of

PYTHON = sys.implementation.cache_tag
_LARGEST_JOINED = 4096


def record_of(
    design: StudyDesign, simulated: Sketch, built: list[Any], sampler: Any, fits: Any = None
) -> dict[str, Any]:
    """JSON. An exact posterior needs none of its own, as the table tells it."""
    record: dict[str, Any] = {"simulated": simulated.to_json(), "python": PYTHON}
    if any(isinstance(item, Model) for item in built):
        record["options"] = options_of(built).to_json()
        draws = None if fits is None else fits.raw
        record |= identity(job_of(design, stand_in(built)[0], sampler), draws)
    return record


def options_of(built: list[Any]) -> Sketch:
    """What shapes a sampled batch's table, though not its posteriors."""
    models = [item for item in built if isinstance(item, Model)]
    refused = [isinstance(item, InputError) for item in built]
    first = refused, models[0].keep, models[0].tail_index
    return sketch_of([first, *((model.dims, model.coords) for model in models if model.coords)])


def code_of_statistics(design: StudyDesign) -> dict[str, Sketch | None]:
    """Each one's Python code and all that it reads; None where that is too much to list."""
    return {
        name: sketch_of([function]) if reach.is_whole(reach.contents(function)) else None
        for name, function in design.statistics.items()
    }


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
