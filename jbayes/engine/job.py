"""A model, a sampler and data, checked and traced: everything that is fixed during a run."""

import copy
import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jbayes.engine import store
from jbayes.engine.chains import Chains
from jbayes.engine.chunk import Kernel
from jbayes.engine.layout import Layout, on_cpu, workers
from jbayes.engine.plan import Plan, key_data
from jbayes.engine.run import Run, Snapshot
from jbayes.engine.starts import Init, Starts, find_starts, has_usable_gradient
from jbayes.engine.survey import LARGEST_CLIMB, SCOUTS, Survey
from jbayes.engine.workers import Workers
from jbayes.errors import InputError, known_names
from jbayes.model.checks import trace_checked
from jbayes.model.data import cast
from jbayes.model.indices import out_of_bounds
from jbayes.model.labels import check_labels
from jbayes.model.model import Model
from jbayes.model.target import Target
from jbayes.numerics import bits
from jbayes.numerics.programs import precision
from jbayes.numerics.records import Tree
from jbayes.numerics.tracing import Traced, fingerprint, key_shape
from jbayes.results.draws import Draws
from jbayes.samplers.hmc import HMC
from jbayes.samplers.protocol import Clock, Guess, Sampler
from jbayes.samplers.random_walk import AdaptiveMetropolis

_BUFFER_BYTES = {"cpu": 2**20, "accelerator": 2**26}
_SMOOTH, _NO_GRADIENT = "the density is smooth", "the density has no usable gradient"
_MOST_DEFAULT_CHAINS = 1024


@dataclass(frozen=True)
class Job:
    model: Model
    # Its target holds the first data set; `data` holds them all, on a leading axis.
    kernel: Kernel
    data: Tree
    # One chain's stored quantities.
    shapes: dict[str, Any]
    devices: list[Any]
    dtype: Any
    # Why the sampler was chosen, if the user left that to us.
    reason: str
    # How many tiles may run at once. It shapes the layout, and so the draws.
    workers: int

    @staticmethod
    def prepare(
        models: Sequence[Model], sampler: Any, keep: Any, devices: list[Any], dtype: Any
    ) -> "Job":
        """The first model gives the code, and each gives a data set."""
        model = models[0]
        if not isinstance(model, Model):
            raise InputError(f"model must be a jb.Model, not {type(model).__name__}.")
        sampler, reason = _chosen(model, sampler)
        data = cast(_stacked(models), dtype)
        if len(models) > 1:
            # Stacking may have widened a type, as when one data set holds 1 and another 1.5.
            model = copy.copy(model)
            model.data = jax.tree.map(lambda array: array[0, ...], data)
        with precision(dtype):
            target, derived = model.target(), model.traced_derived()
            prepared = _prepared(sampler, target, dtype)
            shapes = target.space.shapes() | (derived.program.results if derived else {})
            hidden = prepared.auxiliary(target)
            digest = _digest_of_foreign_code(prepared, target, dtype)
        check_labels({n: s.shape for n, s in (shapes | hidden).items()}, model.dims, model.coords)
        known_names("tail_index", model.tail_index, shapes | hidden)
        stored = _stored(keep, shapes if model.keep is None else model.keep, shapes | hidden)
        unstored = tuple(name for name in shapes if name not in stored)
        kernel = Kernel(prepared, target, derived, stored, unstored, 0, digest)
        kept = {name: (shapes | hidden)[name] for name in stored}
        return Job(model, kernel, data, kept, devices, np.dtype(dtype), reason, workers(devices))

    def start(self, plan: Plan, init: Any, keys: np.ndarray) -> tuple["Job", Run]:
        """A run at its first iteration, and the job: another, if the default sampler had to change."""
        target = self.kernel.target
        chains = plan.chains or _chains_in(init, target) or self._default_chains(len(keys))
        layout = Layout.choose(len(keys), chains, self._work(), self._on_cpu, self.workers)
        warmup = (plan.warmup or 100) * plan.keep_warmup
        store.require_room(self.shapes, layout, (plan.draws or 64) + warmup)
        team = self._workers(layout)
        if self.reason == _SMOOTH and not has_usable_gradient(
            Survey(team, True), target.space, keys
        ):
            return self.as_chosen(_NO_GRADIENT).start(plan, init, keys)
        starts = self._starts(team, init, keys)
        run = self._run(team, dataclasses.replace(plan, chains=chains), keys, starts.guess)
        run.start(starts)
        return self, run

    def scout(self, target: Target, init: Any, keys: np.ndarray) -> Starts:
        """Starts alone, for a target that differs from the job's."""
        team = self._workers(Layout(1, SCOUTS, SCOUTS, 1))
        return self._starts(team.with_kernel(self.kernel.replace(target=target)), init, keys)

    def as_chosen(self, reason: str) -> "Job":
        """The job with the default sampler that `reason` once led to."""
        if not (self.reason and reason == _NO_GRADIENT):
            return self
        kernel = self.kernel.replace(sampler=AdaptiveMetropolis().prepare(self.kernel.target))
        return dataclasses.replace(self, kernel=kernel, reason=reason)

    def resume(self, snapshot: Snapshot, draws: Draws, keys: np.ndarray) -> Run:
        layout = Layout(**snapshot.facts["layout"])
        guess = Guess.blank(self.kernel.target.size, layout.datasets)
        run = self._run(self._workers(layout), Plan(**snapshot.facts["plan"]), keys, guess)
        run.restore(snapshot, draws)
        return run

    def fingerprints(self) -> dict[str, str]:
        """What must be the same for a stored run to go on. Code is hashed, never stored."""
        kernel = self.kernel
        return model_fingerprints(kernel.target, kernel.derived, self.data) | {
            "sampler": str(kernel.sampler),
            "sampler's code or settings": fingerprint((kernel.sampler, kernel.digest)),
        }

    def init_fingerprint(self, init: Any, chains: int) -> str:
        with precision(self.dtype):
            given = Init.parse(init, self.model.init, self.kernel.target, chains)
        return fingerprint(given and (given.values, given.one_a_chain, init and given.function))

    @property
    def _on_cpu(self) -> bool:
        return on_cpu(self.devices)

    def _starts(self, team: Workers, init: Any, keys: np.ndarray) -> Starts:
        sampler, target = self.kernel.sampler, self.kernel.target
        if len(overruns := self._overruns()) == len(keys):
            raise InputError(overruns[0])
        with precision(self.dtype):
            given = Init.parse(init, self.model.init, target, team.layout.chains)
        needs_gradient = any(part.needs_gradient for part in sampler.parts())
        survey = Survey(team, needs_gradient or given is None) if sampler.parts() else None
        if survey and sampler.needs_gradient and not survey.has_gradient:
            raise InputError(
                f"{sampler} needs the gradient of log_density, which JAX cannot take "
                f"({survey.why_no_gradient}). Use jb.AdaptiveMetropolis()."
            )
        starts = find_starts(team, survey, given, bits.derive(keys, 0))
        if len(starts.failed) == len(keys):
            raise InputError(starts.failed[0] + self.model.faults_in_data())
        starts.failed |= overruns
        return starts

    def _overruns(self) -> dict[int, str]:
        """The data sets with an index that is out of bounds, which JAX would let pass."""
        kernel, found = self.kernel, dict[int, str]()
        parts = {
            "the sampler": kernel.sampler,
            "derived": kernel.derived,
            "log_density": kernel.target.density,
        }
        for label, part in parts.items() if self.model.checks_indices else ():
            for function in _traced_in(part):
                if function.program.arguments.children()[-1] == jax.tree.structure(self.data):
                    with precision(self.dtype):
                        found |= out_of_bounds(label, function, self.data)
        return found

    def _run(self, team: Workers, plan: Plan, keys: np.ndarray, guess: Guess) -> Run:
        model, space = self.model, self.model.space
        labels = Draws(
            values={},
            groups=np.zeros(0, int),
            continuous=tuple(name for name in space.names if name not in space.discrete),
            dims=model.dims,
            coords=model.coords,
            tail_index=model.tail_index,
        )
        return Run(
            Chains(team, bits.derive(keys, 1), self.kernel.sampler.tune(guess)), plan, labels
        )

    def _workers(self, layout: Layout) -> Workers:
        budget = _BUFFER_BYTES["cpu" if self._on_cpu else "accelerator"]
        kernel = self.kernel.replace(buffer_bytes=budget // min(layout.batch, 8))
        return Workers(kernel, self.data, layout, self.devices, self.dtype)

    def _work(self) -> int:
        """The size of the largest array that one chain's step makes."""
        kernel = self.kernel
        used = (kernel.sampler, kernel.target.density if kernel.sampler.parts() else None)
        return max([kernel.target.size, *(f.program.largest_array() for f in _traced_in(used))])

    def _default_chains(self, datasets: int) -> int:
        sampler, count = self.kernel.sampler, self.workers
        if datasets > 1:
            return min(16, sampler.width(self._work())) if sampler.parts() else 4
        if not self._on_cpu:
            return count * int(np.clip(2 ** int(np.log2(2**24 / self._work())), 32, 4096))
        width = sampler.width(self._work())
        if sampler.needs_gradient and self.kernel.target.size > LARGEST_CLIMB:
            # With no mode to start from, warm-up is long, and every chain pays for it.
            width = min(width, 8)
        return max(count, 2) * max(min(width, _MOST_DEFAULT_CHAINS // count), 1)


def _traced_in(tree: Tree) -> list[Traced]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Traced))
    return [leaf for leaf in leaves if isinstance(leaf, Traced)]


def _stacked(models: Sequence[Model]) -> Tree:
    first, structure = jax.tree.flatten_with_path(models[0].data)
    if len(models) == 1:
        return structure.unflatten([np.asarray(leaf)[None] for _, leaf in first])
    rows = []
    for index, model in enumerate(models):
        leaves, own = jax.tree.flatten(model.data)
        if own != structure:
            raise InputError(
                f"Data set {index} has other entries than the first: {own}, not {structure}."
            )
        for (path, like), leaf in zip(first, leaves, strict=True):
            if leaf.shape != like.shape:
                raise InputError(
                    f"data{jax.tree_util.keystr(path)} has the shape {leaf.shape} in data set {index} "
                    f"and {like.shape} in the first. Fit each size in its own call, or pad and mask."
                )
        rows.append(leaves)
    return structure.unflatten([np.stack(column) for column in zip(*rows, strict=True)])


def model_fingerprints(target: Target, derived: Traced | None, data: Tree) -> dict[str, str]:
    return {
        "parameters": "; ".join(f"{name}: {support}" for name, support in target.space.items()),
        "data": fingerprint([np.ravel(leaf) for leaf in jax.tree.leaves(data)]),
        "model's code": fingerprint((target.density, derived)),
    }


def dataset_keys(seed: int | list[int], datasets: int) -> np.ndarray:
    return bits.derive(key_data(seed), np.arange(datasets))


def _chosen(model: Model, sampler: Any) -> tuple[Sampler, str]:
    reason = ""
    if sampler is None and model.sampler is not None:
        sampler, reason = model.sampler, "it is the model's own"
    elif sampler is None:
        if model.log_density is None:
            raise InputError("A model with no log_density needs a jb.Gibbs sampler of exact draws.")
        sampler, reason = HMC(), _SMOOTH
    if not isinstance(sampler, Sampler):
        raise InputError(
            "sampler must be one such as jb.NUTS() or jb.AdaptiveMetropolis(), with its "
            f"parentheses, not {sampler!r}."
        )
    return sampler, reason


def _prepared(sampler: Sampler, target: Target, dtype: Any) -> Sampler:
    def as_array(leaf: Any) -> Any:
        if callable(leaf) or isinstance(leaf, str):
            raise InputError(
                f"{sampler} has the field {leaf!r}, which is no array. Declare it as jb.static()."
            )
        return leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)

    return cast(jax.tree.map(as_array, sampler.prepare(target)), dtype)


def _digest_of_foreign_code(sampler: Sampler, target: Target, dtype: Any) -> str:
    """A user's sampler may read globals, so its class alone must not find an old program."""
    if all(type(s).__module__.startswith("jbayes.") for s in (sampler, *sampler.parts())):
        return ""

    def sweep(key: Any, theta: Any, tuning: Tree, clock: Clock, target: Target) -> Tree:
        state, info = sampler.step(key, sampler.init(key, theta, target), target, tuning, clock)
        return sampler.emit(key, state, target), info

    tuning = cast(jax.tree.map(lambda x: x[0, ...], sampler.tune(Guess.blank(target.size))), dtype)
    theta, clock = np.zeros((target.size, 2), dtype), Clock(np.int32(0), np.zeros((), dtype))
    return fingerprint(
        trace_checked(str(sampler), sweep, key_shape(), theta, tuning, clock, target)
    )


def _stored(keep: Any, default: Iterable[str], known: dict[str, Any]) -> tuple[str, ...]:
    if keep is not None and not isinstance(keep, Iterable):
        raise InputError(f'keep must be a list of names, such as ["sigma"], not {keep!r}.')
    names = list(default if keep is None else [keep] if isinstance(keep, str) else keep)
    known_names("keep", names, known)
    return tuple(name for name in known if name in names)


def _chains_in(init: Any, target: Target) -> int | None:
    """The chain count that an init with one value a chain implies."""
    for name, value in init.items() if isinstance(init, dict) else ():
        if name in target.space.names and np.ndim(value) > len(target.space[name].shape):
            return len(value)
    return None
