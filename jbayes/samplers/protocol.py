"""What the engine asks of a sampler, and what it tells one."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.errors import InputError, listing
from jbayes.model.target import Target
from jbayes.numerics.metric import Dense
from jbayes.numerics.records import Array, Record, Tree, Values

Info = dict[str, Array]


class Clock(NamedTuple):
    iteration: Array = 0
    # How strongly each chain may adjust its own step. It is 0 once warm-up has ended.
    gain: Array = 0.0


class Guess(Record):
    """What is known before the first step. NumPy arrays, with data sets on the first axis."""

    mean: np.ndarray
    # Standard deviations, very rough unless `trusted`.
    scale: np.ndarray
    # A normal approximation at the mode, in few dimensions; it means something where `trusted`.
    metric: Dense | None
    trusted: np.ndarray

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
    """A stretch of warm-up. NumPy arrays, with data sets on the first axis."""

    # What `Sampler.observe` returned, as (data set, record, ..., chain).
    observed: Tree
    # The chains to learn from: finite, and not far below the rest. (data set, chain).
    usable: np.ndarray
    iterations: int
    elapsed: int
    index: int
    # "learn" everything; "last" is the final window to learn from; "settle" only the step size.
    stage: str

    def points(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean over usable chains, and their offsets from it as (data set, size, point).

        Points are ordered by chain. The place of an unusable chain is taken by a usable one.
        """
        chains = self.usable.shape[1]
        if not self.usable.all():
            ranked = np.argsort(~self.usable, axis=1, kind="stable")
            count = np.maximum(self.usable.sum(1, keepdims=True), 1)
            source = np.take_along_axis(ranked, np.arange(chains) % count, 1)
            records = np.take_along_axis(records, source[:, None, None, :], -1)
        settled = records[:, records.shape[1] // 4 :].transpose(0, 2, 3, 1)
        points = np.array(settled, float, order="C").reshape(*settled.shape[:2], -1)
        mean = points.mean(-1)
        points -= mean[..., None]
        return mean, points


class Sampler(Record):
    """An MCMC kernel that steps all chains of one data set. Subclass it to add your own.

    Only `init` and `step` are required. They are pure JAX, and every array in the state has chains
    on its last axis. The default `emit` expects the state to have a `position`.
    `tune` and `adapt` run in NumPy between compiled chunks, with data sets on the first axis.
    """

    needs_gradient: ClassVar[bool] = False
    handles_integers: ClassVar[bool] = False

    def init(self, key: Array, theta: Array, target: Target) -> Tree:
        """The state at the unconstrained positions `theta`, of shape (size, chains)."""
        raise NotImplementedError

    def step(
        self, key: Array, state: Tree, target: Target, tuning: Tree, clock: Clock
    ) -> tuple[Tree, Info]:
        """One transition, and per-chain counts that the engine sums over iterations.

        It understands "acceptance", "divergences", "invalid" (NaN densities) and "evaluations".
        """
        raise NotImplementedError

    def prepare(self, target: Target) -> "Sampler":
        """Check the sampler against the model and trace any functions that it holds."""
        name = type(self).__name__
        if target.density is None:
            raise InputError(f"{name} needs a log_density, and the model has none.")
        if target.space.discrete and not self.handles_integers:
            raise InputError(
                f"{name} cannot move the integer parameter {listing(target.space.discrete)}. "
                "Use jb.Gibbs, with an exact draw or jb.MetropolisHastings for that block."
            )
        return self

    def tune(self, guess: Guess) -> Tree:
        """The tuning to start from. It is shared by all chains."""
        return ()

    def initial_tuning(self, target: Target) -> Tree:
        """An untuned value to pass to `step` in a loop of your own."""
        return jax.tree.map(lambda x: jnp.asarray(x[0]), self.tune(Guess.blank(target.size)))

    def observe(self, state: Tree) -> Tree:
        """What `adapt` wants recorded during warm-up."""
        return ()

    def adapt(self, state: Tree, tuning: Tree, window: Window) -> tuple[Tree, Tree]:
        """Learn from a window of warm-up. Nothing else may mix chains."""
        return state, tuning

    def calm(self, tuning: Tree, troubled: np.ndarray) -> Tree:
        """More careful tuning for the data sets whose frozen chains diverged or were unstable."""
        return tuning

    def freeze(self, state: Tree) -> Tree:
        """The state without what single chains have learnt, if warm-up must end in mid-window."""
        if not hasattr(state, "pace"):
            return state
        return state._replace(pace=state.pace._replace(factor=np.ones_like(state.pace.factor)))

    def refresh(self, key: Array, state: Tree, theta: Array, target: Target) -> Tree:
        """The state at `theta` after another Gibbs block has moved, which makes caches stale."""
        return self.init(key, theta, target)

    def emit(self, key: Array, state: Tree, target: Target) -> Values:
        """Named quantities on the natural scale. It runs on kept iterations only."""
        return target.constrain(state.position)

    def auxiliary(self, target: Target) -> dict[str, Any]:
        """Shapes of what `emit` returns beyond the parameters. `keep` must name it to store it."""
        return {}

    def log_density(self, state: Tree) -> Array | None:
        """Each chain's log density on the unconstrained scale, if the state has it at hand."""
        return getattr(state, "log_density", None)

    def height(self, state: Tree) -> Array | None:
        """The log density, or anything near it, by which chains that lag far behind are found."""
        return self.log_density(state)

    def describe(self, tuning: Tree) -> dict[str, Any]:
        """The tuning as users see it in `Fit.tuning`."""
        return {}

    def parts(self) -> list["Sampler"]:
        """The samplers that evaluate the log density: this one, or the blocks of a Gibbs sweep."""
        return [self]

    def first_window(self, size: int) -> int:
        """The iterations after which it is first worth adapting."""
        return 20

    def width(self, work: int) -> int:
        """The chains that keep one core busy, when the density's largest array has `work` entries."""
        return 128 if work <= 64 else 32 if work <= 4096 else 16

    def __str__(self) -> str:
        return type(self).__name__
