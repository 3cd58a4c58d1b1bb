"""The properties of a fit that tell how its run went."""

from typing import Any

import numpy as np

from jbayes.engine.settings import Seed
from jbayes.inference.outcome import Outcome
from jbayes.numerics.shapes import ChainDraws
from jbayes.results.draws import Draws, for_users


class WithRun:
    """A part of `Fit`."""

    _outcome: Outcome
    _draws: Draws

    @property
    def warmup_draws(self) -> dict[str, ChainDraws]:
        """Every warm-up iteration, if the run had `keep_warmup=True`."""
        return {name: for_users(array)[0] for name, array in self._draws.warmup.items()}

    @property
    def stats(self) -> dict[str, ChainDraws]:
        """What the sampler knows of each draw: `lp` (unconstrained scale), `diverging`, `energy`."""
        return {name: for_users(array)[0] for name, array in self._draws.stats.items()}

    @property
    def acceptance_rate(self) -> float:
        """The mean acceptance probability; for Gibbs, over the blocks that are not exact draws."""
        if not self._draws.iterations:
            return float("nan")
        return float(np.mean(list(self.acceptance_by_block.values()) or 1.0))

    @property
    def acceptance_by_block(self) -> dict[str, float]:
        return {
            name.partition(" ")[2] or "all": float(total.mean()) / self._draws.iterations
            for name, total in self._draws.counts.items()
            if name.startswith("acceptance")
        }

    @property
    def divergences(self) -> int:
        """Divergent transitions after warm-up."""
        return int(np.sum(self._draws.counts.get("divergences", 0)))

    @property
    def evaluations(self) -> int:
        """Gradients that HMC or NUTS took after warm-up, over all chains."""
        return int(np.sum(self._draws.counts.get("evaluations", 0)))

    @property
    def tuning(self) -> dict[str, np.ndarray]:
        """What warm-up learnt, such as `covariance` and `step_size`, on the unconstrained scale."""
        return {name: value[0] for name, value in self._outcome.tuning.items()}

    @property
    def info(self) -> dict[str, Any]:
        """How the draws were made: sampler, seed, chains, warm-up, device, seconds and so on."""
        return {"chains": self._draws.chains, "draws": self._draws.length, **self._outcome.about}

    @property
    def seed(self) -> Seed:
        """Pass it to `sample` to repeat the run."""
        return self._outcome.about.get("seed")
