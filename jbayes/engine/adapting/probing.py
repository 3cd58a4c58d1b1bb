"""Which coordinates interact in the log density, found by finite differences of the gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jbayes.model.space import Space
from jbayes.numerics.metric import Dense, eigen

PROBES = 16
# A parameter with at most this many coordinates is probed one coordinate at a time.
_SMALL = 4
_MOST_HYPERPARAMETERS_IN_A_BLOCK = 8
_MOST_PARTS = 48


@dataclass
class Probe:
    """Arrays are (point, size)."""

    # Gives log densities and gradients.
    evaluate: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    # Points where chains are, and at each a step of about one conditional sd, with random signs.
    points: np.ndarray
    steps: np.ndarray
    # The posterior's sd in each entry, and the gradient's usual size.
    spread: np.ndarray
    slope: np.ndarray
    rounding: float

    @staticmethod
    def around(
        evaluate: Any, x: np.ndarray, gradient: np.ndarray, chains: int, dtype: Any
    ) -> "Probe":
        """`x` and `gradient` are (size, point), with chains varying fastest."""
        low, high = np.quantile(x, [0.16, 0.84], axis=1)
        spread, chosen = (high - low) / 2, np.linspace(0, x.shape[1] - 1, PROBES).astype(int)
        by_chain = np.sqrt((gradient.reshape(len(x), -1, chains) ** 2).mean(1))
        signs = np.random.default_rng(0).choice([-1, 1], (PROBES, len(x)))
        steps = signs * np.minimum(0.3 / by_chain[:, chosen % chains].T, spread / 2)
        slope, rounding = np.median(by_chain, axis=1), float(np.finfo(dtype).eps)
        return Probe(evaluate, x[:, chosen].T, steps, spread, slope, rounding)

    def parts(self, space: Space) -> list[np.ndarray]:
        """Single coordinates, and blocks of exchangeable ones, from the smallest to the largest."""
        found: list[np.ndarray] = []
        for name, place in space.slices().items():
            entries, shape = np.arange(place.start, place.stop), space[name].shape
            if len(shape) != 2 or min(shape) > _SMALL:
                blocks = [entries]
            elif np.prod(shape) == len(entries):
                blocks = list(np.moveaxis(entries.reshape(shape), np.argmin(shape), 0))
            else:
                # No two entries of a small covariance matrix are alike.
                blocks = list(entries[:, None]) if shape[0] == shape[1] else [entries]
            for block in blocks:
                singles = block if len(block) <= _SMALL else self._hyperparameters_in(block)
                found += [*singles[:, None], np.setdiff1d(block, singles)]
        found = sorted(filter(len, found), key=len)
        if len(found) > _MOST_PARTS:
            found = found[: _MOST_PARTS - 8] + found[-8:]
        return found

    def response(
        self, part: np.ndarray, shift: np.ndarray, apart: list[slice]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The coordinates whose gradient a shift of `part` changes, and the change in log curvature.

        The curvature of each slice in `apart` is measured with the others held still.
        """
        move, steps = np.zeros(self.points.shape[1]), np.zeros((1 + len(apart), *self.steps.shape))
        for own, entries in zip(steps[1:], apart, strict=True):
            own[:, entries] = self.steps[:, entries]
        move[part], steps[..., part] = shift, 0
        places = np.array([self.points + move + steps, self.points - move + steps])
        up, down = self._gradient(places.reshape(-1, len(move))).reshape(places.shape)
        ratio = ((up[1:] - up[0]) * steps[1:]).sum(0) / ((down[1:] - down[0]) * steps[1:]).sum(0)
        change = np.nan_to_num(np.log(abs(ratio)), posinf=0, neginf=0)
        return self._differ(up[0], down[0]).any(0), change

    def acts_as_scale(self, part: np.ndarray, effects: np.ndarray) -> bool:
        """Whether shifting `part` changes the gradient of `effects` in opposite ways on their two sides.

        A scale does. An intercept changes the curvature too, but shifts the gradient the same way
        wherever the effects are.
        """
        own, signs = self.points[:, effects], (-1) ** np.arange(len(effects))
        # On a ridge the effects' own sds are vast, and a move of that size would overflow.
        near = (
            np.ptp(own) + 3 * self.spread[effects]
            if len(effects) <= _SMALL
            else 4 * np.ptp(own[0]) + 0 * signs
        )
        # In a series, one scale acts on smooth moves and another on alternating ones. Both are
        # tried.
        moves = np.array([way * far for way in (1, signs) for far in (near, near + abs(own).max())])
        points = np.tile(self.points[0], (len(moves), 2, 2, 1))
        points[..., effects] += moves[:, None, None] * np.array([1, -1])[:, None, None]
        points[..., part] += np.multiply.outer([1, -1], self.spread[part])
        gradients = self._gradient(points.reshape(PROBES, -1)).reshape(points.shape)[..., effects]
        push = gradients[:, :, 0] - gradients[:, :, 1]
        return bool(((push[:, 0] * push[:, 1] < 0).mean(1) > 0.7).any())

    def couples(self, scale: np.ndarray, one: np.ndarray, other: np.ndarray) -> bool:
        """Whether shifting `scale` changes the curvature between two blocks, group by group."""
        points = np.tile(self.points[: PROBES // 4], (2, 2, 1, 1))
        points[..., scale] += np.array([0.25, -0.25])[:, None, None, None]
        points[:, 1][..., other] += self.steps[: PROBES // 4, other]
        gradients = self._gradient(points.reshape(PROBES, -1)).reshape(points.shape)[..., one]
        up, down = gradients[:, 1] - gradients[:, 0]
        return bool(np.median(abs(up - down) / abs(up + down)) > 0.01)

    def sole_parents(self, block: np.ndarray) -> np.ndarray:
        """For every entry, the one entry of `block` that its gradient depends on, or −1."""
        places = np.arange(len(block))
        bits = places >> np.arange(max(len(block) - 1, 1).bit_length())[:, None] & 1 > 0
        on, off = np.split(self._changed_by(block, np.vstack([bits, ~bits])), 2)
        place = (on << np.arange(len(bits))[:, None]).sum(0)
        return np.where((on != off).all(0), block[np.minimum(place, len(block) - 1)], -1)

    def common_axes(self, entries: np.ndarray, scale: np.ndarray) -> Dense:
        """A basis in which the curvature among `entries` is diagonal at two values of `scale`."""
        move = np.zeros(self.points.shape[1])
        move[scale] = np.maximum(self.spread[scale], 0.5)
        one, other = (self._curvature(entries, self.points[0] + sign * move) for sign in (1, -1))
        whole = Dense.from_covariance(one + other).inverted()
        axes = eigen(whole.factor.T @ one @ whole.factor)[1]
        return whole.stretched(axes, np.ones(len(entries)))

    def tail_powers(self, part: np.ndarray, distance: np.ndarray) -> np.ndarray:
        """For each entry, the smaller of the powers at which the density falls on its two sides."""
        offsets = np.repeat([distance, -distance], PROBES // 2, axis=0)
        points = self.points.copy()
        points[:, part] = np.median(self.points[:, part], axis=0) + offsets
        log_densities, gradients = self.evaluate(points)
        powers = np.where(
            np.isfinite(log_densities)[:, None], -gradients[:, part] * offsets, np.inf
        )
        return np.median(np.nan_to_num(abs(powers), nan=np.inf).reshape(2, -1, len(part)), 1).min(0)

    def _hyperparameters_in(self, block: np.ndarray) -> np.ndarray:
        """The few coordinates that interact with most others, as when all parameters are one vector."""
        tried = np.unique(np.linspace(0, len(block) - 1, PROBES - 1).astype(int))
        counts = self._changed_by(block, tried[:, None] == np.arange(len(block)))[:, block].sum(0)
        found = block[counts >= 4]
        return (
            found
            if len(found) <= min(_MOST_HYPERPARAMETERS_IN_A_BLOCK, len(block) / 2)
            else found[:0]
        )

    def _changed_by(self, block: np.ndarray, moved: np.ndarray) -> np.ndarray:
        """(move, entry), where each row of `moved` says which entries of the block take a step."""
        points = self.points[:1].repeat(len(moved) + 1, axis=0)
        points[1:, block] += moved * self.steps[0, block]
        gradients = self._gradient(points)
        return self._differ(gradients[1:], gradients[:1])

    def _curvature(self, entries: np.ndarray, point: np.ndarray) -> np.ndarray:
        points, steps = point[None].repeat(len(entries) + 1, axis=0), self.steps[0, entries] / 10
        points[np.arange(1, len(points)), entries] += steps
        gradients = self._gradient(points)[:, entries]
        curvature = (gradients[0] - gradients[1:]) / steps[:, None]
        return (curvature + curvature.T) / 2

    def _gradient(self, points: np.ndarray) -> np.ndarray:
        return self.evaluate(points)[1]

    def _differ(self, one: np.ndarray, other: np.ndarray) -> Any:
        return abs(one - other) > 100 * self.rounding * (abs(one) + self.slope)
