"""A CUDA-like library: its description, finding it, and what its statuses mean."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

from infinirt_core.backends.cudalike.compilers import Rtc
from infinirt_core.plugin import errors
from infinirt_core.plugin.library import Api, Library, Search, loaded_file, open_library

_REQUIRED = (
    *("GetDeviceCount", "GetDevice", "SetDevice", "DeviceSynchronize", "MemGetInfo", "Malloc", "Free"),
    *("MallocHost", "FreeHost", "MemcpyAsync", "StreamCreate", "StreamDestroy", "StreamWaitEvent"),
    *("EventCreate", "EventDestroy", "EventRecord", "EventQuery"),
)
_CUDAS_NOT_READY = 600
_HIGHEST_STATUS = 1100
# What a status is, by its name or text where the library has one, and else by CUDA's number.
_ERROR_TYPES: tuple[tuple[str, Sequence[int], type[errors.Error]], ...] = (
    ("memoryallocation|outofmemory", [2], errors.OutOfMemoryError),
    ("stub|insufficientdriver|driverversionisinsufficient", [34, 35], errors.LibraryNotFoundError),
    ("nodevice|capabledevice", [100], errors.DeviceNotFoundError),
    ("capture", range(900, 909), errors.CaptureError),
    ("notsupported", [801], errors.UnsupportedError),
    ("outofresources|toomanyresources", [701], errors.ResourceLimitError),
    ("invalid(kernel)?(image|file|ptx)|nobinaryforgpu|nokernelimage", [200, 209, 218], errors.CompileError),
    ("illegal(address|instruction|memory)|launchfail|misaligned|assert", [700, 719], errors.DeviceLostError),
)


class DriverApi(NamedTuple):
    """A library beside the runtime that loads modules, as libcuda does for libcudart."""

    prefix: str
    names: Sequence[str]


class NodeLayouts(NamedTuple):
    """The parameters of graph nodes, exactly as the vendor's header lays them out.

    Their fields have the names in CUDA's runtime, and a `dim3` is an array. Kernel nodes and edges are added
    by the library that loads modules.
    """

    kernel: type[ctypes.Structure]
    fill: type[ctypes.Structure]
    host: type[ctypes.Structure]


def layout(**fields: Any) -> type[ctypes.Structure]:
    """A C structure with fields of these ctypes, in this order."""
    return type("Layout", (ctypes.Structure,), {"_fields_": list(fields.items())})


class Runtime(NamedTuple):
    """One vendor's runtime library. Its symbols are `prefix` and CUDA's names, unless `renamed`.

    A library with the same symbols as another vendor's must ship with a file like one of `marks`, and with
    none like a key of `look_alikes`. Modules come from `driver` if there is one, and else from the runtime.
    With `nodes`, graphs are built and so optimised. `orders_replays`, `queries_in_capture` and
    `default_stream` go to `NativeCalls`.
    `param_call` is the call like `cuFuncGetParamInfo` of the library that loads modules, which may lack it.
    """

    prefix: str
    search: Search
    driver: DriverApi | None = None
    renamed: Mapping[str, str] = MappingProxyType({})
    marks: Sequence[str] = ()
    look_alikes: Mapping[str, str] = MappingProxyType({})
    assumptions: Sequence[str] = ()
    dlpack_type: int | None = None
    compiler: Rtc | None = None
    nodes: NodeLayouts | None = None
    orders_replays: bool = False
    queries_in_capture: bool = True
    default_stream: int | None = 1
    param_call: str = "FuncGetParamInfo"


class PrefixedApi(Api):
    """Calls by CUDA's names, without their prefix."""

    def __init__(self, library: Library, prefix: str, renamed: Mapping[str, str]) -> None:
        super().__init__(library)
        self._prefix = prefix
        self._renamed = renamed

    def symbol(self, name: str) -> str:
        return self._prefix + self._renamed.get(name, name)

    def words(self, status: int) -> list[str]:
        """The library's name and text for a status, as far as it has them."""
        return list(filter(None, (self.text(name, status) for name in ("GetErrorName", "GetErrorString"))))

    def error(self, status: int, call: str) -> errors.Error:
        if self.has("GetLastError"):
            self.status("GetLastError")  # Or another user of the library would find our failure there.
        words = self.words(status)
        text = ": ".join(dict.fromkeys(words))
        kinds = (
            kind
            for pattern, numbers, kind in _ERROR_TYPES
            if (re.search(pattern, _squeezed(words[0])) if words else status in numbers)
        )
        message = f"{call} failed with {text or 'no text'} (status {status})"
        return next(kinds, errors.DeviceError)(message, code=status, text=text or None)

    @cached_property
    def not_ready(self) -> int | None:
        """The status that the library calls "not ready", if it says."""
        statuses = [_CUDAS_NOT_READY, *range(1, _HIGHEST_STATUS)]
        return next(
            (status for status in statuses if "notready" in _squeezed("".join(self.words(status)))), None
        )


class _DriverApi(PrefixedApi):
    def words(self, status: int) -> list[str]:
        found = {name: ctypes.c_char_p() for name in ("GetErrorName", "GetErrorString") if self.has(name)}
        for name, text in found.items():
            self.status(name, status, ctypes.byref(text))
        return [text.value.decode(errors="replace") for text in found.values() if text.value]


class OpenRuntime(PrefixedApi):
    """A runtime that is loaded. `modules` is what loads modules, if anything does."""

    def __init__(self, backend: str, described: Runtime) -> None:
        self.described = described
        library = open_library(described.search.candidates(backend), self._check)
        super().__init__(library, described.prefix, described.renamed)
        self.modules: PrefixedApi | None = self
        self.driver: PrefixedApi | None = None
        if described.driver is not None:
            beside = [os.path.join(os.path.dirname(library.file), name) for name in described.driver.names]
            with suppress(errors.LibraryNotFoundError):
                found = open_library([*beside, *described.driver.names], self._check_driver)
                self.driver = _DriverApi(
                    found, described.driver.prefix, {"ModuleLaunchKernel": "LaunchKernel"}
                )
            self.modules = self.driver

    @property
    def not_ready_status(self) -> int:
        return self.not_ready or _CUDAS_NOT_READY

    def has_graph_nodes(self) -> bool:
        """Whether the libraries export every call that building a graph needs."""
        if self.modules is None or not self.modules.has("GraphAddKernelNode", "GraphAddDependencies"):
            return False
        return self.has("GraphCreate", "GraphAddMemcpyNode1D", "GraphAddMemsetNode", "GraphAddHostNode")

    def _check(self, library: Library) -> None:
        self._check_maker(library)
        for name in self.described.driver.names if self.described.driver else ():
            # The loader would hand the runtime whichever library of that name came first.
            if self.described.marks and (other := loaded_file(name)) and not self._is_marked(Library(other)):
                raise errors.LibraryNotFoundError(f"another vendor's {other} is in this process already")
        api = PrefixedApi(library, self.described.prefix, self.described.renamed)
        library.need(map(api.symbol, _REQUIRED))
        api.get("GetDeviceCount")

    def _check_driver(self, library: Library) -> None:
        assert self.described.driver is not None
        self._check_maker(library)
        library.need(self.described.driver.prefix + name for name in ("CtxGetCurrent", "CtxSetCurrent"))

    def _check_maker(self, library: Library) -> None:
        library.refuse_look_alikes(self.described.look_alikes)
        if self.described.marks and not self._is_marked(library):
            marks = " or ".join(self.described.marks)
            raise errors.LibraryNotFoundError(f"{library.file} is another vendor's: no {marks} ships with it")

    def _is_marked(self, library: Library) -> bool:
        return any(map(library.ships_with, self.described.marks))


def _squeezed(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())
