"""What the engine asks of a sampler: a kernel, its adaptation and its cost."""

from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.errors import InputError, listing
from jbayes.model.target import Target
from jbayes.numerics.arrays import namespace
from jbayes.numerics.metric import Dense
from jbayes.numerics.records import Array, Key, Numeric, Record, Tree, Values, static
from jbayes.numerics.shapes import PerDataset, Points, Positions

Info = dict[str, Array]


class Clock(NamedTuple):
    """Where a run stands, as a sampler's `step` is told.

    Args:
        iteration: The number of this iteration, from 0.
        gain: The learning rate at which a chain may adapt its own step size. It is 0 after warm-up.

    Example:
        >>> import jbayes as jb
        >>> jb.Clock()
        Clock(iteration=0, gain=0.0)
    """

    iteration: Array | int = 0
    gain: Numeric = 0.0


class Addition(Record):
    """A part of a state or tuning that runs stored by earlier releases lack. They get zeros for it."""


class Modes(Record):
    """Normal approximations at the modes that hold mass, as (data set, mode, ...)."""

    centre: Array
    metric: Dense
    log_volume: Array
    # −∞ where a data set has fewer modes.
    log_weight: Array
    # By data set: whether these are taken to be all of them.
    complete: Array


class Guess(Record):
    """A normal approximation to start adaptation from. NumPy arrays, with data sets on the first axis."""

    mean: np.ndarray
    # Standard deviations, (data set, size) like `mean`. They are very rough unless `trusted`.
    scale: np.ndarray
    # The covariance at the mode, in few dimensions. It means something only where `trusted`.
    metric: Dense | None
    trusted: np.ndarray
    # None unless some data set has several modes.
    modes: Modes | None = None

    @staticmethod
    def blank(size: int, datasets: int = 1) -> "Guess":
        shape = (datasets, size)
        return Guess(np.zeros(shape), np.ones(shape), None, np.zeros(datasets, bool))

    def dense(self) -> Dense:
        return self.metric or Dense.diagonal(self.scale)

    def conditional(self, entries: np.ndarray) -> "Guess":
        """The guess for some entries of the flat vector, given the others."""
        mean, scale, metric = self.mean[:, entries], self.scale[:, entries], None
        if self.metric is not None:
            root = self.metric.inverse[..., entries]
            metric = Dense.from_covariance(root.mT @ root).inverted()
            scale = np.sqrt(metric.variances())
        return Guess(mean, scale, metric, self.trusted)


class Window(Record):
    """An adaptation window of warm-up, with data sets on the first axis."""

    # What `Adaptation.observe` returned, as (data set, record, ..., chain).
    observed: Tree
    # The chains to learn from: finite, and not far below the rest. (data set, chain).
    usable: Array
    # The iterations in this window and in all so far, and the number of windows before it.
    iterations: Array
    elapsed: Array
    index: Array
    # "learn" adapts all tuning, "last" is the final such window, and "settle" adapts the step size
    # alone.
    stage: str = static()

    def points(self, records: Array) -> tuple[Array, Points]:
        """The mean of `uncentred`, and the offsets from it."""
        points = self.uncentred(records)
        mean = points.mean(-1)
        points -= mean[..., None]
        return mean, points

    def uncentred(self, records: Array) -> Points:
        """The last three quarters of the records, as (data set, size, point), ordered by chain.

        An unusable chain is replaced by a usable one.
        """
        xp, chains = namespace(records), self.usable.shape[1]
        records = records[:, records.shape[1] // 4 :]
        if xp is not np or not self.usable.all():
            ranked = xp.argsort(~self.usable, axis=1, stable=True)
            count = xp.maximum(self.usable.sum(1, keepdims=True), 1)
            source = xp.take_along_axis(ranked, xp.arange(chains) % count, 1)
            records = xp.take_along_axis(records, source[:, None, None, :], -1)
        by_chain = records.transpose(0, 2, 3, 1)
        points = np.array(by_chain, float, order="C") if xp is np else by_chain
        return points.reshape(*points.shape[:2], -1)


class Adaptation(Record):
    """How a sampler's tuning is learnt in warm-up. This base class learns nothing.

    Tuning is shared by all chains, and has data sets on its first axis. `update` gets NumPy arrays
    on a CPU and is compiled on an accelerator, so write it for `array.__array_namespace__()`.

    Example:
        >>> import jbayes as jb
        >>> class PooledScale(jb.Adaptation):
        ...     def initial(self, guess):
        ...         return guess.scale  # (data set, size)
        ...     def observe(self, state):
        ...         return state.position
        ...     def update(self, state, tuning, window):
        ...         mean, offsets = window.points(window.observed)  # (data set, size, point)
        ...         return state, offsets.std(-1)
    """

    # True for an `update` that is written for NumPy alone. Windows are then copied to the host.
    on_host: ClassVar[bool] = False

    def initial(self, guess: Guess) -> Tree:
        """The first tuning, from `guess.mean` and `guess.scale`, which are (data set, size)."""
        return ()

    def observe(self, state: Tree) -> Tree:
        """The part of the state to record during a window. `update` gets it as `window.observed`."""
        return ()

    def update(self, state: Tree, tuning: Tree, window: Window) -> tuple[Tree, Tree]:
        """The state and the new tuning after a warm-up window. Only here may chains share information.

        `window.observed` is (data set, record, ..., chain), and `window.usable`, (data set, chain),
        marks the chains to learn from.
        """
        return state, tuning

    def scale_step_size(self, tuning: Tree, factor: PerDataset) -> Tree:
        """The tuning with its step size multiplied by `factor`, (data set,), after divergences."""
        return tuning

    def describe(self, tuning: Tree) -> dict[str, Array]:
        """The tuning as users see it in `Fit.tuning`."""
        return {}


class Cost(NamedTuple):
    """What a sampler's step needs, from which the engine plans a run.

    Args:
        uses: What it evaluates of the model's log density: "nothing", "density" or "gradient".
        work: The number of elements in the largest array that one chain's step makes.
        chains_a_core: The number of chains that keeps one CPU core busy.
        first_window: The iterations in the first adaptation window.
        learnt: The number of coordinates whose covariance warm-up learns, if not all.

    Example:
        >>> import jbayes as jb
        >>> jb.Cost("gradient", work=100, chains_a_core=32).first_window
        20
    """

    uses: Literal["nothing", "density", "gradient"]
    work: int
    chains_a_core: int
    first_window: int = 20
    learnt: int | None = None


class Sampler(Record):
    """An MCMC kernel that steps all chains of one data set. Subclass it to add your own.

    Only `init` and `step` are required. They are pure JAX, and every array in the state has chains
    on its last axis. The default `emit` expects the state to have a `position`. If it has a
    `log_density`, that is stored as `lp`, and shows which chains lag far behind.

    For `theta` of shape (size, chains), `target.log_density(theta)` is (chains,), and
    `target.value_and_grad(theta)` adds the gradient, (size, chains).

    Example:
        >>> import collections, jax.numpy as jnp, jbayes as jb
        >>> State = collections.namedtuple("State", "position log_density")
        >>> class Metropolis(jb.Sampler):
        ...     def init(self, key, theta, target):
        ...         return State(theta, target.log_density(theta))
        ...     def step(self, key, state, target, tuning, clock):
        ...         first, second = jb.random.split(key)
        ...         noise = jb.random.normal(first, state.position.shape)
        ...         new = self.init(key, state.position + noise, target)
        ...         ratio = jnp.exp(new.log_density - state.log_density)
        ...         moves = jb.random.uniform(second, ratio.shape) < ratio
        ...         state = State(*(jnp.where(moves, a, b) for a, b in zip(new, state)))
        ...         return state, {"acceptance": moves}
    """

    handles_integers: ClassVar[bool] = False

    def init(self, key: Key, theta: Positions, target: Target) -> Tree:
        """The state at the unconstrained positions `theta`, of shape (size, chains)."""
        raise NotImplementedError

    def step(
        self, key: Key, state: Tree, target: Target, tuning: Tree, clock: Clock
    ) -> tuple[Tree, Info]:
        """One transition: the new state, and a dict of counts (chains,) that are summed over iterations.

        The engine reads "acceptance", "divergences", "invalid" (NaN densities) and "evaluations".
        An "energy" is not summed, but stored with each draw.
        """
        raise NotImplementedError

    def emit(self, key: Key, state: Tree, target: Target) -> Values:
        """The quantities to store, by name, as (*shape, chains) on the natural scale."""
        return target.constrain(state.position)

    def refresh(self, key: Key, state: Tree, theta: Positions, target: Target) -> Tree:
        """The state at `theta` after an outer sampler, such as `Gibbs`, has changed the target."""
        return self.init(key, theta, target)

    def prepare(self, target: Target) -> "Sampler":
        """Check the sampler against the model and trace any functions that it holds."""
        if self.cost(target).uses == "nothing":
            return self
        if target.density is None:
            raise InputError(f"{self} needs a log_density, and the model has none.")
        if target.space.discrete and not self.handles_integers:
            raise InputError(
                f"{self} cannot move the integer parameter {listing(target.space.discrete)}. "
                "Leave the sampler out, or use jb.Gibbs with a block of its own for that."
            )
        return self

    def adaptation(self) -> Adaptation:
        """How the tuning is learnt. By default there is none."""
        return Adaptation()

    def cost(self, target: Target) -> Cost:
        """By default, that of one evaluation of the density."""
        return Cost("density", target.work, chains_a_core(target.work))

    def initial_tuning(self, target: Target) -> Tree:
        """An untuned value to pass to `step` in a loop of your own."""
        tuning = self.prepare(target).adaptation().initial(Guess.blank(target.size))
        return jax.tree.map(lambda x: jnp.asarray(x[0]), tuning)

    def __str__(self) -> str:
        return type(self).__name__


class Combinator(Sampler):
    """A sampler that runs other samplers on a target that it builds, or that adds variables."""

    def auxiliary(self, target: Target) -> dict[str, Any]:
        """Shapes of what `emit` returns beyond the parameters. `keep` must name it to store it."""
        return {}

    def inner_target(self, target: Target) -> Any:
        """The target that the state's `position` and `log_density` belong to."""
        return target


def chains_a_core(work: int) -> int:
    """For a step of plain arithmetic whose largest array has `work` entries."""
    return 128 if work <= 64 else 32 if work <= 4096 else 16


def log_density_of(state: Tree) -> Array | None:
    return getattr(state, "log_density", None)


def rough_log_density_of(state: Tree) -> Array | None:
    """Good enough to tell which chains lag far behind. In a Gibbs sweep it is the last block's."""
    inner = getattr(state, "inner", None)
    return log_density_of(inner[-1] if type(inner) is tuple and inner else state)
