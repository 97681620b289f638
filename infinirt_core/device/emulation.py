"""Stands in for the fill and host-function hooks where a backend has none."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from infinirt_core.device.driver import Driver
from infinirt_core.plugin.ops import CopyOp
from infinirt_core.plugin.records import MemcpyKind

if TYPE_CHECKING:
    from infinirt_core.device.buffer import Buffer
    from infinirt_core.device.device import Device

_PATTERN_BYTES = 16 << 10


def emulate_missing_hooks(device: Device) -> None:
    driver = device._driver
    stand_ins = {"fill": "fill", "host_call": "host_functions"}
    missing = [hook for hook, name in stand_ins.items() if not device.capabilities[name].is_native]
    if not missing:
        return
    withdrawn: dict[str, Any] = dict.fromkeys(missing, 0)
    driver.bind(replace(driver.calls, **withdrawn))
    direct = Driver(device, driver.name, driver.hooks, driver.calls)
    if "fill" in missing:
        driver.hooks["fill"] = _PatternFill(direct)
    if "host_call" in missing:
        from infinirt_core.device.backlog import Backlog

        driver.hooks["host_call"] = Backlog(driver, direct).host_call


class _PatternFill:
    """Uploads a run of the byte, and doubles it on the device until the range is full."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._patterns: dict[int, Buffer] = {}

    def __call__(self, dst: int, byte: int, nbytes: int, stream: int) -> None:
        if byte not in self._patterns:
            pattern = self._driver.device.alloc_host(_PATTERN_BYTES)
            pattern._bytes()[:] = bytes([byte]) * _PATTERN_BYTES
            self._patterns.setdefault(byte, pattern)
        done = min(nbytes, _PATTERN_BYTES)
        self._driver.issue(CopyOp(dst, self._patterns[byte].ptr, done, MemcpyKind.HOST_TO_DEVICE), stream)
        while done < nbytes:
            step = min(done, nbytes - done)
            self._driver.issue(CopyOp(dst + done, dst, step, MemcpyKind.DEVICE_TO_DEVICE), stream)
            done += step
