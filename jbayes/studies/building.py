"""Calling a method on a batch of data sets, and sorting what it returns by how it is finished."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jbayes.errors import InputError
from jbayes.inputs.replay import reusing_formulas
from jbayes.model.model import Model
from jbayes.models.exact import Exact
from jbayes.models.linear import stacks
from jbayes.models.linear.stacks import Deferred, ModelStack
from jbayes.studies.design import DEFAULT_LEVEL, Dataset, StudyDesign, Task
from jbayes.studies.estimates import Reported, reported
from jbayes.studies.fitting import Alike
from jbayes.studies.sharing import Sharing


class Outputs:
    """What a method made of each data set. Each dict is by the replicate's place in the batch."""

    def __init__(self, design: StudyDesign, task: Task, datasets: list[Dataset]) -> None:
        self._design, self._task, self.count = design, task, len(datasets)
        self.errors: dict[int, Exception] = {}
        self.reported: dict[int, Reported] = {}
        self.exact: dict[int, Exact] = {}
        # Linear models that are solved together, each with its place in its stack.
        self.stacked: dict[ModelStack, dict[int, int]] = {}
        self._sharing = Sharing(design, task.method)
        self._method = design.methods[task.method]
        self._extras = _required(self._method) & {"level", "rng"} - task.condition.keys()
        if "rng" in self._extras:
            self._keys = design.keys(task.condition, task.replicates, task.method)
        with reusing_formulas():
            self._build(datasets)
        self.sampled: list[Alike] = self._sharing.groups()

    @property
    def problems(self) -> dict[int, str]:
        return {place: described(error) for place, error in self.errors.items()}

    def models(self) -> Iterator[tuple[int, Model]]:
        """Those that are sampled or solved, each with its place."""
        for models, _ in self.sampled:
            yield from models.items()
        yield from ((place, exact.model) for place, exact in self.exact.items())
        for stack, members in self.stacked.items():
            yield from ((place, stack.model(index)) for place, index in members.items())

    def _build(self, datasets: list[Dataset]) -> None:
        pending = stacks.Pending()
        # For each replicate that waits for its stack: the model and its sampler.
        waiting: dict[int, tuple[Deferred, Any]] = {}
        with stacks.deferring(pending):
            for place, (data, _) in enumerate(datasets):
                pending.owner = place
                item, sampler = self._called(place, data)
                if type(item) is Deferred and (sampler is None or sampler is item.sampler):
                    waiting[place] = item, sampler
                else:
                    self._take(place, item, sampler)
        for place in sorted(pending.reduce()):
            results: list[dict] = [waiting, self.errors, self.reported, self.exact]
            for found in results + self._sharing.members:
                found.pop(place, None)
            # The method may have altered its data.
            again = self._task.replicates[place : place + 1]
            data = self._design.datasets(self._task.condition, again)[0][0]
            self._take(place, *self._called(place, data))
        groups: dict[ModelStack, Alike] = {}
        for place, (item, sampler) in waiting.items():
            stack, index = stacks.place_of(item) if type(item) is Deferred else (None, 0)
            if stack is None or not (sampler or stack.has_table):
                self._take(place, item, sampler)
            elif sampler is None:
                self.stacked.setdefault(stack, {})[place] = index
            else:
                model = stack.model(index)
                if stack not in groups:
                    groups[stack] = self._sharing.group_of(model, sampler)
                groups[stack].models[place] = model

    def _called(self, place: int, data: Any) -> tuple[Any, Any]:
        """What the method returns or raises, and the sampler."""
        arguments = self._task.condition
        if "level" in self._extras:
            arguments = arguments | {"level": self._design.level}
        if "rng" in self._extras:
            arguments = arguments | {"rng": np.random.default_rng(self._keys[place])}
        item = _attempt(self._method, data, **arguments)
        return item if type(item) is not Deferred and _is_pair(item) else (item, None)

    def _take(self, place: int, item: Any, sampler: Any) -> None:
        if type(item) is Deferred:
            item = _attempt(stacks.completed, item)
        if isinstance(item, Model) and sampler is None and hasattr(item, "exact"):
            solved = _attempt(item.exact)
            item = item if isinstance(solved, InputError) else solved
        if isinstance(item, Exception):
            # Only the first is ever shown, and a traceback holds on to all that its frames did.
            self.errors[place] = item.with_traceback(None) if self.errors else item
        elif isinstance(item, Exact):
            self.exact[place] = item
        elif isinstance(item, Model):
            self._sharing.group_of(item, sampler).models[place] = item
        else:
            self._take_estimates(place, item if sampler is None else (item, sampler))

    def _take_estimates(self, place: int, item: Any) -> None:
        method, level = self._task.method, self._design.level
        try:
            found = reported(item, level)
        except InputError as error:
            # It may be this replicate's bad luck. If it is every one's, the study is refused.
            self.errors[place] = InputError(f"The method's estimates cannot be used: {error}")
            return
        except Exception as error:  # statsmodels works out its intervals only when they are read.
            self._take(place, error, None)
            return
        if found is None:
            raise InputError(
                f"The method {method!r} must return a model, a model and a sampler, a dict such as "
                f'{{"mu": jb.Estimates(...)}} or a statsmodels fit, not {type(item).__name__}.'
            )
        if found.has_own_interval and level != DEFAULT_LEVEL and "level" not in self._extras:
            raise InputError(
                f"The method {method!r} makes its own intervals, and is not told that the level is "
                f"{level}. Give it a parameter `level` with no default, which is not in the grid."
            )
        if np.isnan(found.numbers).all():
            self.errors[place] = InputError("The method returned only NaN.")
        else:
            self.reported[place] = found


def described(error: Exception) -> str:
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


def _attempt(function: Callable[..., Any], /, *args: Any, **arguments: Any) -> Any:
    try:
        return function(*args, **arguments)
    except MemoryError:
        # It says nothing of the data set, so it must not be stored as that one's failure.
        raise
    except Exception as error:
        return error


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2


def _required(method: Callable[..., Any]) -> set[str]:
    """The parameters after the first that have no default."""
    try:
        parameters = list(inspect.signature(method).parameters.values())[1:]
    except ValueError:
        return set()
    return {p.name for p in parameters if p.default is p.empty}
