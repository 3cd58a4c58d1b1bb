"""A model, a sampler and data sets of one shape, checked and traced: all that is fixed in a run."""

import copy
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from jbayes.engine.datasets import split_data
from jbayes.engine.executing.chunk import Kernel, OwnData
from jbayes.engine.starting.given import GivenInit, Init
from jbayes.errors import InputError, known_names
from jbayes.model.centring import Affine
from jbayes.model.checks import trace_checked
from jbayes.model.data import cast
from jbayes.model.indices import out_of_bounds
from jbayes.model.kept import is_built_in
from jbayes.model.labels import check_labels
from jbayes.model.model import FUNCTIONS, Model, require_model
from jbayes.model.target import Target
from jbayes.numerics.devices import Device, able_to, default_dtype, host_device, worker_count
from jbayes.numerics.programs import precision
from jbayes.numerics.records import Tree
from jbayes.numerics.tracing import fingerprint, key_shape, traced_in
from jbayes.samplers.entrywise import Entrywise
from jbayes.samplers.gibbs import Gibbs
from jbayes.samplers.hmc import HMC
from jbayes.samplers.protocol import Clock, Combinator, Cost, Guess, Sampler
from jbayes.samplers.random_walk import AdaptiveMetropolis

# Why a sampler was chosen, and how the printed fit puts it. Format 1 stored these very words.
REASONS = {
    "given": "",
    "own": "it is the model's own",
    "smooth": "the density is smooth",
    "integers": "the model has integer parameters",
    "no gradient": "the density has no usable gradient",
}


@dataclass(frozen=True)
class Job:
    # The first model gives the code, and each gives a data set.
    models: Sequence[Model]
    # Its target holds the first data set.
    kernel: Kernel
    # The arrays that all data sets share, with `OwnData` in the places of the others; and those,
    # with a leading axis of data sets.
    shared_data: Tree
    own_data: list[np.ndarray]
    # One chain's stored quantities.
    shapes: dict[str, Any]
    devices: list[Device]
    dtype: np.dtype
    # A key of `REASONS`.
    choice: str
    # How many threads run at once. It shapes the layout, and so the draws.
    workers: int
    # Whether it is part of a run of many data sets, though it may hold only one of them.
    many: bool

    # The sampler before it was prepared.
    sampler: Sampler
    # If `models` were centred for float32: the models as given, and for each the map back to its
    # scale.
    originals: Sequence[Model] = ()
    back: Sequence[Mapping[str, Affine]] = ()
    # The number of data sets to choose the layout for, if not the number in `models`.
    planned_for: int = 0
    # Whether it runs in NumPy, as `executing/host.py` allows.
    on_host: bool = False

    @staticmethod
    def prepare(
        models: Sequence[Model],
        sampler: Sampler | None,
        keep: Sequence[str] | None,
        devices: list[Device],
        dtype: DTypeLike | None,
        many: bool = False,
        may_centre: bool = True,
        judge: Sequence[str] | None = None,
    ) -> "Job":
        require_model(models[0])
        dtype = np.dtype(dtype or default_dtype(devices[0]))
        if able_to(dtype, devices[0]) != devices[0]:
            raise InputError(f'A TPU has no {dtype}. Leave dtype out, or pass device="cpu".')
        sampler, choice = _chosen(models[0], sampler)
        originals, centred = models, []
        if dtype == np.float32 and may_centre and _has_no_user_code(models[0], sampler):
            centred = [found for each in models if (found := each.centred())]
            models = [each.model for each in centred] or models
        model, back = copy.copy(models[0]), [each.back for each in centred]
        shared, own = cast(split_data([each.data for each in models]), dtype)
        if own:
            # Stacking may have widened a type, as when one data set holds 1 and another 1.5.
            model.data = OwnData.filled(shared, [array[0, ...] for array in own])
        with precision(dtype):
            target, derived = model.target(), model.traced_derived()
            prepared = _prepared(sampler, target, dtype)
            shapes = target.space.shapes() | (derived.program.results if derived else {})
            hidden = prepared.auxiliary(target) if isinstance(prepared, Combinator) else {}
            digest = _digest_of_user_code(prepared, target, dtype)
        check_labels({n: s.shape for n, s in (shapes | hidden).items()}, model.dims, model.coords)
        known_names("tail_index", model.tail_index, shapes | hidden)
        stored = _stored(keep, shapes if model.keep is None else model.keep, shapes | hidden)
        # Running summaries cannot be mapped back through a matrix.
        mixed = [name for name, way in (back[0] if back else {}).items() if np.ndim(way.scale) == 2]
        # Nor can they be centred on a circular mean.
        needed = (*stored, *mixed, *target.space.circular)
        stored = tuple(name for name in shapes | hidden if name in needed)
        known_names("judge", judge or (), [*shapes, *(n for n in hidden if n in stored)])
        judged = tuple(name for name in judge or () if name not in target.space.names)
        unstored = tuple(name for name in shapes if name not in stored)
        kernel = Kernel(
            prepared, target, derived, stored, unstored, digest, judged, not (many or unstored)
        )
        kept = {name: (shapes | hidden)[name] for name in stored}
        where = devices, dtype, choice, worker_count(devices, many), many
        return Job(models, kernel, shared, own, kept, *where, sampler, originals, back)

    @functools.cached_property
    def uncentred(self) -> "Job":
        return self._again(self.originals, self.devices, self.dtype) if self.back else self

    @functools.cached_property
    def in_float64(self) -> "Job":
        return self._again(self.models, [host_device()], np.float64)

    def _again(self, models: Sequence[Model], devices: list[Device], dtype: DTypeLike) -> "Job":
        job = Job.prepare(
            models,
            self.sampler,
            self.kernel.stored,
            devices,
            dtype,
            self.many,
            False,
            self.kernel.judged,
        )
        return dataclasses.replace(job, choice=self.choice, workers=self.workers)

    @property
    def model(self) -> Model:
        return self.models[0]

    @functools.cached_property
    def data(self) -> Tree:
        """All data with a leading axis of data sets. Shared arrays are views that take no memory."""
        count = len(self.models)
        shared = jax.tree.map(lambda x: np.broadcast_to(x, (count, *x.shape)), self.shared_data)
        return OwnData.filled(shared, self.own_data)

    @property
    def watched_shapes(self) -> dict[str, Any]:
        kernel = self.kernel
        derived = kernel.derived.program.results if kernel.derived else {}
        known = kernel.target.space.shapes() | derived | self.shapes
        return {name: known[name] for name in kernel.watched}

    @functools.cached_property
    def cost(self) -> Cost:
        cost = self.kernel.sampler.cost(self.kernel.target)
        return cost._replace(work=max(cost.work, self.kernel.target.size, 1))

    def as_stored(self, stored: Mapping[str, Any]) -> "Job":
        """The job for these models as they were defined by the release that stored a run."""
        given = self.originals or self.models
        if self.choice != "own" or (first := given[0].as_stored(stored)) is given[0]:
            return self
        models, derived = [first, *(m.as_stored(stored) for m in given[1:])], first.traced_derived()
        known = {*first.params, *(derived.program.results if derived else ())}
        keep, where = [n for n in self.kernel.stored if n in known], (self.devices, self.dtype)
        job = Job.prepare(
            models, None, keep, *where, self.many, bool(self.back), self.kernel.judged
        )
        return dataclasses.replace(job, workers=self.workers)

    def as_chosen(self, choice: str) -> "Job":
        """The job with the default sampler that `choice` leads to."""
        if (self.choice, choice) != ("smooth", "no gradient"):
            return self
        sampler = AdaptiveMetropolis()
        kernel = self.kernel.replace(sampler=sampler.prepare(self.kernel.target))
        return dataclasses.replace(self, kernel=kernel, choice=choice, sampler=sampler)

    def parse_init(self, init: GivenInit, chains: int) -> Init | None:
        if self.on_host:
            return None
        with precision(self.dtype):
            return Init.parse(init, self.model.init, self.kernel.target, chains)

    def init_fingerprint(self, init: GivenInit, chains: int) -> str:
        given = self.parse_init(init, chains)
        return fingerprint(given and (given.values, given.one_a_chain, init and given.function))

    def overruns(self) -> dict[int, str]:
        """The data sets with an index that is out of bounds, which JAX would let pass."""
        kernel, found = self.kernel, dict[int, str]()
        parts = {
            "the sampler": kernel.sampler,
            "derived": kernel.derived,
            "log_density": kernel.target.density,
        }
        for label, part in parts.items() if self.model.checks_indices else ():
            for function in traced_in(part):
                if function.program.arguments.children()[-1] == jax.tree.structure(self.data):
                    with precision(self.dtype):
                        found |= out_of_bounds(label, function, self.data)
        return found


def _chosen(model: Model, sampler: Any) -> tuple[Sampler, str]:
    choice = "given"
    if sampler is None and model.sampler is not None:
        sampler, choice = model.sampler, "own"
    elif sampler is None:
        if model.log_density is None:
            raise InputError("A model with no log_density needs a jb.Gibbs sampler of exact draws.")
        sampler, choice = HMC(), "smooth"
        if integers := tuple(model.space.discrete):
            others = tuple(name for name in model.space.names if name not in integers)
            blocks = [(integers, Entrywise()), (others, sampler)]
            sampler, choice = Gibbs([block for block in blocks if block[0]]), "integers"
    if not isinstance(sampler, Sampler):
        raise InputError(
            "sampler must be one such as jb.NUTS() or jb.AdaptiveMetropolis(), with its "
            f"parentheses, not {sampler!r}."
            + f" For so many draws a chain, write draws={sampler}."
            * isinstance(sampler, int)
        )
    return sampler, choice


def _has_no_user_code(model: Model, sampler: Sampler) -> bool:
    """Only then may the model be centred: a user's function or covariance is for the original scale."""
    parts = [*(getattr(model, name) for name in FUNCTIONS), *jax.tree.leaves(sampler)]
    functions_are_ours = all(
        part is None or (callable(part) and is_built_in(part)) for part in parts
    )
    return functions_are_ours and not _has_user_class(sampler)


def _has_user_class(sampler: Sampler) -> bool:
    return not all(type(part).__module__.startswith("jbayes.") for part in _samplers_in(sampler))


def _prepared(sampler: Sampler, target: Target, dtype: DTypeLike) -> Sampler:
    def as_array(leaf: Any) -> Any:
        if callable(leaf) or isinstance(leaf, str):
            raise InputError(
                f"{sampler} has the field {leaf!r}, which is no array. Declare it as jb.static()."
            )
        return leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)

    return cast(jax.tree.map(as_array, sampler.prepare(target)), dtype)


def _digest_of_user_code(sampler: Sampler, target: Target, dtype: DTypeLike) -> str:
    """A user's sampler may read globals, so its compiled program is cached by its trace, not its class."""
    if not _has_user_class(sampler):
        return ""

    def sweep(key: Any, theta: Any, tuning: Tree, clock: Clock, target: Target) -> Tree:
        state, info = sampler.step(key, sampler.init(key, theta, target), target, tuning, clock)
        return sampler.emit(key, state, target), info

    tuning = sampler.adaptation().initial(Guess.blank(target.size))
    tuning = cast(jax.tree.map(lambda x: np.asarray(x)[0, ...], tuning), dtype)
    theta, clock = np.zeros((target.size, 2), dtype), Clock(np.int32(0), np.zeros((), dtype))
    return fingerprint(
        trace_checked(str(sampler), sweep, key_shape(), theta, tuning, clock, target)
    )


def _samplers_in(sampler: Sampler) -> list[Sampler]:
    def is_inner(node: Any) -> bool:
        return isinstance(node, Sampler) and node is not sampler

    inner = filter(is_inner, jax.tree.leaves(sampler, is_inner))
    return [sampler, *(found for part in inner for found in _samplers_in(part))]


def _stored(keep: Any, default: Iterable[str], known: dict[str, Any]) -> tuple[str, ...]:
    if keep is not None and not isinstance(keep, Iterable):
        raise InputError(f'keep must be a list of names, such as ["sigma"], not {keep!r}.')
    names = list(default if keep is None else [keep] if isinstance(keep, str) else keep)
    known_names("keep", names, known)
    return tuple(name for name in known if name in names)
