"""The log density and its gradient at a few points, and BFGS from them, called from NumPy."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jbayes.engine.executing.chunk import Kernel
from jbayes.model.data import cast
from jbayes.model.target import Target
from jbayes.numerics.ascent import Climb, climb
from jbayes.numerics.programs import to_host
from jbayes.numerics.records import Array
from jbayes.numerics.threads import in_parallel
from jbayes.samplers.protocol import Sampler

if TYPE_CHECKING:
    from jbayes.engine.executing.chains import Chains

# The optimisations that run at once, and the most parameters for which BFGS seeks modes.
SEARCHES = 16
LARGEST_CLIMB = 128
# A density with an array this large is worth two cores.
_HEAVY = 2048


class Density:
    """Evaluates points (data set, point, size), 16 at a time, with one compiled program."""

    def __init__(self, chains: "Chains", target: Target, wants_gradient: bool) -> None:
        datasets, dtype = chains.layout.batch, chains.programs.job.dtype
        # The sampler is left out, so that all samplers share these programs.
        kernel = Kernel(Sampler(), target, None, (), ())
        # In more dimensions BFGS is not run, so its matrices are left empty.
        size = target.size if target.size <= LARGEST_CLIMB else 0
        alone, self._heavy = not chains.programs.job.many and target.in_lanes, target.work >= _HEAVY
        self._parts = 2 if alone and (self._heavy or size**2 >= _HEAVY) else 1
        width = SEARCHES // self._parts
        # With no iterations, the BFGS program only evaluates its points.
        stay = np.zeros((datasets, size, size, width), dtype), np.zeros(datasets, np.int32)
        self._width, self._dtype = width, dtype
        self._stay = functools.cache(lambda: chains.on_device(stay))
        like = np.zeros((datasets, target.size, width)), *stay
        self.why_no_gradient = "" if wants_gradient and not target.space.discrete else "not wanted"
        if not self.why_no_gradient:
            try:
                self._program = chains.launcher(_climb, kernel, None, *like)
            except (ValueError, TypeError, NotImplementedError) as error:
                self.why_no_gradient = str(error).strip().partition("\n")[0].partition(". ")[0]
        if self.why_no_gradient:
            self._program = chains.launcher(_value, kernel, None, *like)

    @property
    def has_gradient(self) -> bool:
        return not self.why_no_gradient

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        count = points.shape[1]
        if count % SEARCHES:
            points = points[:, np.minimum(np.arange(-(-count // SEARCHES) * SEARCHES), count - 1)]
        theta, width = np.asarray(points.mT, self._dtype), self._width

        def at(first: int) -> Any:
            return self._program(theta[..., first : first + width], *self._stay())[1:3]

        firsts = range(0, points.shape[1], width)
        if self._parts > 1 and self._heavy:
            parts = in_parallel(lambda first: to_host(at(first)), firsts)
        else:
            # Handing a light call to another thread costs more than it saves.
            parts = list(map(at, firsts))
        values, gradients = (
            np.concatenate([np.asarray(x) for x in own], -1, dtype=float)
            for own in zip(*parts, strict=True)
        )
        return values[:, :count], gradients.mT[:, :count]

    def climb(self, points: np.ndarray, covariance: np.ndarray, iterations: np.ndarray) -> Climb:
        """BFGS from each point, given a first inverse Hessian and each data set's most iterations."""
        ends = self._call(points.mT, np.moveaxis(covariance, 1, -1), iterations.astype(np.int32))
        return Climb(*cast([np.moveaxis(array, -1, 1) for array in ends], np.float64))

    def usable(self, points: np.ndarray, needs_gradient: bool) -> np.ndarray:
        values, gradients = self(points)
        return np.isfinite(values) & (np.isfinite(gradients).all(-1) | (not needs_gradient))

    def explain(self, points: np.ndarray, dataset: int, row: int, given: bool) -> str:
        """Why a point cannot be a start."""
        value = self(points[:, row : row + 1])[0][dataset, 0]
        where = "at init" if given else "at the starting points tried"
        if np.isfinite(value):
            return (
                f"The gradient of the log density is not finite {where}. A `where` or `switch` whose "
                "unused branch is NaN does this. Mend that, or use jb.AdaptiveMetropolis()."
            )
        if value == np.inf:
            return f"The log density is +inf {where}. Look for a wrong sign or a division by zero."
        return (
            f"The log density is {'NaN' if np.isnan(value) else '-inf'} {where}. Keep each "
            "parameter to the range that the model allows, by its support or its prior, or pass an "
            "init where the density is positive."
        )

    def gradient_misleads(self, points: np.ndarray, axis: int | None = None) -> bool:
        """Whether the integral of the gradient misses the change in log density, as at a jump.

        It is integrated from each point towards the next, or only along one axis.
        """
        verdicts: list[np.ndarray] = []
        for index in range(3):
            if verdicts and not np.any(verdicts):
                return False
            start, along = (
                points[:, index, None],
                points[:, index + 1, None] - points[:, index, None],
            )
            if axis is not None:
                along = np.where(np.arange(along.shape[-1]) == axis, -4 * np.sign(start), 0)
            step = along / 4 / (SEARCHES - 1)
            values, gradients = self(start + step * np.arange(SEARCHES)[:, None])
            slopes = np.vecdot(gradients, step)
            # Where the density is smooth, each rise lies between the slopes at its two ends.
            rises, ends = np.diff(values), np.sort([slopes[:, 1:], slopes[:, :-1]], axis=0)
            unexplained = np.abs(rises - rises.clip(*ends))
            error, size = (
                np.where(np.isfinite(rises), x, 0).sum(1) for x in (unexplained, abs(rises))
            )
            verdicts.append(~(error <= 0.25 * size + 1e-9))
        return bool(np.mean(verdicts) > 0.5)

    def _call(self, theta: np.ndarray, covariance: np.ndarray, iterations: np.ndarray) -> Any:
        def part(own: Any) -> Any:
            return to_host(self._program(*cast(own, self._dtype), iterations))

        if self._parts == 1:
            return part((theta, covariance))
        pairs = zip(*(np.split(x, self._parts, -1) for x in (theta, covariance)), strict=True)
        results = in_parallel(part, pairs)
        return jax.tree.map(lambda *x: np.concatenate(x, -1), *results)


def _climb(kernel: Kernel, _: None, theta: Array, covariance: Array, iterations: Array) -> Any:
    if len(covariance) == 0:
        return None, *kernel.target.value_and_grad(theta)
    return climb(kernel.target.value_and_grad, theta, covariance, iterations)


def _value(kernel: Kernel, _: None, theta: Array, *unused: Array) -> Any:
    return None, kernel.target.log_density(theta), theta * 0
