"""One Python runtime API for every accelerator: devices, memory, streams, events, kernels and graphs."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from infinirt_core.device.buffer import Buffer
from infinirt_core.device.current import runtime_device_type, set_runtime_device_type
from infinirt_core.device.device import Device, MemoryStats
from infinirt_core.device.dlpack import from_dlpack
from infinirt_core.device.dtype import DataType
from infinirt_core.device.event import Event
from infinirt_core.device.graph_param import Param
from infinirt_core.device.kernel import Kernel
from infinirt_core.device.module import Module
from infinirt_core.device.params import Access
from infinirt_core.device.selection import device, devices
from infinirt_core.device.stream import Stream, provide_capture
from infinirt_core.device.tensor import TensorView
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
    from infinirt_core.graph.cache import Graphed, GraphedStats
    from infinirt_core.graph.capture import StreamCaptureMode
    from infinirt_core.graph.executable import GraphExec
    from infinirt_core.graph.graph import Graph
    from infinirt_core.graph.graphed import graphed
    from infinirt_core.graph.importing import optimize
    from infinirt_core.graph.nodes import Node
    from infinirt_core.graph.pool import GraphPool
    from infinirt_core.observers import checking, label, trace
    from infinirt_core.plugin.survey import plugins

# These are imported at their first use, which keeps `import infinirt_core` short.
_LAZY = {
    "Graphed": ".graph.cache",
    "GraphedStats": ".graph.cache",
    "StreamCaptureMode": ".graph.capture",
    "GraphExec": ".graph.executable",
    "Graph": ".graph.graph",
    "graphed": ".graph.graphed",
    "optimize": ".graph.importing",
    "Node": ".graph.nodes",
    "GraphPool": ".graph.pool",
    "checking": ".observers",
    "label": ".observers",
    "trace": ".observers",
    "plugins": ".plugin.survey",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "runtime":
            return import_module(".runtime", __name__)
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(import_module(_LAZY[name], __name__), name))

    def __dir__() -> list[str]:
        return __all__


provide_capture(lambda *arguments: import_module(".graph.capture", __name__).Capture(*arguments))

In, Out, InOut, Ptr = Access.In, Access.Out, Access.InOut, Access.Ptr

if os.environ.get("INFINIRT_CHECK", "").strip().lower() not in ("", "0", "false", "no", "off"):
    import_module(".observers", __name__).check_from_now_on()

__all__ = [
    "Access",
    "ArgumentError",
    "ArgumentTypeError",
    "Buffer",
    "Capability",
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
    "Level",
    "LibraryNotFoundError",
    "MemcpyKind",
    "MemoryStats",
    "Module",
    "Node",
    "Out",
    "OutOfMemoryError",
    "Param",
    "PluginError",
    "PluginInfo",
    "Ptr",
    "ResourceLimitError",
    "StateError",
    "Stream",
    "StreamCaptureMode",
    "TensorView",
    "UnsupportedError",
    "WaitTimeoutError",
    "checking",
    "device",
    "devices",
    "from_dlpack",
    "graphed",
    "label",
    "optimize",
    "plugins",
    "runtime",
    "runtime_device_type",
    "set_runtime_device_type",
    "trace",
]
