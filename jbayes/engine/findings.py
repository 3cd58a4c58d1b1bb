"""What starts and warm-up found out about a batch's data sets, which their draws cannot show."""

from dataclasses import dataclass

import numpy as np

from jbayes.engine import thresholds as limits
from jbayes.engine.adapting.windows import RESTART_REASONS
from jbayes.engine.executing.layout import Layout
from jbayes.engine.schedule import RunState
from jbayes.engine.settings import Settings
from jbayes.engine.starting.density import SEARCHES
from jbayes.errors import listing
from jbayes.model.space import Space
from jbayes.results.advice import SENTENCES
from jbayes.results.verdict import Verdict

ARRAYS = ("groups", "recalled", "multimodal", "restarts", "unsettled")


@dataclass
class Findings:
    space: Space
    # By row, why a data set cannot be fitted.
    failed: dict[int, str]
    # Chains with the same number shared a start.
    groups: np.ndarray
    # The searches for a start that ended in a negligible mode, and whether any ended in another.
    recalled: np.ndarray
    multimodal: np.ndarray
    # (row, reason) and (row, parameter).
    restarts: np.ndarray
    unsettled: np.ndarray

    @staticmethod
    def blank(layout: Layout, space: Space, failed: dict[int, str]) -> "Findings":
        return Findings(
            space,
            dict(failed),
            np.zeros(layout.chains, int),
            np.zeros(layout.batch, int),
            np.zeros(layout.batch, bool),
            np.zeros((layout.batch, len(RESTART_REASONS)), int),
            np.zeros((layout.batch, len(space.names)), bool),
        )

    def failed_checks(self, rows: np.ndarray, ess: np.ndarray) -> dict[str, np.ndarray]:
        short = ess < limits.LONG_CHAIN_ESS * len(self.groups)
        return {
            "unsettled": self._unsettled(rows).any(axis=1) & short,
            "modes": self.multimodal[rows] & (len(self.groups) == 1),
        }

    def added_to(
        self, verdicts: list[Verdict], rows: np.ndarray, state: RunState, settings: Settings
    ) -> list[Verdict]:
        failed = self.failed_checks(rows, np.array([verdict.ess for verdict in verdicts]))
        remarkable = failed["unsettled"] | failed["modes"] | self.restarts[rows].any(axis=1)
        remarkable |= (self.recalled[rows] > 0) | bool(state.cut_short_by)
        verdicts = list(verdicts)
        for index in np.flatnonzero(remarkable):
            verdict, row = verdicts[index], rows[index]
            failures, notes = dict(verdict.failures), self._notes(row)
            names = listing(np.array(self.space.names)[self._unsettled(row)])
            failures |= {k: SENTENCES[k].format(names=names) for k in failed if failed[k][index]}
            if cause := state.cut_short_by:
                sentence = SENTENCES[cause].format(number=state.iteration, seconds=settings.seconds)
                if failures:
                    failures["budget"] = sentence
                elif cause != "budget":
                    notes.append(sentence)
            verdicts[index] = Verdict(failures, notes + verdict.notes, verdict.ess)
        return verdicts

    def _unsettled(self, rows: np.ndarray) -> np.ndarray:
        return self.unsettled[rows] & ~np.isin(self.space.names, self.space.discrete)

    def _notes(self, row: int) -> list[str]:
        notes = [
            f"{self.recalled[row]} of {SEARCHES} searches for a start ended where the posterior has "
            "negligible mass; their chains began at the main mode."
        ] * bool(self.recalled[row])
        for count, reason in zip(self.restarts[row], RESTART_REASONS, strict=True):
            if count:
                notes.append(f"Warm-up restarted {count:,} of the chains, which {reason}.")
        return notes
