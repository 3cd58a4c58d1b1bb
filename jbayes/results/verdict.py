"""The one definition of `converged`. docs/diagnostics.md states it in words."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import chdtri, stdtrit

from jbayes.errors import listing
from jbayes.numerics.arrays import Workspace
from jbayes.results import lost_tails
from jbayes.results.advice import SENTENCES
from jbayes.results.agreement import half_chain_groups
from jbayes.results.diagnostics import Columns, screen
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
# A rung that swaps less often than this cuts the posterior off from the reference.
LEAST_SWAP_RATE = 0.02
# Checks that one quantity may pass while another fails, as sorted means do when labels switch.
_OF_EACH_QUANTITY = ("disagree", "separate", "drift", "ess", "unsettled", "labels", "budget")
# With many more draws than this a quantity, an evenly thinned subset is judged first.
_PLENTY = 2**15
# With this few draws, exact ranks cost little more than the rough screen, and the summary needs
# them.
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

    def after(self, parent: "Verdict", judged: bool) -> "Verdict":
        """This verdict, on quantities computed from the parent's draws, with the failures that it inherits.

        They are `judged` if they were checked and are not constant, since a constant passes every
        check.
        """
        answered = _OF_EACH_QUANTITY if judged else ()
        inherited = {k: v for k, v in parent.failures.items() if k not in answered}
        failures, notes = inherited | self.failures, list(self.notes)
        if parent.failures and not failures:
            notes.append(SENTENCES["parent"])
        return Verdict(failures, notes, self.ess, self.weakest)


def judge(draws: Draws, required_ess: float = MINIMUM_ESS) -> list[Verdict]:
    """A verdict for each data set."""
    return Assessment(draws, required_ess).verdicts(np.arange(draws.datasets))


class Assessment:
    """Every convergence check on every data set, as arrays.

    Rank-normalising a draw can cost more than making it. So an approximate screen goes first, on a
    thinned subset if there are many draws, and only scalars that do not pass it by a margin are
    ranked. If `provisional`, a data set whose ESS is clearly too small is not ranked until
    `verdicts` is called.
    """

    def __init__(
        self,
        draws: Draws,
        required_ess: float,
        provisional: bool = False,
        judged: Sequence[str] | None = None,
        bounds: Mapping[str, Any] | None = None,
    ) -> None:
        """`bounds` has the range of each parameter whose density may be cut off by rounding."""
        self._whole, self._bounds = draws, bounds or {}
        self._draws = draws = draws if judged is None else draws.only(judged)
        self._required, self._stalled = required_ess, lost_tails.stalled_share(draws, provisional)
        self._at_limits = lost_tails.at_limits(self._whole, self._bounds)
        few = draws.length * draws.chains <= _FEW and not provisional
        if few or "diagnostics" in vars(draws):
            self._table = draws.diagnostics
            self._unranked = np.zeros_like(self._table["finite"])
        else:
            self._table = table = _screened(draws, required_ess)
            self._unranked = ~_cleared(draws, table, required_ess)
            short = (smallest_ess(table) < 0.98 * required_ess) & np.isfinite(table["r_hat_nested"])
            self._rank(~(provisional & (short | ~table["finite"]).any(axis=1)))
        self._check()

    def verdicts(self, datasets: np.ndarray) -> list[Verdict]:
        if self._unranked[datasets].any():
            self._rank(np.isin(np.arange(len(self.ess)), datasets))
            self._check()
        found = {i: Verdict(ess=float(self.ess[i]), weakest=int(self.weakest[i])) for i in datasets}
        for kind, scalars in self._scalars.items():
            for index in datasets[self.failed[kind][datasets]]:
                found[index].failures[kind] = self._sentence(kind, index, scalars[index])
        total = self._draws.iterations * self._draws.chains
        for name, counts in self._counts.items():
            kind, _, quantity = name.partition(" ")
            for index in datasets[counts[datasets] > 0]:
                fails = self.failed[name][index]
                wording = SENTENCES[
                    "few divergences" if kind == "divergences" and not fails else kind
                ]
                share = f"{counts[index]:,.0f} of {total:,}"
                place = self._place(index, "diverging") if kind == "divergences" and fails else ""
                sentence = wording.format(
                    number=int(counts[index]), count=share, names=quantity, place=place
                )
                if fails:
                    found[index].failures[name] = sentence
                else:
                    found[index].notes.append(sentence)
        for kind in ("neck", "limits", "ladder"):
            for index in datasets[self.failed[kind][datasets]]:
                # Divergences have the same cause as a neck, and the same advice.
                if kind != "neck" or "divergences" not in found[index].failures:
                    found[index].failures[kind] = SENTENCES[kind].format(
                        share=self._stalled[index],
                        place=self._place(index, "stalled") if kind == "neck" else "",
                        names=listing(np.array(list(self._bounds))[self._at_limits[index]]),
                    )
        for index in datasets[self.failed["limits"][datasets]]:
            # The other failures follow from this one, so it is read first.
            found[index].failures = {"limits": ""} | found[index].failures
        return list(found.values())

    def largest_r_hat(self, dataset: int) -> float:
        """Split R-hat, exactly where the rough one is near 1.01."""
        near = abs(self._table["r_hat"] - 1.009) < 0.003
        self._draws.refine(self._table, self._unranked & near)
        return float(np.fmax.reduce(self._table["r_hat"][dataset]))

    def _place(self, index: int, stat: str) -> str:
        return lost_tails.where_trouble_lies(self._whole, index, stat)

    def _rank(self, datasets: Any) -> None:
        self._draws.refine(self._table, self._unranked & datasets[:, None])
        self._unranked &= ~datasets[:, None]

    def _check(self) -> None:
        draws, table = self._draws, self._table
        self._ess, self._limit = smallest_ess(table), r_hat_limit(draws, table)
        continuous = draws.must_move(table["constant"])
        sound = table["finite"] & ~(table["frozen"] & continuous)
        self._scalars = {
            "finite": ~table["finite"],
            "frozen": table["frozen"] & continuous,
            "stuck": (table["stuck"] > 0) & continuous,
            "disagree": sound & (table["r_hat_nested"] > self._limit),
            "separate": sound & (table["separation"] > SEPARATION_TOLERANCE),
            "drift": sound & (table["drift"] > drift_limit(draws, table)),
            "ess": sound & (self._ess < self._required),
        }
        # By data set: the smallest ESS, the scalar that has it, and whether each check failed.
        self.ess, self.weakest = self._ess.min(axis=1), self._ess.argmin(axis=1)
        self.failed = {kind: scalars.any(axis=1) for kind, scalars in self._scalars.items()}
        self._counts = {}
        if "height" in draws.counts:
            self._counts["stragglers"] = stragglers(draws.counts["height"] / draws.iterations)
        for name, counts in draws.counts.items():
            if name.partition(" ")[0] in ("divergences", "invalid", "outside"):
                self._counts[name] = counts.sum(axis=1)
        transitions = draws.iterations * draws.chains
        allowed = {"divergences": DIVERGENCE_TOLERANCE * transitions, "invalid": math.inf}
        self.failed |= {name: total > allowed.get(name, 0) for name, total in self._counts.items()}
        swaps = [x.sum(axis=1) for name, x in draws.counts.items() if name.startswith("swaps")]
        self.failed["ladder"] = (
            np.min(swaps or [self.ess * np.nan], axis=0) < LEAST_SWAP_RATE * transitions
        )
        self.failed["neck"] = self._stalled > lost_tails.STALLED_SHARE
        self.failed["limits"] = self._at_limits.any(axis=1)

    def _sentence(self, kind: str, index: int, failing: np.ndarray) -> str:
        worst_first = np.flatnonzero(failing)[np.argsort(self._ess[index, failing])]
        worst = index, worst_first[0]
        return SENTENCES[kind].format(
            names=listing((self._draws.labels[row] for row in worst_first), 4),
            ess=self._ess[worst],
            required=self._required,
            r_hat=self._table["r_hat_nested"][worst],
            limit=self._limit[worst],
            stuck=self._table["stuck"][worst],
        )


def _screened(draws: Draws, required_ess: float) -> Columns:
    plenty = max(_PLENTY, 4 * required_ess)
    step = min(draws.length // 64, int(draws.length * draws.chains // plenty))
    table = draws.thinned(max(step, 1)).rough_diagnostics()
    if step > 1 and (smallest_ess(table) < 2 * required_ess).any():
        return draws.rough_diagnostics()
    return table


def _cleared(draws: Draws, table: Columns, required_ess: float) -> np.ndarray:
    return (
        (table["ess_bulk"] > 1.15 * required_ess)
        & (table["ess_tail"] > 1.005 * required_ess)
        & (table["r_hat_nested"] - 1 < 0.75 * (r_hat_limit(draws, table) - 1))
        & (table["drift"] < 0.8 * drift_limit(draws, table))
        & (table["separation"] + table["stuck"] + table["frozen"] == 0)
    )


def ess_of(draws: Draws, scalar: int) -> float:
    """Roughly, the ESS of one scalar of the first data set; NaN if its draws are not stored."""
    for array in draws.analysed.values():
        rows = array[0].reshape(-1, *array.shape[-2:])
        if scalar < len(rows):
            table = screen([rows[scalar, None]], draws.groups, Workspace())
            return float(np.minimum(table["ess_bulk"], table["ess_tail"])[0])
        scalar -= len(rows)
    return math.nan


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


def stragglers(log_densities: np.ndarray) -> np.ndarray:
    """How many chains have a mean log density, (data set, chain), lower than chance allows.

    Rank-based checks miss a few chains that are very far out, though those ruin the mean. Whatever
    the tails of a posterior, its log density has a roughly exponential lower tail.
    """
    chains, ranked = log_densities.shape[1], np.sort(log_densities, axis=1)
    median, low = ranked[:, chains // 2, None], ranked[:, -(-chains // 10) - (chains == 1), None]
    with np.errstate(invalid="ignore"):
        return (log_densities < median - (median - low + 1) * (math.log(chains) + 5)).sum(axis=1)


def _alarm(column: np.ndarray) -> float:
    # Each scalar is tested twice: for location and for spread.
    return FALSE_ALARM / (2 * column.shape[1])
