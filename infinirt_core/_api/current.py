"""Each thread's backend and device, for the flat functions."""

from __future__ import annotations

import threading

from infinirt_core._api.device import Device
from infinirt_core._api.selection import device, open_device, ready_plugin


class _Choice(threading.local):
    def __init__(self) -> None:
        self.device: Device | None = None
        self.indices: dict[str, int] = {}


_choice = _Choice()


def current_device() -> Device:
    chosen = _choice.device
    if chosen is None or chosen._driver.lost is not None:
        chosen = _choice.device = device(chosen)
    return chosen


def select_index(index: int) -> None:
    _select(open_device(ready_plugin(runtime_device_type()), index))


def set_runtime_device_type(name: str) -> None:
    """Choose the backend of this thread's flat functions. Each backend remembers its `set_device`."""
    first = device(name)
    remembered = _choice.indices.get(first.type)
    _select(first if remembered is None or ":" in str(name) else device(f"{first.type}:{remembered}"))


def runtime_device_type() -> str:
    """The backend of this thread's flat functions: at first an accelerator if one works, else the CPU."""
    return current_device().type


def _select(chosen: Device) -> None:
    _choice.device = chosen
    _choice.indices[chosen.type] = chosen.index
