"""The compiled programs of a run: one starts a tile's chains, and one advances them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jbayes.model.target import Target, each_chain
from jbayes.numerics import bits
from jbayes.numerics.records import Array, Record, Tree, Values, static
from jbayes.numerics.tracing import Traced
from jbayes.results.running import Moments
from jbayes.samplers.protocol import Clock, Sampler

# Warm-up watches at most this many entries of each parameter.
_WATCHED = 128
_LONGEST_BUFFER = 4096


class Kernel(Record):
    """Everything that the programs compute with, apart from the data."""

    sampler: Sampler
    target: Target
    derived: Traced | None
    stored: tuple[str, ...] = static()
    unstored: tuple[str, ...] = static()
    # The size of a call's output, for each data set.
    buffer_bytes: int = static()
    # Stands for the code of a sampler that is not ours, which may change between runs.
    digest: str = static(default="")


class Carry(NamedTuple):
    state: Tree
    # For each unstored quantity, each chain's moments in the current batch.
    moments: dict[str, Moments]


class Order(NamedTuple):
    """What one call is to do. All are traced, so one compilation serves every call."""

    iteration: Array
    records: Array
    # Iterations between records, and extra ones before the first.
    stride: Array
    lead: Array
    # The iteration at which the window began, and the gain there; 0 after warm-up.
    origin: Array
    gain: Array
    # Records already in the running moments.
    accumulated: Array


class Records(NamedTuple):
    values: dict[str, Array]
    stats: dict[str, Array]


class Watch(NamedTuple):
    """What warm-up looks at."""

    parameters: Array
    height: Array | None
    observed: Tree


def start(kernel: Kernel, _: None, key_data: Array, theta: Array) -> Carry:
    key = bits.as_key(key_data)
    state = kernel.sampler.init(key, theta, kernel.target)
    shapes = jax.eval_shape(_quantities, kernel, key, state) if kernel.unstored else {}
    zeros = {name: jnp.zeros(shapes[name].shape) for name in kernel.unstored}
    return Carry(state, {name: Moments(zero, zero) for name, zero in zeros.items()})


def advance(
    kernel: Kernel, order: Order, key_data: Array, tuning: Tree, carry: Carry
) -> tuple[Carry, dict[str, Array], Records, Watch]:
    """Returns the new carry, the sampler's summed counts, and two buffers with records first.

    Only the first `order.records` entries of a buffer mean anything. The watch's is the shorter.
    """
    sampler, key = kernel.sampler, bits.as_key(key_data)
    width = jax.tree.leaves(carry.state)[0].shape[-1]

    # Under `jit`, finding the shapes and building the loop share one trace.
    @jax.jit
    def step(iteration: Array, state: Tree) -> tuple[Tree, dict[str, Array]]:
        gain = order.gain * (1 + (iteration - order.origin).astype(float) / 3) ** -0.7
        step_key = bits.fold_in(key, 2 * iteration.astype(jnp.uint32))
        new, info = sampler.step(step_key, state, kernel.target, tuning, Clock(iteration, gain))
        if (height := sampler.height(new)) is not None:
            info = {**info, "height": height}
        counts = {k: jnp.broadcast_to(jnp.asarray(v, float), (width,)) for k, v in info.items()}
        return jax.tree.map(lambda x, old: x.astype(old.dtype), new, state), counts

    @jax.jit
    def look(iteration: Array, state: Tree) -> tuple[Values, Watch]:
        values = _quantities(kernel, bits.fold_in(key, 2 * iteration.astype(jnp.uint32) + 1), state)
        watched = [values[name].reshape(-1, width) for name in kernel.target.space.names]
        parameters = jnp.concatenate([x[:: watch_step(len(x))] for x in watched], dtype=float)
        return values, Watch(parameters, sampler.height(state), sampler.observe(state))

    def keep(values: Values, state: Tree, before: Any, after: Any) -> Records:
        stats = {} if (log_density := sampler.log_density(state)) is None else {"lp": log_density}
        if "divergences" in after:
            stats["diverging"] = after["divergences"] > before["divergences"]
        # Where memory is short enough for `keep`, nothing else may grow with the draws.
        return Records(
            {name: values[name] for name in kernel.stored}, {} if kernel.unstored else stats
        )

    def iterate(iteration: Array, pair: tuple[Tree, Any]) -> tuple[Tree, Any]:
        state, info = step(iteration, pair[0])
        return state, jax.tree.map(jnp.add, pair[1], info)

    def record(index: Array, loop: Any) -> Any:
        carry, before, records, watches = loop
        stop = order.iteration + order.lead + (index + 1) * order.stride
        first = jnp.where(index == 0, order.iteration, stop - order.stride)
        state, counts = jax.lax.fori_loop(first, stop, iterate, (carry.state, before))
        values, watch = look(stop, state)
        count = order.accumulated + index + 1
        moments = {name: m.add(values[name], count) for name, m in carry.moments.items()}
        records = _write(records, index, keep(values, state, before, counts))
        return Carry(state, moments), counts, records, _write(watches, index, watch)

    info = jax.eval_shape(step, order.iteration, carry.state)[1]
    counts = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), info)
    values, watch = jax.eval_shape(look, order.iteration, carry.state)
    records = jax.eval_shape(keep, values, carry.state, info, info)
    budget = kernel.buffer_bytes
    loop = (carry, counts, _buffer(records, budget), _buffer(watch, budget // 2))
    return jax.lax.fori_loop(jnp.zeros_like(order.records), order.records, record, loop)


def watch_step(size: int) -> int:
    return -(-size // _WATCHED)


def _quantities(kernel: Kernel, key: Array, state: Tree) -> Values:
    values, target = dict(kernel.sampler.emit(key, state, kernel.target)), kernel.target
    if kernel.derived is not None:
        derived = kernel.derived
        # What the sampler has at hand wins, and the compiler then drops that part of `derived`.
        values = each_chain(lambda one: derived.on_subset(one, target.data), values) | values
    return values


def _buffer(shapes: Tree, budget: int) -> Tree:
    each = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))
    length = min(max(budget // max(each, 1), 1), _LONGEST_BUFFER)
    return jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), shapes)


def _write(buffers: Tree, index: Array, entry: Tree) -> Tree:
    # An index past the end is clamped, so after warm-up the watch only overwrites its last slot.
    return jax.tree.map(
        lambda b, x: jax.lax.dynamic_update_index_in_dim(b, x, index, 0), buffers, entry
    )
