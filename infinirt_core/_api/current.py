"""Each thread's backend and device, for the flat functions."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from infinirt_core._api.device import Device
from infinirt_core._api.device_calls import DeviceCalls
from infinirt_core._api.selection import device, open_device, ready_plugin

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython


class _Choice(threading.local):
    def __init__(self) -> None:
        self.device: Device | None = None
        self.indices: dict[str, int] = {}


_choice: Any = _Choice()


def current_device() -> DeviceCalls:
    chosen: DeviceCalls | None = _choice.device
    if chosen is None or chosen._driver.lost is not None:
        chosen = _choice.device = device(_choice.device)
    return chosen


def select_index(index: int) -> None:
    _select(open_device(ready_plugin(runtime_device_type()), index))


@cython.annotation_typing(False)
def set_runtime_device_type(name: str) -> None:
    """Choose the backend of this thread's flat functions by `name`, such as `"cpu"` or `"nvidia:1"`.

    Each backend remembers its `set_device`. One that has no working device raises `DeviceNotFoundError`.
    """
    first = device(name)
    remembered = _choice.indices.get(first.type)
    _select(first if remembered is None or ":" in str(name) else device(f"{first.type}:{remembered}"))


def runtime_device_type() -> str:
    """The backend of this thread's flat functions: at first an accelerator if one works, else the CPU."""
    return current_device()._context.backend


def _select(chosen: Device) -> None:
    _choice.device = chosen
    _choice.indices[chosen.type] = chosen.index
