"""The one definition of `converged`. docs/diagnostics.md states it in words."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from scipy.special import chdtri, stdtrit

from jbayes.errors import listing
from jbayes.results.agreement import half_chain_groups
from jbayes.results.diagnostics import Columns
from jbayes.results.draws import Draws
from jbayes.results.running import GROUPS

MINIMUM_ESS = 400
# The chance that perfect draws fail one of the tests, over all quantities together.
FALSE_ALARM = 0.002
# The variance between groups, as a share of that within, that is allowed beyond Monte Carlo noise.
GROUP_TOLERANCE = 0.005
LARGEST_R_HAT = 1.05
DRIFT_TOLERANCE = 0.05
SEPARATION_TOLERANCE = 0.03
DIVERGENCE_TOLERANCE = 0.001
# With many more draws than this a quantity, an evenly thinned subset is judged first.
_PLENTY = 2**15
# With this few, ranking costs little more than screening, and the summary needs it anyway.
_FEW = 2**11


@dataclass
class Verdict:
    # For each check that failed, a sentence on what is wrong and what to try.
    failures: dict[str, str] = field(default_factory=dict)
    # Things worth knowing that do not invalidate the draws.
    notes: list[str] = field(default_factory=list)
    # The smallest bulk or tail ESS that was seen.
    ess: float = math.nan
    # The scalar that has it.
    weakest: int = 0

    @property
    def converged(self) -> bool:
        return not self.failures

    @property
    def has_draws(self) -> bool:
        return not {"start", "finite"} & set(self.failures)


def judge(
    draws: Draws, required_ess: float = MINIMUM_ESS, provisional: bool = False
) -> list[Verdict]:
    """A verdict for each data set. A `provisional` one may be rough if the ESS plainly falls short.

    Ranking every draw can cost more than making it. So a rough screen goes first, on a thinned
    subset if draws are plentiful, and only scalars that it does not clear by a margin are ranked.
    """
    few = draws.length * draws.chains <= _FEW and not provisional
    if few or "diagnostics" in vars(draws):
        return _judge(draws, draws.diagnostics, required_ess)
    plenty = max(_PLENTY, 4 * required_ess)
    step = min(draws.length // 64, int(draws.length * draws.chains // plenty))
    table = draws.thinned(max(step, 1)).rough_diagnostics()
    if step > 1 and (smallest_ess(table) < 2 * required_ess).any():
        table = draws.rough_diagnostics()
    short = (smallest_ess(table) < 0.98 * required_ess) & np.isfinite(table["r_hat_nested"])
    if not (provisional and (short | ~table["finite"]).any(axis=1).mean() > 0.5):
        cleared = (
            (table["ess_bulk"] > 1.15 * required_ess)
            & (table["ess_tail"] > 1.005 * required_ess)
            & (table["r_hat_nested"] - 1 < 0.75 * (r_hat_limit(draws, table) - 1))
            & (table["drift"] < 0.8 * drift_limit(draws, table))
            & (table["separation"] + table["stuck"] + table["frozen"] == 0)
        )
        draws.refine(table, ~cleared)
    return _judge(draws, table, required_ess)


def ess_of(draws: Draws, scalar: int) -> float:
    """The ESS of one scalar of the first data set; NaN if its draws are not stored."""
    table = {name: np.full((1, scalar + 1), np.nan) for name in ("ess_bulk", "ess_tail")}
    draws.refine(table, np.arange(scalar + 1)[None] == scalar)
    return float(np.minimum(*table.values())[0, scalar])


def smallest_ess(table: Columns) -> np.ndarray:
    """For each scalar, the smaller of bulk and tail ESS. A constant needs no draws."""
    ess = np.fmax(np.fmin(table["ess_bulk"], table["ess_tail"]), 0)
    return np.where(table["constant"], np.inf, ess)


def r_hat_limit(draws: Draws, table: Columns) -> np.ndarray:
    """The largest nested R-hat that passes, for each (data set, scalar)."""
    # R-hat also tests distances from the median, which may mix more slowly than bulk or tails.
    ess = np.maximum(np.fmin(smallest_ess(table), table["ess_spread"]), 1)
    unstored = dict.fromkeys(draws.running, 2 * min(draws.chains, GROUPS))
    groups = draws.per_row(unstored, half_chain_groups(draws.groups).max() + 1)
    counts, which = np.unique(groups, return_inverse=True)
    noise = chdtri(counts - 1, _alarm(ess)) / (counts - 1)
    return np.minimum(np.sqrt(1 + GROUP_TOLERANCE + noise[which] * groups / ess), LARGEST_R_HAT)


def drift_limit(draws: Draws, table: Columns) -> np.ndarray:
    unstored = dict.fromkeys(draws.running, min(draws.chains, GROUPS))
    counts, which = np.unique(draws.per_row(unstored, draws.chains), return_inverse=True)
    quantile = -stdtrit(np.maximum(counts - 1, 1), _alarm(table["drift"]) / 2)
    return DRIFT_TOLERANCE + (quantile / np.sqrt(counts))[which]


def stragglers(heights: np.ndarray) -> np.ndarray:
    """How many chains' mean log density, (data set, chain), is lower than chance allows.

    Ranks hide a few chains that are very far out, though they ruin the mean. Whatever the tails of a
    posterior, those of its log density fall about exponentially.
    """
    chains, ranked = heights.shape[1], np.sort(heights, axis=1)
    median, low = ranked[:, chains // 2, None], ranked[:, -(-chains // 10) - (chains == 1), None]
    with np.errstate(invalid="ignore"):
        return (heights < median - (median - low + 1) * (math.log(chains) + 5)).sum(axis=1)


def _alarm(column: np.ndarray) -> float:
    # Each scalar is tested twice: for location and for spread.
    return FALSE_ALARM / (2 * column.shape[1])


def _judge(draws: Draws, table: Columns, required_ess: float) -> list[Verdict]:
    ess = smallest_ess(table)
    continuous = draws.must_move(table["constant"])
    sound = table["finite"] & ~(table["frozen"] & continuous)
    limit = r_hat_limit(draws, table)
    failed = {
        "finite": ~table["finite"],
        "frozen": table["frozen"] & continuous,
        "stuck": (table["stuck"] > 0) & continuous,
        "disagree": sound & (table["r_hat_nested"] > limit),
        "separate": sound & (table["separation"] > SEPARATION_TOLERANCE),
        "drift": sound & (table["drift"] > drift_limit(draws, table)),
        "ess": sound & (ess < required_ess),
    }
    verdicts = [Verdict(ess=float(row.min()), weakest=int(row.argmin())) for row in ess]
    for kind, rows in failed.items():
        for index in np.flatnonzero(rows.any(axis=1)).tolist():
            worst_first = np.flatnonzero(rows[index])[np.argsort(ess[index, rows[index]])]
            worst = index, worst_first[0]
            verdicts[index].failures[kind] = SENTENCES[kind].format(
                names=listing((draws.labels[row] for row in worst_first), 4),
                ess=ess[worst],
                required=required_ess,
                r_hat=table["r_hat_nested"][worst],
                limit=limit[worst],
                stuck=table["stuck"][worst],
            )
    if "height" in draws.counts:
        behind = stragglers(draws.counts["height"] / draws.iterations)
        for index in np.flatnonzero(behind).tolist():
            verdicts[index].failures["stragglers"] = SENTENCES["stragglers"].format(
                count=behind[index]
            )
    for kind, counts in draws.counts.items():
        for index, fails, sentence in _remarks(kind, counts.sum(axis=1), draws):
            if fails:
                verdicts[index].failures[kind] = sentence
            else:
                verdicts[index].notes.append(sentence)
    return verdicts


def _remarks(kind: str, counts: np.ndarray, draws: Draws) -> Iterator[tuple[int, bool, str]]:
    """What the sampler's own counts say: the data set, whether it fails, and a sentence."""
    kind, _, name = kind.partition(" ")
    if kind not in ("divergences", "invalid", "outside"):
        return
    total = draws.iterations * draws.chains
    for index in np.flatnonzero(counts):
        count = f"{counts[index]:,.0f} of {total:,}"
        fails = kind == "outside"
        if kind == "divergences":
            fails = counts[index] > DIVERGENCE_TOLERANCE * total
        sentence = SENTENCES["few divergences" if kind == "divergences" and not fails else kind]
        yield int(index), fails, sentence.format(count=count, names=name)


SENTENCES = {
    "finite": (
        "Some draws of {names} are NaN or infinite. Look for an improper posterior, or for a "
        "conditional or derived quantity that is undefined there."
    ),
    "frozen": "{names} never moved. Check that the proposal or conditional can change it.",
    "stuck": (
        "{stuck:.0f} of the chains never moved in {names} while the others did. "
        "Try a longer warm-up, another start or another sampler."
    ),
    "disagree": (
        "Chains disagree on {names} (nested R-hat {r_hat:.3f}, limit {limit:.3f}). Try a longer "
        "warm-up. If that fails, the posterior has several modes or is improper in that parameter."
    ),
    "separate": (
        "Chains stay in separate regions of {names}, so the weight of each is unknown. "
        "The posterior may have several modes."
    ),
    "drift": (
        "Late draws of {names} differ from early ones. Try a longer warm-up. "
        "If that fails, the posterior may be improper in that parameter."
    ),
    "unsettled": (
        "Late in warm-up the chains were still spreading out in {names}, or hardly moving. Try a "
        "longer warm-up. If that fails, the posterior is improper in that parameter."
    ),
    "stragglers": (
        "{count:,} of the chains stayed where the density is far lower than the others found. Try "
        "a longer warm-up. If that fails, they may be in a minor mode; pass an init near the "
        "main one."
    ),
    "ess": (
        "The effective sample size of {names} is too small ({ess:,.0f}; {required:,.0f} needed). "
        "Draw more, or try another sampler or parameterisation."
    ),
    "divergences": (
        "{count} transitions diverged, so part of the posterior may be missing. Write hierarchical "
        "effects in non-centred form, declare any bounds as supports, or raise target_accept."
    ),
    "few divergences": "{count} transitions diverged, which is within the limit of 1 in 1,000.",
    "invalid": (
        "The log density was NaN or +inf at {count} proposals. They were rejected, as if the "
        "density were zero there; check that this is what the model means."
    ),
    "outside": "{count} exact draws of {names} lay outside its support. Check that conditional.",
}
