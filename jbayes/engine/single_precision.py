"""Refusing what float32 cannot resolve, by comparing it with float64 where the chains are."""

import dataclasses

import jax
import numpy as np

from jbayes.engine.executing import density_checks as checks
from jbayes.engine.executing.chains import Chains
from jbayes.engine.executing.chunk import Kernel, quantities
from jbayes.engine.executing.programs import Programs, Resident
from jbayes.engine.job import Job
from jbayes.engine.run_state import RunState
from jbayes.errors import listing
from jbayes.model.target import each_chain
from jbayes.numerics import bits, resolution
from jbayes.numerics.records import Array, Tree, Values

# Enough points to estimate an sd within a factor of two, and the iterations between them.
_POINTS, _SPACING = 16, 16
# The sd of the log density's error. It bounds the error of a posterior mean, in posterior sds.
_LOG_DENSITY_ERROR = 0.05
_REMEDY = 'Centre and scale the data and the parameters, pass an init near the mode, or use dtype="float64".'


def unresolved(chains: Chains, rows: np.ndarray, state: RunState) -> dict[int, str]:
    """By row, why float32 cannot be trusted with a data set."""
    job, kernel, states = (
        chains.programs.job,
        chains.programs.kernel,
        _some_states(chains, rows, state),
    )
    # A Gibbs sweep of exact draws on a centred model never evaluates the log density.
    compared = kernel.target.density is not None and (
        job.cost.uses != "nothing" or not job.back or checks.holds_density(states)
    )
    read = chains.over_batch(_readings, kernel, _Wanted(compared), states)
    values, theta, narrow = read(states)
    wide, derived = _in_float64(chains, values, theta)
    failures: dict[str, Array] = {}
    for name, own in values.items():
        if name in derived and job.model.derives_draws:
            continue
        if name in derived:
            failures[name] = resolution.differs(own, derived[name])
        elif own.dtype.kind == "f":
            collapsed = (own == own[..., :1]).all(-1) & ~np.isin(own[..., 0], (0, 1))
            failures[name] = resolution.too_narrow(own) | collapsed
    failures = {name: found.reshape(len(found), -1).any(1) for name, found in failures.items()}
    reasons = {}
    for row in rows.tolist():
        if not all(np.isfinite(own[row]).all() for own in values.values()):
            continue
        cause = ""
        if names := [name for name, found in failures.items() if found[row]]:
            cause = f"its seven digits are too few for the spread of {listing(names)}"
        elif compared and not (error := (narrow[row] - wide[row]).std()) < _LOG_DENSITY_ERROR:
            cause = f"it gets the log density wrong by about {error:.2g}"
        elif not (compared or job.back):
            lost = resolution.rounded_entries(job.models[chains.rows[row]].data)
            cause = f"it rounds away the differences in {listing(lost)}" * bool(lost)
        if cause:
            reasons[row] = f"float32 cannot resolve this posterior: {cause}. {_REMEDY}"
    return reasons


def _some_states(chains: Chains, rows: np.ndarray, state: RunState) -> Tree:
    """The states of a few chains. If there are too few chains, copies are run on to give more."""
    stride, count = _SPACING * state.thin, min(chains.layout.chains, _POINTS)
    return chains.states_ahead(rows, count, _POINTS // count, state.iteration, stride)


def _in_float64(chains: Chains, values: Values, theta: Array) -> tuple[Array, Values]:
    job: Job = chains.programs.job.in_float64
    programs = Programs(job, dataclasses.replace(chains.layout, together=1), in_lanes=False)
    wide = Chains(programs, chains.rows, chains.keys)
    wide.move_to(job.devices, Resident(np.float64))
    args = job.kernel.target.space.in_order(values), theta
    args = jax.tree.map(lambda x: x.astype(float if x.dtype.kind == "f" else int), args)
    return wide.over_batch(_references, programs.kernel, None, *args)(*args)


@jax.tree_util.register_static
class _Wanted(int):
    pass


def _readings(kernel: Kernel, with_density: _Wanted, state: Tree) -> tuple[Values, Array, Array]:
    theta, log_density = checks.density_in_use(kernel, state) if with_density else (None, None)
    return quantities(kernel, bits.any_key(), state), theta, log_density


def _references(kernel: Kernel, _: None, values: Values, theta: Array) -> tuple[Array, Values]:
    derived, data = kernel.derived, kernel.target.data
    found = each_chain(lambda one: derived.on_subset(one, data), values) if derived else {}
    return None if theta is None else checks.target_in_use(kernel).log_density(theta), found
