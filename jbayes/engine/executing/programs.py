"""A job's compiled programs for one layout, and the arrays that they read on each device."""

import functools
import math
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from jbayes.engine.executing import chunk
from jbayes.engine.executing.chunk import Carry, Kernel, Order, ReadOnly
from jbayes.engine.executing.density_checks import as_point, lanes_disagree
from jbayes.model.data import cast
from jbayes.numerics.devices import Device
from jbayes.numerics.programs import Compiled, bytes_of, compiled, precision, shapes_of
from jbayes.numerics.records import Tree
from jbayes.samplers.protocol import Guess, Sampler
from jbayes.samplers.straightening.sampler import Straightened

if TYPE_CHECKING:
    from jbayes.engine.executing.layout import Layout
    from jbayes.engine.job import Job

_WATCH_BYTES = 2**28


class Resident:
    """Puts each array on each device once, however many batches and programs read it."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype, self._lock = dtype, threading.Lock()
        self._held: dict[tuple[int, Any], tuple[Any, Any]] = {}

    def on(self, device: Device, tree: Tree) -> Tree:
        leaves, structure = jax.tree.flatten(tree)
        with self._lock, precision(self._dtype):
            new = list({id(x): x for x in leaves if (id(x), device) not in self._held}.values())
            for leaf, there in zip(new, jax.device_put(new, device) if new else (), strict=True):
                self._held[id(leaf), device] = leaf, there
        return structure.unflatten([self._held[id(leaf), device][1] for leaf in leaves])


class Programs:
    """Compiled from shapes alone, so that a run can be planned before anything is on a device."""

    def __init__(
        self, job: "Job", layout: "Layout", in_lanes: bool, aid: Sampler | None = None
    ) -> None:
        """`aid` wraps the job's sampler, and runs in its place."""
        self.job, self.layout, self.in_lanes, self.aid = job, layout, in_lanes, aid
        target = job.kernel.target.replace(data=job.shared_data, in_lanes=in_lanes)
        self.kernel: Kernel = job.kernel.replace(target=target, sampler=aid or job.kernel.sampler)
        self.own_data = [self._batched(leaf[0]) for leaf in job.own_data]
        self._keys = self._batched(np.zeros(2, np.uint32))
        # The check of lanes needs no aid, and so is compiled once.
        self.unaided: Kernel = job.kernel.replace(target=target)
        self._advance: dict[Any, Compiled] = {}
        self._check: dict[Any, Compiled] = {}

    def with_aid(self, aid: Sampler | None) -> "Programs":
        return Programs(self.job, self.layout, self.in_lanes, aid)

    def over_batch(
        self,
        function: Callable[..., Tree],
        kernel: Kernel,
        device: Device,
        shared: Tree,
        *own: Tree,
    ) -> Compiled:
        """`function(kernel, shared, *own)` for each data set; `own` has a leading axis of them.

        The program takes the kernel, the data sets' own data, `shared` and `own`.
        """
        return compiled(
            _over_batch,
            (kernel, self.own_data, shared, own),
            device=device,
            dtype=self.job.dtype,
            one=function,
            together=self.layout.together,
        )

    def start(self, device: Device) -> Compiled:
        theta = np.zeros((self.kernel.target.size, self.layout.width), self.job.dtype)
        return self.over_batch(
            chunk.start, self.kernel, device, None, self._keys, self._batched(theta)
        )

    def advance(self, device: Device) -> Compiled:
        if device not in self._advance:
            order = as_arrays(Order(0, 0, 0, 0, 0, 0.0, 0), self.job.dtype)
            fixed = ReadOnly(self.own_data, self._keys, self.tuning)
            self._advance[device] = compiled(
                chunk.advance,
                (self.kernel, order, np.zeros(self.layout.per_call, np.int32), fixed, self.carry),
                device=device,
                dtype=self.job.dtype,
                donates_last=True,
                layout=self.layout,
            )
        return self._advance[device]

    @property
    def needs_lane_check(self) -> bool:
        return self.in_lanes and self.layout.width > 1 and self.job.cost.uses != "nothing"

    def check_lanes(self, device: Device) -> Compiled:
        if device not in self._check:
            point = as_point(self.carry.state)
            self._check[device] = self.over_batch(lanes_disagree, self.unaided, device, None, point)
        return self._check[device]

    @functools.cached_property
    def carry(self) -> Carry:
        """The shapes of one tile's `Carry`."""
        if isinstance(self.aid, Straightened):
            plain = self.with_aid(None).carry
            return plain._replace(state=self.aid.state_around(plain.state))
        return shapes_of(self.start(self.job.devices[0]).results)

    @functools.cached_property
    def output(self) -> chunk.Output:
        """The shapes of one call's `Output`."""
        return shapes_of(self.advance(self.job.devices[0]).results[1])

    @functools.cached_property
    def tuning(self) -> Tree:
        """The shapes of a batch's tuning."""
        one = self.initial_tuning(Guess.blank(self.kernel.target.size))
        return jax.tree.map(lambda x: self._batched(x[0, ...]), one)

    @functools.cached_property
    def watched_bytes(self) -> int:
        """The size of one record of warm-up, for all chains of a data set."""
        watch = self.output.watch
        return bytes_of(watch) * self.layout.tiles // math.prod(watch.parameters.shape[:2])

    @functools.cached_property
    def watched_records(self) -> int:
        """Enough records of a window to learn a covariance from, within a bounded memory."""
        size = self.kernel.target.size
        points = max(512 if self.job.many else 2048, 30 * size) if size <= 128 else 768
        return min(
            max(points // self.layout.chains, 24), max(_WATCH_BYTES // self.watched_bytes, 12)
        )

    def initial_tuning(self, guess: Guess) -> Tree:
        tuning = self.kernel.sampler.adaptation().initial(guess)
        return cast(jax.tree.map(np.asarray, tuning), self.job.dtype)

    def _batched(self, array: Any) -> Any:
        return jax.ShapeDtypeStruct((self.layout.batch, *array.shape), array.dtype)


def as_arrays(order: Order, dtype: DTypeLike) -> Order:
    return Order._make(
        np.asarray(x, dtype if name == "gain" else np.int32) for name, x in order._asdict().items()
    )


def _over_batch(
    kernel: Kernel, data: Tree, shared: Tree, own: Tree, *, one: Callable[..., Tree], together: int
) -> Tree:
    def run(each: Tree) -> Tree:
        return one(kernel.given(each[0]), shared, *each[1])

    count = len(jax.tree.leaves(own)[0])
    if count == 1:
        return jax.tree.map(lambda x: x[None], run(jax.tree.map(lambda x: x[0], (data, own))))
    if count == together:
        return jax.vmap(run)((data, own))
    return jax.lax.map(run, (data, own), batch_size=together if together > 1 else None)
