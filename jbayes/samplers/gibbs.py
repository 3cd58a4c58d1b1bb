"""Gibbs sampling: a sweep over blocks, each an exact draw or another sampler."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.errors import InputError, known_names, listing
from jbayes.model import checks
from jbayes.model.space import Space
from jbayes.model.supports import Support
from jbayes.model.target import Target, each_chain
from jbayes.numerics import bits, variates
from jbayes.numerics.records import Array, Key, Record, Tree, Values, static
from jbayes.numerics.shapes import PerDataset, Positions
from jbayes.numerics.tracing import Traced, key_shape
from jbayes.numerics.work import largest_array
from jbayes.samplers.protocol import (
    Adaptation,
    Clock,
    Combinator,
    Cost,
    Guess,
    Info,
    Sampler,
    Window,
    chains_a_core,
)

# A sampler, or `draw(key, p, data)` from the full conditional.
Update: TypeAlias = Sampler | Callable[[Key, Values, Tree], Values | Array]
Blocks: TypeAlias = Mapping[Any, Update] | Sequence[tuple[str | Sequence[str], Update]]


class Block(Record):
    names: tuple[str, ...] = static()
    update: Any
    # Where a sampler's parameters lie in the model's flat vector, once prepared.
    entries: tuple[int, ...] = static(default=())

    @property
    def label(self) -> str:
        return ", ".join(self.names)


class GibbsState(NamedTuple):
    values: dict[str, Array]
    # One state for each block that is a sampler.
    inner: tuple[Tree, ...]


class Blockwise(Adaptation):
    """Each block that is a sampler adapts by itself."""

    parts: tuple[Adaptation, ...]
    labels: tuple[str, ...] = static()
    entries: tuple[tuple[int, ...], ...] = static()

    def initial(self, guess: Guess) -> Tree:
        pairs = zip(self.parts, self.entries, strict=True)
        return tuple(part.initial(guess.conditional(np.array(own))) for part, own in pairs)

    def observe(self, state: GibbsState) -> Tree:
        return tuple(part.observe(own) for part, own in zip(self.parts, state.inner, strict=True))

    def update(self, state: GibbsState, tuning: Tree, window: Window) -> tuple[GibbsState, Tree]:
        pieces = zip(self.parts, state.inner, tuning, window.observed, strict=True)
        adapted = [p.update(s, t, window.replace(observed=seen)) for p, s, t, seen in pieces]
        return state._replace(inner=tuple(a[0] for a in adapted)), tuple(a[1] for a in adapted)

    def scale_step_size(self, tuning: Tree, factor: PerDataset) -> Tree:
        pairs = zip(self.parts, tuning, strict=True)
        return tuple(part.scale_step_size(own, factor) for part, own in pairs)

    def describe(self, tuning: Tree) -> dict[str, Any]:
        pieces = zip(self.labels, self.parts, tuning, strict=True)
        return {f"{label}: {k}": v for label, p, t in pieces for k, v in p.describe(t).items()}


class Gibbs(Combinator):
    """Gibbs sampling: each iteration updates the blocks in the order written, each given the rest.

    Args:
        blocks: A dict from a name, or a tuple of names, to its update; or a list of such pairs,
            which may repeat a name. An update is any sampler, or `draw(key, p, data)`, which
            returns one chain's draw from the full conditional, in the parameter's shape (a dict, for
            several names).
        latent: Supports of auxiliary variables that the model does not declare. Exact draws see
            them in `p`; the log density does not. Their draws are stored only if `keep` names them.

    Example:
        >>> import jbayes as jb
        >>> def draw_mu(key, p, data):
        ...     return data["y"].mean() + p["sd"] * jb.random.normal(key) / len(data["y"]) ** 0.5
        >>> sampler = jb.Gibbs({"mu": draw_mu, "sd": jb.RandomWalk()})
    """

    blocks: tuple[Block, ...]
    latent: Space

    def __init__(
        self,
        blocks: Blocks,
        latent: Mapping[str, Support] | None = None,
    ) -> None:
        space = Space.of(latent, "latent") if latent else Space((), ())
        parsed: list[Block] = []
        for block in _parse(blocks):
            if isinstance(block.update, Gibbs):
                parsed += block.update.blocks
                space = space.joined(block.update.latent)
            else:
                parsed.append(block)
        vars(self).update(blocks=tuple(parsed), latent=space)

    def prepare(self, target: Target) -> Sampler:
        self._check_names(target.space)
        whole = self._whole(target)
        one_chain = {
            n: jax.ShapeDtypeStruct((*s.shape, 1), s.dtype) for n, s in target.space.items()
        }
        slices, blocks = target.space.slices(), []
        for block in self.blocks:
            if isinstance(block.update, Sampler):
                entries = [i for n in block.names for i in range(slices[n].start, slices[n].stop)]
                update = block.update.prepare(target.conditional(block.names, one_chain))
                blocks.append(Block(block.names, update, tuple(entries)))
            else:
                blocks.append(block.replace(update=_traced_draw(block, whole)))
        prepared = self.replace(blocks=tuple(blocks))
        prepared._check_latents_are_redrawn()
        return prepared

    def init(self, key: Key, theta: Positions, target: Target) -> GibbsState:
        values = target.constrain(theta)
        inner = []
        for index, block in enumerate(self._sampled()):
            conditional = target.conditional(block.names, values)
            start = conditional.unconstrain(values)
            inner.append(block.update.init(bits.fold_in(key, index), start, conditional))
        free = 4 * variates.uniform(key, (self.latent.size, theta.shape[-1])) - 2
        latent = target.replace(space=self.latent).constrain(free) if self.latent.names else {}
        return GibbsState({**values, **latent}, tuple(inner))

    def step(
        self, key: Key, state: GibbsState, target: Target, tuning: Tree, clock: Clock
    ) -> tuple[GibbsState, Info]:
        values, whole = dict(state.values), self._whole(target)
        inner: list[Tree] = []
        info: Info = {}
        for index, block in enumerate(self.blocks):
            block_key = bits.fold_in(key, index)
            if isinstance(block.update, Sampler):
                before, settings = state.inner[len(inner)], tuning[len(inner)]
                parameters = target.space.in_order(values)
                after, new, counts = _move(
                    block_key, block, before, parameters, target, settings, clock
                )
                counts[f"acceptance {index + 1}: {block.label}"] = counts.pop("acceptance", 1.0)
                # A block's energy is not that of the posterior.
                counts.pop("energy", None)
                inner.append(after)
            else:
                new, counts = _draw(block_key, block, values, whole)
            values.update(new)
            for name, count in counts.items():
                info[name] = info.get(name, 0.0) + count
        return GibbsState(values, tuple(inner)), info

    def refresh(self, key: Key, state: GibbsState, theta: Positions, target: Target) -> GibbsState:
        return state._replace(values=state.values | target.constrain(theta))

    def emit(self, key: Key, state: GibbsState, target: Target) -> Values:
        return state.values

    def auxiliary(self, target: Target) -> dict[str, Any]:
        return self.latent.shapes()

    def adaptation(self) -> Adaptation:
        blocks = self._sampled()
        return Blockwise(
            tuple(block.update.adaptation() for block in blocks),
            tuple(block.label for block in blocks),
            tuple(block.entries for block in blocks),
        )

    def cost(self, target: Target) -> Cost:
        inner = [b.update.cost(target.conditional(b.names, {})) for b in self._sampled()]
        work = max([target.size, largest_array(self), *(cost.work for cost in inner)])
        every = [Cost("nothing", work, chains_a_core(work), 10), *inner]
        return Cost(
            max((cost.uses for cost in every), key=("nothing", "density", "gradient").index),
            work,
            min(cost.chains_a_core for cost in every),
            max(cost.first_window for cost in every),
        )

    def _sampled(self) -> list[Block]:
        return [block for block in self.blocks if isinstance(block.update, Sampler)]

    def _whole(self, target: Target) -> Target:
        return target.replace(space=target.space.joined(self.latent))

    def _check_names(self, space: Space) -> None:
        if clashes := set(space.names) & set(self.latent.names):
            raise InputError(f"latent repeats the model's parameter {listing(clashes)}.")
        names = space.names + self.latent.names
        for block in self.blocks:
            known_names("A Gibbs block", block.names, names)
            hidden = set(block.names) & set(self.latent.names)
            if hidden and isinstance(block.update, Sampler):
                raise InputError(
                    f"The latent {listing(hidden)} is not in the log density, so {block.update} "
                    "cannot move it. Give it an exact draw, or declare it in the model."
                )
        updated = {name for block in self.blocks for name in block.names}
        if missing := [name for name in names if name not in updated]:
            raise InputError(
                f"Gibbs has no block for {listing(missing)}, which would stay at its start. "
                f"Add an exact draw or a sampler, such as {missing[0]!r}: jb.RandomWalk()."
            )

    def _check_latents_are_redrawn(self) -> None:
        """A sampler block integrates the latents out, so they must be redrawn before any use."""
        stale: set[str] = set()
        for block in self.blocks * 2:
            if isinstance(block.update, Sampler):
                stale = set(self.latent.names)
                continue
            reads = block.update.program.reads()[1]
            if used := [name for name in stale if reads[name]]:
                raise InputError(
                    f"The draw of {block.label} uses the latent {listing(used)} after a sampler "
                    "block that ignores it, which gives a wrong posterior. Draw the latent "
                    "between the two."
                )
            stale -= set(block.names)


def _parse(blocks: Any) -> list[Block]:
    usage = 'such as {"a": draw_a, ("b", "c"): jb.NUTS()}'
    pairs = list(blocks.items()) if isinstance(blocks, Mapping) else blocks
    if not isinstance(pairs, list | tuple) or not pairs:
        raise InputError(f"blocks must be a dict or a list of (names, update) pairs, {usage}.")
    parsed = []
    for pair in pairs:
        if not (isinstance(pair, list | tuple) and len(pair) == 2):
            raise InputError(f"blocks must hold (names, update) pairs, {usage}, not {pair!r}.")
        names = tuple(pair[0]) if isinstance(pair[0], list | tuple) else (pair[0],)
        if not names or len(set(names)) < len(names):
            raise InputError(f"A Gibbs block must name each of its parameters once, not {names}.")
        if isinstance(pair[1], type) or not (isinstance(pair[1], Sampler) or callable(pair[1])):
            raise InputError(
                f"The block {listing(names)} needs a function of (key, p, data) or a sampler "
                f"with its parentheses, not {pair[1]!r}."
            )
        parsed.append(Block(names, pair[1]))
    return parsed


def _traced_draw(block: Block, whole: Target) -> Traced:
    if isinstance(block.update, Traced):
        return block.update
    label, space = f"The draw of {block.label}", whole.space
    update: Callable[..., Any] = block.update

    def draw(key: Key, values: Values, data: Tree) -> Values:
        result = update(key, space.in_order(values), data)
        return checks.new_values(label, result, space.subset(block.names))

    return checks.trace_checked(label, draw, key_shape(), space.shapes(), whole.data)


def _draw(key: Key, block: Block, values: Values, whole: Target) -> tuple[Values, Info]:
    draw = _traced_draw(block, whole)

    def one(key: Key, values: Values) -> tuple[Values, Info]:
        new = draw(key, values, whole.data)
        outside = {f"outside {name}": ~whole.space[name].admits(new[name]) for name in new}
        return {name: new[name].astype(whole.space[name].dtype) for name in new}, outside

    return each_chain(one, bits.split(key, jax.tree.leaves(values)[0].shape[-1]), values)


def _move(
    key: Key,
    block: Block,
    state: Tree,
    values: Values,
    target: Target,
    tuning: Tree,
    clock: Clock,
) -> tuple[Tree, Values, Info]:
    conditional, (first, second, third) = (
        target.conditional(block.names, values),
        bits.split(key, 3),
    )
    theta = conditional.unconstrain(values)
    if conditional.space.circular:
        theta = conditional.space.with_radii(theta, variates.normal(first, theta.shape, stream=1))
    state = block.update.refresh(first, state, theta, conditional)
    state, info = block.update.step(second, state, conditional, tuning, clock)
    # The round trip through `theta` may change the last digit, which would hide a stuck chain.
    stayed = (state.position == theta).all(0)
    new = block.update.emit(third, state, conditional)
    return (
        state,
        {name: jnp.where(stayed, values[name], new[name]) for name in block.names},
        dict(info),
    )
