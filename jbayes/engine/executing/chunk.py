"""The compiled programs of a run: one starts a tile's chains, and one advances them.

A tile is the set of chains that one core or device runs. A record is an iteration whose values are
written out: a kept draw, or in warm-up a point to adapt from.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from jbayes.model.target import Target, each_chain
from jbayes.numerics import bits
from jbayes.numerics.programs import bytes_of
from jbayes.numerics.records import Array, Key, Record, Tree, Values, static
from jbayes.numerics.tracing import Traced
from jbayes.results.running import Moments
from jbayes.samplers.protocol import Clock, Sampler, log_density_of, rough_log_density_of

if TYPE_CHECKING:
    from jbayes.engine.executing.layout import Layout

# Warm-up monitors at most this many entries of each parameter.
_WATCHED = 128
_LONGEST_BUFFER = 4096


class Kernel(Record):
    """Everything that the programs compute with."""

    sampler: Sampler
    target: Target
    derived: Traced | None
    stored: tuple[str, ...] = static()
    unstored: tuple[str, ...] = static()
    # A hash of a user's own sampler, whose code may change between runs.
    digest: str = static(default="")
    # The derived quantities that the verdict is to rest on, which warm-up must watch too.
    judged: tuple[str, ...] = static(default=())
    # False for many data sets, where the energy would take much memory and is never read.
    records_energy: bool = static(default=False)

    @property
    def watched(self) -> tuple[str, ...]:
        return self.target.space.names + self.judged

    def given(self, own: list[Array]) -> "Kernel":
        """With one data set's own arrays in the places that the shared data leave open."""
        return self.replace(target=self.target.replace(data=OwnData.filled(self.target.data, own)))


class OwnData(Record):
    """A placeholder, among the shared data, for an array that differs between data sets."""

    index: int = static()

    @staticmethod
    def filled(shared: Tree, own: list[Array]) -> Tree:
        leaves, structure = jax.tree.flatten(shared, lambda node: isinstance(node, OwnData))
        return structure.unflatten([own[x.index] if isinstance(x, OwnData) else x for x in leaves])


class Carry(NamedTuple):
    state: Tree
    # For each unstored quantity, each chain's moments in the current batch of draws.
    moments: dict[str, Moments]


class Order(NamedTuple):
    """What one call is to do. The program gets them as arrays, so one compilation serves every call."""

    iteration: int
    records: int
    # Iterations between records, and extra ones before the first.
    stride: int
    lead: int
    # The iteration at which the window began, and the step size's learning rate there; 0 after warm-up.
    origin: int
    gain: float
    # Records already in the running moments.
    accumulated: int


class ReadOnly(NamedTuple):
    """What a call only reads, for each data set of the batch."""

    data: list[Array]
    key: Array
    tuning: Tree


class Records(NamedTuple):
    values: dict[str, Array]
    stats: dict[str, Array]


class Watch(NamedTuple):
    """What warm-up monitors."""

    parameters: Array
    # The log density.
    height: Array | None
    # What the sampler's `Adaptation.observe` returned.
    observed: Tree


class Counts(Record):
    """The sampler's counts, summed over iterations, as (data set, name, chain)."""

    totals: Array
    names: tuple[str, ...] = static()


class Output(NamedTuple):
    """Buffers are (data set, record, ..., chain). Only the first `Order.records` records are valid."""

    counts: Counts
    records: Records
    watch: Watch


def start(kernel: Kernel, _: None, key_data: Array, theta: Array) -> Carry:
    key = bits.as_key(key_data)
    state = kernel.sampler.init(key, theta, kernel.target)
    shapes = jax.eval_shape(quantities, kernel, key, state) if kernel.unstored else {}
    zeros = {name: jnp.zeros(shapes[name].shape) for name in kernel.unstored}
    return Carry(state, {name: Moments(zero, zero) for name, zero in zeros.items()})


def advance(
    kernel: Kernel, order: Order, rows: Array, fixed: ReadOnly, carry: Carry, *, layout: "Layout"
) -> tuple[Carry, Output]:
    """Run `order` for some rows of a batch. Row numbers past its end are padding, and come last."""
    mover, size = _Mover(kernel, order, layout), layout.together

    def rows_of(group: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(rows, group * size, size)

    def take(tree: Tree, chosen: Array) -> Tree:
        if layout.batch == 1:
            return jax.tree.map(lambda x: x[0], tree)
        index = chosen if size > 1 else chosen[0]
        return jax.tree.map(lambda x: x.at[index].get(mode="clip"), tree)

    def run_group(group: Array, loop: tuple[Carry, Output]) -> tuple[Carry, Output]:
        chosen = rows_of(group)
        moved, output = mover.run(take(fixed, chosen), take(loop[0], chosen), loop[1], group * size)
        if layout.batch == 1:
            return jax.tree.map(lambda x: x[None], moved), output
        return jax.tree.map(lambda x, y: x.at[chosen].set(y, mode="drop"), loop[0], moved), output

    loop = carry, mover.blank_output(*take((fixed, carry.state), rows[:size]))
    if layout.per_call == size:
        carry, output = run_group(jnp.int32(0), loop)
    else:
        groups = -(-(rows < layout.batch).sum(dtype=jnp.int32) // size)
        carry, output = jax.lax.fori_loop(jnp.int32(0), groups, run_group, loop)
    stats = output.records.stats
    if "diverging" in stats:
        stats = stats | {"diverging": jnp.diff(stats["diverging"], axis=1, prepend=0) > 0}
    if "stalled" in stats:
        stats = stats | {"stalled": jnp.diff(stats["stalled"], axis=1, prepend=0) / order.stride}
    return carry, output._replace(records=output.records._replace(stats=stats))


def quantities(kernel: Kernel, key: Key, state: Tree) -> Values:
    values, target = dict(kernel.sampler.emit(key, state, kernel.target)), kernel.target
    if kernel.derived is not None:
        derived = kernel.derived
        # Values that the sampler emits take precedence, so the compiler drops that part of
        # `derived`.
        values = each_chain(lambda one: derived.on_subset(one, target.data), values) | values
    return values


def watch_step(size: int) -> int:
    return max(-(-size // _WATCHED), 1)


class _Mover:
    """Moves the data sets that are vectorised together. If that is one, arrays have no such axis."""

    def __init__(self, kernel: Kernel, order: Order, layout: "Layout") -> None:
        self._kernel, self._order, self._layout = kernel, order, layout

        def lifted(function: Callable[..., Tree], *axes: int | None) -> Callable[..., Tree]:
            # Under `jit`, finding the shapes and building the loop share one trace.
            return jax.jit(jax.vmap(function, axes) if layout.together > 1 else function)

        self._step = lifted(self._step_one, 0, 0, 0, None)
        self._record = lifted(self._record_one, 0, 0, 0, None)
        self._keys = lifted(_keys_of_steps, 0, None)

    def blank_output(self, fixed: ReadOnly, state: Tree) -> Output:
        layout, iteration = self._layout, self._order.iteration
        counts = jax.eval_shape(self._step, fixed, state, fixed.key, self._clock(iteration))[1]
        _, records, watch = jax.eval_shape(self._record, fixed, state, counts, iteration)

        def buffers(entry: Tree, budget: int) -> Tree:
            each = max(bytes_of(entry) * layout.per_call // layout.together, 1)
            length = max(min(budget // each, _LONGEST_BUFFER), layout.block)
            shape, skip = (layout.per_call, length), layout.together > 1
            return jax.tree.map(lambda x: jnp.zeros(shape + x.shape[skip:], x.dtype), entry)

        names = tuple(name for name in counts if name != "energy")
        totals = Counts(jnp.zeros((layout.per_call, len(names), layout.width)), names)
        budget = layout.buffer_bytes
        return Output(totals, buffers(records, budget), buffers(watch, budget // 2))

    def run(
        self, fixed: ReadOnly, carry: Carry, output: Output, row: Array
    ) -> tuple[Carry, Output]:
        order, block = self._order, self._layout.block
        shape = (self._layout.together,) * (self._layout.together > 1) + (self._layout.width,)
        names = output.counts.names + ("energy",) * ("energy" in output.records.stats)
        counts = {name: jnp.zeros(shape) for name in names}
        end = order.iteration + order.lead + order.records * order.stride

        def turn(number: Array, loop: Any) -> Any:
            (state, moments), counts, buffers = loop
            if block == 1:
                state, counts, stop = self._until_record(fixed, state, counts, number)
                values, *entries = self._record(fixed, state, counts, stop)
                moments = self._added(moments, values, number)
                buffers = jax.tree.map(lambda b, x: _write(b, x, row, number), buffers, entries)
                return Carry(state, moments), counts, buffers
            (state, counts), (trail, stops, slots) = self._block(fixed, state, counts, number)
            values, *entries = jax.vmap(lambda *x: self._record(fixed, *x))(*trail, stops)
            for index in range(block if moments else 0):
                own = {name: values[name][index] for name in moments}
                added, kept = self._added(moments, own, slots[index]), slots[index] < order.records
                moments = jax.tree.map(lambda x, y, k=kept: jnp.where(k, x, y), added, moments)
            buffers = jax.tree.map(lambda b, x: _write_block(b, x, slots), buffers, entries)
            return Carry(state, moments), counts, buffers

        turns = order.records if block == 1 else -((self._first_of_blocks() - end) // block)
        loop = carry, counts, [output.records, output.watch]
        carry, counts, buffers = jax.lax.fori_loop(jnp.int32(0), turns, turn, loop)
        totals = output.counts.totals
        for index, name in enumerate(output.counts.names):
            totals = _write(totals, counts[name], row, jnp.int32(index))
        return carry, Output(output.counts.replace(totals=totals), *buffers)

    def _until_record(self, fixed: ReadOnly, state: Tree, counts: Tree, number: Array) -> Any:
        def iterate(iteration: Array, pair: Any) -> Any:
            key = self._keys(fixed.key, iteration)
            state, info = self._step(fixed, pair[0], key, self._clock(iteration))
            return state, _tallied(pair[1], info)

        order = self._order
        stop = order.iteration + order.lead + (number + 1) * order.stride
        first = jnp.where(number == 0, order.iteration, stop - order.stride)
        return *jax.lax.fori_loop(first, stop, iterate, (state, counts)), stop

    def _block(self, fixed: ReadOnly, state: Tree, counts: Tree, number: Array) -> Any:
        """A fixed number of iterations, of which those outside the order change nothing."""
        order, block, unroll = self._order, self._layout.block, self._layout.unroll
        iterations = self._first_of_blocks() + number * block + jnp.arange(block, dtype=jnp.int32)
        stops, end = iterations + 1, order.records * order.stride
        since = stops - order.iteration - order.lead

        def iterate(pair: Any, each: Any) -> Any:
            key, clock, wanted = each
            state, info = self._step(fixed, pair[0], key, clock)
            new = state, _tallied(pair[1], info)
            return jax.tree.map(lambda x, old: jnp.where(wanted, x, old), new, pair)

        def several(loop: Any, each: Any) -> Any:
            pairs = [loop[0]]
            for index in range(unroll):
                pairs.append(iterate(pairs[-1], jax.tree.map(lambda x, i=index: x[i], each[1])))
            rows = jax.tree.map(lambda *x: jnp.stack(x), *pairs[1:])
            return (
                pairs[-1],
                jax.tree.map(lambda t, x: _set_rows(t, x, each[0]), loop[1], rows),
            ), None

        # If the loop's counter gave the position, XLA would go back to the host for each copy.
        places = jax.lax.optimization_barrier(since[::unroll] - since[0])
        keys, pair = jnp.moveaxis(self._keys(fixed.key, iterations), -2, 0), (state, counts)
        each = keys, self._clock(iterations), (iterations >= order.iteration) & (since <= end)
        each = jax.tree.map(lambda x: x.reshape(-1, unroll, *x.shape[1:]), each)
        trail = jax.tree.map(lambda x: jnp.zeros((block, *x.shape), x.dtype), pair)
        last, trail = jax.lax.scan(several, (pair, trail), (places, each))[0]
        kept = (since > 0) & (since <= end) & (since % order.stride == 0)
        spare = _LONGEST_BUFFER + jnp.arange(block, dtype=jnp.int32)
        return last, (trail, stops, jnp.where(kept, since // order.stride - 1, spare))

    def _first_of_blocks(self) -> Array:
        """Unrolled copies of a step may round differently, so an iteration always runs in the same copy."""
        return self._order.iteration - self._order.iteration % self._layout.unroll

    def _clock(self, iteration: Array) -> Clock:
        since = (iteration - self._order.origin).astype(float)
        return Clock(iteration, self._order.gain * (1 + since / 3) ** -0.7)

    def _added(self, moments: dict[str, Moments], values: Values, record: Array) -> Any:
        count = self._order.accumulated + record + 1
        return {name: own.add(values[name], count) for name, own in moments.items()}

    def _step_one(self, fixed: ReadOnly, state: Tree, key_data: Array, clock: Clock) -> Any:
        kernel, key = self._kernel.given(fixed.data), bits.as_key(key_data)
        new, info = kernel.sampler.step(key, state, kernel.target, fixed.tuning, clock)
        if (height := rough_log_density_of(new)) is not None:
            info = {**info, "height": height}
        info = {name: x for name, x in info.items() if name != "energy" or kernel.records_energy}
        width = (self._layout.width,)
        counts = {name: jnp.broadcast_to(jnp.asarray(x, float), width) for name, x in info.items()}
        return jax.tree.map(lambda x, old: x.astype(old.dtype), new, state), counts

    def _record_one(self, fixed: ReadOnly, state: Tree, counts: Values, stop: Array) -> Any:
        kernel = self._kernel.given(fixed.data)
        key = bits.fold_in(bits.as_key(fixed.key), 2 * stop.astype(jnp.uint32) + 1)
        values = quantities(kernel, key, state)
        width, names = self._layout.width, kernel.watched
        watched = [values[name].reshape(values[name].size // width, width) for name in names]
        watch = Watch(
            jnp.concatenate([x[:: watch_step(len(x))] for x in watched], dtype=float),
            rough_log_density_of(state),
            kernel.sampler.adaptation().observe(state),
        )
        stats = {"lp": log_density_of(state), "diverging": counts.get("divergences")}
        stats |= {name: counts.get(name) for name in ("stalled", "energy")}
        # Where memory is short enough for `keep`, nothing else may grow with the draws.
        stats = {name: x for name, x in stats.items() if x is not None and not kernel.unstored}
        unstored, stored = ({n: values[n] for n in x} for x in (kernel.unstored, kernel.stored))
        return unstored, Records(stored, stats), watch


def _tallied(counts: Values, info: Values) -> Values:
    """Counts add up. The energy is that of the last transition."""
    return {name: x if name == "energy" else counts[name] + x for name, x in info.items()}


def _keys_of_steps(key_data: Array, iterations: Array) -> Array:
    """Keys derive from the iteration's number, so where a call ends changes no draw."""
    keys = bits.fold_in(bits.as_key(key_data), 2 * iterations.astype(jnp.uint32))
    return jax.random.key_data(keys)


def _set_rows(array: Array, rows: Array, first: Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(array, rows, first, 0, allow_negative_indices=False)


def _write(buffer: Array, entry: Array, row: Array, slot: Array) -> Array:
    # A slot past the end is clamped, so a buffer that is not wanted only overwrites its last one.
    corner = (row, slot, *[jnp.int32(0)] * (buffer.ndim - 2))
    if not buffer.size:
        return buffer
    entry = entry.reshape(-1, 1, *buffer.shape[2:])
    return jax.lax.dynamic_update_slice(buffer, entry, corner, allow_negative_indices=False)


def _write_block(buffer: jax.Array, entries: Array, slots: Array) -> Array:
    entries = entries.reshape(len(slots), len(buffer), *buffer.shape[2:]).swapaxes(0, 1)
    return buffer.at[:, slots].set(entries, mode="drop", unique_indices=True)
