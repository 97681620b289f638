"""The Python frames by which PyTorch enters compiled code. Dynamo and a graphed call skip all below them."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch.overrides import TorchFunctionMode

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.capture.composites import SUSPECTS, PlainParts

_HOST_READS = {"tolist", "numpy", "__array__", "__repr__", "__format__"}


class DispatchMode(PlainParts, compat.QuietMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise compiled code would run uncompiled.

    def dispatch(self, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.fold or id(op) in SUSPECTS:
            return self.dispatch_plainly(op, types, args, kwargs or {})
        return self.dispatch(op, types, args, kwargs or {})


class HostReads(TorchFunctionMode):  # type: ignore[misc]
    """Refuses the methods by which Python reads a host tensor with no operation."""

    def __init__(self, recorder: Any) -> None:
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        run = partial(function, *args, **(kwargs or {}))
        if getattr(function, "__name__", "") in _HOST_READS and self._recorder.is_watching:
            return self._recorder.decline(f"Tensor.{function.__name__} reads values on the host", run)
        return run()


compat.hide_from_compiler(DispatchMode.__torch_dispatch__.__code__)
