"""Posterior distributions from quadrature, as mixtures, in NumPy. Components are on the first axis."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

# Nodes this far below the peak, in log density, hold less than 1e-13 of the mass.
_NEGLIGIBLE = 30.0
_REFINEMENT = 64
_BLOCK_ENTRIES = 2**20


class LogGrid:
    """The distribution of x > 0, from the log density of t = log x up to a constant.

    The trapezoid rule on the whole line converges geometrically as `step` shrinks. Beyond `high`
    the density of t is taken to fall as exp(−index t), so moments exist below the order `index`.
    """

    def __init__(
        self, log_density: Callable[[Any], Any], low: float, high: float, step: float, index: float
    ) -> None:
        self._log_density, self._step, self._index = log_density, step, index
        self._points = np.arange(low, high + step, step)
        self._logs = self._evaluate(self._points)
        self.log_integral = self._log_moment(0)
        kept = self._logs > self._logs.max() - _NEGLIGIBLE
        self.nodes = self._points[kept]
        self.weights = special.softmax(self._logs[kept])
        self._cdf: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def mean(self) -> float:
        return math.exp(self._log_moment(1) - self.log_integral)

    @property
    def sd(self) -> float:
        first, second = (self._log_moment(order) - self.log_integral for order in (1, 2))
        return math.exp(first) * math.sqrt(math.expm1(second - 2 * first))

    def quantile(self, probability: Any) -> Any:
        if self._cdf is None:
            fine = (self.nodes[:, None] + np.arange(_REFINEMENT) * self._step / _REFINEMENT).ravel()
            mass = special.softmax(self._evaluate(fine))
            self._cdf = mass.cumsum() - mass / 2, fine
        return np.exp(np.interp(probability, *self._cdf))

    def _evaluate(self, points: np.ndarray) -> np.ndarray:
        blocks = np.array_split(points, len(points) // 2048 + 1)
        return np.concatenate([self._log_density(block) for block in blocks])

    def _log_moment(self, order: int) -> float:
        if order >= self._index:
            return math.nan
        logs = self._logs + order * self._points
        decay = (self._index - order) * self._step
        logs[-1] -= math.log(-math.expm1(-decay))  # The rest is a geometric series.
        return float(special.logsumexp(logs)) + math.log(self._step)


@dataclass(frozen=True)
class StudentMixture:
    """For each column of `loc` and `scale`, a mixture of t distributions; of normal ones if df is ∞."""

    weights: np.ndarray
    df: float
    loc: np.ndarray
    scale: np.ndarray
    # Moments exist below this order, which the mixing distribution may make smaller than df.
    index: Any = math.inf

    @property
    def mean(self) -> np.ndarray:
        return np.where(np.minimum(self.df, self.index) > 1, self.weights @ self.loc, np.nan)

    @property
    def sd(self) -> np.ndarray:
        inflation = 1 / (1 - 2 / self.df) if self.df > 2 else np.nan
        variance = self.weights @ (inflation * self.scale**2 + (self.loc - self.mean) ** 2)
        return np.where(self.index > 2, np.sqrt(variance), np.nan)

    def cdf(self, x: Any) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            standard = (x - self.loc) / self.scale
        normal = self.df == math.inf
        return self.weights @ (
            special.ndtr(standard) if normal else special.stdtr(self.df, standard)
        )

    def quantile(self, probability: float) -> np.ndarray:
        normal = self.df == math.inf
        point = special.ndtri(probability) if normal else special.stdtrit(self.df, probability)
        each = self.loc + self.scale * point
        if len(self.weights) == 1:
            return each[0]
        unit = self.scale[self.weights.argmax()]
        return _invert(self.cdf, probability, each, self.weights, unit)


@dataclass(frozen=True)
class RootInverseGammaMixture:
    """The distribution of sigma when 1/sigma² is a mixture of gamma distributions with one shape."""

    weights: np.ndarray
    shape: float
    rate: np.ndarray

    @property
    def mean(self) -> float:
        if self.shape <= 0.5:
            return math.nan
        return float(self.weights @ np.sqrt(self.rate) / special.poch(self.shape - 0.5, 0.5))

    @property
    def sd(self) -> float:
        if self.shape <= 1:
            return math.nan
        return math.sqrt(self.weights @ self.rate / (self.shape - 1) - self.mean**2)

    def cdf(self, x: Any) -> np.ndarray:
        return self.weights @ special.gammaincc(self.shape, self.rate[:, None] / np.square(x))

    def quantile(self, probability: float) -> np.ndarray:
        each = np.sqrt(self.rate / special.gammainccinv(self.shape, probability))[:, None]
        if len(self.weights) == 1:
            return each[0]
        return _invert(self.cdf, probability, each, self.weights, each.min(0) / self.shape**0.5)


@dataclass(frozen=True)
class InBlocks:
    """A distribution for each of many rows, built a block at a time so that memory stays bounded."""

    law: Callable[[slice], Any]
    rows: int
    entries_a_row: int

    @property
    def mean(self) -> np.ndarray:
        return self._joined(lambda law: law.mean)

    @property
    def sd(self) -> np.ndarray:
        return self._joined(lambda law: law.sd)

    def quantile(self, probability: float) -> np.ndarray:
        return self._joined(lambda law: law.quantile(probability))

    def _joined(self, statistic: Callable[[Any], np.ndarray]) -> np.ndarray:
        step = max(_BLOCK_ENTRIES // self.entries_a_row, 1)
        starts = range(0, max(self.rows, 1), step)
        return np.concatenate([statistic(self.law(slice(s, s + step))) for s in starts])


def _invert(
    cdf: Callable[[Any], Any], probability: float, each: np.ndarray, weights: np.ndarray, unit: Any
) -> np.ndarray:
    """A mixture's quantile, by secants within the range of `each` component's own."""
    low, high, x = each.min(0), each.max(0), weights @ each
    slope, gap = np.exp(-(special.ndtri(probability) ** 2) / 2) / 2.5, cdf(x) - probability
    done = np.zeros(x.shape, bool)
    with np.errstate(divide="ignore", invalid="ignore"):
        slope = slope / unit
        for attempt in range(200):
            low, high = np.where(gap < 0, x, low), np.where(gap > 0, x, high)
            done |= (np.abs(gap) < 1e-11 * min(probability, 1 - probability) + 1e-15) | (
                high - low <= 4 * np.spacing(np.abs(x))
            )
            if done.all():
                break
            guess = x - gap / slope
            trusted = (guess > low) & (guess < high) & (attempt < 20)
            guess = np.where(done, x, np.where(trusted, guess, (low + high) / 2))
            new_gap = cdf(guess) - probability
            slope, x, gap = (new_gap - gap) / (guess - x), guess, new_gap
    return x
