"""What is decided before any chain starts: the default sampler, the chain count and the layout."""

import contextlib

import numpy as np

from jbayes.engine.executing import planning
from jbayes.engine.executing.chains import Chains
from jbayes.engine.executing.host import HostPrograms
from jbayes.engine.executing.layout import Layout, default_chains
from jbayes.engine.executing.programs import Programs, Resident
from jbayes.engine.job import Job
from jbayes.engine.starting.density import SEARCHES, Density
from jbayes.engine.starting.given import GivenInit
from jbayes.engine.starting.points import Starts, find_starts, gradient_misleads
from jbayes.errors import InputError
from jbayes.model.target import Target
from jbayes.numerics.devices import Device, on_cpu
from jbayes.numerics.threads import in_background


def chain_count(job: Job) -> int:
    return default_chains(job.many, job.kernel.target.size, job.cost, job.devices[0], job.workers)


def first_programs(job: Job, chains: int | None) -> Programs:
    """For the layout that suits the device, whatever its memory."""
    device, size = job.devices[0], job.kernel.target.size
    chains, datasets = chains or chain_count(job), (job.planned_for or len(job.models)) * job.many
    layout = Layout.choose(datasets, chains, size, job.cost, device, job.workers)
    return Programs(job, layout, in_lanes=on_cpu(device))


def choose(job: Job, chains: int | None, keys: np.ndarray, resident: Resident) -> Programs:
    """The programs that run the job. If the default sampler had to change, they hold a new job."""
    if job.on_host:
        chains, count = chains or chain_count(job), len(job.models)
        return HostPrograms(job, Layout(chains, chains, count, count, count), False)
    programs, device = first_programs(job, chains), job.devices[0]
    if job.cost.uses == "nothing":
        return planning.fitted(programs, chains is None and not job.many)

    def density(programs: Programs) -> tuple[Density, np.ndarray]:
        rows = np.arange(min(programs.layout.batch, len(keys)))
        probe = Chains(programs, rows, keys[rows])
        probe.move_to([device], resident)
        return Density(probe, programs.kernel.target, wants_gradient=True), probe.keys

    # The largest program compiles beside the small ones. Any error is raised again below.
    compiling = in_background(lambda: _compile_quietly(programs, device))
    try:
        smooth = job.cost.uses != "gradient" or density(programs)[0].has_gradient
        if programs.needs_lane_check and smooth:
            programs.check_lanes(device)
    finally:
        compiling.cancel() or compiling.result()
    if smooth:
        programs = planning.fitted(programs, chains is None and not job.many)
    if job.choice == "smooth":
        found, first_keys = density(programs)
        if not smooth or gradient_misleads(found, job.kernel.target, first_keys):
            return choose(job.as_chosen("no gradient"), chains, keys, resident)
    return programs


def starts_alone(job: Job, target: Target, init: GivenInit, keys: np.ndarray) -> Starts:
    """A starting point from each search, for optimisers, which need no chains.

    `target` is the job's own, or differs in its Jacobian or in reading a subsample of the rows.
    """
    if overruns := job.overruns():
        raise InputError(overruns[0])
    programs = Programs(job, Layout(SEARCHES, SEARCHES), on_cpu(job.devices[0]))
    chains = Chains(programs, np.arange(1), keys)
    chains.move_to(job.devices, Resident(job.dtype))
    target = target.replace(in_lanes=programs.kernel.target.in_lanes)
    starts = find_starts(chains, target, job.parse_init(init, SEARCHES))
    if starts.failed:
        raise InputError(starts.failed[0] + job.model.faults_in_data())
    return starts


def _compile_quietly(programs: Programs, device: Device) -> None:
    with contextlib.suppress(Exception):
        programs.advance(device)
