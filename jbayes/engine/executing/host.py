"""A job's programs in NumPy, for a sampler whose whole run takes less time than compiling it.

They replace those of `chunk.py`, so the schedule, the recording and the verdict are unchanged. All
chains of all data sets lie on the last axis of one array, and each is called a lane.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol, Self, runtime_checkable

import jax
import numpy as np

from jbayes.engine.executing.chunk import Carry, Counts, Order, Output, ReadOnly, Records, Watch
from jbayes.engine.executing.programs import Programs
from jbayes.numerics.devices import Device
from jbayes.numerics.programs import shapes_of, to_host
from jbayes.numerics.records import Tree

# The iterations whose variates one generator draws, so that where a call ends changes no draw.
_BLOCK = 64


class HostSweeps(Protocol):
    """A kernel for given data. A state is (size, lane): the parameters on their natural scale."""

    def start(self, generator: np.random.Generator) -> np.ndarray: ...

    def variates(self, generator: np.random.Generator, iterations: int) -> np.ndarray:
        """All random numbers of so many iterations, as (kind, iteration, lane)."""

    def run(self, state: np.ndarray, variates: np.ndarray) -> np.ndarray:
        """The state after each iteration, as (iteration, size, lane)."""


@runtime_checkable
class RunsOnHost(Protocol):
    """A sampler of exact draws that has a NumPy kernel too."""

    def host_sweeps(self, data: Tree, chains: int) -> HostSweeps:
        """`data` has a leading axis of data sets, each of which gets `chains` adjacent lanes."""


class HostPrograms(Programs):
    """For a layout with one tile and one batch, and a job that stores only its parameters."""

    working_bytes = 0
    _block: tuple[int, np.ndarray] | None = None

    def start(self, device: Device) -> Callable[..., Carry]:  # type: ignore[override]
        def start(kernel: Any, data: Any, shared: None, own: tuple[np.ndarray, Any]) -> Carry:
            return Carry(self._by_dataset(self._sweeps.start(_generator(own[0], 0))), {})

        return start

    def advance(self, device: Device) -> Self:  # type: ignore[override]
        return self

    @functools.cached_property
    def carry(self) -> Carry:
        shape = self.layout.batch, self.kernel.target.size, self.layout.chains
        return Carry(jax.ShapeDtypeStruct(shape, float), {})

    @functools.cached_property
    def output(self) -> Output:
        size, lanes = self.kernel.target.size, self.layout.batch * self.layout.chains
        records = max(4 * self.layout.buffer_bytes // (8 * size * lanes), 1)
        return shapes_of(self._output(np.empty((records, size, lanes)), slice(None)))

    @functools.cached_property
    def _sweeps(self) -> HostSweeps:
        return self.kernel.sampler.host_sweeps(self.job.data, self.layout.chains)  # type: ignore[attr-defined]

    def __call__(
        self, kernel: Any, order: Order, rows: np.ndarray, fixed: ReadOnly, carry: Carry
    ) -> tuple[Carry, Output]:
        """As `chunk.advance`. Every lane is run, and only those of `rows` keep the result."""
        before, keys = to_host((carry.state, fixed.key))
        state = np.moveaxis(before, 0, -2).reshape(before.shape[1], -1)
        iteration, stride = int(order.iteration), int(order.stride)
        wanted = iteration + int(order.lead) + stride - 1
        records, count = np.empty((int(order.records), *state.shape)), 0
        end = wanted + (len(records) - 1) * stride + 1
        while iteration < end:
            number, first = divmod(iteration, _BLOCK)
            variates = self._variates(keys, number)[:, first : first + end - iteration]
            states = self._sweeps.run(state, variates)
            kept = states[wanted + count * stride - iteration :: stride]
            records[count : count + len(kept)] = kept
            state, count, iteration = states[-1], count + len(kept), iteration + len(states)
        chosen: Any = rows[rows < self.layout.batch]
        chosen = slice(None) if np.array_equal(chosen, np.arange(len(before))) else chosen
        after = before.copy()
        after[chosen] = self._by_dataset(state)[chosen]
        return Carry(after, {}), self._output(records, chosen)

    def _variates(self, keys: np.ndarray, number: int) -> np.ndarray:
        if self._block is None or self._block[0] != number:
            self._block = number, self._sweeps.variates(_generator(keys, number), _BLOCK)
        return self._block[1]

    def _output(self, records: np.ndarray, chosen: Any) -> Output:
        flat, space = self._by_dataset(records)[chosen], self.kernel.target.space
        values = {
            name: flat[:, :, at].reshape(*flat.shape[:2], *space[name].shape, -1)
            for name, at in space.slices().items()
        }
        counts = Counts(np.zeros((len(flat), 0, self.layout.chains)), ())
        return Output(counts, Records(values, {}), Watch(flat, None, ()))

    def _by_dataset(self, array: np.ndarray) -> np.ndarray:
        """(..., lane) as (data set, ..., chain)."""
        return np.moveaxis(array.reshape(*array.shape[:-1], -1, self.layout.chains), -2, 0)


def _generator(keys: np.ndarray, number: int) -> np.random.Generator:
    """The first data set's key seeds the whole batch."""
    return np.random.Generator(np.random.SFC64([*keys[0].tolist(), number]))
