"""What the collapsed sampler learns in warm-up: its proposals, and the strata that screen them."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jbayes.models.equations.proposals import Learnt, OfEntries, ProposalTuning
from jbayes.models.equations.strata import Strata
from jbayes.numerics.arrays import namespace
from jbayes.numerics.metric import Dense, outer_mean
from jbayes.numerics.records import Array, Tree, static
from jbayes.samplers.protocol import Adaptation, Addition, Guess, Window
from jbayes.samplers.walk_adaptation import WalkAdaptation, WalkTuning

if TYPE_CHECKING:
    from jbayes.models.equations.collapsed import CollapsedState

_MOST_POINTS = 800
# Strata screen proposals if their error is at most this share of the log density's spread.
_LARGEST_ERROR = 0.4


class Seen(Addition):
    # The position as (co)variances.
    entries: Array
    # For each proposal of the last iteration: what `Strata` takes, its log likelihood and its log
    # density, as (step, row, chain). None if there are no strata.
    tried: Array


class FittedLaws(Adaptation):
    """For a state with a `position` and `extra.seen`, after `steps` steps an iteration."""

    size: int = static()
    steps: int = static()
    strata: Strata | None

    @property
    def on_host(self) -> bool:  # type: ignore[override]
        return self.strata is not None

    def initial(self, guess: Guess) -> ProposalTuning:
        # A softened sd is about 4 when it has an even share of the variance.
        ones, zeros = np.ones((len(guess.mean), self.size)), np.zeros(len(guess.mean))
        walk = WalkAdaptation(True).initial(Guess(4 * ones, ones, None, zeros == 0))
        strata = jax.tree.map(lambda x: np.repeat(np.asarray(x)[None], len(ones), 0), self.strata)
        unfitted = OfEntries(ones, Dense.diagonal(ones), zeros, zeros)
        return ProposalTuning._make((*walk, Learnt(unfitted, strata, zeros)))

    def observe(self, state: "CollapsedState") -> Tree:
        return state.position, state.extra.seen

    def update(
        self, state: "CollapsedState", tuning: ProposalTuning, window: Window
    ) -> tuple[Any, Tree]:
        (positions, seen), learnt = window.observed, tuning.learnt
        longer = window.replace(observed=positions, iterations=window.iterations * self.steps)
        state, walk = WalkAdaptation(True).update(state, WalkTuning(*tuning[:4]), longer)
        if window.stage != "settle":
            learnt = learnt.replace(
                of_entries=self._of_entries(*window.points(seen.entries), walk.metric)
            )
        if self.strata is not None:
            each = [
                self._refitted(
                    *jax.tree.map(
                        lambda x, row=row: np.array(x[row], float), (learnt.strata, seen.tried)
                    )
                )
                for row in range(len(positions))
            ]
            strata, screens = jax.tree.map(lambda *x: np.stack(x), *each)
            learnt = learnt.replace(strata=strata, screens=screens)
        return state, ProposalTuning._make((*walk, learnt))

    def _of_entries(self, mean: Array, offsets: Array, unconstrained: Any) -> OfEntries:
        xp, count = namespace(mean), offsets.shape[-1]
        covariance, identity = outer_mean(offsets), xp.eye(self.size)
        variances = covariance.diagonal(0, 1, 2)
        sound = (xp.isfinite(variances) & (variances > 0)).all(-1) & (count > 4 * self.size)
        covariance = covariance * (1 + identity * self.size / count / 10)
        metric = Dense.from_covariance(xp.where(sound[:, None, None], covariance, identity))
        log_volume = xp.linalg.slogdet(unconstrained.inverse @ metric.factor)[1]
        return OfEntries(xp.nan_to_num(mean), metric, log_volume, sound.astype(mean.dtype))

    def _refitted(self, old: Strata, tried: np.ndarray) -> tuple[Strata, float]:
        """The strata fitted to the points `tried`, and 1 if they are accurate enough to use."""
        tried = np.moveaxis(tried, 2, 0).reshape(tried.shape[2], -1)
        tried = np.unique(tried[:, np.isfinite(tried).all(0)][:, -_MOST_POINTS:], axis=1)
        entries, values, deficits = (
            tried[:-2],
            tried[-2],
            tried[-1].max(initial=-np.inf) - tried[-1],
        )
        if len(values) < 8 * self.size:
            return old, 0.0
        # Far below the highest log density, only an error relative to that deficit matters.
        weights = 1 / (deficits + self.size + 2)
        try:
            new, errors = old.fitted(entries, values, weights)
        except (np.linalg.LinAlgError, RuntimeError, ValueError):
            return old, 0.0
        spread = np.std((deficits - np.average(deficits, weights=weights**2)) * weights)
        return new, float(errors < _LARGEST_ERROR * spread)
