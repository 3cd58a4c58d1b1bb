"""The chains of one batch of data sets. Their state stays on its device from call to call."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jbayes.engine.executing.chunk import Carry, Kernel, Order, Output, ReadOnly
from jbayes.engine.executing.density_checks import as_point
from jbayes.engine.executing.layout import padded
from jbayes.engine.executing.programs import Programs, Resident, as_arrays
from jbayes.model.data import cast
from jbayes.numerics import bits
from jbayes.numerics.arrays import Workspace
from jbayes.numerics.devices import Device
from jbayes.numerics.programs import Compiled, precision, to_host
from jbayes.numerics.records import Tree
from jbayes.numerics.threads import in_parallel
from jbayes.samplers.protocol import Adaptation
from jbayes.samplers.step_size import without_own_steps


class Piece(NamedTuple):
    """The data sets, chains and iterations that the first records of an `Output` belong to."""

    # Positions among the rows that `advance` was given.
    datasets: slice
    chains: slice
    # The iterations that had been run at each record.
    iterations: np.ndarray


# Stores a call's output. It returns a function for the part of that which must wait for the device.
Sink = Callable[[Piece, Output], Callable[[], None]]


class Chains:
    """`carries`, one for each tile, and `tuning` have the batch's rows on their first axis."""

    carries: list[Carry]
    tuning: Tree

    def __init__(self, programs: Programs, rows: np.ndarray, keys: np.ndarray) -> None:
        """`rows` are the job's data sets that make up the batch, and `keys` has one for each."""
        self.programs, self.layout, self._dtype = programs, programs.layout, programs.job.dtype
        self.rows, self.keys = (padded(x, 0, self.layout.batch) for x in (rows, keys))
        # Each tile of a data set has its own keys: one to start with and one to go on with.
        purposes = np.arange(2 * self.layout.tiles).reshape(-1, 2, 1)
        self._tile_keys = bits.derive(bits.derive(self.keys, 1), purposes)
        self._waiting: dict[int, tuple[Callable[[], None], int]] = {}
        # By tile: iterations that are known to have ended, summed over groups of data sets.
        self._finished = np.zeros(self.layout.tiles)
        self.devices: list[Device] = []
        self.workspace = Workspace.beside(programs.job.devices[0], self._dtype)

    @property
    def size(self) -> int:
        return self.programs.kernel.target.size

    @property
    def adaptation(self) -> Adaptation:
        return self.programs.kernel.sampler.adaptation()

    def move_to(self, devices: list[Device], resident: Resident) -> None:
        """From now on, run there. The state follows at its next use."""
        self.devices, self._resident = devices, resident
        self.workspace = Workspace.beside(devices[0], self._dtype)
        self._data = [leaf[self.rows] for leaf in self.programs.job.own_data]
        self._own, self._fixed = Resident(self._dtype), dict[int, tuple[Kernel, ReadOnly]]()

    def with_programs(self, programs: Programs) -> "Chains":
        """Chains for the same data sets, in the same place, that have yet to start."""
        other = Chains(programs, self.rows, self.keys)
        if self.devices:
            other.move_to(self.devices, self._resident)
        return other

    def leave_devices(self) -> None:
        if self.devices and hasattr(self, "carries"):
            self.carries, self.tuning = self.on_host()
        for name in ("_resident", "_own", "_data", "_fixed"):
            vars(self).pop(name, None)
        self.devices = []

    def on_host(self) -> tuple[list[Carry], Tree]:
        """A copy of the state and the tuning."""
        self.wait()
        return jax.tree.map(np.array, (self.carries, self.tuning))

    def over_batch(
        self, function: Callable[..., Tree], kernel: Kernel, shared: Tree, *like: Tree
    ) -> Callable[..., Tree]:
        """`function(kernel, shared, *own)` for each row, from and to NumPy arrays."""
        launch = self.launcher(function, kernel, shared, *like)
        return lambda *own: to_host(launch(*cast(own, self._dtype)))

    def launcher(
        self, function: Callable[..., Tree], kernel: Kernel, shared: Tree, *like: Tree
    ) -> Callable[..., Tree]:
        """Like `over_batch`, for arrays of the run's precision. It does not wait for the results."""
        device = self.devices[0]
        program = self.programs.over_batch(
            function, kernel, device, shared, *cast(like, self._dtype)
        )
        # A search calls it many times, so what does not change is flattened once.
        held = functools.cache(lambda: jax.tree.leaves((*self._held(kernel, device), shared)))
        return lambda *own: program(held(), own)

    def on_device(self, tree: Tree) -> Tree:
        return self._own.on(self.devices[0], tree)

    def start(self, theta: np.ndarray, tuning: Tree) -> None:
        def start_tile(tile: int) -> Carry:
            device, own = (
                self._device(tile),
                (self._tile_keys[tile, 0], self.layout.cut(theta, tile)),
            )
            return self._call(self.programs.start(device), self.programs.kernel, device, None, own)

        self.carries = list(map(start_tile, range(self.layout.tiles)))
        self.set_tuning(tuning)

    def start_from(self, state: Tree, tuning: Tree) -> None:
        """From a state on the host, with all chains on its last axis."""
        moments = jax.tree.map(
            lambda x: np.zeros((*x.shape[:-1], self.layout.chains), x.dtype),
            self.programs.carry.moments,
        )
        self.set_carry(Carry(state, moments))
        self.set_tuning(tuning)

    def set_carry(self, carry: Carry) -> None:
        self.carries = [
            jax.tree.map(lambda x, t=tile: self.layout.cut(x, t).copy(), carry)
            for tile in range(self.layout.tiles)
        ]

    def set_tuning(self, tuning: Tree) -> None:
        self.tuning, self._fixed = cast(tuning, self._dtype), {}

    def states(self) -> list[Tree]:
        return [carry.state for carry in self.carries]

    def first_states(self, count: int) -> Tree:
        """A copy on the host of the first `count` chains' state."""
        self.wait()
        tiles, first = self.states()[: -(-count // self.layout.width)], (..., slice(count))
        tiles = jax.tree.map(lambda x: np.array(self.workspace.part(x, first)), tiles)
        return jax.tree.map(lambda *each: np.concatenate(each, axis=-1)[first], *tiles)

    def states_ahead(
        self, rows: np.ndarray, count: int, turns: int, iteration: int, stride: int
    ) -> Tree:
        """`first_states` at `turns` times, `stride` iterations apart. Only a copy of the chains moves."""
        found, ahead = [self.first_states(count)], self.copy() if turns > 1 else self
        for turn in range(turns - 1):
            order = Order(iteration + turn * stride, 1, stride, 0, 0, 0.0, 0)
            ahead.advance(rows, order, lambda *_: lambda: None, watching=False)
            found.append(ahead.first_states(count))
        return jax.tree.map(lambda *each: np.concatenate(each, axis=-1), *found)

    def set_states(self, states: list[Tree]) -> None:
        self.carries = [c._replace(state=s) for c, s in zip(self.carries, states, strict=True)]

    def reset_own_steps(self) -> None:
        # NumPy's results may be views of arrays that the next call overwrites.
        self.set_states(self.workspace.own(self.workspace.run(without_own_steps, self.states())))

    def advance(self, rows: np.ndarray, order: Order, sink: Sink, watching: bool) -> None:
        """Run `order`, in as many calls as it takes. On an accelerator the last may still be running."""
        layout, output = self.layout, self.programs.output
        buffers = jax.tree.leaves((output.records, output.watch if watching else None))
        capacity = min((buffer.shape[1] for buffer in buffers), default=min(order.records, 4096))

        def advance_tile(tile: int) -> None:
            program, (kernel, fixed) = (
                self.programs.advance(self._device(tile)),
                self._read_by(tile),
            )
            carry = self._put(self.carries[tile], tile)
            for first in range(0, len(rows), layout.per_call):
                own = rows[first : first + layout.per_call]
                chosen = np.full(layout.per_call, layout.batch, np.int32)
                chosen[: len(own)] = own
                for done in range(0, order.records, capacity):
                    part = _part_of(order, done, min(capacity, order.records - done))
                    carry, output = program(
                        kernel, as_arrays(part, self._dtype), chosen, fixed, carry
                    )
                    self.carries[tile] = carry
                    ends = part.lead + part.stride * np.arange(1, part.records + 1)
                    where = slice(first, first + len(own)), layout.chains_of(tile)
                    later = sink(Piece(*where, part.iteration + ends), output)
                    self._finish(tile)
                    self._waiting[tile] = later, ends[-1] * self.groups(len(own))
                    if self.workspace.device is None:
                        self._finish(tile)

        self._each_tile(advance_tile)

    def lanes_disagree(self, rows: np.ndarray) -> bool:
        """Whether lanes and the plain density differ where any chain of these rows now is."""

        def launched(tile: int) -> Any:
            device, state = self._device(tile), (as_point(self.carries[tile].state),)
            program = self.programs.check_lanes(device)
            return self._call(program, self.programs.unaided, device, None, state)

        tiles = range(self.layout.tiles if self.programs.needs_lane_check else 0)
        return any(np.asarray(found)[rows].any() for found in list(map(launched, tiles)))

    def wait(self) -> None:
        """Until every call has ended and its records are on the host."""
        for tile in list(self._waiting):
            self._finish(tile)

    def groups(self, rows: int) -> int:
        """The vectorised groups that so many rows make, to which time is proportional."""
        return -(-rows // self.layout.together)

    @property
    def finished(self) -> float:
        return float(self._finished.mean())

    def copy(self) -> "Chains":
        """Chains that can be moved without changing these."""
        other = copy.copy(self)
        other.carries, other._waiting = self.on_host()[0], {}
        return other

    def _finish(self, tile: int) -> None:
        if tile in self._waiting:
            later, iterations = self._waiting.pop(tile)
            later()
            self._finished[tile] += iterations

    def _each_tile(self, function: Callable[[int], Any]) -> list[Any]:
        return in_parallel(function, range(self.layout.tiles), self.programs.job.workers)

    def _device(self, tile: int) -> Any:
        return self.devices[tile % len(self.devices)]

    def _put(self, tree: Tree, tile: int) -> Tree:
        if self.workspace.device is None and len(self.devices) == 1:
            # A call takes NumPy arrays faster than `device_put` does.
            return tree
        with precision(self._dtype):
            return jax.device_put(tree, self._device(tile))

    def _read_by(self, tile: int) -> tuple[Kernel, ReadOnly]:
        if tile not in self._fixed:
            device = self._device(tile)
            fixed = self._put((self._tile_keys[tile, 1], self.tuning), tile)
            kernel = self._resident.on(device, self.programs.kernel)
            self._fixed[tile] = kernel, ReadOnly(self._own.on(device, self._data), *fixed)
        return self._fixed[tile]

    def _call(
        self, program: Compiled, kernel: Kernel, device: Device, shared: Tree, own: Tree
    ) -> Tree:
        return program(*self._held(kernel, device), shared, cast(own, self._dtype))

    def _held(self, kernel: Kernel, device: Device) -> tuple[Kernel, Tree]:
        return self._resident.on(device, kernel), self._own.on(device, self._data)


def _part_of(order: Order, done: int, records: int) -> Order:
    part = order._replace(records=records, accumulated=order.accumulated + done)
    if not done:
        return part
    return part._replace(iteration=order.iteration + order.lead + done * order.stride, lead=0)
