"""Notices an accelerator that no plugin offers.

Only NVIDIA's library comes with the driver. The others' come with toolkits, which imply no hardware.
"""

from __future__ import annotations

import ctypes
from functools import cache

from infinirt_core.plugin.discovery import load_plugin, plugin_names
from infinirt_core.plugin.errors import Error, LibraryNotFoundError
from infinirt_core.plugin.library import Library, Search, open_library

_CUDA_ERROR_NO_DEVICE = 100


def reasons_for_unused_drivers() -> list[str]:
    if "nvidia" not in plugin_names():
        return ["NVIDIA's driver is here, but infinirt-nvidia is not installed"] if _has_driver() else []
    plugin = load_plugin("nvidia")
    code = plugin.cause.code if isinstance(plugin.cause, Error) else None
    has_failed_to_start = plugin.status == "no-device" and code not in (None, _CUDA_ERROR_NO_DEVICE)
    if has_failed_to_start or (plugin.status == "no-library" and _has_driver()):
        return [f"NVIDIA's driver cannot be used: {plugin.reason}"]
    return []


@cache
def _has_driver() -> bool:
    """Whether NVIDIA's driver is installed. Starting it would make it useless to a forked child."""
    try:
        open_library(Search(["libcuda.so.1"]).candidates("nvidia"), _refuse_stub)
    except LibraryNotFoundError:
        return False
    return True


def _refuse_stub(library: Library) -> None:
    if library.call("cuDriverGetVersion", ctypes.byref(ctypes.c_int())):
        raise LibraryNotFoundError("it is the toolkit's link stub")
