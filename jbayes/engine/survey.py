"""The log density and its gradient at a handful of points, called from the host."""

import numpy as np

from jbayes.engine.chunk import Kernel
from jbayes.engine.workers import Workers
from jbayes.numerics.records import Array

SCOUTS = 16


class Survey:
    """Evaluates points (data set, point, size), 16 at a time, with one compiled program."""

    def __init__(self, workers: Workers, wants_gradient: bool) -> None:
        space = workers.kernel.target.space
        # The sampler is left out, so that all samplers share this program.
        self._workers = workers.with_kernel(Kernel(None, workers.kernel.target, None, (), (), 0))  # type: ignore[arg-type]
        like = np.zeros((workers.layout.datasets, space.size, SCOUTS))
        self.why_no_gradient = "" if wants_gradient and not space.discrete else "not wanted"
        if not self.why_no_gradient:
            try:
                self._evaluate = self._workers.by_dataset(_value_and_grad, None, like)
            except (ValueError, TypeError, NotImplementedError) as error:
                self.why_no_gradient = str(error).strip().partition("\n")[0].partition(". ")[0]
        if self.why_no_gradient:
            self._evaluate = self._workers.by_dataset(_value, None, like)

    @property
    def has_gradient(self) -> bool:
        return not self.why_no_gradient

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        count = points.shape[1]
        if count % SCOUTS:
            points = points[:, np.minimum(np.arange(-(-count // SCOUTS) * SCOUTS), count - 1)]
        parts = [self._evaluate(points[:, i : i + SCOUTS].mT) for i in range(0, count, SCOUTS)]
        values, gradients = (
            np.concatenate(x, axis=-1, dtype=float) for x in zip(*parts, strict=True)
        )
        return values[:, :count], gradients.mT[:, :count]

    def usable(self, points: np.ndarray, needs_gradient: bool) -> np.ndarray:
        values, gradients = self(points)
        return np.isfinite(values) & (np.isfinite(gradients).all(-1) | (not needs_gradient))

    def explain(self, points: np.ndarray, dataset: int, row: int, given: bool) -> str:
        """Why a point cannot be a start."""
        value = self(points[:, row : row + 1])[0][dataset, 0]
        where = "at init" if given else "at the starting points tried"
        if np.isfinite(value):
            return (
                f"The gradient of log_density is not finite {where}. A jnp.where whose unused "
                "branch is NaN does this. Mend that, or use jb.AdaptiveMetropolis()."
            )
        if value == np.inf:
            return f"log_density is +inf {where}. Look for a wrong sign or a division by zero."
        return (
            f"log_density is {'NaN' if np.isnan(value) else '-inf'} {where}. Declare each bound as "
            "a support, such as jb.positive(), or pass an init where the density is positive."
        )

    def gradient_misleads(self, points: np.ndarray) -> bool:
        """Whether the gradient fails to add up to the change in density, as on a staircase."""
        verdicts = []
        for index in range(3):
            start, along = (
                points[:, index, None],
                points[:, index + 1, None] - points[:, index, None],
            )
            step = along / 4 / (SCOUTS - 1)
            values, gradients = self(start + step * np.arange(SCOUTS)[:, None])
            slopes = np.vecdot(gradients, step)
            # On a smooth stretch, each rise lies between the slopes at its two ends.
            rises, ends = np.diff(values), np.sort([slopes[:, 1:], slopes[:, :-1]], axis=0)
            unexplained = np.abs(rises - rises.clip(*ends))
            error, size = (
                np.where(np.isfinite(rises), x, 0).sum(1) for x in (unexplained, abs(rises))
            )
            verdicts.append(~(error <= 0.25 * size + 1e-9))
        return bool(np.mean(verdicts) > 0.5)


def _value_and_grad(kernel: Kernel, _: None, theta: Array) -> tuple[Array, Array]:
    return kernel.target.value_and_grad(theta)


def _value(kernel: Kernel, _: None, theta: Array) -> tuple[Array, Array]:
    return kernel.target.log_density(theta), theta * 0
