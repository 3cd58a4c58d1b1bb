"""A model's Bayes factor and shrinkage under a g-prior, from its size and R² alone.

The same code serves NumPy and JAX. `width` is the number of columns, and `unexplained` is 1 − R².
With the shrinkage factor s = g / (1 + g), `slack` is 1 − s.
"""

import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np
from scipy import special

from jbayes import priors
from jbayes.models.linear.canonical import Mixing
from jbayes.numerics.records import Array, Record

# Elimination on a Gram matrix cannot tell a smaller 1 − R² from 0.
LEAST_UNEXPLAINED = 1e-12
_SPACING = 1 / 40
# From values at −1, 0, 1 and 2 to the coefficients of the cubic through them.
_CUBIC = np.linalg.inv(np.vander(np.arange(-1.0, 3), increasing=True))


def log_bayes_factor(
    g: Array, df: Array, width: Array, unexplained: Array, xp: ModuleType = np
) -> Array:
    """Against the model with no candidate term. `df` is the rows less the columns always in."""
    return (df - width) / 2 * xp.log1p(g) - df / 2 * xp.log1p(g * unexplained)


class Fixed(Record):
    df: Array
    g: Array

    def g_of(self, width: Array, unexplained: Array, xp: ModuleType = np) -> Array:
        return self.g

    def log_factor(self, width: Array, unexplained: Array, xp: ModuleType = np) -> Array:
        return log_bayes_factor(self.g_of(width, unexplained, xp), self.df, width, unexplained, xp)

    def slack(self, width: Array, unexplained: Array) -> tuple[Array, Array]:
        """The posterior means of 1 − s and of its square."""
        slack = 1 / (1 + self.g_of(width, unexplained))
        return slack, slack**2

    def draw_g(self, generator: np.random.Generator, width: int, unexplained: Array) -> Array:
        return np.broadcast_to(self.g_of(width, unexplained), unexplained.shape)


class Estimated(Fixed):
    """Local empirical Bayes: each model takes the g that maximises its marginal likelihood."""

    def g_of(self, width: Array, unexplained: Array, xp: ModuleType = np) -> Array:
        f_ratio = (1 / unexplained - 1) * (self.df - width) / xp.maximum(width, 1)
        return xp.maximum(f_ratio - 1, 0.0)


class IntegratedG(Record):
    """Integrals over g, tabulated once for each width and interpolated by cubics."""

    df: Array
    mixing: Mixing
    # For the log Bayes factor and the logs of both slacks: (power, width, interval).
    tables: tuple[Array, Array, Array]

    @staticmethod
    def tabulate(df: float, mixing: Mixing, widest: int, least_unexplained: float) -> "IntegratedG":
        intervals = int(np.log1p(-df * math.log(least_unexplained) / 4) / _SPACING) + 2
        depth = np.expm1(np.arange(-1, intervals + 2) * _SPACING) * 4 / df
        values = np.zeros((3, widest + 1, len(depth)))
        for width in range(1, widest + 1):
            g, logs, step = _integrand(df, mixing, width, np.exp(-depth))
            peak = logs.max(1)
            sums = np.exp(logs - peak[:, None]) @ (1 + g[:, None]) ** -np.arange(3.0)
            # What is taken out here leaves a function that is nearly straight.
            values[0, width] = np.log(sums[:, 0] * step) + peak - (df - width) / 2 * depth
            values[1:, width] = np.log(sums[:, 1:] / sums[:, :1]).T
        values[0, 0] = -df / 2 * depth
        windows = np.lib.stride_tricks.sliding_window_view(values, 4, axis=-1)
        first, second, third = np.ascontiguousarray(np.moveaxis(windows @ _CUBIC.T, -1, 1))
        return IntegratedG(df, mixing, (first, second, third))

    def log_factor(self, width: Array, unexplained: Array, xp: ModuleType = np) -> Array:
        depth = -xp.log(unexplained)
        (rest,) = self._interpolated(self.tables[:1], width, depth, xp)
        return rest + (self.df - width) / 2 * depth

    def slack(self, width: Array, unexplained: Array) -> tuple[Array, Array]:
        first, second = self._interpolated(self.tables[1:], width, -np.log(unexplained), np)
        return np.exp(first), np.exp(second)

    def draw_g(self, generator: np.random.Generator, width: int, unexplained: Array) -> Array:
        g, logs, step = _integrand(float(self.df), self.mixing, max(width, 1), unexplained, 4)
        cdf = special.softmax(logs, axis=1).cumsum(1)
        node = (cdf[:, :-1] < generator.random((len(cdf), 1))).sum(1)
        return g[node] * np.exp(step * (generator.random(len(node)) - 0.5))

    def _interpolated(
        self, tables: Sequence[Array], width: Array, depth: Array, xp: ModuleType
    ) -> list[Array]:
        _, widths, intervals = tables[0].shape
        position = xp.clip(xp.log1p(depth * (self.df / 4)) / _SPACING, 0, intervals - 1)
        interval = position.astype(int)
        x, cell = position - interval, xp.minimum(width, widths - 1) * intervals + interval
        cubics = ([xp.take(c, cell, mode="clip") for c in table.reshape(4, -1)] for table in tables)
        return [a + x * (b + x * (c + x * d)) for a, b, c, d in cubics]


Score = Fixed | IntegratedG


def score_of(prior: priors.Zellner, rows: int, df: int, widest: int, least: float) -> Score:
    """`least` is a lower bound on 1 − R² over all models."""
    if mixing := Mixing.of(prior, rows):
        return IntegratedG.tabulate(float(df), mixing, widest, max(least, LEAST_UNEXPLAINED))
    if isinstance(prior, priors.G):
        return Fixed(float(df), float(prior.g or rows))
    return Estimated(float(df), 0.0)


def _integrand(
    df: float, mixing: Mixing, width: int, unexplained: Array, fineness: int = 1
) -> tuple[Array, Array, float]:
    """Values of g, evenly spaced in log g; the log posterior of log g there; and the spacing."""
    index = width / 2 + float(mixing.shape)
    step = 0.8 / math.sqrt(index + 3) / fineness
    low = (-22 if mixing.hyper else math.log(mixing.scale) - 5) - math.log1p(index)
    high = math.log((df + mixing.scale) / unexplained.min()) + 2 + 22 / index
    g = np.exp(np.arange(low, high, step))
    logs = log_bayes_factor(g, df, width, unexplained[:, None])
    logs += mixing.log_density(g) + np.log(g)
    return g, logs, step
