"""The copy of a model that a fit holds, whose functions stay as they were when it was sampled."""

import copy
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jbayes.errors import InputError
from jbayes.model import checks, probes
from jbayes.model.data import cast
from jbayes.model.kept import Kept, guarded, is_built_in, needs_keeping
from jbayes.model.model import FUNCTIONS, Model
from jbayes.model.space import Dependent
from jbayes.numerics import reach
from jbayes.numerics.programs import bytes_of, precision
from jbayes.numerics.tracing import Traced, fingerprint, key_shape

_LARGEST_HASHED = 2**22
# For a model whose functions all run one piece of a user's code, as a NumPyro model's do: the
# fingerprint of its posterior and code when it was last frozen, and its other traces then.
_last: weakref.WeakKeyDictionary[Model, tuple[str, dict[str, Traced]]] = weakref.WeakKeyDictionary()


def frozen(model: Model) -> Model:
    """The same model, which later changes to its functions' globals and closures do not reach."""
    if not isinstance(model, Model) or all(is_built_in(getattr(model, n)) for n in FUNCTIONS):
        return model
    with precision(np.float64):
        return _frozen(model)


class SharingCode(Sequence[Model]):
    """Many data sets' models, made on request with the frozen code of the first with their label."""

    def __init__(self, models: Sequence[Model], labels: Sequence[Hashable]) -> None:
        self._models, self.to_sample, self._first = models, list(models), list[int]()
        seen: dict[Hashable, int] = {}
        for index, label in enumerate(labels):
            self._first.append(seen.setdefault(label, index))
        for index in seen.values():
            self.to_sample[index] = frozen(models[index])

    def __len__(self) -> int:
        return len(self._models)

    def __getitem__(self, index: Any) -> Any:
        if (first := self.to_sample[self._first[index]]) is self._models[self._first[index]]:
            return self._models[index]
        model = copy.copy(self._models[index])
        vars(model).update({name: getattr(first, name) for name in ("space", *FUNCTIONS)})
        return model


def _frozen(model: Model) -> Model:
    live = copy.copy(model)
    live.data = jax.tree.map(lambda leaf: leaf, model.data)
    result, data = copy.copy(live), cast(live.data, np.float64)

    def read(traced: Traced) -> probes.Readings:
        stacked = jax.tree.map(lambda leaf: np.asarray(leaf)[None], data)
        with precision(np.float64):
            return probes.read(result.traced_space(), [traced], stacked, np.float64)

    def keep(name: str, retrace: Callable[[], Any], traced: Traced | None = None) -> None:
        if needs_keeping(function := getattr(live, name)):
            setattr(result, name, Kept(name, function, traced or retrace(), retrace, read))

    supports = list(live.space.supports)
    for index, support in enumerate(supports):
        if isinstance(support, Dependent):
            retrace = functools.partial(live.traced_support, index)
            kept = Kept("The model", support.resolve, retrace(), retrace)
            supports[index] = support.replace(resolve=kept)
    result.space = live.space.replace(supports=tuple(supports))
    keep("log_density", live.traced_density)
    keep("derived", live.traced_derived)

    posterior = copy.copy(result)

    def guard(name: str) -> None:
        if needs_keeping(function := getattr(live, name)):
            setattr(result, name, functools.partial(guarded, posterior.require_unchanged, function))

    derived = posterior.traced_derived()
    shapes = live.space.shapes() | (derived.program.results if derived else {})
    earlier = _earlier_traces(posterior)
    for name, keys in ("log_likelihood", ()), ("simulate", (key_shape(),)):
        function = getattr(live, name)
        retrace = functools.partial(checks.trace_checked, name, function, *keys, shapes, data)
        try:
            keep(name, retrace, earlier.get(name))
        except InputError:
            # Sampling does not need it. It may work for other arguments, or report its error then.
            guard(name)
        if isinstance(kept := getattr(result, name), Kept):
            earlier[name] = kept.traced
    guard("sample_prior")
    return result


def _earlier_traces(model: Model) -> dict[str, Traced]:
    """Traces to use again, while neither posterior nor code has changed. The caller adds to them."""
    methods = [getattr(f, "function", f) for n in FUNCTIONS if (f := getattr(model, n)) is not None]
    owner = getattr(methods[0], "__self__", None)
    ours = all(getattr(f, "__self__", None) is owner and reach.in_library(f) for f in methods)
    # Large data take longer to hash than their functions do to trace.
    if not (isinstance(owner, Model) and ours) or bytes_of(model.data) > _LARGEST_HASHED:
        return {}
    code = reach.contents(owner)
    state = fingerprint((model.traced_density(), model.traced_derived(), code))
    if _last.get(owner, ("",))[0] != state or not reach.is_whole(code):
        _last[owner] = state, {}
    return _last[owner][1]
