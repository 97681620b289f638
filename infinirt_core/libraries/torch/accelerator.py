# cython: annotation_typing=False, binding=True
"""PyTorch's accelerator, of which a process has one. Only NVIDIA's is verified on hardware."""

from __future__ import annotations

import sys
from typing import Any

import torch

from infinirt_core.libraries.torch import compat
from infinirt_core.plugin import LEGACY_STREAM

_DLPACK_CUDA, _DLPACK_ROCM, _DLPACK_EXTENSION = 2, 10, 12


class TorchCuda:
    """`torch.cuda`, which is also ROCm's. `type` is that of its `torch.device`s."""

    type = "cuda"
    dlpack_type = _DLPACK_ROCM if torch.version.hip else _DLPACK_CUDA
    # Whether the nodes of its captured work can be read, and so reordered.
    has_readable_graphs = not torch.version.hip
    # Whether its work can join a capture that PyTorch did not begin.
    joins_captures = True
    # Whether `layout_obstacle` is worth asking.
    has_private_formats = False
    resets_devices_at_exit = False

    @property
    def module(self) -> Any:
        return getattr(torch, self.type)

    def current_handle(self, index: int) -> int:
        return compat.raw_stream(index)  # type: ignore[no-any-return]

    def current_index(self) -> int:
        """The device that a name with no index means. Asking must not start the accelerator."""
        return compat.current_cuda_index() if torch.cuda.is_initialized() else 0

    def stream_behind(self, tensor: Any) -> int:
        """The stream that a tensor's next work goes to, or zero if it is on another kind of device."""
        return compat.raw_stream(tensor.get_device()) or LEGACY_STREAM if tensor.is_cuda else 0

    def handle_of(self, stream: Any) -> int:
        return int(stream.cuda_stream)

    def is_external(self, stream: Any) -> bool:
        """Whether another library made the stream, and may destroy it."""
        return bool(stream.stream_id and not stream.stream_id & 1)

    def is_capturing(self) -> bool:
        return bool(torch.cuda.is_initialized() and compat.is_capturing())

    def new_graph(self) -> Any:
        return torch.cuda.CUDAGraph()

    def memory_fraction(self, index: int) -> float:
        """The share of a device that the program lets its allocator take."""
        return float(torch.cuda.get_per_process_memory_fraction(index))

    def settings(self) -> tuple[Any, ...]:
        """The settings that choose this accelerator's kernels, beside PyTorch's common ones."""
        return tuple([get() for get in compat.ROCM_SETTINGS]) if torch.version.hip else ()

    def layout_obstacle(self, tensor: Any) -> str:
        """Why a dense tensor's bytes are not where its strides say, if they are not."""
        return ""

    def stream_obstacle(self) -> str:
        """Why no replay can be ordered with the current stream, if none can."""
        return ""


class TorchNpu(TorchCuda):
    """`torch_npu`. A host thread queues its operations, and asking for a stream's handle waits for it.

    Its `transfer_to_npu` makes `is_cuda` true of its tensors and fills `torch.cuda` with its own functions,
    so only a device's `type` tells the two apart.
    """

    type = "npu"
    dlpack_type = _DLPACK_EXTENSION
    has_readable_graphs = False
    # Only its own graph keeps the pinned memory that operations upload their scalars from.
    joins_captures = False
    has_private_formats = True
    resets_devices_at_exit = True
    _EXTERNAL_BIT = 1 << 30
    _PLAIN_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND and NCDHW.

    def current_handle(self, index: int) -> int:
        return compat.npu_raw_stream(index)

    def current_index(self) -> int:
        return int(self.module.current_device()) if self.module.is_initialized() else 0

    def stream_behind(self, tensor: Any) -> int:
        return self.current_handle(tensor.get_device()) if tensor.device.type == self.type else 0

    def handle_of(self, stream: Any) -> int:
        return int(stream.npu_stream)

    def is_external(self, stream: Any) -> bool:
        return bool(stream.stream_id & self._EXTERNAL_BIT)

    def is_capturing(self) -> bool:
        return bool(self.module.is_initialized() and compat.is_npu_capturing())

    def new_graph(self) -> Any:
        return self.module.NPUGraph()

    def memory_fraction(self, index: int) -> float:
        return 1.0

    def settings(self) -> tuple[Any, ...]:
        matmul, autocast = self.module.matmul, torch.is_autocast_enabled(self.type)
        precision = matmul.allow_hf32, matmul.cube_math_type, self.module.conv.allow_hf32
        return autocast, torch.get_autocast_dtype(self.type), *precision

    def layout_obstacle(self, tensor: Any) -> str:
        if tensor.device.type != self.type:
            return ""
        with compat.without_modes():
            number = sys.modules["torch_npu"].get_npu_format(tensor)
        if number in self._PLAIN_FORMATS:
            return ""
        return f"it has torch_npu's private format {int(number)}; convert it with npu_format_cast(tensor, 2)"

    def stream_obstacle(self) -> str:
        is_external = self.module.is_initialized() and self.is_external(self.module.current_stream())
        return (
            "the current stream is an external one, on which torch_npu has no events" if is_external else ""
        )


_CUDA, _NPU = TorchCuda(), TorchNpu()


def accelerator() -> TorchCuda:
    return _NPU if "torch_npu" in sys.modules else _CUDA
