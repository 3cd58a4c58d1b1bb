"""Diagnostics and estimates for each scalar quantity, in cache-sized blocks on all cores."""

import functools
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

from jbayes.numerics.arrays import Workspace, namespace
from jbayes.numerics.programs import to_host
from jbayes.numerics.records import Array
from jbayes.numerics.shapes import ScalarDraws
from jbayes.numerics.threads import cores, in_parallel, single_threaded_blas
from jbayes.results import agreement, tails
from jbayes.results.agreement import Halves
from jbayes.results.ess import effective_size
from jbayes.results.ranks import middle, normal_scores

# Named arrays with one entry for each scalar quantity.
Columns = dict[str, np.ndarray]

QUANTILES = {"q2.5": 0.025, "q50": 0.5, "q97.5": 0.975}
# The draws that are worked on at once, in a core's cache and on an accelerator.
_BLOCK, _DEVICE_BLOCK = 2**17, 2**23
# A chain that never moves is stuck if the others moved this often.
_MOVES_TO_BE_STUCK = 50


def by_blocks(function: Callable[[np.ndarray], Columns], arrays: Iterable[np.ndarray]) -> Columns:
    """Apply `function` to the rows of arrays (quantity, draw, chain), and join the results."""

    def apply(pieces: list[np.ndarray]) -> Columns:
        with np.errstate(all="ignore"):
            return function(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))

    with single_threaded_blas():
        return _joined(in_parallel(apply, _blocks(to_host(list(arrays)), _BLOCK, cores())))


def screen(arrays: Iterable[Array], groups: np.ndarray, workspace: Workspace) -> Columns:
    """Rough diagnostics of the rows of arrays (quantity, draw, chain), on the workspace's device."""
    if workspace.device is None:
        return by_blocks(functools.partial(diagnose, groups=groups, rough=True), arrays)
    results = []
    for pieces in _blocks(list(arrays), _DEVICE_BLOCK, 1):
        results.append(workspace.run(screen_block, pieces, groups=tuple(groups.tolist())))
    return _joined(jax.tree.map(np.array, results))


def screen_block(pieces: list[Array], *, groups: tuple[int, ...]) -> Columns:
    return diagnose(namespace(*pieces).concatenate(pieces), np.array(groups), rough=True)


def _joined(results: list[Columns]) -> Columns:
    return {name: np.concatenate([result[name] for result in results]) for name in results[0]}


def diagnose(draws: ScalarDraws, groups: np.ndarray, rough: bool = False) -> Columns:
    """ESS, R-hats and the other evidence for a verdict. `groups` says which chains share a start.

    `rough` approximates rank normalisation by a smooth bounded function. That takes a fifth of the
    time, and runs in JAX too.
    """
    xp, split = namespace(draws), agreement.split_in_halves(draws)
    rows, flat = len(split), split.reshape(len(split), -1)
    finite = xp.isfinite(draws).all(axis=(1, 2))
    if xp is not np or not finite.all():
        flat = xp.where(finite[:, None], flat, 0)
    # Four series for each quantity: folded and plain normal scores, and indicators of the two 5%
    # tails.
    parts, constant = (_squashed if rough else _ranked)(flat)
    series, constant = xp.stack(parts, dtype=np.float32), constant & finite
    if draws.shape[1] % 2 and not rough:
        # The tail quantiles include each chain's middle draw, which splitting in halves leaves out.
        low, high = np.quantile(draws * 1.0, [0.05, 0.95], axis=(1, 2), method="lower")[..., None]
        series[2], series[3] = flat <= low, flat > high
    series = series.reshape(-1, *split.shape[1:])
    halves, labels = Halves.of(series[: 2 * rows]), agreement.half_chain_groups(groups)
    spread_ess, *ess = effective_size(series).reshape(4, rows)
    changes = draws[:, 1:] != draws[:, :-1]
    moved, typical = changes.any(axis=1), changes[..., :64].sum((1, 2)) / min(len(groups), 64)
    both = {
        "r_hat": agreement.split_r_hat(halves),
        "r_hat_nested": agreement.nested_r_hat(halves, labels),
        "drift": agreement.drift(halves),
        "separation": agreement.separation(series[: 2 * rows], halves),
        "stuck": xp.tile((~moved).sum(axis=1) * (typical >= _MOVES_TO_BE_STUCK), 2),
    }
    return {
        "ess_bulk": xp.where(finite, ess[0], np.nan),
        "ess_spread": spread_ess,
        "ess_tail": xp.where(finite, xp.minimum(ess[1], ess[2]), np.nan),
        **{
            n: xp.where(finite & ~constant, xp.fmax(x[:rows], x[rows:]), np.nan)
            for n, x in both.items()
        },
        "finite": finite,
        "constant": constant,
        "frozen": ~moved.any(axis=1) & (draws.shape[1] > 1),
    }


def _ranked(flat: np.ndarray) -> tuple[list[Array], Array]:
    """The four series as Vehtari et al. (2021) define them, and which rows are constant."""
    location, spread, order = normal_scores(flat)
    last = flat.shape[1] - 1
    ranks = [int(0.05 * last), int(0.95 * last), 0, last]
    low, high, least, most = np.take_along_axis(flat, order[:, ranks], 1).T[..., None]
    return [spread, location, flat <= low, flat > high], (least == most)[:, 0]


def _squashed(flat: Array) -> tuple[list[Array], Array]:
    """Like `_ranked`. A row that this cannot scale comes out NaN, and is never called constant."""
    xp, location = namespace(flat), (flat - middle(flat)).astype(np.float32)
    ranks = (np.array([0.05, 0.25, 0.5, 0.75, 0.95]) * (flat.shape[1] - 1)).astype(int)
    low, lower, median, upper, high = xp.sort(location, axis=1)[:, ranks].T[..., None]
    tails = [location <= low, location > high]
    location -= median
    location *= np.float32(0.5) / (upper - lower)
    location /= xp.sqrt(1 + location * location)
    return [abs(location), location, *tails], xp.zeros(len(flat), bool)


def estimate(draws: ScalarDraws, with_tails: bool = True) -> Columns:
    """Moments, quantiles, the Monte Carlo error of the mean and the apparent tail index."""
    ordered = _sorted(draws)
    count = ordered.shape[1]
    mean, sd = ordered.mean(axis=1), ordered.std(axis=1, ddof=min(1, count - 1))
    standard = agreement.split_in_halves(draws)
    standard -= mean[:, None, None]
    ess = effective_size(np.divide(standard, sd[:, None, None], out=standard))
    columns = {"mean": mean, "sd": sd}
    for name, probability in QUANTILES.items():
        below, share = divmod(probability * (count - 1), 1)
        lower, upper = ordered[:, int(below)], ordered[:, min(int(below) + 1, count - 1)]
        columns[name] = np.where(np.isnan(ordered[:, -1]), np.nan, lower + share * (upper - lower))
    index = tails.tail_index(ordered, ess) if with_tails else np.full(len(ordered), np.inf)
    return columns | {"mcse": sd / np.sqrt(ess), "tail_index": index}


def shortest_interval(draws: ScalarDraws, probability: float) -> Columns:
    ordered = _sorted(draws)
    count = ordered.shape[1]
    inside, rows = int(probability * count), np.arange(len(ordered))
    start = np.argmin(ordered[:, inside:] - ordered[:, : count - inside], axis=1)
    return {"lower": ordered[rows, start], "upper": ordered[rows, start + inside]}


def _sorted(draws: ScalarDraws) -> np.ndarray:
    ordered = np.array(draws, float, order="C").reshape(len(draws), -1)
    ordered.sort(axis=1)
    return ordered


def _blocks(arrays: list[Array], size: int, workers: int) -> Iterator[list[np.ndarray]]:
    """Consecutive rows, gathered across small arrays and cut from large ones."""
    total, each = sum(map(len, arrays)), arrays[0].shape[1] * arrays[0].shape[2]
    rows = max(1, size // each)
    if total * each > size // 2:
        rounds = -(-total // (rows * workers))
        rows = -(-total // (rounds * workers))
    pieces: list[np.ndarray] = []
    room = rows
    for array in arrays:
        while len(array):
            pieces.append(array[:room])
            array, room = array[room:], room - len(pieces[-1])
            if room == 0:
                yield pieces
                pieces, room = [], rows
    if pieces:
        yield pieces
