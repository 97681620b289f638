"""Chooses devices, by name and by what they can do."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from typing import TypeAlias

from infinirt_core._api.device import Device
from infinirt_core._api.drivers import reasons_for_unused_drivers
from infinirt_core._engine.captures import active_captures
from infinirt_core._engine.checks import wrong_type
from infinirt_core._interop.libraries import loaded_libraries
from infinirt_core.plugin.capabilities import FEATURES, Level, is_plugins_own, unsupported
from infinirt_core.plugin.discovery import PluginInfo, load_plugin, plugin_names
from infinirt_core.plugin.errors import (
    ArgumentError,
    DeviceLostError,
    DeviceNotFoundError,
    Error,
    LibraryNotFoundError,
    PluginError,
    UnsupportedError,
)

Needs: TypeAlias = str | Iterable[str] | Mapping[str, Level | str]

FALLBACK = "cpu"
_DLPACK_EXTENSION = 12
# Set by torchrun, Open MPI, MVAPICH, MPICH and Intel MPI, and Slurm.
_LOCAL_RANK_VARIABLES = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "SLURM_LOCALID",
)


class _Rank(IntEnum):
    """The order in which devices are chosen."""

    VERIFIED_ACCELERATOR = 0
    ACCELERATOR = 1
    OUR_CPU = 2
    OTHER = 3


_ERROR_FOR_STATUS = {"no-library": LibraryNotFoundError, "no-device": DeviceNotFoundError}
_ABSENT = unsupported("its plugin has no such capability")
_opened: dict[tuple[str, int], Device] = {}
_opening = threading.RLock()


def device(name: str | Device | None = None, require: Needs = (), prefer: Needs = ()) -> Device:
    """Return a device: the one named (`"nvidia:0"`, `"cpu"`), or an accelerator if one works, else the CPU.

    Accelerators whose plugins are verified on hardware come first, and other CPU runtimes come last.
    `require` and `prefer` take capability names, or a mapping to the lowest level accepted. Of the devices
    that have all that is required, the first with most of what is preferred wins. Under torchrun or mpirun,
    a backend's first device is the one of the process's local rank. A `RuntimeWarning` names any accelerator
    that is passed over, and says why.

    A name that gives no working device raises `DeviceNotFoundError` with the reason, and a requirement that
    no device meets `UnsupportedError`. A device is opened once, and lives as long as the process.
    """
    required, preferred = _read_needs(require), _read_needs(prefer)
    refusals = []
    chosen, fewest_missed, passed_over = None, len(preferred) + 1, []
    for candidate in _working_devices() if name is None else _named_devices(name):
        if lacking := _shortfalls(candidate, required):
            refusals.append((candidate.type, f"{candidate} lacks {', '.join(lacking)}"))
        elif (missed := len(_shortfalls(candidate, preferred))) < fewest_missed:
            chosen, fewest_missed = candidate, missed
            passed_over = [text for kind, text in refusals if kind != FALLBACK]
            if not missed:
                break
    if chosen is not None:
        if name is None and chosen.type == FALLBACK:
            passed_over = passed_over or reasons_for_unused_drivers()
        if passed_over and name is None:
            warnings.warn(f"using {chosen}, since {'; '.join(passed_over)}", RuntimeWarning, 2)
        return chosen
    if refusals:
        raise UnsupportedError(f"no device has what is required: {'; '.join(text for _, text in refusals)}")
    raise DeviceNotFoundError("no plugin has a device; `infinirt info` gives the reasons")


def devices(require: Needs = ()) -> list[Device]:
    """Open every device that works, and list those that have all that is required, accelerators first.

    `require` is as for `device`. An unknown capability raises `ArgumentError`. The list may be empty.
    """
    required = _read_needs(require)
    found = [each for each in _working_devices() if not _shortfalls(each, required)]
    return sorted(found, key=lambda each: (_rank(load_plugin(each.type), each.index), each.type, each.index))


def ready_plugin(name: str) -> PluginInfo:
    """Load one plugin, or raise with the reason that it cannot be used."""
    if name not in plugin_names():
        raise DeviceNotFoundError(f"unknown device type {name!r}; installed: {', '.join(plugin_names())}")
    plugin = load_plugin(name)
    if plugin.status == "ready":
        return plugin
    kind = _ERROR_FOR_STATUS.get(plugin.status, PluginError)
    raise kind(f"{name} cannot be used ({plugin.status}): {plugin.reason}") from plugin.cause


def open_device(plugin: PluginInfo, index: int) -> Device:
    if not 0 <= index < len(plugin.devices):
        raise DeviceNotFoundError(
            f"there is no {plugin.name}:{index}; it has {len(plugin.devices)} device(s)"
        )
    with _opening:
        if (plugin.name, index) not in _opened:
            try:
                _opened[plugin.name, index] = Device(plugin, index)
            except Error:
                raise
            except Exception as error:
                raise PluginError(f"{plugin.name}:{index} did not open: {error!r}") from error
            if plugin.devices[index].dlpack_type == _DLPACK_EXTENSION:
                loaded_libraries()  # Loading PyTorch's puts our wait at exit before torch_npu's reset.
        return _opened[plugin.name, index]


def _named_devices(name: str | Device) -> Iterator[Device]:
    if not isinstance(name, (str, Device)):
        wrong_type(name, "a device's name", "a str")
    backend, colon, index = (part.strip() for part in str(name).lower().partition(":"))
    plugin = ready_plugin(backend)
    if colon and not index.isdecimal():
        raise DeviceNotFoundError(f"{name!r} is not a device name; write it like '{backend}:0'")
    for number in [int(index)] if colon else _in_order(plugin):
        yield open_device(plugin, number)


def _working_devices() -> Iterator[Device]:
    for plugin, index in _by_rank():
        try:
            yield open_device(plugin, index)
        except Error as error:
            warnings.warn(f"{plugin.name}:{index} is passed over: {error}", RuntimeWarning, 3)


def _by_rank() -> Iterator[tuple[PluginInfo, int]]:
    """Every device, the best first. A plugin is loaded only when one of its devices could be next."""
    waiting: list[tuple[PluginInfo, int]] = []
    for name in sorted(plugin_names(), key=lambda name: name == FALLBACK):
        if name == FALLBACK:
            yield from (each for each in waiting if _rank(*each) is _Rank.ACCELERATOR)
            waiting = [each for each in waiting if _rank(*each) is not _Rank.ACCELERATOR]
        plugin = load_plugin(name)
        if plugin.status in ("broken", "incompatible"):
            warnings.warn(f"the {name} plugin is {plugin.status}: {plugin.reason}", RuntimeWarning, 4)
        for index in _in_order(plugin):
            if _rank(plugin, index) is _Rank.VERIFIED_ACCELERATOR:
                yield plugin, index
            else:
                waiting.append((plugin, index))
    yield from sorted(waiting, key=lambda each: _rank(*each))


def _rank(plugin: PluginInfo, index: int) -> _Rank:
    info = plugin.devices[index]
    if plugin.name == FALLBACK:
        return _Rank.OUR_CPU
    is_accelerator = "kernel_lookup" in plugin.hooks if info.is_accelerator is None else info.is_accelerator
    if not is_accelerator:
        return _Rank.OTHER
    return _Rank.VERIFIED_ACCELERATOR if info.verified else _Rank.ACCELERATOR


def _in_order(plugin: PluginInfo) -> list[int]:
    """A plugin's devices, starting at this process's own if a launcher gave it a local rank."""
    ranks = (os.environ.get(variable, "").strip() for variable in _LOCAL_RANK_VARIABLES)
    first, count = next((int(rank) for rank in ranks if rank.isdecimal()), 0), len(plugin.devices)
    return [(first + step) % count for step in range(count)]


def opened_devices() -> list[Device]:
    return list(_opened.values())


def _read_needs(needs: Needs) -> dict[str, Level]:
    if not isinstance(needs, Iterable):
        wrong_type(needs, "`require` or `prefer`", "a capability's name, or several")
    names = [needs] if isinstance(needs, str) else needs
    levels = {}
    for name in names:
        level = str(needs[name] if isinstance(needs, Mapping) else Level.EMULATED).strip().lower()
        known = str(name).strip().lower()
        if known not in FEATURES and not is_plugins_own(known):
            raise ArgumentError(f"unknown capability {name!r}; the known ones are {', '.join(FEATURES)}")
        if level not in list(Level):
            raise ArgumentError(f"unknown level {level!r}; use one of {', '.join(Level)}")
        levels[known] = Level(level)
    return levels


def _shortfalls(candidate: Device, needs: dict[str, Level]) -> list[str]:
    found = {name: candidate.capabilities.get(name, _ABSENT) for name in needs}
    return [
        f"{name} (it is {found[name].level}: {found[name].reason})"
        for name, lowest in needs.items()
        if not found[name].level.reaches(lowest)
    ]


def _disown_parents_devices() -> None:
    global _opening
    _opening = threading.RLock()
    for inherited in _opened.values():
        inherited._context.driver.lost = DeviceLostError(
            f"it was opened in process {os.getppid()}, before this one was forked from that; open it again "
            "and make new streams and tensors, or start children with the spawn method"
        )
    _opened.clear()
    active_captures().clear()


os.register_at_fork(after_in_child=_disown_parents_devices)
