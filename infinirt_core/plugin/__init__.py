"""What a plugin imports. `library` and `cache` are beside it, for those that need them."""

from infinirt_core.plugin.capabilities import Capability, Level, unsupported
from infinirt_core.plugin.hookspecs import INTERFACE_VERSION, hookimpl
from infinirt_core.plugin.ops import (
    MAX_RANK,
    SLOT_BYTES,
    CopyOp,
    Dim3,
    FillOp,
    ForeignOp,
    GraphPass,
    HostOp,
    KernelOp,
    Op,
    Step,
    Wait,
)
from infinirt_core.plugin.records import (
    Activation,
    DeviceInfo,
    KernelInfo,
    KernelVariant,
    LoadedModule,
    MemcpyKind,
    NativeCalls,
    ParamInfo,
)

__all__ = [
    "INTERFACE_VERSION",
    "MAX_RANK",
    "SLOT_BYTES",
    "Activation",
    "Capability",
    "CopyOp",
    "DeviceInfo",
    "Dim3",
    "FillOp",
    "ForeignOp",
    "GraphPass",
    "HostOp",
    "KernelInfo",
    "KernelOp",
    "KernelVariant",
    "Level",
    "LoadedModule",
    "MemcpyKind",
    "NativeCalls",
    "Op",
    "ParamInfo",
    "Step",
    "Wait",
    "hookimpl",
    "unsupported",
]
