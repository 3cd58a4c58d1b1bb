"""What the search for starts, warm-up and probes found about each data set, which draws cannot show."""

from dataclasses import dataclass, replace

import numpy as np

from jbayes.engine import thresholds as limits
from jbayes.engine.adapting.windows import RESTART_REASONS
from jbayes.engine.executing.layout import Layout
from jbayes.engine.plateaus import missed_plateaus, no_plateaus
from jbayes.engine.run_state import RunState
from jbayes.engine.settings import Settings
from jbayes.engine.starting.density import SEARCHES
from jbayes.errors import listing
from jbayes.model.space import Space
from jbayes.results.advice import SENTENCES
from jbayes.results.draws import Draws
from jbayes.results.verdict import Verdict
from jbayes.samplers.jumps import Jumps
from jbayes.samplers.protocol import Sampler
from jbayes.samplers.straightening.sampler import Straightened

FROM_STARTS = ("groups", "recalled", "modes", "relabelled", "searched_out")
ARRAYS = (*FROM_STARTS, "restarts", "unsettled", "plateaus")


@dataclass
class Findings:
    space: Space
    # By row, why a data set cannot be fitted.
    failed: dict[int, str]
    # Chains with the same number shared a start.
    groups: np.ndarray
    # As in `Starts`.
    recalled: np.ndarray
    modes: np.ndarray
    relabelled: np.ndarray
    searched_out: np.ndarray
    # (row, reason) and (row, parameter).
    restarts: np.ndarray
    unsettled: np.ndarray
    # As from `find_plateaus`.
    plateaus: np.ndarray

    @staticmethod
    def blank(layout: Layout, space: Space, failed: dict[int, str]) -> "Findings":
        return Findings(
            space,
            dict(failed),
            np.zeros(layout.chains, int),
            np.zeros(layout.batch, int),
            np.ones(layout.batch, int),
            np.zeros(layout.batch, bool),
            np.ones(layout.batch, bool),
            np.zeros((layout.batch, len(RESTART_REASONS)), int),
            np.zeros((layout.batch, len(space.names)), bool),
            no_plateaus(space, layout.batch),
        )

    def failed_checks(
        self, rows: np.ndarray, ess: np.ndarray, judge: list[str] | None
    ) -> dict[str, np.ndarray]:
        short = ess < limits.LONG_CHAIN_ESS * len(self.groups)
        return {
            "unsettled": self._unsettled(rows, judge).any(axis=1) & short,
            "modes": (self.modes[rows] > 1) & (len(self.groups) == 1),
            "search": ~(self.searched_out | self.relabelled)[rows],
        }

    def added_to(
        self,
        verdicts: list[Verdict],
        draws: Draws,
        rows: np.ndarray,
        state: RunState,
        settings: Settings,
        aid: Sampler | None,
    ) -> list[Verdict]:
        failed = self.failed_checks(rows, np.array([v.ess for v in verdicts]), settings.judge)
        shared = [f"The verdict is on {listing(settings.judge)} alone."] if settings.judge else []
        shared += self._straightened(aid) if isinstance(aid, Straightened) else []
        remarkable = np.any(list(failed.values()), axis=0) | self.restarts[rows].any(axis=1)
        remarkable |= (self.recalled[rows] > 0) | (self.modes[rows] > 1)
        verdicts = list(verdicts)
        for at, sentence in missed_plateaus(self.space, self.plateaus[rows], draws).items():
            # It comes first, since any other failures are likely to follow from it.
            if "limits" not in (failures := verdicts[at].failures):
                verdicts[at] = replace(verdicts[at], failures={"plateau": sentence} | failures)
        for index in np.flatnonzero(remarkable | bool(state.cut_short_by or shared)):
            verdict, row = verdicts[index], rows[index]
            failures, notes = dict(verdict.failures), shared + self._notes(row)
            names = listing(np.array(self.space.names)[self._unsettled(row, settings.judge)])
            failures |= {k: SENTENCES[k].format(names=names) for k in failed if failed[k][index]}
            if self.relabelled[row] and {"disagree", "separate"} & failures.keys():
                failures["labels"] = SENTENCES["labels"]
            elif self.modes[row] > 1:
                notes.append(self._on_modes(row, isinstance(aid, Jumps)))
            if cause := state.cut_short_by:
                sentence = SENTENCES[cause].format(number=state.iteration, seconds=settings.seconds)
                if failures:
                    failures["budget"] = sentence
                elif cause not in ("budget", "hopeless"):
                    notes.append(sentence)
            verdicts[index] = Verdict(failures, notes + verdict.notes, verdict.ess)
        return verdicts

    def _unsettled(self, rows: np.ndarray, judge: list[str] | None) -> np.ndarray:
        names = self.space.names
        return (
            self.unsettled[rows]
            & np.isin(names, judge or names)
            & ~np.isin(names, self.space.discrete)
        )

    def _notes(self, row: int) -> list[str]:
        notes = [
            f"{self.recalled[row]} of the first {SEARCHES} searches for a start ended where the "
            "posterior has negligible mass; their chains began at the main mode."
        ] * bool(self.recalled[row])
        for count, reason in zip(self.restarts[row], RESTART_REASONS, strict=True):
            if count:
                notes.append(f"Warm-up restarted {count:,} of the chains, which {reason}.")
        return notes

    def _on_modes(self, row: int, jumping: bool) -> str:
        complete = self.searched_out[row]
        sentence = f"The posterior has {'' if complete else 'at least '}{self.modes[row]} modes"
        sentence += ", and chains jump between them." if jumping and complete else "."
        return sentence + bool(self.relabelled[row]) * (
            " Some differ only by labels, so read quantities that do not depend on those, such as "
            "sorted means."
        )

    def _straightened(self, aid: Straightened) -> list[str]:
        owners = self.space.owners()
        found = {"a funnel": list(aid.plan.effects), "heavy tails": list(aid.plan.heavy_tailed)}
        parts = [
            f"{kind} in {listing(dict.fromkeys(owners[at]))}" for kind, at in found.items() if at
        ]
        return [f"Warm-up found {' and '.join(parts)}, and sampling allowed for that."]
