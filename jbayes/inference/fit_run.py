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
        """Arrays (chain, iteration, *shape) of all warm-up, if the run had `keep_warmup=True`."""
        return {name: for_users(array)[0] for name, array in self._draws.warmup.items()}

    @property
    def stats(self) -> dict[str, ChainDraws]:
        """Arrays (chain, draw): `lp`, the log density on the unconstrained scale; `diverging`; `energy`."""
        return {name: for_users(array)[0] for name, array in self._draws.stats.items()}

    @property
    def acceptance_rate(self) -> float:
        """The mean acceptance probability; for Gibbs, over the blocks that are not exact draws."""
        if not self._draws.iterations:
            return float("nan")
        return float(np.mean(list(self.acceptance_by_block.values()) or 1.0))

    @property
    def acceptance_by_block(self) -> dict[str, float]:
        """The mean acceptance probability of each Gibbs block that is not an exact draw, or of "all"."""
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
        """The gradient evaluations of HMC or NUTS after warm-up, summed over chains."""
        return int(np.sum(self._draws.counts.get("evaluations", 0)))

    @property
    def tuning(self) -> dict[str, np.ndarray]:
        """What warm-up learnt, such as `step_size` and `covariance`, the inverse mass matrix.

        It is on the unconstrained scale.
        """
        return {name: value[0] for name, value in self._outcome.tuning.items()}

    @property
    def info(self) -> dict[str, Any]:
        """How the draws were made: sampler, seed, chains, warm-up, device, seconds and so on."""
        return {"chains": self._draws.chains, "draws": self._draws.length, **self._outcome.about}

    @property
    def seed(self) -> Seed:
        """Pass it to `sample` to repeat the run."""
        return self._outcome.about.get("seed")
