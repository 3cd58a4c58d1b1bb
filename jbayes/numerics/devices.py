"""Which devices a run uses, in what precision, and how much memory they have free."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import jax
import numpy as np
from numpy.typing import DTypeLike

from jbayes.errors import InputError, listing
from jbayes.numerics.threads import cores, most_threads

Device: TypeAlias = jax.Device
# What `device=` takes: "cpu", "gpu", "tpu", "gpu:1", or one or several of JAX's devices.
DeviceChoice: TypeAlias = str | Device | Sequence[Device] | None

CPU_PLATFORMS = ("cpu",)
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def default_device() -> Device:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def host_device() -> Device:
    return jax.local_devices(backend="cpu")[0]


def find_devices(device: DeviceChoice) -> list[Device]:
    """Every accelerator, or the CPU; or what the user asked for."""
    if device is None:
        chosen = default_device()
        if jax.config.jax_default_device is not None:  # type: ignore[attr-defined]
            return [chosen]
        device = chosen.platform
    if isinstance(device, str):
        platform, _, number = device.lower().partition(":")
        try:
            found = jax.local_devices(backend=platform)
            return [found[int(number)]] if number else found[: 1 if platform == "cpu" else None]
        except (RuntimeError, IndexError, ValueError) as error:
            raise InputError(
                f"device={device!r} is not available; JAX sees {listing(jax.local_devices())}. "
                "For an accelerator, install the cuda12, cuda13 or tpu extra."
            ) from error
    devices = list(device) if isinstance(device, list | tuple) else [device]
    if not devices or not all(isinstance(d, jax.Device) for d in devices):
        raise InputError(
            f'device must be "cpu", "gpu", "tpu", "gpu:1", a JAX device or a list, not {device!r}.'
        )
    return devices


def on_cpu(device: Device) -> bool:
    """Every choice that suits a CPU but not an accelerator asks here."""
    return device.platform in CPU_PLATFORMS


def default_dtype(device: Device) -> str:
    return "float32" if device.platform == "tpu" else "float64"


def able_to(dtype: DTypeLike, device: Device | None = None) -> Device:
    """`device`, or the default one; but the CPU where that has no arithmetic in `dtype`."""
    device = device or default_device()
    return device if np.dtype(dtype) <= np.dtype(default_dtype(device)) else host_device()


def worker_count(devices: list[Device], many: bool) -> int:
    """Threads share one CPU device, which needs one compilation and no flags."""
    return (
        max(most_threads() if many else cores(), len(devices))
        if on_cpu(devices[0])
        else len(devices)
    )


def describe_devices(devices: list[Device]) -> str:
    if on_cpu(devices[0]):
        return f"CPU, {cores()} core{'s' * (cores() > 1)}"
    return f"{len(devices)} × {devices[0].device_kind}"


def free_memory(device: Device) -> int:
    """The bytes that XLA may still allocate on the device."""
    stats = device.memory_stats()
    return stats["bytes_limit"] - stats["bytes_in_use"] if stats else free_host_memory()


def free_host_memory() -> int:
    import psutil

    available = psutil.virtual_memory().available
    # A container or a SLURM job may have less than the machine.
    if _CGROUP_LIMIT.exists() and (limit := _CGROUP_LIMIT.read_text().strip()).isdigit():
        available = min(available, int(limit))
    return int(available)
