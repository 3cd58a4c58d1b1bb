"""In warm-up, chains whose log density is far below the others' are moved up by L-BFGS.

The mass matrix is tuned to the other chains, so under it such a chain may take thousands of
iterations to arrive. This hides no disagreement: a chain in another mode only reaches the top of
that mode.
"""

from typing import Any

import numpy as np

from jbayes.engine.executing.chains import Chains
from jbayes.engine.starting.approach import climbed_to
from jbayes.engine.starting.density import SEARCHES, Density
from jbayes.model.data import cast
from jbayes.numerics.programs import to_host
from jbayes.samplers.straightening.sampler import StraightenedState, forward

_MOST_LAGGARDS = 2 * SEARCHES


def catch_up(chains: Chains, lagging: np.ndarray) -> None:
    """`lagging` is (row, chain). The chains are HMC's, plain or straightened."""
    state, count = chains.first_states(chains.layout.chains), lagging.sum(1).max()
    own = state.inner[0] if isinstance(state, StraightenedState) else state
    layers = cast(to_host(getattr(chains.tuning, "layers", ())), np.float64)
    density = Density(chains, chains.programs.kernel.target, wants_gradient=True)

    def evaluate(points: np.ndarray) -> Any:
        theta, log_jacobian, pull_back = forward(layers, points.mT)
        value, gradient = density(theta.mT)
        return value + log_jacobian, pull_back(gradient.mT).mT

    rows = np.arange(len(lagging))[:, None]
    chosen = np.argsort(~lagging, axis=1, kind="stable")[:, : min(count, _MOST_LAGGARDS)]
    level = np.where(lagging[rows, chosen], np.median(own.log_density, 1, keepdims=True), -np.inf)
    points = climbed_to(evaluate, own.position[rows, :, chosen].astype(float), level)
    value, gradient = evaluate(points)
    theta, log_jacobian, _ = forward(layers, points.mT)
    row, place = np.nonzero(value > own.log_density[rows, chosen] + 1)
    chain = chosen[row, place]
    state.position[row, :, chain] = theta.mT[row, place]
    state.log_density[row, chain] = (value - log_jacobian)[row, place]
    own.position[row, :, chain], own.gradient[row, :, chain] = (
        points[row, place],
        gradient[row, place],
    )
    own.log_density[row, chain], own.own_step.factor[row, chain] = value[row, place], 1
    chains.start_from(state, chains.tuning)
