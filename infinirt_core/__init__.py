"""One Python runtime API for every accelerator: devices, memory, streams, events, kernels and graphs."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from infinirt_core._api.buffer import Buffer
from infinirt_core._api.current import runtime_device_type, set_runtime_device_type
from infinirt_core._api.device import Device, MemoryStats
from infinirt_core._api.event import Event
from infinirt_core._api.graph import CaptureBlock, Graph, GraphExec
from infinirt_core._api.importing import from_dlpack, optimize
from infinirt_core._api.module import Kernel, KernelResources, Module
from infinirt_core._api.selection import device, devices
from infinirt_core._api.stream import Stream
from infinirt_core._api.tensor import TensorView
from infinirt_core._engine.dtype import DataType
from infinirt_core._engine.param import Param
from infinirt_core._engine.shutdown import finish_work_at_exit
from infinirt_core._graph.nodes import Node, Source
from infinirt_core._graph.record.capture import StreamCaptureMode
from infinirt_core._graph.record.pool import GraphPool
from infinirt_core._kernels.declarations import Access
from infinirt_core._kernels.launch import Strided, strided
from infinirt_core.plugin._lazy import lazy_exports
from infinirt_core.plugin.capabilities import Capability, Level
from infinirt_core.plugin.discovery import PluginInfo
from infinirt_core.plugin.errors import (
    ArgumentError,
    ArgumentTypeError,
    CaptureError,
    CheckError,
    ClosedError,
    CompileError,
    DeviceError,
    DeviceLostError,
    DeviceMismatchError,
    DeviceNotFoundError,
    EagerWarning,
    Error,
    HostFunctionError,
    IncompatiblePluginError,
    InvalidIndexError,
    LibraryNotFoundError,
    OutOfMemoryError,
    PluginError,
    ResourceLimitError,
    StateError,
    UnsupportedError,
    WaitTimeoutError,
)
from infinirt_core.plugin.records import MemcpyKind

if TYPE_CHECKING:
    from infinirt_core import runtime
    from infinirt_core._api.debugging import checking, label, trace
    from infinirt_core._api.triton import TritonKernel
    from infinirt_core._debug.nans import NanReport
    from infinirt_core._graph.drawing import Drawing
    from infinirt_core._graph.profile import Profile
    from infinirt_core._graphed.eager import eager
    from infinirt_core._graphed.function import Graphed, GraphedStats, graphed
    from infinirt_core._interop.ipc import SharedBuffer
    from infinirt_core.plugin.survey import plugins

# These are imported at their first use, which keeps `import infinirt_core` short.
_find_lazy = lazy_exports(
    __name__,
    {
        "_api.debugging": ("checking", "label", "trace"),
        "_api.triton": ("TritonKernel",),
        "_debug.nans": ("NanReport",),
        "_graph.drawing": ("Drawing",),
        "_graph.profile": ("Profile",),
        "_graphed.eager": ("eager",),
        "_graphed.function": ("Graphed", "GraphedStats", "graphed"),
        "_interop.ipc": ("SharedBuffer",),
        "plugin.survey": ("plugins",),
    },
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        return import_module(".runtime", __name__) if name == "runtime" else _find_lazy(name)

    def __dir__() -> list[str]:
        return __all__


finish_work_at_exit()

In, Out, InOut, Ptr = Access.In, Access.Out, Access.InOut, Access.Ptr

if os.environ.get("INFINIRT_CHECK", "").strip().lower() not in ("", "0", "false", "no", "off"):
    import_module("._api.debugging", __name__).check_from_now_on()

__all__ = [
    "Access",
    "ArgumentError",
    "ArgumentTypeError",
    "Buffer",
    "Capability",
    "CaptureBlock",
    "CaptureError",
    "CheckError",
    "ClosedError",
    "CompileError",
    "DataType",
    "Device",
    "DeviceError",
    "DeviceLostError",
    "DeviceMismatchError",
    "DeviceNotFoundError",
    "Drawing",
    "EagerWarning",
    "Error",
    "Event",
    "Graph",
    "GraphExec",
    "GraphPool",
    "Graphed",
    "GraphedStats",
    "HostFunctionError",
    "In",
    "InOut",
    "IncompatiblePluginError",
    "InvalidIndexError",
    "Kernel",
    "KernelResources",
    "Level",
    "LibraryNotFoundError",
    "MemcpyKind",
    "MemoryStats",
    "Module",
    "NanReport",
    "Node",
    "Out",
    "OutOfMemoryError",
    "Param",
    "PluginError",
    "PluginInfo",
    "Profile",
    "Ptr",
    "ResourceLimitError",
    "SharedBuffer",
    "Source",
    "StateError",
    "Stream",
    "StreamCaptureMode",
    "Strided",
    "TensorView",
    "TritonKernel",
    "UnsupportedError",
    "WaitTimeoutError",
    "checking",
    "device",
    "devices",
    "eager",
    "from_dlpack",
    "graphed",
    "label",
    "optimize",
    "plugins",
    "runtime",
    "runtime_device_type",
    "set_runtime_device_type",
    "strided",
    "trace",
]
