"""The 5% and 95% points of each scale parameter in `funnels`, by quadrature where that can be done."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import integrate, interpolate, optimize, special, stats

import jbayes as jb
from benchmarks import funnels, reference

LEVELS = np.array([0.05, 0.95])


class Tails(NamedTuple):
    low: float
    high: float
    # The effective sample size of a reference that was simulated.
    ess: float = math.inf


def errors(fit: jb.Fit, tails: dict[str, Tails]) -> np.ndarray:
    """(scale, side, [mass beyond the point less 0.05, its variance, the reference's variance])."""
    rows, flat = [], dict(zip(fit.raw.labels, _scalars(fit), strict=False))
    for label, (low, high, ess) in tails.items():
        beyond = np.stack([flat[label] < low, flat[label] > high], axis=-1)
        table = jb.Fit.from_draws({"beyond": 1.0 * beyond}).summary()
        # The error that a right run would have: a run that misses a tail must not set its own.
        effective = np.nan_to_num((table["sd"] / table["mcse"]) ** 2, nan=beyond.size / 2)
        rows.append(np.stack([table["mean"] - 0.05, 0.0475 / effective, [0.0475 / ess] * 2], -1))
    return np.array(rows)


def z_scores(runs: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Of each run, and of all runs pooled."""
    error, own, shared = np.moveaxis(np.array(runs), -1, 0)
    pooled = error.mean(0) / np.sqrt(own.mean(0) / len(runs) + shared[0])
    return error / np.sqrt(own + shared), pooled


def _scalars(fit: jb.Fit) -> Any:
    for array in fit.draws.values():
        yield from np.moveaxis(array.reshape(*array.shape[:2], -1), -1, 0)


def on_grid(log_density: Callable[..., Any], **ranges: tuple[float, float, int]) -> list[Tails]:
    """The margins of a density of positive numbers, by the trapezoid rule in their logarithms."""
    axes = [np.linspace(math.log(low), math.log(high), n) for low, high, n in ranges.values()]
    logs = np.meshgrid(*axes, indexing="ij")
    height = log_density(*np.exp(logs)) + sum(logs)
    density, found = np.exp(height - height.max()), []
    for index, axis in enumerate(axes):
        margin = np.moveaxis(density, index, 0).reshape(len(axis), -1).sum(1)
        fine = np.linspace(axis[0], axis[-1], 20_001)
        smooth = np.exp(interpolate.CubicSpline(axis, np.log(margin + 1e-300))(fine))
        mass = integrate.cumulative_trapezoid(smooth, initial=0)
        found.append(Tails(*np.exp(np.interp(LEVELS, mass / mass[-1], fine))))
    return found


def normal_marginal(y: np.ndarray, blocks: list[np.ndarray], sds: list[Any], noise: Any) -> Any:
    """log p(y) where y = Σ block @ effects + errors, and each block's effects have one of `sds`."""
    Z, widths = np.hstack(blocks), [block.shape[1] for block in blocks]
    cross, right = Z.T @ Z, Z.T @ y

    def one(noise: float, *sds: float) -> float:
        scale = np.repeat(sds, widths) / noise
        root = np.linalg.cholesky(np.eye(len(scale)) + scale[:, None] * cross * scale)
        explained = np.linalg.solve(root, scale * right)
        squares = (y @ y - explained @ explained) / noise**2
        return -len(y) * math.log(noise) - np.log(root.diagonal()).sum() - squares / 2

    return np.vectorize(one)(noise, *sds)


def indicators(index: np.ndarray) -> np.ndarray:
    return np.eye(index.max() + 1)[index]


def schools(stretch: float = 1.0) -> dict[str, Tails]:
    y, sd = stretch * funnels.SCHOOLS["y"], funnels.SCHOOLS["sd"]
    blocks = [1 / sd[:, None], np.diag(1 / sd)]

    def log_density(tau: Any) -> Any:
        return normal_marginal(y / sd, blocks, [5, tau], 1) + stats.cauchy.logpdf(tau, 0, 5)

    return {"tau": on_grid(log_density, tau=(1e-6, 500, 200))[0]}


def baseball() -> dict[str, Tails]:
    def log_density(odds: Any, excess: Any) -> Any:
        m, kappa, hits = odds / (1 + odds), 1 + excess, funnels.HITS[:, None, None]
        likelihood = stats.betabinom.logpmf(hits, 45, m * kappa, (1 - m) * kappa).sum(0)
        return likelihood - 2.5 * np.log(kappa) - 2 * np.log1p(odds)

    low, high, _ = on_grid(log_density, odds=(0.1, 1.3, 80), excess=(0.1, 1e7, 150))[1]
    return {"kappa": Tails(1 + low, 1 + high)}


def neal() -> dict[str, Tails]:
    return {"v": Tails(*stats.norm.ppf(LEVELS, 0, 3))}


def pilots() -> dict[str, Tails]:
    d = funnels.hard_data("pilots")
    blocks = [np.ones((40, 1)), indicators(d["group_id"]), indicators(d["scenario_id"])]
    found = on_grid(
        lambda a, b, noise: normal_marginal(d["y"], blocks, [200**0.5, a, b], noise),
        a=(1e-6, 20, 50),
        b=(0.05, 10, 36),
        noise=(0.12, 0.55, 20),
    )
    return {f"sigma[{index}]": tails for index, tails in enumerate(found)}


def radon() -> dict[str, Tails]:
    d = funnels.hard_data("radon")
    fixed = np.column_stack([np.ones(919), d["log_uppm"], d["floor_measure"]])

    def log_density(county: Any, noise: Any) -> Any:
        blocks = [fixed, indicators(d["county_idx"])]
        likelihood = normal_marginal(d["log_radon"], blocks, [10, county], noise)
        return likelihood - (county**2 + noise**2) / 2

    found = on_grid(log_density, county=(1e-5, 0.6, 90), noise=(0.64, 0.84, 20))
    return {f"sigma[{index}]": tails for index, tails in enumerate(found)}


def simulated(name: str, scale: str) -> dict[str, Tails]:
    published = reference.read_json(reference.FOLDER / "hard" / f"{name}.json")
    low, _, high = published["quantiles"][scale]
    return {scale: Tails(low, high, published["smallest_ess"])}


def by_importance(
    log_density: Callable[[np.ndarray], np.ndarray], start: np.ndarray
) -> list[Tails]:
    """For the exponential of each coordinate, from t draws around the mode."""
    mode = optimize.minimize(
        lambda x: -log_density(x[None])[0], start, method="BFGS", options={"gtol": 1e-2}
    )
    mean, covariance = mode.x, mode.hess_inv
    for count in (2000, 2000, 40_000):
        proposal = stats.multivariate_t(mean, covariance, df=5, seed=count)
        points = proposal.rvs(count)
        heights = np.concatenate([log_density(part) for part in np.split(points, count // 200)])
        weights = special.softmax(heights - proposal.logpdf(points))
        mean, covariance = weights @ points, np.cov(points.T, aweights=weights)
    ends = np.quantile(points, LEVELS, axis=0, weights=weights, method="inverted_cdf")
    return [Tails(*np.exp(own), 1 / (weights @ weights)) for own in ends.T]


def traffic() -> dict[str, Tails]:
    d, (nodes, weights) = funnels.traffic_data(), np.polynomial.hermite_e.hermegauss(12)
    y, units = d["y"][:, None], np.array([1, 1, 1, 0.01])

    def log_density(points: np.ndarray) -> np.ndarray:
        b, s = points[:, :4] * units, np.exp(points[:, 4])
        mean, sd = (b @ d["X"].T)[..., None], s[:, None, None]
        # Each row's nodes are put where its own effect lies.
        width = (y + sd**-2) ** -0.5
        log_rate = width**2 * (y * np.log(y) + mean / sd**2) + width * nodes
        terms = y * log_rate - np.exp(log_rate) - ((log_rate - mean) / sd) ** 2 / 2 + nodes**2 / 2
        rows = special.logsumexp(terms + np.log(width / sd), -1, weights)
        return rows.sum(1) - (b**2).sum(1) / 200 - s**2 / 2 + points[:, 4]

    return {"s": by_importance(log_density, np.array([3, 0, 0, 0, -1.0]))[-1]}


REFERENCES: dict[str, Callable[[], dict[str, Tails]]] = {
    "schools": schools,
    "schools_doubled": functools.partial(schools, 2.0),
    "baseball": baseball,
    "neal_10": neal,
    "neal_100": neal,
    "seeds": functools.partial(simulated, "seeds", "tau"),
    "pilots": pilots,
    "radon": radon,
    "peregrines": functools.partial(simulated, "peregrines", "sigma"),
    "traffic": traffic,
}
