"""Diagnostics and estimates for each scalar quantity, in cache-sized blocks on all cores."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from jbayes.numerics.threads import cores, in_parallel
from jbayes.results import agreement, tails
from jbayes.results.agreement import Halves
from jbayes.results.ess import effective_size
from jbayes.results.ranks import normal_scores

# Named arrays with one entry for each scalar quantity.
Columns = dict[str, np.ndarray]

QUANTILES = {"q2.5": 0.025, "q50": 0.5, "q97.5": 0.975}
_BLOCK = 2**16
# A chain that never moves is stuck if the others moved this often.
_MOVES_TO_BE_STUCK = 50


def by_blocks(function: Callable[[np.ndarray], Columns], arrays: Iterable[np.ndarray]) -> Columns:
    """Apply `function` to the rows of arrays (quantity, draw, chain), and join the results."""

    def apply(pieces: list[np.ndarray]) -> Columns:
        with np.errstate(all="ignore"):
            return function(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))

    results = in_parallel(apply, _blocks(list(arrays)))
    return {name: np.concatenate([result[name] for result in results]) for name in results[0]}


def diagnose(draws: np.ndarray, groups: np.ndarray) -> Columns:
    """ESS, R-hats and the other evidence for a verdict. `groups` says which chains share a start."""
    split = agreement.split_in_halves(draws)
    flat = split.reshape(len(split), -1)
    finite = np.isfinite(draws).all(axis=(1, 2))
    flat[~finite] = 0
    scores, order = normal_scores(flat)
    last = flat.shape[1] - 1
    ranks = [int(0.05 * last), int(0.95 * last), last // 2, (last + 1) // 2, 0, last]
    low, high, below, above, least, most = np.take_along_axis(flat, order[:, ranks], 1).T[..., None]
    folded = normal_scores(np.abs(flat - (below + above) / 2))[0].reshape(split.shape)
    scores = scores.reshape(split.shape)

    tails_ess = [effective_size((flat <= cut).reshape(split.shape) * 1.0) for cut in (low, high)]
    halves = [Halves.of(scores), Halves.of(folded)]
    labels = agreement.half_chain_groups(groups)
    moves = (draws[:, 1:] != draws[:, :-1]).sum(axis=1, dtype=np.int32)
    columns = {
        "ess_bulk": effective_size(scores),
        "ess_tail": np.minimum(*tails_ess),
        "r_hat": np.fmax(*map(agreement.split_r_hat, halves)),
        "r_hat_nested": np.fmax(*(agreement.nested_r_hat(h, labels) for h in halves)),
        "drift": np.fmax(*map(agreement.drift, halves)),
        "separation": np.fmax(*map(agreement.separation, (scores, folded), halves)),
        "stuck": (moves == 0).sum(axis=1) * (moves.mean(axis=1) >= _MOVES_TO_BE_STUCK),
    }
    constant = (least == most)[:, 0] & finite
    for name, column in columns.items():
        undefined = ~finite | (constant & (not name.startswith("ess")))
        columns[name] = np.where(undefined, np.nan, column)
    frozen = ~moves.any(axis=1) & (draws.shape[1] > 1)
    return columns | {"finite": finite, "constant": constant, "frozen": frozen}


def estimate(draws: np.ndarray) -> Columns:
    """Moments, quantiles, the Monte Carlo error of the mean and the apparent tail index."""
    ordered = _sorted(draws)
    count = ordered.shape[1]
    mean, sd = ordered.mean(axis=1), ordered.std(axis=1, ddof=min(1, count - 1))
    ess = effective_size(agreement.split_in_halves(draws))
    columns = {"mean": mean, "sd": sd}
    for name, probability in QUANTILES.items():
        below, share = divmod(probability * (count - 1), 1)
        lower, upper = ordered[:, int(below)], ordered[:, min(int(below) + 1, count - 1)]
        columns[name] = np.where(np.isnan(ordered[:, -1]), np.nan, lower + share * (upper - lower))
    return columns | {"mcse": sd / np.sqrt(ess), "tail_index": tails.tail_index(ordered, ess)}


def shortest_interval(draws: np.ndarray, probability: float) -> Columns:
    ordered = _sorted(draws)
    count = ordered.shape[1]
    inside, rows = int(probability * count), np.arange(len(ordered))
    start = np.argmin(ordered[:, inside:] - ordered[:, : count - inside], axis=1)
    return {"lower": ordered[rows, start], "upper": ordered[rows, start + inside]}


def _sorted(draws: np.ndarray) -> np.ndarray:
    ordered = np.array(draws, float, order="C").reshape(len(draws), -1)
    ordered.sort(axis=1)
    return ordered


def _blocks(arrays: list[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """Consecutive rows, gathered across small arrays and cut from large ones."""
    total, each = sum(map(len, arrays)), arrays[0].shape[1] * arrays[0].shape[2]
    rows = max(1, _BLOCK // each)
    if total * each > _BLOCK // 2:
        rounds = -(-total // (rows * cores()))
        rows = -(-total // (rounds * cores()))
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
