"""Finding and opening devices."""

from __future__ import annotations

from functools import cache

import pyopencl as cl

from infinirt_core.plugin import Capability, DeviceInfo, unsupported
from infinirt_core.plugin.errors import DeviceNotFoundError

from .card import Card, hook
from .command_buffer import why_unusable


@cache
def cards() -> list[Card]:
    """The core adds offsets to addresses, so a device needs shared virtual memory, and not only `cl_mem`."""
    try:
        found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error as error:
        raise DeviceNotFoundError(f"OpenCL has no platform: {error}") from error
    recent = [device for device in found if not device.version.startswith("OpenCL 1.")]
    usable = [each for each in recent if each.svm_capabilities & cl.device_svm_capabilities.FINE_GRAIN_BUFFER]
    if not usable:
        raise DeviceNotFoundError("no OpenCL device has fine-grained shared virtual memory")
    return [Card(device) for device in usable]


@hook
def probe() -> list[DeviceInfo]:
    return [
        DeviceInfo(
            device.name,
            software=f"{device.platform.version} {device.driver_version}",
            is_accelerator=not device.type & cl.device_type.CPU,
        )
        for device in (card.cl for card in cards())
    ]


@hook
def open_device(index: int) -> Card:
    return cards()[index]


@hook
def capabilities(device: Card) -> dict[str, Capability]:
    has_doubles = "cl_khr_fp64" in device.cl.extensions.split()
    claims = {
        "compile": Capability(reason="a subset of CUDA C, rewritten as OpenCL C"),
        "kernels": Capability(limits={"threads_per_block": device.cl.max_work_group_size}),
        "opencl.float64": Capability(reason="doubles in kernels")
        if has_doubles
        else unsupported("no cl_khr_fp64"),
    }
    if reason := why_unusable(device):
        claims["graph"] = unsupported(reason)
    return claims
