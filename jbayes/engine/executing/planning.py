"""Fitting a run into the memory that its devices have free."""

from jbayes.engine.executing.layout import Layout
from jbayes.engine.executing.programs import Programs
from jbayes.errors import InputError
from jbayes.numerics import devices
from jbayes.numerics.devices import Device
from jbayes.numerics.programs import bytes_of

# XLA's allocator fragments, and libraries take working space that no program reports.
_USABLE_SHARE = 0.8
# Adapting makes centred and whitened copies of what a window recorded.
_COPIES_OF_A_WINDOW = 4
# A run this small fits on any machine, so the free memory is not even asked for.
_ALWAYS_FITS = 2**28


def fitted(programs: Programs, fewer_chains: bool, free: int | None = None) -> Programs:
    """The programs of the first layout, from this one down, that fits in `free` bytes per device.

    Layouts shrink by halves, so a small change in the free memory seldom changes the draws.
    """
    job, device = programs.job, programs.job.devices[0]
    while (needed := bytes_needed(programs)) > _ALWAYS_FITS or free is not None:
        usable = _USABLE_SHARE * (free or min(map(devices.free_memory, job.devices)))
        if needed <= usable:
            break
        fixed = bytes_of(programs.kernel)
        layout: Layout | None = None
        if fixed < usable:
            layout = programs.layout.smaller((needed - fixed) / (usable - fixed), fewer_chains)
        if layout is None:
            raise InputError(
                f"This run needs {needed / 1e9:,.1f} GB on {_name(device)}, and "
                f"{usable / 1e9:,.1f} GB can be used. Run fewer chains, or use another device."
            )
        programs = Programs(job, layout, programs.in_lanes)
    return programs


def bytes_needed(programs: Programs) -> int:
    """The most that one device holds at once."""
    job, layout, device = programs.job, programs.layout, programs.job.devices[0]
    at_once = -(-job.workers // len(job.devices))
    chains = -(-layout.tiles // len(job.devices)) * bytes_of(programs.carry)
    window = programs.watched_bytes * programs.watched_records * layout.batch
    # A call's records are still on their way to the host while the next call runs.
    call = programs.advance(device).working_bytes + bytes_of(programs.output)
    call = max(call, programs.start(device).working_bytes)
    batch = bytes_of((programs.own_data, programs.tuning)) + chains + _COPIES_OF_A_WINDOW * window
    return bytes_of(programs.kernel) + at_once * call + (at_once if job.many else 1) * batch


def _name(device: Device) -> str:
    return "the CPU" if devices.on_cpu(device) else device.device_kind
